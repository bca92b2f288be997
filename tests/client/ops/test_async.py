"""all_reduce_async and the asyncio API."""

import asyncio
import ctypes
import queue
import threading
import time
import weakref

import numpy as np
import pytest

import gangline
from gangline import CallMismatch, GroupAborted
from tests.support.arrays import PLACEMENTS
from tests.support.gang import hear, reserved_port, tell, verdict


def start_async(gang, n, body):
    settings = {"address": gang.address, "group": gang.name(), "size": n}

    async def member(rank):
        async with gangline.aio.join(rank=rank, **settings) as group:
            return await body(group)

    return [gang.spawn(lambda rank=rank: asyncio.run(member(rank))) for rank in range(n)]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_background_and_blocking_calls_keep_their_order(gang, placement):
    def member(group):
        ways = np.random.default_rng(group.rank)  # members need not agree on how they wait
        x, futures = np.ones(20_000), []
        for _ in range(30):
            way = ways.integers(4)
            options = {"timeout": 60} if way % 2 else {}
            if way < 3:
                futures.append(group.all_reduce_async(x, **options))
            else:
                group.all_reduce(x, **options)
        assert not futures[-1].cancel()
        group.barrier()
        assert (x == 3.0**30).all()
        assert all(future.result() is x for future in futures)

    gang(3, member, **PLACEMENTS[placement])


def test_background_calls_go_on_while_their_member_holds_the_gil(gang):
    def member(group):
        xs = [np.ones(1 << 18) for _ in range(3)]
        if group.rank == 0:
            for x in xs:
                group.all_reduce_async(x)
            ctypes.PyDLL(None).sleep(600)
        hear()
        return [group.all_reduce(x)[-1] for x in xs]

    holder, other = gang.start(2, member)
    gang.await_state("in call", holder)
    other.tell()
    assert other.result() == [2, 2, 2]


def test_every_queued_call_fails_with_the_first_cause(gang):
    def member(group):
        futures = [group.all_reduce_async(np.ones(n)) for n in (1, 2 + group.rank, 3)]
        futures.append(group.all_reduce_async(np.ones(3), timeout=60))
        errors = [future.exception() for future in futures[1:]]
        assert all(isinstance(error, CallMismatch) for error in errors)
        return {str(error) for error in errors}

    assert len(set.union(*gang(2, member))) == 1


def test_a_call_keeps_its_array_alive_and_then_lets_go(gang):
    def member(group):
        x, freed = np.ones(1 << 18), threading.Event()
        weakref.finalize(x, freed.set)
        if group.rank == 1:
            hear()
        group.all_reduce_async(x)
        del x
        if group.rank == 0:
            tell(freed.is_set())
        freed.wait()

    first, second = gang.start(2, member)
    assert first.hear() is False
    second.tell()
    first.result(), second.result()


def test_a_callback_that_makes_a_call_holds_up_no_queued_call(gang):
    def member(group):
        if group.rank == 1:
            hear()
            return [group.all_reduce(np.array(n)).item() for n in (1, 2, 3)]
        third = np.array(3)
        first = group.all_reduce_async(np.array(1))
        second = group.all_reduce_async(np.array(2))
        first.add_done_callback(lambda _: group.all_reduce(third))
        tell()
        return [first.result().item(), second.result().item(), third.item()]

    caller, other = gang.start(2, member)
    caller.hear()
    other.tell()
    assert caller.result() == other.result() == [2, 4, 6]


def test_a_callback_can_wait_for_another_future(gang):
    def member(group):
        if group.rank == 1:
            hear()
            return [group.all_reduce(n) for n in (1, 2, 3)]
        totals = queue.SimpleQueue()
        first, second = group.all_reduce_async(1), group.all_reduce_async(2)

        def chain(done):
            totals.put([done.result(), group.all_reduce_async(3).result(), second.result()])

        first.add_done_callback(chain)
        tell()
        return sorted(totals.get())

    caller, other = gang.start(2, member)
    caller.hear()
    other.tell()
    assert caller.result() == other.result() == [2, 4, 6]


