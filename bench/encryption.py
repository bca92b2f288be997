"""What TLS between members costs an all-reduce, on 1 Gbit/s links and on loopback.

The links are those of 4 network namespaces, so this takes root. With --baseline, the Gangline of
another interpreter takes turns too, in the clear.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Sequence

from bench import pool, targets
from bench.network import LINK_BITS_PER_SECOND, SIZE
from bench.targets import Target
from gangline.cli._benchmark.report import format_time, table
from gangline.cli._benchmark.units import format_size
from tests.support import hosts
from tests.support.hosts import Host

PLAIN, TLS, BASELINE = "plain", "TLS", "baseline"
LOOPBACK_SIZES = (8, 64 << 10, SIZE)
NOISE = 1.05  # allowed for, against the baseline

Times = dict[str, float]  # seconds, by way


def measure(
    options: argparse.Namespace,
    members: int,
    sizes: Sequence[int],
    places: Sequence[Host] = (),
    hub: Host | None = None,
) -> dict[int, Times]:
    ways = {PLAIN: {}, TLS: {"tls": True}}
    if options.baseline:
        ways[BASELINE] = {"python": options.baseline}
    turns: dict[int, list[Times]] = {size: [] for size in sizes}
    for _ in range(options.repeats):  # with new processes, since their placement matters
        with contextlib.ExitStack() as stack:
            pools = {
                way: stack.enter_context(pool.start("gangline", members, "tcp", places, hub, **how))
                for way, how in ways.items()
            }
            for size in sizes:
                turns[size].append(
                    {way: pools[way].time_sum(size, options.seconds) for way in ways}
                )
    return {
        size: {way: statistics.median(each[way] for each in turns[size]) for way in ways}
        for size in sizes
    }


def main(argv: list[str] | None = None) -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    parser.add_argument("--baseline", type=targets.interpreter, metavar="PYTHON")
    options = parser.parse_args(argv)
    if reason := hosts.unavailable("shape"):
        sys.exit(reason)
    with hosts.network(4) as net:
        net.shape(LINK_BITS_PER_SECOND)
        shaped = measure(options, 4, [SIZE], net.hosts, net.hub)[SIZE]
    figures = {f"1 Gbit/s, 4 members, {format_size(SIZE)}": shaped}
    for size, times in measure(options, 2, LOOPBACK_SIZES).items():
        figures[f"loopback, 2 members, {format_size(size)}"] = times

    lines = [["case", *(f"{way} (us)" for way in shaped), "TLS's share of the plain rate"]]
    share = 100 * shaped[PLAIN] / shaped[TLS]
    judged = [Target("1 Gbit/s: TLS's share of the plain rate", share, "at least", 95, "%")]
    for case, times in figures.items():
        cells = [format_time(seconds * 1e6) for seconds in times.values()]
        lines.append([case, *cells, f"{times[PLAIN] / times[TLS]:.0%}"])
        if options.baseline:
            ratio = times[PLAIN] / times[BASELINE]
            judged.append(
                Target(f"{case}: plain time over the baseline's", ratio, "at most", NOISE)
            )
    print(table(lines))
    targets.conclude(judged, figures, options.json)


if __name__ == "__main__":
    main()
