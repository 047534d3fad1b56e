"""From a variable to a sample in the working dtype, keeping what rounding would lose."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdepjax._inputs.options import to_host, warn
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Variable

_LOW_BITS = 4096  # any integer splits at this into two floats of its own width, exactly


def working_dtype(variables: Sequence[Variable]) -> Any:
    """The widest float dtype among the inputs that JAX allows. Integers and labels follow the floats."""
    sizes = [dtype.itemsize for variable in variables for dtype in variable.float_dtypes()]
    return jax.dtypes.canonicalize_dtype(np.float32 if max(sizes, default=8) <= 4 else np.float64)


def to_sample(variable: Variable, dtype: Any) -> Sample:
    if variable.checked is not None:
        return variable.checked._replace(parts=tuple(part.astype(dtype) for part in to_host(variable.checked.parts)))
    if variable.width == 0:
        return Sample([np.zeros((len(variable), 1), dtype)], (1,))
    split = [_split(block.values, dtype, variable.name) for block in variable.blocks]
    parts = split[0]
    if len(split) > 1:
        zeros = np.zeros((len(variable), 1), dtype)
        parts = [np.hstack(level) for level in zip_longest(*split, fillvalue=zeros)]
    return Sample(parts, variable.shape[1:] or (1,), variable.label_columns)


def _split(values: Any, dtype: Any, name: str) -> list[Any]:
    """Arrays of `dtype` that add up to `values`: the rounded values, then what is left, rounded in turn."""
    on_host, is_float = isinstance(values, np.ndarray), jnp.issubdtype(values.dtype, jnp.floating)
    if is_float and values.dtype.itemsize > dtype.itemsize:
        return _split_floats(values, dtype, name)
    if is_float or values.dtype.itemsize < dtype.itemsize:
        return [values.astype(dtype, copy=False)]
    if on_host and max(-int(values.min()), int(values.max())) <= 2 ** (np.finfo(dtype).nmant + 1):
        return [values.astype(dtype)]
    low = values % _LOW_BITS
    high, low = (values - low).astype(float), low.astype(float)
    parts: list[Any] = []
    for _ in range(3 if values.dtype.itemsize > dtype.itemsize else 2):
        parts.append((high + low).astype(dtype))
        high = high - parts[-1].astype(float)
    return parts


def _split_floats(values: Any, dtype: Any, name: str) -> list[Any]:
    if not isinstance(values, np.ndarray):
        return [values.astype(dtype)]
    finite = np.isfinite(values)
    largest = max(values.max(initial=0, where=finite), -values.min(initial=0, where=finite))
    if largest > np.finfo(dtype).max or 0 < largest < np.finfo(dtype).tiny:
        raise ValueError(
            f"{name} has values of size {largest:.3g}, beyond {dtype}: rescale it, or enable jax_enable_x64"
        )
    rounded = values.astype(dtype)
    if 10 * np.count_nonzero(rounded) < 9 * np.count_nonzero(values):
        warn(f"many values of {name} are too small for {dtype} and become 0: take logarithms, or enable jax_enable_x64")
    with np.errstate(invalid="ignore"):  # padded rows may be infinite
        return [rounded, np.subtract(values, rounded, out=np.empty_like(rounded))]
