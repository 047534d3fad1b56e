"""Exact nulls that permute rows, or whole clusters, among those of one stratum."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, varying_part_of_whole
from kdepjax._gram.classes import averaged, in_units
from kdepjax._gram.lanes import have_low_rank, lane_crosses, lane_products, quadratic_forms
from kdepjax._gram.matrix import Exact, LowRank
from kdepjax._gram.tuples import N_LANES, multipliers, tuple_layout, variance_of_sum
from kdepjax._inputs.sampling import Partition
from kdepjax._nulls.designs import Permutations
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.pvalues import Draws
from kdepjax._numerics.arithmetic import einsum, rows_at, safe_divide
from kdepjax._numerics.batching import batched_map, either
from kdepjax._numerics.orders import ROW_STREAMS, hashed_rows, nth_key, random_order
from kdepjax._numerics.pairs import Entries, Pairs, Tile
from kdepjax._numerics.sorting import places_in_runs

FEW_ROWS = 64  # up to here every permutation can be drawn, at n² each. More rows move within tuples
_SHUFFLE_STREAM = 3


class Strata(Permutations):
    """Rows are exchangeable among those with an equal label, which is a whole number.

    If it `centres`, each stratum's mean is taken out first. No permutation changes the means, but they would add noise.
    At most `most_triples` strata may hold three rows more than a multiple of four.
    """

    words = "exact, by permutations within strata"

    def __init__(self, labels: Any, centres: bool = False, most_triples: int | None = None) -> None:
        self.n, self.labels, self.centres = len(labels), labels, centres
        self.most_triples = self.n // 3 if most_triples is None else min(most_triples, self.n // 3)

    def draw(self, key: Array) -> Array:
        return random_order(key, self.n, self.labels[:, None])

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        """If the matrices have a `count`, only so many rows take part."""
        a, b = problem.centred(lambda gram: gram.whitened().stored())
        count = self.n if a.gram.count is None else a.gram.count
        is_used = jnp.arange(self.n) < count
        shuffle = hashed_rows(key, _SHUFFLE_STREAM, (self.n,), 2**31 - 1)
        labels = jnp.where(is_used, self.labels, jnp.iinfo(jnp.int32).max)
        strata, _, order = jax.lax.sort([labels, shuffle, jnp.arange(self.n, dtype=jnp.int32)], num_keys=2)
        moves = _Moves(a, b, problem, order, strata, is_used, key, n_resamples, self.centres)
        values, scanned, counts = either(
            self.n <= FEW_ROWS or count <= FEW_ROWS, moves.of_any_kind, lambda: moves.within_tuples(self.most_triples)
        )
        return problem.draws(a, b, values, scanned)._replace(is_used=counts)


class _Moves(NamedTuple):
    """Two ways to permute the rows, which stand in this `order` with their `strata` sorted.

    Each gives the values, the scores of the problem's scan, and which of the permutations count.
    """

    a: Centred
    b: Centred
    problem: Problem
    order: Array
    strata: Array
    is_used: Array
    key: Array
    n_resamples: int
    centres: bool

    def of_any_kind(self) -> tuple[Array, Any, Array]:
        """For a few rows. If there are no more permutations than resamples, each counts once."""
        order, strata, is_used = self.order[:FEW_ROWS], self.strata[:FEW_ROWS], self.is_used[:FEW_ROWS]
        projection, scan = jnp.diag(is_used).astype(self.a.unit.dtype), self.problem.scan
        if self.centres:
            together = ((strata[:, None] == strata) & is_used).astype(projection.dtype)
            projection -= safe_divide(together, together.sum(axis=1, keepdims=True))

        def matrices(centred: Centred) -> Array:
            few = centred.take(order)._replace(gram=centred.gram.take(order)._replace(n=len(order)))
            return einsum("ai,kij,bj->abk", projection, _varying(few).entries()(Tile()), projection)

        of_x, of_y = matrices(self.a), matrices(self.b)
        orders, counts = _permutations(self.key, jnp.where(is_used, places_in_runs(strata)[0], 0), self.n_resamples)
        products = batched_map(
            lambda own: einsum("ijp,ijq->pq", of_x, rows_at(rows_at(of_y, own).swapaxes(0, 1), own)),
            orders,
            item_size=4 * of_y.size,
        )
        return products[:, *self.problem.pairs], scan and scan.under_orders(order, projection, orders), counts

    def within_tuples(self, most_triples: int) -> tuple[Array, Any, Array]:
        a, b, pairs, scan, count = self.a, self.b, self.problem.pairs, self.problem.scan, self.n_resamples + 1
        is_low_rank, scanned = have_low_rank(a.gram, b.gram), None
        layout = tuple_layout(self.order, self.strata, self.is_used, most_triples, is_low_rank, a.unit)

        def drawn(index: Array) -> Array:
            return multipliers(nth_key(self.key, index), index == 0, self.centres, a.unit)

        x, y = (a.features, b.features) if is_low_rank else (_varying(a), _varying(b))
        values = quadratic_forms(lane_products(x, y, pairs, layout, N_LANES), drawn, count)
        if is_low_rank:
            of_excess: Any = 0
            if a.estimator == "unbiased":
                excess: Any = [LowRank.stack([LowRank.of_factor(own[:, None]) for own in s.excess.T]) for s in (a, b)]
                lanes = jnp.stack(lane_crosses(excess[0], excess[1], pairs, layout, N_LANES)).reshape(-1, N_LANES)
                of_excess = batched_map(
                    lambda at: einsum("pa,a->p", lanes, drawn(at)), jnp.arange(count), item_size=N_LANES
                )
            values = varying_part_of_whole(a.select(pairs[0]), b.select(pairs[1]), values, of_excess)
        if scan:
            terms = scan.lane_terms(layout, N_LANES)
            scanned = scan.under_multipliers(terms, variance_of_sum(terms), drawn, count)
        return values, scanned, jnp.ones(count, bool)


def _varying(a: Centred) -> Exact:
    """The matrices whose plain inner product is `varying_part`."""
    return Exact(Entries(_with_diagonal, a.entries(), a.excess * a.excess_weight**0.5), a.gram.n, a.unit)


def _with_diagonal(pairs: Pairs, entries: Entries, diagonal: Array) -> Array:
    is_diagonal = jnp.equal(*pairs.ends(jnp.arange(len(diagonal), dtype=jnp.int32)))
    return jnp.where(is_diagonal, pairs.ends(diagonal)[0], entries(pairs))


def _permutations(key: Array, places: Array, n_resamples: int) -> tuple[Array, Array]:
    """The identity and then others, for rows at these places in their strata; and which of them count.

    As in Fisher and Yates' shuffle, each row in turn swaps with itself or an earlier one of its stratum. The choices
    are random, or else the digits of the permutation's number.
    """
    rows, numbers = jnp.arange(len(places), dtype=jnp.int32), jnp.arange(n_resamples + 1, dtype=jnp.int32)
    logarithm = jnp.sum(jnp.log1p(places.astype(jnp.float32)))
    is_listed = logarithm < math.log(n_resamples + 1.5)

    def swap(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
        (orders, left), n_choices = state, places[row] + 1
        drawn = jax.random.randint(nth_key(key, ROW_STREAMS - row), numbers.shape, 0, n_choices, jnp.int32)
        is_other = rows == (row - jnp.where(is_listed | (numbers == 0), left % n_choices, drawn))[:, None]
        other = jnp.sum(orders * is_other, axis=1, keepdims=True, dtype=jnp.int32)
        return (jnp.where(rows == row, other, jnp.where(is_other, row, orders)), left // n_choices), None

    (orders, left), _ = jax.lax.scan(swap, (jnp.broadcast_to(rows, (len(numbers), len(rows))), numbers), rows)
    return orders, ~is_listed | (left == 0)


def permuted_clusters(
    problem: Problem, clusters: Partition, strata: Partition | None, weights: Array, key: Array, n_resamples: int
) -> Draws:
    """Each cluster counts as one row, which is the weighted mean of its rows' features.

    The unbiased estimator leaves out each cluster's likeness to itself, which grows as the cluster gets smaller.
    """
    most = max(clusters.most, 4)
    count = None if clusters.is_counted and clusters.most == most else jnp.maximum(clusters.count, 4)
    mean = partial(averaged, classes=clusters.numbers, most=most, weights=weights)
    x, y = (mean(in_units(gram))._replace(count=count) for gram in (problem.x, problem.y))
    labels = jnp.zeros(clusters.most, jnp.int32) if strata is None else rows_at(strata.numbers, clusters.firsts())
    # U-centring needs four rows. Those that fill up to four are strata of their own, and never move.
    places = jnp.arange(most, dtype=jnp.int32)
    labels = jnp.where(places < clusters.count, jnp.pad(labels, (0, most - len(labels))), -1 - places)
    design = Strata(labels, centres=True, most_triples=1 if strata is None else strata.most)
    return design.draws(
        problem._replace(x=x, y=y, scan=problem.scan and problem.scan.map(mean), estimator="unbiased"), key, n_resamples
    )
