"""`gangline.spark.run`, which runs one barrier stage for each attempt.

`run_attempts` does the restarts. This module submits the stage, and turns Spark's errors into
outcomes.
"""

import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from py4j.protocol import Py4JJavaError
from pyspark import RDD
from pyspark.sql import DataFrame, SparkSession

from gangline import GroupAborted
from gangline.launch import Outcome, check_arguments, run_attempts
from gangline.spark import _cluster
from gangline.spark._shares import distribute
from gangline.spark._task import AttemptWork

_Result = TypeVar("_Result")

# Only the text of Spark's error tells these from a cancelled job or a failure in an earlier stage.
_TASK_FAILED = "Could not recover from a failed barrier ResultStage"
_NEEDS_SHUFFLE = "BarrierJobUnsupportedRDDChainException"


def run(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    *,
    data: DataFrame | None = None,
    min_size: int | None = None,
    slot_timeout: float = 5.0,
) -> list[_Result]:
    """Calls `fn(group, *args)` in a barrier stage of `n` tasks; returns the results in rank order.

    With `data` the call is `fn(group, batches, *args)`, where `batches` is a
    `pyarrow.RecordBatchReader` over the task's share of the rows. A failure reruns the whole stage,
    up to `max_restarts` times; after that `GroupAborted` gives the first cause. With `min_size`,
    each attempt uses the slots there are, from that many up to `n`. An attempt that lacks slots
    waits until no executor has come for `slot_timeout` seconds.
    """
    least = n if min_size is None else min_size
    check_arguments(fn, n, args)
    _check_slots(n, least, slot_timeout)
    session = _session(data)
    context = session.sparkContext
    _cluster.check_settings(context)
    schema = None
    if data is not None:
        schema = data.limit(0).toArrow().schema
        # mapInArrow fails on a name with a dot in it. The tasks put the real names back.
        data = data.toDF(*(f"c{index}" for index in range(len(schema))))
    slots = _cluster.Slots(context, least, n, slot_timeout)
    failures: list[GroupAborted] = []  # each failed attempt, as Spark reported it

    def start(settings: dict[str, Any], frozen: Callable[[], GroupAborted | None]) -> list[Outcome]:
        attempt, size = settings["generation"], slots.wait(rerun=bool(failures))
        work = AttemptWork(fn, args, settings | {"size": size}, schema)
        with slots.watched(size, frozen) as cancelled:
            try:
                return [pickle.loads(row[0]) for row in _run_stage(session, work, data, size)]
            except pickle.PicklingError as error:
                raise TypeError(f"fn and args cannot be sent to Spark's tasks: {error}") from error
            except Py4JJavaError as error:
                report = error.java_exception.getMessage() or ""
                if cancelled.is_set():
                    report = f"its executors no longer have slots for {size} tasks"
                    failures.append(frozen() or _stage_failure(report, attempt))
                elif _TASK_FAILED in report:
                    failures.append(_stage_failure(report, attempt))
                else:
                    raise
        return [Outcome(None, failures[-1])]

    host, advertise = _cluster.coordinator_hosts(context)
    try:
        return run_attempts(start, max_restarts=max_restarts, host=host, advertise=advertise)
    except GroupAborted as cause:
        # The coordinator knows which rank died, but only Spark knows why.
        seen = failures[-1]
        if seen is not cause and seen.reason == "died":
            cause.detail = f"{cause.detail}\n\n{seen.detail}".strip()
        raise


def _check_slots(n: int, least: object, slot_timeout: float) -> None:
    if not isinstance(least, int) or not 1 <= least <= n:
        raise ValueError(f"min_size must be a whole number from 1 to n ({n}), not {least!r}")
    if not isinstance(slot_timeout, int | float) or not slot_timeout >= 0:
        raise ValueError(f"slot_timeout must be 0 or more seconds, not {slot_timeout!r}")


def _session(data: DataFrame | None) -> SparkSession:
    if data is not None and not isinstance(data, DataFrame):
        raise TypeError(f"data must be a Spark DataFrame, not {type(data).__name__}")
    session = SparkSession.active() if data is None else data.sparkSession
    if not isinstance(session, SparkSession):
        raise TypeError("gangline.spark needs a classic session: Spark Connect has no RDDs")
    return session


def _run_stage(session: SparkSession, work: AttemptWork, data: DataFrame | None, size: int) -> Any:
    """Returns a row for each task, holding its pickled outcome."""
    if data is not None:
        # Avoid a shuffle if the data has one partition for each task, and Spark accepts its plan.
        stage = _stage_over(data, work)
        if (partitions := stage.getNumPartitions()) == size:
            try:
                return stage.collect()
            except Py4JJavaError as error:
                if error.java_exception.getClass().getSimpleName() != _NEEDS_SHUFFLE:
                    raise
        stage = _stage_over(distribute(data, partitions, size), work)
        # If the optimizer finds that there are no rows, it drops the shuffle and its partitions.
        # The tasks then run without data, below.
        if stage.getNumPartitions() == size or not data.isEmpty():
            return stage.collect()
    ranks = session.sparkContext.parallelize(range(size), size)
    return ranks.barrier().mapPartitions(work.without_rows).collect()


def _stage_over(data: DataFrame, work: AttemptWork) -> RDD:
    return data.mapInArrow(work.with_rows, "outcome binary", barrier=True).rdd


def _stage_failure(report: str, attempt: int) -> GroupAborted:
    """Makes an error of Spark's report on a failed stage.

    It is the first cause only if the coordinator knows of none, as when a task failed before it
    joined.
    """
    raised = "PythonException" in report
    return GroupAborted(
        "a task raised outside its group" if raised else "Spark lost a task",
        generation=attempt,
        rank=None,
        reason="raised" if raised else "died",
        detail=re.sub(r"\n\tat .*", "", report).strip(),  # without the JVM's frames
    )
