"""A real GPU, through cupy."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gangline._libraries import Array, bits_of_tensor, is_jax, is_tensor
from gangline.cuda import require
from gangline.cuda._gpu import Event, Gpu, Pinned

cupy = require()
runtime = cupy.cuda.runtime

_PORTABLE = 1  # cudaHostAllocPortable: pinned for every device
_NOT_READY = 600  # cudaErrorNotReady


def view_on_gpu(objects: Sequence[Any]) -> tuple[Gpu, list[Array]]:
    arrays = [_view(item) for item in objects]
    devices = {array.device.id for array in arrays if array.size} or {arrays[0].device.id}
    if len(devices) > 1:
        raise ValueError(f"the arrays of one call must be on one GPU, not on {sorted(devices)}")
    if len({is_tensor(item) for item in objects}) > 1:
        raise ValueError("torch and cupy each have a stream of their own; use one kind in a call")
    read_only = [a for a, item in zip(arrays, objects, strict=True) if _is_read_only(item)]
    return CupyGpu(devices.pop(), is_tensor(objects[0]), read_only), arrays


def _view(item: Any) -> Array:
    """For another library's array, cupy itself orders its current stream after that library's."""
    if isinstance(item, cupy.ndarray):
        return item
    if is_tensor(item):
        tensor, dtype = bits_of_tensor(item)
        array = cupy.from_dlpack(sys.modules["torch"].utils.dlpack.to_dlpack(tensor))
        return array if dtype is None else array.view(dtype)
    return cupy.from_dlpack(item) if hasattr(item, "__dlpack__") else cupy.asarray(item)


def _is_read_only(item: Any) -> bool:
    if isinstance(item, cupy.ndarray) or is_tensor(item):
        return False
    if is_jax(item):
        return True
    return bool(getattr(item, "__cuda_array_interface__", {"data": (0, False)})["data"][1])


class CupyGpu:
    def __init__(self, device: int, torch: bool, read_only: list[Array]) -> None:
        self.device = device
        self._read_only = read_only
        self._torch = sys.modules["torch"] if torch else None
        if self._torch:
            self._caller = self._torch.cuda.current_stream(device)
        else:
            self._caller = cupy.cuda.get_current_stream(device)

    def caller_mark(self) -> Event:
        with cupy.cuda.Device(self.device):
            return _Mark(self._caller.cuda_stream if self._torch else self._caller.ptr)

    def new_streams(self) -> Any:
        with cupy.cuda.Device(self.device):
            return [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    @contextmanager
    def activate(self, streams: Any) -> Iterator[None]:
        self._work, self._up = streams
        with cupy.cuda.Device(self.device), _using(self._work):
            yield

    def work_mark(self) -> Event:
        return _Mark(self._work.ptr)

    def upload_mark(self) -> Event:
        return _Mark(self._up.ptr)

    def pinned(self, size: int) -> Pinned:
        memory: Pinned = cupy.cuda.PinnedMemory(size, _PORTABLE)
        return memory

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return cupy.empty(shape, dtype)

    def empty_for_caller(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        # Both allocators reuse a freed block on the stream that allocated it, without waiting.
        if self._torch is None:
            with _using(self._caller):
                return cupy.empty(shape, dtype)
        with self._torch.cuda.stream(self._caller):
            kind = getattr(self._torch, dtype.name)
            return _view(self._torch.empty(shape, dtype=kind, device=f"cuda:{self.device}"))

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def is_read_only(self, array: Array) -> bool:
        return any(array is other for other in self._read_only)

    def copy(self, target: Array, source: Array) -> None:
        # As plain bits, which cupy copies unchanged and with one kernel for all dtypes of a size.
        bits = f"u{size}" if (size := target.dtype.itemsize) <= 8 else target.dtype
        cupy.copyto(target.view(bits), source.view(bits))

    def download(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._work.ptr)

    def upload(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._up.ptr)


@contextmanager
def _using(stream: Any) -> Iterator[None]:
    """Unlike `with stream`, this also restores a stream that the caller set with `use()`."""
    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()


class _Mark:
    def __init__(self, stream: int) -> None:
        self._event = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(self._event.ptr, stream)

    @property
    def done(self) -> bool:
        # cupy's own `done` stays False for ever after a CUDA error.
        if runtime.eventQuery(self._event.ptr) == _NOT_READY:
            return False
        self.synchronize()
        return True

    def synchronize(self) -> None:
        self._event.synchronize()
