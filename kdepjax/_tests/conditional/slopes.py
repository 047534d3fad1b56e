"""The partly linear model: least squares on z's lines, with only those curves in z that the data clearly shows.

x and y pass through one regression (Speckman 1988), so a slope between them stays whole in their residuals. A curve
biases that slope only if both sides have it, and so curves are sought in the sum of the two.
"""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._runtime import core
from kdepjax._tests.conditional.basis import Regressors
from kdepjax._tests.conditional.features import linear_columns
from kdepjax._tests.conditional.residuals import ROUNDING_SHARE, Conditioner
from kdepjax._tests.conditional.ridge import GroupRidge
from kdepjax._tests.conditional.tuning import TUNED

_MOST_COLUMNS = 64
_ROUNDS = 3


class Adjusted(NamedTuple):
    """x's and y's `linear_columns`, with zeros added to k on each side, less one regression on z."""

    residuals: Array  # (2, k, n)
    units: Array  # (2, k): in the column's own, the size of 1
    shares: Array  # (2,): of the variance beyond z's lines, what the curves left
    freedom: Array  # (n,): one less each row's leverage
    is_curved: Array  # clearly, and not as chance often makes it seem
    are_graded: Array  # (2,): whether a side has a column with over two values
    has_outliers: Array


class _Choice(NamedTuple):
    """What stays the same from round to round."""

    costs: Array  # (p,): the gain that each feature's group must show
    of_the_first: Array  # what the first group to join must show beyond that
    n_free: Array
    norms: Array  # (p,): the features' sums of squares


class _Round(NamedTuple):
    number: Any
    variances: Array
    root: Array
    residuals: Array
    used: Array
    excess: Array  # the most by which a group's gain has exceeded its cost


@core
def adjusted(x: Sample, y: Sample, conditioner: Conditioner | None) -> Adjusted | None:
    """None if a side has too many columns."""
    if max(x.width, y.width) > _MOST_COLUMNS:
        return None
    sides, n = [linear_columns(x), linear_columns(y)], len(x)
    width = max(map(len, sides))
    columns = jnp.vstack([jnp.pad(side, ((0, width - len(side)), (0, 0))) for side in sides])
    units = positive_or_one(jnp.abs(columns).max(axis=1, keepdims=True))
    columns /= units
    columns -= columns.mean(axis=1, keepdims=True)
    is_graded = jnp.any((columns > columns.min(1, keepdims=True)) & (columns < columns.max(1, keepdims=True)), axis=1)
    plain = columns, 1, jnp.ones(2, x.dtype), jnp.full(n, 1 - 1 / n, x.dtype), jnp.array(False)
    residuals, sizes, *rest = plain if conditioner is None else _regressed(columns, conditioner)
    seconds, fourths = jnp.mean(jnp.stack([residuals**2, residuals**4]), axis=2)
    has_outliers = jnp.any(is_graded & (fourths > TUNED.heavy_kurtosis * seconds**2))
    by_side = residuals.reshape(2, width, n), (units * sizes).reshape(2, width)
    return Adjusted._make([*by_side, *rest, is_graded.reshape(2, width).any(axis=1), has_outliers])


def _regressed(columns: Array, conditioner: Conditioner) -> tuple[Array, ...]:
    """The residuals, what their columns were divided by, and `Adjusted`'s shares, freedom and is_curved."""
    basis, (outside, targets) = _basis_that_is_needed(conditioner, columns)
    sizes = _norms(targets)
    sizes = jnp.where(sizes**2 > ROUNDING_SHARE * _norms(columns) ** 2, sizes, 0)
    stages = safe_divide(jnp.stack([columns, outside, targets]), sizes)
    joined, targets = einsum("k,skn->sn", _joining(stages[2]), stages), stages[2]
    freedom = 1 - basis.leverage()
    ridge = conditioner.with_found(basis, *joined / positive_or_one(joined[0].std()))
    ridge, norms = ridge.beyond(basis.lines), jnp.diag(ridge.products)
    n_columns = jnp.maximum(jnp.sum(jnp.any(conditioner.scores != 0, axis=1)), 1).astype(columns.dtype)
    n_slopes, n_free = jnp.maximum(jnp.sign(sizes).sum() - 1, 1), jnp.maximum(freedom.sum(), 1)
    # Among many rows or many slopes, a lone curve that barely shows is too slight to matter.
    of_the_first = jnp.maximum(jnp.log(n_free / 50), 0) + jnp.log(n_slopes)
    choice = _Choice(_costs(ridge.kinds, n_columns, n_free), of_the_first, n_free, norms)

    def one_round(state: _Round) -> _Round:
        """The last fit is made rougher."""
        weights, current = _joining(state.residuals), ridge._replace(variances=state.variances)
        joined, left = einsum("k,skn->sn", weights, jnp.stack([targets, state.residuals]))
        total, effect = jnp.sum(joined * left), conditioner.design_effect(left)
        variances, excess = _chosen(current, state.root, left, total, effect, choice)
        current = ridge._replace(variances=variances)
        fit = current.fit(targets.T, jnp.where(state.number == _ROUNDS, TUNED.undersmoothing, 1).astype(n_free.dtype))
        residuals = basis.beyond_lines(targets - fit.values.T)
        return _Round(state.number + 1, variances, fit.root, residuals, fit.used, jnp.maximum(state.excess, excess))

    def next_round(_: Array, state: _Round) -> _Round:
        return loops.cond((state.number == 1) | (state.used > 0), lambda: one_round(state), lambda: state)

    first = _Round(np.int32(1), jnp.zeros_like(norms), jnp.zeros_like(ridge.products), targets, 0 * n_free, 0 * n_free)
    *_, residuals, used, excess = loops.fori_loop(0, _ROUNDS, next_round, first)
    before, after = (jnp.sum(values.reshape(2, -1) ** 2, axis=1) for values in (targets, residuals))
    is_curved = excess > TUNED.clear_curve + jnp.log(n_slopes)
    return residuals, sizes, safe_divide(after, before), freedom * (1 - used / n_free), is_curved


