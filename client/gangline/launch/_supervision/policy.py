"""Decides what to restart, and when the job ends. Every runner uses it, and there is no other.

Events go in and orders come out, with no I/O and no clock. So the launchers of several machines,
which see the same events in the same order, come to the same decisions.

A *gang* is all the tasks of one group. A *holder* is a process that has been a member of an elastic
gang, and so may hold the job's state in its memory. The *culprit* of a failure is the task that
caused it, which is often not the first to exit. When a task fails, the first row that applies
decides:

    elastic, and the work was finished without it      overlook it
    elastic, and the gang's work had finished          the job fails
    elastic, a holder lives, restarts left             replace that process alone
    elastic, a holder lives, `min_size` are running    carry on without it
    restarts left, or given back as below              stop the gang, then start all of it again
    otherwise                                          the job fails

A restart that was spent on a replacement is given back if the gang restarts before that process has
become a member. So the death of all members costs one restart, though their exits come one by one.

The coordinator says which members finished the work. The order in which exits reach the launcher
cannot, since a process may take longer to exit than the others take to finish without it.

In an elastic gang, exit status 0 does not prove success, because a spare that the coordinator
dismisses exits with it too. Until the gang's work has finished, that status is not counted as a
success if the task was only waiting for a rank, or if the latest generation failed. If such an exit
leaves no holder, it counts as a failure.

`fleet.py` has the table for machines that come and go. They spend no restart, unless the last
holder is lost without notice.
"""

import signal
from collections.abc import Iterable

from msgspec.structs import replace

from gangline.launch._job.model import Job, TaskSpec, tasks_of_machine
from gangline.launch._supervision.events import (
    Arrived,
    Broken,
    Event,
    Exited,
    Interrupted,
    Leaving,
    Lost,
    Orders,
    Seen,
    Start,
    Stop,
)
from gangline.launch._supervision.fleet import Fleet, Machine
from gangline.launch._supervision.state import Failure, Gang, JobState, Response

MAX_BACKOFF = 5.0
_FIRST_BACKOFF = 0.1
_STABLE_RUN = 60.0  # seconds; a failure after a run this long is not part of a crash loop
_CULPRIT_DELAY = 1.0  # seconds for the culprit to print its error and exit by itself
# Spares start up to this many seconds after the members, so as not to take the members' ranks.
_HEAD_START = 5.0
_REMEMBERED = 200  # failures that are kept. They travel with the state, in one message

News = str | Failure  # for the user


def backoff(restarts: int, ran: float, longest: float = MAX_BACKOFF) -> float:
    """Returns the pause in seconds, after `restarts` earlier ones and a run of `ran` seconds."""
    doublings = 0 if ran >= _STABLE_RUN else min(restarts, 30)
    return min(_FIRST_BACKOFF * 2.0**doublings, longest)


