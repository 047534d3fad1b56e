"""The effect of a change at a known date: groups such as "before" and "after" that follow each other in time.

A plain comparison of such groups takes any trend for an effect. `Interruption.of` picks one of two models instead.

An *interrupted time series* (`_OneSeries`), after Box and Tiao (1975), is

    y = constant + line + season + step + given regressors + autocorrelated errors.

`arma.regress` fits it by generalised least squares, averaged over many ARMA models of the errors. The season is the
harmonics of up to two periods. The line is always there, since a trend that is too slight to be shown is still large
enough to pass for a step. If all the units of a panel change on one date, this is the model of the dates' effects.

A *difference in differences* (`Treatment`) serves where they change on different dates, or only some of them do:

    y = level of the unit + effect of the date + step + given regressors + errors.

Least squares would use the units that were treated early as controls for later ones, and an effect that grows could
then come out with the wrong sign. So the step is the imputation estimator of Borusyak, Jaravel and Spiess (2024): the
model is fitted to the untreated rows, and the step is the mean by which treated rows exceed its predictions. In a
balanced panel in which all treated units start on one date, the two agree.

Its variance is a sandwich, clustered by unit. In the spirit of Bell and McCaffrey (2002), each unit's term is corrected
for its leverage, and the degrees of freedom come from the design. We use one number for a unit's leverage, not a
matrix. Write a step's estimate as Σ aᵢyᵢ, and let eᵢ be the residuals of least squares. Unit u has nᵤ of the n rows,
and the share sᵤ of Σ aᵢ². Its leverage is taken as hᵤ = sᵤ + nᵤ/n, and

    variance = Σᵤ (Σ aᵢeᵢ over u's rows)² / (1 − hᵤ),    degrees of freedom = max(1, 1 / Σᵤ (sᵤ² / (1 − hᵤ))).

`Interruption.steps` estimates the steps of some outcomes, and `Interruption.change` tests a column for any change.
A *step* here is a group's difference in level from the `reference` group, except in `calendar.steps`, which are times.
Arrays of data have shape (columns, rows). `Estimates` holds each `estimate`, its standard `error` and its `degrees` of
freedom, and its `pvalue` is that of the two-sided t-test.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy

from kdepjax._display import listed
from kdepjax._inputs.rows import Rows
from kdepjax._time import arma
from kdepjax._time.arma import Estimates
from kdepjax._time.calendar import Calendar
from kdepjax._time.panel import Panel
from kdepjax._time.regression import class_means, less_means, less_two_way, polynomials, standard, winsorised
from kdepjax._time.seasons import find_seasons, waves
from kdepjax._time.stationary import FEW_CHANGES, SEASON, TREND
from kdepjax._time.tuning import TUNED
from kdepjax._time.within import DATES, LEVELS

_HARMONICS = 12  # of a season. The faster ones hardly touch a step
_MOST_CLASSES, _MOST_NAMED = 8, 4  # classes of a label that are tested, and columns that a message names
_UNKNOWN_ERROR = 1e3  # in ranges of the outcome. Beyond it a step is collinear with other regressors, and is NaN
_UNSEEN_ROWS = 2  # a group with one value only is given the variance of so many others, as in the rule of three
_LEAST_FREEDOM = 0.05  # of 1 − leverage. A single treated unit has none, and nothing then shows its noise


class Steps(NamedTuple):
    """For each outcome and group, the step from the reference group, which has NaN itself."""

    estimates: Estimates  # each of shape (outcomes, groups)
    residuals: np.ndarray  # (outcomes, rows)
    season: str  # in words, or empty


class Change(NamedTuple):
    """The clearest change in a column."""

    pvalue: float  # of any change
    kind: str  # "level", "spread" or "class"
    group: int  # that differs most clearly from the reference
    is_rise: bool
    main: Steps  # of a number's value, or of the indicator of the class that moved most
    row_of_class: int  # a row of that class, among the rows that were used; 0 for numbers


class Interruption(NamedTuple):
    """The groups of some dated rows, and the model that their steps are taken in."""

    groups: np.ndarray  # for each row, numbered from 0
    model: "_OneSeries | Treatment"
    earliest: int  # the first row's group, in time order

    @classmethod
    def of(cls, index: Any, kept: np.ndarray, groups: np.ndarray) -> "Interruption | None":
        """None unless the rows have dates, and their groups follow each other in time, if only within a unit.

        `kept` holds the rows' positions in the `index`. The group may change at most `FEW_CHANGES` times in one series.
        """
        if groups.max() > FEW_CHANGES or not (calendar := Calendar.of(index, kept)).is_dated:
            return None
        # `calendar.order` sorts the rows by time, and `calendar.dates` numbers their distinct dates from 0, in that
        # order. `panel.order` sorts them by unit and then by time, and `panel.units` is in that order. Units that were
        # only guessed from repeated dates are not used.
        in_order, places = groups[calendar.order], np.argsort(calendar.order)
        earliest = int(in_order[0])
        panel = Panel.of(Rows(variables=[], kept=kept, mask=None, index=index), calendar)
        units = panel.units[np.argsort(panel.order)] if panel and not panel.is_guessed else None

        # All rows change their group at the same few times: an interrupted time series.
        if 0 < np.count_nonzero(np.diff(in_order)) <= FEW_CHANGES and calendar.dates[-1] + 1 >= TUNED.fewest_dates:
            # A new point starts wherever the date or the group changes.
            starts = np.append(True, np.diff(calendar.dates) | np.diff(in_order)) != 0
            points = (np.cumsum(starts) - 1)[places]
            series = _OneSeries(points, in_order[starts], calendar.at(np.flatnonzero(starts)), units)
            return cls(groups, series, earliest)
        # Units switch, about once each, and not all together: a difference in differences.
        if panel and units is not None:
            by_unit = groups[None, panel.order]
            (is_switch,) = panel.changes(by_unit)
            if is_switch.any() and panel.change_seldom(by_unit)[0] and not panel.are_shared(by_unit * 1.0)[0]:
                treatment = Treatment.of(groups, panel)
                # If one unit changes between groups that others stay in, the groups are kinds of units.
                if len(np.unique(panel.units[1:][is_switch])) > 1 or treatment.has_one_unit:
                    return cls(groups, treatment, earliest)
        return None

    def removed(self, names: list[str], seasons: list[str]) -> str:
        """What the model removes, in words, from columns with these names and seasons."""
        all_names = listed(names, _MOST_NAMED)
        if isinstance(self.model, Treatment):
            return "; ".join(words.format(all_names) for words in (LEVELS, DATES))
        each = {own: [name for name, its in zip(names, seasons, strict=True) if its == own] for own in seasons if own}
        parts = [SEASON.format(listed(own, _MOST_NAMED), season=season) for season, own in each.items()]
        if self.model.units is not None:
            parts.append(LEVELS.format(all_names))
        return "; ".join([*parts, TREND.format(all_names)])

    def steps(self, outcomes: np.ndarray, rows: np.ndarray, reference: int, given: np.ndarray | None = None) -> Steps:
        """The steps of `outcomes`, (m, len(rows)), which were observed on the rows at the positions `rows`.

        `given` has regressors to adjust for, on all rows. A step that cannot be estimated is NaN.
        """
        counts = np.bincount(self.groups[rows], minlength=self.groups.max() + 1)
        others = np.setdiff1d(np.flatnonzero(counts), reference)
        found = Estimates(*np.full((3, len(outcomes), len(counts)), np.nan))
        if not (counts[reference] and len(others) and len(rows) >= TUNED.fewest_dates):
            return Steps(found, 0 * outcomes, "")
        given = outcomes[:0] if given is None else given[:, rows]
        shifted = outcomes - outcomes[:, :1]
        scales = np.maximum(np.abs(shifted).max(axis=1, keepdims=True), 1e-300)
        fit, residuals, season = self.model.estimates(shifted / scales, rows, others, given)

        # A discrete outcome may be fitted exactly by chance. So the error is at least what it would be if, in each of
        # the two groups, `_UNSEEN_ROWS` rows differed from the rest by the least gap between the outcome's values.
        spacings = np.diff(np.sort(shifted / scales), axis=1)
        least_spacing = spacings.min(axis=1, where=spacings > 0, initial=1, keepdims=True)
        least_error = least_spacing * np.hypot(1 / counts[others], 1 / counts[reference]) * _UNSEEN_ROWS**0.5
        error = np.where(fit.error < _UNKNOWN_ERROR, np.maximum(fit.error, least_error), np.nan)
        found.estimate[:, others] = np.where(np.isnan(error), np.nan, scales * fit.estimate)
        found.error[:, others] = scales * error
        found.degrees[:, others] = fit.degrees
        return Steps(found, scales * (residuals - residuals.mean(axis=1, keepdims=True)), season)

    def change(
        self, values: np.ndarray, rows: np.ndarray, is_label: bool, reference: int, given: np.ndarray | None = None
    ) -> Change:
        """Tests for a step in the level or the spread of numbers, or in the share of a class.

        A step in the spread is one in the absolute residuals of the level's model. The tests are joined by a weighted
        Bonferroni correction, over these kinds and over the groups.
        """
        _, first_rows, codes, counts = np.unique(values, return_index=True, return_inverse=True, return_counts=True)
        if is_label:
            # The commonest classes are tested. Of two, one tells all.
            classes = np.argsort(-counts, kind="stable")[: 1 if len(counts) == 2 else _MOST_CLASSES]
            tests = [self.steps((codes == own)[None] * 1.0, rows, reference, given) for own in classes]
            kinds, shares = ["class"] * len(classes), np.full(len(classes), 1 / len(classes))
        else:
            wide = values.astype(np.result_type(values, np.int64))  # as floats, large integers would lose differences
            numbers = (wide - wide.min()).astype(float)[None]
            clipped = winsorised(numbers)  # clips outliers, and may leave a nearly constant column constant
            tests = [self.steps(clipped if np.ptp(clipped) else numbers, rows, reference, given)]
            kinds, shares = ["level"], np.ones(1)
            if len(counts) > 2:  # two values can change only in their shares
                tests.append(self.steps(np.abs(tests[0].residuals), rows, reference, given))
                kinds, shares = ["level", "spread"], np.array([1 - TUNED.spread_share, TUNED.spread_share])

        pvalues = np.vstack([test.estimates.pvalue for test in tests]) / shares[:, None]  # (tests, groups)
        at, group = np.unravel_index(np.argmin(np.nan_to_num(pvalues, nan=np.inf)), pvalues.shape)
        n_compared = np.isfinite(pvalues[at]).sum()
        pvalue = np.minimum(pvalues[at, group] * n_compared, 1)
        is_rise = bool(tests[at].estimates.estimate[0, group] > 0)
        main, row = (tests[at], first_rows[classes[at]]) if is_label else (tests[0], 0)
        return Change(float(pvalue), kinds[at], int(group), is_rise, main, int(row))


class _OneSeries(NamedTuple):
    """An interrupted time series. The mean of the rows of one date and one group is a point of the series.

    References:
        Box and Tiao (1975). Intervention analysis with applications to economic and environmental problems. JASA 70.
    """

    points: np.ndarray  # for each row, the number of its point
    groups: np.ndarray  # for each point
    calendar: Calendar  # of the points
    units: np.ndarray | None  # for each row of a panel

    def estimates(
        self, outcomes: np.ndarray, rows: np.ndarray, others: np.ndarray, given: np.ndarray
    ) -> tuple[Estimates, np.ndarray, str]:
        """The steps of the `others` groups, (m, others); the residuals, (m, rows); and the season in words."""
        used, points = np.unique(self.points[rows], return_inverse=True)
        groups, calendar, m = self.groups[used], self.calendar.at(used), len(outcomes)
        if len(used) < TUNED.fewest_dates:
            return Estimates(*np.full((3, m, len(others)), np.nan)), outcomes, ""
        columns = np.vstack([outcomes, standard(given)])
        # `means` has a value for each point: its mean, or in a panel its effect in two-way fixed effects with the
        # units. `within` is what that leaves of each row.
        if self.units is None:
            within, means = less_means(columns, points), class_means(columns, points)
        else:
            within, means = less_two_way(columns, self.units[rows], points)
        outcome_means, given_means = means[:m], means[m:]

        periods = np.ones(2)  # a period of 1 means no season
        if len(used) >= TUNED.fewest_rows:
            without_steps = standard(winsorised(less_means(outcome_means, groups)))
            periods = find_seasons(without_steps, calendar.steps, suggested=[*calendar.seasons])
        seasons = [waves(calendar.steps, period, most_harmonics=_HARMONICS) for period in periods]
        indicators, line = groups == others[:, None], polynomials(calendar.steps, degree=1)[1:]
        design = np.vstack([indicators, line, *seasons, given_means])
        fit = arma.regress(outcome_means, design)
        residuals = within[:m] + (outcome_means - fit.estimate @ design)[:, points]
        steps = Estimates(*(own[:, : len(others)] for own in (fit.estimate, fit.error, fit.degrees)))
        return steps, residuals, calendar.describe(periods)


class Treatment(NamedTuple):
    """A difference in differences, by imputation from two-way fixed effects. Each array has an entry for each row.

    References:
        Borusyak, Jaravel and Spiess (2024). Revisiting event-study designs: robust and efficient estimation. Review of
        Economic Studies 91.

        Bell and McCaffrey (2002). Bias reduction in standard errors for linear regression with multi-stage samples.
        Survey Methodology 28.
    """

    groups: np.ndarray
    units: np.ndarray
    dates: np.ndarray
    durations: np.ndarray  # how many of its unit's rows have gone by since the unit last changed its group
    untreated: int  # the group on whose rows the effects of units and dates are fitted

    @classmethod
    def of(cls, groups: np.ndarray, panel: Panel) -> "Treatment":
        """The untreated group is the one that most of the switching units start in, if it can serve as a control."""
        in_order, rows = groups[panel.order], np.arange(len(groups))
        is_switch = np.append(False, panel.changes(in_order[None]))
        durations = rows - np.maximum.accumulate(rows * (is_switch | (panel.places == 0)))
        first_groups = in_order[(panel.places == 0) & np.isin(panel.units, panel.units[is_switch])]

        def merit(group: int) -> tuple[bool, int, int]:
            is_control = _can_be_imputed(in_order == group, panel.units, panel.dates).any()
            return bool(is_control), int(np.sum(first_groups == group)), int(np.sum(groups == group))

        back = np.argsort(panel.order)
        return cls(groups, panel.units[back], panel.dates[back], durations[back], max(np.unique(groups), key=merit))

    @property
    def has_one_unit(self) -> bool:
        """Whether only one unit is ever treated. Nothing then shows how much its step varies by chance."""
        return len(np.unique(self.units[self.groups != self.untreated])) == 1

    def estimates(
        self, outcomes: np.ndarray, rows: np.ndarray, others: np.ndarray, given: np.ndarray
    ) -> tuple[Estimates, np.ndarray, str]:
        """The steps of the `others` groups, the residuals, and no season, since the dates' effects hold that."""
        units, dates = (np.unique(own[rows], return_inverse=True)[1] for own in (self.units, self.dates))
        groups, given, sizes = self.groups[rows], standard(given), np.bincount(units)
        is_untreated = groups == self.untreated

        # Least squares gives the residuals and the slopes on the given columns. It lets the effect change with its
        # duration, or that change would count as noise.
        durations = self.durations[rows] * ~is_untreated
        growth = standard(np.array([durations, np.sqrt(durations)]))
        # The units' and dates' effects are removed from both outcomes and regressors (Frisch, Waugh and Lovell).
        within, _ = less_two_way(np.vstack([outcomes, given, groups == others[:, None], growth]), units, dates)
        of_outcomes, design = np.split(within, [len(outcomes)])
        to_slopes = np.linalg.pinv(design, rcond=1e-4)
        residuals = of_outcomes - of_outcomes @ to_slopes @ design

        # These are the weights a, of shape (others, rows). The last line takes the given columns' effects off.
        (reference,) = np.setdiff1d(groups, others)
        weights_for = partial(_imputation_weights, is_untreated, units, dates)
        influences = np.array([weights_for(groups == group) for group in others]) - weights_for(groups == reference)
        influences -= influences @ given.T @ to_slopes[:, : len(given)].T

        # A unit's leverage is its share of a step's variance, plus its share of the rows for the dates' effects.
        shares = class_means(influences**2, units) * sizes  # (others, units)
        shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
        freedom = np.where(shares.any(axis=1, keepdims=True), 1 - shares - sizes / len(rows), 0)
        freedom = np.where((freedom > _LEAST_FREEDOM) & (not self.has_one_unit), freedom, np.nan)
        unit_scores = np.array([class_means(own * residuals, units) * sizes for own in influences])
        errors = np.sum(unit_scores**2 / freedom[:, None], axis=2).T ** 0.5
        # These are Satterthwaite's degrees of freedom. Adding 0 gives them the errors' shape, and their NaNs.
        degrees = np.maximum(1 / np.sum(shares**2 / freedom, axis=1), 1) + 0 * errors
        return Estimates(outcomes @ influences.T, errors, degrees), residuals, ""


