"""What is left of a variable once a flexible regression on z is taken out.

The regression of x sees only x and z, and that of y only y and z. So under the null their residuals' products have as
mean only the product of the two regressions' errors, which is small if either is good.
"""

import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.sampling import Sampling
from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._numerics.orders import nth_key
from kdepjax._numerics.sorting import sort_floats
from kdepjax._runtime import core
from kdepjax._scores.numbers import blurred_ranks, orthonormal, smooth_scores, standardised
from kdepjax._tests.conditional.basis import Regressors, bases_of
from kdepjax._tests.conditional.curves import curves, smooth_features
from kdepjax._tests.conditional.partitions import SortedColumns
from kdepjax._tests.conditional.related import Related
from kdepjax._tests.conditional.ridge import GroupRidge
from kdepjax._tests.conditional.tuning import TUNED

ROUNDING_SHARE = 1e-9  # of a column's variance
_LEAST_SIZE = 0.1  # of a deviation, over its residual: values that tie with the median have none


class Residuals(NamedTuple):
    values: Array  # (n, k), of targets with variance 1 or 0
    leverage: Array  # (n,)
    explained: Array  # (k,), by cross-validation
    unit_leverage: Array | None = None  # (n,), if rows are related


class Conditioner(NamedTuple):
    """z, prepared for many regressions."""

    scores: Array  # (d, n)
    lines: Array  # (number columns, n): those of z, orthonormal or 0
    sorted: SortedColumns
    bases: Regressors  # one or two, stacked
    related: Related | None

    @staticmethod
    @core
    def of(z: Sample, key: Array, sampling: Sampling | None = None) -> "Conditioner":
        scores = _scores_of(z)
        in_order = SortedColumns.of(scores)
        related = Related.of(sampling, scores)
        n_effective = len(z) / related.clumping(scores.T) if related else len(z)
        # A duration hides in the last digits of a start and an end time.
        lines = orthonormal(z.centred_numbers(), least=1e-10).T if z.number_columns else scores[:0]
        smooth = smooth_features(scores, lines if len(lines) > 1 else lines[:0], nth_key(key, 0))
        return Conditioner(scores, lines, in_order, bases_of(z, in_order, n_effective, lines, *smooth), related)

    @property
    def basis(self) -> Regressors:
        return jax.tree.map(operator.itemgetter(0), self.bases)

    def design_effect(self, left: Array) -> Array | int:
        """Related rows count for less, or a regression would fit the noise that they share."""
        return self.related.design_effect(left[:, None], self.scores.T).max() if self.related else 1

    @core
    def with_found(self, basis: Regressors, target: Array, outside: Array, left: Array) -> GroupRidge:
        """The basis' ridge with features found in a target, in its part `outside` the cells, and in what a fit `left`.

        They are steps, a tree, and curves in the fitted value. Whatever follows one index of z, such as a variance or a
        threshold, is such a curve.
        """
        on_grid = jnp.round((target - left) * 2**14)  # or scores would magnify rounding within a cell
        index = blurred_ranks(on_grid[None])
        steps = jnp.vstack([columns.best_steps(left)[0] for columns in (self.sorted, SortedColumns.of(index))])
        tree = self.sorted.tree(outside, TUNED.tree_depth)
        bends = curves(index, jnp.any(index != 0, axis=1), sum(TUNED.bands[:2]))[1:]
        groups = [("step", 1)] * (len(steps) + 2) + [("branch", 1)] * 4 + [("leaf", 1)] * (len(tree) - 6)
        groups += zip(("index", "fast index"), TUNED.bands, strict=False)
        features = jnp.vstack([steps.astype(target.dtype), tree.astype(target.dtype), bends])
        return basis.ridge.extended(basis.outside_cells(features), groups)

    @core
    def less_lines(self, sample: Sample) -> tuple[Sample, Array]:
        """Each number column less its linear fit on z, where that fit is close; and the share of its variance left.

        Subtracting a function of z keeps the hypothesis. Without it, the scores of such a column would bend the line,
        and the regression's error on that curve would drown the little noise that there is.
        """
        shares, numbers = jnp.ones(sample.width, sample.dtype), np.array(sample.number_columns, int)
        if not len(numbers):
            return sample, shares
        values = jax.lax.stop_gradient(sample.centred_numbers())
        values /= positive_or_one(jnp.abs(values).max(axis=0, keepdims=True))
        left = centred = values - values.mean(axis=0, keepdims=True)
        for _ in range(2):  # the second pass removes the first one's rounding
            left = left - einsum("dn,dk->nk", self.lines, einsum("dn,nk->dk", self.lines, left) / len(left))
        share = safe_divide(jnp.sum(left**2, axis=0), jnp.sum(centred**2, axis=0))
        share = jnp.where(share < ROUNDING_SHARE, 0, share)
        # By geometric means, which outliers leave alone.
        sizes = jnp.abs(left) + 1e-30
        shrinkage = jnp.mean(jnp.log(sizes / (jnp.abs(values) + _LEAST_SIZE * sizes)), axis=0)
        has_rows = TUNED.rows_per_line * jnp.sum(jnp.any(self.lines != 0, axis=1)) <= len(left)
        varies = jnp.any(values != 0, axis=0)
        is_close = has_rows & varies & (shrinkage < math.log(TUNED.close_fit))
        # What a line leaves of coarsely rounded values is a sawtooth in z, which no regression can follow.
        gaps = jnp.diff(sort_floats(values.T), axis=1)
        step = jnp.min(gaps, axis=1, where=gaps > 0, initial=2)
        is_close &= (share == 0) | (jnp.mean(left**2, axis=0) > (TUNED.least_noise_in_steps * step) ** 2)
        is_replaced, (first, *lost) = jnp.zeros(sample.width, bool).at[numbers].set(is_close)[None], sample.parts
        replaced = jnp.asarray(first).at[:, numbers].set(jnp.where(share[None] > 0, left, 0))
        parts = jnp.where(is_replaced, replaced, first), *(jnp.where(is_replaced, 0, part) for part in lost)
        has_rest = varies | ~varies.any()  # beside other columns, a constant one leaves nothing
        return sample._replace(parts=parts), shares.at[numbers].set(jnp.where(is_close, share, has_rest))

    @core
    def residuals(self, targets: Array, importance: Array) -> Residuals:
        """Regresses `targets`, (n, k), in two rounds: on smooth features, and then also on those found in that fit."""
        basis = self.basis
        totals, plain = jnp.sum((targets - targets.mean(axis=0)) ** 2, axis=0), targets[:, 0]
        targets, freedom = basis.cells.remove(targets.T).T, jnp.maximum(1 - basis.cells.leverage(), 0)
        n_free, leading = positive_or_one(freedom.sum()), targets[:, 0]

        ridge = basis.ridge.tuned(targets, importance, n_free / self.design_effect(leading))
        first = ridge.fit(targets)
        left = leading - first.values[:, 0]
        # By generalised cross-validation, and here, since the second round chooses features from the targets.
        unexplained = jnp.sum((targets - first.values) ** 2, axis=0)
        unexplained *= (len(targets) / jnp.maximum(n_free - first.used, 1)) ** 2
        explained = jnp.where(totals > 0, jnp.clip(1 - safe_divide(unexplained, totals), 0, 1), 0)

        ridge = self.with_found(basis._replace(ridge=ridge), plain, leading, left)
        fit = ridge.tuned(targets, importance, n_free / self.design_effect(left)).fit(targets, TUNED.undersmoothing)
        # The ridge's leverage is spread evenly, which is quick and errs on the safe side.
        leverage, of_units = 1 - freedom * (1 - jnp.maximum(fit.used, first.used) / n_free), None
        if self.related:
            of_units = self.related.leverage(*basis.cells, ridge.leverage_of_sums(fit, self.related.sums))
        return Residuals(targets - fit.values, leverage, explained, of_units)

    @core
    def rough_residuals(self, targets: Array) -> Array:
        """Of many targets, (n, k), on the smooth features alone, with one set of penalties for all."""
        cells, _, ridge = self.basis
        targets, n_free = cells.remove(targets.T).T, positive_or_one(jnp.sum(1 - cells.leverage()))
        ridge = ridge.tuned(targets, jnp.ones(targets.shape[1], targets.dtype), n_free)
        return targets - ridge.fit(targets, TUNED.undersmoothing).values


def _scores_of(z: Sample) -> Array:
    """Smooth scores, but a number that is about normal stays as it is, so that a product of two is still one."""
    scores = smooth_scores(z)
    if z.number_columns:
        places, raw = np.array(z.number_columns), jax.lax.stop_gradient(z.centred_numbers())
        raw = standardised(raw / positive_or_one(jnp.abs(raw).max(axis=0))).T
        is_normal = jnp.mean(raw * scores[places], axis=1, keepdims=True) > TUNED.about_normal
        scores = scores.at[places].set(jnp.where(is_normal, raw, scores[places]))
    correlations = einsum("an,bn->ab", scores, scores) / scores.shape[1]
    return jnp.where(jnp.tril(jnp.abs(correlations) > 1 - 1e-5, -1).any(axis=1, keepdims=True), 0, scores)
