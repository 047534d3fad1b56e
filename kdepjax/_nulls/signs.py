"""The approximate null for clusters and weights: each cluster's part of the cross-product gets a random sign."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.classes import centred_within, diagonal, in_units, sums_within
from kdepjax._gram.lanes import Layout, have_low_rank, lane_products, quadratic_forms
from kdepjax._gram.matrix import pick
from kdepjax._inputs.sampling import Partition
from kdepjax._nulls.laws import Gamma
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.pvalues import Draws
from kdepjax._nulls.scan import Scan
from kdepjax._numerics.arithmetic import class_sums, einsum, epsilon_of, nan_unless, rows_at, safe_divide, safe_sqrt
from kdepjax._numerics.orders import hashed, nth_key
from kdepjax._numerics.sorting import first_equal

MOST_LANES = 128  # further clusters share a sign with others, which costs as much power as a t-test loses on 128 rows
_LEAST_SKEWNESS = 0.03  # of the closed form, which is then as good as normal


class SignForm(NamedTuple):
    """For each pair of kernels, the statistic without each cluster's own pairs of rows, and the law of sᵀMs."""

    observed: Array
    matrices: Array
    noise: Array
    unit: Array  # what turns a value into HSIC
    scan: Callable[[Callable[[Array], Array], int], Array] | None  # from the signs of each resample, and their number

    @classmethod
    def of(cls, problem: Problem, clusters: Partition | None, strata: Partition | None, weights: Array) -> "SignForm":
        (of_x, of_y), n, weights = problem.pairs, len(weights), weights / weights.mean()
        n_lanes = min(clusters.most if clusters else n, MOST_LANES)
        lanes = (clusters.numbers if clusters else _dealt(n)) % MOST_LANES
        whole = _Cells(lanes, n_lanes, jnp.zeros(n, jnp.int32), 1)
        cells = whole if strata is None else _Cells.within(strata, lanes, n_lanes)
        x, y = (
            centred_within(in_units(gram), cells.strata, cells.n_strata, weights) for gram in (problem.x, problem.y)
        )
        layout = Layout.by_lane(lanes, weights, n_lanes) if have_low_rank(x, y) else Layout.of_rows(lanes, weights)
        products = lane_products(x, y, problem.pairs, layout, n_lanes)
        own = jnp.trace(products, axis1=1, axis2=2)
        products = jnp.where(jnp.eye(n_lanes, dtype=bool), 0, products)

        def bias_in(cells: _Cells) -> Array:
            a, b = (sums_within(gram, cells.numbers, cells.most, weights) for gram in (x, y))
            return cells.bias(pick(a, of_x, axis=1), pick(b, of_y, axis=1), weights)

        # Clusters that cross strata tie the strata's means together.
        bias = jnp.maximum(bias_in(cells), bias_in(whole)) if strata and clusters else bias_in(cells)
        # Rare events may never coincide in the sample, and the products then miss most of the null's variance.
        a, b = (pick(jnp.abs(diagonal(gram)), chosen, axis=1) for gram, chosen in ((x, of_x), (y, of_y)))
        size_a, size_b, joint = einsum("n,snp->sp", weights**2 / jnp.sum(weights**2), jnp.stack([a, b, a * b]))
        shortfall = jnp.maximum(safe_divide(size_a * size_b, joint), 1)

        scale, boost = pick(x.scale, of_x) * pick(y.scale, of_y), cells.boosts(lanes, n_lanes, weights)
        varies = jnp.sign(pick(x.scale, of_x)) * jnp.sign(pick(y.scale, of_y))
        observed = varies * (products.sum(axis=(1, 2)) - bias - (shortfall - 1) * own)
        matrices = products * jnp.outer(boost, boost) * (varies * shortfall)[:, None, None]
        noise = 4 * epsilon_of(weights) * jnp.sum(weights**2) * (size_a + size_b)
        scan = problem.scan and problem.scan.map(lambda gram: centred_within(gram, *cells[2:], weights))
        scanned = partial(_scanned, scan, Layout.by_lane(lanes, weights, n_lanes), boost, weights) if scan else None
        return cls(observed, matrices, nan_unless(jnp.isfinite(scale), noise), scale / float(n) ** 2, scanned)

    def draws(self, key: Array, n_resamples: int) -> Draws:
        def signs(index: Array) -> Array:
            return jax.random.rademacher(nth_key(key, index), (MOST_LANES,), jnp.int32)[:n_lanes].astype(
                self.unit.dtype
            )

        n_lanes = self.matrices.shape[1]
        values = jnp.vstack([self.observed, quadratic_forms(self.matrices, signs, n_resamples)])
        scanned = self.scan(signs, n_resamples) if self.scan else None
        return Draws(values, self.noise, lambda values: values * self.unit, jnp.ones(n_resamples + 1, bool), scanned)

    def pvalue(self) -> Array:
        """In closed form, for one pair of kernels: from the Gamma law with the first three moments of sᵀMs."""
        deviation = safe_sqrt(2 * jnp.sum(self.matrices**2))
        matrix = safe_divide(self.matrices[0], deviation)
        shape = 4 / jnp.maximum(8 * jnp.sum(einsum("ab,bc->ac", matrix, matrix) * matrix), _LEAST_SKEWNESS) ** 2
        score = safe_divide(self.observed[0], deviation)
        law = Gamma(shape, 0 * shape, jnp.where(deviation > self.noise[0], deviation, 0))
        return law.verdict(score + 0 * self.noise[0], shape + score * jnp.sqrt(shape)).pvalue


