"""Nearest-neighbour estimates of information, in NumPy and in nats.

Around each row, take the ball in the maximum norm that stops just short of its k-th neighbour. With ψ for the digamma
function, and n_x for the rows inside that ball in x's columns alone, the row itself included,

    `entropy`             = ψ(n) − ψ(k) + mean log(volume)                (Kozachenko and Leonenko 1987)
    `mutual_information`  = ψ(n) + ψ(k) − mean[ψ(n_x) + ψ(n_y)]           (Kraskov, Stögbauer and Grassberger 2004)
    the same, given z     = ψ(k) − mean[ψ(n_xz) + ψ(n_yz) − ψ(n_z)]       (Frenzel and Pompe 2007)

`kl_divergence` compares the two samples' counts in one ball, after Wang, Kulkarni and Verdú (2009). Where rows are
tied, k becomes the number of rows inside the ball (Gao, Kannan, Oh and Viswanath 2017).

`Space` scales the columns and finds the balls, and `Neighbours` does the counting. The rules for labels, rounded
values, grids and duplicated rows are our own:

- Different labels lie so far apart that no ball holds both (`Space.of`).
- For mutual information, a variable with few distinct values becomes a label (`Space.with_classes`). If all the number
  columns that remain are tied, the rows form a *lattice*, and a sparse one is jittered (`Space.dithered`).
- Rows that were duplicated as wholes, as by a join, count once (`Space.are_copies`).
- In `entropy`, a discrete column adds no volume, and a rounded value stands for the interval that rounds to it.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

_FEW_LEVELS = 10  # a column with no more distinct values is discrete, not rounded
_MOST_LEVELS = 32  # nor is one with up to this many, if none of them is rare
# To become labels, classes need this many rows on average, or half as many for a variable of few levels. A level with
# fewer than a quarter of this is rare.
_LARGE_CLASS = 20
_DITHERS = 8  # the estimate on a sparse lattice is the mean over this many random jitters
_MOST_COPIES = 16  # more equal rows than this are a point mass, even among duplicates
_NEAR_ZERO = 1e-200  # stands for 0 in a tree; see `Space.of`
_DISTINCT_IF_CONTINUOUS = 0.98  # a column is continuous if more than this share of its spacings are positive


class Neighbours:
    """Points, (n, d), among which to search. Equal ones are held once, or tied data would take n² time.

    Attributes:
        distinct: the distinct points, sorted.
        copies: how often each of them occurs.
    """

    def __init__(self, points: np.ndarray) -> None:
        ordered = points[np.argsort(points[:, 0])]
        is_new = ordered[1:, 0] != ordered[:-1, 0]
        if not is_new.all():  # only then do the other columns bear on the order
            ordered = points[np.lexsort(points.T[::-1])]
            is_new = np.any(ordered[1:] != ordered[:-1], axis=1)
        starts = np.flatnonzero(np.append(True, is_new))
        self.distinct, self.copies = ordered[starts], np.diff(starts, append=len(points))

    def drop_copies(self) -> None:
        """Counts each point once. One that has far more copies than usual keeps their ratio to the median number."""
        is_mass = self.copies > max(_MOST_COPIES, 2 * np.median(self.copies))
        self.copies = np.where(is_mass, self.copies // round(np.median(self.copies)), 1)

    def nearest(self, centres: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances to the `count` nearest distinct points, and their copies: each of shape (centres, count).

        If there are too few points, the missing ones lie at infinity and have 0 copies.
        """
        distances, found = scipy.spatial.KDTree(self.distinct).query(
            centres, range(1, count + 1), p=np.inf, workers=_workers(centres)
        )
        return distances, np.append(self.copies, 0)[found]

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

    def within_known(
        self, centres: np.ndarray, radii: np.ndarray, distances: np.ndarray, copies: np.ndarray
    ) -> np.ndarray:
        """`within`, given what `nearest` found. Only the balls that reach beyond those points need another search."""
        counts = np.sum(copies * (distances <= radii[:, None]), axis=1)
        if (reach_beyond := distances[:, -1] <= radii).any():
            counts[reach_beyond] = self.within(centres[reach_beyond], radii[reach_beyond])
        return counts


