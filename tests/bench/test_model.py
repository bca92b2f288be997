import math
from dataclasses import replace

import numpy as np
import pytest

from bench import pool
from bench.model.__main__ import force, main
from bench.model.simulation import MIB, Case, estimate, simulate
from tests.support import hosts

pytestmark = [pytest.mark.slow, pytest.mark.background, pytest.mark.timeout(900)]

# Links so slow that cores and latency do not count.
SLOW = Case("all_reduce", hosts=8, size=16 * MIB, link_rate=1e7)


@pytest.mark.parametrize(
    ("call", "algorithm", "arrays"),
    [
        ("all_reduce", "direct", 7),
        ("all_reduce", "doubling", 3),
        ("all_reduce", "double_tree", 2),
        ("all_reduce", "ring", 2 * 7 / 8),
        ("broadcast", "binary_tree", 2),
        ("broadcast", "chain", 1),
        ("all_gather", "doubling", 7 / 8),
        ("reduce_scatter", "ring", 7 / 8),
    ],
)
def test_the_busiest_link_carries_what_theory_says_and_sets_the_time(call, algorithm, arrays):
    run = simulate(replace(SLOW, call=call, algorithm=algorithm))
    assert max(run["sent"]) == pytest.approx(arrays * SLOW.size, rel=0.001)
    assert run["seconds"] == pytest.approx(arrays * SLOW.size / SLOW.link_rate, rel=0.05)


def test_each_round_of_a_small_call_takes_one_latency():
    case = replace(SLOW, hosts=256, size=8, algorithm="doubling", latency=0.01)
    assert simulate(case)["seconds"] == pytest.approx(8 * case.latency, rel=0.01)


@pytest.mark.parametrize(("streams", "slowdown"), [(1, 4), (2, 2), (8, 1)])
def test_streams_make_up_for_a_cap_on_each_flow(streams, slowdown):
    ring = replace(SLOW, algorithm="ring")
    capped = replace(ring, flow_rate=ring.link_rate / 4, streams=streams)
    assert simulate(capped)["seconds"] == pytest.approx(slowdown * simulate(ring)["seconds"], 0.02)


@pytest.mark.parametrize(
    ("call", "algorithm"),
    [("all_reduce", "double_tree"), ("broadcast", "chain"), ("reduce_scatter", "ring")],
)
def test_an_extrapolated_time_is_close_to_the_simulated_one(call, algorithm):
    case = Case(call, 512, 128 * MIB, 25e9 / 8, algorithm=algorithm)
    guess = estimate(case, most_members=256)
    assert guess.extrapolated
    assert guess.seconds == pytest.approx(simulate(case)["seconds"], rel=0.1)


@pytest.mark.parametrize("count", [16, 48])
@pytest.mark.parametrize("call", ["all_reduce", "broadcast"])
def test_a_slightly_larger_array_never_takes_twice_as_long(call, count):
    sizes = [8 * round(2 ** (n / 8)) for n in range(8 * 7, 8 * 21)]  # from 1 KiB to 16 MiB
    times = [simulate(Case(call, count, size, 25e9 / 8))["seconds"] for size in sizes]
    assert max(np.divide(times[1:], times[:-1])) < 2


def sum_zeros(worker, size):
    worker.group.all_reduce(np.zeros(size, np.uint8))


def test_each_host_sends_the_bytes_that_it_does_in_a_real_run():
    if reason := hosts.unavailable():
        pytest.skip(reason)
    case = replace(SLOW, hosts=6, algorithm="double_tree")
    with hosts.network(6) as net, pool.start("gangline", 6, "shm", net.hosts, net.hub) as workers:
        workers.run(force, case.algorithm)
        before = [host.traffic() for host in net.hosts]
        workers.run(sum_zeros, case.size)
        sent = [(host.traffic() - was).sent for host, was in zip(net.hosts, before, strict=True)]
    assert sent == pytest.approx(simulate(case)["sent"], rel=0.08)  # real packets have headers


def test_the_command_labels_its_figures_as_modelled(capsys):
    main(["--calls", "broadcast", "--hosts", "2", "--per-host", "1", "--sizes", "64M"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Modelled")
    milliseconds = float(lines[-2].split("|")[-2])
    assert math.isclose(milliseconds, 1e3 * 64 * MIB / (25e9 / 8), rel_tol=0.05)
