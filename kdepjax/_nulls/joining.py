"""One exact p-value from many kernels.

Every arrangement of the data, the observed one included, gets a score by the same rule from the same resamples. So
the observed score's rank is uniform under the null, whatever the rule.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Draws
from kdepjax._nulls.ranking import rank_observed, tie_tolerance
from kdepjax._numerics.arithmetic import nan_unless, safe_divide, share
from kdepjax._numerics.ranks import search, sort_floats

_TAIL_POINTS = 10
_LONG_LEAD = 100


def join_by_largest(draws: Draws) -> Verdict:
    return _join(draws, lambda _: draws.to_statistics(draws.values).max(axis=0))[0]


def join_by_smallest_pvalue(draws: Draws) -> Verdict:
    return _join(draws, lambda surprises: surprises.max(axis=0))[0]


def join_by_harmonic_mean(draws: Draws, weights: Array) -> tuple[Verdict, Array]:
    """Like the smallest p-value, but kernels that agree add up. Also returns the index of the strongest kernel."""
    log_weights = jnp.log(weights / weights.sum())[:, None]
    verdict, surprises = _join(draws, lambda surprises: jax.nn.logsumexp(surprises + log_weights, axis=0))
    return verdict, jnp.argmax(surprises[:, 0])


def _join(draws: Draws, rule: Callable[[Array], Array]) -> tuple[Verdict, Array]:
    pvalues, leads = jax.vmap(_pvalues_and_leads)(jax.lax.stop_gradient(draws.values), draws.noise)
    finite = jnp.all(jnp.isfinite(draws.noise) & jnp.isfinite(draws.values[:, 0]))
    surprises = leads - jnp.log(pvalues)
    verdict = rank_observed(nan_unless(finite, rule(surprises)))
    return verdict._replace(kernel_pvalues=nan_unless(finite, pvalues[:, 0])), surprises


def _pvalues_and_leads(values: Array, noise: Array) -> tuple[Array, Array]:
    """Each arrangement's p-value, and for the top one its lead over the next, in units of the tail's decay.

    Each kernel has its own top arrangement. Without the leads they would all tie, and no effect could reach the
    smallest p-value.
    """
    ordered, tolerance = sort_floats(values), tie_tolerance(values) + noise
    counts = len(values) - search(ordered, values - tolerance)
    tail = ordered[-_TAIL_POINTS - 2 : -1]
    leads = safe_divide(values - tail[-1], jnp.maximum(tail.mean() - tail[0], tolerance))
    # Compressed, not cut off, so that the longest lead stays the longest.
    leads = _LONG_LEAD * jnp.log1p(jnp.where(counts == 1, leads, 0) / _LONG_LEAD)
    return share(counts, len(values), values.dtype), leads
