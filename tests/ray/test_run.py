import contextlib
import enum
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import gangline
from gangline.launch._coordinator.status_client import fetch_status
from tests.support.gang import coordinator, reserved_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def ray():
    from examples.local_ray import local_ray, ray

    with local_ray(num_cpus=4, num_gpus=2, resources={"disk": 1}, object_store_memory=10**8):
        yield ray


def test_results_come_in_rank_order_and_array_arguments_are_writable(ray):
    def add(group, x):
        x += group.rank
        return group.rank, group.devices, group.all_reduce(x)[0]

    results = gangline.ray.run(add, 3, (np.ones(100_000),), resources={"disk": 0.3})
    assert results == [(0, {}, 6), (1, {}, 6), (2, {}, 6)]


def test_results_have_the_drivers_own_classes(ray):
    class Answer(enum.Enum):
        YES = 1

    assert gangline.ray.run(lambda group: Answer.YES, 1) == [Answer.YES]
    assert gangline.ray.run_elastic(lambda: Answer.YES, 1) == [Answer.YES]


def test_one_switch_encrypts_a_job(ray):
    def add(group):
        return group._session._connection.tls, group.all_reduce(1)

    def elastic():
        return gangline.elastic.run(lambda group, _: add(group), gangline.elastic.State())

    assert gangline.ray.run(add, 2, tls=True) == [(True, 2)] * 2
    assert gangline.ray.run_elastic(elastic, 2, tls=True) == [(True, 2)] * 2


def test_the_rerun_after_a_kill_gives_the_bits_and_gpus_of_an_undisturbed_run(ray):
    def train(group, victim):
        x = np.random.default_rng(group.rank).normal(size=1000)
        for step in range(20):
            if (group.generation, group.rank, step) == (0, victim, 10):
                os.kill(os.getpid(), signal.SIGKILL)
            x += group.all_reduce(np.sin(x), op="mean")
        assert group.devices == {"gpu": [os.environ["CUDA_VISIBLE_DEVICES"]]}
        return group.generation, x.tobytes(), sorted(group.exchange(group.devices["gpu"]))

    calm = gangline.ray.run(train, 2, (None,), resources={"gpu": 1})
    rerun = gangline.ray.run(train, 2, (1,), max_restarts=1, resources={"gpu": 1})
    assert rerun == [(1, bits, [["0"], ["1"]]) for _, bits, _ in calm]


def test_the_first_traceback_reaches_the_driver_and_idle_tasks_are_stopped(ray, tmp_path):
    def load_shard(group):
        (tmp_path / str(group.rank)).write_text(str(os.getpid()))
        group.barrier()
        if group.rank == 1:
            raise KeyError("no shard")
        threading.Event().wait()

    with pytest.raises(gangline.GroupAborted) as caught:
        gangline.ray.run(load_shard, 2)
    assert (caught.value.rank, caught.value.reason) == (1, "raised")
    assert "in load_shard" in caught.value.detail and "no shard" in caught.value.detail
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int((tmp_path / "0").read_text())).wait(60)


def test_a_killed_task_is_named(ray):
    with pytest.raises(gangline.GroupAborted, match="Ray lost rank 0") as caught:
        gangline.ray.run(lambda group: os.kill(os.getpid(), signal.SIGKILL), 1)
    assert (caught.value.rank, caught.value.reason) == (0, "died")
    assert "actor died" in caught.value.detail


def test_a_frozen_task_is_named_and_killed_though_no_other_waits_for_it(ray, tmp_path):
    def freeze(group):
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    @ray.remote(runtime_env={"env_vars": {"GANGLINE_LIVENESS": "2"}})  # which its actors inherit
    def driver():
        with pytest.raises(gangline.GroupAborted) as caught:
            gangline.ray.run(freeze, 1)
        return caught.value.rank, caught.value.reason

    assert ray.get(driver.remote()) == (0, "unresponsive")
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(int((tmp_path / "pid").read_text())).wait(60)


def test_a_remote_function_can_run_a_gang(ray):
    @ray.remote
    def driver():
        return gangline.ray.run(lambda group: group.size, 1, resources={"memory": 10**6})

    assert ray.get(driver.remote()) == [1]


def test_a_busy_cluster_is_waited_for(ray):
    waiting = threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: waiting.set()
    logging.getLogger("gangline.ray").addHandler(handler)
    other = ray.util.placement_group([{"CPU": 4}])
    ray.get(other.ready())
    with ThreadPoolExecutor() as pool:
        job = pool.submit(gangline.ray.run, lambda group: group.size, 1, slot_timeout=0.2)
        warned = waiting.wait(60)
        ray.util.remove_placement_group(other)
        assert warned and job.result() == [1]
    logging.getLogger("gangline.ray").removeHandler(handler)


def test_ray_client_runs_jobs_through_a_coordinator_elsewhere_which_shows_them(ray):
    from ray.util.client.server.server import serve

    script = """if True:
        import os, sys, pytest, gangline
        from examples.local_ray import ray

        def train(group, state):
            group.barrier()
            if (group.generation, group.rank) == (0, 1):
                os._exit(1)
            return group.all_reduce(1)

        def main():
            return gangline.elastic.run(train, gangline.elastic.State())

        ray.util.connect(sys.argv[1])
        with pytest.raises(RuntimeError, match="behind Ray Client .* give the `address`"):
            gangline.ray.run(print, 1)
        there = {"address": sys.argv[2], "token": "secret"}
        assert gangline.ray.run(lambda group: group.all_reduce(1), 2, **there) == [2, 2]
        assert gangline.ray.run_elastic(main, 2, max_restarts=1, **there) == [2, 2]
        """
    with (
        coordinator(env={"GANGLINE_TOKEN": "secret"}) as elsewhere,
        reserved_port() as port,
        mock.patch.object(ray, "shutdown"),  # which the server calls when its last client has gone
    ):
        server = serve("127.0.0.1", port, lambda *_, **__: None)
        try:
            command = [sys.executable, "-c", script, f"127.0.0.1:{port}", elsewhere.address]
            subprocess.run(command, cwd=ROOT, check=True, timeout=150)
        finally:
            server.stop(0)
        groups = fetch_status(elsewhere.address, "secret", timeout=30).groups
    assert sorted(group.history[-1].size for group in groups) == [2, 2]


