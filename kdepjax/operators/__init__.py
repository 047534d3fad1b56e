"""Functions in reproducing kernel Hilbert spaces, and the covariance operators between those spaces."""

from kdepjax.operators._conditional_mean import conditional_mean
from kdepjax.operators._covariances import conditional_covariance, correlation, covariance
from kdepjax.operators._function import RKHSFunction
from kdepjax.operators._operator import Operator
from kdepjax.operators._regression import kernel_ridge

__all__ = [
    "Operator",
    "RKHSFunction",
    "conditional_covariance",
    "conditional_mean",
    "correlation",
    "covariance",
    "kernel_ridge",
]
