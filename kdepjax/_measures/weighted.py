"""HSIC and MMD on weighted rows. Equal weights give the plain estimators, and a weight of 0 leaves its row out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.arguments import drop_masked, pooled_mask
from kdepjax._gram.centred import Centred, Estimator, norm_from
from kdepjax._gram.matrix import Gram, LowRank
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.sampling import Sampling
from kdepjax._numerics.arithmetic import einsum, nan_unless, safe_divide
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.pairs import Entries, Matched, Tile
from kdepjax._runtime import core
from kdepjax.kernels._base import Kernel, fit_kernel


@core(static="estimator normalises")
def weighted_hsic(
    kernels: list[Kernel], samples: list[Sample], sampling: Sampling, mask: Any, estimator: Estimator, normalises: bool
) -> Array:
    """HSIC, or CKA if it `normalises`."""
    (*samples, weights), count = _with_positive_weight(samples, sampling.weights[:, None], mask)
    a, b = (
        Centred(Gram.of(fit_kernel(k, s, count), s, count), estimator) for k, s in zip(kernels, samples, strict=True)
    )
    shares = a.gram.unpadded(weights.values[:, 0])
    shares /= shares.sum()
    if not normalises:
        return sampling.marked(a.unit * b.unit * _inner(a, b, shares))
    norms = norm_from(_inner(a, a, shares), a.rounding) * norm_from(_inner(b, b, shares), b.rounding)
    return sampling.marked(jnp.sign(a.unit) * jnp.sign(b.unit) * safe_divide(_inner(a, b, shares), norms))


def _with_positive_weight(samples: list[Sample], weights: Array, mask: Any) -> tuple[list[Sample], Any]:
    is_used = jnp.any(weights > 0, axis=1) & (True if mask is None else mask)
    return drop_masked([*samples, Sample.of(weights.astype(samples[0].dtype))], is_used)


def _inner(a: Centred, b: Centred, w: Array) -> Array:
    """In units: the mean of KᵢⱼLᵢⱼ − 2KᵢⱼLᵢₖ + KᵢⱼLₖₗ over four rows drawn with the chances w, distinct if unbiased."""
    powers = jnp.stack([w, w**2, w**3], axis=1)
    (k, own_k), (m, own_m) = (_times(side, powers[:, :2]) for side in (a, b))
    forms = _forms(a, b, powers, own_k * own_m)
    if a.estimator == "biased":
        k, m = k[:, 0] + own_k * w, m[:, 0] + own_m * w
        return forms[0, 0] + jnp.sum(w**2 * own_k * own_m) - 2 * jnp.sum(w * k * m) + jnp.sum(w * k) * jnp.sum(w * m)
    (k, k2), (m, m2), (_, p2, p3) = k.T, m.T, powers.sum(axis=0)
    pairs = (1 - p2) * forms[0, 0] - 4 * forms[0, 1] + 4 * forms[0, 2] + 2 * forms[1, 1]
    triples = jnp.sum(w * ((1 - w) * k * m - k2 * m - k * m2)) - forms[0, 1] + forms[1, 1] + 2 * forms[0, 2]
    apart = jnp.sum(w * k) * jnp.sum(w * m) - 4 * jnp.sum(w**2 * k * m) + 2 * forms[1, 1]
    return (pairs - 2 * triples + apart) / (1 - 6 * p2 + 3 * p2**2 + 8 * p3 - 6 * jnp.sum(w**4))


def _times(a: Centred, vectors: Array) -> tuple[Array, Array]:
    """In units and up to terms f(i) + f(j): the matrix without its diagonal times the vectors, and that diagonal."""
    if features := a.features:
        return _off_diagonal_times(features, vectors)
    return _off_diagonal_times(a.entries(), vectors)[0], a.excess + a.unit_mean_excess


def _off_diagonal_times(matrix: LowRank | Entries, vectors: Array) -> tuple[Array, Array]:
    if isinstance(matrix, LowRank):
        (f,) = matrix.features()
        diagonal = jnp.sum(f**2, axis=1)
        return einsum("nr,rv->nv", f, einsum("nr,nv->rv", f, vectors)) - diagonal[:, None] * vectors, diagonal
    rows = jnp.arange(len(vectors), dtype=jnp.int32)

    def of_row(row: Array) -> Array:
        return einsum("j,jv->v", jnp.where(rows == row, 0, matrix(Tile(row[None]))[0]), vectors)

    return batched_map(of_row, rows, item_size=4 * len(rows)), matrix(Matched())


def _forms(a: Centred, b: Centred, vectors: Array, diagonal: Array) -> Array:
    """Σ uᵢvⱼKᵢⱼLᵢⱼ over i ≠ j, for each two of the vectors. `diagonal` is that of the product."""
    if a.features and b.features:
        (f,), (g,) = a.features.features(), b.features.features()
        crosses = jax.lax.map(lambda vector: einsum("na,nb->ab", vector[:, None] * f, g), vectors.T)
        return einsum("uab,vab->uv", crosses, crosses) - einsum("nu,nv->uv", diagonal[:, None] * vectors, vectors)
    of_x, of_y = (side.features.entries() if side.features else side.entries() for side in (a, b))
    return einsum("nu,nv->uv", vectors, _off_diagonal_times(Entries.pointwise(jnp.multiply, of_x, of_y), vectors)[0])


@core(static="estimator")
def weighted_mmd2(
    kernel: Kernel, samples: list[Sample], sampling: Sampling, masks: list[Any], estimator: Estimator
) -> Array:
    from_x = jnp.arange(len(sampling.weights)) < len(samples[0])
    each = jnp.where(jnp.stack([from_x, ~from_x], axis=1), sampling.weights[:, None], 0)
    (pooled, weights), count = _with_positive_weight([stack_samples(samples)], each, pooled_mask(samples, masks))
    # Terms f(i) + f(j) would change the unbiased estimator, since rows then count unequally as partners.
    gram = Gram.of(fit_kernel(kernel, pooled, count), pooled, count, for_centring=estimator == "biased")
    shares = gram.unpadded(weights.values)
    shares /= shares.sum(axis=0)
    products, diagonal = _off_diagonal_times(gram if isinstance(gram, LowRank) else gram.entries(), shares)
    if estimator == "biased":
        contrast = shares[:, 0] - shares[:, 1]
        value = jnp.sum(contrast * (products[:, 0] - products[:, 1] + diagonal * contrast))
    else:
        means, n_pairs = einsum("nu,nv->uv", shares, products), 1 - jnp.sum(shares**2, axis=0)
        value = nan_unless(jnp.all(n_pairs > 0), jnp.sum(jnp.diag(means) / n_pairs) - 2 * means[0, 1])
    return sampling.marked(gram.scale * value)
