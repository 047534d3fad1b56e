"""The p-value of an observed statistic among its resamples."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._nulls.laws import PartlyKept, Resampled, Verdict
from kdepjax._numerics.arithmetic import epsilon_of, share


def tie_tolerance(values: Array) -> Array:
    """Statistics this close are equal but for rounding. On discrete data, missing such ties breaks the level."""
    return 16 * epsilon_of(values) * jnp.max(jnp.where(jnp.isfinite(values), jnp.abs(values), 0), axis=-1)


def rank_observed(
    values: Array, report: Callable[[Array], Array] = lambda v: v, noise: Array | float = 0.0, kept: Array | None = None
) -> Verdict:
    """p = (1 + #{T* ≥ T})/(1 + B) for T = values[0]. `report` is an increasing map to the statistic's own scale."""
    plain = jax.lax.stop_gradient(values)
    tolerance = tie_tolerance(plain) + jax.lax.stop_gradient(noise)
    count = jnp.sum(~(plain < plain[0] - tolerance), where=kept)  # a NaN resample counts against rejection
    reported = report(jnp.where((jnp.abs(plain - plain[0]) <= tolerance), values[0], values))
    pvalue = share(count, len(values) if kept is None else kept.sum(), values.dtype)
    law = Resampled(reported[1:]) if kept is None else PartlyKept(jnp.where(kept, reported, jnp.nan)[1:])
    return Verdict(reported[0], jnp.where(jnp.isnan(reported[0]), jnp.nan, pvalue), law)
