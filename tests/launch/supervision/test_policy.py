"""The launcher's decisions, with no process and no clock."""

import itertools
import random
import signal

import pytest

from gangline.launch._coordinator.group_view import Verdict
from gangline.launch._job.model import job_of_gang, job_of_roles
from gangline.launch._supervision.events import Broken, Exited, Interrupted
from gangline.launch._supervision.policy import Policy, backoff
from tests.launch.supervision.scene import Scene, role

RAISED = Verdict("raised", "rank 0 raised ValueError", rank=0)


def gang(n, restarts=0, min_size=None, spares=0):
    return Scene(job_of_gang(role(max_restarts=restarts), [(n, spares)], min_size))


def roles(**named):
    return Scene(job_of_roles(named))


def test_a_job_succeeds_when_its_last_task_does():
    scene = gang(2)
    assert scene.exit("1", 0) == []
    assert not scene.policy.over
    scene.exit("0", 0)
    assert scene.outcome() == (0, "")


def test_a_gang_restarts_only_once_all_of_it_has_stopped():
    scene = gang(3, restarts=1)
    assert scene.exit("1", 7) == ["stop 0", "stop 2"]
    assert scene.stopped("0") == []
    assert scene.stopped("2") == ["start 0 in 1", "start 1 in 1", "start 2 in 1"]
    scene.exit("2", -signal.SIGSEGV)
    scene.stopped("0", "1")
    status, text = scene.outcome()
    assert status == 139
    assert "attempt 0, at 0.0 s: rank 1 exited with status 7; restarting" in text
    assert text.endswith("first cause: rank 2 was killed by SIGSEGV\n")


def test_the_verdict_names_the_cause_though_a_bystander_exits_first():
    scene = gang(3)
    verdict = Verdict("raised", "rank 2 raised ValueError", "Traceback\nValueError: x", rank=2)
    assert scene.exit("0", 1, verdict=verdict) == ["stop 1", "stop 2 later"]
    scene.exit("1", 1)
    scene.exit("2", 5)
    status, text = scene.outcome()
    assert status == 5
    assert text.endswith("rank 2 exited with status 5\n  Traceback\n  ValueError: x\n")


def test_a_frozen_task_is_the_cause_but_its_sigterm_is_not_the_status():
    scene = gang(2)
    scene.exit("0", 1, verdict=Verdict("unresponsive", "rank 1 went silent", rank=1))
    scene.stopped("1")
    assert scene.outcome() == (1, "gangline: the job failed; first cause: rank 1 went silent\n")


def test_back_off_doubles_up_to_a_limit_and_resets_after_a_long_run():
    assert [backoff(k, ran=1) for k in (0, 1, 2, 10, 10**6)] == [0.1, 0.2, 0.4, 5, 5]
    assert backoff(10, ran=3600) == 0.1
    assert backoff(10, ran=1, longest=0) == 0


def test_an_elastic_gang_replaces_then_shrinks_then_fails():
    scene = gang(3, restarts=1, min_size=2)
    assert scene.exit("1", -9, at=0) == ["replace 1 in 0"]
    assert scene.exit("2", -9, at=100) == []
    assert scene.exit("1", 4, at=200) == ["stop 0"]
    scene.stopped("0")
    assert scene.outcome()[0] == 4


def test_losing_every_holder_restarts_the_whole_gang_and_says_so():
    scene = gang(2, restarts=1, min_size=1)
    assert scene.exit("0", -9) == ["replace 0 in 0"]
    assert scene.exit("1", -9) == ["stop 0"]  # that replacement never got the state
    assert scene.stopped("0") == ["start 0 in 1", "start 1 in 1"]
    scene.exit("0", 0)
    scene.exit("1", 0)
    assert "no process that held the state is left; restarting the whole" in scene.outcome()[1]


@pytest.mark.parametrize("min_size", [1, 3, 4])
@pytest.mark.parametrize("restarts", [1, 2, 3, 4])
def test_members_that_die_together_cost_one_restart(restarts, min_size):
    policy = Policy(job_of_gang(role(max_restarts=restarts), [(4, 0)], min_size))
    policy.begin("job")
    for label in list(policy.orders().starts):
        policy.handle(Exited(label, -9))
    for label in list(policy.orders().stops):
        policy.handle(Exited(label, -15, stopped=True))
    assert [start.attempt for start in policy.orders().starts.values()] == [1] * 4
    assert list(policy.state.restarts.values()) == [1]
    assert policy.state.failures[-1].state_lost


