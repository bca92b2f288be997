"""One member of a crew (see crew.py): joins its library's group, then does what it is sent."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Client
from typing import ClassVar

import gangline
from gangline.cli._benchmark import gloo
from gangline.cli._benchmark.timing import Library, Timing, measure
from gangline.cli._benchmark.work import COLLECTIVES, Load, reduction


@dataclass(frozen=True)
class Member:
    SOCKET: ClassVar = "orders"

    library: Library
    group: gangline.Group | None = None  # None for the other libraries


def time_sum(member: Member, size: int, budget: float, compress: str | None) -> Timing:
    """Times a float32 sum of `size` bytes in place."""
    library, load = member.library, Load(size // 4, compress=compress)
    if compress:
        work = COLLECTIVES["all_reduce"].prepare(member.group, load)
    else:
        work = reduction(library.bind_sum, library.rank, library.size, load)
    return measure(library, work, budget)


@contextlib.contextmanager
def _join_gangline(directory: str, rank: str, size: str, address: str) -> Iterator[Member]:
    with gangline.join(rank=int(rank), size=int(size)) as group:
        yield Member(Library.of(group), group)


@contextlib.contextmanager
def _join_gloo(directory: str, rank: str, size: str, address: str) -> Iterator[Member]:
    from torch.distributed import FileStore

    store = FileStore(f"{directory}/store", int(size))
    with gloo.joined(store, int(rank), int(size), address) as library:
        yield Member(library)


@contextlib.contextmanager
def _join_mpi(directory: str) -> Iterator[Member]:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    yield Member(
        Library(
            world.rank,
            world.size,
            world.Barrier,
            lambda x: partial(world.Allreduce, MPI.IN_PLACE, x),
        )
    )


def main(library: str, directory: str, *place: str) -> None:
    join = {"gangline": _join_gangline, "gloo": _join_gloo, "mpi": _join_mpi}[library]
    with join(directory, *place) as member, Client(f"{directory}/{Member.SOCKET}") as connection:
        connection.send((member.library.rank, os.getpid()))
        while True:
            try:
                function, args = connection.recv()
            except EOFError:
                return
            connection.send(function(member, *args))


if __name__ == "__main__":
    main(*sys.argv[1:])
