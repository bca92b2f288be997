"""Where a call's arrays live. This is host memory; `gangline.cuda` has the same for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from gangline._native import _Payload
    from gangline._ops.communicator import Communicator

Array = Any  # a numpy array, or a cupy array in a GPU's space
Pieces = list[tuple[Array | None, Array | None]]  # contiguous, each as (read from, written to)


class Space:
    """Made on the caller's thread. Its other methods are for the call, inside `entered`."""

    @contextmanager
    def entered(self, lane: "Communicator") -> Iterator[None]:
        yield

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype.newbyteorder("="))

    def result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Like `empty`, for an array that the caller will get."""
        return self.empty(shape, dtype)

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def payload(self, pieces: Pieces) -> "_Payload":
        return pieces

    def footprint(self, array: Array) -> np.ndarray[Any, Any]:
        """A numpy array at the same addresses, for finding overlaps."""
        footprint: np.ndarray[Any, Any] = array
        return footprint

    def plain(self, array: Array) -> Array:
        """`array` itself if the engine can use its bytes as they lie, or else such a copy."""
        if is_plain(array):
            return array
        copy = self.empty(array.shape, array.dtype)
        self.copy(copy, array)
        return copy


def is_plain(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.dtype.isnative)


HOST = Space()
