"""What a pandas index says about the times of the rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from kdepjax._time.tuning import TUNED

_DAY = 86_400
_CYCLES = {"hourly": _DAY / 24, "daily": _DAY, "weekly": 7 * _DAY, "yearly": 365.25 * _DAY}  # in seconds
_PARTS = "hour", "day_of_week", "day", "month"
_MOST_STEPS_PER_ROW = 8


class Calendar(NamedTuple):
    order: np.ndarray  # the rows' places, earliest first
    steps: np.ndarray  # in that order, the time of each in typical steps
    seasons: dict[float, str]  # the cycles that the calendar has, by their steps
    times: Any = None  # in that order, by the clock on the wall

    @classmethod
    def of(cls, indexes: Iterable[Any], kept: np.ndarray) -> "Calendar":
        """For the `kept` rows of variables that were observed together. Rows without dates are taken as they come."""
        times = first_times(indexes)
        places = np.arange(len(kept))
        if times is None or (times := times[kept]).nunique() < 2:
            return cls(places, kept.astype(float), {})
        is_reversed = times.is_monotonic_decreasing  # and so within a date too
        if _is_panel(times):
            return cls(places[:: -1 if is_reversed else 1], places.astype(float), {})
        order = places[::-1] if is_reversed else np.argsort(moments_of(times), kind="stable")
        return cls(order, *_steps(times := times[order].tz_localize(None)), times)

    @property
    def is_dated(self) -> bool:
        return self.times is not None

    def determines(self, columns: np.ndarray) -> np.ndarray:
        """For each column that varies, of shape (k, n), whether a part of the date such as the month sets it."""
        found = np.zeros(len(columns), bool)
        for part in _PARTS if self.is_dated else ():
            _, first, same = np.unique(getattr(self.times, part), return_index=True, return_inverse=True)
            found |= 3 * len(first) <= len(same) and np.all(columns == columns[:, first[same]], axis=1)
        return found & (np.ptp(columns, axis=1) > 0)

    @property
    def is_regular(self) -> bool:
        """Whether a step is a row, but for a few that are missing."""
        return bool(np.mean(np.abs(np.diff(self.steps) - 1) < 0.1) > 0.75)

    def counting_rows(self) -> "Calendar":
        """For a season that is given in rows."""
        return self if self.is_regular or not self.is_dated else self._replace(steps=np.arange(len(self.steps)) * 1.0)

    def describe(self, periods: Iterable[float]) -> str:
        """A short season holds all those that divide it."""
        found = [period for period in periods if period > 1]
        kept = [p for p in found if not any(p < q <= 2 * TUNED.most_harmonics and q % p == 0 for q in found)]
        return " and ".join(map(self._described, kept))

    def _described(self, period: float) -> str:
        name = next((name for known, name in self.seasons.items() if abs(known - period) < 1e-3), "")
        length = f" of {round(float(period), 1):g} {'rows' if self.is_regular else 'steps'}"
        return f"the {name} season" + length * self.is_regular if name else f"a season{length}"


def first_times(indexes: Iterable[Any]) -> Any:
    return next((times for times in map(times_in, indexes) if times is not None), None)


def times_in(index: Any) -> Any:
    """As a `DatetimeIndex`, or None if the index holds no times. A row that lacks its own gets that of a neighbour."""
    pandas = nw.dependencies.get_pandas()
    if index is None or isinstance(index, pandas.MultiIndex):
        return None
    if isinstance(index, pandas.PeriodIndex):
        times = index.to_timestamp()
    elif index.dtype.kind == "m":
        times = pandas.Timestamp(0) + pandas.TimedeltaIndex(index)
    elif index.dtype.kind == "M":
        times = pandas.DatetimeIndex(index)
    elif index.dtype == object and pandas.api.types.infer_dtype(index) in ("date", "datetime"):
        times = pandas.to_datetime(index, utc=True)
    else:
        return None
    return pandas.DatetimeIndex(times.to_series().ffill().bfill()) if times.hasnans else times


def moments_of(times: Any) -> np.ndarray:
    """In universal time, where no hour comes twice."""
    return (times.tz_convert(None) if times.tz else times).to_numpy()


def _is_panel(times: Any) -> bool:
    """Most dates then have the same number of rows, one for each unit."""
    counts = np.bincount(times.value_counts())
    return bool(counts.argmax() > 1 and 2 * counts.max() > counts.sum() >= 4)


def _steps(times: Any) -> tuple[np.ndarray, dict[float, str]]:
    """By the clock on the wall, which people's habits follow."""
    seconds = (times.values - times.values.min()) / np.timedelta64(1, "s")
    gaps, span = np.diff(np.unique(seconds)), np.ptp(np.quantile(seconds, [0.02, 0.98], method="nearest"))
    step = max(np.quantile(gaps, 0.5, method="lower") if len(gaps) else 1, span / _MOST_STEPS_PER_ROW / len(times))
    months, n_months = np.asarray(12 * times.year + times.month), round(step / 30.44 / _DAY)
    if abs(n_months * 30.44 - step / _DAY) < 3 and n_months and len(np.unique(months)) > len(gaps):
        return (months - months[0]) / n_months, {12 / n_months: "yearly"}
    if step == _DAY and times.day_of_week.max() < 5:
        days = times.values.astype("datetime64[D]")
        return np.busday_count(days[0], days).astype(float), {5: "weekly", 365.25 * 5 / 7: "yearly"}
    return seconds / step, {length / step: name for name, length in _CYCLES.items()}
