"""Data-parallel JAX: one call averages a whole pytree of gradients over the members.

gangline run -n 2 examples/jax_average.py
"""

import jax
import jax.numpy as jnp

import gangline


def loss(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((x @ params["layer"]["w"] + params["bias"] - y) ** 2)


gradient = jax.jit(jax.grad(loss))

with gangline.join() as group:
    # The members' offsets are 0, 1, 2 and so on, so the best bias for all rows is their mean.
    x = jnp.concatenate([jnp.eye(2), -jnp.eye(2)])
    y = x @ jnp.array([2.0, -1.0]) + group.rank

    params = {"layer": {"w": jnp.zeros(2)}, "bias": jnp.zeros(())}
    for _ in range(40):
        # Dicts, lists and tuples go as they are. For other nodes, reduce jax.tree.leaves(tree).
        mean = group.all_reduce(gradient(params, x, y), op="mean")
        params = jax.tree.map(lambda value, slope: value - 0.3 * slope, params, mean)
    print(f"weights: {params['layer']['w'].round(2).tolist()}, bias: {params['bias']:.2f}")
