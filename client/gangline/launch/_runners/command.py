"""`gangline run`, from a checked job to its exit status."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._coordinator.group_view import read_group
from gangline.launch._coordinator.status_client import Refused
from gangline.launch._job.discovery import count_cores, reserve_devices
from gangline.launch._job.environment import Site, tensorflow_servers
from gangline.launch._job.model import Job, LaunchError, job_of_gang
from gangline.launch._job.resources import Devices
from gangline.launch._process.output import show
from gangline.launch._process.ports import free_ports
from gangline.launch._supervision.events import Broken
from gangline.launch._supervision.launcher_group import Machines, Offer
from gangline.launch._supervision.policy import Policy
from gangline.launch._supervision.summary import summarise
from gangline.launch._supervision.supervisor import Handling, Supervisor
from gangline_coord.protocol.access import read_token

_LOOK_EVERY = 0.5  # seconds


@dataclass(frozen=True)
class Options:
    handling: Handling
    max_backoff: float
    coordinator_timeout: float
    discovery: Sequence[Path]
    address: str | None
    size: int | None  # set when other machines bring some of the tasks


def launch(job: Job, options: Options) -> int:
    """Runs this machine's part of a job. Raises `LaunchError` only before any task has started."""
    devices = reserve_devices(job, options.discovery)
    _prepare_logs(options.handling.log_dir)
    with contextlib.ExitStack() as stack:
        embedded = machines = None
        if options.address:
            address, token = options.address, _token()
        else:
            embedded = stack.enter_context(Coordinator())
            address, token = embedded.address, embedded.token
        if options.size:
            elastic = job.min_size is not None
            machines = Machines(address, job.groups[0], options.coordinator_timeout, elastic)
            job = _muster(stack.enter_context(machines), job, options.size)
        _check_shown(job, options.handling.shown)

        site = _site(job, address, token, devices, machines)
        policy = Policy(job, options.max_backoff)
        supervisor = Supervisor(policy, site, options.handling)
        if machines:
            supervisor.publish = machines.publish
            machines.start(supervisor.deliver)
        if embedded:
            threading.Thread(target=_mourn, args=(embedded, supervisor), daemon=True).start()
        if job.min_size is not None or not embedded:
            watched = (supervisor, policy, site, options.coordinator_timeout)
            threading.Thread(target=_watch, args=watched, daemon=True).start()
        supervisor.run()
    summary, status = summarise(policy)
    show("stderr", summary)
    return status


def _token() -> str | None:
    try:
        return read_token(None)
    except ValueError as error:
        raise LaunchError(f"GANGLINE_TOKEN: {error}") from None


def _muster(machines: Machines, job: Job, size: int) -> Job:
    """Turns this machine's part of a gang into the whole."""
    role, members = job.roles[""], job.size(job.groups[0])
    flags = {"--min-size": job.min_size, "--max-restarts": role.restart_limit}
    machines.muster(Offer(members, len(job.tasks) - members, dict(flags)), size)
    counts = [(offer.members, offer.spares) for offer in machines.offers]
    return job_of_gang(role, counts, job.min_size)


def _site(
    job: Job, address: str, token: str | None, devices: list[Devices], machines: Machines | None
) -> Site:
    servers = tensorflow_servers(job)
    ports = iter(free_ports(len(job.groups) + len(servers)))
    first = machines.offers[0] if machines else None
    local = [task for task in job.tasks if not machines or task.machine == machines.machine]
    return Site(
        address=address,
        token=token,
        job_id=first.job_id if first else secrets.token_hex(4),
        master_host=machines.master_host if machines else "127.0.0.1",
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


def _mourn(coordinator: Coordinator, supervisor: Supervisor) -> None:
    death = coordinator._wait()
    supervisor.deliver(Broken(f"{death.message}\n{death.detail}".strip()))


def _watch(supervisor: Supervisor, policy: Policy, site: Site, patience: float) -> None:
    """Follows an elastic gang's membership, and ends a job whose coordinator stays away."""
    group = policy.job.groups[0]
    answered = time.monotonic()
    while not policy.ending:
        time.sleep(_LOOK_EVERY)
        attempt, asked = policy.attempt(group), time.monotonic()
        try:
            view = read_group(site.address, site.token, group, site.attempt_id(attempt))
        except Refused as error:
            supervisor.deliver(Broken(f"the coordinator at {site.address} refuses us: {error}"))
        except OSError as error:
            if asked - answered > patience:
                silence = f"has not answered for {patience:g} s ({error.strerror or error})"
                supervisor.deliver(Broken(f"the coordinator at {site.address} {silence}"))
        else:
            answered = time.monotonic()
            supervisor.call(supervisor.observe, attempt, view)
