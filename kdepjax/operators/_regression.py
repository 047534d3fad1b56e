"""Kernel ridge regression, of numbers and of embeddings."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kdepjax._arguments.regularised import checked_epsilon, read_variables, refuse_unresolved
from kdepjax._gram.factors import leave_one_out
from kdepjax._gram.variables import Variables
from kdepjax._inputs.labels import Labels
from kdepjax._inputs.reading import read_points
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.types import Data, Key, Names, NanPolicy
from kdepjax._inputs.user_function import is_flat
from kdepjax._inputs.variable import as_array
from kdepjax._numerics.arithmetic import einsum, nan_unless, positive_or_one
from kdepjax._numerics.host import to_host
from kdepjax._numerics.linalg import cholesky_solve
from kdepjax._numerics.pytree import Pytree, layout_of
from kdepjax._runtime import core
from kdepjax.kernels import Kernel, Linear
from kdepjax.kernels._base import describe
from kdepjax.kernels._nystrom import gram_between
from kdepjax.kernels._radial import with_changed_rules
from kdepjax.operators._function import RKHSFunction, evaluate

_LOG_FACTORS = math.log(2) * np.arange(-5.0, 4.0)  # on a median bandwidth


class RidgePredictor(Pytree):
    """What `kernel_ridge` returns. Call it on points; `kernel`, `epsilon` and `loo_residuals` describe the fit."""

    def __init__(self, function: RKHSFunction, epsilon: Array, loo_residuals: Array) -> None:
        self._function = function  # with one column of weights per output
        self.epsilon = epsilon
        self.loo_residuals = loo_residuals

    @property
    def kernel(self) -> Kernel:
        return self._function.kernel

    def __call__(self, points: Data) -> Array:
        f = self._function
        return self._predict(f._replace(weights=to_host(f.weights)[..., 0])._read("points", points))

    @core
    def _predict(self, sample: Sample) -> Array:
        f = self._function
        return evaluate(f.kernel, f._sample, f.weights, sample).reshape(len(sample), *self.loo_residuals.shape[1:])

    def __repr__(self) -> str:
        return f"RidgePredictor(kernel={self.kernel!r}, epsilon={describe(self.epsilon)})"


def kernel_ridge(
    x: Data,
    y: Data,
    *,
    kernel: Kernel | None = None,
    epsilon: ArrayLike | None = None,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> RidgePredictor:
    """The predictor f(a) = k(a, x)ᵀ(K + nεI)⁻¹y. It has no intercept, and falls to 0 far from the data.

    Args:
        x: shape (n,) or (n, ...).
        y: numbers, of shape (n,) or (n, ...). Predictions and `loo_residuals` have its row shape.
        epsilon: if None, it is chosen by leave-one-out error, and so is an unset bandwidth.
        rank, key, nan_policy: as in `covariance`.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(0, 6, 100)
        >>> print(f"{kd.operators.kernel_ridge(x, np.sin(4 * x))([np.pi / 8])[0]:.2f}")
        1.00
    """
    variables, (_, names) = read_variables({"x": (x, kernel), "y": (y, Linear())}, rank, key, nan_policy, centred="")
    if variables.samples[1].label_columns:
        raise TypeError("kernel_ridge predicts numbers, but y holds labels: use conditional_mean")
    epsilon = None if epsilon is None else checked_epsilon(epsilon, variables.dtype)
    shape = () if is_flat(y) else variables.samples[1].row_shape
    function, chosen, residuals, least = _kernel_ridge(variables, epsilon, shape)
    refuse_unresolved(chosen, least)
    return RidgePredictor(function._replace(_column_names=names[0]), chosen, residuals)


class ConditionalMean(Pytree):
    """What `conditional_mean` returns. Call it on one point; `kernel_x`, `kernel_y` and `epsilon` describe the fit."""

    def __init__(self, regression: "_Regression", kernel_y: Kernel, y: Sample, names: list[Names]) -> None:
        self._regression, self.kernel_y, self._y = regression, kernel_y, y
        self._names_x, self._names_y = names

    @property
    def kernel_x(self) -> Kernel:
        return self._regression.kernel

    @property
    def epsilon(self) -> Array:
        return self._regression.epsilon

    def __call__(self, point: Data) -> RKHSFunction:
        """The embedding at one row of x, which may also come as an array or table of one row."""
        like = self._regression.anchors
        if not hasattr(point, "columns") and not isinstance(point, Labels):
            rows = as_array("point", point)
            if rows.size != like.width:
                raise ValueError(
                    f"give one point of shape {like.row_shape}, and use jax.vmap for more; got {rows.shape}"
                )
            point = rows.reshape(1, *like.row_shape)
        elif isinstance(point, Labels):
            point = Labels(point.codes.reshape(1, -1), point.n_classes)
        sample = read_points("point", point, like, self._names_x)
        if len(sample) != 1:
            raise ValueError(f"give one point, and use jax.vmap for more; got {len(sample)} rows")
        return RKHSFunction(self.kernel_y, self._y, self._regression.weights_at(sample), self._names_y)

    def __repr__(self) -> str:
        return f"ConditionalMean(kernel_x={self.kernel_x!r}, kernel_y={self.kernel_y!r})"


def conditional_mean(
    x: Data,
    y: Data,
    *,
    epsilon: ArrayLike | None = None,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    rank: int | None = None,
    key: Key | None = None,
    nan_policy: NanPolicy = "raise",
) -> ConditionalMean:
    """The map from a point a to the embedding of y given x = a: Σ_i w_i l(·, y_i), with w = (K + nεI)⁻¹k(x, a).

    Its inner product with a function g estimates E[g(y) | x = a]. If `epsilon` is None, it is chosen by leave-one-out
    error. The other arguments are those of `covariance`, with x and y of shape (n,) or (n, ...).

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> x = np.linspace(-1, 1, 100)
        >>> chances = kd.operators.conditional_mean(x, np.where(x > 0, "up", "down"))(0.6)
        >>> print(chances(["up", "down"]) > 0.5)
        [ True False]
    """
    variables, (_, names) = read_variables({"x": (x, kernel_x), "y": (y, kernel_y)}, rank, key, nan_policy)
    epsilon = None if epsilon is None else checked_epsilon(epsilon, variables.dtype)
    regression, fitted_y = _conditional_mean(variables, epsilon)
    refuse_unresolved(regression.epsilon, regression.least)
    return ConditionalMean(regression, fitted_y, variables.samples[1], names)


class _Regression(Pytree):
    """A factorised ridge regression on x, for any targets: f(a) = k(a, anchors)ᵀ·coefficients(targets)."""

    def __init__(self, variables: Variables, epsilon: Array, is_finite: Array) -> None:
        gram = variables.gram(0)
        self.kernel, self.epsilon, self.least = variables.kernels[0], epsilon, gram.least_epsilon()
        self.factor = nan_unless(is_finite, gram.factor(epsilon))
        self.basis = None if variables.rank is None else variables.basis(0)
        self.anchors = variables.samples[0] if self.basis is None else self.basis.landmarks
        self.features = None if self.basis is None else gram.array

    def coefficients(self, targets: Array) -> Array:
        if self.basis is None or self.features is None:
            return cholesky_solve(self.factor, targets)
        return self.basis.weights(cholesky_solve(self.factor, einsum("nr,nk->rk", self.features, targets)))

    @core
    def weights_at(self, point: Sample) -> Array:
        """The weights on the targets that predict at the point."""
        if self.basis is None or self.features is None:
            return cholesky_solve(self.factor, gram_between(self.kernel, self.anchors, point)[:, 0])
        return einsum("nr,r->n", self.features, cholesky_solve(self.factor, self.basis.features(point)[0]))


@core(static="row_shape")
def _kernel_ridge(
    variables: Variables, epsilon: Array | None, row_shape: tuple[int, ...]
) -> tuple[RKHSFunction, Array, Array, Array]:
    given, targets, variables = variables.kernels[0], variables.samples[1].parts[0], variables.fitted()
    if epsilon is None:
        median, in_range = variables.kernels[0], targets / positive_or_one(jnp.abs(targets).max())

        def with_bandwidth(log_factor: Array) -> Variables:
            return variables._replace(
                kernels=[with_changed_rules(given, median, partial(jnp.add, log_factor)), variables.kernels[1]]
            )

        is_open = layout_of(given) != layout_of(median)
        log_factors = jnp.asarray(_LOG_FACTORS if is_open else [0], targets.dtype)
        epsilons, errors = jax.lax.map(
            lambda log_factor: leave_one_out(with_bandwidth(log_factor).gram(0), in_range, intercept=False), log_factors
        )
        variables, epsilon = with_bandwidth(log_factors[jnp.argmin(errors)]), epsilons[jnp.argmin(errors)]
    regression, ridge = (
        _Regression(variables, epsilon, variables.samples[1].is_finite()),
        variables.gram(0).ridge(epsilon),
    )
    function = RKHSFunction(regression.kernel, regression.anchors, regression.coefficients(targets))
    residuals = ridge.residuals(targets) / ridge.diagonal()[:, None]
    return function, epsilon, residuals.reshape(len(variables), *row_shape), regression.least


@core
def _conditional_mean(variables: Variables, epsilon: Array | None) -> tuple[_Regression, Kernel]:
    variables = variables.fitted()
    if epsilon is None:
        epsilon, _ = leave_one_out(variables.gram(0), variables.as_targets(1), intercept=False)
    return _Regression(variables, epsilon, variables.samples[1].is_finite()), variables.kernels[1]
