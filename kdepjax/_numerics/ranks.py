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


def first_equal(keys: Array) -> Array:
    """For each of the n columns of `keys`, (k, n), the first that equals it: a name for its cell, below n."""
    rows = jnp.arange(keys.shape[1], dtype=jnp.int32)
    *ordered, order = jax.lax.sort([*keys, rows], num_keys=len(keys))
    starts = jnp.any(jnp.stack(ordered) != jnp.roll(jnp.stack(ordered), 1, axis=1), axis=0).at[0].set(True)
    return rows.at[order].set(order[jax.lax.cummax(jnp.where(starts, rows, 0))])


def cell_sizes(cells: Array) -> Array:
    """How many rows each of the cells 0 … n − 1 holds."""
    return jnp.zeros(len(cells), jnp.int32).at[cells].add(1)
