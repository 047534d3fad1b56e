"""Random halves of a table's rows. A bootstrap would not do, since repeated rows look like dependence."""

from collections.abc import Iterator

import numpy as np
import scipy

from kdepjax._tables.table import Table

_ROWS_PER_STRETCH = 50
_FEWEST_STRETCHES, _MOST_STRETCHES = 3, 10  # in each half
_SAFE_MARGIN = 3.3  # standard deviations


def halves(table: Table, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Rows, whole clusters or whole stretches, in their order. Each draw gives both halves, which lowers the noise."""
    n, clusters = len(table.sample), table.sampling.clusters
    if clusters and clusters.most < 4:
        raise ValueError(f"n_subsamples needs at least 4 clusters to take halves of; there are {clusters.most}")
    count = 2 * int(np.clip(n // (2 * _ROWS_PER_STRETCH), _FEWEST_STRETCHES, _MOST_STRETCHES))
    while True:
        units, n_units = (clusters.numbers, clusters.most) if clusters else (np.arange(n), n)
        if table.sampling.series:  # of one length, so that all halves have one shape, and from a new start each time
            units, n_units = np.roll(units // max(n // count, 1), generator.integers(n)), count
        for chosen in generator.permutation(n_units)[: n_units // 2 * 2].reshape(2, -1):
            yield np.flatnonzero(np.isin(units, chosen))


def settled_pvalue(alpha: float) -> float:
    """A default test with a smaller p-value on all rows would reject on all but one half in 2,000, and need not be run.

    Given its score z on all rows, that on a half is about normal, with mean z/√2 and variance 1/2. The scores are
    studentised, so a few wild rows cannot make one so large.
    """
    return float(2 * scipy.special.ndtr(np.sqrt(2) * scipy.special.ndtri(alpha / 2) - _SAFE_MARGIN))
