"""Dealing a DataFrame's rows to the tasks."""

from pyspark.sql import DataFrame, SparkSession, functions

_ORDER = "_gangline_order"
_KEY = "_gangline_key"


def deal(data: DataFrame, partitions: int, tasks: int) -> DataFrame:
    """Returns `data`, which has `partitions` partitions, with exactly one for each task.

    Partition i goes whole to task i % tasks. With too few to go round, rows are spread instead.
    This takes a shuffle, as a barrier stage cannot hold a coalesce. A shuffle delivers in any
    order, so the rows are sorted back, and a rerun sees the same ones in the same order.
    """
    key = functions.col(_ORDER)
    if partitions >= tasks:
        keys = functions.lit(_key_of_each_task(data.sparkSession, tasks)).cast("array<long>")
        key = keys[functions.spark_partition_id() % tasks]
    keyed = data.withColumn(_ORDER, functions.monotonically_increasing_id()).withColumn(_KEY, key)
    return keyed.repartition(tasks, _KEY).sortWithinPartitions(_ORDER).drop(_ORDER, _KEY)


def _key_of_each_task(session: SparkSession, tasks: int) -> list[int]:
    """Spark places a row by the hash of its key, so this finds a key that lands on each task."""
    candidates = session.range(32 * tasks, numPartitions=1)
    keys = dict(candidates.select(functions.pmod(functions.hash("id"), tasks), "id").collect())
    return [keys[task] for task in range(tasks)]
