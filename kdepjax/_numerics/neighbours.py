"""Neighbours in the maximum norm, on the host."""

import numpy as np
import scipy


class Neighbours:
    """Points, (n, d), among which to search. Equal ones are held once, or tied data would take n² time."""

    def __init__(self, points: np.ndarray) -> None:
        ordered = points[np.lexsort(points.T[::-1])] if points.shape[1] > 1 else np.sort(points, axis=0)
        starts = np.flatnonzero(np.append(True, np.any(ordered[1:] != ordered[:-1], axis=1)))
        self.distinct, self.copies = ordered[starts], np.diff(starts, append=len(points))

    def nearest(self, centres: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances to the `count` nearest distinct points, and their copies: each of shape (centres, count)."""
        distances, found = scipy.spatial.KDTree(self.distinct).query(
            centres, range(1, count + 1), p=np.inf, workers=_workers(centres)
        )
        return distances, np.append(self.copies, 0)[found]

    def radius(self, centres: np.ndarray, count: int) -> np.ndarray:
        """The distance from each centre to its `count`-th nearest point."""
        return reach(*self.nearest(centres, count), count)

    def within(self, centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """How many points lie at most each radius from its centre."""
        if centres.shape[1] == 1:
            line, before = self.distinct[:, 0], np.append(0, np.cumsum(self.copies))
            low, high = (
                np.searchsorted(line, centres[:, 0] - radii),
                np.searchsorted(line, centres[:, 0] + radii, "right"),
            )
            return before[high] - before[low]
        # A tree counts each point once, so there is one for each binary digit of the copies.
        total = np.zeros(len(centres), int)
        for digit in range(int(self.copies.max()).bit_length()):
            if len(points := self.distinct[(self.copies >> digit) % 2 == 1]):
                options = {"p": np.inf, "return_length": True, "workers": _workers(centres)}
                total += scipy.spatial.KDTree(points).query_ball_point(centres, radii, **options) << digit
        return total


def reach(distances: np.ndarray, copies: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """The distance at which the copies add up to `count`."""
    return np.where(np.cumsum(copies, axis=1) >= count, distances, np.inf).min(axis=1)


def _workers(centres: np.ndarray) -> int:
    return -1 if len(centres) > 10_000 else 1
