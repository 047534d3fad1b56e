"""Null distributions of HSIC that keep the order of the rows, for stationary time series."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.centred import Centred, hadamard, inner
from kdepjax._gram.classes import between, in_units
from kdepjax._gram.matrix import Gram, LowRank
from kdepjax._gram.rotations import varying_parts_of_rotations
from kdepjax._inputs.sampling import Partition
from kdepjax._nulls.designs import Design
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem, null
from kdepjax._nulls.pvalues import Draws, rank_observed
from kdepjax._nulls.signs import MOST_LANES, SignForm
from kdepjax._nulls.strata import FEW_ROWS, permuted_clusters
from kdepjax._numerics.arithmetic import einsum, positive_or_one, safe_divide
from kdepjax._numerics.batching import batched_map
from kdepjax._numerics.orders import nth_key, scrambled
from kdepjax._numerics.pairs import Matched, Tile

_REMEMBERED = 0.2  # the autocorrelation down to which a lag lies inside a series' memory
_MOST_LAGS = 512  # each costs a pass over the rows
_MOST_WEIGHTS = 2**28  # a gigabyte

_FEWEST_STRETCHES = 8  # four against four can give p = 0.03
_MEMORIES_PER_STRETCH, _RAMP = 4.0, 0.8  # a stretch's length and that of its faded ends, set for a level of 0.06
_ALIKE_LENGTHS = 1.25
_MEMORIES_PER_SIGN = 20  # the products across the ends are then a fortieth of the variance
_LAGS_PER_ROOT = 5  # times √n: the lags that a variance sums over
_FORGOTTEN = 0.03  # from the first autocorrelation below this on, the rest is mostly noise
_ROWS_FOR_MEMORY, _N_LAGS, _N_FAR_LAGS = 2048, 24, 16


class Rotations(Design):
    """All rotations of y, but for the lags inside the memory of both series.

    Under dependence those lags look dependent too. But each one left out adds up to 1/n to the level, so they are at
    most a hundredth of all.
    """

    words = "approximate, by a null for series"
    is_exact = False

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        n = self.n
        if isinstance(problem.x, LowRank) and problem.x.whiteners:  # so many features would take a transform each
            memory, _ = _memory([problem.x, problem.y], (n,))
            count = jnp.clip(n / (_MEMORIES_PER_SIGN * memory), _FEWEST_STRETCHES, MOST_LANES).astype(jnp.int32)
            clusters = Partition(stretches(n, count)[0], count, MOST_LANES, is_counted=False)
            return SignForm.of(problem, clusters, None, jnp.ones(n, memory.dtype)).draws(key, n_resamples)
        a, b = problem.centred(lambda gram: gram)
        correlations = (_autocorrelations(side.select(0), min(n // 200, _MOST_LAGS)) for side in (a, b))
        memory, lags = jnp.cumprod(jnp.minimum(*correlations) > _REMEMBERED).sum(), jnp.arange(n)
        scanned = problem.scan and problem.scan.under_rotations(lags, lags, is_series=True)
        draws = problem.draws(a, b, varying_parts_of_rotations(a, b, problem.pairs), scanned)
        return draws._replace(is_used=(lags == 0) | (jnp.minimum(lags, n - lags) > memory))


@null("shift", is_for_series=True, takes_lists=True)
def _shift_null(problem: Problem, design: Design, key: Any, n_resamples: int) -> Verdict:
    return problem.join(Rotations(design.n).draws(problem, key, n_resamples))


class Stretches(Design):
    """Samples that are series are cut into stretches much longer than their memory, which are permuted as clusters.

    The ends of a stretch count less, since they resemble its neighbours. If one sample is much shorter and its memory
    longer, permutations would understate its noise. So samples of unlike lengths get random signs instead.
    """

    is_exact = False

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.n, self.sizes, self.are_alike = sum(sizes), sizes, max(sizes) <= _ALIKE_LENGTHS * min(sizes)
        self.words = f"approximate, by {'permuting' if self.are_alike else 'random signs on'} stretches of the series"

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        frozen = problem._replace(x=jax.lax.stop_gradient(problem.x))
        # All stretches must be about equally long, or those of a short sample would stand out by their noise.
        longest = max(min(self.n / _FEWEST_STRETCHES, min(self.sizes)), 1)
        shortest = max(min(self.n / (FEW_ROWS - len(self.sizes)), min(self.sizes) / 2), 1)
        memory, rows_per_observation = _memory([frozen.x], self.sizes)
        length = jnp.clip(_MEMORIES_PER_STRETCH * (memory - 1), shortest, longest)
        counts = jnp.maximum(jnp.round(np.array(self.sizes, length.dtype) / length), 1).astype(jnp.int32)
        each, from_edge = zip(*map(stretches, self.sizes, counts), strict=True)
        numbers = jnp.concatenate([own + counts[:at].sum() for at, own in enumerate(each)]).astype(jnp.int32)
        weights = jnp.minimum(jnp.concatenate(from_edge).astype(memory.dtype) / (_RAMP * memory), 1)
        most = min(int(self.n / shortest) + len(self.sizes), self.n)
        clusters = Partition(numbers, counts.sum(), most, is_counted=False)
        if self.are_alike:
            return problem.about_the_measure(permuted_clusters(frozen, clusters, None, weights, key, n_resamples))
        # The pooled mean leans to the precise samples. A noisy one would give all stretches of the others one sign.
        weights /= jnp.concatenate(list(map(jnp.full, self.sizes, rows_per_observation)))
        return problem.about_the_measure(SignForm.of(frozen, clusters, None, weights).draws(key, n_resamples))


def stretches(n: int, count: Array) -> tuple[Array, Array]:
    """For each of n rows, its stretch of `count` equal ones, and how many rows it lies from the nearer end."""
    length = n / count.astype(jnp.float32)
    middles = jnp.arange(n, dtype=jnp.float32) + 0.5
    numbers = jnp.minimum(jnp.floor(middles / length), count - 1)
    within = middles - numbers * length
    return numbers.astype(jnp.int32), jnp.maximum(jnp.minimum(within, length - within), 0.5)


def variance_factors(a: Array, b: Array) -> Array:
    """How many rows count as one in Σ aₜbₜ, for each centred series in a, (k, n), and each in b: shape (k, l).

    It is Bartlett's 1 + 2·Σ ρ(h)·σ(h) for independent series with autocorrelations ρ and σ, and at least 1.
    """
    n = a.shape[1]
    n_lags = max(min(n // 4, round(_LAGS_PER_ROOT * math.sqrt(n))), 1)
    length = 1 << (n + n_lags).bit_length()
    spectra = jnp.fft.rfft(jnp.vstack([a, b]), length)
    covariances = jnp.fft.irfft(spectra * jnp.conj(spectra), length)[:, : n_lags + 1]
    of_a, of_b = jnp.split(safe_divide(covariances[:, 1:], covariances[:, :1]), [len(a)])
    fading = np.minimum(np.linspace(2, 0, n_lags + 1)[:-1], 1).astype(a.dtype)
    return jnp.maximum(1 + 2 * einsum("ah,bh->ab", of_a * fading, of_b), 1)


def _memory(grams: list[Gram], sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """1 + 4·Σ h·ρ(h)/(1 + 2·Σ ρ(h)), for the product ρ of the sides' autocorrelations; and each sample's 1 + 2·Σ ρ(h).

    Neighbouring stretches of length L have a correlation of about (memory − 1)/4L. Each autocorrelation is the largest
    of any sample under the side's first two kernels, which see levels and spreads. Rows are compared only within their
    own sample, so a difference between samples does not pass for memory.
    """
    count = min(max(sizes), _ROWS_FOR_MEMORY)
    size, start = (np.array(own, np.int32)[:, None] for own in (sizes, np.cumsum(sizes) - sizes))
    places = np.array([np.resize(scrambled(own)[:count], count) for own in sizes])
    lags = np.unique(np.geomspace(1, max(max(sizes) // 4, 1), _N_LAGS).round()).astype(np.int32)
    far = np.linspace(0.25, 0.5, _N_FAR_LAGS, dtype=np.float32)
    steps = np.append(0, lags).astype(np.int32), np.zeros(1 + len(lags), np.float32)
    whole, shares = np.append(steps[0], 0 * far.astype(np.int32)), np.append(steps[1], far)

    def autocorrelations(gram: Gram) -> Array:
        some = in_units(gram).select(tuple(range(min(len(gram.scale), 2))))

        def likeness(step: tuple[Array, Array]) -> Array:
            lag = step[0] + (step[1] * size).astype(jnp.int32)
            entries = between(some, jnp.asarray(start + places).ravel(), (start + (places + lag) % size).ravel())
            return entries.reshape(-1, len(sizes), count).mean(axis=2)

        values = jax.lax.map(likeness, (whole, shares))
        values = values[:-_N_FAR_LAGS] - values[-_N_FAR_LAGS:].mean(axis=0)
        return jnp.clip(safe_divide(values[1:], values[0]), 0, 1).max(axis=1)

    each = jax.lax.stop_gradient(jnp.prod(jnp.stack(list(map(autocorrelations, grams))), axis=0)).T
    products = jnp.vstack([each.max(axis=0), each])
    products *= jnp.cumprod(products > _FORGOTTEN, axis=1).astype(each.dtype)
    widths = np.gradient(np.concatenate([[0], lags, [lags[-1] + 1]]))[1:-1].astype(each.dtype)
    totals, moments = einsum("kh,sh->ks", np.array([widths, widths * lags], widths.dtype), products)
    return 1 + 4 * moments[0] / (1 + 2 * totals[0]), 1 + 2 * totals[1:]


def _check_weights(n: int, n_resamples: int, is_low_rank: bool) -> None:
    if n * n_resamples > _MOST_WEIGHTS:
        raise ValueError(
            f"null='wild' holds n × n_resamples weights, even with rank=, up to a limit of {_MOST_WEIGHTS:,}; "
            f"got {n} × {n_resamples}. Lower n_resamples, or take null='shift'."
        )


@null("wild", needs_key=True, is_for_series=True, fewest_rows=8, sweeps=lambda _: 12, check_size=_check_weights)
def _wild_null(problem: Problem, design: Design, key: Array, n_resamples: int) -> Verdict:
    """WᵀMW against ΣM, for M = HKH ∘ HLH and autocorrelated weights W (Chwialkowski et al. 2014)."""
    a, b = problem.single()
    (a, size_a), (b, size_b), n = a.normalised(), b.normalised(), design.n
    weights = _weights(key, n_resamples, n, _block_length(a, b))
    weights = jnp.hstack([jnp.ones_like(weights[:, :1]), weights])
    biased, statistic = _quadratic_forms(a, b, weights) / n / n, inner(a, b)
    # Rare events may never coincide in the sample, and M's diagonal then misses most of the null's mean.
    (_, of_a), (_, of_b) = a.doubly_centred(), b.doubly_centred()
    biased = biased.at[1:].multiply(jnp.maximum(safe_divide(of_a.mean() * of_b.mean(), jnp.mean(of_a * of_b)), 1))
    return rank_observed(biased, lambda values: size_a * size_b * (values - biased[0] + statistic))


def _quadratic_forms(a: Centred, b: Centred, weights: Array) -> Array:
    """WᵀMW for each column W of the weights."""
    if a.features and b.features:
        (f,), (g,) = a.features.features(), b.features.features()
        return a.unit * b.unit * jax.lax.map(lambda w: jnp.sum(einsum("na,nb->ab", w[:, None] * f, g) ** 2), weights.T)
    n, (entries, diagonal) = a.gram.n, hadamard(a, b)

    def of_row(row: Array) -> Array:
        products = entries(Tile(row[None]))[0].at[row].set(diagonal[row])
        return weights[row] * einsum("j,jb->b", products, weights)

    return batched_map(of_row, jnp.arange(n), item_size=n).sum(axis=0)


def _autocorrelations(a: Centred, count: int) -> Array:
    """Of the rows' kernel features, at lags 1 … count. They wrap around, so no rotation changes them."""
    rows, entries = jnp.arange(a.gram.n), a.entries()

    def covariance(lag: Array) -> Array:
        return a.unit * entries(Matched(rows, (rows + lag) % len(rows))).mean()

    return jax.lax.stop_gradient(safe_divide(jax.lax.map(covariance, jnp.arange(1, count + 1)), a.mean_excess))


def _block_length(a: Centred, b: Centred) -> Array:
    """3·∛(n·m²), as for a long-run variance, where m sums the autocorrelations of the features' products."""
    count = min(a.gram.n // 4, _MOST_LAGS)
    products = _autocorrelations(a, count) * _autocorrelations(b, count)
    memory = jnp.sum(products, where=jnp.cumprod(products > 0).astype(bool))
    return jnp.clip(3 * jnp.cbrt(a.n * memory**2), 0.1, a.n / 4)


def _weights(key: Array, count: int, n: int, block_length: Array) -> Array:
    """AR(1) series, (n, count), each with mean 0. Centring takes variance from slow ones, which is given back."""
    noise = jax.vmap(lambda index: jax.random.normal(nth_key(key, index), (n,), block_length.dtype))(jnp.arange(count))
    coefficient = jnp.exp(-1 / block_length)

    def step(last: Array, new: Array) -> tuple[Array, Array]:
        return coefficient * last + jnp.sqrt(1 - coefficient**2) * new, last

    series = jax.lax.scan(step, noise[:, -1], noise.T)[1]
    return (series - series.mean(axis=0)) / positive_or_one(series.std(axis=0))
