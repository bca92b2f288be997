"""Checks that four healthy members on oversubscribed cores are never reported as failed.

Other work on the machine counts towards the load. Spinning processes make up the rest, so that
more threads want to run than there are cores.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gangline

MEMBERS = 4


def work(group: gangline.Group, seconds: float) -> tuple[int, float]:
    """Returns how many steps it made, and how long the slowest took."""
    x = np.empty(1 << 18, np.float32)
    end = time.monotonic() + seconds
    step, slowest = 0, 0.0
    while not group.all_reduce(np.array(time.monotonic() > end), op="or"):
        started = time.monotonic()
        sum(range(200_000))  # holds the GIL
        x[:] = step % 1000 + group.rank
        if (group.all_reduce(x) != MEMBERS * (step % 1000) + sum(range(MEMBERS))).any():
            raise AssertionError(f"the sum of step {step} is wrong")
        if step % 10 == 0:
            group.barrier()
        time.sleep(0.03)
        step, slowest = step + 1, max(slowest, time.monotonic() - started)
    return step, slowest


def oversubscribe(cores: int, job: Future[object]) -> list[int]:
    """Keeps the run queue above `cores` until `job` is done, and returns samples of its length."""
    samples = []
    with contextlib.ExitStack() as stack:
        spin = [sys.executable, "-c", "while True: pass"]
        spinners = [stack.enter_context(subprocess.Popen(spin)) for _ in range(cores + 1)]
        for spinner in spinners:
            stack.callback(spinner.kill)
        spinning = len(spinners)
        while not job.done():
            time.sleep(0.1)
            runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
            samples.append(runnable)
            wanted = spinning + cores + 1 - min(samples[-10:])
            spinning = min(
                max(wanted if runnable <= cores else min(wanted, spinning), 0), cores + 1
            )
            for index, spinner in enumerate(spinners):
                spinner.send_signal(signal.SIGCONT if index < spinning else signal.SIGSTOP)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    if seconds < 1:
        parser.error("--seconds must be 1 or more")
    cores = os.cpu_count() or 1
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(gangline.run, work, MEMBERS, (seconds,))
        samples = oversubscribe(cores, job)
    steps, slowest = max(job.result())  # a false alarm ends the job, and is raised here
    above = statistics.fmean(sample > cores for sample in samples)
    print(f"No alarm in {seconds} s: {steps} checked steps, the slowest of {slowest:.2f} s.")
    print(
        f"The run queue on {cores} cores: mean {statistics.fmean(samples):.1f}, "
        f"longest {max(samples)}, above {cores} in {above:.0%} of {len(samples)} samples."
    )


if __name__ == "__main__":
    main()
