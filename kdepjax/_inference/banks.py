"""A variable under kernels of many scales: exactly, or by a few features of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.matrix import Gram
from kdepjax._gram.rotations import KernelPairs
from kdepjax._gram.swaps import Side, Swaps, squared_norms
from kdepjax._inputs.quantile_scores import QuantileScores
from kdepjax._inputs.sample import Sample, all_finite, pooled_rows, stack_samples
from kdepjax._inputs.scores import Scores, label_keys, to_scores
from kdepjax._inputs.smooth_scores import classes
from kdepjax._nulls.problem import Draws
from kdepjax._numerics.arithmetic import einsum, epsilon_of, nan_unless
from kdepjax._numerics.linalg import eigh
from kdepjax._numerics.orders import nth_key
from kdepjax._numerics.pairs import Matched, Tile
from kdepjax._numerics.ranks import search
from kdepjax.kernels import Linear
from kdepjax.kernels._band_pass import BandPass, band_passes
from kdepjax.kernels._geometry import squared_distances

_SAMPLED_PAIRS = 4096
_SAMPLED_ROWS = 4096
_TIED = 256  # in units of rounding, which whitening magnifies

Settings = dict[str, list[tuple[float, bool]]]
"""Kernels as (reach, balanced), by the kind of scores that they work on."""


class Bank(NamedTuple):
    kernels: BandPass
    grams: list[Gram]

    @classmethod
    def of(cls, sample: Sample, key: Array, settings: Settings) -> "Bank":
        scores, plain = to_scores(sample), Gram.of(Linear(), sample)
        kernels, kinds = _kernels(scores, key, settings)
        squared = {kind: squared_distances(getattr(scores, kind), scores.scale) for kind in settings}
        return cls(
            kernels, [replace(plain, entries=kernels[at].on_distances(squared[k])) for at, k in enumerate(kinds)]
        )


class LowRankBank(NamedTuple):
    """Nyström features are whitener·values. The whitening waits until the rows are summed, when it costs far less."""

    kernels: BandPass | None
    values: Side  # of each kernel, between its landmarks and some rows
    whiteners: Sequence[Array]

    @classmethod
    def of(cls, samples: list[Sample], key: Array, settings: Settings, rank: int) -> "LowRankBank":
        """For the rows of the samples, one after another."""
        samples = [jax.lax.stop_gradient(sample.columns(range(sample.width))) for sample in samples]
        sample, rows_at = samples[0], partial(pooled_rows, samples)
        # Drawn at random, so that the choice says nothing of the order of the rows.
        few = rows_at(jax.random.randint(nth_key(key, 0), (_SAMPLED_ROWS,), 0, sum(map(len, samples)), jnp.int32))
        scores = to_scores(few)
        kernels, kinds = _kernels(scores, key, settings)
        to_own_scores = QuantileScores.of(few, scores, list(settings))
        landmarks = to_own_scores(few[:rank])
        # The first kernel is nearly linear, and has few directions.
        ranks = [rank if sample.label_columns else min(max(3 * sample.width, 16), rank), *[rank] * (len(kinds) - 1)]

        def between(others: dict[str, Sample]) -> list[Array]:
            tile = Tile(slice(rank), slice(rank, None))
            squared = {
                k: squared_distances(stack_samples([landmarks[k], others[k]]), scores.scale)(tile) for k in settings
            }
            return [kernels[at].of_squared(squared[kind][: ranks[at]]) for at, kind in enumerate(kinds)]

        constant = jnp.stack([own.is_constant() for own in (*samples, stack_samples([own[:1] for own in samples]))])
        scale = nan_unless(all_finite(samples), (~constant.all()).astype(sample.dtype))
        grams = [jnp.nan_to_num(gram[:, : len(gram)]) for gram in between(landmarks)]
        whiteners = [_whitener(grams[0], 1e-5), *jax.vmap(_whitener, (0, None))(jnp.stack(grams[1:]), 1e-3)]
        if sample.label_columns != (0,) or sample.width > 1:
            return cls(kernels, lambda rows: between(to_own_scores(rows_at(rows))), [scale * own for own in whiteners])
        # On one column of labels every kernel is δ, which landmarks would show for too few classes.
        indicators = _class_indicators(few, 2 * rank)
        whiteners[0] = jnp.eye(2 * rank, dtype=sample.dtype)

        def values(rows: Array) -> list[Array]:
            return [indicators(rows_at(rows)), *between(to_own_scores(rows_at(rows)))[1:]]

        return cls(kernels, values, [scale * own for own in whiteners])


def _class_indicators(few: Sample, count: int) -> Callable[[Sample], Array]:
    """One feature for each of the commonest classes; the others share them."""
    keys, numbers = jax.lax.sort([label_keys(few)[:, 0], classes(few)], num_keys=1)

    def indicators(sample: Sample) -> Array:
        own = label_keys(sample)[:, 0]
        at = jnp.minimum(search(keys, own), len(keys) - 1)
        return jax.nn.one_hot(
            jnp.where(keys[at] == own, numbers[at], at + count // 2) % count, count, dtype=own.dtype, axis=0
        )

    return indicators


def low_rank_draws(x: LowRankBank, y: LowRankBank, pairs: KernelPairs, swaps: Swaps, n_resamples: int) -> Draws:
    terms = swaps.terms(x.values, y.values, pairs, sum(map(len, x.whiteners)), centred=False)
    signs, values, noise = swaps.signs(n_resamples, terms[0].dtype, centred=False), [], []
    for (p, q), own in zip(pairs, terms, strict=True):
        whitened = einsum("ia,tab,jb->tij", x.whiteners[p], own, y.whiteners[q])
        values.append(squared_norms(whitened, signs))
        noise.append(_TIED * epsilon_of(own) * jnp.sum(whitened**2))
    return Draws(jnp.stack(values), jnp.stack(noise))


def _kernels(scores: Scores, key: Array, settings: Settings) -> tuple[BandPass, list[str]]:
    """The kernels, stacked, and the kind of scores of each."""
    # Random pairs, unlike fixed ones, say nothing of the order of the rows, which keeps the level exact.
    ends = jax.random.bits(key, (2, _SAMPLED_PAIRS), jnp.uint32) % len(scores.normal)
    stacks = []
    for kind, kernels in settings.items():
        squared = squared_distances(getattr(scores, kind), scores.scale)(Matched(*ends.astype(jnp.int32)))
        reaches, balanced = zip(*kernels, strict=True)
        stacks.append(band_passes(squared, jnp.asarray(reaches, squared.dtype), jnp.asarray(balanced)))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks), [k for k in settings for _ in settings[k]]


def _whitener(gram: Array, floor: float) -> Array:
    """By eigenvalues, since a band-pass kernel may be slightly indefinite."""
    values, vectors = eigh(gram)
    return vectors.T / jnp.sqrt(jnp.abs(values) + floor * values[-1])[:, None]
