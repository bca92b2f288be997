"""How each end of a member's connections knows that the other end still hears it.

TCP cannot tell. A forwarder may acknowledge bytes and drop them, and a proxy answers keepalives and
WebSocket pings itself. So the signs of life are messages, which only the two ends understand:

    member        sends heartbeats on one connection, and an empty message on the other, a *probe*
    coordinator   answers each with `ACK`
    coordinator   sends `KEEPALIVE` where it has had nothing to answer for a while

Only an `ACK` shows that both directions work. `KEEPALIVE` is for proxies, which would otherwise
close the connections of a member that is stopped or holds the GIL.

A probe and its answer may have to wait behind a large exchange. So a coordinator that is receiving
a large message sends `ACK` unasked, and a member that is receiving one takes that for an `ACK`.
"""

import socket
import sys
from contextlib import suppress
from typing import Any

ACK = b""
KEEPALIVE = b"."
STEP = 0.5  # seconds between either end's looks at a connection

_BYTES_RECEIVED = slice(128, 136)  # tcpi_bytes_received, in Linux's struct tcp_info
_TRICKLE = 1024  # more bytes than the small messages of one step add up to


class Inflow:
    """Tells whether a large message is arriving, which a WebSocket shows only once it is whole."""

    def __init__(self, tcp_socket: Any) -> None:
        self._socket = tcp_socket
        self._received = sys.maxsize

    def is_pouring(self) -> bool:
        """Whether much has arrived since the last call."""
        before = self._received
        with suppress(OSError, ValueError):  # it has closed
            info = self._socket.getsockopt(
                socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop
            )
            self._received = int.from_bytes(info[_BYTES_RECEIVED], sys.byteorder)
        return self._received - before > _TRICKLE
