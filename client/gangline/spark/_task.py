"""The code that runs inside each task of `run` and `transform`."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa
from pyspark import TaskContext, cloudpickle

import gangline
from gangline.launch._runners.task import raised
from gangline.spark import _gate, _output
from gangline.spark._schemas import conform

RESULT_TYPE = "rank long, result binary"  # the one row that each task of `run` yields

_BATCHES_AHEAD = 4

_Batches: TypeAlias = Iterator[pa.RecordBatch]


@dataclass(frozen=True, repr=False)  # no repr, since the settings hold the token
class Placement:
    """What differs from one stage of a job to the next."""

    settings: dict[str, Any]  # for `join`
    stage: str  # names its notes on the coordinator
    barrier: bool
    has_rows: bool = True  # if not, the stage's input only gives it its partitions


@dataclass(frozen=True)
class Work:
    """What each task runs. It travels in the closure, which Spark never logs."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    input_schema: pa.Schema | None  # None if `fn` takes no data
    output_schema: pa.Schema | None  # None if `fn` returns a result, and yields no rows
    sends_output: bool

    def task(self, placement: Placement) -> Callable[[_Batches], _Batches]:
        """Returns the function for `mapInArrow`."""
        return functools.partial(self._run, placement)

    def _run(self, placement: Placement, batches: _Batches) -> _Batches:
        context = TaskContext.get()
        settings = placement.settings | task_settings(context)
        rank, task = settings["rank"], context.taskAttemptId()
        access = settings["address"], settings["token"], placement.stage
        gate = None if placement.barrier else _gate.TaskSide(*access)
        if not placement.has_rows:
            collections.deque(batches, 0)  # Spark reuses a worker only if it has read its input
        if gate:
            gate.wait_until_chosen(rank, task)
        # Leaving this block waits for the read in progress. A failure is reported inside it, so
        # that nobody waits for a slow read to hear of it.
        with _fetched_ahead(batches) as ahead:
            try:
                with contextlib.ExitStack() as stack:
                    if self.sends_output:
                        stack.enter_context(_output.sent_to_driver(*access, rank))
                    yield from self._call(stack.enter_context(gangline.join(**settings)), ahead)
            except (Exception, SystemExit) as error:
                failure: Any = error
                if not isinstance(error, gangline.GroupAborted):
                    failure = raised(error, rank, settings["generation"]).error
                if gate:
                    gate.report_failure(rank, task, failure)
                raise failure from None  # Spark keeps the rows of a task that does not raise

    def _call(self, group: gangline.Group, batches: _Batches) -> _Batches:
        data = [] if self.input_schema is None else [_reader(batches, self.input_schema)]
        result = self.fn(group, *data, *self.args)
        if self.output_schema is None:
            # Spark's own cloudpickle knows which classes came from the driver's script. Any other
            # copy of it would send back new classes of the same names.
            yield pa.record_batch({"rank": [group.rank], "result": [cloudpickle.dumps(result)]})
            return
        if isinstance(result, pa.RecordBatch | pa.Table):
            result = [result]
        # A dict or a pandas DataFrame is iterable too, but would give only its column names.
        if not isinstance(result, Iterable) or hasattr(result, "keys"):
            raise TypeError(f"fn must yield Arrow batches, but it returned {type(result).__name__}")
        for rows in result:
            yield from conform(rows, self.output_schema)


def _reader(batches: _Batches, schema: pa.Schema) -> pa.RecordBatchReader:
    named = (batch.rename_columns(schema.names) for batch in batches)
    # A reader needs the exact schema of its batches. Spark picks that, so look at the first.
    first = list(itertools.islice(named, 1))
    exact = first[0].schema if first else schema
    return pa.RecordBatchReader.from_batches(exact, itertools.chain(first, named))


@contextlib.contextmanager
def _fetched_ahead(batches: _Batches) -> Iterator[_Batches]:
    """Reads a few batches ahead in a thread, so that reading overlaps with computing.

    The thread must have ended when the block does, because Spark reuses the worker's socket.
    """
    reader = ThreadPoolExecutor(1, "gangline-batches")
    pending = collections.deque(reader.submit(next, batches, None) for _ in range(_BATCHES_AHEAD))

    def take() -> _Batches:
        while (batch := pending.popleft().result()) is not None:
            pending.append(reader.submit(next, batches, None))
            yield batch

    try:
        yield take()
    finally:
        reader.shutdown(cancel_futures=True)


def task_settings(context: TaskContext) -> dict[str, Any]:
    """Returns the settings of `join` that Spark decides: the task's rank and its devices."""
    devices = {kind: list(given.addresses) for kind, given in context.resources().items()}
    return {"rank": context.partitionId(), "devices": devices}
