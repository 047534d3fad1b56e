"""The default tests' choice of kernels, which looks at every scale at once and so needs no tuning."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from kdepjax._gram.matrix import Exact, Gram, LowRank, pick, scale_for
from kdepjax._inference.kernel_test import Choice
from kdepjax._inference.single_columns import Scanned, Side
from kdepjax._inputs.options import Key, as_key, as_resamples
from kdepjax._inputs.reading import Reading, read_for_test
from kdepjax._inputs.sample import Sample, join_columns, pooled_rows, stack_samples
from kdepjax._inputs.sampling import Keywords, Sampling
from kdepjax._inputs.variable import Data
from kdepjax._nulls.laws import Verdict
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.pvalues import SCORE_NOISE, Draws, join_by_harmonic_mean
from kdepjax._nulls.result import TestResult
from kdepjax._numerics.arithmetic import rows_at
from kdepjax._numerics.distances import Points
from kdepjax._numerics.linalg import eigh
from kdepjax._numerics.orders import hashed_rows
from kdepjax._numerics.pairs import Entries, Matched, Pairs, Tile
from kdepjax._scores.aligned import aligned, with_differences
from kdepjax._scores.classes import class_indicators, label_weights
from kdepjax._scores.numbers import InterpolatedScores, number_scores
from kdepjax.kernels._band_pass import BandPass, band_passes
from kdepjax.kernels._geometry import label_mismatches

EXACT_ROWS = 8192  # beyond them the kernels get a low rank. There the two ways take about as long
_SAMPLED_PAIRS = 4096  # which set the bandwidths to within a few percent
_SAMPLED_ROWS = 4096  # which stand for all rows at a low rank
_MOST_RESAMPLES = 10**7  # each takes some hundreds of bytes, over all kernels
_PAIR_STREAM, _ROW_STREAM = 1, 2

# A kernel is a kind of scores, its reach, and whether it is balanced (see `band_passes`). Normal scores keep the tails,
# where trends and changes of spread show. Uniform ones spread the rows evenly, so that one bandwidth suits fine
# structure everywhere. Linear ones keep the shape of clusters.
Setting = tuple[str, float, bool]
_TREND_AND_SPREAD = [("normal", 0.92, False), ("normal", 0.7, True)]
_SMOOTH, _SMOOTH_RANK = ("normal", 0.8, False), 24

# The prior weights of the pairs of kernels, on one column and on many. Trends are the commonest effects. Unequal scales
# find a y that follows a fine pattern in x, and the reverse. On many columns, fine kernels have too few neighbours.
_PAIRED_WEIGHTS = {(0, 0): (5.0, 9.0), (1, 1): (2.0, 1.5)} | {(at, at): (0.5, 0.25) for at in (2, 3, 4)}
_PAIRED_WEIGHTS |= {pair: (0.1, 0.05) for finer in range(1, 5) for pair in ((finer, 0), (0, finer))}
_POOLED_WEIGHTS = {(0, 0): (1.5, 3.5), (1, 0): (0.5, 0.7)}
_POOLED_WEIGHTS |= {(at, 0): (own, 0.4 * own) for at, own in enumerate([0.5, 2.0, 1.0, 0.5, 0.3, 0.3], 2)}
_COLUMNS_WEIGHT, _PAIRS_WEIGHT = {True: (6.0, 4.0), False: (3.0, 4.5)}, (0.2, 0.7)  # the first by whether it is paired
_FEW_COLUMNS, _MANY_COLUMNS = 2, 10
_SHIFT_IN_STUDIES = 9.0  # a study with a design mostly asks about a shift, and has few units to spend on the rest
_NOTABLE = 0.05  # a column or pair is named if its own p-value is this small


class AllScales(Choice):
    """Band-pass kernels on scores, from nearly linear to very local, joined by a harmonic mean of their p-values."""

    is_free = True

    def __init__(self, is_paired: bool, tests_columns: bool = False) -> None:
        """If it `tests_columns`, the result keeps each one's scores, and which resamples count, in `_column_scores`."""
        self.is_paired, self.tests_columns = is_paired, tests_columns

    def test(
        self, data: dict[str, Data], keywords: Keywords, key: Key, n_resamples: int, mesh: Mesh | None, nan_policy: Any
    ) -> TestResult:
        reading = read_for_test(data, keywords, is_paired=self.is_paired, minimum=2, nan_policy=nan_policy)
        key = as_key(key, "independence_test" if self.is_paired else "two_sample_test")
        return self.test_reading(reading, key, n_resamples, mesh)

    def test_reading(self, reading: Reading, key: Array, n_resamples: int, mesh: Mesh | None = None) -> TestResult:
        result = self.run(reading, key, "permutation", as_resamples(n_resamples, limit=_MOST_RESAMPLES), mesh)
        wide = max(reading.variables[: 1 + self.is_paired], key=lambda variable: variable.width)
        names = wide.column_names and tuple(map(repr, wide.column_names))
        return result._replace(_scanned_names=(wide.name * self.is_paired, names)) if wide.width > 1 else result

    def pose(
        self, samples: list[Sample], sampling: Sampling, key: Array
    ) -> tuple[Problem, Callable[[Verdict], dict[str, Any]]]:
        samples = [jax.lax.stop_gradient(sample.columns(range(sample.width))) for sample in samples]
        # Pairs add a column for each number column, which stands for it in what is reported.
        width, numbers = max(sample.width for sample in samples), samples[0].number_columns
        origins = np.array([*range(width), *numbers * sampling.paired], np.int32)
        if sampling.paired:
            samples = with_differences(*samples)
        elif sampling.strata and self.is_paired:
            samples = [aligned([sample], sampling.strata)[0] for sample in samples]
        elif sampling.strata:
            samples = aligned(samples, sampling.strata)
        sides = [[sample] for sample in samples] if self.is_paired else [samples]
        n = sum(map(len, sides[0]))
        kernels, grams, seen = _kernels_and_grams(sides, key, self._settings(n), self._rank(n))
        if self.is_paired:
            scanned = Scanned.of_paired(*seen)
        else:
            indicators = _indicators(np.array([len(sample) for sample in samples]), samples[0].dtype)
            scanned = Scanned.of_samples(seen[0], indicators)
            grams.append(_membership(indicators, grams[0]))
        of_kernels = _PAIRED_WEIGHTS if self.is_paired else _POOLED_WEIGHTS
        weights = self._weights(of_kernels, width, scanned.pairs is not None, sampling)

        def join(draws: Draws) -> Verdict:
            assert draws.scanned is not None
            more = scanned.components(draws.scanned)
            noise = jnp.append(draws.noise, SCORE_NOISE * (1 + more.max(axis=0) / 16))
            both = draws._replace(values=jnp.hstack([draws.values, more]), noise=noise)
            return join_by_harmonic_mean(weights, both)._replace(draws=draws)

        def report(verdict: Verdict) -> dict[str, Any]:
            scores, pvalues, count = verdict.draws.scanned, jnp.asarray(verdict.kernel_pvalues), len(of_kernels)
            best = jnp.where(verdict.strongest < count, verdict.strongest, jnp.argmin(pvalues[:count]))  # type: ignore[operator, arg-type]
            places = rows_at(np.array(list(of_kernels)), best)
            used = tuple(jax.tree.map(partial(rows_at, places=places[at]), own) for at, own in enumerate(kernels))
            found: dict[str, Any] = {"kernels": used}
            if width > 1:
                columns = rows_at(origins, scanned.strongest(scores[0], pvalues[-1] < pvalues[count]))
                found["_columns"] = jnp.where(pvalues[count:].min() <= _NOTABLE, columns, -1)
            if self.tests_columns:
                found["_column_scores"] = scanned.of_columns(scores), verdict.draws.is_used
            return found

        pairs: Any = tuple(zip(*of_kernels, strict=True))
        return Problem(grams[0], grams[1], "biased", pairs, join, not self.is_paired, scanned.scan), report

    def _weights(self, of_kernels: dict[Any, Any], width: int, has_pairs: bool, sampling: Sampling) -> np.ndarray:
        """Those of the kernels, and then those of the scan's columns and pairs."""
        ends = np.array([*of_kernels.values(), _COLUMNS_WEIGHT[self.is_paired], *[_PAIRS_WEIGHT] * has_pairs])
        share = np.interp(math.log(width), np.log([_FEW_COLUMNS, _MANY_COLUMNS]), [0, 1])
        weights = ends @ [1 - share, share]
        if not (self.is_paired or sampling.is_plain):
            weights[0] = _SHIFT_IN_STUDIES * (1 - share) + weights[0] * share
        return weights

    def describe(self, n: int) -> str:
        kernels = "exact kernels" if n <= EXACT_ROWS else f"low rank {self._rank(n)}"
        return f"Multi-scale {'HSIC' if self.is_paired else 'MMD'} test, {kernels}"

    def _settings(self, n: int) -> list[Setting]:
        """More rows resolve finer structure, so the finest reach falls with their number."""
        root = math.sqrt(min(n, EXACT_ROWS))
        if self.is_paired:
            return _TREND_AND_SPREAD + _bands("uniform", 3, 0.4, 1.8 / root)
        return _TREND_AND_SPREAD + _bands("linear", 4, 0.3, 0.45 / root) + _bands("uniform", 2, 0.2, 0.9 / root)

    def _rank(self, n: int) -> int | None:
        """The rank that keeps the total cost fixed: a row costs rank² if paired, and otherwise rank.

        The signal that a fine kernel collects grows as that cost does, so its power holds as n grows.
        """
        wanted, least, most = (32_000 / math.sqrt(n), 32, 128) if self.is_paired else (4e7 / n, 40, 384)
        return None if n <= EXACT_ROWS else min(max(8 * round(wanted / 8), least), most)


