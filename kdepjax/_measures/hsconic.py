"""The Hilbert-Schmidt conditional independence criterion."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kdepjax._gram.factors import Factored, Whole, checked_epsilon, refuse_unresolved
from kdepjax._gram.variables import Variables, read_variables
from kdepjax._inputs.gaps import NanPolicy
from kdepjax._inputs.options import Key
from kdepjax._inputs.variable import Data
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._features import refuse_distorted


def hsconic(
    x: Data,
    y: Data,
    z: Data = None,
    *,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    kernel_z: Kernel | None = None,
    epsilon: ArrayLike = 1e-3,
    normalize: bool = False,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """HSCONIC = ‖Σ_(Y,Z)(X,Z)|Z‖² = tr(AMBM)/n². Without z, it is HSIC.

    A and B are the centred Gram matrices of (x, z) and (y, z), and M = I − R_Z, with R_Z = HK_ZH(HK_ZH + nεI)⁻¹.

    Args:
        x, y, z: paired observations, of shape (n,) or (n, ...).
        kernel_x, kernel_y, kernel_z, nan_policy: as in `hsic`.
        epsilon: the ridge of the regression on z.
        normalize: gives tr(R_A M R_B M), with R_A and R_B formed as R_Z is. Without z, that is NOCCO.
        rank, key: use this many Nyström features per variable, in time linear in n. By default it takes n³.

    Example:
        >>> import kdepjax as kd
        >>> x, y, z = kd.datasets.conditional(0, 200, "tight")
        >>> print(kd.hsconic(x, y, z) < 0.1 * kd.hsconic(x, y))
        True
    """
    data = {"x": (x, kernel_x), "y": (y, kernel_y), "z": (z, kernel_z)}
    variables, _ = read_variables(data, rank, key, nan_policy)
    if rank is not None:
        refuse_distorted(variables.kernels)
    epsilon = checked_epsilon(epsilon, variables.dtype)
    value, least = _hsconic(variables, epsilon, bool(normalize))
    refuse_unresolved(epsilon, least)
    return value


def hsconic_of_reordered_y(variables: Variables, epsilon: Array, normalize: bool) -> tuple[Callable[..., Array], Array]:
    """HSCONIC as a function of the order of y's rows, and the least ε that is accurate. The kernels must be fitted."""
    k_y, k_z, a = variables.gram(1), variables.gram(2), variables.paired_with_z(1).gram(0).centred()

    def b(order: Array | None) -> Factored:
        if variables.rank is None:
            return Whole((k_y.array if order is None else k_y.array[order][:, order]) * k_z.array).centred()
        x, y, z = variables.samples
        return variables._replace(samples=[x, y if order is None else y[order], z]).paired_with_z(2).gram(1).centred()

    inverted = [k_z.centred(), a, b(None)] if normalize else [k_z.centred()]
    # (x, z) depends on (y, z) through z, and the ridge leaves a little of that even if x or y is constant.
    scale = variables.both_vary() / (1.0 if normalize else float(len(variables)) ** 2)
    left = (a.regularised(epsilon) if normalize else a).sandwiched(inverted[0].ridge(epsilon))

    def statistic(order: Array | None) -> Array:
        return scale * left.inner(b(order).regularised(epsilon) if normalize else b(order))

    return statistic, jnp.max(jnp.stack([gram.least_epsilon() for gram in inverted]))


@core(static="normalize")
def _hsconic(variables: Variables, epsilon: Array, normalize: bool) -> tuple[Array, Array]:
    statistic, least = hsconic_of_reordered_y(variables.fitted(), epsilon, normalize)
    return statistic(None), least
