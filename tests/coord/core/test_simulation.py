"""Seeded runs of elastic jobs, with late messages, deaths, freezes, joins and restarts.

The members know only what a real one would. Each run ends with a period without faults, in which
every job must get going again. Then everybody goes, and the coordinator must hold nothing.
"""

import itertools
import os
from collections import Counter, defaultdict, deque
from random import Random

import pytest

from gangline_coord.core import Close, Send, StateMachine
from gangline_coord.core.machine import KEEP_IDLE_GROUP
from gangline_coord.core.status import describe_all
from gangline_coord.protocol import messages as m
from tests.coord.scenario import check_invariants, task
from tests.support.marks import slow

SEEDS = range(int(os.environ.get("SIMULATION_SEEDS", 3)))
STEP = 0.1
LIVENESS = 2.0
MAX_DELAY = 0.4  # well inside `liveness`, so that a late message is never a failure
JOBS = {"rigid": (3, 3), "elastic": (4, 2), "open": (None, 2)}  # size and min_size
EOF = None


class Link:
    """One direction of a connection: in order, and late by a random time."""

    def __init__(self, simulation):
        self.simulation, self.queue = simulation, deque()

    def put(self, message):
        delay = self.simulation.random.choice(
            [0, 0, 0, MAX_DELAY * self.simulation.random.random()]
        )
        self.queue.append((self.simulation.now + delay, message))

    def due(self):
        while self.queue and self.queue[0][0] <= self.simulation.now:
            yield self.queue.popleft()[1]


class Process:
    """Joins, exchanges its pid again and again, and rejoins after every failure."""

    def __init__(self, simulation, group):
        self.simulation, self.group = simulation, group
        self.task = task(next(simulation.ids), host=simulation.random.choice("abc"))
        self.formed = None
        self.state = "idle"
        self.frozen_until = self.busy_until = 0.0
        self.faults = set()  # the reasons for which it may rightly be blamed
        self.connect()

    def connect(self):
        simulation = self.simulation
        self.id = next(simulation.ids)
        self.control, self.heartbeat, self.inbox = (
            Link(simulation),
            Link(simulation),
            Link(simulation),
        )
        self.waited, self.state = self.state == "joining", "idle"
        simulation.connections[self.id] = self
        simulation.apply(
            simulation.core.connect(simulation.now, self.id, m.Hello(m.VERSION, LIVENESS))
        )

    def step(self):
        simulation = self.simulation
        if self.state == "gone" or simulation.now < self.frozen_until:
            return
        for message in self.inbox.due():
            self.handle(message)
        self.heartbeat.put(m.Beat(self.formed.generation_id if self.formed else 0, []))
        if simulation.now < self.busy_until:
            return
        if self.state == "idle":
            self.join()
        elif self.state == "working":
            self.state, self.call = "waiting", self.call + 1
            value = str(self.task.pid).encode()
            self.control.put(m.Arrive(self.formed.generation_id, 0, self.call, "x", 1000, value))

    def join(self):
        size, min_size = JOBS[self.group]
        last = self.formed
        history = last and {
            "generation": last.generation + 1,
            "previous_rank": last.rank,
            "previous_size": last.size,
        }
        settings = {"size": size, "min_size": min_size, "spare": True, "waited": self.waited}
        self.control.put(m.Join(self.group, self.task, 8, "job", **settings, **history or {}))
        self.state = "joining"

    def handle(self, message):
        match message:
            case m.Formed():
                assert self.state == "joining"
                assert not self.formed or message.generation > self.formed.generation
                self.formed, self.state, self.call = message, "working", 0
            case m.Release():
                assert (message.generation_id, message.call) == (
                    self.formed.generation_id,
                    self.call,
                )
                self.state = "working" if self.state == "waiting" else self.state
            case m.Ended():
                assert message.generation_id == self.formed.generation_id
                self.state = "idle" if self.state != "joining" else self.state
            case m.Refused():
                assert message.message.startswith("no place in group"), message
                self.state = "idle"
            case m.Finished():
                self.end("left", m.Leave(0, {}))

    def end(self, fault, last_message=None):
        self.faults.add(fault)
        if last_message:
            self.control.put(last_message)
        self.control.put(EOF)
        self.state = "gone"


