"""The flags of `gangline run`, and the checks that they make sense together.

The launcher is imported inside the functions, so that the other commands start without loading it.
"""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gangline.cli._torchrun import Translation, translate

if TYPE_CHECKING:
    from gangline._control.trace_file import TraceFile
    from gangline.launch._job.model import Job
    from gangline.launch._process.terminal import Terminal

# Options after the script or command are passed to it, and are not read as the launcher's.
SETTINGS = {"allow_interspersed_args": False}

_RESTARTS, _RESOURCES, _MACHINES, _OUTPUT = "Restarts", "Resources", "Several machines", "Output"
_TORCHRUN = "As for torchrun"
_EXIT_MARGIN = 5.0  # seconds that a launcher may need to exit, once its tasks have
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
    "preemptible",
    "module",
    "nproc_per_node",
    "nnodes",
    "node_rank",
    "master_addr",
    "master_port",
    "rdzv_backend",
    "rdzv_endpoint",
    "rdzv_id",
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
    tls: Annotated[
        bool, _option(_MACHINES, "Encrypt a job that starts its own coordinator.", "--tls")
    ] = False,
    tls_ca: Annotated[
        Path | None,
        _option(_MACHINES, "The authority for an https:// address.", metavar="FILE"),
    ] = None,
    group: Annotated[str | None, _option(_MACHINES, "The group's name.")] = None,
    size: Annotated[int | None, _option(_MACHINES, "Tasks on all machines.", min=1)] = None,
    preemptible: Annotated[
        bool,
        _option(
            _MACHINES,
            "Start at --min-size, and let SIGTERM take only this machine out of the job.",
            "--preemptible",
        ),
    ] = False,
    coordinator_timeout: Annotated[
        float,
        _option(_MACHINES, "Seconds without the coordinator that end the job.", min=1, max=86400),
    ] = 30.0,
    log_dir: Annotated[Path | None, _option(_OUTPUT, "Keep a log file for each task here.")] = None,
    show: Annotated[
        str | None, _option(_OUTPUT, "Show only these ranks, tasks or roles, such as 0,2.")
    ] = None,
    trace: Annotated[
        Path | None,
        _option(
            _OUTPUT,
            "Write a timeline of all ranks, for Perfetto.",
            metavar="FILE",
            envvar="GANGLINE_TRACE",
        ),
    ] = None,
    module: Annotated[
        bool, _option(_TORCHRUN, "Run a module, as `python -m` does.", "-m", "--module")
    ] = False,
    nproc_per_node: Annotated[
        str | None,
        _option(_TORCHRUN, "Like -n, or auto, gpu or cpu for one on each.", metavar="N"),
    ] = None,
    nnodes: Annotated[
        str | None, _option(_TORCHRUN, "The number of machines.", metavar="N|MIN:MAX")
    ] = None,
    node_rank: Annotated[
        int | None, _option(_TORCHRUN, "This machine's place; 0 runs the coordinator.", min=0)
    ] = None,
    master_addr: Annotated[
        str | None, _option(_TORCHRUN, "The machine with node rank 0.", metavar="HOST")
    ] = None,
    master_port: Annotated[
        int | None, _option(_TORCHRUN, "The tasks' MASTER_PORT.", min=1, max=65535)
    ] = None,
    rdzv_endpoint: Annotated[
        str | None,
        _option(_TORCHRUN, "The machine that runs the coordinator.", metavar="HOST[:PORT]"),
    ] = None,
    rdzv_id: Annotated[str | None, _option(_TORCHRUN, "Like --group.")] = None,
    rdzv_backend: Annotated[
        str | None, _option(_TORCHRUN, "c10d ignores --node-rank.", metavar="static|c10d")
    ] = None,
    standalone: Annotated[
        bool, _option(_TORCHRUN, "Run on this machine alone.", "--standalone")
    ] = False,
) -> None:
    """Start a gang of processes, and stop or restart them as one."""
    from gangline.launch._job.model import LaunchError
    from gangline.launch._process.output import show as write
    from gangline.launch._process.terminal import Terminal

    with Terminal() as terminal:
        try:
            status = _launch(_read_flags(context.params), terminal)
        except LaunchError as error:
            write("stderr", f"gangline: {error}\n")
            status = 2
        status = terminal.finish(status)
    raise typer.Exit(status)


