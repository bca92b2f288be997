"""Makes the tasks of an ordinary stage start together, with exactly one task for each rank.

Spark may run a partition several times: it retries a task that fails, it starts a second copy of a
slow one, and it submits a stage again when a shuffle's files are lost. No number that a task can
see tells all these copies from the first. So the driver decides, and every task asks before it
joins the group:

    task     posts a `Report` that it is waiting, and repeats that for as long as it waits
    driver   when a task is waiting for every rank, posts the ids of those tasks, only once
    task     if it is chosen, joins. If it then fails, it posts the failure in a last `Report`
    driver   when the stage is over, posts an empty choice, and the tasks that still wait give up

A copy that was not chosen goes on waiting until Spark kills it. It may not return, for Spark would
take its empty result and kill the chosen task. It may not raise either, for Spark fails a healthy
job after four failures of one partition.
"""

import contextlib
import time
from dataclasses import dataclass

from gangline import GanglineError, GroupAborted
from gangline.launch._coordinator.topic import Topic

_REPORT_INTERVAL = 2.0  # seconds between a waiting task's reports
_SILENCE = 3 * _REPORT_INTERVAL  # after which the driver no longer counts on that task
_MAX_TEXT = 32 << 10  # characters of a failure's message, and of its detail


@dataclass(frozen=True)
class Failure:
    """The fields of a `GroupAborted`, which is never unpickled from the network."""

    message: str
    generation: int
    rank: int | None
    reason: str
    detail: str


@dataclass(frozen=True)
class Report:
    rank: int
    task: int  # Spark's id for this run of the partition, which is unique in the application
    failure: Failure | None = None


class _Side:
    def __init__(self, address: str, token: str | None, stage: str) -> None:
        self._reports = Topic(address, token, f"{stage}/reports", Report)
        self._choices = Topic(address, token, f"{stage}/choices", list[int])


class TaskSide(_Side):
    def wait_until_chosen(self, rank: int, task: int) -> None:
        began, reported = time.monotonic(), -_REPORT_INTERVAL
        while True:
            waited = time.monotonic() - began
            try:
                if waited - reported >= _REPORT_INTERVAL:
                    self._reports.post(Report(rank, task))
                    reported = waited
                choices = self._choices.read()
            except OSError as error:
                raise GanglineError(
                    f"{error}. If the executors cannot reach the driver, start `gangline serve` "
                    "where both can, and give its `address`"
                ) from None
            if [] in choices:
                raise GanglineError("the driver has given up this stage")
            if choices and task in choices[0]:
                return
            time.sleep(min(0.02 + waited / 10, 0.5))

    def report_failure(self, rank: int, task: int, error: GroupAborted) -> None:
        message, detail = _clip(str(error.args[0])), _clip(error.detail)
        failure = Failure(message, error.generation, error.rank, error.reason, detail)
        with contextlib.suppress(OSError):  # the driver finds the coordinator's loss itself
            self._reports.post(Report(rank, task, failure))


class DriverSide(_Side):
    def __init__(self, address: str, token: str | None, stage: str, size: int) -> None:
        super().__init__(address, token, stage)
        self._size = size
        self._waiting: dict[int, tuple[int, float]] = {}  # by rank: a task, and when it was heard
        self.chosen: list[int] = []  # the task for each rank
        self.came = 0  # the most ranks that have been waiting at one time
        self.failure: GroupAborted | None = None  # the first that a task has reported

    def poll(self) -> None:
        """Takes the tasks' reports, and chooses if all ranks are there. May raise `OSError`."""
        reports, now = self._reports.read(), time.monotonic()
        for report in reports:
            if failure := report.failure:
                fields = vars(failure).copy()
                self.failure = self.failure or GroupAborted(fields.pop("message"), **fields)
            elif report.task not in self.chosen:
                self._waiting[report.rank] = report.task, now
        self._waiting = {
            rank: (task, heard)
            for rank, (task, heard) in self._waiting.items()
            if now - heard < _SILENCE
        }
        self.came = max(self.came, len(self._waiting))
        if not self.chosen and len(self._waiting) == self._size:
            self.chosen = [self._waiting.pop(rank)[0] for rank in range(self._size)]
            self._choices.post(self.chosen)

    @property
    def waiting(self) -> set[int]:
        """The ranks for which a task waits. Once the choice is made, those tasks are copies."""
        return set(self._waiting)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Spark kills the tasks too, only later
            self._choices.post([])


def _clip(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[-_MAX_TEXT:]
