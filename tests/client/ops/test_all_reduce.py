"""all_reduce against numpy, in real processes."""

import array
import hashlib
import time
from functools import reduce

import ml_dtypes
import numpy as np
import pytest

from tests.support.arrays import (
    DTYPES,
    OPERATORS,
    PLACEMENTS,
    assert_reduced,
    operators_for,
    sample,
)
from tests.support.marks import slow

CHUNK = 8 << 20


def check_random_calls(group, seed, calls):
    rng = np.random.default_rng(seed)
    for call in range(calls):
        dtype = DTYPES[rng.integers(len(DTYPES))]
        op = rng.choice(operators_for(dtype)).item()
        longest = rng.choice([4, 40, 400])
        shape = tuple(rng.integers(0, longest, rng.integers(0, 5 if longest < 10 else 3)))
        inputs = [sample((seed, call, rank), shape, dtype, op) for rank in range(group.size)]
        x = inputs[group.rank].copy(order="CF"[group.rank % 2])
        assert group.all_reduce(x, op) is x
        assert_reduced(x, inputs, op)
        assert len(set(group.exchange(hashlib.sha1(x.tobytes()).digest()))) == 1


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 7, *slow(6, 8, 9)])
def test_random_calls_agree_with_numpy_and_across_members(gang, n, transport):
    gang(n, check_random_calls, n, 40, transport=transport)


@pytest.mark.parametrize("hosts", ["aabb", "abab", "aaab", "abbccc"])
def test_hosts_of_any_size_give_the_same_answers(gang, hosts):
    gang(len(hosts), check_random_calls, 7, 40, hosts=hosts)


@pytest.mark.parametrize("length", [13, 70_001])
def test_every_operator_on_every_dtype_is_numpys_to_the_bit(gang, length):
    def member(group):
        for dtype in DTYPES:
            for op in operators_for(dtype):
                if op == "mean" or (op == "prod" and dtype.kind == "c"):
                    continue  # numpy has no such ufunc, and may fuse a complex product
                raw = np.random.default_rng(1).bytes(2 * length * dtype.itemsize)
                both = np.frombuffer(raw, dtype).reshape(2, length)  # with NaNs and subnormals
                both = both.view(np.uint8) > 127 if dtype.kind == "b" else both
                with np.errstate(all="ignore"):
                    want = OPERATORS[op](*both)
                    got = group.all_reduce(both[group.rank].copy(), op)
                    assert ((got == want) | ((got != got) & (want != want))).all(), (op, dtype)

    gang(2, member)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_arrays_of_several_chunks(gang, placement):
    def member(group):
        for length in (CHUNK // 4, CHUNK // 4 + 1, 3 * CHUNK // 4 + 12345):
            x = np.arange(length, dtype=np.int32) + group.rank
            group.all_reduce(x)
            assert (x == np.arange(length, dtype=np.int32) * 3 + 3).all()

    gang(3, member, **PLACEMENTS[placement])


def test_views_leave_their_neighbours_untouched(gang):
    def member(group):
        table = np.arange(12.0).reshape(3, 4)
        group.all_reduce(table[::-1, 1])
        swapped = np.arange(3, dtype=">i4")
        unaligned = np.frombuffer(bytearray(1 + 8 * 9000), np.float64, offset=1)
        unaligned[:] = 1
        assert (group.all_reduce(unaligned) == 2).all()
        return table, group.all_reduce(swapped)

    for table, swapped in gang(2, member):
        assert (table == np.arange(12.0).reshape(3, 4) * [1, 2, 1, 1]).all()
        assert swapped.tolist() == [0, 2, 4]


@pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="its DLPack arrays are read-only"
)
def test_buffers_and_dlpack_objects_are_reduced_in_place(gang):
    class Foreign:
        def __init__(self):
            self.data = np.ones(3)
            self.__dlpack__ = self.data.__dlpack__
            self.__dlpack_device__ = self.data.__dlpack_device__

    def member(group):
        return group.all_reduce(array.array("i", [1, 2])), group.all_reduce(Foreign()).data

    for numbers, foreign in gang(2, member):
        assert numbers.tolist() == [2, 4]
        assert foreign.tolist() == [2, 2, 2]


