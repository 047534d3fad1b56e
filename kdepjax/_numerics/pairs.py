"""Blocks of pairs of rows: the places at which a symmetric n × n matrix is evaluated without being stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._numerics.arithmetic import computed_once, einsum, rows_at
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.derivatives import has_change
from kdepjax._numerics.distances import Points
from kdepjax._numerics.pytree import Pytree

NARROW_WIDTH = 16  # up to this many columns, working pair by pair beats a matrix product
_MOST_AT_ONCE = 2**28  # values of all pairs of a block. Only a GPU's blocks have more
_WIDE_WIDTH = 100  # beyond this many, transposing a block takes less time than multiplying it by the rows


@dataclass(frozen=True, kw_only=True)
class Pairs(ABC):
    """A block of pairs (i, j). Each method takes `rows` of shape (n, ...) and works on (rows[i], rows[j])."""

    order: Array | None = None

    def through(self, order: Array) -> Self:
        """The same pairs, taken from `rows[order]`."""
        return replace(self, order=order if self.order is None else order[self.order])

    def ends(self, rows: Array) -> tuple[Array, Array]:
        """Both ends of each pair. The block's axes come last, where they vectorise, and broadcast together."""
        return self._ends(jnp.moveaxis(self._ordered(rows), 0, -1))

    def map(self, function: Callable[[Array, Array], Array], rows: Array, item_size: int = 0) -> Array:
        """The function of each pair. It works on a few times `item_size` values, which is by default a row's."""
        size, places = item_size or math.prod(rows.shape[1:]), self.ends(jnp.arange(len(rows)))
        n_pairs = math.prod(jnp.broadcast_shapes(*(end.shape for end in places)))
        if size > NARROW_WIDTH or size * n_pairs > _MOST_AT_ONCE:
            left, right = jnp.broadcast_arrays(*places)
            both = (left.ravel(), right.ravel())
            values = batched_map(lambda at: function(rows[at[0]], rows[at[1]]), both, item_size=8 * size)
            return values.reshape(left.shape)
        left, right = self.ends(rows)
        return _broadcast_call(function, left, right, left.ndim - rows.ndim + 1)

    def inner_products(self, rows: Array) -> Array:
        if rows.shape[1] > NARROW_WIDTH:
            return self._inner_products(self._ordered(rows))
        left, right = self.ends(rows)
        return jnp.sum(left * right, axis=0)

    def squared_distances(self, points: Points) -> Array:
        if points.rows.shape[1] <= NARROW_WIDTH:
            return points.by_differences(self.ends)
        return points.by_products(self.ends, self.inner_products)

    def _ordered(self, rows: Array) -> Array:
        return rows if self.order is None else rows_at(rows, self.order)

    @abstractmethod
    def _ends(self, columns: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def _inner_products(self, rows: Array) -> Array: ...


class Entries(Pytree):
    """A symmetric matrix as a recipe: on any block, its entries are `function(pairs, *operands, **settings)`.

    A stack of matrices puts its axis before those of the block.
    """

    _static = ("function", "settings")

    def __init__(self, function: Callable[..., Array], *operands: Any, **settings: Any) -> None:
        self.function, self.operands, self.settings = function, operands, settings

    def __call__(self, pairs: Pairs) -> Array:
        return self.function(pairs, *self.operands, **self.settings)

    @classmethod
    def pointwise(cls, operation: Callable[..., Array], *operands: Any, **settings: Any) -> "Entries":
        """`operation(*operands, **settings)`, where each operand that is a matrix is read on the block."""
        return cls(_pointwise, *operands, operation=operation, **settings)

    @classmethod
    def sums_of(cls, values: Array) -> "Entries":
        """values[i] + values[j]."""
        return cls(_sum_of_ends, values)

    @classmethod
    def of_matrix(cls, matrix: Array, rows: Array | None = None) -> "Entries":
        """matrix[i, j], or matrix[rows[i], rows[j]]."""
        return cls(_look_up, matrix, rows)

    def through(self, order: Array) -> "Entries":
        """The matrix with its rows and columns taken in this order."""
        return Entries(_through, self, order)


class Geometry(Entries):
    """A matrix that comes from one product of its `rows`. So does its gradient, which a sweep makes use of."""

    @property
    @abstractmethod
    def rows(self) -> Array: ...

    @abstractmethod
    def slopes(self, rows: Array, times_rows: Array, row_sums: Array) -> Array:
        """The gradient of Σ G_ij·M_ij in these rows as left ends, from G times the right ends and G's row sums."""


class SquaredDistances(Geometry):
    def __init__(self, points: Points) -> None:
        self.points = points

    def __call__(self, pairs: Pairs) -> Array:
        return pairs.squared_distances(self.points)

    @property
    def rows(self) -> Array:
        return self.points.rows

    def slopes(self, rows: Array, times_rows: Array, row_sums: Array) -> Array:
        return 2 * (row_sums[:, None] * rows - times_rows)


class InnerProducts(Geometry):
    def __init__(self, rows: Array) -> None:
        self._rows = rows

    def __call__(self, pairs: Pairs) -> Array:
        return pairs.inner_products(self.rows)

    @property
    def rows(self) -> Array:
        return self._rows

    def slopes(self, rows: Array, times_rows: Array, row_sums: Array) -> Array:
        return times_rows


def _pointwise(pairs: Pairs, *operands: Any, operation: Callable[..., Array], **settings: Any) -> Array:
    return operation(*(operand(pairs) if isinstance(operand, Entries) else operand for operand in operands), **settings)


def _sum_of_ends(pairs: Pairs, values: Array) -> Array:
    return jnp.add(*pairs.ends(values))


def _look_up(pairs: Pairs, matrix: Array, rows: Array | None) -> Array:
    if rows is None and isinstance(pairs, Tile) and pairs.order is None and pairs.is_contiguous:
        return matrix[..., _as_slice(pairs.left), _as_slice(pairs.right)]
    left, right = pairs.ends(jnp.arange(matrix.shape[-1], dtype=jnp.int32) if rows is None else rows)
    return matrix[..., left, right]


def _through(pairs: Pairs, entries: Entries, order: Array) -> Array:
    return entries(pairs.through(order))


@dataclass(frozen=True)
class Tile(Pairs):
    """Every row in `left` with every row in `right`: shape (len(left), len(right)). Both are slices or indices."""

    left: Any = ...
    right: Any = ...

    @property
    def is_contiguous(self) -> bool:
        return all(end is ... or isinstance(end, slice) for end in (self.left, self.right))

    def squared_distances(self, points: Points) -> Array:
        left, right = self.rows_of(self._ordered(points.rows))
        if points.resolution == math.inf and left.shape[1] <= NARROW_WIDTH:
            value = points.by_differences(self.ends)
        elif points.is_narrow:
            value = points.by_differences(self._ends_to_read)
        else:
            value = self._by_products(points)
        if left.shape[1] <= 1:  # on a line, some rows lie so close that a product would lose their derivative
            return value
        if self.left is self.right is ... and left.shape[1] > _WIDE_WIDTH:
            return _as_distances(value, left, None)
        return _as_distances(value, left, right)

    def _by_products(self, points: Points) -> Array:
        return points.by_products(self.ends, self._products_of)

    def _products_of(self, rows: Array) -> Array:
        return self._inner_products(self._ordered(rows))

    def _ends_to_read(self, rows: Array) -> tuple[Array, Array]:
        """The right ends' columns lie ready one after another, or the loop over a block would not vectorise."""
        left, right = self.ends(rows)
        return left, computed_once(right) if rows.ndim > 1 else right

    def ends(self, rows: Array) -> tuple[Array, Array]:
        left, right = (jnp.moveaxis(end, 0, -1) for end in self.rows_of(self._ordered(rows)))
        return left[..., :, None], right[..., None, :]

    def _ends(self, columns: Array) -> tuple[Array, Array]:
        return replace(self, order=None).ends(jnp.moveaxis(columns, -1, 0))

    def _inner_products(self, rows: Array) -> Array:
        return einsum("id,jd->ij", *self.rows_of(rows))

    def rows_of(self, rows: Array) -> tuple[Array, Array]:
        """The left ones and the right ones, which are not yet put in `order`."""
        return _pick(rows, self.left, 0), _pick(rows, self.right, 0)


@dataclass(frozen=True)
class Matched(Pairs):
    """Row left[k] with row right[k]: shape (len(left),). By default, each row with itself."""

    left: Any = ...
    right: Any = ...

    def squared_distances(self, points: Points) -> Array:
        rows = self._ordered(points.rows)
        if self.left is self.right is ...:
            return jnp.zeros(len(rows), rows.dtype)
        return jnp.sum(jax.lax.square(_pick(rows, self.left, 0) - _pick(rows, self.right, 0)), axis=1)

    def _ends(self, columns: Array) -> tuple[Array, Array]:
        return _pick(columns, self.left), _pick(columns, self.right)

    def _inner_products(self, rows: Array) -> Array:
        return jnp.sum(rows[self.left] * rows[self.right], axis=1)


@jax.custom_jvp
def _as_distances(value: Array, left: Array, right: Array | None) -> Array:
    """The squared distances between these rows, or else among the left ones, with a faster derivative."""
    return value


def _as_distances_jvp(primals: tuple[Array, Array, Any], tangents: tuple[Any, Any, Any]) -> tuple[Array, Array]:
    """2(a − b)·(da − db) by one matrix product for each end that moves, whose transpose is the gradient."""
    (_, a, b), (_, da, db) = primals, tangents

    def norms(rows: Array, change: Array) -> Array:
        return 2 * jnp.sum(rows * change, axis=1)

    terms = [norms(a, da)[:, None] + einsum("id,jd->ij", -2 * da, a if b is None else b)] if has_change(da) else []
    if b is None:
        terms.append(terms[0].T)
    elif has_change(db):
        terms.append(norms(b, db)[None] + einsum("di,dj->ij", a.T, -2 * db.T))
    return _as_distances(*primals), sum(terms[1:], terms[0])


_as_distances.defjvp(_as_distances_jvp, symbolic_zeros=True)


def _as_slice(index: Any) -> slice:
    return slice(None) if index is ... else index


def _pick(values: Array, index: Any, axis: int = -1) -> Array:
    return values if index is ... else rows_at(values, index if axis == 0 else (..., index))


def _broadcast_call(function: Callable[[Array, Array], Array], left: Array, right: Array, n_axes: int) -> Array:
    """Maps over the last `n_axes` axes, without repeating an end along an axis where it has length 1."""
    if n_axes == 0:
        value = jnp.asarray(function(left, right))
        if value.size != 1:
            raise ValueError(f"a kernel or metric must return one number for a pair of rows, got shape {value.shape}")
        return value.reshape(())
    size = max(left.shape[-1], right.shape[-1])
    axes = [-1 if end.shape[-1] == size else None for end in (left, right)]
    ends = [end if axis else end[..., 0] for end, axis in zip((left, right), axes, strict=True)]
    return jax.vmap(lambda a, b: _broadcast_call(function, a, b, n_axes - 1), axes, out_axes=-1)(*ends)
