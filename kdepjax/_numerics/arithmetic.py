"""Elementary operations with safe gradients and full precision. All of them let NaN through."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def safe_power(base: Array, exponent: float) -> Array:
    """base**exponent, with value and gradient 0 where base ≤ 0."""
    vanishes = base <= 0
    base = jnp.where(vanishes, 1, base)
    return jnp.where(vanishes, 0, jnp.sqrt(base) if exponent == 0.5 else base if exponent == 1 else base**exponent)


def safe_sqrt(value: Array) -> Array:
    return safe_power(value, 0.5)


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """numerator / denominator, and 0 where the denominator is 0."""
    vanishes = denominator == 0
    return jnp.where(vanishes & ~jnp.isnan(numerator), 0, numerator / jnp.where(vanishes, 1, denominator))


def positive_or_one(value: Array) -> Array:
    return jnp.where(value <= 0, 1, value)


def nan_unless(condition: ArrayLike, value: Array) -> Array:
    """The traced stand-in for raising an error. A product, so that gradients turn NaN too."""
    return value * jnp.where(condition, 1, jnp.nan).astype(value.dtype)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` in true float32, which GPUs would otherwise round to TF32."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def epsilon_of(value: Array) -> float:
    return float(jnp.finfo(value.dtype).eps)


def cast_floats(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)


def exp_minus(exponent: Array, one: Array) -> Array:
    """exp(exponent), less 1 without cancellation if `one` is true. The exponent is at most 0."""
    if exponent.dtype != jnp.float32:
        return jnp.where(one, jnp.expm1(exponent), jnp.exp(exponent))
    # Five Taylor terms near 0 cost half of what XLA's expm1 does, in the innermost loop of every test.
    t = jnp.maximum(exponent, -1 / 8)
    series = t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t / 120))))
    return jnp.where(exponent > jnp.where(one, -1 / 8, 1), series, jnp.exp(exponent) - one.astype(exponent.dtype))
