"""The tuned values for seasons and trends."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """They were set by the benchmarks time-level and time-power.

    A series' slack is n·(1 − ρ), with ρ the correlation of neighbours. That of a random walk is about 5 at any length.
    """

    fewest_rows: int = 20
    season_evidence: float = 6.5  # about −log p, for a season that the calendar suggests
    usual_seasons: tuple[float, ...] = (4, 5, 7, 12, 24, 48, 52, 168, 365.25 / 7, 365.25)
    usual_cost: float = 2.0  # the further evidence that one of those needs. Any other needs the log of their number
    fraction_cost: float = 4.0  # and this much more if it is no whole number of rows
    same_frequency: float = 0.08  # in cycles over the whole series: a peak so near an expected season is that season
    fewest_cycles: int = 4  # of a season that only the data suggests
    second_column: float = 0.6  # the weight of the column with the next best evidence
    most_harmonics: int = 32
    line_score: float = 9.0  # the t² of a slope; half of it is enough if two columns reach that
    curve_score: float = 18.0
    slack_of_fit: float = 5.0  # what each degree of a fitted trend adds to the slack of its errors
    lone_slack: float = 2.0  # a series with less wanders
    joint_slack: float = 7.0  # and so do two that each have less than this, since it takes two to mislead a test
    partner_slack: float = 16.0  # beside one that wanders, so does one with less than this
    seasonal_score: float = 2.5  # in standard errors: of a season in the spread, or in a column of few values
    least_spread: float = 0.25  # as a share of the mean spread
    unseen_share: float = 0.5  # of the freedom that a fit takes. The residuals' autocorrelations show the rest
    memory_score: float = 2.3  # of an autocorrelation, in standard errors


TUNED = Tuning()
