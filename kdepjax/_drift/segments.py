"""Whether one segment of a series holds a change, and where. Its rows are features, of shape (n, features)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from kdepjax._drift.features import LEVEL, RowFeatures, floored
from kdepjax._drift.tuning import TUNED
from kdepjax._nulls.pvalues import SCORE_NOISE, Draws, join_by_harmonic_mean
from kdepjax._numerics.arithmetic import einsum
from kdepjax._runtime import core

_BLOCKS = 64
_HALF_WIDTHS = 21, 11, 5, 2  # in blocks: of the windows that are split in the middle, beside the splits of the whole
_SCALES = 6, 2  # contrasts that count as so many blocks are ranked apart
_MOST_PERMUTED = 1024  # rows. The null of a longer segment is that of so many of its rows
_DRAWS_AT_ONCE = 200
_OVERWHELMING = 1e-7  # a p-value that needs no resamples
_MOST_REGRESSORS = 256
_MOST_WHITENED = 64  # columns
_KERNEL_ROWS, _KERNEL_DIRECTIONS = 200, 20


def _contrasts() -> np.ndarray:
    """Shape (3, contrasts): the edges of blocks at which each starts, is split and ends. The widest come first."""
    edges = [(0, cut, _BLOCKS) for cut in range(1, _BLOCKS)]
    for half in _HALF_WIDTHS:
        cuts = range(1, _BLOCKS, max(half // 4, 1))
        edges += [(max(cut - half, 0), cut, min(cut + half, _BLOCKS)) for cut in cuts]
    return np.array(sorted(set(edges), key=lambda edge: (1 / (edge[1] - edge[0]) + 1 / (edge[2] - edge[1]), edge))).T


_EDGES = _contrasts()
_SCALE_STARTS = [int(np.sum(1 / np.sum(1 / np.diff(_EDGES, axis=0), axis=0) >= least)) for least in _SCALES]


class Evidence(NamedTuple):
    pvalue: float
    extrapolated: float  # the same, but it goes on falling once no resample is left that scores as high
    edges: tuple[int, int, int]  # where the clearest contrast starts, is split and ends


class Blocks:
    """The sums over equal blocks of a segment, and the contrasts between runs of them.

    `inflation` is, for each feature, the variance of a long mean over that of independent rows.
    """

    def __init__(self, features: RowFeatures, values: np.ndarray, inflation: np.ndarray, min_size: int) -> None:
        self.features, self.centred, self.min_size = features, values - values.mean(axis=0), min_size
        self.variances, self.inflation = np.vecdot(self.centred.T, self.centred.T) / max(len(values) - 1, 1), inflation
        self.bounds = np.arange(_BLOCKS + 1) * len(values) // _BLOCKS
        self.sums = _block_sums(self.centred, np.arange(len(values))[None])[0] / np.sqrt(inflation)
        sizes, blocks = np.diff(self.bounds[_EDGES], axis=0), np.arange(_BLOCKS)[:, None]
        shares = 1 / np.maximum(sizes, 1)
        weights = ((blocks >= _EDGES[1]) & (blocks < _EDGES[2])) * shares[1]
        weights -= ((blocks >= _EDGES[0]) & (blocks < _EDGES[1])) * shares[0]
        self.weights, self.shares = (weights * (sizes.min(axis=0) >= min_size)).astype("f4"), shares.sum(0, dtype="f4")

    def clearest(self) -> tuple[float, tuple[int, int, int]]:
        """The best score of any column, and its contrast."""
        scores = np.asarray(_scores(self.features, self.sums[None], self.weights, self.shares, self.variances))[0, :, 0]
        return scores.max(), self._rows_of(scores.argmax())

    def test(self, generator: np.random.Generator, n_resamples: int) -> Evidence:
        """Ranks the best contrast of each component and scale among permutations of the rows."""
        burst = _burst(self.centred, self.variances, self.inflation, self.min_size)
        if burst.pvalue < _OVERWHELMING:
            return burst
        # Memory that columns share is not in their own inflations, so a series does without joint directions.
        joint = joint_directions(self.features, self.centred) * (np.ptp(self.inflation) == 0)
        observed = _block_sums(joint, np.arange(len(joint))[None])[0] / self.inflation[0] ** 0.5
        few, variances = np.hstack([self.centred, joint]), self.variances
        if len(few) > _MOST_PERMUTED:
            whole, few = np.append(variances, joint.var(axis=0)), few[generator.choice(len(few), _MOST_PERMUTED, False)]
            few, of_few = few - few.mean(axis=0), few.var(axis=0, ddof=1)
            few *= np.sqrt(len(self.centred) / len(few) * whole / np.maximum(of_few, 1e-8))
        found = []
        for start in range(0, 1 + n_resamples, _DRAWS_AT_ONCE):
            sums = _block_sums(few, generator.permuted(np.tile(np.arange(len(few)), (_DRAWS_AT_ONCE, 1)), axis=1))
            sums[0] = sums[0] if start else np.hstack([self.sums, observed])
            found.append(_best_by_scale(self.features, sums, self.weights, self.shares, variances))
        ranked, surprise, strongest = map(np.asarray, _joined(np.vstack([best[0] for best in found])))
        pvalue, edges = (
            round(float(ranked) / (1 - TUNED.burst_share), 6),
            self._rows_of(np.asarray(found[0][1])[strongest]),
        )
        is_top = pvalue * len(found) * _DRAWS_AT_ONCE < 1.5
        extrapolated = min(pvalue, TUNED.joining_cost * np.exp(-float(surprise))) if is_top else pvalue
        edges = burst.edges if burst.pvalue < extrapolated else edges
        return Evidence(min(pvalue, burst.pvalue, 1), min(extrapolated, burst.pvalue), edges)

    def _rows_of(self, contrast: Any) -> tuple[int, int, int]:
        return tuple(self.bounds[_EDGES[:, contrast]].tolist())


def joint_directions(features: RowFeatures, centred: np.ndarray) -> np.ndarray:
    """The segment's own whitened levels, and if it is short its whitened directions under a kernel on its own ranks.

    A change may be small in every column, or beside the rest of the series, and yet plain in these.
    """
    n, levels = len(centred), features.split(centred)[0][:, LEVEL, :_MOST_WHITENED]
    variances, directions = np.linalg.eigh(levels.T @ levels / n)
    whitened = levels @ (directions / np.sqrt(np.maximum(variances, 0) + TUNED.whitening_ridge))
    of_kernel = np.zeros((n, _KERNEL_DIRECTIONS), np.float32)
    if n <= _KERNEL_ROWS and levels.shape[1] > 1:
        ranks = np.sign(levels[:, None] - levels).sum(axis=1)
        distances = np.abs(ranks[:, None] - ranks).sum(axis=2)
        gram = np.exp(-2 * distances / max(np.median(distances), 1))
        variances, directions = np.linalg.eigh(gram - gram.mean(axis=0) - gram.mean(axis=1)[:, None] + gram.mean())
        variances, directions = variances[-_KERNEL_DIRECTIONS:].clip(0), directions[:, -_KERNEL_DIRECTIONS:]
        of_kernel[:, :n] = directions * np.sqrt(n * variances / (variances + TUNED.joint_ridge * variances[-1] + 1e-6))
    return np.hstack([whitened * (levels.shape[1] > 1), of_kernel])


def _block_sums(values: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Shape (orders, blocks, features)."""
    starts = np.arange(len(orders) * _BLOCKS + 1) * len(values) // _BLOCKS
    picking = scipy.sparse.csr_array(
        (np.ones(orders.size, "f4"), orders.ravel(), starts), (len(starts) - 1, len(values))
    )
    return (picking @ values).reshape(len(orders), _BLOCKS, -1)


