"""A member's dealings with the coordinator, from its first join to its close.

They run on a private event loop in a background thread, for the blocking and the asyncio API alike.
"""

import asyncio
import atexit
import logging
import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from gangline import _codec, _native, _network
from gangline._connection import Connection, connect, patience
from gangline._errors import GanglineError, GroupFinished, JoinError
from gangline._membership import Membership
from gangline._settings import Settings
from gangline._usage import report_usage
from gangline_coord.protocol import limits, messages

_log = logging.getLogger("gangline")


class Session:
    """A group of one, which answers its own questions. `Remote` adds the coordinator."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.membership: Membership | None = None
        self._info = _codec.encode(settings.info)
        if len(self._info) > limits.MAX_INFO:
            raise ValueError(f"info takes {len(self._info)} bytes; the limit is {limits.MAX_INFO}")
        self._pid = os.getpid()
        self._closed = False

    def join(self) -> Future[Membership]:
        """Gives up the current generation, if there is one, and asks for a place in the next."""
        if self._closed or os.getpid() != self._pid:
            raise JoinError("this member has closed; call gangline.join() to make a new one")
        if self.membership:
            self.membership.close(leaving=False)
        joined: Future[Membership] = Future()
        joined.set_running_or_notify_cancel()
        self._request(joined)
        return joined

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        if self.membership:
            self.membership.close(leaving=True)
        self._stop()

    @property
    def _next_generation(self) -> int:
        return (
            self.membership.formed.generation + 1 if self.membership else self.settings.generation
        )

    def _task(self, contact: messages.Contact) -> messages.Task:
        settings = self.settings
        return messages.Task(
            settings.host, self._pid, contact, settings.role, settings.devices, self._info
        )

    def _request(self, joined: Future[Membership]) -> None:
        contact = messages.Contact("127.0.0.1", 0, _network.machine_of(self.settings), "")
        formed = messages.Formed(
            generation_id=1,
            generation=self._next_generation,
            secret=b"",
            rank=0,
            size=1,
            local_rank=0,
            local_size=1,
            spares=0,
            beat=0,
            resumed=self.membership is not None,
            contacts=[contact],
        )

        def answer(message: messages.FromMember) -> None:
            match message:
                case messages.Arrive(_, lane, call, value=value):
                    membership.receive(messages.Release(1, lane, call, 0, [value or b""]))
                case messages.Fetch():
                    membership.receive(messages.Roster(1, [self._task(contact)]))
                case messages.Report():
                    membership.cut_off("aborted", "")

        engine = _native.Generation.alone()
        membership = self.membership = Membership(self.settings, formed, engine, answer, "")
        joined.set_result(membership)

    def _stop(self) -> None:
        pass


class Remote(Session):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._loop = asyncio.SelectorEventLoop()
        self._outbox: asyncio.Queue[messages.FromMember | None] = asyncio.Queue()
        self._connection: Connection | None = None
        self._attending: asyncio.Task[None] | None = None
        self._joining: Future[Membership] | None = None
        self._deadline = 0.0
        self._asked = False  # whether a coordinator has had the current request
        self._thread = threading.Thread(target=self._run, name="gangline-control", daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    # On the caller's thread.

    def _request(self, joined: Future[Membership]) -> None:
        self._loop.call_soon_threadsafe(self._start_joining, joined)

    def _send(self, message: messages.FromMember) -> None:
        self._loop.call_soon_threadsafe(self._outbox.put_nowait, message)

    def _stop(self) -> None:
        atexit.unregister(self._at_exit)
        asyncio.run_coroutine_threadsafe(self._finish(), self._loop)
        self._thread.join()
        if self.membership:  # one may have formed just as `close` began
            self.membership.close(leaving=True)

    def _at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not None and self.membership and not hasattr(sys, "ps1"):
            self.membership.raised(uncaught)
        self.close()

    # On the loop's thread.

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.run_until_complete(self._loop.shutdown_default_executor())
        self._loop.close()

    async def _finish(self) -> None:
        self._fail(JoinError("this member closed while it was joining"))
        if self._attending:
            if self._connection:
                self._outbox.put_nowait(None)
                await asyncio.wait([self._attending], timeout=3)
            self._attending.cancel()
            await asyncio.wait([self._attending])
        self._loop.stop()

    def _start_joining(self, joined: Future[Membership]) -> None:
        self._joining = joined
        self._asked = False
        self._deadline = time.monotonic() + self.settings.join_timeout
        if self._connection:
            self._ask_to_join(self._connection)
        elif not self._attending or self._attending.done():
            self._attending = self._loop.create_task(self._attend())

    def _ask_to_join(self, connection: Connection) -> None:
        connection.member.forget()
        settings, previous = self.settings, self.membership
        self._outbox.put_nowait(
            messages.Join(
                group=settings.group,
                task=self._task(connection.contact),
                timeout=max(0.0, self._deadline - time.monotonic()),
                job=settings.job,
                size=settings.size,
                min_size=settings.min_size,
                rank=settings.rank,
                spare=settings.spare,
                generation=self._next_generation,
                previous_rank=previous.formed.rank if previous else None,
                previous_size=previous.formed.size if previous else None,
                waited=self._asked,
            )
        )
        self._asked = True

    def _fail(self, error: Exception) -> None:
        joining, self._joining = self._joining, None
        if joining:
            joining.set_exception(error)

    async def _attend(self) -> None:
        """Stays connected, and connects again for as long as a join is waiting."""
        started = warned = time.monotonic()
        while self._joining:
            try:
                left = self._deadline - time.monotonic()
                async with asyncio.timeout(max(left, 1)) as limit, connect(self.settings) as new:
                    limit.reschedule(None)
                    await self._converse(new)
            except OSError as error:
                now = time.monotonic()
                trouble = f"cannot reach the coordinator at {self.settings.address}"
                trouble += f" ({str(error) or 'no answer'})"
                if now > self._deadline:
                    self._fail(JoinError(f"{trouble} after {self.settings.join_timeout:g} s"))
                elif now - warned > 60:
                    _log.warning("%s; still trying", trouble)
                    warned = now
                await asyncio.sleep(min(max((now - started) / 20, 0.02), 0.5))
            except Exception as error:
                self._fail(error if isinstance(error, GanglineError) else JoinError(repr(error)))

    async def _converse(self, connection: Connection) -> None:
        self._outbox = asyncio.Queue()
        self._connection = connection
        if self._joining:
            self._ask_to_join(connection)
        reader = asyncio.create_task(self._read(connection))
        writer = asyncio.create_task(self._write(connection))
        usage = asyncio.create_task(report_usage(self.settings.devices, self._outbox.put_nowait))
        try:
            await asyncio.wait([reader, writer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._connection = None
            for task in (reader, writer, usage):
                task.cancel()
            if self.membership:
                self.membership.cut_off("coordinator", self._describe_loss(connection))
            outcomes = await asyncio.gather(reader, writer, usage, return_exceptions=True)
        if self._joining and self.settings.spare:  # it may have waited long past its deadline
            self._deadline = time.monotonic() + self.settings.join_timeout
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]

    def _describe_loss(self, connection: Connection) -> str:
        if connection.member.unanswered:
            how = f"has not answered for {patience(self.settings):g} s"
        else:
            how = "has closed the connection"
        return f"the coordinator at {self.settings.address} {how}"

    async def _write(self, connection: Connection) -> None:
        with suppress(OSError):
            while (message := await self._outbox.get()) is not None:
                await connection.send(message)
            return
        await asyncio.Future()  # the reader sees the loss too, after what had already arrived

    async def _read(self, connection: Connection) -> None:
        while True:
            match message := await connection.receive():
                case messages.Formed():
                    self._begin(connection, message)
                case messages.Finished():
                    self._fail(GroupFinished(f"group {self.settings.group!r} has finished its job"))
                case messages.Refused() if self._joining:
                    self._fail(JoinError(message.message))
                case messages.Refused() if self.membership:
                    self.membership.cut_off("coordinator", message.message)
                case messages.Waiting():
                    _log.warning("%s", message.message)
                case _ if self.membership:
                    self.membership.receive(message)

    def _begin(self, connection: Connection, formed: messages.Formed) -> None:
        joining, self._joining = self._joining, None
        if joining is None:
            return
        engine = connection.member.begin(
            formed.generation_id,
            formed.secret,
            formed.rank,
            formed.beat,
            self.settings.call_timeout,
        )
        self.membership = Membership(
            self.settings, formed, engine, self._send, connection.coordinator
        )
        joining.set_result(self.membership)


def open_session(settings: Settings) -> Session:
    return Session(settings) if settings.address is None else Remote(settings)
