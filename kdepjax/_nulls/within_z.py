"""Rearrangements of y among rows with nearly the same z. They are exact where z is tied, and approximate elsewhere."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.scores import to_scores
from kdepjax._inputs.smooth_scores import classes, without_repeats
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import random_order
from kdepjax._numerics.pairs import Tile
from kdepjax._numerics.ranks import cell_sizes, search

Shuffle = Callable[[Array], Array]
"""From a key to the rows whose y each row receives."""

_DISCRETE = 0.8  # if this share of rows is tied, the others are rare levels, and stay in place


def cluster_shuffle(z: Sample, size: int) -> Shuffle:
    """Permutes within bins of `size` to 2·`size` rows, made by halving along the widest column."""
    points, cells, exact, is_tied = _layout(z)
    n = len(z)

    def halve(_: Array, bins: Array) -> Array:
        def per_bin(values: Array) -> Array:
            return jnp.zeros_like(values).at[bins].add(values)[bins]

        sizes = per_bin(jnp.ones(n, jnp.int32))
        spreads = per_bin((points - per_bin(points) / sizes[:, None].astype(points.dtype)) ** 2)
        widest = jnp.take_along_axis(points, jnp.argmax(spreads, axis=1)[:, None], axis=1)[:, 0]
        order = jnp.lexsort([widest, bins])
        first = search(bins[order], bins)  # a bin is named by where it starts
        in_upper_half = jnp.argsort(order) - first >= sizes // 2
        return first + jnp.where(in_upper_half & (sizes >= 2 * size), sizes // 2, 0)

    bins = jax.lax.fori_loop(0, max(math.ceil(math.log2(n / size)), 0), halve, cells)
    groups = jnp.where(is_tied, n + exact, bins)[:, None]
    return lambda key: random_order(key, n, groups)


def local_shuffle(z: Sample, size: int) -> Shuffle:
    """Each row in turn takes one of its `size` nearest neighbours, an unused one if it can (Runge 2018)."""
    points, cells, exact, is_tied = _layout(z)
    n, rows = len(z), jnp.arange(len(z), dtype=jnp.int32)

    def nearest(row: Array) -> Array:
        squared = jnp.where((cells == cells[row]) & ~is_tied, Tile(row[None]).squared_distances(points)[0], jnp.inf)
        closeness, found = jax.lax.top_k(-squared, min(size, n))
        return jnp.where(closeness > -jnp.inf, found, row)

    neighbours = batched_map(nearest, rows, item_size=n)

    def shuffle(key: Array) -> Array:
        tie_key, turn_key, taste_key = jax.random.split(key, 3)
        turns, tastes = random_order(turn_key, n), jax.random.uniform(taste_key, neighbours.shape, jnp.float32)

        def take(used: Array, row: Array) -> tuple[Array, Array]:
            chosen = neighbours[row, jnp.argmin(tastes[row] + used[neighbours[row]])]
            return used.at[chosen].add(jnp.where(is_tied[row], 0, 1).astype(used.dtype)), chosen

        taken = rows.at[turns].set(jax.lax.scan(take, jnp.zeros(n, jnp.float32), turns)[1])
        return jnp.where(is_tied, random_order(tie_key, n, exact[:, None]), taken)

    return shuffle


def _layout(z: Sample) -> tuple[Array, Array, Array, Array]:
    """z's scores; the cells of its labels, never crossed; its distinct values; and which rows keep theirs."""
    z = without_repeats(jax.lax.stop_gradient(z))
    exact = classes(z)
    cells = classes(z.columns(z.label_columns)) if z.label_columns else jnp.zeros_like(exact)
    points = (
        to_scores(z).normal.columns(z.number_columns).values if z.number_columns else jnp.zeros((len(z), 1), z.dtype)
    )
    is_tied = cell_sizes(exact)[exact] > 1
    return points, cells, exact, is_tied | (jnp.mean(is_tied) >= _DISCRETE)
