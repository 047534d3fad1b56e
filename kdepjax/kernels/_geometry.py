"""Distances and inner products between rows. A label column counts as a one-hot vector whose classes lie 1 apart."""

import operator
from functools import partial, reduce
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
    terms = [Entries(Pairs.squared_distances, scaled_numbers(sample, scale))] if sample.number_columns else []
    if sample.label_columns:
        weights = jnp.minimum(_of_columns(scale, sample.label_columns) ** -2, 1e36)
        terms.append(label_mismatches(sample.columns(sample.label_columns), weights))
    return reduce(partial(Entries.pointwise, operator.add), terms)


def inner_products(sample: Sample, *, centred: bool) -> Entries:
    """a·b, where each pair of equal labels adds 1."""
    numbers = sample.centred_numbers() if centred else sample.columns(sample.number_columns).values
    products, labels = Entries(Pairs.inner_products, numbers), sample.columns(sample.label_columns)
    if not labels.width:
        return products
    matches = Entries.pointwise(operator.sub, float(labels.width), label_mismatches(labels, jnp.ones((), sample.dtype)))
    return Entries.pointwise(operator.add, products, matches)


def label_mismatches(labels: Sample, weights: Array) -> Entries:
    """The summed weights of the columns in which two rows differ."""
    return Entries(_mismatches, jnp.stack(labels.parts, axis=1), weights)


def _mismatches(pairs: Pairs, codes: Array, weights: Array) -> Array:
    return pairs.map(lambda a, b: jnp.sum(jnp.where(jnp.any(a != b, axis=0), weights, 0)), codes)


def safe_scale(sample: Sample, spread: Any = 1.0) -> Array:
    """A factor on `spread` that puts squared distances mid-range, so that neither large nor small ones are lost."""
    numbers = sample.centred_numbers() / _of_columns(jnp.asarray(spread, sample.dtype), sample.number_columns)
    largest = jnp.max(jnp.abs(numbers), initial=1.0 if sample.label_columns else 0.0)
    # Only the excess over a safe range is taken out, so that ordinary data is used as it is.
    largest = positive_or_one(jax.lax.stop_gradient(largest))
    return largest / jnp.clip(largest, 2.0**-8, 2.0**40)


def _of_columns(scale: Array, columns: tuple[int, ...]) -> Array:
    return scale if scale.ndim == 0 or len(columns) == len(scale) else scale[np.array(columns, int)]
