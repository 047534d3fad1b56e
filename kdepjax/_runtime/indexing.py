"""Rules for reading and writing at computed places. XLA moves a window that sticks out back inside, or drops it."""

import math
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import GatherDimensionNumbers, GatherScatterMode
from numpy.lib.stride_tricks import as_strided

from kdepjax._runtime.program import SECONDS_PER_CALL
from kdepjax._runtime.rules import Costed, Function, dtype_of, require, rule, shape_of, size_of

_CLAMPING = GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS
_SECONDS_PER_WINDOW, _SECONDS_PER_GATHERED = 6e-9, 0.4e-9


def _window(starts: Any, sizes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    clamped = (min(max(int(start), 0), n - size) for start, size, n in zip(starts, sizes, shape, strict=True))
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes, strict=True))


@rule("dynamic_slice", calls=3)
def _dynamic_slice(equation: JaxprEqn, slice_sizes: tuple[int, ...]) -> Function:
    return lambda x, *starts: x[_window(starts, slice_sizes, x.shape)]


@rule("dynamic_update_slice", nanoseconds=0.6, calls=4)
def _dynamic_update_slice(equation: JaxprEqn) -> Function:
    def update(x: np.ndarray, new: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        x = np.array(x)
        x[_window(starts, new.shape, x.shape)] = new
        return x

    return update


@rule("gather")
def _gather(
    equation: JaxprEqn,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: tuple[int, ...],
    unique_indices: bool,
    indices_are_sorted: bool,
    mode: GatherScatterMode,
    fill_value: Any,
) -> Costed:
    operand, indices = equation.invars
    filler = None
    if mode not in _CLAMPING:
        require(mode == GatherScatterMode.FILL_OR_DROP and isinstance(fill_value, int | float))
        filler = np.array(fill_value).astype(dtype_of(operand))
        require(filler.dtype.kind == "f" or filler == fill_value)
    gather = _gathering(shape_of(operand), shape_of(indices), dimension_numbers, slice_sizes, filler)
    copying = _SECONDS_PER_WINDOW * size_of(indices) + _SECONDS_PER_GATHERED * size_of(equation.outvars[0])
    return Costed(gather, 8 * SECONDS_PER_CALL + copying)


def _gathering(
    shape: tuple[int, ...],
    index_shape: tuple[int, ...],
    dimensions: GatherDimensionNumbers,
    sizes: tuple[int, ...],
    filler: Any,
) -> Function:
    """The function `(operand, indices)`. A window that sticks out is filled if there is a `filler`, and else moved."""
    moved, batched = list(dimensions.start_index_map), list(dimensions.operand_batching_dims)
    spanned = [axis for axis in range(len(shape)) if axis not in (*dimensions.collapsed_slice_dims, *batched)]
    batch_shape, last_starts = index_shape[:-1], np.array([shape[axis] - sizes[axis] for axis in moved], int)
    n_batch, rank = len(batch_shape), len(batch_shape) + len(spanned)
    # The result is found with its batch axes first.
    order = np.argsort([*(axis for axis in range(rank) if axis not in dimensions.offset_dims), *dimensions.offset_dims])
    along_batches = [np.indices(batch_shape, sparse=True)[axis] for axis in dimensions.start_indices_batching_dims]
    all_windows = (*(last_starts + 1), *(shape[axis] for axis in batched), *(sizes[axis] for axis in spanned))
    axes = moved + batched + spanned
    is_permutation = sorted(axes) == list(range(len(shape))) and all_windows == tuple(shape[axis] for axis in axes)
    result_shape = (*batch_shape, *(sizes[axis] for axis in spanned))

    def gather(operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
        starts = np.minimum(np.maximum(indices, 0), last_starts, dtype=int, casting="unsafe")
        if is_permutation:
            windows = operand.transpose(axes)
        else:
            windows = as_strided(operand, all_windows, [operand.strides[axis] for axis in axes], writeable=False)
        found = windows[(*(starts[..., at] for at in range(len(moved))), *along_batches)]
        if found.shape != result_shape:
            found = np.broadcast_to(found, result_shape)
        if filler is not None and (outside := starts != indices).any():
            found = np.where(outside.any(axis=-1).reshape(batch_shape + (1,) * len(spanned)), filler, found)
        return found.transpose(order)

    def take(operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return operand.take(indices[..., 0], moved[0], mode="clip")

    if not math.prod(result_shape):
        return lambda operand, _: np.zeros(result_shape, operand.dtype).transpose(order)
    # Indexing along one axis, which leaves the axes in their order, is the commonest case and has a quicker way.
    if is_permutation and filler is None and len(moved) == 1 and not batched:
        in_place = [axis for axis in range(rank) if not moved[0] <= axis < moved[0] + n_batch]
        if list(dimensions.offset_dims) == in_place:
            return take
    return gather


def _scatter(
    combine: np.ufunc | None,
    equation: JaxprEqn,
    update_jaxpr: Any,
    update_consts: Any,
    dimension_numbers: Any,
    indices_are_sorted: bool,
    unique_indices: bool,
    mode: GatherScatterMode,
) -> Function:
    """The places to write to are gathered from an array of all places."""
    require(mode in (*_CLAMPING, GatherScatterMode.FILL_OR_DROP) and (combine or update_jaxpr is None))
    shape, index_shape, update_shape = map(shape_of, equation.invars)
    window_dims, inserted, moved, batched, index_batched = dimension_numbers
    require(math.prod(shape))
    window = iter(update_shape[axis] for axis in window_dims)
    sizes = tuple(1 if axis in (*inserted, *batched) else next(window) for axis in range(len(shape)))
    dimensions = GatherDimensionNumbers(window_dims, inserted, moved, batched, index_batched)
    spare = math.prod(shape)  # one more place, which takes the dropped updates
    places_of = _gathering(shape, index_shape, dimensions, sizes, None if mode == GatherScatterMode.CLIP else spare)

    def scatter(operand: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        places = places_of(np.arange(spare).reshape(shape), indices).ravel()
        flat = np.empty(spare + 1, operand.dtype)
        flat[:-1], flat[-1] = operand.ravel(), 0
        if combine is None:
            flat[places] = updates.ravel()
        else:
            combine.at(flat, places, updates.ravel())
        return flat[:-1].reshape(shape)

    return scatter


for _name, _combine in {"scatter": None, "scatter-add": np.add, "scatter-mul": np.multiply}.items():
    rule(_name, nanoseconds=4, calls=14)(partial(_scatter, _combine))
