"""A worker for `bench.startup`: says when its first all-reduce is done, then keeps reducing."""

import os
import sys
import time
from collections.abc import Callable


def _gangline() -> Callable[[], float]:
    import numpy as np

    import gangline

    group = gangline.join()
    return lambda: float(group.all_reduce(np.ones(1000, np.float32))[0])


def _gloo() -> Callable[[], float]:
    import torch
    import torch.distributed as dist

    def reduce() -> float:
        ones = torch.ones(1000)
        dist.all_reduce(ones)
        return float(ones[0])

    dist.init_process_group("gloo")
    return reduce


def main(library: str) -> None:
    reduce = {"gangline": _gangline, "gloo": _gloo}[library]()
    total = reduce()
    os.write(1, f"reduced {os.getpid()} {total:g} {time.monotonic()}\n".encode())
    while True:
        time.sleep(0.01)
        reduce()


if __name__ == "__main__":
    main(sys.argv[1])
