"""The time of a small `torch.distributed.all_reduce`, on Gangline's backend and on Gloo.

The backends take turns in the same processes. In a turn the calls run back to back on a tensor of
8 bytes, and the slowest rank counts. A figure is the median turn's time for one call.

    python -m bench.torch_latency
    python -m bench.torch_latency --baseline OTHER_VENV/bin/python
"""

import argparse
import json
import subprocess
import sys

from bench import processes, targets
from gangline.cli._benchmark.report import format_time, table

_MOST_OF_BASELINE = 0.25  # the target, for a baseline that is the first release


def measure(python: str, options: argparse.Namespace) -> dict[str, float]:
    """Returns each backend's microseconds for one call, with the Gangline that `python` has."""
    arguments = map(str, (options.ranks, options.repeats, options.calls))
    command = [python, "-m", "bench.torch_latency_worker", *arguments]
    with processes.started(command, processes.environment(), stdout=subprocess.PIPE) as job:
        output = job.stdout.read()
        if status := job.wait():
            sys.exit(f"the job under {python} ended with the status {status}")
    return json.loads(output.splitlines()[-1])


def main(argv: list[str] | None = None) -> None:
    parser = targets.parser(__doc__)
    parser.set_defaults(repeats=5)
    parser.add_argument("--ranks", type=targets.positive, default=2)
    parser.add_argument("--calls", type=targets.positive, default=1000, help="in each turn")
    parser.add_argument(
        "--baseline",
        type=targets.interpreter,
        metavar="PYTHON",
        help="also measure the Gangline that this interpreter has",
    )
    options = parser.parse_args(argv)
    figures = {"this version": measure(sys.executable, options)}
    judged = []
    if options.baseline:
        figures["baseline"] = measure(options.baseline, options)
        ratio = figures["this version"]["Gangline"] / figures["baseline"]["Gangline"]
        judged = [targets.Target("time over the baseline's", ratio, "at most", _MOST_OF_BASELINE)]
    lines = [[f"8 B, {options.ranks} ranks", "Gangline (us)", "Gloo (us)", "speed-up"]]
    for name, times in figures.items():
        gangline, gloo = times["Gangline"], times["Gloo"]
        lines.append([name, format_time(gangline), format_time(gloo), f"{gloo / gangline:.2f}"])
    print(table(lines, left=1))
    targets.conclude(judged, figures, options.json)


if __name__ == "__main__":
    main()
