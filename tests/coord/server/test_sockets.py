"""Bad input gets a clear answer, and disturbs no running group."""

import asyncio
import struct

import msgspec
import pytest

from gangline_coord.protocol import codec, limits, probing
from gangline_coord.protocol import messages as m
from gangline_coord.server import guard
from tests.support import fuzz
from tests.support.simulated import Socket, barrier


class Raw(bytes):
    """Bytes that go on the wire as they are, and not inside a WebSocket frame."""


HELLO = codec.encode(m.Hello(m.VERSION, 10))
NESTED = b"\x82\xa4type\xa5Usage\xa1x" + b"\x91" * 4_000_000 + b"\xc0"
TEXT = Raw(struct.pack("!BBI", 0x81, 0x85, 0) + b"hello")
TOO_LARGE = Raw(struct.pack("!BBQI", 0x82, 0xFF, limits.MAX_MESSAGE + 2, 0))  # only the header


async def until_closed(socket):
    with pytest.raises(ConnectionResetError):
        while True:
            await socket.read()


@pytest.mark.parametrize(
    ("greet", "data", "words"),
    [
        (
            False,
            msgspec.msgpack.encode({"version": 9}),
            "version 9 and the coordinator version 1",
        ),
        (False, b"\xc1", "malformed"),
        (False, TEXT, "only BINARY"),
        (False, TOO_LARGE, f"limit of {limits.MAX_MESSAGE} bytes"),
        (True, TOO_LARGE, f"limit of {limits.MAX_MESSAGE} bytes"),
        (True, NESTED, "nested too deeply"),
        (True, msgspec.msgpack.encode({"type": "Join", "group": 5}), "$.group"),
        (True, HELLO, "Hello twice"),
        (True, Raw(b"\xff\xff\xff\xff"), "frame is malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_message_is_refused_by_name(address, gang, greet, data, words):
    members = await gang(address)
    stranger = await Socket.open(address, m.CONTROL_PATH)
    if greet:
        await stranger.write(HELLO)
        await stranger.expect(m.Welcome)
    if isinstance(data, Raw):
        stranger.transport.write(data)
    else:
        await stranger.write(data)
    assert words in (await stranger.expect(m.Refused)).message
    await until_closed(stranger)
    await barrier(members)


async def test_seeded_malformed_messages_leave_a_group_undisturbed(address, gang):
    members = await gang(address)
    refusals = await fuzz.send_malformed(address, "g", members[0].generation_id, 500, seed=0)
    assert refusals.total() == 500 and refusals.keys() == {"first", "control", "heartbeat"}
    await barrier(members)


async def test_the_largest_value_is_exchanged(address, gang):
    members = await gang(address)
    values = [b"x" * limits.MAX_VALUE, b"y" * 300]
    for member, value in zip(members, values, strict=True):
        await member.arrive("exchange", value)
    for member in members:
        assert (await member.control.expect(m.Release)).values == values


@pytest.mark.parametrize("connection", ["control", "heartbeat"])
async def test_losing_either_connection_is_the_death_of_an_old_member(address, gang, connection):
    a, b = await gang(address, probing=False)
    getattr(b, connection).abort()
    ended = await a.control.expect(m.Ended)
    assert (ended.reason, ended.rank) == ("died", 1)
    await until_closed(b.control), await until_closed(b.heartbeat)


async def test_a_leave_counts_even_if_the_heartbeat_connection_closes_first(address, gang):
    a, b = await gang(address, probing=False)
    b.heartbeat.transport.close()
    await b.send(m.Leave(b.generation_id, {0: 0}))
    b.control.transport.close()
    await a.arrive()
    assert (await a.control.expect(m.Ended)).reason == "left"


async def test_a_frozen_member_is_told_on_the_connection_that_it_keeps(address, gang):
    member, other = await gang(address, liveness=0.5)
    member.freeze()
    assert (await member.control.expect(m.Ended)).reason == "unresponsive"
    answers = []
    with pytest.raises(TimeoutError):
        while True:
            answers.append(await asyncio.wait_for(member.heartbeat.read(), 0.2))
    assert set(answers) == {b""}
    for each in (other, member):
        await each.join("g", 2)
    assert (await member.formed()).generation == 1


async def test_heartbeats_move_to_a_later_connection_and_never_back(address):
    control = await Socket.open(address, m.CONTROL_PATH)
    await control.write(codec.encode(m.Hello(m.VERSION, 10, probing=True)))
    key = {m.HEARTBEAT_HEADER: (await control.expect(m.Welcome)).key}
    first, late, chosen, unused = [
        await Socket.open(address, m.HEARTBEAT_PATH, key) for _ in "1234"
    ]
    beat = codec.encode(m.Beat(0, []))
    await chosen.write(beat)
    assert await chosen.read() == probing.ACK
    await late.write(beat)
    for replaced in (first, late):
        with pytest.raises(ConnectionResetError):
            await replaced.read()
    unused.abort()
    await control.write(b"")
    assert await control.read() == probing.ACK
    await chosen.write(b"")  # the member gives up
    await until_closed(control)


async def test_a_heartbeat_connection_needs_a_key_that_is_not_in_use(address):
    with pytest.raises(ConnectionRefusedError, match="403"):
        await Socket.open(address, m.HEARTBEAT_PATH, {m.HEARTBEAT_HEADER: "guess"})


async def test_a_member_that_stops_reading_is_dropped_and_stalls_nobody(address, gang):
    others = await gang(address, group="other")
    deaf, peer = await gang(address, info=bytes(limits.MAX_INFO))
    deaf.control.transport.pause_reading()
    for _ in range(2000):
        await deaf.send(m.Fetch(deaf.generation_id, "roster"))
    await barrier(others)
    ended = await peer.control.expect(m.Ended)
    assert (ended.reason, ended.rank) == ("died", 0)
    await barrier(others)


async def test_a_silent_connection_is_dropped_and_members_stay(address, gang, monkeypatch):
    members = await gang(address)
    monkeypatch.setattr(guard, "IDLE_TIMEOUT", 0.1)
    reader, writer = await asyncio.open_connection(*address.split(":"))
    assert await reader.read() == b""
    writer.close()
    await barrier(members)


async def test_a_crowd_that_never_joins_cannot_lock_members_out(address, gang, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNJOINED", 5)
    crowd = [await Socket.open(address, m.CONTROL_PATH) for _ in range(10)]
    await until_closed(crowd[0])
    await barrier(await gang(address))
    for socket in crowd:
        socket.abort()
