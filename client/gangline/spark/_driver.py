"""`gangline.spark.run` and `transform`. They check their arguments, and run the attempts."""

import os
import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from gangline.launch import check_arguments
from gangline.launch._runners.attempts import check_min_size, retry
from gangline.launch._runners.driver import Access, Driver
from gangline.spark._attempt import Job
from gangline.spark._cluster import find_cluster
from gangline.spark._schemas import arrow_schema
from gangline.spark._shares import Data
from gangline.spark._slots import Slots
from gangline.spark._task import RESULT_TYPE, Work

_Result = TypeVar("_Result")


def run(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    *,
    data: DataFrame | None = None,
    min_size: int | None = None,
    slot_timeout: float = 5.0,
    partition_by: str | Sequence[str] | None = None,
    on_output: Callable[[int, str], object] | None = None,
    address: str | None = None,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> list[_Result]:
    """Calls `fn(group, *args)` in a stage of `n` tasks, and returns the results in rank order.

    With `data` the call is `fn(group, batches, *args)`, where `batches` is a
    `pyarrow.RecordBatchReader` over the task's share of the rows. Rows that agree in the columns
    `partition_by` go to one task, next to each other.

    A failure reruns the whole stage, up to `max_restarts` times; after that `GroupAborted` gives
    the first cause. With `min_size`, each attempt uses the slots there are, from that many up to
    `n`. An attempt that lacks slots waits until no executor has come for `slot_timeout` seconds.

    `on_output(rank, line)` is called in the driver for each line that a task prints or logs. With
    `address` and `token`, the job uses that `gangline serve` instead of a coordinator of its own.
    `tls` encrypts a job that has no address, and `tls_ca` is the authority for an https:// one.
    """
    job = _make_job(fn, n, args, data, None, min_size, slot_timeout, partition_by, on_output)
    rows = _run(job, max_restarts, Access(address, token, tls, tls_ca))
    return [pickle.loads(result) for _, result in sorted(rows)]


def transform(
    fn: Callable[..., Iterable[pa.RecordBatch | pa.Table]],
    n: int,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    *,
    schema: StructType | str,
    data: DataFrame | None = None,
    min_size: int | None = None,
    slot_timeout: float = 5.0,
    partition_by: str | Sequence[str] | None = None,
    on_output: Callable[[int, str], object] | None = None,
    address: str | None = None,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> DataFrame:
    """Like `run`, but `fn` yields Arrow batches or tables, and the result is a DataFrame of them.

    `schema`, such as "id long, score double", gives its columns. The call returns when an attempt
    has succeeded. The DataFrame has only that attempt's rows, which stay on the executors.
    """
    if not isinstance(schema, StructType | str):
        raise TypeError(f'schema must be a StructType or like "id long, x double", not {schema!r}')
    job = _make_job(fn, n, args, data, schema, min_size, slot_timeout, partition_by, on_output)
    return _run(job, max_restarts, Access(address, token, tls, tls_ca))


def _make_job(
    fn: Callable[..., Any],
    n: int,
    args: Sequence[Any],
    frame: DataFrame | None,
    schema: StructType | str | None,
    min_size: int | None,
    slot_timeout: float,
    partition_by: str | Sequence[str] | None,
    on_output: Callable[[int, str], object] | None,
) -> Job:
    check_arguments(fn, n, args)
    least = n if min_size is None else min_size
    check_min_size(least, n)
    if not isinstance(slot_timeout, int | float) or not slot_timeout >= 0:
        raise ValueError(f"slot_timeout must be 0 or more seconds, not {slot_timeout!r}")
    if on_output is not None and not callable(on_output):
        raise TypeError(f"on_output must be a function of a rank and a line, not {on_output!r}")
    if frame is None and partition_by is not None:
        raise ValueError("partition_by names columns of `data`, and no data is given")
    cluster = find_cluster(frame)
    data = None if frame is None else Data(frame, partition_by)
    output_type, output_schema = RESULT_TYPE, None
    if schema is not None:
        output_type, output_schema = _parse_schema(cluster.session, schema)
    work = Work(fn, args, data.schema if data else None, output_schema, on_output is not None)
    return Job(cluster, Slots(cluster, least, n, slot_timeout), work, data, output_type, on_output)


def _parse_schema(session: SparkSession, schema: StructType | str) -> tuple[StructType, pa.Schema]:
    if re.search(r"(?i)\b(var)?char(type)?\s*\(", str(schema)):
        raise ValueError("Spark takes no char or varchar from Python; write string in schema")
    empty = session.createDataFrame([], schema)
    if not empty.columns or len(set(empty.columns)) < len(empty.columns):
        raise ValueError(f"schema needs columns with distinct names, not {empty.columns}")
    return empty.schema, arrow_schema(empty)


def _run(job: Job, max_restarts: int, access: Access) -> Any:
    host, advertise = job.cluster.coordinator_hosts() if access.address is None else ("", None)
    return retry(job.run_attempt, Driver(host, advertise, access), max_restarts)
