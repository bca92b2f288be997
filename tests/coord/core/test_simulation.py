"""Seeded runs of elastic jobs, with late messages, deaths, freezes, joins and restarts.

The members know only what a real one would. Each run ends with a calm spell, in which every job
must get going again, and then with everybody gone, when the coordinator must hold nothing.
"""

import itertools
import os
from collections import Counter, defaultdict, deque
from random import Random

import pytest

from gangline_coord.core import Close, Coordinator, Send
from gangline_coord.core.coordinator import FORGET
from gangline_coord.core.status import describe_all
from gangline_coord.protocol import messages as m
from tests.coord.scenario import check_invariants, task

SEEDS = int(os.environ.get("SIMULATION_SEEDS", 40))
STEP = 0.1
LIVENESS = 2.0
MAX_DELAY = 0.4  # well inside `liveness`, so that a late message is never a failure
JOBS = {"rigid": (3, 3), "elastic": (4, 2), "open": (None, 2)}  # size and min_size
EOF = None


class Link:
    """One direction of a connection: in order, and late by a random time."""

    def __init__(self, world):
        self.world, self.queue = world, deque()

    def put(self, message):
        delay = self.world.random.choice([0, 0, 0, MAX_DELAY * self.world.random.random()])
        self.queue.append((self.world.now + delay, message))

    def due(self):
        while self.queue and self.queue[0][0] <= self.world.now:
            yield self.queue.popleft()[1]


class Process:
    """Joins, exchanges its pid again and again, and rejoins after every failure."""

    def __init__(self, world, group):
        self.world, self.group = world, group
        self.task = task(next(world.ids), host=world.random.choice("abc"))
        self.formed = None
        self.state = "idle"
        self.frozen_until = self.busy_until = 0.0
        self.sins = set()  # the reasons for which it may rightly be blamed
        self.connect()

    def connect(self):
        world = self.world
        self.id = next(world.ids)
        self.control, self.pulse, self.inbox = Link(world), Link(world), Link(world)
        self.waited, self.state = self.state == "joining", "idle"
        world.connections[self.id] = self
        world.apply(world.core.connect(world.now, self.id, m.Hello(m.VERSION, LIVENESS)))

    def step(self):
        world = self.world
        if self.state == "gone" or world.now < self.frozen_until:
            return
        for message in self.inbox.due():
            self.handle(message)
        self.pulse.put(m.Beat(self.formed.generation_id if self.formed else 0, []))
        if world.now < self.busy_until:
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

    def end(self, sin, last_word=None):
        self.sins.add(sin)
        if last_word:
            self.control.put(last_word)
        self.control.put(EOF)
        self.state = "gone"


class World:
    def __init__(self, seed):
        self.random, self.ids, self.now = Random(seed), itertools.count(1), 0.0
        self.core, self.connections = Coordinator(self.random), {}
        self.seats = defaultdict(dict)  # generation id: {rank: process}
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
                assert self.seats[generation].setdefault(message.rank, process) is process
            case m.Release(generation_id=generation):
                seated = [self.seats[generation][rank] for rank in range(len(recipients))]
                assert self.live[seated[0].group] == generation
                assert recipients == seated
                assert self.arrivals.pop((generation, message.call)) == set(
                    self.seats[generation].values()
                )
                assert message.values == [str(process.task.pid).encode() for process in seated]
                self.releases[seated[0].group] += 1
            case m.Ended(generation_id=generation):
                seats = self.seats[generation]
                assert self.live.pop(seats[0].group) == generation
                assert message.reason in seats[message.rank].sins, message
                assert all(p in recipients or "left" in p.sins for p in seats.values())
                self.verdicts[generation] = message.reason

    def step(self):
        self.now += STEP
        self.random.shuffle(self.processes)
        for process in self.processes:
            process.step()
            for message in itertools.chain(process.pulse.due(), process.control.due()):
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
        seated = process and process.state == "working"
        if fault == "join" or not process:
            self.processes.append(Process(self, self.random.choice(list(JOBS))))
        elif fault == "die":
            process.end("died")
        elif fault == "leave" and seated:
            process.end("left", m.Leave(process.formed.generation_id, {0: process.call}))
        elif fault == "raise" and process.formed:
            process.sins.add("raised")
            process.control.put(m.Report(process.formed.generation_id, "raised", "raised"))
        elif fault == "resize" and seated:
            process.sins.add("resize")
            process.join()
        elif fault == "freeze":
            process.sins.add("unresponsive")
            process.frozen_until = self.now + self.random.uniform(0, 3 * LIVENESS)
        elif fault == "dawdle":
            process.busy_until = self.now + self.random.uniform(0, 5 * LIVENESS)
        elif fault == "restart" and self.random.random() < 0.3:
            self.core, self.connections, self.live = Coordinator(self.random), {}, {}
            self.processes = [process for process in self.processes if process.state != "gone"]
            for process in self.processes:
                process.connect()

    def run(self, seconds, faults_per_second=0):
        for _ in range(round(seconds / STEP)):
            if self.random.random() < faults_per_second * STEP:
                self.disturb()
            self.step()
        describe_all(self.core.groups.values(), self.now)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_jobs_recover_from_any_order_of_faults(seed):
    world = World(seed)
    world.run(20, faults_per_second=3)
    while not world.verdicts:  # restarts may have come so often that little else happened
        world.run(5, faults_per_second=3)

    world.run(1)
    for group, (_, min_size) in JOBS.items():
        alive = sum(p.group == group and p.state != "gone" for p in world.processes)
        world.processes += [Process(world, group) for _ in range(min_size - alive)]
    world.run(5 * LIVENESS + 5)
    world.releases.clear()
    world.run(2)
    assert world.releases.keys() == JOBS.keys()

    for process in world.processes:
        process.end("died")
    world.run(1)
    world.apply(world.core.tick(world.now + FORGET))
    assert not (world.core.members or world.core.groups or world.core._world._actions)
