"""The client side of the control protocol: connects, joins, and passes on what comes back.

It runs on a private event loop in a background thread, for the blocking and the asyncio API alike.
Messages about a live generation go to its `Membership`. If the connection is lost, that generation
ends, and a new connection is opened only when the program asks to join again.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from gangline._control.address import folder_of
from gangline._control.connection import Connection, connect, coordinator_timeout
from gangline._control.errors import GroupFinished, JoinError
from gangline._control.folder import FolderConnector
from gangline._control.membership import Membership
from gangline._control.session_base import Session
from gangline._control.settings import Settings
from gangline._control.snapshot import take_snapshot
from gangline._control.trace_file import TraceFile
from gangline._control.usage import report_usage
from gangline_coord.protocol import messages

_log = logging.getLogger("gangline")

_WARNING_INTERVAL = 60.0  # seconds between warnings that the coordinator cannot be reached
_STEP = 0.1  # seconds; a wait that is counted in steps loses only one to a stop of the process
_LEAVE_TIMEOUT = 2.0  # seconds to wait for the coordinator to take our Leave
_FLUSH_TIMEOUT = 1.0  # seconds to wait for it to take the end of our trace


@dataclass
class _PendingJoin:
    """A join that has no answer yet. It is sent again on each new connection."""

    joined: Future[Membership]
    remaining: float  # seconds of `join_timeout`; time for which the process is stopped is free
    sent_on: Connection | None = None  # the last connection on which it was sent
    stood_by: bool = False  # the coordinator has said that the job runs without this member


class Remote(Session):
    """A session with a coordinator."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._folder = FolderConnector(settings) if folder_of(settings.address or "") else None
        self._loop = asyncio.SelectorEventLoop()
        self._outbox: asyncio.Queue[messages.FromMember] = asyncio.Queue()
        self._leaving = asyncio.Event()
        self._connection: Connection | None = None
        self._connection_task: asyncio.Task[None] | None = None
        self._joining: _PendingJoin | None = None
        self._left = False  # the coordinator has taken our Leave
        self._trouble = ""  # why the last try to connect has failed
        self._thread = threading.Thread(target=self._run, name="gangline-control", daemon=True)
        self._thread.start()

    # On the caller's thread.

    def _request(self, joined: Future[Membership]) -> None:
        self._joining = _PendingJoin(joined, self.settings.join_timeout)
        if self._closed:  # by another thread, and the loop may have missed this request
            raise JoinError("this member closed while it was joining")
        self._post(self._advance_join)
        self._post(self._count_down, self._joining, time.monotonic())

    def _send(self, message: messages.FromMember) -> None:
        self._post(self._outbox.put_nowait, message)

    def _leave(self) -> None:
        if self.membership:
            self.membership.leave()
        self._post(self._leaving.set)
        self._thread.join()
        self._save_trace()

    def _save_trace(self) -> None:
        """Writes the job's timeline, if this member is the last to leave."""
        left, self._left, settings = self._left, False, self.settings
        # A folder's coordinator ends with its last member, and writes the file itself.
        if left and settings.trace and settings.address and not self._folder:
            whose = {"job": settings.job} if settings.job else {"group": settings.group}
            TraceFile(settings.trace).save(settings.address, settings.token, last=1, **whose)

    def _post(self, callback: Callable[..., object], *args: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed, and whoever waited has been told
            self._loop.call_soon_threadsafe(callback, *args)

    # On the loop's thread.

    def _run(self) -> None:
        # asyncio.run would start a thread as it ends, which an exiting interpreter may refuse.
        with closing(self._loop) as loop, ThreadPoolExecutor(None, "gangline-lookup") as helpers:
            loop.set_default_executor(helpers)
            loop.run_until_complete(self._run_until_closed())

    async def _run_until_closed(self) -> None:
        """Waits for `close`, then sends the Leave and stops the loop's other tasks."""
        await self._leaving.wait()
        self._fail_join(JoinError("this member closed while it was joining"))
        leave = self.membership.leave() if self.membership else messages.Leave(0, {})
        if self._connection:
            await self._flush_trace(self._connection)
        if self._connection and self._connection_task:
            self._outbox.put_nowait(leave)  # the coordinator answers by hanging up
            await asyncio.wait([self._connection_task], timeout=_LEAVE_TIMEOUT)
            self._left = self._connection_task.done()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _flush_trace(self, connection: Connection) -> None:
        """Waits until the last calls have arrived, or the Leave could overtake them."""
        connection.endpoint.flush_trace()
        deadline = time.monotonic() + _FLUSH_TIMEOUT
        while (
            self._connection
            and connection.endpoint.heartbeat.trace_pending
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.002)

    def _count_down(self, request: _PendingJoin | None, since: float) -> None:
        if request and request is self._joining:
            now = time.monotonic()
            request.remaining -= min(now - since, 2 * _STEP)
            self._loop.call_later(_STEP, self._count_down, request, now)

    def _advance_join(self) -> None:
        """If a join is pending, sends it, or starts to connect so that it can be sent."""
        request, connection = self._joining, self._connection
        if request is None or self._closed:
            return
        if connection is None:
            if not self._connection_task or self._connection_task.done():
                self._connection_task = self._loop.create_task(self._stay_connected())
        elif request.sent_on is not connection:
            connection.endpoint.forget()
            self._outbox.put_nowait(self._join_message(request, connection))
            request.sent_on = connection

    def _join_message(self, request: _PendingJoin, connection: Connection) -> messages.Join:
        settings, previous = self.settings, self._previous
        return messages.Join(
            group=settings.group,
            task=self._task(connection.contact),
            timeout=max(0.0, request.remaining),
            job=settings.job,
            size=settings.size,
            min_size=settings.min_size,
            rank=settings.rank,
            spare=settings.spare,
            generation=self._next_generation,
            previous_rank=previous.formed.rank if previous else None,
            previous_size=previous.formed.size if previous else None,
            # A folder's coordinator knows from its records whom to wait for.
            waited=request.sent_on is not None and not self._folder,
            stood_by=request.stood_by,
            data_version=messages.DATA_VERSION,
            trace=settings.trace is not None,
            tls=connection.tls,
        )

    @property
    def _advice(self) -> str:
        """What to set if the members do not find each other. Once they have, that is no cause."""
        return "" if self.membership else self.settings.advice

    def _fail_join(self, error: Exception) -> None:
        if request := self._joining:
            self._joining = None
            request.joined.set_exception(error)

    async def _stay_connected(self) -> None:
        """Stays connected, and connects again for as long as a join is waiting."""
        while request := self._joining:
            try:
                async with AsyncExitStack() as stack:
                    await self._exchange_messages(await self._connect_with_retries(request, stack))
            except JoinError as error:
                self._fail_join(JoinError(f"{error}{self._advice}"))
            except Exception as error:
                self._fail_join(JoinError(f"cannot join at {self.settings.address}: {error!r}"))

    async def _connect_with_retries(
        self, request: _PendingJoin, stack: AsyncExitStack
    ) -> Connection:
        """Connects, or raises JoinError when the request's time is up."""
        connecting = asyncio.create_task(self._connect(request, stack))
        # Even a request with no time left gets one try.
        limit = min(0.0, request.remaining - 1)
        warned = time.monotonic()
        try:
            while not (await asyncio.wait([connecting], timeout=_STEP))[0]:
                if request.remaining <= limit:
                    timeout = self.settings.join_timeout
                    raise JoinError(f"{self._describe_trouble()} after {timeout:g} s")
                if time.monotonic() - warned > _WARNING_INTERVAL:
                    _log.warning("%s; still trying%s", self._describe_trouble(), self._advice)
                    warned = time.monotonic()
            return connecting.result()
        finally:
            connecting.cancel()
            await asyncio.gather(connecting, return_exceptions=True)

    async def _connect(self, request: _PendingJoin, stack: AsyncExitStack) -> Connection:
        if self._folder:
            was_in_job = self._previous is not None or request.stood_by
            return await self._folder.connect(stack, was_in_job=was_in_job)
        settings, started = self.settings, time.monotonic()
        assert settings.address is not None
        self._trouble = ""
        while True:
            try:
                connection = connect(settings, settings.address, settings.token)
                return await stack.enter_async_context(connection)
            except OSError as error:
                self._trouble = str(error)
            await asyncio.sleep(min(max((time.monotonic() - started) / 20, 0.02), 0.5))

    def _describe_trouble(self) -> str:
        trouble = self._folder.trouble if self._folder else self._trouble
        return f"cannot reach the coordinator at {self.settings.address} ({trouble or 'no answer'})"

    async def _exchange_messages(self, connection: Connection) -> None:
        """Sends and receives until the connection is lost, and then ends the generation."""
        self._outbox = asyncio.Queue()
        self._connection = connection
        self._advance_join()
        helpers = [
            asyncio.create_task(self._write(connection)),
            asyncio.create_task(connection.probe(self.settings)),
            asyncio.create_task(connection.watch(self.settings)),
            asyncio.create_task(report_usage(self.settings.devices, self._outbox.put_nowait)),
        ]
        try:
            with suppress(OSError):
                while True:
                    self._handle(connection, await connection.receive())
        finally:
            self._connection = None
            # The coordinator may not have seen the loss, so report it on the heartbeat connection.
            # A member that is leaving does not, since that report could arrive before its Leave.
            if connection.probing and not self._leaving.is_set():
                connection.endpoint.give_up()
            if self.membership:
                self.membership.cut_off("coordinator", self._describe_loss(connection))
            for task in helpers:
                task.cancel()
            await asyncio.gather(*helpers, return_exceptions=True)
        if self._joining and self.settings.spare:  # a spare may have waited past its deadline
            self._joining.remaining = self.settings.join_timeout

    def _describe_loss(self, connection: Connection) -> str:
        if connection.unanswered:
            how = f"has not answered for {coordinator_timeout(self.settings):g} s"
            if trouble := connection.endpoint.heartbeat.trouble:
                how += f" (a heartbeat connection failed: {trouble.decode(errors='replace')!r})"
        else:
            how = "has closed the connection"
        return f"the coordinator at {self.settings.address} {how}"

    async def _write(self, connection: Connection) -> None:
        with suppress(OSError):  # the reader sees the loss too, after what had already arrived
            while True:
                await connection.send(await self._outbox.get())

    def _handle(self, connection: Connection, message: messages.FromCoordinator) -> None:
        match message:
            case messages.Formed() if self._joining:
                self._begin_generation(connection, message, self._joining)
            case messages.StandBy() if self._joining:
                self._joining.stood_by = True
            case messages.Finished():
                self._fail_join(
                    GroupFinished(f"group {self.settings.group!r} has finished its job")
                )
            case messages.Refused() if self._joining and self._joining.sent_on is connection:
                self._fail_join(JoinError(message.message + self._advice))
            case messages.Refused() if self.membership:
                self.membership.cut_off("coordinator", message.message)
            case messages.Waiting():
                _log.warning("%s%s", message.message, self._advice)
            case messages.Inspect():
                self._outbox.put_nowait(take_snapshot(self.membership))
            case _ if self.membership:
                self.membership.receive(message)

    def _begin_generation(
        self, connection: Connection, formed: messages.Formed, request: _PendingJoin
    ) -> None:
        engine = connection.endpoint.begin(
            formed.generation_id,
            formed.secret,
            formed.rank,
            formed.beat,
            self.settings.call_timeout,
            formed.trace,
        )
        self.membership = Membership(
            self.settings, formed, engine, self._send, connection.coordinator
        )
        self._joining = None
        self.stood_by = request.stood_by
        request.joined.set_result(self.membership)