@core
def _scores(features: RowFeatures, sums: Any, weights: Any, shares: Any, variances: Any) -> Array:
    """Shape (orders, contrasts, components)."""
    return features.components(einsum("gc,bgf->bcf", weights, sums) ** 2 / floored(variances, shares[:, None]))


@core
def _best_by_scale(features: RowFeatures, sums: Any, weights: Any, shares: Any, variances: Any) -> tuple[Array, Array]:
    """Shape (orders, scales · components), and the contrasts at which the first order has those scores."""
    sums, *joint = jnp.split(sums, [len(variances), sums.shape[2] - _KERNEL_DIRECTIONS], axis=2)
    squares = [jnp.sum(einsum("gc,bgm->bcm", weights, part) ** 2, axis=2) / shares for part in joint]
    scores = jnp.dstack([_scores(features, sums, weights, shares, variances), *squares])
    scales = jnp.split(scores, _SCALE_STARTS, axis=1)
    places = [start + scale[0].argmax(axis=0) for start, scale in zip([0, *_SCALE_STARTS], scales, strict=True)]
    return jnp.hstack([scale.max(axis=1) for scale in scales]), jnp.hstack(places)


@core
def _joined(scores: Any) -> tuple[Array, Array, Any]:
    draws = Draws(scores, jnp.full(scores.shape[1], SCORE_NOISE, scores.dtype))
    verdict = join_by_harmonic_mean(
        np.outer(TUNED.scale_weights, [*TUNED.component_weights, *TUNED.joint_weights]).ravel(), draws
    )
    return verdict.pvalue, verdict.statistic, verdict.strongest


