"""Rows as a series: in time order, judged for their memory, and freed of seasons and trends."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from kdepjax._display import listed
from kdepjax._inputs.calendar import Calendar, first_times, moments_of, times_in
from kdepjax._inputs.cautions import caution
from kdepjax._inputs.columns import Columns
from kdepjax._inputs.gaps import GapsOf
from kdepjax._inputs.options import as_static_number
from kdepjax._inputs.rows import Rows, read_rows
from kdepjax._inputs.sampling import Keywords
from kdepjax._inputs.types import NanPolicy
from kdepjax._inputs.variable import Role, Variable, working_dtype
from kdepjax._numerics.host import library_of
from kdepjax._time.correlations import have_memory
from kdepjax._time.stationary import ROWS_PER_GIVEN, Series, Stationary, held, stationary
from kdepjax._time.tuning import TUNED

_MOST_JUDGED = 32  # columns of a sample
_MOST_NAMED = 4
_SHORT_TURN = 4  # rows of the smallest sample for each change of sample


class InTime(NamedTuple):
    """`keywords.series` is now True or False. `removed` says in words what was taken out of the rows."""

    rows: Rows
    keywords: Keywords
    removed: str = ""
    keeps_units: bool = True
    schedules: tuple[int, ...] = ()  # the columns that time alone sets, counted over all variables


def in_time(
    originals: Sequence[Variable], rows: Rows, keywords: Keywords, season: Any = None, by_column: bool = False
) -> InTime:
    """The `rows` that were read from some variables. If `by_column`, the first one's columns are tested in pairs."""
    settled = InTime(rows, keywords._replace(series=bool(keywords.series)))
    if not _may_be_series(originals, keywords):
        return settled
    calendar = Calendar.of((variable.index for variable in originals), rows.kept)
    if not (calendar.is_dated or keywords.series):
        return settled
    ordered, season = in_order(rows, calendar.order), as_season(season, len(rows.kept))
    if len(rows.kept) < TUNED.fewest_rows or (keywords.series and keywords.spent is not None):
        return settled._replace(rows=ordered) if keywords.series else settled
    calendar = calendar if season in (None, 1) else calendar.counting_rows()
    series, places = _as_series(ordered.variables, calendar.steps, by_column)
    if isinstance(series.values, np.ndarray):
        series = series._replace(are_dates=calendar.determines(series.values))
    found = stationary(series, season, list(calendar.seasons))
    if keywords.series is None and not _share_memory(series, found):
        return settled
    if keywords.spent is not None or any(variable.role is Role.LABELS for variable in rows.variables):
        return InTime(ordered, keywords._replace(series=True))
    variables = _with_values(ordered.variables, series, found, places)
    keywords = keywords._replace(series=True, spent=found.spent)
    if not isinstance(found.values, np.ndarray):
        return InTime(ordered._replace(variables=variables), keywords, "any season or trend that was found")
    names = [_name(ordered.variables[at], column, by_column) for at, column in places[: len(series.values)]]
    keeps_units = not (found.logged | found.rescaled).any()
    schedules = tuple(np.flatnonzero(found.is_schedule & (series.sides >= 0)).tolist())
    removed = _in_words(found, names, calendar)
    return InTime(ordered._replace(variables=variables), keywords, removed, keeps_units, schedules)


def samples_in_time(originals: Sequence[Variable], each: list[Rows], keywords: Keywords) -> tuple[list[Rows], Keywords]:
    """Samples keep their seasons and trends, in which they may well differ."""
    if not _may_be_series(originals, keywords):
        return each, keywords._replace(series=bool(keywords.series))
    calendars = [Calendar.of([original.index], rows.kept) for original, rows in zip(originals, each, strict=True)]
    ordered = [in_order(rows, calendar.order) for rows, calendar in zip(each, calendars, strict=True)]
    if keywords.series:
        return ordered, keywords
    dated = [(rows, calendar) for rows, calendar in zip(ordered, calendars, strict=True) if calendar.is_dated]
    is_series = any(_has_memory(rows.variables[0], calendar) for rows, calendar in dated)
    if is_series and len(dated) == len(each):  # samples that often take turns share all that changes slowly
        moments = np.concatenate(
            [moments_of(times_in(v.index))[rows.kept] for v, rows in zip(originals, each, strict=True)]
        )
        turns = np.repeat(np.arange(len(each)), [len(rows.kept) for rows in each])[np.argsort(moments, kind="stable")]
        are_side_by_side = 4 * len(np.unique(moments)) < 3 * len(moments) < 4 * len(each) * len(np.unique(moments))
        is_series = are_side_by_side or int(np.count_nonzero(np.diff(turns))) * _SHORT_TURN < min(map(len, originals))
    return ordered if is_series else each, keywords._replace(series=is_series)


def read_lagged(variables: list[Variable], nan_policy: NanPolicy, season: Any) -> InTime:
    """For a method that pairs rows at lags. Gaps stay, and the first two variables are the ones to test."""
    rows = read_rows(variables, 1, nan_policy, keeps_gaps=True, in_time=True)
    times = first_times(variable.index for variable in variables)
    if times is not None and 2 * times.nunique() <= len(times):
        caution(
            f"the {len(times):,} rows have only {times.nunique():,} dates, and a lag counts rows. If they hold several "
            "series, pass one at a time. If they hold events, sum or average those of each date."
        )
    return in_time(variables, rows, Keywords(series=True), season)


def as_season(season: Any, n: int) -> float | None:
    if season is None:
        return None
    if isinstance(season, bool | str):
        raise TypeError(f"season is the number of rows in one cycle, 1 for none, or None to find it; got {season!r}")
    if not ((season := as_static_number("season", season)) == 1 or 2 <= season <= n / 2):
        raise ValueError(f"season must be 1, for none, or from 2 to half of the {n} rows; got {season:g}")
    return season


