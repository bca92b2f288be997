"""The buffers that the members of one host share with CUDA IPC.

native/collective/windows.cpp has the algorithm. This module allocates windows, maps those of the
peers, and starts the kernel that merges them. If any of that cannot be done, it tells the engine
so, and the call goes through host memory.

A window lasts as long as the process, since CUDA does not say what happens to a peer that is
reading one as it is freed. Mappings belong to a generation. Closing one waits for every kernel on
the GPU, so it is left to the next call that opens one.

Loading a kernel and opening a mapping can wait in the same way. So they run on a thread of their
own, which a call abandons if it times out or its generation ends.
"""

import atexit
import logging
import secrets
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gangline._control.membership import Membership
from gangline._native import WINDOW, WINDOW_HANDLE
from gangline.cuda import _driver, _kernels
from gangline.cuda._gpu import Stream, copy_bytes, popped, runtime

T = TypeVar("T")

# After its values, a window has a random stamp, room for a peer's stamp, and the kernel's table.
_STAMP_SIZE = WINDOW_HANDLE - _driver.IPC_HANDLE
_STAMP, _PEEKED, _TABLE, _END = WINDOW, WINDOW + 256, WINDOW + 512, WINDOW + (64 << 10)
_STRETCH_SIZE = 24
_BLOCKS, _THREADS = 32, 256  # for each stretch, which has at most 512 KiB
_EXIT_WAIT = 2.0  # seconds

_threads = weakref.WeakSet[threading.Thread]()
_log = logging.getLogger("gangline.cuda")


class _Window:
    def __init__(self, stream: Stream) -> None:
        self.address: int = runtime.malloc(_END)
        try:
            stamp = np.frombuffer(secrets.token_bytes(_STAMP_SIZE), np.uint8)
            copy_bytes(self.address + _STAMP, stamp.ctypes.data, _STAMP_SIZE, stream)
            stream.synchronize()
            self.handle: bytes = runtime.ipcGetMemHandle(self.address) + stamp.tobytes()
        except RuntimeError:
            runtime.free(self.address)
            raise


class _Mapping:
    """A peer's window. It stays open while a generation or a call refers to this."""

    def __init__(self, device: int, handle: bytes) -> None:
        self.address = _driver.open_handle(handle[: _driver.IPC_HANDLE])
        weakref.finalize(self, _unused[device].append, self.address)


# All by device. None stands for what was tried, and cannot be had.
_idle: defaultdict[int, list[_Window]] = defaultdict(list)
_unused: defaultdict[int, list[int]] = defaultdict(list)  # the addresses of mappings to be closed
_loaded: dict[tuple[int, str, int], _kernels.Kernels | None] = {}  # and by dtype and operator
_Mappings = dict[tuple[int, bytes], _Mapping | None]  # and by handle
_mappings: weakref.WeakKeyDictionary[Membership, _Mappings] = weakref.WeakKeyDictionary()


