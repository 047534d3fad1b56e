"""The default test of conditional independence."""

import itertools
import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from kdepjax._inference.conditional.residuals import Conditioner, Residuals
from kdepjax._inputs.options import Key, as_key, is_concrete
from kdepjax._inputs.reading import NanPolicy, read_conditional
from kdepjax._inputs.sample import Sample, all_finite
from kdepjax._inputs.variable import Data
from kdepjax._nulls.laws import Cauchy, Verdict
from kdepjax._nulls.result import CONDITIONALLY_INDEPENDENT, TestResult
from kdepjax._numerics.arithmetic import einsum, nan_unless, safe_divide, safe_sqrt
from kdepjax._runtime import core
from kdepjax._scores.classes import class_indicators
from kdepjax._scores.numbers import orthonormal, smooth_scores, standardised

FEWEST_ROWS = 10
_ORDERS = np.array([1.0, 0.6, 0.06, 0.04])  # the prior weights of a column's level, spread, skew and tails
_CLASSES = 8  # per label column; further ones share their features
_MOST_PAIRED_COLUMNS = 4
_UNWEIGHTED, _ODD, _EVEN = 0.8, 0.15, 0.05  # the shares of the level for each kind of weighting by z


class ConditionalResult(TestResult):
    """A `TestResult` with `explained_x` and `explained_y`: the share of each side's variance that z explains.

    They are cross-validated R² of the columns' scores, averaged over columns. Near 1, little is left to test, and what
    is left may be the regression's own error.
    """

    def __init__(self, verdict: Verdict, n_used: int, explained_x: Array, explained_y: Array) -> None:
        method = "Residual covariance test, Cauchy combination"
        super().__init__(verdict, method=method, null_hypothesis=CONDITIONALLY_INDEPENDENT, n_used=n_used)
        self.explained_x = explained_x
        self.explained_y = explained_y

    def _details(self) -> dict[str, Any]:
        return super()._details() | {"z explains x": self.explained_x, "z explains y": self.explained_y}


def conditional_independence_test(
    x: Data, y: Data, z: Data = None, *, key: Key, nan_policy: NanPolicy = "raise"
) -> ConditionalResult:
    """Tests whether x and y are independent given z, with no tuning, in time linear in n.

    Features of x and of y are regressed on z. Each product of their residuals is tested for mean 0, as it is and
    weighted by functions of z, which finds dependence whose sign changes with z. The p-values are joined by the Cauchy
    combination, so the result has no floor. No test of this hypothesis holds its level on all data: see
    `docs/conditional.md`. The promise is level and power; `statistic` and `method` may change between releases.

    Args:
        x, y, z: paired, independent observations of numbers, labels or both, of shape (n,) or (n, ...). Without z, it
            tests independence.
        key: a JAX key or a seed, which picks the regression's landmarks.
        nan_policy: "raise", or "omit" to leave out rows with a missing or infinite value.

    Example:
        >>> import kdepjax as kd
        >>> for problem in ("product", "flip"):
        ...     result = kd.conditional_independence_test(*kd.datasets.conditional(0, 500, problem), key=0)
        ...     print(result.pvalue < 1e-3, result.explained_x > 0.6)
        False True
        True False
    """
    x, y, z = read_conditional(x, y, z, minimum=FEWEST_ROWS, nan_policy=nan_policy).samples
    # In stages: each compiles once for many shapes of the others, and compiling all at once takes twice the memory.
    conditioner = Conditioner.of(z, as_key(key, "conditional_independence_test"))
    sides = residual_sides(conditioner, [features_of(x), features_of(y)])
    return _result(sides, conditioner.scores, [x, y, z])


class Side(NamedTuple):
    """The residuals of a variable's features, and the features' prior weights, in blocks."""

    residuals: list[Residuals]
    priors: list[Array]


def residual_sides(conditioner: Conditioner, variables: list[tuple[list[Array], list[Array]]]) -> list[Side]:
    """For each of the variables, as `features_of` gives them."""
    features, priors = ([block for variable in variables for block in variable[part]] for part in (0, 1))
    if all(map(is_concrete, [conditioner.ridge.products, *features])):
        residuals: Iterator[Residuals] = map(conditioner.residuals, features, priors)
    else:  # a trace would hold a copy of the regression for each block
        stacked = jax.lax.map(lambda block: conditioner.residuals(*block), (jnp.stack(features), jnp.stack(priors)))
        residuals = map(Residuals, *stacked)
    return [Side([next(residuals) for _ in own], own) for _, own in variables]


def plain_side(features: list[Array], priors: list[Array]) -> Side:
    """For no z: the features are centred already."""
    leverage = np.full(len(features[0]), 1 / len(features[0]), features[0].dtype)
    return Side([Residuals(block, leverage, leverage[0] * 0) for block in features], priors)  # type: ignore[arg-type]


@core
def verdict_on(x: Side, y: Side, z_scores: Array) -> Verdict:
    weightings, shares = _weightings(z_scores)
    scores, tested = jax.lax.map(lambda weighting: _covariance_scores(x.residuals, y.residuals, weighting), weightings)
    priors = einsum("w,a,b->wab", shares, jnp.concatenate(x.priors), jnp.concatenate(y.priors))
    return _cauchy_combination(scores, jnp.where(tested, priors, 0))