def smooth_grams(samples: list[Sample], key: Array) -> list[Gram]:
    """For paired variables, a stack of one matrix each, under a kernel that sees both trends and curves."""
    sides = [[jax.lax.stop_gradient(sample.columns(range(sample.width)))] for sample in samples]
    return _kernels_and_grams(sides, key, [_SMOOTH], None if len(samples[0]) <= EXACT_ROWS else _SMOOTH_RANK)[1]


def _bands(kind: str, count: int, widest: float, finest: float) -> list[Setting]:
    return [(kind, reach, True) for reach in np.geomspace(widest, min(finest, 0.6 * widest), count)]


class _Points(NamedTuple):
    """Rows as the kernels see them."""

    scores: Array  # of the number columns: shape (kinds, n, columns)
    labels: Sample
    label_weights: Array | None

    def squared_distances(self, pairs: Pairs) -> Array:
        """For each kind of scores, along a first axis."""
        squared = jax.vmap(lambda scores: pairs.squared_distances(Points(scores, np.inf)))(self.scores)
        if self.label_weights is None:
            return squared
        return squared + label_mismatches(self.labels, self.label_weights)(pairs)[None]


def _points(samples: list[Sample], kinds: list[str]) -> list[_Points]:
    """For samples of one length. Their columns are scored together, which halves the program."""
    joined, ends = reduce(join_columns, samples), np.cumsum([len(sample.number_columns) for sample in samples])
    scores = number_scores(joined, kinds) if ends[-1] else jnp.zeros((len(kinds), len(joined), 0), joined.dtype)
    labels = [sample.columns(sample.label_columns) for sample in samples]
    weights = [label_weights(own) if own.width else None for own in labels]
    return list(map(_Points, jnp.split(scores, ends[:-1], axis=2), labels, weights))


