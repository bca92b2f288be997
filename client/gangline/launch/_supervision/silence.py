"""Notices frozen tasks on which the coordinator will never give a verdict.

A coordinator at an address takes a group whose members are all quiet for suspended. That is wrong
when a gang's last task has frozen, and only a launcher that is still running can tell.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

from gangline.launch._coordinator.group_view import Silence
from gangline.launch._process import pause

_LONGEST_STEP = 1.0  # seconds; a longer gap between two polls may have been a suspension

_Member = TypeVar("_Member")  # a label or a rank


class SilenceWatch(Generic[_Member]):
    """Counts, in the launcher's own running time, how long each member has been overdue.

    A member has a second `liveness` from when it is first seen overdue. That is its time to be
    heard again after a suspension that has just ended. The `liveness` given here stands in for a
    member's own where the coordinator does not show that.
    """

    def __init__(self, liveness: float) -> None:
        self._liveness = liveness
        self._overdue: dict[_Member, float] = {}  # seconds
        self._polled = pause.clock()

    def frozen(self, silences: Mapping[_Member, Silence]) -> list[_Member]:
        """Takes the silences from one poll, and returns the members whose time is up."""
        before, self._polled = self._polled, pause.clock()
        step = min(self._polled - before, _LONGEST_STEP)
        limits = {label: each.liveness or self._liveness for label, each in silences.items()}
        self._overdue = {
            label: self._overdue.get(label, -step) + step
            for label, silence in silences.items()
            if silence.seconds > limits[label]
        }
        return [label for label, seconds in self._overdue.items() if seconds > limits[label]]
