"""The body of `gangline run`, from a checked job to its exit status.

It reserves the devices, starts a coordinator unless one is given, meets the launchers of the other
machines if there are any, and then leaves the job to a `Supervisor`.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gangline._control.address import Server, folder_of
from gangline._control.cores import count_cores
from gangline._control.errors import GanglineError
from gangline._control.routes import Refused, Untrusted, request
from gangline._control.trace_file import TRACE_VARIABLE, TraceFile
from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._coordinator.slowdowns import SlowdownWatch
from gangline.launch._job.discovery import reserve_devices
from gangline.launch._job.environment import LaunchContext, inherited_liveness, tensorflow_servers
from gangline.launch._job.model import Job, LaunchError
from gangline.launch._job.resources import Devices
from gangline.launch._process import pause
from gangline.launch._process.output import show
from gangline.launch._process.ports import free_ports
from gangline.launch._supervision.agreement import Agreement
from gangline.launch._supervision.events import Orders
from gangline.launch._supervision.fleet import Machine, Terms
from gangline.launch._supervision.notice import Notice
from gangline.launch._supervision.policy import Policy
from gangline.launch._supervision.summary import job_failure, summarise
from gangline.launch._supervision.supervisor import Supervisor, TaskOptions
from gangline_coord.protocol.access import is_loopback, read_token
from gangline_coord.protocol.folder import SCHEME
from gangline_coord.protocol.status import FAILURE_PATH

if TYPE_CHECKING:
    from gangline.launch._supervision.launcher_session import LauncherSession

_POLL_INTERVAL = 0.5  # seconds
_REPORT_TIMEOUT = 1.0
# A folder's coordinator that has lost most of its members holds its next generation back, in case
# they have started another. That ends within this many seconds plus `liveness` of its verdict.
_FOLDER_DELAY = 10.0


@dataclass(frozen=True)
class LaunchOptions:
    task_options: TaskOptions
    max_backoff: float
    coordinator_timeout: float
    discovery: Sequence[Path]
    address: str | None
    size: int | None  # set when other machines bring some of the tasks
    preemptible: bool = False
    node_rank: int | None = None  # this launcher's place among the machines, if the user chose it
    # As with torchrun's --nnodes MIN:MAX: the gang runs with at least this many tasks, and restarts
    # as a whole whenever a machine comes or goes.
    least_size: int | None = None
    trace: TraceFile | None = None


class Ending(NamedTuple):
    status: int  # for the launcher to exit with
    for_all: bool  # false if other launchers may go on with the job


def launch(job: Job, options: LaunchOptions) -> Ending:
    """Runs this machine's part of a job. Raises `LaunchError` only before any task has started."""
    terms = _terms(job, options)
    _check_shown(job, terms, options.task_options.shown)
    devices = reserve_devices(job, options.discovery)
    _prepare_logs(options.task_options.log_dir)
    policy = Policy(job, options.max_backoff)
    with contextlib.ExitStack() as stack:
        embedded = None
        if options.address:
            address, token = options.address, _token()
        else:
            embedded = Coordinator()
            embedded._trace = options.trace
            stack.enter_context(embedded)
            address, token = embedded.address, embedded.token
        timeout = options.coordinator_timeout
        if folder := folder_of(address):
            address = SCHEME + folder  # absolute, since a task may change its working folder
            timeout = max(timeout, inherited_liveness() + _FOLDER_DELAY)
            if options.trace:  # its coordinator then saves the trace even if no launcher is left
                os.environ[TRACE_VARIABLE] = options.trace.path
        notice = stack.enter_context(Notice()) if options.preemptible else None
        if terms:
            agreement = _enter_fleet(stack, policy, job, terms, address, options.node_rank, timeout)
        else:
            policy.begin(secrets.token_hex(4), time.time())
            agreement = Agreement(policy)
            if folder_of(address):
                _keep_folder(stack, agreement, address, timeout)
            # Entered last, so it closes first, and ignores the errors that the other closes cause.
            stack.enter_context(agreement)
        may_leave = options.preemptible or bool(terms and terms.least_size)
        context_of = _context_maker(job, address, token, devices, options.trace)
        supervisor = Supervisor(agreement, context_of, options.task_options, may_leave, notice)
        if embedded:
            _in_background(_watch_embedded, embedded, agreement)
        if job.min_size is not None or not embedded:
            _in_background(_poll_coordinator, supervisor, agreement, address, timeout)
        if os.isatty(2):
            command = shlex.join(["gangline", "status", "--address", address, "--page"])
            agreement.announce(f"for the job's page: {command}")
        slowdowns, job_id = SlowdownWatch(agreement.announce), agreement.orders().job_id
        with slowdowns.watching(address, token, job_id):
            supervisor.run()
        if not embedded:  # an embedded coordinator saves its own trace, and ends with the job
            _report_failure(policy, address, token)
            if options.trace:
                options.trace.save(address, token, attempts_of=job_id)
    summary, status = summarise(policy, slowdowns.summary())
    show("stderr", summary)
    return Ending(status, agreement.ended_for_all or bool(terms and terms.fixed))


