"""The driver's half of a runner, which `gangline.run`, Spark and Ray share.

The driver is the process that asks for the job and gets its results. A runner supplies only a way
to start the tasks on its platform. This module runs the attempts, and works out the first cause
of a failure. It decides nothing: like the supervisor of `gangline run`, it reports to the
launcher's policy and carries out its orders. `driver.py` gives each attempt its coordinator, and
the tasks' half is in `task.py`.
"""

import contextlib
import logging
import os
import pickle
import time
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, TypeVar

from gangline._control.errors import GroupAborted
from gangline.launch._job.model import Role, job_of_gang
from gangline.launch._runners.driver import Access, Attempt, Driver
from gangline.launch._runners.task import Outcome
from gangline.launch._supervision.events import Exited
from gangline.launch._supervision.policy import Policy

_log = logging.getLogger("gangline.launch")

_T = TypeVar("_T")
_Start = Callable[[dict[str, Any], Callable[[], GroupAborted | None]], Iterable[Outcome]]


def check_arguments(fn: object, n: object, args: object) -> None:
    """Raises `TypeError` or `ValueError` unless `n` tasks could call `fn(group, *args)`."""
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the group, not {fn!r}")
    if not isinstance(n, int) or n < 1:
        raise ValueError(f"n must be a whole number, 1 or more, not {n!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (x,), not {type(args).__name__}")


def check_max_restarts(max_restarts: object) -> None:
    if not isinstance(max_restarts, int) or max_restarts < 0:
        raise ValueError(f"max_restarts must be a whole number, 0 or more, not {max_restarts!r}")


def check_min_size(min_size: object, n: int) -> None:
    if not isinstance(min_size, int) or not 1 <= min_size <= n:
        raise ValueError(f"min_size must be a whole number from 1 to n ({n}), not {min_size!r}")


def run_attempts(
    start: _Start,
    *,
    max_restarts: int = 0,
    host: str = "127.0.0.1",
    advertise: str | None = None,
    address: str | None = None,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> list[Any]:
    """Calls `start(settings, frozen)` until an attempt succeeds; returns its results by rank.

    Each attempt has a `Coordinator(host, advertise=advertise)` of its own. `start` runs `run_task`
    in every task, with `settings` (address, token, group, job, generation) and its own `size` and
    `rank`, and gives back the outcomes. As a generator it can yield them as they come: it is closed
    at the first failure, and should then stop the other tasks. An exception from `start` is passed
    on and not retried. Once the restarts are spent, the last attempt's first cause is raised.

    With `address`, the attempts use the `gangline serve` there instead, each as a group with a new
    name. Its `token` defaults to GANGLINE_TOKEN. `JoinError` is raised before any task starts if
    that coordinator cannot be reached, or refuses the token. `tls_ca` is the authority for an
    https:// address. Without an address, `tls` encrypts the job, as it does for a `Coordinator`.

    A task that freezes gives no outcome, and there may be no other left in a call to report it. So
    while `start` waits, it should call `frozen()` about once a second, from any thread. That
    returns None, or the error for the frozen task's outcome.
    """
    driver = Driver(host, advertise, Access(address, token, tls, tls_ca))
    outcomes = retry(partial(_run_attempt, start), driver, max_restarts)
    outcomes.sort(key=lambda outcome: outcome.rank or 0)
    return [pickle.loads(outcome.pickled_result) for outcome in outcomes]


def retry(run: Callable[[Attempt], _T | GroupAborted], driver: Driver, max_restarts: int) -> _T:
    """Calls `run` for each attempt, until it returns something other than a failure's cause."""
    check_max_restarts(max_restarts)
    # The platform starts and stops the tasks together, so to the policy an attempt is one task.
    role = Role(command=[], max_restarts=max_restarts)
    policy = Policy(job_of_gang(role, [(1, 0)]))
    policy.begin(driver.job_id)
    earlier: list[str] = []
    try:
        while True:
            [(label, order)] = policy.orders().starts.items()
            time.sleep(order.delay)
            began = time.monotonic()
            with driver.attempt(order.attempt) as attempt:
                ended = run(attempt)
            if not isinstance(ended, GroupAborted):
                return ended
            policy.handle(Exited(label, status=1, ran=time.monotonic() - began))
            if policy.over:
                driver.report_failure(attempt, ended)
                raise ended
            earlier.append(f"attempt {order.attempt} failed: {str(ended).splitlines()[0]}")
            _log.warning("%s; restart %d of %d", earlier[-1], order.attempt + 1, max_restarts)
    except Exception as error:
        for line in earlier:
            error.add_note(line)
        raise


def _run_attempt(start: _Start, attempt: Attempt) -> list[Outcome] | GroupAborted:
    """Runs one attempt. Returns every task's outcome, or the first cause of its failure."""
    outcomes = start(dict(attempt.settings), attempt.frozen)
    succeeded = []
    with contextlib.ExitStack() as stack:
        if isinstance(outcomes, Generator):
            stack.callback(outcomes.close)
        for outcome in outcomes:
            if outcome.error is not None:
                # Ask before stopping the other tasks, or their deaths might be taken for the cause.
                return first_cause(outcome.error, attempt.first_cause())
            succeeded.append(outcome)
    return succeeded


def first_cause(seen: GroupAborted, verdict: GroupAborted | None) -> GroupAborted:
    """Prefers the coordinator's verdict, unless the runner has its own account of that failure."""
    if verdict is None or (verdict.rank, verdict.reason) == (seen.rank, seen.reason):
        return seen
    return verdict
