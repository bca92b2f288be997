"""Turns a folder into the address and the token of the coordinator that it names right now."""

import errno
import glob
import os
import selectors
import socket
import time
from contextlib import ExitStack

from gangline._control import network
from gangline._control.address import Server, folder_of
from gangline_coord.protocol.access import this_machine
from gangline_coord.protocol.folder import PREFIX, Folder, Record
from gangline_coord.protocol.threads import in_daemon_thread

_DIAL_TIMEOUT = 2.0  # seconds
_STAGGER = 0.05  # seconds by which each of a coordinator's addresses is ahead of the next
_AFTER_REFUSAL = 0.2  # seconds that the other addresses have left once one has refused


def locate(address: str, token: str | None, timeout: float) -> tuple[str, str | None] | None:
    """Returns the server's address and its token, or None if a folder names no coordinator.

    It starts none. Raises `OSError` if the folder or its coordinator cannot be reached.
    """
    path = folder_of(address)
    if path is None:
        return address, token
    reading = in_daemon_thread(_read, path)
    try:
        record = reading.result(timeout)
    except TimeoutError:
        raise TimeoutError(f"{path} does not answer") from None
    return (reach(record), record.token) if record else None


def _read(path: str) -> Record | None:
    """Reads the folder's own record, or else that of the one job which has a directory in it."""
    if head := Folder(path).read():
        return head.record
    jobs = sorted(glob.glob(f"{PREFIX}-*", root_dir=path))
    if len(jobs) > 1:
        names = ", ".join(f"file://{os.path.join(path, job)}" for job in jobs)
        raise OSError(f"several jobs have met there; choose one of {names}")
    head = Folder(os.path.join(path, jobs[0])).read() if jobs else None
    return head.record if head else None


def describe(record: Record) -> str:
    hosts = record.hosts or [f"{record.loopback} of another machine"]
    if record.machine == this_machine():
        hosts = [record.loopback]
    return f"port {record.port} at {' or '.join(hosts)}"


def reach(record: Record) -> str:
    """Returns the first of a coordinator's addresses that takes a connection from here."""
    if record.machine == this_machine():
        hosts = [record.loopback]
    else:
        # Machines often have one address in common, such as that of Docker's bridge.
        ours = network.own_addresses()
        hosts = [host for host in record.hosts if host not in ours]
    failure = OSError("it has no address that leads there from this machine; set `interface`")
    deadline = time.monotonic() + _DIAL_TIMEOUT
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        while (hosts or selector.get_map()) and (left := deadline - time.monotonic()) > 0:
            if hosts:
                host = hosts.pop(0)
                dialler = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
                stack.enter_context(dialler).setblocking(False)
                try:
                    dialler.connect((host, record.port))
                except BlockingIOError:
                    pass
                except OSError as error:
                    failure = failure if failure.errno == errno.ECONNREFUSED else error
                    continue
                selector.register(dialler, selectors.EVENT_WRITE, (host, dialler))
            for key, _ in selector.select(_STAGGER if hosts else left):
                host, dialler = key.data
                selector.unregister(dialler)
                code = dialler.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if code == 0:
                    return str(Server.of_job(host, record.port, tls=record.tls))
                if failure.errno != errno.ECONNREFUSED:
                    failure = OSError(code, os.strerror(code))
                if code == errno.ECONNREFUSED:
                    deadline = min(deadline, time.monotonic() + _AFTER_REFUSAL)
        if selector.get_map() and failure.errno != errno.ECONNREFUSED:
            raise TimeoutError("no answer")
    raise failure
