"""The timing loop. It times calls one by one, each after a barrier, and takes the median."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Self

import numpy as np

from gangline import Group

from .work import Bind, Work

_FEWEST_CALLS = 3
_MOST_CALLS = 20_000


@dataclass(frozen=True)
class Library:
    """One member's handle on a collective library."""

    rank: int
    size: int
    barrier: Callable[[], object]  # must be on the data path, to release members together
    bind_sum: Bind

    @classmethod
    def of(cls, group: Group) -> Self:
        # Group.barrier() would not do: the coordinator releases members one after another.
        barrier = partial(group.all_reduce, np.empty(0, np.float32))
        return cls(group.rank, group.size, barrier, lambda x: partial(group.all_reduce, x))

    def total(self, value: float) -> float:
        """Returns the sum of `value` over all members."""
        array = np.array([value], np.float64)
        self.bind_sum(array)()
        return float(array[0])


@dataclass(frozen=True)
class Timing:
    seconds: float  # this member's median
    calls: int
    wrong: int  # elements, on all members together


def measure(library: Library, work: Work, budget: float) -> Timing:
    """Times `work` for about `budget` seconds, between two calls whose results are checked.

    Every member must call this. They agree on the time spent, and so on the number of calls.
    """
    wrong = work.count_wrong()
    library.barrier()
    times: list[float] = []
    batch = _FEWEST_CALLS
    start = perf_counter()
    while batch > 0:
        times += _time_calls(library.barrier, work, batch)
        spent = library.total(perf_counter() - start) / library.size
        affordable = math.floor((budget - spent) / spent * len(times))
        batch = min(affordable, 8 * len(times), _MOST_CALLS - len(times))
    wrong += work.count_wrong()
    return Timing(statistics.median(times), len(times), int(library.total(wrong)))


def _time_calls(barrier: Callable[[], object], work: Work, count: int) -> list[float]:
    call = work.finished_call()
    times = []
    for index in range(count):
        if index % work.calls_per_fill == 0:
            work.fill()
        barrier()
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    # Wait for the others, so that later work takes no core from a member that is still being timed.
    barrier()
    return times
