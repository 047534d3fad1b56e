"""Data from random causal graphs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.typing import ArrayLike

from kdepjax._inputs.options import Key, as_count, as_key, is_concrete
from kdepjax._runtime import core


def random_dag(
    key: Key, n: int, nodes: int = 10, *, parents: ArrayLike = 1.0, linear: bool = False
) -> tuple[Array, Array]:
    """Each node is Σ w·f(parent) plus standard normal noise, scaled to a variance near 1.

    A node has `parents` parents on average. Each edge has a weight of ±0.5 to ±1.5 and, unless `linear`, one of four
    shapes: a line, a saturating curve, a wave or a fold. Returns the data, of shape (n, nodes), and booleans of shape
    (nodes, nodes), where [i, j] means i → j. The order of the columns is not the causal one.

    Example:
        >>> import kdepjax as kd
        >>> data, arrows = kd.datasets.random_dag(0, 500, 10, parents=2)
        >>> data.shape, arrows.shape
        ((500, 10), (10, 10))
    """
    n, nodes = as_count("n", n), as_count("nodes", nodes, 3)
    if is_concrete(parents) and not 0 <= np.asarray(parents) <= (nodes - 1) / 2:
        raise ValueError(f"with {nodes} nodes, parents must lie in [0, {(nodes - 1) / 2:g}]; got {parents}")
    return _random_dag(as_key(key, "random_dag"), n, nodes, parents, bool(linear))


@core(static="n nodes linear")
def _random_dag(key: Array, n: int, nodes: int, parents: ArrayLike, linear: bool) -> tuple[Array, Array]:
    edge_key, weight_key, shape_key, noise_key, order_key = random.split(key, 5)
    arrows = jnp.triu(random.bernoulli(edge_key, 2 * jnp.asarray(parents, float) / (nodes - 1), (nodes, nodes)), 1)
    draws = random.uniform(weight_key, (nodes, nodes), minval=-1)
    weights = jnp.where(arrows, draws + jnp.sign(draws) / 2, 0)
    shapes = random.randint(shape_key, (nodes, nodes, 1), 0, 1 if linear else 4)

    def add_node(node: Array, values: Array) -> Array:
        curves = values, 1.25 * jnp.tanh(2 * values), 1.4 * jnp.sin(1.5 * values), 1.66 * (jnp.abs(values) - 0.8)
        effects = jnp.select([shapes[:, node] == kind for kind in range(4)], list(curves))
        total = values[node] + jnp.sum(weights[:, node, None] * effects, axis=0)
        return values.at[node].set(total / jnp.sqrt(1 + jnp.sum(weights[:, node] ** 2)))

    values = jax.lax.fori_loop(0, nodes, add_node, random.normal(noise_key, (nodes, n)))
    order = random.permutation(order_key, nodes)
    return values[order].T, arrows[order][:, order]
