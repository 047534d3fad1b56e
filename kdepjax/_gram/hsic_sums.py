"""HSIC from one pass over two Gram matrices K and L, on rows that may have weights and classes.

Within a class, let row i have the share wᵢ of the weight. HSIC is the mean of KᵢⱼLᵢⱼ − 2KᵢⱼLᵢₖ + KᵢⱼLₖₗ over four rows
that are drawn with these chances. The biased estimator is the V-statistic, in which the four may coincide. The unbiased
one is the U-statistic, which is conditioned on their being distinct. Neither needs more than sums over pairs:

    kᵢ = Σ_{j≠i} wⱼKᵢⱼ,    k′ᵢ = Σ_{j≠i} wⱼ²Kᵢⱼ,    mᵢ and m′ᵢ likewise for L,    P = Σ_{i≠j} cᵢⱼKᵢⱼLᵢⱼ.

For the V-statistic cᵢⱼ = wᵢwⱼ. Once the terms j = i are added to k and m,

    V = P + (Σ wᵢkᵢ)(Σ wᵢmᵢ) + Σ wᵢ(wᵢKᵢᵢLᵢᵢ − 2kᵢmᵢ).

For the U-statistic, inclusion and exclusion remove the draws in which rows coincide. Write p_r = Σ wᵢʳ. Then

    D·U = P + (Σ wᵢkᵢ)(Σ wᵢmᵢ) + 2 Σ wᵢ(k′ᵢmᵢ + kᵢm′ᵢ − (1 + wᵢ)kᵢmᵢ),
    cᵢⱼ = wᵢwⱼ(1 − p₂ − wᵢ − wⱼ + 2wᵢwⱼ),
    D = 1 − 6p₂ + 3p₂² + 8p₃ − 6p₄,

where D is the chance that four draws are distinct. The classes' values are averaged by their shares of all weight.
Centred kernel alignment (CKA) is HSIC(K, L)/√(HSIC(K, K)·HSIC(L, L)).

A `Gram` has n rows, of which those from its `count` on are padding, unless that is None. Its `scale` is 1, or 0 for
constant data, or NaN for data that is not finite.

The steps of `hsic_or_cka` are these.

1. `WeightedRows` holds w, c and each class's share over D.
2. `_RoughlyCentred` subtracts terms f(i) + f(j) from each matrix. HSIC ignores them, but in float32 they would drown
   the rest.
3. `_Matrices.sums` adds up k, k′, m, m′ and P, a strip of pairs at a time. If both kernels have few features,
   `_of_features` finds the same sums in linear time instead, and `_biased_of_features` needs none of them.
4. `_hsic` evaluates V or U.

The same pass serves `hsic_and_row_means`, which adds HSIC's influence function, and `hsic_and_embeddings`, which adds
each matrix's row means.

With equal weights and one class, V is the estimator of Gretton, Bousquet, Smola and Schölkopf (2005), and U is that of
Song, Smola, Gretton, Bedo and Borgwardt (2012). The weighted forms and the guards against rounding are our own.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import FEWEST_ROWS, Estimator, alignment, as_squared_norm
from kdepjax._gram.matrix import Gram
from kdepjax._gram.offsets import centring_offsets, less_offsets
from kdepjax._numerics.arithmetic import cell_totals, einsum, epsilon_of, nan_unless, positive_or_one, rows_at
from kdepjax._numerics.derivatives import differentiated_as
from kdepjax._numerics.pairs import Entries, Matched, Pairs
from kdepjax._numerics.pytree import Pytree
from kdepjax._numerics.sorting import typical
from kdepjax._numerics.strips import Strip, sweep
from kdepjax._numerics.totals import function_of_sums

# Rounding harms the unbiased estimator only if outliers are nearly orthogonal to the other rows, since their own norms
# must then cancel. That seldom holds in more directions than this, so no more rows of each variable get special care.
_HEAVY_ROWS = 16
_OUTLYING = 100  # a row is an outlier if its squared norm is this many times a typical one
_NOISE_IN_PRODUCT = 16  # a variable's HSIC with itself counts as 0 below this many rounding errors of P
_LEAST_UNIT = 2.0**-40  # the floor on the unit that a matrix is divided by, as a share of its largest diagonal entry

# The products that are needed, where 0 stands for K and 1 for L.
_FOR_HSIC = [(0, 1)]
_FOR_CKA = [(0, 1), (0, 0), (1, 1)]


class WeightedRows(Pytree):
    """How much each row counts. Each value has shape (n,), or is a single number if it is the same for all rows.

    Attributes:
        shares: w, the row's share of its class's weight.
        squares: p₂, the sum of the squared shares in the row's class.
        factor: the class's share of all weight, divided by D if the estimator is unbiased. It is 0 for a class that is
            too small, which is left out of all weight too.
        is_enough: whether any class has enough rows for the estimator.
    """

    def __init__(self, like: Gram, estimator: Estimator, weights: Array | None, classes: Array | None) -> None:
        """`like` gives only the number of rows, their padding and the dtype. None means equal weights, or one class."""
        self.estimator, self.classes, self.are_equal = estimator, classes, weights is None
        self.n, self.count = like.n, like.count
        if weights is None and classes is None:
            # Every share is 1/n, so D has a closed form.
            n: Any = like.n if like.count is None else like.size
            w = self.squares = 1 / n
            self.shares: Any = w if like.count is None else like.unpadded(jnp.full(like.n, w))
            self.factor: Any = 1.0 if estimator == "biased" else 1 / ((1 - w) * (1 - 2 * w) * (1 - 3 * w))
            self.is_enough: Any = n >= FEWEST_ROWS[estimator]
            return
        weights = like.unpadded(jnp.ones(like.n, like.scale.dtype) if weights is None else weights)
        class_weights = self.totals(weights)
        sizes = self.totals((weights > 0).astype(weights.dtype))
        w = self.shares = weights / positive_or_one(class_weights)
        self.squares = p2 = self.totals(w**2)
        is_included = sizes >= (1 if estimator == "biased" else 4)
        chance_of_distinct = 1 - 6 * p2 + 3 * p2**2 + 8 * self.totals(w**3) - 6 * self.totals(w**4)
        divisor = 1 if estimator == "biased" else jnp.where(is_included, chance_of_distinct, 1)
        class_shares = is_included * class_weights / jnp.sum(is_included * weights)
        self.factor = class_shares / divisor
        self.is_enough = sizes.max() >= FEWEST_ROWS[estimator]

    def sweep(self, function: Callable[[Strip], Any]) -> Any:
        """The sum of `function` over strips that hold each pair of rows once."""
        return sweep(function, self.n, count=self.count)

    def totals(self, values: Array) -> Array:
        """For each row, the sum of the values in its class. Without classes it is one sum for all."""
        return jnp.sum(values, axis=0) if self.classes is None else cell_totals(values, self.classes)

    def over_classes(self, values: Array) -> Array:
        """The sum of one value for each class, given at each of its rows, times the `factor`."""
        return self.factor * values if self.classes is None else jnp.sum(self.factor * self.shares * values)

    def within(self, pairs: Pairs, block: Array) -> Array:
        """The block of entries, with 0 for the pairs whose rows are in different classes."""
        return block if self.classes is None else jnp.where(jnp.equal(*pairs.ends(self.classes)), block, 0)

    def of_pair(self, a: Array, b: Array, squares: Array) -> Array:
        """cᵢⱼ, the weight of KᵢⱼLᵢⱼ in P, from two rows' shares a and b and their class's p₂."""
        return a * b if self.estimator == "biased" else a * b * (1 - squares - (a + b) + 2 * a * b)


class _RowSums(NamedTuple):
    """One matrix's values for each row, of shape (n,), in a `unit` in which squares neither overflow nor vanish."""

    diagonal: Array
    means: Array  # kᵢ = Σ_{j≠i} wⱼKᵢⱼ
    by_squares: Array  # k′ᵢ = Σ_{j≠i} wⱼ²Kᵢⱼ
    unit: Array
    rounding: Array  # the typical error of an entry


