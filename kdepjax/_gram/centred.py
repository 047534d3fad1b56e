"""Centred Gram matrices and their inner product: the quantity behind HSIC, distance covariance and MMD.

One centring serves both estimators. With Kᵘ the U-centred matrix, whose diagonal and row sums are 0,

    HKH = Kᵘ + H·diag(g)·H,    where Kᵘ_ij = K_ij − u_i − u_j and g_i = K_ii − 2u_i,

and the two terms are orthogonal, for any two matrices. So

    ⟨HKH, HLH⟩ = ⟨Kᵘ, Lᵘ⟩ + (1 − 2/n) Σ (g_i − ḡ)(h_i − h̄) + (n − 1) ḡ h̄.

No permutation changes the last term, which under a narrow kernel dwarfs the others. Tests compare resamples without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.features import Features
from kdepjax._gram.matrix import Gram, Rows
from kdepjax._numerics.arithmetic import einsum, epsilon_of, nan_unless, positive_or_one, safe_divide, safe_sqrt
from kdepjax._numerics.pairs import Entries, Pairs

Estimator = Literal["biased", "unbiased"]
FEWEST_ROWS = {"biased": 2, "unbiased": 4}


@dataclass(frozen=True)
class Centred:
    """A centred Gram matrix, held in a `unit` of its own so that squares neither overflow nor vanish."""

    entries: Entries  # Kᵘ off the diagonal, in units
    spikes: Array  # g − ḡ, in units
    level: Array  # ḡ: the mean of K's diagonal less the mean of the rest
    unit: Array
    rounding: Array  # the typical error that centring leaves in an entry, in units
    rows: Rows
    estimator: Estimator
    features: Features | None  # of HKH, in units
    unit_level: Array  # ḡ, in units

    @property
    def n(self) -> Array:
        return self.rows.size(self.unit.dtype)

    @property
    def spike_weight(self) -> Array | float:
        return 1 - 2 / self.n if self.estimator == "biased" else 0.0

    def take(self, order: Array) -> "Centred":
        """The matrix with its rows and columns permuted."""
        moved = replace(self, spikes=self.spikes[order], features=self.features and self.features.take(order))
        return replace(moved, entries=lambda pairs: self.entries(pairs.through(order)))

    def normalised(self) -> tuple["Centred", Array]:
        """The matrix divided by a size that brings its entries near 1, and that size."""
        size = positive_or_one(jax.lax.stop_gradient(jnp.maximum(jnp.abs(self.unit), jnp.abs(self.level))))
        return replace(self, unit=self.unit / size, level=self.level / size), size

    def doubly_centred(self) -> tuple[Entries, Array]:
        """HKH: its entries off the diagonal, and its diagonal."""
        offsets = (self.unit * self.spikes + self.level / 2) / self.n
        diagonal = self.unit * self.spikes + self.level - 2 * offsets
        return lambda pairs: self.unit * self.entries(pairs) - jnp.add(*pairs.ends(offsets)), diagonal


def centre(gram: Gram, estimator: Estimator) -> Centred:
    return centre_each([gram], estimator)[0]


def centre_each(grams: Sequence[Gram], estimator: Estimator) -> list[Centred]:
    """Centres several matrices on the same rows in one pass."""
    row_sums = [gram.row_sums for gram in grams if gram.row_sums is not None]
    if len(row_sums) < len(grams):
        row_sums = grams[0].rows.off_diagonal_row_sums(*(gram.entries for gram in grams))
    return [_centre(gram, sums, estimator) for gram, sums in zip(grams, row_sums, strict=True)]


def _centre(gram: Gram, sums: Array, estimator: Estimator) -> Centred:
    rows, diagonal = gram.rows, gram.diagonal()
    n = rows.size(diagonal.dtype)
    mean_sum = rows.mean(sums)
    mean_offset, offset_changes = mean_sum / (2 * (n - 1)), (sums - mean_sum) / jnp.maximum(n - 2, 1)
    offsets = mean_offset + offset_changes

    diagonal_changes = diagonal - diagonal[0]  # exactly 0 for a constant diagonal, as diagonal − mean might not be
    spikes = rows.used(diagonal_changes - rows.mean(diagonal_changes) - 2 * offset_changes)
    level = rows.mean(diagonal) - 2 * mean_offset

    epsilon = epsilon_of(diagonal)
    unit = positive_or_one(jax.lax.stop_gradient(jnp.max(jnp.abs(offsets) + jnp.abs(spikes))))
    # The level is the centred matrix's trace over n − 1: if that is rounding noise, so is every entry.
    varies = ~(jnp.abs(level) < 16 * epsilon * jnp.abs(2 * mean_offset)) & (gram.scale != 0)
    per_unit = varies.astype(unit.dtype) / unit
    scale = nan_unless(n >= FEWEST_ROWS[estimator], gram.scale * varies.astype(unit.dtype))

    def entries(pairs: Pairs) -> Array:
        # Adding the offsets first treats both rows alike, so that tied pairs stay exactly tied.
        return (gram.entries(pairs) - jnp.add(*pairs.ends(offsets))) * per_unit

    rounding = epsilon * jnp.sqrt(rows.mean(jax.lax.stop_gradient(offsets / unit) ** 2))
    features = gram.features and gram.features.map(lambda block: block * jnp.sqrt(per_unit))
    spikes, unit_level = spikes * per_unit, level * per_unit
    return Centred(entries, spikes, level * scale, unit * scale, rounding, rows, estimator, features, unit_level)


def varying_part(a: Centred, b: Centred) -> Array:
    """The part of ⟨A, B⟩ that a permutation can change, in units."""
    if a.features and b.features and not a.rows.dense:
        return varying_part_of_whole(a, b, jnp.sum(a.features.times(b.features) ** 2), jnp.sum(a.spikes * b.spikes))
    off_diagonal = a.rows.off_diagonal_sum(lambda pairs: a.entries(pairs) * b.entries(pairs))
    return off_diagonal + a.spike_weight * jnp.sum(a.spikes * b.spikes)


def varying_part_of_whole(a: Centred, b: Centred, whole: Array, of_spikes: Array) -> Array:
    """From ⟨HKH, HLH⟩ and the spikes' inner product, in units."""
    varying = whole - (a.n - 1) * a.unit_level * b.unit_level
    return varying if a.estimator == "biased" else varying - (1 - 2 / a.n) * of_spikes


