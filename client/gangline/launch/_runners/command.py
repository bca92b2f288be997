"""The body of `gangline run`, from a checked job to its exit status.

It reserves the devices, starts a coordinator unless one is given, meets the launchers of the other
machines if there are any, and then leaves the job to a `Supervisor`.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._coordinator.group_view import read_group
from gangline.launch._coordinator.status_client import Refused
from gangline.launch._job.discovery import count_cores, reserve_devices
from gangline.launch._job.environment import LaunchContext, tensorflow_servers
from gangline.launch._job.model import Job, LaunchError, job_of_gang
from gangline.launch._job.resources import Devices
from gangline.launch._process.output import show
from gangline.launch._process.ports import free_ports
from gangline.launch._supervision.events import Broken
from gangline.launch._supervision.launcher_group import Contribution, LauncherGroup
from gangline.launch._supervision.policy import Policy
from gangline.launch._supervision.summary import summarise
from gangline.launch._supervision.supervisor import Supervisor, TaskOptions
from gangline_coord.protocol.access import read_token

_POLL_INTERVAL = 0.5  # seconds


@dataclass(frozen=True)
class LaunchOptions:
    task_options: TaskOptions
    max_backoff: float
    coordinator_timeout: float
    discovery: Sequence[Path]
    address: str | None
    size: int | None  # set when other machines bring some of the tasks


def launch(job: Job, options: LaunchOptions) -> int:
    """Runs this machine's part of a job. Raises `LaunchError` only before any task has started."""
    devices = reserve_devices(job, options.discovery)
    _prepare_logs(options.task_options.log_dir)
    with contextlib.ExitStack() as stack:
        embedded = launchers = None
        if options.address:
            address, token = options.address, _token()
        else:
            embedded = stack.enter_context(Coordinator())
            address, token = embedded.address, embedded.token
        if options.size:
            elastic = job.min_size is not None
            launchers = LauncherGroup(address, job.groups[0], options.coordinator_timeout, elastic)
            job = _rendezvous(stack.enter_context(launchers), job, options.size)
        _check_shown(job, options.task_options.shown)

        context = _make_context(job, address, token, devices, launchers)
        policy = Policy(job, options.max_backoff)
        supervisor = Supervisor(policy, context, options.task_options)
        if launchers:
            supervisor.publish = launchers.publish
            launchers.start(supervisor.deliver)
        if embedded:
            _in_background(_watch_embedded, embedded, supervisor)
        if job.min_size is not None or not embedded:
            timeout = options.coordinator_timeout
            _in_background(_poll_coordinator, supervisor, policy, context, timeout)
        supervisor.run()
    summary, status = summarise(policy)
    show("stderr", summary)
    return status


def _token() -> str | None:
    try:
        return read_token(None)
    except ValueError as error:
        raise LaunchError(f"GANGLINE_TOKEN: {error}") from None


def _rendezvous(launchers: LauncherGroup, job: Job, size: int) -> Job:
    """Meets the other launchers, and returns the whole job. `job` is this machine's part."""
    role, members = job.roles[""], job.size(job.groups[0])
    flags = {"--min-size": job.min_size, "--max-restarts": role.restart_limit}
    launchers.rendezvous(Contribution(members, len(job.tasks) - members, dict(flags)), size)
    counts = [(each.members, each.spares) for each in launchers.contributions]
    return job_of_gang(role, counts, job.min_size)


def _make_context(
    job: Job,
    address: str,
    token: str | None,
    devices: list[Devices],
    launchers: LauncherGroup | None,
) -> LaunchContext:
    servers = tensorflow_servers(job)
    ports = iter(free_ports(len(job.groups) + len(servers)))
    first = launchers.contributions[0] if launchers else None
    local = [task for task in job.tasks if not launchers or task.machine == launchers.machine]
    return LaunchContext(
        address=address,
        token=token,
        job_id=first.job_id if first else secrets.token_hex(4),
        master_host=launchers.master_host if launchers else "127.0.0.1",
        master_ports={group: first.master_port if first else next(ports) for group in job.groups},
        server_ports={task: next(ports) for task in servers},
        devices=dict(zip(local, devices, strict=True)),
        cores=count_cores(),
    )


def _prepare_logs(directory: Path | None) -> None:
    if directory is None:
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"--log-dir: cannot make {directory}: {error.strerror}") from None
    if not os.access(directory, os.W_OK):
        raise LaunchError(f"--log-dir: cannot write to {directory}")


def _check_shown(job: Job, shown: frozenset[str] | None) -> None:
    names = [task.name for task in job.tasks]
    if unknown := sorted((shown or set()) - {*names, *job.roles}):
        listed = ", ".join(names if len(names) <= 8 else [*names[:4], "...", names[-1]])
        raise LaunchError(
            f"--show: no task or role is named {unknown[0]!r}; the tasks are {listed}"
        )


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def _watch_embedded(coordinator: Coordinator, supervisor: Supervisor) -> None:
    """Ends the job if the launcher's own coordinator dies."""
    death = coordinator._wait_for_exit()
    supervisor.deliver(Broken(f"{death.message}\n{death.detail}".strip()))


def _poll_coordinator(
    supervisor: Supervisor, policy: Policy, context: LaunchContext, timeout: float
) -> None:
    """Follows an elastic gang's membership, and ends the job if the coordinator stays silent."""
    group = policy.job.groups[0]
    answered = time.monotonic()
    while not policy.ending:
        time.sleep(_POLL_INTERVAL)
        attempt, asked = policy.attempt(group), time.monotonic()
        try:
            view = read_group(context.address, context.token, group, context.attempt_id(attempt))
        except Refused as error:
            supervisor.deliver(Broken(f"the coordinator at {context.address} refuses us: {error}"))
        except OSError as error:
            if asked - answered > timeout:
                silence = f"has not answered for {timeout:g} s ({error.strerror or error})"
                supervisor.deliver(Broken(f"the coordinator at {context.address} {silence}"))
        else:
            answered = time.monotonic()
            supervisor.call(supervisor.observe, attempt, view)
