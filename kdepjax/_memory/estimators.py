"""Memory in plain columns, of shape (k, n), or as kernels see it.

The functions of plain columns take NumPy's arrays and JAX's alike, unless they are typed for one.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from kdepjax._gram.classes import between, in_units
from kdepjax._gram.matrix import Gram
from kdepjax._memory.tuning import TUNED
from kdepjax._numerics.arithmetic import einsum, safe_divide
from kdepjax._numerics.host import library_of
from kdepjax._numerics.orders import scrambled
from kdepjax._time.correlations import autocorrelations, neighbour_correlations

_STRETCH_COUNTS = (10, 40, 250)
_ROWS_FOR_MEMORY, _N_LAGS, _N_FAR_LAGS = 2048, 24, 16


def variance_factors(a: Array, b: Array) -> Array:
    """How many rows count as one in Σ aₜbₜ, for each centred series in a and each in b: shape (k, l).

    It is Bartlett's 1 + 2·Σ ρ(h)·σ(h) for independent series with autocorrelations ρ and σ, and at least 1.
    """
    n = a.shape[1]
    n_lags = max(min(n // 4, round(TUNED.lags_per_root * math.sqrt(n))), 1)
    of_a, of_b = jnp.split(autocorrelations(jnp.vstack([a, b]), n_lags), [len(a)])
    fading = np.minimum(np.linspace(2, 0, n_lags + 1)[:-1], 1).astype(a.dtype)
    return jnp.maximum(1 + 2 * einsum("ah,bh->ab", of_a * fading, of_b), 1)


def long_run_factors(residuals: np.ndarray, n_means: int) -> np.ndarray:
    """How many rows count as one in a sum: the most that AR(1) fits to the means of 1, 2, 4, … rows give.

    Each of the `n_means` that were taken out hides some memory, which is added back.
    """
    n, variances = residuals.shape[1], residuals.var(axis=1) + 1e-6
    means, size, largest = residuals, 1, np.ones_like(variances)
    while size == 1 or (means.shape[1] >= TUNED.fewest_means and size**3 <= 4 * n):
        correlations, count = neighbour_correlations(means), means.shape[1]
        correlations = np.minimum(correlations + (1 + 3 * correlations) * n_means / count, 1 - 1 / n)
        largest = np.maximum(largest, size * means.var(axis=1) / variances * (1 + correlations) / (1 - correlations))
        means, size = (means[:, : count - 1 : 2] + means[:, 1::2]) / 2, 2 * size
    return largest


def slowest_column(series: np.ndarray) -> int | None:
    """Of bounded columns, one whose neighbours agree or whose stretches differ, harmfully and beyond chance."""
    (k, n), variances = series.shape, np.maximum(series.var(axis=1), 1e-6)
    correlations = neighbour_correlations(series)
    least = max(
        (TUNED.harmful_ratio - 1) / (TUNED.harmful_ratio + 1),
        -scipy.special.ndtri(TUNED.false_warnings / k) / math.sqrt(n),
    )
    if correlations.max() > least:
        return int(correlations.argmax())
    for size in sorted({max(n // count, 2) for count in _STRETCH_COUNTS if n >= 4}):
        means = series[:, : n // size * size].reshape(k, -1, size).mean(axis=2)
        ratios, degrees = size * means.var(axis=1, ddof=1) / variances, n // size - 1
        if ratios.max() > max(TUNED.harmful_ratio, scipy.special.chdtri(degrees, TUNED.false_warnings / k) / degrees):
            return int(ratios.argmax())
    return None


def stretches(n: int, count: Any) -> tuple[Any, Any]:
    """For each of n rows, its stretch of `count` equal ones, and how many rows it lies from the nearer end."""
    xp, length = library_of(count), n / count.astype(np.float32)
    middles = xp.arange(n, dtype=np.float32) + 0.5
    numbers = xp.minimum(xp.floor(middles / length), count - 1)
    within = middles - numbers * length
    return numbers.astype(np.int32), xp.maximum(xp.minimum(within, length - within), 0.5)


def independent_stretches(series: Any, n_memories: float) -> Any:
    """Each row's stretch, where one lasts so many times as long as the slowest column remembers."""
    n, correlation = series.shape[1], neighbour_correlations(series).max().clip(0, 0.9999)
    length = 1 + n_memories * 2 * correlation / (1 - correlation)
    return stretches(n, (n / length).clip(min(TUNED.fewest_stretches, n), n).astype(np.int32))[0]


class KernelMemory(NamedTuple):
    """The autocorrelations of rows' features: the largest under a stack's first two kernels, of levels and spreads.

    Rows are compared only within their own sample, so a difference between samples does not pass for memory. They wrap
    around, so no rotation changes the result.
    """

    lags: np.ndarray
    correlations: Array  # (stacks, samples, lags)

    @classmethod
    def of(cls, grams: list[Gram], sizes: tuple[int, ...]) -> "KernelMemory":
        count = min(max(sizes), _ROWS_FOR_MEMORY)
        size, start = (np.array(values, np.int32)[:, None] for values in (sizes, np.cumsum(sizes) - sizes))
        places = np.array([np.resize(scrambled(n)[:count], count) for n in sizes])
        lags = np.unique(np.geomspace(1, max(max(sizes) // 4, 1), _N_LAGS).round()).astype(np.int32)
        # Far lags show the likeness of unrelated rows.
        steps = np.hstack([np.tile([0, *lags], (len(sizes), 1)), size * np.linspace(0.25, 0.5, _N_FAR_LAGS)])

        def of_stack(gram: Gram) -> Array:
            some = in_units(gram).select(tuple(range(min(len(gram.scale), 2))))

            def likeness(lag: Array) -> Array:
                entries = between(some, jnp.asarray(start + places).ravel(), (start + (places + lag) % size).ravel())
                return entries.reshape(-1, len(sizes), count).mean(axis=2)

            values = jax.lax.map(likeness, steps.T[..., None].astype(np.int32))
            values = values[:-_N_FAR_LAGS] - values[-_N_FAR_LAGS:].mean(axis=0)
            return jnp.clip(safe_divide(values[1:], values[0]), 0, 1).max(axis=1).T

        return cls(lags, jax.lax.stop_gradient(jnp.stack(list(map(of_stack, grams)))))

    def sums(self) -> tuple[Array, Array]:
        """For the product ρ over the stacks: 1 + 4·Σ h·ρ(h)/(1 + 2·Σ ρ(h)), and each sample's 1 + 2·Σ ρ(h).

        Neighbouring stretches of length L have a correlation of about (the first − 1)/4L.
        """
        each = self.correlations.prod(axis=0)
        products = jnp.vstack([each.max(axis=0), each])
        products *= jnp.cumprod(products > TUNED.forgotten, axis=1).astype(each.dtype)
        widths = np.gradient(np.concatenate([[0], self.lags, [self.lags[-1] + 1]]))[1:-1].astype(each.dtype)
        totals, moments = einsum("kh,sh->ks", np.array([widths, widths * self.lags], widths.dtype), products)
        return 1 + 4 * moments[0] / (1 + 2 * totals[0]), 1 + 2 * totals[1:]

    def reach(self, least: float) -> Array:
        """The longest lag up to which every autocorrelation exceeds `least`."""
        is_within = jnp.cumprod(self.correlations.min(axis=(0, 1)) > least) > 0
        return jnp.max(jnp.where(is_within, self.lags, 0))
