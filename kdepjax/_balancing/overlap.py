"""Whether weights can make a source stand in for a target."""

import numpy as np

from kdepjax._inputs.reading import Reading

_MOST_BEYOND = 0.05  # of the target's rows, outside the source's range in one column
_BY_CHANCE = 1e-3  # the most that samples of one law are told that they do not overlap
_FEWEST_ROWS, _LEAST_SHARE = 20, 0.25  # an effective size is too small if it is below both, the second a share of n


def lack_of_overlap(reading: Reading, effective_size: float, imbalance: float) -> str:
    """The cause in words, or nothing. `imbalance` is the MMD² that is left, over that of two samples of one law."""
    n, m = map(len, reading.samples)
    counts = _beyond_the_source(reading)
    # The chance that the target holds all of the k most extreme rows, however they are split between the two ends.
    chance = len(counts) * (counts.max() + 1) * (m / (n + m)) ** counts.max()
    if counts.max() > _MOST_BEYOND * m and chance < _BY_CHANCE:
        at = int(counts.argmax())
        rows = f"in {reading.variables[0].describe_column(at)}, {counts.max() / m:.0%} of the target's rows"
        is_label = at in reading.samples[0].label_columns
        return f"{rows} have a class that the source lacks" if is_label else f"{rows} lie beyond the source's range"
    if effective_size < min(_FEWEST_ROWS, _LEAST_SHARE * n):
        return f"the weights are worth only {effective_size:.0f} of the source's {n:,} rows"
    if imbalance > 1:
        return "the weighted source still differs from the target by more than chance"
    return ""


def _beyond_the_source(reading: Reading) -> np.ndarray:
    """For each column, the number of the target's rows outside the source's range or classes."""
    source, target = (np.sum(sample.parts, axis=0, dtype=float) for sample in reading.samples)
    counts = np.sum((target < source.min(axis=0)) | (target > source.max(axis=0)), axis=0)
    for at in reading.samples[0].label_columns:
        counts[at] = np.sum(~np.isin(target[:, at], source[:, at]))
    return counts
