"""HSIC under permutations and bootstraps."""

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, centre, inner, to_statistic, varying_part
from kdepjax._gram.rotations import varying_parts_of_rotations
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Draws, Problem
from kdepjax._nulls.ranking import rank_observed
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order


def permutation_null(problem: Problem, key: Array, n_resamples: int) -> Verdict:
    (values,), ((a, b),) = permutation_draws(problem, key, n_resamples)
    return rank_observed(values, lambda varying: to_statistic(a, b, varying), rounding_noise(a, b))


def permutation_draws(problem: Problem, key: Array, n_resamples: int) -> Draws:
    draw = _rotations if problem.groups is None else _permutations_within_groups
    values, xs, ys = draw(problem, key, n_resamples)
    return Draws(values, [(xs[p], ys[q]) for p, q in problem.pairs])


def rounding_noise(a: Centred, b: Centred) -> Array:
    """How far statistics differ where all of them tie, so that none is large enough to set the scale of rounding."""
    return 2 * a.n * a.rounding * b.rounding / jnp.finfo(a.unit.dtype).eps


def bootstrap_null(problem: Problem, key: Array, n_resamples: int) -> Verdict:
    n, x, y = problem.n, problem.xs[0].stored(), problem.ys[0].stored()

    def statistic(index: Array) -> Array:
        rows = jnp.where(index == 0, jnp.arange(n), jax.random.randint(nth_key(key, index), (2, n), 0, n))
        grams = x.take(rows[0]), y if problem.y_is_design else y.take(rows[1])
        return inner(*(centre(gram, problem.estimator) for gram in grams))

    return rank_observed(batched_map(statistic, jnp.arange(n_resamples + 1), item_size=2 * n * n))


def _rotations(problem: Problem, key: Array, n_resamples: int) -> tuple[Array, list[Centred], list[Centred]]:
    """All rotations of the shuffled pairs, then of further shuffles of y.

    Rotations form a group, so the observed statistic has a uniform rank. That holds for whole sets only: trimming to
    `n_resamples` would break the level. The first shuffle keeps the order of the rows from costing power.
    """
    n = problem.n
    orders = jax.vmap(lambda index: random_order(nth_key(key, index), n))(jnp.arange(-(-(n_resamples + 1) // n)))
    if len(orders) == 1:
        alone = len(problem.pairs) == 1
        # Shuffled before centring, both passes read the same diagonals.
        xs, ys = problem.centred(lambda gram: gram.permuted(orders[0]).kept() if alone else gram.permuted(orders[0]))
        return varying_parts_of_rotations(xs, ys, problem.pairs), xs, ys
    xs, ys = problem.centred()
    shuffled_xs = [x.take(orders[0]) for x in xs]

    def one_set(order: Array) -> Array:
        return varying_parts_of_rotations(shuffled_xs, [y.take(order) for y in ys], problem.pairs)

    sets = batched_map(one_set, orders, item_size=n * n * len(ys) // 2)
    return sets.swapaxes(0, 1).reshape(len(problem.pairs), -1), xs, ys


def _permutations_within_groups(
    problem: Problem, key: Array, n_resamples: int
) -> tuple[Array, list[Centred], list[Centred]]:
    n, (xs, ys) = problem.n, problem.centred()

    def statistics(index: Array) -> Array:
        order = jnp.where(index == 0, jnp.arange(n), random_order(nth_key(key, index), n, problem.groups))
        return jnp.stack([varying_part(xs[p], ys[q].take(order)) for p, q in problem.pairs])

    return batched_map(statistics, jnp.arange(n_resamples + 1), item_size=n * n * len(ys)).T, xs, ys
