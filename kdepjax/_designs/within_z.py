"""Designs that move y among rows with nearly the same z. They are exact where z is tied, and approximate elsewhere."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._designs.base import Permutations
from kdepjax._designs.strata import Strata
from kdepjax._inputs.sample import Sample
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import cell_totals
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.distances import Points
from kdepjax._numerics.orders import random_order
from kdepjax._numerics.pairs import Tile
from kdepjax._numerics.sorting import cell_sizes, count_below
from kdepjax._scores.classes import classes, without_repeats
from kdepjax._scores.numbers import number_scores

_DISCRETE = 0.8  # if this share of rows is tied, the others are rare levels, and stay in place
_TURNS_AT_ONCE = 4  # on a GPU. This saves nearly half the launches, and more would save few
_TIE = 1e-4  # columns of scores start out equally wide, and then the first is chosen, whatever the rounding


def within_bins(z: Sample, size: int) -> Permutations:
    """Permutes within bins of `size` to 2·`size` rows, made by halving along the widest column."""
    points, cells, exact, is_tied = _layout(z)
    n = len(z)

    def halve(_: Array, bins: Array) -> Array:
        sizes = cell_sizes(bins)[bins]
        spreads = cell_totals((points - cell_totals(points, bins) / sizes[:, None].astype(points.dtype)) ** 2, bins)
        spreads *= 1 - _TIE * np.arange(points.shape[1], dtype=points.dtype)
        widest = jnp.take_along_axis(points, jnp.argmax(spreads, axis=1)[:, None], axis=1)[:, 0]
        order = jnp.lexsort([widest, bins])
        first = count_below(bins[order], bins)  # a bin is named by where it starts
        in_upper_half = jnp.argsort(order) - first >= sizes // 2
        return first + jnp.where(in_upper_half & (sizes >= 2 * size), sizes // 2, 0)

    bins = loops.fori_loop(0, max(math.ceil(math.log2(n / size)), 0), halve, cells)
    return Strata(jnp.where(is_tied, n + exact, bins))


class AmongNeighbours(Permutations):
    """Each row in turn takes one of its `size` nearest neighbours, an unused one if it can (Runge 2018)."""

    def __init__(self, z: Sample, size: int) -> None:
        points, cells, self.exact, self.is_tied = _layout(z)
        self.n = len(z)

        def nearest(row: Array) -> Array:
            squared = Tile(row[None]).squared_distances(Points(points, jnp.inf))[0]
            closeness = jnp.where((cells == cells[row]) & ~self.is_tied, -squared, -jnp.inf)
            closeness, found = jax.lax.top_k(closeness, min(size, self.n))
            return jnp.where(closeness > -jnp.inf, found, row)

        self.neighbours = batched_map(nearest, jnp.arange(self.n, dtype=jnp.int32), item_size=self.n)

    def draw(self, key: Array) -> Array:
        tie_key, turn_key, preference_key = jax.random.split(key, 3)
        turns = random_order(turn_key, self.n)
        preferences = jax.random.uniform(preference_key, self.neighbours.shape, jnp.float32)

        def take(uses: Array, row: Array) -> tuple[Array, Array]:
            chosen = self.neighbours[row, jnp.argmin(preferences[row] + uses[self.neighbours[row]])]
            return uses.at[chosen].add(jnp.where(self.is_tied[row], 0, 1).astype(uses.dtype)), chosen

        taken = turns.at[turns].set(loops.scan(take, jnp.zeros(self.n, jnp.float32), turns, unroll=_TURNS_AT_ONCE)[1])
        return jnp.where(self.is_tied, random_order(tie_key, self.n, self.exact[:, None]), taken)


def _layout(z: Sample) -> tuple[Array, Array, Array, Array]:
    """z's scores; the cells of its labels, never crossed; its distinct values; and which rows keep theirs."""
    z = without_repeats(jax.lax.stop_gradient(z))
    exact = classes(z)
    cells = classes(z.columns(z.label_columns)) if z.label_columns else jnp.zeros_like(exact)
    points = number_scores(z, ("normal",))[0] if z.number_columns else jnp.zeros((len(z), 1), z.dtype)
    is_tied = cell_sizes(exact)[exact] > 1
    return points, cells, exact, is_tied | (jnp.mean(is_tied) >= _DISCRETE)
