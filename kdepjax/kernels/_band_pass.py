"""The kernels of the multi-scale tests."""

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import from_logarithm, positive_or_one, safe_divide
from kdepjax._numerics.pairs import Entries
from kdepjax.kernels._base import BlockKernel
from kdepjax.kernels._geometry import squared_distances

_TRIED_BANDWIDTHS = 48


class BandPass(BlockKernel):
    """k(a, b) = (1 − balance·r²)·exp(−r²/2), with r = ‖a − b‖/bandwidth. Positive definite if balance ≤ 1/columns.

    A narrow Gaussian responds to every coarser pattern too, and those add noise. The factor removes them.
    """

    def __init__(self, bandwidth: Array, balance: Array) -> None:
        self.log_bandwidth = jnp.log(bandwidth)
        self.balance = balance

    @property
    def bandwidth(self) -> Array:
        return from_logarithm(self.log_bandwidth)

    def __getitem__(self, index: Array | int) -> "BandPass":
        """One of several stacked kernels."""
        return jax.tree.map(lambda stacked: stacked[index], self)

    def of_squared(self, squared: Array) -> Array:
        exponent = squared * (-0.5 / self.bandwidth**2)
        return (1 + 2 * self.balance * exponent) * jnp.exp(exponent)

    def on_distances(self, squared: Entries) -> Entries:
        return lambda pairs: self.of_squared(squared(pairs))

    def _entries(self, sample: Sample, *, for_centring: bool) -> Entries:
        return self.on_distances(squared_distances(sample, jnp.ones((), sample.dtype)))


def band_passes(squared: Array, reaches: Array, balanced: Array) -> BandPass:
    """Kernels, stacked, for a sample of squared distances.

    Each bandwidth makes the Gaussian's mean over unequal pairs its `reach`: the share of rows that count as
    neighbours. Unlike a fraction of the median, that means the same in any dimension. If `balanced`, the kernel's own
    mean is 0.
    """
    unequal = (squared > 0).astype(squared.dtype)

    def mean(values: Array) -> Array:
        return safe_divide(jnp.sum(values * unequal, axis=-1), unequal.sum())

    log_tried = jnp.log(positive_or_one(mean(squared))) / 2 + jnp.linspace(
        -8, 1.5, _TRIED_BANDWIDTHS, dtype=squared.dtype
    )
    reached = jax.lax.cummax(mean(jnp.exp(-squared * jnp.exp(-2 * log_tried[:, None]) / 2)))
    # Linear interpolation: each step between two tried bandwidths counts as far as the reach gets through it.
    ahead, rises = reaches[:, None] - reached[:-1], jnp.diff(reached)
    passed = jnp.where(ahead >= rises, 1, jnp.maximum(safe_divide(ahead, rises), 0))
    bandwidths = jnp.exp(log_tried[0] + (log_tried[1] - log_tried[0]) * passed.sum(axis=1))
    r2 = squared / bandwidths[:, None] ** 2
    gaussians = jnp.exp(-r2 / 2)
    return BandPass(bandwidths, jnp.where(balanced, safe_divide(mean(gaussians), mean(r2 * gaussians)), 0))
