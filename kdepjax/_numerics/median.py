"""Medians without sorting, which is slow on CPU."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def middle_positives(values: Array) -> Array:
    """The two middle ones of the positive values, equal if their number is odd; zeros if there is none.

    Non-negative floats are ordered as their bits are, so the answer is built one bit at a time by counting.
    """
    n_bits = 8 * values.dtype.itemsize
    integer = jnp.dtype(f"int{n_bits}")
    bits = jax.lax.bitcast_convert_type(jnp.where(values > 0, values, 0).ravel(), integer)

    def count_from(threshold: Array) -> Array:
        return jnp.sum(bits >= threshold, dtype=integer)

    n_positive = count_from(jnp.ones((), integer))

    def try_bit(step: Array, found: Array) -> Array:
        candidate = found | (1 << (n_bits - 2 - step)).astype(integer)
        return jnp.where(count_from(candidate) > n_positive // 2, candidate, found)

    lower = jax.lax.fori_loop(0, n_bits - 1, try_bit, jnp.zeros((), integer))
    following = jnp.min(jnp.where(bits > lower, bits, jnp.iinfo(integer).max))
    upper = jnp.where((n_positive > 0) & (2 * count_from(lower + 1) == n_positive), following, lower)
    return jax.lax.bitcast_convert_type(jnp.stack([lower, upper]), values.dtype)


@middle_positives.defjvp
def _middle_positives_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    middle = middle_positives(*primals)
    chosen = (primals[0].ravel() == middle[:, None]).astype(middle.dtype)
    return middle, jnp.sum(chosen * tangents[0].ravel(), axis=1) / jnp.maximum(chosen.sum(axis=1), 1)
