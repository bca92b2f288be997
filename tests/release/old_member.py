"""One member of release 0.1.0: `python old_member.py PROGRAM SETTINGS_AS_JSON`.

It prints what the program returned, or the error that ended it, as JSON. It runs in an environment
that has only that release, so it must use nothing newer, and nothing else from `tests`.
"""

import json
import os
import signal
import sys

import numpy as np

import gangline


def data(rank):
    return np.arange(6.0) + 10 * rank


def every_call(group):
    rank, size = group.rank, group.size
    results = {
        "all_reduce": group.all_reduce(data(rank)),
        "broadcast": group.broadcast(data(rank), root=1),
        "all_gather": group.all_gather(data(rank)),
        "reduce_scatter": group.reduce_scatter(data(rank)),
        "all_to_all": group.all_to_all([data(rank)[peer : peer + 1] for peer in range(size)]),
        "exchange": group.exchange({"rank": rank}),
        "task_infos": [task.rank for task in group.task_infos()],
        "split": group.split(rank % 2).all_reduce(data(rank)),
        "recv": np.zeros(6),
    }
    group.barrier("named")
    if rank == 0:
        group.send(data(7), 2)
    elif rank == 2:
        group.recv(results["recv"], 0)
    group.barrier()
    return results


def mismatch(group):
    if group.rank == 0:
        group.barrier("loaded")  # only the coordinator sees both of these calls
    else:
        group.all_reduce(data(1))


def cycle(group):
    group.recv(np.zeros(6), 1 - group.rank)


def leave_before_a_collective(group):
    group.barrier()
    if group.rank == 0:
        group.all_reduce(data(0))


def leave_before_a_message(group):
    group.barrier()
    if group.rank == 0:
        group.recv(np.zeros(6), 1)


def kill_and_rejoin(group):
    group.barrier()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        group.all_reduce(data(group.rank))
    except gangline.GroupAborted as error:
        cause = [error.reason, error.rank]
    with group.rejoin() as group:
        return add_up(group) | {"cause": cause}


def add_up(group):
    return {"generation": group.generation, "sum": group.all_reduce(data(group.rank))}


def barrier(group):
    group.barrier()
    return group.size


def main(program, settings):
    try:
        with gangline.join(**json.loads(settings)) as group:
            return globals()[program](group)
    except gangline.GanglineError as error:
        return {"error": type(error).__name__, "message": str(error), **vars(error)}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:]), default=np.ndarray.tolist))
