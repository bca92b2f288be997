"""The program that mpiexec starts: one rank of both MPI and Gangline.

It uses only Gangline's public API, so that it also runs against another version of the package.
Rank 0 prints a line of JSON for each call.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from itertools import repeat
from time import perf_counter
from typing import Any

import gangline
from bench.peers.calls import CALLS, Function, Pair, Setup, Unavailable


def time_calls(mpi: Any, call: Function, count: int) -> float:
    """Returns the seconds that the slowest rank took for each of `count` back-to-back calls."""
    mpi.COMM_WORLD.Barrier()
    call()  # untimed, because the other library has just had the caches
    start = perf_counter()
    for _ in repeat(None, count):
        call()
    seconds = perf_counter() - start
    return mpi.COMM_WORLD.allreduce(seconds, mpi.MAX) / count


def estimate(mpi: Any, call: Function, seconds: float) -> float:
    """Returns a first figure for one call, from a small part of a turn of `seconds`."""
    count = 1
    while (each := time_calls(mpi, call, count)) * count < seconds / 8:
        count *= 4
    return each


@contextlib.contextmanager
def placed_for(library: str, mpi: Any) -> Iterator[None]:
    """Binds each rank to a core during MPI's turns, if there is a core for each.

    Open MPI spins, so two of its ranks that drift onto one core take a time slice for each call.
    Gangline runs unbound, as its own launcher leaves it.
    """
    cores = sorted(os.sched_getaffinity(0))
    if library == "mpi" and mpi.COMM_WORLD.size <= len(cores):
        os.sched_setaffinity(0, {cores[mpi.COMM_WORLD.rank]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def take_turns(mpi: Any, pair: Pair, turns: int, seconds: float) -> dict[str, list[float]]:
    """Returns each library's seconds for one call in each turn, and checks results around them."""
    calls = {"gangline": pair.allocating or pair.gangline, "mpi": pair.mpi}

    def check() -> None:
        for library, call in calls.items():
            if wrong := mpi.COMM_WORLD.allreduce(pair.count_wrong(call)):
                raise AssertionError(f"{wrong} elements of the result from {library} are wrong")

    check()
    times = {}
    for library, call in calls.items():
        with placed_for(library, mpi):
            times[library] = [estimate(mpi, call, seconds)]
    for turn in range(turns):
        for library in sorted(calls, reverse=turn % 2 == 1):
            # Every rank has the same times, and so makes the same number of calls. The best time
            # so far sets that number, so that one disturbed estimate cannot shorten every turn.
            count = max(1, round(seconds / min(times[library])))
            with placed_for(library, mpi):
                times[library].append(time_calls(mpi, calls[library], count))
    check()
    return {library: figures[1:] for library, figures in times.items()}


def measure(group: gangline.Group, mpi: Any, name: str, plan: dict[str, Any]) -> dict[str, Any]:
    call, cells, note = CALLS[name], [], None
    for size in plan["sizes"] if call.sized else [0]:
        try:
            pair = call.prepare(Setup(group, mpi, group.rank, group.size, size // 4))
        except Unavailable as reason:
            return {"call": name, "cells": [], "note": f"skipped, because {reason}"}
        if pair.allocating:
            note = "this version of Gangline has no out= here, so it allocates the result"
        try:
            times = take_turns(mpi, pair, plan["turns"], plan["seconds"])
        except Exception as error:
            error.add_note(f"while measuring {name} at {size} bytes")
            raise
        scale = 1e6 / call.transfers
        cells.append({"size": size} | {who: [t * scale for t in ts] for who, ts in times.items()})
    return {"call": name, "cells": cells, "note": note}


def main(plan: dict[str, Any]) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    # Importing torch can hold the GIL for longer than the default liveness on a busy machine.
    with gangline.join(rank=world.rank, size=world.size, liveness=60) as group:
        for name in plan["calls"]:
            result = measure(group, MPI, name, plan)
            if group.rank == 0:
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
