"""The flags of `gangline run`, and the checks that they make sense together.

The launcher is imported inside the functions, so that the other commands start without loading it.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from gangline.launch._job.model import Job

# Options after the script or command are passed to it, and are not read as the launcher's.
SETTINGS = {"allow_interspersed_args": False}

_RESTARTS, _RESOURCES, _MACHINES, _OUTPUT = "Restarts", "Resources", "Several machines", "Output"
_DESCRIBED_BY_JOB_FILE = (
    "command",
    "n",
    "max_restarts",
    "min_size",
    "spares",
    "gpus_per_task",
    "cpus_per_task",
    "resource",
    "group",
    "size",
)


def _option(panel: str | None, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCRIPT.py [ARGS]... | -- COMMAND...", help="What each task runs."),
    ] = None,
    n: Annotated[
        int | None, _option(None, "Tasks on this machine; 1 by default.", "-n", "--tasks", min=1)
    ] = None,
    job: Annotated[Path | None, _option(None, "A job file, in place of a command.")] = None,
    max_restarts: Annotated[
        int | None,
        _option(_RESTARTS, "0 by default, or 3 with --min-size or --spares.", min=0),
    ] = None,
    min_size: Annotated[
        int | None,
        _option(_RESTARTS, "Replace only dead processes, and go on with this many.", min=1),
    ] = None,
    spares: Annotated[
        int | None, _option(_RESTARTS, "Extra processes that wait to replace a member.", min=0)
    ] = None,
    max_backoff: Annotated[
        float, _option(_RESTARTS, "The longest pause before a restart, in seconds.", min=0)
    ] = 5.0,
    grace: Annotated[
        float, _option(_RESTARTS, "Seconds from SIGTERM to SIGKILL.", min=0, max=86400)
    ] = 10.0,
    gpus_per_task: Annotated[
        float | None, _option(_RESOURCES, "A whole number, or a fraction to share a GPU.")
    ] = None,
    cpus_per_task: Annotated[
        float | None, _option(_RESOURCES, "Cores to pin each task to.")
    ] = None,
    resource: Annotated[
        list[str] | None,
        _option(_RESOURCES, "Any other kind, such as fpga=1.", metavar="KIND=AMOUNT"),
    ] = None,
    discovery: Annotated[
        list[Path] | None,
        _option(_RESOURCES, "A script that lists devices, in Spark's format.", metavar="SCRIPT"),
    ] = None,
    address: Annotated[
        str | None,
        _option(_MACHINES, "A coordinator to use; its token is in GANGLINE_TOKEN."),
    ] = None,
    group: Annotated[str | None, _option(_MACHINES, "The group's name.")] = None,
    size: Annotated[int | None, _option(_MACHINES, "Tasks on all machines.", min=1)] = None,
    coordinator_timeout: Annotated[
        float,
        _option(_MACHINES, "Seconds without the coordinator that end the job.", min=1, max=86400),
    ] = 30.0,
    log_dir: Annotated[Path | None, _option(_OUTPUT, "Keep a log file for each task here.")] = None,
    show: Annotated[
        str | None, _option(_OUTPUT, "Show only these ranks, tasks or roles, such as 0,2.")
    ] = None,
) -> None:
    """Start a gang of processes, and stop or restart them as one."""
    from gangline.launch._job.file import read_job_file
    from gangline.launch._job.model import LaunchError
    from gangline.launch._runners.command import LaunchOptions, launch
    from gangline.launch._supervision.supervisor import TaskOptions

    try:
        _check_flags(context.params)
        if job:
            described = read_job_file(job)
        else:
            amounts = _amounts(resource or (), gpu=gpus_per_task, cpu=cpus_per_task)
            described = _gang(context.params, amounts)
        shown = None if show is None else frozenset(show.replace(", ", ",").split(",")) - {""}
        task_options = TaskOptions(grace, log_dir, shown)
        shared_size = size if size != (n or 1) else None
        options = LaunchOptions(
            task_options, max_backoff, coordinator_timeout, discovery or (), address, shared_size
        )
        status = launch(described, options)
    except LaunchError as error:
        typer.echo(f"gangline: {error}", err=True)
        status = 2
    raise typer.Exit(status)


def _check_flags(flags: dict[str, Any]) -> None:
    from gangline._control.settings import split_address
    from gangline.launch._job.model import MAX_TASKS, LaunchError

    given = {name: value for name, value in flags.items() if value not in (None, (), [])}
    for name, value in given.items():
        flag = {"n": "-n", "command": "a command"}.get(name, f"--{name.replace('_', '-')}")
        if "job" in given and name in _DESCRIBED_BY_JOB_FILE:
            raise LaunchError(f"{flag} cannot go with --job, whose file describes the tasks")
        if isinstance(value, float) and math.isnan(value):
            raise LaunchError(f"{flag} must be a number")
    if "job" not in given and "command" not in given:
        raise LaunchError("nothing to run; try `gangline run -n 4 script.py`, or --job FILE")
    if "address" in given:
        try:
            split_address(given["address"], "--address")
        except ValueError as error:
            raise LaunchError(str(error)) from None
    n = given.get("n", 1)
    size = given.get("size", n)
    if (tasks := n + given.get("spares", 0)) > MAX_TASKS:
        raise LaunchError(f"{tasks} tasks are too many for one launcher; the limit is {MAX_TASKS}")
    if size < n:
        raise LaunchError(f"--size {size} counts all machines, so it cannot be below -n {n}")
    if size > n and "address" not in given:
        raise LaunchError(
            f"-n {n} of --size {size} leaves tasks to other machines, so it needs the --address "
            "of a coordinator that all can reach (see `gangline serve`)"
        )
    if given.get("min_size", 1) > size:
        raise LaunchError(f"--min-size {given['min_size']} is above the gang's size, {size}")


def _amounts(pairs: Sequence[str], **flags: float | None) -> dict[str, float]:
    """Merges --resource KIND=AMOUNT with the flags for GPUs and cores."""
    from gangline.launch._job.model import LaunchError

    amounts = {kind: amount for kind, amount in flags.items() if amount is not None}
    for pair in pairs:
        kind, _, amount = pair.partition("=")
        if kind in amounts:
            raise LaunchError(f"--resource {pair}: an amount of {kind} is given twice")
        try:
            amounts[kind] = float(amount)
        except ValueError:
            raise LaunchError(f"--resource {pair}: write KIND=AMOUNT, such as fpga=1") from None
    return amounts


def _gang(flags: dict[str, Any], amounts: dict[str, float]) -> "Job":
    """Makes the job that the flags describe, when there is no job file."""
    from gangline.launch._job.model import DEFAULT_RESTARTS, Role, job_of_gang, resolve_command

    n, spares, min_size = flags["n"] or 1, flags["spares"] or 0, flags["min_size"]
    if spares and not min_size:
        min_size = flags["size"] or n
    restarts = flags["max_restarts"]
    role = Role(
        resolve_command(flags["command"], {}),
        restart="on-failure",
        max_restarts=(DEFAULT_RESTARTS if min_size else 0) if restarts is None else restarts,
        resources=amounts,
        group=flags["group"],
    )
    return job_of_gang(role, [(n, spares)], min_size)
