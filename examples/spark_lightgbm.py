"""LightGBM on a Spark DataFrame: one model from every task's rows, with no ports to choose.

python examples/spark_lightgbm.py
"""

import lightgbm
import numpy as np
import pyarrow as pa
from local_spark import local_spark
from pyspark.sql import DataFrame, SparkSession

import gangline

PARAMS = {"objective": "binary", "num_threads": 1, "verbosity": -1}


def make_data(spark: SparkSession, rows: int, seed: int) -> DataFrame:
    """Points in a plane, labelled by whether they lie in a circle."""
    points = spark.range(rows, numPartitions=4)
    points = points.selectExpr(f"randn({seed}) as a", f"randn({seed + 100}) as b")
    return points.selectExpr("a", "b", "double(a * a + b * b < 1.4) as label")


def split(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return np.column_stack(table.drop_columns("label").columns), table["label"].to_numpy()


def train(group: gangline.Group, batches: pa.RecordBatchReader) -> lightgbm.Booster | None:
    dataset = lightgbm.Dataset(*split(batches.read_all()))
    model = gangline.lightgbm.train(group, PARAMS, dataset, num_boost_round=50)
    return model if group.rank == 0 else None  # every task has the same one


if __name__ == "__main__":
    spark = local_spark()  # on a cluster: SparkSession.builder.getOrCreate()
    model = gangline.spark.run(train, n=2, data=make_data(spark, 50_000, 0), max_restarts=2)[0]

    x, y = split(make_data(spark, 5_000, 1000).toArrow())
    print(f"{model.num_trees()} trees, accuracy {np.mean((model.predict(x) > 0.5) == y):.3f}")
