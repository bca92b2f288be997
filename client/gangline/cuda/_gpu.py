"""What the pipeline needs of a GPU. `_cupy` has the real one, and the tests have a slow double."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from gangline._libraries import Array


class Event(Protocol):
    @property
    def done(self) -> bool: ...
    def synchronize(self) -> None: ...


class Pinned(Protocol):
    """Page-locked host memory, which is freed with this object."""

    ptr: int


class Gpu(Protocol):
    """One call's use of one GPU, through two streams that are not ordered with any other.

    Copies return at once. `upload` goes on the upload stream, and the rest on the work stream. A
    *mark* is an event that is done when all that was queued on its stream so far has finished.
    """

    device: int

    def caller_mark(self) -> Event:
        """Marks the stream that was current on the calling thread when it made the call."""

    def new_streams(self) -> Any: ...
    def activate(self, streams: Any) -> AbstractContextManager[None]:
        """Makes the device and `streams` current on this thread. The methods below need that."""

    def work_mark(self) -> Event: ...
    def upload_mark(self) -> Event: ...

    def pinned(self, size: int) -> Pinned: ...
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array: ...
    def empty_for_caller(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """The memory may be written only once the next `caller_mark` is done."""

    def address(self, array: Array) -> int: ...
    def is_read_only(self, array: Array) -> bool: ...

    def copy(self, target: Array, source: Array) -> None: ...
    def download(self, target: int, source: int, size: int) -> None:
        """Copies between addresses. Like `upload`, it takes either kind of memory on each side."""

    def upload(self, target: int, source: int, size: int) -> None: ...
