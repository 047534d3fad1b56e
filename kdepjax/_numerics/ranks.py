"""Ranks with ties."""

import jax
import jax.numpy as jnp
from jax import Array


def sort_floats(values: Array) -> Array:
    """`jnp.sort` along the last axis, several times faster on CPU: XLA has a fast path for plain integers."""
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ jnp.iinfo(integer).max, bits)

    keys = flip_negatives(jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), integer))
    return jax.lax.bitcast_convert_type(flip_negatives(jax.lax.sort(keys, is_stable=False)), values.dtype)


def count_below_and_equal(values: Array) -> tuple[Array, Array]:
    """For each entry of a vector, how many are smaller, and how many equal it, itself included."""
    ordered = sort_floats(values)
    below, up_to = (search(ordered, values, inclusive=inclusive) for inclusive in (False, True))
    return below.astype(values.dtype), (up_to - below).astype(values.dtype)


def search(ordered: Array, values: Array, *, inclusive: bool = False) -> Array:
    """`jnp.searchsorted`, without the ordering of NaN that makes it slow."""
    n = len(ordered)

    def narrow(step: Array, count: Array) -> Array:
        more = jnp.minimum(count + (1 << (n.bit_length() - 1 - step)).astype(jnp.int32), n)
        last = ordered.at[more - 1].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(last <= values if inclusive else last < values, more, count)

    return jax.lax.fori_loop(0, n.bit_length(), narrow, jnp.zeros(values.shape, jnp.int32))