class Simulation:
    def __init__(self, seed):
        self.random, self.ids, self.now = Random(seed), itertools.count(1), 0.0
        self.core, self.connections = StateMachine(self.random), {}
        self.ranks = defaultdict(dict)  # generation id: {rank: process}
        self.live = {}  # group: generation id
        self.arrivals, self.verdicts, self.releases = defaultdict(set), {}, Counter()
        self.processes = [Process(self, group) for group in JOBS for _ in range(4)]

    def apply(self, effects):
        for effect in effects:
            if isinstance(effect, Send):
                recipients = [self.connections[member] for member in effect.members]
                self.check(effect.message, recipients)
                for process in recipients:
                    process.inbox.put(effect.message)
            elif isinstance(effect, Close):
                assert self.connections.pop(effect.member).state == "gone"
            elif effect.event == "closed":
                del self.live[effect.group]
        check_invariants(self.core)

    def check(self, message, recipients):
        """Holds what the coordinator says against what has really happened."""
        match message:
            case m.Formed(generation_id=generation):
                (process,) = recipients
                size, min_size = JOBS[process.group]
                assert min_size <= message.size <= (size or message.size)
                assert self.live.setdefault(process.group, generation) == generation
                assert self.ranks[generation].setdefault(message.rank, process) is process
            case m.Release(generation_id=generation):
                placed = [self.ranks[generation][rank] for rank in range(len(recipients))]
                assert self.live[placed[0].group] == generation
                assert recipients == placed
                assert self.arrivals.pop((generation, message.call)) == set(
                    self.ranks[generation].values()
                )
                assert message.values == [str(process.task.pid).encode() for process in placed]
                self.releases[placed[0].group] += 1
            case m.Ended(generation_id=generation):
                ranks = self.ranks[generation]
                assert self.live.pop(ranks[0].group) == generation
                assert message.reason in ranks[message.rank].faults, message
                assert all(p in recipients or "left" in p.faults for p in ranks.values())
                self.verdicts[generation] = message.reason

    def step(self):
        self.now += STEP
        self.random.shuffle(self.processes)
        for process in self.processes:
            process.step()
            for message in itertools.chain(process.heartbeat.due(), process.control.due()):
                if isinstance(message, m.Arrive):
                    self.arrivals[message.generation_id, message.call].add(process)
                if message is EOF:
                    self.apply(self.core.disconnect(self.now, process.id))
                else:
                    self.apply(self.core.receive(self.now, process.id, message))
        self.processes = [process for process in self.processes if process.id in self.connections]
        self.apply(self.core.tick(self.now))

    def disturb(self):
        fault = self.random.choice(
            ["die", "leave", "raise", "resize", "freeze", "dawdle", "join", "join", "restart"]
        )
        alive = [p for p in self.processes if p.state != "gone" and p.frozen_until < self.now]
        process = self.random.choice(alive) if alive else None
        placed = process and process.state == "working"
        if fault == "join" or not process:
            self.processes.append(Process(self, self.random.choice(list(JOBS))))
        elif fault == "die":
            process.end("died")
        elif fault == "leave" and placed:
            process.end("left", m.Leave(process.formed.generation_id, {0: process.call}))
        elif fault == "raise" and process.formed:
            process.faults.add("raised")
            process.control.put(m.Report(process.formed.generation_id, "raised", "raised"))
        elif fault == "resize" and placed:
            process.faults.add("resize")
            process.join()
        elif fault == "freeze":
            process.faults.add("unresponsive")
            process.frozen_until = self.now + self.random.uniform(0, 3 * LIVENESS)
        elif fault == "dawdle":
            process.busy_until = self.now + self.random.uniform(0, 5 * LIVENESS)
        elif fault == "restart" and self.random.random() < 0.3:
            self.core, self.connections, self.live = StateMachine(self.random), {}, {}
            self.processes = [process for process in self.processes if process.state != "gone"]
            for process in self.processes:
                process.connect()

    def run(self, seconds, faults_per_second=0):
        for _ in range(round(seconds / STEP)):
            if self.random.random() < faults_per_second * STEP:
                self.disturb()
            self.step()
        describe_all(self.core.groups.values(), self.now)


@pytest.mark.background
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [*SEEDS, *slow(*range(len(SEEDS), 40))])
def test_jobs_recover_from_any_order_of_faults(seed):
    simulation = Simulation(seed)
    simulation.run(20, faults_per_second=3)
    while not simulation.verdicts:  # restarts may have come so often that little else happened
        simulation.run(5, faults_per_second=3)

    simulation.run(1)
    for group, (_, min_size) in JOBS.items():
        alive = sum(p.group == group and p.state != "gone" for p in simulation.processes)
        simulation.processes += [Process(simulation, group) for _ in range(min_size - alive)]
    simulation.run(5 * LIVENESS + 5)
    simulation.releases.clear()
    simulation.run(2)
    assert simulation.releases.keys() == JOBS.keys()

    for process in simulation.processes:
        process.end("died")
    simulation.run(1)
    simulation.apply(simulation.core.tick(simulation.now + KEEP_IDLE_GROUP))
    assert not (
        simulation.core.members or simulation.core.groups or simulation.core._context._actions
    )