def hsic_or_cka(
    grams: Sequence[Gram], features: Sequence[Array] | None, rows: WeightedRows, normalises: bool, has_rule: bool
) -> Array:
    """HSIC, or CKA if it `normalises`. Each HSIC is averaged over the classes by their shares of the weight.

    `features` are F and G, of shape (n, rank) each, if K = FFᵀ and L = GGᵀ. If it `has_rule`, the gradient comes from
    the faster rule of `function_of_sums`. Kernels that run a user's code cannot take that rule.
    """
    pairs = _FOR_CKA if normalises else _FOR_HSIC

    def finish(matrices: _Matrices, sums: _Sums) -> Array:
        return _hsic_or_cka(matrices.rows, matrices.margins(sums), sums.products, pairs)

    def sums_of(matrices: _Matrices, strip: Strip) -> _Sums:
        return matrices.sums(strip, pairs)

    if features and rows.estimator == "biased":
        value = _biased_of_features(features, rows, pairs)
    elif features:
        margins, products = _of_features(features, rows, pairs)
        value = _hsic_or_cka(rows, margins, products, pairs)
    else:
        matrices = _Matrices.of(grams, rows, in_units=normalises)
        if has_rule:
            value = function_of_sums(finish, sums_of, lambda own, function: own.rows.sweep(function), matrices)
        else:
            value = finish(matrices, rows.sweep(partial(sums_of, matrices)))
    scale = nan_unless(rows.is_enough, grams[0].scale * grams[1].scale)
    return scale * value if normalises else unless_constant(scale, value)


