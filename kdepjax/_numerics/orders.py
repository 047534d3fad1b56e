"""Orders of rows: fixed, random, and random within groups."""

import math
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics import loops
from kdepjax._runtime import core

# Users often draw their data from the key that they then pass to a test, or from its splits.
_PRIVATE_STREAMS = 0x6B646570
_MIXING_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # MurmurHash3's

# Resamples and steps take the streams from 0 up, and whatever is drawn before them takes these. A change to a number
# changes what a key gives.
ROW_STREAMS = -1  # and below, one for each sample: its split, its shuffle, or the landmarks of a default test
TRAINING_STREAM, START_STREAM = -2, -1  # a model's training, and within that its first parameters
LANDMARK_STREAMS = -11  # and below, one for each variable that has a `rank`


@lru_cache(maxsize=16)
def scrambled(n: int) -> np.ndarray:
    """A fixed permutation with no pattern, for choices that must be keyless and yet ignore how rows are sorted."""
    return np.random.RandomState(0).permutation(n).astype(np.int32)  # this generator's stream never changes


@core
def nth_key(key: Array, index: Array | int) -> Array:
    """The key of one resample. It does not depend on how many are drawn, or in which batches."""
    return jax.random.fold_in(key, _PRIVATE_STREAMS + index)


@core
def take(tree: Any, rows: Array) -> Any:
    """`leaf[rows]` for each leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def random_order(key: Array, n: int, groups: Array | None = None) -> Array:
    """A uniform permutation of range(n) that keeps each row among those with an equal row of `groups`, (n, k)."""
    # One sort by 64 random bits. jax.random.permutation sorts repeatedly, and takes three times as long to compile.
    draws = list(jax.random.bits(key, (2, n), jnp.uint32))
    rows, labels = jnp.arange(n, dtype=jnp.int32), [] if groups is None else list(groups.T)
    order = jax.lax.sort([*labels, *draws, rows], num_keys=len(labels) + 2, is_stable=False)[-1]
    return rows.at[jax.lax.sort([*labels, rows], num_keys=len(labels))[-1]].set(order) if labels else order


def some_rows(key: Array, n: int, count: int) -> Array:
    """`count` distinct rows at random, or all if there are no more."""
    if 4 * count >= n:
        return random_order(key, n)[:count]
    # One from each of `count` stretches, which costs nothing per row left out.
    offset_key, start_key = jax.random.split(key)
    stretch = n // count
    within = jax.random.randint(offset_key, (count,), 0, stretch, jnp.int32)
    rows = (
        jax.random.randint(start_key, (), 0, n, jnp.int32) + stretch * np.arange(count, dtype=np.int32) + within
    ) % n
    return jnp.asarray(scrambled(n))[rows]


def hashed(values: Array) -> Array:
    """Unsigned 32-bit integers with no pattern left."""
    values = values.astype(jnp.uint32)
    for multiplier in _MIXING_MULTIPLIERS:
        values = (values ^ (values >> 15)) * np.uint32(multiplier)
    return values


def hashed_rows(key: Array, stream: int, shape: tuple[int, ...], n: int) -> Array:
    """Rows of range(n) with replacement, by hashing. That compiles far sooner than Threefry does."""
    values = hashed(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)) + np.uint32(stream)
    for word in jax.random.key_data(key):
        values = hashed(hashed(values) + word)
    return jax.lax.rem(values ^ (values >> 16), np.uint32(n)).astype(jnp.int32)


def pseudo_random_rows(key: Array, places: Array, n: int) -> Array:
    """The rows at some places of a keyed pseudo-random order of range(n). It needs no sort, and no memory."""
    # Feistel rounds permute a grid of at least n cells. A cell beyond n is sent on until it comes back.
    height = math.isqrt(n - 1) + 1
    width, salts = -(-n // height), jax.random.bits(key, (3, 2), jnp.uint32)

    def shifted(values: Array, by: Array, size: int) -> Array:
        values += (hashed(by) >> 16) * size >> 16
        return jnp.where(values >= size, values - size, values)

    def permuted(cells: Array) -> Array:
        row, column = cells // width, cells % width
        for row_salt, column_salt in salts:
            row = shifted(row, column + row_salt, height)
            column = shifted(column, row + column_salt, width)
        return row * width + column

    start = permuted(places.astype(jnp.uint32))
    rows = loops.while_loop(lambda cells: jnp.any(cells >= n), lambda c: jnp.where(c >= n, permuted(c), c), start)
    return rows.astype(jnp.int32)


def unmasked_first(mask: Array) -> Array:
    """The rows where `mask` holds, in order, then evenly spread repeats of them in place of the others."""
    n, count = len(mask), jnp.sum(mask, dtype=jnp.int32)
    place = jnp.arange(n, dtype=jnp.int32)
    share = (place - count).astype(jnp.float32) / jnp.maximum(n - count, 1).astype(jnp.float32)
    repeat = jnp.minimum((share * count.astype(jnp.float32)).astype(jnp.int32), count - 1)
    return (
        jnp.zeros_like(place)
        .at[jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, n)]
        .set(place)[jnp.where(place < count, place, repeat)]
    )


def unrelated_generator() -> np.random.Generator:
    """Of fixed noise. Its seed is none that a user would have drawn their data with."""
    return np.random.default_rng(list(b"kdepjax"))
