"""The job that compose.yaml and job.yaml run. Its settings come from the environment."""

import numpy as np

import gangline

with gangline.join() as group:
    total = group.all_reduce(np.array([group.rank + 1]))
    print(f"rank {group.rank} of {group.size}: the sum is {total[0]}", flush=True)
    group.barrier("done")  # a sidecar coordinator stops as soon as its own pod's worker has
