"""Number columns freed of what strata or pairs add to them. No permutation within those changes what is taken out."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.partition import Partition
from kdepjax._inputs.sample import Sample, join_columns, stack_samples
from kdepjax._numerics.arithmetic import rows_at
from kdepjax._scores.numbers import precise_numbers

_FEWEST_ROWS = 4  # the median of fewer would take out changes of spread too


def aligned(samples: Sequence[Sample], strata: Partition) -> list[Sample]:
    """The pooled rows less the median of their stratum, so that one kernel sees the same pattern in all strata."""
    pooled = stack_samples(samples)
    if not pooled.number_columns:
        return list(samples)
    numbers = precise_numbers(pooled).T
    sizes = strata.sums(jnp.ones(len(pooled), jnp.int32))
    is_large = rows_at(sizes >= _FEWEST_ROWS, strata.numbers)
    # The small strata join in one more.
    joined = Partition(jnp.where(is_large, strata.numbers, strata.most), None, strata.most + 1, False)
    sizes = joined.sums(jnp.ones(len(pooled), jnp.int32))
    ordered = jax.lax.sort([jnp.broadcast_to(joined.numbers, numbers.shape), numbers], num_keys=2)[1]
    middles = rows_at(jnp.cumsum(sizes) - 1 - sizes // 2, joined.numbers)
    whole = _with_numbers(pooled, numbers.T - rows_at(ordered.T, middles))
    ends = np.cumsum([0, *map(len, samples)])
    return [whole[start:stop] for start, stop in itertools.pairwise(ends)]


def with_differences(x: Sample, y: Sample) -> list[Sample]:
    """Paired samples, each with its number columns less its partner's as further columns.

    Those show a shift however closely the pairs agree, and the plain columns show changes of spread and shape.
    """
    if not x.number_columns:
        return [x, y]
    of_x, of_y = jnp.split(precise_numbers(stack_samples([x, y])), 2)
    return [join_columns(x, Sample.of(of_x - of_y)), join_columns(y, Sample.of(of_y - of_x))]


def _with_numbers(sample: Sample, numbers: Array) -> Sample:
    columns, (first, *lost) = np.array(sample.number_columns), map(jnp.asarray, sample.parts)
    return sample._replace(parts=(first.at[:, columns].set(numbers), *(part.at[:, columns].set(0) for part in lost)))
