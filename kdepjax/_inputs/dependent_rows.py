"""Warnings about rows that are not independent of each other, on which a test rejects true nulls far too often.

Each check is built to stay quiet on independent rows that are sorted, grouped by class or heavily tied. It looks at a
bounded part of the data, and `bench/assumptions.py` measures how often it warns.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kdepjax._inputs.options import caution
from kdepjax._inputs.variable import Variable

_FEWEST_ROWS = 20
_MOST_ROWS, _STRETCHES = 4096, 8  # of longer data, this many rows in so many stretches are looked at
_MOST_COLUMNS = 32  # of each variable

_LAGS = np.arange(1, 5)
_HARMFUL_SHIFT = 0.3  # of the statistic, in its standard deviations. It about doubles a level of 0.05
_STANDARD_ERRORS = 2.9
_ROUGHNESS_ERROR = 2.1  # times 1/√n: the standard error of `roughness` on independent rows
_SMOOTH_CURVE = math.log(5)  # a random walk's roughness is log 3, and a smooth function of the row number's far higher
_MOST_UNSORTED_CLASSES = 12

_FEW_LEVELS = 10  # rows of so few values repeat by chance
_HARMFUL_COPIES = 0.005  # as a share of the rows


class Series(NamedTuple):
    """The values of some columns, of shape (k, n), with their names for messages."""

    values: np.ndarray
    places: list[str]
    are_labels: np.ndarray

    @classmethod
    def of(cls, *samples: Variable, most: int = _MOST_COLUMNS) -> "Series":
        """Evenly chosen columns of one variable, over the pooled rows of its samples."""
        first = samples[0]
        chosen = np.arange(0, first.width, -(-first.width // most))
        values = np.empty((len(chosen), sum(map(len, samples))))
        for sample, part in zip(samples, np.split(values, np.cumsum([len(s) for s in samples]), axis=1), strict=False):
            starts = np.cumsum([0, *(block.values.shape[1] for block in sample.blocks)])
            for row, column, at in zip(part, chosen, np.searchsorted(starts, chosen, "right") - 1, strict=True):
                row[:] = sample.blocks[at].values[:, column - starts[at]]
        return cls(
            values, [first.place(at).rstrip(",") for at in chosen.tolist()], np.isin(chosen, first.label_columns)
        )

    @classmethod
    def membership(cls, sizes: Sequence[int]) -> "Series":
        values = np.repeat(np.arange(len(sizes), dtype=float), sizes)
        return cls(values[None], ["the sample that a row is in"], np.array([True]))


def _joined(sides: Sequence[Series]) -> Series:
    values, places, are_labels = zip(*sides, strict=True)
    return Series(np.vstack(values), [place for own in places for place in own], np.concatenate(are_labels))


def warn_of_autocorrelation(
    sides: Sequence[Series],
    remedy: str,
    given: Series | None = None,
    groups: Series | None = None,
    residuals: np.ndarray | None = None,
) -> None:
    """Each side is a variable; of a single side, each column is. Only what `given` and `groups` leave of them counts.

    Autocorrelations r and s raise the mean of a squared covariance by the factor 1 + 2·Σ r(h)·s(h), so both variables
    must have them. Sorting gives them too, but as a smooth trend beneath independent noise. So the columns must also be
    as rough as time series are. A test that has regressed the sides on `given` passes its `residuals`.
    """
    columns = _joined([*sides, *(own for own in (given, groups) if own)])
    n, widths = columns.values.shape[1], [len(side.places) for side in sides]
    if n < _FEWEST_ROWS:
        return
    starts = np.linspace(0, n - _MOST_ROWS // _STRETCHES, _STRETCHES).astype(int)
    rows = (starts[:, None] + np.arange(_MOST_ROWS // _STRETCHES)).ravel() if n > _MOST_ROWS else slice(None)
    values, width = columns.values[:, rows], sum(widths)
    left = plain = _scores(values[:width])
    if residuals is not None and len(residuals) == width:
        left = _scores(residuals[:, rows])
    elif given:
        left = _scores(_less(values[:width], values[width:][: len(given.places)]))
    if groups:
        cells = np.unique(values[-len(groups.places) :], axis=1, return_inverse=True)[1].ravel()
        left = left - np.array([(np.bincount(cells, own) / np.bincount(cells))[cells] for own in left])

    for shape in (np.positive, np.abs):  # levels, and spreads as in financial returns
        correlations = _autocorrelations(shape(left))
        if not (pair := _harmful_pair(correlations, widths)):
            continue
        # A regression's own noise hides roughness in its residuals, and its fit may hide it in the plain values.
        for series in [left] if left is plain else [left, plain]:
            evidence = np.where(correlations.any(axis=1), _roughness(shape(series), values, columns.are_labels), 0)
            together = evidence.sum() / math.sqrt(max(np.count_nonzero(evidence), 1))
            if np.abs(evidence).max() > _threshold(width) or abs(together) > _STANDARD_ERRORS:
                at = int(np.abs(evidence).argmax())
                caution(
                    f"the rows are not independent: {columns.places[at]} has an autocorrelation of "
                    f"{correlations[at, 0]:.2f} from one row to the next, and {columns.places[pair[pair[0] == at]]} is "
                    f"autocorrelated too. True nulls are then rejected far too often. {remedy}"
                )
                return


def _less(values: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The residuals of a regression on a line and a simple curve in each given column."""
    both = np.vstack([values, given])
    both = both - both.mean(axis=1, keepdims=True)
    targets, lines = np.split(both / np.maximum(np.abs(both).max(axis=1, keepdims=True), 1e-300), [len(values)])
    design = np.vstack([np.ones_like(lines[:1]), lines, _scores(given), _scores(given) ** 2]).T
    return np.round(targets - (design @ np.linalg.lstsq(design, targets.T)[0]).T, 9)


