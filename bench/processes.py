"""Starts and stops the child processes of a benchmark."""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.hosts import Host

LOOPBACK = "127.0.0.1"

_ROOT = Path(__file__).parents[1]


class BenchmarkError(RuntimeError):
    """A process of the benchmark failed, or gave a wrong result."""


def environment() -> dict[str, str]:
    """Returns variables for a new job, with its own token and none of the caller's settings."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GANGLINE_")}
    return env | {"OMP_NUM_THREADS": "1", "GANGLINE_TOKEN": secrets.token_hex(16)}


@contextlib.contextmanager
def started(
    command: list[Any], env: dict[str, str] | None = None, grace: float = 0, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """Runs a process during the block. It then has `grace` seconds to end, or none on an error."""
    with subprocess.Popen(
        command, env=env, cwd=_ROOT, stdin=subprocess.DEVNULL, **options
    ) as child:
        try:
            yield child
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(grace)
        finally:
            child.terminate()  # unlike SIGKILL, this lets mpiexec stop its ranks


@contextlib.contextmanager
def coordinator(
    env: dict[str, str], host: Host | None = None, python: str = sys.executable
) -> Iterator[str]:
    """Runs a coordinator on `host`, or else on loopback, and yields its address."""
    prefix, address = (host.prefix, host.address) if host else ([], LOOPBACK)
    command = [*prefix, python, "-m", "gangline_coord", "--host", address, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with started(command, env, **pipes) as process:
        line = process.stdout.readline()
        if not line.startswith("listening on "):
            raise BenchmarkError(f"the coordinator did not start: {' '.join(command)}")
        yield line.split()[-1]
