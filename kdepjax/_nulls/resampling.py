"""HSIC under permutations and bootstraps."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, centre, inner, to_statistic, varying_part, varying_part_of_whole
from kdepjax._gram.rotations import varying_parts_of_rotations
from kdepjax._gram.swaps import Swaps, squared_norms
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Draws, Problem
from kdepjax._nulls.ranking import rank_observed
from kdepjax._numerics.arithmetic import einsum, nan_unless
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order


def permutation_null(problem: Problem, key: Array, n_resamples: int) -> Verdict:
    (values,), (noise,), to_statistics = permutation_draws(problem, key, n_resamples)
    return rank_observed(values, lambda varying: to_statistics(varying[None])[0], noise)


def permutation_draws(problem: Problem, key: Array, n_resamples: int) -> Draws:
    is_low_rank = all(gram.features for gram in (*problem.xs, *problem.ys))
    draw = _permutations_within_groups if problem.groups is not None else _swaps if is_low_rank else _rotations
    values, xs, ys = draw(problem, key, n_resamples)
    pairs = [(xs[p], ys[q]) for p, q in problem.pairs]
    noise = jnp.stack([nan_unless(jnp.isfinite(a.unit + b.unit), rounding_noise(a, b)) for a, b in pairs])
    return Draws(
        values, noise, lambda rows: jnp.stack([to_statistic(*pair, rows[at]) for at, pair in enumerate(pairs)])
    )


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


def _swaps(problem: Problem, key: Array, n_resamples: int) -> tuple[Array, list[Centred], list[Centred]]:
    """Exact whatever the features' error, in time linear in n. The spikes ride along as one more feature."""
    swaps, (xs, ys) = Swaps(key, problem.n, tuple_size=32, n_groups=16), problem.centred()

    def features(side: list[Centred], rows: Array) -> list[Array]:
        return [jnp.vstack([a.features.at(rows), a.spikes[rows]]) for a in side if a.features]

    rank = sum(a.features.rank for a in xs if a.features)
    moving = swaps.terms(partial(features, xs), partial(features, ys), problem.pairs, rank, centred=True)
    left_x, left_y = features(xs, swaps.left_over()), features(ys, swaps.left_over())
    signs = jnp.pad(swaps.signs(n_resamples, moving[0].dtype, centred=True), ((0, 0), (0, 1)), constant_values=1)
    values = []
    for (p, q), terms in zip(problem.pairs, moving, strict=True):
        terms = jnp.vstack([terms, einsum("an,bn->ab", left_x[p], left_y[q])[None]])
        whole, of_spikes = squared_norms(terms[:, :-1, :-1], signs), einsum("bt,t->b", signs, terms[:, -1, -1])
        values.append(varying_part_of_whole(xs[p], ys[q], whole, of_spikes))
    return jnp.stack(values), xs, ys


def _permutations_within_groups(
    problem: Problem, key: Array, n_resamples: int
) -> tuple[Array, list[Centred], list[Centred]]:
    n, (xs, ys) = problem.n, problem.centred()

    def statistics(index: Array) -> Array:
        order = jnp.where(index == 0, jnp.arange(n), random_order(nth_key(key, index), n, problem.groups))
        return jnp.stack([varying_part(xs[p], ys[q].take(order)) for p, q in problem.pairs])

    return batched_map(statistics, jnp.arange(n_resamples + 1), item_size=n * n * len(ys)).T, xs, ys
