"""Opens a member's two connections to the coordinator, and its data ports.

Python keeps the control connection. The heartbeat connection and the data ports belong to native
threads, which go on working while the program holds the GIL. `gangline_coord.protocol.probing` says
how both connections are watched.
"""

import asyncio
import base64
import ipaddress
import logging
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from gangline import _native
from gangline._control import network, tls
from gangline._control.address import Server, folder_of
from gangline._control.errors import JoinError
from gangline._control.registry import registered
from gangline._control.settings import Settings
from gangline_coord.protocol import codec, messages, probing
from gangline_coord.protocol.threads import call_in_thread

_log = logging.getLogger("gangline")

_LONGEST_PROBE_INTERVAL = 2.0  # seconds
_POLL = 0.001  # seconds between looks at the heartbeat connection while it opens; it then grows


class WrongServer(JoinError):
    """What answers is no coordinator, or not one that this member can trust or join."""


@dataclass
class Connection:
    """The control connection, with the native threads that were started for it."""

    control: aiohttp.ClientWebSocketResponse
    endpoint: _native.Endpoint
    contact: messages.Contact  # how peers reach this member's data port
    coordinator: str  # the coordinator's IP address
    tls: bool
    probing: bool  # the coordinator answers probes
    unanswered: bool = False  # `watch` has given up on it
    _silence: float = 0.0  # seconds of this process's own time since the last answer to a probe

    async def send(self, message: messages.FromMember) -> None:
        await self.control.send_bytes(codec.encode(message))

    async def receive(self) -> messages.FromCoordinator:
        while (data := await _receive(self.control)) in (probing.ACK, probing.KEEPALIVE):
            if data == probing.ACK:
                self._silence = 0.0
        return codec.decode_from_coordinator(data)

    async def probe(self, settings: Settings) -> None:
        """Sends probes until it is cancelled."""
        with suppress(OSError):  # the reader sees the loss too
            while self.probing:
                await asyncio.sleep(min(settings.liveness / 4, _LONGEST_PROBE_INTERVAL))
                await self.control.send_bytes(b"")

    async def watch(self, settings: Settings) -> None:
        """Waits until either connection has gone unanswered for too long, and makes `receive` fail.

        Time is counted in steps, so a stop of the process or a wait for the GIL costs one step.
        """
        inflow = probing.Inflow(self.control.get_extra_info("socket"))
        while max(self._silence, self.endpoint.heartbeat.silence) <= coordinator_timeout(settings):
            before = time.monotonic()
            await asyncio.sleep(probing.STEP)
            self._silence += min(time.monotonic() - before, 1.1 * probing.STEP)
            if inflow.is_pouring() or not self.probing:
                self._silence = 0.0
        self.unanswered = True
        _shut_down(self.control)


def coordinator_timeout(settings: Settings) -> float:
    """Returns the seconds for which the coordinator may stay silent before it counts as lost.

    After an outage that is just short of `liveness`, TCP may wait as long again before it resends.
    """
    return 2 * settings.liveness + 3


@asynccontextmanager
async def connect(settings: Settings, address: str, token: str | None) -> AsyncIterator[Connection]:
    """Connects once. Raises OSError if a later try may succeed, and JoinError if none can."""
    server = Server.parse(address)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with AsyncExitStack() as stack:
        async with asyncio.timeout(coordinator_timeout(settings)):
            control = await _open_control(server, token, headers, stack)
            hello = messages.Hello(
                messages.VERSION, settings.liveness, inspectable=True, probing=True
            )
            await control.send_bytes(codec.encode(hello))
            welcome = codec.decode_from_coordinator(await _receive(control))
            if not isinstance(welcome, messages.Welcome):
                raise JoinError(getattr(welcome, "message", f"{address} did not welcome us"))
            if settings.trace and folder_of(settings.address or "") and not welcome.traces_all:
                _log.warning("no trace will be written: in a folder, every member must set `trace`")
            if not welcome.probing:
                _log.warning(
                    "the coordinator at %s is of an older release, with which a connection that "
                    "goes silent can hang a barrier; upgrade it",
                    address,
                )
            connection = _start_threads(settings, server, control, headers, welcome)
            stack.callback(connection.endpoint.close)
            await _await_heartbeat(connection.endpoint)
        # `gangline status` gets the IP address, unless it needs the name to verify a certificate.
        found = (
            server
            if server.tls and not server.pinned
            else replace(server, host=connection.coordinator)
        )
        stack.enter_context(registered(str(found), token, settings.group))
        yield connection