def _scores(values: np.ndarray) -> np.ndarray:
    """Between −1 and 1, so that outliers do not count. Unlike ranks, they keep a smooth trend smooth."""
    middle = values.shape[1] // 2
    deviations = values - np.sort(values, axis=1)[:, middle, None]
    sizes = np.abs(deviations)
    typical = np.sort(sizes, axis=1)[:, middle, None]
    return deviations / (sizes + 2 * typical + np.finfo(float).tiny)


def _threshold(n_columns: int) -> float:
    return math.sqrt(_STANDARD_ERRORS**2 + 2 * math.log(max(n_columns / 2, 1)))


def _autocorrelations(series: np.ndarray) -> np.ndarray:
    """Shape (k, lags), and 0 for the columns in which they may be chance."""
    centred = series - series.mean(axis=1, keepdims=True)
    sums = np.array([np.vecdot(centred[:, lag:], centred[:, : -lag or None]) for lag in (0, *_LAGS)])
    correlations = (sums[1:] / np.maximum(sums[0], 1e-12)).T
    is_real = np.abs(correlations).max(axis=1, keepdims=True) * math.sqrt(series.shape[1]) > _threshold(len(series))
    return correlations * is_real


def _harmful_pair(correlations: np.ndarray, widths: list[int]) -> tuple[int, int] | None:
    """The two columns that inflate the statistic most, if they and the others of their variables do real harm."""
    shifts = math.sqrt(2) * correlations @ correlations.T
    side = np.repeat(np.arange(len(widths)), widths) if len(widths) > 1 else np.arange(widths[0])
    shifts[side[:, None] == side] = 0
    pooling = (side[:, None] == np.unique(side)) / np.sqrt(np.bincount(side))
    if (pooling.T @ shifts @ pooling).max() < _HARMFUL_SHIFT:
        return None
    return divmod(int(shifts.argmax()), len(shifts))


def _roughness(series: np.ndarray, values: np.ndarray, are_labels: np.ndarray) -> np.ndarray:
    """The log ratio of squared second differences at lags 2 to 4 to those at lag 1, in standard errors.

    It is 0 for independent noise around any slow trend. Differences across the classes by which the rows are grouped
    are left out. If the rows are sorted by a measurement, the others may be any function of it, and show nothing.
    """
    n, steps = values.shape[1], np.diff(values, axis=1)
    is_boundary = steps[_are_classes_in_runs(values, steps, are_labels)].any(axis=0)
    runs, inner_steps = np.cumsum(np.append(0, is_boundary)), steps[:, ~is_boundary]
    is_sorted = (np.all(inner_steps >= 0, axis=1) | np.all(inner_steps <= 0, axis=1)) & inner_steps.any(axis=1)
    rows = np.arange(_LAGS[-1], n - _LAGS[-1])
    rows = rows[runs[rows - _LAGS[-1]] == runs[rows + _LAGS[-1]]]
    if len(rows) < _FEWEST_ROWS // 2 or not all(map(_is_evenly_spaced, inner_steps[is_sorted])):
        return np.zeros(len(series))
    squares = np.array([(series[:, rows - h] - 2 * series[:, rows] + series[:, rows + h]) ** 2 for h in _LAGS]) + 1e-20
    roughness = np.log(squares[1:].mean(axis=(0, 2)) / squares[0].mean(axis=1))
    roughness[is_sorted[: len(series)] | (is_sorted.any() & (roughness > _SMOOTH_CURVE))] = 0
    # A few jumps count as a few rows. For normal differences this is the number of rows.
    n_effective = np.minimum(3 * squares[0].sum(axis=1) ** 2 / np.sum(squares[0] ** 2, axis=1), len(rows))
    return roughness * np.sqrt(n_effective) / _ROUGHNESS_ERROR


