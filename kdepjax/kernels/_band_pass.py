"""The kernels of the default tests."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import einsum, epsilon_of, from_logarithm, positive_or_one, rows_at
from kdepjax._numerics.pairs import Entries
from kdepjax.kernels._base import BlockKernel
from kdepjax.kernels._geometry import squared_distances

# The bandwidths that are tried, as logarithms of their ratio to the root mean squared distance. They are close enough
# to interpolate between.
_LOG_TRIED = np.linspace(-8, 1.5, 48)
# What a balanced kernel responds to, by the least reach that counts as such.
_PATTERNS = (
    (0.5, "a broad pattern, such as a slope, a curve or a change of spread"),
    (0.25, "a coarse pattern"),
    (0.0, "a fine pattern"),
)
_TIED = 1e-10  # a squared distance between scores of variance 1. Compiled code may leave equal ones a rounding apart


class BandPass(BlockKernel):
    """k(a, b) = (1 − balance·r²)·exp(−r²/2), with r = ‖a − b‖/bandwidth. Positive definite if balance ≤ 1/columns.

    A narrow Gaussian responds to every coarser pattern too, and those add noise. The factor removes them.
    """

    _reach: Any = np.nan  # for kernels that were pickled without it

    def __init__(self, log_bandwidth: Array, balance: Array, reach: Array) -> None:
        self._reach = reach
        self.log_bandwidth = log_bandwidth
        self.balance = balance

    @property
    def bandwidth(self) -> Array:
        return from_logarithm(self.log_bandwidth)

    def pattern(self) -> str:
        """What it responds to, in words."""
        if float(self.balance) == 0:
            return "a rise or fall"
        return next((words for least, words in _PATTERNS if float(self._reach) >= least), "a pattern")

    def __getitem__(self, index: Any) -> "BandPass":
        """One or some of a stack of kernels."""
        return jax.tree.map(lambda stacked: stacked[index], self)

    def of_squared(self, squared: Array) -> Array:
        """For a stack of kernels, the squared distances have its axis first."""
        per_kernel = self.balance.shape + (1,) * (squared.ndim - self.balance.ndim)
        exponent = squared * (-0.5 * jnp.exp(-2 * self.log_bandwidth)).reshape(per_kernel)
        return (1 + (2 * self.balance).reshape(per_kernel) * exponent) * jnp.exp(exponent)

    def _entries(self, sample: Sample, *, for_centring: bool) -> Entries:
        squared = squared_distances(sample, jnp.ones((), sample.dtype), np.inf)
        return Entries.pointwise(BandPass.of_squared, self, squared)


def band_passes(squared: Array, sources: np.ndarray, reaches: np.ndarray, balanced: np.ndarray) -> BandPass:
    """A stack of kernels. Each is fitted to the row of `squared`, a sample of squared distances, that is its source.

    Each bandwidth makes the Gaussian's mean over unequal pairs its `reach`: the share of rows that count as
    neighbours. Unlike a fraction of the median, that means the same in any dimension. If `balanced`, the kernel's own
    mean is 0.
    """
    unequal, log_tried = (squared > _TIED).astype(squared.dtype), _LOG_TRIED.astype(squared.dtype)
    counts, totals = jnp.stack([unequal, squared]).sum(axis=2, keepdims=True)
    typical = positive_or_one(totals / jnp.maximum(counts, 1))
    squared, weights = squared / typical, unequal / jnp.maximum(counts, 1)
    gaussians = jnp.exp(squared[:, None] * (-np.exp(-2 * log_tried) / 2)[None, :, None])
    reached = rows_at(einsum("stp,sp->st", gaussians, weights), sources)
    # Linear interpolation: each step between two tried bandwidths counts as far as the reach gets through it.
    ahead, rises = reaches.astype(squared.dtype)[:, None] - reached[:, :-1], reached[:, 1:] - reached[:, :-1]
    steps = jnp.clip(ahead / jnp.maximum(rises, epsilon_of(rises)), 0, 1).sum(axis=1)
    log_ratios = log_tried[0] + (log_tried[1] - log_tried[0]) * steps

    r2 = rows_at(squared, sources) * jnp.exp(-2 * log_ratios)[:, None]
    gaussians = jnp.exp(-r2 / 2)
    plain, damping = einsum("mkp,kp->mk", jnp.stack([gaussians, r2 * gaussians]), rows_at(weights, sources))
    balance = balanced.astype(r2.dtype) * plain / positive_or_one(damping)
    return BandPass(log_ratios + rows_at(jnp.log(typical[:, 0]), sources) / 2, balance, jnp.asarray(reaches, r2.dtype))
