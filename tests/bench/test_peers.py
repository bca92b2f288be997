import json

import pytest

from bench import chart, crew, peers
from gangline.cli._benchmark.timing import Timing


def verdicts(path, sizes, **microseconds):
    row = peers.Row(path, 2, sizes, microseconds)
    return [(round(target.measured, 2), target.holds) for target in row.targets()]


def test_each_size_is_judged_against_the_faster_peer_there():
    times = {"gangline": [10, 10], "mpi": [30, 50], "gloo": [90, 9]}
    assert verdicts("tcp", [8, 4096], **times) == [(0.9, False)]


def test_five_percent_slower_counts_as_noise():
    assert verdicts("shm", [8], gangline=[104], mpi=[100]) == [(0.96, True)]
    assert verdicts("shm", [8], gangline=[106], mpi=[100]) == [(0.94, False)]


def test_the_geometric_mean_is_judged_on_all_six_sizes():
    times = {"gangline": [1] * 6, "mpi": [1, 1, 1, 1, 1, 8]}
    assert verdicts("shm", peers.SIZES, **times) == [(1, True), (1.41, False)]


def test_no_target_is_judged_while_a_peer_is_left_out():
    assert verdicts("tcp", [8], gangline=[1], mpi=[2]) == []


def test_a_wrong_result_stops_the_benchmark():
    with pytest.raises(crew.CrewError, match="7 elements"), crew.start("gangline", 2, "shm") as own:
        assert own.time_sum(4096, budget=0) > 0
        own.time(lambda member: Timing(seconds=1, calls=3, wrong=7))


@pytest.mark.slow
def test_all_three_libraries_are_measured_and_drawn(tmp_path, capsys):
    for library in crew.NAMES:
        if reason := crew.unavailable(library):
            pytest.skip(reason)
    figures, picture = tmp_path / "peers.json", tmp_path / "peers.png"
    options = "--paths tcp --ranks 2 --sizes 8 64K --repeats 1 --seconds 0"
    peers.main([*options.split(), "--json", str(figures)])
    assert "speed-up at its worst size" in capsys.readouterr().out
    [row] = json.loads(figures.read_text())["figures"]
    assert set(row["microseconds"]) == set(crew.NAMES)
    chart.main([str(figures), str(picture)])
    assert picture.read_bytes().startswith(b"\x89PNG")