def _are_classes_in_runs(values: np.ndarray, steps: np.ndarray, are_labels: np.ndarray) -> np.ndarray:
    """For each column, whether the rows are grouped by it. Many unsorted numbers are rather traits of clusters."""
    n_runs, n_values = (1 + np.count_nonzero(own, axis=1) for own in (steps, np.diff(np.sort(values, axis=1), axis=1)))
    is_sorted = np.all(steps >= 0, axis=1) | np.all(steps <= 0, axis=1)
    are_classes = are_labels | is_sorted | (n_runs <= _MOST_UNSORTED_CLASSES)
    return are_classes & (n_runs == n_values) & (2 * n_values <= values.shape[1])


def _is_evenly_spaced(steps: np.ndarray) -> bool:
    """As the times of a series are, even with a few missing."""
    typical = np.median(steps)
    return bool(np.mean(np.abs(steps - typical) < 0.12 * abs(typical)) > 0.6)


def warn_of_repeated_rows(sides: Sequence[Series]) -> None:
    """Of more whole rows that are equal than the ties in each column explain."""
    columns = _joined(sides)
    values, n = columns.values, columns.values.shape[1]
    if n < _FEWEST_ROWS or len(values) < 2 or columns.are_labels.all():
        return
    some = np.sort(values[:, :: -(-n // _MOST_ROWS)], axis=1)
    n_values = np.where(columns.are_labels, 0, 1 + np.count_nonzero(np.diff(some, axis=1), axis=1))
    finest = int(n_values.argmax())
    if n_values[finest] <= _FEW_LEVELS or n_values[finest] == n:
        return
    if n > _MOST_ROWS:  # a slice by value keeps copies together
        levels = np.unique(some[finest])
        reach = max(len(levels) * _MOST_ROWS // (2 * n), _FEW_LEVELS // 2)
        low, high = levels[len(levels) // 2 - reach :][: 2 * reach][[0, -1]]
        values = values[:, np.flatnonzero((low <= values[finest]) & (values[finest] <= high))[: 16 * _MOST_ROWS]]
    fine, others = values[finest], np.delete(values, finest, axis=0)
    others = np.unique(np.ascontiguousarray(others.T + 0.0).view(f"V{8 * len(others)}").ravel(), return_inverse=True)[1]
    levels, level = np.unique(fine, return_inverse=True)
    rows, copies = np.unique(others * len(levels) + level, return_counts=True)
    n_repeated, n_extra = np.sum(copies > 1), len(fine) - len(rows)
    if n_repeated >= 4 + 3 * _repeats_by_chance(rows, levels, others) and n_extra > _HARMFUL_COPIES * len(fine):
        caution(
            f"about {n_extra / len(fine):.0%} of the rows repeat an earlier row, which the ties in "
            f"{columns.places[finest]} do not explain. Repeats look like an effect, so true nulls are rejected far too "
            "often. If they come from a join or from resampling, drop them first, as with drop_duplicates()."
        )


def _repeats_by_chance(rows: np.ndarray, levels: np.ndarray, others: np.ndarray) -> float:
    """About how many of the distinct `rows` would repeat, if rows were independent.

    A row is its code in the other columns times len(levels), plus its level in the finest one.
    """
    level, gaps = rows % len(levels), np.diff(levels)
    is_one_step = np.append(gaps < 1.5 * gaps.min(), False)
    if is_one_step.mean() > 0.4 and len(rows) < 1.2 * len(levels):  # the others are a function of a grid's values
        return np.inf
    # However the columns depend on each other, rows miss each other by one step of a grid as often as they meet.
    near_misses = np.sum((np.diff(rows) == 1) & is_one_step[level[:-1]])
    sizes, per_level = np.bincount(others), np.bincount(level)
    agreement = np.sum(sizes * (sizes - 1.0)) / (len(others) * (len(others) - 1.0))
    return near_misses + np.sum(per_level * (per_level - 1.0)) / 2 * agreement / max(1 - agreement, 1e-9)
