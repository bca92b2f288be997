"""A real standalone cluster: dynamic allocation, speculation, and workers that are lost."""

import socket
import time

import numpy as np
import pytest

import gangline
from tests.spark import standalone
from tests.spark.standalone import wait_until
from tests.support import hosts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

DYNAMIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.maxExecutors": "2",
    "spark.dynamicAllocation.executorIdleTimeout": "900s",
    "spark.executor.cores": "1",
    "spark.speculation": "true",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.multiplier": "1",
    "spark.speculation.efficiency.enabled": "false",
}


@pytest.fixture(scope="module")
def cluster(spark_home, tmp_path_factory):
    if reason := hosts.unavailable("cut"):
        pytest.skip(reason)
    with standalone.cluster(tmp_path_factory.mktemp("standalone"), workers=3) as running:
        yield running


@pytest.fixture(scope="module")
def undisturbed(cluster):
    """Starts an application under dynamic allocation, and returns how its first job went."""
    cluster.start_workers(*cluster.machines[:2], cores=2)
    cluster.start_application(DYNAMIC)
    executors = executor_ids(cluster)
    cluster.submit(training(), None, {"n": 2})
    return executors, cluster.result()


def executor_ids(cluster):
    cluster.submit(lambda spark: spark.sparkContext._jsc.sc().getExecutorIds().mkString(" "))
    return set(cluster.result().split())


def training():
    """Returns a job whose first attempt stops halfway, if it is given a folder to say so in."""

    def train(group, batches, folder):
        x = batches.read_all()["x"].to_numpy()
        weight = 1.0
        for step in range(20):
            if folder and (group.generation, step) == (0, 10):
                (folder / socket.gethostname()).touch()
                while True:
                    group.all_reduce(0)
                    time.sleep(0.05)
            weight += group.all_reduce(float(np.sin(weight * x).cumsum()[-1])) / 1000
        return group.generation, socket.gethostname(), weight

    def job(spark, folder, options):
        data = spark.range(5000, numPartitions=5).selectExpr("randn(1) as x")
        return gangline.spark.run(train, args=(folder,), data=data, max_restarts=1, **options)

    return job


def run_with_fault(cluster, folder, fault, victim, **options):
    cluster.submit(training(), folder, options)
    wait_until(lambda: (folder / victim.name).exists() or cluster.done())
    fault(victim)
    return cluster.result()


def test_a_job_under_dynamic_allocation_starts_from_no_executors(cluster, undisturbed):
    executors, results = undisturbed
    attempts, machines, weights = zip(*results, strict=True)
    assert executors == set()
    assert attempts == (0, 0) and weights[0] == weights[1]
    assert set(machines) == {machine.name for machine in cluster.machines[:2]}


def test_a_speculative_copy_neither_calls_fn_nor_gives_a_result(cluster, undisturbed, tmp_path):
    def note_start():
        from pyspark import TaskContext

        if TaskContext.get().attemptNumber():
            (tmp_path / "copy").touch()

    class NotesEachStart:
        def __reduce__(self):
            return note_start, ()

    def straggle(group, _):
        with open(tmp_path / "calls", "a") as calls:
            print(group.rank, file=calls)
        if group.rank == 1:
            wait_until((tmp_path / "copy").exists)
            time.sleep(2)  # in which the copy could join, fail or finish
        return group.rank

    cluster.submit(lambda spark: gangline.spark.run(straggle, 2, (NotesEachStart(),)))
    assert cluster.result() == [0, 1]
    assert sorted((tmp_path / "calls").read_text().split()) == ["0", "1"]


@pytest.mark.parametrize(("fault", "index"), [("killed", 0), ("cut off", 1)])
def test_a_lost_worker_costs_one_restart(cluster, undisturbed, tmp_path, fault, index):
    victim, weight = cluster.machines[index], undisturbed[1][0][2]
    # The master puts a new executor on the worker with the most free cores.
    cluster.start_workers(cluster.machines[2], cores=4)
    lose = cluster.kill if fault == "killed" else cluster.network.cut
    try:
        results = run_with_fault(cluster, tmp_path, lose, victim, n=2)
    finally:
        cluster.network.heal(victim)
    assert [(attempt, found) for attempt, _, found in results] == 2 * [(1, weight)]
    assert victim.name not in [machine for _, machine, _ in results]


def test_a_cluster_of_fixed_size_reruns_on_the_workers_that_live(cluster, tmp_path):
    _, victim, survivor = cluster.machines
    cluster.start_workers(victim, survivor, cores=2)
    cluster.start_application({"spark.executor.cores": "2", "spark.cores.max": "4"})
    wait_until(lambda: len(executor_ids(cluster)) == 2)
    before = executor_ids(cluster)
    options = {"n": 4, "min_size": 2, "slot_timeout": 0}
    results = run_with_fault(cluster, tmp_path, cluster.network.cut, victim, **options)
    assert [result[:2] for result in results] == 2 * [(1, survivor.name)]
    assert len(before & executor_ids(cluster)) == 1
