"""`elastic.run` in a group that the caller has already, as a task on Spark has."""

import os
import signal

import pytest

import gangline
from gangline.elastic import State


def counting(group, state):
    first = state["step"]
    while state["step"] < 5:
        state["total"] += group.all_reduce(state["step"] * (group.rank + 1))
        state["step"] += 1
        state.commit()
    return first, state["total"]


def test_the_state_is_rank_0s_and_the_group_goes_on_afterwards(gang):
    def task(group):
        runs = [
            gangline.elastic.run(counting, State(step=0, total=100 * group.rank + run), group)
            for run in range(2)
        ]
        return runs, group.all_reduce(1)

    assert gang(2, task) == 2 * [([(0, 30), (0, 31)], 2)]


def test_a_survivor_saves_its_last_commit_and_raises_and_a_new_gang_resumes(gang, tmp_path):
    def dying(group, state):
        state["step"] = 3
        state.commit()
        group.barrier()
        if group.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        group.barrier()

    def task(group, train):
        return gangline.elastic.run(train, State(step=0, total=0), group, checkpoint=tmp_path)

    _, survivor = gang.start(2, task, dying)
    error = survivor.outcome()
    assert (type(error), error.rank, error.reason) == (gangline.GroupAborted, 0, "died")
    assert gang(2, task, counting) == 2 * [(3, 21)]


def test_settings_and_subgroups_are_refused_and_the_group_stays_usable():
    with gangline.join() as group:
        state = State(step=0, total=0)
        with pytest.raises(ValueError, match="formed already, so it takes no min_size, grow"):
            gangline.elastic.run(counting, state, group, min_size=1, grow=True)
        with pytest.raises(ValueError, match="needs a whole, current group"):
            gangline.elastic.run(counting, state, group.split(0))
        assert gangline.elastic.run(counting, state, group) == (0, 10)
