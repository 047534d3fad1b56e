"""Distance covariance of two scalars in O(n log n), on the host.

Near independence the value is 1/n of the terms that cancel in it, which float32 cannot hold. It is linear in x as long
as the order of x stays, so it equals Σ x_i·slope_i, and the slopes are its gradient too.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.centred import FEWEST_ROWS
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.sampling import NO_KEYWORDS, Sampling
from kdepjax._measures.hsic import compiled_hsic
from kdepjax._numerics import loops
from kdepjax._numerics.host import on_host
from kdepjax._runtime import core
from kdepjax.kernels import Distance

DCOV_PER_HSIC = 4.0


@core(static="estimator normalised")
def scalar_dcov2(samples: list[Sample], mask: Array | None, estimator: str, normalised: bool) -> Array:
    """An accelerator sums all pairs instead. It would wait for the host, and may have none to call back to."""
    x, y = (jnp.stack(sample.parts)[:, :, 0] for sample in samples)
    used = jnp.ones(x.shape[1], x.dtype) if mask is None else mask.astype(x.dtype)
    return loops.by_platform(
        lambda: _value(x, y, used, estimator, normalised), lambda: _of_pairs(samples, mask, estimator, normalised)
    )


def _of_pairs(samples: list[Sample], mask: Array | None, estimator: Any, normalised: bool) -> Array:
    kernels: Any = [Distance()] * 2
    factor = 1.0 if normalised else DCOV_PER_HSIC
    return compiled_hsic(kernels, samples, Sampling(NO_KEYWORDS, {}), mask, estimator, normalised, factor)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _value(x: Array, y: Array, used: Array, estimator: str, normalised: bool) -> Array:
    return on_host(lambda x, y, used: _value_and_slopes(x, y, used, estimator, normalised)[0], [x, y, used])


@_value.defjvp
def _value_jvp(
    estimator: str, normalised: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    in_x, in_y = (_slopes_in(a, b, primals[2], estimator, normalised) for a, b in (primals[:2], primals[1::-1]))
    change = jnp.sum(in_x[None] * tangents[0]) + jnp.sum(in_y[None] * tangents[1])
    return _value(*primals, estimator, normalised), change


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _slopes_in(x: Array, y: Array, used: Array, estimator: str, normalised: bool) -> Array:
    def gradient(x: np.ndarray, y: np.ndarray, used: np.ndarray) -> np.ndarray:
        # Tied values fall in opposite orders in the two runs, so the slope between them is 0.
        forward = _value_and_slopes(x, y, used, estimator, normalised, "stable")[1]
        backward = _value_and_slopes(x[:, ::-1], y[:, ::-1], used[::-1], estimator, normalised, "stable")[1]
        return (forward + backward[::-1]) / 2

    return on_host(gradient, [x, y, used], used.shape)


@_slopes_in.defjvp
def _slopes_in_jvp(estimator: Any, normalised: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Second derivatives go through all pairs, in O(n²)."""

    def of_pairs(x: Array, y: Array) -> Array:
        samples = [Sample(list(parts[:, :, None]), (1,)) for parts in (x, y)]
        return _of_pairs(samples, primals[2] > 0, estimator, normalised)

    return _slopes_in(*primals, estimator, normalised), jax.jvp(jax.grad(of_pairs), primals[:2], tangents[:2])[1][0]


