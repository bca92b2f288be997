"""What a call takes as an array, a number or a container, and what it gives back."""

import collections
import enum
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gangline
from tests.support.arrays import assert_same, ramp

Pair = collections.namedtuple("Pair", "first second")


def test_a_target_that_overlaps_itself_is_refused_by_every_call(gang):
    def member(group):
        other, x = 1 - group.rank, ramp(group.rank, 4).reshape(2, 2)
        for strides in [(0, 0), (0, 8), (8, 8), (16, 4)]:
            bad = as_strided(np.zeros(8, int), (2, 2), strides)
            for call, *args, out in [
                (group.all_reduce, bad, None),
                (group.all_reduce, x, bad),
                (group.reduce, x, "sum", group.rank, bad),
                (group.all_gather, x[:1], bad),
                (group.gather, x[:1], group.rank, bad),
                (group.scatter, None, other, bad),
                (group.reduce_scatter, [x, x], bad),
                (group.all_to_all, [x, x], [x.copy(), bad]),
                (group.broadcast, bad, other, None),
                (group.recv_any, bad, None),
            ]:
                with pytest.raises(ValueError, match="overlaps itself"):
                    call(*args) if out is None else call(*args, out=out)
        window = as_strided(ramp(group.rank, 3), (2, 2), (8, 8))  # which is fine to read
        assert group.all_reduce(window, out=x).tolist() == [[1, 201], [201, 401]]

    gang(2, member)


def random_view(rng, memory):
    """Returns a view with any strides, and the offset of each byte of each of its elements."""
    dtype = np.dtype(rng.choice(["u1", "u2", "u4", "u8"]))
    shape = [rng.choice([0, 1, 2, 2, 2, 3, 3, 4]) for _ in range(rng.randrange(4))]
    grain = rng.choice([1, dtype.itemsize, dtype.itemsize])
    strides = [rng.randint(-12, 12) * grain for _ in shape]
    start = len(memory) // 2 + rng.randint(-24, 24) * grain
    offsets = [
        start + int(np.dot(index, strides)) + byte
        for index in np.ndindex(*shape)
        for byte in range(dtype.itemsize)
    ]
    return np.ndarray(shape, dtype, memory, start, strides), offsets


def test_the_overlap_check_agrees_with_brute_force():
    rng, memory, refusals = random.Random(0), np.zeros(4096, np.uint8), 0
    with gangline.join() as group:
        for case in range(2000):
            views = [random_view(rng, memory) for _ in range(rng.randint(1, 3))]
            # The first view is only read in half of the cases, and may then overlap itself.
            read = views[0][1] if case % 2 else []
            targets = [view for view, _ in views[case % 2 :]]
            written = [offset for _, offsets in views[case % 2 :] for offset in offsets]
            inputs = [np.ones(view.shape, view.dtype) for view, _ in views]
            if case % 2:
                inputs[0], targets = views[0][0], [inputs[0], *targets]
            if len(set(written)) == len(written) and set(written).isdisjoint(read):
                group.all_reduce(inputs, out=targets)
                for target, source in zip(targets, inputs, strict=True):
                    assert_same(target, source)
                continue
            refusals += 1
            with pytest.raises(ValueError, match="overlaps itself, or shares memory"):
                group.all_reduce(inputs, out=targets)
    assert 300 < refusals < 1700


def test_ten_thousand_columns_are_one_call(gang):
    def member(group):
        tables = [ramp(rank, 80_000).reshape(8, 10_000) for rank in range(2)]
        table = tables[group.rank].copy()
        group.all_reduce(list(table.T))
        assert_same(table, sum(tables))
        with pytest.raises(ValueError, match="shares memory"):
            group.all_reduce([*table.T, table[7, -1:]])

    gang(2, member)


@pytest.mark.parametrize("method", ["__dlpack__", "__dlpack_device__"])
def test_an_array_that_cannot_be_exported_leaves_the_group_usable(gang, method):
    def member(group):
        for kind in (RuntimeError, BufferError, ZeroDivisionError):

            def fail(*args, kind=kind, **options):
                raise kind("not today")

            broken = type("Broken", (), {"__dlpack__": ramp(0).__dlpack__, method: fail})()
            for call in (group.all_reduce, group.all_gather_async):
                with pytest.raises((TypeError, kind), match="not today"):
                    call(broken)
            assert group.all_reduce(group.rank) == 1

    gang(2, member)


def test_containers_come_back_as_they_were_given_and_dicts_match_by_key(gang):
    def member(group):
        rank, x = group.rank, ramp(group.rank)
        items = [("loss", rank + 0.5), (3, Pair(x, [rank, np.float16(rank)])), (None, ())]
        given = collections.OrderedDict(items[::-1] if rank else items)
        got = group.all_reduce(given)
        assert type(got) is type(given) and list(got) == list(given)
        assert given["loss"] == rank + 0.5 and got["loss"] == 2
        assert type(got[3]) is Pair and got[3].first is x
        assert [(type(n), n) for n in got[3].second] == [(int, 1), (np.float16, 1)]
        assert_same(x, ramp(0) + ramp(1))

    gang(2, member)


