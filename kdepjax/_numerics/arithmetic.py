"""Elementary operations with safe gradients and full precision.

They stand in for those of `jnp` where that would give an infinite derivative (`safe_sqrt`), lose digits (`exp_minus`,
`einsum`) or compile to slow code (`rows_at`, `computed_once`, `sum_by_layers`). All of them let NaN through, because
NaN is how traced code reports invalid data: see `nan_unless`. Sums by class and dtype helpers are here too.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from kdepjax._numerics import loops
from kdepjax._runtime import core
from kdepjax._runtime.platforms import NUMPY, PLATFORM

_HEAD_OF_LOG_2 = 355 / 512  # the leading bits of log 2, which are so few that its whole multiples are exact
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127  # of a float32
_LOWEST_EXPONENT = -88  # `exp_minus` takes the exponential of this, and of anything lower, to be 0


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def safe_power(base: Array, exponent: float) -> Array:
    """base**exponent. Where base ≤ 0 it is 0, and so is its derivative unless the exponent is 1."""
    if exponent == 1:
        return jnp.maximum(base, 0)
    if exponent != 0.5:
        return jnp.where(base <= 0, 0, positive_or_one(base) ** exponent)
    # A base of 0 or less gets the root √tiny, and is recognised by that, so the bases need not be computed again.
    tiny = float(jnp.finfo(base.dtype).tiny)
    root = jnp.sqrt(jnp.where(base <= 0, tiny, base))
    return jnp.where(root < 1.5 * math.sqrt(tiny), 0, root)


@safe_power.defjvp
def _safe_power_jvp(exponent: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (base,), (change,) = primals, tangents
    power = safe_power(base, exponent)
    if exponent == 0.5:
        return power, change * jnp.where(power == 0, 0, 0.5 / positive_or_one(power))
    if exponent == 1:
        return power, change
    return power, change * (exponent * power / positive_or_one(base))


def safe_sqrt(value: Array) -> Array:
    """The square root. At 0 and below, both it and its derivative are 0."""
    return safe_power(value, 0.5)


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """numerator / denominator, and 0 where the denominator is 0."""
    vanishes = denominator == 0
    return jnp.where(vanishes & ~jnp.isnan(numerator), 0, numerator / jnp.where(vanishes, 1, denominator))


def exact_ratio(count: Array, total: Array | int, dtype: DTypeLike) -> Array:
    """count/total, correctly rounded. XLA would multiply by a rounded 1/total, and 6/120 would then exceed 0.05."""
    # No count is negative. The `where` only ties the divisor to the count, so that it stays an array under vmap too.
    return count.astype(dtype) / jnp.where(count < 0, 1, jnp.asarray(total, dtype))


def positive_or_one(value: Array) -> Array:
    """The value where it is positive or NaN, and 1 elsewhere. It makes a divisor or a base safe."""
    return jax.lax.select(value <= 0, jnp.ones_like(value), value)


def nan_unless(condition: ArrayLike, value: Array) -> Array:
    """The value if the condition holds, and NaN otherwise. Traced code calls this where it cannot raise an error.

    The NaN enters by a product, so that the gradients turn NaN too.
    """
    holds = jnp.asarray(condition).astype(jnp.result_type(value, 1.0))
    return value * (holds / holds)  # a NaN constant would trip `jax.debug_nans` on valid data too


@core
def from_logarithm(logarithm: ArrayLike) -> Array:
    """A positive parameter from its stored logarithm. This is a core, since users read parameters outside any."""
    return jnp.exp(logarithm)


def einsum(subscripts: str, *operands: Array | np.ndarray) -> Array:
    """`jnp.einsum` in true float32, which GPUs would otherwise round to TF32."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


def weighted_sums(matrix: Array, weights: Array) -> Array:
    """The product of a matrix, (l, r), with weights of shape (r,) or (r, k).

    For one column of weights it is written as a sum. On a CPU, JAX 0.12 takes up to ten times as long over the product.
    Where `vmap` runs over the weights alone, `einsum` is the faster one.
    """
    if PLATFORM.value == NUMPY or weights.size > len(weights):
        return einsum("lr,r...->l...", matrix, weights)
    return jnp.sum(matrix * weights.ravel(), axis=1).reshape(len(matrix), *weights.shape[1:])


def concatenated(parts: Sequence[Array | np.ndarray]) -> Array:
    """`jnp.concatenate` for use outside cores, where that would compile a program for each list of shapes."""
    if any(isinstance(part, jax.core.Tracer) for part in parts):
        return jnp.concatenate(parts)
    return jax.device_put(np.concatenate(parts))


