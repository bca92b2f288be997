"""The sending half of a member's WebSocket."""

import asyncio
import logging
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..protocol import limits, probing

MAX_QUEUED = 1000  # messages that may wait for a member to read them
CLOSE_WITHIN = 5.0  # seconds for a closed connection to take its last bytes
QUIET_STEPS = 5  # of `probing.STEP`, after which a connection gets a keepalive

_SLICE = 128 << 10  # bytes that are encrypted at once
_BINARY, _CLOSE, PONG = 0x82, 0x88, 0x8A  # the first bytes of frames that are whole messages

_log = logging.getLogger("gangline.coordinator")


def frame(payload: bytes, kind: int = _BINARY) -> bytes:
    """Returns a WebSocket frame, as a server sends it.

    aiohttp can send a frame only from a coroutine, which may wait for the peer. Using it would take
    a queue and a task for each member, and about half as much CPU time again for each barrier.
    Here a message is framed once, and the same bytes are written to any number of members.
    """
    size = len(payload)
    if size < 126:
        return bytes((kind, size)) + payload
    if size < 1 << 16:
        return struct.pack("!BBH", kind, 126, size) + payload
    return struct.pack("!BBQ", kind, 127, size) + payload


_ACK, _KEEPALIVE = frame(probing.ACK), frame(probing.KEEPALIVE)
_CLOSE_FRAME = frame((1000).to_bytes(2), _CLOSE)


class Sender:
    """Writes frames to one member and never waits, so a slow reader cannot stall the rest.

    `drain` waits until the transport has room again. Only `_feed` uses it, in a task of its own.
    """

    __slots__ = ("_drain", "_feeder", "_inflow", "_queued", "_quiet", "_transport", "_waiting")

    def __init__(self, transport: asyncio.Transport, drain: Callable[[], Awaitable[None]]) -> None:
        self._transport = transport
        self._drain = drain if transport.get_extra_info("sslcontext") else None
        self._queued = 0
        self._quiet = 0  # steps since the last acknowledgement
        self._inflow: probing.Inflow | None = None
        self._waiting: list[memoryview] = []  # for `_feed`
        self._feeder: asyncio.Task[None] | None = None

    def write(self, data: bytes) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        unsent = self._unsent()
        self._queued = self._queued + 1 if unsent else 0
        if self._queued > MAX_QUEUED or unsent > limits.MAX_EXCHANGE + limits.MAX_MESSAGE:
            _log.warning("dropped a member that had stopped reading")
            transport.abort()
        elif self._drain and (self._waiting or len(data) > _SLICE):
            if not self._waiting:
                self._feeder = asyncio.create_task(self._feed(self._drain))
            self._waiting.append(memoryview(data))
        else:
            transport.write(data)

    def _unsent(self) -> int:
        buffered = self._transport.get_write_buffer_size()
        return buffered + sum(map(len, self._waiting)) if self._waiting else buffered

    async def _feed(self, drain: Callable[[], Awaitable[None]]) -> None:
        """Hands a TLS transport its bytes a slice at a time.

        Such a transport encrypts all that it is given at once. The values of an exchange, which a
        plain one shares among all members, would take a copy for each, and stall the event loop.
        """
        with suppress(ConnectionError):
            while self._waiting and not self._transport.is_closing():
                self._transport.write(self._waiting[0][:_SLICE])
                await drain()
                await asyncio.sleep(0)
                self._waiting[0] = self._waiting[0][_SLICE:]
                if not self._waiting[0]:
                    del self._waiting[0]
        self._waiting.clear()

    def acknowledge(self) -> None:
        # A member's probes go on while it reads a long message, and their answers could pile up.
        if not (self._queued and self._unsent()):
            self.write(_ACK)
        self._quiet, self._inflow = 0, None

    def keep_alive(self) -> None:
        """Call it once in each `probing.STEP`."""
        self._quiet += 1
        if self._quiet < QUIET_STEPS or self._transport.is_closing():
            return
        self._inflow = self._inflow or probing.Inflow(self._transport.get_extra_info("socket"))
        pouring = self._inflow.is_pouring()
        if (pouring or self._quiet % QUIET_STEPS == 0) and not self._unsent():
            self.write(_ACK if pouring else _KEEPALIVE)

    def close(self) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        if self._waiting and self._feeder:
            self._feeder.add_done_callback(lambda _: self.close())
        else:
            transport.write(_CLOSE_FRAME)
            transport.close()
        # TLS would also wait for the peer's own goodbye.
        if self._drain or transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(CLOSE_WITHIN, transport.abort)
