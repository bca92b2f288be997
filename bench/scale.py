"""The coordinator under load: `python -m bench.scale [growth] [store] [groups] [fuzz]`.

Each part starts a coordinator, drives simulated members from this process, and prints its figures.
The exit status is 1 if a part misses its target.

    growth  how the times to form, pass a barrier and report a death grow with ten times the members
    store   a barrier, against one on PyTorch's TCPStore
    groups  many small groups side by side, in some of which members die
    fuzz    malformed messages, beside a group that must not be disturbed
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection
from random import Random

import psutil
import uvloop

from gangline_coord.protocol import messages as m
from tests.support import fuzz
from tests.support.simulated import SimulatedMember, barrier, connect_all, coordinator, form

QUIET = ("--log-level", "error")
MAX_GROWTH = 1.5  # a time may grow this many times faster than the number of members
MAX_KB_PER_MEMBER = 60


@contextmanager
def apart(*pids: int) -> Iterator[None]:
    """Keeps servers off this process's core, as if their members were on other hosts."""
    cores = os.sched_getaffinity(0)
    for thread in (thread for pid in pids for thread in psutil.Process(pid).threads()):
        os.sched_setaffinity(thread.id, {min(cores)})
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


async def timed(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return 1000 * (time.perf_counter() - start)


async def kill(victim: SimulatedMember, others: list[SimulatedMember], rank: int) -> None:
    victim.close()
    for member in others:
        ended = await member.control.expect(m.Ended)
        assert (ended.generation_id, ended.reason, ended.rank) == (
            victim.generation_id,
            "died",
            rank,
        )


def report(line: str, met: bool) -> bool:
    print(f"{line}  [{'met' if met else 'MISSED'}]", flush=True)
    return met


async def measure(size: int, rounds: int, idle: float, times: dict[str, list[float]]) -> float:
    """Adds this run's milliseconds to `times`, and returns the coordinator's KB for each member.

    A false alarm would reach a member as a message that it does not expect, which raises.
    """
    with coordinator(*QUIET) as (address, process), apart(process.pid):
        server = psutil.Process(process.pid)
        empty = server.memory_info().rss
        members = await connect_all(address, size)
        for _ in range(rounds):
            times["form"].append(await timed(form(members, "scale")))
            times["barrier"] += [await timed(barrier(members)) for _ in range(3)]
            times["failure"].append(await timed(kill(members.pop(), members, size - 1)))
            members.append(await SimulatedMember.connect(address, size - 1))
        await form(members, "scale")
        await asyncio.sleep(idle)
        await barrier(members)
        memory = (server.memory_info().rss - empty) / size / 1000
        for member in members:
            assert await member.heartbeat.read() == b""  # the coordinator has answered a heartbeat
            member.close()
    return memory


async def growth(options: argparse.Namespace) -> bool:
    few, many = options.members // 10, options.members
    times: dict[int, dict[str, list[float]]] = {few: defaultdict(list), many: defaultdict(list)}
    for idle in (0, 0, options.idle):  # the sizes take turns, since a shared machine's speed drifts
        await measure(few, 2 * options.rounds, 0, times[few])
        memory = await measure(many, options.rounds // 3 + 1, idle, times[many])
    small, large = (
        {name: statistics.median(values) for name, values in times[size].items()}
        for size in (few, many)
    )
    results = [
        report(
            f"{name}: {small[name]:.1f} ms at {few}, {large[name]:.1f} ms at {many}: "
            f"{large[name] / small[name]:.1f} times",
            large[name] / small[name] <= MAX_GROWTH * many / few,
        )
        for name in ("form", "barrier", "failure")
    ]
    line = f"memory: {memory:.1f} KB per member; no false alarm, with {options.idle:g} s idle"
    return report(line, memory <= MAX_KB_PER_MEMBER) and all(results)


def serve_store(pipe: Connection) -> None:
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, it binds every address
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    pipe.send(store.port)
    pipe.recv()


async def store(options: argparse.Namespace) -> bool:
    """Compares barriers with TCPStore's, which is made the way torch.distributed makes it.

    Every client adds to a counter, the last one sets a key, and all wait for that key.
    """
    from torch.distributed import TCPStore

    os.environ["RES_OPTIONS"] = "attempts:0"  # or each client asks DNS for the name of 127.0.0.1
    size = options.members // 5
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve_store, args=[theirs])
    server.start()
    try:
        assert server.pid
        port = ours.recv()
        clients = [TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60)) for _ in range(size)]

        async def store_barrier(name: str) -> None:
            for client in clients:
                if client.add(name, 1) == size:
                    client.set(f"{name}/open", "1")
            for client in clients:
                client.wait([f"{name}/open"])

        with coordinator(*QUIET) as (address, process), apart(process.pid, server.pid):
            members = await connect_all(address, size)
            await form(members, "scale")
            pairs = [
                (await timed(barrier(members)), await timed(store_barrier(str(number))))
                for number in range(3 * options.rounds)
            ]
            for member in members:
                member.close()
    finally:
        server.kill()
        server.join()
    gangline, peer = map(statistics.median, zip(*pairs, strict=True))
    line = f"barrier of {size}: {gangline:.1f} ms, TCPStore {peer:.1f} ms: {gangline / peer:.2f}"
    return report(line, gangline <= peer)


async def groups(options: argparse.Namespace) -> bool:
    """Runs many groups through barriers, while half of them lose a member now and then.

    A member that hears of another group's death gets a message that it does not expect, and raises.
    """

    async def job(address: str, number: int) -> int:
        random, name, deaths = Random(number), f"job-{number}", 0
        members = await connect_all(address, 4)
        await form(members, name)
        for _ in range(10 * options.rounds):
            await barrier(members)
            if number % 2 and random.random() < 0.1:
                rank = random.randrange(4)
                await kill(members.pop(rank), members, rank)
                members.insert(rank, await SimulatedMember.connect(address))
                await form(members, name)
                deaths += 1
        for member in members:
            member.close()
        return deaths

    count = options.members // 25
    with coordinator(*QUIET) as (address, _):
        deaths = sum(await asyncio.gather(*(job(address, number) for number in range(count))))
    line = f"{count} groups of 4, {10 * options.rounds} barriers each: {deaths} deaths"
    return report(f"{line}, each seen only in its own group", deaths > 0)


async def malformed(options: argparse.Namespace) -> bool:
    count = 20 * options.members
    with coordinator(*QUIET) as (address, _):
        members = await connect_all(address, 4)
        await form(members, "target")
        generation_id = members[0].generation_id
        storm = asyncio.create_task(
            fuzz.send_malformed(address, "target", generation_id, count, seed=1)
        )
        while not storm.done():
            await barrier(members)
            await asyncio.sleep(0.01)
        await barrier(members)
        for member in members:
            member.close()
    refused = storm.result().total()
    line = f"{refused} of {count} malformed messages refused"
    return report(f"{line}; one generation passed {members[0].calls} barriers", refused == count)


def main() -> None:
    parts = {"growth": growth, "store": store, "groups": groups, "fuzz": malformed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, all")
    parser.add_argument("--members", type=int, default=5000, help="every part scales with this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--idle", type=float, default=15, help="seconds on heartbeats alone")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"the parts are {', '.join(parts)}, not {', '.join(unknown)}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Real members would not all pause for one garbage collection, so make those rare.
    gc.set_threshold(50_000)
    results = [uvloop.run(parts[name](options)) for name in options.parts or parts]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
