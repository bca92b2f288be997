"""`run_attempts` with a coordinator that runs elsewhere."""

import itertools
import os
import signal
import time

import pytest

import gangline
from gangline.launch import Outcome, run_attempts, run_task
from gangline.launch._coordinator.status_client import fetch_status
from tests.support.gang import coordinator, hear, reserved_port, tell

TOKEN = "the right one"


@pytest.fixture(scope="module")
def address():
    with coordinator(env={"GANGLINE_TOKEN": TOKEN}) as process:
        yield process.address


def task(fn, settings, size, rank=0):
    return run_task(fn, **settings, size=size, rank=rank)


def shown(address, settings):
    [group] = fetch_status(address, TOKEN, settings["group"], timeout=30).groups
    return group


def test_jobs_and_attempts_show_in_the_status_and_never_meet(gang, address, monkeypatch):
    """A task of the first attempt stays in its generation while the rerun and another job run."""
    monkeypatch.setenv("GANGLINE_TOKEN", TOKEN)
    groups = []

    def other_job(settings, frozen):
        groups.append(settings)
        return [task(lambda group: [shown(address, s).state for s in groups], settings, 1)]

    def start(settings, frozen):
        groups.append(settings)
        if settings["generation"] == 0:
            gang.spawn(task, lambda group: (tell(), hear()), settings, 1).hear()
            return [Outcome(0, gangline.GroupAborted("lost", generation=0, rank=0, reason="died"))]
        return [task(lambda group: run_attempts(other_job, address=address), settings, 1)]

    assert run_attempts(start, max_restarts=1, address=address) == [[["running"] * 3]]
    assert len({settings["group"] for settings in groups}) == 3


def test_the_first_cause_is_raised_and_shown_though_a_bystander_reports_first(gang, address):
    def work(group):
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            group.barrier()
        except gangline.GroupAborted:
            raise RuntimeError("a library hides the cause") from None

    def start(settings, frozen):
        used.update(settings)
        bystander, _ = (gang.spawn(task, work, settings, 2, rank) for rank in range(2))
        return [bystander.result()]

    used = {}
    with pytest.raises(gangline.GroupAborted) as caught:
        run_attempts(start, address=address, token=TOKEN)
    assert (caught.value.rank, caught.value.reason) == (1, "died")
    assert shown(address, used).failure.message == caught.value.args[0]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "finishes"), [(1, False), (2, False), (2, True)])
def test_a_frozen_task_is_named_whether_or_not_another_is_heard(gang, address, size, finishes):
    def work(group):
        group.barrier()
        if group.rank == size - 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        if not finishes:
            time.sleep(600)

    def start(settings, frozen):
        for rank in range(size):
            gang.spawn(task, work, settings | {"liveness": 1.5}, size, rank)
        cause = next(filter(None, (time.sleep(0.2) or frozen() for _ in itertools.count())))
        return [Outcome(cause.rank, cause)]

    with pytest.raises(gangline.GroupAborted) as caught:
        run_attempts(start, address=address, token=TOKEN)
    assert (caught.value.rank, caught.value.reason) == (size - 1, "unresponsive")


def test_a_wrong_address_or_token_is_refused_before_any_task_starts(address):
    with reserved_port() as port:
        for arguments, error, message in [
            ({"address": f"127.0.0.1:{port}"}, gangline.JoinError, "cannot reach .* refused"),
            ({"address": address, "token": "wrong"}, gangline.JoinError, "refuses .*token"),
            ({"address": address}, gangline.JoinError, "refuses .*GANGLINE_TOKEN"),
            ({"address": "http://127.0.0.1:1"}, ValueError, "address must be HOST"),
            ({"address": ""}, ValueError, "address must be HOST"),
            ({"address": "file://runs"}, ValueError, "not the folder"),
            ({"address": port}, TypeError, "address must be a string"),
            ({"address": address, "token": b"x"}, TypeError, "token must be a string"),
            ({"address": address, "token": "x\n"}, ValueError, "printable"),
            ({"token": TOKEN}, ValueError, "no address"),
        ]:
            with pytest.raises(error, match=message):
                run_attempts(lambda *_: pytest.fail("a task was started"), **arguments)