def _hsic_or_cka(
    rows: WeightedRows, margins: list[_RowSums], products: list[Array], pairs: list[tuple[int, int]]
) -> Array:
    """HSIC if there is one pair of matrices, and CKA if there are three. `products` holds P for each pair."""
    values = [_hsic(rows, margins[a], margins[b], product) for (a, b), product in zip(pairs, products, strict=True)]
    if len(pairs) == 1:
        return values[0] * margins[0].unit * margins[1].unit
    noises = [_NOISE_IN_PRODUCT * epsilon_of(product) * product for product in products[1:]]
    squares = [jnp.where(value <= noise, 0, value) for value, noise in zip(values[1:], noises, strict=True)]
    # This is the ratio, clipped to [−1, 1]. It is 0 if either matrix's norm is within the rounding of its entries.
    return alignment(values[0], squares, [margin.rounding for margin in margins])


def hsic_and_row_means(grams: Sequence[Gram], estimator: Estimator, has_diagonal: bool = True) -> tuple[Array, Array]:
    """HSIC, and the row means of HKH ∘ HLH up to a constant, of shape (n,). Twice those are its influence function.

    The first pass gives the row means k and m, and so the exact centring: (HKH)ᵢⱼ = Kᵢⱼ − aᵢ − aⱼ, and likewise with b
    for L. The mean of row i of the product is then the covariance over j of Kᵢⱼ − aⱼ and Lᵢⱼ − bⱼ, which the second
    pass gives but for the constant mean(ab). Unless it `has_diagonal`, the term j = i is taken out.
    """
    rows = WeightedRows(grams[0], estimator, weights=None, classes=None)
    matrices = _Matrices.of(grams, rows, in_units=False)
    margins, product = matrices.margins_and_product()
    w = rows.shares
    k, m = (margin.means + w * margin.diagonal for margin in margins)
    a, b = k - k.mean() / 2, m - m.mean() / 2

    def of_strip(strip: Strip) -> Array:
        x, y = (strip.counted(side.entries(strip)) for side in matrices.sides)
        return strip.row_sums(x * y) - strip.row_sums(x, b) - strip.row_sums(y, a)

    x_diagonal, y_diagonal = (margin.diagonal for margin in margins)
    sums = rows.sweep(of_strip) + x_diagonal * y_diagonal - x_diagonal * b - y_diagonal * a
    means = w * sums - (k - a.mean()) * (m - b.mean())
    if not has_diagonal:
        means = means - w * (x_diagonal - 2 * a) * (y_diagonal - 2 * b)
    scale = grams[0].scale * grams[1].scale
    return unless_constant(scale, _hsic(rows, margins[0], margins[1], product)), scale * means


