"""`bench.peers`: its checks of results, its targets, and its reports."""

import json
import sys
from dataclasses import asdict
from unittest.mock import Mock

import pytest

import gangline
from bench.peers import chart, job, report
from bench.peers.__main__ import SIZES, main
from bench.peers.calls import CALLS, Setup
from bench.peers.results import Cell, Run
from tests.support import hosts


def verdicts(speedups, ranks=2):
    cells = [Cell(call, size, [1], [speedup]) for (call, size), speedup in speedups.items()]
    return [(round(each.measured, 2), each.holds) for each in Run("shm", ranks, cells).targets()]


def test_a_good_mean_does_not_excuse_a_slow_cell():
    speedups = {("gather", 8): 0.6, ("gather", 4096): 2.4, ("gather", 1 << 20): 0.1}
    assert verdicts(speedups) == [(1.2, True), (0.6, False)]


def test_each_call_has_a_mean_of_its_own():
    speedups = {("reduce", 8): 3, ("reduce", 4096): 3, ("gather", 8): 0.8, ("gather", 4096): 0.8}
    assert verdicts(speedups) == [(3, True), (0.8, False), (0.8, True)]


def test_extra_rows_and_four_ranks_have_no_target():
    assert verdicts({("gather_no_barrier", 8): 0.1, ("all_reduce_async", 8): 0.1}) == []
    assert verdicts({("gather", 8): 0.1}, ranks=4) == []


def test_sync_may_take_twice_as_long_as_the_barrier():
    assert verdicts({("sync", 0): 0.5}) == [(2, True)]
    assert verdicts({("sync", 0): 0.4}) == [(2.5, False)]


@pytest.mark.parametrize("name", [n for n in CALLS if CALLS[n].sized and "torch" not in n])
def test_a_call_that_moves_nothing_is_counted_wrong(name):
    pairs = [CALLS[name].prepare(Setup(Mock(), Mock(), rank, 2, 100)) for rank in range(2)]
    assert sum(pair.count_wrong(pair.mpi) for pair in pairs) >= 99


@pytest.mark.parametrize("name", [n for n in CALLS if "torch" not in n])
def test_only_the_four_calls_with_a_root_are_followed_by_the_barrier(name):
    mpi = Mock()
    CALLS[name].prepare(Setup(Mock(), mpi, 0, 2, 2)).mpi()
    expected = name in ("broadcast", "reduce", "gather", "scatter", "sync")
    assert mpi.COMM_WORLD.Barrier.called == expected


def test_saved_figures_become_tables_and_a_picture(tmp_path, capsys):
    cells = [Cell("all_reduce", size, [1, 2, 9], [3, 3, 3]) for size in SIZES[:2]]
    run = Run("tcp", 4, [*cells, Cell("sync", 0, [4], [2])])
    figures, picture = tmp_path / "peers.json", tmp_path / "peers.png"
    figures.write_text(json.dumps({"machine": "a VM", "figures": [asdict(run)]}))
    report.main([str(figures)])
    lines = capsys.readouterr().out.splitlines()
    assert "| all_reduce, in place | 1.50 |" in lines
    assert "| TCP, 4 ranks | 8 B | 4 KiB | mean |" in lines
    assert "| sync | **0.50** (4.00 / 2.00) |  | **0.50** |" in lines
    chart.main([str(figures), str(picture)])
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def open_mpi():
    if reason := job.unavailable():
        pytest.skip(reason)


@pytest.mark.slow
@pytest.mark.timeout(180)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_call_is_measured_in_both_libraries(transport, open_mpi, tmp_path):
    pytest.importorskip("torch")
    if transport == "tcp" and (reason := hosts.unavailable()):
        pytest.skip(reason)
    figures = tmp_path / "peers.json"
    options = f"--transports {transport} --ranks 3 --sizes 4K --repeats 2 --seconds 0"
    main([*options.split(), "--json", str(figures)])
    [run] = json.loads(figures.read_text())["figures"]
    offered = [name for name in CALLS if is_offered(name)]
    assert [cell["call"] for cell in run["cells"]] == offered
    assert all(len(cell["gangline"]) == len(cell["mpi"]) == 2 for cell in run["cells"])


def is_offered(name):
    method = name.removesuffix("_no_barrier")
    return method.startswith(("all_reduce", "send_recv")) or hasattr(gangline.Group, method)


@pytest.mark.slow
def test_a_wrong_result_stops_the_benchmark(open_mpi, tmp_path, capfd):
    (tmp_path / "sitecustomize.py").write_text(
        "import gangline\ngangline.Group.all_reduce = lambda self, x: x\n"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with pytest.raises(SystemExit, match="mpiexec ended"):
        main(f"--calls all_reduce --sizes 8 --ranks 2 --transports shm --python {python}".split())
    assert "4 elements of the result from gangline are wrong" in capfd.readouterr().err


@pytest.mark.slow
def test_without_namespaces_the_tcp_rows_are_skipped(open_mpi, monkeypatch, capsys):
    monkeypatch.setattr(hosts, "unavailable", lambda: "that takes root")
    main(["--transports", "tcp"])
    assert "Skipping the TCP rows: that takes root" in capsys.readouterr().out
