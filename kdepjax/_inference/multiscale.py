"""The front doors: tests that need no tuning, because they look at every scale at once."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import Key, as_count, as_key
from kdepjax._inputs.reading import NanPolicy, read_paired, read_unpaired
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.scores import to_scores
from kdepjax._inputs.variable import Data
from kdepjax._nulls.joining import join_by_harmonic_mean
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.resampling import permutation_draws
from kdepjax._nulls.result import INDEPENDENT, SAME_DISTRIBUTION, TestResult
from kdepjax._numerics.orders import nth_key
from kdepjax._numerics.pairs import Matched
from kdepjax.kernels import Linear
from kdepjax.kernels._band_pass import BandPass, band_passes
from kdepjax.kernels._geometry import squared_distances

_SAMPLED_PAIRS = 4096
# Kernels as (reach, balanced), by the scores that they work on. Normal scores keep the tails, where trends and changes
# of spread show. Uniform ones spread the rows evenly, so that one bandwidth suits fine structure everywhere. Linear
# ones keep the shape of clusters.
_Settings = dict[str, list[tuple[float, bool]]]
_TREND_AND_SPREAD = [(0.92, False), (0.7, True)]


class _Bank(NamedTuple):
    """A variable's kernels, from the trend and the spread to the finest band."""

    kernels: BandPass
    grams: list[Gram]


