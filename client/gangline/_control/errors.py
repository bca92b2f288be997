"""The errors that a group raises. A bad argument raises TypeError or ValueError instead.

Each class sets `__module__`, so that tracebacks and pickles show its public name.
"""

from functools import partial
from typing import Any


class GanglineError(Exception):
    """The base of Gangline's own errors."""

    __module__ = "gangline"


class JoinError(GanglineError):
    """No generation formed with this member. The message says why, and who had joined."""

    __module__ = "gangline"


class GroupFinished(GanglineError):
    """The job ended while this member was waiting for a place in it."""

    __module__ = "gangline"


class GroupAborted(GanglineError):
    """The generation has ended. Every member gets the same first cause.

    `rank` is the member at fault, if there is one. `reason` is died, unresponsive, raised, left,
    aborted, mismatch, timeout, link, resize or coordinator. `detail` may hold a remote traceback.
    """

    __module__ = "gangline"

    def __init__(
        self, message: str, *, generation: int, rank: int | None, reason: str, detail: str = ""
    ) -> None:
        super().__init__(message)
        self.generation = generation
        self.rank = rank
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.args[0]}\n\n{self.detail}".rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), generation=self.generation, rank=self.rank, reason=self.reason)
        return make, self.args, self.__dict__


class CallMismatch(GroupAborted):
    """Members made different calls, or wait for each other in a cycle."""

    __module__ = "gangline"


class CallTimeout(GroupAborted):
    """A call outlasted its timeout. `rank` is the member that was late, if one was."""

    __module__ = "gangline"


def aborted(
    message: str, *, generation: int, rank: int | None, reason: str, detail: str = ""
) -> GroupAborted:
    """Returns a `GroupAborted`, or the subclass of it that goes with `reason`."""
    kind = {"mismatch": CallMismatch, "timeout": CallTimeout}.get(reason, GroupAborted)
    return kind(message, generation=generation, rank=rank, reason=reason, detail=detail)
