"""A Gram matrix as a recipe for its entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.features import Features
from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import nan_unless, sum_by_layers
from kdepjax._numerics.diagonals import kept_by_diagonals, sum_over_diagonals
from kdepjax._numerics.pairs import NARROW_WIDTH, Entries, Matched, Pairs, Tile
from kdepjax.kernels._base import Kernel
from kdepjax.kernels._features import FeatureKernel

STORED_ROWS = 1000  # up to here one dense tile is faster than streaming
_KEPT_ROWS = 4096


@dataclass(frozen=True)
class Rows:
    """The rows that a matrix is summed over: the first `count` of n, or all. `dense` sums them as one tile."""

    n: int
    count: Array | None = None
    dense: bool = False

    def size(self, dtype: Any) -> Array:
        return jnp.asarray(self.n if self.count is None else self.count, dtype)

    def used(self, values: Array) -> Array:
        return values if self.count is None else jnp.where(jnp.arange(self.n) < self.count, values, 0)

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.used(values)) / self.size(values.dtype)

    def off_diagonal_sum(self, entries: Entries) -> Array:
        """Σ_{i≠j} M_ij."""
        return self._sweep([entries], jnp.sum, lambda _, block: 2 * sum_by_layers(block))[0]

    def off_diagonal_row_sums(self, *matrices: Entries) -> list[Array]:
        """Σ_{j≠i} M_ij for each i. One pass serves all matrices, which may share their distances."""
        return self._sweep(matrices, lambda block: block.sum(axis=1), lambda pairs, block: pairs.row_sums(block))

    def _sweep(
        self, matrices: Sequence[Entries], of_tile: Callable[..., Array], of_diagonals: Callable[..., Array]
    ) -> list[Array]:
        def blocks(pairs: Pairs) -> list[Array]:
            if self.count is None:
                return [entries(pairs) for entries in matrices]
            used = jnp.maximum(*pairs.ends(jnp.arange(self.n))) < self.count
            return [jnp.where(used, entries(pairs), 0) for entries in matrices]

        if self.dense:
            return [of_tile(jnp.where(jnp.eye(self.n, dtype=bool), 0, block)) for block in blocks(Tile())]
        return sum_over_diagonals(
            lambda pairs: [of_diagonals(pairs, pairs.counted_once(b)) for b in blocks(pairs)], self.n, len(matrices)
        )


@dataclass(frozen=True)
class Gram:
    """The matrix `scale · entries`, up to terms f(i) + f(j), which centring removes.

    `scale` is 0 for constant data, so that rounding cannot pass for dependence, and NaN for data that is not finite.
    """

    entries: Entries
    rows: Rows
    scale: Array
    is_wide: bool = False  # its entries cost far more to compute than to read
    row_sums: Array | None = None  # off the diagonal, where they are known without a pass
    known_diagonal: Array | None = None
    features: Features | None = None  # centred, where the matrix has few

    @classmethod
    def of(cls, kernel: Kernel, sample: Sample, count: Array | None = None) -> "Gram":
        """The Gram matrix of a fitted kernel."""
        scale = nan_unless(sample.is_finite(), (~sample.is_constant()).astype(sample.dtype))
        if streams(kernel, sample):
            return cls.streamed(features_of(kernel, sample, count), scale)
        entries = kernel._entries(sample, for_centring=True)
        return cls(entries, Rows(len(sample), count), scale, sample.width > NARROW_WIDTH)

    @classmethod
    def streamed(cls, features: Features, scale: Array) -> "Gram":
        mean = features.mean()
        centred = features.map(lambda block: block - mean)
        norms = centred.per_row(lambda rows: jnp.sum(centred.at(rows) ** 2, axis=0))
        stored = centred.stored()  # XLA drops it unless the other matrix is exact
        rows = Rows(features.n, features.count)
        return cls(lambda pairs: pairs.inner_products(stored), rows, scale, False, -norms, norms, centred)

    @classmethod
    def of_features(cls, features: Array, count: Array | None = None) -> "Gram":
        """FFᵀ, for a few features of shape (n, k). Its entries are not centred first, so that ties stay exact."""
        rows = Rows(len(features), count)
        totals = jax.vmap(rows.used, 1, 1)(features).sum(axis=0)
        return cls(
            lambda pairs: pairs.inner_products(features),
            rows,
            jnp.ones((), features.dtype),
            row_sums=jnp.sum(features * (totals - features), axis=1),
            features=Features.of(features - totals / rows.size(features.dtype), count),
        )

    def diagonal(self) -> Array:
        return self.entries(Matched()) if self.known_diagonal is None else self.known_diagonal

    def times(self, factor: Array | float) -> "Gram":
        return replace(self, scale=self.scale * factor)

    def take(self, order: Array) -> "Gram":
        """The Gram matrix of `sample[order]`."""
        if self.known_diagonal is not None and self.features is not None:
            return Gram.streamed(self.features.take(order), self.scale)
        return replace(self.permuted(order), row_sums=None, features=None)

    def permuted(self, order: Array) -> "Gram":
        """`take`, for an order that holds each row once."""
        row_sums, diagonal = jax.tree.map(lambda values: values[order], (self.row_sums, self.known_diagonal))
        features = self.features and self.features.take(order)
        moved = replace(self, row_sums=row_sums, known_diagonal=diagonal, features=features)
        return replace(moved, entries=lambda pairs: self.entries(pairs.through(order)))

    def kept(self) -> "Gram":
        """The same matrix, for passes that read it by diagonals in its present order. Kept if small and costly."""
        n = self.rows.n
        return replace(self, entries=kept_by_diagonals(self.entries, n)) if self.is_wide and n <= _KEPT_ROWS else self

    def stored(self) -> "Gram":
        """The same matrix, evaluated once and kept if it is small."""
        n = self.rows.n
        if n > STORED_ROWS or self.rows.dense:
            return self
        matrix = self.entries(Tile())

        def entries(pairs: Pairs) -> Array:
            if isinstance(pairs, Tile) and pairs.order is None and pairs.left is ... and pairs.right is ...:
                return matrix
            return matrix[pairs.ends(jnp.arange(n, dtype=jnp.int32))]

        return replace(self, entries=entries, rows=replace(self.rows, dense=True), is_wide=False)


def streams(kernel: Kernel, sample: Sample) -> bool:
    """Whether to work with the kernel's features. On few rows, its Gram matrix is as cheap and allows more."""
    return isinstance(kernel, FeatureKernel) and len(sample) > STORED_ROWS


def features_of(kernel: Any, sample: Sample, count: Array | None = None) -> Features:
    feature_map = kernel._feature_map()
    return Features(lambda rows: feature_map(sample[rows]), kernel.rank, len(sample), count)
