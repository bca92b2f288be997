"""Spark with a local master: errors, shares of the data, `join` and the examples."""

import contextlib
import enum
import logging
import os
import re
import runpy
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

import gangline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180), pytest.mark.usefixtures("spark")]
EXAMPLES = Path(__file__).parents[2] / "examples"


def shares(data, n=3):
    def read(group, batches):
        group.barrier()
        return batches.read_all()

    return gangline.spark.run(read, n, data=data)


def ids(data, n=3):
    return [share["id"].to_pylist() for share in shares(data, n)]


def test_the_first_traceback_reaches_the_driver_and_idle_tasks_are_stopped():
    def load_shard(group):
        if group.rank == 2:
            raise KeyError(f"no shard in attempt {group.generation}")
        if group.rank == 1:
            threading.Event().wait()
        group.barrier()

    with pytest.raises(gangline.GroupAborted) as caught:
        gangline.spark.run(load_shard, 3, max_restarts=1)
    error = caught.value
    assert (error.rank, error.reason, error.generation) == (2, "raised", 1)
    assert "in load_shard" in error.detail and "no shard in attempt 1" in error.detail


def test_results_have_the_drivers_own_classes():
    class Answer(enum.Enum):
        YES = 1

    assert gangline.spark.run(lambda group: Answer.YES, 1) == [Answer.YES]


def test_a_killed_task_is_named():
    def die(group):
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        group.barrier()

    with pytest.raises(gangline.GroupAborted) as caught:
        gangline.spark.run(die, 2)
    assert (caught.value.rank, caught.value.reason) == (1, "died")


def test_a_frozen_task_is_named_and_killed_though_no_other_waits_for_it(
    spark, monkeypatch, tmp_path
):
    def freeze(group):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setitem(spark.sparkContext.environment, "GANGLINE_LIVENESS", "2")
    with pytest.raises(gangline.GroupAborted) as caught:
        gangline.spark.run(freeze, 1)
    assert (caught.value.rank, caught.value.reason) == (0, "unresponsive")
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int((tmp_path / "pid").read_text())).wait(60)


def test_a_task_that_fails_before_it_joins_gives_its_traceback():
    class NeedsModule:
        def __reduce__(self):
            return __import__, ("only_on_the_driver",)

    with pytest.raises(gangline.GroupAborted, match="No module named 'only_on_the_d") as caught:
        gangline.spark.run(print, 1, (NeedsModule(),))
    assert caught.value.reason == "raised"


def test_a_failure_upstream_is_sparks_and_is_not_retried(spark, caplog):
    data = spark.range(9, numPartitions=2).selectExpr("string(raise_error('bad row')) as x")
    with pytest.raises(Exception, match="bad row") as caught:
        gangline.spark.run(print, 1, data=data, max_restarts=3)
    assert not isinstance(caught.value, gangline.GroupAborted)
    assert "restart" not in caplog.text


def test_an_error_in_reading_a_share_is_shown(spark):
    data = spark.range(900, numPartitions=2).where("assert_true(id < 800, 'bad row') is null")
    with pytest.raises(gangline.GroupAborted, match="bad row"):
        shares(data, 2)


def test_min_size_takes_the_slots_there_are():
    assert gangline.spark.run(lambda group: group.size, 8, min_size=2) == [3, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n": 4}, ValueError, "4 tasks must run at once, but Spark has slots for 3"),
        ({"n": 0}, ValueError, "n must be"),
        ({"min_size": 3}, ValueError, r"from 1 to n \(2\)"),
        ({"max_restarts": -1}, ValueError, "max_restarts must be"),
        ({"slot_timeout": float("nan")}, ValueError, "slot_timeout must be"),
        ({"fn": None}, TypeError, "fn must be"),
        ({"args": "text"}, TypeError, "args must be a tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be sent"),
        ({"data": [1, 2]}, TypeError, "must be a Spark DataFrame, not list"),
        ({"partition_by": "query"}, ValueError, "no data is given"),
        ({"on_output": True}, TypeError, "on_output must be a function"),
        ({"token": "secret"}, ValueError, "no address is given"),
    ],
)
def test_a_bad_argument_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        gangline.spark.run(**{"fn": print, "n": 2} | arguments)


def test_gpus_under_a_local_master_are_refused_where_spark_would_hang(spark, configure):
    configure(spark, "spark.task.resource.gpu.amount", "1")
    with pytest.raises(ValueError, match=r"spark\.task\.resource\.gpu\.amount is set"):
        gangline.spark.run(print, 2)


