"""The figures of a run, and the speed targets that they must meet."""

import argparse
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.peers.calls import CALLS
from bench.targets import Target
from gangline.cli._benchmark.units import format_size

TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}

_JUDGED_RANKS = 2
_JUDGED_SIZES = {8, 4 << 10}
_LEAST_MEAN_SPEEDUP = 0.9
_LEAST_SPEEDUP = 0.7
_MOST_SYNC_SLOWDOWN = 2


@dataclass(frozen=True)
class Cell:
    """One call at one size, with each library's microseconds in each turn."""

    call: str
    size: int
    gangline: list[float]
    mpi: list[float]

    @property
    def medians(self) -> tuple[float, float]:
        return statistics.median(self.gangline), statistics.median(self.mpi)

    @property
    def speedup(self) -> float:
        gangline, mpi = self.medians
        return mpi / gangline


@dataclass(frozen=True)
class Run:
    """The cells of one mpiexec job, which has one transport and one number of ranks."""

    transport: str
    ranks: int
    cells: list[Cell]

    @property
    def title(self) -> str:
        return f"{TRANSPORTS[self.transport]}, {self.ranks} ranks"

    def sizes(self) -> list[int]:
        return sorted({cell.size for cell in self.cells if CALLS[cell.call].sized}) or [0]

    def by_call(self) -> dict[str, list[Cell]]:
        found = {name: [cell for cell in self.cells if cell.call == name] for name in CALLS}
        return {name: cells for name, cells in found.items() if cells}

    def targets(self) -> Iterator[Target]:
        """Yields the targets for which this run has the cells."""
        small = [
            cell
            for cell in self.cells
            if self.ranks == _JUDGED_RANKS and cell.size in _JUDGED_SIZES
            if CALLS[cell.call].judged
        ]
        for name, call in CALLS.items():
            cells = [cell for cell in small if cell.call == name]
            if len(cells) == len(_JUDGED_SIZES):
                what = f"{self.title}: {call.title}, mean of 8 B and 4 KiB"
                yield Target(what, mean_speedup(cells), "at least", _LEAST_MEAN_SPEEDUP)
        if small:
            worst = min(small, key=lambda cell: cell.speedup)
            where = f"{CALLS[worst.call].title} at {format_size(worst.size)}"
            what = f"{self.title}: worst cell, {where}"
            yield Target(what, worst.speedup, "at least", _LEAST_SPEEDUP)
        for cell in self.by_call().get("sync", []):
            what = f"{self.title}: time of sync over that of MPI's barrier"
            yield Target(what, 1 / cell.speedup, "at most", _MOST_SYNC_SLOWDOWN)


def mean_speedup(cells: list[Cell]) -> float:
    return statistics.geometric_mean(cell.speedup for cell in cells)


def saved(path: str) -> tuple[list[Run], str]:
    """An argparse type: reads the runs and the machine's description from a `--json` file."""
    try:
        document = json.loads(Path(path).read_bytes())
        runs = [
            Run(run["transport"], run["ranks"], [Cell(**cell) for cell in run["cells"]])
            for run in document["figures"]
        ]
        machine = document["machine"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"no figures of bench.peers in {path}: {error}") from None
    if not runs:
        raise argparse.ArgumentTypeError(f"the run that saved {path} measured nothing")
    return runs, machine
