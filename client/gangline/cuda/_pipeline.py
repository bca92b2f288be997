"""Feeds GPU arrays to the engine through a few pinned buffers.

While the engine works on one chunk, the next is on its way down and the one before on its way up.
A call first waits for the work that its caller had queued, and ends only when its own copies have.
So it is ordered with every stream, and never waits for the device as a whole.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from gangline._native import CHUNK
from gangline._ops.communicator import Communicator
from gangline._ops.memory import Array, Pieces, Space
from gangline.cuda._cache import keep
from gangline.cuda._gpu import Event, Gpu, Pinned

# A call needs at most three buffers at once, and fetches ahead only while it holds fewer than
# AHEAD. It takes more than POOLED only if it has no upload to wait for.
AHEAD = 3
POOLED = 6

_Part = list[tuple[int, int, int, int]]


class _Pool:
    """A member's pinned buffers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[Pinned] = []
        self._count = 0

    def take(self, gpu: Gpu, *, must: bool) -> Pinned | None:
        with self._lock:
            if self._free:
                return self._free.pop()
            if self._count >= POOLED and not must:
                return None
            buffer = gpu.pinned(CHUNK)
            self._count += 1
            return buffer

    def give(self, buffer: Pinned) -> None:
        with self._lock:
            if self._count > POOLED:
                self._count -= 1
            else:
                self._free.append(buffer)


def _cut(pieces: Pieces, address: Callable[[Array], int]) -> list[_Part]:
    """Lays `pieces` end to end and cuts them into chunks.

    Each chunk has a (source address, target address, offset in the chunk, length) for each piece
    that it touches. A side that is absent has address 0.
    """
    parts: list[_Part] = [[]]
    offset = 0
    for source, target in pieces:
        either: Array = target if source is None else source
        done, total = 0, either.nbytes
        while done < total:
            if offset == CHUNK:
                parts.append([])
                offset = 0
            length = min(total - done, CHUNK - offset)
            read, write = (0 if a is None else address(a) + done for a in (source, target))
            parts[-1].append((read, write, offset, length))
            done += length
            offset += length
    return parts


class GpuSpace(Space):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.held: list[Pinned] = []
        self._ready = gpu.caller_mark()
        self._uploads: deque[tuple[Pinned, Event]] = deque()
        self._in_use: list[Pieces] = []  # no array may be freed under a copy
        self._copying = False

    @contextmanager
    def entered(self, lane: Communicator) -> Iterator[None]:
        self._lane = lane
        self._pool = keep(lane, _Pool, _Pool)
        with self.gpu.activate(lane):
            self._await_caller(self._ready)
            try:
                yield
                self._settle()
            except BaseException:  # which may have come out of `_settle`, as Ctrl-C can
                self._settle()
                raise

    def _settle(self) -> None:
        self._lane.engine.set_waiting_for_device(True)
        self.gpu.work_mark().synchronize()
        self.gpu.upload_mark().synchronize()
        self._lane.engine.set_waiting_for_device(False)
        self._await_uploads()
        while self.held:
            self._pool.give(self.held.pop())

    def _await_caller(self, event: Event) -> None:
        """This may be long, so it sleeps, and it can be aborted."""
        self._lane.engine.set_waiting_for_device(True)
        started = time.monotonic()
        while not event.done:
            self._lane.engine.check()
            time.sleep(min((time.monotonic() - started) / 20, 0.002))
        self._lane.engine.set_waiting_for_device(False)

    def _await_uploads(self) -> None:
        while self._uploads:
            self._finish_upload()

    def _finish_upload(self) -> None:
        buffer, event = self._uploads.popleft()
        event.synchronize()
        self._pool.give(buffer)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.gpu.empty(shape, dtype)

    def result(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = self.gpu.empty_for_caller(shape, dtype)
        self._await_caller(self.gpu.caller_mark())
        return array

    def copy(self, target: Array, source: Array) -> None:
        self._await_uploads()
        self.gpu.copy(target, source)
        self._copying = True

    def payload(self, pieces: Pieces) -> "_Stage":
        self._await_uploads()
        if self._copying:
            self.gpu.work_mark().synchronize()
            self._copying = False
        self._in_use.append(pieces)
        return _Stage(self, pieces)

    def footprint(self, array: Array) -> np.ndarray[Any, Any]:
        layout = {
            "version": 3,
            "data": (self.gpu.address(array) or 1, self.gpu.is_read_only(array)),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": f"|V{array.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=layout))  # never to be read

    # For stages.

    def take_buffer(self) -> Pinned:
        while self._uploads and self._uploads[0][1].done:
            self._finish_upload()
        while (buffer := self._pool.take(self.gpu, must=not self._uploads)) is None:
            self._finish_upload()
        self.held.append(buffer)
        return buffer

    def release_buffer(self, buffer: Pinned, *, uploading: bool) -> None:
        if uploading:
            self._uploads.append((buffer, self.gpu.upload_mark()))
        else:
            self._pool.give(buffer)
        self.held.remove(buffer)


class _Stage:
    """One payload, as the engine opens and closes its chunks."""

    def __init__(self, space: GpuSpace, pieces: Pieces) -> None:
        self._space = space
        self._chunks = _cut(pieces, space.gpu.address)
        self._fetched: dict[int, tuple[Pinned, Event]] = {}
        self.nbytes = sum(length for chunk in self._chunks for *_, length in chunk)

    def open(self, chunk: int) -> int:
        if chunk not in self._fetched:
            self._fetch(chunk)
        if chunk + 1 < len(self._chunks) and len(self._space.held) < AHEAD:
            self._fetch(chunk + 1)
        buffer, downloaded = self._fetched[chunk]
        downloaded.synchronize()
        return buffer.ptr

    def close(self, chunk: int) -> None:
        buffer, _ = self._fetched.pop(chunk)
        writes = [part for part in self._chunks[chunk] if part[1]]
        for _, target, offset, length in writes:
            self._space.gpu.upload(target, buffer.ptr + offset, length)
        self._space.release_buffer(buffer, uploading=bool(writes))

    def _fetch(self, chunk: int) -> None:
        buffer = self._space.take_buffer()
        for source, _, offset, length in self._chunks[chunk]:
            if source:
                self._space.gpu.download(buffer.ptr + offset, source, length)
        self._fetched[chunk] = buffer, self._space.gpu.work_mark()
