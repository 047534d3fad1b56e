"""The one path from data to the result of a kernel test. A test is its choice of kernels."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array

from kdepjax._gram.arguments import is_list, is_low_rank, resolve_kernels, warn_if_slow, with_rank
from kdepjax._gram.centred import FEWEST_ROWS, Estimator
from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import as_key, as_resamples, check_choice
from kdepjax._inputs.reading import Reading, read_for_test
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.sampling import Keywords, Sampling
from kdepjax._inputs.variable import Data
from kdepjax._measures.mmd import membership_gram, pool
from kdepjax._nulls.designs import Design
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import NULLS, Problem
from kdepjax._nulls.pvalues import join_by_largest, join_by_smallest_pvalue, rank_single
from kdepjax._nulls.result import INDEPENDENT, SAME_DISTRIBUTION, TestResult
from kdepjax._nulls.study import design_for
from kdepjax._numerics.devices import spread
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._features import kernels_in

_JOINS = {"min_p": join_by_smallest_pvalue, "max": join_by_largest}


class Choice(Pytree):
    """A test's kernels, for paired x and y or else for the pooled rows of some samples."""

    is_paired: bool
    is_free = False  # whether it promises no formula, so that a design may change the statistic
    joined = ""

    @abstractmethod
    def pose(
        self, samples: list[Sample], sampling: Sampling, key: Array
    ) -> tuple[Problem, Callable[[Verdict], dict[str, Any]]]:
        """The problem, and the function that gives the result's further attributes once it is solved."""

    @abstractmethod
    def describe(self, n: int) -> str: ...

    def run(self, reading: Reading, key: Any, null: str, n_resamples: int, mesh: Any) -> TestResult:
        sampling, allows = reading.sampling, NULLS[null]
        design = design_for(sampling, reading.samples, self.is_paired, self.is_free)
        leaves_out = allows.is_for_series or not sampling.is_plain  # resamples that are left out are NaN
        with jax.debug_nans(False) if leaves_out else nullcontext():
            result = spread(
                _run_test, mesh, self, reading.samples, sampling, design, key, null=null, n_resamples=n_resamples
            )
        if not self.is_paired and (sampling.clusters or sampling.weights is not None):
            sampling.warn_of_small_samples(reading.variables, design.is_exact)
        if sampling.clusters and not design.is_exact:
            sampling.warn_of_few_clusters()
        elif not sampling.is_plain:
            result._warn_if_out_of_reach(sampling, n_resamples)
        return result._of(reading, are_series=allows.is_for_series, takes_designs=True)


@core(static="null n_resamples")
def _run_test(
    choice: Choice, samples: list[Sample], sampling: Sampling, design: Design, key: Any, null: str, n_resamples: int
) -> TestResult:
    problem, report = choice.pose(samples, sampling, key)
    problem = problem._replace(x=problem.x._replace(scale=sampling.marked(problem.x.scale)))
    verdict = NULLS[null].run(problem, design, key, n_resamples)
    hypothesis = (INDEPENDENT if choice.is_paired else SAME_DISTRIBUTION) + " within each group" * bool(sampling.strata)
    method = f"{choice.describe(design.n)}, {design.words or f'{null} null'}{choice.joined}"
    result = TestResult(verdict, method=method, null_hypothesis=hypothesis, n_used=design.n)
    return result._replace(**report(verdict))


