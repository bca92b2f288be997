"""Lets `gangline run` stand in for torchrun, by turning torchrun's flags into its own.

torchrun has two ways for machines to meet, and each names a machine that runs a store for all:

    rendezvous  flags                           runs the store    ranks follow
    static      --master-addr, --master-port    node rank 0       --node-rank
    c10d        --rdzv-endpoint                 the one it names  the order of arrival

Here that machine's launcher runs the coordinator instead. It listens on the port of an endpoint.
It cannot have --master-port, which the scripts themselves listen on, so it takes one nearby.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import typer
from typer.core import TyperCommand

from gangline_coord.protocol.access import format_address, is_loopback
from gangline_coord.protocol.messages import DEFAULT_PORT

_MASTER_PORT, _RENDEZVOUS_PORT = 29500, 29400  # torchrun's defaults
_PORT_OFFSET = _MASTER_PORT - DEFAULT_PORT  # so by default the coordinator has its usual port

_TAKEN = (
    "--nnodes",
    "--nproc-per-node",
    "--node-rank",
    "--master-addr",
    "--master-port",
    "--rdzv-backend",
    "--rdzv-endpoint",
    "--rdzv-id",
    "--standalone",
    "--module",
    "--max-restarts",
    "--log-dir",
)
_LOGS = "use --log-dir DIR for a log of each task, and --show RANKS to choose who is on the console"
_FILTERS = "use --log-dir DIR, and filter the logs with grep"
_ADVICE = {
    "--rdzv-conf": "set GANGLINE_JOIN_TIMEOUT and GANGLINE_LIVENESS for the timeouts, in seconds",
    "--monitor-interval": "leave it out, as the launcher sees a task's exit at once",
    "--start-method": "leave it out, as each task is always a new process",
    "--event-log-handler": "use `gangline serve --log-format json` and its --address",
    "--role": "use --job FILE, whose roles have names",
    "--no-python": "leave it out, as only a .py file is given to Python",
    "--run-path": "leave it out, and name the .py file as usual",
    "--redirects": _LOGS,
    "-r": _LOGS,
    "--tee": _LOGS,
    "-t": _LOGS,
    "--logs-specs": _LOGS,
    "--local-ranks-filter": "use --show RANKS, which takes the ranks of the whole job",
    "--duplicate-stdout-filters": _FILTERS,
    "--duplicate-stderr-filters": _FILTERS,
    "--local-addr": "set GANGLINE_ADVERTISE to the address at which other machines reach this one",
    "--numa-binding": "use --cpus-per-task N to pin each task, or run the script under numactl",
    "--signals-to-handle": "leave it out, and stop the job with SIGTERM, SIGINT or SIGHUP",
    "--shutdown-timeout": "use --grace SECONDS",
    "--virtual-local-rank": "use --gpus-per-task 1, and device 0 in the script",
}


class Command(TyperCommand):
    """Takes torchrun's other spellings of a flag, and says what to use for the flags that it lacks.

    torchrun allows underscores for dashes, and any prefix that only one of its flags has.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: Sequence[Any] = self.get_params(ctx)
        has_value = {
            name: not option.is_flag for option in options for name in option.opts if name[0] == "-"
        }
        words, index = list(args), 0
        while index < len(words) and words[index].startswith("-") and words[index] != "--":
            word = words[index]
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            flag = name if name in has_value else _spelled_out(name)
            if flag in _ADVICE:
                typer.echo(f"gangline: {flag} is torchrun's; {_ADVICE[flag]}", err=True)
                raise typer.Exit(2)
            words[index] = flag + word[len(name) :]
            index += 2 if word == name and has_value.get(flag) else 1
        return super().parse_args(ctx, words)


def _spelled_out(name: str) -> str:
    matches = [flag for flag in (*_TAKEN, *_ADVICE) if flag.startswith(name.replace("_", "-"))]
    return matches[0] if len(matches) == 1 and name.startswith("--") else name


@dataclass
class Translation:
    """What torchrun's flags ask for."""

    flags: dict[str, Any]  # those of `gangline run`, with the ones that follow filled in
    env: dict[str, str] = field(default_factory=dict)  # for the tasks
    node_rank: int | None = None
    least_size: int | None = None
    hosted: bool = False  # a launcher of the job runs the coordinator at `flags["address"]`
    hosted_here: bool | None = None  # whether this one does; None if the address decides


