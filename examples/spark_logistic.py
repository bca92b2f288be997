"""Logistic regression on a Spark DataFrame: one stage, and one all-reduce for each iteration.

python examples/spark_logistic.py
"""

import numpy as np
import pyarrow as pa
from local_spark import local_spark
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import expr, rand, randn

import gangline


def make_data(spark: SparkSession) -> DataFrame:
    features = {"a": randn(seed=100), "b": randn(seed=200), "c": randn(seed=300)}
    chance = expr("1 / (1 + exp(-(2 * a - b + 0.5 * c)))")
    rows = spark.range(100_000, numPartitions=8).withColumns(features)
    return rows.select(*features, (rand(seed=400) < chance).cast("double").alias("label"))


def train(group: gangline.Group, batches: pa.RecordBatchReader, iterations: int) -> np.ndarray:
    share = batches.read_all()
    x = np.column_stack(share.drop_columns("label").columns)
    y = share["label"].to_numpy()
    [rows] = group.all_reduce(np.array([len(y)]))

    weights = np.zeros(x.shape[1])
    for _ in range(iterations):
        gradient = x.T @ (1 / (1 + np.exp(-(x @ weights))) - y)
        weights -= 4 * group.all_reduce(gradient) / rows
    return weights


if __name__ == "__main__":
    data = make_data(local_spark())  # on a cluster: SparkSession.builder.getOrCreate()
    results = gangline.spark.run(train, n=2, args=(100,), data=data, max_restarts=2)
    print("weights:", results[0].round(1).tolist())
