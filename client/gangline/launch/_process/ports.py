"""Finds free ports for child processes to listen on."""

import socket
from contextlib import ExitStack


def reserve_port(host: str) -> socket.socket:
    """Binds a free port without listening, which leaves it to a server that sets SO_REUSEADDR."""
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    reserved = socket.socket(family)
    try:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
    except OSError as error:
        reserved.close()
        raise OSError(error.errno, f"cannot listen on {host}: {error.strerror}") from None
    return reserved


def free_ports(count: int) -> list[int]:
    """Returns distinct loopback ports that are free now. Nothing holds them afterwards."""
    with ExitStack() as stack:
        return [
            stack.enter_context(reserve_port("127.0.0.1")).getsockname()[1] for _ in range(count)
        ]
