"""Number columns as scores, which are free of units and outliers."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import positive_or_one, safe_divide, safe_sqrt
from kdepjax._numerics.orders import hashed
from kdepjax._numerics.pytree import Pytree
from kdepjax._numerics.sorting import count_below_and_up_to, sort_floats
from kdepjax._runtime import core
from kdepjax._scores.classes import classes

_INTERPOLATED_KNOTS = 24  # each costs a pass over the rows
_KNOTS = 20  # enough for any marginal to come out roughly normal

normal_cdf = np.vectorize(NormalDist().cdf)  # importing SciPy's would take as long as a first call does


def number_scores(sample: Sample, kinds: Sequence[str]) -> Array:
    """The number columns as each kind of score, with mean 0 and variance 1: shape (kinds, n, columns).

    "uniform" scores are ranks, "normal" ones the normal quantiles of those, and "linear" ones the values with their
    outliers pulled in.
    """
    sample = jax.lax.stop_gradient(sample)
    numbers = precise_numbers(sample).T
    ordered = sort_floats(numbers)
    below, up_to = jax.vmap(count_below_and_up_to, out_axes=1)(ordered, numbers)
    ranks = (below + up_to - len(sample)).astype(sample.dtype) / len(sample)
    makers = {
        "uniform": lambda: ranks,
        "normal": lambda: normal_scores(ranks),
        "linear": lambda: _pulled_in(numbers, ordered),
    }
    return standardised(jnp.stack([makers[kind]() for kind in kinds]), axis=-1).mT


def normal_scores(ranks: Array) -> Array:
    """The normal quantiles of mid-ranks that are scaled into (−1, 1)."""
    return math.sqrt(2) * jax.lax.erf_inv(ranks)


def _pulled_in(columns: Array, ordered: Array) -> Array:
    """Columns, of shape (d, n), clipped half their central range beyond it, in units of that range."""
    tail = columns.shape[1] // 20 + (columns.shape[1] > 4)
    low, high = ordered[:, tail, None], ordered[:, -1 - tail, None]
    return jnp.clip(safe_divide(columns - low, high - low), -0.5, 1.5)


def precise_numbers(sample: Sample) -> Array:
    """The number columns, each shifted or not, whichever keeps its values apart."""
    plain, shifted = sample.columns(sample.number_columns).values, sample.centred_numbers()
    # Shifting recovers the differences between timestamps, but would merge the small values of a skewed column.
    is_offset = jnp.mean(2 * jnp.abs(shifted) < jnp.abs(plain), axis=0, dtype=sample.dtype) > 0.4
    return jnp.where(is_offset, shifted, plain)


def standardised(columns: Array, axis: int = -2) -> Array:
    # Less the first row, a constant column is exactly 0.
    columns = columns - jax.lax.slice_in_dim(columns, 0, 1, axis=axis % columns.ndim)
    columns = columns - columns.mean(axis, keepdims=True)
    return columns / positive_or_one(jnp.sqrt(jnp.mean(columns**2, axis, keepdims=True)))


def standard_numbers(sample: Sample) -> Array:
    """The number columns, standardised however large or small they were."""
    numbers = sample.centred_numbers()
    return standardised(numbers / jax.lax.stop_gradient(positive_or_one(jnp.abs(numbers).max(axis=0))))


@core
def orthonormal(columns: Array, least: float = 1e-5) -> Array:
    """Gram-Schmidt, to mean 0 and variance 1. A column that adds a share below `least` becomes exactly 0."""
    columns = standardised(columns / positive_or_one(jnp.abs(columns).max(axis=0)))

    def next_column(at: Array, columns: Array) -> Array:
        size = jnp.mean(columns[:, at] ** 2)
        unit = safe_divide(columns[:, at], safe_sqrt(jnp.where(size > least, size, 0)))
        overlaps = jnp.where(jnp.arange(columns.shape[1]) > at, jnp.mean(unit[:, None] * columns, axis=0), 0)
        return (columns - unit[:, None] * overlaps).at[:, at].set(unit)

    return loops.fori_loop(0, columns.shape[1], next_column, columns) if columns.shape[1] > 1 else columns


def rank_marks(sample: Sample) -> Array:
    """For each row a hash of its numbers' ranks, which their units and signs leave alone."""
    if not sample.number_columns:
        return jnp.zeros(len(sample), jnp.uint32)
    numbers = precise_numbers(jax.lax.stop_gradient(sample)).T
    below, up_to = jax.vmap(count_below_and_up_to, out_axes=1)(sort_floats(numbers), numbers)
    return hashed(jnp.sum(hashed(jnp.abs(below + up_to - len(sample))), axis=0, dtype=jnp.uint32))


