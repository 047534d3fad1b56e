"""NumPy code inside compiled functions, for work that needs float64 or a tree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def on_host(function: Callable[..., Any], arrays: list[Array], shape: tuple[int, ...] = ()) -> Array:
    """`function(*arrays)` in float64, under `jit` and `vmap`. The arrays and the result share one float dtype."""
    dtype = arrays[0].dtype

    # They travel as bits, since the callback's thread does not see a `jax.enable_x64` block and would round them.
    def call(*bits: Any) -> np.ndarray:
        given = (
            np.ascontiguousarray(b).view(dtype).reshape(s).astype(float) for b, s in zip(bits, shapes, strict=True)
        )
        with np.errstate(all="ignore"):
            return np.ravel(function(*given)).astype(dtype).view(np.uint32).reshape(result.shape)

    shapes = [array.shape for array in arrays]
    result = jax.eval_shape(_bits, jax.ShapeDtypeStruct(shape, dtype))
    return jax.lax.bitcast_convert_type(
        jax.pure_callback(call, result, *map(_bits, arrays), vmap_method="sequential"), dtype
    )


@jax.custom_jvp
def _bits(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, jnp.uint32)


@_bits.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("this value is computed on the host and has no derivative: use jax.lax.stop_gradient on its data")
