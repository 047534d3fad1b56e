"""Distances and inner products between rows. A label column counts as a one-hot vector whose classes lie 1 apart."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import positive_or_one
from kdepjax._numerics.pairs import Entries, Pairs


def scaled_numbers(sample: Sample, scale: Array) -> Array:
    """The centred number columns over `scale` (one number, or one per column), short of overflow when squared."""
    numbers = sample.centred_numbers() / _of_columns(scale, sample.number_columns)
    limit = float(np.sqrt(jnp.finfo(sample.dtype).max / (8 * sample.width)))
    return jnp.clip(numbers, -limit, limit)


def squared_distances(sample: Sample, scale: Array) -> Entries:
    """‖(a − b)/scale‖²."""
    if not sample.label_columns:
        numbers = scaled_numbers(sample, scale)
        return lambda pairs: pairs.squared_distances(numbers)
    mismatches = label_mismatches(sample, jnp.minimum(_of_columns(scale, sample.label_columns) ** -2, 1e36))
    if not sample.number_columns:
        return mismatches
    numbers = scaled_numbers(sample, scale)
    return lambda pairs: pairs.squared_distances(numbers) + mismatches(pairs)


def inner_products(sample: Sample, *, centred: bool) -> Entries:
    """a·b, where each pair of equal labels adds 1."""
    numbers = sample.centred_numbers() if centred else sample.columns(sample.number_columns).values
    mismatches = label_mismatches(sample, jnp.ones((), sample.dtype))

    def entries(pairs: Pairs) -> Array:
        products = pairs.inner_products(numbers)
        return products + (len(sample.label_columns) - mismatches(pairs)) if sample.label_columns else products

    return entries


def label_mismatches(sample: Sample, weights: Array) -> Entries:
    """The summed weights of the label columns in which two rows differ."""
    codes = jnp.stack(sample.columns(sample.label_columns).parts, axis=1)
    return lambda pairs: pairs.map(lambda a, b: jnp.sum(jnp.where(jnp.any(a != b, axis=0), weights, 0)), codes)


def safe_scale(sample: Sample, spread: Any = 1.0) -> Array:
    """A factor on `spread` that puts squared distances mid-range, so that neither large nor small ones are lost."""
    numbers = sample.centred_numbers() / _of_columns(jnp.asarray(spread, sample.dtype), sample.number_columns)
    largest = jnp.max(jnp.abs(numbers), initial=1.0 if sample.label_columns else 0.0)
    # Only the excess over a safe range is taken out, so that ordinary data is used as it is.
    largest = positive_or_one(jax.lax.stop_gradient(largest))
    return largest / jnp.clip(largest, 2.0**-8, 2.0**40)


def _of_columns(scale: Array, columns: tuple[int, ...]) -> Array:
    return scale if scale.ndim == 0 or len(columns) == len(scale) else scale[np.array(columns, int)]
