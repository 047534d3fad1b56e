"""Tests of whether two samples have the same distribution."""

from collections.abc import Sequence
from typing import Any, Literal

from jax import Array
from jax.sharding import Mesh

from kdepjax._gram.centred import Estimator
from kdepjax._gram.matrix import Gram
from kdepjax._inference.linear_mmd import linear_mmd_test
from kdepjax._inputs.options import Key, check_choice
from kdepjax._inputs.reading import NanPolicy, read_samples_in_groups
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._measures.cost import is_low_rank, warn_if_slow, with_rank
from kdepjax._measures.distance import ENERGY_PER_MMD, distance_kernels
from kdepjax._measures.mmd import MMDEstimator, membership_gram, pool, refuse_options_of_linear
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.result import SAME_DISTRIBUTION, TestResult
from kdepjax._nulls.table import Calibration, NullName
from kdepjax._numerics.devices import spread
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._defaults import fit_kernels, is_list, resolve_kernels
from kdepjax.kernels._distance import Metric


def mmd_test(
    x: Data,
    y: Data,
    *,
    key: Key | None = None,
    kernel: Kernel | Sequence[Kernel] | None = None,
    estimator: MMDEstimator = "biased",
    null: NullName | Literal["normal"] | None = None,
    n_resamples: int = 999,
    groups: Data = None,
    aggregate: Literal["min_p", "max"] = "min_p",
    rank: int | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether two samples have the same distribution, by MMD² = mean K_xx + mean K_yy − 2 mean K_xy.

    The rows must be independent of each other: on autocorrelated series, true nulls are rejected far too often.

    Args:
        x, y: two samples, of shapes (m, ...) and (n, ...).
        key: a JAX key or a seed. The "gamma", "saddlepoint" and "normal" nulls need none.
        kernel, estimator, rank, mesh, nan_policy: as in `mmd2`. For the linear estimator the rows are shuffled first:
            as `mmd2` does with the same key, or by a checksum of the data if there is none.
        null: "permutation", the default, is exact. "bootstrap", "gamma", "spectral" and "saddlepoint" are approximate.
            The linear estimator takes "normal", its default, and "permutation".
        n_resamples: the fewest resamples to draw. Permutations come m + n at a time.
        groups: labels for x's rows and then y's, of shape (m + n,) or as a pair. Rows move only within a group.
        aggregate: joins a list of kernels by the smallest p-value, with −log of it as the statistic, or by the
            largest MMD².

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> print(f"{kd.mmd_test(x, 3 * x, key=0).pvalue:.3f}")
        0.001
    """
    check_choice("estimator", estimator, ("biased", "unbiased", "linear"))
    if estimator == "linear":
        if is_list(kernel):
            raise ValueError("lists of kernels need the 'biased' or 'unbiased' estimator, not 'linear'")
        refuse_options_of_linear(groups=groups, rank=rank, mesh=mesh)
        return linear_mmd_test(x, y, kernel, key, "normal" if null is None else null, n_resamples, nan_policy)
    calibration = Calibration.checked(
        "permutation" if null is None else null, estimator, n_resamples, groups is not None
    )
    calibration = calibration.joining(aggregate, is_list(kernel))
    return _test(x, y, kernel, groups, key, rank, mesh, nan_policy, calibration, "MMD", 1.0)


def energy_test(
    x: Data,
    y: Data,
    *,
    key: Key | None = None,
    exponent: float | Sequence[float] = 1.0,
    metric: Metric | None = None,
    estimator: Estimator = "biased",
    null: NullName | None = None,
    n_resamples: int = 999,
    groups: Data = None,
    aggregate: Literal["min_p", "max"] = "min_p",
    rank: int | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether two samples have the same distribution, by 2 mean ρ(x, y) − mean ρ(x, x′) − mean ρ(y, y′).

    x and y have shapes (m, ...) and (n, ...), and their rows must be independent of each other, as those of a time
    series are not. `exponent` and `metric` are as in `energy_distance`; the other arguments are as in `mmd_test`.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> print(f"{kd.energy_test(x, 3 * x, key=0).pvalue:.3f}")
        0.001
    """
    calibration = Calibration.checked(
        "permutation" if null is None else null, estimator, n_resamples, groups is not None
    )
    calibration, kernel = calibration.joining(aggregate, is_list(exponent)), distance_kernels(exponent, metric)
    return _test(x, y, kernel, groups, key, rank, mesh, nan_policy, calibration, "Energy", ENERGY_PER_MMD)


def _test(
    x: Data,
    y: Data,
    kernel: Any,
    groups: Data,
    key: Key | None,
    rank: int | None,
    mesh: Mesh | None,
    nan_policy: NanPolicy,
    calibration: Calibration,
    name: str,
    factor: float,
) -> TestResult:
    samples, names, _ = read_samples_in_groups(x, y, groups, nan_policy)
    (kernel,) = with_rank([resolve_kernels("kernel", kernel, samples[:2], names[0])], rank, key, for_test=True)
    calibration.check_rows(len(samples[0]) + len(samples[1]), is_low_rank(kernel))
    warn_if_slow(kernel, samples[:2], pooled=True, sweeps=2 * calibration.sweeps(groups is not None))
    static = {"calibration": calibration, "name": name, "factor": factor}
    return spread(_compiled_test, mesh, kernel, samples, calibration.key(key), **static)


@core(static="calibration name factor")
def _compiled_test(
    kernel: Kernel, samples: list[Sample], key: Array | None, calibration: Calibration, name: str, factor: float
) -> TestResult:
    (pooled, from_x, _), groups = pool(samples[:2], [None, None]), samples[2:]
    _, each = fit_kernels(kernel, pooled)
    membership = membership_gram(from_x, None, calibration.estimator).times(factor)
    grams, pairs = [Gram.of(k, pooled) for k in each], [(p, 0) for p in range(len(each))]
    problem = Problem(grams, [membership], calibration.estimator, pairs, y_is_design=True)
    return TestResult(
        calibration.run(problem.within(groups), key),
        method=calibration.describe(name),
        null_hypothesis=SAME_DISTRIBUTION + " within each group" * bool(groups),
        n_used=len(pooled),
        kernels=tuple(each),
    )
