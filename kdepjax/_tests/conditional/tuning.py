"""The tuned values of the default conditional test."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Tuning(NamedTuple):
    """They were set by the benchmarks conditional, conditional-large, linear-graphs and design-level."""

    # The prior weights of a column's level, spread, skew and tails.
    orders: np.ndarray = np.array([1.0, 0.6, 0.06, 0.04])
    common_classes: np.ndarray = np.array([1.0, 0.6, 0.4, 0.3])  # those of a label's four commonest classes
    rarer_classes: np.ndarray = np.full(4, 0.2)  # and of its next four
    pairs_weight: float = 0.2  # of all products of a wider variable's columns together
    unweighted: float = 0.8  # the share of the level for products as they are,
    odd: float = 0.15  # for products times an odd function of a column of z,
    even: float = 0.05  # and times an even one
    contrasts_weight: float = 0.8  # that of principal components, where single features together have 1
    all_columns_weight: float = 0.4
    scores_slopes: float = 0.2  # a factor for the slopes between scores, since the partly linear model has its own
    trace_left: float = 1e-3  # of a feature's variance. If z leaves less, the rest may be the regression's error
    little_left: float = 0.1  # if z leaves more, the other side's errors cannot pass for an effect
    few_rows_in_doubt: int = 15  # a test on fewer has little power, however strong the effect
    predicted: float = 0.5  # of a class's variance, by cross-validation. Below this z does not determine it
    most_inflation: int = 10  # of a row's variance, for its leverage
    bands: tuple[int, ...] = (4, 6, 12)  # how many cosines on [−4, 4] share a penalty, from the slowest up
    joint_bandwidths: tuple[float, ...] = (1.0, 0.4)  # times the root of z's number of columns
    tree_depth: int = 3
    undersmoothing: float = 3.0  # bias breaks the level and variance does not, so the last fit is made rougher
    close_fit: float = 0.3  # the typical residual over the typical deviation, so that R² is above 0.9
    least_noise_in_steps: float = 0.55  # rounding leaves 0.29 of a step, and this much noise blurs its sawtooth
    rows_per_line: int = 20  # the fit's own degrees of freedom are not counted, so they must be few
    rows_per_term: int = 3  # in a cell, for it to get another slope
    rows_per_step: int = 10  # on either side, or steps would single out rare events
    about_normal: float = 0.96  # a column's correlation with its scores

    # The partly linear model. These were set by the benchmarks small-power and small-level.
    linear_share: float = 0.75  # its share of the level if z acts linearly
    curved_rows: tuple[int, int] = (100, 500)  # and if not, it falls between so many rows
    curved_shares: tuple[float, float] = (0.6, 0.2)
    heavy_kurtosis: float = 15  # exponential noise has 9. Beyond this, the share is the least of those
    slack: float = 4  # times the mean leverage: by how much the tests of features fall short of their level
    slopes_slack: float = 1.1  # and the slopes' tests, which take the larger of two variances, of theirs
    plain_and_pulled: tuple[float, float] = (0.65, 0.35)  # of that, for an outcome as it is and with outliers pulled in
    pulled_in_at: float = 1.2  # mean absolute residuals
    two_valued_outcome: float = 0.1  # its weight, where another has 1. Few events make a poor outcome
    # The log-likelihood that each kind of feature must gain, and whether there is one to try for each column of z.
    costs: Mapping[str, tuple[float, bool]] = {
        "line": (1, True),
        "slow": (0, True),
        "fast": (0.5, True),
        "products": (0.3, False),
        "bent products": (1.5, False),
        "joint": (0, False),
        "index": (0, False),
        "fast index": (1.5, False),
        "step": (2.5, True),
        "branch": (2, True),
        "leaf": (4.5, True),
    }
    rare_kurtosis: float = 8  # that of a flag on a tenth of the rows
    clear_curve: float = 1  # a gain beyond its cost that chance gives about one table in ten
    overwhelming: float = 20  # a gain beyond its cost with which a group need not wait for better ones
    cells_cost: float = 1.5  # the gain that a cell for each distinct row of labels must show,
    cheap_cells: float = 0.05  # unless those take up less than this share of the rows


TUNED = Tuning()
