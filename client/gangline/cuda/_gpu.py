"""What the pipeline needs of a GPU. `_cupy` has the real one, and the tests a slow double."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from gangline._ops.communicator import Communicator
from gangline._ops.memory import Array


class Event(Protocol):
    @property
    def done(self) -> bool: ...
    def synchronize(self) -> None: ...


class Pinned(Protocol):
    """Page-locked host memory, freed with the object."""

    ptr: int


class Gpu(Protocol):
    """One call's use of one GPU, through two streams that are not ordered with any other.

    Copies return at once. `upload` goes on the upload stream, and the rest on the work stream.
    """

    def caller_mark(self) -> Event:
        """Marks what has been queued so far on the stream of the thread that made the call."""

    def activate(self, lane: Communicator) -> AbstractContextManager[None]: ...
    def work_mark(self) -> Event: ...
    def upload_mark(self) -> Event: ...

    def pinned(self, size: int) -> Pinned: ...
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...
    def empty_for_caller(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """The memory is ours only once the next `caller_mark` is done."""

    def address(self, array: Array) -> int: ...
    def is_read_only(self, array: Array) -> bool: ...

    def copy(self, target: Array, source: Array) -> None: ...
    def download(self, host: int, device: int, size: int) -> None: ...
    def upload(self, device: int, host: int, size: int) -> None: ...
