"""The test of whether one series' past helps to predict another."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kdepjax._inputs.in_time import read_lagged
from kdepjax._inputs.options import as_count
from kdepjax._inputs.reading import read_conditional
from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax._inputs.variable import Variable, describe_shapes, read_variable
from kdepjax._series.events import with_rare_events
from kdepjax._tests.conditional.test import (
    FEWEST_ROWS,
    MOST_Z_COLUMNS,
    ConditionalResult,
    tested_given,
)


def granger_test(
    x: Data,
    y: Data,
    z: Data = None,
    *,
    key: Key,
    lags: int | Sequence[int] = 1,
    season: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> ConditionalResult:
    """Tests whether y[t] is independent of x[t − 1], …, x[t − lags], given the same lags of y and of z.

    It is `conditional_independence_test` with `series=True`, so it sees curves and changes of spread as well as slopes.
    Seasons and trends are removed first, and `slope` is that of what is left. With too few lags, x may stand in for
    y's own earlier past, and be found for that.

    Args:
        x, y, z: series of one length, of shape (n,) or (n, ...): in time order, or with dates as their pandas index.
        key: as in `conditional_independence_test`.
        lags: how many steps to look back, or a list of the steps, such as [1, 12].
        season: the rows in one cycle, or 1 for none. By default it is found, from the dates or from the data.
        nan_policy: "raise"; "omit" to leave out each time that needs a missing value; or "indicator".

    Notes:
        All three series lose their seasons alike, so a seasonal cause that acts through a strong curve can leave a
        false dependence. If x is a dozen events or fewer, the test also counts how often y is among its extremes after
        one. Prefer "omit" to "indicator", under which an outage that both series share is dependence.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 300))
        >>> y = np.roll(x, 1) ** 2 + noise
        >>> print(kd.granger_test(x, y, key=0).pvalue < 0.001, kd.granger_test(y, x, key=0).pvalue < 0.05)
        True False
    """
    asked = np.ravel(lags).tolist() if isinstance(lags, Iterable) else range(1, as_count("lags", lags) + 1)
    if not (steps := sorted({as_count("lags", step) for step in asked})):
        raise ValueError("lags is an empty list")
    # The series are checked here, where a row still has the number that the user knows.
    series = [read_variable(name, values) for name, values in zip("xyz", (x, y, z), strict=True) if values is not None]
    series = [variable for variable in series if variable.width or variable.name != "z"]
    (series, *_), keywords, removed, keeps_units, _ = read_lagged(series, nan_policy, season)
    n, longest = len(series[0]), steps[-1]
    if n - longest < FEWEST_ROWS:
        raise ValueError(f"at least {FEWEST_ROWS} rows are needed after the first {longest}; {describe_shapes(series)}")
    if (width := len(steps) * sum(variable.width for variable in series[1:])) > MOST_Z_COLUMNS:
        raise ValueError(
            f"these lags make {width:,} columns to adjust for, and the limit is {MOST_Z_COLUMNS:,}. "
            "Pass fewer lags, or a list of those that matter, such as [1, 24, 168]."
        )

    def shifted(name: str, variables: list[Variable], steps: Iterable[int]) -> Variable:
        parts = [(variable, step) for variable in variables for step in steps]
        blocks = [block for variable, step in parts for block in variable.rows_between(longest - step, n - step).blocks]
        names = tuple(
            f"{variable.place(at).rstrip(',')} at lag {step}"
            for variable, step in parts
            for at in range(variable.width)
        )
        return replace(
            variables[0], name=name, shape=(n - longest, len(names)), blocks=blocks, column_names=names, index=None
        )

    past_of_x, given = shifted("x", series[:1], steps), shifted("z", series[1:], steps)
    present = series[1].rows_between(longest, n)
    keywords = keywords._replace(spent=0.0 if keywords.spent is None else keywords.spent)
    reading = read_conditional(past_of_x, present, given, minimum=FEWEST_ROWS, nan_policy=nan_policy, keywords=keywords)
    result = with_rare_events(tested_given(replace(reading, removed=removed, keeps_units=keeps_units), key), reading)
    back = ", ".join(map(str, steps)) if len(steps) < longest else f"1 to {longest}" if longest > 1 else "1"
    hypothesis = "y is independent of x's past, given its own" + " and z's" * (z is not None)
    return result._replace(
        method=f"Granger test at lag{'s' * (len(steps) > 1)} {back}, with an approximate p-value",
        null_hypothesis=hypothesis,
    )