class Policy:
    """The rules of a job. Call `begin` or set `state`, and then `handle` each event.

    `state.ending` is set as soon as the job's outcome is known, and `over` is true once every task
    has also stopped. In a job of several machines, `job` describes only this machine's part.
    """

    state: JobState

    def __init__(self, job: Job, max_backoff: float = MAX_BACKOFF) -> None:
        self._described = job
        self._roles, self._elastic = job.roles, job.min_size is not None
        self._max_backoff = max_backoff
        self._news: list[News] = []

    @property
    def job(self) -> Job:
        """The whole job, with the tasks of the machines that it has now."""
        fleet = self.state.fleet
        ranks = fleet.terms.size if fleet and self._elastic else None
        return Job(self._roles, self.state.tasks, self._described.min_size, ranks)

    @property
    def over(self) -> bool:
        return self.state.ending is not None and not self._running

    @property
    def stalled(self) -> bool:
        """Whether the next attempt waits for machines."""
        return self.state.ending is None and not self._running

    @property
    def _running(self) -> bool:
        return any(gang.running for gang in self.state.gangs.values())

    def begin(self, job_id: str, now: float = 0.0, fleet: Fleet | None = None) -> None:
        self.state = JobState(job_id, now, list(self._described.tasks), fleet)
        self.state.restarts = dict.fromkeys(self._roles, 0)
        for group in self._described.groups:
            self._start(group, 0, 0.0)

    def orders(self, machine: str = "") -> Orders:
        state, fleet = self.state, self.state.fleet
        index, master, gangs = self._index(machine), None, state.gangs.values()
        if fleet and fleet.indices:
            master = fleet.machines[min(fleet.indices, key=fleet.indices.__getitem__)]
        starts = {each: g.running[each] for g in gangs for each in g.on_machines({index})}
        stops = {each: stop for g in gangs for each, stop in g.stopping.items() if each in starts}
        attempts = {group: gang.attempt for group, gang in state.gangs.items()}
        # After these endings, a launcher does not wait to hear of other machines' tasks.
        over = self.over or isinstance(state.ending, Interrupted | Broken)
        formed = any(gang.generation is not None for gang in gangs)
        work = attempts, starts, stops, formed, over
        return Orders(self.job, state.id, state.began, index, master, *work)

    def handle(self, event: Event) -> list[News]:
        """Changes the state, and returns what the user should hear of now."""
        state, self._news = self.state, []
        match event:
            case Exited():
                for gang in state.gangs.values():
                    if event.label in gang.running:
                        self._exited(gang, event)
            case Seen():
                self._seen(event)
            case Arrived():
                self._arrived(event.machine)
            case Leaving():
                self._leaving(event.machine)
            case Lost():
                self._lost(event)
            case Interrupted() | Broken():
                state.ending = state.ending or event
        for group in state.gangs:
            self._advance(group)
        if self.stalled and all(gang.restart_delay is None for gang in state.gangs.values()):
            state.ending = "success"
        return [] if state.ending else self._news

    def knows(self, event: Seen) -> bool:
        """Whether an event would change nothing, and so need not go to the other launchers."""
        gang = self._only_gang
        members, spares = (gang.running.keys() & each for each in (event.members, event.spares))
        known = members <= gang.holders and spares <= gang.waiting
        formed = gang.generation is not None or not members
        return known and formed and gang.finishers == set(event.finishers)

    # Tasks.

    def _exited(self, gang: Gang, event: Exited) -> None:
        label, task = event.label, gang.running[event.label].task
        expected, waited = label in gang.stopping, label in gang.waiting
        if event.job_finished:
            gang.finishers = set(gang.last_finishers)
        elif event.verdict:  # a second job has begun and failed between two views
            gang.finishers = set()
        if label in gang.draining and not (expected or label in gang.finishers):
            # A holder counts as one until its machine has gone, and is judged with that. So is the
            # last task of an unfinished gang, which would otherwise seem to have succeeded.
            if label not in gang.holders and (gang.holders or gang.succeeded):
                gang.forget([label])
            return
        gang.forget([label])
        if expected:
            # A culprit that exits by itself tells more than the bystander whose exit came first.
            if gang.culprit == task and event.status and not event.stopped:
                for failure in [each for each in self.state.failures if each.culprit == task][-1:]:
                    failure.exit = replace(event, verdict=failure.exit.verdict)
                    failure.own_exit = True
        elif event.status == 0:
            if not self._elastic or event.job_finished or not (waited or event.verdict):
                self._succeeded(gang, task)
            elif not gang.holders:
                self._failed(gang, task, event)
        elif not self._left_by_dominant_role(task, event):
            self._failed(gang, task, event)

    def _succeeded(self, gang: Gang, task: TaskSpec) -> None:
        gang.succeeded.add(task.name)
        replicas = (other.name for other in self.state.tasks if other.role == task.role)
        if self._roles[task.role].dominant and gang.succeeded.issuperset(replicas):
            self.state.ending = "success"

    def _left_by_dominant_role(self, task: TaskSpec, event: Exited) -> bool:
        """Whether a task failed only because a task of a dominant role left their group.

        That is no failure of the job: the dominant role may still be saving, and its outcome
        decides.
        """
        culprit = self._culprit(task, event)
        left = event.verdict is not None and event.verdict.reason == "left"
        return left and self._roles[culprit.role].dominant and not self._roles[task.role].dominant

    def _culprit(self, task: TaskSpec, event: Exited) -> TaskSpec:
        """Returns the task that the verdict blames, since the first to exit may be a bystander."""
        if self._elastic or event.verdict is None:
            return task  # in an elastic gang, ranks move and bystanders carry on
        ranks = {other.rank: other for other in self.job.gang(task.group)}
        return ranks.get(event.verdict.rank, task)

    def _respond(self, gang: Gang, role: str, event: Exited) -> Response:
        """Applies the table above."""
        if gang.finishers and event.label not in gang.finishers:
            return "overlook"
        if self._elastic and (event.job_finished or gang.succeeded):
            return "fail"
        if self._elastic and gang.holders:
            if self._may_restart(role):
                return "replace"
            if len(gang.running) >= (self._described.min_size or 0):
                return "carry on"
        return "restart" if gang.unproven or self._may_restart(role) else "fail"

    def _failed(self, gang: Gang, task: TaskSpec, event: Exited, departure: str = "") -> None:
        culprit, restarts = self._culprit(task, event), self.state.restarts
        response = self._respond(gang, culprit.role, event)
        if response == "restart":
            restarts[culprit.role] -= len(gang.unproven)
            gang.unproven.clear()
            gang.holders.clear()
        if response == "replace":
            delay = self._count_restart(culprit.role, event.ran)
            gang.unproven.add(self._order(gang, Start(task, gang.attempt, delay, replacement=True)))
        elif response == "restart":
            gang.culprit, gang.restart_delay = culprit, self._count_restart(culprit.role, event.ran)
        elif response == "fail":
            gang.culprit, self.state.ending = culprit, "failure"
        lost = self._elastic and not (gang.holders or gang.succeeded or gang.finishers)
        decision = response, restarts[culprit.role], lost, departure
        self._record(Failure(culprit, gang.attempt, event, culprit == task, *decision))

    def _record(self, failure: Failure) -> None:
        self.state.failures = [*self.state.failures[1 - _REMEMBERED :], failure]
        self.state.failure_count += 1
        self._news.append(failure)

    def _may_restart(self, role: str) -> bool:
        limit = self._roles[role].restart_limit
        return limit is None or self.state.restarts[role] < limit

    def _count_restart(self, role: str, ran: float) -> float:
        """Counts a restart, and returns the pause before it."""
        self.state.restarts[role] += 1
        return backoff(self.state.restarts[role] - 1, ran, self._max_backoff)

    def _seen(self, event: Seen) -> None:
        gang = self._only_gang
        members, spares = (gang.running.keys() & each for each in (event.members, event.spares))
        if event.generation < (gang.generation or 0):
            spares = set()  # they may have become members since
        elif members:
            gang.generation = event.generation
        gang.holders = (gang.holders | members) - spares
        gang.waiting = (gang.waiting | spares) - members
        gang.unproven -= members
        # A script may run a second job after the first, whose generations count from 0 again. If
        # this is only an old view of the first, the next view or exit brings the finishers back.
        if event.finishers:
            gang.finishers, gang.last_finishers = set(event.finishers), set(event.finishers)
        elif members and gang.finishers:
            gang.finishers, gang.generation = set(), event.generation
        if gang.finishers & gang.abandoned:  # they may not have saved the result
            problem = "a launcher is lost, and its tasks were among those that finished the job"
            self.state.ending = self.state.ending or Broken(problem)

    # Machines. A job that can have several, like an elastic one, has only one gang.

    @property
    def _only_gang(self) -> Gang:
        [gang] = self.state.gangs.values()
        return gang

    def _index(self, machine: str) -> int | None:
        return self.state.fleet.indices.get(machine) if self.state.fleet else 0

    def _arrived(self, machine: Machine) -> None:
        fleet, gang = self.state.fleet, self._only_gang
        assert fleet is not None
        fleet.machines[machine.id] = machine
        self._news.append(f"a launcher has joined: {machine}")
        if gang.restart_delay is not None:
            return  # the next attempt will have its tasks
        if self._elastic:
            counts = machine.members, machine.spares
            tasks = tasks_of_machine(self.job, fleet.place(machine), *counts)
            self.state.tasks = [*self.state.tasks, *tasks]
            for task in tasks:
                start = Start(task, gang.attempt, _HEAD_START, replacement=True, standby=True)
                self._order(gang, start)
        elif fleet.supply > len(self.state.tasks) and not gang.succeeded:
            self._resize(gang)

    def _leaving(self, machine: str) -> None:
        fleet, gang = self.state.fleet, self._only_gang
        if fleet and machine in fleet.machines and machine not in fleet.leaving:
            fleet.leaving.add(machine)
            self._news.append(f"a launcher is leaving: {fleet.machines[machine]}")
        labels = gang.on_machines({self._index(machine)})
        if self._elastic:
            gang.draining.update(labels)
        elif labels:
            self._resize(gang)

    def _lost(self, event: Lost) -> None:
        state, fleet, gang = self.state, self.state.fleet, self._only_gang
        assert fleet is not None
        if not (
            gone := [fleet.machines[each] for each in event.machines if each in fleet.machines]
        ):
            return
        if with_notice := fleet.leaving.issuperset(machine.id for machine in gone):
            message = f"a launcher has left: {gone[0]}"
        else:
            blamed = next(machine for machine in gone if machine.id not in fleet.leaving)
            more = f"; {len(gone)} are gone in all" if len(gone) > 1 else ""
            message = f"a launcher is lost: {blamed} has died, is frozen or is cut off{more}"
            self._news.append(message)
        indices = {self._index(machine.id) for machine in gone}
        lost = {label: gang.running[label].task for label in gang.on_machines(indices)}
        gang.forget(lost)
        gang.abandoned.update(lost)
        state.tasks = [task for task in state.tasks if task.machine not in indices]
        for machine in gone:
            fleet.remove(machine)
        if state.ending:
            return
        if self._breaks(fleet, gang, lost):
            state.ending = Broken(message)
        elif not lost or gang.restart_delay is not None or gang.finishers:
            pass
        elif not self._elastic:
            self._resize(gang)
        elif not gang.holders:
            label, task = next(iter(lost.items()))
            exited = Exited(label, 1, at=event.at)
            if with_notice:
                gang.restart_delay = 0.0
                self._record(
                    Failure(task, gang.attempt, exited, True, "restart", None, True, message)
                )
            else:
                self._failed(gang, task, exited, message)
        if 0 < fleet.supply < fleet.terms.fewest and not gang.finishers:
            self._news.append(f"{describe_shortage(fleet)}; waiting for more")

    def _breaks(self, fleet: Fleet, gang: Gang, lost: Iterable[str]) -> bool:
        """Whether the job fails, now that it has lost a machine with these processes."""
        if not self._elastic:
            return fleet.terms.fixed
        if gang.finishers:
            return not gang.finishers.isdisjoint(lost)  # they may not have saved the result
        left = len(gang.running) if gang.restart_delay is None else fleet.supply
        if gang.succeeded and not gang.holders:
            return bool(lost)
        return bool(lost) and left < fleet.terms.fewest and not fleet.terms.preemptible

    def _resize(self, gang: Gang) -> None:
        if gang.restart_delay is None:
            gang.restart_delay = 0.0
            self._news.append("restarting the gang, because its machines have changed")

    # Orders.

    def _advance(self, group: str) -> None:
        """Gives the orders that a gang's state calls for, whichever event led to that state."""
        gang, fleet = self.state.gangs[group], self.state.fleet
        if self.state.ending or (gang.restart_delay is not None and gang.running):
            self._stop(gang, gang.running)
        elif gang.restart_delay is not None:
            if fleet is None or fleet.supply >= fleet.terms.fewest:
                self._start(group, gang.attempt + 1, gang.restart_delay)
        elif gang.running:
            if gang.succeeded and not gang.holders:  # spares have nothing left to wait for
                self._stop(gang, gang.waiting)
        else:
            for task in self.job.gang(group):
                if self._roles[task.role].restart == "always" and self._may_restart(task.role):
                    self._start(group, gang.attempt + 1, self._count_restart(task.role, 0.0))
                    return

    def _start(self, group: str, attempt: int, delay: float) -> None:
        state = self.state
        if fleet := state.fleet:
            state.tasks = []
            for index, machine in enumerate(fleet.lay_out()):
                job = Job(self._roles, state.tasks, ranks=fleet.terms.size)
                state.tasks += tasks_of_machine(job, index, machine.members, machine.spares)
        gang = state.gangs[group] = Gang(attempt)
        for task in self.job.gang(group):
            if task.rank is None:
                self._order(gang, Start(task, attempt, delay + _HEAD_START, standby=True))
            else:
                gang.holders.add(self._order(gang, Start(task, attempt, delay)))

    def _order(self, gang: Gang, start: Start) -> str:
        """Orders a new process, and returns its label."""
        self.state.starts += 1
        label = f"{start.task.name[-64:]}#{self.state.starts}"
        gang.running[label] = start
        if start.replacement or start.standby:
            gang.waiting.add(label)
        return label

    def _stop(self, gang: Gang, labels: Iterable[str]) -> None:
        ending = self.state.ending
        interrupted = isinstance(ending, Interrupted) and ending.signal == signal.SIGINT
        number = signal.SIGINT if interrupted else signal.SIGTERM
        for label in labels:
            if label not in gang.stopping:
                delay = _CULPRIT_DELAY if gang.running[label].task == gang.culprit else 0.0
                gang.stopping[label] = Stop(int(number), delay)


def describe_shortage(fleet: Fleet) -> str:
    return f"the launchers that are left bring {fleet.supply} of {fleet.terms.fewest} tasks"
