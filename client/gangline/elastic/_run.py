"""One member's way through the generations of an elastic job.

Each generation begins with an exchange of offers, from which all members draw one conclusion:

    nobody holds a snapshot                       the job fails
    one snapshot has failed too often             the job fails
    all hold the newest                           each rolls back to its own
    otherwise                                     a holder of the newest broadcasts it

In a job's first generation, each member holds the values that it was given, and rank 0's count as
the newest. A member that misses a generation no longer holds anything.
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

# After these, the same members may well do the same again.
_MAY_RECUR = ("mismatch", "timeout", "aborted", "link")


class _Dismissed(GroupFinished, SystemExit):
    """Uncaught, it ends a spare with status 0, before the script can save an untrained state."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 0


class _Stamp(NamedTuple):
    """Orders snapshots. Two with equal stamps are equal."""

    generation: int
    commits: int  # in that generation
    origin: int  # the generation's id, since a restarted coordinator may use a number again


class _Streak(msgspec.Struct, frozen=True):
    """Failures in a row that left the snapshot the same, and the last of them."""

    checksum: int
    length: int = 0
    outage: float = 0.0  # seconds lost to broken links, after the first
    links: int = 0  # how many of the failures were those
    spent: bool = False  # whether the last failure was one too many
    message: str = ""
    error: dict[str, Any] = {}


class _Offer(msgspec.Struct, frozen=True):
    stamp: _Stamp | None
    streak: _Streak | None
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

    Returns what it returned. Takes the settings of `join`. With `grow`, members that wait are
    admitted at the next commit, and otherwise when a generation fails. From one state, a mismatch,
    timeout or abort is retried `max_retries` times, and a broken link for `join_timeout`; then it
    is raised on every member. This member's own exception is never retried. If the job ends without
    this member, it raises a `GroupFinished` which, uncaught, ends the process with status 0.
    """
    if not callable(train) or not isinstance(state, State):
        given = f"{type(train).__name__} and {type(state).__name__}"
        raise TypeError(f"elastic.run() takes a function and an elastic.State, not {given}")
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValueError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}")
    session = open_session(replace(resolve(address, settings), spare=True))
    try:
        return _Member(session, train, state, bool(grow), max_retries).run()
    finally:
        session.close()


class _Member(Generic[T]):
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
        self._stamp: _Stamp | None = None
        self._streak: _Streak | None = None
        self._failure: GroupAborted | None = None  # the end of its last generation
        self._results: list[T] = []  # what `train` returned in that generation, if it did
        self._growing: Group | None = None  # the group, if it would take in more members

    def run(self) -> T:
        self._state._begin(self._committed)
        try:
            while group := self._join():
                try:
                    if self._take_part(group):
                        break
                except BaseException as error:
                    group.__exit__(type(error), error, error.__traceback__)
                    raise
            return self._results[0]
        finally:
            self._state._end()

    def _join(self) -> Group | None:
        """Returns None if the job has finished, with this member's part in it done."""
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

    def _take_part(self, group: Group) -> bool:
        """Returns whether this generation finished the job."""
        membership = self._session.membership
        assert membership is not None
        self._results.clear()
        began = time.monotonic()
        try:
            fatal = self._adopt(group, membership)
            if fatal is None:
                self._results.append(self._train(group, self._state))
            finish_job(group, "the end of elastic.run")
        except _Resize as resize:
            self._failure = resize.with_traceback(None)
            return False
        except GroupAborted as error:
            membership.raised(error)  # matters only if the error is about another group
            verdict = membership.error()
            if (verdict.reason, verdict.rank) == ("raised", group.rank):
                raise
            self._failed(verdict, time.monotonic() - began)
            return False
        if fatal:
            raise fatal
        return True

    def _adopt(self, group: Group, membership: Membership) -> GroupAborted | None:
        """Makes the state the same on all members, or returns the failure that ends the job."""
        formed, snapshot = membership.formed, self._state._snapshot
        skipped = self._failure and formed.generation > self._failure.generation + 1
        if self._stamp is None and not formed.resumed:
            self._stamp = _Stamp(formed.generation, -1, -formed.rank)
        elif skipped or self._session.stood_by or not snapshot.whole:
            self._stamp = None
        size = self._session.settings.size
        function = getattr(self._train, "__qualname__", type(self._train).__qualname__)
        mine = _Offer(self._stamp, self._streak, size, self._grow, function)
        offers = msgspec.convert(group.exchange(msgspec.to_builtins(mine)), list[_Offer])

        stamps = [offer.stamp for offer in offers]
        if not any(stamps):
            raise GanglineError(
                f"the state of group {self._session.settings.group!r} is lost: no member of "
                f"generation {formed.generation} was in the one before. Start again under a new "
                "`job` id, from a checkpoint if there is one"
            ) from self._failure
        root = stamps.index(max(filter(None, stamps)))
        if not any(offer.stamp and offer.function == function for offer in offers):
            raise GanglineError(
                f"this member came to run {function}, and group {self._session.settings.group!r} "
                f"is running {offers[root].function}; give each elastic.run() a `group` of its own"
            )
        streak = self._streak = offers[root].streak
        if streak and streak.spent:
            error = aborted(streak.message, **streak.error)
            error.add_note(f"elastic.run gave up: it failed {streak.length} times from one state")
            return error
        if len(set(stamps)) > 1:
            snapshot.share(group, root, self._state._originals.gpu)
        self._stamp = _Stamp(formed.generation, 0, formed.generation_id)
        self._state._roll_back()

        room = min(offer.size or limits.MAX_MEMBERS for offer in offers) - group.size
        self._growing = group if room and offers[root].grow else None
        return None

    def _committed(self) -> None:
        assert self._stamp is not None
        self._stamp = self._stamp._replace(commits=self._stamp.commits + 1)
        if group := self._growing:
            group.barrier("commit")
            if group.spares:
                message = "more members were waiting to join"
                raise _Resize(message, generation=group.generation, rank=None, reason="resize")

    def _failed(self, error: GroupAborted, lasted: float) -> None:
        self._failure = error
        level = logging.INFO if error.reason == "resize" else logging.WARNING
        _log.log(level, "generation %d has ended: %s", error.generation, error.args[0])
        if error.reason not in _MAY_RECUR:
            return
        checksum, streak = self._state._snapshot.checksum(), self._streak
        if streak is None or streak.checksum != checksum:
            streak = _Streak(checksum)
        streak = replace(streak, length=streak.length + 1, message=error.args[0], error=vars(error))
        if error.reason == "link":  # a network may heal, so it gets as long as a lost member does
            outage = streak.outage + lasted if streak.links else 0.0
            streak = replace(streak, outage=outage, links=streak.links + 1)
        excess = streak.length - streak.links - self._max_retries
        if excess > 2:  # the members cannot even agree to give up
            raise error
        spent = excess > 0 or streak.outage > self._session.settings.join_timeout
        self._streak = replace(streak, spent=spent)


class _Resize(GroupAborted):
    """Leaves `train` at a commit, on every member, to make room."""
