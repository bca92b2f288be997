"""What was released keeps working. These tests may gain cases, and must never lose one."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import gangline
from tests.release import surface
from tests.support.gang import hear, tell

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


def still_accepts(released, today):
    """Whether a list of parameters or fields has only gained optional or later ones."""

    def split(parameters):
        star = next((i for i, p in enumerate(parameters) if p.startswith("*")), len(parameters))
        return parameters[:star], parameters[star:]

    (old, old_keywords), (new, new_keywords) = split(released), split(today)
    gained = set(new_keywords) - set(old_keywords)
    return (
        new[: len(old)] == old
        and set(old_keywords) <= set(new_keywords)
        and all("=" in each or each.startswith("*") for each in gained)
    )


@pytest.mark.parametrize(
    "part",
    [pytest.param(p, marks=[pytest.mark.slow] * (p in surface.NEED_EXTRAS)) for p in RELEASED],
)
def test_released_names_parameters_and_flags_remain(part):
    today = surface.parts()[part]()
    for name, released in RELEASED[part].items():
        assert name in today, f"{name} is gone from {part}"
        if isinstance(released, list):
            assert still_accepts(released, today[name]), (name, released, today[name])
        else:
            assert today[name] == released or released is True, name


def test_the_comparison_of_parameters_notices_a_break():
    assert still_accepts(["x", "*", "a=1"], ["x", "*", "b=2", "a=1"])
    for broken in (["y", "*", "a=1"], ["x", "*", "a=2"], ["x"], ["x", "*", "a=1", "b"]):
        assert not still_accepts(["x", "*", "a=1"], broken)


@pytest.mark.parametrize("name", [*RELEASED["settings"], "address"])
def test_each_setting_is_read_from_its_variable(monkeypatch, name):
    value = {"devices": "{}", "transport": "tcp", "address": "["}.get(name, "1")
    monkeypatch.setenv(f"GANGLINE_{name.upper()}", value)
    with pytest.raises((gangline.JoinError, ValueError), match=rf"(for|^) ?{name}\b"):
        gangline.join()


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}{path}") as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def test_routes_metrics_and_the_keys_of_the_status_remain(gang):
    def member(group):
        group = group.rejoin()  # so that there is a past generation
        tell()
        if group.rank == 1:
            hear()
        group.barrier()

    name = gang.name()
    members = gang.start(2, member, group=name)
    for each in members:
        each.hear()
    gang.await_state("in call", members[0])

    groups = json.loads(get(gang.address, "/v1/status")[1])["groups"]
    (group,) = (each for each in groups if each["name"] == name)
    shown = {
        "GroupStatus": group,
        "MemberStatus": group["members"][0],
        "WaitStatus": group["waits"][0],
        "PastGeneration": group["history"][0],
    }
    for kind, keys in shown.items():
        assert set(RELEASED["gangline_coord.protocol.status"][kind]) <= set(keys), kind

    metrics = get(gang.address, "/metrics")[1]
    for series in (
        "groups",
        "members",
        "generation",
        "epoch",
        "longest_wait_seconds",
        "events_total",
    ):
        assert f"\ngangline_{series}{{" in metrics
    assert [get(gang.address, path)[0] for path in ("/", "/healthz", "/v1/no")] == [200, 200, 404]
    assert 404 not in [get(gang.address, path)[0] for path in ("/v1/member", "/v1/pulse")]


TASK = """
import json, os, gangline
with gangline.join() as group:
    everyone = group.exchange(dict(os.environ))
    if group.rank == 0:
        with open("variables.json", "w") as file:
            json.dump(everyone, file)
"""
VARIABLES = """
    GANGLINE_ADDRESS GANGLINE_TOKEN GANGLINE_GROUP GANGLINE_JOB GANGLINE_GENERATION GANGLINE_SIZE
    GANGLINE_RANK GANGLINE_ROLE RANK ROLE_RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK
    GROUP_WORLD_SIZE ROLE_NAME ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID
    TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS TF_CONFIG OMP_NUM_THREADS PYTHONUNBUFFERED
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the job pins one task to a core")
def test_a_version_1_job_file_runs_and_its_tasks_get_the_released_variables(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    command = [sys.executable, "-m", "gangline", "run", "--job", HERE / "job_v1.toml"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=50)
    tasks = json.loads((tmp_path / "variables.json").read_text())
    assert [task["GANGLINE_ROLE"] for task in tasks] == ["chief", "worker", "worker"]
    assert [task["TORCHELASTIC_MAX_RESTARTS"] for task in tasks] == ["0", "1", "1"]
    assert tasks[0]["NOTE"] == "été"
    for task in tasks:
        assert set(VARIABLES.split()) <= set(task)
