"""The kernel test of mutual independence."""

from typing import Literal

from jax import Array

from kdepjax._gram.matrix import Gram
from kdepjax._gram.products import Factor
from kdepjax._inputs.options import Key, as_count, as_key, check_choice
from kdepjax._inputs.reading import NanPolicy
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._measures.cost import warn_if_slow, with_rank
from kdepjax._measures.joint import Kernels, read_variables_with_kernels
from kdepjax._nulls.mutual import gamma_null, rotation_null
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.resampling import permutation_null
from kdepjax._nulls.result import MUTUALLY_INDEPENDENT, TestResult
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._base import fit_kernel


def dhsic_test(
    *variables: Data,
    key: Key | None = None,
    kernels: Kernels = None,
    null: Literal["permutation", "gamma"] = "permutation",
    n_resamples: int = 999,
    rank: int | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether the variables are mutually independent, by `dhsic`. It sees dependence that no pair shows.

    Args:
        variables: two or more, with independent rows, each of shape (n,) or (n, ...).
        key: needed by the "permutation" null.
        kernels, rank: as in `dhsic`.
        null: "permutation" is exact, and takes n² time per resample beyond two variables. "gamma" is approximate,
            and too liberal with few rows, many variables or mostly tied data.
        n_resamples: the fewest resamples to draw.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> a, b = np.random.default_rng(0).integers(2, size=(2, 100))
        >>> print(kd.dhsic_test(a, a ^ b, null="gamma").pvalue < 0.01, kd.dhsic_test(a, b, a ^ b, key=0).pvalue < 0.01)
        False True
    """
    check_choice("null", null, ("permutation", "gamma"))
    checked, samples = read_variables_with_kernels(variables, kernels, nan_policy)
    key, n_resamples = as_key(key, None if null == "gamma" else f"null={null!r}"), as_count("n_resamples", n_resamples)
    checked = with_rank(checked, rank, key, for_test=True, centred=len(samples) == 2)
    warn_if_slow(checked, samples, sweeps=n_resamples / 5 if null == "permutation" and len(samples) > 2 else 4)
    if null == "permutation":
        return _compiled_test(checked, samples, key, n_resamples)
    if len(samples[0]) < (fewest := 4 * len(samples) - 2):
        raise ValueError(f"null='gamma' needs at least {fewest} rows for these variables, got {len(samples[0])}")
    return _compiled_test(checked, samples, None, 0)


@core(static="n_resamples")
def _compiled_test(kernels: list[Kernel], samples: list[Sample], key: Array | None, n_resamples: int) -> TestResult:
    fitted = tuple(map(fit_kernel, kernels, samples))
    if key is None:
        verdict = gamma_null(list(map(Factor.of, fitted, samples)))
    elif len(samples) == 2:
        x, y = map(Gram.of, fitted, samples)
        verdict = permutation_null(Problem([x], [y], "biased"), key, n_resamples)
    else:
        verdict = rotation_null(list(map(Factor.of, fitted, samples)), key, n_resamples)
    method = f"dHSIC test, {'gamma' if key is None else 'permutation'} null"
    return TestResult(
        verdict, method=method, null_hypothesis=MUTUALLY_INDEPENDENT, n_used=len(samples[0]), kernels=fitted
    )
