"""What every null of HSIC is computed from, and the table of those nulls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, Estimator, inner, to_statistic
from kdepjax._gram.matrix import Gram
from kdepjax._gram.rotations import ONE_PAIR, KernelPairs
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.pvalues import Draws, rank_single
from kdepjax._nulls.scan import Scan
from kdepjax._numerics.arithmetic import epsilon_of, nan_unless


class Problem(NamedTuple):
    """Are the rows behind `x` independent of those behind `y`? Each is a stack, with one matrix per kernel."""

    x: Gram
    y: Gram
    estimator: Estimator = "biased"
    pairs: KernelPairs = ONE_PAIR
    join: Callable[[Draws], Verdict] = rank_single
    y_is_fixed: bool = False  # y marks the sample that each row came from
    scan: Scan | None = None

    def centred(self, prepare: Callable[[Gram], Gram] = lambda gram: gram.stored()) -> tuple[Centred, Centred]:
        return Centred.both(prepare(self.x), prepare(self.y), self.estimator)

    def single(self) -> tuple[Centred, Centred]:
        """The two matrices, for a null that takes one pair of kernels."""
        return Centred(self.x.select(0).stored(), self.estimator), Centred(self.y.select(0).stored(), self.estimator)

    def draws(self, a: Centred, b: Centred, varying_parts: Array, scanned: Any = None) -> Draws:
        a, b = a.select(self.pairs[0]), b.select(self.pairs[1])
        # Where all arrangements tie, the centred entries are rounding errors, and no statistic sets their scale. Then
        # each of the n² products is off by about rounding·rounding/ε, and their errors add up as a random walk does.
        noise = 2 * a.n * a.rounding * b.rounding / epsilon_of(a.unit)
        noise = nan_unless(jnp.isfinite(a.unit + b.unit), noise)
        return Draws(varying_parts, noise, partial(to_statistic, a, b), scanned=scanned)

    def about_the_measure(self, draws: Draws) -> Draws:
        """For a null that ranks another statistic: its values are reported shifted, so that the first is HSIC."""

        def to_statistics(values: Array) -> Array:
            a, b = self.centred()
            measure = inner(a.select(self.pairs[0]), b.select(self.pairs[1]))
            return measure + draws.to_statistics(values - draws.values[0])

        return draws._replace(to_statistics=to_statistics)


class Null(NamedTuple):
    """A way from a problem to a p-value, and what it allows."""

    run: Callable[[Problem, Any, Any, int], Verdict]  # of the problem, the design, the key and the number of resamples
    needs_key: bool = False
    takes_designs: bool = False
    takes_lists: bool = False  # of kernels
    is_for_series: bool = False  # and so not for two samples
    fewest_rows: int = 2
    sweeps: Callable[[int], float] = lambda n_resamples: 4  # roughly, the test's time over its measure's
    check_size: Callable[[int, int, bool], None] = lambda n, n_resamples, is_low_rank: None


NULLS: dict[str, Null] = {}


def null(name: str, **allows: Any) -> Callable[[Any], Any]:
    """Registers a function as the null that the HSIC, dCov, MMD and energy tests know by this name."""

    def register(run: Any) -> Any:
        NULLS[name] = Null(run, **allows)
        return run

    return register