def test_spares_alone_do_not_carry_a_job_on():
    scene = gang(1, min_size=1, spares=1)
    assert scene.exit("0", -9) == ["stop spare-0"]
    scene.stopped("spare-0")
    assert scene.outcome()[0] == 137


def test_a_spare_that_became_a_member_holds_the_state():
    scene = gang(2, min_size=1, spares=1)
    scene.exit("0", -9)
    scene.see("1", "spare-0")
    assert scene.exit("1", -9) == []
    scene.exit("spare-0", 0)
    assert scene.outcome()[0] == 0


def test_spares_left_over_at_the_end_are_stopped():
    scene = gang(1, min_size=1, spares=1)
    assert scene.exit("0", 0) == ["stop spare-0"]
    scene.stopped("spare-0")
    assert scene.outcome() == (0, "")


def test_a_spare_not_known_to_be_idle_may_finish_its_work():
    scene = gang(2, min_size=1, spares=1)
    scene.exit("0", -9)
    scene.see("1", "spare-0")
    assert scene.exit("1", 0) == []


@pytest.mark.parametrize("verdict", [RAISED, None])
@pytest.mark.parametrize("order", list(itertools.permutations(["0", "1", "spare-0"])))
def test_a_dismissed_spare_does_not_cost_the_gang_its_restarts(order, verdict):
    scene = gang(2, restarts=3, min_size=2, spares=1)
    actions = []
    for name in order:
        actions += scene.exit(name, 0 if name == "spare-0" else 1, verdict=verdict)
    actions += scene.stopped(next(name for name in order if name != "spare-0"))  # its replacement
    assert actions[-3:] == ["start 0 in 1", "start 1 in 1", "start spare-0 in 1"]
    assert scene.policy.state.failures[-1].restarts == 1


@pytest.mark.parametrize("order", ["01", "10"])
def test_a_late_task_that_is_sent_away_does_not_turn_a_failure_into_success(order):
    scene = gang(2, min_size=1)
    for name in order:
        scene.exit(name, {"0": 7, "1": 0}[name], verdict=RAISED)
    status, text = scene.outcome()
    assert status == 7
    assert text.endswith("first cause: rank 0 exited with status 7\n")


def test_the_gang_restarts_when_its_supposed_last_holder_is_sent_away():
    scene = gang(2, restarts=1, min_size=1)
    assert scene.exit("0", 1, verdict=RAISED) == ["replace 0 in 0"]
    assert scene.exit("1", 0, verdict=RAISED) == ["stop 0"]
    assert scene.stopped("0") == ["start 0 in 1", "start 1 in 1"]


@pytest.mark.parametrize(("finished", "status"), [(False, 1), (True, 0)])
def test_after_a_failed_generation_only_a_finished_job_succeeds(finished, status):
    scene = gang(1, min_size=1)
    scene.exit("0", 0, verdict=RAISED, job_finished=finished)
    assert scene.outcome()[0] == status
    assert ("job unfinished: rank 0 raised ValueError" in scene.outcome()[1]) != finished


def test_a_failure_after_the_work_has_finished_is_not_hidden_by_a_replacement():
    scene = gang(2, restarts=3, min_size=1)
    assert scene.exit("0", 1, job_finished=True) == ["stop 1"]


@pytest.mark.parametrize("status", [0, 3])
def test_a_dominant_role_ends_the_job_with_its_outcome(status):
    scene = roles(chief=role(dominant=True), ps=role(restart="always"))
    assert scene.exit("chief-0", status) == ["stop ps-0"]
    scene.stopped("ps-0")
    assert scene.outcome()[0] == status


def test_a_dominant_role_ends_when_all_its_replicas_have():
    scene = roles(worker=role(dominant=True, replicas=2), ps=role())
    assert scene.exit("worker-0", 0) == []
    assert scene.exit("worker-1", 0) == ["stop ps-0"]


def test_a_failed_role_that_may_not_restart_fails_the_job():
    scene = roles(chief=role(dominant=True), ps=role())
    assert scene.exit("ps-0", 2) == ["stop chief-0"]
    scene.exit("chief-0", 0, stopped=True)
    assert scene.outcome()[0] == 2


