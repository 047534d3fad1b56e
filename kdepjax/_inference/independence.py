"""Tests of whether x and y are independent."""

from collections.abc import Sequence
from typing import Literal

from jax.sharding import Mesh

from kdepjax._gram.centred import Estimator
from kdepjax._inference.kernel_test import Given
from kdepjax._inference.scales import AllScales
from kdepjax._inputs.gaps import NanPolicy
from kdepjax._inputs.options import Key
from kdepjax._inputs.sampling import Keywords, strata_or_groups
from kdepjax._inputs.variable import Data
from kdepjax._measures.distance import DCOV_PER_HSIC, distance_kernels
from kdepjax._nulls.result import TestResult
from kdepjax.kernels import Kernel
from kdepjax.kernels._distance import Metric


def independence_test(
    x: Data,
    y: Data,
    *,
    key: Key,
    n_resamples: int = 999,
    strata: Data = None,
    clusters: Data = None,
    series: bool = False,
    weights: Data = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, at every scale and with no tuning. The level is exact.

    Columns are replaced by scores such as ranks, so units and outliers do not matter. HSIC is computed under kernels
    from nearly linear to very local, and single columns and their pairs are scanned too. The statistic is −log of a
    weighted harmonic mean of all their p-values, and the printed result names the strongest column. The
    promise is level and power: `statistic` and `method` may change between releases. `kernels` holds the pair that
    saw the strongest effect, with bandwidths in standard deviations of the scores. Beyond 8,192 rows the
    kernels get a low rank and the time grows as n; `method` says which path ran.

    Unless a keyword says otherwise, the rows must be independent of each other, and an `AssumptionWarning` says if they
    look autocorrelated or repeated. `method` says whether a design's null is exact; `docs/designs.md` has them all.

    Args:
        x, y: paired observations of numbers, labels or both, of shape (n,) or (n, ...).
        key: a JAX key or a seed.
        n_resamples: the fewest permutations to draw. A design that has fewer lists them all.
        strata: labels, such as sites. Rows are compared only within a stratum.
        clusters: labels, such as patients. Rows with an equal label need not be independent.
        series: whether the rows are in time order, and stationary.
        weights: sampling or importance weights, one for each row. The hypothesis is about the weighted population.
        mesh: spreads the work over its devices.
        nan_policy: for missing or infinite values: "raise", "omit" their rows, or read them as values, "indicator".

    Example:
        >>> import kdepjax as kd
        >>> x, y = kd.datasets.sinusoid(0, 500, frequency=4)
        >>> print(kd.hsic_test(x, y, key=0).pvalue < 0.05, kd.independence_test(x, y, key=0).pvalue < 0.01)
        False True
    """
    keywords = Keywords(strata, clusters, weights, series=series)
    return AllScales(is_paired=True).test({"x": x, "y": y}, keywords, key, n_resamples, mesh, nan_policy)


def hsic_test(
    x: Data,
    y: Data,
    *,
    key: Key | None = None,
    kernel_x: Kernel | Sequence[Kernel] | None = None,
    kernel_y: Kernel | Sequence[Kernel] | None = None,
    estimator: Estimator = "biased",
    null: str = "permutation",
    n_resamples: int = 999,
    strata: Data = None,
    clusters: Data = None,
    series: bool = False,
    groups: Data = None,
    aggregate: Literal["min_p", "max"] = "min_p",
    rank: int | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, by HSIC = tr(HKH · HLH)/n².

    On autocorrelated rows, true nulls are rejected far too often unless `series` or `clusters` is given.

    Args:
        x, y: paired observations, of shape (n,) or (n, ...).
        key: a JAX key or a seed. The "gamma", "saddlepoint" and "shift" nulls need none.
        kernel_x, kernel_y: as in `hsic`, or lists, of which every pair is tried under the same permutations.
        estimator, rank, mesh, nan_policy: as in `hsic`. Permutations stay exact at any rank.
        null: "permutation" is exact. "bootstrap", "gamma", "spectral" and "saddlepoint" are approximate.
            For stationary time series, "shift" rotates y against x, and "wild" reweights the rows.
        n_resamples: the fewest resamples to draw. Permutations come n at a time.
        strata, clusters, series: as in `independence_test`. `series` makes "shift" the default null.
        groups: another name for `strata`.
        aggregate: joins lists by the smallest p-value, with −log of it as the statistic, or by the largest HSIC.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> kd.hsic_test(x, x**2, key=0)
        HSIC test, biased estimator, permutation null (100 rows, 999 resamples)
          null hypothesis: x and y are independent
          statistic:       0.03164
          pvalue:          p ≤ 0.001, the least that 999 resamples allow
    """
    choice = Given("HSIC", [kernel_x, kernel_y], estimator, aggregate)
    keywords = Keywords(strata_or_groups(strata, groups), clusters, series=series)
    return choice.test(x, y, keywords, key, null, n_resamples, rank, mesh, nan_policy)


def dcov_test(
    x: Data,
    y: Data,
    *,
    key: Key | None = None,
    exponent: float | Sequence[float] = 1.0,
    metric_x: Metric | None = None,
    metric_y: Metric | None = None,
    estimator: Estimator = "biased",
    null: str = "permutation",
    n_resamples: int = 999,
    strata: Data = None,
    clusters: Data = None,
    series: bool = False,
    groups: Data = None,
    aggregate: Literal["min_p", "max"] = "min_p",
    rank: int | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, by the squared distance covariance Σ (HAH ∘ HBH)/n².

    x and y have shape (n,) or (n, ...); time series need series=True. `exponent` and the metrics are as in `dcov2`; a
    list of exponents is joined as lists of kernels are, with the same exponent on both sides. The other arguments are
    as in `hsic_test`.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> print(f"{kd.dcov_test(x, x**2, key=0).pvalue:.3f}")
        0.001
    """
    kernels = [distance_kernels(exponent, metric) for metric in (metric_x, metric_y)]
    choice = Given("Distance covariance", kernels, estimator, aggregate, DCOV_PER_HSIC, zipped=True)
    keywords = Keywords(strata_or_groups(strata, groups), clusters, series=series)
    return choice.test(x, y, keywords, key, null, n_resamples, rank, mesh, nan_policy)
