"""`gangline bench`, as a user runs it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gangline.cli import _app

GANGLINE = [sys.executable, "-m", "gangline"]

# Host memory that behaves as much like cupy as the benchmark can see.
FAKE_CUPY = """
from types import SimpleNamespace as Names
import numpy as np
import gangline
from gangline.cli._benchmark import gloo

class Array(np.ndarray):
    def get(self):
        return np.array(self)
    def set(self, values):
        self[...] = values

cupy = Names(
    asarray=lambda values: values.copy().view(Array),
    cuda=Names(
        Device=lambda index: Names(use=lambda: None),
        runtime=Names(getDeviceCount=lambda: 1),
        get_current_stream=lambda: Names(synchronize=lambda: None),
    ),
)
gangline.cuda = Names(require=lambda: cupy)
gloo.unavailable_on_cuda = lambda: None

from gangline.cli import main
main()
"""


def run(*command):
    done = subprocess.run([*GANGLINE, *map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_every_collective_is_timed_checked_and_drawn(tmp_path):
    picture = tmp_path / "bench.svg"
    options = "-n 3 --sizes 2,100K --dtype bfloat16 --op mean --seconds 0 --json"
    document = json.loads(run("bench", "all", *options.split(), "--plot", picture))
    assert (document["members"], document["hosts"]) == (3, 1)
    assert all(row["wrong"] == 0 and row["calls"] >= 3 for row in document["rows"])
    factors = {
        row["collective"]: row["bus_gb_per_s"] * row["microseconds"] * 1e3 / row["bytes"]
        for row in document["rows"]
        if row["count"] == 51200
    }
    expected = dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all"], 2 / 3)
    expected |= {"all_reduce": 4 / 3, "broadcast": 1, "send_recv": 1}
    assert factors == pytest.approx(expected)
    assert document["rows"][-1]["collective"] == "barrier"
    assert "reduce_scatter" in picture.read_text()


@pytest.mark.slow
def test_under_a_launcher_it_joins_the_job_and_one_member_reports():
    options = "--sizes 4KiB --transport tcp --compress bf16 --seconds 0"
    output = run("run", "-n", 2, "--", *GANGLINE, "bench", *options.split())
    assert output.count("2 members on 1 host") == 1
    [row] = [line.split() for line in output.splitlines() if "4 KiB" in line]
    assert (row[-5], row[-1]) == ("1024", "0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gather", "'gather' is not one of"),
        ("--sizes 4Q", "'4Q' is not a size"),
        ("--sizes 99999G", "smaller --sizes"),
        ("--plot bench.txt", "must end in .png"),
        ("--output /no/such/place.json", "no directory /no/such"),
        ("-n 1 --dtype bool --sizes 8", "bool"),
        ("-n 1 send_recv --sizes 8", "at least 2 members"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    result = CliRunner().invoke(_app, ["bench", *arguments.split()], env={"COLUMNS": "200"})
    assert isinstance(result.exception, SystemExit)
    assert message in result.output


def test_asking_for_a_gpu_without_cupy_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    result = CliRunner().invoke(_app, ["bench", "--device", "cuda", "--sizes", "8"])
    assert isinstance(result.exception, SystemExit)
    assert "cupy" in result.output


@pytest.mark.slow
def test_device_arrays_get_every_baseline(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("_GANGLINE_CUDA_IPC", "1")
    script = tmp_path / "fake.py"
    script.write_text(FAKE_CUPY)
    options = "bench --device cuda --sizes 8,1M --seconds 0"
    output = run("run", "-n", 2, script, *options.split())
    for method in ("through the host", "by hand", "Gloo"):
        assert f"all_reduce ({method})" in output
    assert output.splitlines()[-1].count("x") == 3
