"""The two WebSockets of a member. Neither handler waits for anything but its next message."""

from collections.abc import Callable

from aiohttp import WSCloseCode, WSMsgType, web

from ..core import Note
from ..protocol import codec, limits
from ..protocol.messages import PULSE_HEADER, Refused
from .door import Door
from .hub import Hub, Outlet, frame

_ACK = frame(b"")


class _Socket(web.WebSocketResponse):
    """Says why before it closes on a frame that is too large or broken, which aiohttp does not."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(compress=False, autoping=False, max_msg_size=max_bytes + 1)
        self._max_bytes = max_bytes
        self.on_violation: Callable[[str], None] = lambda why: None

    async def open(self, request: web.Request) -> Outlet:
        transport = request.transport
        await self.prepare(request)
        assert transport is not None
        return Outlet(transport)

    async def next(self) -> bytes | None:
        """The next message, or None when the connection has closed."""
        message = await self.receive()
        if message.type is WSMsgType.BINARY:
            data: bytes = message.data
            return data
        if message.type in (WSMsgType.TEXT, WSMsgType.PING, WSMsgType.PONG):
            raise codec.ProtocolError(f"a frame is {message.type.name}, and only BINARY is allowed")
        return None

    async def close(
        self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True
    ) -> bool:
        if code == WSCloseCode.MESSAGE_TOO_BIG:
            self.on_violation(f"a message is larger than the limit of {self._max_bytes} bytes")
        elif code != WSCloseCode.OK:
            self.on_violation("a WebSocket frame is malformed")
        return True  # the outlet closes the connection, without waiting for the other end


async def control(hub: Hub, door: Door, request: web.Request) -> web.StreamResponse:
    socket = _Socket(limits.MAX_MESSAGE)
    outlet = await socket.open(request)
    member = None

    def reject(why: str) -> None:
        if member is None:
            outlet.write(frame(codec.encode(Refused(why))))
            hub.record(Note("refused", None, why))
        else:
            hub.apply(hub.core.reject(hub.clock.now(), member, why))

    socket.on_violation = reject
    try:
        if (data := await socket.next()) is not None:
            member = hub.welcome(outlet, codec.decode_hello(data))
            outside = True
            while (data := await socket.next()) is not None:
                message = codec.decode_from_member(data)
                hub.apply(hub.core.receive(hub.clock.now(), member, message))
                if outside and (known := hub.core.members.get(member)) and known.group:
                    outside = False
                    door.let_in(request)
    except codec.ProtocolError as error:
        reject(str(error))
    finally:
        if member is not None:
            hub.apply(hub.core.disconnect(hub.clock.now(), member))
        outlet.close()
    return socket


async def pulse(hub: Hub, door: Door, request: web.Request) -> web.StreamResponse:
    connections = hub.claim_pulse(request.headers.get(PULSE_HEADER, ""))
    if connections is None:
        raise web.HTTPForbidden(text=f"{PULSE_HEADER} names no member that lacks a pulse.")
    member = connections.member
    socket = _Socket(limits.MAX_BEAT)
    outlet = connections.pulse = await socket.open(request)
    door.let_in(request)

    def reject(why: str) -> None:
        hub.apply(hub.core.reject(hub.clock.now(), member, why))

    socket.on_violation = reject
    try:
        while member in hub.core.members and (data := await socket.next()) is not None:
            outlet.write(_ACK)
            hub.apply(hub.core.receive(hub.clock.now(), member, codec.decode_beat(data)))
    except codec.ProtocolError as error:
        reject(str(error))
    finally:
        hub.apply(hub.core.lose_pulse(hub.clock.now(), member))
        outlet.close()
    return socket
