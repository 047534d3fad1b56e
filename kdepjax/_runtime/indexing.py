"""NumPy rules for reading and writing at computed places.

A *rule* takes an equation of a jaxpr and its parameters, and returns a NumPy function of the operands that does the
same as XLA. `require` turns the equation down, and leaves it to JAX, unless its condition holds. The costs serve to
decide when to compile: `calls` is about the number of NumPy calls, and `nanoseconds` the time per element beyond that
of compiled code. A rule that returns a `Costed` gives its whole time in seconds instead.

XLA reads (gathers) and writes (scatters) *windows*, which are blocks of a fixed size whose starts come from an array of
indices. A window that sticks out of the array is moved back inside or dropped, depending on the mode. `_gathering` does
this for a gather. A scatter reuses it, to gather the flat positions that it must write to.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy
from jax.extend.core import JaxprEqn
from jax.lax import GatherDimensionNumbers, GatherScatterMode
from numpy.lib.stride_tricks import as_strided

from kdepjax._runtime.program import SECONDS_PER_CALL
from kdepjax._runtime.rules import Costed, Function, dtype_of, require, rule, shape_of, size_of

_CLAMPING = GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS
_MANY_UPDATES = 2**17  # from here on a sparse product repays the import of `scipy.sparse`
_SECONDS_PER_WINDOW, _SECONDS_PER_GATHERED = 6e-9, 0.4e-9


def _window(starts: Sequence[np.ndarray], sizes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The slices of one window, moved back inside an array of this shape if it sticks out."""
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
    filler: np.ndarray | int | None,
) -> Function:
    """The function `(operand, indices)` that gathers windows of these `sizes` from an operand of this `shape`.

    A window that sticks out is replaced by the `filler` if there is one, and is otherwise shifted back inside.
    """
    # The indices choose a start along the operand's `indexed` axes. Its `batched` axes run in step with axes of the
    # indices, and its `spanned` axes are those of a window that stay in the result.
    indexed, batched = list(dimensions.start_index_map), list(dimensions.operand_batching_dims)
    spanned = [axis for axis in range(len(shape)) if axis not in (*dimensions.collapsed_slice_dims, *batched)]
    batch_shape = index_shape[:-1]
    last_starts = np.array([shape[axis] - sizes[axis] for axis in indexed], int)
    n_batch, rank = len(batch_shape), len(batch_shape) + len(spanned)
    limits = last_starts.reshape(len(indexed), *[1] * n_batch)

    # The result is found with its batch axes first, and `order` then puts its axes where XLA has them.
    batch_axes = [axis for axis in range(rank) if axis not in dimensions.offset_dims]
    order = np.argsort([*batch_axes, *dimensions.offset_dims])
    along_batches = [np.indices(batch_shape, sparse=True)[axis] for axis in dimensions.start_indices_batching_dims]

    # This is the shape of a view that holds every possible window. Often a transpose of the operand is that view.
    all_windows = (*(last_starts + 1), *(shape[axis] for axis in batched), *(sizes[axis] for axis in spanned))
    axes = indexed + batched + spanned
    is_permutation = sorted(axes) == list(range(len(shape))) and all_windows == tuple(shape[axis] for axis in axes)
    result_shape = (*batch_shape, *(sizes[axis] for axis in spanned))

    def gather(operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
        asked = indices.transpose(n_batch, *range(n_batch))  # NumPy is slow along a short last axis
        starts = np.minimum(np.maximum(asked, 0, order="C"), limits, dtype=int, casting="unsafe")
        if is_permutation:
            windows = operand.transpose(axes)
        else:
            windows = as_strided(operand, all_windows, [operand.strides[axis] for axis in axes], writeable=False)
        found = windows[(*starts, *along_batches)]
        if found.shape != result_shape:
            found = np.broadcast_to(found, result_shape)
        if filler is not None and (outside := starts != asked).any():
            found = np.where(outside.any(axis=0).reshape(batch_shape + (1,) * len(spanned)), filler, found)
        return found.transpose(order)

    def take(operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if not operand.flags.c_contiguous:  # `np.take` would first copy all of it
            return gather(operand, indices)
        return operand.take(indices[..., 0], axis=indexed[0], mode="clip")

    if not math.prod(result_shape):
        return lambda operand, _: np.zeros(result_shape, operand.dtype).transpose(order)
    # Indexing along one axis, which leaves the axes in their order, is the commonest case and has a quicker way.
    if is_permutation and filler is None and len(indexed) == 1 and not batched:
        in_place = [axis for axis in range(rank) if not indexed[0] <= axis < indexed[0] + n_batch]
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
    """Writes updates into a copy of the operand, or joins them to it with `combine`.

    The places to write to are gathered from an array that holds each place's own flat position.
    """
    # A plain scatter with an `update_jaxpr` joins old and new values by a function that no ufunc here stands for.
    require(mode in (*_CLAMPING, GatherScatterMode.FILL_OR_DROP) and (combine or update_jaxpr is None))
    shape, index_shape, update_shape = map(shape_of, equation.invars)
    window_dims, inserted, indexed, batched, index_batched = dimension_numbers
    require(math.prod(shape))

    # These are the sizes and the axes of the gather that reads the same windows.
    window = iter(update_shape[axis] for axis in window_dims)
    sizes = tuple(1 if axis in (*inserted, *batched) else next(window) for axis in range(len(shape)))
    dimensions = GatherDimensionNumbers(window_dims, inserted, indexed, batched, index_batched)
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

    def add_rows(operand: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        """Whole rows are summed by class far more quickly in a product with a sparse matrix of indicators."""
        (kept,) = np.nonzero((indices[:, 0] >= 0) & (indices[:, 0] < len(operand)))
        ones, size = np.ones(len(kept), operand.dtype), (len(operand), len(updates))
        return operand + scipy.sparse.csc_array((ones, (indices[kept, 0], kept)), size) @ updates

    takes_rows = len(shape) == len(index_shape) == 2 and (indexed, window_dims, batched) == ((0,), (1,), ())
    is_sum = combine is np.add and mode != GatherScatterMode.CLIP and sizes == (1, *shape[1:])
    return add_rows if takes_rows and is_sum and math.prod(update_shape) > _MANY_UPDATES else scatter


for _name, _combine in {"scatter": None, "scatter-add": np.add, "scatter-mul": np.multiply}.items():
    rule(_name, nanoseconds=4, calls=14)(partial(_scatter, _combine))
