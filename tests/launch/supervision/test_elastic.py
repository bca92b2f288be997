"""`--min-size` and `--spares`."""

import os
import signal
from pathlib import Path

import pytest

WORKER = Path(__file__).with_name("worker.py")


def members(run, size):
    run.expect("stepping", size)
    return dict(run.expect(rf"^\[(\S+)\] member pid (\d+) size {size} from step 0", size))


def test_only_the_dead_process_is_replaced_and_the_state_lives_on(launch, tmp_path):
    run = launch("-n 2 --min-size 1", WORKER)
    pids = members(run, 2)
    for victim in "01":  # afterwards only replacements hold the state
        os.kill(int(pids[victim]), signal.SIGKILL)
        run.expect(rf"^\[{victim}\] member pid (?!{pids[victim]} )\d+ size 2 from step [1-9]")
    (tmp_path / "finish").touch()
    assert run.ends_with(0).out.count("finished with size 2") == 2
    assert run.out.count("from step 0") == 2
    assert "whole gang" not in run.err


def test_a_spare_steps_in_and_an_idle_spare_is_no_failure(launch, tmp_path):
    run = launch("-n 2 --spares 2 --max-restarts 0", WORKER)
    os.kill(int(members(run, 2)["1"]), signal.SIGKILL)
    run.expect(r"^\[spare-\d\] member .* from step [1-9]")
    (tmp_path / "finish").touch()
    assert run.ends_with(0).out.count("finished with size 2") == 2
    assert "1 failure in this job" in run.err


@pytest.mark.slow
def test_a_spare_that_ends_with_group_finished_is_a_success(launch, write):
    write(
        "task.py",
        """
        import gangline, os, time
        if os.environ.get("GANGLINE_SPARE"):
            import atexit
            atexit.register(lambda: open("dismissed", "w").close())
            gangline.join()
        with gangline.join() as group:
            while group.barrier() or not group.spares:
                time.sleep(0.02)
        while not os.path.exists("dismissed"):
            time.sleep(0.02)
        """,
    )
    run = launch("--spares 1 --max-restarts 0", "task.py").ends_with(0)
    assert "GroupFinished" in run.err
    assert "gangline: " not in run.err


@pytest.mark.slow
def test_a_frozen_member_is_killed_and_replaced(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("GANGLINE_LIVENESS", "2")
    run = launch("-n 2 --min-size 1", WORKER)
    os.kill(int(members(run, 2)["1"]), signal.SIGSTOP)
    run.expect(r"^\[1\] member .* size 2 from step [1-9]")
    (tmp_path / "finish").touch()
    assert "killing rank 1: it has stopped responding" in run.ends_with(0).err


def test_a_late_task_s_clean_exit_does_not_hide_the_only_member_s_failure(launch, write):
    write(
        "task.py",
        """
        import gangline, gangline.elastic, os, time
        def train(group, state):
            open("formed", "w").close()
            while group.barrier() or not group.spares:
                time.sleep(0.01)
            raise ValueError("bad batch")
        while os.environ["RANK"] == "1" and not os.path.exists("formed"):
            time.sleep(0.02)
        try:
            gangline.elastic.run(train, gangline.elastic.State(step=0))
        except gangline.GroupFinished:
            while not os.path.exists("leave"):
                time.sleep(0.02)
        """,
    )
    run = launch("-n 2 --min-size 1 --max-restarts 0", "task.py")
    run.expect("gangline: .*rank 0 exited with status 1")
    write("leave", "")
    assert "bad batch" in run.ends_with(1).err.partition("the job failed")[2]


def test_members_that_rejoin_by_themselves_succeed_after_a_failed_generation(launch, write):
    write(
        "task.py",
        """
        import gangline, os, time
        with gangline.join() as group:
            group.abort()
            group = group.rejoin()
            pids = group.exchange(os.getpid())
            while group.rank and os.path.exists(f"/proc/{pids[0]}"):
                time.sleep(0.02)
        """,
    )
    assert launch("-n 2 --min-size 2", "task.py").ends_with(0).err == ""


def test_the_death_of_every_member_is_never_a_silent_restart(launch, tmp_path):
    run = launch("-n 2 --min-size 1 --max-restarts 1", WORKER)
    for pid in members(run, 2).values():
        os.kill(int(pid), signal.SIGKILL)
    run.expect("no process that held the state is left; restarting the whole gang")
    run.expect("from step 0", 4)
    (tmp_path / "finish").touch()
    run.ends_with(0)
