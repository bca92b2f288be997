"""A TCP forwarder on loopback that records what passes, and can drop, delay, change or reset it."""

import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

UP, DOWN = "up", "down"  # from the client, and to it


@dataclass
class Flow:
    """One direction of one connection. Connections are numbered from 0 as they are accepted."""

    number: int
    direction: str
    source: socket.socket
    target: socket.socket
    seen: bytearray = field(default_factory=bytearray)
    is_reset: bool = False


class Forwarder:
    """`edit(flow, data)` returns the bytes to pass on, or None to drop them without a sign.

    It gets empty data at the end of a flow, so it can drop that too.
    """

    def __init__(self, target, edit=lambda flow, data: data):
        self.target, self.edit, self.flows = int(str(target).rpartition(":")[2]), edit, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._listener, *(flow.source for flow in self.flows)):
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def reset(self):
        """Ends every open connection with a reset. New ones are still accepted."""
        flows = list(self.flows)
        for flow in flows:
            flow.is_reset = True
        for flow in flows:
            with suppress(OSError):
                flow.source.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                flow.source.shutdown(socket.SHUT_RD)  # wakes its reader, which closes it

    def has_seen(self, text):
        return any(text in flow.seen for flow in self.flows)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                server.connect_ex(("127.0.0.1", self.target))
                number = len(self.flows) // 2
                for flow in (Flow(number, UP, client, server), Flow(number, DOWN, server, client)):
                    flow.target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.flows.append(flow)
                    threading.Thread(target=self._pump, args=(flow,), daemon=True).start()

    def _pump(self, flow):
        with suppress(OSError):
            while data := flow.source.recv(1 << 16):
                if (edited := self.edit(flow, data)) is not None:
                    flow.target.sendall(edited)
                flow.seen += data
        if flow.is_reset:
            flow.source.close()
        elif self.edit(flow, b"") is not None:
            with suppress(OSError):
                flow.target.shutdown(socket.SHUT_RDWR)


def flipping(direction, offset):
    """Changes the byte at `offset` in one direction of the first connection."""

    def edit(flow, data):
        at = offset - len(flow.seen)
        if (flow.number, flow.direction) != (0, direction) or not 0 <= at < len(data):
            return data
        return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]

    return edit


def throttling(bytes_per_second):
    return lambda flow, data: time.sleep(len(data) / bytes_per_second) or data