class Windows:
    """One call's use of windows. `merge` needs `device` to be current."""

    def __init__(self, device: int, stream: Stream, membership: Membership) -> None:
        self._device = device
        self._stream = stream
        self._own: _Window | None = None
        self._kernels: _kernels.Kernels | None = None
        self._peers: list[_Mapping] = []
        self._addresses: list[int] = []  # by rank
        self._setting_up: Future[Any] | None = None
        fresh: _Mappings = {}
        self._mappings = _mappings.setdefault(membership, fresh)
        if self._mappings is fresh:
            membership.on_close(fresh.clear)

    def offer(self, dtype: str, op: int) -> Future[bytes]:
        """Gives this member's handle, which is empty if it cannot take part."""
        key = self._device, dtype, op
        if self._own is None:
            self._own = popped(_idle[self._device])

        def set_up() -> bytes:
            if key not in _loaded:
                _loaded[key] = _attempt("compile its kernel", partial(_kernels.load, *key))
            self._kernels = _loaded[key]
            if self._kernels and not self._own:
                self._own = _attempt("allocate its window", partial(_Window, self._stream))
            return self._own.handle if self._kernels and self._own else b""

        return self._run(set_up, at_once=key in _loaded and bool(self._own or not _loaded[key]))

    def map(self, joined: bytes) -> Future[list[int]]:
        """Takes every member's handle, and gives the addresses of all the windows or of none."""
        handles = [joined[at : at + WINDOW_HANDLE] for at in range(0, len(joined), WINDOW_HANDLE)]
        own = self._own
        if own is None or not all(map(any, handles)):
            return self._run(list, at_once=True)
        keys = [(self._device, handle) for handle in handles if handle != own.handle]
        known = self._mappings.copy()  # the generation may close at any moment

        def set_up() -> list[int]:
            for key in keys:
                if key not in known:
                    known[key] = self._mappings[key] = self._open(own, key[1])
            self._peers = [mapping for key in keys if (mapping := known[key])]
            if len(self._peers) < len(keys):
                return []
            self._addresses = [mapping.address for mapping in self._peers]
            self._addresses.insert(handles.index(own.handle), own.address)
            return self._addresses

        return self._run(set_up, at_once=all(key in known for key in keys))

    def merge(self, stretches: bytes) -> None:
        assert self._own and self._kernels
        own, members = self._own.address, len(self._addresses)
        table = np.concatenate(
            [np.array(self._addresses, np.uint64), np.frombuffer(stretches, np.uint64)]
        )
        # A copy from memory that is not pinned has read it by the time that it returns.
        copy_bytes(own + _TABLE, table.ctypes.data, table.nbytes, self._stream)
        arguments = (np.uint64(own), np.uint64(own + _TABLE), np.int32(members))
        grid = (_BLOCKS, len(stretches) // _STRETCH_SIZE)
        self._kernels.merge(grid, (_THREADS,), arguments, stream=self._stream)

    def is_setting_up(self) -> bool:
        return self._setting_up is not None and not self._setting_up.done()

    def close(self, then: Callable[[], None]) -> None:
        """Gives the window back and calls `then`, once no abandoned thread uses the stream."""

        def give_back(_: object) -> None:
            self._peers = []
            if self._own:
                _idle[self._device].append(self._own)
            then()

        if self._setting_up:
            self._setting_up.add_done_callback(give_back)
        else:
            give_back(None)

    def _open(self, own: _Window, handle: bytes) -> _Mapping | None:
        while address := popped(_unused[self._device]):
            _attempt("close a mapping", partial(_driver.close_handle, address))
        mapping = _attempt("map a peer's window", partial(_Mapping, self._device, handle))
        if mapping is None:
            return None
        # On some machines one GPU seems able to read another, and gets other bytes.
        assert self._kernels
        seen = np.zeros(_STAMP_SIZE, np.uint8)
        arguments = (np.uint64(own.address + _PEEKED), np.uint64(mapping.address + _STAMP))
        self._kernels.peek((1,), (_STAMP_SIZE,), arguments, stream=self._stream)
        copy_bytes(seen.ctypes.data, own.address + _PEEKED, _STAMP_SIZE, self._stream)
        self._stream.synchronize()
        if handle.endswith(seen.tobytes()):
            return mapping
        _log.warning("CUDA IPC is not used, because this GPU reads wrong values from a peer's")
        return None

    def _run(self, work: Callable[[], T], *, at_once: bool) -> Future[T]:
        future = Future[T]()

        def run() -> None:
            try:
                with _driver.context_of(self._device):
                    future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        if at_once:
            run()
        else:
            _threads.add(thread := threading.Thread(None, run, "gangline-cuda", daemon=True))
            thread.start()
            self._setting_up = future
        return future


@atexit.register
def _let_threads_finish() -> None:
    """CUDA's libraries are torn down at exit, which a thread that is inside one may not survive."""
    for thread in [thread for thread in _threads if thread.is_alive()]:
        thread.join(_EXIT_WAIT)


def _attempt(what: str, make: Callable[[], T]) -> T | None:
    """An error that has broken the GPU is not lost, since the call's next copy meets it too."""
    try:
        return make()
    except (RuntimeError, OSError) as error:
        _log.info("CUDA IPC: this member cannot %s: %s", what, error)
        return None
