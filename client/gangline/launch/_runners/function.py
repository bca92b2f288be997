"""`gangline.run`, which calls a function in several processes on this machine.

The pickled function goes to the tasks in one temporary file, and each task writes its outcome to
another. The files have no names, so that not even SIGKILL leaves them on disk. Each task runs
`function_task.py`.
"""

import contextlib
import functools
import os
import pickle
import queue
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from gangline._control.cores import count_cores
from gangline._control.errors import GroupAborted
from gangline._control.settings import TLS_VARIABLE
from gangline.launch._job.discovery import reserve_devices
from gangline.launch._job.environment import LaunchContext, task_environment
from gangline.launch._job.model import MAX_TASKS, Job, Role, TaskSpec, job_of_gang
from gangline.launch._job.resources import Devices
from gangline.launch._process import prompt
from gangline.launch._process.files import unnamed_file
from gangline.launch._process.ports import free_ports
from gangline.launch._process.process import describe_status
from gangline.launch._runners.attempts import check_arguments, run_attempts
from gangline.launch._runners.task import Outcome
from gangline.launch._supervision.task_process import GRACE, TaskProcess

_Result = TypeVar("_Result")


def run(
    fn: Callable[..., _Result],
    n: int,
    args: Sequence[Any] = (),
    max_restarts: int = 0,
    *,
    resources: Mapping[str, float] | None = None,
    tls: bool | None = None,
) -> list[_Result]:
    """Calls `fn(group, *args)` in `n` new processes, and returns the results in rank order.

    `fn` and `args` travel by cloudpickle, so closures and notebook cells work. `resources`, such as
    `{"gpu": 1, "cpu": 2}`, is what each process gets for itself. A failure stops all `n` and starts
    them again, up to `max_restarts` times; after that `GroupAborted` gives the first cause. `tls`
    encrypts the job's TCP connections.
    """
    import cloudpickle

    check_arguments(fn, n, args)
    if n > MAX_TASKS:
        raise ValueError(f"n must be at most {MAX_TASKS} on one machine, not {n}")
    command = [sys.executable, "-P", "-m", "gangline.launch._runners.function_task"]
    role = Role(command, max_restarts=max_restarts, resources=dict(resources or {}))
    job = job_of_gang(role, [(n, 0)])
    devices = dict(zip(job.tasks, reserve_devices(job), strict=True))
    with unnamed_file() as work, prompt.listening_at_a_terminal():
        pickle.dump(sys.path, work)
        try:
            cloudpickle.dump((fn, args), work)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"fn and args cannot be sent to other processes: {error}") from error
        work.flush()
        # The argument overrides the variable in the tasks too.
        inherited = os.environ if tls is None else os.environ | {TLS_VARIABLE: str(tls)}
        start = functools.partial(_attempt, job, devices, inherited, work)
        return run_attempts(start, max_restarts=max_restarts, tls=tls)


def _attempt(
    job: Job,
    devices: Mapping[TaskSpec, Devices],
    inherited: Mapping[str, str],
    work: IO[bytes],
    settings: dict[str, Any],
    frozen: Callable[[], GroupAborted | None],
) -> Iterator[Outcome]:
    """Starts the tasks and yields their outcomes. Closing it stops those that still run."""
    attempt = settings["generation"]
    context = LaunchContext(
        address=settings["address"],
        token=settings["token"],
        job_id=settings["job"].removesuffix(f"-{attempt}"),
        master_host="127.0.0.1",
        master_ports={settings["group"]: free_ports(1)[0]},
        server_ports={},
        devices=devices,
        cores=count_cores(),
    )
    exits: queue.SimpleQueue[TaskProcess] = queue.SimpleQueue()
    outcome_files: dict[TaskProcess, IO[bytes]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(_stop, outcome_files)
        for task in job.tasks:
            outcome_file = stack.enter_context(unnamed_file())
            fds = (work.fileno(), outcome_file.fileno())
            command = [*job.roles[task.role].command, *map(str, fds)]
            env = task_environment(inherited, job, context, task, attempt)
            cpus = devices[task].get("cpu", ())
            outcome_files[TaskProcess(task, command, env, exits.put, cpus=cpus, pass_fds=fds)] = (
                outcome_file
            )
        running = set(outcome_files)
        while running:
            try:
                child = exits.get(timeout=1.0)
            except queue.Empty:
                if cause := frozen():
                    yield Outcome(cause.rank, cause)
            else:
                running.remove(child)
                yield _outcome(child, outcome_files[child], attempt)


def _outcome(child: TaskProcess, outcome_file: IO[bytes], attempt: int) -> Outcome:
    """Reads the outcome that a task wrote, or describes its death if it wrote none."""
    outcome_file.seek(0)
    try:
        outcome: Outcome = pickle.load(outcome_file)
    except (EOFError, pickle.UnpicklingError):
        error = GroupAborted(
            f"{child.task} {describe_status(child.process.wait())} before it returned",
            generation=attempt,
            rank=child.task.rank,
            reason="died",
            detail=child.stderr_tail(),
        )
        return Outcome(child.task.rank, error)
    return outcome


def _stop(children: Mapping[TaskProcess, object]) -> None:
    """Sends SIGTERM to each task, and kills those that outlast the grace period."""
    deadline = time.monotonic() + GRACE
    try:
        for child in children:
            child.process.ask_to_stop(signal.SIGTERM)
        for child in children:
            child.join(max(0.0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.join()
