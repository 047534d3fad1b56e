"""Blocks of pairs of rows: the places at which a symmetric n × n matrix is evaluated without being stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._numerics.arithmetic import einsum, epsilon_of, rows_at, sum_of_squares
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.pytree import Pytree

NARROW_WIDTH = 16  # up to this many columns, working pair by pair beats a matrix product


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

    def map(self, function: Callable[[Array, Array], Array], rows: Array) -> Array:
        width = math.prod(rows.shape[1:])
        if width > NARROW_WIDTH:
            left, right = jnp.broadcast_arrays(*self.ends(jnp.arange(len(rows))))
            both = (left.ravel(), right.ravel())
            values = batched_map(lambda at: function(rows[at[0]], rows[at[1]]), both, item_size=8 * width)
            return values.reshape(left.shape)
        left, right = self.ends(rows)
        return _broadcast_call(function, left, right, left.ndim - rows.ndim + 1)

    def inner_products(self, rows: Array) -> Array:
        if rows.shape[1] > NARROW_WIDTH:
            return self._inner_products(self._ordered(rows))
        left, right = self.ends(rows)
        return jnp.sum(left * right, axis=0)

    def squared_distances(self, rows: Array) -> Array:
        """Wide rows must be centred, or their norms swamp their distances."""
        if rows.shape[1] <= NARROW_WIDTH:
            return self._squared_differences(rows)
        norms = jnp.add(*self.ends(jnp.sum(rows**2, axis=1)))
        squared = norms - 2 * self.inner_products(rows)
        # Equal rows come out as rounding noise, which a root would magnify.
        return jnp.where(squared <= 16 * epsilon_of(rows) * norms, 0, squared)

    def _squared_differences(self, rows: Array) -> Array:
        return sum_of_squares(jnp.subtract(*self.ends(rows)))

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


def _pointwise(pairs: Pairs, *operands: Any, operation: Callable[..., Array], **settings: Any) -> Array:
    return operation(*(own(pairs) if isinstance(own, Entries) else own for own in operands), **settings)


def _sum_of_ends(pairs: Pairs, values: Array) -> Array:
    return jnp.add(*pairs.ends(values))


def _look_up(pairs: Pairs, matrix: Array, rows: Array | None) -> Array:
    if rows is None and isinstance(pairs, Tile) and pairs.order is None and pairs.left is pairs.right is ...:
        return matrix
    left, right = pairs.ends(jnp.arange(matrix.shape[-1], dtype=jnp.int32) if rows is None else rows)
    return matrix[..., left, right]


def _through(pairs: Pairs, entries: Entries, order: Array) -> Array:
    return entries(pairs.through(order))


@dataclass(frozen=True)
class Tile(Pairs):
    """Every row in `left` with every row in `right`: shape (len(left), len(right)). Both are slices or indices."""

    left: Any = ...
    right: Any = ...

    def _ends(self, columns: Array) -> tuple[Array, Array]:
        return _pick(columns, self.left)[..., :, None], _pick(columns, self.right)[..., None, :]

    def _inner_products(self, rows: Array) -> Array:
        return einsum("id,jd->ij", rows[self.left], rows[self.right])

    def _squared_differences(self, rows: Array) -> Array:
        rows = self._ordered(rows)
        return _squared_differences(rows[self.left], rows[self.right])


@dataclass(frozen=True)
class Matched(Pairs):
    """Row left[k] with row right[k]: shape (len(left),). By default, each row with itself."""

    left: Any = ...
    right: Any = ...

    def _ends(self, columns: Array) -> tuple[Array, Array]:
        return _pick(columns, self.left), _pick(columns, self.right)

    def _inner_products(self, rows: Array) -> Array:
        return jnp.sum(rows[self.left] * rows[self.right], axis=1)


@jax.custom_jvp
def _squared_differences(left: Array, right: Array) -> Array:
    return sum_of_squares(left.T[:, :, None] - right.T[:, None, :])


@_squared_differences.defjvp
def _squared_differences_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """2(a − b)·(da − db) by thin matrix products, whose transposes are far cheaper than those of differences."""
    (a, b), (da, db) = primals, tangents
    ones_a, ones_b = jnp.ones_like(a[:, :1]), jnp.ones_like(b[:, :1])
    moved_a = einsum("id,jd->ij", jnp.hstack([da, jnp.sum(a * da, 1, keepdims=True)]), jnp.hstack([-b, ones_b]))
    moved_b = einsum("id,jd->ij", jnp.hstack([-a, ones_a]), jnp.hstack([db, jnp.sum(b * db, 1, keepdims=True)]))
    return _squared_differences(a, b), 2 * (moved_a + moved_b)


def _pick(columns: Array, index: Any) -> Array:
    return columns if index is ... else columns[..., index]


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
