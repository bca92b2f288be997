"""The pinned buffers and streams that a member's calls reuse. They go with the generation."""

import threading
from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

from gangline._control.membership import Membership
from gangline._native import CHUNK
from gangline.cuda._gpu import Gpu, Pinned

POOLED = 6  # buffers that are kept; a call takes more only if it has no upload to wait for


class ResourceCache:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._buffers: list[Pinned] = []
        self._count = 0  # of buffers, with those in use
        self._streams: defaultdict[int, list[Any]] = defaultdict(list)  # idle, by device
        self._cleared = False

    def take_buffer(self, gpu: Gpu, *, must: bool) -> Pinned | None:
        with self._lock:
            if self._buffers:
                return self._buffers.pop()
            if self._count >= POOLED and not must:
                return None
            buffer = gpu.pinned(CHUNK)
            self._count += 1
            return buffer

    def give_buffer(self, buffer: Pinned) -> None:
        with self._lock:
            if self._count > POOLED or self._cleared:
                self._count -= 1
            else:
                self._buffers.append(buffer)

    def take_streams(self, gpu: Gpu) -> Any:
        with self._lock:
            idle = self._streams[gpu.device]
            return idle.pop() if idle else gpu.new_streams()

    def give_streams(self, gpu: Gpu, streams: Any) -> None:
        with self._lock:
            if not self._cleared:
                self._streams[gpu.device].append(streams)

    def clear(self) -> None:
        with self._lock:
            self._cleared = True
            self._buffers.clear()
            self._streams.clear()


_lock = threading.Lock()
_caches: WeakKeyDictionary[Membership, ResourceCache] = WeakKeyDictionary()


def cache_of(membership: Membership) -> ResourceCache:
    with _lock:
        if membership not in _caches:
            _caches[membership] = ResourceCache()
            membership.on_close(_caches[membership].clear)
        return _caches[membership]
