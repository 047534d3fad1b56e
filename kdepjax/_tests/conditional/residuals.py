"""What is left of a variable once a flexible regression on z is taken out.

The regression of x sees only x and z, and that of y only y and z. So under the null their residuals' products have as
mean only the product of the two regressions' errors, which is small if either is good.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.sampling import Sampling
from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._numerics.batching import map_axis
from kdepjax._numerics.distances import Points
from kdepjax._numerics.linalg import whitener
from kdepjax._numerics.orders import nth_key, some_rows
from kdepjax._numerics.pairs import Tile
from kdepjax._numerics.sorting import cell_sizes, sort_floats
from kdepjax._runtime import core
from kdepjax._scores.classes import classes
from kdepjax._scores.numbers import orthonormal, smooth_score, smooth_scores, standardised
from kdepjax._tests.conditional.partitions import Cells, SortedColumns
from kdepjax._tests.conditional.related import Related
from kdepjax._tests.conditional.ridge import GroupRidge
from kdepjax._tests.conditional.tuning import TUNED

_MOST_COLUMNS = 12  # beyond them z gets the lowest band only, and no products
_FEW_LEVELS = 8  # the cosines follow any function of so few
_CLEAR_ARCH = 2.6  # in standard errors: one set of codes in 200 has sizes that rise and fall so by chance

_LEAST_SIZE = 0.1  # of a deviation, over its residual: values that tie with the median have none
_ROUNDING_SHARE = 1e-9

_Groups = tuple[Array, list[int]]  # features, (p, n), and how many of them in turn share a penalty


class Residuals(NamedTuple):
    values: Array  # (n, k), of targets with variance 1 or 0
    leverage: Array  # (n,)
    explained: Array
    unit_leverage: Array | None = None  # (n,), if rows are related


class Conditioner(NamedTuple):
    """z, prepared for many regressions."""

    scores: Array  # (d, n)
    lines: Array  # (number columns, n): those of z, orthonormal or 0
    sorted: SortedColumns
    cells: Cells
    ridge: GroupRidge
    related: Related | None

    @staticmethod
    @core
    def of(z: Sample, key: Array, sampling: Sampling | None = None) -> "Conditioner":
        scores = _without_rescaled_repeats(smooth_scores(z))
        in_order = SortedColumns.of(scores)
        related = Related.of(sampling, scores)
        n_effective = len(z) / related.clumping(scores.T) if related else len(z)
        cells = Cells.of(_cell_index(z, in_order, n_effective), scores)
        # A duration hides in the last digits of a start and an end time.
        lines = orthonormal(z.centred_numbers(), least=1e-10).T if z.number_columns else scores[:0]
        linear = lines if len(lines) > 1 else lines[:0]
        ridge = GroupRidge.of(*_stacked([_smooth_features(scores, linear, nth_key(key, 0))], cells))
        return Conditioner(scores, lines, in_order, cells, ridge, related)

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
        share = jnp.where(share < _ROUNDING_SHARE, 0, share)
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
        """Regresses `targets`, (n, k), in three rounds: on smooth features, on steps too, and on the fit itself too."""
        totals, plain = jnp.sum((targets - targets.mean(axis=0)) ** 2, axis=0), targets[:, 0]
        targets, cell_leverage = self.cells.remove(targets.T).T, self.cells.leverage()
        n_free, leading = positive_or_one(jnp.sum(1 - cell_leverage)), targets[:, 0]

        def tuned(ridge: GroupRidge, left: Array, steps: int) -> GroupRidge:
            """Related rows count for less, or the regression would fit the noise that they share."""
            effect = self.related.design_effect(left[:, None], self.scores.T).max() if self.related else 1
            return ridge.tuned(targets, importance, n_free / effect, steps)

        ridge = tuned(self.ridge, leading, 4)
        fitted, _, used, _ = ridge.fit(targets)
        # By generalised cross-validation, and here, since the later rounds choose features from the targets.
        unexplained = jnp.sum((leading - fitted[:, 0]) ** 2) * (len(targets) / jnp.maximum(n_free - used, 1)) ** 2
        explained = jnp.where(totals[0] > 0, jnp.clip(1 - safe_divide(unexplained, totals[0]), 0, 1), 0)

        steps, _ = self.sorted.best_steps(left := leading - fitted[:, 0])
        jumps = jnp.vstack([steps.astype(targets.dtype), self.sorted.tree(leading, TUNED.tree_depth)])
        ridge = tuned(ridge.extended(*_stacked([(jumps, [1] * len(jumps))], self.cells)), left, 3)

        # Whatever follows one index of z, such as a variance or a threshold, is a curve in the fitted value.
        fitted, first_leverage, _, _ = ridge.fit(targets)
        on_grid = jnp.round((plain - leading + fitted[:, 0]) * 2**14)  # or scores would magnify rounding within a cell
        index = standardised(smooth_score(on_grid)[:, None]).T
        step, _ = SortedColumns.of(index).best_steps(leading - fitted[:, 0])
        curves = [
            (_curves(index, jnp.any(index != 0, axis=1), sum(TUNED.bands[:2]))[1:], list(TUNED.bands[:2])),
            (step.astype(targets.dtype), [1]),
        ]
        ridge = tuned(ridge.extended(*_stacked(curves, self.cells)), left, 3)
        fitted, leverage, _, of_sums = ridge.fit(
            targets, TUNED.undersmoothing, self.related.sums if self.related else None
        )

        leverage = jnp.minimum(cell_leverage + jnp.maximum(leverage, first_leverage), 1)
        of_units = self.related.leverage(self.cells.cell, self.cells.directions, of_sums) if self.related else None
        return Residuals(targets - fitted, leverage, explained, of_units)

    @core
    def rough_residuals(self, targets: Array) -> Array:
        """Of many targets, (n, k), on the smooth features alone, with one set of penalties for all."""
        targets, n_free = self.cells.remove(targets.T).T, positive_or_one(jnp.sum(1 - self.cells.leverage()))
        ridge = self.ridge.tuned(targets, jnp.ones(targets.shape[1], targets.dtype), n_free, 4)
        return targets - ridge.fit(targets, TUNED.undersmoothing).values


def _smooth_features(scores: Array, linear: Array, key: Array) -> _Groups:
    """Curves in each column of z, products of columns, `linear`, and kernel features; built a few rows at a time."""
    is_narrow = len(scores) <= _MOST_COLUMNS
    bands, (first, second) = TUNED.bands if is_narrow else TUNED.bands[:1], np.triu_indices(len(scores) * is_narrow, 1)
    varies, (joint, n_landmarks) = jnp.any(scores != 0, axis=1), _joint_features(scores, key)
    sizes = [1, *bands] * len(scores) + [len(first), len(linear)] + [n_landmarks] * len(TUNED.joint_bandwidths)

    def of_rows(scores: Array, linear: Array) -> Array:
        return jnp.vstack([_curves(scores, varies, sum(bands)), scores[first] * scores[second], linear, *joint(scores)])

    return map_axis(of_rows, [scores, linear], axis=1, item_size=sum(sizes)), sizes


def _curves(scores: Array, varies: Array, count: int) -> Array:
    """For each column a line and `count` cosines, all 0 unless it varies."""
    first = jnp.cos((jnp.clip(scores, -4, 4) + 4) * (math.pi / 8))

    def chebyshev(last_two: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        before, current = last_two
        return (current, 2 * first * current - before), current  # far cheaper than a cosine each

    curves = jnp.concatenate([scores[None], jax.lax.scan(chebyshev, (jnp.ones_like(first), first), length=count)[1]])
    return jnp.where(varies[:, None, None], curves.swapaxes(0, 1), 0).reshape(-1, scores.shape[1])


def _joint_features(scores: Array, key: Array) -> tuple[Callable[[Array], Array], int]:
    """Nyström features of Gaussian kernels on all of z. More rows resolve more, so they get more landmarks."""
    d, n = scores.shape
    landmarks = scores[
        :, some_rows(key, n, int(np.clip(min(n / 50, 12 * d * d), np.clip(2 * math.sqrt(n), 16, 44), 96)))
    ]
    count, squared_widths = landmarks.shape[1], jnp.asarray(TUNED.joint_bandwidths, scores.dtype)[:, None, None] ** 2
    rates = -0.5 / (squared_widths * positive_or_one(jnp.mean(scores**2) * len(scores)))

    def grams(rows: Array) -> Array:
        points = Points(jnp.hstack([landmarks, rows]).T, np.inf)
        return jnp.exp(rates * Tile(slice(count), slice(count, None)).squared_distances(points))

    among = grams(landmarks)
    whiteners = jax.vmap(partial(whitener, ridge=1e-3))(among)
    return lambda rows: einsum("kab,kbn->kan", whiteners, grams(rows) - among[:, :, :1]), count


def _without_rescaled_repeats(scores: Array) -> Array:
    correlations = einsum("an,bn->ab", scores, scores) / scores.shape[1]
    return jnp.where(jnp.tril(jnp.abs(correlations) > 1 - 1e-5, -1).any(axis=1, keepdims=True), 0, scores)


def _cell_index(z: Sample, in_order: SortedColumns, n_effective: Array | int) -> Array:
    """The distinct rows of z's labels and, if the rows allow it, of the one number column that is most like a code."""
    n = len(z)
    levels = jnp.cumsum(in_order.ordered != jnp.roll(in_order.ordered, 1, axis=1), axis=1, dtype=jnp.int32)
    is_code = (levels[:, -1] > _FEW_LEVELS) & (4 * levels[:, -1] <= n_effective)
    is_code &= np.isin(np.arange(z.width), z.number_columns)
    is_code &= ~jax.vmap(_is_rounded_measurement)(levels)
    column = jnp.argmax(jnp.where(is_code, levels[:, -1], 0))
    codes = jnp.zeros(n, jnp.int32).at[in_order.order[column]].set(jnp.where(is_code[column], levels[column], 0))
    if not z.label_columns:
        return codes
    labels = classes(z.columns(z.label_columns))
    both = classes(Sample.of(jnp.stack([labels, codes], axis=1)))
    return jnp.where(3 * both.max() < n, both, labels)