def _report_failure(policy: Policy, address: str, token: str | None) -> None:
    """Tells the coordinator why the job has failed, for its status page."""
    if failure := job_failure(policy):
        with contextlib.suppress(OSError):
            request(address, token, FAILURE_PATH, object, timeout=_REPORT_TIMEOUT, body=failure)


def _terms(job: Job, options: LaunchOptions) -> Terms | None:
    """Checks the flags for several machines. Returns None if the job has only this one."""
    if options.preemptible and job.min_size is None:
        raise LaunchError(
            "--preemptible needs an elastic job, whose other tasks go on when a machine leaves; "
            "add --min-size, and use gangline.elastic.run in the script"
        )
    if options.least_size and job.min_size is not None:
        raise LaunchError(
            "--nnodes MIN:MAX restarts the whole gang when a machine comes or goes, so it cannot "
            "go with --min-size or --spares; for an elastic job, give --size and --preemptible"
        )
    if not (options.address and (options.size or options.preemptible or options.least_size)):
        if options.node_rank:
            raise LaunchError(f"--node-rank is {options.node_rank}, but the job has one machine")
        return None
    size, restarts = options.size or job.size(job.groups[0]), job.roles[""].restart_limit
    return Terms(size, job.min_size, restarts, options.preemptible, options.least_size)


def _token() -> str | None:
    try:
        return read_token(None)
    except ValueError as error:
        raise LaunchError(f"GANGLINE_TOKEN: {error}") from None


def _open_session(address: str, group: str, size: int | None = None) -> "LauncherSession":
    # This loads numpy, which most launchers never need.
    from gangline.launch._supervision.launcher_session import LauncherSession

    try:
        return LauncherSession(address, group, size)
    except ValueError as error:  # from a GANGLINE_ variable
        raise LaunchError(str(error)) from None


def _keep_folder(
    stack: contextlib.ExitStack, agreement: Agreement, address: str, timeout: float
) -> None:
    """Makes a lone launcher a member in its folder, so that it starts each coordinator there.

    One that a task had started would be killed with that task, and could not say why that failed.
    """

    def stay() -> None:
        try:
            while True:
                session.wait_for_end()
                session.join(timeout)
        except GanglineError as error:
            agreement.give_up(f"the coordinator at {address} is lost: {error}")

    if not (os.environ.get("GANGLINE_INTERFACE") or os.environ.get("GANGLINE_ADVERTISE")):
        os.environ["GANGLINE_INTERFACE"] = "127.0.0.1"  # for the tasks too, as none is elsewhere
    session = _open_session(address, f"launcher-{secrets.token_hex(4)}", size=1)
    thread = threading.Thread(target=stay, daemon=True)
    stack.callback(session.close, thread)
    try:
        session.join()
    except GanglineError as error:
        raise LaunchError(str(error)) from None
    thread.start()


