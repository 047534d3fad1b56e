"""Null distributions of HSIC that keep the order of the rows, for stationary time series."""

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, hadamard, inner
from kdepjax._gram.rotations import varying_parts_of_rotations
from kdepjax._nulls.designs import Design
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem, null
from kdepjax._nulls.pvalues import rank_observed, rank_single
from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key
from kdepjax._numerics.pairs import Matched, Tile

_REMEMBERED = 0.2  # the autocorrelation down to which a lag lies inside a series' memory
_MOST_LAGS = 512  # each costs a pass over the rows
_MOST_WEIGHTS = 2**28  # a gigabyte


@null("shift", is_for_series=True)
def _shift_null(problem: Problem, design: Design, key: None, n_resamples: int) -> Verdict:
    """All rotations of y, but for the lags inside the memory of both series.

    Under dependence those lags look dependent too. But each one left out adds up to 1/n to the level, so they are at
    most a hundredth of all.
    """
    (a, b), n = problem.centred(lambda gram: gram), design.n
    correlations = (_autocorrelations(side.select(0), min(n // 200, _MOST_LAGS)) for side in (a, b))
    memory, lags = jnp.cumprod(jnp.minimum(*correlations) > _REMEMBERED).sum(), jnp.arange(n)
    draws = problem.draws(a, b, varying_parts_of_rotations(a, b, problem.pairs))
    return rank_single(draws._replace(is_used=(lags == 0) | (jnp.minimum(lags, n - lags) > memory)))


def _check_weights(n: int, n_resamples: int, is_low_rank: bool) -> None:
    if n * n_resamples > _MOST_WEIGHTS:
        raise ValueError(
            f"null='wild' holds n × n_resamples weights, even with rank=, up to a limit of {_MOST_WEIGHTS:,}; "
            f"got {n} × {n_resamples}. Lower n_resamples, or take null='shift'."
        )


@null("wild", needs_key=True, is_for_series=True, fewest_rows=8, sweeps=lambda _: 12, check_size=_check_weights)
def _wild_null(problem: Problem, design: Design, key: Array, n_resamples: int) -> Verdict:
    """WᵀMW against ΣM, for M = HKH ∘ HLH and autocorrelated weights W (Chwialkowski et al. 2014)."""
    a, b = problem.single()
    (a, size_a), (b, size_b), n = a.normalised(), b.normalised(), design.n
    weights = _weights(key, n_resamples, n, _block_length(a, b))
    weights = jnp.hstack([jnp.ones_like(weights[:, :1]), weights])
    biased, statistic = _quadratic_forms(a, b, weights) / n / n, inner(a, b)
    # Rare events may never coincide in the sample, and M's diagonal then misses most of the null's mean.
    (_, of_a), (_, of_b) = a.doubly_centred(), b.doubly_centred()
    biased = biased.at[1:].multiply(jnp.maximum(safe_divide(of_a.mean() * of_b.mean(), jnp.mean(of_a * of_b)), 1))
    return rank_observed(biased, lambda values: size_a * size_b * (values - biased[0] + statistic))


def _quadratic_forms(a: Centred, b: Centred, weights: Array) -> Array:
    """WᵀMW for each column W of the weights."""
    if a.features and b.features:
        (f,), (g,) = a.features.features(), b.features.features()
        return a.unit * b.unit * jax.lax.map(lambda w: jnp.sum(einsum("na,nb->ab", w[:, None] * f, g) ** 2), weights.T)
    n, (entries, diagonal) = a.gram.n, hadamard(a, b)

    def of_row(row: Array) -> Array:
        products = entries(Tile(row[None]))[0].at[row].set(diagonal[row])
        return weights[row] * einsum("j,jb->b", products, weights)

    return batched_map(of_row, jnp.arange(n), item_size=n).sum(axis=0)


def _autocorrelations(a: Centred, count: int) -> Array:
    """Of the rows' kernel features, at lags 1 … count. They wrap around, so no rotation changes them."""
    rows, entries = jnp.arange(a.gram.n), a.entries()

    def covariance(lag: Array) -> Array:
        return a.unit * entries(Matched(rows, (rows + lag) % len(rows))).mean()

    return jax.lax.stop_gradient(safe_divide(jax.lax.map(covariance, jnp.arange(1, count + 1)), a.mean_excess))


def _block_length(a: Centred, b: Centred) -> Array:
    """3·∛(n·m²), as for a long-run variance, where m sums the autocorrelations of the features' products."""
    count = min(a.gram.n // 4, _MOST_LAGS)
    products = _autocorrelations(a, count) * _autocorrelations(b, count)
    memory = jnp.sum(products, where=jnp.cumprod(products > 0).astype(bool))
    return jnp.clip(3 * jnp.cbrt(a.n * memory**2), 0.1, a.n / 4)


def _weights(key: Array, count: int, n: int, block_length: Array) -> Array:
    """AR(1) series, (n, count), each with mean 0. Centring takes variance from slow ones, which is given back."""
    noise = jax.vmap(lambda index: jax.random.normal(nth_key(key, index), (n,), block_length.dtype))(jnp.arange(count))
    coefficient = jnp.exp(-1 / block_length)

    def step(last: Array, new: Array) -> tuple[Array, Array]:
        return coefficient * last + jnp.sqrt(1 - coefficient**2) * new, last

    series = jax.lax.scan(step, noise[:, -1], noise.T)[1]
    return (series - series.mean(axis=0)) / positive_or_one(series.std(axis=0))
