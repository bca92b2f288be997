"""A member's place in one generation: what it has asked the coordinator, and how it all ended."""

import os
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from gangline import _native, _network
from gangline._errors import GroupAborted, aborted
from gangline._settings import Settings
from gangline_coord.protocol import limits, messages
from gangline_coord.protocol.messages import Ended, Report


class Membership:
    """Safe to use from any thread."""

    def __init__(
        self,
        settings: Settings,
        formed: messages.Formed,
        engine: _native.Generation,
        send: Callable[[messages.FromMember], None],
        coordinator: str,
    ) -> None:
        self.settings = settings
        self.formed = formed
        self.engine = engine
        self.spares = formed.spares
        self._id = formed.generation_id
        self._send = send
        self._coordinator = coordinator
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a signal handler may abort or close
        self._questions: dict[Hashable, Future[Any]] = {}
        self._report: Report | None = None
        self._verdict: Future[Ended] = Future()
        self._tasks: list[messages.Task] | None = None
        self._cleanups: list[Callable[[], None]] = []
        self._closed = False
        if formed.contacts is not None:
            self._place(formed.contacts)

    # Questions for the coordinator.

    def arrive(self, **fields: Any) -> messages.Release:
        message = messages.Arrive(self._id, **fields)
        release: messages.Release = self._ask((message.lane, message.call), message)
        self.spares = release.spares
        return release

    def tasks(self) -> list[messages.Task]:
        if self._tasks is None:
            self._tasks = self._fetch("roster").tasks
        return self._tasks

    def connect(self) -> None:
        """Makes sure that the engine knows its peers, which a large group must fetch."""
        if not self.engine.connected:
            self._place(self._fetch("contacts").contacts)

    def _place(self, contacts: Sequence[messages.Contact]) -> None:
        self.engine.connect(*_network.place_peers(contacts, self.formed.rank, self._coordinator))

    def _fetch(self, what: Literal["roster", "contacts"]) -> Any:
        return self._ask(what, messages.Fetch(self._id, what))

    def _ask(self, key: Hashable, message: messages.FromMember) -> Any:
        with self._lock:
            if self._closed or (self._verdict.done() and not isinstance(message, messages.Fetch)):
                raise self.error()
            answer = self._questions.get(key)
            if answer is None:
                answer = self._questions[key] = Future()
                self._send(message)
        if answer.result() is None:
            raise self.error()
        return answer.result()

    def receive(self, message: messages.FromCoordinator) -> None:
        if getattr(message, "generation_id", None) != self._id:
            return
        match message:
            case messages.Release():
                self._answer((message.lane, message.call), message)
            case messages.Roster():
                self._answer("roster", message)
            case messages.Contacts():
                self._answer("contacts", message)
            case Ended():
                self._end(message)

    def _answer(self, key: Hashable, message: object) -> None:
        with self._lock:
            if answer := self._questions.pop(key, None):
                answer.set_result(message)

    # The end of the generation.

    def abort(self, message: str) -> None:
        self._tell(Report(self._id, "aborted", _clip(f"aborted the group: {message}")))

    def raised(self, error: BaseException) -> None:
        summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
        detail = "".join(traceback.format_exception(error))
        self._tell(Report(self._id, "raised", _clip(f"raised {summary}"), _clip(detail)))

    def explain(
        self, error: BaseException, lane: _native.Lane, members: list[int] | None
    ) -> BaseException:
        """Ends the generation for a call that `error` stopped, and returns what to raise."""
        if not isinstance(error, _native.Fault):
            self.raised(error)
            return error
        kind, message, peer = error.args
        if kind != "ended":
            call, description = lane.last_call()
            if kind == "timeout":
                message = f"{message} in {description}"
            self._tell(Report(self._id, kind, message, "", peer, lane.id, call, members))
        return self.error()

    def _tell(self, report: Report) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._report is None and not self._verdict.done():
                self._report = report
                self._send(report)
        self.engine.end()

    def error(self) -> GroupAborted:
        """Waits a short while for the verdict. Without one, goes by what this member saw."""
        try:
            self._verdict.result(max(1, 4 * self.formed.beat) + self.settings.liveness)
        except TimeoutError:
            self.cut_off("coordinator", "the coordinator gave no verdict")
        ended = self._verdict.result()
        return aborted(
            ended.message,
            generation=self.formed.generation,
            rank=ended.rank,
            reason=ended.reason,
            detail=ended.detail,
        )

    def cut_off(self, reason: messages.Reason, message: str) -> None:
        """Ends the generation here, since no more will be heard from the coordinator."""
        me = self.formed.rank
        ended = Ended(self._id, reason, me if reason == "left" else None, message)
        with self._lock:
            # A link that breaks as the coordinator goes is most likely an effect of that.
            if (seen := self._report) and seen.reason != "link":
                subject = "" if seen.reason == "mismatch" else f"rank {me} "
                blamed = me if seen.reason in ("raised", "aborted") else seen.peer
                ended = Ended(self._id, seen.reason, blamed, subject + seen.message, seen.detail)
            elif seen:
                message += f", and the link to rank {seen.peer} broke: {seen.message}"
                ended = Ended(self._id, reason, ended.rank, message)
            self._closed = True
            self._end(ended)
            for key in list(self._questions):
                self._answer(key, None)

    def _end(self, ended: Ended) -> None:
        with self._lock:
            if not self._verdict.done():
                self._verdict.set_result(ended)
            for key in [key for key in self._questions if isinstance(key, tuple)]:
                self._answer(key, None)
        self.engine.end()

    def on_close(self, cleanup: Callable[[], None]) -> bool:
        """Returns False, and does nothing, if it is too late for that."""
        with self._lock:
            if not self._closed:
                self._cleanups.append(cleanup)
            return not self._closed

    def close(self, *, leaving: bool) -> None:
        """Stops this member's calls and frees what they used: to leave, or else to rejoin."""
        if not leaving:
            self.cut_off("resize", f"generation {self.formed.generation} ended with rejoin()")
        else:
            if not self._verdict.done():
                self._send(messages.Leave(self._id, self.engine.finished()))
            self.cut_off("left", f"rank {self.formed.rank} has closed its group")
        self.engine.close()
        while self._cleanups:
            self._cleanups.pop()()


def _clip(text: str) -> str:
    """Fits `text` in a Report, keeping both ends."""
    text = text.encode(errors="backslashreplace").decode()
    half = (limits.MAX_TEXT - 5) // 2
    return text if len(text) <= limits.MAX_TEXT else f"{text[:half]} ... {text[-half:]}"
