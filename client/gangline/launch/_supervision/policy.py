"""Decides what to restart, and when the job ends.

Events go in and actions come out, with no I/O and no clock. So the launchers of several machines,
which see the same events in the same order, come to the same decisions. `run_attempts` uses the
same policy for `gangline.run`, Spark and Ray.

A *gang* is all the tasks of one group. A *holder* is a process that has been a member of an elastic
gang, and so may hold the job's state in its memory. The *culprit* of a failure is the task that
caused it, which is often not the first to exit. When a task fails, the first row that applies
decides:

    elastic, and the gang's work had finished          the job fails
    elastic, a holder lives, restarts left             replace that process alone
    elastic, a holder lives, `min_size` are running    carry on without it
    restarts left                                      stop the gang, then start all of it again
    otherwise                                          the job fails

In an elastic gang, exit status 0 does not prove success, because a spare that the coordinator
dismisses exits with it too. Until the gang's work has finished, that status is not counted as a
success if the task was only waiting for a rank, or if the latest generation failed. If such an exit
leaves no holder, it counts as a failure.
"""

import collections
import signal
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from gangline.launch._job.model import Job, TaskSpec
from gangline.launch._supervision.events import (
    Action,
    Broken,
    Event,
    Exited,
    Interrupted,
    Lost,
    Seen,
    Start,
    Stop,
)

MAX_BACKOFF = 5.0
_FIRST_BACKOFF = 0.1
_STABLE_RUN = 60.0  # seconds; a failure after a run this long is not part of a crash loop
_CULPRIT_DELAY = 1.0  # seconds for the culprit to print its error and exit by itself
# Spares start up to this many seconds after the members, so as not to take the members' ranks.
_HEAD_START = 5.0
_REMEMBERED = 1000  # how many failures are kept, since a role may restart for ever

Response = Literal["replace", "carry on", "restart", "fail"]


def backoff(restarts: int, ran: float, longest: float = MAX_BACKOFF) -> float:
    """Returns the pause in seconds, after `restarts` earlier ones and a run of `ran` seconds."""
    doublings = 0 if ran >= _STABLE_RUN else min(restarts, 30)
    return min(_FIRST_BACKOFF * 2.0**doublings, longest)


def respond(
    *, may_restart: bool, finished: bool, holders: int, running: int, min_size: int | None
) -> Response:
    """Applies the table above. `holders` and `running` count the tasks that remain."""
    if finished:
        return "fail"
    if min_size is not None and holders:
        if may_restart:
            return "replace"
        if running >= min_size:
            return "carry on"
    return "restart" if may_restart else "fail"


@dataclass
class Failure:
    """One failure, and what the policy did about it."""

    culprit: TaskSpec
    attempt: int
    exit: Exited  # the culprit's own if it failed by itself; else that of the first task to fail
    response: Response
    restarts: int  # how many the culprit's role has had, with this one
    state_lost: bool = False  # an elastic gang's last holder is gone


@dataclass
class _Gang:
    """The state of one gang's current attempt."""

    attempt: int = 0
    running: set[TaskSpec] = field(default_factory=set)  # also those whose start is delayed
    succeeded: set[TaskSpec] = field(default_factory=set)
    holders: set[TaskSpec] = field(default_factory=set)
    waiting: set[TaskSpec] = field(default_factory=set)  # spares, and others known to have no rank
    unproven: set[TaskSpec] = field(default_factory=set)  # replacements not yet seen as members
    stopping: set[TaskSpec] = field(default_factory=set)
    restart_delay: float | None = None  # set while the gang stops in order to restart
    failure: Failure | None = None  # why the gang is stopping


