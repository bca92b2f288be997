"""Moves a benchmark's arrays to and from the device that holds them: the CPU or a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any  # numpy's or cupy's


class Cpu:
    def upload(self, values: NDArray[Any]) -> Array:
        return values.copy()

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        pass


class Cuda:
    """One member's GPU. The members on a host are assigned its visible GPUs round-robin."""

    def __init__(self, cupy: Any, local_rank: int) -> None:
        self._cupy = cupy
        cupy.cuda.Device(local_rank % cupy.cuda.runtime.getDeviceCount()).use()

    def upload(self, values: NDArray[Any]) -> Array:
        return self._cupy.asarray(values)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()


Device = Cpu | Cuda
