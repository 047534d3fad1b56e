"""Gram matrices for the methods that solve with them: whole, or as n × r features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._numerics.arithmetic import einsum, epsilon_of, nan_unless
from kdepjax._numerics.linalg import cholesky, cholesky_solve, eigh, solve_lower

_TOLERATED_ERROR = 5e-3  # relative, in the result of a solve


class Ridge(NamedTuple):
    """Regression with the matrix K, by M = nε(K + nεI)⁻¹."""

    residuals: Callable[[Array], Array]  # V -> MV
    diagonal: Callable[[], Array]  # M's: 1 less each row's leverage


@dataclass(frozen=True)
class Factored(ABC):
    """A Gram matrix K. `array` is K itself or, with fewer columns, F for K = FFᵀ."""

    array: Array

    @property
    def n(self) -> int:
        return len(self.array)

    def resolves(self, epsilon: Array) -> Array:
        """Whether rounding in K is small beside nε. If not, a solve would return noise."""
        return epsilon >= self.least_epsilon()

    def least_epsilon(self) -> Array:
        return epsilon_of(self.array) / _TOLERATED_ERROR * jax.lax.stop_gradient(self.trace()) / self.n

    @abstractmethod
    def trace(self) -> Array: ...

    @abstractmethod
    def centred(self, used: Array | None = None) -> "Factored":
        """HKH. Where `used` is false, a row is left out of the means and cleared."""

    @abstractmethod
    def ridge(self, epsilon: Array) -> Ridge: ...

    @abstractmethod
    def spectrum(self) -> tuple[Array, Array]:
        """Eigenvalues λ, and U·√λ for the eigenvectors U."""

    @abstractmethod
    def sandwiched(self, ridge: Ridge) -> "Factored":
        """MKM."""

    @abstractmethod
    def regularised(self, epsilon: Array) -> "Factored":
        """K(K + nεI)⁻¹."""

    @abstractmethod
    def inner(self, other: Any) -> Array:
        """tr(KL)."""

    @abstractmethod
    def over(self, size: Array) -> "Factored":
        """K/size."""

    def factor(self, epsilon: Array) -> Array:
        """The Cholesky factor of K + nεI, or of FᵀF + nεI."""
        square = self.array if isinstance(self, Whole) else einsum("nr,ns->rs", self.array, self.array)
        shifted = square + self.n * epsilon * jnp.eye(len(square), dtype=square.dtype)
        return nan_unless(self.resolves(epsilon), cholesky(shifted))


class Whole(Factored):
    def trace(self) -> Array:
        return jnp.trace(self.array)

    def over(self, size: Array) -> "Whole":
        return Whole(self.array / size)

    def centred(self, used: Array | None = None) -> "Whole":
        shifted = self.array - self.array[0, 0]  # exactly 0 for constant data
        means = shifted.mean(axis=1, where=used)
        offsets = means - means.mean(where=used) / 2
        centred = shifted - (offsets[:, None] + offsets)
        return Whole(centred if used is None else jnp.where(used[:, None] & used, centred, 0))

    def ridge(self, epsilon: Array) -> Ridge:
        factor, shift = self.factor(epsilon), self.n * epsilon
        return Ridge(
            lambda values: shift * cholesky_solve(factor, values),
            lambda: shift * jnp.sum(solve_lower(factor, jnp.eye(self.n, dtype=factor.dtype)) ** 2, 0),
        )

    def spectrum(self) -> tuple[Array, Array]:
        values, vectors = eigh(self.array)
        return jnp.maximum(values, 0), vectors * jnp.sqrt(jnp.maximum(values, 0))

    def sandwiched(self, ridge: Ridge) -> "Whole":
        return Whole(ridge.residuals(ridge.residuals(self.array).T))

    def regularised(self, epsilon: Array) -> "Whole":
        return Whole(self.ridge(epsilon).residuals(self.array) / (self.n * epsilon))

    def inner(self, other: "Whole") -> Array:
        return jnp.sum(self.array * other.array)


class Thin(Factored):
    def trace(self) -> Array:
        return jnp.sum(self.array**2)

    def over(self, size: Array) -> "Thin":
        return Thin(self.array / jnp.sqrt(size))

    def centred(self, used: Array | None = None) -> "Thin":
        shifted = self.array - self.array[0]
        if used is None:
            return Thin(shifted - shifted.mean(axis=0))
        return Thin(jnp.where(used[:, None], shifted - shifted.mean(axis=0, where=used[:, None]), 0))

    def ridge(self, epsilon: Array) -> Ridge:
        q = self.regularised(epsilon).array
        return Ridge(lambda v: v - einsum("nr,rk->nk", q, einsum("nr,nk->rk", q, v)), lambda: 1 - jnp.sum(q**2, axis=1))

    def spectrum(self) -> tuple[Array, Array]:
        features = jax.lax.stop_gradient(self.array)
        values, vectors = eigh(einsum("nr,ns->rs", features, features))
        return jnp.maximum(values, 0), einsum("nr,rs->ns", features, vectors)

    def sandwiched(self, ridge: Ridge) -> "Thin":
        return Thin(ridge.residuals(self.array))

    def regularised(self, epsilon: Array) -> "Thin":
        return Thin(solve_lower(self.factor(epsilon), self.array.T).T)

    def inner(self, other: "Thin") -> Array:
        return jnp.sum(einsum("nr,ns->rs", self.array, other.array) ** 2)


def leave_one_out(gram: Factored, targets: Array, *, intercept: bool) -> tuple[Array, Array]:
    """The ε with the least leave-one-out error in regressing `targets`, (n, k), and that error."""
    values, scaled = gram.spectrum()
    targets, n = jax.lax.stop_gradient(targets), gram.n
    projections = einsum("nr,nk->rk", scaled, targets)
    size = jnp.where(values.sum() > 0, values.sum() / n, 1)
    least = jnp.maximum(4 * gram.least_epsilon(), 1e-8 * size)
    epsilons = jnp.geomspace(least, 10 * size, 24, dtype=values.dtype)

    def error(epsilon: Array) -> Array:
        shrunk = scaled / (values + n * epsilon)
        left_out = 1 - intercept / n - jnp.sum(shrunk * scaled, axis=1, keepdims=True)
        mean_square = jnp.mean(((targets - einsum("nr,rk->nk", shrunk, projections)) / left_out) ** 2)
        return jnp.where(left_out.min() > 1e3 * epsilon_of(left_out), mean_square, jnp.inf)  # else rounding decides it

    errors = jax.lax.map(error, epsilons)
    return epsilons[jnp.argmin(errors)], errors.min()