def hsic_and_embeddings(grams: Sequence[Gram], rows: WeightedRows) -> tuple[Array, list[Array]]:
    """The biased HSIC, and for each matrix its row means within the classes. It leaves out the matrices' `scale`."""
    matrices = _Matrices.of(grams, rows, in_units=False)
    margins, product = matrices.margins_and_product()
    sides, w = matrices.sides, rows.shares
    # The row sums lack the diagonal and the offsets, so both are added back.
    means = [
        margin.means + w * margin.diagonal + side.offsets + rows.totals(w * side.offsets)
        for margin, side in zip(margins, sides, strict=True)
    ]
    return _hsic(rows, margins[0], margins[1], product), means


def unless_constant(scale: Array, value: Array) -> Array:
    """The value times a Gram matrix's `scale` of 1, 0 or NaN.

    A scale of 0, which marks constant data, zeroes the value but not its derivatives.
    """
    return differentiated_as(scale * value, (1 + 0 * scale) * value)


def _hsic(rows: WeightedRows, a: _RowSums, b: _RowSums, product: Array) -> Array:
    """V or U of the module's docstring, in the matrices' units, from their row sums and P, which is the `product`."""
    w, k, m = rows.shares, a.means, b.means
    diagonal = w * a.diagonal * b.diagonal
    if rows.estimator == "biased":
        k, m = k + w * a.diagonal, m + w * b.diagonal
        row_terms = diagonal - 2 * k * m
    else:
        row_terms = 2 * (a.by_squares * m + k * b.by_squares - (1 + w) * k * m)
    class_means = rows.totals(jnp.stack([w * k, w * m, w * row_terms, w * diagonal], axis=1))
    mean_k, mean_m, mean_row_term, mean_diagonal = jnp.unstack(class_means, axis=-1)
    value = product + rows.over_classes(mean_k * mean_m + mean_row_term)
    # `as_squared_norm` turns V into 0 if it is negative by mere rounding, as judged by the diagonal's part in it.
    return as_squared_norm(value, rows.over_classes(mean_diagonal)) if rows.estimator == "biased" else value


class _Sums(NamedTuple):
    """What the pass adds up, over the pairs of different rows of one class."""

    of_rows: list[list[Array]]  # for each matrix, by the shares and by their squares; unweighted if those are equal
    products: list[Array]  # P for each pair of matrices, summed over the classes with their factors


class _Matrices(NamedTuple):
    """The two matrices, as the pass reads them, and the weights of their rows."""

    sides: list["_RoughlyCentred"]
    rows: WeightedRows

    @classmethod
    def of(cls, grams: Sequence[Gram], rows: WeightedRows, in_units: bool) -> "_Matrices":
        return cls([_RoughlyCentred.of(gram, rows, in_units) for gram in grams], rows)

    def sums(self, strip: Strip, pairs: list[tuple[int, int]]) -> _Sums:
        """One strip's part of the row sums, and of P for each of the `pairs` of matrices.

        A strip is a block of pairs of rows. Its `counted` zeroes the diagonal and the padding, and `ends(v)` gives vᵢ
        and vⱼ for each pair. `row_sums(M, v)` is its part of Σⱼ Mᵢⱼvⱼ, and `total(M, v)` its part of Σ_{i≠j} Mᵢⱼvⱼ.
        """
        rows, w = self.rows, self.rows.shares
        blocks = [strip.counted(rows.within(strip, side.entries(strip))) for side in self.sides]
        if rows.are_equal:
            # All pairs of a class have one weight, so plain sums will do, and `margins` weights them afterwards.
            row_weights = [None]
            factor = rows.factor * rows.of_pair(w, w, rows.squares)
            products = [blocks[a] * blocks[b] for a, b in pairs]
        else:
            squares = rows.squares if rows.classes is None else strip.ends(rows.squares)[0]
            left_shares, right_shares = strip.ends(w)
            pair_weights = rows.of_pair(left_shares, right_shares, squares)
            row_weights, factor = [w, w**2], rows.factor
            products = [pair_weights * blocks[a] * blocks[b] for a, b in pairs]
        of_rows = [[strip.row_sums(block, weights) for weights in row_weights] for block in blocks]
        return _Sums(of_rows, [strip.total(product, factor) for product in products])

    def margins(self, sums: _Sums) -> list[_RowSums]:
        """For each matrix, its diagonal and its weighted row sums."""
        w = self.rows.shares
        weighted = [[w * own[0], w * w * own[0]] if self.rows.are_equal else own for own in sums.of_rows]
        each = zip(self.sides, weighted, strict=True)
        return [_RowSums(side.diagonal, k, k2, side.unit, side.rounding) for side, (k, k2) in each]

    def margins_and_product(self) -> tuple[list[_RowSums], Array]:
        """Runs the pass, and returns the row sums of both matrices, and P."""
        sums = self.rows.sweep(partial(self.sums, pairs=_FOR_HSIC))
        return self.margins(sums), sums.products[0]