def test_extra_partitions_are_merged_whole_and_in_order(spark):
    expected = [[i for i in range(1050) if i // 150 % 3 == rank] for rank in range(3)]
    assert ids(spark.range(1050, numPartitions=7)) == expected


def test_too_few_partitions_are_spread_over_all_tasks(spark):
    dealt = ids(spark.range(900, numPartitions=1))
    assert sorted(np.concatenate(dealt)) == list(range(900))
    assert min(map(len, dealt)) > 250


def test_a_task_with_an_empty_partition_takes_part_and_knows_the_columns(spark):
    dealt = shares(spark.range(6, numPartitions=3).where("id not in (2, 3)"))
    assert [share.to_pydict() for share in dealt] == [{"id": [0, 1]}, {"id": []}, {"id": [4, 5]}]


@pytest.mark.parametrize("condition", ["false", "id < 0"])
def test_data_with_no_row_at_all_still_runs_every_task(spark, condition):
    assert ids(spark.range(10, numPartitions=5).where(condition)) == [[], [], []]


def test_a_union_is_taken_though_a_barrier_stage_cannot_hold_one(spark):
    data = spark.range(4, numPartitions=2).union(spark.range(4, 6, numPartitions=1))
    assert ids(data) == [[0, 1], [2, 3], [4, 5]]


def test_rows_that_agree_in_the_named_columns_are_together_and_in_order(spark):
    data = spark.range(600).selectExpr("id", "id % 7 as `query.id`").repartition("`query.id`")
    dealt = gangline.spark.run(
        lambda group, batches: batches.read_all().to_pydict(), 3, data=data, partition_by="query.id"
    )
    runs = [
        [row for row, _ in run]
        for share in dealt
        for _, run in groupby(zip(*share.values(), strict=True), key=lambda row: row[1])
    ]
    assert sorted(runs) == [list(range(query, 600, 7)) for query in range(7)]
    assert sum(bool(share["id"]) for share in dealt) > 1


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("qeury", ValueError, r"no columns of that name; its columns are \['query', 'x', 'x'\]"),
        (["query", "x"], ValueError, "'x', but data has 2 columns"),
        ([], ValueError, "is empty"),
        ([0], TypeError, "a column's name or a list"),
    ],
)
def test_a_bad_partition_by_is_refused(spark, names, error, message):
    data = spark.range(1).selectExpr("id as query", "id as x", "id as x")
    with pytest.raises(error, match=message):
        gangline.spark.run(print, 2, data=data, partition_by=names)


def test_output_reaches_the_driver_while_the_task_runs_and_when_it_fails(tmp_path):
    def talk(group):
        print(f"hello from {group.rank}")
        while not (tmp_path / str(group.rank)).exists():
            time.sleep(0.05)
        if group.rank == 1:
            logging.getLogger("model").warning("a log line")
            os.write(1, b"\r10%\r100%\nnative \xff\n" + b"many\n" * 20_000 + b"no newline")
            raise KeyError("no shard")

    def hear(rank, line):
        heard[rank].append(line)
        (tmp_path / str(rank)).touch()

    heard = [[], []]
    with pytest.raises(gangline.GroupAborted, match="no shard"):
        gangline.spark.run(talk, 2, on_output=hear)
    start = ["hello from 1", "a log line", "10%", "100%", "native \ufffd"]
    assert heard == [["hello from 0"], [*start, *["many"] * 20_000, "no newline"]]


def test_an_error_in_on_output_cancels_the_job_and_is_raised():
    def talk(group):
        print("hello")
        threading.Event().wait()

    with pytest.raises(ZeroDivisionError):
        gangline.spark.run(talk, 1, max_restarts=3, on_output=lambda rank, line: 1 / 0)


def test_a_rerun_resumes_from_the_checkpoint(tmp_path):
    def saved_step():
        with contextlib.suppress(gangline.GanglineError, OSError):
            return gangline.elastic.load_checkpoint(tmp_path)["step"]

    def train(group, state):
        first = state["step"]
        while state["step"] < 5:
            if (group.generation, group.rank, state["step"]) == (0, 1, 1):
                while saved_step() != 1:
                    time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)
            state["total"] += group.all_reduce(state["step"] * (group.rank + 1))
            state["step"] += 1
            state.commit()
        return group.generation, first, state["total"]

    def task(group):
        state = gangline.elastic.State(step=0, total=0)
        return gangline.elastic.run(train, state, group, checkpoint=tmp_path, checkpoint_every=0)

    assert gangline.spark.run(task, 2, max_restarts=1) == 2 * [(1, 1, 30)]


