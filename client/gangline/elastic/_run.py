"""The loop that takes one member through the generations of an elastic job.

Each generation begins with an exchange in which every member reports the version of its snapshot,
if it has one. All members see the same reports, so all act on the same row of this table:

    no member has a snapshot                   the state is lost, and the job fails
    the newest has failed too many times       the job fails with the last of those failures
    every member has the newest                each rolls back to its own copy
    otherwise                                  a member that has the newest broadcasts it

In a job's first generation each member's snapshot is the values that it was given, and rank 0's
counts as the newest. A member that has missed a generation reports no snapshot, because the others
may have committed without it, unless the coordinator knows that they never passed that exchange. If
the job has checkpoints, the newest of them takes the place of rank 0's values, and of a state that
is lost.

The generation then runs `train`, and ends with a barrier that tells the coordinator that the job
has finished. If it fails before that, the member joins the next generation. `_drain.py` says how
the members of a machine that is taken away leave the job.
"""

import logging
import numbers
import os
import signal
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar, Unpack

import msgspec
from msgspec.structs import replace

from gangline._control.errors import GanglineError, GroupAborted, GroupFinished, JoinError, aborted
from gangline._control.membership import Membership
from gangline._control.session import Session, open_session
from gangline._control.settings import Options, resolve
from gangline._ops.group import Group, finish_job, join_next, session_of
from gangline.elastic._checkpoint import fit
from gangline.elastic._checkpoint.folder import Folder
from gangline.elastic._checkpoint.reading import TIMEOUT, Resumed, Resumption
from gangline.elastic._checkpoint.writer import Writer
from gangline.elastic._drain import Drain
from gangline.elastic._snapshot import Snapshot
from gangline.elastic._state import State
from gangline_coord.protocol import limits

T = TypeVar("T")

_log = logging.getLogger("gangline")

# The same members can go on after these failures and may repeat them, so retries are limited.
_MAY_RECUR = ("mismatch", "timeout", "aborted", "link")

_UNEVEN = (
    "%s differed between ranks %d and %d, and every member now has the value of rank %d. A State "
    "must be the same on all members: all-reduce such a value, or derive it from group.rank"
)


class _Dismissed(GroupFinished, SystemExit):
    """Raised on a member that the job finished without, or that has been drained.

    It is also a `SystemExit`. So if it is not caught, the process ends before the script can save a
    state that was never trained.
    """

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.code = status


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
    commits: int = 0  # of the job, over all its runs
    has_folder: bool = False  # for checkpoints
    launcher: str | None = None  # tells apart the launchers that may drain their members


def run(
    train: Callable[[Group, State], T],
    state: State,
    address: str | Group | None = None,
    *,
    grow: bool = False,
    max_retries: int = 3,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 300.0,
    checkpoint_timeout: float = TIMEOUT,
    **settings: Unpack[Options],
) -> T:
    """Calls `train(group, state)` in each generation, until it has returned on every member.

    Returns what `train` returned, and takes the settings of `join`. With `grow`, members that are
    waiting are admitted at the next commit. Without it, they are admitted when a generation fails.

    While the committed state stays the same, a mismatch, timeout or abort is retried `max_retries`
    times, and a broken link is retried for `join_timeout` seconds. After that the error is raised
    on every member. An exception that `train` itself raises on this member is never retried.

    `checkpoint` is a folder or an fsspec URL. A new job resumes from the newest checkpoint there.
    The committed state is written to it in the background every `checkpoint_every` seconds, and at
    the end. A read or write is given up after `checkpoint_timeout` seconds without progress.

    In place of an address, a task that has a group already, as on Spark, gives that group. `train`
    then runs in that one generation. A failure is raised, and the runner's next attempt resumes
    from the checkpoint.

    If the job finishes without this member, `GroupFinished` is raised. If that is not caught, it
    ends the process with status 0. A member that `gangline run --preemptible` takes out of the job
    gets the same error, and ends with status 143.
    """
    if not callable(train) or not isinstance(state, State):
        given = f"{type(train).__name__} and {type(state).__name__}"
        raise TypeError(f"elastic.run() takes a function and an elastic.State, not {given}")
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValueError(f"max_retries must be a whole number, 0 or more, not {max_retries!r}")
    if isinstance(address, Group):
        session = _session_of_given(address, grow, settings)
        writer = _make_writer(checkpoint, checkpoint_every, checkpoint_timeout)
        return _ElasticLoop(session, train, state, False, 0, writer, given=address).run()
    resolved = replace(resolve(address, settings), spare=True)
    writer = _make_writer(checkpoint, checkpoint_every, checkpoint_timeout)
    session = open_session(resolved)
    try:
        return _ElasticLoop(session, train, state, bool(grow), max_retries, writer).run()
    finally:
        session.close()


