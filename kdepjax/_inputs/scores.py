"""Columns freed of their units and outliers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import positive_or_one, safe_divide, safe_sqrt
from kdepjax._numerics.ranks import count_below_and_equal, sort_floats


class Scores(NamedTuple):
    """The sample with each number column as scores of mean 0 and variance 1. Labels stay as they are."""

    uniform: Sample  # ranks
    normal: Sample  # the normal quantiles of the ranks
    linear: Sample  # the values, with outliers pulled in
    scale: Array  # per column: 1 for numbers, and for labels what gives them the same mean squared distance


def to_scores(sample: Sample) -> Scores:
    sample = jax.lax.stop_gradient(sample.columns(range(sample.width)))
    numbers, labels = np.array(sample.number_columns, int), np.array(sample.label_columns, int)
    scale = jnp.ones(sample.width, sample.dtype)
    if len(labels):
        _, equal = jax.vmap(count_below_and_equal, 1)(label_keys(sample))
        scale = scale.at[labels].set(jnp.sqrt(positive_or_one(1 - equal.mean(axis=1) / len(sample)) / 2))
    if not len(numbers):
        return Scores(sample, sample, sample, scale)

    ranks = centred_ranks(sample)
    normal = -jnp.sign(ranks) * ndtri(0.5 - jnp.abs(ranks))  # by the lower tail, which has the precision
    uniform, normal, linear = map(standardised, (ranks, normal, _pulled_in(sample.centred_numbers())))
    return Scores(with_numbers(sample, uniform), with_numbers(sample, normal), with_numbers(sample, linear), scale)


def with_numbers(sample: Sample, columns: Array) -> Sample:
    """The sample with other values in its number columns."""
    if not sample.label_columns:
        return Sample.of(columns)
    (first, *lost), numbers = sample.parts, np.array(sample.number_columns, int)
    return sample._replace(parts=(first.at[:, numbers].set(columns), *(part.at[:, numbers].set(0) for part in lost)))


def _pulled_in(columns: Array) -> Array:
    """Columns clipped half their central range beyond it, in units of that range."""
    ordered, tail = sort_floats(columns.T), len(columns) // 20 + (len(columns) > 4)
    low, high = ordered[:, tail], ordered[:, -1 - tail]
    return jnp.clip(safe_divide(columns - low, high - low), -0.5, 1.5)


def centred_ranks(sample: Sample) -> Array:
    """The number columns' mid-ranks, scaled into (−1/2, 1/2)."""
    below, equal = jax.vmap(count_below_and_equal, 1, 1)(precise_numbers(sample))
    return (2 * below + equal - len(sample)) / (2.0 * len(sample))


def precise_numbers(sample: Sample) -> Array:
    """The number columns, each shifted or not, whichever keeps its values apart."""
    plain, shifted = sample.columns(sample.number_columns).values, sample.centred_numbers()
    # Shifting recovers the differences between timestamps, but would merge the small values of a skewed column.
    is_offset = jnp.mean(2 * jnp.abs(shifted) < jnp.abs(plain), axis=0, dtype=sample.dtype) > 0.4
    return jnp.where(is_offset, shifted, plain)


def label_keys(sample: Sample) -> Array:
    """One float per label that is equal where the labels are, and otherwise all but never."""
    codes = sample.columns(sample.label_columns).for_user()
    bits = (codes ^ (codes >> 30)) & (2**30 - 1)
    return jax.lax.bitcast_convert_type(bits + 2**23, jnp.float32).astype(sample.dtype)


def standardised(columns: Array) -> Array:
    columns = columns - columns[0]  # makes a constant column exactly 0
    return (columns - columns.mean(axis=0)) / positive_or_one(columns.std(axis=0))


def orthonormal(columns: Array, least: float = 1e-5) -> Array:
    """Gram-Schmidt, to mean 0 and variance 1. A column that adds a share below `least` becomes exactly 0."""
    columns = standardised(columns / positive_or_one(jnp.abs(columns).max(axis=0)))

    def next_column(at: Array, columns: Array) -> Array:
        size = jnp.mean(columns[:, at] ** 2)
        unit = safe_divide(columns[:, at], safe_sqrt(jnp.where(size > least, size, 0)))
        overlaps = jnp.where(jnp.arange(columns.shape[1]) > at, jnp.mean(unit[:, None] * columns, axis=0), 0)
        return (columns - unit[:, None] * overlaps).at[:, at].set(unit)

    return jax.lax.fori_loop(0, columns.shape[1], next_column, columns)