def _kernels_and_grams(
    sides: list[list[Sample]], key: Array, settings: list[Setting], rank: int | None
) -> tuple[list[BandPass], list[Gram], list[Side]]:
    """For each side, which is the pooled rows of some samples, a stack of kernels, one of matrices, and its scores."""
    names, reaches, balanced = zip(*settings, strict=True)
    kinds, n = list(dict.fromkeys(names)), sum(map(len, sides[0]))
    sources = tuple(map(kinds.index, names))
    # Rows and pairs that are drawn at random say nothing of the order of the rows, which keeps the level exact.
    if rank is None:
        seen = list(map(stack_samples, sides))
    else:
        seen = list(map(pooled_rows, sides, hashed_rows(key, _ROW_STREAM, (len(sides), _SAMPLED_ROWS), n)))
    points, ends = (
        _points(seen, kinds),
        hashed_rows(key, _PAIR_STREAM, (len(sides), 2, _SAMPLED_PAIRS), len(seen[0])),
    )
    squared = jnp.concatenate([own.squared_distances(Matched(*pair)) for own, pair in zip(points, ends, strict=True)])
    all_sources = (np.arange(len(sides))[:, None] * len(kinds) + sources).ravel()
    stack = band_passes(squared, all_sources, np.tile(reaches, len(sides)), np.tile(balanced, len(sides)))
    kernels = [stack[at * len(settings) : (at + 1) * len(settings)] for at in range(len(sides))]

    grams: list[Gram] = []
    for side, few, own, kernel in zip(sides, seen, points, kernels, strict=True):
        scale = jnp.broadcast_to(scale_for([few] if rank is None else side), len(settings))
        if rank is None:
            grams.append(Exact(Entries(_kernel_values, kernel, own, sources=sources), n, scale))
        else:
            grams.append(_low_rank(side, few, own, kernel, sources, rank).times(scale))
    return (
        kernels,
        grams,
        [Side(*own, rank is None) for own in zip(sides, seen, (p.scores[0] for p in points), strict=True)],
    )


