"""The calls other than all_reduce, against numpy."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.arrays import PLACEMENTS, assert_reduced, sample

CHUNK = (8 << 20) // 4  # in elements of int32

everywhere = pytest.mark.parametrize(
    ("n", "settings"),
    [(1, {}), *((3, settings) for settings in PLACEMENTS.values()), (6, {"hosts": "ababcc"})],
    ids=["alone", *PLACEMENTS, "three-hosts"],
)


def numbers(length, seed):
    return np.arange(seed * 1000, seed * 1000 + length, dtype=np.int32)


def large(group):
    """Several chunks, where the group is small enough for that to be quick."""
    return 2 * CHUNK + 77 if group.size <= 3 else 50_001


def assert_same(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert (got == want).all()


@everywhere
def test_broadcast(gang, n, settings):
    def member(group):
        for root in range(n):
            for length in (0, 5, large(group)):
                x = numbers(length, group.rank)
                x.flags.writeable = group.rank != root
                assert group.broadcast(x, root) is x
                assert_same(x, numbers(length, root))
        table = np.full((3, 2), group.rank)
        column, flag = group.broadcast([table[:, 1], np.array(group.rank == n - 1)], n - 1)
        assert table.tolist() == [[group.rank, n - 1]] * 3
        assert flag and column.base is table

    gang(n, member, **settings)


@everywhere
def test_all_gather(gang, n, settings):
    def member(group):
        for lengths in ([0] * n, [3] * n, [large(group), 0, 7, 1, 0, 2][:n]):
            got = group.all_gather(numbers(lengths[group.rank], group.rank))
            assert_same(got, np.concatenate([numbers(k, r) for r, k in enumerate(lengths)]))
        tables = [numbers(2 * (r + 1), r).reshape(2, -1).T for r in range(n)]
        assert_same(group.all_gather(tables[group.rank]), np.concatenate(tables))
        assert_same(group.all_gather(np.array(group.rank)), np.arange(n))
        assert group.all_gather(np.ones((2, 0))).shape == (2 * n, 0)

    gang(n, member, **settings)


@everywhere
def test_reduce_scatter(gang, n, settings):
    def member(group):
        for length in (0, 2, 4 * n + 1, 3 * CHUNK + 1 if n <= 3 else 50_001):
            x = numbers(length, group.rank)
            want = sum(numbers(length, rank) for rank in range(n))
            assert_same(group.reduce_scatter(x), np.array_split(want, n)[group.rank])
            assert_same(x, numbers(length, group.rank))
        for dtype, op in [("float16", "mean"), ("float64", "mean"), ("int8", "max"), ("?", "or")]:
            inputs = [sample(rank, (3, 11), np.dtype(dtype), op).T for rank in range(n)]
            got = group.reduce_scatter(inputs[group.rank], op)
            assert_reduced(got, [np.array_split(x, n)[group.rank] for x in inputs], op)

    gang(n, member, **settings)


@everywhere
def test_all_to_all(gang, n, settings):
    def member(group):
        for lengths in ([0], [4], [large(group), 0, 5, 1]):

            def parcel(source, to, lengths=lengths):
                return numbers(lengths[(source + 2 * to) % len(lengths)], source * n + to)

            got = group.all_to_all([parcel(group.rank, to) for to in range(n)])
            for source in range(n):
                assert_same(got[source], parcel(source, group.rank))
        rows = group.all_to_all([np.full((2, to), group.rank).T for to in range(n)])
        assert [x.tolist() for x in rows] == [[[r, r]] * group.rank for r in range(n)]

    gang(n, member, **settings)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_messages_arrive_in_order_while_other_threads_use_other_pairs(gang, placement):
    def member(group):
        lengths = [0, 3, large(group), 1]

        def send(to):
            for length in lengths:
                group.send(numbers(length, group.rank), to)

        def receive(source):
            for length in lengths:
                x = np.empty((length, 2), np.int32)[:, 0]
                assert group.recv(x, source) is x
                assert_same(x, numbers(length, source))

        peers = [rank for rank in range(3) if rank != group.rank]
        with ThreadPoolExecutor(4) as pool:
            work = [pool.submit(job, peer) for job in (send, receive) for peer in peers]
            assert group.all_reduce(np.array(1)) == 3
            for job in work:
                job.result()

    gang(3, member, **PLACEMENTS[placement])


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_subgroups_have_ranks_calls_and_epochs_of_their_own(gang, transport):
    def member(group):
        part = group.split(None if group.rank == 4 else group.rank % 2, key=-group.rank)
        if part is not None:
            for _ in range(1 + group.rank % 2):
                part.barrier()
            ranks = part.exchange(group.rank)
            assert (part.all_reduce(numbers(CHUNK + 5, group.rank))[0]) == 1000 * sum(ranks)
            assert part.broadcast(np.array(group.rank), 1) == ranks[1]
            assert part.task_infos()[part.rank].pid == os.getpid()
            assert part.split(part.rank).all_gather(np.array(group.rank)) == [group.rank]
            if part.rank == 0:
                part.send(np.array(group.rank), 1)
            else:
                assert part.recv(np.array(0), 0) == ranks[0]
            part.close()
        assert group.all_reduce(np.array(1)) == 5
        assert group.epoch == 0
        return part and (ranks, part.rank, part.local_rank, part.local_size, part.epoch)

    assert gang(5, member, hosts="aaabb", transport=transport) == [
        ([2, 0], 1, 1, 2, 1),
        ([3, 1], 1, 0, 1, 2),
        ([2, 0], 0, 0, 2, 1),
        ([3, 1], 0, 0, 1, 2),
        None,
    ]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_array_of_more_than_two_billion_elements(gang, transport):
    def member(group):
        x = np.full(2**31 + 1001, group.rank + 1, np.uint8)
        x[-1] = 100
        group.all_reduce(x)
        assert (x[:-1].min(), x[:-1].max(), x[-1]) == (3, 3, 200)
        x[-2:] = group.rank
        assert group.broadcast(x, 1)[-3:].tolist() == [3, 1, 1]

    gang(2, member, transport=transport)
