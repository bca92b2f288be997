"""A member's place in one generation: what it has asked the coordinator, and how it all ended.

Any thread may call in at any time, and so may a signal handler in the middle of another method,
which rules out locks. Instead, each side of a race first publishes what it has done, and then looks
at what the other side has.
"""

import os
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Literal, TypeVar

from gangline import _native
from gangline._control import network
from gangline._control.errors import GroupAborted, aborted
from gangline._control.settings import Settings
from gangline_coord.protocol import limits, messages
from gangline_coord.protocol.messages import Ended, Report

T = TypeVar("T")

_GLANCES = 20  # a wait for the verdict is split, so that a pause of this process counts for little


class _Once(Generic[T]):
    """A value that can be waited for. The first `set` wins."""

    def __init__(self) -> None:
        self._offers: list[T] = []
        self._gate = threading.Lock()
        self._gate.acquire()
        self._openers = iter([self._gate.release])

    def set(self, value: T) -> None:
        self._offers.append(value)
        for open_gate in self._openers:
            open_gate()

    def is_set(self) -> bool:
        return bool(self._offers)

    def wait(self, seconds: float) -> bool:
        if not self._offers and self._gate.acquire(timeout=seconds):
            self._gate.release()
        return self.is_set()

    def get(self) -> T:
        if not self._offers:
            with self._gate:
                pass
        return self._offers[0]


class Membership:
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
        self._id = formed.generation_id
        self._send = send
        self._coordinator = coordinator
        self._pid = os.getpid()
        self._meetings: dict[Hashable, _Once[Any]] = {}  # by lane and call; None answers a failure
        self._fetches: dict[Hashable, _Once[Any]] = {}  # these are answered after the verdict too
        self._report: Report | None = None
        self._verdict: _Once[Ended] = _Once()
        self._tasks: list[messages.Task] | None = None
        self._cleanups: list[Callable[[], None]] = []
        self._cut_off = self._released = False
        if formed.contacts is not None:
            self._place(formed.contacts)

    def check_process(self) -> None:
        """A forked child has none of the threads, and may find their locks held for ever."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use its parent's group")

    # Questions for the coordinator.

    def arrive(self, **fields: Any) -> messages.Release:
        message = messages.Arrive(self._id, **fields)
        answer = self._meetings[message.lane, message.call] = _Once[Any]()
        release: messages.Release = self._ask(message, answer, too_late=self._verdict.is_set())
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
        self.engine.connect(*network.place_peers(contacts, self.formed.rank, self._coordinator))

    def _fetch(self, what: Literal["roster", "contacts"]) -> Any:
        self.check_process()
        answer = self._fetches.setdefault(what, _Once())
        return self._ask(messages.Fetch(self._id, what), answer, too_late=self._cut_off)

    def _ask(self, message: messages.FromMember, answer: _Once[Any], *, too_late: bool) -> Any:
        if not too_late:
            self._send(message)
            if answer.get() is not None:
                return answer.get()
        raise self.error()

    def receive(self, message: messages.FromCoordinator) -> None:
        if getattr(message, "generation_id", None) != self._id:
            return
        match message:
            case messages.Release():
                _answer(self._meetings, (message.lane, message.call), message)
            case messages.Roster():
                _answer(self._fetches, "roster", message)
            case messages.Contacts():
                _answer(self._fetches, "contacts", message)
            case Ended():
                self._end(message)

    # The end of the generation.

    def abort(self, message: str) -> None:
        self._tell(Report(self._id, "aborted", _clip(f"aborted the group: {message}")))

    def raised(self, error: BaseException) -> None:
        if not self._verdict.is_set():
            summary = _summarize(error)
            detail = "".join(traceback.format_exception(error))
            self._tell(Report(self._id, "raised", _clip(f"raised {summary}"), _clip(detail)))

    def explain(
        self, error: BaseException, lane: _native.Communicator, members: list[int] | None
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
        if self._report is None and not self._verdict.is_set():
            self._report = report
            self._send(report)
        self.engine.end()

    def error(self) -> GroupAborted:
        """Waits a short while for the verdict. Without one, goes by what this member saw."""
        longest = max(1, 4 * self.formed.beat) + self.settings.liveness
        if not any(self._verdict.wait(longest / _GLANCES) for _ in range(_GLANCES)):
            self.cut_off("coordinator", f"the coordinator gave no verdict in {longest:g} s")
        ended = self._verdict.get()
        return aborted(
            ended.message,
            generation=self.formed.generation,
            rank=ended.rank,
            reason=ended.reason,
            detail=ended.detail,
        )

    def leave(self) -> messages.Leave:
        """Ends this member's calls, and returns what tells the coordinator how far it got."""
        self.cut_off("left", f"rank {self.formed.rank} has closed its group")
        return messages.Leave(self._id, self.engine.finished())

    def cut_off(self, reason: messages.Reason, message: str) -> None:
        """Ends the generation here, since no more will be heard from the coordinator."""
        me = self.formed.rank
        ended = Ended(self._id, reason, me if reason == "left" else None, message)
        # A link that breaks as the coordinator goes is most likely an effect of that.
        if (seen := self._report) and seen.reason != "link":
            subject = "" if seen.reason == "mismatch" else f"rank {me} "
            blamed = me if seen.reason in ("raised", "aborted") else None
            ended = Ended(self._id, seen.reason, blamed, subject + seen.message, seen.detail)
        elif seen:
            message += f", and the link to rank {seen.peer} broke: {seen.message}"
            ended = Ended(self._id, reason, ended.rank, message)
        self._end(ended)
        self._cut_off = True
        for key in self._fetches.copy():
            _answer(self._fetches, key, None)

    def _end(self, ended: Ended) -> None:
        self._verdict.set(ended)
        self.engine.end()
        for key in self._meetings.copy():
            _answer(self._meetings, key, None)

    def on_close(self, cleanup: Callable[[], None]) -> None:
        """`release` calls `cleanup`, perhaps more than once. If that is past, this does."""
        self._cleanups.append(cleanup)
        if self._released:
            cleanup()

    def release(self) -> None:
        """Frees the links, threads and memory of a generation that has ended."""
        self._released = True
        self.engine.close()
        for cleanup in self._cleanups:
            cleanup()
        self._cleanups.clear()


def _answer(questions: dict[Hashable, _Once[Any]], key: Hashable, message: object) -> None:
    if answer := questions.pop(key, None):
        answer.set(message)


def _summarize(error: BaseException) -> str:
    """The first line of the error's type and text. A syntax error indents its source above that."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return next(line for line in lines if not line.startswith(" "))


def _clip(text: str) -> str:
    """Fits `text` in a Report, keeping both ends."""
    text = text.encode(errors="backslashreplace").decode()
    half = (limits.MAX_TEXT - 5) // 2
    return text if len(text) <= limits.MAX_TEXT else f"{text[:half]} ... {text[-half:]}"