def independence_test(
    x: Data,
    y: Data,
    *,
    key: Key,
    n_resamples: int = 999,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, at every scale and with no tuning. The level is exact.

    Columns are replaced by scores such as ranks, so units and outliers do not matter. HSIC is computed under kernels
    from nearly linear to very local, and the statistic is −log of a weighted harmonic mean of their p-values. The
    promise is level and power: `statistic` and `method` may change between releases. `kernels` holds the pair that
    saw the strongest effect, with bandwidths in standard deviations of the scores.

    The rows must be independent of each other: on autocorrelated series, true nulls are rejected far too often.
    For those, use `hsic_test(null="shift")`.

    Args:
        x, y: paired observations of numbers, labels or both, of shape (n,) or (n, ...).
        key: a JAX key or a seed.
        n_resamples: the fewest permutations to draw.
        nan_policy: "raise", or "omit" to leave out rows with a missing or infinite value.

    Example:
        >>> import kdepjax as kd
        >>> x, y = kd.datasets.sinusoid(0, 500, frequency=4)
        >>> print(kd.hsic_test(x, y, key=0).pvalue < 0.05, kd.independence_test(x, y, key=0).pvalue < 0.01)
        False True
    """
    samples = read_paired({"x": x, "y": y}, minimum=2, nan_policy=nan_policy).samples
    return _independence_test(samples, as_key(key, "independence_test"), as_count("n_resamples", n_resamples))


def two_sample_test(
    x: Data, y: Data, *more_samples: Data, key: Key, n_resamples: int = 999, nan_policy: NanPolicy = "raise"
) -> TestResult:
    """Tests whether two or more samples have the same distribution, at every scale and with no tuning.

    It is `independence_test`'s method on the pooled rows against the sample that each came from, with the same
    arguments and promises: the level is exact, and `statistic` and `method` may change between releases.

    Args:
        x, y, more_samples: numbers, labels or both, of shapes (m, ...), (n, ...) and so on.

    Example:
        >>> import kdepjax as kd
        >>> x, y = kd.datasets.mixture(0, 500, sigma=0.3)
        >>> print(kd.mmd_test(x, y, key=0).pvalue < 0.05, kd.two_sample_test(x, y, key=0).pvalue < 0.01)
        False True
    """
    data = {"x": x, "y": y} | {f"sample {place}": sample for place, sample in enumerate(more_samples, 3)}
    samples = read_unpaired(data, minimum=2, nan_policy=nan_policy).samples
    return _two_sample_test(samples, as_key(key, "two_sample_test"), as_count("n_resamples", n_resamples))


@partial(jax.jit, static_argnames="n_resamples")
def _independence_test(samples: list[Sample], key: Array, n_resamples: int) -> TestResult:
    n = len(samples[0])
    settings = {"normal": _TREND_AND_SPREAD, "uniform": _bands(3, 0.4, 1.8 / math.sqrt(n))}
    x, y = (_bank(sample, nth_key(key, -1 - side), settings) for side, sample in enumerate(samples))
    # Trends are the commonest effects. Unequal scales find a y that follows a fine pattern in x, and the reverse.
    weights = {(0, 0): 8.0, (1, 1): 4.0, (2, 2): 0.5, (3, 3): 0.5, (4, 4): 0.5}
    weights |= {pair: 0.1 for finer in range(1, 5) for pair in ((finer, 0), (0, finer))}
    verdict, (p, q) = _join(x.grams, y.grams, weights, key, n_resamples)
    method = "Multi-scale HSIC test, permutation null"
    return TestResult(
        verdict, method=method, null_hypothesis=INDEPENDENT, n_used=n, kernels=(x.kernels[p], y.kernels[q])
    )


@partial(jax.jit, static_argnames="n_resamples")
def _two_sample_test(samples: list[Sample], key: Array, n_resamples: int) -> TestResult:
    pooled, sizes = stack_samples(samples), np.array([len(sample) for sample in samples])
    n = len(pooled)
    finest = 0.45 / math.sqrt(n)
    settings = {"normal": _TREND_AND_SPREAD, "linear": _bands(4, 0.3, finest), "uniform": _bands(2, 0.2, 2 * finest)}
    bank = _bank(pooled, nth_key(key, -1), settings)
    weights = {(p, 0): weight for p, weight in enumerate([3.0, 1.5, 0.5, 2.0, 1.0, 0.5, 0.3, 0.3])}
    # δ/(sample size): under a plain δ, the large samples' noise would drown a small one. Of two, one says it all.
    indicators = np.repeat(np.diag(sizes**-0.5), sizes, axis=0)[:, [sizes.argmin()] if len(sizes) == 2 else slice(None)]
    membership = Gram.of_features(jnp.asarray(indicators, pooled.dtype))
    verdict, (p, _) = _join(bank.grams, [membership], weights, key, n_resamples)
    method = "Multi-scale MMD test, permutation null"
    return TestResult(verdict, method=method, null_hypothesis=SAME_DISTRIBUTION, n_used=n, kernels=(bank.kernels[p],))


def _bands(count: int, widest: float, finest: float) -> list[tuple[float, bool]]:
    """More rows resolve finer structure, so callers set the `finest` reach from their number."""
    return [(reach, True) for reach in np.geomspace(widest, min(finest, 0.6 * widest), count)]


def _bank(sample: Sample, key: Array, settings: _Settings) -> _Bank:
    scores, plain = to_scores(sample), Gram.of(Linear(), sample)
    # Random pairs, unlike fixed ones, say nothing of the order of the rows, which keeps the level exact.
    some_pairs = Matched(*(jax.random.bits(key, (2, _SAMPLED_PAIRS), jnp.uint32) % len(sample)).astype(jnp.int32))
    stacks, grams = [], []
    for kind, kernels in settings.items():
        squared = squared_distances(getattr(scores, kind), scores.scale)
        reaches, balanced = zip(*kernels, strict=True)
        stacks.append(band_passes(squared(some_pairs), jnp.asarray(reaches, sample.dtype), jnp.asarray(balanced)))
        grams += [replace(plain, entries=stacks[-1][index].on_distances(squared)) for index in range(len(kernels))]
    return _Bank(jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks), grams)


def _join(
    xs: list[Gram], ys: list[Gram], weights: dict[tuple[int, int], float], key: Array, n_resamples: int
) -> tuple[Verdict, Array]:
    """The verdict on the weighted pairs of kernels, and the pair that saw the most."""
    draws = permutation_draws(Problem(xs, ys, "biased", list(weights)), key, n_resamples)
    verdict, best = join_by_harmonic_mean(draws, jnp.asarray(list(weights.values()), draws.values.dtype))
    return verdict, jnp.asarray(list(weights))[best]