def _value_and_slopes(
    x_parts: np.ndarray,
    y_parts: np.ndarray,
    used: np.ndarray,
    estimator: str,
    normalised: bool,
    kind: Any = None,
) -> tuple[float, np.ndarray]:
    rows, slopes = np.flatnonzero(used), np.zeros(len(used))
    x, y = (_centred(parts[:, rows]) for parts in (x_parts, y_parts))
    if len(rows) < FEWEST_ROWS[estimator] or not np.isfinite(x.sum() + y.sum()):
        return np.nan, slopes + np.nan
    by_x = np.argsort(x, kind=kind)
    x, y, rows = x[by_x], y[by_x], rows[by_x]
    by_y = np.argsort(y)
    if estimator == "unbiased":  # U-centring removes how far an extreme lies out, so an outlier need not cost digits
        x[[0, -1]], y[by_y[[0, -1]]] = x[[1, -2]], y[by_y[[1, -2]]]
    row_sums = np.empty_like(y)
    row_sums[by_y] = _distance_row_sums(y[by_y])
    gradient = _slopes(2 * _distances_to_earlier(y, by_y) - row_sums, row_sums, estimator)
    value = x @ gradient
    if normalised:
        (of_x, slopes_of_x), (of_y, _) = _variance(x, estimator), _variance(y[by_y], estimator)
        if min(of_x, of_y) <= 0:
            return 0.0, slopes
        norm = np.sqrt(of_x) * np.sqrt(of_y)
        value, gradient = np.clip(value / norm, -1, 1), (gradient - value / of_x * slopes_of_x) / norm
    slopes[rows] = gradient
    return max(value, 0) if estimator == "biased" else value, slopes


def _centred(parts: np.ndarray) -> np.ndarray:
    few = parts[:, :: max(parts.shape[1] // 100, 1)]
    return (
        np.sum(parts - np.quantile(few, 0.5, axis=1, keepdims=True, method="lower"), axis=0) if few.size else parts[0]
    )


def _distance_row_sums(ordered: np.ndarray) -> np.ndarray:
    """Σ_j |v_i − v_j| for sorted v."""
    sums = np.cumsum(ordered)
    return (2 * np.arange(1, len(ordered) + 1) - len(ordered)) * ordered + sums[-1] - 2 * sums


def _slopes(signed: np.ndarray, row_sums: np.ndarray, estimator: str) -> np.ndarray:
    """For rows sorted by x, from Σ_j sign(i − j)·|y_i − y_j| and Σ_j |y_i − y_j|."""
    n = float(len(signed))
    a, b, c = (n * n, n, n) if estimator == "biased" else (n * (n - 3), n - 2, n - 1)
    signs, sums = 2 * np.arange(n) + 1 - n, np.cumsum(row_sums)
    of_rows = signs * row_sums + (2 * sums - row_sums - sums[-1])
    return 2 * (signed - (of_rows - signs * sums[-1] / c) / b) / a


def _variance(ordered: np.ndarray, estimator: str) -> tuple[float, np.ndarray]:
    """dCov²(v, v) for sorted v, and half of its gradient. It is 0 where only rounding is left."""
    signed = len(ordered) * ordered - ordered.sum()
    slopes = _slopes(signed, _distance_row_sums(ordered), estimator)
    value = ordered @ slopes
    return value if value > 1e-12 * ordered.var() else 0.0, slopes


def _distances_to_earlier(y: np.ndarray, by_y: np.ndarray) -> np.ndarray:
    """Σ_{j<i} |y_i − y_j|, from the count and the sum of the earlier, smaller values.

    Each pass splits the rows by one more binary digit of their rank, keeping their order. Rows that agree in the higher
    digits stand together, and each one with a 1 exceeds those before it with a 0.
    """
    n, depth = len(y), (len(y) - 1).bit_length()
    ranks, values = np.arange(2**depth, dtype=np.int32), np.pad(y, (0, 2**depth - n))
    ranks[by_y] = np.arange(n, dtype=np.int32)
    original, excess, places = ranks[:n], np.zeros(2**depth), np.arange(2 ** (depth - 1))
    sums = np.zeros(len(places) + 1)
    for digit in reversed(range(depth)):
        is_one = (ranks & (1 << digit)).astype(bool)
        order = np.concatenate([np.flatnonzero(~is_one), ones := np.flatnonzero(is_one)])
        ranks, values, excess = ranks.take(order), values.take(order), excess.take(order)
        np.cumsum(values[: len(places)], out=sums[1:])
        zeros_before, in_earlier_groups = ones - places, places >> digit << digit
        gained = (zeros_before - in_earlier_groups) * values[len(places) :]
        excess[len(places) :] += gained - (sums.take(zeros_before) - sums.take(in_earlier_groups))
    by_rank = np.empty_like(excess)
    by_rank[ranks] = excess
    # |d| = 2·max(d, 0) − d
    return 2 * by_rank[original] - (np.arange(1, n + 1) * y - np.cumsum(y))
