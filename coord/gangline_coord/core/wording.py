"""Phrases that verdicts, refusals and the status share. Each is short however large the group."""

from collections.abc import Iterable
from itertools import islice

from ..protocol.messages import WORLD, Task
from .model import Seat

SHOWN = 6  # items of a list that are spelled out


def who(seat: Seat) -> str:
    return f"rank {seat.rank} (host {seat.task.host}, pid {seat.task.pid})"


def joiner(task: Task) -> str:
    return f"pid {task.pid} on {task.host}"


def listing(items: Iterable[str], total: int) -> str:
    shown = list(islice(items, SHOWN))
    if total > len(shown):
        shown.append(f"{total - len(shown)} more")
    *first, last = shown
    return f"{', '.join(first)} and {last}" if first else last


def seats(all_seats: list[Seat], ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return listing((who(all_seats[rank]) for rank in ordered), len(ordered))


def call(lane: int, number: int) -> str:
    return f"call {number}" if lane == WORLD else f"call {number} of a subgroup or pair"


def seconds(duration: float) -> str:
    return f"{round(duration, 1 if duration >= 1 else 3):g} s"


def disagreement(lane: int, one: tuple[Seat, int, str], other: tuple[Seat, int, str]) -> str:
    """Shows two calls, each given as a member, a call number and a signature."""
    first, second = (
        f"{who(seat)} called {signature} as {call(lane, number)}"
        for seat, number, signature in (one, other)
    )
    advice = "Every member must make the same calls in the same order"
    if one[1] != other[1]:
        advice += ", and a call that raised for a bad argument counts too"
    return f"{first}; {second}. {advice}"
