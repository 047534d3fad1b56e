"""Medians. Those of many values avoid sorting, which is slow on CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics.arithmetic import positive_or_one, sum_by_layers


@jax.custom_jvp
def middle_positives(values: Array) -> Array:
    """The two middle ones of the positive values, equal if their number is odd; zeros if there is none.

    Non-negative floats are ordered as their bits are, so the answer is built one bit at a time by counting.
    """
    n_bits = 8 * values.dtype.itemsize
    integer = jnp.dtype(f"int{n_bits}")
    bits = jax.lax.bitcast_convert_type(values, integer)

    def count_from(threshold: Array | int) -> Array:
        return sum_by_layers((bits >= threshold).astype(integer))

    n_positive, zero = count_from(1), jnp.zeros((), integer)

    def try_bit(state: tuple[Array, Array], bit: Array) -> tuple[tuple[Array, Array], None]:
        found, n_above = state
        count = count_from(found + bit)
        fits = 2 * count > n_positive
        return (jnp.where(fits, found + bit, found), jnp.where(fits, n_above, count)), None

    (lower, n_above), _ = jax.lax.scan(try_bit, (zero, zero), 1 << np.arange(n_bits - 2, -1, -1, dtype=integer))
    following = jnp.where(bits > lower, bits, jnp.iinfo(integer).max).min(axis=0).min()
    upper = jnp.where((n_positive > 0) & (2 * n_above == n_positive), following, lower)
    return jax.lax.bitcast_convert_type(jnp.stack([lower, upper]), values.dtype)


@middle_positives.defjvp
def _middle_positives_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    middle = middle_positives(*primals)
    chosen = (primals[0].ravel() == middle[:, None]).astype(middle.dtype)
    return middle, jnp.sum(chosen * tangents[0].ravel(), axis=1) / jnp.maximum(chosen.sum(axis=1), 1)


def median_and_spread(column: Array, used: Array) -> tuple[Array, Array]:
    """The median, and the median positive distance from it: deaf to outliers, and positive on mostly tied data."""
    n_used = jnp.sum(used)
    ordered = jnp.sort(jnp.where(used, column, jnp.inf))
    median = ordered[(n_used - 1) // 2] / 2 + ordered[n_used // 2] / 2
    return median, positive_or_one(middle_positives(jnp.where(used, jnp.abs(column - median), 0)).mean())
