"""Runs an elastic job on a platform that can start and kill single tasks, as Ray can.

This is to such a platform what the supervisor of `gangline run --min-size` is to local processes.
It tells the launcher's policy which tasks are members and which have ended, and carries out the
policy's orders. The tasks call `elastic.run` themselves, and find its settings in their variables.
"""

import logging
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from gangline._control.errors import GroupAborted, GroupFinished
from gangline.launch._coordinator.group_view import LABEL_VARIABLE, GroupView, follow_job
from gangline.launch._job.environment import LATE_VARIABLE, inherited_liveness
from gangline.launch._job.model import Role, job_of_gang
from gangline.launch._runners.attempts import check_max_restarts, check_min_size
from gangline.launch._runners.driver import Attempt, Driver
from gangline.launch._runners.task import Outcome, raised
from gangline.launch._supervision.events import Exited, Seen, Start
from gangline.launch._supervision.policy import Policy
from gangline.launch._supervision.silence import SilenceWatch
from gangline.launch._supervision.state import Failure

_log = logging.getLogger("gangline.launch")

_POLL_INTERVAL = 0.25  # seconds
_RESPONSES = {
    "replace": "replacing it",
    "carry on": "the others carry on without it",
    "overlook": "the job has finished without it",
    "restart": "restarting all tasks",
}


class Slots(Protocol):
    """The room that a platform has reserved for one attempt. Each slot holds a task at a time."""

    def start(self, slot: int, variables: dict[str, str]) -> None:
        """Has a new process call `run_elastic_task`. It does not wait for that."""

    def kill(self, slot: int) -> None:
        """Frees a slot, if it is in use. Its task gives no outcome."""

    def wait(self, timeout: float) -> list[Outcome]:
        """Returns the outcomes of tasks that have ended. The `rank` of each is its slot."""


def run_elastic_task(call: Callable[[], bytes], slot: int, variables: Mapping[str, str]) -> Outcome:
    """The body of a task, whose `call` returns its pickled result.

    A task that the job finished without has neither a result nor an error.
    """
    os.environ.update(variables)
    try:
        return Outcome(slot, pickled_result=call())
    except GroupFinished:
        return Outcome(slot)
    except GroupAborted as error:
        return Outcome(slot, error)
    except (Exception, SystemExit) as error:
        return raised(error, slot, int(variables["GANGLINE_GENERATION"]))


def run_elastic_job(
    reserve: Callable[[int], AbstractContextManager[Slots]],
    driver: Driver,
    size: int,
    min_size: int,
    max_restarts: int,
) -> list[bytes]:
    """Returns the pickled results of the tasks that finished the job, or raises its first cause.

    `reserve` is called with each attempt's number. The end of its block must kill all the tasks.
    """
    check_min_size(min_size, size)
    check_max_restarts(max_restarts)
    policy = Policy(job_of_gang(Role([], max_restarts=max_restarts), [(size, 0)], min_size))
    policy.begin(driver.job_id)
    survived: list[str] = []  # the failures that the job has gone on from
    try:
        while True:
            [number] = policy.orders().attempts.values()
            with driver.attempt(number) as attempt, reserve(number) as slots:
                ended = _ElasticAttempt(policy, attempt, slots, survived).run()
            if isinstance(ended, list):
                return ended
            if ended:
                driver.report_failure(attempt, ended)
                raise ended
    except Exception as error:
        for line in survived:
            error.add_note(line)
        raise


