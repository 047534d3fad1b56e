"""P-values adjusted for many tests."""

import jax
import jax.numpy as jnp
from jax import Array

ADJUSTMENTS = {"bh": "Benjamini-Hochberg", "by": "Benjamini-Yekutieli", "holm": "Holm", "none": "no"}


def adjusted(pvalues: Array, method: str) -> Array:
    """For a vector. NaN entries stay NaN, and do not count as tests."""
    order, count = jnp.argsort(pvalues), jnp.sum(~jnp.isnan(pvalues), dtype=pvalues.dtype)
    ordered, ranks = jnp.nan_to_num(pvalues[order], nan=jnp.inf), jnp.arange(1, len(pvalues) + 1, dtype=pvalues.dtype)
    if method == "holm":
        ordered = jax.lax.cummax(ordered * jnp.maximum(count - ranks + 1, 1))
    elif method != "none":
        for_dependence = jnp.sum(1 / ranks, where=ranks <= count) if method == "by" else 1
        ordered = jax.lax.cummin(ordered * (count / ranks * for_dependence), reverse=True)
    return jnp.where(jnp.isnan(pvalues), jnp.nan, pvalues.at[order].set(jnp.minimum(ordered, 1)))
