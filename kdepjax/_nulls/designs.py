"""Designs, which say how a null allows the rows to be rearranged, and the one loop that resamples under them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, inner, varying_part
from kdepjax._gram.matrix import LowRank
from kdepjax._gram.rotations import ONE_PAIR, varying_parts_of_rotations
from kdepjax._gram.swaps import Swaps, norms_of_swaps, varying_parts_of_swaps
from kdepjax._inputs.sampling import Partition
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem, null
from kdepjax._nulls.pvalues import Draws, rank_observed
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order
from kdepjax._numerics.pytree import Pytree

_COSTLY_ROWS = 4096  # up to here, a costly matrix that two passes read is worth its memory


class Design(Pytree):
    """What the null hypothesis allows to be done to n rows. `words` tell the user, and whether it `is_exact`."""

    words = ""
    is_exact = True

    def __init__(self, n: int) -> None:
        self.n = n

    @abstractmethod
    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        """HSIC for the observed rows, and then for resamples."""


class Permutations(Design):
    """The rearrangements under which the data is as likely as it was observed.

    A subclass writes `draw`. If it knows a faster way to many values of HSIC than one at a time, it writes `draws` too.
    The `draws` here centres the matrices once, so it is right only for permutations, and exact if those form a group.
    """

    @abstractmethod
    def draw(self, key: Array) -> Any:
        """One random arrangement: for each place, the row that goes there."""

    def observed(self) -> Any:
        return jnp.arange(self.n)

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        (a, b), (of_x, of_y) = problem.centred(), problem.pairs
        chosen, size = a.select(of_x), self.n**2 * len(of_x)
        values = resample(lambda order: varying_part(chosen, b.take(order).select(of_y)), self, key, n_resamples, size)
        return problem.draws(a, b, values)


def resample(
    statistic: Callable[[Any], Array], design: Permutations, key: Array, n_resamples: int, item_size: int
) -> Array:
    """The statistic of the observed arrangement, and then of random ones. One call works on `item_size` values.

    All go through the same code, so that values that tie are rounded alike.
    """

    def one(index: Array) -> Array:
        drawn = design.draw(nth_key(key, index))
        return statistic(jax.tree.map(partial(jnp.where, index == 0), design.observed(), drawn))

    return batched_map(one, jnp.arange(n_resamples + 1), item_size=item_size)


class Exchangeable(Permutations):
    """Independent rows, of which any order is as likely as any other."""

    def draw(self, key: Array) -> Array:
        return random_order(key, self.n)

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        x, y = problem.x, problem.y
        if not (isinstance(x, LowRank) and isinstance(y, LowRank)):
            return self._rotations(problem, key, n_resamples)
        if x.whiteners:
            swaps = Swaps.without_means(key, self.n)
            scanned = problem.scan and problem.scan.under_swaps(swaps, n_resamples)
            return Draws(*norms_of_swaps(x, y, problem.pairs, swaps, n_resamples), scanned=scanned)
        a, b = problem.centred()
        return problem.draws(a, b, varying_parts_of_swaps(a, b, problem.pairs, key, n_resamples))

    def _rotations(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        """All rotations of the shuffled pairs, then of further shuffles of y.

        Rotations form a group, so the observed statistic has a uniform rank. That holds for whole sets only: trimming
        to `n_resamples` would break the level. The first shuffle keeps the order of the rows from costing power.
        """
        n_sets = -(-(n_resamples + 1) // self.n)
        if n_sets == 1:
            order, is_single = self.draw(nth_key(key, 0)), problem.pairs == ONE_PAIR
            a, b = problem.centred(
                lambda gram: gram.take(order).stored(_COSTLY_ROWS if is_single and gram.is_costly else 0)
            )
            scanned = problem.scan and problem.scan.under_rotations(order, order)
            return problem.draws(a, b, varying_parts_of_rotations(a, b, problem.pairs), scanned)
        orders = jax.vmap(lambda index: self.draw(nth_key(key, index)))(jnp.arange(n_sets))
        a, b = problem.centred()
        shuffled, size = a.take(orders[0]), self.n**2 * len(b.unit) // 2

        def of_set(order: Array) -> tuple[Array, Any]:
            scanned = problem.scan and problem.scan.under_rotations(orders[0], order)
            return varying_parts_of_rotations(shuffled, b.take(order), problem.pairs), scanned

        size += problem.scan.size * self.n if problem.scan else 0
        sets = batched_map(of_set, orders, item_size=size)
        return problem.draws(a, b, *jax.tree.map(lambda own: own.reshape(n_sets * self.n, -1), sets))


class MatchedPairs(Permutations):
    """Row i may change places with row i + n/2."""

    def draw(self, key: Array) -> Array:
        swapped = jnp.tile(jax.random.bernoulli(key, shape=(self.n // 2,)), 2)
        return (jnp.arange(self.n) + jnp.where(swapped, self.n // 2, 0)) % self.n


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
        own = drawn[jnp.cumsum(jnp.zeros(self.n, jnp.int32).at[ends].add(1))]
        # Each cluster is read round from a random start, so that the cut favours none of its rows.
        within = (places + jax.random.randint(start_key, (), 0, 2**30)) % self.sizes[own]
        return self.order[(jnp.cumsum(self.sizes) - self.sizes)[own] + within]


class Separate(Permutations):
    """An arrangement for each of several variables, by a design of its own. If `shared`, all use the same numbers."""

    def __init__(self, designs: Sequence[Permutations], shared: bool = False) -> None:
        self.designs, self.shared = tuple(designs), shared

    def draw(self, key: Array) -> list[Array]:
        keys = jax.random.split(key, len(self.designs))
        return [design.draw(keys[0 if self.shared else at]) for at, design in enumerate(self.designs)]

    def observed(self) -> list[Array]:
        return [design.observed() for design in self.designs]


@null("permutation", needs_key=True, takes_designs=True, takes_lists=True)
def permutation_null(problem: Problem, design: Design, key: Any, n_resamples: int) -> Verdict:
    return problem.join(design.draws(problem, key, n_resamples))


@null("bootstrap", needs_key=True, sweeps=lambda n_resamples: n_resamples / 2)
def _bootstrap_null(problem: Problem, design: Design, key: Array, n_resamples: int) -> Verdict:
    n, x, y = design.n, problem.x.select(0).stored(), problem.y.select(0).stored()

    def statistic(rows: Array) -> Array:
        grams = x.take(rows[0]), y if problem.y_is_fixed else y.take(rows[1])
        return inner(*(Centred(gram, problem.estimator) for gram in grams))

    return rank_observed(resample(statistic, WithReplacement(n, (2,)), key, n_resamples, 2 * n * n))