def _is_rounded_measurement(levels: Array) -> Array:
    """Whether the counts of the levels, which run from 1 up, rise towards the middle. Those of codes have no order.

    A mean for each millimetre would leave only the rows that tie to be compared.
    """
    n_levels, places = levels[-1], jnp.arange(len(levels) // 4, dtype=jnp.float32)
    is_level, heights = places < n_levels, jnp.sqrt(cell_sizes(levels - 1)[: len(places)].astype(jnp.float32))
    arch = (places + 0.5) * (n_levels - places - 0.5)
    a, b = (jnp.where(is_level, values - jnp.mean(values, where=is_level), 0) for values in (heights, arch))
    return jnp.sum(a * b) * jnp.sqrt(n_levels - 1.0) > _CLEAR_ARCH * jnp.sqrt(jnp.sum(a**2) * jnp.sum(b**2))


def _stacked(groups: list[_Groups], cells: Cells) -> tuple[Array, np.ndarray]:
    sizes = [size for _, some in groups for size in some]
    features = jnp.vstack([features for features, _ in groups])

    def outside_cells(some: Array) -> Array:
        left = cells.remove(some)
        # What the cells explain entirely leaves rounding noise, which must not be fitted.
        return jnp.where(jnp.sum(left**2 - 1e-9 * some**2, axis=1, keepdims=True) < 0, 0, left)

    left = map_axis(outside_cells, [features], axis=0, item_size=features.shape[1], in_place=True)
    return left, np.repeat(np.arange(len(sizes)), sizes)
