"""What the engine costs besides time on the wire, over shared memory and over TCP.

fusion   an all-reduce of 200 arrays of 4 KiB as a list, against one array of 800 KiB
idle     the CPU time of a member that waits 5 s for a late peer
overlap  how much of an asynchronous all-reduce is left to wait for after Python has computed
memory   the most memory that a member needs beside its array of 512 MiB, shared segments included
kill     the longest time from a SIGKILL during an all-reduce until the last survivor raises
"""

import dataclasses
import os
import re
import signal
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import gangline
from bench import pool, targets
from bench.peers.results import TRANSPORTS
from bench.pool_worker import Worker
from bench.processes import BenchmarkError
from bench.targets import Target
from gangline.cli._benchmark.timing import Timing, measure
from gangline.cli._benchmark.work import Load, reduction

PIECES, PIECE_BYTES = 200, 4 << 10
IDLE_SECONDS = 5
BUSY_BYTES = 64 << 20
LARGE_BYTES = 512 << 20


def fusion(transport: str, repeats: int) -> Iterator[Target]:
    for ranks in (2, 4):
        with pool.start("gangline", ranks, transport) as workers:
            ratios = [
                workers.time(_time_list, 0.2) / workers.time_sum(PIECES * PIECE_BYTES, 0.2)
                for _ in range(repeats)
            ]
        what = f"time of a list over that of one array, {ranks} ranks"
        yield Target(what, statistics.median(ratios), "at most", 2)


def _time_list(worker: Worker, budget: float) -> Timing:
    library, length = worker.library, PIECE_BYTES // 4
    whole = reduction(library.bind_sum, library.rank, library.size, Load(PIECES * length))
    # Gaps keep the pieces apart, as separately allocated arrays would be.
    pieces = np.empty((PIECES, length + 4), np.float32)[:, :length]
    work = dataclasses.replace(
        whole,
        call=partial(worker.group.all_reduce, list(pieces)),
        target=pieces,
        initial=whole.initial.reshape(pieces.shape),
    )
    return measure(library, work, budget)


def idle(transport: str, repeats: int) -> Iterator[Target]:
    with pool.start("gangline", 2, transport) as workers:
        share = workers.run(_wait_for_late_peer)[0]
    yield Target("share of a core while waiting", 100 * share, "at most", 2, "%")


def _wait_for_late_peer(worker: Worker) -> float:
    x = np.ones(1 << 18, np.float32)
    worker.group.all_reduce(x)
    if worker.group.rank == 1:
        time.sleep(IDLE_SECONDS)
    wall, cpu = time.perf_counter(), time.process_time()
    worker.group.all_reduce(x)
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def overlap(transport: str, repeats: int) -> Iterator[Target]:
    with pool.start("gangline", 2, transport) as workers:
        blocking = workers.time_sum(BUSY_BYTES, 0.2)
        # The engine shares its cores with the computation, which must therefore last
        # longer than a blocking call does.
        waits = [max(workers.run(_wait_after_computing, 4 * blocking)) for _ in range(repeats)]
    share = 100 * statistics.median(waits) / blocking
    yield Target("share of a blocking call's time left to wait", share, "at most", 10, "%")


def _wait_after_computing(worker: Worker, seconds: float) -> float:
    """Returns the time to start a call and to wait for it. Python holds the GIL in between."""
    x = np.ones(BUSY_BYTES // 4, np.float32)
    worker.library.barrier()
    start = time.perf_counter()
    future = worker.group.all_reduce_async(x)
    computing = time.perf_counter()
    while (computed := time.perf_counter()) < computing + seconds:
        sum(range(1000))
    future.result()
    waited = time.perf_counter() - start - (computed - computing)
    _check_sum_of_ones(x, worker)
    return waited


def memory(transport: str, repeats: int) -> Iterator[Target]:
    for ranks in (2, 4):
        with pool.start("gangline", ranks, transport) as workers:
            extra = max(workers.run(_extra_bytes))
        yield Target(
            f"extra memory per member, {ranks} ranks", extra / 2**20, "at most", 32, " MiB"
        )


def _extra_bytes(worker: Worker) -> int:
    x = np.ones(LARGE_BYTES // 4, np.float32)
    before = _status("VmRSS") - _status("RssShmem")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
    worker.group.all_reduce(x)
    peak = _status("VmHWM")
    _check_sum_of_ones(x, worker)
    return peak - before


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _check_sum_of_ones(x: np.ndarray, worker: Worker) -> None:
    if not x.min() == x.max() == worker.group.size:
        raise BenchmarkError(f"a sum of ones gave {x.min()} to {x.max()}")


def kill(transport: str, repeats: int) -> Iterator[Target]:
    worst = max(_seconds_until_all_raise(transport, victim=repeat % 4) for repeat in range(repeats))
    yield Target("SIGKILL until 3 survivors raise", 1e3 * worst, "at most", 100, " ms")


def _seconds_until_all_raise(transport: str, victim: int) -> float:
    with pool.start("gangline", 4, transport) as workers:
        workers.time_sum(BUSY_BYTES, 0)  # opens the links
        workers.submit(_reduce_until_aborted)
        time.sleep(0.5)
        killed = time.monotonic()
        os.kill(workers.pids[victim], signal.SIGKILL)
        answers = workers.results([rank for rank in range(4) if rank != victim])
    if {blamed for _, blamed in answers} != {victim}:
        raise BenchmarkError(f"rank {victim} was killed, but the survivors said {answers}")
    return max(raised for raised, _ in answers) - killed


def _reduce_until_aborted(worker: Worker) -> tuple[float, int | None]:
    x = np.ones(BUSY_BYTES // 4, np.float32)
    try:
        for _ in range(10_000):
            worker.group.all_reduce(x, "mean")
    except gangline.GroupAborted as error:
        return time.monotonic(), error.rank
    raise BenchmarkError("no call was aborted")


CASES = {"fusion": fusion, "idle": idle, "overlap": overlap, "memory": memory, "kill": kill}


def main(argv: list[str] | None = None) -> None:
    parser = targets.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    options = parser.parse_args(argv)
    judged = []
    for case in options.cases:
        for transport in options.transports:
            print(f"measuring {case} on {TRANSPORTS[transport]}", flush=True)
            for target in CASES[case](transport, options.repeats):
                judged.append(
                    dataclasses.replace(target, what=f"{TRANSPORTS[transport]}: {target.what}")
                )
    targets.conclude(judged, None, options.json)


if __name__ == "__main__":
    main()
