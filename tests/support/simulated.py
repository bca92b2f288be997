"""Simulated members, which speak the control protocol over real sockets and have no data path.

They are light enough for one process to hold thousands.
"""

import asyncio
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, Self, TypeVar

import aiohttp

from gangline_coord.protocol import codec, probing
from gangline_coord.protocol import messages as m

T = TypeVar("T")


@contextmanager
def coordinator(*flags: str, **popen: Any) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Runs a coordinator in a process of its own, and yields its address and the process."""
    command = [sys.executable, "-m", "gangline_coord", "--port", "0", *flags]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GANGLINE_")}
    popen["env"] = clean | popen.get("env", {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1], process
        finally:
            process.kill()


class Socket:
    """A WebSocket to the coordinator. Its `transport` lets a test misbehave below the protocol."""

    def __init__(
        self, websocket: aiohttp.ClientWebSocketResponse, response: aiohttp.ClientResponse
    ) -> None:
        self._websocket, self._response = websocket, response
        self.transport = response.connection.transport

    @classmethod
    async def open(cls, address: str, path: str, headers: dict[str, str] | None = None) -> Self:
        """Raises ConnectionRefusedError, with the HTTP status and text if there was an answer."""
        responses = []  # aiohttp shows the response to the handshake only to this hook

        async def inspect(response: aiohttp.ClientResponse) -> None:
            if response.status != HTTPStatus.SWITCHING_PROTOCOLS:
                raise ConnectionRefusedError(f"{response.status} {await response.text()}")
            responses.append(response)

        session = aiohttp.ClientSession(raise_for_status=inspect)
        try:
            url = f"http://{address}{path}"
            websocket = await session.ws_connect(url, headers=headers, max_msg_size=0)
        except BaseException as error:
            await session.close()
            if isinstance(error, aiohttp.ClientConnectorError):
                raise error.os_error from None
            raise
        session.detach()  # the socket outlives its session, and `abort` closes it
        return cls(websocket, responses[0])

    async def write(self, payload: bytes) -> None:
        """Sends a message, or drops it if the connection has closed."""
        with suppress(ConnectionError):
            await self._websocket.send_bytes(payload)

    @contextmanager
    def corked(self) -> Iterator[None]:
        """Holds back what is written in the block, and then sends it all together."""
        connection = self.transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        yield
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

    def abort(self) -> None:
        """Drops the connection at once, as the death of a process does."""
        self.transport.abort()
        self._response.close()

    async def read(self) -> bytes:
        message = await self._websocket.receive()
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise ConnectionResetError("the coordinator closed the connection")
        return message.data

    async def expect(self, kind: type[T]) -> T:
        while (data := await self.read()) in (probing.ACK, probing.KEEPALIVE):
            pass
        message = codec.decode_from_coordinator(data)
        if not isinstance(message, kind):
            raise AssertionError(f"expected {kind.__name__}, got {message!r:.500}")
        return message


class SimulatedMember:
    """A member that sends heartbeats as an idle one does, until it is closed or frozen.

    Its totals say that it spends the share `in_calls` of its time in calls, and sends 1 MB/s.
    """

    def __init__(
        self, control: Socket, heartbeat: Socket, task: m.MemberInfo, hello: m.Hello
    ) -> None:
        self.control, self.heartbeat, self.task = control, heartbeat, task
        self.generation_id = self.calls = 0
        self.positions = [m.Position(m.WORLD, 0, 0, "", "done", False, 0, [])]
        self.in_calls = 0.5
        self._formed = time.monotonic()
        self._liveness, self._period = hello.liveness, hello.liveness / 4
        self._next_probe = time.monotonic() if hello.probing else math.inf
        self._beat()

    @classmethod
    async def connect(
        cls,
        address: str,
        pid: int = 1,
        *,
        liveness: float = 10,
        token: str = "",
        inspectable: bool = False,
        probing: bool = True,
        **task: Any,
    ) -> Self:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        control = await Socket.open(address, m.CONTROL_PATH, headers)
        await control.write(
            codec.encode(hello := m.Hello(m.VERSION, liveness, inspectable, probing))
        )
        welcome = await control.expect(m.Welcome)
        heartbeat = await Socket.open(
            address, m.HEARTBEAT_PATH, headers | {m.HEARTBEAT_HEADER: welcome.key}
        )
        contact = m.Contact("127.0.0.1", 1, "kernel/host", "")
        fields = {"host": f"node-{pid // 8}", "pid": pid, "contact": contact} | task
        return cls(control, heartbeat, m.MemberInfo(**fields), hello)

    def _beat(self) -> None:
        elapsed = round((time.monotonic() - self._formed) * 1e6)
        in_calls = round(elapsed * self.in_calls)
        totals = m.Totals(elapsed, in_calls, in_calls * 3 // 4, self.calls, elapsed)
        beat = codec.encode(m.Beat(self.generation_id, self.positions, totals))
        self._sending = asyncio.create_task(self.heartbeat.write(beat))
        if time.monotonic() >= self._next_probe:
            self._next_probe += min(self._liveness / 4, 2)
            self._probing = asyncio.create_task(self.control.write(b""))
        self._timer = asyncio.get_running_loop().call_later(self._period, self._beat)

    async def send(self, message: m.Message) -> None:
        await self.control.write(codec.encode(message))

    async def join(self, group: str, size: int, **settings: Any) -> None:
        await self.send(m.Join(group, self.task, timeout=300, size=size, **settings))

    async def formed(self) -> m.Formed:
        formed = await self.control.expect(m.Formed)
        self.generation_id, self.calls = formed.generation_id, 0
        self._formed = time.monotonic()
        self._period = min(self._liveness / 4, max(0.4, formed.beat))
        return formed

    async def arrive(self, signature: str = "barrier()", value: bytes | None = None) -> None:
        self.calls += 1
        await self.send(m.Arrive(self.generation_id, m.WORLD, self.calls, signature, 300, value))

    def freeze(self) -> None:
        """Stops the heartbeats, and leaves both connections open."""
        self._timer.cancel()

    def close(self) -> None:
        self.freeze()
        self.control.abort()
        self.heartbeat.abort()


async def connect_all(address: str, count: int, **settings: Any) -> list[SimulatedMember]:
    members: list[SimulatedMember] = []
    while len(members) < count:
        pids = range(len(members), min(count, len(members) + 100))
        members += await asyncio.gather(
            *(SimulatedMember.connect(address, n, **settings) for n in pids)
        )
    return members


async def form(members: list[SimulatedMember], group: str, **settings: Any) -> None:
    for rank, member in enumerate(members):
        await member.join(group, len(members), rank=rank, **settings)
    for member in members:
        await member.formed()


async def barrier(members: list[SimulatedMember]) -> None:
    for member in members:
        await member.arrive()
    for member in members:
        await member.control.expect(m.Release)
