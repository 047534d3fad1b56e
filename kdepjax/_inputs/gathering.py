"""`axis_name=`: the rows of all devices along a named axis, brought together on each of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdepjax._inputs.options import as_key
from kdepjax._inputs.types import Data
from kdepjax._numerics.devices import AxisName
from kdepjax._numerics.host import is_concrete
from kdepjax._numerics.loops import varying_axes


def gathered(axis_name: AxisName, *by_row: Data) -> tuple[Data, ...]:
    """Arguments with one entry for each of this device's rows, now with one for each row of all devices.

    Rows that are seen to be the same on every device are taken once, since copies would bias an unbiased estimator.
    """
    if axis_name is None:
        return by_row
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    traced = [leaf for leaf in jax.tree.leaves(by_row) if not is_concrete(leaf)]
    # Only `shard_map` says in an array's type whether it differs between the devices.
    typed = varying_axes([jax.lax.axis_index(axis) for axis in axes])
    differing = tuple(axis for axis in axes if traced and (axis in varying_axes(traced) or axis not in typed))
    if not differing:
        return by_row

    def of_all_devices(rows: Any) -> Any:
        if not isinstance(rows, jax.Array | np.ndarray) or rows.ndim == 0 or rows.dtype.kind in "OUSMm":
            raise TypeError(
                "with axis_name=, the data must be arrays of numbers with this device's rows, dicts of those, or "
                f"kd.labels; got {rows!r:.60}"
            )
        return jax.lax.all_gather(rows, differing, tiled=True)

    return jax.tree.map(of_all_devices, by_row)


def gathered_samples(axis_name: AxisName, x: Data, y: Data, masks: tuple[Any, Any], weights: Data) -> tuple[Any, ...]:
    """Two samples, with their masks and their weights. Weights for the pooled rows are parted first."""
    if axis_name is None:
        return x, y, masks, weights
    if weights is not None and not (isinstance(weights, tuple | list) and len(weights) == 2):
        m = len(jax.tree.leaves(x)[0])
        weights = weights[:m], weights[m:]
    each = zip((x, y), masks, (None, None) if weights is None else weights, strict=True)
    (x, mask_x, of_x), (y, mask_y, of_y) = (_gathered_once(axis_name, *own) for own in each)
    return x, y, (mask_x, mask_y), None if weights is None else (of_x, of_y)


def _gathered_once(axis_name: AxisName, sample: Data, mask: Any, weights: Data) -> tuple[Any, ...]:
    """Where types do not show that every device has the same sample, its values do, and the copies are masked."""
    n_own = len(jax.tree.leaves(sample)[0])
    sample, mask, weights = whole = gathered(axis_name, sample, mask, weights)
    n = len(jax.tree.leaves(sample)[0])
    if n == n_own or n_own == 1 or varying_axes(jax.lax.axis_index(axis_name)):
        return whole
    parts = [leaf.reshape(n // n_own, -1) for leaf in jax.tree.leaves(whole)]
    are_copies = jnp.all(jnp.stack([jnp.array_equal(part[1:], part[:-1], equal_nan=True) for part in parts]))
    counts = ~are_copies | (np.arange(n) < n_own)
    return sample, counts if mask is None else mask & counts, weights


def shared_key(axis_name: AxisName, key: Any) -> Any:
    """The first device's, since all must draw the same landmarks and the same order of the rows."""
    if axis_name is None or is_concrete(key):
        return key
    key = as_key(key)
    words = jax.lax.all_gather(jax.random.key_data(key), axis_name)
    return jax.random.wrap_key_data(words[0], impl=jax.random.key_impl(key))
