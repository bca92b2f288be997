"""What a subgroup holds, when it lets go, and what its peers are told."""

import gc
import os
import resource
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from gangline import GroupAborted
from tests.support.arrays import assert_same, ramp
from tests.support.gang import hear


def holdings():
    mappings = Path("/proc/self/maps").read_text().count("memfd:gangline")
    return len(os.listdir("/proc/self/fd")), mappings, len(os.listdir("/proc/self/task"))


def use(group):
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    assert group.all_reduce(1) == group.size
    assert group.all_gather_async(np.array(group.rank)).result().tolist() == [*range(group.size)]
    got = group.sendrecv_async(ramp(group.rank), after, ramp(9), before).result()
    assert_same(got, ramp(before))


@pytest.mark.parametrize(
    ("size", "transport", "count"),
    [
        (2, "auto", 200),
        *(pytest.param(3, each, 750, marks=pytest.mark.slow) for each in ("auto", "tcp")),
    ],
)
def test_subgroups_that_are_closed_or_dropped_leave_nothing(gang, size, transport, count):
    def member(group):
        gc.disable()
        use(group)
        group.barrier()
        before, closed = holdings(), []
        for turn in range(count):
            part = group.split(0)
            use(part)
            if (turn + group.rank) % 2:
                part.close()
                closed.append(part)
        del part
        group.barrier()
        deadline = time.monotonic() + 5  # the kernel lists a thread a little past its join
        while holdings() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert holdings() == before
        group.barrier()

    gang(size, member, transport=transport)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_calls_that_are_pending_when_a_subgroup_closes_still_finish(gang, ending):
    def member(group):
        part, other = group.split(0), 1 - group.rank
        if group.rank == 1:
            group.sync()
        total = part.all_reduce_async(ramp(group.rank, 100_000))
        message = part.sendrecv_async(ramp(group.rank), other, ramp(9), other)
        if ending == "close":
            part.close()
        del part
        if group.rank == 0:
            group.sync()
        assert_same(total.result(), ramp(0, 100_000) + ramp(1, 100_000))
        assert_same(message.result(), ramp(other))
        group.barrier()

    gang(2, member)


def test_a_closed_subgroup_refuses_calls_and_its_parent_and_children_go_on(gang):
    def member(group):
        with group.split(0) as part:
            use(part)
            child = part.split(0)
        part.close()
        for call in (part.sync, part.sync_async, part.barrier, lambda: part.recv_any(ramp(0))):
            with pytest.raises(ValueError, match="closed"):
                call()
        use(child)
        use(group)

    gang(2, member)


NEEDS = {
    "all_reduce": lambda part: part.all_reduce(1),
    "recv": lambda part: part.recv(ramp(0), 1 - part.rank),
    "send": lambda part: part.send(np.zeros(4 << 20), 1 - part.rank),
}


@pytest.mark.parametrize("call", NEEDS)
def test_a_call_that_needs_a_member_who_has_closed_the_subgroup_names_it(gang, call):
    def member(group, closer, linked):
        part = group.split(0)
        if linked:
            use(part)
        if group.rank == closer:
            part.close()
        group.barrier()
        if group.rank == closer:
            hear()  # it is alive, and in no call
        NEEDS[call](part)

    cases = [(closer, linked) for closer in (0, 1) for linked in (False, True)]
    gangs = [gang.start(2, member, *case, liveness=600) for case in cases]
    errors = [
        members[1 - closer].outcome() for (closer, _), members in zip(cases, gangs, strict=True)
    ]
    for case, error in zip(cases, errors, strict=True):
        assert isinstance(error, GroupAborted) and error.reason == "mismatch", (case, error)
        assert f"rank {case[0]} has closed" in str(error), (case, error)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("leaver", [0, 1])
def test_closing_a_subgroup_and_leaving_fails_nobody_in_the_last_call(gang, transport, leaver):
    def member(group):
        part = group.split(0)
        if group.rank == leaver:
            part.send(ramp(1), 1 - leaver)
            part.broadcast(ramp(2, 1 << 20), leaver)
            return part.close()
        assert_same(part.broadcast(ramp(9, 1 << 20), leaver), ramp(2, 1 << 20))
        hear()
        assert_same(part.recv(ramp(9), leaver), ramp(1))

    members = gang.start(2, member, transport=transport)
    members[leaver].result()
    members[1 - leaver].tell()
    members[1 - leaver].result()


def limit_descriptors(spare):
    """Leaves this process room for exactly `spare` more descriptors."""
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 10
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.dup(2))
    for descriptor in taken[:spare]:
        os.close(descriptor)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("limited", [(0,), (1,), (0, 1)], ids=["dials", "accepts", "both"])
def test_running_out_of_descriptors_at_any_step_is_named_at_once(gang, transport, limited):
    def member(group, spare):
        group.barrier()
        if group.rank in limited:
            limit_descriptors(spare)
        parts = []
        while True:
            parts.append(part := group.split(0))
            part.recv(ramp(0), 0) if group.rank else part.send(ramp(0), 1)
            part.sync()

    for spare in range(6):
        errors = gang.outcomes(2, member, spare, transport=transport, liveness=600)
        for error in errors:
            assert isinstance(error, GroupAborted) and "ulimit -n" in str(error), (spare, errors)
