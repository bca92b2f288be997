"""A job that uses each form of data in and out. As a program, it prints the result as JSON."""

import json
import os

import numpy as np
import pyarrow as pa
import pyspark
from pyspark.sql import SparkSession

import gangline
from examples.local_spark import local_spark
from tests.spark.settings import QUICK


def compute(spark):
    def fit(group, batches):
        """Its bits depend on which rows each task has, and on their order."""
        x = batches.read_all()["x"].to_numpy()
        weight = 1.0
        for _ in range(10):
            weight += group.all_reduce(float(np.sin(weight * x).cumsum()[-1])) / 1000
        print(f"{len(x)} rows")
        if (group.generation, group.rank) == (0, 1):
            raise KeyError("the first attempt fails")
        return group.generation, weight

    def centre(group, batches):
        share = batches.read_all()
        x = share["x"].to_numpy()
        mean = group.all_reduce(x.sum()) / group.all_reduce(len(x))
        yield pa.table({"id": share["id"], "rank": [group.rank] * len(x), "x": x - mean})

    lines = set()
    data = spark.range(500, numPartitions=3).selectExpr("id", "id % 9 as query", "id / 7 as x")
    weights = gangline.spark.run(
        fit, 2, max_restarts=1, data=data, on_output=lambda *line: lines.add(line)
    )
    centred = gangline.spark.transform(
        centre, 2, data=data, partition_by="query", schema="id long, rank int, x double"
    )
    # Spark's optimizer computes on such a table in the driver, where it has no partitions.
    local = spark.sql(f"select * from values {', '.join(f'({row})' for row in range(12))}")
    counts = gangline.spark.transform(
        lambda group, batches: pa.table({"rows": [len(batches.read_all())]}),
        2,
        data=local,
        schema="rows long",
    )
    assert sorted(row.rows for row in counts.collect()) in ([6, 6], [4, 8])
    result = {
        "sizes": gangline.spark.run(lambda group: group.size, 2),
        "weights": weights,
        "lines": sorted(line for line in lines if line[1].endswith(" rows")),
        "centred": sorted(centred.collect()),
    }
    return json.loads(json.dumps(result))


if __name__ == "__main__":
    if "SPARK_REMOTE" in os.environ:
        session = SparkSession.builder.getOrCreate()
    else:
        session = local_spark("local[2]", QUICK)
    assert session.version == pyspark.__version__
    print(json.dumps([session.version, type(session).__module__, compute(session)]))
