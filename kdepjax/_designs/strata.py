"""Exact nulls that permute rows among those of one stratum or pair."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._designs.base import Design, Permutations, design
from kdepjax._inputs.reading import Reading
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.pvalues import Draws
from kdepjax._nulls.within_strata import FEW_ROWS, FewOrders, Sorted, WithinTuples
from kdepjax._numerics import loops
from kdepjax._numerics.orders import hashed_rows, random_order

_SHUFFLE_STREAM = 3
_ROUND_COUNT = 64  # counts that set a shape are rounded up to a multiple, so that new labels seldom compile


class Strata(Permutations):
    """Rows are exchangeable among those with an equal label, which is a whole number.

    `centres` is as for `Sorted`, and holds by itself in a free test. `most_triples` is as for `WithinTuples`.
    """

    words = "an exact p-value from permutations within strata"

    def __init__(self, labels: Any, centres: bool = False, most_triples: int | None = None) -> None:
        self.n, self.labels, self.centres = len(labels), labels, centres
        self.most_triples = self.n // 3 if most_triples is None else min(most_triples, self.n // 3)

    def draw(self, key: Array) -> Array:
        return random_order(key, self.n, self.labels[:, None])

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        """If the matrices have a `count`, only so many rows take part."""
        a, b = problem.centred()
        count = self.n if a.gram.count is None else a.gram.count
        is_used = jnp.arange(self.n) < count
        shuffle = hashed_rows(key, _SHUFFLE_STREAM, (self.n,), 2**31 - 1)
        labels = jnp.where(is_used, self.labels, jnp.iinfo(jnp.int32).max)
        strata, _, order = jax.lax.sort([labels, shuffle, jnp.arange(self.n, dtype=jnp.int32)], num_keys=2)
        rows = Sorted(a, b, order, strata, is_used, self.centres or problem.is_free)
        return loops.cond(
            self.n <= FEW_ROWS or count <= FEW_ROWS,
            lambda: problem.under(FewOrders(rows, key, n_resamples)),
            lambda: problem.under(WithinTuples(rows, key, n_resamples, self.most_triples)),
        )


@design("strata")
def _for_strata(reading: Reading) -> Design:
    strata = reading.sampling.strata
    assert strata
    n_triples = int(np.sum(np.bincount(strata.numbers) % 4 == 3)) if strata.is_counted else strata.most
    return Strata(strata.numbers, most_triples=-(-n_triples // _ROUND_COUNT) * _ROUND_COUNT)


@design("paired")
def _for_pairs(reading: Reading) -> Design:
    pairs = np.tile(np.arange(reading.sizes[0], dtype=np.int32), 2)
    return Strata(pairs, most_triples=0)._replace(words="an exact p-value from swaps within pairs")
