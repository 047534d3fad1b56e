"""Variables cut into the cells of a contingency table.

`read_bins` checks the user's `bins` on the host, and `to_cells` applies them inside a core. A number column is cut at
the user's cuts, or into bins of equal counts. A variable's cell is the combination of its bins and its labels. A cell
is named by the number of its first row, so memory does not grow with the number of possible cells.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.columns import read_column
from kdepjax._inputs.options import as_count
from kdepjax._inputs.sample import Sample
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import exact_ratio
from kdepjax._numerics.host import is_concrete
from kdepjax._numerics.sorting import cell_sizes, count_below_and_up_to, first_equal, sort_floats
from kdepjax._scores.classes import without_repeats
from kdepjax._scores.numbers import precise_numbers

Bins = int | Sequence[Any] | None
"""A number of equal-count bins per number column, or one list of cuts per column."""

LEAST_EXPECTED = 5.0  # rows in a cell, by Cochran's rule for the χ² limit
_MOST_BINS = 2**24  # float32 counts exactly up to here

# A column's cuts, rounded to the data's precision, and what that rounding lost.
_Cuts = tuple[Array | np.ndarray, Array | np.ndarray]


def read_bins(bins: Any, samples: Sequence[Sample]) -> np.int32 | list[_Cuts] | None:
    """Checks whatever the user passed as `bins`, and returns None, a count, or the cuts of each number column."""
    if bins is None or isinstance(bins, numbers.Number):
        return None if bins is None else np.int32(min(as_count("bins", bins, 2), _MOST_BINS))
    is_number = [column in sample.number_columns for sample in samples for column in range(sample.width)]
    if isinstance(bins, str) or not hasattr(bins, "__len__") or getattr(bins, "ndim", 1) == 0:
        raise TypeError(f"bins must be a Python integer, or one list of cuts per column; got {bins!r}")
    lists = list(bins)
    if len(lists) == len(is_number):  # the entries for label columns are ignored
        lists = [cuts for cuts, wanted in zip(lists, is_number, strict=True) if wanted]
    if len(lists) != sum(is_number) or any(np.ndim(cuts) != 1 for cuts in lists):
        raise ValueError(f"bins needs one list of cuts for each of the {sum(is_number)} number columns, got {bins!r}")
    return [_read_cuts(cuts, samples[0].dtype) for cuts in lists]


def _read_cuts(cuts: Any, dtype: np.dtype) -> _Cuts:
    """One column's cuts, which may be numbers or dates. Traced ones cannot be checked."""
    if not all(map(is_concrete, jax.tree.leaves(cuts))):
        return jnp.asarray(cuts, dtype), jnp.zeros(len(cuts), dtype)
    column = read_column(np.asarray(cuts), "bins")
    cuts = column.values[:, 0].astype(float)
    if column.are_labels or column.missing is not None or np.isnan(cuts).any() or np.any(cuts[1:] <= cuts[:-1]):
        raise ValueError("the cuts in bins must be numbers or dates, and must increase")
    rounded = cuts.astype(dtype)
    lost = np.subtract(cuts, rounded, out=np.zeros_like(cuts), where=np.isfinite(rounded))
    return rounded, lost.astype(dtype)


def to_cells(samples: Sequence[Sample], bins: Any, least_expected: Array | float) -> list[Array]:
    """For each variable, the cell of each row, (n,). `bins` comes from `read_bins`.

    Each sample is one variable. With no `bins`, it takes the most for which every joint cell expects `least_expected`
    rows if all number columns and variables' labels are independent. A column that repeats an earlier one of its
    variable is then left out.
    """
    samples = jax.lax.stop_gradient(list(samples))
    if bins is None:
        samples = list(map(without_repeats, samples))
    columns = [sample.columns([column]) for sample in samples for column in sample.number_columns]
    # Each variable's labels become keys of shape (k, n), which are equal in two rows exactly if their labels are.
    # From such keys, `first_equal` gives each row the number of the first row that has the same ones.
    labels = [sample.columns(sample.label_columns).identities().T for sample in samples]
    if isinstance(bins, list):
        binned = [_between_cuts(column, *cuts) for column, cuts in zip(columns, bins, strict=True)]
    elif columns:
        # These have shape (n, number columns). A column is centred if that keeps its values apart, as for timestamps.
        numbers = jnp.hstack([precise_numbers(s) for s in samples if s.number_columns])
        below_and_up_to = jax.vmap(count_below_and_up_to)(sort_floats(numbers.T), numbers.T)
        # These mid-ranks have shape (number columns, n), and run from ½ to n − ½.
        mid_ranks = below_and_up_to.astype(numbers.dtype).mean(1)
        if bins is None:
            rarest = [_rarest_share(first_equal(codes)) for codes in labels if len(codes)]
            bins = _most_bins(mid_ranks, math.prod(rarest), least_expected)
        binned = list(_equal_count_bins(mid_ranks, bins))
    cells, start = [], 0
    for sample, codes in zip(samples, labels, strict=True):
        stop = start + len(sample.number_columns)
        of_numbers = [binned[at][None].astype(sample.dtype) for at in range(start, stop)]
        cells.append(first_equal(jnp.vstack([codes, *of_numbers])))
        start = stop
    return cells


def _between_cuts(column: Sample, rounded_cuts: Array, rest_of_cuts: Array) -> Array:
    """The number of cuts at or below each value. The two are compared at the value's precision.

    A column's `parts`, each (n, 1), are its rounded values and then anything that rounding lost. If it has no such
    remainder, that of the cuts is ignored too.
    """
    rounded, *lost = column.parts
    value_less_cut = rounded - rounded_cuts + (sum(lost) - rest_of_cuts if lost else 0)
    return jnp.sum(value_less_cut >= 0, axis=1, dtype=jnp.int32)


def _equal_count_bins(mid_ranks: Array, count: Array) -> Array:
    """Shape (d, n): each row's bin ⌊count·mid-rank/n⌋, in each column.

    Tied rows stay together, in the bin of their mid-rank. Cutting at quantiles could merge both values of a binary
    column.
    """
    return exact_ratio(mid_ranks * count.astype(mid_ranks.dtype), mid_ranks.shape[1], mid_ranks.dtype).astype(jnp.int32)


def _rarest_share(cells: Array) -> Array:
    """The fraction of the rows that lie in the smallest cell that has any."""
    sizes = cell_sizes(cells)
    return sizes.min(where=sizes > 0, initial=len(cells)).astype(jnp.float32) / len(cells)


def _most_bins(mid_ranks: Array, label_share: Array | int, least_expected: Array | float) -> Array:
    """The most bins per column, and at least 2, for which the rarest joint cell expects `least_expected` rows.

    `label_share` is the product of the labels' rarest shares. The search is binary, from the highest bit down.
    """
    n = mid_ranks.shape[1]
    limit = max(int(n / LEAST_EXPECTED), 2)

    def try_bit(step: Array, count: Array) -> Array:
        bit = jnp.int32(1 << (limit.bit_length() - 1 - step))
        more = jnp.minimum(count + bit, limit)
        rarest_shares = jax.vmap(_rarest_share)(_equal_count_bins(mid_ranks, more))
        expected = n * label_share * rarest_shares.prod()
        return jnp.where(expected >= least_expected * (1 - 1e-6), more, count)

    return loops.fori_loop(0, limit.bit_length(), try_bit, jnp.int32(2))
