"""Distributes a DataFrame's rows among the tasks, in the same way on every attempt.

Columns are computed by SQL text, which a classic session and Spark Connect both take.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from gangline.spark._schemas import input_schema


class Data:
    """A job's rows. `partition_by` names the columns whose equal values must stay on one task."""

    def __init__(self, frame: DataFrame, partition_by: str | Sequence[str] | None) -> None:
        self.keys = [f"c{index}" for index in _find_columns(frame.columns, partition_by)]
        self.schema = input_schema(frame)
        # mapInArrow fails on a name with a dot in it. The tasks put the real names back.
        self.frame = frame.toDF(*(f"c{index}" for index in range(len(self.schema))))

    def distribute(self, tasks: int, partitions: int | None) -> DataFrame:
        """Repartitions the rows into exactly one partition for each task.

        Without keys, partition i goes whole to task i % tasks, unless there are fewer partitions
        than tasks: then single rows are spread. Each way takes a shuffle, because a barrier stage
        cannot contain a coalesce. A shuffle delivers rows in any order, so they are sorted back,
        and a rerun sees the same rows in the same order. `partitions` is their number, if known.
        """
        # The sample keeps every row. Without it, the optimizer would compute the columns below in
        # the driver for a DataFrame that was made there, as if all rows were in partition 0.
        rows = self.frame.sample(fraction=1.0, seed=0)
        rows = rows.selectExpr("*", "monotonically_increasing_id() as position")
        if self.keys:
            spread = rows.repartition(tasks, *self.keys)
        elif (_count_partitions(self.frame) if partitions is None else partitions) < tasks:
            spread = rows.repartition(tasks, "position")
        else:
            keys = ", ".join(f"{key}L" for key in _key_of_each_task(rows.sparkSession, tasks))
            keyed = rows.selectExpr("*", f"array({keys})[spark_partition_id() % {tasks}] as key")
            spread = keyed.repartition(tasks, "key")
        return spread.sortWithinPartitions(*self.keys, "position").drop("position", "key")


def _find_columns(columns: list[str], partition_by: str | Sequence[str] | None) -> list[int]:
    if partition_by is None:
        return []
    names: Any = [partition_by] if isinstance(partition_by, str) else partition_by
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"partition_by must be a column's name or a list of names, not {names!r}")
    if not names:
        raise ValueError("partition_by is empty; name a column, or leave it out")
    for name in names:
        if (count := columns.count(name)) != 1:
            raise ValueError(
                f"partition_by names {name!r}, but data has {count or 'no'} columns of that name; "
                f"its columns are {columns}"
            )
    return [columns.index(name) for name in names]


def _count_partitions(frame: DataFrame) -> int:
    if isinstance(frame.sparkSession, SparkSession):
        return int(frame.rdd.getNumPartitions())
    # Spark Connect has no RDDs, so each partition reports itself, without reading its rows.
    return int(frame.mapInArrow(_one_row, "one long").count())


def _one_row(_batches: object) -> Iterator[pa.RecordBatch]:
    yield pa.record_batch({"one": [1]})


def _key_of_each_task(session: SparkSession, tasks: int) -> list[int]:
    """Finds a key that Spark's hash partitioning sends to each task. It needs no executor."""
    hashes = f"transform(sequence(0L, {32 * tasks}L), key -> pmod(hash(key), {tasks}))"
    [[task_of_key]] = session.sql(f"select {hashes} from values (0)").collect()
    return [task_of_key.index(task) for task in range(tasks)]
