"""The sending half of a member's WebSocket."""

import asyncio
import logging
import struct

from ..protocol import limits, probing

MAX_QUEUED = 1000  # messages that may wait for a member to read them
CLOSE_WITHIN = 5.0  # seconds for a closed connection to take its last bytes
QUIET_STEPS = 5  # of `probing.STEP`, after which a connection gets a keepalive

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
    """It never waits, so a slow reader cannot stall the rest."""

    __slots__ = ("_inflow", "_queued", "_quiet", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._queued = 0
        self._quiet = 0  # steps since the last acknowledgement
        self._inflow: probing.Inflow | None = None

    def write(self, data: bytes) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        unsent = transport.get_write_buffer_size()
        self._queued = self._queued + 1 if unsent else 0
        if self._queued > MAX_QUEUED or unsent > limits.MAX_EXCHANGE + limits.MAX_MESSAGE:
            _log.warning("dropped a member that had stopped reading")
            transport.abort()
        else:
            transport.write(data)

    def acknowledge(self) -> None:
        # A member's probes go on while it reads a long message, and their answers could pile up.
        if not self._queued or not self._transport.get_write_buffer_size():
            self.write(_ACK)
        self._quiet, self._inflow = 0, None

    def keep_alive(self) -> None:
        """Call it once in each `probing.STEP`."""
        self._quiet += 1
        if self._quiet < QUIET_STEPS or self._transport.is_closing():
            return
        self._inflow = self._inflow or probing.Inflow(self._transport.get_extra_info("socket"))
        pouring = self._inflow.is_pouring()
        due = pouring or self._quiet % QUIET_STEPS == 0
        if due and not self._transport.get_write_buffer_size():
            self.write(_ACK if pouring else _KEEPALIVE)

    def close(self) -> None:
        transport = self._transport
        if not transport.is_closing():
            transport.write(_CLOSE_FRAME)
            transport.close()
            if transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(CLOSE_WITHIN, transport.abort)
