"""Rows as a network's input."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.smooth_scores import classes
from kdepjax._numerics.median import median_and_spread
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core

_ROWS_FOR_SCALE = 2048


class Encoding(Pytree):
    """Numbers in units of their spread, with outliers pulled in; then each label column's commonest classes, one-hot.

    `like` is one row of the sample that it was fitted to.
    """

    def __init__(self, sample: Sample, n_classes: int) -> None:
        self.like = sample[:1]
        numbers = sample.columns(sample.number_columns)[:_ROWS_FOR_SCALE]
        medians = jax.vmap(lambda column: median_and_spread(column, jnp.ones(len(column), bool)), 1)
        self.origin = medians(numbers.parts[0])[0]
        self.centre, self.spread = medians(numbers.less(self.origin))
        self.vocabularies = [_commonest(sample.columns([column]), n_classes) for column in sample.label_columns]

    def __call__(self, sample: Sample) -> Array:
        """Shape (n, features)."""
        scaled = (sample.columns(sample.number_columns).less(self.origin) - self.centre) / self.spread
        blocks = [jnp.clip(2 * jnp.arcsinh(scaled / 3), -6, 6)]
        for column, (codes, is_used) in zip(sample.label_columns, self.vocabularies, strict=True):
            blocks.append(2 * ((sample.columns([column]).for_user() == codes) & is_used).astype(sample.dtype))
        return jnp.hstack(blocks)

    @core
    def knows(self, sample: Sample) -> Array:
        """For each row, whether all its labels have a place."""
        return jnp.count_nonzero(self(sample)[:, len(sample.number_columns) :], axis=1) == len(sample.label_columns)


def _commonest(column: Sample, count: int) -> tuple[Array, Array]:
    is_class = classes(column) == np.arange(count)[:, None]
    return column.for_user()[jnp.argmax(is_class, axis=1), 0], is_class.any(axis=1)
