"""The tasks' half of a runner, which `gangline.run`, Spark and Ray share."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gangline._control.errors import GroupAborted


@dataclass(frozen=True)
class Outcome:
    """How one task ended. A runner makes one itself, with an `error`, for a task that it lost."""

    rank: int | None
    error: GroupAborted | None = None
    pickled_result: bytes = b""


def run_task(fn: Callable[..., Any], args: Sequence[Any] = (), /, **settings: Any) -> Outcome:
    """Joins with `settings`, calls `fn(group, *args)`, and returns its result or its failure.

    An exception, or a result that cannot be pickled, ends the generation for the other members. It
    comes back in the outcome as text, so the driver does not have to import the exception's class.
    """
    import cloudpickle

    from gangline._ops.group import join  # loads numpy, which the driver does not need

    rank, generation = settings.get("rank"), settings.get("generation", 0)
    try:
        with join(**settings) as group:
            rank, generation = group.rank, group.generation
            return Outcome(rank, pickled_result=cloudpickle.dumps(fn(group, *args)))
    except GroupAborted as error:
        return Outcome(rank, error)
    except (Exception, SystemExit) as error:
        return raised(error, rank, generation)


def raised(error: BaseException, rank: int | None, generation: int) -> Outcome:
    """Returns the outcome of a task that raised `error`."""
    who = "a task" if rank is None else f"rank {rank}"
    headline = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    cause = GroupAborted(
        f"{who} raised {headline}",
        generation=generation,
        rank=rank,
        reason="raised",
        detail="".join(traceback.format_exception(error)),
    )
    return Outcome(rank, cause)