def _basis_that_is_needed(conditioner: Conditioner, columns: Array) -> tuple[Regressors, tuple[Array, Array]]:
    """And what its cells leave, and then its lines. Cells that cost many rows must earn them."""

    def fitted(basis: Regressors) -> tuple[tuple[Array, Array], Array]:
        outside = basis.cells.remove(columns)
        return (outside, basis.beyond_lines(outside)), jnp.sum(1 - basis.leverage())

    left, n_free = jax.lax.map(fitted, conditioner.bases)
    if len(n_free) == 1:
        return jax.tree.map(operator.itemgetter(0), (conditioner.bases, left))
    unit, (fewer, more) = safe_divide(left[1], _norms(left[1][1])), n_free
    full, frugal = jnp.sum(einsum("k,bkn->bn", _joining(unit[1]), unit) ** 2, axis=1)
    gain, _ = _gain(1 - safe_divide(full, frugal), more - fewer, more)
    is_needed = (gain > TUNED.cells_cost) | (more - fewer < TUNED.cheap_cells * more)
    return jax.tree.map(lambda both: jax.lax.select(is_needed, both[0], both[1]), (conditioner.bases, left))


def _norms(columns: Array) -> Array:
    return jnp.sqrt(jnp.sum(columns**2, axis=-1, keepdims=True))


@core
def _joining(residuals: Array) -> Array:
    """Weights on x's and y's rows, (2k, n), that add up the two directions, one of each side, which agree most."""
    sides = residuals.reshape(2, -1, residuals.shape[1])
    cross = einsum("an,bn->ab", *sides)
    of_x = cross[:, jnp.argmax(jnp.sum(cross**2, axis=0))]
    of_x = safe_divide(of_x, jnp.abs(of_x).max())
    weights = jnp.stack([of_x, einsum("a,ab->b", of_x, cross)])
    squares = einsum("sk,skn->sn", weights, sides) ** 2
    norms = squares.sum(axis=1, keepdims=True)
    # A side that rests on a few rows counts for less, or the curves would chase those rows.
    evenness = safe_divide(TUNED.rare_kurtosis * norms**2, sides.shape[2] * jnp.sum(squares**2, axis=1, keepdims=True))
    return (weights * jnp.sqrt(safe_divide(jnp.minimum(evenness, 1), norms))).ravel()


def _gain(share: Array, rank: Array, n_free: Array) -> tuple[Array, Array]:
    """In restricted log-likelihood, if `rank` equal directions hold this share of the variance; and their F ratio."""
    share, rank = jnp.clip(share, 1e-9, 0.98), jnp.clip(rank, 1, jnp.maximum(n_free - 1, 1))
    rest = jnp.maximum(n_free - rank, 1)
    inside, outside = share * n_free / rank, (1 - share) * n_free / rest
    return jnp.where(inside > outside, -(rank * jnp.log(inside) + rest * jnp.log(outside)) / 2, 0), inside / outside


def _costs(kinds: list[str], n_columns: Array, n_free: Array) -> Array:
    """They fall with the number of rows, since many can spare the degrees of freedom."""
    base, per_column = np.array([TUNED.costs[kind] for kind in kinds], n_free.dtype).T
    for_rows = 1.5 - 0.5 * jnp.log(n_free / 50)
    return jnp.maximum(base + per_column * jnp.log(n_columns) + for_rows, 0.5)


def _chosen(
    ridge: GroupRidge, root: Array, left: Array, total: Array, effect: Any, choice: _Choice
) -> tuple[Array, Array]:
    """New prior variances, and the largest gain beyond a cost. The groups in use are tuned, and the best others join.

    The ridge leaves My of a target y. `left` is that, `total` is yᵀMy, and M = I − ΦᵀrootᵀrootΦ. `effect` is how many
    rows count as one.
    """
    costs, _, n_free, norms = choice
    fitted = einsum("qp,pr->qr", root, ridge.products)
    unfitted = ridge.products - einsum("qp,qr->pr", fitted, fitted)
    spread = jnp.concatenate([jnp.sum((block * left) ** 2, axis=1) for block in ridge.blocks])
    each = [jnp.diag(unfitted), jnp.sum(ridge.same_group * unfitted**2, axis=1), ridge.times(left[None])[:, 0] ** 2]
    trace, squares, found, spread, rows = einsum("sq,pq->sp", jnp.stack([*each, spread, norms]), ridge.same_group)
    size, is_used = safe_divide(squares, trace), ridge.variances > 0
    # Noise that is wide just where a group's features are large would pass for that group. But so does a true curve
    # look like such noise, and so only the root of that ratio counts.
    noise = jnp.where(is_used, 1, jnp.maximum(safe_divide(spread, rows * jnp.mean(left**2)), 1) ** 0.5) * effect
    gain, ratio = _gain(safe_divide(found, total * size * noise), safe_divide(trace, size), n_free)
    excess = jnp.where(is_used | (trace <= 1e-4 * rows), 0, gain - costs)
    joins = excess > jnp.where(is_used.any(), 0, choice.of_the_first)
    joins &= excess >= jnp.minimum(excess.max() / 2, TUNED.overwhelming)
    variances = jnp.clip(ridge.variances + safe_divide(ratio - 1, size), ridge.variances / 4, ridge.largest(norms))
    return jnp.where(is_used | joins, variances, 0), excess.max()
