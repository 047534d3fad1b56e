"""Columns as roughly normal scores that stay smooth functions of the data, and labels as cells."""

from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.scores import precise_numbers, standardised
from kdepjax._numerics.orders import hashed
from kdepjax._numerics.ranks import cell_sizes, first_equal, sort_floats

_KNOTS = 20

normal_cdf = np.vectorize(NormalDist().cdf)  # importing SciPy's would take as long as a first call does


def smooth_scores(sample: Sample) -> Array:
    """Shape (d, n), with mean 0 and variance 1, or 0 if constant. Labels are numbered by falling frequency."""
    columns = jnp.zeros((sample.width, len(sample)), sample.dtype)
    if sample.number_columns:
        columns = columns.at[np.array(sample.number_columns)].set(precise_numbers(sample).T)
    for column in sample.label_columns:
        columns = columns.at[column].set(classes(sample.columns([column])).astype(sample.dtype))
    return standardised(jax.vmap(smooth_score)(jax.lax.stop_gradient(columns)).T).T


def smooth_score(column: Array) -> Array:
    """A staircase through the column's normal quantiles, with each step blurred to the width of its neighbours.

    Ranks would do too, but they are a rough function of the values, and no smooth regression could follow it.
    """
    n = len(column)
    edge = NormalDist().inv_cdf(0.5 / n)
    lower = np.floor(n * normal_cdf(np.linspace(edge, -edge, _KNOTS)[: _KNOTS // 2]) + 1e-6).astype(int)
    knots = sort_floats(column)[np.append(lower, n - 1 - lower[::-1])]
    gaps = jnp.diff(knots)
    widths = (jnp.append(gaps[0], gaps) + jnp.append(gaps, gaps[-1]))[:, None] / 2
    offsets = column - knots[:, None]
    return jnp.where(widths > 0, jnp.tanh(offsets / (1.5 * widths)), jnp.sign(offsets)).sum(axis=0)


def classes(sample: Sample) -> Array:
    """Numbers the distinct rows from 0, by falling frequency. Their names do not matter."""
    rows, first = jnp.arange(len(sample), dtype=jnp.int32), first_equal(sample.identities().T)
    # Ties fall in an order of the column's own. By first appearance, the numbers of any two would follow the rows.
    shuffle = hashed(hashed(rows) + jnp.sum(hashed(hashed(rows) + first.astype(jnp.uint32)), dtype=jnp.uint32))
    return rows.at[jax.lax.sort([-cell_sizes(first), shuffle, rows], num_keys=2)[-1]].set(rows)[first]


def class_indicators(sample: Sample, count: int) -> Array:
    """Shape (count, n). Further classes share indicators. A class of one row shows nothing, and has none."""
    own = classes(sample)
    return jax.nn.one_hot(jnp.where(cell_sizes(own)[own] > 1, own % count, -1), count, dtype=sample.dtype, axis=0)


def without_repeats(sample: Sample) -> Sample:
    """The sample with each column that repeats an earlier one made constant."""
    parts = jnp.stack(sample.parts)
    same = jax.lax.map(lambda column: jnp.all(parts == column[..., None], axis=(0, 1)), jnp.moveaxis(parts, 2, 0))
    repeats = jnp.tril(same, -1).any(axis=1)
    return sample._replace(parts=tuple(jnp.where(repeats, 0, part) for part in sample.parts))
