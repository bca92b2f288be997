"""Finds the coordinator that a folder names, and starts one when there is none or it is lost.

`gangline_coord.protocol.folder` has the files, and the reasons why a takeover is safe whenever it
happens. This file decides when one is due: when the coordinator cannot be reached, and its beat in
the folder has also stood still for a time that depends on the evidence.

    its port refuses connections, and it is on this machine     none, since it is dead
    its port refuses connections                                three beats
    this member has given up on it, and has seen no beat since  three beats
    it does not answer                                          `coordinator_timeout`

The folder is touched only from threads that can be abandoned, so a file server that is down costs a
member its `join_timeout` and no more.
"""

import asyncio
import atexit
import errno
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import IO, Any, TypeVar

from gangline._control import locate, network
from gangline._control.address import folder_of, split_address
from gangline._control.connection import Connection, WrongServer, connect, coordinator_timeout
from gangline._control.errors import JoinError
from gangline._control.settings import Settings
from gangline._control.spawn import open_listener, start_coordinator
from gangline_coord.protocol.access import is_loopback, this_machine
from gangline_coord.protocol.folder import (
    BEAT,
    LAUNCHER,
    TLS_VERSION,
    VERSION,
    Folder,
    Head,
    Record,
)
from gangline_coord.protocol.threads import call_in_thread

T = TypeVar("T")

_SHORT = 3 * BEAT
_STARTING = 30.0  # seconds that a new coordinator may take for its first beat
_VANISHED = 1.0  # seconds after which a missing head is no longer put down to a listing's race
# A launcher kills all that a task has started when the task ends. So its tasks leave it this many
# seconds to start the coordinator itself.
_LAUNCHERS_LEAD = 0.5
# What a file server's restart, a stale cache or a job's end can cause. Another try may succeed.
_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOENT, errno.EEXIST)
_UNREADABLE = "its record is damaged, or is of another release of Gangline"

_awaited: list[tuple[int, IO[str]]] = []  # a starter's pid, and its coordinator's stdout