def reach(distances: np.ndarray, copies: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """For each row of what `Neighbours.nearest` gives, the distance at which the copies add up to `count`, or inf."""
    return np.where(np.cumsum(copies, axis=1) >= count, distances, np.inf).min(axis=1)


def _workers(centres: np.ndarray) -> int:
    """The number of threads for a search of SciPy's tree, where −1 means one for each processor."""
    return -1 if len(centres) > 10_000 else 1


class Space(NamedTuple):
    """The rows as points for the search. Numbers are standardised, and labels are codes that lie far apart."""

    points: np.ndarray  # shape (n, d)
    units: np.ndarray  # what each column was divided by, from `_scales`. It is 0 for labels and constants
    horizon: float  # a distance above any within a class of the labels, and below any between two classes
    tie_tolerance: float  # distances whose ratio is this near 1 are equal but for rounding
    are_whole: np.ndarray  # for each column, whether it holds whole numbers

    @classmethod
    def of(cls, parts: np.ndarray, label_columns: tuple[int, ...], tie_tolerance: float) -> "Space":
        """From `parts`, of shape (parts, n, d), which add up to the data: its rounded values, and what rounding lost.

        The `label_columns` hold codes, of which only equality matters.
        """
        parts = np.ascontiguousarray(parts.mT).mT  # NumPy works along a column far faster if that is contiguous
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
        points = np.where(points == 0, _NEAR_ZERO, points)
        are_whole = np.all(parts == np.rint(parts), axis=(0, 1))
        return cls(points, units, horizon, tie_tolerance, are_whole)

    def with_classes(self, variables: list[np.ndarray]) -> "Space":
        """Variables of few distinct rows as labels, as long as the classes of all labels together stay large.

        `variables` holds the column numbers of each. Those with the fewest distinct rows are tried first.
        In units of its spread, a 0/1 column would be too near to keep apart rows that have many other columns.
        """
        points, units, n = self.points.copy(), self.units.copy(), len(self.points)
        for columns in sorted(variables, key=lambda chosen: _count_rows(points[:, chosen])):
            codes, n_levels = _row_codes(points[:, columns]), _count_rows(points[:, columns])
            n_classes = _count_rows(np.c_[points[:, units == 0], codes])
            least_mean_size = _LARGE_CLASS if n_levels > _FEW_LEVELS else _LARGE_CLASS / 2
            if len(columns) and n_classes * least_mean_size <= n:
                points[:, columns] = (2 * self.horizon * codes + _NEAR_ZERO)[:, None]
                units[columns] = 0
        return self._replace(points=points, units=units)

    def dithered(self, seed: int) -> "Space":
        """The rows, sorted, with uniform noise added to the tied columns.

        The noise is as wide as the gap to the nearest other value. Values so never mix, and no information is lost.
        """
        points, rng = self.points[np.lexsort(self.points.T)], np.random.RandomState(seed)
        for column in self.tied_columns():
            values, level = np.unique(points[:, column], return_inverse=True)
            spacings = np.diff(values)
            widths = np.minimum(np.r_[spacings, np.inf], np.r_[np.inf, spacings])
            points[:, column] += widths[level] * (rng.rand(len(points)) - 0.5)
        return self._replace(points=points)

    def tied_columns(self) -> list[int]:
        """The number columns in which the median count of the distinct values is above 2."""
        counts = {at: np.unique(self.points[:, at], return_counts=True)[1] for at in np.flatnonzero(self.units)}
        return [int(at) for at, sizes in counts.items() if np.median(sizes) > 2]

    def balls(self, k: int) -> tuple[Neighbours, np.ndarray, np.ndarray]:
        """The distinct rows; for each, a radius just short of its k-th neighbour; and the count inside, with itself.

        Without ties the count is k. If more than k rows are equal, the radius is 0 and the count is their number (Gao
        et al. 2017).
        """
        rows = Neighbours(self.points)
        if self.are_copies(rows):
            rows.drop_copies()
        distances, copies = rows.nearest(rows.distinct, k + 1)
        # In a class of k rows or fewer, the farthest one sets the radius.
        in_class = np.sum(copies * (distances < self.horizon), axis=1, keepdims=True)
        to_neighbour = reach(distances, copies, in_class.clip(2, k + 1))
        radii = np.minimum(to_neighbour * (1 - self.tie_tolerance), self.horizon)
        inside = np.sum(copies * (distances <= radii[:, None]), axis=1)
        return rows, radii, inside

    def are_copies(self, rows: Neighbours) -> bool:
        """Whether a continuous column repeats only where whole rows do, as after a join or a bootstrap."""
        n = len(rows.distinct)
        if n == len(self.points) or n <= 2 * _FEW_LEVELS or np.median(rows.copies) > _MOST_COPIES / 2:
            return False
        spacings = np.diff(np.sort(rows.distinct[:, self.units > 0], axis=0), axis=0)
        is_untied = np.mean(spacings > 0, axis=0) > _DISTINCT_IF_CONTINUOUS
        return bool(np.any(is_untied & ~_on_grid(spacings, share=0.15)))


def _row_codes(points: np.ndarray) -> np.ndarray:
    """A number from 0 on for each row, which is the same for equal rows."""
    codes = np.zeros(len(points), int)
    for column in points.T:
        if codes.max() + 1 < len(points):  # once all rows differ, no column can split them further
            codes = np.unique(codes * len(points) + np.unique(column, return_inverse=True)[1], return_inverse=True)[1]
    return codes


def _count_rows(points: np.ndarray) -> int:
    """The number of distinct rows."""
    return int(_row_codes(points).max()) + 1


def _scales(points: np.ndarray) -> np.ndarray:
    """Each column's standard deviation. Where outliers dominate it, the column is first winsorised by 1% a side."""
    plain = points.std(axis=0)
    ordered, last = np.sort(points, axis=0), len(points) - 1
    low, high = ordered[math.ceil(0.01 * last)], ordered[math.floor(0.99 * last)]
    central = points.clip(low, high).std(axis=0)
    return np.where((plain > 5 * central) & (high > low), central, plain)


def mutual_information(space: Space, k: int, widths: tuple[int, ...]) -> float:
    """Kraskov et al. (2004) for x and y, and Frenzel and Pompe (2007) if z follows.

    The space holds their columns side by side, and `widths` says how many each has.
    """
    variables = np.split(np.arange(space.points.shape[1]), np.cumsum(widths[:2]))
    if space.tied_columns():
        space = space.with_classes(variables)
    tied = space.tied_columns()
    is_lattice = bool(tied) and len(tied) >= np.count_nonzero(space.units)
    if not is_lattice:
        return _kraskov(space, k, *variables)
    # On a lattice with sparse cells many rows lie at exactly a ball's radius, which biases the counts.
    rows = Neighbours(space.points)
    share_in_full_cells = np.average(rows.copies > 4 * k, weights=rows.copies)
    if space.are_copies(rows) or share_in_full_cells > 0.9:
        return _kraskov(space, k, *variables)
    return float(np.mean([_kraskov(space.dithered(seed), k, *variables) for seed in range(_DITHERS)]))


def _kraskov(space: Space, k: int, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> float:
    """Kraskov's first estimator, or Frenzel and Pompe's if z is not empty. x, y and z list their columns."""
    rows, radii, inside = space.balls(k)
    points = rows.distinct.repeat(rows.copies, axis=0)

    def psi_of_count(columns: np.ndarray) -> np.ndarray:
        """ψ of the number of rows inside each ball in these columns alone. With no columns, all rows are inside."""
        if not len(columns):
            return scipy.special.digamma(len(points))
        return scipy.special.digamma(Neighbours(points[:, columns]).within(rows.distinct[:, columns], radii))

    terms = (scipy.special.digamma(inside) - psi_of_count(np.append(x, z))) + (
        psi_of_count(z) - psi_of_count(np.append(y, z))
    )
    return float(np.average(terms, weights=rows.copies))


def entropy(space: Space, k: int) -> float:
    """Kozachenko and Leonenko (1987): the mean of log(volume/mass) over the rows' balls.

    A ball's log mass is ψ(the count inside) − ψ(n), and its volume is in the columns' original units.
    """
    rows, radii, inside = space.balls(k)
    terms = scipy.special.digamma(rows.copies.sum()) - scipy.special.digamma(inside)
    levels = [np.unique(column) for column in rows.distinct.T]
    # In a balanced factorial design, every combination of the columns' values occurs, and equally often.
    is_balanced_factorial = math.prod(map(len, levels)) == len(rows.distinct) and np.ptp(rows.copies) == 0
    if is_balanced_factorial and all(
        len(level) < 3 or _on_grid(np.diff(level)[:, None], share=0.9)[0] for level in levels
    ):
        terms = np.log(rows.copies.sum() / inside)  # the counts on a full grid are not random, and need no correction
    # A ball is a cube, so each continuous column adds the logarithm of one side.
    for column in np.flatnonzero(space.units):
        centres = rows.distinct[:, column]
        values, counts = np.unique(centres.repeat(rows.copies), return_counts=True)
        if _is_discrete(counts, space.are_whole[column]):
            continue
        # On a grid, whether by rounding or by design, a value stands for those nearest to it.
        if len(values) > _FEW_LEVELS and (
            np.mean(counts > 1) > 0.1 or _on_grid(np.diff(values)[:, None], share=0.9)[0]
        ):
            middles = (values[1:] + values[:-1]) / 2
            edges = np.r_[2 * values[0] - middles[0], middles, 2 * values[-1] - middles[-1]]
            high = edges[np.searchsorted(values, centres + radii, "right")]
            low = edges[np.searchsorted(values, centres - radii)]
            terms += np.log(space.units[column] * (high - low))
        else:  # a repeated value has a probability, not a density
            is_point_mass = counts[np.searchsorted(values, centres)] > k
            terms += np.log(np.where(is_point_mass, 1, space.units[column] * 2 * radii))
    return float(np.average(terms, weights=rows.copies))


def _is_discrete(counts: np.ndarray, is_whole: bool) -> bool:
    """Whether a column is discrete, from how often each value occurs. Rounded ones have rare values in their tails."""
    if len(counts) <= min(_FEW_LEVELS, counts.sum() // 2):
        return True
    return bool(counts.min() >= _LARGE_CLASS / 4 and (is_whole or len(counts) <= _MOST_LEVELS))


def _on_grid(spacings: np.ndarray, share: float) -> np.ndarray:
    """For each column of spacings between sorted values, whether more than `share` of them equal the one before."""
    return np.isclose(spacings[1:], spacings[:-1], rtol=0.02, atol=0).mean(axis=0) > share


def kl_divergence(space: Space, k: int, m: int) -> float:
    """KL divergence of x, the first m rows, from y, the rest (after Wang et al. 2009).

    Around each row of x, one ball stops just short of the farther of its k-th neighbours in x and in y. With n_x and
    n_y for the other rows of each inside it, the estimate is mean[ψ(n_x + 1) − ψ(n_y + 1)] + log(n/(m − 1)), where y
    has n rows. It is infinite if x has a label that y lacks.
    """
    of_x, of_y = Neighbours(space.points[:m]), Neighbours(space.points[m:])
    if has_copies := space.are_copies(Neighbours(space.points)):
        of_x.drop_copies()
        of_y.drop_copies()
    centres = of_x.distinct
    # With twice the neighbours that the radius needs, most balls can be counted without a second, slower search.
    near_x, near_y = of_x.nearest(centres, 2 * k + 2), of_y.nearest(centres, 2 * k + 2)
    to_nearest_y = reach(*near_y, 1)
    # Among copies, a row that both samples hold is left out of both, as a row is left out of its own sample.
    is_shared = has_copies & (to_nearest_y == 0)
    radii = np.maximum(reach(*near_x, k + 1), reach(*near_y, k + is_shared[:, None]))
    radii = np.minimum(radii * (1 - space.tie_tolerance), space.horizon)
    in_x, in_y = of_x.within_known(centres, radii, *near_x), of_y.within_known(centres, radii, *near_y) - is_shared
    is_unseen_label = (radii == space.horizon) & (to_nearest_y > space.horizon)
    terms = np.where(is_unseen_label, np.inf, scipy.special.digamma(in_x) - scipy.special.digamma(in_y + 1))
    size_ratio = of_y.copies.sum() / max(of_x.copies.sum() - 1, 1)
    return float(np.average(terms, weights=of_x.copies) + np.log(size_ratio))
