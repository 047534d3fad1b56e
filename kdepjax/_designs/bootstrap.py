"""Rows or clusters, drawn with replacement."""

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._designs.base import Design, Permutations, resample
from kdepjax._gram.centred import Centred, inner
from kdepjax._inputs.partition import Partition
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem, null
from kdepjax._nulls.pvalues import rank_observed


class WithReplacement(Permutations):
    """The bootstrap, which draws rows of shape (*copies, n), so that each copy has rows of its own."""

    def __init__(self, n: int, copies: tuple[int, ...] = ()) -> None:
        self.n, self.copies = n, copies

    def draw(self, key: Array) -> Array:
        return jax.random.randint(key, (*self.copies, self.n), 0, self.n)


class WholeClusters(Permutations):
    """The bootstrap of clusters. They are drawn until they hold n rows, and the last is cut to fit."""

    def __init__(self, clusters: Partition) -> None:
        self.n, self.count = len(clusters.numbers), clusters.count
        self.order = jnp.argsort(clusters.numbers)
        self.sizes = clusters.sums(jnp.ones(self.n, jnp.int32))

    def draw(self, key: Array) -> Array:
        cluster_key, start_key = jax.random.split(key)
        drawn, places = jax.random.randint(cluster_key, (self.n,), 0, self.count), jnp.arange(self.n)
        # In floats, since the sum of n sizes may overflow. It is exact as far as it is read.
        ends = jnp.minimum(jnp.cumsum(self.sizes[drawn].astype(jnp.float32)), self.n).astype(jnp.int32)
        chosen = drawn[jnp.cumsum(jnp.zeros(self.n, jnp.int32).at[ends].add(1))]
        # Each cluster is read round from a random start, so that the cut favours none of its rows.
        within = (places + jax.random.randint(start_key, (), 0, 2**30)) % self.sizes[chosen]
        return self.order[(jnp.cumsum(self.sizes) - self.sizes)[chosen] + within]


@null("bootstrap", needs_key=True, sweeps=lambda n_resamples: n_resamples / 2)
def _bootstrap_null(problem: Problem, design: Design, key: Array, n_resamples: int) -> Verdict:
    n, x, y = design.n, problem.x.select(0).stored(), problem.y.select(0).stored()

    def statistic(rows: Array) -> Array:
        grams = x.take(rows[0]), y if problem.is_pooled else y.take(rows[1])
        return inner(*(Centred(gram, problem.estimator) for gram in grams))

    return rank_observed(resample(statistic, WithReplacement(n, (2,)), key, n_resamples, 2 * n * n))
