"""HSCONIC against rearrangements of y that keep its dependence on z."""

from collections.abc import Callable
from typing import Literal

from jax import Array
from jax.typing import ArrayLike

from kdepjax._arguments.regularised import checked_epsilon, read_variables, refuse_unresolved
from kdepjax._designs.base import Permutations, resample
from kdepjax._designs.within_z import AmongNeighbours, within_bins
from kdepjax._gram.variables import Variables
from kdepjax._inputs.options import as_count, as_key, as_resamples, check_choice
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax._measures.hsconic import hsconic_of_reordered_y
from kdepjax._nulls.pvalues import rank_observed
from kdepjax._nulls.result import CONDITIONALLY_INDEPENDENT, TestResult
from kdepjax._runtime import core
from kdepjax.kernels import Kernel

_DESIGNS: dict[str, Callable[[Sample, int], Permutations]] = {"local": AmongNeighbours, "cluster": within_bins}


def hsconic_test(
    x: Data,
    y: Data,
    z: Data = None,
    *,
    key: Key,
    null: Literal["local", "cluster"] = "local",
    n_resamples: int = 199,
    neighbors: int = 5,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    kernel_z: Kernel | None = None,
    epsilon: ArrayLike = 1e-3,
    normalize: bool = False,
    rank: int | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent given z, by HSCONIC = tr(AMBM)/n², with y permuted among rows of like z.

    The level is exact if z is discrete. **Otherwise it is approximate**, and too liberal where z has several columns or
    explains y closely.

    Args:
        x, y, z: paired, independent observations, of shape (n,) or (n, ...).
        null: "local" draws from each row's nearest neighbours in z, which takes n² time to find. "cluster" permutes
            within bins of z. Under both, rows with tied z are permuted among themselves.
        neighbors: the number of neighbours, or the fewest rows in a bin.
        kernel_x, kernel_y, kernel_z, epsilon, normalize, rank, nan_policy: as in `hsconic`.

    Notes:
        If 80% of the rows are tied in z, it counts as discrete, and the other rows stay in place.

    Example:
        >>> import kdepjax as kd
        >>> x, y, z = kd.datasets.conditional(0, 100, "tight")
        >>> print(f"{kd.hsconic_test(x, y + 9 * x, z > 0, key=0).pvalue:.3f}")
        0.005
    """
    check_choice("null", null, _DESIGNS)
    data = {"x": (x, kernel_x), "y": (y, kernel_y), "z": (z, kernel_z)}
    variables, reading = read_variables(data, rank, as_key(key, "hsconic_test"), nan_policy)
    epsilon, counts = (
        checked_epsilon(epsilon, variables.dtype),
        (as_resamples(n_resamples), as_count("neighbors", neighbors, 2)),
    )
    result, least = _compiled_test(variables, epsilon, null, bool(normalize), *counts)
    refuse_unresolved(epsilon, least)
    return result._of(reading)


@core(static="null normalize n_resamples neighbors")
def _compiled_test(
    variables: Variables, epsilon: Array, null: str, normalize: bool, n_resamples: int, neighbors: int
) -> tuple[TestResult, Array]:
    variables, n = variables.fitted(), len(variables)
    statistic, least = hsconic_of_reordered_y(variables, epsilon, normalize)
    design = _DESIGNS[null](variables.samples[2], neighbors)
    values = resample(statistic, design, variables.key, n_resamples, n * (variables.rank or n))
    method, kernels = (
        f"{'Normalised ' * normalize}HSCONIC test, with a p-value from {null} permutations of y",
        tuple(variables.kernels),
    )
    result = TestResult(
        rank_observed(values), method=method, null_hypothesis=CONDITIONALLY_INDEPENDENT, n_used=n, kernels=kernels
    )
    return result, least
