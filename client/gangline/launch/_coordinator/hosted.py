"""The coordinator that one launcher of a job runs for all, as torchrun's first node does."""

import contextlib
import errno
import socket
import time
from collections.abc import Iterator

from gangline._control.address import Server
from gangline.launch._coordinator.embedded import Coordinator
from gangline.launch._coordinator.status_client import fetch_status
from gangline.launch._process.output import show
from gangline_coord.protocol.access import is_loopback

_POLL_INTERVAL = 0.1  # seconds
_SETTLE = 2.0  # seconds for which a job may have nobody connected, between two of its groups
_GONE = 60.0  # seconds of silence after which a member is no longer waited for


class HostedCoordinator(Coordinator):
    """A coordinator with the user's port and token. Its block ends once all are done with it."""

    def __init__(self, address: str, token: str | None) -> None:
        server = Server.parse(address)
        super().__init__(_where_to_listen(server.host), advertise=server.host, tls=server.tls)
        self._port, self.token = server.port, token or ""
        self._not_awaited: tuple[str, ...] = ()  # names of groups
        self._not_awaited_from = 0.0

    def note_end(self, group: str, within: float) -> None:
        """Notes that the job's other launchers will all have exited `within` so many seconds.

        A launcher or a task that is in the job's groups after that belongs to the next job, which
        needs this machine's next launcher.
        """
        self._not_awaited = group, f"{group}.launchers"
        self._not_awaited_from = time.monotonic() + within

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is not KeyboardInterrupt:
                with contextlib.suppress(KeyboardInterrupt):
                    self._await_the_others()
        finally:
            super().__exit__(*exception)

    def _await_the_others(self) -> None:
        began = used = time.monotonic()
        told = False
        while True:
            if self._in_use():
                used = time.monotonic()
            elif time.monotonic() - used >= min(_SETTLE, used - began):
                return
            if used - began > _SETTLE and not told:
                told = True
                show(
                    "stderr",
                    f"gangline: others still use the coordinator at {self.address}, so this "
                    "launcher stays until they finish (Ctrl-C or SIGTERM ends it, and them)\n",
                )
            time.sleep(_POLL_INTERVAL)

    def _in_use(self) -> bool:
        try:
            groups = fetch_status(self._own_address, self.token, timeout=_GONE).groups
        except OSError:  # it has died
            return False
        ignored = self._not_awaited if time.monotonic() > self._not_awaited_from else ()
        members = [m for group in groups if group.name not in ignored for m in group.members]
        return any(member.state != "left" and member.silent < _GONE for member in members)


@contextlib.contextmanager
def hosting(
    address: str, token: str | None, ours: bool | None
) -> Iterator[HostedCoordinator | None]:
    """Runs the coordinator at `address` if that is this launcher's duty, and else yields None.

    With `ours` None, it is the duty of the machine that the address names. If the port is taken,
    another launcher of this machine has come first. Raises `OSError` if it cannot listen.
    """
    with contextlib.ExitStack() as stack:
        coordinator = None
        if _names_this_machine(Server.parse(address).host) if ours is None else ours:
            try:
                coordinator = stack.enter_context(HostedCoordinator(address, token))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if ours:
                    show("stderr", f"gangline: {address} is in use; taking it for a coordinator\n")
        yield coordinator


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted((family, str(address[0])) for family, _, _, _, address in found)


def _names_this_machine(host: str) -> bool:
    if not (addresses := _resolve(host)):  # as in Kubernetes, until the pod is ready
        return host.partition(".")[0] == socket.gethostname().partition(".")[0]
    for family, address in addresses:
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, 0))
            return True
    return False


def _where_to_listen(host: str) -> str:
    """Returns every interface unless `host` is loopback, as a name may resolve differently here."""
    if is_loopback(host):
        return "127.0.0.1" if host == "localhost" else host
    families = {family for family, _ in _resolve(host)}
    return "::" if families == {socket.AF_INET6} else "0.0.0.0"
