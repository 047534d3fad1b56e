"""What a monitor keeps of its reference: the means of the features, and how far chance moves them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from kdepjax._drift.features import RowFeatures, features_in_stretches, floored, padded
from kdepjax._numerics.arithmetic import safe_divide
from kdepjax._numerics.orders import hashed_rows
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core

POOL = 1024  # the rows that are kept for resampling
_MOST_DRAWN = 256  # the error of a mean of more rows is that of so many, scaled down
_FEWEST_PERIODS, _MOST_PERIODS, _FEWEST_IN_PERIOD = 5, 512, 3


class Baseline(Pytree):
    """From encoded rows in random order that the features were not fitted on, so that new rows are like them.

    Attributes:
        count: the number of rows that gave `means` and `variances`.
        between: the variance that periods add to a mean, however many rows it has.
        pool: some of the rows, of which the first `n_pooled` are real.
    """

    def __init__(self, features: RowFeatures, rows: np.ndarray) -> None:
        stretches = features_in_stretches(features, rows)
        sums: Any = sum(
            np.array([stretch.sum(axis=0, dtype=float), np.vecdot(stretch.T, stretch.T)]) for stretch in stretches
        )
        means, squares = sums / len(rows)
        self.features, self.count = features, np.array(len(rows), np.float32)
        self.means, self.between = means.astype(np.float32), np.zeros(len(means), np.float32)
        self.variances = (np.maximum(squares - means**2, 0) * len(rows) / (len(rows) - 1)).astype(np.float32)
        self.pool, self.n_pooled = padded(rows[:POOL].copy(), POOL), np.array(min(len(rows), POOL), np.int32)

    def squares(self, deviations: Array, size: Any) -> Array:
        """The z² of deviations from `means`, for means of `size` rows."""
        surplus = jnp.abs(deviations) * (size / (size + self.count))
        return deviations**2 / (floored(self.variances, 1 / size + 1 / self.count, surplus) + self.between)

    def noise(self) -> Array:
        """The pool's features, with mean 0 and the variances of all rows: shape (pool, features)."""
        is_real = (jnp.arange(POOL) < self.n_pooled)[:, None]
        values = self.features(self.pool)
        centred = jnp.where(is_real, values - values.mean(axis=0, where=is_real), 0)
        of_pool = jnp.mean(centred**2, axis=0, where=is_real)
        return centred * jnp.sqrt(safe_divide(self.variances, jnp.where(of_pool > 1e-8, of_pool, 0)))

    def draw(self, key: Array, stream: int, shape: tuple[int, ...]) -> Array:
        """Rows of the pool, with replacement."""
        return hashed_rows(key, stream, shape, 2**31 - 1) % self.n_pooled

    def mean_weights(self, key: Array, stream: int, n_draws: int, size: Any) -> Array:
        """Shape (draws, pool). Times `noise`, each row is the error of a mean of `size` rows."""
        drawn = jnp.minimum(size, _MOST_DRAWN)
        weights = (jnp.arange(_MOST_DRAWN) < drawn) / jnp.sqrt(drawn * size)
        places = jnp.arange(n_draws)[:, None], self.draw(key, stream, (n_draws, _MOST_DRAWN))
        return jnp.zeros((n_draws, POOL), weights.dtype).at[places].add(weights)


class Periods(Pytree):
    """How high each period of the reference scores against the others, as means and spreads of log(1 + score)."""

    def __init__(self, scores: np.ndarray) -> None:
        logarithms = np.log1p(scores)
        self.count, self.centres = len(scores), logarithms.mean(axis=0)
        self.spreads = np.maximum(logarithms.std(axis=0, ddof=1), 0.05)

    def pvalues(self, scores: np.ndarray) -> np.ndarray:
        """The chance that one more period scores as high, by Student's prediction interval."""
        leads = (np.log1p(scores) - np.asarray(self.centres)) / np.asarray(self.spreads)
        return scipy.special.stdtr(self.count - 1, -leads / np.sqrt(1 + 1 / self.count))


def with_periods(baseline: Baseline, rows: np.ndarray, labels: np.ndarray) -> tuple[Baseline, Periods, np.ndarray]:
    """And each period's deviation from the others, enlarged as far as leaving it out lowers `between`."""
    _, first, labels, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    chosen = [period for period in np.argsort(first) if sizes[period] >= _FEWEST_IN_PERIOD][:_MOST_PERIODS]
    if (k := len(chosen)) < _FEWEST_PERIODS:
        raise ValueError(
            f"periods must mark at least {_FEWEST_PERIODS} periods of {2 * _FEWEST_IN_PERIOD} rows or more, to show "
            f"how they vary, but marks {k} among {len(sizes):,} distinct values. Pass the day or batch of each row."
        )
    sums, start = np.zeros((k, len(baseline.means))), 0
    for values in features_in_stretches(baseline.features, rows):
        sums += (np.array(chosen)[:, None] == labels[start : start + len(values)]).astype(np.float32) @ values
        start += len(values)
    sizes = sizes[chosen, None].astype(float)
    centred = sums / sizes - np.mean(sums / sizes, axis=0)
    by_chance, total = baseline.variances * np.mean(1 / sizes), np.sum(centred**2, axis=0)

    def beyond_chance(variance: np.ndarray) -> np.ndarray:
        """At least its own standard error, since so few periods cannot show that it is 0."""
        return np.maximum(variance - by_chance, by_chance * np.sqrt(2 / k)) * (1 + np.sum((sizes / sizes.sum()) ** 2))

    between, without = beyond_chance(total / (k - 1)), beyond_chance((total - centred**2 * k / (k - 1)) / (k - 2))
    deviations = sums / sizes - (sums.sum(axis=0) - sums) / (sizes.sum() - sizes)
    left_out = baseline._replace(between=without.astype(np.float32))
    scores = np.asarray(all_scores(left_out, deviations.astype(np.float32), sizes.astype(np.float32)))
    enlarged = deviations * np.sqrt((between + by_chance + 1e-12) / (without + by_chance + 1e-12))
    return baseline._replace(between=between.astype(np.float32)), Periods(scores), enlarged.astype(np.float32)


@core
def all_scores(baseline: Baseline, deviations: Any, size: Any) -> Array:
    """Those of the components, and then those of the columns."""
    squares = jax.lax.optimization_barrier(baseline.squares(deviations, size))
    return jnp.concatenate([baseline.features.components(squares), baseline.features.column_scores(squares)], axis=-1)
