"""Nearest-neighbour estimates of information, in NumPy and in nats."""

from typing import NamedTuple

import numpy as np
import scipy

_FEW_LEVELS = 10  # a column with no more distinct values is discrete, not rounded
_MOST_COPIES = 16  # more equal rows than this are a point mass, even among duplicates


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


class Space(NamedTuple):
    """Rows in units of each column's standard deviation. Different labels lie further apart than `horizon`."""

    points: np.ndarray
    units: np.ndarray  # 0 for labels and constants
    horizon: float
    slack: float  # distances whose ratio is this near 1 are equal but for rounding

    @classmethod
    def of(cls, parts: np.ndarray, label_columns: tuple[int, ...], slack: float) -> "Space":
        """From a sample's parts, stacked: shape (parts, n, d)."""
        medians = np.quantile(parts, 0.5, axis=1, keepdims=True, method="lower")
        points = np.sum(parts - medians, axis=0)
        units = _scales(points)
        units[list(label_columns)] = 0
        points = points / np.where(units > 0, units, np.inf)
        horizon = np.ptp(points) + 1
        for column in label_columns:
            codes = np.unique(parts[:, :, column], axis=1, return_inverse=True)[1]
            points[:, column] = 2 * horizon * codes.ravel()
        # XLA calls this with denormals off, and SciPy's tree then recurses for ever on a split just above 0.
        return cls(np.where(points == 0, 1e-200, points), units, horizon, slack)

    def balls(self, k: int) -> tuple[Neighbours, np.ndarray, np.ndarray]:
        """For each distinct row, a radius just short of its k-th neighbour, and the rows inside, itself included.

        Without ties those are k. With more than k equal rows the radius is 0, and they are all (Gao et al. 2017).
        """
        rows = Neighbours(self.points)
        if self._are_copies(rows):
            rows.copies = np.where(rows.copies > _MOST_COPIES, rows.copies // round(np.median(rows.copies)), 1)
        distances, copies = rows.nearest(rows.distinct, k + 1)
        # In a class of k rows or fewer, the farthest one sets the radius.
        in_class = np.sum(copies * (distances < self.horizon), axis=1, keepdims=True)
        radii = np.minimum(reach(distances, copies, in_class.clip(2, k + 1)) * (1 - self.slack), self.horizon)
        return rows, radii, np.sum(copies * (distances <= radii[:, None]), axis=1)

    def _are_copies(self, rows: Neighbours) -> bool:
        """Whether a continuous column repeats only where whole rows do, as after a join or a bootstrap."""
        n = len(rows.distinct)
        if n == len(self.points) or n <= 2 * _FEW_LEVELS or np.median(rows.copies) > _MOST_COPIES / 2:
            return False
        gaps = np.diff(np.sort(rows.distinct[:, self.units > 0], axis=0), axis=0)
        on_grid = np.isclose(gaps[1:], gaps[:-1], rtol=0.02, atol=0).mean(axis=0) > 0.15
        return bool(np.any((np.mean(gaps > 0, axis=0) > 0.98) & ~on_grid))


def _scales(points: np.ndarray) -> np.ndarray:
    """The standard deviations, or those of the central rows where a few outliers would flatten all others."""
    plain = points.std(axis=0)
    low, high = np.quantile(points, 0.01, axis=0, method="higher"), np.quantile(points, 0.99, axis=0, method="lower")
    central = points.clip(low, high).std(axis=0)
    return np.where((plain > 5 * central) & (high > low), central, plain)


def mutual_information(space: Space, k: int, widths: tuple[int, ...]) -> float:
    """Kraskov et al. (2004) for columns x and y, and Frenzel and Pompe (2007) if z follows."""
    rows, radii, inside = space.balls(k)
    points = rows.distinct.repeat(rows.copies, axis=0)
    x, y, z = np.split(np.arange(space.points.shape[1]), np.cumsum(widths[:2]))

    def log_count(columns: np.ndarray) -> np.ndarray:
        if not len(columns):
            return scipy.special.digamma(len(points))
        return scipy.special.digamma(Neighbours(points[:, columns]).within(rows.distinct[:, columns], radii))

    terms = (scipy.special.digamma(inside) - log_count(np.append(x, z))) + (log_count(z) - log_count(np.append(y, z)))
    return float(np.average(terms, weights=rows.copies))


def entropy(space: Space, k: int) -> float:
    """Kozachenko and Leonenko (1987): the mean of log(volume/mass) over the rows' balls."""
    rows, radii, inside = space.balls(k)
    terms = scipy.special.digamma(rows.copies.sum()) - scipy.special.digamma(inside)
    for column in np.flatnonzero(space.units):
        centres = rows.distinct[:, column]
        values, counts = np.unique(centres.repeat(rows.copies), return_counts=True)
        if len(values) <= min(_FEW_LEVELS, rows.copies.sum() // 2):
            continue
        if len(values) > _FEW_LEVELS and np.mean(counts > 1) > 0.1:  # rounded: a value stands for those nearest to it
            middles = (values[1:] + values[:-1]) / 2
            edges = np.r_[2 * values[0] - middles[0], middles, 2 * values[-1] - middles[-1]]
            sides = (
                edges[np.searchsorted(values, centres + radii, "right")]
                - edges[np.searchsorted(values, centres - radii)]
            )
            terms += np.log(space.units[column] * sides)
        else:  # a repeated value has a probability, not a density
            terms += np.log(np.where(counts[np.searchsorted(values, centres)] > k, 1, space.units[column] * 2 * radii))
    return float(np.average(terms, weights=rows.copies))


def kl_divergence(space: Space, k: int, m: int) -> float:
    """The first m rows against the rest, by counts in balls that reach k rows of each (after Wang et al. 2009)."""
    own, other = Neighbours(space.points[:m]), Neighbours(space.points[m:])
    radii = np.maximum(own.radius(own.distinct, k + 1), other.radius(own.distinct, k))
    radii = np.minimum(radii * (1 - space.slack), space.horizon)
    in_own, in_other = own.within(own.distinct, radii), other.within(own.distinct, radii)
    is_unseen_label = (radii == space.horizon) & (other.radius(own.distinct, 1) > space.horizon)
    terms = np.where(is_unseen_label, np.inf, scipy.special.digamma(in_own) - scipy.special.digamma(in_other + 1))
    return float(np.average(terms, weights=own.copies) + np.log((len(space.points) - m) / (m - 1)))
