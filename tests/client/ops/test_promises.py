"""The rooted calls, `sync` and containers keep the promises: a mismatch, a death or a timeout is
named on every member, and an asynchronous call needs no GIL."""

import ctypes
import signal

import numpy as np
import pytest

from gangline import CallMismatch
from tests.support.arrays import assert_same, ramp
from tests.support.gang import hear, tell, verdict

LARGE = 20_000  # elements, which is above every threshold


def reduce(length=3, dtype=int, **options):
    return lambda g: g.reduce(ramp(g.rank, length, dtype), **options)


def gather(shape=(2,), dtype=int, **options):
    return lambda g: g.gather(np.ones(shape, dtype), **options)


def scatter(length=3, **options):
    return lambda g: g.scatter([ramp(to, length) for to in range(g.size)], **options)


def broadcast(length, dtype=int, **options):
    return lambda g: g.broadcast(ramp(g.rank, length, dtype), **options)


def summing(value):
    return lambda g: g.all_reduce(value)


def parts(*lengths):
    return lambda g: g.reduce_scatter([ramp(0, n) for n in (*lengths, 1, 1, 1, 1)[: g.size]])


# What most members call, what the odd one calls, and what the error shows.
DISAGREEMENTS = {
    "reduce root": (reduce(), reduce(root=1), "root=1"),
    "reduce root, empty": (reduce(0), reduce(0, root=1), "root=1"),
    "reduce root, large": (reduce(LARGE), reduce(LARGE, root=1), "root=1"),
    "reduce op": (reduce(), reduce(op="max"), "op=max"),
    "reduce dtype": (reduce(), reduce(dtype=float), "float64[3]"),
    "reduce algorithm": (reduce(), reduce(LARGE), f"[{LARGE}]"),
    "reduce of nothing": (lambda g: g.reduce([]), lambda g: g.reduce([], root=1), "root=1"),
    "broadcast dtype, empty": (broadcast(0), broadcast(0, float), "float64[0]"),
    "broadcast algorithm": (broadcast(LARGE), broadcast(3), "int64[3]"),
    "gather root": (gather(), gather(root=1), "root=1"),
    "gather root, empty": (gather(0), gather(0, root=1), "root=1"),
    "gather row": (gather((0, 2)), gather((0, 3)), "[*,3]"),
    "gather dtype, large": (gather(LARGE), gather(LARGE, float), "float64"),
    "scatter root": (scatter(), scatter(root=1), "root=1"),
    "scatter root, empty": (scatter(0), scatter(0, root=1), "root=1"),
    "scatter or gather": (scatter(), gather(), "gather("),
    "parts": (parts(1, 2), parts(2, 1), "reduce_scatter("),
    "parts, empty": (parts(0, 0), parts(0, 1), "reduce_scatter("),
    "sync or all_reduce": (lambda g: g.sync(), summing([]), "sync("),
    "sync or barrier": (lambda g: g.sync(), lambda g: g.barrier(), "barrier("),
    "keys": (summing({"a": 1.0, "b": 2.0}), summing({"a": 1.0, "c": 2.0}), "all_reduce("),
    "key types": (summing({1: 1.0}), summing({"1": 1.0}), "all_reduce("),
    "keys of nothing": (summing({"a": []}), summing({"b": []}), "all_reduce("),
    "nesting": (summing([[1.0], 2.0]), summing([1.0, [2.0]]), "all_reduce("),
    "dict or list": (summing({0: 1.0}), summing([1.0]), "all_reduce("),
    "int or float": (summing(1), summing(1.0), "float64"),
    "int or two arrays": (summing([5]), summing([np.array(5), np.array(7.0)]), "all_reduce("),
    "later dtype": (
        lambda g: g.reduce([np.ones(2), np.ones(2, "i4")]),
        lambda g: g.reduce([np.ones(2), np.ones(2, "f4")]),
        "reduce(",
    ),
}


def in_new_generations(group, calls):
    """Makes each call in a generation of its own, and returns what it returned or raised."""
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = ("returned", call(group))
            group.barrier()
        except CallMismatch as error:
            outcomes.setdefault(name, ("raised", str(error)))
        group = group.rejoin()
    return outcomes