def _burst(centred: np.ndarray, variances: np.ndarray, inflation: np.ndarray, min_size: int) -> Evidence:
    """Compares neighbouring windows of 2, 4, 8, … rows in each feature, by Bernstein's bound and Bonferroni's rule."""
    n, reach = len(centred), np.maximum(centred.max(axis=0), -centred.min(axis=0))
    sums, width, best = centred, 1, (0.0, (0, n // 2, n))
    while len(sums) >= 2:
        if width >= min_size:
            gaps = np.abs(np.diff(sums, axis=0))
            largest = gaps.max(axis=0)
            exponents = largest**2 / (inflation * (4 * width * variances + 2 / 3 * reach * largest) + 1e-6)
            surprise = exponents.max() - np.log(2 * gaps.size * n.bit_length() / TUNED.burst_share)
            cut = width * (1 + int(gaps[:, exponents.argmax()].argmax()))
            best = max(best, (float(surprise), (cut - width, cut, cut + width)))
        sums, width = sums[: len(sums) - 1 : 2] + sums[1::2], 2 * width
    pvalue = float(max(np.exp(-best[0]), np.finfo(np.float32).tiny))
    return Evidence(pvalue, pvalue, best[1])


def likeliest_cut(values: np.ndarray, guess: int, low: int, high: int) -> int:
    """The first row of the second part, from `low` to `high`.

    A ridge regression learns to tell the rows before the guess from those after it. Each row is scored by the fit that
    leaves it out, or the scores would only confirm the guess. The cut is the median of the places that these allow.
    """
    n, centred = len(values), values - values.mean(axis=0)
    side = ((np.arange(n) >= guess) - (n - guess) / n).astype(np.float32)
    sizes = np.sqrt(np.vecdot(centred.T, centred.T) / n + 0.05)
    if len(sizes) > _MOST_REGRESSORS:
        chosen = np.argsort(-np.abs(side @ centred) / sizes)[:_MOST_REGRESSORS]
        centred, sizes = centred.take(chosen, axis=1), sizes[chosen]
    inverse = np.linalg.inv(centred.T @ centred + np.diag(TUNED.placing_ridge * len(sizes) * sizes**2))
    leverages = np.vecdot(centred @ inverse, centred)
    scores = (centred @ (inverse @ (side @ centred)) - leverages * side).astype(float) / (1 - leverages)

    cuts, sums = np.arange(low, high + 1), np.cumsum([scores, scores**2], axis=1)
    costs, before, prior = 0.0, sums[:, cuts - 1], 0.5 * scores.var() + 1e-12
    for count, (total, squares) in ((cuts, before), (n - cuts, sums[:, -1:] - before)):
        costs = costs + count / 2 * np.log((squares - total**2 / count + 4 * prior) / (count + 4))
    chances = np.cumsum(np.exp(np.min(costs) - costs))
    return int(cuts[np.searchsorted(chances, chances[-1] / 2)])