class FolderConnector:
    """Opens one member's connections to whichever coordinator the folder names at the time."""

    def __init__(self, settings: Settings) -> None:
        path = folder_of(settings.address or "")
        assert path is not None
        self._settings, self._folder = settings, Folder(path)
        self._head: Head | None = None
        self._last: Record | None = None  # the coordinator of the last connection
        self._poll = max(0.05, (settings.size or 0) / 1000)  # spares the file server a stampede
        is_task = "GANGLINE_GENERATION" in os.environ and settings.role != LAUNCHER
        self._lead = _LAUNCHERS_LEAD if is_task else 0.0
        self.trouble = ""  # why there is no connection yet

    async def connect(self, stack: AsyncExitStack, *, was_in_job: bool) -> Connection:
        """Tries until it succeeds or is cancelled. Raises JoinError if it never can."""
        while True:
            await self._read()
            record = self._head.record if self._head else None
            if was_in_job and self._last and not _may_be_of(self._head, self._last.lineage):
                await self._confirm_end(self._last.lineage)
            elif was_in_job and record is None:  # a stale listing names a record that has gone
                self.trouble = _UNREADABLE
                await asyncio.sleep(BEAT)
            elif record is None:
                await self._replace_nothing()
            elif connection := await self._connect_or_replace(record, stack):
                self._last = record
                return connection

    async def _confirm_end(self, lineage: str) -> None:
        for _ in range(round(_VANISHED / BEAT)):
            await asyncio.sleep(BEAT)
            await self._read()
            if _may_be_of(self._head, lineage):
                return
        raise JoinError(
            f"the files of this member's job are gone from {self._folder.path}: the job has ended "
            "without it, or they were deleted"
        )

    async def _replace_nothing(self) -> None:
        """Starts a coordinator in a folder that has no head, or none that can be read."""
        head = self._head
        self.trouble = _UNREADABLE
        if head is None and not self._settings.may_start:
            self.trouble = "rank 0 has not started one there"
            await asyncio.sleep(self._poll)
        elif head is None or await self._stands_still(lambda: _VANISHED):
            await self._take_over()

    async def _connect_or_replace(self, record: Record, stack: AsyncExitStack) -> Connection | None:
        """Tries the coordinator while watching its beat. Returns None if it has been replaced."""
        first = self._head
        refused = False

        async def attempt() -> Connection:
            nonlocal refused
            while True:
                try:
                    address = await call_in_thread(locate.reach, record)
                    if self._settings.tls and not record.tls:
                        raise JoinError(
                            f"this member asks for TLS, but the coordinator of {self._folder.path} "
                            "was started by one that did not. Give every member the same `tls`"
                        )
                    connection = connect(self._settings, address, record.token)
                    return await stack.enter_async_context(connection)
                except (OSError, WrongServer) as error:
                    # After a crash, some other server may have got the port.
                    refused = isinstance(error, ConnectionRefusedError | WrongServer)
                    self.trouble = f"{locate.describe(record)}: {str(error) or 'no answer'}"
                await asyncio.sleep(self._poll)

        def patience() -> float:
            assert self._head is not None
            if refused and record.machine == this_machine():
                return self._lead
            if self._head.beat == 0 and not refused:
                return _STARTING
            given_up = self._last is not None and self._last.token == record.token
            sure = refused or (given_up and self._head == first)
            return (_SHORT if sure else coordinator_timeout(self._settings)) + self._lead

        self.trouble = f"{locate.describe(record)}: no answer"
        trying = asyncio.create_task(attempt())
        watching = asyncio.create_task(self._stands_still(patience))
        try:
            await asyncio.wait([trying, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            trying.cancel()
            watching.cancel()
            await asyncio.gather(trying, watching, return_exceptions=True)
        if not trying.cancelled():
            return trying.result()
        if watching.result():
            await self._take_over(embargo=0.0 if refused else record.lease)
        return None

    async def _stands_still(self, patience: Callable[[], float]) -> bool:
        """Waits until the head has not moved for that long, or names another coordinator."""
        first, still = self._head, 0.0
        while True:
            before, since = self._head, time.monotonic()
            await asyncio.sleep(self._poll)
            await self._read()
            if _token(self._head) != _token(first) or self._head is None:
                return False
            # A long step means that this process was stopped, or that the folder was slow.
            step = min(time.monotonic() - since, self._poll + BEAT)
            still = still + step if self._head == before else 0.0
            if still > patience():
                return True

    async def _read(self) -> None:
        trouble, self.trouble = self.trouble, "the folder does not answer"
        self._head = await self._in_folder(self._folder.read, self._head)
        self.trouble = trouble

    async def _take_over(self, embargo: float = 0.0) -> None:
        self.trouble = "the folder does not answer, or a coordinator is slow to start"
        await self._in_folder(_start, self._settings, self._folder, self._head, embargo)

    async def _in_folder(self, function: Callable[..., T], *args: Any) -> T:
        while True:
            try:
                return await call_in_thread(function, *args)
            except OSError as error:
                if error.errno not in _PASSING:
                    why = f"{error.strerror}: {error.filename}" if error.filename else error
                    raise JoinError(f"cannot meet in {self._folder.path}: {why}") from None
                self.trouble = str(error)
            await asyncio.sleep(BEAT)


def _may_be_of(head: Head | None, lineage: str) -> bool:
    return head is not None and (head.record is None or head.record.lineage == lineage)


def _token(head: Head | None) -> str | None:
    return head.record.token if head and head.record else None


def _start(settings: Settings, folder: Folder, head: Head | None, embargo: float) -> None:
    """Starts a coordinator on this machine, unless another member gets to replace `head` first."""
    hosts = _own_hosts(settings)
    loopback = "::1" if hosts and ":" in hosts[0] else "127.0.0.1"
    everywhere = "::" if ":" in loopback else "0.0.0.0"
    with open_listener(everywhere if hosts else loopback) as listener:
        old = head.record if head else None
        record = Record(
            version=TLS_VERSION if settings.tls or (old and old.tls) else VERSION,
            lineage=old.lineage if old else secrets.token_hex(8),
            token=secrets.token_urlsafe(24),
            machine=this_machine(),
            loopback=loopback,
            hosts=hosts,
            port=listener.getsockname()[1],
            predecessor=old.machine if old else None,
            rolls=old.rolls if old else {},
            lease=2 * settings.liveness if hosts else 0.0,
            embargo=embargo,
        )
        claimed = folder.claim(head, record, beat=0)
        if claimed is None:
            return
        # The program imports what it needs, and then forks to leave us with no child. Its stderr
        # closes at that point, and its stdout when this member need not wait for it any more.
        stays = bool(hosts) and _dies_with_us(settings)
        start = partial(
            subprocess.Popen,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if stays else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        arguments = ("--folder", folder.path, "--head", claimed.name)
        process = start_coordinator(
            start, listener, record.token, *arguments, trace=settings.trace, tls=record.tls
        )
    if process.stdout:
        _awaited.append((os.getpid(), process.stdout))
    assert process.stderr is not None
    with process.stderr:
        complaint = process.stderr.read()
    if process.wait() > 0:
        raise JoinError(f"cannot start a coordinator for {folder.path}:\n{complaint}")


def _dies_with_us(settings: Settings) -> bool:
    """Whether the coordinator could be killed while members elsewhere cannot do without it.

    Slurm kills what is left of a step on a node as soon as that node's tasks have exited. Launchers
    and elastic members, which join as spares, would just start another coordinator.
    """
    return "SLURM_STEP_ID" in os.environ and not settings.spare and settings.role != LAUNCHER


@atexit.register  # before any session registers its own close, so this runs after those
def _outlast_coordinators() -> None:
    """Delays the exit of a process that has done its work, while its peers need its coordinator."""
    if getattr(sys, "last_value", None) is None:
        for pid, output in _awaited:
            if pid == os.getpid():
                with output:
                    output.read()


def _own_hosts(settings: Settings) -> list[str]:
    """Returns the addresses at which other machines may reach this one, all of one family."""
    if settings.interface:
        hosts = [network.address_of(settings.interface)]
    else:
        hosts = network.own_addresses()
    if settings.advertise:
        hosts.insert(0, split_address(settings.advertise, "advertise")[0])
    hosts = [host for host in hosts if not is_loopback(host)]
    return [host for host in hosts if ":" not in host] or hosts