@pytest.mark.parametrize(
    ("hosts", "odd"),
    [
        ("aa", 1),
        ("aaabb", 3),
        *(
            pytest.param("aaaaa"[:size], odd, marks=pytest.mark.slow)
            for size in (3, 4, 5)
            for odd in range(size)
        ),
    ],
)
def test_no_member_returns_from_calls_that_disagree(gang, hosts, odd):
    def member(group):
        calls = {name: case[group.rank == odd] for name, case in DISAGREEMENTS.items()}
        return in_new_generations(group, calls)

    first, *others = gang(len(hosts), member, hosts=hosts, liveness=1)
    for name, (*_, shown) in DISAGREEMENTS.items():
        assert first[name][0] == "raised" and shown in first[name][1], (name, first[name])
        assert all(other[name] == first[name] for other in others), name


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
@pytest.mark.parametrize("length", [0, LARGE])
def test_an_out_that_does_not_fit_what_the_others_send_is_a_mismatch(gang, hosts, length):
    def member(group):
        last, x = group.size - 1, ramp(group.rank, length)

        def wrong(out):
            return out if group.rank == last else None

        whole = wrong(np.zeros(group.size * length + 1, int))
        by_rank = wrong([np.zeros(length + (rank == 0), int) for rank in range(group.size)])
        xs = [x] * group.size
        calls = {
            "gather": lambda g: g.gather(x, last, out=whole),
            "gather to a list": lambda g: g.gather(x, last, out=by_rank),
            "all_gather": lambda g: g.all_gather(x, out=whole),
            "all_to_all": lambda g: g.all_to_all(xs, out=by_rank),
            "scatter": lambda g: g.scatter(xs, out=whole),
            "scatter of another dtype": lambda g: g.scatter(xs, out=wrong(np.zeros(length))),
        }
        # Only the last member's own argument is wrong, so the others may finish with right values.
        # They hear of it by their next call.
        then_sync = {name: lambda g, c=call: (c(g), g.sync()) for name, call in calls.items()}
        if group.size > 2:  # then the root of a gather speaks last, so nobody finishes
            then_sync["gather"] = calls["gather"]
        outcomes = in_new_generations(group, then_sync)
        assert whole is None or not (whole.any() or any(out.any() for out in by_rank))
        return outcomes

    first, *others = gang(len(hosts), member, hosts=hosts)
    assert all(other == first for other in others)
    for how, text in first.values():
        assert how == "raised" and f"rank {len(hosts) - 1} gave" in text and "as out" in text


# Rank 0 is the root, and each of these needs every member.
CALLS = {
    "reduce": lambda g, **more: g.reduce(ramp(g.rank), **more),
    "gather": lambda g, **more: g.gather(ramp(g.rank, LARGE), **more),
    "scatter": lambda g, **more: g.scatter([ramp(0)] * g.size, **more),
    "sync": lambda g, **more: g.sync(**more),
    "a future": lambda g, **more: g.all_to_all_async([ramp(0)] * g.size, **more).result(),
    "sendrecv": lambda g, **more: g.sendrecv(ramp(0), 2, ramp(0), 2, **more),
}


@pytest.mark.parametrize("call", [*CALLS, "recv_any"])
def test_a_death_is_raised_in_every_call(gang, call):
    def member(group):
        group.all_reduce(1)
        tell()
        if group.rank == 2:
            hear()
        group.recv_any(ramp(0)) if call == "recv_any" else CALLS[call](group)

    members = gang.start(3, member, liveness=600)
    for each in members:
        each.hear()
    members[2].signal(signal.SIGKILL)
    verdict(members[:2], "died", 2)


def test_a_timeout_names_the_member_that_is_late(gang):
    def member(group, call):
        if group.rank != 1:
            hear()
        call(group, timeout=0.05 if group.rank == 0 else None)

    gangs = [gang.start(3, member, call) for call in CALLS.values()]  # they wait side by side
    gang.await_state("in call", *(patient for _, patient, _ in gangs))
    for hasty, _, _ in gangs:
        hasty.tell()
    for hasty, patient, late in gangs:
        error = verdict([hasty, patient], "timeout", 2)
        late.tell()
        assert str(verdict([late], "timeout", 2)) == str(error)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_every_asynchronous_call_goes_on_while_its_member_holds_the_gil(gang, transport):
    length = 1 << 17  # more than a link holds, so the holder has to take part

    def member(group):
        def view(rank):
            return np.repeat(ramp(rank, length), 2)[::2]

        rank, other, more = group.rank, 1 - group.rank, {"timeout": 600}
        if rank == 1:
            hear()
        anyones = view(9)
        futures = {
            "all_reduce": group.all_reduce_async(view(rank), out=view(9), **more),
            "numbers": group.all_reduce_async({"n": rank + 1, "x": view(rank)}),
            "reduce": group.reduce_async(view(rank), root=1, **more),
            "broadcast": group.broadcast_async(view(rank), **more),
            "all_gather": group.all_gather_async(view(rank)),
            "gather": group.gather_async(view(rank), root=0),
            "scatter": group.scatter_async([view(0), view(1)], root=1),
            "reduce_scatter": group.reduce_scatter_async([view(rank)] * 2, **more),
            "all_to_all": group.all_to_all_async([view(rank)] * 2),
            "send": group.send_async(view(rank), other, tag=1),
            "send to anyone": group.send_async(view(rank), other, tag=2, **more),
            "recv_any": group.recv_any_async(anyones, tag=2),
            "recv": group.recv_async(view(9), other, tag=1, **more),
            "sendrecv": group.sendrecv_async(view(rank), other, view(9), other),
            "sync": group.sync_async(),
        }
        if rank == 0:
            tell()
            ctypes.PyDLL(None).sleep(600)
        got = {name: future.result() for name, future in futures.items()}
        assert got["numbers"]["n"] == 3 and got["recv_any"] == 0
        for name in ("all_reduce", "reduce", "reduce_scatter"):
            assert_same(got[name], view(0) + view(1))
        for x in (got["broadcast"], got["all_to_all"][0], got["recv"], got["sendrecv"], anyones):
            assert_same(x, view(0))
        assert_same(got["scatter"], view(1))
        assert_same(got["all_gather"], np.concatenate([view(0), view(1)]))

    holder, other = gang.start(2, member, transport=transport)
    holder.hear()
    other.tell()
    other.result()