class Given(Choice):
    """The user's kernel or list of kernels: for x and for y, or for the pooled rows.

    The statistic is `factor` times HSIC or MMD². Of two lists every pair is tried, or if `zipped` each with its like.
    """

    _static = ("factor",)

    def __init__(
        self,
        name: str,
        kernels: list[Any],
        estimator: Estimator,
        aggregate: str,
        factor: float = 1.0,
        zipped: bool = False,
    ) -> None:
        check_choice("estimator", estimator, FEWEST_ROWS)
        check_choice("aggregate", aggregate, _JOINS)
        self.name, self.kernels, self.estimator, self.factor, self.zipped = name, kernels, estimator, factor, zipped
        self.is_paired, self.aggregate = len(kernels) == 2, aggregate if any(map(is_list, kernels)) else None
        self.joined = f", kernels joined by {aggregate}" if self.aggregate else ""

    def test(
        self,
        x: Data,
        y: Data,
        keywords: Keywords,
        key: Any,
        null: str,
        n_resamples: int,
        rank: Any,
        mesh: Any,
        nan_policy: Any,
    ) -> TestResult:
        """Checks a named test's arguments, and runs it."""
        check_choice("null", null, [name for name, own in NULLS.items() if self.is_paired or not own.is_for_series])
        given = keywords.given()
        if keywords.series and self.is_paired and null == "permutation":
            null = "shift"
        allows, n_resamples = NULLS[null], as_resamples(n_resamples)
        if given and not (allows.takes_designs or (keywords.series and allows.is_for_series)):
            raise ValueError(f"{given[0]}= chooses its own resamples, so it needs null='permutation', not {null!r}")
        if self.aggregate and not allows.takes_lists:
            raise ValueError(f"a list of kernels is joined under shared permutations, not under null={null!r}")
        minimum = FEWEST_ROWS[self.estimator] if self.is_paired else 2
        both = {"x": x, "y": y}
        data = read_for_test(both, keywords, is_paired=self.is_paired, minimum=minimum, nan_policy=nan_policy)
        samples, names = data.samples, data.column_names
        sides = {"kernel_x": samples[:1], "kernel_y": samples[1:]} if self.is_paired else {"kernel": samples}
        kernels = with_rank(
            list(map(resolve_kernels, sides, self.kernels, sides.values(), names)), rank, key, for_test=True
        )
        if (n := len(samples[0]) if self.is_paired else sum(map(len, samples))) < allows.fewest_rows:
            raise ValueError(f"null={null!r} needs at least {allows.fewest_rows} rows, got {n}")
        allows.check_size(n, n_resamples, is_low_rank(kernels))
        sweeps = allows.sweeps(n_resamples) * (3 if given else 1)
        sweeps *= 1 if self.is_paired else 2  # `warn_if_slow` counts kernels in pairs, and pooled rows have only one
        warn_if_slow(kernels, samples, pooled=not self.is_paired, sweeps=sweeps)
        key, n_resamples = (as_key(key, f"null={null!r}"), n_resamples) if allows.needs_key else (None, 0)
        return self._replace(kernels=kernels).run(data, key, null, n_resamples, mesh)

    def pose(
        self, samples: list[Sample], sampling: Sampling, key: Array
    ) -> tuple[Problem, Callable[[Verdict], dict[str, Any]]]:
        sides = samples if self.is_paired else [stack_samples(samples)]
        fitted = [
            [fit_kernel(kernel, side) for kernel in kernels_in(own)]
            for own, side in zip(self.kernels, sides, strict=True)
        ]
        grams = [Gram.stack([Gram.of(kernel, side) for kernel in own]) for own, side in zip(fitted, sides, strict=True)]
        if self.is_paired:
            reported = tuple(
                tuple(own) if is_list(given) else own[0] for own, given in zip(fitted, self.kernels, strict=True)
            )
        else:
            from_x, reported = pool(samples, [None, None])[1], tuple(fitted[0])
            grams.append(Gram.stack([membership_gram(from_x, grams[0], self.estimator)]))
        x, y = grams
        tried = [(i, j) for i, j in np.ndindex(len(x.scale), len(y.scale)) if i == j or not self.zipped]
        pairs: Any = tuple(zip(*tried, strict=True))
        join = _JOINS[self.aggregate] if self.aggregate else rank_single
        problem = Problem(x, y.times(self.factor), self.estimator, pairs, join, y_is_fixed=not self.is_paired)
        return problem, lambda _: {"kernels": reported}

    def describe(self, n: int) -> str:
        return f"{self.name} test, {self.estimator} estimator"
