"""Whether weights can make a source stand in for a target."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.reading import Reading
from kdepjax._inputs.sample import Sample
from kdepjax._numerics.orders import scrambled
from kdepjax._numerics.pairs import Matched
from kdepjax.kernels import Kernel
from kdepjax.kernels._nystrom import gram_between

_MOST_BEYOND, _MOST_UNMATCHED = 0.05, 0.08  # shares of the target's rows, besides what chance gives
_FEWEST_ROWS, _LEAST_SHARE = 20, 0.25  # an effective size is too small if it is below both, the second a share of n
_COMPARED_ROWS, _SEARCHED_ROWS = 1000, 12_000  # which bound the cost, to about a second
_LONELY = 0.01  # the share of the source's rows that count as far from the others


def unmatched_share(kernel: Kernel, source: Sample, target: Sample) -> Array:
    """Of the target's rows that are further from the source than nearly all of its own rows are from the others."""
    source = source[scrambled(len(source))[:_SEARCHED_ROWS]]
    few, target = source[:_COMPARED_ROWS], target[scrambled(len(target))[:_COMPARED_ROWS]]

    def sizes(rows: Sample) -> Array:
        return kernel._entries(rows, for_centring=False)(Matched())

    def squared_distances(first: Sample, second: Sample) -> Array:
        return sizes(first)[:, None] + sizes(second) - 2 * gram_between(kernel, first, second)

    # The limit comes from a few rows, so that a larger source covers more of the target.
    n, floor = len(few), 1e-4 * sizes(few).mean()  # above rounding
    within = jnp.where(jnp.eye(n, dtype=bool), jnp.inf, squared_distances(few, few)).min(axis=0)
    limit = jnp.sort(within)[n - 1 - int(_LONELY * n)] + floor
    return jnp.mean(squared_distances(source, target).min(axis=0) > limit, dtype=source.dtype)


def lack_of_overlap(reading: Reading, effective_size: float, unmatched: float) -> str:
    """The cause in words, or nothing."""
    n, m = map(len, reading.samples)
    source, target = (np.sum(sample.parts, axis=0, dtype=float) for sample in reading.samples)
    beyond = np.mean((target < source.min(axis=0)) | (target > source.max(axis=0)), axis=0)
    expected = np.full(len(beyond), 2 / (n + 1))
    for at in reading.samples[0].label_columns:  # classes of one row tell how many are yet unseen (Good and Turing)
        classes, counts = np.unique(source[:, at], return_counts=True)
        beyond[at], expected[at] = np.mean(~np.isin(target[:, at], classes)), (1 + np.sum(counts == 1)) / n
    excess = beyond - _by_chance(expected, n, m, len(beyond))
    if excess[at := int(excess.argmax())] > _MOST_BEYOND:
        rows = f"in {reading.variables[0].describe_column(at)}, {beyond[at]:.0%} of the target's rows"
        is_label = at in reading.samples[0].label_columns
        return f"{rows} have a class that the source lacks" if is_label else f"{rows} lie beyond the source's range"
    if effective_size < min(_FEWEST_ROWS, _LEAST_SHARE * n):
        return f"the weights are worth only {effective_size:.0f} of the source's {n:,} rows"
    if unmatched > _MOST_UNMATCHED + _by_chance(_LONELY + 1 / n, n, m, 1):
        return f"{unmatched:.0%} of the target's rows lie far from every row of the source"
    return ""


def _by_chance(share: np.ndarray | float, n: int, m: int, n_tries: int) -> np.ndarray:
    """What two samples of one law seldom exceed, where they expect this share."""
    return share + np.sqrt((8 + 4 * np.log(n_tries)) * share * (1 / n + 1 / m))