def test_the_role_at_fault_decides_whether_a_shared_group_restarts():
    worker = role(restart="on-failure", group="chief")
    scene = roles(chief=role(dominant=True), worker=worker, board=role())
    assert scene.exit("chief-0", 1, verdict=Verdict("died", "", rank=1)) == ["stop worker-0 later"]
    assert scene.exit("worker-0", -9) == ["start chief-0 in 1", "start worker-0 in 1"]


def test_a_dominant_role_may_leave_the_group_and_take_its_time():
    scene = roles(chief=role(dominant=True), worker=role(group="chief"))
    assert scene.exit("worker-0", 1, verdict=Verdict("left", "", rank=0)) == []
    scene.exit("chief-0", 0)
    assert scene.outcome()[0] == 0


def test_always_restarts_after_success_too_up_to_its_limit():
    scene = roles(board=role(restart="always", max_restarts=1))
    assert scene.exit("board-0", 0) == ["start board-0 in 1"]
    assert scene.exit("board-0", 0) == []
    assert scene.outcome()[0] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_passed_on_and_nothing_restarts(number):
    scene = gang(2, restarts=5)
    scene.tell(Interrupted(number))
    assert [stop.signal for stop in scene.policy.orders().stops.values()] == [number, number]
    assert scene.exit("0", 1) + scene.exit("1", 1) == []
    assert scene.outcome()[0] == 128 + number


@pytest.mark.parametrize("order", ["01", "10"])
def test_a_failure_that_the_others_finished_without_is_overlooked_in_any_order(order):
    scene = gang(2, restarts=3, min_size=1)
    scene.see("0", finishers=["0"])
    for name in order:
        assert scene.exit(name, {"0": 0, "1": 9}[name], job_finished=True) == []
    status, text = scene.outcome()
    assert status == 0
    assert "rank 1 exited with status 9; the others have finished the job without it" in text


def test_a_member_that_finished_the_job_and_then_fails_is_not_overlooked():
    scene = gang(2, restarts=3, min_size=1)
    scene.see("0", "1", finishers=["0", "1"])
    assert scene.exit("1", 9, job_finished=True) == ["stop 0"]


def test_an_old_view_does_not_take_the_state_from_a_member():
    scene = gang(1, min_size=1, spares=1)
    scene.see("0", "spare-0", generation=5)
    scene.see("0", spares=["spare-0"], generation=4)
    assert scene.exit("0", -9) == []


@pytest.mark.parametrize("seed", range(200))
def test_any_order_of_exits_ends_the_job_and_never_starts_a_task_twice(seed):
    rng = random.Random(seed)
    if seed % 2:
        job = job_of_gang(role(max_restarts=3), [(3, rng.randrange(2))], rng.choice([None, 1, 3]))
    else:
        kinds = [rng.choice(["never", "on-failure", "always"]) for _ in range(3)]
        job = job_of_roles(
            {
                name: role(
                    replicas=2,
                    restart=kind,
                    max_restarts=0 if kind == "never" else 2,
                    dominant=kind != "always" and rng.random() < 0.3,
                    group=rng.choice([None, "shared"]),
                )
                for name, kind in zip("abc", kinds, strict=True)
            }
        )
    policy, ended = Policy(job), []
    policy.begin("job")
    for _ in range(200):
        running = policy.orders().starts
        assert len({start.task for start in running.values()}) == len(running)
        attempts = {(start.task.group, start.attempt) for start in running.values()}
        assert len(attempts) == len(dict(attempts))
        assert policy.over == (not running)
        if policy.over:
            return
        was_ending = policy.state.ending
        if rng.random() < 0.02:
            policy.handle(Broken("trouble"))
        elif ended and rng.random() < 0.1:
            policy.handle(rng.choice(ended))  # for the second time
            assert policy.orders().starts == running
        else:
            verdict = rng.choice([None, Verdict(rng.choice(["died", "left"]), "", rank=0)])
            status = rng.choice([0, 0, 1, -9])
            ended.append(Exited(rng.choice(list(running)), status, verdict=verdict))
            policy.handle(ended[-1])
        assert not was_ending or policy.orders().starts.keys() <= running.keys()
    pytest.fail("the job never ended")
