"""Any number of permutations of low-rank features, for about the price of one cross-product.

The shuffled rows form tuples of 2^k, and the tuples form groups. A swap sends y's row b of each tuple to place b XOR t,
with one t for each group. Swaps form a group, so a test on random ones is exact. A Walsh-Hadamard transform along the
tuples turns each swap into a change of signs: F·Gᵀ becomes Σ ±D, over one matrix D for each group and frequency.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.centred import Centred, varying_part_of_whole
from kdepjax._gram.matrix import BLOCK_ELEMENTS, LowRank, pick
from kdepjax._gram.rotations import KernelPairs
from kdepjax._numerics.arithmetic import einsum, epsilon_of
from kdepjax._numerics.batching import batched_map, map_over, sum_over
from kdepjax._numerics.orders import nth_key, pseudo_random_rows

_SHUFFLE_STREAM, _SIGN_STREAM = 0, 1
_TIED = 256  # in units of rounding, which whitening magnifies
_MANY_ROWS = 2**17  # from here on the default tests take smaller tuples, since rows are plenty and time is not

Values = Callable[[Array], list[Array]]
"""From m row numbers to each kernel's features, of shape (rank, m)."""


def varying_parts_of_swaps(a: Centred, b: Centred, pairs: KernelPairs, key: Array, n_resamples: int) -> Array:
    """`varying_part` for the observed rows and then for random swaps: shape (1 + n_resamples, pairs)."""
    swaps = Swaps(key, a.gram.n, tuple_size=32, n_groups=16, drops_means=False)

    def with_excess(centred: Centred) -> Values:
        """The diagonal's excess rides along as one more feature."""
        features: Any = centred.features
        return lambda rows: list(map(jnp.vstack, zip(features.values(rows), centred.excess[rows].T, strict=True)))

    xs, ys = with_excess(a), with_excess(b)
    moving = swaps.terms(xs, ys, pairs, sum(a.gram.ranks))  # type: ignore[attr-defined]
    still_x, still_y = xs(swaps.left_over()), ys(swaps.left_over())
    still = [einsum("an,bn->ab", still_x[p], still_y[q])[None] for p, q in zip(*pairs, strict=True)]
    terms = [jnp.vstack(both) for both in zip(moving, still, strict=True)]
    norms = [_squared_norm(own[:, :-1, :-1]) for own in terms]

    def of_signs(signs: Array) -> tuple[Array, Array]:
        signs = jnp.pad(signs, (0, 1), constant_values=1)
        of_excess = [einsum("t,t->", signs, own[:, -1, -1]) for own in terms]
        return jnp.stack([norm(signs) for norm in norms]), jnp.stack(of_excess)

    wholes, of_excess = swaps.map(of_signs, n_resamples, a.unit.dtype)
    return varying_part_of_whole(a.select(pairs[0]), b.select(pairs[1]), wholes, of_excess)


def norms_of_swaps(x: LowRank, y: LowRank, pairs: KernelPairs, swaps: "Swaps", n_resamples: int) -> tuple[Array, Array]:
    """For features with whiteners: a statistic close to HSIC in one pass over the rows, and its rounding noise.

    The rows that fill no tuple, and the frequency that holds the means, are left out. So nothing needs centring.
    """
    assert x.whiteners and y.whiteners
    terms = swaps.terms(x.values, y.values, pairs, sum(x.ranks))
    whitened = [
        einsum("ia,tab,jb->tij", x.whiteners[p], own, y.whiteners[q]) for p, q, own in zip(*pairs, terms, strict=True)
    ]
    scale = pick(x.scale, pairs[0]) * pick(y.scale, pairs[1])
    noise = _TIED * epsilon_of(scale) * jnp.stack([jnp.sum(own**2) for own in whitened])
    norms = list(map(_squared_norm, whitened))
    values = swaps.map(lambda signs: scale * jnp.stack([norm(signs) for norm in norms]), n_resamples, scale.dtype)
    return values, scale * noise


class Swaps(NamedTuple):
    """Larger tuples cost more per row, and waste less power: about one row in each tuple goes unused."""

    key: Array
    n: int
    tuple_size: int
    n_groups: int
    drops_means: bool  # leaves out frequency 0, which holds the features' means

    @classmethod
    def without_means(cls, key: Array, n: int) -> "Swaps":
        return cls(key, n, *((32, 8) if n < _MANY_ROWS else (16, 16)), drops_means=True)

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

    def map(self, function: Callable[[Array], Any], n_resamples: int, dtype: jnp.dtype, item_size: int = 0) -> Any:
        """Of the terms' signs: in the observed arrangement, and then under each random swap, a batch at a time."""
        choices = jax.random.randint(
            nth_key(self.key, _SIGN_STREAM), (n_resamples + 1, self.n_groups), 0, self.tuple_size, jnp.int32
        )
        waves, size = self._waves(dtype), 2 * (self.n_groups * self.tuple_size + item_size)
        return batched_map(lambda own: function(waves[own].ravel()), choices.at[0].set(0), item_size=size)

    def _waves(self, dtype: jnp.dtype) -> Array:
        return jnp.asarray(hadamard_matrix(self.tuple_size)[:, int(self.drops_means) :], dtype)

    def _rows_at(self, places: Array) -> Array:
        return pseudo_random_rows(nth_key(self.key, _SHUFFLE_STREAM), places, self.n)


def hadamard_matrix(size: int) -> np.ndarray:
    places = np.arange(size)
    return (-1.0) ** np.bitwise_count(places[:, None] & places)


def _squared_norm(terms: Array) -> Callable[[Array], Array]:
    """The function from signs to ‖Σ signs·terms‖²."""
    flat = terms.reshape(len(terms), -1)
    if flat.shape[1] <= len(terms):
        return lambda signs: jnp.sum(einsum("t,tk->k", signs, flat) ** 2)
    products = einsum("tk,uk->tu", flat, flat)
    return lambda signs: jnp.sum(signs * einsum("t,tu->u", signs, products))
