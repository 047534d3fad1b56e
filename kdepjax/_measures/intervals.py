"""Confidence intervals from the normal limits that hold away from the null."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from kdepjax._gram.arguments import fitted_grams, read_two_samples, read_with_kernels, warn_if_slow, with_rank
from kdepjax._gram.centred import FEWEST_ROWS, Centred, Estimator, inner, product_row_sums
from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import Key, as_probability, check_choice
from kdepjax._inputs.reading import NanPolicy
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._measures.mmd import membership_gram, pool
from kdepjax._numerics.arithmetic import safe_sqrt
from kdepjax._runtime import core
from kdepjax.kernels import Kernel


class Interval(NamedTuple):
    """An estimate, its standard error, and the ends of a confidence interval."""

    estimate: Array
    standard_error: Array
    low: Array
    high: Array


def hsic_interval(
    x: Data,
    y: Data,
    *,
    confidence_level: ArrayLike = 0.95,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    estimator: Estimator = "biased",
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> Interval:
    """HSIC ± z·σ/√n, with σ² = 4·var(row means of HKH ∘ HLH).

    The normal limit holds only under dependence, so this is no test; and it takes the bandwidths as fixed. Where the
    dependence is weak, estimator="unbiased" covers better. The other arguments are those of `hsic`, with x and y of
    shape (n,) or (n, ...).

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> interval = kd.hsic_interval(x, x**2)
        >>> bool(0 < interval.low < interval.estimate < interval.high)
        True
    """
    kernels, data = read_with_kernels({"x": x, "y": y}, (kernel_x, kernel_y), estimator, nan_policy)
    warn_if_slow(kernels := with_rank(kernels, rank, key), data.samples)
    return _hsic_interval(kernels, data.samples, as_probability("confidence_level", confidence_level), estimator)


def mmd2_interval(
    x: Data,
    y: Data,
    *,
    confidence_level: ArrayLike = 0.95,
    kernel: Kernel | None = None,
    estimator: Estimator = "biased",
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> Interval:
    """MMD² ± z·√(4·var f(x)/m + 4·var f(y)/n), with f the witness.

    The normal limit holds only if the distributions differ, so this is no test; and it takes the bandwidth as fixed.
    Where they differ little, estimator="unbiased" covers better. The other arguments are those of `mmd2`, with x and y
    of shapes (m, ...) and (n, ...).

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(0, 1, 100)
        >>> interval = kd.mmd2_interval(x, x + 0.5)
        >>> bool(0 < interval.low < interval.estimate < interval.high)
        True
    """
    check_choice("estimator", estimator, FEWEST_ROWS)
    kernel, data = read_two_samples(x, y, kernel, nan_policy)
    warn_if_slow(kernels := with_rank([kernel], rank, key), data.samples, pooled=True)
    return _mmd2_interval(kernels[0], data.samples, as_probability("confidence_level", confidence_level), estimator)


def hsic_and_error(grams: list[Gram], estimator: Estimator) -> tuple[Array, Array]:
    a, b = (Centred(gram, estimator) for gram in grams)
    means, size = _row_means_of_product(a, b)
    return inner(a, b), size * safe_sqrt(4 * jnp.var(means) / a.n)


def mmd2_and_error(kernel: Kernel, samples: list[Sample], estimator: Estimator) -> tuple[Array, Array]:
    pooled, from_x, _ = pool(samples, [None, None])
    a = Centred(fitted_grams([kernel], [pooled])[0], estimator)
    b, b_biased = (Centred(membership_gram(from_x, a.gram, kind).stored(), kind) for kind in (estimator, "biased"))
    # Row i's mean is the witness there, less a constant, times N/m in x and −N/n in y.
    means, size = _row_means_of_product(a, b_biased)
    m, n = map(len, samples)
    variance = 4 * (m * jnp.var(means[:m]) + n * jnp.var(means[m:])) / float(m + n) ** 2
    return inner(a, b), size * safe_sqrt(variance)


def _row_means_of_product(a: Centred, b: Centred) -> tuple[Array, Array]:
    """The row means of HKH ∘ HLH over a size that keeps their squares in range, and that size."""
    (a, size_a), (b, size_b) = a.normalised(), b.normalised()
    return product_row_sums(a, b) / a.n, size_a * size_b


def _normal_interval(estimate: Array, error: Array, level: Array) -> Interval:
    margin = error * -ndtri((1 - level) / 2).astype(error.dtype)
    return Interval(estimate, error, estimate - margin, estimate + margin)


@core(static="estimator")
def _hsic_interval(kernels: list[Kernel], samples: list[Sample], level: Array, estimator: Estimator) -> Interval:
    return _normal_interval(*hsic_and_error(fitted_grams(kernels, samples), estimator), level)


@core(static="estimator")
def _mmd2_interval(kernel: Kernel, samples: list[Sample], level: Array, estimator: Estimator) -> Interval:
    return _normal_interval(*mmd2_and_error(kernel, samples, estimator), level)