def in_order(rows: Rows, order: np.ndarray) -> Rows:
    if np.all(order[1:] > order[:-1]):
        return rows
    blocks = [[block.select(order) for block in variable.blocks] for variable in rows.variables]
    variables = [replace(v, blocks=own, index=None, blank=None) for v, own in zip(rows.variables, blocks, strict=True)]
    return Rows(variables, rows.kept[order], rows.mask)


def _may_be_series(variables: Sequence[Variable], keywords: Keywords) -> bool:
    if keywords.series is not None:
        return bool(keywords.series) and all(variable.checked is None for variable in variables)
    has_index = first_times(variable.index for variable in variables) is not None
    return has_index and not keywords.given() and all(variable.is_concrete for variable in variables)


def _as_series(variables: list[Variable], steps: np.ndarray, by_column: bool) -> tuple[Series, list[tuple[int, int]]]:
    """And for each of its columns, the given ones last, the variable and the column that it came from."""
    blocks = [block for variable in variables for block in variable.blocks]
    xp = library_of(*(block.values for block in blocks))
    dtype = np.float64 if xp is np else working_dtype(variables)
    values = xp.vstack([jax.lax.stop_gradient(b.values).T if xp is not np else b.values.T for b in blocks], dtype=dtype)
    places = [(at, column) for at, variable in enumerate(variables) for column in range(variable.width)]
    are_numbers = np.repeat([block.kind == "numbers" for block in blocks], [b.values.shape[1] for b in blocks])
    present = ~np.hstack(list(map(_gaps, variables))).T if xp is np else np.ones(values.shape, bool)
    if xp is np:
        values = held(np.where(present, values, 0), None if present.all() else present)
    owners = np.array([at for at, _ in places])
    is_given = np.array([variables[at].role is Role.GIVEN for at in owners])
    sides = np.where(is_given | ((owners > 1) & (not by_column)), -1, owners)
    if by_column and len(np.unique(sides[sides >= 0])) == 1:
        sides = np.where(sides < 0, -1, np.arange(len(sides)))
    is_given &= is_given.sum() * ROWS_PER_GIVEN <= len(steps)  # more are treated as the other columns are
    own, given = np.flatnonzero(~is_given), np.flatnonzero(is_given)
    series = Series(
        values[own], steps, sides[own], are_numbers[own], values[given], None if present[own].all() else present[own]
    )
    return series, [places[at] for at in (*own, *given)]


def _gaps(variable: Variable) -> np.ndarray:
    """Those too that were filled and marked."""
    gaps = variable.gaps() if variable.width else np.zeros((len(variable), 0), bool)
    for at, name in enumerate(variable.column_names or ()):
        if isinstance(name, GapsOf):
            gaps[:, name.column] |= variable.single_columns()[at].values[:, 0] > 0
    return gaps


def _share_memory(series: Series, found: Stationary) -> bool:
    """One side without memory makes permutations exact, and a timetable has too few different rotations."""
    values, sides = series.values, series.sides
    remembers = (have_memory(values) | found.is_clear) & ~found.is_timetable & (sides >= 0)
    return len(np.unique(sides[remembers])) > 1


def _has_memory(sample: Variable, calendar: Calendar) -> bool:
    few = sample.columns(range(0, sample.width, -(-sample.width // _MOST_JUDGED)))
    return len(few) >= TUNED.fewest_rows and bool(have_memory(_as_series([few], calendar.steps, False)[0].values).any())


def _with_values(
    variables: list[Variable], series: Series, found: Stationary, places: list[tuple[int, int]]
) -> list[Variable]:
    xp, on_host = library_of(found.values), isinstance(found.values, np.ndarray)
    if on_host and not found.changed.any():
        return variables
    values, columns = xp.vstack([found.values, found.given]), [variable.single_columns() for variable in variables]
    changed = xp.append(found.changed, xp.full(len(found.given), found.differenced.any()))
    dtype = working_dtype(variables)
    for row, (at, column) in enumerate(places):
        old = columns[at][column]
        if old.kind != "numbers" or (on_host and not changed[row]):
            continue
        new = values[row, :, None]
        if on_host:
            if series.present is not None and row < len(series.present):
                new = np.where(series.present[row, :, None], new, np.median(new[series.present[row]]))
            is_single = old.values.dtype.kind == "f" and old.values.dtype.itemsize < 8
            columns[at][column] = Columns(
                new.astype(np.float32 if is_single or dtype == "f4" else float), missing=old.gaps()
            )
        else:  # a gradient passes as if what is removed were fixed
            own = old.values.astype(dtype)
            columns[at][column] = Columns(xp.where(changed[row], own - jax.lax.stop_gradient(own) + new, own))
    return [replace(variable, blocks=own) for variable, own in zip(variables, columns, strict=True)]


def _name(variable: Variable, column: int, by_column: bool) -> str:
    if variable.width == 1 and not by_column:
        return variable.name
    return (
        repr(variable.names[column])
        if by_column and variable.column_names
        else f"{variable.name}[{variable.names[column]!r}]"
    )


def _in_words(found: Stationary, names: list[str], calendar: Calendar) -> str:
    kinds = {
        calendar.describe(found.periods) + " from {}": found.deseasoned,
        "the trend of {}": found.detrended & ~found.differenced,
        "the wandering of {}, by differences": found.differenced,
        "the changing spread of {}": found.rescaled,
        "all from the logarithm of {}": found.logged,
    }
    named = {words: [names[at] for at in np.flatnonzero(flags)] for words, flags in kinds.items() if flags.any()}
    return "; ".join(words.format(listed(own, _MOST_NAMED)) for words, own in named.items())
