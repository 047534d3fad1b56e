"""Factorisations that `vmap` runs one at a time on CPU.

jaxlib hands a batch of matrices to XLA's thread pool, and waits for it on one of that pool's threads. When as many
batches run at once as there are cores, it waits for ever.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics.arithmetic import einsum, safe_divide

_LARGEST_BLOCK = 30  # rows of a triangle, which OpenBLAS still solves on one thread


def _unbatched(function: Callable[..., Any], *arrays: Array) -> Any:
    if jax.default_backend() != "cpu":
        return function(*arrays)
    # Through a lambda, or JAX would trace the function's default arguments too.
    return jax.custom_batching.sequential_vmap(lambda *operands: function(*operands))(*arrays)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, and their vectors. No gradient passes."""
    return _unbatched(lambda square: tuple(jnp.linalg.eigh(square)), jax.lax.stop_gradient(matrix))


@jax.custom_jvp
def eigh_with_gradient(matrix: Array) -> tuple[Array, Array]:
    return eigh(matrix)


@eigh_with_gradient.defjvp
def _eigh_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    values, vectors = eigh_with_gradient(*primals)
    change = einsum("ai,ab,bj->ij", vectors, (tangents[0] + tangents[0].T) / 2, vectors)
    turns = change * safe_divide(jnp.ones_like(change), values[None] - values[:, None])
    return (values, vectors), (jnp.diag(change), einsum("ai,ij->aj", vectors, turns))


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, the falling singular values, and Vᵀ. No gradient passes."""
    return _unbatched(lambda single: tuple(jnp.linalg.svd(single, full_matrices=False)), jax.lax.stop_gradient(matrix))


@jax.custom_jvp
def singular_values(matrix: Array) -> Array:
    return _unbatched(partial(jnp.linalg.svd, compute_uv=False), matrix)


@singular_values.defjvp
def _singular_values_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    left, values, right = svd(*primals)
    return values, einsum("ak,ab,kb->k", left, tangents[0], right)


def eigvalsh(matrix: Array) -> Array:
    return _unbatched(jnp.linalg.eigvalsh, jax.lax.stop_gradient(matrix))


def solve_lower(factor: Array, values: Array, *, transposed: bool = False) -> Array:
    """L⁻¹·values, or L⁻ᵀ·values, for L with zeros above its diagonal."""

    def solve(flipped: bool, _: Any, right: Array) -> Array:
        return _unbatched(partial(jax.scipy.linalg.solve_triangular, lower=True, trans=int(flipped)), fixed, right)

    fixed, dtype = jax.lax.stop_gradient(factor), jnp.result_type(factor, values)
    times = partial(einsum, "ba,b...->a..." if transposed else "ab,b...->a...", factor)
    return jax.lax.custom_linear_solve(
        times, values.astype(dtype), partial(solve, transposed), partial(solve, not transposed)
    )


def cholesky_solve(factor: Array, values: Array) -> Array:
    """(LLᵀ)⁻¹·values."""
    return solve_lower(factor, solve_lower(factor, values), transposed=True)


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    return _unbatched(partial(jnp.linalg.cholesky, symmetrize_input=False), matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(*primals)
    whitened = solve_lower(factor, solve_lower(factor, tangents[0]).T)
    halves = jnp.tri(len(factor), dtype=factor.dtype) - jnp.eye(len(factor), dtype=factor.dtype) / 2
    return factor, einsum("ab,bc->ac", factor, halves * whitened)


def whitener(matrix: Array, ridge: float) -> Array:
    """L⁻¹, for LLᵀ = matrix + ridge·I. It makes features with this matrix of products nearly orthonormal."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_lower(cholesky(matrix + ridge * identity), identity)


def quick_whitener(matrix: Array, ridge: float, in_blocks: bool = False) -> Array:
    """The same with no gradient, and so with a shorter trace.

    `in_blocks` is quicker once compiled, since BLAS inverts a large triangle on threads that fight with XLA's.
    """

    def of_one(square: Array) -> Array:
        count = -(-len(square) // _LARGEST_BLOCK) if in_blocks else 1
        size = -(-len(square) // count)
        identity = jnp.eye(count * size, dtype=square.dtype)
        padded = jnp.pad(square, (0, len(identity) - len(square))) + ridge * identity
        factor = jax.lax.linalg.cholesky(padded, symmetrize_input=False)
        invert = partial(jax.lax.linalg.triangular_solve, left_side=True, lower=True)
        if count == 1:
            return invert(factor, identity)

        def next_rows(inverse: Array, start: Any) -> tuple[Array, None]:
            rows, ones = (jax.lax.dynamic_slice_in_dim(whole, start, size) for whole in (factor, identity))
            corner = jax.lax.dynamic_slice_in_dim(rows, start, size, axis=1)
            corner = invert(corner, identity[:size, :size])
            rows = einsum("ab,bc->ac", corner, ones - einsum("ab,bc->ac", rows, inverse))
            return jax.lax.dynamic_update_slice_in_dim(inverse, rows, start, 0), None

        starts = np.arange(0, len(identity), size, dtype=np.uint32)
        return jax.lax.scan(next_rows, jnp.zeros_like(identity), starts)[0][: len(square), : len(square)]

    return _unbatched(of_one, jax.lax.stop_gradient(matrix))


def principal_whitener(matrix: Array, floor: float) -> tuple[Array, Array]:
    """The same by eigenvalues, for a matrix that may be slightly indefinite; and the variance left in each direction.

    The ridge is `floor` times the largest eigenvalue.
    """
    values, vectors = eigh(matrix)
    ridged = jnp.abs(values) + floor * values[-1] + 1e-8
    return vectors.T / jnp.sqrt(ridged)[:, None], jnp.abs(values) / ridged
