"""The law of an unbiased MMD² or HSIC at every true value θ, from 0 on, and the limits that invert it.

The estimate U has the variance 2t₂ + 4cθ and the third cumulant 8t₃ + 24c²θ. Here t₂ and t₃ are the traces of G² and G³
for its degenerate part G, which rules at θ = 0, and c stands for the eigenvalue along which the truth lies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide, safe_sqrt
from kdepjax._numerics.descent import bisect
from kdepjax._numerics.orders import scrambled

_MOST_ROWS = 768  # of all samples, from which the traces are estimated


class Spread(NamedTuple):
    """The `value` of U, and the rest in a `unit` that keeps the cubes in range. That is 0 for constant data."""

    value: Array
    unit: Array
    estimate: Array
    t2: Array
    t3: Array
    c: Array

    @classmethod
    def of(cls, value: Array, error: Array, degenerate: Array, least: Array | float = 0.0) -> "Spread":
        """`error` is that of the normal limit, which counts t₂ twice over. √t₂ is known to be at `least` so much."""
        unit = jax.lax.stop_gradient(jnp.abs(value) + error + jnp.abs(degenerate).max() + least)
        estimate, error, g = (safe_divide(values, unit) for values in (value, error, degenerate))
        t2 = jnp.sum(g**2)
        t3 = jnp.maximum(jnp.sum(einsum("ij,jk->ik", g, g) * g), 1e-3 * t2 * safe_sqrt(t2))
        # The few rows may lack the rare ones that matter. The error, which all rows gave, shows one eigenvalue too.
        lead = jnp.maximum(estimate, 0)
        shown = jnp.maximum(
            safe_divide(error**2 / 2, lead + safe_sqrt(lead**2 + error**2)), safe_divide(least + 0 * unit, unit)
        )
        missed = jnp.maximum(shown**2 - t2, 0)
        t2, t3 = t2 + missed, t3 + missed * safe_sqrt(missed)
        # Near 0 the data cannot tell c, and a typical eigenvalue takes its place.
        at_zero = safe_sqrt(2 * t2)
        c = safe_divide(
            jnp.maximum(error**2 / 4 - t2, 0) + at_zero * safe_divide(t3, t2), jnp.maximum(estimate, 0) + at_zero
        )
        return cls(value, unit, estimate, t2, t3, c)

    def error(self) -> Array:
        return self.unit * self._moments(jnp.maximum(self.estimate, 0))[0]

    def limits(self, level: Array) -> Array:
        """The least and the largest θ ≥ 0 whose quantiles hold the estimate. A negative one counts as 0."""
        estimate, z = jnp.maximum(self.estimate, 0), ndtri((1 + level) / 2).astype(self.c.dtype)

        def excess(theta: Array, z: Array) -> Array:
            deviation, skew = self._moments(theta)
            a = z / 6 - skew / 36  # Wilson and Hilferty's quantile, multiplied out so that no skew divides
            return theta + deviation * a * (6 + skew * a * (6 + 2 * skew * a)) - estimate

        def root(z: Array) -> Array:
            theta = jax.lax.stop_gradient(jnp.expm1(bisect(lambda u: excess(jnp.expm1(u), z) < 0, 0 * estimate, 8)))
            value, slope = jax.jvp(lambda theta: excess(theta, z), (theta,), (jnp.ones_like(theta),))
            moved = theta - safe_divide(value - jax.lax.stop_gradient(value), jax.lax.stop_gradient(slope))
            return jnp.where(excess(0 * theta, z) < 0, moved, 0 * jnp.abs(z))

        both = jnp.stack([z, -z])
        return self.unit * jax.vmap(root)(both.ravel()).reshape(both.shape)

    def pvalue(self) -> Array:
        """Of θ = 0."""
        deviation, skew = self._moments(0 * self.estimate)
        skew = positive_or_one(skew)
        z = 6 / skew * (jnp.cbrt(1 + skew * self.estimate / positive_or_one(deviation) / 2) - 1) + skew / 6
        pvalue = jnp.where(deviation > 0, ndtr(-z), self.estimate <= 0)
        return jnp.maximum(pvalue, jnp.finfo(z.dtype).tiny)

    def _moments(self, theta: Array) -> tuple[Array, Array]:
        """The standard deviation and the skewness, which is at most that of χ² with one degree of freedom."""
        variance = 2 * self.t2 + 4 * self.c * theta
        deviation = safe_sqrt(variance)
        third = safe_divide(8 * self.t3 + 24 * self.c**2 * theta, variance)
        return deviation, jnp.minimum(safe_divide(third, deviation), 8**0.5)


def few_rows(sizes: Sequence[int]) -> list[np.ndarray]:
    """Of each sample."""
    return [scrambled(n)[: _MOST_ROWS // len(sizes)] for n in sizes]


def centred_within(matrix: Array, counts: Sequence[int]) -> Array:
    """Within blocks of so many rows, and with a diagonal of 0. The old diagonal plays no part."""
    block, is_diagonal = np.repeat(np.arange(len(counts)), counts), np.eye(len(matrix), dtype=bool)
    members, matrix = np.eye(len(counts), dtype=matrix.dtype)[block], jnp.where(is_diagonal, 0, matrix)
    shares = members / np.array(counts, matrix.dtype)
    own = jnp.sum(einsum("ij,jb->ib", matrix, members) * members, axis=1) / (np.array(counts, matrix.dtype)[block] - 1)
    matrix += jnp.diag(2 * own - einsum("ib,b->i", members, einsum("i,ib->b", own, shares)))
    for _ in range(2):
        matrix = (matrix - einsum("ib,bj->ij", members, einsum("ib,ij->bj", shares, matrix))).T
    return jnp.where(is_diagonal, 0, matrix)


def weighted(matrix: Array, counts: Sequence[int], sizes: Sequence[int]) -> Array:
    """G, from a matrix on some `counts` of rows that stand for samples of these `sizes`."""
    weights = np.repeat((np.subtract(sizes, 1.0) * counts) ** -0.5, counts).astype(matrix.dtype)
    return centred_within(matrix, counts) * weights * weights[:, None]
