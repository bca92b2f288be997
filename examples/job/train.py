"""Fits a line's slope. In the first attempt the last worker crashes, and the gang starts again."""

import os

import numpy as np

import gangline

with gangline.join() as group:
    x = np.random.default_rng(group.rank).normal(size=1000)
    y = 3 * x
    slope = 0.0
    crashes = group.generation == 0 and group.rank == group.size - 1
    for step in range(50):
        if crashes and step == int(os.environ.get("CRASH_AT_STEP", -1)):
            os._exit(1)
        gradient = np.array([np.mean((slope * x - y) * x)])
        slope -= 0.5 * group.all_reduce(gradient, op="mean")[0]
    if group.rank == 0:
        print(f"attempt {group.generation}: slope {slope:.2f}")