def _read_flags(flags: Mapping[str, Any]) -> Translation:
    from gangline._control.address import check_address, with_tls
    from gangline._control.settings import TLS_VARIABLE, default_ca, wants_tls
    from gangline.launch._job.model import LaunchError

    for name, value in _given(flags).items():
        flag = {"n": "-n", "command": "a command"}.get(name, f"--{name.replace('_', '-')}")
        if flags["job"] and name in _DESCRIBED_BY_JOB_FILE:
            raise LaunchError(f"{flag} cannot go with --job, whose file describes the tasks")
        if isinstance(value, float) and math.isnan(value):
            raise LaunchError(f"{flag} must be a number")
    if not (flags["job"] or flags["command"]):
        raise LaunchError("nothing to run; try `gangline run -n 4 script.py`, or --job FILE")
    try:
        if flags["tls"]:
            os.environ[TLS_VARIABLE] = "1"  # for the tasks too, and whatever they start
        tls = wants_tls()
        if flags["address"] is not None:
            check_address(flags["address"], "--address")
            address = with_tls(flags["address"], tls, flags["tls_ca"], default_ca())
            flags = {**flags, "address": address}
        elif flags["tls_ca"]:
            raise ValueError("--tls-ca is for an https:// --address; for other jobs, give --tls")
        translation = translate(flags)
    except ValueError as error:
        raise LaunchError(str(error)) from None
    _check_sizes(_given(translation.flags))
    return translation


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in flags.items() if v is not False and v not in (None, (), [])}


def _check_sizes(given: Mapping[str, Any]) -> None:
    from gangline.launch._job.model import MAX_TASKS, LaunchError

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


def _launch(translation: Translation, terminal: "Terminal") -> int:
    from gangline.launch._coordinator.hosted import hosting
    from gangline.launch._job.file import read_job_file
    from gangline.launch._job.model import LaunchError
    from gangline.launch._runners.command import LaunchOptions, launch
    from gangline.launch._supervision.supervisor import TaskOptions
    from gangline_coord.protocol.access import read_token

    flags = translation.flags
    job = read_job_file(Path(flags["job"])) if flags["job"] else _gang(flags, translation.env)
    show, log_dir = flags["show"], flags["log_dir"]
    shown = None if show is None else frozenset(show.replace(", ", ",").split(",")) - {""}
    options = LaunchOptions(
        TaskOptions(flags["grace"], Path(log_dir) if log_dir else None, shown),
        flags["max_backoff"],
        flags["coordinator_timeout"],
        [Path(script) for script in flags["discovery"] or ()],
        flags["address"],
        flags["size"] if flags["size"] != (flags["n"] or 1) or job.min_size else None,
        flags["preemptible"],
        translation.node_rank,
        translation.least_size,
        _trace_file(flags["trace"]),
    )
    terminal.whole_job = not (options.address and (options.size or options.preemptible))
    with contextlib.ExitStack() as stack:
        hosted = None
        if translation.hosted:
            address, here = flags["address"], translation.hosted_here
            try:
                hosted = stack.enter_context(hosting(address, read_token(None), here))
            except OSError as error:
                problem = f"cannot run the coordinator at {address}: {error.strerror}"
                raise LaunchError(problem) from None
        ending = launch(job, options)
        if hosted and ending.for_all:
            hosted.note_end(job.groups[0], within=flags["grace"] + _EXIT_MARGIN)
        return ending.status


def _trace_file(path: str | None) -> "TraceFile | None":
    from gangline._control.settings import check_trace
    from gangline._control.trace_file import TRACE_VARIABLE, TraceFile
    from gangline.launch._job.model import LaunchError
    from gangline.launch._process.output import show

    os.environ.pop(TRACE_VARIABLE, None)  # `launch` decides which processes get it
    try:
        return (
            TraceFile(check_trace(path), lambda text: show("stderr", f"gangline: {text}\n"))
            if path
            else None
        )
    except ValueError as error:
        raise LaunchError(f"--trace: {error}") from None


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


def _gang(flags: Mapping[str, Any], env: dict[str, str]) -> "Job":
    """Makes the job that the flags describe, when there is no job file."""
    from gangline.launch._job.model import DEFAULT_RESTARTS, Role, job_of_gang, resolve_command

    per_task = {"gpu": flags["gpus_per_task"], "cpu": flags["cpus_per_task"]}
    amounts = _amounts(flags["resource"] or (), **per_task)
    n, spares, min_size = flags["n"] or 1, flags["spares"] or 0, flags["min_size"]
    if spares and not min_size:
        min_size = flags["size"] or n
    restarts = flags["max_restarts"]
    role = Role(
        resolve_command(flags["command"], {}),
        restart="on-failure",
        max_restarts=(DEFAULT_RESTARTS if min_size else 0) if restarts is None else restarts,
        resources=amounts,
        env=env,
        group=flags["group"],
    )
    return job_of_gang(role, [(n, spares)], min_size)
