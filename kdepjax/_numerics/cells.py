"""Fixed effects: a mean, and where the rows allow it slopes, for each cell of a partition of the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._numerics.arithmetic import safe_divide, safe_sqrt

_ROWS_PER_TERM = 3


class Cells(NamedTuple):
    cell: Array  # (n,), below n
    directions: Array  # (terms, n): within each cell orthonormal, or 0

    @classmethod
    def of(cls, cell: Array, columns: Array) -> "Cells":
        """With a slope on each of `columns`, (d, n), of variance 1 or 0. One cell alone gets only its mean."""
        sizes = _cell_sums(jnp.ones_like(columns[0]), cell)
        empty = jnp.zeros((1 + len(columns), len(cell)), columns.dtype)

        def add_slope(term: Array, directions: Array) -> Array:
            left = cls(cell, directions).remove(columns[term - 1][None])[0]
            norms = _cell_sums(left**2, cell)
            n_terms = 1 + jnp.sum(_cell_sums(directions.T**2, cell), axis=1)
            fits = (norms > 1e-4 * sizes) & (sizes > _ROWS_PER_TERM * n_terms - 0.5) & (sizes < len(cell))
            return directions.at[term].set(safe_divide(left, safe_sqrt(jnp.where(fits, norms, 0))))

        return cls(cell, jax.lax.fori_loop(1, len(empty), add_slope, empty.at[0].set(sizes**-0.5)))

    def leverage(self) -> Array:
        return jnp.sum(self.directions**2, axis=0)

    def remove(self, values: Array) -> Array:
        """The residuals of `values`, (k, n)."""

        def project(values: Array, direction: Array) -> tuple[Array, None]:
            return values - direction[:, None] * _cell_sums(direction[:, None] * values, self.cell), None

        return jax.lax.cond(
            jnp.all(self.cell == self.cell[0]),
            lambda: values - values.mean(axis=1, keepdims=True),
            lambda: jax.lax.scan(project, values.T, self.directions)[0].T,
        )


def _cell_sums(values: Array, cell: Array) -> Array:
    return jnp.zeros_like(values).at[cell].add(values)[cell]
