"""A few features of each single column, and the products of pairs of columns."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import einsum, rows_at, safe_divide, safe_sqrt
from kdepjax._numerics.linalg import whitener
from kdepjax._numerics.pytree import Pytree
from kdepjax._scores.classes import class_indicators

_RIDGE = 1e-3  # a feature that adds less than this share to the earlier ones is dropped, as on a column of few values
MOST_PAIRS = 496  # all those of 32 columns
_MOST_SCREENED = 1024  # columns, among which the most correlated pairs are sought


class ColumnFeatures(Pytree):
    """`count` uncorrelated features of variance 1 or 0 for each column, fitted on some rows. Numbers come first.

    A number's are its level, its spread and then ever finer shapes, from its normal scores. A label's are indicators.
    The products of the first features of `n_pairs` pairs of columns follow them, filled up to a multiple of `count`.
    """

    def __init__(self, scores: Array, labels: Sample, count: int, n_pairs: int, is_all: bool) -> None:
        """The rows' `scores` have shape (n, number columns). `is_all` says that no other rows will come."""
        self.count, self.known = count, None if is_all else labels
        raw = self._raw(scores, labels)
        self.means = raw.mean(axis=2, keepdims=True)
        covariances = einsum("can,cbn->cab", raw - self.means, raw - self.means) / raw.shape[2]
        sizes = safe_divide(
            jnp.ones((), raw.dtype), safe_sqrt(jnp.maximum(jnp.diagonal(covariances, 0, 1, 2) - 1e-7, 0))
        )
        correlations = covariances * sizes[:, None] * sizes[..., None]
        whiteners = jax.vmap(partial(whitener, ridge=_RIDGE))(correlations)
        adds_enough = _RIDGE * jnp.sum(whiteners**2, axis=2, keepdims=True) < 0.5
        self.whiteners = whiteners * sizes[:, None] * adds_enough
        self.pairs = choose_pairs(self._whitened(raw)[:, 0], -(-n_pairs // count) * count) if n_pairs else None

    def __call__(self, scores: Array, labels: Sample) -> Array:
        """Shape (units, count, n)."""
        features = self._whitened(self._raw(scores, labels))
        if self.pairs is None:
            return features
        products = rows_at(features[:, 0], self.pairs).prod(axis=0)
        return jnp.concatenate([features, products.reshape(-1, *features.shape[1:])])

    def _whitened(self, raw: Array) -> Array:
        return einsum("cab,cbn->can", self.whiteners, raw - self.means)

    def _raw(self, scores: Array, labels: Sample) -> Array:
        z, stacks = scores.T, []
        if len(z):
            bounded = jnp.tanh(0.8 * z)  # about the rank
            shapes = [bounded**power for power in range(1, self.count - 1)]
            stacks.append(jnp.stack([z, jnp.sqrt(3 + z**2), *shapes], axis=1))
        if labels.width:
            stacks.append(jax.vmap(self._indicators, 1)(labels.parts, self.known.parts if self.known else None))
        return jnp.concatenate(stacks)

    def _indicators(self, column: tuple[Array, ...], known: tuple[Array, ...] | None) -> Array:
        """One more class than there are features needs none: it is what the others leave."""

        def as_sample(parts: tuple[Array, ...]) -> Sample:
            return Sample([part[:, None] for part in parts], (1,), (0,))

        return class_indicators(as_sample(column), self.count + 1, as_sample(known) if known else None)[:-1]


def choose_pairs(levels: Array, count: int) -> Array:
    """Shape (2, count), for standardised columns of shape (d, n): all pairs over and over, or the most correlated.

    A correlation that is in one sample alone still shows in the pooled rows, which no permutation changes.
    """
    screened = np.arange(0, len(levels), -(-len(levels) // _MOST_SCREENED), dtype=np.int32)
    first, second = np.triu_indices(len(screened), 1)
    pairs = np.array([screened[first], screened[second]])
    if count >= len(first):
        return jnp.asarray(pairs[:, np.arange(count) % len(first)])
    some = rows_at(levels, screened)
    sizes = jnp.abs(einsum("an,bn->ab", some, some))[first, second]
    return rows_at(pairs.T, jax.lax.top_k(sizes, count)[1]).T
