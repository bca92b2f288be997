import pytest

from gangline_coord.protocol import limits
from gangline_coord.protocol import messages as m
from tests.coord.scenario import cause, quiet, verdict


def test_a_barrier_releases_all_when_the_last_arrives(s):
    a, b = s.form(2)
    a.arrive()
    assert quiet([a, b])
    b.arrive()
    assert a.take(m.Release) == b.take(m.Release) == m.Release(a.generation_id, 0, 1, spares=0)
    assert s.status().epoch == 1


def test_a_subgroups_exchange_gives_values_in_its_own_order(s):
    a, b, c = s.form(3)
    a.arrive(lane=9, members=[2, 0], value=b"a")
    c.arrive(lane=9, members=[2, 0], value=b"c")
    assert a.take(m.Release).values == c.take(m.Release).values == [b"c", b"a"]
    assert quiet([b]) and s.status().epoch == 0


def test_the_shortest_timeout_ends_the_wait_and_names_the_latecomer(s):
    a, _, c = members = s.form(3)
    a.arrive(timeout=100)
    c.arrive(timeout=2)
    s.wait(1.9)
    assert quiet(members)
    s.wait(0.2)
    ended = verdict(members)
    assert (ended.reason, ended.rank) == ("timeout", 1)
    assert ended.message.startswith("rank 1 (host a, pid 101) did not reach barrier(), call 1")


def test_a_long_wait_is_told_who_is_missing(s):
    a, b = s.form(2)
    a.arrive()
    s.wait(61)
    assert "for rank 1 (host a, pid 101)" in a.take(m.Waiting).message
    assert quiet([a, b])


@pytest.mark.parametrize(("call", "signature"), [(1, "barrier('b')"), (2, "barrier('a')")])
def test_other_names_or_numbers_are_a_mismatch(s, call, signature):
    a, b = s.form(2)
    a.arrive(1, "barrier('a')")
    b.arrive(call, signature)
    ended = verdict([a, b])
    assert ended.reason == "mismatch"
    assert f"{signature} as call {call}" in ended.message
    assert "barrier('a') as call 1" in ended.message


def test_an_arrival_from_an_ended_generation_is_ignored(s):
    a, b = s.form(2)
    old = a.generation_id
    a.join(), b.join()
    a.inbox.clear(), b.inbox.clear()
    a.send(m.Arrive(old, 0, 1, "barrier()", 10))
    b.arrive()
    assert quiet([a, b])


def test_an_exchange_past_the_limit_ends_with_advice(s, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXCHANGE", 5)
    members = s.form(2)
    for member in members:
        member.arrive(value=b"abc")
    assert "all_gather" in verdict(members).message


@pytest.mark.parametrize("members", [[0, 0], [1], [0, 5], []])
def test_a_member_that_breaks_the_protocol_is_expelled(s, members):
    a, b = s.form(2)
    a.arrive(lane=1, members=members)
    assert "distinct ranks" in a.take(m.Refused).message and a.closed
    assert cause([b]) == ("died", 0)


def test_passed_barriers_leave_no_timers_behind(s):
    members = s.form(2)
    for call in range(1, 1000):
        for member in members:
            member.arrive(call)
    assert len(s.core._context._due) < 100