@pytest.mark.parametrize("length", [5, 100_000])
def test_out_takes_the_result_and_the_input_is_untouched(gang, length):
    def member(group):
        x = np.full(length, 1.5)
        x.flags.writeable = False
        for out in (np.empty(length), np.empty((length, 2))[:, 0]):
            assert group.all_reduce(x, out=out) is out
            assert (out == 3).all()
        assert (x == 1.5).all()
        y = x.copy()
        assert (group.all_reduce(y, out=y[:]) == 3).all()

    gang(2, member)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_list_is_one_call_whatever_its_arrays(gang, placement):
    def member(group):
        lengths = [3, 0, 1000, CHUNK // 4 + 7, 1, CHUNK // 2, 5]
        xs = [np.arange(n, dtype=np.int32) + group.rank for n in lengths]
        if group.rank == 1:  # members need not agree on the layout
            xs[2] = np.repeat(xs[2], 2)[::2]
        assert group.all_reduce(xs) is xs
        assert all((x == np.arange(len(x)) * 3 + 3).all() for x in xs)
        table = np.ones((4, 2))
        mixed = [table[:, 0], np.ones(2, np.int8), table[:, 1], np.ones((), np.float16)]
        assert all((x == 3).all() for x in group.all_reduce(mixed))
        assert group.all_reduce([]) == []

    gang(3, member, **PLACEMENTS[placement])


@pytest.mark.parametrize(("n", "hosts"), [(4, None), (5, "aaabc"), (5, "abcde")])
def test_a_half_precision_mean_neither_overflows_nor_vanishes(gang, n, hosts):
    def member(group):
        for dtype, large in [(np.float16, 60000), (ml_dtypes.bfloat16, 3e38)]:
            values = np.array([large, ml_dtypes.finfo(dtype).smallest_subnormal, np.inf], dtype)
            for repeats in (1, 50_000):
                x = np.tile(values, repeats)
                assert (group.all_reduce(x.copy(), "mean") == x).all()

    gang(n, member, hosts=hosts)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_random_delays_never_change_a_bit(gang, placement):
    def member(group):
        delays = np.random.default_rng(group.rank)
        digests = set()
        for _ in range(50):
            xs = [sample(group.rank, (n,), np.dtype("float32"), "sum") for n in (100, 100_000)]
            time.sleep(delays.uniform(0, 0.002))
            digests.add(hashlib.sha1(b"".join(group.all_reduce(x).tobytes() for x in xs)).digest())
        return digests

    assert len(reduce(set.union, gang(3, member, **PLACEMENTS[placement]))) == 1


@pytest.mark.parametrize("hosts", ["ab", "abc", "aabc"])
def test_compression_stays_within_its_bound_with_the_same_bits_everywhere(gang, hosts):
    def member(group):
        shape, dtype = (CHUNK // 4 + 999,), np.dtype("float32")
        inputs = [sample(rank, shape, dtype, "sum") for rank in range(group.size)]
        x = group.all_reduce(inputs[group.rank].copy(), compress="bf16")
        error = np.abs(x - np.sum(inputs, axis=0))
        assert error.max() > 1e-4
        assert (error <= len(set(hosts)) * 2**-8 * np.abs(inputs).sum(axis=0)).all()
        return hashlib.sha1(x.tobytes()).digest()

    assert len(set(gang(len(hosts), member, hosts=hosts))) == 1


def test_a_group_too_large_to_be_told_its_peers_fetches_them(gang):
    def threads(address, name):
        from concurrent.futures import ThreadPoolExecutor

        import gangline

        def member(_):
            with gangline.join(address, group=name, size=65, transport="tcp") as group:
                return group.all_reduce(np.array(group.rank)).item()

        with ThreadPoolExecutor(13) as pool:
            return list(pool.map(member, range(13)))

    name = gang.name()
    for process in [gang.spawn(threads, gang.address, name) for _ in range(5)]:
        assert process.result() == [sum(range(65))] * 13
