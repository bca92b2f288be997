"""A worker pool: processes that join one library's group, and run the functions sent to them.

The workers sleep between functions, so that several pools can take turns on the same cores.
"""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle

from bench import processes
from bench.pool_worker import SOCKET, time_sum
from bench.processes import LOOPBACK, BenchmarkError
from tests.support.certificates import Authority
from tests.support.hosts import Host

NAMES = {"gangline": "Gangline", "gloo": "Gloo"}

_TIMEOUT = 120  # seconds for the workers to start, or to answer


@dataclass(frozen=True)
class Pool:
    library: str
    pids: list[int]  # by rank
    _connections: list[Connection]

    def submit(self, function: Callable[..., object], *args: object) -> None:
        """Starts `function(worker, *args)` on every worker."""
        request = cloudpickle.dumps((function, args))
        for connection in self._connections:
            connection.send_bytes(request)

    def results(self, ranks: Sequence[int] | None = None) -> list[Any]:
        """Waits for what the submitted function returns on these ranks, by default on all."""
        ranks = range(len(self.pids)) if ranks is None else ranks
        pending = {self._connections[rank]: rank for rank in ranks}
        results = {}
        while pending:
            ready = wait(list(pending), _TIMEOUT)
            if not ready:
                raise BenchmarkError(f"{NAMES[self.library]} gave no answer in {_TIMEOUT} s")
            rank = pending.pop(ready[0])
            try:
                results[rank] = self._connections[rank].recv()
            except (EOFError, ConnectionError):
                raise BenchmarkError(f"rank {rank} of {NAMES[self.library]} has exited") from None
        return [results[rank] for rank in ranks]

    def run(self, function: Callable[..., object], *args: object) -> list[Any]:
        self.submit(function, *args)
        return self.results()

    def time(self, function: Callable[..., object], *args: object) -> float:
        """Runs a function that returns a `Timing`, and returns rank 0's median in seconds."""
        timing = self.run(function, *args)[0]
        if timing.wrong:
            raise BenchmarkError(f"{NAMES[self.library]} got {timing.wrong} elements wrong")
        return timing.seconds

    def time_sum(self, size: int, budget: float, compress: str | None = None) -> float:
        return self.time(time_sum, size, budget, compress)


def has_gloo() -> bool:
    return importlib.util.find_spec("torch") is not None


@contextlib.contextmanager
def start(
    library: str,
    size: int,
    transport: str,
    hosts: Sequence[Host] = (),
    hub: Host | None = None,
    variables: dict[str, str] | None = None,
    *,
    tls: bool = False,
    python: str = sys.executable,
) -> Iterator[Pool]:
    """Starts `size` workers on this host, or one on each of `hosts` with a coordinator on `hub`.

    With the transport "shm", workers on the same host share memory. With "tcp" none do.
    """
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="gangline-pool-"))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"{directory}/{SOCKET}")
        listener.listen(size)
        env = processes.environment() | (variables or {})
        if library == "gangline":
            if tls:
                authority = Authority(directory)
                cert, key = authority.issue(hub.address if hub else LOOPBACK)
                env["GANGLINE_TLS_CA"] = str(authority.file)
                env |= {"GANGLINE_SERVE_TLS_CERT": str(cert), "GANGLINE_SERVE_TLS_KEY": str(key)}
            env["GANGLINE_ADDRESS"] = stack.enter_context(processes.coordinator(env, hub, python))
            env["GANGLINE_TRANSPORT"] = "tcp" if transport == "tcp" else "auto"
        worker = [python, "-m", "bench.pool_worker", library, directory]
        places = [(host.prefix, host.address) for host in hosts] or [([], LOOPBACK)] * size
        commands = [
            [*prefix, *worker, str(rank), str(size), address]
            for rank, (prefix, address) in enumerate(places)
        ]
        children = [stack.enter_context(processes.started(each, env, grace=5)) for each in commands]
        connections = {}
        for _ in range(size):
            connection = stack.enter_context(_accept(listener, children, library))
            connections[connection.recv()] = connection
        pids = [child.pid for child in children]
        yield Pool(library, pids, [connections[rank] for rank in range(size)])


def _accept(
    listener: socket.socket, children: list[subprocess.Popen[Any]], library: str
) -> Connection:
    deadline = time.monotonic() + _TIMEOUT
    while not wait([listener], 0.2):
        if time.monotonic() > deadline or any(child.poll() is not None for child in children):
            raise BenchmarkError(f"the workers of {NAMES[library]} did not start")
    return Connection(listener.accept()[0].detach())
