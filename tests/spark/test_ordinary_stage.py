"""Gangs in ordinary stages, as `transform`, Spark Connect and dynamic allocation run them."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import gangline
from gangline.launch._coordinator.status_client import fetch_status
from tests.support.certificates import Authority
from tests.support.gang import coordinator

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180), pytest.mark.usefixtures("spark")]


def batch(**columns):
    import pyarrow as pa

    return pa.record_batch(columns)


@pytest.fixture(autouse=True)
def by_value(request):
    """The executors cannot import this module."""
    from pyspark import cloudpickle

    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


def test_a_job_is_encrypted_by_one_switch_or_by_its_address(tmp_path):
    def report(group):
        print("hello")
        yield batch(tls=[group._session._connection.tls], total=[group.all_reduce(1)])

    authority = Authority(tmp_path)
    with coordinator(*authority.flags("127.0.0.1")) as server:
        for how in ({"tls": True}, {"address": server.address, "tls_ca": authority.file}):
            lines = {}
            rows = gangline.spark.transform(
                report, 2, schema="tls boolean, total long", on_output=lines.__setitem__, **how
            )
            assert (rows.collect(), lines) == ([(True, 2)] * 2, {0: "hello", 1: "hello"})


def test_only_the_last_attempts_rows_come_and_no_retry_of_sparks_calls_fn(spark, tmp_path):
    def score(group, batches):
        with open(tmp_path / "calls", "a") as calls:
            print(group.generation, group.rank, file=calls)
        for rows in batches:  # the columns are in another order, and of narrower types
            yield batch(attempt=[group.generation] * len(rows), id=rows["id"].cast("int32"))
        group.barrier()
        if group.rank == 0:
            (tmp_path / f"done {group.generation}").touch()
        elif group.generation == 0:  # Spark has all of rank 0's rows, and some of rank 1's
            wait_until((tmp_path / "done 0").exists)
            os.kill(os.getpid(), signal.SIGKILL)

    scores = gangline.spark.transform(
        score, 2, max_restarts=1, data=spark.range(1000), schema="id long, attempt double"
    )
    assert len(scores.take(3)) == 3
    assert sorted(map(tuple, scores.collect())) == [(row, 1.0) for row in range(1000)]
    assert sorted((tmp_path / "calls").read_text().splitlines()) == ["0 0", "0 1", "1 0", "1 1"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lambda: [batch(y=[1])], r"yielded the columns \['y'\], but schema has \['x'\]"),
        (lambda: [batch(x=[0.5])], "truncated"),
        (lambda: [{"x": [1]}], "must yield a pyarrow.RecordBatch or a pyarrow.Table, not dict"),
        (lambda: None, "it returned NoneType"),
        (lambda: batch(x=[1]).to_pandas(), "it returned DataFrame"),
    ],
)
def test_rows_that_do_not_fit_the_schema_fail_the_attempt(rows, message):
    with pytest.raises(gangline.GroupAborted, match=message) as caught:
        gangline.spark.transform(lambda group: rows(), 1, schema="x long")
    assert (caught.value.rank, caught.value.reason) == (0, "raised")


@pytest.mark.parametrize("kind", ["struct", "array", "map"])
def test_nested_fields_are_matched_by_name_too(kind):
    import pyarrow as pa

    def transform(value):
        fields = "struct<a: long, score: double>"
        column, text = {
            "struct": ([value], fields),
            "array": ([[value]], f"array<{fields}>"),
            "map": (pa.MapArray.from_arrays([0, 1], ["k"], [value]), f"map<string, {fields}>"),
        }[kind]
        return gangline.spark.transform(lambda group: batch(x=column), 1, schema=f"x {text}")

    assert "Row(a=1, score=2.5)" in str(transform({"a": 1, "score": 2.5}).collect())
    with pytest.raises(gangline.GroupAborted, match=r"fields \['a', 'scroe'\] in 'x', but schema"):
        transform({"a": 1, "scroe": 2.5})


def test_varchar_is_refused_by_name():
    with pytest.raises(ValueError, match="write string"):
        gangline.spark.transform(print, 1, schema="s varchar(5)")


def test_a_job_that_is_cancelled_during_on_output_is_not_rerun(spark, caplog):
    def idle(group):
        print(os.getpid())
        if group.generation == 0:
            threading.Event().wait()
        return []

    def cancel(rank, line):
        if line.isdecimal():
            spark.sparkContext.cancelAllJobs()
            wait_until(lambda: not psutil.pid_exists(int(line)))
            time.sleep(1)  # so that the next check is due

    with pytest.raises(Exception, match="cancelled"):
        gangline.spark.transform(idle, 1, max_restarts=1, schema="x long", on_output=cancel)
    assert "restart" not in caplog.text


def test_a_long_line_keeps_its_characters():
    def shout(group):
        os.write(1, ("€" * 50_000 + "\n").encode())
        return []

    pieces = []
    gangline.spark.transform(shout, 1, schema="x long", on_output=lambda _, s: pieces.append(s))
    assert "".join(pieces) == "€" * 50_000


def test_a_task_with_no_rows_has_the_same_time_zone_as_the_others(spark):
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "America/New_York")
    data = session.range(1).selectExpr("now() as t", "map('k', array(struct(now() as t))) as m")
    shares = gangline.spark.run(lambda group, batches: batches.read_all(), 2, data=data)
    assert sorted(map(len, shares)) == [0, 1]
    assert shares[0].schema == shares[1].schema


def test_data_with_no_rows_still_runs_every_task(spark):
    def count(group, batches):
        yield batch(tasks=[group.all_reduce(1 + batches.read_all().num_rows)])

    data = spark.range(9).where("id < 0")
    counts = gangline.spark.transform(count, 2, data=data, schema="tasks long")
    assert [row.tasks for row in counts.collect()] == [2, 2]


def test_a_task_that_dies_outside_the_group_is_not_waited_for(monkeypatch):
    def leave_and_die(group):
        group.close()
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr("gangline.spark._watch._REPLACED", 1)
    with pytest.raises(gangline.GroupAborted, match="lost rank 0 while it was not in the group"):
        gangline.spark.transform(leave_and_die, 1, schema="x long")


def test_two_gangs_that_each_hold_some_of_the_slots_both_run(spark, tmp_path, caplog):
    context = spark.sparkContext

    def gang(pool):
        context.setLocalProperty("spark.scheduler.pool", pool)
        sums = gangline.spark.transform(
            lambda group: batch(x=[group.all_reduce(1)]), 3, schema="x long", slot_timeout=0
        )
        return [row.x for row in sums.collect()]

    def hold(_):
        (tmp_path / str(os.getpid())).touch()
        wait_until((tmp_path / "free").exists)

    # Both gangs are pending when the slots come free, so the fair scheduler gives each a part.
    with ThreadPoolExecutor() as threads:
        threads.submit(context.parallelize(range(3), 3).foreach, hold)
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
            gangs = [threads.submit(gang, pool) for pool in "ab"]
            wait_until(lambda: len(context.statusTracker().getActiveStageIds()) == 3)
        finally:
            (tmp_path / "free").touch()
        assert [each.result() for each in gangs] == [[3, 3, 3], [3, 3, 3]]
    assert "of 3 tasks came; freeing their slots" in caplog.text
    assert "restart" not in caplog.text


def test_slots_that_never_come_are_freed_and_counted(remote, monkeypatch, caplog):
    def size(group, batches):
        return group.size

    data = remote.range(8, numPartitions=4)
    assert gangline.spark.run(size, 3, data=data) == [3, 3, 3]  # which leaves three warm workers
    monkeypatch.setattr("gangline.spark._slots._EXECUTOR_START", 0)
    monkeypatch.setattr("gangline.spark._slots._UNCOUNTED_ROUNDS", 2)
    monkeypatch.setattr("gangline.spark._slots._draw", lambda: 1)
    with pytest.raises(ValueError, match="4 tasks must run at once, but only 3 came"):
        gangline.spark.run(size, 4, data=data, slot_timeout=2)
    assert caplog.text.count("of 4 tasks came; freeing their slots, and asking for 4") == 1
    assert gangline.spark.run(size, 4, data=data, min_size=2, slot_timeout=2) == [3, 3, 3]


def test_a_connect_job_shows_on_the_coordinator_at_its_address(remote, spark_home, tmp_path):
    def train(group, batches):
        print("ready")
        wait_until((tmp_path / "seen").exists)
        if group.generation == 0 and group.rank == 1:
            raise KeyError("no shard")
        return group.generation, group.all_reduce(batches.read_all().num_rows)

    def look(rank, line):
        groups.extend(fetch_status(server.address, token, timeout=10).groups)
        (tmp_path / "seen").touch()

    groups, token = [], "a-token-for-no-log"
    with coordinator(env={"GANGLINE_TOKEN": token}) as server:
        job = {"data": remote.range(50), "address": server.address, "max_restarts": 1}
        with pytest.raises(gangline.JoinError, match="refuses this job"):
            gangline.spark.run(train, 2, token="wrong", **job)
        assert gangline.spark.run(train, 2, token=token, on_output=look, **job) == 2 * [(1, 50)]
    assert (groups[0].state, len(groups[0].members)) == ("running", 2)
    log = (spark_home / "spark.log").read_text("latin-1")
    assert "no shard" in log and token not in log


def test_a_connect_server_on_another_machine_needs_an_address(remote, monkeypatch):
    monkeypatch.setattr(type(remote.client), "host", "spark.invalid")
    with pytest.raises(ValueError, match=r"at spark\.invalid cannot reach this client.*`address`"):
        gangline.spark.run(print, 2, data=remote.range(1))


def test_the_loss_of_the_coordinator_ends_a_task_that_makes_no_call(monkeypatch):
    def idle(group):
        print("ready")
        threading.Event().wait()

    monkeypatch.setattr("gangline.launch._coordinator.topic._RETRY_TIMEOUT", 0.5)
    with coordinator() as server, pytest.raises(gangline.GroupAborted) as caught:
        gangline.spark.transform(
            idle, 1, schema="x long", address=server.address, on_output=lambda *_: server.kill()
        )
    assert caught.value.reason == "coordinator"
