"""The loop that takes one member through the generations of an elastic job.

Each generation begins with an exchange in which every member reports the version of its snapshot,
if it has one. All members see the same reports, so all act on the same row of this table:

    no member has a snapshot                   the state is lost, and the job fails
    the newest has failed too many times       the job fails with the last of those failures
    every member has the newest                each rolls back to its own copy
    otherwise                                  a member that has the newest broadcasts it

In a job's first generation each member's snapshot is the values that it was given, and rank 0's
counts as the newest. A member that has missed a generation reports no snapshot, because the others
may have committed without it.

The generation then runs `train`, and ends with a barrier that tells the coordinator that the job
has finished. If it fails before that, the member joins the next generation.
"""

import logging
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, Unpack

import msgspec
from msgspec.structs import replace

from gangline._control.errors import GanglineError, GroupAborted, GroupFinished, JoinError, aborted
from gangline._control.membership import Membership
from gangline._control.session import Session, open_session
from gangline._control.settings import Options, resolve
from gangline._ops.group import Group, finish_job, join_next
from gangline.elastic._state import State
from gangline_coord.protocol import limits

T = TypeVar("T")

_log = logging.getLogger("gangline")

# The same members can go on after these failures and may repeat them, so retries are limited.
_MAY_RECUR = ("mismatch", "timeout", "aborted", "link")


