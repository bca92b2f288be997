"""Spark with real executors: devices, slots, lost tasks and the token."""

import contextlib
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import numpy as np
import pytest

import gangline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180), pytest.mark.usefixtures("cluster")]


def test_each_task_has_the_gpu_that_spark_gave_it():
    def report(group):
        return group.rank, group.devices, group.all_reduce(np.array([group.rank])).item()

    ranks, devices, sums = zip(*gangline.spark.run(report, 4, slot_timeout=120), strict=True)
    assert (ranks, sums) == ((0, 1, 2, 3), (6, 6, 6, 6))
    assert sorted(devices, key=str) == 2 * [{"gpu": ["5"]}] + 2 * [{"gpu": ["7"]}]


def test_more_tasks_than_slots_is_refused_with_both_numbers():
    with pytest.raises(ValueError, match=r"5 tasks must run at once.* slots for 4"):
        gangline.spark.run(print, 5, slot_timeout=0.5)


def test_two_jobs_at_once_do_not_mix(tmp_path):
    def add(group, value):
        (tmp_path / str(value)).touch()
        while len(list(tmp_path.iterdir())) < 2:  # until the other job runs too
            time.sleep(0.05)
        return group.all_reduce(np.array([value])).item()

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(gangline.spark.run, add, 2, (value,)) for value in (1, 100)]
        assert [job.result() for job in jobs] == [[2, 2], [200, 200]]


def test_the_token_is_in_no_log_and_no_page(cluster, spark_home):
    def fail_once(group, batches):
        token = group._membership.settings.token
        if group.generation == 0:
            (spark_home.parent / "token").write_text(token)
            raise ValueError("this is logged")
        return token

    def own_task(_):
        with gangline.spark.join() as group:
            yield group._membership.settings.token

    context = cluster.sparkContext
    tokens = {
        *gangline.spark.run(fail_once, 1, data=cluster.range(9), max_restarts=1),
        (spark_home.parent / "token").read_text(),
        *context.parallelize([], 3).barrier().mapPartitions(own_task).collect(),
    }
    context._jsc.sc().listenerBus().waitUntilEmpty()
    files = [path for path in spark_home.rglob("*") if path.is_file()]
    logs = "".join(file.read_text("latin-1") for file in files)
    api = f"{context.uiWebUrl}/api/v1/applications/{context.applicationId}"
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    names = ("environment", "jobs", "stages?details=true", "sql", "allexecutors")
    pages = "".join(browser.open(f"{api}/{name}").read().decode() for name in names)

    assert "SparkListenerJobStart" in logs and "Executor: Running task" in logs
    assert "this is logged" in logs and "this is logged" in pages
    assert len(tokens) == 3
    assert not [token for token in tokens if token in logs + pages]


def test_with_min_size_a_rerun_shrinks_and_grows_back(cluster, tmp_path):
    from gangline.spark._cluster import Classic

    socket_path = str(tmp_path / "socket")

    def count_rows(group, batches):
        rows = group.all_reduce(np.array([batches.read_all().num_rows])).item()
        if group.rank == 0:
            with Client(socket_path) as test:
                test.send((group.size, rows))
                if test.recv() == "fail":
                    raise RuntimeError("as told")
        group.barrier()
        return group.generation

    context, data = cluster.sparkContext, cluster.range(1000, numPartitions=4)
    scala = context._jsc.sc()
    options = {"data": data, "min_size": 2, "max_restarts": 2, "slot_timeout": 0}
    with ThreadPoolExecutor() as pool, Listener(socket_path) as listener:
        job = pool.submit(gangline.spark.run, count_rows, 4, **options)
        with listener.accept() as task:
            assert task.recv() == (4, 1000)
            scala.killExecutor(scala.getExecutorIds().head())
            shrunk = listener.accept()
        with shrunk as task:
            assert task.recv() == (2, 1000)
            scala.requestExecutors(2)  # the total, as the application had set none
            while Classic(cluster).count_slots() < 4:
                time.sleep(0.1)
            task.send("fail")
        with listener.accept() as task:
            assert task.recv() == (4, 1000)
            task.send("finish")
        assert job.result() == 4 * [2]


def test_a_stage_whose_slots_go_before_it_starts_does_not_wait_for_ever(cluster, tmp_path, caplog):
    """It comes last, since it leaves the cluster with one executor."""
    socket_path = str(tmp_path / "socket")

    def upstream(batches):
        with contextlib.suppress(FileNotFoundError), Client(socket_path) as test:
            test.poll(60)  # only the first attempt finds the test listening
        yield from batches

    data = cluster.range(9, numPartitions=1).mapInArrow(upstream, "id long")
    scala = cluster.sparkContext._jsc.sc()
    options = {"data": data, "min_size": 2, "max_restarts": 1, "slot_timeout": 0}
    with ThreadPoolExecutor() as pool:
        with Listener(socket_path) as listener:
            job = pool.submit(gangline.spark.run, lambda group, _: group.size, 4, **options)
            held = listener.accept()
        with held:
            # The newest, since Spark lists the one that the last test killed for some seconds more.
            assert scala.killExecutor(max(scala.getExecutorIds().mkString(",").split(","), key=int))
        assert job.result() == [2, 2]
    assert "attempt 0 failed: Spark lost a task" in caplog.text