class _RoughlyCentred(NamedTuple):
    """A matrix less the terms `offsets[i] + offsets[j]`. All is divided by `unit`.

    The offsets are those of U-centring, estimated from each row's entries with a few evenly spaced rows of its class.
    """

    entries: Entries
    diagonal: Array
    offsets: Array
    unit: Any
    rounding: Any

    @classmethod
    def of(cls, gram: Gram, rows: WeightedRows, in_units: bool) -> "_RoughlyCentred":
        """The unit is 1 unless the matrix is wanted `in_units`, as for CKA, which also needs its `rounding`."""
        entries = gram.entries()
        diagonal = entries(Matched())  # each row with itself
        offsets = centring_offsets(gram, rows.classes)
        entries, centred = less_offsets(entries, offsets), diagonal - 2 * offsets
        if not in_units:
            return cls(entries, centred, offsets, 1.0, 0.0)
        # Under a narrow kernel the offsets may miss the largest entries, but none exceeds the diagonal.
        sizes = jnp.maximum(jnp.abs(offsets), _LEAST_UNIT * jnp.abs(jax.lax.stop_gradient(diagonal)))
        unit = positive_or_one(sizes.max())
        rounding = epsilon_of(unit) * jnp.sqrt(gram.mean((offsets / unit) ** 2))
        return cls(Entries.pointwise(operator.mul, entries, 1 / unit), centred / unit, offsets / unit, unit, rounding)


def _biased_of_features(features: Sequence[Array], rows: WeightedRows, pairs: list[tuple[int, int]]) -> Array:
    """HSIC or CKA from the V-statistics ‖Fᵀ·diag(w)·G‖² of the centred features. There are no classes."""
    w = jnp.broadcast_to(jnp.asarray(rows.shares, features[0].dtype), len(features[0]))
    centred = [f - _weighted_sum(f, w) for f in features]
    units = [positive_or_one(jnp.abs(jax.lax.stop_gradient(f)).max()) for f in centred]  # they keep squares in range
    scaled = [f / unit for f, unit in zip(centred, units, strict=True)]
    value, *squares = (jnp.sum(einsum("na,nb->ab", scaled[a], w[:, None] * scaled[b]) ** 2) for a, b in pairs)
    if not squares:
        return value * (units[0] * units[1]) * (units[0] * units[1])
    return alignment(value, squares, roundings=[0 * unit for unit in units])


