"""dHSIC's null distributions."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.products import Factor, constant_part, expand, varying_parts
from kdepjax._measures.joint import to_dhsic
from kdepjax._nulls.laws import Gamma, Verdict
from kdepjax._nulls.ranking import rank_observed
from kdepjax._numerics.arithmetic import epsilon_of, positive_or_one, safe_divide
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order


def rotation_null(factors: Sequence[Factor], key: Array, n_resamples: int) -> Verdict:
    """Sets of random rotations of each variable: of the shuffled rows first, then of separate shuffles.

    The sets are exchangeable under the null, and so are the members of each, which makes the level exact. They are
    small, so that two variables are seldom rotated alike, which would keep their dependence.
    """
    n, d = len(factors[0].diagonal), len(factors)
    n_sets = -(-(n_resamples + 1) // max(n // 8, 1))
    per_set = -(-(n_resamples + 1) // n_sets)

    def one_set(index: Array) -> Array:
        orders = jax.vmap(lambda key: random_order(key, n))(jax.random.split(nth_key(key, index), 2 * d - 1))
        shuffled = [factor.take(jnp.where(index == 0, orders[0], orders[at])) for at, factor in enumerate(factors)]
        return varying_parts(shuffled, ((orders[d:, :per_set] - orders[d:, :1]) % n).T)

    values = batched_map(one_set, jnp.arange(n_sets), item_size=16 * d * n * n).ravel()
    # Where all arrangements tie, the terms that cancel in them set the scale of rounding.
    noise = 4 * epsilon_of(values) * expand(_means(factors), jnp.sqrt(_variances(factors)))[1] / math.sqrt(n)
    return rank_observed(values, lambda varying: to_dhsic(factors, varying), jnp.abs(noise))


def gamma_null(factors: Sequence[Factor]) -> Verdict:
    """A Gamma law with the null mean and variance of Pfister et al. (2018), expanded so that little cancels."""
    n, d, means = len(factors[0].diagonal), len(factors), _means(factors)
    squares, of_entries = means**2, _variances(factors)
    of_rows = jnp.stack([jnp.mean(factor.row_means**2) for factor in factors])
    own = np.eye(d, dtype=bool)
    linear_without, higher_without = expand(jnp.where(own, 1, squares[:, None]), jnp.where(own, 0, of_rows[:, None]))
    of_others = jnp.where(own[:, None] | own, 1, squares).prod(axis=2)
    spread = (
        expand(squares, of_entries)[1]
        + 2 * (d - 1) * expand(squares, of_rows)[1]
        - 2 * jnp.sum(squares * higher_without + of_entries * (linear_without + higher_without))
        + jnp.sum(jnp.outer(of_rows, of_rows) * of_others, where=~own)
    )
    variance = 2 * spread * (math.perm(n - 2 * d, 2 * d - 2) / math.perm(n, 2 * d))
    mean = constant_part(factors)
    scale, statistic = safe_divide(jnp.maximum(variance, 0), mean), to_dhsic(factors, varying_parts(factors))
    unit = scale * math.prod(factor.size for factor in factors)
    law = Gamma(positive_or_one(safe_divide(mean, scale)), jnp.zeros_like(unit), unit)
    return law.verdict(statistic, safe_divide(statistic, unit))


def _means(factors: Sequence[Factor]) -> Array:
    return jnp.stack([factor.mean for factor in factors])


def _variances(factors: Sequence[Factor]) -> Array:
    return jnp.stack([factor.variance() for factor in factors])
