"""Choosing a kernel from data. `kernels` is one kernel for the MMD criteria, and a pair for the HSIC ones.

A kernel chosen on some rows must be tested on others, as `split_test` does.
"""

from kdepjax.selection._criteria import hsic_power, hsic_value, linear_mmd_power, mmd_power, mmd_value
from kdepjax.selection._linear import combine, linear_mmd_sample_size, linear_mmd_type2_error
from kdepjax.selection._optimize import optimize
from kdepjax.selection._search import Selection, search, split_test

__all__ = [
    "Selection",
    "combine",
    "hsic_power",
    "hsic_value",
    "linear_mmd_power",
    "linear_mmd_sample_size",
    "linear_mmd_type2_error",
    "mmd_power",
    "mmd_value",
    "optimize",
    "search",
    "split_test",
]
