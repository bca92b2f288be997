"""Simulated members: the real protocol over real sockets, thousands to a process."""

import asyncio
import base64
import os
import struct
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar, cast

from gangline_coord.protocol import codec
from gangline_coord.protocol import messages as m

T = TypeVar("T")
BINARY, CLOSE = 2, 8
_KEY = base64.b64encode(bytes(16)).decode()


@contextmanager
def coordinator(*flags: str, **popen: Any) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """Runs a coordinator as a program, and gives its address and its process."""
    command = [sys.executable, "-m", "gangline_coord", "--port", "0", *flags]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GANGLINE_")}
    popen["env"] = clean | popen.get("env", {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1], process
        finally:
            process.kill()


def frame(payload: bytes, opcode: int = BINARY) -> bytes:
    """A client's frame, with a mask of zeros so that the payload need not change."""
    size = len(payload)
    if size < 126:
        return struct.pack("!BBI", 0x80 | opcode, 0x80 | size, 0) + payload
    if size < 1 << 16:
        return struct.pack("!BBHI", 0x80 | opcode, 0x80 | 126, size, 0) + payload
    return struct.pack("!BBQI", 0x80 | opcode, 0x80 | 127, size, 0) + payload


class Socket(asyncio.Protocol):
    """A WebSocket client. Empty frames, which answer beats, are only counted."""

    def __init__(self) -> None:
        self.inbox: deque[bytes] = deque()
        self.acks = 0
        self.closed = False
        self._buffer = bytearray()
        self._upgraded = False
        self._waiter: asyncio.Future[None] | None = None

    @classmethod
    async def open(cls, address: str, path: str, headers: dict[str, str] | None = None) -> Self:
        host, _, port = address.rpartition(":")
        _, socket = await asyncio.get_running_loop().create_connection(cls, host, int(port))
        fields = {
            "Host": address,
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Key": _KEY,
            "Sec-WebSocket-Version": "13",
        } | (headers or {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        socket.transport.write(f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode())
        response = await socket.read()
        if not response.startswith(b"HTTP/1.1 101"):
            socket.transport.abort()
            raise ConnectionRefusedError((response + socket._buffer).decode())
        return socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._wake()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if not self.inbox and not self._upgraded and (end := buffer.find(b"\r\n\r\n")) >= 0:
            self._upgraded = buffer.startswith(b"HTTP/1.1 101")
            self.inbox.append(bytes(buffer[:end]))
            del buffer[: end + 4]
        while self._upgraded and len(buffer) >= 2:
            start = {126: 4, 127: 10}.get(buffer[1], 2)
            end = start + (buffer[1] if start == 2 else int.from_bytes(buffer[2:start]))
            if len(buffer) < end:
                break
            if end == start:
                self.acks += 1
            elif buffer[0] & 0x0F != CLOSE:
                self.inbox.append(bytes(buffer[start:end]))
            del buffer[:end]
        if self.inbox:
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def write(self, payload: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(frame(payload))

    async def read(self) -> bytes:
        while not self.inbox:
            if self.closed:
                raise ConnectionResetError("the coordinator closed the connection")
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.inbox.popleft()

    async def expect(self, kind: type[T]) -> T:
        message = codec.decode_from_coordinator(await self.read())
        if not isinstance(message, kind):
            raise AssertionError(f"expected {kind.__name__}, got {message!r:.500}")
        return message


class SimulatedMember:
    """Beats four times in each `liveness`, as an idle member does, until it is closed or frozen."""

    def __init__(self, control: Socket, pulse: Socket, task: m.Task, liveness: float) -> None:
        self.control, self.pulse, self.task = control, pulse, task
        self.generation_id = self.calls = 0
        self.positions = [m.Position(m.WORLD, 0, 0, "", "done", False, 0, [])]
        self._period = liveness / 4
        self.beat()

    @classmethod
    async def connect(
        cls, address: str, pid: int = 1, *, liveness: float = 10, token: str = "", **task: Any
    ) -> Self:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        control = await Socket.open(address, m.CONTROL_PATH, headers)
        control.write(codec.encode(m.Hello(m.VERSION, liveness)))
        welcome = await control.expect(m.Welcome)
        pulse = await Socket.open(address, m.PULSE_PATH, headers | {m.PULSE_HEADER: welcome.key})
        contact = m.Contact("127.0.0.1", 1, "kernel/host", "")
        fields = {"host": f"node-{pid // 8}", "pid": pid, "contact": contact} | task
        return cls(control, pulse, m.Task(**fields), liveness)

    def beat(self) -> None:
        self.pulse.write(codec.encode(m.Beat(self.generation_id, self.positions)))
        self._timer = asyncio.get_running_loop().call_later(self._period, self.beat)

    def send(self, message: m.Message) -> None:
        self.control.write(codec.encode(message))

    def join(self, group: str, size: int, **settings: Any) -> None:
        self.send(m.Join(group, self.task, timeout=300, size=size, **settings))

    async def formed(self) -> m.Formed:
        formed = await self.control.expect(m.Formed)
        self.generation_id, self.calls = formed.generation_id, 0
        return formed

    def arrive(self, signature: str = "barrier()", value: bytes | None = None) -> None:
        self.calls += 1
        self.send(m.Arrive(self.generation_id, m.WORLD, self.calls, signature, 300, value))

    def freeze(self) -> None:
        self._timer.cancel()

    def close(self) -> None:
        self.freeze()
        self.control.transport.abort()
        self.pulse.transport.abort()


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
        member.join(group, len(members), rank=rank, **settings)
    for member in members:
        await member.formed()


async def barrier(members: list[SimulatedMember]) -> None:
    for member in members:
        member.arrive()
    for member in members:
        await member.control.expect(m.Release)
