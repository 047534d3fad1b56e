"""From the way that the rows were collected to the design of a kernel test."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.options import is_concrete
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.sampling import Partition, Sampling, ahead_of_trace, to_effective_count
from kdepjax._nulls.designs import Design, Exchangeable
from kdepjax._nulls.problem import Problem
from kdepjax._nulls.pvalues import Draws
from kdepjax._nulls.series import Rotations, Stretches
from kdepjax._nulls.signs import SignForm
from kdepjax._nulls.strata import Strata, permuted_clusters
from kdepjax._numerics.arithmetic import rows_at, safe_divide
from kdepjax._numerics.batching import either
from kdepjax._runtime import core

_ROUND_COUNT = 64  # counts that set a shape are rounded up to a multiple, so that new labels seldom compile
_HARMFUL_INFLATION = 1.15  # of a variance, which takes a level of 0.05 to 0.07
_CLEAR_SCORE = 3.5  # randomised arms seldom differ in their sizes by so many standard errors


def design_for(sampling: Sampling, samples: Sequence[Sample], is_paired: bool, centres: bool) -> Design:
    """For paired x and y, or else the pooled rows of the samples. `centres` is as for `Strata`."""
    sizes = (len(samples[0]),) if is_paired else tuple(map(len, samples))
    n, strata, clusters = sum(sizes), sampling.strata, sampling.clusters
    if sampling.series:
        return Rotations(n) if is_paired else Stretches(sizes)
    if sampling.paired:
        pairs = np.tile(np.arange(n // 2, dtype=np.int32), 2)
        return Strata(pairs, centres, most_triples=0)._replace(words="exact, by swaps within pairs")
    if sampling.weights is not None:
        return Clusters(sampling, sizes, can_move=False)
    if clusters:
        sides = samples if is_paired else [Sample.of(np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, axis=0))]
        can_move = ahead_of_trace(_can_move, clusters, strata, list(sides))
        return Clusters(sampling, sizes, bool(can_move) if is_concrete(can_move) else can_move)
    if not strata:
        return Exchangeable(n)
    n_triples = int(np.sum(np.bincount(strata.numbers) % 4 == 3)) if strata.is_counted else strata.most
    return Strata(strata.numbers, centres, -(-n_triples // _ROUND_COUNT) * _ROUND_COUNT)


@core
def _can_move(clusters: Partition, strata: Partition | None, sides: list[Sample]) -> Array:
    """Whether each cluster lies in one stratum, and has one value of x or one of y that its size does not follow."""
    firsts, sizes = clusters.firsts(), clusters.sums(jnp.ones(len(clusters.numbers), jnp.float32))

    def is_constant(values: Array) -> Array:
        return jnp.all(values == rows_at(rows_at(values, firsts), clusters.numbers))

    movable = [is_constant(s.identities()) & ~_follows_size(rows_at(s.parts[0], firsts), sizes) for s in sides]
    return jnp.any(jnp.stack(movable)) & (is_constant(strata.numbers) if strata else True)


def _follows_size(values: Array, sizes: Array) -> Array:
    """Whether the clusters of a rare arm are clearly the small ones. Permutations would then understate their noise."""
    is_there = (sizes > 0)[:, None]
    mean = partial(jnp.mean, axis=0, where=is_there)
    noise, values = 1 / jnp.maximum(sizes, 1)[:, None], values.astype(jnp.float32)
    squares = (values - mean(values)) ** 2
    inflation = safe_divide(mean(squares * noise), mean(squares) * mean(noise))
    error = safe_divide(
        jnp.std(squares, 0, where=is_there) * jnp.std(noise, 0, where=is_there), mean(squares) * mean(noise)
    )
    return jnp.any(
        (inflation > _HARMFUL_INFLATION) & ((inflation - 1) * jnp.sqrt(is_there.sum()) > _CLEAR_SCORE * error)
    )


class Clusters(Design):
    """Clusters are independent of each other. Without any, each weighted row is one.

    If they `can_move`, they are permuted. Otherwise they get random signs. Under a trace that may be known only later.
    """

    def __init__(self, sampling: Sampling, sizes: tuple[int, ...], can_move: Any) -> None:
        self.n, self.sampling, self.sizes, self.can_move = sum(sizes), sampling, sizes, can_move
        signs = f"approximate, by random signs on {'weighted ' * (sampling.weights is not None)}"
        signs += "clusters" if sampling.clusters else "rows"
        moved = "exact, by permuting clusters"
        words = (
            (moved if can_move else signs) if isinstance(can_move, bool) else f"{moved} with one label, else {signs}"
        )
        self.words = words + " within strata" * bool(sampling.strata)
        self.is_exact = can_move is not False

    def draws(self, problem: Problem, key: Array, n_resamples: int) -> Draws:
        clusters, strata, weights = self.sampling.clusters, self.sampling.strata, self._weights(problem.x.scale.dtype)
        frozen = problem._replace(x=jax.lax.stop_gradient(problem.x), y=jax.lax.stop_gradient(problem.y))

        def parts_of(draw: Callable[[], Draws]) -> Callable[[], tuple[Any, ...]]:
            def parts() -> tuple[Any, ...]:
                values, noise, to_statistics, is_used, scanned = draw()
                return values, noise, to_statistics(jnp.ones_like(noise)), is_used, scanned

            return parts

        values, noise, unit, is_used, scanned = either(
            self.can_move,
            parts_of(lambda: permuted_clusters(frozen, clusters, strata, weights, key, n_resamples)),  # type: ignore[arg-type]
            parts_of(lambda: SignForm.of(frozen, clusters, strata, weights).draws(key, n_resamples)),
        )
        return problem.about_the_measure(Draws(values, noise, lambda values: values * unit, is_used, scanned))

    def _weights(self, dtype: Any) -> Array:
        """Each sample's are scaled apart, since only their ratios within a sample mean anything."""
        if self.sampling.weights is None:
            return jnp.ones(self.n, dtype)
        weights = jax.lax.stop_gradient(self.sampling.weights).astype(dtype)
        return jnp.concatenate(list(map(to_effective_count, jnp.split(weights, np.cumsum(self.sizes[:-1])))))
