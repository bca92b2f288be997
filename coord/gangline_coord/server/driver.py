"""Drives the state machine: gives it events and the time, and carries out its effects."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from random import SystemRandom

from ..core import Close, Effect, Note, Probe, Send, StateMachine
from ..protocol import codec, probing
from ..protocol.messages import PROBE, Contacts, FromMember, Hello, Message, Roster, Welcome
from .sender import Sender, frame

TICK = 0.05  # seconds

_log = logging.getLogger("gangline.coordinator")


class Clock:
    """Counts the seconds for which the server has been able to hear its members.

    Between two ticks of the event loop it advances by at most `2 * TICK`. So it stands still while
    the process is stopped or overloaded, and that time is not held against members as silence.
    """

    def __init__(self) -> None:
        self._at_tick = 0.0
        self._ticked = time.monotonic()

    def now(self) -> float:
        return self._at_tick + min(time.monotonic() - self._ticked, 2 * TICK)

    def tick(self) -> float:
        self._at_tick, self._ticked = self.now(), time.monotonic()
        return self._at_tick


@dataclass(slots=True)
class Connections:
    """The two connections of one member. `key` ties the second to the first."""

    member: int
    key: str
    control: Sender
    probing: bool  # as its Hello said
    heartbeat: Sender | None = None
    opened: int = 0  # how many heartbeat connections it has opened
    current: int = 0  # the number of `heartbeat` among those

    def move_to(self, number: int, heartbeat: Sender) -> bool:
        """Makes a heartbeat connection the current one, unless a later one has been that."""
        if number > self.current:
            if self.heartbeat:
                self.heartbeat.close()
            self.current, self.heartbeat = number, heartbeat
        return number == self.current


class Driver:
    """Owns the state machine, its clock, and the connections to which its effects go."""

    def __init__(self, public: bool, *, embedded: bool = False, traces_all: bool = False) -> None:
        self.machine = StateMachine(
            SystemRandom(), public, embedded=embedded, traces_all=traces_all
        )
        self.id = secrets.token_hex(8)
        self.public = public
        self.clock = Clock()
        self.events = Counter[str]()
        self._ids = itertools.count()
        self._connections: dict[int, Connections] = {}
        self._by_key: dict[str, Connections] = {}
        self._last_fetched: tuple[Message, bytes] | None = None

    async def run_clock(self) -> None:
        """Runs the state machine's timers, until it is cancelled."""
        while True:
            await asyncio.sleep(TICK)
            try:
                effects = self.machine.tick(self.clock.tick())
            except Exception:  # a bug in one group's timer must not stop those of the others
                _log.exception("a timer failed")
                effects = self.machine.effects
            self.apply(effects)

    async def keep_alive(self) -> None:
        """Keeps proxies from closing the connections of quiet members, until it is cancelled."""
        while True:
            await asyncio.sleep(probing.STEP)
            for connections in self._connections.values():
                if connections.probing:
                    connections.control.keep_alive()
                    if connections.heartbeat:
                        connections.heartbeat.keep_alive()

    def stop(self) -> None:
        """Forgets everything, so that closing the connections blames no member."""
        self.machine = StateMachine(SystemRandom())
        self._connections.clear()

    def welcome(self, control: Sender, hello: Hello) -> int:
        """Registers a new member, answers its Hello, and returns its id."""
        member = next(self._ids)
        connections = Connections(member, secrets.token_hex(16), control, hello.probing)
        self._connections[member] = self._by_key[connections.key] = connections
        self.apply(self.machine.connect(self.clock.now(), member, hello))
        traces_all = self.machine.timeline.traces_all
        welcome = Welcome(connections.key, self.public, traces_all, hello.probing)
        control.write(frame(codec.encode(welcome)))
        return member

    def claim_heartbeat(self, key: str) -> Connections | None:
        """Finds the member that a new heartbeat connection belongs to, and counts it."""
        connections = self._by_key.get(key)
        if connections is None or (connections.opened and not connections.probing):
            return None
        connections.opened += 1
        return connections

    def receive(self, member: int, message: FromMember) -> None:
        """Handles a message from a member's control connection."""
        self.apply(self.machine.receive(self.clock.now(), member, message))

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send(members, message):
                    data = self._frame(message)
                    for member in members:
                        if connections := self._connections.get(member):
                            connections.control.write(data)
                case Probe(members):
                    for member in members:
                        if (connections := self._connections.get(member)) and connections.heartbeat:
                            connections.heartbeat.write(frame(PROBE))
                case Close(member):
                    connections = self._connections.pop(member)
                    self._by_key.pop(connections.key, None)
                    connections.control.close()
                    if connections.heartbeat:
                        connections.heartbeat.close()
                case Note():
                    self.record(effect)

    def record(self, note: Note) -> None:
        self.events[note.event] += 1
        routine = note.event in ("formed", "closed", "resize")
        fields = {"event": note.event, "group": note.group}
        _log.log(logging.INFO if routine else logging.WARNING, "%s", note.text, extra=fields)

    def _frame(self, message: Message) -> bytes:
        """Encodes a message. Every member fetches the same long list, so the last one is kept."""
        if not isinstance(message, Roster | Contacts):
            return frame(codec.encode(message))
        if self._last_fetched is None or self._last_fetched[0] is not message:
            self._last_fetched = message, frame(codec.encode(message))
        return self._last_fetched[1]
