"""The tuned values of the methods for series."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """They were set by the benchmarks design-level and series, for a level of 0.06, and the last two by checks."""

    fewest_stretches: int = 8  # four against four can give p = 0.03
    lags_per_root: int = 5  # times √n: the lags that a variance sums over
    fewest_means: int = 50  # an autocorrelation is estimated from at least so many
    forgotten: float = 0.03  # from the first autocorrelation below this on, the rest is mostly noise
    remembered: float = 0.2  # the autocorrelation down to which a lag lies inside a series' memory
    memories_per_stretch: float = 4.0  # the length of a permuted stretch
    ramp: float = 0.8  # that of its faded ends, in memories
    alike_lengths: float = 1.25  # samples whose lengths differ by a larger factor get signs
    memories_per_sign: int = 20  # the products across the ends are then a fortieth of the variance
    harmful_ratio: float = 1.4  # of a long mean's variance, from which a warning is due
    false_warnings: float = 3e-4  # for each way of looking


TUNED = Tuning()
