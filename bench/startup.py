"""Times how soon 4 workers finish an all-reduce: after a launch, and after one worker's SIGKILL.

Start-up is compared with 4 bare interpreters that import numpy and aiohttp side by side. The
restart is compared with torchrun's, whose workers use Gloo; `gangline run` also runs those same
workers, which shows how much of the difference is the launcher's own.
"""

import contextlib
import importlib.util
import os
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from bench import processes, targets
from bench.targets import Target
from gangline.cli._benchmark.report import table

_WORKERS = 4
_WORKER = str(Path(__file__).with_name("startup_worker.py"))
_TIMEOUT = 120  # seconds for one launch and one restart
_GANGLINE = f"-m gangline run -n {_WORKERS} --max-restarts 1"
# With its default rendezvous, or a store that its workers share, torchrun's restart fails.
_TORCHRUN = (
    f"-m torch.distributed.run --nproc-per-node {_WORKERS} --max-restarts 1 "
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)
_ENV = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}
_OURS, _OURS_WITH_GLOO, _THEIRS = "gangline run, numpy", "gangline run, Gloo", "torchrun, Gloo"
_GANGS = {
    _OURS: (_GANGLINE, "gangline"),
    _OURS_WITH_GLOO: (_GANGLINE, "gloo"),
    _THEIRS: (_TORCHRUN, "gloo"),
}
_BARE = "bare imports"


def time_bare_imports() -> float:
    began = time.monotonic()
    command = [sys.executable, "-c", "import numpy, aiohttp"]
    children = [subprocess.Popen(command, env=os.environ | _ENV) for _ in range(_WORKERS)]
    if {child.wait() for child in children} != {0}:
        sys.exit("numpy or aiohttp cannot be imported")
    return time.monotonic() - began


def time_gang(launcher: str, library: str) -> tuple[float, float]:
    """Returns the seconds until every worker has reduced, from the launch and from a SIGKILL."""
    began = time.monotonic()
    with _output_of([sys.executable, *launcher.split(), _WORKER, library]) as lines:
        pids, started = _await_gang(lines)
        killed = time.monotonic()
        os.kill(pids[0], signal.SIGKILL)
        _, restarted = _await_gang(lines)
    return started - began, restarted - killed


@contextlib.contextmanager
def _output_of(command: list[str]) -> Iterator[Iterator[str]]:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with processes.started(command, os.environ | _ENV, **pipes) as launcher:
        watchdog = threading.Timer(_TIMEOUT, launcher.terminate)
        watchdog.start()
        try:
            yield launcher.stdout
        finally:
            watchdog.cancel()


def _await_gang(lines: Iterator[str]) -> tuple[list[int], float]:
    finished: dict[int, float] = {}
    others = []
    for line in lines:
        if match := re.search(rf"reduced (\d+) {_WORKERS} (\S+)", line):
            finished[int(match[1])] = float(match[2])
            if len(finished) == _WORKERS:
                return list(finished), max(finished.values())
        else:
            others.append(line)
    sys.exit("the gang did not finish a correct all-reduce:\n" + "".join(others[-30:]))


def main() -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--no-torch", action="store_true", help="time start-up alone")
    options = parser.parse_args()
    with_torch = not options.no_torch
    if with_torch and not importlib.util.find_spec("torch"):
        sys.exit("torchrun is not installed: pip install torch, or pass --no-torch")
    gangs = _GANGS if with_torch else {_OURS: _GANGS[_OURS]}

    time_bare_imports()  # fills the page cache
    bare = []
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in gangs}
    for _ in range(options.repeats):
        bare.append(time_bare_imports())
        for name, gang in gangs.items():
            runs[name].append(run := time_gang(*gang))
            print(f"{name}: start {run[0]:.2f} s, restart {run[1]:.2f} s", file=sys.stderr)
    start = {name: statistics.median(run[0] for run in runs[name]) for name in gangs}
    restart = {name: statistics.median(run[1] for run in runs[name]) for name in gangs}
    start[_BARE] = statistics.median(bare)

    lines = [["", "start, s", "restart, s"], [_BARE, f"{start[_BARE]:.2f}", ""]]
    lines += [[name, f"{start[name]:.2f}", f"{restart[name]:.2f}"] for name in gangs]
    print(table(lines, left=1))
    judged = [Target("start, against bare imports", start[_OURS] / start[_BARE], "at most", 2.5)]
    if with_torch:
        ratio = restart[_OURS] / restart[_THEIRS]
        judged.append(Target("restart, against torchrun", ratio, "at most", 1 / 3))
    targets.conclude(judged, {"start": start, "restart": restart}, options.json)


if __name__ == "__main__":
    main()
