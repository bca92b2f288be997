"""Starts a coordinator's process, for a launcher or for the members that meet in a folder."""

import os
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def open_listener(host: str, port: int = 0) -> socket.socket:
    """Listens, by default on a free port. Members may connect at once, and wait there."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(error.errno, f"cannot listen on {host}: {why}") from None


def start_coordinator(
    start: Callable[..., T],
    listener: socket.socket,
    token: str,
    *arguments: str,
    trace: str | None,
    tls: bool,
) -> T:
    """Hands `listener` to a new process, made by `start(command, env=..., pass_fds=...)`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GANGLINE_")}
    env |= {"GANGLINE_TOKEN": token, "GANGLINE_SERVE_LOG_LEVEL": "error"}
    command = [sys.executable, "-P", "-m", "gangline_coord", "--listener", str(listener.fileno())]
    command += [*(("--trace", trace) if trace else ()), *(("--pinned",) if tls else ())]
    with listener:  # our copy must go, so that the port closes when the coordinator dies
        return start([*command, *arguments], env=env, pass_fds=[listener.fileno()])