class Policy:
    """The state of a job. Call `begin` once, and then `handle` for each event.

    `ending` is set as soon as the job's outcome is known, and `over` is true once every task has
    also stopped.
    """

    def __init__(self, job: Job, max_backoff: float = MAX_BACKOFF) -> None:
        self.job = job
        self.failures: collections.deque[Failure] = collections.deque(maxlen=_REMEMBERED)
        self.failure_count = 0
        self.ending: Literal["success"] | Failure | Interrupted | Broken | None = None
        self._max_backoff = max_backoff
        self._gangs = {group: _Gang() for group in job.groups}
        self._restarts: collections.Counter[str] = collections.Counter()  # by role
        self._lost: set[int] = set()  # the machines whose launchers are gone

    @property
    def over(self) -> bool:
        return self.ending is not None and not any(gang.running for gang in self._gangs.values())

    def attempt(self, group: str) -> int:
        return self._gangs[group].attempt

    def begin(self) -> list[Action]:
        return [action for group in self._gangs for action in self._start(group, 0, 0.0)]

    def handle(self, event: Event) -> list[Action]:
        actions: list[Action] = []
        match event:
            case Exited():
                actions = self._exited(self.job.tasks[event.task], event)
            case Seen():
                self._seen(event)
            case Lost():
                self._lose(event)
            case Interrupted() | Broken():
                self.ending = self.ending or event
        for group in self._gangs:
            actions += self._advance(group)
        if not self.ending and not any(gang.running for gang in self._gangs.values()):
            self.ending = "success"
        return actions

    def _exited(self, task: TaskSpec, event: Exited) -> list[Action]:
        gang = self._gangs[task.group]
        expected, waited = task in gang.stopping, task in gang.waiting
        for tasks in (gang.running, gang.holders, gang.waiting, gang.unproven, gang.stopping):
            tasks.discard(task)
        if expected:
            # A culprit that exits by itself tells more than the bystander whose exit came first.
            if gang.failure and gang.failure.culprit == task and event.status and not event.stopped:
                gang.failure.exit = replace(event, verdict=gang.failure.exit.verdict)
        elif event.status == 0:
            if self.job.min_size is None or event.job_finished or not (waited or event.verdict):
                self._succeeded(task)
            elif not gang.holders:
                return self._failed(task, event)
        elif not self._left_by_dominant_role(task, event):
            return self._failed(task, event)
        return []

    def _succeeded(self, task: TaskSpec) -> None:
        gang = self._gangs[task.group]
        gang.succeeded.add(task)
        replicas = (other for other in self.job.tasks if other.role == task.role)
        if self.job.roles[task.role].dominant and gang.succeeded.issuperset(replicas):
            self.ending = "success"

    def _left_by_dominant_role(self, task: TaskSpec, event: Exited) -> bool:
        """Whether a task failed only because a task of a dominant role left their group.

        That is no failure of the job: the dominant role may still be saving, and its outcome
        decides.
        """
        culprit = self._culprit(task, event)
        left = event.verdict is not None and event.verdict.reason == "left"
        roles = self.job.roles
        return left and roles[culprit.role].dominant and not roles[task.role].dominant

    def _culprit(self, task: TaskSpec, event: Exited) -> TaskSpec:
        """Returns the task that the verdict blames, since the first to exit may be a bystander."""
        if self.job.min_size is not None or event.verdict is None:
            return task  # in an elastic gang, ranks move and bystanders carry on
        ranks = {other.rank: other for other in self.job.gang(task.group)}
        return ranks.get(event.verdict.rank, task)

    def _failed(self, task: TaskSpec, event: Exited) -> list[Action]:
        gang, culprit = self._gangs[task.group], self._culprit(task, event)
        if not gang.holders:  # refund the restarts spent on replacements that never got the state
            self._restarts[culprit.role] -= len(gang.unproven)
        elastic = self.job.min_size is not None
        response = respond(
            may_restart=self._may_restart(culprit.role) and bool(gang.holders or not self._lost),
            finished=elastic and (event.job_finished or bool(gang.succeeded)),
            holders=len(gang.holders),
            running=len(gang.running),
            min_size=self.job.min_size,
        )
        delay = (
            self._count_restart(culprit.role, event.ran)
            if response in ("replace", "restart")
            else 0.0
        )
        failure = Failure(culprit, gang.attempt, event, response, self._restarts[culprit.role])
        failure.state_lost = elastic and not gang.holders and not gang.succeeded
        self.failures.append(failure)
        self.failure_count += 1
        if response == "replace":
            for tasks in (gang.running, gang.waiting, gang.unproven):
                tasks.add(task)
            return [Start(task, gang.attempt, delay, replacement=True)]
        if response == "restart":
            gang.failure, gang.restart_delay = failure, delay
        elif response == "fail":
            gang.failure = self.ending = failure
        return []

    def _may_restart(self, role: str) -> bool:
        limit = self.job.roles[role].restart_limit
        return limit is None or self._restarts[role] < limit

    def _count_restart(self, role: str, ran: float) -> float:
        """Counts a restart, and returns the pause before it."""
        self._restarts[role] += 1
        return backoff(self._restarts[role] - 1, ran, self._max_backoff)

    def _seen(self, event: Seen) -> None:
        [gang] = self._gangs.values()  # an elastic job has one gang
        if event.attempt == gang.attempt:
            members = {self.job.tasks[task] for task in event.members} & gang.running
            spares = {self.job.tasks[task] for task in event.spares} & gang.running
            gang.holders = (gang.holders | members) - spares
            gang.waiting = (gang.waiting | spares) - members
            gang.unproven -= members

    def _lose(self, event: Lost) -> None:
        if self._lost.issuperset(event.machines):
            return  # each remaining launcher reports the loss
        self._lost.update(event.machines)
        for gang in self._gangs.values():
            gang.running = {task for task in gang.running if task.machine not in self._lost}
            gang.holders &= gang.running
            enough = self.job.min_size is not None and len(gang.running) >= self.job.min_size
            if not (enough and gang.holders and gang.restart_delay is None):
                self.ending = self.ending or Broken(event.message)

    def _advance(self, group: str) -> list[Action]:
        """Returns the actions that a gang's state calls for, whichever event led to that state."""
        gang = self._gangs[group]
        if self.ending or (gang.restart_delay is not None and gang.running):
            return self._stop(gang, gang.running)
        if gang.restart_delay is not None:
            return self._start(group, gang.attempt + 1, gang.restart_delay)
        if gang.running:  # spares that are left over at the end have nothing to wait for
            done = gang.succeeded and not gang.holders
            return self._stop(gang, gang.waiting) if done else []
        for task in self.job.gang(group):
            if self.job.roles[task.role].restart == "always" and self._may_restart(task.role):
                return self._start(group, gang.attempt + 1, self._count_restart(task.role, 0.0))
        return []

    def _start(self, group: str, attempt: int, delay: float) -> list[Action]:
        tasks = self.job.gang(group)
        members = {task for task in tasks if task.rank is not None}
        self._gangs[group] = _Gang(
            attempt, running=set(tasks), holders=members, waiting=set(tasks) - members
        )
        return [Start(t, attempt, delay if t in members else delay + _HEAD_START) for t in tasks]

    def _stop(self, gang: _Gang, tasks: set[TaskSpec]) -> list[Action]:
        fresh = tasks - gang.stopping
        gang.stopping |= fresh
        interrupted = isinstance(self.ending, Interrupted) and self.ending.signal == signal.SIGINT
        number = signal.SIGINT if interrupted else signal.SIGTERM
        culprit = gang.failure.culprit if gang.failure else None
        return [
            Stop(task, number, _CULPRIT_DELAY if task == culprit else 0.0)
            for task in sorted(fresh, key=lambda task: (task.role, task.index))
        ]
