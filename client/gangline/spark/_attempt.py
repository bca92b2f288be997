"""Runs each attempt of a job as one Spark stage, and turns Spark's errors into outcomes.

Every stage is a `mapInArrow` over one partition for each task. It is a barrier stage where Spark
allows one. Elsewhere it is an ordinary stage, and `_gate` does what the barrier would have done.
"""

import dataclasses
import itertools
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from gangline import GroupAborted
from gangline.launch._runners.attempts import first_cause
from gangline.launch._runners.driver import Attempt
from gangline.spark._cluster import Cluster
from gangline.spark._shares import Data
from gangline.spark._slots import Slots
from gangline.spark._task import Placement, Work
from gangline.spark._watch import Watch

# Only the text of Spark's error tells these from a cancelled job or a failure in an earlier stage.
_BARRIER_TASK_FAILED = "Could not recover from a failed barrier ResultStage"
_SOME_TASK_FAILED = "Job aborted due to stage failure"
_NEEDS_SHUFFLE = "BarrierJobUnsupportedRDDChainException"

_MAY_BE_LOST_MACHINE = ("unresponsive", "link")


@dataclass
class Job:
    cluster: Cluster
    slots: Slots
    work: Work
    data: Data | None
    output_type: Any  # the Spark schema of what the tasks yield
    on_output: Callable[[int, str], object] | None
    _suspect: bool = False  # the last attempt may have failed because a machine is gone

    @property
    def _barrier(self) -> bool:
        # A DataFrame from a barrier stage could not even be shown: Spark would take every later
        # stage over it for a barrier stage too, and those cannot read only some partitions.
        return self.cluster.fixed and self.work.output_schema is None

    def run_attempt(self, attempt: Attempt) -> Any:
        """Returns the stage's rows, or its DataFrame, or the first cause of its failure."""
        lost_machine = self._suspect and self.cluster.drop_lost_executors()
        rerun = attempt.settings["generation"] > 0
        size = self.slots.first_size(rerun=rerun, lost_machine=lost_machine)
        rounds = itertools.count()
        while True:
            stage = f"gangline-{attempt.settings['job']}-{next(rounds)}"
            watch = Watch(
                self.cluster, self.slots, attempt, stage, size, self._barrier, self.on_output
            )
            placement = Placement(attempt.settings | {"size": size}, stage, self._barrier)
            try:
                with watch.running():
                    return self._run_stage(placement, watch)
            except pickle.PicklingError as error:
                raise TypeError(f"fn and args cannot be sent to Spark's tasks: {error}") from error
            except Exception as error:
                if not (watch.gate and watch.too_few):
                    if (failure := _explain(error, watch, attempt)) is None:
                        raise
                    return self._first_cause(failure, attempt)
            size = self.slots.next_size(size, watch.gate.came)

    def _first_cause(self, seen: GroupAborted, attempt: Attempt) -> GroupAborted:
        cause = first_cause(seen, attempt.first_cause())
        self._suspect = cause.reason in _MAY_BE_LOST_MACHINE
        if cause is not seen and seen.reason == "died" and seen.detail:
            # The coordinator knows which rank died, but only Spark knows why.
            cause.detail = f"{cause.detail}\n\n{seen.detail}".strip()
        return cause

    def _run_stage(self, placement: Placement, watch: Watch) -> Any:
        size = placement.settings["size"]
        if data := self.data:
            partitions = None
            if self._barrier and not data.keys:
                # Avoid a shuffle if there is one partition for each task, and Spark accepts the
                # plan. Only an RDD keeps the number of partitions that was counted.
                stage = self._stage_over(data.frame, placement).rdd
                if (partitions := stage.getNumPartitions()) == size:
                    try:
                        return stage.collect()
                    except Exception as error:
                        thrown = _java_exception(error)
                        if not (thrown and thrown.getClass().getSimpleName() == _NEEDS_SHUFFLE):
                            raise
            result = self._compute(data.distribute(size, partitions), placement)
            # If the optimizer finds that there are no rows, it drops the shuffle and its
            # partitions. The tasks then run without data, below.
            if watch.gate.chosen if watch.gate else result:
                return result
        ranks = self.cluster.session.range(size, numPartitions=size)
        return self._compute(ranks, dataclasses.replace(placement, has_rows=False))

    def _stage_over(self, frame: DataFrame, placement: Placement) -> DataFrame:
        task = self.work.task(placement)
        return frame.mapInArrow(task, self.output_type, barrier=placement.barrier)

    def _compute(self, frame: DataFrame, placement: Placement) -> Any:
        stage = self._stage_over(frame, placement)
        if self.work.output_schema is None:
            return stage.collect()
        # The rows stay on the executors, and Spark forgets how they were made. So it can never run
        # one task again, without its group, to replace rows that it has lost.
        return stage.localCheckpoint(eager=True)


def _java_exception(error: Exception) -> Any:
    """Looks inside py4j's error without importing py4j, which a Spark Connect client may lack."""
    return getattr(error, "java_exception", None)


def _explain(error: Exception, watch: Watch, attempt: Attempt) -> GroupAborted | None:
    """Returns the failure of a task that is behind Spark's error, or None if there was none.

    It is the first cause only if the coordinator knows of none, as when a task failed before it
    joined.
    """
    if thrown := _java_exception(error):
        report = thrown.getMessage() or ""
    elif isinstance(error, PySparkException):
        report = str(error)
    else:
        return None
    if watch.failure:
        return watch.failure
    if watch.gate is None:
        if _BARRIER_TASK_FAILED not in report:
            return None
    elif not watch.gate.chosen:
        return None
    elif watch.gate.failure:
        return watch.gate.failure
    elif _SOME_TASK_FAILED not in report and "PythonException" not in type(error).__name__:
        return None
    raised = "PythonException" in report + type(error).__name__
    return GroupAborted(
        "a task raised outside its group" if raised else "Spark lost a task",
        generation=attempt.settings["generation"],
        rank=None,
        reason="raised" if raised else "died",
        detail=re.sub(r"\n\tat .*", "", report).strip(),  # without the JVM's frames
    )
