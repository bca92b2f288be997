"""An all-reduce of GPU arrays, with CUDA IPC and through the host, against Gloo on CUDA tensors.

The ways take turns in the same processes, as in `gangline bench --device cuda`. A figure is the
median turn's time, and in a turn the slowest member counts. Members share the GPUs that there are.

    python -m bench.gpu
"""

import logging
import os
import statistics
import sys
from collections import defaultdict

import gangline
from bench import targets
from gangline.cli._benchmark.report import format_time, table
from gangline.cli._benchmark.sweep import GANGLINE, GLOO, THROUGH_HOST, Outcome, Plan, sweep
from gangline.cli._benchmark.units import format_size, parse_size

_JUDGED_SIZE = 64 << 20
_LEAST_SPEEDUP = {GANGLINE: 10, THROUGH_HOST: 3}
_SECONDS = 0.15  # for each size and way, in each turn


def _turns(group: gangline.Group, plan: Plan, count: int) -> list[Outcome]:
    logging.basicConfig()
    logging.getLogger("gangline.cuda").setLevel(logging.INFO)  # says if CUDA IPC cannot be used
    return [sweep(group, plan, lambda: None) for _ in range(count)]


def measure(members: int, sizes: list[int], turns: int) -> dict[int, dict[str, float]]:
    """Returns the microseconds of each way, by size."""
    plan = Plan(["all_reduce"], sizes, "float32", "sum", None, "cuda", _SECONDS)
    times: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for outcome in gangline.run(_turns, n=members, args=(plan, turns))[0]:
        if outcome.notes:
            sys.exit(" ".join(outcome.notes))
        for row in outcome.rows:
            if row.wrong:
                sys.exit(f"{row.method} gave {row.wrong} wrong elements at {row.bytes} bytes")
            times[row.bytes][row.method].append(row.microseconds)
    return {
        size: {way: statistics.median(each) for way, each in ways.items()}
        for size, ways in times.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--members", type=targets.positive, nargs="+", default=[2, 4])
    sizes = ["4K", "1M", "16M", "64M"]
    parser.add_argument("--sizes", type=parse_size, nargs="+", default=[*map(parse_size, sizes)])
    options = parser.parse_args(argv)
    try:
        cupy = gangline.cuda.require()
    except gangline.GanglineError as error:
        sys.exit(str(error))
    os.environ["_GANGLINE_CUDA_IPC"] = "1"  # for the members
    figures = {n: measure(n, options.sizes, options.repeats) for n in options.members}
    lines, judged = [], []
    for members, by_size in figures.items():
        for size, times in by_size.items():
            lines = lines or [["members", "size", *(f"{way} (us)" for way in times)]]
            lines.append([str(members), format_size(size), *map(format_time, times.values())])
            for way, least in _LEAST_SPEEDUP.items() if size == _JUDGED_SIZE else ():
                what = f"{members} members, {format_size(size)}, {way}: speed-up over Gloo"
                judged.append(targets.Target(what, times[GLOO] / times[way], "at least", least))
    print(table(lines))
    targets.conclude(judged, figures, options.json)
    runtime = cupy.cuda.runtime
    print(f"With {runtime.getDeviceCount()} x {runtime.getDeviceProperties(0)['name'].decode()}.")


if __name__ == "__main__":
    main()
