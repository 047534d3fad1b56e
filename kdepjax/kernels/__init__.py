"""Kernels as immutable pytrees. `kernel(x, y)` is the Gram matrix; `kernel.fit(x)` fills in bandwidths."""

from kdepjax.kernels._bandwidth import median_bandwidth
from kdepjax.kernels._base import Kernel
from kdepjax.kernels._composite import Deep
from kdepjax.kernels._discrete import Delta, Precomputed
from kdepjax.kernels._distance import Distance
from kdepjax.kernels._dot_product import Exponential, Linear, Polynomial
from kdepjax.kernels._features import nystrom, random_fourier
from kdepjax.kernels._radial import Gaussian, Laplace, Matern, RationalQuadratic

__all__ = [
    "Deep",
    "Delta",
    "Distance",
    "Exponential",
    "Gaussian",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Polynomial",
    "Precomputed",
    "RationalQuadratic",
    "median_bandwidth",
    "nystrom",
    "random_fourier",
]