def _scanned(
    scan: Scan, layout: Layout, boost: Array, weights: Array, signs: Callable[[Array], Array], n_resamples: int
) -> Array:
    """With the same guard for rare events as the kernels have."""

    def of_block(rows: Array, used: Array) -> tuple[Array, Array, Array]:
        f, g, squares = scan.wide.at(rows) ** 2, scan.narrow.at(rows) ** 2, used * rows_at(weights, rows) ** 2
        return jnp.sum(f * squares, axis=1), jnp.sum(g * squares, axis=1), einsum("an,bn->ab", f * squares, g)

    of_wide, of_narrow, joint = scan.wide.sum(of_block)
    shortfall = jnp.maximum(safe_divide(jnp.outer(of_wide, of_narrow) / jnp.sum(weights**2), joint), 1)
    terms = scan.lane_terms(layout, len(boost))
    variances = jnp.sum(terms**2, axis=0)
    observed = scan.under_multipliers(terms, variances * shortfall, lambda _: jnp.ones_like(boost), 1)
    return jnp.vstack([observed, scan.under_multipliers(terms, variances, lambda at: boost * signs(at), n_resamples)])


def _dealt(n: int) -> Array:
    """A number for each row, such that neither neighbours nor rows a round number apart tend to share a lane."""
    rounds, places = divmod(jnp.arange(n, dtype=jnp.int32), MOST_LANES)
    return places + (hashed(rounds) >> 16).astype(jnp.int32)


class _Cells(NamedTuple):
    """The rows that share both a lane and a stratum."""

    numbers: Array
    most: int
    strata: Array
    n_strata: int

    @classmethod
    def within(cls, strata: Partition, lanes: Array, n_lanes: int) -> "_Cells":
        if strata.most * n_lanes <= len(lanes):
            return cls(strata.numbers * n_lanes + lanes, strata.most * n_lanes, strata.numbers, strata.most)
        return cls(first_equal(jnp.stack([strata.numbers, lanes])), len(lanes), strata.numbers, strata.most)

    def bias(self, a: Array, b: Array, weights: Array) -> Array:
        """What centring adds to the products between cells, given each matrix's sums within cells.

        A mean holds each cell's own rows, so centring lowers all entries between cells in both matrices alike. This is
        the term that U-centring removes. Without it, narrow kernels and wide data would always reject.
        """
        own, rest = self._weights(weights)
        shares = safe_divide(weights, own)[:, None]
        a, b = rows_at(a, self.numbers), rows_at(b, self.numbers)
        of_cells = jnp.sum(safe_divide(shares * a * b, (own * rest)[:, None]), axis=0)
        a, b, n_pairs = (class_sums(v, self.strata, self.n_strata) for v in (shares * a, shares * b, weights * rest))
        return 2 * of_cells - jnp.sum(safe_divide(a * b, n_pairs[:, None]), axis=0)

    def boosts(self, lanes: Array, n_lanes: int, weights: Array) -> Array:
        """For each lane, the factor that gives back what the strata's means took of its variance."""
        own, rest = self._weights(weights)
        taken = jnp.where(rest > 0, safe_divide(own, own + rest), 0)
        return (1 - safe_divide(*class_sums(jnp.stack([weights * taken, weights], 1), lanes, n_lanes).T)) ** -0.5

    def _weights(self, weights: Array) -> tuple[Array, Array]:
        """For each row, the weight of its cell, and that of the rest of its stratum."""
        own = rows_at(class_sums(weights, self.numbers, self.most), self.numbers)
        total = rows_at(class_sums(weights, self.strata, self.n_strata), self.strata)
        return own, jnp.where(total - own > 1e-4 * total, total - own, 0)