class _Dismissed(GroupFinished, SystemExit):
    """Raised on a member that the job finished without.

    It is also a `SystemExit`. So if it is not caught, the process ends with status 0 before the
    script can save a state that was never trained.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 0


class _Version(NamedTuple):
    """The age of a snapshot. A later one compares greater, and equal ones hold equal values."""

    generation: int
    commits: int  # in that generation
    origin: int  # the generation's id, since a restarted coordinator may use a number again


class _FailureStreak(msgspec.Struct, frozen=True):
    """The failures in a row during which the snapshot did not change, and the last of them."""

    checksum: int  # of that snapshot
    length: int = 0
    outage: float = 0.0  # seconds lost to broken links, after the first
    links: int = 0  # how many of the failures were broken links
    spent: bool = False  # whether the retries are used up
    message: str = ""
    error: dict[str, Any] = {}


class _StateReport(msgspec.Struct, frozen=True):
    """What each member tells the others at the start of a generation."""

    version: _Version | None = msgspec.field(name="stamp")  # its released name on the wire
    streak: _FailureStreak | None
    size: int | None
    grow: bool
    function: str  # the name of `train`


def run(
    train: Callable[[Group, State], T],
    state: State,
    address: str | None = None,
    *,
    grow: bool = False,
    max_retries: int = 3,
    **settings: Unpack[Options],
) -> T:
    """Calls `train(group, state)` in each generation, until it has returned on every member.

    Returns what `train` returned, and takes the settings of `join`. With `grow`, members that are
    waiting are admitted at the next commit. Without it, they are admitted when a generation fails.

    While the committed state stays the same, a mismatch, timeout or abort is retried `max_retries`
    times, and a broken link is retried for `join_timeout` seconds. After that the error is raised
    on every member. An exception that `train` itself raises on this member is never retried.

    If the job finishes without this member, `GroupFinished` is raised. If that is not caught, it
    ends the process with status 0.
    """
    if not callable(train) or not isinstance(state, State):
        given = f"{type(train).__name__} and {type(state).__name__}"
        raise TypeError(f"elastic.run() takes a function and an elastic.State, not {given}")
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValueError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}")
    session = open_session(replace(resolve(address, settings), spare=True))
    try:
        return _ElasticLoop(session, train, state, bool(grow), max_retries).run()
    finally:
        session.close()


class _ElasticLoop(Generic[T]):
    """One call of `run`, with what it remembers from one generation to the next."""

    def __init__(
        self,
        session: Session,
        train: Callable[[Group, State], T],
        state: State,
        grow: bool,
        max_retries: int,
    ) -> None:
        self._session = session
        self._train = train
        self._state = state
        self._grow = grow
        self._max_retries = max_retries
        self._version: _Version | None = None
        self._streak: _FailureStreak | None = None
        self._failure: GroupAborted | None = None  # what ended this member's last generation
        self._results: list[T] = []  # what `train` returned in that generation, if it did
        self._growing: Group | None = None  # the group, if commits may admit more members

    def run(self) -> T:
        self._state._begin(self._committed)
        try:
            while group := self._join():
                try:
                    if self._run_generation(group):
                        break
                except BaseException as error:
                    group.__exit__(type(error), error, error.__traceback__)
                    raise
            return self._results[0]
        finally:
            self._state._end()

    def _join(self) -> Group | None:
        """Joins the next generation. Returns None if the job is over and `train` had returned."""
        try:
            return join_next(self._session)
        except GroupFinished as finished:
            if self._results:
                return None
            _log.warning("%s without this member", finished)
            raise _Dismissed(str(finished)) from self._failure
        except JoinError as error:
            if self._failure is None:
                raise
            message = f"{error}. The last generation ended because {self._failure.args[0]}"
            raise JoinError(message) from self._failure

    def _run_generation(self, group: Group) -> bool:
        """Agrees on the state and calls `train`. Returns whether that finished the job."""
        membership = self._session.membership
        assert membership is not None
        self._results.clear()
        began = time.monotonic()
        try:
            fatal = self._agree_on_state(group, membership)
            if fatal is None:
                self._results.append(self._train(group, self._state))
            finish_job(group, "the end of elastic.run")
        except _Resize as resize:
            self._failure = resize.with_traceback(None)
            return False
        except GroupAborted as error:
            # The error may be about some other group that `train` uses. Reporting it then ends this
            # generation as the member's own exception. If this one has ended, it does nothing.
            membership.raised(error)
            verdict = membership.error()
            if (verdict.reason, verdict.rank) == ("raised", group.rank):
                raise
            self._failed(verdict, time.monotonic() - began)
            return False
        if fatal:
            raise fatal
        return True

    def _agree_on_state(self, group: Group, membership: Membership) -> GroupAborted | None:
        """Makes the state the same on all members, or returns the failure that ends the job."""
        formed, snapshot = membership.formed, self._state._snapshot
        skipped = self._failure and formed.generation > self._failure.generation + 1
        if self._version is None and not formed.resumed:
            # A new job. The version is below that of any commit, and highest on rank 0.
            self._version = _Version(formed.generation, -1, -formed.rank)
        elif skipped or self._session.stood_by or not snapshot.complete:
            self._version = None
        size = self._session.settings.size
        function = getattr(self._train, "__qualname__", type(self._train).__qualname__)
        mine = _StateReport(self._version, self._streak, size, self._grow, function)
        reports = msgspec.convert(group.exchange(msgspec.to_builtins(mine)), list[_StateReport])

        versions = [report.version for report in reports]
        if not any(versions):
            raise GanglineError(
                f"the state of group {self._session.settings.group!r} is lost: no member of "
                f"generation {formed.generation} was in the one before. Start again under a new "
                "`job` id, from a checkpoint if there is one"
            ) from self._failure
        root = versions.index(max(filter(None, versions)))
        if not any(report.version and report.function == function for report in reports):
            raise GanglineError(
                f"this member came to run {function}, and group {self._session.settings.group!r} "
                f"is running {reports[root].function}; give each elastic.run() a `group` of its own"
            )
        streak = self._streak = reports[root].streak
        if streak and streak.spent:
            error = aborted(streak.message, **streak.error)
            error.add_note(f"elastic.run gave up: it failed {streak.length} times from one state")
            return error
        if len(set(versions)) > 1:
            snapshot.share(group, root, self._state._originals.gpu)
        self._version = _Version(formed.generation, 0, formed.generation_id)
        self._state._roll_back()

        room = min(report.size or limits.MAX_MEMBERS for report in reports) - group.size
        self._growing = group if room and reports[root].grow else None
        return None

    def _committed(self) -> None:
        """Counts a commit. In a growing group, also ends the generation if spares are waiting."""
        assert self._version is not None
        self._version = self._version._replace(commits=self._version.commits + 1)
        if group := self._growing:
            group.barrier("commit")
            if group.spares:
                message = "more members were waiting to join"
                raise _Resize(message, generation=group.generation, rank=None, reason="resize")

    def _failed(self, error: GroupAborted, lasted: float) -> None:
        """Logs a generation's failure, and counts it against the retries if it may recur."""
        self._failure = error
        level = logging.INFO if error.reason == "resize" else logging.WARNING
        _log.log(level, "generation %d has ended: %s", error.generation, error.args[0])
        if error.reason not in _MAY_RECUR:
            return
        checksum, streak = self._state._snapshot.checksum(), self._streak
        if streak is None or streak.checksum != checksum:
            streak = _FailureStreak(checksum)
        streak = replace(streak, length=streak.length + 1, message=error.args[0], error=vars(error))
        if error.reason == "link":  # a network may heal, so it gets as long as a lost member does
            outage = streak.outage + lasted if streak.links else 0.0
            streak = replace(streak, outage=outage, links=streak.links + 1)
        excess = streak.length - streak.links - self._max_retries
        # Members give up together in the next exchange. If that keeps failing too, give up alone.
        if excess > 2:
            raise error
        spent = excess > 0 or streak.outage > self._session.settings.join_timeout
        self._streak = replace(streak, spent=spent)


class _Resize(GroupAborted):
    """Raised by the same commit on every member, so that a larger generation can form."""
