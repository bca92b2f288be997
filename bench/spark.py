"""Gangline against Spark's own barrier and aggregation, in one Spark application with two tasks.

A barrier inside a task is compared with `BarrierTaskContext.barrier`. An iteration of logistic
regression is compared with the same arithmetic through `treeAggregate`, over one cached array for
each partition. The master is local, where Spark's overhead is least.

It then gives tasks that iterate over their batches ten times as many rows, and compares the time of
the whole call and the peak memory of a task's Python process.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import pyarrow as pa
from pyspark import BarrierTaskContext, SparkContext
from pyspark.sql import DataFrame, SparkSession

import gangline
from bench import targets
from examples.local_spark import local_spark

TASKS = 2
FEATURES = 20
DATA_COLUMNS = 8
ITERATIONS = 10  # for each repeat
Block = tuple[np.ndarray, np.ndarray]


def main() -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--rows", type=targets.positive, default=100_000, help="for each task")
    parser.add_argument(
        "--data-rows", type=targets.positive, default=1_000_000, help="in the smaller DataFrame"
    )
    options = parser.parse_args()
    with local_spark(f"local[{TASKS}]") as spark:
        figures = {
            "barrier": barriers(spark.sparkContext, options.repeats),
            "iteration": iterations(spark.sparkContext, options.rows, options.repeats),
        }
        growth = scaling(spark, options.data_rows, options.repeats)
    for what, seconds in figures.items():
        print(f"{what}: " + ", ".join(f"{who} {s * 1000:.3f} ms" for who, s in seconds.items()))
    verdicts = [
        targets.Target(
            f"{what}, against Spark's",
            figures[what]["Spark"] / figures[what]["Gangline"],
            "at least",
            bound,
        )
        for what, bound in (("barrier", 200), ("iteration", 20))
    ]
    for form, (small, large) in growth.items():
        for size in (small, large):
            print("{}: {rows:,} rows in {seconds:.2f} s, with {MiB:.0f} MiB".format(form, **size))
        for what, key, bound in (("time", "seconds", 12), ("memory", "MiB", 1.2)):
            name = f"{form}, {what} for ten times the rows"
            verdicts.append(targets.Target(name, large[key] / small[key], "at most", bound))
    targets.conclude(verdicts, figures | growth, options.json)


def barriers(context: SparkContext, repeats: int) -> dict[str, float]:
    def task(_: object) -> Iterator[dict[str, float]]:
        with gangline.spark.join() as group:
            sparks = seconds_of(BarrierTaskContext.get().barrier, 2 * repeats)
            ours = seconds_of(group.barrier, 200 * repeats)
        # Spark's barrier has two speeds, since a task that is not released at once sleeps for 1 s.
        # A median would show only one of them.
        yield {"Spark": statistics.mean(sparks), "Gangline": statistics.mean(ours)}

    return context.parallelize([], TASKS).barrier().mapPartitions(task).collect()[0]


def iterations(context: SparkContext, rows: int, repeats: int) -> dict[str, float]:
    def descend(total: Callable[[np.ndarray], np.ndarray]) -> tuple[float, np.ndarray]:
        weights = np.zeros(FEATURES)

        def step() -> None:
            weights[:] -= total(weights) / (rows * TASKS)

        return statistics.median(seconds_of(step, ITERATIONS * repeats)), weights

    def by_all_reduce(group: gangline.Group) -> tuple[float, np.ndarray]:
        block = make_block(rows, group.rank)
        return descend(lambda weights: group.all_reduce(gradient(block, weights)))

    def by_tree(weights: np.ndarray) -> np.ndarray:
        return blocks.treeAggregate(0, lambda so_far, b: so_far + gradient(b, weights), np.add)

    blocks = context.parallelize(range(TASKS), TASKS).map(functools.partial(make_block, rows))
    blocks.cache()
    sparks, expected = descend(by_tree)
    ours, found = gangline.spark.run(by_all_reduce, TASKS)[0]
    np.testing.assert_allclose(found, expected)
    return {"Spark": sparks, "Gangline": ours}


def scaling(spark: SparkSession, rows: int, repeats: int) -> dict[str, list[dict[str, float]]]:
    """Each form of call returns the rows that its tasks have read, and their peak memory."""

    def scan(group: gangline.Group, batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        """Yields a row for each row, with the memory in use at that batch."""
        process = psutil.Process()
        for batch in batches:
            memory = np.full(len(batch), process.memory_info().rss)
            yield pa.record_batch({"x": batch["x0"], "memory": memory})
        group.barrier()

    def summarize(group: gangline.Group, batches: pa.RecordBatchReader) -> tuple[int, int]:
        seen = [(len(batch), batch["memory"][0].as_py()) for batch in scan(group, batches)]
        return sum(count for count, _ in seen), max(memory for _, memory in seen)

    def run(data: DataFrame) -> tuple[int, int]:
        counts, peaks = zip(*gangline.spark.run(summarize, TASKS, data=data), strict=True)
        return sum(counts), max(peaks)

    def transform(data: DataFrame) -> tuple[int, int]:
        result = gangline.spark.transform(scan, TASKS, data=data, schema="x double, memory long")
        return tuple(result.selectExpr("count(*)", "max(memory)").first())

    def measure(call: Callable[[DataFrame], tuple[int, int]], count: int, parts: int) -> dict:
        columns = [f"rand({column}) as x{column}" for column in range(DATA_COLUMNS)]
        data = spark.range(count, numPartitions=parts).selectExpr(*columns)
        found = []
        seconds = seconds_of(lambda: found.append(call(data)), repeats)
        assert {read for read, _ in found} == {count}
        peak = max(memory for _, memory in found)
        return {"rows": count, "seconds": statistics.median(seconds), "MiB": peak / 2**20}

    forms = {
        "run": (run, TASKS),
        "run with a shuffle": (run, 4 * TASKS),
        "transform": (transform, 4 * TASKS),
    }
    return {
        form: [measure(call, count, parts) for count in (rows, 10 * rows)]
        for form, (call, parts) in forms.items()
    }


def make_block(rows: int, seed: int) -> Block:
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES))
    return x, (x.sum(axis=1) + random.logistic(size=rows) > 0).astype(float)


def gradient(block: Block, weights: np.ndarray) -> np.ndarray:
    x, y = block
    return x.T @ (1 / (1 + np.exp(-(x @ weights))) - y)


def seconds_of(call: Callable[[], object], count: int) -> list[float]:
    call()  # warms caches, and lines the tasks up
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return seconds


if __name__ == "__main__":
    main()
