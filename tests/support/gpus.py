"""Two GPUs for tests, with one interface: a real one, and one of `fake_cuda`'s."""

import os

import numpy as np

from tests.support import fake_cuda


def nccl_on_one_gpu():
    """NCCL refuses two ranks on one GPU, unless these variables put them on two hosts."""
    return {"NCCL_HOSTID": str(os.getpid()), "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "=lo"}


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


class FakeGpu:
    """Installs the fake in the process that makes it. Its arrays are on the second of two GPUs,
    which is current on no thread."""

    def __init__(self):
        self.cuda = fake_cuda.install()

    def put(self, values):
        return fake_cuda.ndarray(np.array(values, order="K"), device=1)

    def get(self, array):
        assert self.cuda.contexts <= {1}, "something has made a context on the first GPU"
        return array.values.copy()

    def fill_late(self, array, value):
        fake_cuda.get_current_stream(1).queue.append(lambda: array.values.fill(value))
