"""Feeds GPU arrays to the engine through a few pinned buffers.

The engine gets the same description of a call as for host arrays, and runs the same algorithm. But
it asks a `GpuCall` to open and close each chunk, in place of touching the memory itself. While it
works on one chunk, the next is being downloaded and the one before uploaded. A large all-reduce on
one host needs none of that, and goes through `_windows`.

A call first waits for the work that its caller had queued, and ends only when its own copies have.
So it is ordered with every stream, and never waits for the device as a whole.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from gangline._control.membership import Membership
from gangline._libraries import Array, dtype_named
from gangline._native import CHUNK
from gangline.cuda import _pool
from gangline.cuda._driver import context_of
from gangline.cuda._gpu import Caller, Mark, Stream, copy_array, copy_bytes
from gangline.cuda._windows import Windows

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

    _streams: _pool.Streams
    _answer: Future[Any]

    def __init__(self, caller: Caller, arrays: list[Array], membership: Membership) -> None:
        self.results: list[Any] = []
        self._caller = caller
        self._arrays = arrays  # any numpy arrays among them stand for numbers
        self._membership = membership
        self._begun = False
        self._copies: dict[int, Array] = {}  # of the arrays that are not contiguous, by index
        self._written: Sequence[int] = ()
        self._payloads: list[list[_Chunk]] = []
        # Pinned buffers are known by their addresses.
        self._downloads: dict[tuple[int, int], tuple[int, Mark]] = {}  # by payload and chunk
        self._uploads: deque[tuple[int, Mark]] = deque()
        self._held: list[int] = []
        self._working = False  # the work stream may have more than downloads on it
        self._windows: Windows | None = None
        self._ready: Callable[[], bool] | Exception
        try:
            self._context = context_of(caller.device)
            with self._context:
                self._ready = caller.mark().done
        except Exception as error:
            self._ready = error  # it is no bad argument, so it is raised from inside the call

    def ready(self) -> bool:
        if isinstance(self._ready, Exception):
            raise self._ready
        with self._context:
            return self._ready()

    def begin(self, read: Sequence[int], written: Sequence[int]) -> dict[int, int]:
        """Takes the indices of the arrays that are not contiguous, and returns their copies'."""
        self._written = written
        with self._context:
            self._streams = _pool.take_streams(self._caller.device)
            self._begun = True
            for index in {*read, *written}:
                self._copies[index] = self._caller.scratch(self._arrays[index], self._streams.work)
            for index in read:
                copy_array(self._copies[index], self._arrays[index], self._streams.work)
        self._working = bool(read)
        return {index: copy.data.ptr for index, copy in self._copies.items()}

    def end(self, succeeded: bool) -> None:
        if not self._begun:
            return
        windows = self._windows
        # A thread that is setting up windows may be stuck on the work stream. It touches none of
        # the arrays, and `_use_windows` has left nothing else on either stream.
        idle = windows is not None and windows.is_setting_up()
        with self._context:
            self._await_uploads()
            for index in self._written if succeeded else ():
                copy_array(self._arrays[index], self._copies[index], self._streams.work)
            for stream in () if idle else self._streams:
                stream.synchronize()
        self._begun, self._windows = False, None
        while self._held:
            _pool.give_buffer(self._held.pop())
        self._copies.clear()
        give_streams = partial(_pool.give_streams, self._caller.device, self._streams)
        if windows:
            windows.close(then=give_streams)
        else:
            give_streams()

    def allocate(self, shape: tuple[int, ...], dtype: str) -> int:
        with self._context:
            array, address = self._caller.result(shape, dtype_named(dtype))
            self.results.append(array)
            self._ready = self._caller.mark().done
        return address

    def copy(self, target: int, source: int, size: int) -> None:
        self._working = True
        with self._context:
            copy_bytes(target, source, size, self._streams.work)

    def finish_work(self) -> None:
        if self._working or self._uploads:
            with self._context:
                self._await_uploads()
                self._streams.work.synchronize()
            self._working = False

    # Through pinned buffers.

    def stage(self, pieces: Sequence[_Piece]) -> int:
        # The new payload may read what an earlier one has written, on the other stream.
        self.finish_work()
        self._payloads.append(_cut(pieces))
        return len(self._payloads) - 1

    def open(self, payload: int, chunk: int) -> int:
        with self._context:
            if (payload, chunk) not in self._downloads:
                self._download(payload, chunk)
            if chunk + 1 < len(self._payloads[payload]) and len(self._held) < AHEAD:
                self._download(payload, chunk + 1)
            buffer, downloaded = self._downloads[payload, chunk]
            downloaded.synchronize()
        return buffer

    def close(self, payload: int, chunk: int) -> None:
        buffer, _ = self._downloads.pop((payload, chunk))
        if writes := [part for part in self._payloads[payload][chunk] if part[1]]:
            with self._context:
                for _, target, offset, length in writes:
                    copy_bytes(target, buffer + offset, length, self._streams.upload)
                self._uploads.append((buffer, self._mark(self._streams.upload)))
        else:
            _pool.give_buffer(buffer)
        self._held.remove(buffer)

    def _download(self, payload: int, chunk: int) -> None:
        buffer = self._take_buffer()
        for source, _, offset, length in self._payloads[payload][chunk]:
            if source:
                copy_bytes(buffer + offset, source, length, self._streams.work)
        self._downloads[payload, chunk] = buffer, self._mark(self._streams.work)

    def _mark(self, stream: Stream) -> Mark:
        return Mark(self._caller.device, stream.ptr)

    def _take_buffer(self) -> int:
        while self._uploads and self._uploads[0][1].done():
            self._finish_upload()
        while (buffer := _pool.take_buffer(must=not self._uploads)) is None:
            self._finish_upload()
        self._held.append(buffer)
        return buffer

    def _await_uploads(self) -> None:
        while self._uploads:
            self._finish_upload()

    def _finish_upload(self) -> None:
        buffer, uploaded = self._uploads.popleft()
        uploaded.synchronize()
        _pool.give_buffer(buffer)

    # Through windows. The first two only start their work. Once the call is `ready` again, `answer`
    # gives the outcome.

    def offer_window(self, dtype: str, op: int) -> None:
        self._expect(self._use_windows().offer(dtype, op))

    def map_windows(self, handles: bytes) -> None:
        self._expect(self._use_windows().map(handles))

    def answer(self) -> Any:
        return self._answer.result()

    def merge(self, stretches: bytes) -> None:
        assert self._windows
        self._working = True
        with self._context:
            self._windows.merge(stretches)

    def _use_windows(self) -> Windows:
        self.finish_work()
        if self._windows is None:
            self._windows = Windows(self._caller.device, self._streams.work, self._membership)
        return self._windows

    def _expect(self, answer: Future[Any]) -> None:
        self._answer, self._ready = answer, answer.done
