"""Two GPUs for tests, with one interface: a real one, and a double whose copies finish late."""

import ctypes
import sys
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np


class RealGpu:
    def __init__(self):
        import cupy

        self.cupy = cupy
        self._spin = cupy.RawKernel(
            'extern "C" __global__ void spin(long long n) '
            "{ for (long long t = clock64(); clock64() - t < n;); }",
            "spin",
        )

    def put(self, values):
        array = self.cupy.asarray(values)
        self.cupy.cuda.get_current_stream().synchronize()
        return array

    def get(self, array):
        """Reads on a stream of its own, so it sees only what has finished."""
        with self.cupy.cuda.Stream(non_blocking=True):
            return array.get()

    def delay(self, seconds):
        self._spin((1,), (1,), (np.int64(seconds * 2e9),))

    def fill_late(self, array, value):
        array.fill(-1)  # loads the kernel, which would otherwise wait for the delay
        self.delay(0.05)
        array.fill(value)


class _Stream:
    """Does nothing until somebody waits for it, so a missing wait always shows."""

    def __init__(self):
        self.queue = deque()
        self.finished = 0

    def mark(self):
        return _Event(self, self.finished + len(self.queue))


class _Event:
    def __init__(self, stream, count):
        self._stream, self._count, self._polls = stream, count, 0

    @property
    def done(self):
        self._polls += 1
        if self._polls > 5:
            self.synchronize()
        return self._stream.finished >= self._count

    def synchronize(self):
        while self._stream.finished < self._count:
            self._stream.finished += 1
            self._stream.queue.popleft()()


class _Array:
    def __init__(self, values):
        self.values = values

    def __getattr__(self, name):
        if name not in ("shape", "strides", "dtype", "ndim", "nbytes", "flags"):
            raise AttributeError(name)
        return getattr(self.values, name)

    def __dlpack_device__(self):
        return (2, 0)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return _Array(self.values[index])

    def reshape(self, *shape):
        return _Array(self.values.reshape(*shape))


class LateGpu:
    """Takes the place of cupy in the process that makes it."""

    def __init__(self):
        self.caller, self.work, self.up = _Stream(), _Stream(), _Stream()
        self.pinned_bytes = 0
        self.log = []
        sys.modules["gangline.cuda._cupy"] = SimpleNamespace(
            view_on_gpu=lambda arrays: (self, list(arrays))
        )

    def put(self, values):
        return _Array(np.array(values, order="K"))

    def get(self, array):
        return array.values.copy()

    def fill_late(self, array, value):
        self.caller.queue.append(lambda: array.values.fill(value))

    # The pipeline's `Gpu`.

    def caller_mark(self):
        return self.caller.mark()

    def work_mark(self):
        return self.work.mark()

    def upload_mark(self):
        return self.up.mark()

    device = 0

    def new_streams(self):
        return ()

    def activate(self, streams):
        return nullcontext()

    def pinned(self, size):
        self.pinned_bytes += size
        memory = np.full(size, 0x55, np.uint8)
        return SimpleNamespace(ptr=memory.ctypes.data, keep=lambda: memory)

    def empty(self, shape, dtype):
        return _Array(np.full(shape, 85, dtype))

    def empty_for_caller(self, shape, dtype):
        array = self.empty(shape, dtype)
        self.fill_late(array, 0)  # the memory's last user
        return array

    def address(self, array):
        return array.values.ctypes.data

    def is_read_only(self, array):
        return False

    def copy(self, target, source):
        self.work.queue.append(lambda: np.copyto(target.values, source.values))

    def download(self, host, device, size):
        self.log.append("download")
        self.work.queue.append(lambda: ctypes.memmove(host, device, size))

    def upload(self, device, host, size):
        self.log.append("upload")
        self.up.queue.append(lambda: ctypes.memmove(device, host, size))
