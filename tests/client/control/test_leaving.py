"""abort, rejoin and close."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gangline
from gangline import GroupAborted, GroupFinished, JoinError
from tests.support.arrays import PLACEMENTS
from tests.support.gang import hear, tell, verdict

CALLS = {
    "all_reduce": lambda group: group.all_reduce(np.ones(3)),
    "barrier": lambda group: group.barrier(),
    "recv": lambda group: group.recv(np.ones(3), 0),
    "send": lambda group: group.send(np.zeros(64 << 20, np.uint8), 0),
}


def test_abort_reaches_every_member_with_its_message(gang):
    def member(group):
        if group.rank == 1:
            group.abort("loss is NaN")
        group.all_reduce(np.ones(3))

    assert "loss is NaN" in str(verdict(gang.start(3, member), "aborted", 1))


@pytest.mark.parametrize("call", CALLS)
def test_a_member_with_fewer_batches_is_named_with_its_last_call(gang, call):
    def member(group):
        for _ in range(7):
            group.all_reduce(np.ones(3))
        if group.rank != 0:
            CALLS[call](group)

    leaver, *others = gang.start(3, member, liveness=600)
    assert "after call 7" in str(verdict(others, "left", 0))
    leaver.result()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_closing_after_the_last_call_fails_nobody_who_is_still_in_it(gang, placement):
    def member(rank, settings, names):
        for turn, name in enumerate(names):
            with gangline.join(group=name, size=3, rank=rank, **settings) as group:
                x = np.full(1 << 19, rank)
                got = group.broadcast(x, turn % 3) if turn % 2 else group.all_reduce(x)
            assert (got == (turn % 3 if turn % 2 else 3)).all()

    settings = {"address": gang.address, **PLACEMENTS[placement]}
    hosts = settings.pop("hosts", "aaa")
    names = [gang.name() for _ in range(12)]
    for each in [gang.spawn(member, r, settings | {"host": hosts[r]}, names) for r in range(3)]:
        each.result()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_the_others_go_on_without_members_that_they_do_not_need(gang, transport):
    def member(group):
        part = group.split(group.rank // 2)
        part.all_reduce(np.ones(3))
        if group.rank == 0:
            group.send(np.array(42), 2)
        if group.rank < 2:
            return
        hear()
        part.barrier()
        last_word = group.recv(np.array(0), 0) if group.rank == 2 else np.array(0)
        return part.all_reduce(last_word).item()

    members = gang.start(4, member, transport=transport)
    assert [each.result() for each in members[:2]] == [None, None]
    for each in members[2:]:
        each.tell()
    assert [each.result() for each in members[2:]] == [42, 42]


def test_rejoin_gives_a_new_generation_and_the_old_one_stays_dead(gang):
    def member(group):
        group.barrier()
        part = group.split(0)
        if group.rank:
            with pytest.raises(GroupAborted) as caught:
                while True:
                    group.all_reduce(np.ones(3))
            assert (caught.value.reason, caught.value.rank) == ("resize", 0)
        else:
            group.all_reduce(np.ones(3))
        new = group.rejoin()
        assert (new.generation, new.rank, new.epoch) == (1, group.rank, 0)
        for old in (group, part):
            with pytest.raises(GroupAborted) as caught:
                old.barrier()
            assert caught.value.generation == 0
            with pytest.raises(JoinError, match="rejoin"):
                old.rejoin()
        group.abort("this concerns only the old generation")
        return new.all_reduce(np.array(1)).item()

    assert gang(3, member) == [3, 3, 3]


def test_a_spare_takes_the_place_of_a_member_that_died(gang):
    def member(group):
        part = group.split(group.rank)
        tell()
        hear()
        part.barrier()
        assert (part.spares, group.spares) == (2, 0)
        group.barrier()
        tell(group.spares)
        with pytest.raises(GroupAborted):
            hear() if group.rank == 0 else group.barrier()
        return group.rejoin().exchange("survivor")

    def spare(name):
        with gangline.join(address, group=name, spare=True) as group:
            return group.exchange("spare")

    address, name = gang.address, gang.name()
    doomed, survivor = gang.start(2, member, group=name)
    doomed.hear(), survivor.hear()
    first = gang.spawn(spare, name)
    gang.await_state("spare", first)
    second = gang.spawn(spare, name)
    gang.await_state("spare", second)
    doomed.tell(), survivor.tell()
    assert doomed.hear() == survivor.hear() == 2
    doomed.signal(signal.SIGKILL)
    assert first.result() == survivor.result() == ["spare", "survivor"]
    assert isinstance(second.outcome(), GroupFinished)


def test_a_spare_is_dismissed_when_the_members_give_up(gang):
    def member(group):
        hear()
        group.abort()
        group.barrier()

    address, name = gang.address, gang.name()
    members = gang.start(2, member, group=name)
    gang.await_state("working", *members)
    spare = gang.spawn(lambda: gangline.join(address, group=name, spare=True))
    gang.await_state("spare", spare)
    for each in members:
        each.tell()
    assert isinstance(spare.outcome(), GroupFinished)


def test_close_from_other_threads_ends_every_call_that_waits(gang):
    def member(group):
        if group.rank == 1:
            return hear()
        queued = [group.all_reduce_async(np.ones(3), timeout=t) for t in (None, 60, None)]
        with ThreadPoolExecutor(5) as pool:
            queued += [pool.submit(group.barrier), pool.submit(group.recv, np.ones(1), 1)]
            tell()
            hear()
            closers = [pool.submit(group.close) for _ in range(3)]
        assert [closer.result() for closer in closers] == [None] * 3
        queued.append(group.all_reduce_async(np.ones(3)))
        assert [call.exception().reason for call in queued] == ["left"] * 6
        with pytest.raises(JoinError, match="closed"):
            group.rejoin()
        assert threading.active_count() == 1

    closer, _ = gang.start(2, member)
    closer.hear()
    gang.await_state("in call", closer)
    closer.tell()
    closer.result()


def test_close_ends_a_rejoin_that_waits(gang):
    def member(group):
        if group.rank == 1:
            return hear()
        with ThreadPoolExecutor(1) as pool:
            rejoining = pool.submit(group.rejoin)
            hear()
            with pytest.raises(JoinError, match="rejoining already"):
                group.rejoin()
            group.close()
        return rejoining.exception()

    closer, _ = gang.start(2, member)
    gang.await_state("rejoining", closer)
    closer.tell()
    assert "closed while it was joining" in str(closer.outcome())