def test_numbers_are_reduced_as_python_would(gang):
    def member(group):
        rank = group.rank
        results = [
            (group.all_reduce(rank == 1), 1),
            (group.all_reduce(rank == 1, "or"), True),
            (group.all_reduce(rank, "mean"), 0.5),
            (group.all_reduce(complex(rank, 1), "prod"), -1 + 1j),
            (group.all_reduce(2**62 - rank), 2**63 - 1),
            (group.all_reduce(-(2**62)), -(2**63)),
            (group.all_reduce([2**63 - 1, 2 - 2**63][rank]), 1),
            (group.all_reduce([2**31, -(2**32)][rank], "prod"), -(2**63)),
            (group.broadcast(2**53 + rank, 1), 2**53 + 1),
            (group.reduce(rank + 1, "max", 1), 2 if rank else None),
        ]
        assert group.reduce(rank + 1, out=np.zeros((), int)) == (None if rank else 3)
        for got, want in results:
            assert (type(got), got) == (type(want), want)

    gang(2, member)


def test_python_integers_never_wrap(gang):
    def member(group):
        for call in [
            lambda: group.all_reduce(2**62),
            lambda: group.all_reduce(-(2**62) - group.rank),
            lambda: group.all_reduce(2**32, "prod"),
            lambda: group.all_reduce(2**62, out=np.zeros((), int)),
            lambda: group.all_reduce({"x": ramp(0), "n": [1, 2**63 - 1]}),
            lambda: group.all_reduce_async(2**62).result(),
        ]:
            with pytest.raises(OverflowError, match="64 bits"):
                call()
        with pytest.raises(ValueError, match="64 bits"):
            group.all_reduce(2**63)
        if group.rank == 0:
            with pytest.raises(OverflowError):
                group.reduce(2**62)
        else:
            assert group.reduce(2**62) is None
        assert group.all_reduce(group.rank) == 1

    gang(2, member)


def test_values_that_could_not_come_back_are_refused():
    loop = []
    loop.append(loop)
    level = enum.IntEnum("Level", "low").low
    with gangline.join() as group:
        for value in ["text", None, {1.0}, level, loop, {"a": [None]}, np.datetime64(1, "s")]:
            with pytest.raises((TypeError, ValueError)):
                group.all_reduce(value, "max")
        with pytest.raises(ValueError, match="same keys"):
            group.all_reduce({"a": ramp(0)}, out={"b": ramp(0)})
        assert group.all_reduce(1) == 1


@pytest.mark.slow
def test_an_expanded_tensor_can_be_read_but_not_written(gang):
    def member(group):
        import torch

        expanded = torch.full((1,), group.rank + 1.0).expand(4)
        with pytest.raises(ValueError, match="overlaps itself"):
            group.all_reduce(expanded)
        x = torch.arange(4.0) if group.rank else expanded
        assert group.all_reduce(x, out=torch.zeros(4)).tolist() == [1, 2, 3, 4]

    gang(2, member)


@pytest.mark.slow
def test_jax_arrays_come_back_as_new_values(gang):
    def member(group):
        import jax
        import jax.numpy as jnp

        rank, other = group.rank, 1 - group.rank
        for dtype in (jnp.bfloat16, jnp.float32, jnp.int32, jnp.complex64):
            values = [(np.arange(6) * 2 + each).astype(dtype) for each in range(2)]
            x, total = jnp.asarray(values[rank]), values[0] + values[1]
            for got, want in [
                (group.all_reduce(x), total),
                (group.all_reduce_async({"w": [x], "n": 1}).result()["w"][0], total),
                (group.broadcast(x, 1), values[1]),
            ]:
                assert isinstance(got, jax.Array)
                assert_same(np.asarray(got), want)
            assert_same(group.all_reduce(x, out=np.zeros(6, dtype)), total)
            assert_same(np.asarray(group.all_gather(x)), np.concatenate(values))
            assert_same(group.sendrecv(x, other, np.zeros(6, dtype), other), values[other])
            assert_same(np.asarray(x), values[rank])

        deleted = jnp.ones(3)
        deleted.delete()
        for call in [
            lambda: group.recv_any(x),
            lambda: group.all_reduce(x, out=jnp.zeros_like(x)),
            lambda: group.all_reduce(deleted),
            lambda: group.broadcast(jax.random.key(0)),
            lambda: jax.jit(group.all_reduce)(x),
        ]:
            with pytest.raises((TypeError, ValueError, RuntimeError)):
                call()
        scalar = group.all_reduce(jnp.float32(rank + 1), "mean")
        assert (scalar.shape, scalar.dtype, float(scalar)) == ((), jnp.float32, 1.5)

    gang(2, member)
