"""Gangline against Spark's own barrier and aggregation, in one Spark application with two tasks.

A barrier inside a task is compared with `BarrierTaskContext.barrier`. An iteration of logistic
regression is compared with the same arithmetic through `treeAggregate`, over one cached array for
each partition. The master is local, where Spark's overhead is least.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
from pyspark import BarrierTaskContext, SparkContext

import gangline
from bench import targets
from examples.local_spark import local_spark

TASKS = 2
FEATURES = 20
ITERATIONS = 10  # for each repeat
Block = tuple[np.ndarray, np.ndarray]


def main() -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--rows", type=targets.positive, default=100_000, help="for each task")
    options = parser.parse_args()
    with local_spark(f"local[{TASKS}]") as spark:
        figures = {
            "barrier": barriers(spark.sparkContext, options.repeats),
            "iteration": iterations(spark.sparkContext, options.rows, options.repeats),
        }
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
    targets.conclude(verdicts, figures, options.json)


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
