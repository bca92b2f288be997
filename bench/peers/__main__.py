"""The command line of `python -m bench.peers`."""

import argparse
import sys
from dataclasses import asdict

from bench import peers, targets
from bench.peers import job, report
from bench.peers.calls import CALLS
from bench.peers.results import TRANSPORTS, Cell, Run
from bench.processes import BenchmarkError
from gangline.cli._benchmark.units import parse_size
from tests.support import hosts

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20]


def measure(transport: str, ranks: int, options: argparse.Namespace) -> Run:
    plan = {
        "calls": [name for name in CALLS if name in options.calls],
        "sizes": sorted(set(options.sizes)),
        "turns": options.repeats,
        "seconds": options.seconds,
    }
    cells = []
    for result in job.run(options.python, transport, ranks, plan):
        cells += [Cell(result["call"], **cell) for cell in result["cells"]]
        if result["note"]:
            print(f"{result['call']}: {result['note']}", flush=True)
    return Run(transport, ranks, cells)


def main(argv: list[str] | None = None) -> None:
    options = _parse(argv)
    if reason := job.unavailable():
        sys.exit(reason)
    transports = [name for name in TRANSPORTS if name in options.transports]
    if "tcp" in transports and (reason := hosts.unavailable()):
        print(f"Skipping the TCP rows: {reason}")
        transports.remove("tcp")
    print(report.LEGEND, flush=True)
    runs = []
    for transport in transports:
        for ranks in options.ranks:
            print()
            try:
                run = measure(transport, ranks, options)
            except BenchmarkError as error:
                sys.exit(f"{TRANSPORTS[transport]}, {ranks} ranks: {error}")
            if run.cells:
                runs.append(run)
                print(report.as_text(run), flush=True)
    judged = [target for run in runs for target in run.targets()]
    targets.conclude(judged, [asdict(run) for run in runs], options.json)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = targets.parser(peers.__doc__)
    parser.set_defaults(repeats=5)
    add = parser.add_argument
    add("--calls", nargs="+", choices=CALLS, default=CALLS, metavar="CALL", help=", ".join(CALLS))
    add("--sizes", nargs="+", type=_size, default=SIZES, help="of one block, such as 8 4K 1M")
    add("--ranks", nargs="+", type=int, default=[2, 4])
    add("--transports", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)
    add("--seconds", type=float, default=0.04, help="for each turn")
    add(
        "--python",
        type=targets.interpreter,
        default=sys.executable,
        help="the interpreter of the ranks, which may have another version of Gangline",
    )
    options = parser.parse_args(argv)
    if not all(2 <= ranks <= hosts.MAX_HOSTS for ranks in options.ranks):
        parser.error(f"--ranks takes numbers from 2 to {hosts.MAX_HOSTS}")
    return options


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size == 0 or size % 4:
        raise argparse.ArgumentTypeError(f"{text} is not one or more whole float32 elements")
    return size


if __name__ == "__main__":
    main()
