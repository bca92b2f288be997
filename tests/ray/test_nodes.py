"""Jobs that lose a whole node of a Ray cluster. Each node has room for one task."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import gangline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

LIVENESS = 3  # seconds; Ray takes about 10 to give up on a silent node, so Gangline knows first
HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 4,
}


class Nodes:
    def __init__(self, ray):
        self._ray = ray
        self._nodes = {}
        self._silenced = []

    def add(self):
        settings = self._ray._private.parameter.RayParams(
            gcs_address=self._ray.get_runtime_context().gcs_address,
            node_ip_address="127.0.0.1",
            num_cpus=1,
            object_store_memory=10**8,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=0,
            include_log_monitor=False,
        )
        node = self._ray._private.node.Node(settings, head=False)
        self._nodes[node.node_id] = node

    def signal(self, node_id, number):
        """Sends a signal to all the processes of a node, the task's among them."""
        for _, process in self._nodes[node_id].live_processes():
            parent = psutil.Process(process.pid)
            for each in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
                    self._silenced.append(each)

    def stop(self):
        for process in self._silenced:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for node in self._nodes.values():
            node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


@pytest.fixture
def nodes():
    from examples.local_ray import local_ray, ray

    with local_ray(
        num_cpus=0,
        object_store_memory=10**8,
        runtime_env={"env_vars": {"GANGLINE_LIVENESS": str(LIVENESS)}},
        _system_config=HEALTH_CHECKS,
    ):
        cluster = Nodes(ray)
        try:
            for _ in range(3):
                cluster.add()
            yield cluster
        finally:
            cluster.stop()


def first_note(folder, job):
    """Waits for a task to make a file in `folder`, and returns its name."""
    while not (names := os.listdir(folder)):
        assert not job.done(), job.result()
        time.sleep(0.05)
    return names[0]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
@pytest.mark.parametrize("elastic", [False, True], ids=["run", "run_elastic"])
def test_a_lost_node_costs_one_restart(nodes, tmp_path, elastic, fault):
    from examples.local_ray import ray

    def train(group):
        pids = group.exchange(os.getpid())
        if group.generation == 0:
            if group.rank == 1:
                (tmp_path / f"{ray.get_runtime_context().get_node_id()}.{pids[0]}").touch()
            while True:
                group.barrier()
                time.sleep(0.05)
        return group.generation, group.all_reduce(group.rank + 1), pids[0]

    def main():
        return gangline.elastic.run(lambda group, _: train(group), gangline.elastic.State())

    run, task = (gangline.ray.run_elastic, main) if elastic else (gangline.ray.run, train)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, task, 2, max_restarts=1)
        victim, survivor = first_note(tmp_path, job).split(".")
        nodes.signal(victim, fault)
        results = job.result()
    assert [(generation, total) for generation, total, _ in results] == [(1, 3)] * 2
    assert (results[0][2] == int(survivor)) == elastic


def test_a_cluster_that_has_become_too_small_says_what_was_lost(nodes, tmp_path):
    from examples.local_ray import ray

    def idle(group):
        group.barrier()
        if group.rank == 1:
            (tmp_path / ray.get_runtime_context().get_node_id()).touch()
        threading.Event().wait()

    with ThreadPoolExecutor() as pool:
        job = pool.submit(gangline.ray.run, idle, 3, max_restarts=1, slot_timeout=1)
        nodes.signal(first_note(tmp_path, job), signal.SIGKILL)
        with pytest.raises(ValueError, match=r"room for 2(?s:.*)attempt 0 failed: .*rank 1"):
            job.result()
