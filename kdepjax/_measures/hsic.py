"""The Hilbert-Schmidt independence criterion and its normalised form."""

from typing import Any

from jax import Array
from jax.sharding import Mesh

from kdepjax._gram.arguments import fitted_grams, read_with_kernels, warn_if_slow, with_rank
from kdepjax._gram.centred import Centred, Estimator, correlation, inner
from kdepjax._inputs.gaps import NanPolicy
from kdepjax._inputs.options import Key
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._measures.weighted import weighted_hsic
from kdepjax._numerics.devices import spread
from kdepjax._runtime import core
from kdepjax.kernels import Kernel


def hsic(
    x: Data,
    y: Data,
    *,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    estimator: Estimator = "biased",
    mask: Any = None,
    weights: Data = None,
    rank: int | None = None,
    key: Key | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """HSIC = tr(HKH · HLH)/n², for the Gram matrices K of x and L of y, and H = I − 11ᵀ/n.

    Takes O(n²) time and O(n) memory, under `grad` too.

    Args:
        x, y: paired observations, of shape (n,) or (n, ...).
        kernel_x, kernel_y: by default Gaussian with the median bandwidth, and Delta for labels.
        estimator: "biased", or "unbiased", which may be negative and needs 4 rows.
        mask: booleans of shape (n,), true for the rows to use. It may be traced.
        weights: one for each row, of which only the ratios matter. They weight the means, but not a bandwidth's median.
        rank, key: use this many Nyström features per variable, in time linear in n.
        mesh: spreads the work over its devices.
        nan_policy: for missing or infinite values: "raise", "omit" their rows, or read them as values, "indicator".

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> print(f"{kd.hsic(x, x**2):.4f}")
        0.0316
    """
    kernels, data = read_with_kernels({"x": x, "y": y}, (kernel_x, kernel_y), estimator, nan_policy, mask, weights)
    warn_if_slow(kernels := with_rank(kernels, rank, key), data.samples)
    if weights is not None:
        arguments = kernels, data.samples, data.sampling, data.masks[0]
        return spread(weighted_hsic, mesh, *arguments, estimator=estimator, normalises=False)
    return spread(compiled_hsic, mesh, kernels, data.samples, data.masks[0], estimator=estimator)


def cka(
    x: Data,
    y: Data,
    *,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    estimator: Estimator = "unbiased",
    mask: Any = None,
    weights: Data = None,
    rank: int | None = None,
    key: Key | None = None,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Centred kernel alignment, HSIC(x, y) / √(HSIC(x, x) · HSIC(y, y)); 0 if x or y is constant.

    The arguments are those of `hsic`, with x and y of shape (n,) or (n, ...). The default estimator is the unbiased
    one, because the biased one is near 1 for independent variables with many columns.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> print(f"{kd.cka(x, 5 - 3 * x):.3f}")
        1.000
    """
    kernels, data = read_with_kernels({"x": x, "y": y}, (kernel_x, kernel_y), estimator, nan_policy, mask, weights)
    warn_if_slow(kernels := with_rank(kernels, rank, key), data.samples)
    if weights is not None:
        arguments = kernels, data.samples, data.sampling, data.masks[0]
        return spread(weighted_hsic, mesh, *arguments, estimator=estimator, normalises=True)
    return spread(compiled_cka, mesh, kernels, data.samples, data.masks[0], estimator=estimator)


@core(static="estimator factor")
def compiled_hsic(
    kernels: list[Kernel], samples: list[Sample], mask: Array | None, estimator: Estimator, factor: float = 1.0
) -> Array:
    return factor * inner(*(Centred(gram, estimator) for gram in fitted_grams(kernels, samples, mask)))


@core(static="estimator")
def compiled_cka(kernels: list[Kernel], samples: list[Sample], mask: Array | None, estimator: Estimator) -> Array:
    return correlation(*(Centred(gram, estimator) for gram in fitted_grams(kernels, samples, mask)))
