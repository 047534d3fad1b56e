"""MMD² as one weighted sum over the Gram matrix K of the pooled rows.

Let wᵢ be row i's share of its own sample, and let cᵢ be wᵢ for a row of x and −wᵢ for a row of y. The biased estimator,
a V-statistic, is Σ cᵢcⱼKᵢⱼ. The unbiased one, a U-statistic, leaves out i = j, and to make up for that it multiplies
the other pairs within a sample by the *gain* 1/(1 − Σ wᵢ²). With equal weights these are the estimators of Gretton,
Borgwardt, Rasch, Schölkopf and Smola (2012).

`Contrast._terms` gives the weighted entries, and `Contrast._of_features` the same sum in linear time at a low rank.
`Contrast.mmd2_and_witness` also gives the witness function at the pooled rows.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag

from kdepjax._gram.centred import Estimator, as_squared_norm
from kdepjax._gram.matrix import Gram, LowRank
from kdepjax._gram.offsets import less_offsets, typical_offsets
from kdepjax._numerics import totals
from kdepjax._numerics.arithmetic import einsum, rows_at, share_of_pairs
from kdepjax._numerics.pairs import Entries, Matched, Pairs
from kdepjax._numerics.sorting import typical
from kdepjax._numerics.strips import Strip


class Contrast:
    """The weights of the pairs in MMD², from each sample's shares. The results leave out the Gram matrix's `scale`.

    Attributes:
        signed: c, of shape (m + n,).
        centres: whether terms f(i) + f(j) may be taken from the matrix without changing the estimate.
    """

    def __init__(self, shares: Sequence[Array], estimator: Estimator, are_equal: bool = True) -> None:
        """`shares` holds w for x and for y, each with sum 1. They `are_equal` if the rows have no sampling weights."""
        # Terms f(i) + f(j) would change the weighted unbiased estimator, since rows then count unequally as partners.
        self.centres = are_equal or estimator == "biased"
        self.shares, self.is_biased = shares, estimator == "biased"
        self.signed = jnp.concatenate([shares[0], -shares[1]])
        self.gains = [1 / (1 - jnp.sum(share**2) if are_equal else share_of_pairs(share)) for share in shares]

    def mmd2(self, gram: Gram, sources: tuple[Any, Any] | None) -> Array:
        """MMD² from the pooled rows' Gram matrix.

        `sources` has, for x and for y, all that the entries among its own rows are computed from. With them the
        gradient comes from the same pass as the value (`totals.total`). With None, JAX differentiates the sum.
        """
        if isinstance(gram, LowRank):
            return self._of_features(gram)[0]
        entries = self._levelled(gram)
        if sources is None:
            return self._with_diagonal(gram.off_diagonal_sum(self._terms(entries)), entries)
        total = totals.total(self._terms(entries), gram.n, len(self.shares[0]), sources)
        return self._with_diagonal(total, entries)

    def mmd2_and_witness(self, gram: Gram) -> tuple[Array, Array]:
        """MMD², and the witness function Σⱼ cⱼKᵢⱼ at each pooled row i, up to a constant."""
        if isinstance(gram, LowRank):
            value, difference = self._of_features(gram)
            return value, gram.row_products(lambda _: [difference[:, None]])
        entries, coefficients = self._levelled(gram), self._terms(1.0)

        def of_strip(strip: Strip) -> tuple[Array, Array]:
            block = strip.counted(entries(strip))
            return strip.total(coefficients(strip) * block), strip.row_sums(block, self.signed)

        total, sums = gram.sweep(of_strip)
        return self._with_diagonal(total, entries), sums + self.signed * entries(Matched())

    def _levelled(self, gram: Gram) -> Entries:
        """The entries less terms f(i) + f(j), which keeps digits. If those would matter, less only a constant."""
        offsets = typical_offsets(gram)
        if self.centres:
            return less_offsets(gram.entries(), offsets)
        return Entries.pointwise(jnp.subtract, gram.entries(), 2 * typical(offsets))

    def _terms(self, entries: Entries | float) -> Entries:
        """The entries, each times the weight of its pair of rows."""
        coefficients = Entries(_products, self.signed)
        if not self.is_biased:
            each = zip(self.shares, self.gains, strict=True)
            raised = jnp.concatenate([shares * jnp.sqrt(gain) for shares, gain in each])
            within = Entries(_products, raised)
            coefficients = Entries(_by_sample, within, coefficients, m=len(self.shares[0]), n=len(raised))
        return Entries.pointwise(jnp.multiply, coefficients, entries)

    def _with_diagonal(self, total: Array, entries: Entries) -> Array:
        """MMD², from the `total` of the terms with i ≠ j."""
        if not self.is_biased:
            return total
        of_diagonal = jnp.sum(self.signed**2 * entries(Matched()))
        return as_squared_norm(total + of_diagonal, of_diagonal)

    def _of_features(self, gram: LowRank) -> tuple[Array, Array]:
        """MMD², and the difference of the samples' mean features μ, of shape (rank,).

        The V-statistic is that difference's squared norm. The U-statistic subtracts, for each sample, its gain times
        Σ wᵢ²(‖fᵢ‖² − ‖μ‖²). The features f are summed about the pooled mean, which keeps digits.
        """
        shares = block_diag(*self.shares).T  # it has a column for each sample
        (centre,) = jax.lax.stop_gradient(gram.means())

        def of_block(rows: Array, used: Array) -> list[Array]:
            f = gram.at(rows) - centre
            w = used.T * rows_at(shares, rows)
            factors = (f, w), (f, w**2), (jnp.sum(f**2, axis=0)[None], w**2)
            return [einsum("rn,ns->rs", values, weights) for values, weights in factors]

        means, by_squares, norms = gram.sum(of_block)
        difference = means[:, 0] - means[:, 1]
        value = jnp.sum(difference**2)
        if self.is_biased:
            return value, difference
        squares = jnp.sum(shares**2, axis=0)
        # The term in `centre` undoes the centring. It is 0 if a sample's weights are equal.
        bias = norms[0] + jnp.sum(2 * centre * (by_squares - squares * means) - squares * means**2, axis=0)
        return value - jnp.sum(jnp.stack(self.gains) * bias), difference


def _products(pairs: Pairs, values: Array) -> Array:
    return jnp.multiply(*pairs.ends(values))


def _by_sample(pairs: Pairs, within: Entries, between: Entries, m: int, n: int) -> Array:
    """`within` for two rows of one sample, and otherwise `between`. The first m of the n rows are x's."""
    is_of_x = jnp.arange(n, dtype=jnp.int32) < m
    return jnp.where(jnp.equal(*pairs.ends(is_of_x)), within(pairs), between(pairs))
