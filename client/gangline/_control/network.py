"""Binds a member's data ports, and works out how it reaches those of its peers."""

import errno
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack

from gangline._control import cores
from gangline._control.address import split_address
from gangline._control.errors import JoinError
from gangline._control.settings import Settings, port_range
from gangline_coord.protocol.access import is_loopback, this_machine
from gangline_coord.protocol.messages import Contact

_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def listen(
    settings: Settings, local_address: str, public: bool, stack: ExitStack
) -> tuple[Contact, list[socket.socket]]:
    """Binds a TCP port and, if shared memory is allowed, a Unix socket for peers on this host.

    `local_address` is this end of the connection to the coordinator, which peers can most likely
    reach too. `public` says that the coordinator listens beyond loopback.
    """
    offered = address_of(settings.interface) if settings.interface else local_address
    if settings.advertise:
        everywhere = not is_loopback(split_address(settings.advertise, "advertise")[0])
    else:
        # Peers on other hosts will look for us at the coordinator's address; see `place_peers`.
        everywhere = public and is_loopback(offered)
    bound = offered
    if everywhere and not settings.interface:
        bound = "::" if ":" in offered else "0.0.0.0"
    listeners = [stack.enter_context(_bind(bound, port_range(settings.ports)))]
    port = listeners[0].getsockname()[1]
    if settings.advertise:
        offered, port = split_address(settings.advertise, "advertise", port)

    name = ""
    if settings.transport == "auto":
        name = f"gangline-{secrets.token_hex(12)}"
        listeners.append(stack.enter_context(socket.socket(socket.AF_UNIX)))
        listeners[1].bind(f"\0{name}")
        listeners[1].listen(socket.SOMAXCONN)
    for listener in listeners:
        listener.setblocking(False)
    cpu = cores.affinity(), tuple(cores.quotas())
    return Contact(offered, port, machine_of(settings), name, *cpu), listeners


def machine_of(settings: Settings) -> str:
    """Returns KERNEL:NETWORK_NAMESPACE/HOST. Members with equal values may share memory."""
    return f"{this_machine()}/{settings.host}"


def own_addresses() -> list[str]:
    """Returns the addresses of this machine's interfaces that are up, and that others could use."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name.partition(":")[0] in up and entry.family in _IP_FAMILIES
        if "%" not in entry.address and not is_loopback(entry.address)  # "%" marks a link-local one
    ]


def place_peers(
    contacts: Sequence[Contact], rank: int, coordinator: str
) -> list[tuple[str, int, str, int, int]]:
    """Returns the peers as the engine takes them.

    A peer is (address, port, Unix socket, host, machine). The last two are small numbers: peers of
    one host can share memory, and peers of one machine share a kernel and a network namespace.
    """
    hosts: dict[str | int, int] = {}
    machines: dict[str, int] = {}
    here = contacts[rank].machine.partition("/")[0]
    peers = []
    for index, contact in enumerate(contacts):
        machine = contact.machine.partition("/")[0]
        # A member that joined over loopback shares the coordinator's machine.
        remote_loopback = machine != here and is_loopback(contact.address)
        peers.append(
            (
                coordinator if remote_loopback else contact.address,
                contact.port,
                contact.socket,
                hosts.setdefault(contact.machine if contact.socket else index, len(hosts)),
                machines.setdefault(machine, len(machines)),
            )
        )
    return peers


def address_of(interface: str) -> str:
    """Returns the address of a local interface that is given by its name or its address."""
    if interface == "127.0.0.1":
        return interface
    import psutil

    known = {
        name: [entry.address for entry in entries if entry.family in _IP_FAMILIES]
        for name, entries in psutil.net_if_addrs().items()
    }
    if known.get(interface):
        return known[interface][0]
    if any(interface in addresses for addresses in known.values()):
        return interface
    usable = ", ".join(f"{name} ({addresses[0]})" for name, addresses in known.items() if addresses)
    raise JoinError(f"interface is {interface!r}, but this host has only {usable}")


def _bind(address: str, ports: range) -> socket.socket:
    """Listens on the first of `ports` that is free."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server(
                (address, port),
                family=family,
                backlog=socket.SOMAXCONN,
                dualstack_ipv6=address == "::",
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise JoinError(f"cannot listen on {address}: {error.strerror}") from None
    raise JoinError(
        f"every port from {ports[0]} to {ports[-1]} is in use on {address}; "
        "give `ports` a range with one for each member on this host"
    )
