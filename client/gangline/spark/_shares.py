"""Distributes a DataFrame's rows among the tasks, in the same way on every attempt."""

from pyspark.sql import DataFrame, SparkSession, functions

_ORDER = "_gangline_order"
_KEY = "_gangline_key"


def distribute(data: DataFrame, partitions: int, tasks: int) -> DataFrame:
    """Repartitions `data`, which has `partitions` partitions, into exactly one for each task.

    Partition i goes whole to task i % tasks. If there are fewer partitions than tasks, single rows
    are spread instead. Either takes a shuffle, because a barrier stage cannot contain a coalesce. A
    shuffle delivers rows in any order, so they are sorted back, and a rerun sees the same rows in
    the same order.
    """
    key = functions.col(_ORDER)
    if partitions >= tasks:
        keys = functions.lit(_key_of_each_task(data.sparkSession, tasks)).cast("array<long>")
        key = keys[functions.spark_partition_id() % tasks]
    keyed = data.withColumn(_ORDER, functions.monotonically_increasing_id()).withColumn(_KEY, key)
    return keyed.repartition(tasks, _KEY).sortWithinPartitions(_ORDER).drop(_ORDER, _KEY)


def _key_of_each_task(session: SparkSession, tasks: int) -> list[int]:
    """Finds a key that Spark's hash partitioning sends to each task."""
    candidates = session.range(32 * tasks, numPartitions=1)
    keys = dict(candidates.select(functions.pmod(functions.hash("id"), tasks), "id").collect())
    return [keys[task] for task in range(tasks)]
