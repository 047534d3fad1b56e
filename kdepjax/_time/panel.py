"""Rows as a panel: several units, such as shops, each with a series of its own.

`Panel.of` finds the units and orders the rows by them. Its other methods tell what kind a column is: a *trait*, which
is constant within each unit; a series that the units share; a treatment; or time itself. They take columns of shape
(k, n) in the panel's order. `within.py` then removes the fixed effects.

A `Calendar` holds the rows' times. Its `order` sorts the rows by time. In that order, its `dates` number the distinct
times from 0, and its `steps` measure time in typical intervals between dates. It is *regular* if most successive rows
are one step apart. The rules below are heuristics, and the thresholds in `TUNED` stand in `tuning.py`.
"""

from typing import NamedTuple

import numpy as np

from kdepjax._inputs.index import units_in
from kdepjax._inputs.rows import Rows
from kdepjax._inputs.variable import Variable, read_variable
from kdepjax._numerics.host import library_of
from kdepjax._time.calendar import Calendar
from kdepjax._time.regression import AnyArray, SameArray, class_means, less_means, standard
from kdepjax._time.tuning import TUNED


class Panel(NamedTuple):
    """The layout of a panel. Its rows stand one unit after another, each in time order."""

    order: np.ndarray  # for each row, its position before the rows were put in this order
    units: np.ndarray  # numbered from 0
    dates: np.ndarray  # numbered from 0. Without dates, they are the rows' places in their units
    calendar: Calendar  # with one row for each date
    is_guessed: bool  # whether the units were only inferred from dates that repeat

    @classmethod
    def of(cls, rows: Rows, calendar: Calendar, labels: Variable | None = None) -> "Panel | None":
        """The rows' panel, or None if they are none.

        The units are the `labels`, or else the other levels of a dated index, or else guessed from dates that repeat.
        `rows.index` is the user's whole pandas index or None, and `rows.kept` are the rows' positions in it.
        """
        if is_of_index := labels is None and (levels := units_in(rows.index)) is not None:
            labels = read_variable("the index", levels).take(rows.kept)
        units = _guessed_units(calendar) if labels is None else unit_numbers(labels)[calendar.order]
        if units is None or not units.any():  # there are no units, or just one
            return None
        # Units that the user gave for rows without an index are accepted, however small they are.
        if (labels is None or rows.index is not None) and _are_single(units):
            return None
        if is_of_index and calendar.is_regular and np.diff(calendar.dates).all():
            return None  # no date repeats, so the units take turns in one series, as the months do
        by_unit = np.argsort(units, kind="stable")
        if calendar.is_dated:
            dates, of_dates = calendar.dates[by_unit], calendar.of_dates()
        else:
            dates = _places_within(units[by_unit])
            of_dates = Calendar.of_steps(np.arange(dates.max() + 1))
        return cls(calendar.order[by_unit], units[by_unit], dates, of_dates, is_guessed=labels is None)

    @property
    def sizes(self) -> np.ndarray:
        """The number of rows in each unit."""
        return np.bincount(self.units)

    @property
    def places(self) -> np.ndarray:
        """Each row's place in its unit, from 0."""
        return _places_within(self.units)

    def are_traits(self, columns: SameArray) -> SameArray:
        """For each column, whether it has one value in each unit."""
        first_of_unit = np.arange(len(self.units)) - self.places
        return library_of(columns).all(columns == columns[:, first_of_unit], axis=1)

    def are_shared(self, columns: SameArray, present: np.ndarray | None = None) -> SameArray:
        """For each column, whether it has one value on each date. `present`, (k, n), is false at missing values."""
        xp, centred = library_of(columns), columns - columns[:, :1]
        deviations = xp.abs(less_means(centred, self.dates, present)) * (1 if present is None else present)
        return deviations.max(axis=1) <= 1e-5 * xp.abs(centred).max(axis=1)

    def changes(self, columns: AnyArray) -> AnyArray:
        """For each column and each row but the first, whether it differs from the row before it in the same unit."""
        return (columns[:, 1:] != columns[:, :-1]) & (self.places[1:] > 0)

    def change_seldom(self, columns: AnyArray) -> AnyArray:
        """For each column, whether it changes about once in a unit at most, as a treatment does."""
        n_changes = self.changes(columns).sum(axis=1)
        return n_changes <= min(TUNED.changes_per_unit * len(self.sizes), len(self.units) / 4)

    def are_set_by_time(self, columns: np.ndarray) -> np.ndarray:
        """For each column, whether it is a part of the date, or rises with time as an age does."""
        # A timetable is shared by the units, and is a function of the hour, weekday, day of the month or month.
        is_timetable = self.are_shared(columns) & self.calendar.determines(class_means(columns, self.dates))
        # With the units' means removed and variances of 1, `others @ time` is n times a correlation with time.
        within = standard(less_means(np.vstack([self.calendar.steps[self.dates], columns]), self.units))
        time, others = within[0], within[1:]
        is_linear_in_time = np.abs(others @ time) > 0.9999 * len(self.units)
        # Any two rows lie on a line, so only longer units can tell.
        return is_timetable | (is_linear_in_time & (self.sizes.max() > 2))


def unit_numbers(labels: Variable) -> np.ndarray:
    """The number of each row's unit. It comes from the labels' codes, so the order of the rows does not matter."""
    if not labels.is_concrete:
        raise TypeError(f"{labels.name} must be concrete, since they decide which rows a lag pairs: close over them")
    columns = [np.unique(column.values[:, 0], return_inverse=True)[1] for column in labels.single_columns()]
    return columns[0] if len(columns) == 1 else np.unique(np.array(columns), axis=1, return_inverse=True)[1].ravel()


def _are_single(units: np.ndarray) -> bool:
    """Whether most rows are the only ones of their unit, as if the index held an identifier and a date."""
    return bool(2 * np.sum(np.bincount(units) == 1) > len(units))


def _places_within(classes: np.ndarray) -> np.ndarray:
    """Each row's place in its class, for sorted classes."""
    return np.arange(len(classes)) - np.searchsorted(classes, classes)


def _guessed_units(calendar: Calendar) -> np.ndarray | None:
    """The units of the rows in time order, if many dates repeat and show a pattern; and otherwise None."""
    dates = calendar.dates
    counts = np.bincount(dates)
    # There must be enough dates, and on average at least 4/3 rows on each.
    if len(counts) < TUNED.fewest_dates or 4 * len(counts) > 3 * len(dates):
        return None
    # Series may stand one after another. Time then turns back where each begins.
    moves = np.diff(dates[np.argsort(calendar.order)])
    turns_back = moves * np.sign(np.median(moves)) <= 0
    if TUNED.fewest_dates * (1 + turns_back.sum()) <= len(dates):
        return np.append(0, np.cumsum(turns_back))[calendar.order]
    # Or else most dates have equally many rows, which are taken to come in the same order of units.
    is_balanced = 2 * np.bincount(counts).max() > len(counts)
    return _places_within(dates) if is_balanced else None