def test_columns_keep_their_names_and_types(spark):
    columns = ["id as `sepal.width`", "'é' as `a name`", "array(id) as v", "timestamp'2020' as t"]
    data = spark.range(4, numPartitions=2).selectExpr(*columns)
    [share] = shares(data, 1)
    assert share.to_pylist() == data.toArrow().to_pylist()


def test_a_task_may_leave_rows_unread(spark):
    def peek(group, batches):
        return next(batches).num_rows

    assert gangline.spark.run(peek, 2, data=spark.range(200_000, numPartitions=2)) == [100, 100]


def test_batches_are_fetched_ahead_but_only_a_few():
    from gangline.spark._task import _BATCHES_AHEAD, _fetched_ahead

    fetched, ahead = [], threading.Event()

    def source():
        for batch in range(100):
            fetched.append(batch)
            if batch == _BATCHES_AHEAD:
                ahead.set()
            yield batch

    with _fetched_ahead(source()) as batches:
        assert next(batches) == 0
        assert ahead.wait(30)
    assert len(fetched) == 1 + _BATCHES_AHEAD
    assert not [thread for thread in threading.enumerate() if "batches" in thread.name]


def test_peers_hear_of_a_failure_while_the_task_s_next_batch_is_still_being_read(monkeypatch):
    import pyarrow as pa

    from gangline.launch import Coordinator
    from gangline.spark import _task

    batch, reading, heard = pa.record_batch({"id": [1]}), threading.Event(), threading.Event()

    def slow_source():
        yield batch
        reading.set()
        heard.wait()

    def fail(group, batches):
        reading.wait()
        raise KeyError("no shard")

    context = Mock(**{"partitionId.return_value": 0, "resources.return_value": {}})
    monkeypatch.setattr(_task.TaskContext, "get", lambda: context)
    with Coordinator() as coordinator, ThreadPoolExecutor() as pool:
        settings = {"address": coordinator.address, "token": coordinator.token, "size": 2}
        placement = _task.Placement(settings | {"generation": 0}, "stage", barrier=True)
        task = _task.Work(fail, (), batch.schema, None, False).task(placement)
        pool.submit(list, task(slow_source()))
        try:
            with (
                gangline.join(**settings, rank=1, call_timeout=20) as peer,
                pytest.raises(gangline.GroupAborted, match="no shard"),
            ):
                peer.barrier()
        finally:
            heard.set()


def test_join_gives_a_group_in_ones_own_stage_and_leaves_no_process(spark):
    def task(values):
        with gangline.spark.join(liveness=30) as group:
            total = group.all_reduce(np.array([sum(values)])).item()
            part = group.split(None if group.rank == 0 else 1)
            if part is not None:  # calls that go on after the coordinator's task is done
                for _ in range(200):
                    part.barrier()
        yield group.rank, total, psutil.Process().children()

    stage = spark.sparkContext.parallelize(range(10), 3).barrier().mapPartitions(task)
    assert stage.collect() == [(0, 45, []), (1, 45, []), (2, 45, [])]


def test_a_failure_in_ones_own_stage_reaches_the_other_tasks(spark):
    def task(_):
        try:
            with gangline.spark.join() as group:
                if group.rank == 0:
                    raise KeyError("no shard")
                group.barrier()
        except gangline.GroupAborted as error:
            yield error.rank, error.reason
        except KeyError:
            yield "culprit"

    stage = spark.sparkContext.parallelize([], 3).barrier().mapPartitions(task)
    assert stage.collect() == ["culprit", (0, "raised"), (0, "raised")]


def test_join_outside_a_barrier_task_says_what_to_do():
    with pytest.raises(RuntimeError, match="only in a barrier task"), gangline.spark.join():
        pass


def run_example(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_logistic_example_finds_the_weights(monkeypatch, capsys):
    run_example("spark_logistic.py", monkeypatch)
    assert capsys.readouterr().out == "weights: [2.0, -1.0, 0.5]\n"


def test_the_lightgbm_example_learns_what_no_line_can(monkeypatch, capsys):
    run_example("spark_lightgbm.py", monkeypatch)
    report = re.fullmatch(r"50 trees, accuracy (.*)\n", capsys.readouterr().out)
    assert float(report[1]) > 0.95
