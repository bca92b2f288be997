"""Heat spreading on a periodic grid, whose rows are split among the members.

gangline run -n 4 examples/halo.py
"""

import numpy as np

import gangline

ROWS, COLUMNS, STEPS = 30, 16, 50


def diffuse(block: np.ndarray) -> np.ndarray:
    """Returns the next values of all but the first and last rows, which are the halo."""
    inner = block[1:-1]
    beside = np.roll(inner, 1, axis=1) + np.roll(inner, -1, axis=1)
    return inner + 0.2 * (block[:-2] + block[2:] + beside - 4 * inner)


with gangline.join() as group:
    parts = None
    if group.rank == 0:
        grid = np.random.default_rng(0).random((ROWS, COLUMNS))
        parts = np.array_split(grid, group.size)
    block = np.pad(group.scatter(parts), [(1, 1), (0, 0)])

    above, below = (group.rank - 1) % group.size, (group.rank + 1) % group.size
    for _ in range(STEPS):
        group.sendrecv(block[1], above, block[-1], below)
        group.sendrecv(block[-2], below, block[0], above)
        block[1:-1] = diffuse(block)

    heat = group.all_reduce(block[1:-1].sum())
    result = group.gather(block[1:-1])
    if group.rank == 0:
        print(f"heat {heat:.9f}, corner {result[0, 0]:.12f}, spread {result.std():.12f}")
