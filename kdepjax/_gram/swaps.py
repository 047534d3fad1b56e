"""Any number of permutations of low-rank features, for about the price of one cross-product.

The shuffled rows form tuples of 2^k, and the tuples form groups. A swap sends y's row b of each tuple to place b XOR t,
with one t for each group. Swaps form a group, so a test on random ones is exact. A Walsh-Hadamard transform along the
tuples turns each swap into a change of signs: F·Gᵀ becomes Σ ±D, over one matrix D for each group and frequency.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.matrix import BLOCK_ELEMENTS
from kdepjax._gram.rotations import KernelPairs
from kdepjax._numerics.arithmetic import einsum
from kdepjax._numerics.batching import map_over, sum_over
from kdepjax._numerics.orders import nth_key, pseudo_random_rows

_SHUFFLE_STREAM, _SIGN_STREAM = 0, 1

Values = Callable[[Array], list[Array]]
"""From m row numbers to each kernel's features, of shape (rank, m)."""


class Swaps(NamedTuple):
    """Larger tuples cost more per row, and waste less power: about one row in each tuple goes unused."""

    key: Array
    n: int
    tuple_size: int
    n_groups: int
    drops_means: bool  # leaves out frequency 0, which holds the features' means

    def terms(self, xs: Values, ys: Values, pairs: KernelPairs, rank: int) -> list[Array]:
        """The matrices D for each pair of kernels: shape (terms, x's rank, y's rank)."""
        size, n_tuples = self.tuple_size, self.n // self.tuple_size
        per_group = -(-n_tuples // self.n_groups)
        n_steps = -(-per_group // max(BLOCK_ELEMENTS // (rank * size), 64))
        per_step = -(-per_group // n_steps)

        def of_block(group: Array, step: Array) -> list[Array]:
            tuples = (step * per_step + jnp.arange(per_step, dtype=jnp.int32)) * self.n_groups + group
            places = jnp.minimum(tuples, n_tuples - 1) * size + jnp.arange(size, dtype=jnp.int32)[:, None]
            rows = self._rows_at(places.ravel())

            def transformed(block: Array) -> Array:
                waves = self._waves(block.dtype).T / math.sqrt(size)
                return einsum("wb,rbt->wrt", waves, block.reshape(-1, size, per_step))

            of_x = list(map(transformed, xs(rows)))
            of_y = [transformed(block) * (tuples < n_tuples) for block in ys(rows)]
            return [einsum("wat,wbt->wab", of_x[p], of_y[q]) for p, q in zip(*pairs, strict=True)]

        groups = map_over(lambda group: sum_over(lambda step: of_block(group, step), n_steps), self.n_groups)
        return [terms.reshape(-1, *terms.shape[2:]) for terms in groups]

    def left_over(self) -> Array:
        """The rows that fill no tuple, and never move."""
        return self._rows_at(jnp.arange(self.n - self.n % self.tuple_size, self.n))

    def signs(self, count: int, dtype: jnp.dtype) -> Callable[[Array], Array]:
        """Those of the terms: at 0 in the observed arrangement, and then under each random swap."""
        key, waves = nth_key(self.key, _SIGN_STREAM), self._waves(dtype)
        choices = jax.random.randint(key, (count, self.n_groups), 0, self.tuple_size, jnp.int32).at[0].set(0)
        return lambda index: waves[choices[index]].ravel()

    def _waves(self, dtype: jnp.dtype) -> Array:
        return jnp.asarray(hadamard_matrix(self.tuple_size)[:, int(self.drops_means) :], dtype)

    def _rows_at(self, places: Array) -> Array:
        return pseudo_random_rows(nth_key(self.key, _SHUFFLE_STREAM), places, self.n)


def hadamard_matrix(size: int) -> np.ndarray:
    places = np.arange(size)
    return (-1.0) ** np.bitwise_count(places[:, None] & places)
