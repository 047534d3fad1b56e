"""Tests of whether x and y are independent."""

from collections.abc import Sequence
from typing import Any, Literal

from jax.sharding import Mesh

from kdepjax._gram.centred import FEWEST_ROWS, Estimator
from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import Key
from kdepjax._inputs.reading import NanPolicy, read_paired
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._measures.cost import is_low_rank, warn_if_slow, with_rank
from kdepjax._measures.distance import DCOV_PER_HSIC, distance_kernels
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.result import INDEPENDENT, TestResult
from kdepjax._nulls.table import Calibration, NullName, SeriesNullName
from kdepjax._numerics.devices import spread
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._defaults import fit_kernels, is_list, resolve_kernels
from kdepjax.kernels._distance import Metric


def hsic_test(
    x: Data,
    y: Data,
    *,
    key: Key | None = None,
    kernel_x: Kernel | Sequence[Kernel] | None = None,
    kernel_y: Kernel | Sequence[Kernel] | None = None,
    estimator: Estimator = "biased",
    null: NullName | SeriesNullName = "permutation",
    n_resamples: int = 999,
    groups: Data = None,
    aggregate: Literal["min_p", "max"] = "min_p",
    rank: int | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, by HSIC = tr(HKH · HLH)/n².

    On autocorrelated rows, true nulls are rejected far too often unless `null` is "shift" or "wild".

    Args:
        x, y: paired observations, of shape (n,) or (n, ...).
        key: a JAX key or a seed. The "gamma", "saddlepoint" and "shift" nulls need none.
        kernel_x, kernel_y: as in `hsic`, or lists, of which every pair is tried under the same permutations.
        estimator, rank, mesh, nan_policy: as in `hsic`. Permutations stay exact at any rank.
        null: "permutation" is exact. "bootstrap", "gamma", "spectral" and "saddlepoint" are approximate.
            For stationary time series, "shift" rotates y against x, and "wild" reweights the rows.
        n_resamples: the fewest resamples to draw. Permutations come n at a time.
        groups: labels of shape (n,). Rows are permuted only within a group, which tests independence given the group.
        aggregate: joins lists by the smallest p-value, with −log of it as the statistic, or by the largest HSIC.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> kd.hsic_test(x, x**2, key=0)
        HSIC test, biased estimator, permutation null (100 rows, 999 resamples)
          null hypothesis: x and y are independent
          statistic:       0.03164
          pvalue:          0.001
    """
    calibration = Calibration.checked(null, estimator, n_resamples, groups is not None, paired=True)
    calibration = calibration.joining(aggregate, is_list(kernel_x) or is_list(kernel_y))
    return _test(x, y, (kernel_x, kernel_y), groups, key, rank, mesh, nan_policy, calibration, "HSIC", 1.0)


def dcov_test(
    x: Data,
    y: Data,
    *,
    key: Key | None = None,
    exponent: float | Sequence[float] = 1.0,
    metric_x: Metric | None = None,
    metric_y: Metric | None = None,
    estimator: Estimator = "biased",
    null: NullName | SeriesNullName = "permutation",
    n_resamples: int = 999,
    groups: Data = None,
    aggregate: Literal["min_p", "max"] = "min_p",
    rank: int | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, by the squared distance covariance Σ (HAH ∘ HBH)/n².

    x and y have shape (n,) or (n, ...); time series need null="shift". `exponent` and the metrics are as in `dcov2`; a
    list of exponents is joined as lists of kernels are, with the same exponent on both sides. The other arguments are
    as in `hsic_test`.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> print(f"{kd.dcov_test(x, x**2, key=0).pvalue:.3f}")
        0.001
    """
    calibration = Calibration.checked(null, estimator, n_resamples, groups is not None, paired=True)
    calibration = calibration.joining(aggregate, is_list(exponent))
    kernels = [distance_kernels(exponent, metric) for metric in (metric_x, metric_y)]
    return _test(
        x,
        y,
        kernels,
        groups,
        key,
        rank,
        mesh,
        nan_policy,
        calibration,
        "Distance covariance",
        DCOV_PER_HSIC,
        zipped=True,
    )


def _test(
    x: Data,
    y: Data,
    kernels: Sequence[Any],
    groups: Data,
    key: Key | None,
    rank: int | None,
    mesh: Mesh | None,
    nan_policy: NanPolicy,
    calibration: Calibration,
    name: str,
    factor: float,
    zipped: bool = False,
) -> TestResult:
    data = {"x": x, "y": y} | ({} if groups is None else {"groups": groups})
    samples, names, _ = read_paired(data, minimum=FEWEST_ROWS[calibration.estimator], nan_policy=nan_policy)
    kernels = [resolve_kernels(f"kernel_{v}", kernels[i], [samples[i]], names[i]) for i, v in enumerate("xy")]
    kernels = with_rank(kernels, rank, key, for_test=True)
    calibration.check_rows(len(samples[0]), is_low_rank(kernels))
    warn_if_slow(kernels, samples, sweeps=calibration.sweeps(groups is not None))
    static = {"calibration": calibration, "name": name, "factor": factor, "zipped": zipped}
    return spread(_compiled_test, mesh, kernels, samples, calibration.key(key), **static)


@core(static="calibration name factor zipped")
def _compiled_test(
    kernels: list[Any],
    samples: list[Sample],
    key: Any,
    calibration: Calibration,
    name: str,
    factor: float,
    zipped: bool,
) -> TestResult:
    x, y, *groups = samples
    (kernel_x, for_x), (kernel_y, for_y) = fit_kernels(kernels[0], x), fit_kernels(kernels[1], y)
    pairs = [(p, q) for p in range(len(for_x)) for q in range(len(for_y)) if p == q or not zipped]
    xs, ys = [Gram.of(kernel, x).times(factor) for kernel in for_x], [Gram.of(kernel, y) for kernel in for_y]
    return TestResult(
        calibration.run(Problem(xs, ys, calibration.estimator, pairs).within(groups), key),
        method=calibration.describe(name),
        null_hypothesis=INDEPENDENT + " within each group" * bool(groups),
        n_used=len(x),
        kernels=(kernel_x, kernel_y),
    )
