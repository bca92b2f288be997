"""The code that runs inside a barrier task, for both `run` and `join`."""

import collections
import contextlib
import itertools
import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark import BarrierTaskContext, TaskContext

import gangline
from gangline.launch import Coordinator, run_task

_BATCHES_AHEAD = 4


@dataclass(frozen=True, repr=False)  # no repr, since the settings hold the token
class AttemptWork:
    """What each task of an attempt runs. It travels in the closure, which Spark never logs."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    settings: dict[str, Any]
    schema: pa.Schema | None  # None if `fn` takes no data

    def without_rows(self, _partition: object) -> Iterator[tuple[bytes]]:
        yield (self._run(iter(())),)

    def with_rows(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        assert self.schema is not None
        names = self.schema.names
        # Leaving this block waits for the read in progress. The group is joined and left inside
        # it, so that the other members hear of a failure without waiting for a slow read.
        with _fetched_ahead(batch.rename_columns(names) for batch in batches) as ahead:
            outcome = self._run(ahead)
        yield pa.record_batch({"outcome": [outcome]})

    def _run(self, batches: Iterator[pa.RecordBatch]) -> bytes:
        outcome = run_task(
            self._call, (batches,), **self.settings, **_task_settings(TaskContext.get())
        )
        if outcome.error is not None:
            raise outcome.error  # only a failed task makes Spark stop the others
        return pickle.dumps(outcome)

    def _call(self, group: gangline.Group, batches: Iterator[pa.RecordBatch]) -> Any:
        if self.schema is None:
            return self.fn(group, *self.args)
        # A reader needs the exact schema of its batches. Spark picks that, so look at the first.
        first = list(itertools.islice(batches, 1))
        schema = first[0].schema if first else self.schema
        reader = pa.RecordBatchReader.from_batches(schema, itertools.chain(first, batches))
        return self.fn(group, reader, *self.args)


@contextlib.contextmanager
def _fetched_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[Iterator[pa.RecordBatch]]:
    """Reads a few batches ahead in a thread, so that reading overlaps with computing.

    The thread must have ended when the block does, because Spark reuses the worker's socket.
    """
    reader = ThreadPoolExecutor(1, "gangline-batches")
    pending = collections.deque(reader.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))

    def take() -> Iterator[pa.RecordBatch]:
        while (batch := pending.popleft().result()) is not None:
            pending.append(reader.submit(next, batches, None))
            yield batch

    try:
        yield take()
    finally:
        reader.shutdown(cancel_futures=True)


@contextlib.contextmanager
def join(**settings: Any) -> Iterator[gangline.Group]:
    """A context manager that joins the group of all the tasks of this barrier stage.

    A task's rank is its partition's index. `settings`, such as `liveness`, go to `gangline.join`.
    The first task runs the coordinator, so leaving the block waits for the other tasks.
    """
    context = TaskContext.get()
    if not isinstance(context, BarrierTaskContext):
        raise RuntimeError(
            "gangline.spark.join() works only in a barrier task, as of rdd.barrier() or "
            "mapInArrow(..., barrier=True); in the driver, call gangline.spark.run()"
        )
    tasks = context.getTaskInfos()
    with contextlib.ExitStack() as stack:
        offer = {}
        if context.partitionId() == 0:
            host = tasks[0].address.rpartition(":")[0].strip("[]")
            coordinator = stack.enter_context(Coordinator(host))
            offer = {"address": coordinator.address, "token": coordinator.token}
        access = json.loads(context.allGather(json.dumps(offer))[0])
        job = f"stage-{context.stageId()}"
        group = stack.enter_context(
            gangline.join(**access, job=job, size=len(tasks), **_task_settings(context), **settings)
        )
        yield group
        # The coordinator has to outlive every task's last call. A failure after that harms nobody.
        with contextlib.suppress(gangline.GroupAborted):
            group.barrier("the end of gangline.spark.join()")


def _task_settings(context: TaskContext) -> dict[str, Any]:
    """Returns the settings of `join` that Spark decides: the task's rank and its devices."""
    devices = {kind: list(given.addresses) for kind, given in context.resources().items()}
    return {"rank": context.partitionId(), "devices": devices}
