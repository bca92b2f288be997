"""How long the driver waits for slots, and what it does when they do not come.

Spark cannot say whether more executors are coming, so every wait here ends once nothing has changed
for a while. A cluster of fixed size is counted before the stage is submitted. Any other grows only
for tasks that are pending, so there the stage is submitted first, and the tasks that come wait for
the rest in their slots. Each such submission is a *round*, which ends by this table:

    the cluster               while some tasks have come, and no more do
    has slots for all         Other jobs hold the rest, and one may be a gang that waits for ours.
                              Free the slots soon, at a random time, and submit again.
    has too few               Wait for executors. Then take `min_size` or more, or else give up.
    cannot be counted         It may be either, so wait as for executors, but for a random time,
    (Spark Connect)           and give up only after several rounds.

While no task has come, the job holds nothing, and earlier stages or other jobs may be running. It
then waits for as long as any Spark job does, unless the cluster has no executor at all.
"""

import logging
import random
import time

from gangline.spark._cluster import Cluster

_log = logging.getLogger("gangline.spark")

_EXECUTOR_START = 60.0  # seconds allowed for a new executor
_LOST_MACHINE = 120.0  # seconds more, for which a cluster manager may place one on a lost machine
_SHORTEST_HOLD = 2.0  # seconds that a round's first task waits for the next
_LONGEST_HOLD = 300.0
_UNCOUNTED_ROUNDS = 3
_POLL = 0.1  # seconds between counts of the slots, while some are missing


class Stopwatch:
    """Measures for how long a value has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = time.monotonic()

    def unchanged_for(self, value: object) -> float:
        if value != self._value:
            self._value, self._since = value, time.monotonic()
        return time.monotonic() - self._since


class Slots:
    """Finds room for a job that needs from `least` to `most` tasks at once."""

    def __init__(self, cluster: Cluster, least: int, most: int, timeout: float) -> None:
        self._cluster = cluster
        self._least, self._most, self._timeout = least, most, timeout
        self._lost_machine = False
        self._rounds = 0  # of this attempt, that have ended with too few tasks
        self._chance = 1.0  # stretches this round's waits, so that two gangs' do not end together

    def first_size(self, *, rerun: bool, lost_machine: bool = False) -> int:
        """Returns how many tasks an attempt starts with. Raises `ValueError` if too few can."""
        self._lost_machine, self._rounds, self._chance = lost_machine, 0, _draw()
        if not self._cluster.fixed:
            return self._most
        stopwatch = Stopwatch()
        while (slots := self._cluster.count_slots() or 0) < self._most and not self._cluster.local:
            if stopwatch.unchanged_for(slots) >= self._timeout_at(slots, after_loss=rerun):
                break
            time.sleep(_POLL)
        if slots < self._least:
            raise ValueError(
                f"{self._least} tasks must run at once, but Spark has slots for {slots}; ask for "
                "fewer, lower min_size, add executors, or raise slot_timeout if they are starting"
            )
        return min(slots, self._most)

    def are_gone(self, size: int, stopwatch: Stopwatch) -> bool:
        """Whether a barrier stage has lost slots that it needs, and would wait for ever."""
        slots = self._cluster.count_slots() or 0
        waited = stopwatch.unchanged_for(slots)
        return slots < size and waited >= self._timeout_at(slots, after_loss=True)

    def round_is_over(self, size: int, came: int, stopwatch: Stopwatch) -> bool:
        """Whether to stop waiting for the rest of `size` tasks, of which `came` have come."""
        slots = self._cluster.count_slots()
        enough = slots is not None and slots >= size
        waited = stopwatch.unchanged_for((came, min(slots or 0, size)))
        if not came and slots != 0:
            return False
        if enough:
            # The hold grows, since the missing tasks may only be slow to start.
            hold = max(self._timeout, _SHORTEST_HOLD) * 2 ** min(self._rounds, 8)
            return waited >= min(hold, max(self._timeout, _LONGEST_HOLD)) * self._chance
        return waited >= self._executor_timeout() * (self._chance if slots is None else 1)

    def next_size(self, size: int, came: int) -> int:
        """Returns how many tasks the next round has. Raises `ValueError` if there is to be none."""
        self._rounds, self._chance = self._rounds + 1, _draw()
        slots = self._cluster.count_slots()
        room = min(came if slots is None else slots, size)
        if room >= self._least:
            next_size = room
        elif slots is None and self._rounds < _UNCOUNTED_ROUNDS:
            next_size = size
        else:
            raise ValueError(
                f"{self._least} tasks must run at once, but only {came} came, and their slots have "
                "been freed; ask for fewer, lower min_size, let the application have more "
                "executors, or raise slot_timeout if they are slow to start"
            )
        _log.warning(
            "%d of %d tasks came; freeing their slots, and asking for %d", came, size, next_size
        )
        # Another gang's tasks must get the freed slots before ours are pending again.
        time.sleep(_SHORTEST_HOLD * self._chance if next_size == size else 0)
        return next_size

    def _timeout_at(self, slots: int, *, after_loss: bool) -> float:
        """The wait is longer if an executor is likely to be starting."""
        expecting = slots == 0 or (after_loss and slots < self._least)
        return self._executor_timeout() if expecting else self._timeout

    def _executor_timeout(self) -> float:
        return max(self._timeout, _EXECUTOR_START + _LOST_MACHINE * self._lost_machine)


def _draw() -> float:
    # Two programs may have seeded the global generator alike.
    return random.SystemRandom().uniform(1, 2)
