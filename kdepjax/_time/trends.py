"""Whether a series follows a line or a curve, or wanders as a random walk does."""

from typing import Any, NamedTuple

import numpy as np

from kdepjax._numerics.host import library_of
from kdepjax._time.regression import polynomials, product
from kdepjax._time.tuning import TUNED

DEGREE = 4  # of a curved trend
_BLOCKS = 60  # noise hides a slow movement in single rows, so the means of at least so many stretches are judged


class Trend(NamedTuple):
    values: Any  # (k, n): the mean, the line or the curve
    degree: Any  # (k,): 0, 1 or DEGREE
    slack: Any  # (k,): of what it leaves

    @classmethod
    def of(cls, curve: Any, errors: Any, steps: np.ndarray) -> "Trend":
        """The simplest that will do, for series that are a fitted `curve` plus its `errors`."""
        xp, line = library_of(curve), polynomials(steps, 1).astype(curve.dtype)
        slopes = product(curve, line.T) / curve.shape[1]
        fits = xp.stack([product(slopes[:, :1], line[:1]), product(slopes, line), curve])
        left = _block_means(errors + curve - fits)
        variances, slacks, count = left.var(axis=2), _slack(left, curve.shape[1]), left.shape[2]
        # Memory leaves a slope so many independent blocks. A fit hides some of that memory.
        true = xp.clip(slacks[1:] - TUNED.slack_of_fit * np.array([[1], [DEGREE]], slacks.dtype), 1, count)
        n_effective = count * true / (2 * count - true)
        of_line, of_curve = n_effective * (variances[:2] - variances[1:]) / (variances[1:] + 1e-12)
        is_suspect = of_line > TUNED.line_score / 2
        has_line = (of_line > TUNED.line_score) | (is_suspect & (is_suspect.sum() > 1))
        chosen, places = xp.where(of_curve > TUNED.curve_score, 2, has_line * 1), np.arange(len(curve))
        return cls(fits[chosen, places], xp.asarray([0, 1, DEGREE])[chosen], slacks[chosen, places])

    def may_wander(self, n_others: Any = 0, caution: float = 1) -> Any:
        """Whether a random walk could leave this slack, after the trend and some other smooth regressors."""
        count = (1 + self.degree + n_others).astype(self.slack.dtype)
        quantile = 5 * count + 9 * count**0.5 + 2  # about that of 95%
        return self.slack < (caution * quantile).clip(max=_BLOCKS * 0.9)


def slack_of(columns: Any) -> Any:
    return _slack(_block_means(columns), columns.shape[-1])


def are_slow(slack: Any, sides: np.ndarray) -> tuple[Any, Any]:
    """For each column, whether it changes too slowly to be tested: at all, and beside a column of another side."""
    xp, slowest = library_of(slack), slack.argmin()
    with_slowest = xp.asarray(sides) == xp.asarray(sides)[slowest]
    other = xp.where(with_slowest, xp.min(xp.where(with_slowest, np.inf, slack)), slack[slowest])
    jointly = xp.maximum(slack, other) < TUNED.joint_slack
    return jointly | (slack < TUNED.lone_slack), jointly


def _block_means(columns: Any) -> Any:
    n = columns.shape[-1]
    size = max(n // _BLOCKS, 1)
    return columns[..., n % size :].reshape(*columns.shape[:-1], n // size, size).mean(axis=-1)


def _slack(means: Any, n: int) -> Any:
    """Means of a walk's stretches take smaller steps than its rows do, which is undone."""
    xp, size = library_of(means), max(n // _BLOCKS, 1)
    steps, variances = xp.sum(xp.diff(means, axis=-1) ** 2, axis=-1), means.var(axis=-1)
    slack = steps / xp.maximum(2 * variances, 1e-12) * (3 * size**2 / (2 * size**2 + 1))
    return xp.where(variances > 1e-12, slack, means.shape[-1])
