"""Scores for any row, interpolated between those of a few rows. Ranking a million would take longer than their test."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.scores import Scores, with_numbers
from kdepjax._inputs.smooth_scores import normal_cdf
from kdepjax._numerics.ranks import sort_floats

_KNOTS = 24


class QuantileScores(NamedTuple):
    origin: Array  # (d,)
    knots: Array  # (knots, d)
    heights: dict[str, Array]  # each kind of score at the knots

    @classmethod
    def of(cls, few: Sample, scores: Scores, kinds: list[str]) -> "QuantileScores":
        places = np.round((len(few) - 1) * normal_cdf(np.sinh(np.linspace(-2.1, 2.1, _KNOTS)))).astype(int)

        def at_knots(columns: Array) -> Array:
            return sort_floats(columns.T).T[places]

        numbers = few.columns(few.number_columns)
        low, middle, high = at_knots(numbers.parts[0])[np.array([_KNOTS // 4, _KNOTS // 2, -_KNOTS // 4])]
        origin = jnp.where(2 * (high - low) < jnp.abs(middle), middle, 0)  # as in `precise_numbers`
        heights = {kind: at_knots(getattr(scores, kind).columns(few.number_columns).parts[0]) for kind in kinds}
        return cls(origin, at_knots(numbers.less(origin)), heights)

    def __call__(self, sample: Sample) -> dict[str, Sample]:
        columns = sample.columns(sample.number_columns).less(self.origin).T
        gaps = jnp.diff(self.knots, axis=0)
        slopes = jnp.where(gaps > 0, 1 / jnp.maximum(gaps, jnp.finfo(gaps.dtype).tiny), 0)
        # A step at either end keeps apart the events that are too rare to be among the few rows.
        beyond = jnp.sign(columns - jnp.clip(columns, self.knots[0, :, None], self.knots[-1, :, None])) / 2

        def scores(heights: Array) -> Array:
            rises, total = jnp.diff(heights, axis=0), heights[0, :, None] + beyond
            for knot, slope, rise in zip(self.knots[:-1], slopes, rises, strict=True):
                total += rise[:, None] * jnp.clip((columns - knot[:, None]) * slope[:, None], 0, 1)
            return jax.lax.optimization_barrier(total).T

        return {kind: with_numbers(sample, scores(heights)) for kind, heights in self.heights.items()}
