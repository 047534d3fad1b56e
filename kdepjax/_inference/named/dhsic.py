"""The test of whether d variables are mutually independent, by dHSIC.

dHSIC is the squared distance between the embeddings of the joint distribution and of the product of the marginals.
With products over the variables' Gram matrices K, its V-statistic is

    dHSIC = meanᵢⱼ Π Kᵢⱼ + Π meanᵢⱼ Kᵢⱼ − 2·meanᵢ Π meanⱼ Kᵢⱼ.

`_gram/products.py` computes it from one `Factor` per variable. That divides K by its `size`, the mean absolute value of
its diagonal, and holds the result as its `mean` a plus deviations δ, whose row means are its `row_means`. `expand`
gives the terms of Π(a + δ) that are linear in δ, and those of higher order. On that scale dHSIC is the sum of
`constant_part`, which is its null mean and which no permutation changes, and `varying_parts`. `to_dhsic` adds the two,
and multiplies by the sizes.

Both nulls follow Pfister et al. (2018). `_gamma_null` has their mean and variance, rearranged for float32. Their
permutation test shuffles each variable on its own. `_rotation_null` departs from that by taking several rotations of
each shuffle, which share the matrices' entries. Two variables take HSIC's faster permutation null.
"""

import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.arguments import warn_if_slow, with_rank
from kdepjax._gram.matrix import Gram
from kdepjax._gram.products import Factor, constant_part, expand, varying_parts
from kdepjax._inference.nulls.design import permutation_null
from kdepjax._inference.nulls.distributions import Gamma, Verdict
from kdepjax._inference.nulls.independent import Exchangeable
from kdepjax._inference.nulls.problem import Problem
from kdepjax._inference.nulls.pvalues import rank_observed
from kdepjax._inference.result import MUTUALLY_INDEPENDENT, TestResult, null_in_words
from kdepjax._inputs.options import as_key, as_resamples, check_choice
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax._measures.joint import Kernels, read_variables_with_kernels, refuse_flat_factors, to_dhsic
from kdepjax._numerics.arithmetic import epsilon_of, positive_or_one, safe_divide
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, random_order
from kdepjax._runtime import core
from kdepjax.kernels import Kernel
from kdepjax.kernels._base import fit_kernel


