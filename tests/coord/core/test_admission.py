import pytest

from gangline_coord.core.machine import JOIN_WITHIN, KEEP_IDLE_GROUP
from gangline_coord.protocol import limits
from gangline_coord.protocol import messages as m
from tests.coord.scenario import Scenario, quiet, ranks, verdict

HERE = {"address": "127.0.0.1", "machine": "one/a"}
AWAY = {"address": "10.0.0.2", "machine": "two/b"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"size": 2}, "is full"),
        ({"size": 3, "spare": True}, "size=3, and the others in group 'g' have size=2"),
        ({"min_size": 1, "spare": True}, "min_size=1"),
        ({"size": 2, "spare": True, "rank": 0}, "claimed twice: pid 100 on a"),
        ({"size": 2, "spare": True, "job": "new"}, "in use by job 'old'"),
        ({"size": 0}, "at least 1"),
        ({"size": 2, "min_size": 3}, "`min_size` is 3"),
        ({"size": limits.MAX_MEMBERS + 1}, f"the limit is {limits.MAX_MEMBERS}"),
        ({"group": "x" * 257}, "`group` has 257 characters"),
        ({"group": "other", "size": 2, "rank": 2}, "rank 2 is not in group"),
    ],
)
def test_a_refusal_says_why_and_disturbs_nobody(s, settings, words):
    members = [s.join(size=2, rank=rank, job="old") for rank in range(2)]
    ranks(members)
    assert words in s.join(**{"job": "old"} | settings).take(m.Refused).message
    for member in members:
        member.arrive()
    assert [member.take(m.Release).spares for member in members] == [0, 0]


def test_too_much_info_and_too_little_liveness_are_refused(s):
    bulky = s.connect(info=bytes(limits.MAX_INFO + 1)).join(size=1)
    assert "`info`" in bulky.take(m.Refused).message
    assert "at least 0.5" in s.connect(liveness=0.1).take(m.Refused).message


def test_a_silent_joiner_loses_its_rank_to_a_replacement(s):
    sleeper = s.join(size=2, rank=0)
    sleeper.frozen = True
    s.wait(1.1)
    assert ranks([s.join(size=2, rank=0), s.join(size=2, rank=1)]) == [0, 1]
    assert "went to another" in sleeper.take(m.Refused).message


@pytest.mark.parametrize("order", [(HERE, AWAY), (AWAY, HERE)])
def test_a_loopback_address_is_refused_among_several_machines(s, order):
    members = [s.connect(**place).join(size=2) for place in order]
    message = members[order.index(HERE)].take(m.Refused).message
    assert all(word in message for word in ("127.0.0.1", "`advertise`", "`interface`"))
    mended = s.connect(address="10.0.0.1", machine="one/a").join(size=2)
    assert ranks([members[order.index(AWAY)], mended]) == [0, 1]


def test_a_coordinator_that_listens_beyond_loopback_allows_the_mix():
    s = Scenario(public=True)
    assert ranks([s.connect(**place).join(size=2) for place in (HERE, AWAY)]) == [0, 1]


def test_declared_hosts_of_one_machine_may_use_loopback_and_a_remote_spare_may_not_join(s):
    members = [s.connect(address="::1", machine=f"one/{host}").join(size=2) for host in "ab"]
    assert ranks(members) == [0, 1]
    assert "loopback" in s.connect(**AWAY).join(spare=True).take(m.Refused).message
    assert quiet(members)


def test_a_new_job_takes_over_the_name_of_one_that_has_failed(s):
    a, b = s.form(2, job="first")
    b.die()
    verdict([a])
    (new,) = s.form(1, job="second")
    assert (new.formed.generation, new.formed.resumed) == (0, False)
    assert "in use by job 'second'" in a.join().take(m.Refused).message
    assert [past.job for past in s.status().history] == ["first"]


@pytest.mark.parametrize(("job", "resumed"), [("same", True), (None, False)])
def test_only_a_job_id_ties_newcomers_to_a_group_that_died_out(s, job, resumed):
    s.form(1, job=job)[0].die()
    assert s.form(1, job=job)[0].formed.resumed is resumed


def test_a_final_barrier_finishes_the_job_for_spares_and_latecomers(s):
    (member,) = s.form(1, job="j")
    spare = s.join(job="j", spare=True)
    member.arrive(final=True)
    spare.take(m.Finished)
    member.leave({0: 1})
    s.join(job="j", spare=True).take(m.Finished)
    assert s.status().state == "finished"


def test_spares_are_finished_when_every_member_has_left(s):
    a, b = s.form(2)
    spare = s.join(spare=True)
    a.leave()
    assert quiet([spare])
    b.leave()
    spare.take(m.Finished)


def test_spares_are_finished_when_the_survivors_give_up(s):
    a, b = s.form(2)
    spare = s.join(spare=True)
    a.die()
    b.leave()
    spare.take(m.Finished)


@pytest.mark.parametrize("job", [None, "j"])
def test_a_program_may_join_again_while_its_peers_are_still_closing(s, job):
    old = s.form(2, job=job, spare=True)
    for member in old:
        member.arrive(final=True)
    new = []
    for member in old:
        member.leave({0: 1})
        new.append(s.connect(pid=member.task.pid).join(size=2, job=job, spare=True))
    assert ranks(new) == [0, 1]
    assert not new[0].formed.resumed


def test_a_new_run_may_start_while_the_last_is_still_closing(s):
    a, b = s.form(2)
    a.leave()
    early = s.join(size=2)
    b.leave()
    assert ranks([early, s.join(size=2)]) == [0, 1]


def test_groups_are_limited_and_unused_ones_make_room(s, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 2)
    first, _ = (s.form(1, group=name)[0] for name in "ab")
    assert "2 groups" in s.join(group="c", size=1).take(m.Refused).message
    first.leave()
    s.form(1, group="c")
    assert list(s.core.groups) == ["b", "c"]


def test_members_of_a_group_are_limited(s, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 2)
    s.form(2)
    assert "2 members, which is the limit" in s.join(spare=True).take(m.Refused).message


def test_an_unused_group_and_a_member_that_never_joins_are_forgotten(s):
    s.form(1)[0].leave()
    idler = s.connect()
    s.wait(JOIN_WITHIN + 1)
    assert idler.closed and "joined no group" in idler.take(m.Refused).message
    assert s.core.groups
    s.wait(KEEP_IDLE_GROUP)
    assert not s.core.groups and not s.core.members


def test_a_death_after_the_final_barrier_leaves_the_next_run_nothing_to_resume(s):
    a, b = s.form(2, job="j")
    a.arrive(final=True), b.arrive(final=True)
    a.leave({0: 1})
    b.die()
    assert not s.connect(pid=a.task.pid).join(size=1, job="j").take(m.Formed).resumed


@pytest.mark.parametrize("phase", ["forming", "running", "rejoining"])
def test_a_member_of_another_data_version_is_refused(s, phase):
    members = [s.join(size=2) for _ in range(1 if phase == "forming" else 2)]
    if phase == "rejoining":
        members[1].die()
    message = s.join(size=2, spare=True, data_version=2).take(m.Refused).message
    assert "version 2" in message and "install the same release" in message
    assert quiet([s.join(size=3, group="other", data_version=2)])


@pytest.mark.parametrize("jobs", [(None, None), ("j", "j"), ("j", "k")])
@pytest.mark.parametrize("end", ["leave", "die"])
def test_a_group_that_is_used_again_forgets_its_data_version(s, jobs, end):
    (old,) = s.form(1, job=jobs[0])
    getattr(old, end)()
    assert len(s.form(2, job=jobs[1], data_version=2)) == 2