async def _open_control(
    server: Server, token: str | None, headers: dict[str, str], stack: AsyncExitStack
) -> aiohttp.ClientWebSocketResponse:
    async def check(response: aiohttp.ClientResponse) -> None:
        stack.callback(response.close)  # or aiohttp logs an "Unclosed connection"
        if response.connection and (transport := response.connection.transport):
            # A graceful close would wait for the peer, and TLS has to flush its goodbye first.
            stack.callback(transport.abort)
        if (
            response.status == 401
            and token
            and "Authorization" not in response.request_info.headers
        ):
            # aiohttp has followed a redirect to another server, and has kept the token from it.
            other = response.url.origin()
            raise WrongServer(f"{server.authority} redirects to {other}; give that as the address")
        await _explain_refusal(response)

    try:
        context = tls.context_for(server, token)
    except ValueError as error:
        raise JoinError(str(error)) from None
    # The default resolver is aiodns where that is installed, and its thread would outlive us.
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver(), ssl=context or False)
    session = await stack.enter_async_context(
        aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=check)
    )
    try:
        return await session.ws_connect(server.url + messages.CONTROL_PATH, max_msg_size=0)
    except aiohttp.ClientError as error:
        reached = isinstance(error, aiohttp.ClientSSLError) or not isinstance(
            error, aiohttp.ClientConnectorError
        )
        if reached and (why := await call_in_thread(tls.explain, server, error.__cause__ or error)):
            raise WrongServer(why) from None
        if isinstance(error, aiohttp.ClientResponseError):
            raise WrongServer(
                f"{server.authority} is not a Gangline coordinator, or a proxy there does not pass "
                f"WebSockets on: {error.message} (HTTP status {error.status})"
            ) from None
        raise ConnectionError(str(error)) from None


async def _explain_refusal(response: aiohttp.ClientResponse) -> None:
    """Raises with the coordinator's own explanation, if it has refused the upgrade."""
    if response.status in (401, 403, 429, 503):
        text = (await response.content.read(1000)).decode(errors="replace").strip()
        message = f"the coordinator at {response.url.authority} refused this member: {text}"
        raise WrongServer(message) if response.status < 429 else ConnectionError(message)
    if response.status >= 500:
        raise ConnectionError(f"HTTP status {response.status}")


async def _receive(control: aiohttp.ClientWebSocketResponse) -> bytes:
    frame = await control.receive()
    if frame.type is not aiohttp.WSMsgType.BINARY:
        raise ConnectionError("the connection closed")
    data: bytes = frame.data
    return data


def _shut_down(control: aiohttp.ClientWebSocketResponse) -> None:
    """Makes the reader and the writer fail, whatever they are waiting for."""
    if control_socket := control.get_extra_info("socket"):
        with suppress(OSError):
            control_socket.shutdown(socket.SHUT_RDWR)


def _start_threads(
    settings: Settings,
    server: Server,
    control: aiohttp.ClientWebSocketResponse,
    headers: dict[str, str],
    welcome: messages.Welcome,
) -> Connection:
    """Opens the data ports, and starts the threads that answer them and that send heartbeats.

    Heartbeats go to the IP address that the control connection has reached. Under TLS they trust
    the one certificate that was verified there, so the engine needs no authorities of its own.
    """
    control_socket, session = map(control.get_extra_info, ("socket", "ssl_object"))
    if control_socket is None or (server.tls and session is None):
        raise ConnectionError("the connection closed")
    peer: Any = control_socket.getpeername()
    scope = f"%{peer[3]}" if len(peer) > 3 and peer[3] else ""
    with ExitStack() as stack:
        local = control_socket.getsockname()[0]
        contact, listeners = network.listen(settings, local, welcome.public, stack)
        try:
            endpoint = _native.Endpoint(
                [listener.fileno() for listener in listeners],
                control_socket.fileno(),
                peer[0] + scope,
                peer[1],
                _upgrade_request(server, headers | {messages.HEARTBEAT_HEADER: welcome.key}),
                session.getpeercert(binary_form=True) if server.tls else b"",
                _server_name(session.server_hostname) if server.tls else "",
                settings.liveness,
                coordinator_timeout(settings),
            )
        except RuntimeError as error:
            raise JoinError(str(error)) from None
    return Connection(control, endpoint, contact, peer[0], server.tls, welcome.probing)


def _upgrade_request(server: Server, headers: dict[str, str]) -> str:
    headers = headers | {
        "Host": server.authority,
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
    }
    lines = [f"GET {messages.HEARTBEAT_PATH} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "\r\n"])


def _server_name(host: str) -> str:
    """TLS names a server to a proxy that serves several, but never by an IP address."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host
    return ""


async def _await_heartbeat(endpoint: _native.Endpoint) -> None:
    """A member that joined without this connection would end its first generation."""
    pause = _POLL
    while not (status := endpoint.heartbeat).connected:
        if status.trouble:
            why = status.trouble.decode(errors="replace")
            raise ConnectionError(f"the heartbeat connection has failed: {why!r}")
        await asyncio.sleep(pause)
        pause = min(pause * 1.2, 0.05)
