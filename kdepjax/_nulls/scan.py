"""A scan for the one column that matters, under the same resamples as the kernels.

A kernel on all columns drowns the signal of one. So each column also gets a few features of its own, and each product
of two columns one. Features come in *units*: a column's own, or a few products. Every feature of one side has a z-score
against every feature of the other. The score of two units sums what those z² exceed their costs by, and a feature costs
more the less often it matters. A unit keeps its best score against any unit of the other side.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kdepjax._gram.lanes import Layout, lane_crosses
from kdepjax._gram.matrix import Gram, LowRank
from kdepjax._gram.rotations import ONE_PAIR, cross_correlations
from kdepjax._gram.swaps import Swaps
from kdepjax._numerics.arithmetic import einsum, rows_at, safe_divide, safe_sqrt
from kdepjax._numerics.batching import batched_map

_ROUNDING = 1e-8  # a variance below this, per row, is what centring left of a constant


class Scan(NamedTuple):
    """Each side's features have a variance of about 1, and its costs the shape (units, features in each).

    Each way of resampling has a method, which gives the scores of the `wide` side: shape (1 + B, scores). Its first
    `n_columns` units have one score each, and the later ones, of products, have one for each feature.
    """

    wide: LowRank
    narrow: LowRank
    wide_costs: Array
    narrow_costs: Array
    n_columns: int
    narrow_is_x: bool = False

    @property
    def size(self) -> int:
        """The number of z-scores in one resample."""
        return self.wide_costs.size * self.narrow_costs.size

    def map(self, function: Callable[[LowRank], Gram]) -> "Scan":
        return self._replace(wide=function(self.wide), narrow=function(self.narrow))  # type: ignore[arg-type]

    def under_rotations(self, x_order: Array, y_order: Array, is_series: bool = False) -> Array:
        """Of the rows in these orders. The variance of a series is that over its rotations."""
        orders = (y_order, x_order) if self.narrow_is_x else (x_order, y_order)
        f, g = (_standardised(side.at(order)) for side, order in zip(self[:2], orders, strict=True))
        n = f.shape[1]

        def of_unit(unit: tuple[Array, Array]) -> Array:
            squares = cross_correlations(unit[0], g, first_moves=self.narrow_is_x) ** 2
            variances = squares.mean(axis=2, keepdims=True) if is_series else n * n / (n - 1)
            return self._scores(squares / jnp.maximum(variances, _ROUNDING * n), unit[1][None])[0]

        units = f.reshape(*self.wide_costs.shape, n), self.wide_costs
        return self._collected(batched_map(of_unit, units, item_size=4 * g.size * self.wide_costs.shape[1])).T

    def under_orders(self, rows: Array, projection: Array, orders: Array) -> Array:
        """For a few rows, which the `projection` centres within the strata that the orders keep to."""
        f, g = (einsum("an,nm->am", side.at(rows), projection) for side in self[:2])
        sizes = jnp.sum(projection != 0, axis=1, dtype=f.dtype)
        variances = einsum("an,nm,bm->ab", f**2, (projection != 0) / jnp.maximum(sizes - 1, 1), g**2)

        def of_order(order: Array) -> Array:
            moved_f, moved_g = (rows_at(f.T, order), g.T) if self.narrow_is_x else (f.T, rows_at(g.T, order))
            return self._of_crosses(einsum("na,nb->ab", moved_f, moved_g), variances)

        return batched_map(of_order, orders, item_size=variances.size + f.size)

    def under_swaps(self, swaps: Swaps, n_resamples: int) -> Array:
        (terms,) = swaps.terms(self.wide.values, self.narrow.values, ONE_PAIR, sum(self.wide.ranks + self.narrow.ranks))
        variances = jnp.sum(terms**2, axis=0)

        def of_signs(signs: Array) -> Array:
            return self._of_crosses(einsum("t,tab->ab", signs, terms), variances)

        return swaps.map(of_signs, n_resamples, terms.dtype, variances.size)

    def lane_terms(self, layout: Layout, n_lanes: int) -> Array:
        """Shape (lanes, the wide side's features, the narrow side's)."""
        if self.narrow_is_x:
            return lane_crosses(self.narrow, self.wide, ONE_PAIR, layout, n_lanes)[0].mT
        return lane_crosses(self.wide, self.narrow, ONE_PAIR, layout, n_lanes)[0]

    def under_multipliers(
        self, terms: Array, variances: Array, multipliers: Callable[[Array], Array], count: int
    ) -> Array:
        """For multipliers(0), …, multipliers(count − 1) on the lanes."""

        def of_index(index: Array) -> Array:
            return self._of_crosses(einsum("t,tab->ab", multipliers(index), terms), variances)

        return batched_map(of_index, jnp.arange(count, dtype=jnp.int32), item_size=2 * variances.size + len(terms))

    def _of_crosses(self, crosses: Array, variances: Array) -> Array:
        squares = jnp.where(variances > _ROUNDING * self.wide.n, crosses**2 / variances, 0)
        return self._collected(self._scores(squares[..., None], self.wide_costs))[:, 0]

    def _scores(self, squares: Array, costs: Array) -> Array:
        """From z², of shape (features of these units, the narrow side's, m), to each unit's score and its features'."""
        total_costs = costs[:, :, None, None, None] + self.narrow_costs[..., None]
        excess = jnp.maximum(squares.reshape(*total_costs.shape[:-1], -1) - total_costs, 0)
        of_features = excess.sum(axis=3)
        if self.n_columns == len(self.wide_costs):
            return of_features.sum(axis=1, keepdims=True).max(axis=2)
        return jnp.hstack([of_features.sum(axis=1, keepdims=True), of_features]).max(axis=2)

    def _collected(self, scores: Array) -> Array:
        return jnp.vstack([scores[: self.n_columns, 0], scores[self.n_columns :, 1:].reshape(-1, scores.shape[2])])


def _standardised(features: Array) -> Array:
    centred = features - features.mean(axis=1, keepdims=True)
    variances = jnp.mean(centred**2, axis=1, keepdims=True)
    return safe_divide(centred, safe_sqrt(jnp.where(variances > _ROUNDING, variances, 0)))