def elastic_task(faults, steps=6, **options):
    """Returns a task that sums the steps, and lists the process ids of each generation.

    `faults` gives a signal or an exception by generation and rank. It strikes at the second step.
    """

    def train(group, state):
        state["pids"].append(group.exchange(os.getpid()))
        first = state["step"]
        while state["step"] < steps:
            if state["step"] > first and (fault := faults.get((group.generation, group.rank))):
                if isinstance(fault, Exception):
                    raise fault
                os.kill(os.getpid(), fault)
            state["sum"] += group.all_reduce(state["step"] / group.size)
            state["step"] += 1
            state.commit()
        return state["sum"], state["pids"], group.devices

    def main():
        state = gangline.elastic.State(step=0, sum=0.0, pids=[])
        return gangline.elastic.run(train, state, **options)

    return main


def test_a_killed_a_frozen_and_a_failing_actor_are_replaced_while_the_survivor_carries_on(ray):
    faults = {(0, 1): signal.SIGKILL, (1, 1): signal.SIGSTOP, (2, 1): KeyError("no shard")}
    task = elastic_task(faults, liveness=3)
    results = gangline.ray.run_elastic(task, 2, max_restarts=3, resources={"gpu": 1})
    assert [total for total, _, _ in results] == [15, 15]
    assert sorted(devices["gpu"] for _, _, devices in results) == [["0"], ["1"]]
    survivors, others = zip(*results[0][1], strict=True)
    assert (len(set(survivors)), len(set(others))) == (1, 4)
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(others[1]).wait(60)  # the one that froze


def test_with_no_restart_left_the_others_go_on_down_to_min_size_and_then_the_job_fails(ray):
    def task(faults):
        def main():
            with gangline.join(group="start", min_size=3):  # or two might form the first generation
                pass
            return run()

        run = elastic_task(faults)
        return main

    first = {(0, 2): KeyError("no shard")}
    results = gangline.ray.run_elastic(task(first), 3, min_size=2)
    assert [total for total, _, _ in results] == pytest.approx([15, 15])
    assert [len(pids) for pids in results[0][1]] == [3, 2]

    with pytest.raises(gangline.GroupAborted, match="Ray lost rank 0") as caught:
        gangline.ray.run_elastic(task(first | {(1, 0): signal.SIGKILL}), 3, min_size=2)
    note = "rank 2 raised KeyError: 'no shard'; the others carry on without it"
    assert (caught.value.reason, caught.value.__notes__) == ("died", [note])


def test_when_every_actor_is_lost_the_rerun_resumes_from_the_checkpoint(ray, tmp_path):
    def train(group, state):
        first = state["step"]
        while state["step"] < 5:
            state["step"] += 1
            state.commit()
            while group.generation == 0 and state["step"] == 1:
                with contextlib.suppress(FileNotFoundError, gangline.GanglineError):
                    gangline.elastic.load_checkpoint(tmp_path)
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.05)
        return group.generation, first

    def main():
        state = gangline.elastic.State(step=0)
        return gangline.elastic.run(train, state, checkpoint=tmp_path, checkpoint_every=0)

    assert gangline.ray.run_elastic(main, 3, max_restarts=1) == [(1, 1)] * 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n": 5}, ValueError, r"5 tasks .* room for 4"),
        ({"n": 4, "resources": {"disk": 0.3}}, ValueError, r"4 tasks .* room for 3"),
        ({"resources": {"gpus": 1}}, ValueError, r"'gpus': 1.* room for 0"),
        ({"resources": {"gpu": "1"}}, ValueError, "must be a number"),
        ({"resources": {"cpu": 0}}, ValueError, "reserve something"),
        ({"n": 0}, ValueError, "n must be"),
        ({"slot_timeout": 0}, ValueError, "slot_timeout must be"),
        ({"fn": None}, TypeError, "fn must be"),
        ({"args": "text"}, TypeError, "args must be a tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be sent"),
        ({"token": "secret"}, ValueError, "no address"),
        ({"max_restarts": -1}, ValueError, "max_restarts must be"),
        ({"min_size": 3}, ValueError, r"min_size must be .* to n \(2\)"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_and_reserves_nothing(
    ray, arguments, error, message
):
    for run in [gangline.ray.run_elastic] + [gangline.ray.run] * ("min_size" not in arguments):
        with pytest.raises(error, match=message):
            run(**{"fn": print, "n": 2, "slot_timeout": 0.2} | arguments)
    assert {entry["state"] for entry in ray.util.placement_group_table().values()} <= {"REMOVED"}


def test_ray_is_never_started_behind_the_users_back():
    script = "import examples.local_ray, gangline; gangline.ray.run(print, 1)"
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "call ray.init() first" in ended.stderr


def test_the_example_finds_the_weights():
    output = subprocess.check_output([sys.executable, ROOT / "examples/ray_train.py"], text=True)
    assert "weights: [2.0, -1.0, 0.5]\n" in output