def _of_features(
    features: Sequence[Array], rows: WeightedRows, pairs: list[tuple[int, int]]
) -> tuple[list[_RowSums], list[Array]]:
    """The U-statistic's row sums, and its P for each pair, in linear time. K = FFᵀ and L = GGᵀ, with no classes.

    Write C_r = Fᵀ·diag(wʳ)·G. If the terms i = j are counted too, P is (1 − p₂)‖C₁‖² − 2⟨C₁, C₂⟩ + 2‖C₂‖². Those terms
    are then subtracted. An outlier's own term would swamp all others, so only the *light* rows are taken this way, and
    the *heavy* rows' entries are summed singly.
    """
    w, p2 = jnp.broadcast_to(jnp.asarray(rows.shares, features[0].dtype), len(features[0])), rows.squares
    # The U-statistic is the same about any centre, so it takes one that outliers do not move.
    features = [f - _weighted_sum(f, _without_outliers(f, w)) for f in features]
    norms = [jnp.sum(f * f, axis=1) for f in features]
    units = [positive_or_one(jax.lax.stop_gradient(norm).max()) for norm in norms]
    diagonals = [norm / unit for norm, unit in zip(norms, units, strict=True)]

    def cross(a: int, b: int, weights: Array) -> Array:
        unscaled = einsum("na,nb->ab", features[a], weights[:, None] * features[b])
        return unscaled / jnp.sqrt(units[a]) / jnp.sqrt(units[b])

    heavy = _heaviest([w * diagonal for diagonal in diagonals], [f.shape[1] for f in features])
    is_self = heavy[:, None] == jnp.arange(len(w), dtype=heavy.dtype)
    is_heavy = jnp.any(is_self, axis=0)
    light_shares = jnp.where(is_heavy, 0, w)
    heavy_shares = rows_at(w, heavy)[:, None]
    # These are each matrix's heavy rows without the diagonal, of shape (heavy, n).
    tiles = [
        jnp.where(is_self, 0, einsum("hr,nr->hn", rows_at(f, heavy), f) / unit)
        for f, unit in zip(features, units, strict=True)
    ]

    def row_sums(a: int, power: int) -> Array:
        with_diagonal = jnp.sum(features[a] * _weighted_sum(features[a], w**power), axis=1) / units[a]
        sums = with_diagonal - w**power * diagonals[a]
        return sums.at[heavy].set(jnp.sum(tiles[a] * w**power, axis=1))

    def product(a: int, b: int) -> Array:
        c1 = cross(a, b, light_shares)
        c2 = p2 * c1 if rows.are_equal else cross(a, b, light_shares**2)
        of_light = jnp.sum((1 - p2) * c1**2 + 2 * c2 * (c2 - c1))
        of_light -= jnp.sum(rows.of_pair(light_shares, light_shares, p2) * diagonals[a] * diagonals[b])
        # The tile holds a pair of heavy rows in both orders, but a heavy and a light row in only one.
        pair_weights = rows.of_pair(heavy_shares, w, p2) * jnp.where(is_heavy, 1, 2)
        of_heavy = jnp.sum(pair_weights * tiles[a] * tiles[b])
        return rows.factor * (of_light + of_heavy)

    means = [row_sums(a, 1) for a in (0, 1)]
    by_squares = [w * means[a] if rows.are_equal else row_sums(a, 2) for a in (0, 1)]
    margins = [_RowSums(diagonals[a], means[a], by_squares[a], units[a], rounding=0 * units[a]) for a in (0, 1)]
    return margins, [product(a, b) for a, b in pairs]


def _weighted_sum(features: Array, weights: Array) -> Array:
    return jnp.sum(weights[:, None] * features, axis=0)


def _without_outliers(features: Array, shares: Array) -> Array:
    """Shares that leave out the outliers, so that those cannot drag the weighted mean away."""
    norms = jnp.sum(features * features, axis=1)
    kept = jnp.where(norms <= _OUTLYING * typical(norms), shares, 0)
    return jax.lax.stop_gradient(kept / positive_or_one(kept.sum()))


def _heaviest(sizes: list[Array], widths: list[int]) -> Array:
    """The numbers of some distinct rows: those that are largest in x, and then the largest others in y.

    `sizes` are the rows' weighted squared norms on each side, and `widths` the sides' numbers of features.
    """
    of_x, of_y = jax.lax.stop_gradient(sizes)
    count_x, count_y = (min(_HEAVY_ROWS, width, len(of_x) // 2) for width in widths)
    first = jax.lax.top_k(of_x, count_x)[1]
    # No size is negative, so −1 keeps a row from being taken twice.
    return jnp.concatenate([first, jax.lax.top_k(of_y.at[first].set(-1), count_y)[1]])
