"""The two WebSockets of a member. Neither handler waits for anything but its next message."""

from collections.abc import Callable

from aiohttp import WSCloseCode, WSMsgType, web

from ..core import Note
from ..protocol import codec, limits
from ..protocol.messages import HEARTBEAT_HEADER, Refused
from .driver import Driver
from .guard import ConnectionGuard
from .sender import PONG, Sender, frame


class _Socket(web.WebSocketResponse):
    """A WebSocket that reports an oversized or malformed frame, so the member can be told why.

    aiohttp would close the connection with nothing but a numeric code.
    """

    def __init__(self, max_bytes: int) -> None:
        super().__init__(compress=False, autoping=False, max_msg_size=max_bytes + 1)
        self._max_bytes = max_bytes
        self.on_violation: Callable[[str], None] = lambda why: None

    async def open(self, request: web.Request) -> Sender:
        transport = request.transport
        writer = await self.prepare(request)
        assert transport is not None
        self._sender = Sender(transport, writer.drain)
        return self._sender

    async def next(self) -> bytes | None:
        """The next message, or None when the connection has closed."""
        while (message := await self.receive()).type in (WSMsgType.PING, WSMsgType.PONG):
            if message.type is WSMsgType.PING:  # from a proxy
                self._sender.write(frame(bytes(message.data), PONG))
        if message.type is WSMsgType.BINARY:
            data: bytes = message.data
            return data
        if message.type is WSMsgType.TEXT:
            raise codec.ProtocolError("a frame is TEXT, and only BINARY is allowed")
        return None

    async def close(
        self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True
    ) -> bool:
        if code == WSCloseCode.MESSAGE_TOO_BIG:
            self.on_violation(f"a message is larger than the limit of {self._max_bytes} bytes")
        elif code != WSCloseCode.OK:
            self.on_violation("a WebSocket frame is malformed")
        return True  # the sender closes the connection, without waiting for the other end


async def control(
    driver: Driver, guard: ConnectionGuard, request: web.Request
) -> web.StreamResponse:
    socket = _Socket(limits.MAX_MESSAGE)
    sender = await socket.open(request)
    member = None

    def reject(why: str) -> None:
        if member is None:
            sender.write(frame(codec.encode(Refused(why))))
            driver.record(Note("refused", None, why))
        else:
            driver.apply(driver.machine.reject(driver.clock.now(), member, why))

    socket.on_violation = reject
    try:
        if (data := await socket.next()) is not None:
            hello = codec.decode_hello(data)
            member = driver.welcome(sender, hello)
            unjoined = True
            while (data := await socket.next()) is not None:
                if hello.probing and not data:
                    sender.acknowledge()
                    continue
                driver.receive(member, codec.decode_from_member(data))
                if unjoined and (known := driver.machine.members.get(member)) and known.group:
                    unjoined = False
                    guard.mark_joined(request)
    except codec.ProtocolError as error:
        reject(str(error))
    finally:
        if member is not None:
            driver.apply(driver.machine.disconnect(driver.clock.now(), member))
        sender.close()
    return socket


async def heartbeat(
    driver: Driver, guard: ConnectionGuard, request: web.Request
) -> web.StreamResponse:
    connections = driver.claim_heartbeat(request.headers.get(HEARTBEAT_HEADER, ""))
    if connections is None:
        raise web.HTTPForbidden(text=f"{HEARTBEAT_HEADER} is unknown, or is in use already.")
    member, number = connections.member, connections.opened
    socket = _Socket(limits.MAX_BEAT)
    sender = await socket.open(request)
    # A member may dial several at once, so a later one counts only when it brings a heartbeat.
    if number == 1:
        connections.move_to(number, sender)
        guard.mark_joined(request)

    def reject(why: str) -> None:
        driver.apply(driver.machine.reject(driver.clock.now(), member, why))

    socket.on_violation = reject
    try:
        while member in driver.machine.members and (data := await socket.next()) is not None:
            if connections.probing and not data:
                driver.apply(driver.machine.disconnect(driver.clock.now(), member))
                break
            if not connections.move_to(number, sender):
                break
            guard.mark_joined(request)
            sender.acknowledge()
            driver.apply(
                driver.machine.receive(driver.clock.now(), member, codec.decode_beat(data))
            )
    except codec.ProtocolError as error:
        reject(str(error))
    finally:
        if not connections.probing:  # or else it opens another
            driver.apply(driver.machine.lose_heartbeat(driver.clock.now(), member))
        sender.close()
    return socket
