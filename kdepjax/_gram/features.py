"""A Gram matrix FᵀF by its features, which are computed a block of rows at a time and never stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from kdepjax._numerics.arithmetic import einsum
from kdepjax._numerics.batching import map_over, sum_over

BLOCK_ELEMENTS = 2**18


@dataclass(frozen=True)
class Features:
    """`at` maps m row numbers to shape (rank, m). If there is a `count`, rows from there on are padding."""

    at: Callable[[Array], Array]
    rank: int
    n: int
    count: Array | None = None

    @classmethod
    def of(cls, stored: Array, count: Array | None = None) -> "Features":
        """From an array of shape (n, rank)."""
        return cls(lambda rows: stored[rows].T, stored.shape[1], len(stored), count)

    def map(self, function: Callable[[Array], Array]) -> "Features":
        return replace(self, at=lambda rows: function(self.at(rows)))

    def take(self, order: Array) -> "Features":
        return replace(self, at=lambda rows: self.at(order[rows]))

    def stored(self) -> Array:
        """Shape (n, rank)."""
        return self.per_row(lambda rows: self.at(rows).T)

    def mean(self) -> Array:
        """Shape (rank, 1). Taken about one row, so that it is exact for constant features."""
        first = self.at(jnp.zeros(1, jnp.int32))
        total = self.sum(lambda rows, used: jnp.sum(used * (self.at(rows) - first), axis=1, keepdims=True))
        return first + total / jnp.asarray(self.n if self.count is None else self.count, total.dtype)

    def times(self, other: "Features") -> Array:
        """F·Gᵀ, of shape (rank, other's rank)."""
        return self.sum(lambda rows, used: einsum("an,bn->ab", self.at(rows), used * other.at(rows)))

    def sum(self, function: Callable[[Array, Array], Any], item_size: int = 1) -> Any:
        """Of `function(rows, used)` over blocks of rows, where `used` is false for padding."""
        size, n_steps = self._blocks(item_size)

        def of_block(step: Array) -> Any:
            rows = step * size + jnp.arange(size, dtype=jnp.int32)
            return function(jnp.minimum(rows, self.n - 1), rows < (self.n if self.count is None else self.count))

        return sum_over(of_block, n_steps)

    def per_row(self, function: Callable[[Array], Array]) -> Array:
        """`function(rows)` for all rows, a block at a time."""
        size, n_steps = self._blocks()
        places = jnp.arange(size, dtype=jnp.int32)
        blocks = map_over(lambda step: function(jnp.minimum(step * size + places, self.n - 1)), n_steps)
        return blocks.reshape(-1, *blocks.shape[2:])[: self.n]

    def _blocks(self, item_size: int = 1) -> tuple[int, int]:
        n_steps = -(-self.n // max(BLOCK_ELEMENTS // max(self.rank, item_size, 32), 64))
        return -(-self.n // n_steps), n_steps
