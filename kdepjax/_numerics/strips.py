"""The sweep over a symmetric n × n matrix: strips of rows, so that memory is linear in n, under `grad` too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics.batching import sum_over
from kdepjax._numerics.pairs import Tile

# These three were chosen on the sweep of `python -m bench losses`.
WHOLE_ROWS = 600  # up to here one tile beats a loop
_STRIP_ELEMENTS = 2**18  # enough for XLA to use its threads, and still within the cache
_FEWEST_ROWS = 128  # on fewer, matrix products wait for memory


@dataclass(frozen=True, kw_only=True)
class Strip(Tile):
    """A tile of a sweep. Pass its blocks through `counted` before they are summed.

    Attributes:
        places: the row numbers of both ends, of shapes (t, 1) and (1, m). Padding has numbers from n on.
        is_folded: the first t columns are the strip's own rows, and each later entry stands for its mirror image too.
    """

    n: int
    places: tuple[Array, Array]
    count: Array | int | None = None
    is_folded: bool = False

    def counted(self, block: Array) -> Array:
        """Clears the diagonal, and the rows from `count` on."""
        i, j = self.places
        return jnp.where((i != j) if self.count is None else (i != j) & (i < self.count) & (j < self.count), block, 0)

    def total(self, block: Array, weights: Any = 1.0) -> Array:
        """This strip's part of Σ M_ij·weights_j, for each matrix of a stack. One weight may stand for all."""
        height, width = block.shape[-2:]
        weights = self.ends(weights)[1][0] if np.ndim(weights) else weights
        if self.is_folded:
            weights = weights * np.where(np.arange(width) < height, 1, 2).astype(block.dtype)
        return jnp.sum(block.sum(axis=-2) * weights, axis=-1)  # XLA adds down the columns several times faster

    def row_sums(self, block: Array, weights: Array | None = None) -> Array:
        """This strip's part of Σ_j M_ij·weights_j in a `sweep`: shape (n,), or (n, matrices) for a stack."""
        by_row, by_column = (block, block) if weights is None else (block * end for end in self.ends(weights))
        mirrored = by_row.sum(axis=-2).T
        if not self.is_folded:
            return mirrored
        sums = jnp.concatenate([by_column.sum(axis=-1).T, mirrored[block.shape[-2] :]])
        return (
            jnp.zeros((self.n, *sums.shape[1:]), sums.dtype)
            .at[self.places[1][0]]
            .add(sums, mode="drop", wrap_negative_indices=False)
        )

    def _rows(self, rows: Array) -> tuple[Array, Array]:
        left, right = super()._rows(rows)
        return right[: len(left)] if self.is_folded else left, right


def sweep(
    function: Callable[[Strip], Any],
    n: int,
    *,
    count: Array | None = None,
    whole: bool = False,
    among: range | None = None,
) -> Any:
    """The sum of `function` over strips that hold each pair of n rows once, or each pair `among` some of them.

    The rows form a ring of an odd number of stretches, and each stretch meets itself and the half that follow it.
    """
    rows = among or range(n)
    if whole or len(rows) <= WHOLE_ROWS:
        return function(_tile(n, rows, rows, count))
    n_steps = max(-(-len(rows) // _height(len(rows) // 2)), 3) | 1
    height = -(-len(rows) // n_steps)
    ring, reach = np.int32(n_steps * height), (n_steps + 1) // 2 * height
    end = rows.stop if count is None and ring > len(rows) else count

    def of_strip(step: Array) -> Any:
        places = rows.start + jax.lax.rem(step * height + jnp.arange(reach, dtype=jnp.int32), ring)
        right, ends = jnp.minimum(places, rows.stop - 1), (places[:height, None], places[None])
        return function(Strip(right[:height], right, n=n, places=ends, count=end, is_folded=True))

    return sum_over(of_strip, n_steps)


def sweep_rows(function: Callable[[Strip], Any], rows: range, n: int) -> Any:
    """The sum of `function` over strips that together hold these rows of the matrix in full."""
    if len(rows) * n <= WHOLE_ROWS**2:
        return function(_tile(n, rows, range(n)))
    n_steps = -(-len(rows) // _height(n))
    height = -(-len(rows) // n_steps)

    def of_strip(step: Array) -> Any:
        left = rows.start + step * height + jnp.arange(height, dtype=jnp.int32)
        count = None if n_steps * height == len(rows) else n
        places = jnp.where(left < rows.stop, left, n)[:, None], jnp.arange(n, dtype=jnp.int32)[None]
        return function(Strip(jnp.minimum(left, n - 1), n=n, places=places, count=count))

    return sum_over(of_strip, n_steps)


def _tile(n: int, left: range, right: range, count: Array | None = None) -> Strip:
    i, j = (jnp.arange(rows.start, rows.stop, dtype=jnp.int32) for rows in (left, right))
    ends = [... if len(rows) == n else slice(rows.start, rows.stop) for rows in (left, right)]
    return Strip(*ends, n=n, places=(i[:, None], j[None]), count=count)


def _height(width: int) -> int:
    return max(_STRIP_ELEMENTS // width, _FEWEST_ROWS)