def translate(given: Mapping[str, Any]) -> Translation:
    """Raises `ValueError` for flags that make no sense together."""
    result = Translation(flags := dict(given))
    for theirs, ours in (("nproc_per_node", "n"), ("nnodes", "size"), ("rdzv_id", "group")):
        _refuse_both(given, theirs, ours)
    _refuse_both(given, "rdzv_endpoint", "address")
    _refuse_both(given, "standalone", "address")
    if given["rdzv_backend"] not in (None, "static", "c10d"):
        raise ValueError(
            f"--rdzv-backend {given['rdzv_backend']} is torchrun's; use c10d, or the --address of "
            "`gangline serve` for a coordinator that outlives the job's machines"
        )
    if given["module"] and given["command"]:
        flags["command"] = ["python", "-m", *given["command"]]
    if given["nproc_per_node"] is not None:
        flags["n"] = _count_tasks(given["nproc_per_node"])
    if given["rdzv_id"] and not given["standalone"]:
        flags["group"] = result.env["TORCHELASTIC_RUN_ID"] = given["rdzv_id"]

    n = flags["n"] or 1
    fewest, most = _count_machines(given["nnodes"] or "1")
    if given["standalone"] and (fewest > 1 or (given["size"] or n) > n):
        raise ValueError("--standalone is for one machine; use --rdzv-endpoint HOST for several")
    if most > 1 and not given["standalone"]:
        flags["size"] = most * n
    several = (flags["size"] or n) > n
    elastic = bool(given["min_size"] or given["spares"] or given["preemptible"])
    if several and given["nnodes"] and elastic:
        flags["min_size"] = given["min_size"] or fewest * n
    elif several and fewest < most:
        result.least_size = fewest * n

    static = given["rdzv_backend"] != "c10d" and not given["standalone"]
    master = static and not given["rdzv_endpoint"]
    if static:
        # As with torchrun, a machine that is told of a master but of no rank is that master.
        told = master and given["master_addr"]
        result.node_rank = 0 if told and given["node_rank"] is None else given["node_rank"]
    if (result.node_rank or 0) >= most and (given["nnodes"] or not several):
        raise ValueError(f"--node-rank {result.node_rank} needs --nnodes above {result.node_rank}")
    if master and (
        not several or (result.node_rank is not None and fewest == most and not elastic)
    ):
        result.env |= _master_variables(given, several)
    if several and not given["address"]:
        _find_coordinator(result)
    return result


def _refuse_both(given: Mapping[str, Any], theirs: str, ours: str) -> None:
    if given[theirs] and given[ours]:
        first, second = (f"--{name.replace('_', '-')}" for name in (theirs, ours))
        raise ValueError(f"{first} cannot go with {second.replace('--n', '-n')}; give one of them")


def _count_tasks(text: str) -> int:
    from gangline._control.cores import count_cores
    from gangline.launch._job.discovery import count_gpus

    if text.isdecimal() and int(text) > 0:
        return int(text)
    if text not in ("auto", "cpu", "gpu"):
        raise ValueError(f"--nproc-per-node must be auto, cpu, gpu or 1 or more, not {text!r}")
    gpus = 0 if text == "cpu" else count_gpus()
    if text == "gpu" and not gpus:
        raise ValueError("--nproc-per-node gpu, but no GPU is visible here; use auto or a number")
    return gpus or count_cores()


def _count_machines(text: str) -> tuple[int, int]:
    counts = [int(part) if part.isdecimal() else 0 for part in text.split(":")]
    if len(counts) > 2 or not 0 < counts[0] <= counts[-1]:
        raise ValueError(f"--nnodes must be N or MIN:MAX, such as 2 or 1:4, not {text!r}")
    return counts[0], counts[-1]


def _master_host(given: Mapping[str, Any]) -> str:
    text = str(given["master_addr"] or "127.0.0.1")
    host = text.removeprefix("[").removesuffix("]")
    if host.count(":") == 1 or "/" in host:
        raise ValueError(f"--master-addr must be a host or an IP address alone, not {text!r}")
    return host


def _master_variables(given: Mapping[str, Any], several: bool) -> dict[str, str]:
    """Returns MASTER_ADDR and MASTER_PORT, where the user has chosen them."""
    env = {}
    if given["master_addr"] and (several or given["master_port"]):
        env = {"MASTER_ADDR": _master_host(given), "MASTER_PORT": str(_MASTER_PORT)}
    return env | ({"MASTER_PORT": str(given["master_port"])} if given["master_port"] else {})


def _find_coordinator(result: Translation) -> None:
    """Sets the coordinator's address, and who runs it, for a job on several machines."""
    from gangline._control.address import Server, split_address
    from gangline._control.settings import wants_tls
    from gangline_coord.protocol.access import read_token

    flags = result.flags
    if flags["rdzv_endpoint"]:
        host, port = split_address(flags["rdzv_endpoint"], "--rdzv-endpoint", _RENDEZVOUS_PORT)
        if not port:
            raise ValueError("--rdzv-endpoint needs a port that the other machines know, not 0")
    elif flags["master_addr"] or flags["master_port"] or result.node_rank is not None:
        host, port = _master_host(flags), flags["master_port"] or _MASTER_PORT
        port += -_PORT_OFFSET if port - _PORT_OFFSET >= 1024 else _PORT_OFFSET
        split_address(format_address(host, port), "--master-addr")
    elif flags["nnodes"]:
        raise ValueError(
            f"--nnodes {flags['nnodes']} needs a place to meet: --rdzv-endpoint HOST, which names "
            "one of the machines, or the --address of a coordinator"
        )
    else:
        return
    if not (read_token(None) or is_loopback(host)):
        raise ValueError(
            "a job across machines needs a token; set GANGLINE_TOKEN to the same secret on all of "
            "them, such as the output of `openssl rand -hex 16`"
        )
    if tls := wants_tls():
        from gangline_coord.protocol.tls import check_pinning_token

        check_pinning_token(read_token(None))
    flags["address"], result.hosted = str(Server.of_job(host, port, tls=tls)), True
    result.hosted_here = None if result.node_rank is None else result.node_rank == 0