def dhsic_test(
    *variables: Data,
    key: Key | None = None,
    kernels: Kernels = None,
    null: Literal["permutation", "gamma"] = "permutation",
    n_resamples: int = 999,
    rank: int | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether the variables are mutually independent, by `dhsic`. It sees dependence that no pair shows.

    Args:
        variables: two or more, with independent rows, each of shape (n,) or (n, ...).
        key: needed by the "permutation" null.
        kernels, rank: as in `dhsic`.
        null: "permutation" is exact, and takes n² time per resample beyond two variables. "gamma" is approximate,
            and too liberal with few rows, many variables or mostly tied data.
        n_resamples: the fewest resamples to draw.

    Notes:
        The permutation null rotates each variable's shuffled rows by an amount of its own.

    References:
        Pfister, Bühlmann, Schölkopf and Peters (2018). Kernel-based tests for joint independence. JRSS B 80.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> a, b = np.random.default_rng(0).integers(2, size=(2, 100))
        >>> print(kd.dhsic_test(a, a ^ b, null="gamma").pvalue < 0.01, kd.dhsic_test(a, b, a ^ b, key=0).pvalue < 0.01)
        False True
    """
    check_choice("null", null, ("permutation", "gamma"))
    checked, reading = read_variables_with_kernels(variables, kernels, nan_policy)
    samples = reading.samples
    if kernels is not None and (null == "gamma" or len(samples) > 2):  # otherwise it is HSIC's test, with no `Factor`
        refuse_flat_factors(checked, reading)
    key = as_key(key, None if null == "gamma" else f"null={null!r}")
    n_resamples = as_resamples(n_resamples)
    checked = with_rank(checked, rank, key, for_test=True, centred=len(samples) == 2)
    # `sweeps` is the test's rough running time, as a multiple of the time of one measure.
    warn_if_slow(checked, samples, sweeps=n_resamples / 5 if null == "permutation" and len(samples) > 2 else 4)
    if null == "permutation":
        return _compiled_test(checked, samples, key, n_resamples)._of(reading)
    # On fewer rows, the falling factorial in `_null_variance` is 0 or undefined.
    if len(samples[0]) < (fewest := 4 * len(samples) - 2):
        raise ValueError(f"null='gamma' needs at least {fewest} rows for these variables, got {len(samples[0])}")
    return _compiled_test(checked, samples, key=None, n_resamples=0)._of(reading)


@core(static="n_resamples")
def _compiled_test(kernels: list[Kernel], samples: list[Sample], key: Array | None, n_resamples: int) -> TestResult:
    """The test under the permutation null, or under the Gamma null if there is no key."""
    fitted = tuple(map(fit_kernel, kernels, samples))
    if key is None:
        verdict = _gamma_null(list(map(Factor, fitted, samples)))
    elif len(samples) == 2:
        x, y = (Gram.stack([gram]) for gram in map(Gram.of, fitted, samples))
        verdict = permutation_null(Problem(x, y), Exchangeable(x.n), key, n_resamples)
    else:
        verdict = _rotation_null(list(map(Factor, fitted, samples)), key, n_resamples)
    method = f"dHSIC test, with {null_in_words('gamma' if key is None else 'permutation')}"
    return TestResult(
        verdict, method=method, null_hypothesis=MUTUALLY_INDEPENDENT, n_used=len(samples[0]), kernels=fitted
    )


def _rotation_null(factors: Sequence[Factor], key: Array, n_resamples: int) -> Verdict:
    """The permutation null for three or more variables, from sets of random rotations of each variable's rows.

    The first set rotates the rows after one common shuffle, so its first member is the observed arrangement. Each later
    set shuffles the variables separately. The sets are exchangeable under the null, and so are the members of each,
    which makes the level exact. They are small, so that two variables are seldom rotated alike, which would keep their
    dependence.
    """
    n, d = len(factors[0].diagonal), len(factors)
    most_per_set = max(n // 8, 1)
    n_sets = -(-(n_resamples + 1) // most_per_set)  # both divisions round up
    per_set = -(-(n_resamples + 1) // n_sets)

    def one_set(index: Array) -> Array:
        # The first d random orders shuffle the variables. The other d − 1 supply distinct shifts for all but the first.
        keys = jax.random.split(nth_key(key, index), 2 * d - 1)
        orders = jax.vmap(lambda key: random_order(key, n))(keys)
        shuffled = [factor.take(jnp.where(index == 0, orders[0], orders[at])) for at, factor in enumerate(factors)]
        shifts = (orders[d:, :per_set] - orders[d:, :1]) % n  # the first member of a set is not rotated
        # One value for each member of the set, from the shifts of shape (members, d − 1).
        return varying_parts(shuffled, shifts.T)

    values = batched_map(one_set, jnp.arange(n_sets), item_size=16 * d * n * n).ravel()
    # Where all arrangements tie, the terms that cancel in them set the scale of rounding.
    _, typical_term = expand(_means(factors), jnp.sqrt(_variances(factors)))
    noise = 4 * epsilon_of(values) * typical_term / math.sqrt(n)
    return rank_observed(values, lambda varying: to_dhsic(factors, varying), jnp.abs(noise))


def _gamma_null(factors: Sequence[Factor]) -> Verdict:
    """The verdict of a Gamma distribution with dHSIC's null mean and variance."""
    variance, mean = _null_variance(factors), constant_part(factors)
    scale = safe_divide(jnp.maximum(variance, 0), mean)
    statistic = to_dhsic(factors, varying_parts(factors))
    unit = scale * math.prod(factor.size for factor in factors)  # the scale, in the statistic's own units
    shape = positive_or_one(safe_divide(mean, scale))
    return Gamma(shape, shift=jnp.zeros_like(unit), scale=unit).verdict(statistic, safe_divide(statistic, unit))


def _null_variance(factors: Sequence[Factor]) -> Array:
    """dHSIC's variance under the null, by the formula of Pfister et al. (2018), with each matrix over its `size`.

    Let matrix j have the squared mean sⱼ, the mean square eⱼ of its entries, and the mean square rⱼ of its row means.
    With Π′ for a product over the other variables, the variance is 2·(n − 2d)!²/(n!·(n − 4d + 2)!) times

        Πe + (d − 1)²·Πs + 2(d − 1)·Πr + Σⱼ [eⱼ·Π′s − 2eⱼ·Π′r − 2(d − 1)·rⱼ·Π′s] + Σ_{j≠l} rⱼrₗ·Π′s.

    Both e and r are s plus a variance. When the products are expanded in those variances, the constant and the linear
    terms cancel, and in float32 they would drown the rest. So only the terms of higher order are formed, by `expand`.
    """
    n, d = len(factors[0].diagonal), len(factors)
    squared_means, of_entries = _means(factors) ** 2, _variances(factors)
    of_rows = jnp.stack([jnp.mean(factor.row_means**2) for factor in factors])

    # For each variable, the terms of the product of all the others' mean squares of row means.
    is_self = np.eye(d, dtype=bool)
    linear_without, higher_without = expand(
        jnp.where(is_self, 1, squared_means[:, None]), jnp.where(is_self, 0, of_rows[:, None])
    )
    # For each two variables, the product of all the others' squared means.
    of_others = jnp.where(is_self[:, None] | is_self, 1, squared_means).prod(axis=2)

    _, all_by_entries = expand(squared_means, of_entries)
    _, all_by_rows = expand(squared_means, of_rows)
    one_by_entries = jnp.sum(squared_means * higher_without + of_entries * (linear_without + higher_without))
    two_by_rows = jnp.sum(jnp.outer(of_rows, of_rows) * of_others, where=~is_self)
    total = all_by_entries + 2 * (d - 1) * all_by_rows - 2 * one_by_entries + two_by_rows
    return 2 * total * (math.perm(n - 2 * d, 2 * d - 2) / math.perm(n, 2 * d))


def _means(factors: Sequence[Factor]) -> Array:
    return jnp.stack([factor.mean for factor in factors])


def _variances(factors: Sequence[Factor]) -> Array:
    return jnp.stack([factor.variance() for factor in factors])
