"""One worker of a pool (see pool.py): joins its library's group, then runs what it is sent."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Client

import gangline
from gangline.cli._benchmark import gloo
from gangline.cli._benchmark.timing import Library, Timing, measure
from gangline.cli._benchmark.work import COLLECTIVES, Load, reduction

SOCKET = "requests"  # the name of the pool's Unix socket in its directory


@dataclass(frozen=True)
class Worker:
    library: Library
    group: gangline.Group | None = None  # None for Gloo


def time_sum(worker: Worker, size: int, budget: float, compress: str | None) -> Timing:
    """Times a float32 sum of `size` bytes in place."""
    library, load = worker.library, Load(size // 4, compress=compress)
    if compress:
        work = COLLECTIVES["all_reduce"].prepare(worker.group, load)
    else:
        work = reduction(library.bind_sum, library.rank, library.size, load)
    return measure(library, work, budget)


@contextlib.contextmanager
def _join_gangline(directory: str, rank: str, size: str, address: str) -> Iterator[Worker]:
    with gangline.join(rank=int(rank), size=int(size)) as group:
        yield Worker(Library.of(group), group)


@contextlib.contextmanager
def _join_gloo(directory: str, rank: str, size: str, address: str) -> Iterator[Worker]:
    from torch.distributed import FileStore

    store = FileStore(f"{directory}/store", int(size))
    with gloo.joined(store, int(rank), int(size), address) as library:
        yield Worker(library)


def main(library: str, directory: str, *place: str) -> None:
    join = {"gangline": _join_gangline, "gloo": _join_gloo}[library]
    with join(directory, *place) as worker, Client(f"{directory}/{SOCKET}") as connection:
        connection.send(worker.library.rank)
        while True:
            try:
                function, args = connection.recv()
            except EOFError:
                return
            connection.send(function(worker, *args))


if __name__ == "__main__":
    main(*sys.argv[1:])
