"""Feeds GPU arrays to the engine through a few pinned buffers.

The engine gets the same description of a call as for host arrays, and runs the same algorithm. But
it asks a `GpuCall` to open and close each chunk, in place of touching the memory itself. While it
works on one chunk, the next is being downloaded and the one before uploaded.

A call first waits for the work that its caller had queued, and ends only when its own copies have.
So it is ordered with every stream, and never waits for the device as a whole.
"""

from collections import deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gangline._control.membership import Membership
from gangline._libraries import Array, dtype_named
from gangline._native import CHUNK
from gangline.cuda._cache import cache_of
from gangline.cuda._gpu import Event, Gpu, Pinned

# A call needs at most three buffers at once, and downloads ahead only while it holds fewer.
AHEAD = 3

_Piece = tuple[int, int, int]  # the address to read, the address to write, and a size; 0 for none
_Chunk = list[tuple[int, int, int, int]]  # the same two addresses, an offset in the chunk, a size


def _cut(pieces: Sequence[_Piece]) -> list[_Chunk]:
    """Lays `pieces` end to end, and cuts them into chunks."""
    chunks: list[_Chunk] = [[]]
    offset = 0
    for source, target, size in pieces:
        done = 0
        while done < size:
            if offset == CHUNK:
                chunks.append([])
                offset = 0
            length = min(size - done, CHUNK - offset)
            chunks[-1].append((source and source + done, target and target + done, offset, length))
            done += length
            offset += length
    return chunks


class GpuCall:
    """One call's arrays on a GPU. It is made on the caller's thread.

    The engine calls the other methods, on whichever thread runs the call. `Device` in
    native/collective/call.hpp says what each must do.
    """

    def __init__(self, gpu: Gpu, arrays: list[Array], membership: Membership) -> None:
        self.results: list[Array] = []
        self._gpu = gpu
        self._arrays = arrays  # any numpy arrays among them stand for numbers
        self._cache = cache_of(membership)
        self._streams: Any = None
        self._copies: dict[int, Array] = {}  # of the arrays that are not contiguous, by index
        self._written: Sequence[int] = ()
        self._payloads: list[list[_Chunk]] = []
        self._downloads: dict[tuple[int, int], tuple[Pinned, Event]] = {}  # by payload and chunk
        self._uploads: deque[tuple[Pinned, Event]] = deque()
        self._held: list[Pinned] = []
        self._copying = False
        self._ready: Event | Exception
        try:
            self._ready = gpu.caller_mark()
        except Exception as error:
            self._ready = error  # it is no bad argument, so it is raised from inside the call

    def footprints(self) -> list[np.ndarray[Any, Any]]:
        """Numpy arrays with the arrays' addresses and layouts. Their memory must never be read."""
        return [a if isinstance(a, np.ndarray) else self._footprint(a) for a in self._arrays]

    def _footprint(self, array: Array) -> np.ndarray[Any, Any]:
        layout = {
            "version": 3,
            "data": (self._gpu.address(array) or 1, self._gpu.is_read_only(array)),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": f"|V{array.dtype.itemsize}",
        }
        dtype: np.dtype[Any] = array.dtype
        return np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)

    def ready(self) -> bool:
        if isinstance(self._ready, Exception):
            raise self._ready
        return self._ready.done

    def begin(self, read: Sequence[int], written: Sequence[int]) -> dict[int, int]:
        """Takes the indices of the arrays that are not contiguous, and returns their copies'."""
        self._streams = self._cache.take_streams(self._gpu)
        self._written = written
        with self._gpu.activate(self._streams):
            for index in {*read, *written}:
                array = self._arrays[index]
                self._copies[index] = self._gpu.empty(array.shape, array.dtype)
            for index in read:
                self._gpu.copy(self._copies[index], self._arrays[index])
            self._copying = bool(self._copies)
        return {index: self._gpu.address(copy) for index, copy in self._copies.items()}

    def end(self, succeeded: bool) -> None:
        if self._streams is None:
            return
        with self._gpu.activate(self._streams):
            if succeeded:
                self._await_uploads()
                for index in self._written:
                    self._gpu.copy(self._arrays[index], self._copies[index])
            self._gpu.work_mark().synchronize()
            self._gpu.upload_mark().synchronize()
        self._await_uploads()
        while self._held:
            self._cache.give_buffer(self._held.pop())
        self._copies.clear()
        streams, self._streams = self._streams, None
        self._cache.give_streams(self._gpu, streams)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> int:
        with self._gpu.activate(self._streams):
            self.results.append(self._gpu.empty_for_caller(shape, dtype_named(dtype)))
            self._ready = self._gpu.caller_mark()
        return self._gpu.address(self.results[-1])

    def copy(self, target: int, source: int, size: int) -> None:
        with self._gpu.activate(self._streams):
            self._gpu.download(target, source, size)
        self._copying = True

    def stage(self, pieces: Sequence[_Piece]) -> int:
        # The new payload may read what an earlier one has written, on the other stream.
        self._await_uploads()
        if self._copying:
            with self._gpu.activate(self._streams):
                self._gpu.work_mark().synchronize()
            self._copying = False
        self._payloads.append(_cut(pieces))
        return len(self._payloads) - 1

    def open(self, payload: int, chunk: int) -> int:
        with self._gpu.activate(self._streams):
            if (payload, chunk) not in self._downloads:
                self._download(payload, chunk)
            if chunk + 1 < len(self._payloads[payload]) and len(self._held) < AHEAD:
                self._download(payload, chunk + 1)
        buffer, downloaded = self._downloads[payload, chunk]
        downloaded.synchronize()
        return buffer.ptr

    def close(self, payload: int, chunk: int) -> None:
        buffer, _ = self._downloads.pop((payload, chunk))
        writes = [part for part in self._payloads[payload][chunk] if part[1]]
        with self._gpu.activate(self._streams):
            for _, target, offset, length in writes:
                self._gpu.upload(target, buffer.ptr + offset, length)
            if writes:
                self._uploads.append((buffer, self._gpu.upload_mark()))
            else:
                self._cache.give_buffer(buffer)
        self._held.remove(buffer)

    def _download(self, payload: int, chunk: int) -> None:
        buffer = self._take_buffer()
        for source, _, offset, length in self._payloads[payload][chunk]:
            if source:
                self._gpu.download(buffer.ptr + offset, source, length)
        self._downloads[payload, chunk] = buffer, self._gpu.work_mark()

    def _take_buffer(self) -> Pinned:
        while self._uploads and self._uploads[0][1].done:
            self._finish_upload()
        while (buffer := self._cache.take_buffer(self._gpu, must=not self._uploads)) is None:
            self._finish_upload()
        self._held.append(buffer)
        return buffer

    def _await_uploads(self) -> None:
        while self._uploads:
            self._finish_upload()

    def _finish_upload(self) -> None:
        buffer, event = self._uploads.popleft()
        event.synchronize()
        self._cache.give_buffer(buffer)
