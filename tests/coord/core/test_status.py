from gangline_coord.core.status import describe_all
from gangline_coord.protocol import messages as m


def test_it_shows_who_waits_for_whom_and_for_how_long(s):
    a, b, c = s.form(3)
    s.join(spare=True)
    c.send(m.Usage({"0": 0.5, "1": float("nan")}))
    a.at(7, wants=[2], elapsed_ms=12_000), b.at(7, "device"), c.at(6, "done")
    status = s.status()
    (wait,) = status.waits
    assert (wait.call, wait.seconds, wait.waiting, wait.missing) == (7, 12, [0], [1, 2])
    assert [(row.state, row.call, row.holds_up) for row in status.members] == [
        ("in call", 7, False), ("on device", 7, True), ("working", 6, True), ("spare", 0, False),
    ]  # fmt: skip
    assert status.members[2].gpus == {"0": 0.5}


def test_a_barrier_shows_before_any_beat_tells_of_it(s):
    a, _ = s.form(2)
    a.arrive(1, "barrier('loaded')")
    s.wait(3)
    assert s.status().waits[0].message == (
        "rank 0 has been in barrier('loaded') for 3 s, waiting for rank 1 (host a, pid 101)"
    )
    assert s.status().members[0].signature == "barrier('loaded')"


def test_it_shows_why_a_group_has_not_formed_and_why_the_last_generation_ended(s):
    a, _, c = s.form(3)
    c.die()
    a.join()
    status = s.status()
    assert status.state == "forming"
    assert [(row.state, row.holds_up) for row in status.members] == [
        ("rejoining", True),
        ("rejoining", False),
    ]
    assert "rank 1 (host a, pid 101) of the last generation" in status.why
    assert [(p.reason, p.rank, p.host, p.pid) for p in status.history] == [("died", 2, "a", 102)]


def test_stuck_groups_come_first(s):
    s.form(1, group="done")[0].leave()
    s.form(1, group="fine")
    s.join(group="short", size=2)
    s.form(2, group="stuck")[0].arrive()
    s.wait(11)
    names = [group.name for group in describe_all(s.core.groups.values(), s.now)]
    assert names == ["stuck", "short", "fine", "done"]
