"""Members of release 0.1.0 keep working with today's coordinator.

The release is built from the repository's history, which takes minutes. To skip the build, set
RELEASED_PYTHON to an interpreter that has it installed.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import gangline
from tests.release.old_member import data

RELEASE = "d43ee1b"
HERE = Path(__file__).parent

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    if python := os.environ.get("RELEASED_PYTHON"):
        return python
    git = ["git", "-C", HERE.parent.parent]
    if subprocess.run([*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"]).returncode:
        pytest.skip(f"commit {RELEASE} is not in this clone")
    folder = tmp_path_factory.mktemp("release")
    archive, python = folder / "gangline.tar.gz", folder / "env/bin/python"
    subprocess.run([*git, "archive", "--prefix=gangline/", "-o", archive, RELEASE], check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    # A compiler that is newer than the release may have new warnings for it.
    environment = os.environ | {"GANGLINE_WERROR": "OFF"}
    subprocess.run([python, "-I", "-m", "pip", "install", archive], check=True, env=environment)
    return python


@pytest.fixture
def start(released_python, gang):
    """Starts released members of one group, each running a function of `old_member.py`."""
    with ExitStack() as stack:

        def start_one(program, settings):
            # -I keeps today's sources out of the member, whatever PYTHONPATH says.
            command = [released_python, "-I", HERE / "old_member.py", program, json.dumps(settings)]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        def start_all(program, size, ranks=None, **more):
            settings = {"address": gang.address, "group": gang.name(), "size": size}
            settings |= {"join_timeout": 60, "call_timeout": 60} | more
            return [start_one(program, settings | {"rank": rank}) for rank in ranks or range(size)]

        yield start_all


def outcome(member):
    return json.loads(member.communicate(timeout=120)[0])


def verdict(members):
    """The error that ended all of these members, which must be one and the same."""
    first, *others = map(outcome, members)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_every_call_gives_the_right_result(start, transport):
    inputs = np.stack([data(rank) for rank in range(3)])
    for rank, member in enumerate(start("every_call", 3, transport=transport)):
        assert outcome(member) == {
            "all_reduce": inputs.sum(0).tolist(),
            "broadcast": inputs[1].tolist(),
            "all_gather": inputs.ravel().tolist(),
            "reduce_scatter": inputs.sum(0)[2 * rank : 2 * rank + 2].tolist(),
            "all_to_all": inputs[:, rank : rank + 1].tolist(),
            "exchange": [{"rank": 0}, {"rank": 1}, {"rank": 2}],
            "task_infos": [0, 1, 2],
            "split": inputs[rank % 2 :: 2].sum(0).tolist(),
            "recv": (data(7) if rank == 2 else np.zeros(6)).tolist(),
        }


def test_a_mismatch_names_both_calls(start):
    error = verdict(start("mismatch", 2))
    assert error["error"] == "CallMismatch"
    assert "barrier('loaded')" in error["message"] and "all_reduce(float64[6]" in error["message"]


def test_a_cycle_is_named(start):
    error = verdict(start("cycle", 2, liveness=2))
    assert error["error"] == "CallMismatch"
    assert "in a cycle" in error["message"] and error["message"].count("recv(float64[6])") == 2


@pytest.mark.parametrize("program", ["leave_before_a_collective", "leave_before_a_message"])
def test_a_leaver_that_is_needed_is_blamed(start, program):
    error, leaver = map(outcome, start(program, 2))
    assert (error["reason"], error["rank"], leaver) == ("left", 1, None)


def test_survivors_of_a_kill_rejoin_with_a_replacement(start, gang):
    name = gang.name()
    first, victim, last = start("kill_and_rejoin", 3, group=name)
    assert victim.wait(120) == -signal.SIGKILL
    gang.await_state("rejoining", first, last)
    (replacement,) = start("add_up", 3, ranks=[1], group=name)
    result = {"generation": 1, "sum": (data(0) + data(1) + data(2)).tolist()}
    assert outcome(replacement) == result
    assert [outcome(first), outcome(last)] == [result | {"cause": ["died", 1]}] * 2


def test_a_new_member_is_refused_by_a_group_of_old_ones(start, gang):
    name = gang.name()
    (old,) = start("barrier", 2, ranks=[0], group=name)
    gang.await_state("joining", old)
    new = gang.spawn(lambda address: gangline.join(address, group=name, size=2), gang.address)
    with pytest.raises(gangline.JoinError, match="install the same release"):
        new.result()
    (second,) = start("barrier", 2, ranks=[1], group=name)
    assert [outcome(old), outcome(second)] == [2, 2]


def test_an_old_member_is_refused_by_a_group_of_new_ones(start, gang):
    name = gang.name()
    new = gang.spawn(lambda address: gangline.join(address, group=name, size=2), gang.address)
    gang.await_state("joining", new)
    error = verdict(start("barrier", 2, ranks=[1], group=name))
    assert error["error"] == "JoinError" and "install the same release" in error["message"]
