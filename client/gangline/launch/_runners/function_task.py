"""One process of `gangline.run`. Its arguments are the descriptors of the work and the answer."""

import os
import pickle
import sys

from gangline.launch._runners.task import raised, run_task


def _main(work: int, answer: int) -> None:
    os.set_inheritable(answer, False)
    rank, attempt = int(os.environ["GANGLINE_RANK"]), int(os.environ["GANGLINE_GENERATION"])
    try:
        # Opened anew, since the inherited descriptor shares its position with the other tasks.
        with open(f"/proc/self/fd/{work}", "rb") as file:
            os.close(work)
            sys.path[:] = pickle.load(file)
            fn, args = pickle.load(file)
    except Exception as error:
        outcome = raised(error, rank, attempt)
    else:
        outcome = run_task(fn, args, rank=rank, generation=attempt)
    with open(answer, "wb") as file:
        pickle.dump(outcome, file)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