class _ElasticAttempt:
    """Follows one attempt. Each start of a task is known by the label that the policy gave it."""

    def __init__(self, policy: Policy, attempt: Attempt, slots: Slots, survived: list[str]) -> None:
        self._policy, self._attempt, self._slots, self._survived = policy, attempt, slots, survived
        [self._gang] = policy.state.gangs.values()
        self._silence: SilenceWatch[str] = SilenceWatch(inherited_liveness())
        self._due: dict[str, float] = {}  # when each task starts, or started
        self._running: dict[int, str] = {}  # by slot
        self._returned: dict[str, Outcome] = {}
        self._errors: dict[str, GroupAborted] = {}

    def run(self) -> list[bytes] | GroupAborted | None:
        """Returns the results, the cause of the job's failure, or None if all must start again."""
        state, gang = self._policy.state, self._gang
        while not state.ending and gang.attempt in self._policy.orders().attempts.values():
            self._obey()
            outcomes = self._slots.wait(_POLL_INTERVAL)
            view, lost = self._look()
            for outcome in outcomes + lost:
                self._ended(outcome, view)
            # A task that still waits for a node would never learn that it is not needed.
            if gang.finishers and gang.finishers <= self._returned.keys():
                return self._results()
        if state.ending == "failure":
            last = next(each for each in reversed(state.failures) if each.response == "fail")
            return self._error_of(last)
        return self._results() if state.ending else None

    def _results(self) -> list[bytes]:
        labels = self._returned.keys() & (self._gang.finishers or self._returned)
        outcomes = sorted((self._returned[label] for label in labels), key=lambda o: o.rank or 0)
        return [outcome.pickled_result for outcome in outcomes if outcome.pickled_result]

    def _obey(self) -> None:
        for label, start in list(self._gang.running.items()):
            slot = start.task.index
            due = self._due.setdefault(label, time.monotonic() + start.delay)
            if label in self._gang.stopping:
                if self._running.pop(slot, None):
                    self._slots.kill(slot)
                self._policy.handle(Exited(label, -signal.SIGKILL, stopped=True))
            elif slot not in self._running and time.monotonic() >= due:
                self._running[slot] = label
                self._slots.start(slot, self._variables(label, start))

    def _variables(self, label: str, start: Start) -> dict[str, str]:
        """An empty variable counts as unset, and hides one that the task would inherit."""
        job = self._policy.job
        settings = self._attempt.settings | {
            "size": len(job.tasks),
            "min_size": job.min_size,
            "rank": None if start.replacement else start.task.rank,
            "spare": 1 if start.replacement else None,
        }
        variables = {
            f"GANGLINE_{name.upper()}": "" if value is None else str(value)
            for name, value in settings.items()
        }
        late = self._attempt.settings["job"] if self._policy.orders().formed else ""
        return variables | {LABEL_VARIABLE: label, LATE_VARIABLE: late}

    def _look(self) -> tuple[GroupView, list[Outcome]]:
        """Asks the coordinator about the gang. Also returns an outcome for each task to give up."""
        settings = self._attempt.settings
        try:
            view = follow_job(*(settings[name] for name in ("address", "token", "group", "job")))
        except OSError:
            # An external coordinator may come back. An embedded one that has died does not.
            cause = self._attempt.first_cause()
            dead = cause and cause.reason == "coordinator"
            return GroupView(), [Outcome(slot, cause) for slot in self._running if dead]
        if self._gang.running:
            # A replacement may have entered, finished and left since the last look.
            members = [*view.members, *view.finishers]
            self._policy.handle(Seen(view.generation, members, view.spares, view.finishers))
        frozen = {*view.frozen, *self._silence.frozen(view.silences)}
        slots = [slot for slot, label in self._running.items() if label in frozen]
        return view, [Outcome(slot, _unresponsive(slot, view.generation)) for slot in slots]

    def _ended(self, outcome: Outcome, view: GroupView) -> None:
        assert outcome.rank is not None
        if (label := self._running.pop(outcome.rank, None)) is None:
            return
        self._slots.kill(outcome.rank)
        if outcome.error:
            self._errors[label] = outcome.error
        else:
            self._returned[label] = outcome
        status, ran = int(outcome.error is not None), time.monotonic() - self._due[label]
        event = Exited(label, status, ran=ran, verdict=view.verdict, job_finished=view.finished)
        for news in self._policy.handle(event):
            if isinstance(news, Failure):
                headline = str(self._error_of(news)).splitlines()[0]
                self._survived.append(f"{headline}; {_RESPONSES[news.response]}")
                _log.warning("%s", self._survived[-1])

    def _error_of(self, failure: Failure) -> GroupAborted:
        if error := self._errors.get(failure.exit.label):
            return error
        if failure.exit.verdict:  # the task has returned, though its generation had failed
            return failure.exit.verdict.error()
        message = f"{failure.culprit} ended before the job had finished"
        rank = failure.culprit.rank
        return GroupAborted(message, generation=failure.attempt, rank=rank, reason="left")


def _unresponsive(slot: int, generation: int) -> GroupAborted:
    message = f"rank {slot} has stopped responding: it is frozen or cut off"
    return GroupAborted(message, generation=generation, rank=slot, reason="unresponsive")
