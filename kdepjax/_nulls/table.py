"""The null distributions of HSIC, and what each allows."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from kdepjax._gram.centred import FEWEST_ROWS
from kdepjax._gram.factors import DENSE_ROWS
from kdepjax._inputs.options import as_count, as_key, check_choice
from kdepjax._nulls.asymptotic import gamma_null, saddlepoint_null, spectral_null
from kdepjax._nulls.joining import join_by_largest, join_by_smallest_pvalue
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.resampling import bootstrap_null, permutation_draws, permutation_null
from kdepjax._nulls.series import shift_null, wild_null

NullName = Literal["permutation", "bootstrap", "gamma", "spectral", "saddlepoint"]
SeriesNullName = Literal["shift", "wild"]

_MOST_WEIGHTS = 2**28


class Null(NamedTuple):
    run: Callable[[Problem, Any, int], Verdict]
    draws: bool = False  # needs a key
    takes_groups: bool = False
    fewest_rows: int = 2
    dense: bool = False
    for_series: bool = False  # and so not for two samples


NULLS = {
    "permutation": Null(permutation_null, draws=True, takes_groups=True),
    "bootstrap": Null(bootstrap_null, draws=True),
    "gamma": Null(gamma_null, fewest_rows=6),
    "spectral": Null(spectral_null, draws=True, dense=True),
    "saddlepoint": Null(saddlepoint_null, dense=True),
    "shift": Null(shift_null, for_series=True),
    "wild": Null(wild_null, draws=True, fewest_rows=8, for_series=True),
}


class Calibration(NamedTuple):
    """A test's static options."""

    null: str
    estimator: Any
    n_resamples: int
    aggregate: str | None = None  # how a list of kernels is joined

    @classmethod
    def checked(
        cls, null: str, estimator: str, n_resamples: int, has_groups: bool, paired: bool = False
    ) -> "Calibration":
        check_choice("estimator", estimator, FEWEST_ROWS)
        check_choice("null", null, [name for name, row in NULLS.items() if paired or not row.for_series])
        if has_groups and not NULLS[null].takes_groups:
            raise ValueError(f"groups= restricts permutations, so it needs null='permutation', not {null!r}")
        n_resamples = as_count("n_resamples", n_resamples)
        return cls(null, estimator, n_resamples if NULLS[null].draws else 0)

    def joining(self, aggregate: str, has_lists: bool) -> "Calibration":
        check_choice("aggregate", aggregate, ("min_p", "max"))
        if has_lists and self.null != "permutation":
            raise ValueError(f"a list of kernels is joined under shared permutations, not under null={self.null!r}")
        return self._replace(aggregate=aggregate) if has_lists else self

    def key(self, key: Any) -> Any:
        key = as_key(key, f"null={self.null!r}" if NULLS[self.null].draws else None)
        return key if NULLS[self.null].draws else None

    def check_rows(self, n: int, is_low_rank: bool) -> None:
        null = NULLS[self.null]
        if n < null.fewest_rows:
            raise ValueError(f"null={self.null!r} needs at least {null.fewest_rows} rows, got {n}")
        if null.dense and n > DENSE_ROWS and not is_low_rank:
            raise ValueError(
                f"null={self.null!r} factorises n × n matrices, up to a limit of {DENSE_ROWS} rows; got {n}. "
                "Pass rank= and a key, or take the 'permutation' or 'gamma' null."
            )
        if self.null == "wild" and n * self.n_resamples > _MOST_WEIGHTS:
            raise ValueError(
                f"null='wild' holds n × n_resamples weights, even with rank=, up to a limit of {_MOST_WEIGHTS:,}; "
                f"got {n} × {self.n_resamples}. Lower n_resamples, or take null='shift'."
            )

    def sweeps(self, has_groups: bool) -> float:
        """Roughly, the test's time over its measure's."""
        return self.n_resamples / 2 if has_groups or self.null == "bootstrap" else 12 if self.null == "wild" else 4

    def run(self, problem: Problem, key: Any) -> Verdict:
        if self.aggregate:
            join = join_by_largest if self.aggregate == "max" else join_by_smallest_pvalue
            return join(permutation_draws(problem, key, self.n_resamples))
        return NULLS[self.null].run(problem, key, self.n_resamples)

    def describe(self, statistic: str) -> str:
        return f"{statistic} test, {self.estimator} estimator, {self.null} null" + (
            f", kernels joined by {self.aggregate}" if self.aggregate else ""
        )