def to_statistic(a: Centred, b: Centred, varying: Array) -> Array:
    """HSIC, from one or many values of `varying_part`."""
    n = a.n
    if a.estimator == "unbiased":
        return varying / (n * (n - 3)) * a.unit * b.unit
    constant = (n - 1) / n**2 * a.level * b.level
    value = varying / n**2 * a.unit * b.unit + constant
    # Rounding must not make a squared norm negative. An indefinite kernel may, and keeps its sign.
    return jnp.where((value < 0) & (value > -1e-3 * constant), 0, value)


def inner(a: Centred, b: Centred) -> Array:
    """HSIC: ⟨A, B⟩ over n², or over n(n − 3) if unbiased."""
    return to_statistic(a, b, varying_part(a, b))


def correlation(a: Centred, b: Centred) -> Array:
    """⟨A, B⟩ / (‖A‖‖B‖), and 0 if either is 0."""
    a, b = (replace(c, unit=jnp.sign(c.unit)) if c.estimator == "unbiased" else c.normalised()[0] for c in (a, b))
    ratio = safe_divide(inner(a, b), _norm(a) * _norm(b))
    return ratio - jax.lax.stop_gradient(ratio - jnp.clip(ratio, -1, 1))


def hadamard(a: Centred, b: Centred) -> tuple[Entries, Array]:
    """HKH ∘ HLH: its entries off the diagonal, and its diagonal."""
    (entries_a, diagonal_a), (entries_b, diagonal_b) = a.doubly_centred(), b.doubly_centred()
    return lambda pairs: entries_a(pairs) * entries_b(pairs), diagonal_a * diagonal_b


def product_row_sums(a: Centred, b: Centred) -> Array:
    """The row sums of HKH ∘ HLH."""
    if (f := a.features) and (g := b.features):
        cross = a.unit * b.unit * f.times(g)
        return f.per_row(lambda rows: jnp.sum(f.at(rows) * einsum("ab,bn->an", cross, g.at(rows)), axis=0))
    entries, diagonal = hadamard(a, b)
    return a.rows.off_diagonal_row_sums(entries)[0] + diagonal


def _norm(a: Centred) -> Array:
    squared = inner(a, a)
    # U-centring leaves only noise of data such as one odd row among equal ones.
    return safe_sqrt(jnp.where(squared <= (2 * a.rounding * a.unit) ** 2, 0, squared))
