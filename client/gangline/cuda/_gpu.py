"""One call's use of one GPU: its streams, copies and allocations, through cupy."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from gangline._libraries import Array, bits_of_tensor
from gangline.cuda import _cupy_with_a_gpu
from gangline.cuda._driver import context_of

cupy = _cupy_with_a_gpu()
runtime = cupy.cuda.runtime

_NOT_READY = 600  # cudaErrorNotReady

Stream = Any  # cupy's
T = TypeVar("T")

# Events are reused, since destroying one on a thread with no GPU current makes a context on the
# first.
_idle_events: defaultdict[int, list[Any]] = defaultdict(list)  # by device


def popped(items: list[T]) -> T | None:
    """Takes an item from a list that threads share without a lock."""
    try:
        return items.pop()
    except IndexError:
        return None


class Mark:
    """Is done when all that had been queued on a stream when it was made has finished."""

    _event = None

    def __init__(self, device: int, stream: int) -> None:
        # An event takes a trip to the GPU, where other processes may be having their turn.
        if runtime.streamQuery(stream):
            self._idle = _idle_events[device]
            self._event = popped(self._idle) or cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(self._event.ptr, stream)

    def __del__(self) -> None:
        if self._event:
            self._idle.append(self._event)

    def done(self) -> bool:
        # cupy's own `done` stays False for ever after a CUDA error.
        if self._event and runtime.eventQuery(self._event.ptr) == _NOT_READY:
            return False
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self._event:
            self._event.synchronize()


class Caller:
    """The stream that was current when a call was made, and the library whose arrays it gave.

    Memory comes from that library's allocator. In a PyTorch program that one holds most of the
    card, and only its own tensors obey `record_stream`.
    """

    def __init__(self, device: int, torch: bool) -> None:
        self.device = device
        self._torch = sys.modules["torch"] if torch else None
        if self._torch:
            self._stream = self._torch.cuda.current_stream(device)
        else:
            self._stream = cupy.cuda.get_current_stream(device)

    # These need the device to be current. Both allocators reuse a freed block on the stream that
    # allocated it, without waiting.

    def mark(self) -> Mark:
        return Mark(self.device, self._stream.cuda_stream if self._torch else self._stream.ptr)

    def result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, int]:
        """Returns a new array and its address. Write to it only once the next `mark` is done."""
        array = self._empty(shape, dtype, self._stream)
        return array, array.data_ptr() if self._torch else array.data.ptr

    def scratch(self, like: Array, stream: Stream) -> Array:
        """Returns a contiguous cupy array for use on `stream`."""
        if not self._torch:
            return self._empty(like.shape, like.dtype, stream)
        ours = self._torch.cuda.ExternalStream(stream.ptr, self.device)
        return view_of_tensor(self._empty(like.shape, like.dtype, ours))

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: Any) -> Any:
        if not self._torch:
            with _using(stream):
                return cupy.empty(shape, dtype)
        # PyTorch has its own idea of the thread's device, and sets that one as it leaves a block.
        cuda = self._torch.cuda
        with context_of(self.device), cuda.device(self.device), cuda.stream(stream):
            kind = getattr(self._torch, dtype.name)
            return self._torch.empty(shape, dtype=kind, device=f"cuda:{self.device}")


def view_of_tensor(item: Any) -> Array:
    tensor, dtype = bits_of_tensor(item)
    array = cupy.from_dlpack(sys.modules["torch"].utils.dlpack.to_dlpack(tensor))
    return array if dtype is None else array.view(dtype)


def copy_bytes(target: int, source: int, size: int, stream: Stream) -> None:
    """Queues a copy between two addresses, each of which is on the host or on a GPU."""
    runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)


def copy_array(target: Array, source: Array, stream: Stream) -> None:
    # As plain bits, which cupy copies unchanged and with one kernel for all dtypes of a size.
    bits = f"u{size}" if (size := target.dtype.itemsize) <= 8 else target.dtype
    with _using(stream):
        cupy.copyto(target.view(bits), source.view(bits))


@contextmanager
def _using(stream: Stream) -> Iterator[None]:
    """Unlike `with stream`, this also restores a stream that the caller set with `use()`."""
    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()
