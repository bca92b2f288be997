"""Elastic members whose `train` does what the test tells it, one order at a time."""

import signal
from typing import NamedTuple

import cloudpickle
import numpy as np

from gangline import elastic
from gangline.elastic import _snapshot
from tests.support.gang import hear, tell


class Entry(NamedTuple):
    rank: int
    size: int
    step: int


class Job:
    def __init__(self, gang):
        self.gang, self.name = gang, gang.name()

    def start(self, size, **settings):
        """Returns the members in rank order, each inside `train` and one step on."""
        self.settings = {"address": self.gang.address, "group": self.name, "job": "j", "size": size}
        self.settings |= settings
        members = [self.add(rank=rank) for rank in range(size)]
        assert entries(members) == [(rank, size, 0) for rank in range(size)]
        do(members, step)
        return members

    def add(self, main=None, **settings):
        return self.gang.spawn(main or puppet, self.settings | settings)

    def add_spare(self, main=None):
        spare = self.add(main)
        self.gang.await_state("spare", spare)
        return spare


def puppet(settings):
    state = elastic.State(step=0, total=np.zeros(1000))
    return elastic.run(_obey, state, **settings), state["total"][0]


def puppet_that_stalls_in_transfer(settings):
    """The first time that it is sent a state, it takes the header and waits for the test.

    It never enters the next broadcast, which could then finish on the others without the root.
    """
    broadcast = _snapshot._broadcast_bytes

    def stall(group, data, root):
        _snapshot._broadcast_bytes = broadcast
        broadcast(group, data, root)
        tell("stalled")
        hear()
        group.recv(np.empty(1), root)  # raises, once the test has ended the generation

    _snapshot._broadcast_bytes = stall
    return puppet(settings)


def _obey(group, state):
    assert (state["total"] == state["step"]).all()
    tell(Entry(group.rank, group.size, state["step"]))
    while order := cloudpickle.loads(hear()):
        tell(order(group, state))
    return state["step"]


def step(group, state):
    state["step"] += 1
    state["total"] += group.all_reduce(np.ones(1000), op="mean")
    state.commit()


def step_alone(group, state):
    """Commits a step here alone, as when an all-reduce returns here and fails on the others."""
    state["step"] += 1
    state["total"] += 1
    state.commit()


def meet(group, state):
    """Makes a call that must fail in an ended generation, where a step might still finish."""
    group.barrier()


def order(members, what):
    for member in members:
        member.tell(cloudpickle.dumps(what))


def do(members, what):
    order(members, what)
    return [member.hear() for member in members]


def entries(members):
    return [member.hear() for member in members]


def kill(*members):
    for member in members:
        member.signal(signal.SIGKILL)


def finish(members):
    """Returns the number of steps, which all must agree on."""
    order(members, None)
    [(steps, total)] = {member.result() for member in members}
    assert total == steps
    return steps
