"""Least squares on Ray: each task holds part of the data, and they average their gradients.

python examples/ray_train.py
"""

import numpy as np
from local_ray import local_ray

import gangline

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])


def train(group: gangline.Group, steps: int) -> np.ndarray:
    random = np.random.default_rng(group.rank)
    x = random.normal(size=(10_000, len(TRUE_WEIGHTS)))
    y = x @ TRUE_WEIGHTS + random.normal(scale=0.1, size=len(x))

    weights = np.zeros_like(TRUE_WEIGHTS)
    for _ in range(steps):
        gradient = x.T @ (x @ weights - y) / len(x)
        weights -= 0.5 * group.all_reduce(gradient, op="mean")
    return weights


if __name__ == "__main__":
    with local_ray(num_cpus=2):  # on a cluster: ray.init()
        results = gangline.ray.run(train, n=2, args=(50,), max_restarts=2, resources={"cpu": 1})
    print("weights:", results[0].round(2).tolist())