def rows_at(values: Array | np.ndarray, places: Any) -> Array:
    """`values[places]` for places that are known to be in range, which takes a third of the equations."""
    return jnp.asarray(values).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def with_part(whole: Array, part: Array, *corner: Array | int) -> Array:
    """`whole` with `part` written into it from `corner` on. Axes that `corner` leaves out start at 0.

    JAX refuses this if only one of the two comes from data on a mesh with explicit axes, so both are put on that mesh.
    """
    meshes = [jax.typeof(own).sharding.mesh for own in (whole, part)]
    if meshes[0] != meshes[1] and (mesh := next((own for own in meshes if own.explicit_axes), None)):
        whole, part = jax.reshard((whole, part), jax.NamedSharding(mesh, jax.P()))
    dtype = jnp.result_type(*corner)  # all starts must have one type
    starts = [dtype.type(at) if isinstance(at, int) else at for at in (*corner, *[0] * (whole.ndim - len(corner)))]
    return jax.lax.dynamic_update_slice(whole, part, starts)


def class_sums(values: Array, classes: Array, count: int) -> Array:
    """The sum of the rows of `values`, (n, ...), in each of `count` classes: shape (count, ...).

    A row whose class is not in range(count) is left out.
    """
    return jax.ops.segment_sum(values, classes, count)


def cell_totals(values: Array, cells: Array) -> Array:
    """For each of the n rows, the sum over the rows of its cell, whose number is below n."""
    return class_sums(values, cells, len(cells))[cells]


def epsilon_of(value: Array) -> float:
    """The machine epsilon of the value's dtype."""
    return float(jnp.finfo(value.dtype).eps)


def cast_floats(tree: Any, dtype: DTypeLike) -> Any:
    """The pytree with its floating-point leaves in this dtype, and its other leaves unchanged."""

    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)


def computed_once(values: Array) -> Array:
    """The same values, in a form that XLA stores instead of computing them again for each use.

    XLA never repeats what ends in a division by an array, so this divides by an array of ones.
    """
    if PLATFORM.value == NUMPY:
        return values
    return values / jax.lax.eq(values, values).astype(values.dtype)


def sum_by_layers(values: Array, n_axes: int | None = None) -> Array:
    """The sum over the last `n_axes` axes, or over all.

    The outermost of them is summed in a step of its own, since on a CPU XLA vectorises only a sum over a short outer
    axis.
    """
    first = 0 if n_axes is None else values.ndim - n_axes
    layers = jax.lax.optimization_barrier(values.sum(axis=first, dtype=values.dtype))
    return layers.sum(axis=tuple(range(first, layers.ndim)), dtype=values.dtype)


@jax.custom_jvp
@jax.jit  # so that it is traced once for each shape
def exp_minus(exponent: Array, one: Array) -> Array:
    """exp(exponent) − one without cancellation, where `one` is 0 or 1 and the exponent is at most 0.

    In float32 the exponent is split as k·log 2 + r, with a whole k and |r| ≤ ½·log 2. The [3/3] Padé approximant then
    gives exp(r) − 1 = odd / (even − odd/2), where odd = r + r³/60 and even = 1 + r²/10. This runs in the innermost loop
    of every measure, where it takes two thirds as long as XLA's exp.
    """
    if PLATFORM.value == NUMPY:  # NumPy's own functions are the quicker ones, and a branch computes only one
        less_one = _expm1_by_tanh if exponent.dtype == jnp.float32 else jnp.expm1
        return loops.cond(one == 1, partial(less_one, exponent), partial(jnp.exp, exponent))
    if exponent.dtype != jnp.float32:
        return jnp.where(one == 1, jnp.expm1(exponent), jnp.exp(exponent))
    exponent = jax.lax.max(exponent, np.float32(_LOWEST_EXPONENT))
    k = jax.lax.round(exponent * np.float32(1 / math.log(2)), jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    r = (exponent - k * _HEAD_OF_LOG_2) - k * (math.log(2) - _HEAD_OF_LOG_2)

    # The low bits of this sum are the exponent field of 2^k. Converting k to an integer would take a third of the time.
    field = jax.lax.bitcast_convert_type(k + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS), jnp.int32)
    two_to_k = jax.lax.bitcast_convert_type(field << _MANTISSA_BITS, jnp.float32)

    squared = r * r
    odd = r * (1 + squared * (1 / 60))
    even = 1 + squared * (1 / 10)
    divisor = even - odd * 0.5
    # The division comes last, so that XLA computes the result only once.
    return (two_to_k * odd + (two_to_k - one) * divisor) / divisor


exp_minus.defjvps(lambda change, value, _, one: change * (value + one), None)


def _expm1_by_tanh(exponent: Array) -> Array:
    """exp(x) − 1 = 2t/(1 − t) with t = tanh(x/2), which does not cancel for x ≤ 0.

    NumPy vectorises `tanh` on every CPU, but `expm1` only with AVX-512. Without that, this takes under a third as long.
    """
    t = jnp.tanh(exponent * 0.5)
    return (t + t) / (1 - t)


def share_of_pairs(shares: Array) -> Array:
    """Σ_{i≠j} sᵢsⱼ = 1 − Σsᵢ², for shares that add up to 1, in a form that does not cancel if one is nearly 1."""
    is_most = shares > 0.75  # for such a share, 1 − s is found as the sum of the others
    of_others = jnp.where(is_most, jnp.sum(jnp.where(is_most, 0, shares)), 1 - shares)
    return jnp.sum(shares * of_others)
