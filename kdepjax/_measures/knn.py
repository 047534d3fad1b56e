"""Nearest-neighbour estimates of information, in NumPy and in nats."""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from kdepjax._numerics.neighbours import Neighbours, reach

_FEW_LEVELS = 10  # a column with no more distinct values is discrete, not rounded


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
        units = points.std(axis=0)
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
        distances, copies = rows.nearest(rows.distinct, k + 1)
        radii = np.minimum(reach(distances, copies, k + 1) * (1 - self.slack), self.horizon)
        return rows, radii, np.sum(copies * (distances <= radii[:, None]), axis=1)


def mutual_information(space: Space, k: int, widths: tuple[int, ...]) -> float:
    """Kraskov et al. (2004) for columns x and y, and Frenzel and Pompe (2007) if z follows."""
    rows, radii, inside = space.balls(k)
    x, y, z = np.split(np.arange(space.points.shape[1]), np.cumsum(widths[:2]))

    def log_count(columns: np.ndarray) -> np.ndarray:
        if not len(columns):
            return digamma(len(space.points))
        return digamma(Neighbours(space.points[:, columns]).within(rows.distinct[:, columns], radii))

    terms = (digamma(inside) - log_count(np.append(x, z))) + (log_count(z) - log_count(np.append(y, z)))
    return float(np.average(terms, weights=rows.copies))


def entropy(space: Space, k: int) -> float:
    """Kozachenko and Leonenko (1987): the mean of log(volume/mass) over the rows' balls."""
    rows, radii, inside = space.balls(k)
    terms = digamma(len(space.points)) - digamma(inside)
    for column in np.flatnonzero(space.units):
        values, counts = np.unique(space.points[:, column], return_counts=True)
        if step := _rounding_step(values, counts):
            sides = space.units[column] * step * (2 * np.floor(radii / step) + 1)
        else:  # a repeated value has a probability, not a density
            is_atom = counts[np.searchsorted(values, rows.distinct[:, column])] > k
            is_discrete = len(values) <= min(_FEW_LEVELS, len(space.points) // 2)
            sides = np.where(is_atom | is_discrete, 1, space.units[column] * 2 * radii)
        terms += np.log(sides)
    return float(np.average(terms, weights=rows.copies))


def _rounding_step(values: np.ndarray, counts: np.ndarray) -> float:
    """The spacing of the grid that a tied column lies on, or 0 if there is none."""
    if len(values) <= _FEW_LEVELS or counts.max() == 1:
        return 0.0
    gaps = np.diff(values)
    multiples = gaps / gaps.min()
    small = multiples[multiples < 10]
    return gaps.min() if 4 * len(small) > len(gaps) and np.allclose(small, small.round(), atol=0.02) else 0.0


def kl_divergence(space: Space, k: int, m: int) -> float:
    """The first m rows against the rest, by counts in balls that reach k rows of each (after Wang et al. 2009)."""
    own, other = Neighbours(space.points[:m]), Neighbours(space.points[m:])
    radii = np.maximum(own.radius(own.distinct, k + 1), other.radius(own.distinct, k))
    radii = np.minimum(radii * (1 - space.slack), space.horizon)
    in_own, in_other = own.within(own.distinct, radii), other.within(own.distinct, radii)
    is_unseen_label = (radii == space.horizon) & (other.radius(own.distinct, 1) > space.horizon)
    terms = np.where(is_unseen_label, np.inf, digamma(in_own) - digamma(in_other + 1))
    return float(np.average(terms, weights=own.copies) + np.log((len(space.points) - m) / (m - 1)))
