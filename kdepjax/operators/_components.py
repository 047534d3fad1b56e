"""An operator's leading singular functions, which evaluate on new rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._inputs.types import Data, Names
from kdepjax._numerics.arithmetic import einsum
from kdepjax._numerics.linalg import svd
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax.kernels._nystrom import Basis
from kdepjax.operators._function import RKHSFunction, evaluate

Scoring = tuple[Any, Any]  # the rows' mean in a basis, and what turns singular functions into canonical ones; or None
_AS_FAR = 0.99  # of the furthest value. Rounding moves a function by less, even in float32


class Components(Pytree):
    """The functions that `Operator.svd` returns. Call it on points, for an array of shape (len(points), k)."""

    def __init__(self, basis: Basis, coordinates: Array, mean: Array | None) -> None:
        self._functions = RKHSFunction(basis.kernel, basis.landmarks, basis.weights(coordinates))
        self._means = jnp.zeros_like(coordinates[0]) if mean is None else einsum("r,rk->k", mean, coordinates)

    def __call__(self, points: Data) -> Array:
        return self._at(self._functions._read("points", points, columns=True))

    def __repr__(self) -> str:
        return f"Components(kernel={self._functions.kernel!r}, {np.shape(self._means)[-1]} functions)"

    @core
    def _at(self, points: Sample) -> Array:
        f = self._functions
        return evaluate(f.kernel, f._sample, f.weights, points) - self._means

    def _named(self, names: Names) -> "Components":
        return self._replace(_functions=self._functions._replace(_column_names=names))

    def _signs(self) -> Array:
        """Of each function where it is furthest from 0. If that is at several rows, the highest counts."""
        rows = self._functions._sample
        values, heights = self._at(rows), einsum("nd,d->n", rows.parts[0], 1 / (np.pi + np.arange(rows.width)))
        is_far = jnp.abs(values) >= _AS_FAR * jnp.abs(values).max(axis=0)
        deciding = jnp.argmax(jnp.where(is_far, heights[:, None], -jnp.inf), axis=0)
        return jnp.where(values[deciding, np.arange(values.shape[1])] < 0, -1, 1).astype(values.dtype)

    def _times(self, signs: Array) -> "Components":
        f = self._functions
        return self._replace(_functions=f._replace(weights=f.weights * signs), _means=self._means * signs)


@core(static="k is_covariance")
def leading(
    matrix: Array, bases: tuple[Basis, Basis], scorings: tuple[Scoring, Scoring], k: int, is_covariance: bool
) -> tuple[Components, Array, Components]:
    u, values, vt = svd(matrix, is_covariance)
    left, right = (
        Components(basis, vectors if whitener is None else einsum("ab,bk->ak", whitener, vectors), mean)
        for basis, vectors, (mean, whitener) in zip(bases, (u[:, :k], vt[:k].T), scorings, strict=True)
    )
    signs = right._signs()
    return left._times(signs), values[:k], right._times(signs)
