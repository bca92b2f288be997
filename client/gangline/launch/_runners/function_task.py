"""The program of each task of `gangline.run`.

Its arguments are two file descriptors: one to read the pickled function from, and one to write the
outcome to.
"""

import os
import pickle
import sys

from gangline.launch._runners.task import raised, run_task


def _main(work_fd: int, outcome_fd: int) -> None:
    os.set_inheritable(outcome_fd, False)
    rank, attempt = int(os.environ["GANGLINE_RANK"]), int(os.environ["GANGLINE_GENERATION"])
    try:
        # Opened anew, since the inherited descriptor shares its position with the other tasks.
        with open(f"/proc/self/fd/{work_fd}", "rb") as file:
            os.close(work_fd)
            sys.path[:] = pickle.load(file)
            fn, args = pickle.load(file)
    except Exception as error:
        outcome = raised(error, rank, attempt)
    else:
        outcome = run_task(fn, args, rank=rank, generation=attempt)
    with open(outcome_fd, "wb") as file:
        pickle.dump(outcome, file)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