@core
def _result(sides: list[Side], z_scores: Array, samples: list[Sample]) -> ConditionalResult:
    mark, verdict = partial(nan_unless, all_finite(samples)), verdict_on(sides[0], sides[1], z_scores)
    explained = (
        mark(jnp.stack([block.explained for block in side.residuals[: sample.width]]).mean())
        for side, sample in zip(sides, samples[:2], strict=True)
    )
    verdict = verdict._replace(statistic=mark(verdict.statistic), pvalue=mark(verdict.pvalue))
    return ConditionalResult(verdict, len(samples[0]), *explained)


@core
def features_of(sample: Sample) -> tuple[list[Array], list[Array]]:
    """Blocks of four features, each of shape (n, 4), and their prior weights. The first blocks are the columns."""
    scores = smooth_scores(sample)
    blocks: list[tuple[Any, np.ndarray]] = []
    later: list[tuple[Any, np.ndarray]] = []
    for column, score in enumerate(scores):
        if column not in sample.label_columns:
            damping = jnp.exp(-(score**2) / 12)  # keeps the higher powers from resting on a few rows
            blocks.append(([score, *(score**power * damping for power in (2, 3, 4))], _ORDERS))
            continue
        # Not orthogonalised: that would mix a class which z nearly determines with the noise of the others.
        indicators = standardised(class_indicators(sample.columns([column]), _CLASSES).T)
        blocks.append((indicators[:, :4], np.array([1.0, 0.6, 0.4, 0.3])))
        later.append((indicators[:, 4:], np.full(4, 0.2)))
    if sample.width <= _MOST_PAIRED_COLUMNS:
        for a, b in itertools.combinations(jnp.tanh(scores), 2):
            later.append(([a * b, a * b**2, a**2 * b, (a * b) ** 2], _ORDERS / 4))
    blocks += later
    together = [jnp.stack(block, axis=1) for block, _ in blocks if isinstance(block, list)]
    made = iter(jax.vmap(orthonormal)(jnp.stack(together)) if together else ())
    features = [next(made) if isinstance(block, list) else block for block, _ in blocks]
    return features, [jnp.asarray(priors, sample.dtype) for _, priors in blocks]


def _weightings(scores: Array) -> tuple[Array, Array]:
    """The constant, and an odd and an even function of each column of z, with their shares of the level."""
    odd, even = (standardised(values.T).T for values in (jnp.tanh(scores), jnp.exp(-(scores**2) / 2)))
    per_column = jnp.full(len(scores), safe_divide(jnp.ones((), scores.dtype), jnp.sum(jnp.mean(odd**2, axis=1))))
    shares = jnp.concatenate([jnp.full(1, _UNWEIGHTED, scores.dtype), _ODD * per_column, _EVEN * per_column])
    return jnp.vstack([jnp.ones_like(scores[:1]), odd, even]), shares


def _covariance_scores(x: list[Residuals], y: list[Residuals], weighting: Array) -> tuple[Array, Array]:
    """Σ weighting · r_x · r_y over its standard error, for each pair of features, and whether it can be tested."""
    r_x, r_y = (jnp.hstack([block.values for block in side]) for side in (x, y))
    leverages = (reduce(jnp.maximum, [block.leverage for block in side]) for side in (x, y))
    # Directions that both regressions fitted make the residuals look less variable than their sum is.
    inflation = weighting**2 / jnp.maximum(1 - jnp.minimum(*leverages), 0.1)
    observed = einsum("na,nb->ab", inflation[:, None] * r_x**2, r_y**2)
    # Two rare events may never coincide in the sample, and the observed variance then misses most of the true one.
    if_independent = jnp.outer(einsum("n,na->a", inflation, r_x**2), einsum("n,nb->b", inflation, r_y**2))
    variance = jnp.maximum(observed, safe_divide(if_independent, inflation.sum()))
    # Where z determines one side and nearly the other, their products are the regressions' errors.
    left_x, left_y = jnp.mean(r_x**2, axis=0)[:, None], jnp.mean(r_y**2, axis=0)
    only_error = (jnp.minimum(left_x, left_y) < 1e-3) & (jnp.maximum(left_x, left_y) < 0.1)
    only_error |= jnp.minimum(left_x, left_y) < 1e-8
    covariances = einsum("na,nb->ab", weighting[:, None] * r_x, r_y)
    return safe_divide(covariances, safe_sqrt(variance)), (variance > 0) & ~only_error


def _cauchy_combination(scores: Array, priors: Array) -> Verdict:
    """A weighted mean of Cauchy variables has Cauchy's tail, however they depend on each other (Liu and Xie 2020)."""
    # Capped, since one p-value of 1 would outweigh all others.
    pvalues = jnp.clip(2 * ndtr(-jnp.abs(scores)), jnp.finfo(scores.dtype).tiny, 0.99)
    statistic = jnp.sum(safe_divide(priors, priors.sum()) / jnp.tan(math.pi * pvalues))
    return Cauchy(jnp.zeros_like(statistic), jnp.sign(priors.sum())).verdict(statistic, statistic)
