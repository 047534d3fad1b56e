"""The front doors: tests that need no tuning, because they look at every scale at once."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kdepjax._gram.matrix import Gram
from kdepjax._gram.swaps import Swaps
from kdepjax._inference.banks import Bank, LowRankBank, low_rank_draws
from kdepjax._inputs.options import Key, as_count, as_key
from kdepjax._inputs.reading import NanPolicy, read_paired, read_unpaired
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.variable import Data
from kdepjax._nulls.joining import join_by_harmonic_mean
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Draws, Problem
from kdepjax._nulls.resampling import permutation_draws
from kdepjax._nulls.result import INDEPENDENT, SAME_DISTRIBUTION, TestResult
from kdepjax._numerics.devices import spread
from kdepjax._numerics.orders import nth_key
from kdepjax._runtime import core

EXACT_ROWS = 8192  # beyond them, the two paths take about as long
# Normal scores keep the tails, where trends and changes of spread show. Uniform ones spread the rows evenly, so that
# one bandwidth suits fine structure everywhere. Linear ones keep the shape of clusters.
_TREND_AND_SPREAD = [(0.92, False), (0.7, True)]


def independence_test(
    x: Data,
    y: Data,
    *,
    key: Key,
    n_resamples: int = 999,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
) -> TestResult:
    """Tests whether x and y are independent, at every scale and with no tuning. The level is exact.

    Columns are replaced by scores such as ranks, so units and outliers do not matter. HSIC is computed under kernels
    from nearly linear to very local, and the statistic is −log of a weighted harmonic mean of their p-values. The
    promise is level and power: `statistic` and `method` may change between releases. `kernels` holds the pair that
    saw the strongest effect, with bandwidths in standard deviations of the scores. Beyond 8,192 rows the
    kernels get a low rank and the time grows as n; `method` says which path ran.

    The rows must be independent of each other: on autocorrelated series, true nulls are rejected far too often.
    For those, use `hsic_test(null="shift")`.

    Args:
        x, y: paired observations of numbers, labels or both, of shape (n,) or (n, ...).
        key: a JAX key or a seed.
        n_resamples: the fewest permutations to draw.
        mesh: spreads the work over its devices.
        nan_policy: "raise", or "omit" to leave out rows with a missing or infinite value.

    Example:
        >>> import kdepjax as kd
        >>> x, y = kd.datasets.sinusoid(0, 500, frequency=4)
        >>> print(kd.hsic_test(x, y, key=0).pvalue < 0.05, kd.independence_test(x, y, key=0).pvalue < 0.01)
        False True
    """
    samples = read_paired({"x": x, "y": y}, minimum=2, nan_policy=nan_policy).samples
    key, n_resamples = as_key(key, "independence_test"), as_count("n_resamples", n_resamples)
    return spread(_independence_test, mesh, samples, key, n_resamples=n_resamples)


def two_sample_test(
    x: Data,
    y: Data,
    *more_samples: Data,
    key: Key,
    n_resamples: int = 999,
    mesh: Mesh | None = None,
    nan_policy: NanPolicy = "raise",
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
    key, n_resamples = as_key(key, "two_sample_test"), as_count("n_resamples", n_resamples)
    return spread(_two_sample_test, mesh, samples, key, n_resamples=n_resamples)


@core(static="n_resamples")
def _independence_test(samples: list[Sample], key: Array, n_resamples: int) -> TestResult:
    n, keys = len(samples[0]), [nth_key(key, -1), nth_key(key, -2)]
    settings = {"normal": _TREND_AND_SPREAD, "uniform": _bands(3, 0.4, 1.8 / math.sqrt(min(n, EXACT_ROWS)))}
    # Trends are the commonest effects. Unequal scales find a y that follows a fine pattern in x, and the reverse.
    weights = {(0, 0): 8.0, (1, 1): 4.0, (2, 2): 0.5, (3, 3): 0.5, (4, 4): 0.5}
    weights |= {pair: 0.1 for finer in range(1, 5) for pair in ((finer, 0), (0, finer))}
    # A row costs rank², and what a fine kernel sees of it grows as fast. So at a fixed cost, power holds as n grows.
    rank = None if n <= EXACT_ROWS else _within(32_000 / math.sqrt(n), 32, 128)
    x: Any
    y: Any
    if rank is None:
        x, y = (Bank.of(sample, own, settings) for sample, own in zip(samples, keys, strict=True))
        draws = permutation_draws(Problem(x.grams, y.grams, "biased", list(weights)), key, n_resamples)
    else:
        x, y = (LowRankBank.of([sample], own, settings, rank) for sample, own in zip(samples, keys, strict=True))
        draws = low_rank_draws(x, y, list(weights), _swaps(key, n), n_resamples)
    verdict, (p, q) = _join(draws, weights)
    kernels = x.kernels[p], y.kernels[q]
    return TestResult(verdict, method=_method("HSIC", rank), null_hypothesis=INDEPENDENT, n_used=n, kernels=kernels)


@core(static="n_resamples")
def _two_sample_test(samples: list[Sample], key: Array, n_resamples: int) -> TestResult:
    pooled, sizes = stack_samples(samples), np.array([len(sample) for sample in samples])
    n = len(pooled)
    finest = 0.45 / math.sqrt(min(n, EXACT_ROWS))
    settings = {"normal": _TREND_AND_SPREAD, "linear": _bands(4, 0.3, finest), "uniform": _bands(2, 0.2, 2 * finest)}
    weights = {(p, 0): weight for p, weight in enumerate([3.0, 1.5, 0.5, 2.0, 1.0, 0.5, 0.3, 0.3])}
    # δ/(sample size): under a plain δ, the large samples' noise would drown a small one. Of two, one says it all.
    indicators = np.diag(sizes**-0.5)[[sizes.argmin()] if len(sizes) == 2 else slice(None)]

    def membership(rows: Array) -> list[Array]:
        return [jnp.asarray(indicators, pooled.dtype)[:, jnp.sum(rows >= np.cumsum(sizes)[:, None], axis=0)]]

    rank = None if n <= EXACT_ROWS else _within(4e7 / n, 40, 384)
    bank: Any
    if rank is None:
        bank, y = Bank.of(pooled, nth_key(key, -1), settings), Gram.of_features(membership(jnp.arange(n))[0].T)
        draws = permutation_draws(Problem(bank.grams, [y], "biased", list(weights)), key, n_resamples)
    else:
        bank = LowRankBank.of(samples, nth_key(key, -1), settings, rank)
        design = LowRankBank(None, membership, [jnp.eye(len(indicators), dtype=pooled.dtype)])
        draws = low_rank_draws(bank, design, list(weights), _swaps(key, n), n_resamples)
    verdict, (p, _) = _join(draws, weights)
    kernels = (bank.kernels[p],)
    return TestResult(
        verdict, method=_method("MMD", rank), null_hypothesis=SAME_DISTRIBUTION, n_used=n, kernels=kernels
    )


def _bands(count: int, widest: float, finest: float) -> list[tuple[float, bool]]:
    """More rows resolve finer structure, so callers set the `finest` reach from their number."""
    return [(reach, True) for reach in np.geomspace(widest, min(finest, 0.6 * widest), count)]


def _within(rank: float, least: int, most: int) -> int:
    return min(max(8 * round(rank / 8), least), most)


def _swaps(key: Array, n: int) -> Swaps:
    return Swaps(key, n, tuple_size=32, n_groups=8) if n < 2**17 else Swaps(key, n, tuple_size=16, n_groups=16)


def _method(measure: str, rank: int | None) -> str:
    return f"Multi-scale {measure} test, {'exact kernels' if rank is None else f'low rank {rank}'}, permutation null"


def _join(draws: Draws, weights: dict[tuple[int, int], float]) -> tuple[Verdict, Array]:
    """The verdict on the weighted pairs of kernels, and the pair that saw the most."""
    verdict, best = join_by_harmonic_mean(draws, jnp.asarray(list(weights.values()), draws.values.dtype))
    return verdict, jnp.asarray(list(weights))[best]