def smooth_scores(sample: Sample, marks: Array | None = None) -> Array:
    """Shape (d, n), with mean 0 and variance 1, or 0 if constant. Labels are numbered as in `classes`."""
    columns = jnp.zeros((sample.width, len(sample)), sample.dtype)
    if sample.number_columns:
        columns = columns.at[np.array(sample.number_columns)].set(precise_numbers(sample).T)
    for column in sample.label_columns:
        columns = columns.at[column].set(classes(sample.columns([column]), marks).astype(sample.dtype))
    return blurred_ranks(jax.lax.stop_gradient(columns))


@core
def blurred_ranks(columns: Array) -> Array:
    """For each row, (d, n), a staircase through its normal quantiles, each step as blurred as its neighbours are far.

    Ranks would do too, but they are a rough function of the values, and no smooth regression could follow it.
    """
    n = columns.shape[1]
    edge = NormalDist().inv_cdf(0.5 / n)
    lower = np.floor(n * normal_cdf(np.linspace(edge, -edge, _KNOTS)[: _KNOTS // 2]) + 1e-6).astype(int)
    knots = sort_floats(columns).T[np.append(lower, n - 1 - lower[::-1]), :, None]
    gaps = jnp.diff(knots, axis=0)
    widths = (jnp.vstack([gaps[:1], gaps]) + jnp.vstack([gaps, gaps[-1:]])) / 2
    offsets = columns - knots
    steps = jnp.where(widths > 0, jnp.tanh(offsets / (1.5 * positive_or_one(widths))), jnp.sign(offsets))
    return standardised(steps.sum(axis=0), axis=1)


class InterpolatedScores(Pytree):
    """Scores for any row, interpolated between those of a few. Ranking a million would take longer than their test."""

    def __init__(self, few: Sample, scores: Array) -> None:
        tails = normal_cdf(np.sinh(np.linspace(-2.1, 2.1, _INTERPOLATED_KNOTS)))  # out to one row in 4,096
        places, quarter = np.round((len(few) - 1) * tails).astype(int), _INTERPOLATED_KNOTS // 4
        numbers = few.columns(few.number_columns)
        low, middle, high = sort_floats(numbers.parts[0].T).T[places[[quarter, 2 * quarter, -quarter]]]
        self.origin = jnp.where(2 * (high - low) < jnp.abs(middle), middle, 0)  # as in `precise_numbers`
        self.knots = sort_floats(numbers.less(self.origin).T).T[places, :, None]
        self.heights = jnp.moveaxis(sort_floats(scores.mT)[..., places], -1, 0)[..., None]

    def __call__(self, sample: Sample) -> Array:
        """Shape (kinds, n, columns)."""
        columns = sample.columns(sample.number_columns).less(self.origin).T
        gaps = jnp.diff(self.knots, axis=0)
        slopes = jnp.where(gaps > 0, 1 / jnp.maximum(gaps, jnp.finfo(gaps.dtype).tiny), 0)
        # A step at either end keeps apart the events that are too rare to be among the few rows.
        total = self.heights[0] + jnp.sign(columns - jnp.clip(columns, self.knots[0], self.knots[-1])) / 2

        def add(total: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
            knot, slope, rise = step
            return total + rise * jnp.clip((columns - knot) * slope, 0, 1), None

        total = loops.scan(add, total, (self.knots[:-1], slopes, jnp.diff(self.heights, axis=0)))[0]
        return jax.lax.optimization_barrier(total).mT