def _can_be_imputed(is_untreated: np.ndarray, units: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """Flags for the treated rows whose unit has untreated rows, and whose date has enough of them.

    Enough is `TUNED.fewest_units`, or half of the most that any such date has. One last control would make the whole
    estimate as noisy as it is itself.
    """
    is_candidate = ~is_untreated & np.isin(units, units[is_untreated])
    n_controls = np.bincount(dates, is_untreated)[dates]
    most = n_controls.max(where=is_candidate, initial=1)
    return is_candidate & (n_controls >= min(TUNED.fewest_units, most / 2))


def _imputation_weights(
    is_untreated: np.ndarray, units: np.ndarray, dates: np.ndarray, is_chosen: np.ndarray
) -> np.ndarray:
    """Each row's weight in the mean by which the chosen rows exceed the fit to the untreated ones, or else NaN.

    With Z for the indicators of units and dates, and w for equal weights on the chosen rows that can be imputed, the
    untreated rows get the shortest a for which Zᵀ(a + w) = 0.
    """
    if is_untreated[is_chosen].all():
        return np.zeros(len(units))
    counts = is_chosen & _can_be_imputed(is_untreated, units, dates)
    weights = counts / max(counts.sum(), 1)
    indicators = [scipy.sparse.csr_array((np.ones(len(own)), (own, np.arange(len(own))))) for own in (units, dates)]
    design = scipy.sparse.vstack(indicators, format="csr")
    design = design / np.maximum(scipy.sparse.linalg.norm(design, axis=1), 1)[:, None]  # so that it converges quickly
    on_untreated, totals = design.tocsc()[:, is_untreated], design @ weights
    weights[is_untreated] = -scipy.sparse.linalg.lsqr(on_untreated, totals, atol=1e-12, btol=1e-12, iter_lim=5000)[0]
    # The equations have no solution if the untreated rows do not link a chosen row's unit with its date.
    is_solved = np.linalg.norm(design @ weights) < 1e-6 * np.linalg.norm(totals)
    return weights if is_solved else np.full(len(units), np.nan)
