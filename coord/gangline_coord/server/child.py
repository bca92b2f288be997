"""A coordinator that a job has started for itself, on a socket that listens already."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from typing import Any, TextIO

import uvloop

from ..core.timeline import TracedGeneration
from ..protocol.access import is_loopback, read_token
from ..protocol.folder import LAUNCHER, Folder, Head
from ..protocol.tls import pinned_server_context
from ..protocol.trace import write_trace
from .app import listen
from .driver import Driver
from .tenure import Tenure
from .trace import render as render_trace


def run(
    descriptor: int, path: str | None, head_name: str | None, trace: str | None, pinned: bool
) -> None:
    """Serves until it is killed or, as the coordinator of the folder `path`, until it is done.

    With `trace`, it keeps a timeline of all groups. In a folder it also writes that file as it
    ends, since no launcher may be there to ask for it. If it is `pinned`, it speaks TLS with a
    certificate that goes with its token.
    """
    context = pinned_server_context(read_token(None)) if pinned else None
    where = {"sock": socket.socket(fileno=descriptor), "ssl": context}
    if path is None:
        return uvloop.run(_serve_forever(where, traced=bool(trace)))
    folder = Folder(path)
    head = folder.read()
    if head is None or head.record is None or head.name != head_name:
        return  # this process was slow to start, and another has taken over
    _detach()
    uvloop.run(_serve_folder(where, folder, head, trace))


def _detach() -> None:
    """Lets go of the member that started this process, which waits for the parent's exit."""
    if os.fork():
        os._exit(0)
    # A scheduler may send these to every process of a job, as a warning to the program.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _hang_up(sys.stderr)
    with contextlib.suppress(OSError):  # mpirun may have pinned the member to one core
        os.sched_setaffinity(0, range(os.cpu_count() or 1))


def _hang_up(stream: TextIO) -> None:
    """Gives whoever reads `stream` its end of file."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


async def _serve_forever(where: dict[str, Any], traced: bool) -> None:
    public = not is_loopback(where["sock"].getsockname()[0])
    driver = Driver(public, embedded=True, traces_all=traced)
    async with listen(driver, read_token(None), where):
        await asyncio.Event().wait()


async def _serve_folder(
    where: dict[str, Any], folder: Folder, head: Head, trace: str | None
) -> None:
    assert head.record is not None
    tenure = Tenure(folder, head, traces_all=bool(trace))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, tenure.retire)
    async with listen(tenure, head.record.token, where) as server:
        await tenure.run(server.close, lambda: _hang_up(sys.stdout))
        if trace and not tenure.replaced:
            write_trace(trace, render_trace(tenure.machine.timeline, _is_of_tasks))


def _is_of_tasks(generation: TracedGeneration) -> bool:
    return generation.infos[0].role != LAUNCHER