def _enter_fleet(
    stack: contextlib.ExitStack,
    policy: Policy,
    job: Job,
    terms: Terms,
    address: str,
    node_rank: int | None,
    timeout: float,
) -> Agreement:
    """Meets the other launchers, and returns once this one is in a job with them."""
    from gangline.launch._supervision.launcher_group import LauncherGroup

    session = _open_session(address, f"{job.groups[0]}.launchers")
    members = job.size(job.groups[0])
    words = [word for word in job.roles[""].command if word != sys.executable]
    machine = Machine(
        id=secrets.token_hex(4),
        terms=terms,
        members=members,
        spares=len(job.tasks) - members,
        node_rank=node_rank,
        host=session.settings.host,
        pid=os.getpid(),
        master_port=free_ports(1)[0],
        command=hashlib.sha256(ascii(words).encode()).hexdigest(),
    )
    launchers = LauncherGroup(policy, session, machine, timeout)
    stack.enter_context(launchers).enter_job()
    return launchers


def _context_maker(
    job: Job, address: str, token: str | None, devices: list[Devices], trace: TraceFile | None
) -> Callable[[Orders], LaunchContext]:
    """`job` is this machine's part, and `devices` has an entry for each of its tasks."""
    servers = tensorflow_servers(job)
    ports = iter(free_ports(len(job.groups) + len(servers)))
    master_ports = {group: next(ports) for group in job.groups}
    server_ports, cores = {task: next(ports) for task in servers}, count_cores()

    def context_of(orders: Orders) -> LaunchContext:
        master = orders.master
        local = [task for task in orders.job.tasks if task.machine == orders.index]
        return LaunchContext(
            address=address,
            token=token,
            job_id=orders.job_id,
            master_host=_reachable_host(master, address) if master else "127.0.0.1",
            master_ports=dict.fromkeys(job.groups, master.master_port) if master else master_ports,
            server_ports=server_ports,
            devices=dict(zip(local, devices, strict=False)),  # a machine in reserve has no tasks
            cores=cores,
            trace=trace.path if trace else None,
        )

    return context_of


def _reachable_host(machine: Machine, coordinator: str) -> str:
    """Returns a machine's host, which is the coordinator's if it joined over loopback."""
    if is_loopback(machine.address) and not folder_of(coordinator):
        return Server.parse(coordinator).host
    return machine.address


def _prepare_logs(directory: Path | None) -> None:
    if directory is None:
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"--log-dir: cannot make {directory}: {error.strerror}") from None
    if not os.access(directory, os.W_OK):
        raise LaunchError(f"--log-dir: cannot write to {directory}")


def _check_shown(job: Job, terms: Terms | None, shown: frozenset[str] | None) -> None:
    names = [str(rank) for rank in range(terms.size)] if terms else [t.name for t in job.tasks]
    unknown = sorted((shown or set()) - {*names, *job.roles})
    if terms and terms.min_size:  # any machine may bring spares
        unknown = [name for name in unknown if not re.fullmatch(r"spare-\d+", name)]
    if unknown:
        listed = ", ".join(names if len(names) <= 8 else [*names[:4], "...", names[-1]])
        raise LaunchError(
            f"--show: no task or role is named {unknown[0]!r}; the tasks are {listed}"
        )


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def _watch_embedded(coordinator: Coordinator, agreement: Agreement) -> None:
    """Ends the job if the launcher's own coordinator dies."""
    death = coordinator._wait_for_exit()
    agreement.give_up(f"{death.message}\n{death.detail}".strip())


def _poll_coordinator(
    supervisor: Supervisor, agreement: Agreement, address: str, timeout: float
) -> None:
    """Follows an elastic gang's membership, and ends the job if the coordinator stays silent."""
    answered = pause.clock()  # the coordinator is paused too while a debugger waits for input
    # Once TLS has worked, its failure counts as silence, since it may be brief, as in a renewal.
    trusted = False
    while True:
        time.sleep(_POLL_INTERVAL)
        orders, asked = agreement.orders(), pause.clock()
        if orders.over:
            return
        try:
            supervisor.look(*next(iter(orders.attempts.items())))
        except OSError as error:
            if folder_of(address):
                continue  # the launcher's own session there finds the next one, or gives up
            if isinstance(error, Refused) and not (trusted and isinstance(error, Untrusted)):
                agreement.give_up(error.describe(address))
            elif asked - answered > timeout:
                silence = f"has not answered for {timeout:g} s ({error.strerror or error})"
                agreement.give_up(f"the coordinator at {address} {silence}")
        else:
            answered, trusted = pause.clock(), True
