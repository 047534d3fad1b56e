"""Elementary operations with safe gradients and full precision. All of them let NaN through."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kdepjax._runtime import core


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def safe_power(base: Array, exponent: float) -> Array:
    """base**exponent, with value and gradient 0 where base ≤ 0."""
    base = jnp.maximum(base, 0)
    return jnp.sqrt(base) if exponent == 0.5 else base if exponent == 1 else base**exponent


@safe_power.defjvp
def _safe_power_jvp(exponent: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    power = safe_power(primals[0], exponent)
    return power, tangents[0] * (exponent * power / positive_or_one(primals[0]))


def safe_sqrt(value: Array) -> Array:
    return safe_power(value, 0.5)


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """numerator / denominator, and 0 where the denominator is 0."""
    vanishes = denominator == 0
    return jnp.where(vanishes & ~jnp.isnan(numerator), 0, numerator / jnp.where(vanishes, 1, denominator))


def exact_ratio(count: Array, total: Array | int, dtype: Any) -> Array:
    """count/total, correctly rounded. XLA would multiply by a rounded 1/total, and 6/120 would then exceed 0.05."""
    # Tied to the count, the divisor stays an array of its own under vmap too.
    return count.astype(dtype) / jnp.where(count < 0, 1, jnp.asarray(total, dtype))


def positive_or_one(value: Array) -> Array:
    return jnp.where(value <= 0, 1, value)


def nan_unless(condition: ArrayLike, value: Array) -> Array:
    """The traced stand-in for raising an error. A product, so that gradients turn NaN too."""
    return value * jnp.where(condition, 1, jnp.nan).astype(value.dtype)


@core
def from_logarithm(logarithm: ArrayLike) -> Array:
    """A positive parameter. This is a core, since users read such parameters outside any."""
    return jnp.exp(logarithm)


def einsum(subscripts: str, *operands: Array | np.ndarray) -> Array:
    """`jnp.einsum` in true float32, which GPUs would otherwise round to TF32."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def concatenated(parts: Sequence[Any]) -> Array:
    """`jnp.concatenate` for use outside cores, where that would compile a program for each list of shapes."""
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        return jnp.concatenate(parts)
    return jax.device_put(np.concatenate(parts))


def rows_at(values: Array | np.ndarray, places: Any) -> Array:
    """`values[places]` for places that are known to be in range, which takes a third of the equations."""
    return jnp.asarray(values).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def class_sums(values: Array, classes: Array, count: int) -> Array:
    """Along the first axis, over the rows of each of `count` classes."""
    return jnp.zeros((count, *values.shape[1:]), values.dtype).at[classes].add(values)


def cell_totals(values: Array, cells: Array) -> Array:
    """For each of the n rows, the sum over the rows of its cell, whose number is below n."""
    return class_sums(values, cells, len(cells))[cells]


def epsilon_of(value: Array) -> float:
    return float(jnp.finfo(value.dtype).eps)


def cast_floats(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)


@jax.custom_jvp
def sum_of_squares(values: Array) -> Array:
    """Over the first axis. XLA hands a plain sum to a library and stores it; this one stays fused with its use."""
    return jax.lax.reduce(values**2, jnp.zeros((), values.dtype), lambda a, b: jnp.abs(a) + b, (0,))


sum_of_squares.defjvps(lambda change, _, values: 2 * jnp.sum(values * change, axis=0))


def sum_by_layers(values: Array, n_axes: int | None = None) -> Array:
    """The sum over the last axes, or all. On CPU, XLA vectorises only a sum over a short outer axis."""
    first = 0 if n_axes is None else values.ndim - n_axes
    layers = jax.lax.optimization_barrier(values.sum(axis=first, dtype=values.dtype))
    return layers.sum(axis=tuple(range(first, layers.ndim)), dtype=values.dtype)


@jax.custom_jvp
def exp_minus(exponent: Array, one: Array) -> Array:
    """exp(exponent) − one without cancellation, where `one` is 0 or 1 and the exponent is at most 0."""
    if exponent.dtype != jnp.float32:
        return jnp.where(one == 1, jnp.expm1(exponent), jnp.exp(exponent))
    # Five Taylor terms near 0 cost half of what XLA's expm1 does, in the innermost loop of every test.
    t = exponent
    series = t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t / 120))))
    return jnp.where(t > 1 - 9 / 8 * one, series, jnp.exp(t) - one)


exp_minus.defjvps(lambda change, value, _, one: change * (value + one), None)