def _session_of_given(group: Group, grow: bool, settings: Options) -> Session:
    if names := [*settings, *(["grow"] if grow else [])]:
        raise ValueError(f"this group has formed already, so it takes no {', '.join(names)}")
    if (session := session_of(group)) is None:
        raise ValueError("elastic.run() needs a whole, current group; this is a part or an old one")
    return session


def _make_writer(checkpoint: object, every: float, timeout: float) -> Writer:
    if not isinstance(every, numbers.Real) or not every >= 0:
        raise ValueError(f"checkpoint_every must be a number of seconds, 0 or more, not {every!r}")
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise ValueError(f"checkpoint_timeout must be a number of seconds above 0, not {timeout!r}")
    if checkpoint is None:
        return Writer(None, every, timeout)
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a folder or a URL, not {checkpoint!r}")
    if not (where := os.fsdecode(checkpoint)):
        raise ValueError("checkpoint is empty; give a folder or a URL, or None for no checkpoints")
    return Writer(Folder.open(where, timeout), every, timeout)


class _ElasticLoop(Generic[T]):
    """One call of `run`, with what it remembers from one generation to the next."""

    def __init__(
        self,
        session: Session,
        train: Callable[[Group, State], T],
        state: State,
        grow: bool,
        max_retries: int,
        writer: Writer,
        given: Group | None = None,
    ) -> None:
        self._given = given  # the caller's own group, whose generation is the only one
        self._session = session
        self._train = train
        self._state = state
        self._grow = grow
        self._max_retries = max_retries
        self._writer = writer
        self._version: _Version | None = None
        self._streak: _FailureStreak | None = None
        self._failure: GroupAborted | None = None  # what ended this member's last generation
        self._results: list[T] = []  # what `train` returned in that generation, if it did
        self._growing: Group | None = None  # the group, if commits may admit more members
        self._drain = Drain(session.settings, enabled=given is None)
        self._draining: Group | None = None  # the group, if members may leave at a commit
        self._uneven: set[str] = set()  # the keys that are known to differ between members

    def run(self) -> T:
        self._state._begin(self._committed)
        try:
            if self._writer.folder:
                snapshot = self._state._snapshot
                self._writer.initial = fit.outline(snapshot.skeleton, snapshot.specs)
            while group := self._join():
                try:
                    if self._run_generation(group):
                        break
                except BaseException as error:
                    group.__exit__(type(error), error, error.__traceback__)
                    raise
            return self._results[0]
        except BaseException as error:
            # This member has left the group by now, so no other waits for the write.
            if self._version and not isinstance(error, _Dismissed):
                alone = type(error) is JoinError or error is self._failure
                lost = self._failure.rank if self._failure and alone else None
                self._writer.rescue(self._state._snapshot, lost)
            raise
        finally:
            self._state._end()

    def _join(self) -> Group | None:
        """Joins the next generation. Returns None if the job is over and `train` had returned."""
        if self._given:
            if self._failure:
                raise self._failure
            return self._given
        try:
            if not (joining := self._drain.join(self._session, self._version is not None)):
                self._leave()
            return join_next(self._session, joining)
        except _Dismissed:
            raise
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

    def _leave(self) -> NoReturn:
        """Takes this member out of a job that goes on, or that will resume from a checkpoint."""
        # If others have the state, they should not wait for the write. If not, staying connected
        # until it is done keeps newcomers from resuming from an older checkpoint.
        if self._drain.state_stays:
            self._session.close()
        if self._version:
            lost = self._failure.rank if self._failure else None
            self._writer.leave(self._drain.writers, lost, self._state._snapshot)
        message = "this member has left the job, because its launcher got SIGTERM"
        raise _Dismissed(message, 128 + signal.SIGTERM)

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
                self._writer.finish(group, self._state._snapshot)
            if self._given:  # its job goes on after this call
                group.barrier("the end of elastic.run")
            else:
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
        formed = membership.formed
        skipped = self._failure and formed.generation > self._failure.generation + 1
        up_to_date = self._version is not None and self._version.origin == formed.last_begun
        outdated = (skipped or self._session.stood_by) and not up_to_date
        # A new coordinator may not know that the job had begun, but the launcher does. The variable
        # is removed, because it is not about any later `run` in this process.
        late = os.environ.pop("GANGLINE_LATE", "") == self._session.settings.job
        if self._version is None and (self._given or not (formed.resumed or late)):
            # A new job. The version is below that of any commit, and highest on rank 0.
            self._version = _Version(formed.generation, -1, -formed.rank)
        elif outdated or not self._state._snapshot.complete:
            self._version = None
        size = self._session.settings.size
        function = getattr(self._train, "__qualname__", type(self._train).__qualname__)
        progress = self._writer.commits, self._writer.folder is not None
        grow, launcher = self._grow or self._drain.possible, self._drain.launcher
        mine = _StateReport(self._version, self._streak, size, grow, function, *progress, launcher)
        reports = msgspec.convert(group.exchange(msgspec.to_builtins(mine)), list[_StateReport])

        versions = [report.version for report in reports]
        root = versions.index(max(filter(None, versions), default=None))
        newest = versions[root]
        if newest and not any(each.version and each.function == function for each in reports):
            raise GanglineError(
                f"this member came to run {function}, and group {self._session.settings.group!r} "
                f"is running {reports[root].function}; give each elastic.run() a `group` of its own"
            )
        streak = self._streak = reports[root].streak
        if streak and streak.spent:
            error = aborted(streak.message, **streak.error)
            error.add_note(f"elastic.run gave up: it failed {streak.length} times from one state")
            return error
        source, commits, self._writer.saved = root, reports[root].commits, None
        with_folders = [rank for rank, report in enumerate(reports) if report.has_folder]
        untrained = newest is None or newest.commits < 0
        must_share, comparable = len(set(versions)) > 1, versions.count(newest) > 1
        if with_folders and untrained and (resumed := self._resume(group, lost=newest is None)):
            commits = self._writer.saved = resumed.commits
            source, must_share, comparable = resumed.rank, True, False
        elif newest is None:
            raise GanglineError(
                f"the state of group {self._session.settings.group!r} is lost: no member of "
                f"generation {formed.generation} was in the one before. Start again under a new "
                "`job` id, from a checkpoint if there is one"
            ) from self._failure
        old = self._state._snapshot
        if must_share:
            self._state._snapshot = old.share(group, source, self._state._originals.gpu)
        # No call may come between the new snapshot and its version, since any call may fail.
        self._version = _Version(formed.generation, 0, formed.generation_id)
        self._writer.begin_generation(commits, group.rank, with_folders)
        self._drain.begin_generation([report.launcher for report in reports])
        if must_share and comparable:
            self._compare(group, root, old if versions[group.rank] == newest else None)
        del old
        if None in versions:  # until then, the coordinator keeps the last holder in the job
            group.barrier("state shared")
        self._state._roll_back()

        room = min(report.size or limits.MAX_MEMBERS for report in reports) - group.size
        self._growing = group if room and reports[root].grow else None
        self._draining = group if any(report.launcher for report in reports) else None
        return None

    def _resume(self, group: Group, lost: bool) -> Resumed | None:
        """Makes the newest checkpoint the snapshot of one member, if there is a checkpoint."""
        writer = self._writer
        search = Resumption(group, writer.folder, writer.timeout, self._state, writer.initial)
        if resumed := search.run(self._session.settings.host):
            writer.initial = resumed.initial
            if group.rank == 0 and lost:
                _log.warning("no member holds the state any more; resuming from %s", resumed.path)
            elif group.rank == 0:
                _log.info("resuming from %s", resumed.path)
        return resumed

    def _compare(self, group: Group, root: int, old: Snapshot | None) -> None:
        """Warns on the root, once for a key, if members at its commit had other values than it.

        `old` is the snapshot that this member has given up, if that was of the root's commit.
        """
        mine = old.differences(self._state._snapshot) if old and group.rank != root else {}
        for rank, differences in enumerate(group.exchange(mine)):
            for key in differences.keys() - self._uneven:
                self._uneven.add(key)
                if group.rank == root:
                    _log.warning(_UNEVEN, differences[key], root, rank, root)

    def _committed(self) -> None:
        """Counts a commit. Also ends the generation if members are to leave, or spares to enter."""
        assert self._version is not None
        self._version = self._version._replace(commits=self._version.commits + 1)
        self._writer.committed(self._state._snapshot)
        if group := self._draining:
            if self._drain.vote(group):  # which is a barrier too
                raise _resize(group, "members were drained")
        elif group := self._growing:
            group.barrier("commit")
        if (group := self._growing) and group.spares:
            raise _resize(group, "more members were waiting to join")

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
    """Raised by the same commit on every member, so that a generation of other members can form."""


def _resize(group: Group, message: str) -> _Resize:
    return _Resize(message, generation=group.generation, rank=None, reason="resize")
