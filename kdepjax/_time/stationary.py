"""Makes series stationary: takes out their seasons and trends, and takes differences of those that wander."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kdepjax._numerics.host import library_of
from kdepjax._numerics.orders import unrelated_generator
from kdepjax._time.regression import Regression, polynomials, standard, tamed
from kdepjax._time.seasons import find_seasons, waves
from kdepjax._time.trends import DEGREE, Trend, are_slow, slack_of
from kdepjax._time.tuning import TUNED

_KNOTS = np.array([-9, -1.3, -0.6, 0, 0.6, 1.3])  # in standard deviations. The first gives the line
_FEW_CHANGES = 4
ROWS_PER_GIVEN = 4 * len(_KNOTS)


class Series(NamedTuple):
    """k columns in time order. A gap holds the value before it."""

    values: Any  # (k, n)
    steps: np.ndarray
    sides: np.ndarray  # (k,): columns with an equal number are never tested against each other
    are_numbers: np.ndarray  # (k,): the others count as evidence, and are left as they are
    given: Any  # (g, n): what these columns explain is no season and no trend
    present: np.ndarray | None = None
    are_dates: Any = False  # (k,): whether a part of the date, such as the month, sets the column


class Stationary(NamedTuple):
    """The flags have shape (k,)."""

    values: Any
    given: Any
    periods: Any  # (2,), in steps, and 1 for none
    spent: Any  # the share of the rows' freedom that the fit took
    deseasoned: Any
    detrended: Any
    differenced: Any
    logged: Any
    rescaled: Any
    is_clear: Any  # whether the column itself shows a season or a trend
    is_schedule: Any  # whether time alone sets it
    is_timetable: Any  # whether it is a schedule that repeats, such as the day of the week

    @property
    def changed(self) -> Any:
        return self.deseasoned | self.detrended | self.differenced


class _Fit(NamedTuple):
    trend: Trend
    season: Any
    explained: Any  # by what is given
    errors: Any
    seasonality: Any  # (k,): the F ratio of the season, as if the errors had no memory
    is_seasonal: Any


def stationary(series: Series, season: float | None, suggested: Sequence[float] = ()) -> Stationary:
    """`season` is the steps in one cycle, or None to look for it."""
    xp, (k, n) = library_of(series.values, series.given), series.values.shape
    raw = xp.asarray(series.values)
    tame, curves = tamed(raw), _curves(series.given)
    if season is None:
        periods = find_seasons(standard(tame), series.steps, suggested)
    else:
        periods = xp.asarray([season, 1], raw.dtype)
    blocks = [polynomials(series.steps, DEGREE).astype(raw.dtype), xp.vstack([waves(series.steps, p) for p in periods])]
    regression = Regression([*blocks, curves], series.present)

    levels = _fit(regression, standard(tame), series)
    is_schedule, is_timetable = _schedules(tame, levels, series)
    can_change = series.are_numbers & ~is_schedule & (tame.max(axis=1) > tame.min(axis=1))
    if len(tested := np.unique(series.sides[series.sides >= 0])) == 2 and season in (None, 1):
        # Whoever sets a schedule against a series asks about that series' season or trend.
        can_change &= ~xp.any(xp.all(is_schedule | (series.sides != tested[:, None]), axis=1))
    logged, levels = _in_logarithms(regression, tame, levels, series, can_change & (raw.min(axis=1) > 0))
    raw, tame = _logarithms(raw, logged), _logarithms(tame, logged)
    differenced = _wandering(standard(tame) - levels.season, levels.trend, series) & can_change

    values, given = xp.where(differenced[:, None], _differences(raw, series), raw), series.given
    if len(given):
        in_step = _logarithms(given, logged.any() & (given.min(axis=1) > 0))
        given = xp.where(differenced.any(), _differences(in_step, series._replace(present=None)), given)
        regression = Regression([*blocks, _curves(given)], series.present)
    tame = tamed(values)
    origin = tame.mean(axis=1, keepdims=True)
    unit = xp.maximum(xp.abs(tame - origin).max(axis=1, keepdims=True), 1e-30)
    fit = _fit(regression, (tame - origin) / unit, series)
    grid = grid_of(values) * ~differenced
    deseasoned = can_change & (periods[0] > 1) & (fit.is_seasonal | (grid == 0))
    detrended = can_change & (fit.trend.degree > 0)
    if len(given):  # slow given columns and a trend can stand in for each other, so it must show without them too
        detrended &= _fit(Regression([*blocks, curves[:0]], series.present), standard(tame), series).trend.degree > 0
    left = (values - origin) / unit - fit.explained - fit.season * deseasoned[:, None]
    left = left - xp.where(detrended[:, None], fit.trend.values, fit.trend.values.mean(axis=1, keepdims=True))
    # Values on a grid would still show what was subtracted from them, unless they are spread over their cells.
    noises = unrelated_generator().uniform(-0.5, 0.5, (2, k, n)).astype(raw.dtype)
    left, rescaled = _evened(
        regression, left + grid[:, None] / unit * noises[0], noises[1], series, detrended | differenced
    )

    spent = (regression.degrees[1] * deseasoned.any() + xp.max(fit.trend.degree * detrended).astype(raw.dtype)) / n
    spent *= TUNED.unseen_share
    changed = deseasoned | detrended | differenced
    values = xp.where(changed[:, None], unit * (fit.explained + left), series.values)
    flags = deseasoned, detrended, differenced, logged & changed, rescaled & changed
    is_clear = levels.is_seasonal | (levels.trend.degree > 0) | rescaled
    return Stationary(values, given, periods, spent, *flags, is_clear, is_schedule, is_timetable)


def _curves(given: Any) -> Any:
    """A broken line in each column."""
    if not len(given):
        return given
    bent = library_of(given).maximum(standard(tamed(given))[:, None], _KNOTS[:, None].astype(given.dtype))
    return standard(bent.reshape(-1, given.shape[1]))


def _fit(regression: Regression, columns: Any, series: Series) -> _Fit:
    xp, n = library_of(columns), columns.shape[1]
    curve, season, explained = regression.parts(columns)
    errors = held(columns - curve - season - explained, series.present)
    # A season may grow or fade.
    growth = season * polynomials(series.steps, 1)[1].astype(season.dtype)
    growth *= xp.sum(errors * growth, axis=1, keepdims=True) / (xp.sum(growth**2, axis=1, keepdims=True) + 1e-12)
    season, errors = season + growth, errors - growth
    degrees, n_free = xp.maximum(regression.degrees[1], 1), xp.maximum(n - sum(regression.degrees), 1)
    ratio = season.var(axis=1) / degrees / (errors.var(axis=1) / n_free + 1e-15)
    is_seasonal = xp.log(ratio + 1e-9) > TUNED.seasonal_score * xp.sqrt(2 / (degrees + 4) + 2 / n_free)
    return _Fit(Trend.of(curve, errors, series.steps), season, explained, errors, ratio, is_seasonal)


def _schedules(tame: Any, fit: _Fit, series: Series) -> tuple[Any, Any]:
    """The columns that time alone sets, such as t, a weekday or "after the launch"; and those of them that repeat."""
    xp = library_of(tame)
    left, n_changes = (fit.errors + fit.explained).var(axis=1), xp.sum(xp.diff(tame, axis=1) != 0, axis=1)
    is_seasonal = fit.season.var(axis=1) > 0.5
    is_steady = (n_changes <= _FEW_CHANGES) | (is_seasonal & (n_changes < 0.15 * tame.shape[1]))
    is_schedule = (n_changes > 0) & ((left < 1e-6) | (is_steady & (left < 0.3)))
    return is_schedule | series.are_dates, (is_schedule & is_seasonal) | series.are_dates


def _in_logarithms(regression: Regression, tame: Any, fit: _Fit, series: Series, may: Any) -> tuple[Any, _Fit]:
    """Whether a column's effects multiply, by Box and Cox's likelihood; and its fit on the scale that is chosen."""
    xp = library_of(tame)
    if xp is np and not may.any():
        return may, fit
    scaled = xp.where(may[:, None], tame / xp.maximum(tame.max(axis=1, keepdims=True), 1e-30), 1)
    logarithms = _logarithms(scaled, may)
    other = _fit(regression, standard(logarithms), series)

    def cost(values: Any, errors: Any) -> Any:
        noise = xp.minimum(errors.var(axis=1), xp.diff(errors, axis=1).var(axis=1))
        return xp.log(noise * values.var(axis=1) + 1e-30) / 2

    gain = cost(scaled, fit.errors) - cost(logarithms, other.errors) - logarithms.mean(axis=1)
    logged = may & (gain * tame.shape[1] > 4) & (grid_of(tame) == 0)

    def chosen(a: Any, b: Any) -> Any:
        if isinstance(a, tuple):
            return type(a)(*map(chosen, a, b))
        return xp.where(logged.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return logged, chosen(other, fit)


def _logarithms(columns: Any, chosen: Any) -> Any:
    xp = library_of(columns, chosen)
    return xp.where(chosen[:, None], xp.log(xp.maximum(columns, 1e-30)), columns)


def _wandering(levels: Any, trend: Trend, series: Series) -> Any:
    """The columns to take differences of. Those that wander together get them together, to keep their lags."""
    xp, slack = library_of(levels), slack_of(held(levels, series.present))
    is_slow, jointly = are_slow(slack, series.sides)
    if len(series.given):
        n_slow = xp.sum(slack_of(standard(series.given)) < 3 * TUNED.joint_slack)
        return xp.full(len(levels), xp.any(jointly & trend.may_wander(len(_KNOTS) // 2 * n_slow)))
    wanders = is_slow & trend.may_wander()
    return wanders | (wanders.any() & (slack < TUNED.partner_slack) & trend.may_wander(caution=1.6))


def _differences(columns: Any, series: Series) -> Any:
    """The first row has none, and gets a typical one."""
    xp = library_of(columns)
    steps = xp.diff(columns, axis=1)
    if series.present is None:
        lengths = np.diff(series.steps)
    else:
        lengths = np.diff(held(np.broadcast_to(series.steps, columns.shape), series.present), axis=1)
    lengths = np.maximum(lengths, 1).astype(columns.dtype)
    drift = steps.mean(axis=1, keepdims=True) / float(np.maximum(np.diff(series.steps), 1).mean())
    return drift + xp.pad((steps - drift * lengths) / lengths**0.5, ((0, 0), (1, 0)))


def grid_of(columns: Any) -> Any:
    """For each column that mostly repeats its values, the least distance between two of them; and otherwise 0."""
    xp = library_of(columns)
    gaps = xp.diff(xp.sort(columns, axis=1), axis=1)
    least = xp.min(xp.where(gaps > 0, gaps, gaps.max(axis=1, keepdims=True)), axis=1)
    return xp.where(xp.sum(gaps > 0, axis=1) < min(columns.shape[1] // 4, 32), least, 0)


def _evened(regression: Regression, left: Any, noise: Any, series: Series, has_trend: Any) -> tuple[Any, Any]:
    """What is left, with no season or trend in its size; and whether it had any. `noise` is uniform, of width 1."""
    xp, sizes = library_of(left), abs(tamed(left))
    typical = xp.maximum(sizes.mean(axis=1, keepdims=True), 1e-30)
    fit = _fit(regression, sizes / typical, series)
    grows, shrunk = has_trend & (fit.trend.degree > 0), fit.is_seasonal * (1 - 1 / xp.maximum(fit.seasonality, 1))
    of_trend = xp.maximum(xp.where(grows[:, None], fit.trend.values, 1), TUNED.least_spread / 2)
    of_season = 1 + shrunk[:, None] * fit.season
    # Where there is hardly any spread, as in sunshine at night, noise makes it up.
    lacking = xp.sqrt(1 - xp.clip(of_season / TUNED.least_spread, 0, 1) ** 2)
    evened = left / of_trend / xp.maximum(of_season, TUNED.least_spread) + lacking * 4 * typical * noise
    return evened, grows | fit.is_seasonal


def held(columns: Any, present: np.ndarray | None) -> Any:
    """With the last value before each gap in its place, or else the first value."""
    if present is None:
        return columns
    last = np.maximum.accumulate(np.where(present, np.arange(present.shape[1]), 0), axis=1)
    return np.take_along_axis(columns, np.maximum(last, present.argmax(axis=1)[:, None]), axis=1)
