"""The state machine's surroundings: the time, its timers, and the effects that it asks for."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from ..protocol.messages import Message

Timer = int
NO_TIMER: Timer = -1


@dataclass(slots=True)
class Send:
    members: Sequence[int]
    message: Message


@dataclass(slots=True)
class Close:
    """Closes both connections of a member that has been forgotten, after what was sent to it."""

    member: int


@dataclass(slots=True)
class Note:
    """Something to log and to count."""

    event: str  # "formed", "refused", or how a generation ended
    group: str | None
    text: str


Effect = Send | Close | Note


class World:
    def __init__(self, random: Random, public: bool) -> None:
        self.random = random
        self.public = public  # the coordinator listens beyond loopback
        self.now = 0.0
        self.effects: list[Effect] = []
        self._timers = itertools.count()
        self._due: list[tuple[float, Timer]] = []
        self._actions: dict[Timer, Callable[[], None]] = {}

    def send(self, members: Sequence[int], message: Message) -> None:
        self.effects.append(Send(members, message))

    def note(self, event: str, group: str | None, text: str) -> None:
        self.effects.append(Note(event, group, text))

    def at(self, when: float, action: Callable[[], None]) -> Timer:
        timer = next(self._timers)
        self._actions[timer] = action
        heapq.heappush(self._due, (when, timer))
        return timer

    def cancel(self, *timers: Timer) -> None:
        for timer in timers:
            self._actions.pop(timer, None)
        # Most timers are long and get cancelled, so they must not pile up until they fall due.
        if len(self._due) > 2 * len(self._actions) + 64:
            self._due = [entry for entry in self._due if entry[1] in self._actions]
            heapq.heapify(self._due)

    def run_timers(self) -> None:
        while self._due and self._due[0][0] <= self.now:
            _, timer = heapq.heappop(self._due)
            if action := self._actions.pop(timer, None):
                action()
