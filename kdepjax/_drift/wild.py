"""Values so far beyond the reference's that two of them are a change, though every feature is bounded."""

from typing import Any

import numpy as np
import scipy

from kdepjax._drift.tuning import TUNED
from kdepjax._numerics.pytree import Pytree


class Fences(Pytree):
    """The `limits` of each number column, (2, numbers). Even Cauchy's tails pass them only with this `chance`."""

    def __init__(self, numbers: np.ndarray) -> None:
        low, high = (extreme.reduce(numbers.astype(float)) for extreme in (np.fmin, np.fmax))
        # A column that was constant has only its size to go by, and one that was always 0 has nothing.
        spans, ranges = np.where(high > low, high - low, np.abs(high)), TUNED.wild_ranges * max(1000 / len(numbers), 1)
        reach = np.where(spans > 0, ranges * spans, np.inf)
        self.limits = np.nan_to_num([low - reach, high + reach]).clip(-1e30, 1e30).astype(np.float32)
        self.limits[:, np.isnan(low)] = [[-1e30], [1e30]]
        self.chance = np.array(1 / (ranges * len(numbers)), np.float32)

    def are_passed(self, rows: Any) -> Any:
        """Shape (n, numbers), for encoded rows."""
        low, high = np.asarray(self.limits) if isinstance(rows, np.ndarray) else self.limits
        return (rows[:, : len(low)] < low) | (rows[:, : len(low)] > high)

    def pvalues(self, rows: np.ndarray) -> np.ndarray:
        """For each number column of a batch, corrected for all. One wild value is no change."""
        counts = self.are_passed(rows).sum(axis=0)
        tails = scipy.special.gammainc(np.maximum(counts, 1), len(rows) * float(self.chance)) * len(counts)
        return np.where(counts > 1, np.clip(tails / TUNED.wild_level, np.finfo(np.float32).tiny, 1), 1)
