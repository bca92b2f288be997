"""Launchers that come and go while a job runs. Each stands for a machine."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from gangline.elastic import load_checkpoint
from tests.support.folder_job import coordinators
from tests.support.forwarder import Forwarder

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("worker.py")
WAIT = ("sh", "-c", "echo $RANK of $WORLD_SIZE; until [ -e finish ]; do sleep 0.1; done")
PLAIN = """
import gangline, os, time
with gangline.join() as group:
    print("stepping with", group.size)
    while not any(group.exchange(os.path.exists("finish"))):
        time.sleep(0.02)
"""


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def machine(launch, server):
    def machine(flags, *command, address=None):
        return launch(f"--address {address or server.address} {flags}", *(command or [WORKER]))

    return machine


@pytest.fixture
def forwarder(server):
    with Forwarder(server.address) as forwarder:
        yield forwarder


def test_a_job_starts_small_grows_and_outlives_its_first_machine(machine, write):
    flags = "--size 2 --min-size 1 --preemptible --max-restarts 0"
    first = machine(flags)
    first.expect("stepping")
    second = machine(flags)
    second.expect(r"^\[1\] member .* size 2 from step [1-9]")
    spares = [machine(flags), machine(flags)]
    second.expect("a launcher has joined", 3)
    first.process.terminate()
    assert first.ends_with(143).err.endswith("has left the job before its end\n")
    second.expect("size 2 from step", 2)
    write("finish", "")
    outputs = [each.ends_with(0) for each in (second, *spares)]
    assert sorted(each.out.count("finished with size 2") for each in outputs) == [0, 1, 1]
    assert not any(re.search("fail|lost|restart", each.err) for each in outputs)


def test_a_spare_machine_resumes_from_the_checkpoint_of_the_last_to_go(machine, write, tmp_path):
    flags = "--size 1 --min-size 1 --preemptible --max-restarts 0"
    first = machine(flags, WORKER, "saved")
    first.expect("stepping")
    second = machine(flags, WORKER, "saved")
    first.expect("a launcher has joined")
    first.process.terminate()
    assert "lost" not in first.ends_with(143).err
    step = load_checkpoint(tmp_path / "saved")["step"]
    assert second.expect(r"member .* from step (\d+)") == [str(step)] and step >= 3
    write("finish", "")
    second.ends_with(0)


def test_a_launcher_ends_if_it_loses_the_coordinator_while_a_failed_job_stops(
    machine, server, write
):
    flags = "--size 2 --coordinator-timeout 1 --grace 600"
    slow = "trap 'echo stopping' TERM; touch up; until [ -e finish ]; do sleep 0.1; done"
    failing = machine(flags, "sh", "-c", "until [ -e up ]; do sleep 0.1; done; exit 6")
    stopping = machine(flags, "sh", "-c", slow)
    stopping.expect("stopping")
    server.process.kill()
    assert failing.ends_with(6).err.endswith("exited with status 6\n")
    write("finish", "")
    stopping.ends_with(6)


def test_the_last_task_is_killed_if_it_freezes_under_a_coordinator_at_an_address(
    machine, monkeypatch
):
    monkeypatch.setenv("GANGLINE_LIVENESS", "600")  # the task's own setting is the one that counts
    run = machine(
        "--min-size 1 --max-restarts 0", "env", "GANGLINE_LIVENESS=1", sys.executable, WORKER
    )
    [pid] = run.expect(r"member pid (\d+)")
    os.kill(int(pid), signal.SIGSTOP)
    assert "killing rank 0: it has stopped responding" in run.ends_with(128 + signal.SIGKILL).err


def test_a_task_that_never_commits_is_killed_when_the_grace_period_is_over(machine, write):
    flags = "--size 2 --min-size 1 --preemptible --max-restarts 0 --grace 1"
    first, second = machine(flags, *WAIT), machine(flags, *WAIT)
    first.expect("of 2")
    second.expect("of 2")
    first.process.terminate()
    assert "it did not stop in 1 s" in first.ends_with(143).err
    write("finish", "")
    assert "fail" not in second.ends_with(0).err


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ("--min-size 1 --max-restarts 0", "size 2 from step [1-9]"),
        ("--max-restarts 1", "restart 1"),
    ],
)
def test_a_reset_of_one_machine_s_connections_costs_a_rejoin_or_a_restart(
    machine, forwarder, write, flags, outcome
):
    write("plain.py", PLAIN)
    script = WORKER if "--min-size" in flags else "plain.py"
    near = machine(f"--size 2 {flags}", script)
    far = machine(f"--size 2 {flags}", script, address=forwarder.address)
    for each in (near, far):
        each.expect("stepping")
    forwarder.reset()
    far.expect("the launchers have met again")
    far.expect(outcome)
    write("finish", "")
    for each in (near, far):
        assert "is lost" not in each.ends_with(0).err


def test_a_launcher_that_was_taken_for_lost_comes_back_as_a_newcomer(machine, write, monkeypatch):
    monkeypatch.setenv("GANGLINE_LIVENESS", "1")
    flags = "--size 2 --min-size 1 --max-restarts 0 --coordinator-timeout 2"
    first, second = machine(flags), machine(flags)
    [old] = second.expect(r"member pid (\d+) size 2")[:1]
    second.process.send_signal(signal.SIGSTOP)
    first.expect("a launcher is lost")
    second.process.send_signal(signal.SIGCONT)
    second.expect(rf"member pid (?!{old} )\d+ size 2 from step [1-9]")
    write("finish", "")
    first.ends_with(0)
    assert "the job took this machine for lost" in second.ends_with(0).err


def test_restart_counts_outlive_the_coordinator_and_every_first_machine(machine, serve, server):
    flags = "--size 2 --min-size 1 --preemptible --max-restarts 1"
    fail = ("sh", "-c", "echo $TORCHELASTIC_RUN_ID $$; exec sleep 600")
    first = machine(flags, *fail)
    [(job, pid)] = first.expect(r"\] (\w+) (\d+)$")
    os.kill(int(pid), signal.SIGKILL)
    first.expect("restart 1 of 1")
    second = machine(flags, *fail)
    first.expect("a launcher has joined")
    second.expect(job)
    server.process.kill()
    server.wait()
    first.process.kill()
    serve(port=server.address.rpartition(":")[2])
    assert "restart 1 of 1" in second.ends_with(1).err
    assert "first cause: a launcher is lost" in second.err


def test_a_newcomer_never_begins_anew_if_the_state_is_lost_with_the_coordinator(
    machine, serve, server, write
):
    flags = "--size 1 --min-size 1 --max-restarts 0"
    slow = f"echo booting; until [ -e go ]; do sleep 0.1; done; exec {sys.executable} {WORKER}"
    go = write("go", "")
    first = machine(flags, "sh", "-c", slow)
    first.expect("stepping")
    go.unlink()
    second = machine(flags, "sh", "-c", slow)
    second.expect("booting")
    server.process.kill()
    server.wait()
    first.process.kill()
    serve(port=server.address.rpartition(":")[2])
    write("go", "")
    assert second.expect("from step|the state of group 'default' is lost") != ["from step"]


def test_a_newcomer_with_other_flags_is_refused_and_the_job_goes_on(machine, write):
    first = machine("--size 2 --min-size 1 --preemptible", *WAIT)
    first.expect("0 of 2")
    other = machine("--size 3 --min-size 1 --preemptible", *WAIT)
    assert "disagree on --size: 2 and 3" in other.ends_with(2).err
    write("finish", "")
    assert first.ends_with(0).err == ""


def test_the_launchers_of_the_next_job_wait_for_the_end_of_a_fixed_one(machine, write):
    running = [machine("--size 2", *WAIT) for _ in range(2)]
    running[0].expect("of 2")
    waiting = [machine("--size 2", "echo", "next") for _ in range(2)]
    for each in waiting:
        each.expect("admits no more launchers; waiting for it to end")
    write("finish", "")
    assert [each.ends_with(0).err for each in running] == ["", ""]
    assert sorted(each.ends_with(0).out for each in waiting) == ["[0] next\n", "[1] next\n"]


def test_node_ranks_give_the_ranks_and_a_duplicate_is_refused(machine, write):
    flags = "--nnodes 2:3 --node-rank"
    runs = {rank: machine(f"{flags} {rank}", *WAIT) for rank in (1, 0)}
    for rank, run in runs.items():
        assert run.expect(r"(\d) of 2$") == [str(rank)]
    assert "two launchers have --node-rank 1" in machine(f"{flags} 1", *WAIT).ends_with(2).err
    write("finish", "")
    assert [run.ends_with(0).out.count("of") for run in runs.values()] == [1, 1]


def test_a_resizable_gang_spends_no_restart_on_tasks_that_fail_with_a_machine(machine, write):
    write("plain.py", PLAIN)
    first, second = (machine("--nnodes 1:2 --max-restarts 0", "plain.py") for _ in range(2))
    second.expect("stepping with 2")
    first.process.kill()
    second.expect("GroupAborted(.|\n)*restarting the gang, because its machines have changed")
    write("finish", "")
    assert second.ends_with(0).out.endswith("[0] stepping with 1\n")


def test_a_lone_launcher_keeps_the_coordinator_of_its_folder_on_loopback(launch, write, tmp_path):
    run = launch(f"-n 2 --min-size 1 --address file://{tmp_path}/job", WORKER)
    run.expect("stepping", 2)
    [coordinator] = coordinators(tmp_path)
    sockets = [s for each in (coordinator, *run.descendants()) for s in each.net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    coordinator.kill()
    run.expect("size 2 from step [1-9]", 2)
    assert not set(coordinators(tmp_path)) & set(run.descendants())
    write("finish", "")
    assert "gangline: " not in run.ends_with(0).err