def test_every_call_can_be_awaited_and_runs_in_the_order_started(gang):
    async def member(group):
        rank, other = group.rank, 1 - group.rank
        results = await asyncio.gather(
            group.recv(np.zeros(1, int), other),
            group.all_reduce(np.array([rank + 1])),
            group.broadcast(np.array([rank]), 1),
            group.all_gather(np.array([rank])),
            group.reduce_scatter(np.array([1, 2])),
            group.all_to_all([np.array(rank)] * 2),
            group.exchange(rank),
            group.barrier(),
            group.send(np.array([rank]), other),
        )
        wanted = [[other], [3], [1], [0, 1], [2 + 2 * rank], [[0], [1]], [0, 1], None, None]
        assert [np.array(result).tolist() for result in results] == wanted
        part = await group.split(rank)
        assert [task.rank for task in await part.task_infos()] == await part.exchange(0)
        await group.barrier()
        group = await group.rejoin()
        await group.barrier()
        await group.close()
        return group.generation, threading.active_count()

    assert [each.result() for each in start_async(gang, 2, member)] == [(1, 1)] * 2


def test_the_rooted_calls_and_tagged_messages_can_be_awaited(gang):
    async def member(group):
        rank, other, x = group.rank, 1 - group.rank, np.array([group.rank + 1, 10])
        anyones, outs = np.zeros(2, int), [np.zeros(2, int) for _ in range(2)]
        results = await asyncio.gather(
            group.recv_any(anyones, tag=2),
            group.recv(np.zeros(2, int), other, tag=1),
            group.reduce(x, "max", 1, out=outs[0], timeout=60),
            group.gather(x, 1),
            group.scatter([x, -x], 1, out=outs[1]),
            group.all_reduce({"n": rank + 1}),
            group.sendrecv(3 * x, other, np.zeros(2, int), other, tag=3),
            group.sync(),
            group.send(x, other, tag=1),
            group.send(2 * x, other, tag=2),
        )
        assert results[4] is outs[1] and (rank == 0 or results[2] is outs[0])
        return [np.array(result).tolist() for result in [anyones, *results[:7]]]

    assert [each.result() for each in start_async(gang, 2, member)] == [
        [[4, 20], 1, [2, 10], None, None, [2, 10], {"n": 3}, [6, 30]],
        [[2, 20], 0, [1, 10], [2, 10], [1, 10, 2, 10], [-2, -10], {"n": 3}, [3, 30]],
    ]


@pytest.mark.parametrize("call", ["all_reduce", "exchange", "recv_any"])
def test_cancelling_a_call_aborts_the_generation(gang, call):
    async def member(group):
        if group.rank == 0:
            with pytest.raises(TimeoutError):  # which also shows that the loop keeps running
                await asyncio.wait_for(getattr(group, call)(np.ones(3)), 0.05)
        await group.recv(np.ones(1), 1 - group.rank)

    assert "cancelled" in str(verdict(start_async(gang, 2, member), "aborted", 0))


def test_an_exception_in_async_with_is_the_cause(gang):
    async def member(group):
        if group.rank == 1:
            raise ZeroDivisionError
        await group.barrier()

    assert "ZeroDivisionError" in verdict(start_async(gang, 2, member)[:1], "raised", 1).detail


async def test_members_can_share_one_loop(gang):
    name = gang.name()
    groups = await asyncio.gather(
        *(gangline.aio.join(gang.address, group=name, size=3) for _ in range(3))
    )
    sums = await asyncio.gather(*(group.all_reduce(np.array(group.rank)) for group in groups))
    await asyncio.gather(*(group.close() for group in groups))
    assert sums == [3, 3, 3]
    with pytest.raises(GroupAborted, match="closed"):
        await groups[0].barrier()


@pytest.mark.parametrize("reachable", [True, False])
def test_a_cancelled_join_leaves_nothing_behind(gang, reachable):
    async def member(address, name):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gangline.aio.join(address, group=name, size=2), 0.2)
        return threading.active_count()

    with reserved_port() as port:
        args = (gang.address if reachable else f"127.0.0.1:{port}", gang.name())
        assert gang.spawn(lambda: asyncio.run(member(*args))).result() == 1


def test_the_blocking_api_works_inside_a_running_loop_twice_over(gang):
    async def cell(address, name):
        sums = []
        for _ in range(2):
            with gangline.join(address, group=name, size=2) as group:
                sums.append(group.all_reduce(np.array(1)).item())
                time.sleep(0.05 * group.rank)  # so that one joins again before the other has left
        return sums

    args = (gang.address, gang.name())
    members = [gang.spawn(lambda: asyncio.run(cell(*args))) for _ in range(2)]
    assert [each.result() for each in members] == [[2, 2]] * 2