def _kernel_values(pairs: Pairs, kernels: BandPass, points: _Points, sources: tuple[int, ...]) -> Array:
    return kernels.of_squared(pick(points.squared_distances(pairs), sources))


def _low_rank(
    samples: list[Sample], few: Sample, points: _Points, kernels: BandPass, sources: tuple[int, ...], rank: int
) -> LowRank:
    """Nyström features, with the first of the `few` rows as landmarks."""
    # The default tests' first kernel is nearly linear, and has few directions. Landmarks would show those unevenly, so
    # on numbers it is replaced by the scores. On one column of labels every kernel is δ, which landmarks would show for
    # too few classes, so there it is replaced by indicators.
    is_one_label = few.width == len(few.label_columns) == 1
    is_linear = len(sources) > 1 and not few.label_columns and few.width <= 2 * rank
    first_rank = rank if few.label_columns else min(max(3 * few.width, 16), rank)
    interpolated, ranks = InterpolatedScores(few, points.scores), (first_rank, *[rank] * (len(sources) - 1))

    def to_landmarks(
        landmarks: Sample, at_landmarks: Array, interpolated: Any, kernels: BandPass, weights: Any, rows: Sample
    ) -> list[Array]:
        # Joined only once scored, and behind a barrier, or XLA would score a row again for each landmark.
        scores = jax.lax.optimization_barrier(jnp.concatenate([at_landmarks.mT, interpolated(rows).mT], axis=2)).mT
        own = _Points(scores, stack_samples([landmarks, rows]).columns(rows.label_columns), weights)
        squared = own.squared_distances(Tile(slice(rank), slice(rank, None)))
        values = [kernels[at].of_squared(squared[source, : ranks[at]]) for at, source in enumerate(sources)]
        return [scores[0, rank:].T, *values[1:]] if is_linear else values

    def values(samples: list[Sample], few: Sample, between: Partial, rows: Array) -> list[Array]:
        chosen = pooled_rows(samples, rows)
        return [class_indicators(chosen, 2 * rank, few), *between(chosen)[1:]] if is_one_label else between(chosen)

    between = Partial(to_landmarks, few[:rank], interpolated(few[:rank]), interpolated, kernels, points.label_weights)
    first, *others = (jnp.nan_to_num(gram[:, : len(gram)]) for gram in between(few[:rank]))
    plain_rank = 2 * rank if is_one_label else few.width * is_linear
    whiteners = [
        jnp.eye(plain_rank, dtype=few.dtype) if plain_rank else _whitener(first, floor=1e-5),
        *(jax.vmap(partial(_whitener, floor=1e-3))(jnp.stack(others)) if others else ()),
    ]
    n, scale = sum(map(len, samples)), jnp.ones(len(sources), few.dtype)
    gram = LowRank(Partial(values, samples, few, between), tuple(map(len, whiteners)), n, scale)
    return gram._replace(whiteners=whiteners)


def _whitener(gram: Array, floor: float) -> Array:
    """By eigenvalues, since a band-pass kernel may be slightly indefinite. The floor damps noisy directions."""
    values, vectors = eigh(gram)
    return vectors.T / jnp.sqrt(jnp.abs(values) + floor * values[-1])[:, None]


def _indicators(sizes: np.ndarray, dtype: Any) -> Array:
    """Of each row's sample, over the root of its size: the noise of large samples would drown a small one."""
    # With two samples, the indicator of one determines that of the other, and the smaller one's is mostly 0.
    indicators = np.diag(sizes**-0.5)[:, [sizes.argmin()] if len(sizes) == 2 else slice(None)].astype(dtype)
    return rows_at(indicators, jnp.sum(jnp.arange(sizes.sum()) >= np.cumsum(sizes)[:, None], axis=0))


def _membership(indicators: Array, like: Gram) -> Gram:
    gram = Gram.stack([type(like).of_factor(indicators)])
    identity = np.eye(indicators.shape[1], dtype=indicators.dtype)
    return gram._replace(whiteners=[identity]) if isinstance(gram, LowRank) else gram
