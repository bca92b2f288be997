"""Gangline, Open MPI and Gloo in turn on the same float32 sum, with the same timing loop.

A figure is the median time of one call from Python as rank 0 sees it, with the library's own
barrier before each call. The libraries take turns at each size, and the median turn counts.

    python -m bench.peers --json peers.json
    python -m bench.peers --paths shm --ranks 2 --sizes 4K 1M --libraries gangline mpi
"""

import argparse
import contextlib
import statistics
import sys
from dataclasses import asdict, dataclass

from bench import crew, targets
from bench.targets import NO_SLOWER, Target
from gangline.cli._benchmark.report import format_time, table
from gangline.cli._benchmark.units import format_size, parse_size

PATHS = {"tcp": "TCP", "shm": "shared memory"}
SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
CROWDED = 8  # from so many ranks on, the default is two sizes against Open MPI
CROWDED_SIZES = [8, 1 << 20]
MEAN_SPEEDUPS = {("tcp", 2): 1.8, ("tcp", 4): 1.3, ("shm", 2): 1.6, ("shm", 4): 2.5}


@dataclass(frozen=True)
class Row:
    path: str
    ranks: int
    sizes: list[int]
    microseconds: dict[str, list[float]]  # for each library, by size

    @property
    def title(self) -> str:
        return f"{PATHS[self.path]}, {self.ranks} ranks"

    def speedups(self) -> list[float]:
        """Gangline's over the fastest peer at each size; empty without one of the two."""
        peers = [times for library, times in self.microseconds.items() if library != "gangline"]
        if not peers or "gangline" not in self.microseconds:
            return []
        columns = zip(self.microseconds["gangline"], *peers, strict=True)
        return [min(others) / own for own, *others in columns]

    def targets(self) -> list[Target]:
        """Only those that this row has all the libraries and sizes for."""
        if not set(rivals(self.path, self.ranks)) <= set(self.microseconds):
            return []
        speedups = self.speedups()
        worst, size = min(zip(speedups, self.sizes, strict=True))
        what = f"{self.title}: speed-up at its worst size, {format_size(size)}"
        found = [Target(what, worst, "at least", NO_SLOWER)]
        if self.sizes == SIZES and (bound := MEAN_SPEEDUPS.get((self.path, self.ranks))):
            mean = statistics.geometric_mean(speedups)
            found.append(Target(f"{self.title}: mean speed-up", mean, "at least", bound))
        return found

    def __str__(self) -> str:
        lines = [[f"{self.title} (us)", *map(format_size, self.sizes), ""]]
        for library, times in self.microseconds.items():
            lines.append([crew.NAMES[library], *map(format_time, times), ""])
        if speedups := self.speedups():
            lines[0][-1] = "geometric mean"
            ratios = [*speedups, statistics.geometric_mean(speedups)]
            lines.append(["speed-up over the best peer", *(f"{ratio:.2f}x" for ratio in ratios)])
        return table(lines, left=1)


def rivals(path: str, ranks: int) -> list[str]:
    """The libraries that a row's targets need. Gloo has no shared memory."""
    return ["gangline", "mpi", "gloo"] if path == "tcp" and ranks < CROWDED else ["gangline", "mpi"]


def measure_row(path: str, ranks: int, libraries: list[str], options: argparse.Namespace) -> Row:
    sizes = sorted(set(options.sizes or (SIZES if ranks < CROWDED else CROWDED_SIZES)))
    turns = {library: [[] for _ in sizes] for library in libraries}
    with contextlib.ExitStack() as stack:
        crews = [stack.enter_context(crew.start(library, ranks, path)) for library in libraries]
        for _ in range(options.repeats):
            for index, size in enumerate(sizes):
                for each in crews:
                    turns[each.library][index].append(each.time_sum(size, options.seconds) * 1e6)
            crews.append(crews.pop(0))
    medians = {library: list(map(statistics.median, times)) for library, times in turns.items()}
    return Row(path, ranks, sizes, medians)


def main(argv: list[str] | None = None) -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--ranks", nargs="+", type=targets.positive, default=[2, 4, 8, 16])
    parser.add_argument("--sizes", nargs="+", type=_size, help="such as 8 4K 1M")
    parser.add_argument("--libraries", nargs="+", choices=crew.NAMES)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each turn")
    options = parser.parse_args(argv)
    plan = {
        (path, ranks): [
            library
            for library in dict.fromkeys(options.libraries or rivals(path, ranks))
            if (library, path) != ("gloo", "shm")
        ]
        for ranks in options.ranks
        for path in options.paths
    }
    for library in {library for libraries in plan.values() for library in libraries}:
        if reason := crew.unavailable(library):
            sys.exit(f"{reason}, or choose others with --libraries")
    rows = []
    for (path, ranks), libraries in plan.items():
        if libraries:
            rows.append(measure_row(path, ranks, libraries, options))
            print(f"\n{rows[-1]}", flush=True)
    judged = [target for row in rows for target in row.targets()]
    targets.conclude(judged, [asdict(row) for row in rows], options.json)


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size % 4:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of float32 elements")
    return size


if __name__ == "__main__":
    main()
