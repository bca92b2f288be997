import pytest

from gangline_coord.protocol import messages as m
from gangline_coord.protocol.messages import Flow
from tests.coord.scenario import cause, quiet, verdict


def test_digests_are_compared_and_signatures_shown(s):
    a, b, c = members = s.form(3)
    a.at(4, digest=1, signature="all_gather(float32[2])")
    b.at(4, digest=1, signature="all_gather(float32[3])")
    c.at(3, digest=9)
    c.at(4, "done", digest=0)  # a bad argument used the number up
    assert quiet(members)
    c.at(4, digest=2, signature="broadcast(int8[1])")
    ended = verdict(members)
    assert (ended.reason, ended.rank) == ("mismatch", None)
    assert "broadcast(int8[1]) as call 4" in ended.message and "all_gather" in ended.message


@pytest.mark.parametrize("order", [1, -1])
def test_a_barrier_against_a_collective_is_a_mismatch(s, order):
    a, b = s.form(2)
    for step in (lambda: a.arrive(2), lambda: b.at(2))[::order]:
        step()
    message = verdict([a, b]).message
    assert "barrier() as call 2" in message and "all_reduce(x) as call 2" in message


def test_a_reported_mismatch_is_used_as_it_is(s):
    members = s.form(2)
    members[0].report("mismatch", "these calls differ", peer=1)
    assert verdict(members).message == "these calls differ"


@pytest.mark.parametrize("reason", ["died", "unresponsive", "raised", "link"])
def test_a_broken_link_is_blamed_only_when_its_peer_is_well(s, reason):
    a, b = s.form(2)
    a.report("link", "Connection reset", peer=1)
    b.beat()
    assert quiet([a])
    b.frozen = reason == "unresponsive"
    {"died": b.die, "raised": lambda: b.report("raised")}.get(reason, lambda: None)()
    s.wait(1.1)
    assert cause([a]) == (reason, 1)


def test_a_timeout_names_the_latecomer_by_fresh_positions(s):
    a, b, _ = members = s.form(3)
    a.at(1)
    a.report("timeout", "timed out after 2 s", call=1)
    s.wait(0.1)
    b.at(1)
    s.wait(0.3)
    ended = verdict(members)
    assert (ended.reason, ended.rank) == ("timeout", 2)
    assert ended.message.endswith("did not reach call 1; rank 0 timed out after 2 s")


@pytest.mark.parametrize(("state", "rank"), [("device", 1), ("running", None)])
def test_a_timeout_with_no_latecomer_names_a_wait_for_a_device(s, state, rank):
    a, b, _ = members = s.form(3)
    a.at(1, lane=5), b.at(1, state, lane=5)
    a.report("timeout", lane=5, call=1, members=[0, 1])
    s.wait(0.4)
    assert cause(members) == ("timeout", rank)


def test_a_long_collective_is_told_who_is_missing_once_a_minute(s):
    a, b = s.form(2)
    a.at(1, wants=[1], elapsed_ms=60_000)
    s.wait(90)
    assert "for rank 1 (host a, pid 101)" in a.take(m.Waiting).message
    assert quiet([a, b])


def test_bytes_that_never_arrive_are_a_dead_link(s):
    a, b = s.form(2)
    a.at(1, "done", flows=[Flow(1, 100, 0, 0)])
    b.at(1, flows=[Flow(0, 0, 40, 1)])
    s.wait(0.9)
    assert quiet([a, b])
    s.wait(0.3)
    ended = verdict([a, b])
    assert ended.reason == "link" and "pid 100" in ended.message and "pid 101" in ended.message


def test_the_end_with_more_dead_links_is_blamed(s):
    a, b, c = members = s.form(3)
    c.at(1, flows=[Flow(0, 0, 0, 1), Flow(1, 0, 0, 1)])
    a.at(1, flows=[Flow(2, 9, 0, 0)]), b.at(1, flows=[Flow(2, 9, 0, 0)])
    s.wait(1.3)
    assert cause(members) == ("link", 2)


@pytest.mark.parametrize("cut_off", [0, 1])
def test_after_an_outage_of_either_end_a_link_has_time_to_resend(s, cut_off):
    a, b = members = s.form(2)
    a.at(1, flows=[Flow(1, 100, 0, 2)])
    b.at(1, flows=[Flow(0, 0, 40, 1)])
    members[cut_off].frozen = True
    s.wait(0.8)
    members[cut_off].frozen = False
    s.wait(0.9)
    assert quiet(members)
    s.wait(0.3)
    assert verdict(members).reason == "link"


def test_a_slow_link_is_not_dead(s):
    a, b = s.form(2)
    a.at(1, flows=[Flow(1, 100, 0, 2)])
    for received in range(10):
        b.at(1, flows=[Flow(0, 0, received, 1)])
        s.wait(0.8)
    assert quiet([a, b])


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_end_is_unresponsive_and_not_a_dead_link(s, frozen):
    a, b = members = s.form(2)
    a.at(1, flows=[Flow(1, 100, 0, 2)])
    b.at(1, flows=[Flow(0, 0, 40, 1)])
    s.wait(0.3)
    members[frozen].frozen = True
    s.wait(1.2)
    assert cause(members) == ("unresponsive", frozen)


def test_two_members_that_each_receive_first_are_a_cycle(s):
    a, b, _ = members = s.form(3)
    a.at(1, lane=10, signature="recv(src=1)", wants=[1])
    b.at(1, lane=11, signature="recv(src=0)", wants=[0])
    s.wait(0.9)
    assert quiet(members)
    s.wait(0.5)
    ended = verdict(members)
    assert ended.reason == "mismatch"
    assert "pid 100) waits for rank 1 in recv(src=1)" in ended.message
    assert "pid 101) waits for rank 0 in recv(src=0)" in ended.message


def test_a_cycle_may_pass_through_a_barrier_that_also_has_a_latecomer(s):
    a, b, _ = members = s.form(3)
    a.arrive(1), a.at(1, digest=0)
    b.at(1, lane=4, wants=[0])
    s.wait(1.5)
    assert cause(members) == ("mismatch", None)


def test_barriers_of_two_communicators_in_opposite_orders_are_a_cycle(s):
    members = s.form(2)
    for lane, member in enumerate(members, 1):
        member.arrive(lane=lane, members=[0, 1])
        member.at(1, lane=lane, digest=0)
    s.wait(1.5)
    assert cause(members) == ("mismatch", None)


NO_CYCLE = {
    "a latecomer": lambda a, b, c: (a.at(1, wants=[1]), b.at(1, wants=[2])),
    "a device": lambda a, b, c: (a.at(1, wants=[1]), b.at(1, "device", wants=[0])),
    "another way out": lambda a, b, c: (a.at(1, wants=[1, 2]), b.at(1, wants=[0])),
    "a free thread": lambda a, b, c: (
        a.at(1, lane=1, wants=[1]),
        b.at(1, lane=2, wants=[0], blocking=False),
    ),
}


@pytest.mark.parametrize("case", NO_CYCLE)
def test_a_wait_that_can_still_end_is_no_cycle(s, case):
    members = s.form(3)
    NO_CYCLE[case](*members)
    s.wait(5)
    assert quiet(members)


def test_between_a_survivor_and_a_newcomer_the_newcomer_is_blamed_for_their_link(s):
    old, doomed = s.form(2)
    new = s.join(spare=True)
    doomed.die()
    verdict([old])
    old.join().take(m.Formed), new.take(m.Formed)
    new.report("link", peer=0)
    s.wait(0.2)
    assert cause([old, new]) == ("link", 1)
