"""One batch against a monitor's reference: p-values from the features, and effects from the reference's quantiles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from kdepjax._drift.baseline import Baseline, Periods, all_scores
from kdepjax._drift.features import COMPONENT_WEIGHTS, LEVEL, SPREAD, features_in_stretches
from kdepjax._drift.schema import Schema
from kdepjax._inputs.options import as_key
from kdepjax._nulls.pvalues import SCORE_NOISE, Draws, join_by_harmonic_mean, stepped_down
from kdepjax._numerics.arithmetic import einsum
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax._workflows.comparison import Comparison, words_if_clear
from kdepjax._workflows.effects import CONFIDENCE, chance_interval

_N_RESAMPLES = 999
_N_QUANTILES = 512
_GROUPS = "reference", "batch"
_UNSEEN_NAME = "(rare or new)"
_SPREAD_OVER_LEVEL = 4  # in z². A shift also moves the spread about the reference's middle
_N_COMPONENTS = len(COMPONENT_WEIGHTS)


class Margins(Pytree):
    """Each encoded column alone: its count of values, and a number's quantiles or a label's counts by class."""

    def __init__(self, rows: np.ndarray, schema: Schema) -> None:
        self.counts = _counts(rows)
        places = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES * self.counts[: schema.n_numbers, None]
        ordered = np.sort(np.ascontiguousarray(rows[:, : schema.n_numbers].T))
        self.quantiles = np.nan_to_num(np.take_along_axis(ordered, places.astype(int), axis=1))
        self.class_sizes = _class_sizes(rows, schema)


def compared(
    schema: Schema, baseline: Baseline, margins: Margins, periods: Periods | None, key: Any, rows: np.ndarray
) -> Comparison:
    """For encoded rows."""
    sums: Any = sum(own.sum(axis=0, dtype=float) for own in features_in_stretches(baseline.features, rows))
    deviations, size = (sums / len(rows) - np.asarray(baseline.means)).astype(np.float32), np.float32(len(rows))
    plain = baseline._replace(between=np.zeros_like(deviations))
    pvalue, pvalues, signed = map(np.asarray, _resampled(plain, deviations, size, as_key(key)))
    method = "Frozen features, bootstrap of the reference"
    if periods is not None:
        among = periods.pvalues(np.asarray(all_scores(baseline, deviations, size)))
        joined = np.min(among[:_N_COMPONENTS] * COMPONENT_WEIGHTS.sum() / COMPONENT_WEIGHTS)
        pvalue = np.clip(joined, pvalue, 1)
        pvalues = np.clip(among[_N_COMPONENTS:] * len(pvalues), pvalues, 1)
        method += f", and its {periods.count} periods"

    of_numbers, of_labels = baseline.features.split(signed)[:2]
    ends, words = _superiority(margins, rows[:, : schema.n_numbers]), list(map(_number_words, of_numbers.T))
    classes: list[Any] = [None] * schema.n_numbers
    for at, sizes, before, own in zip(
        schema.order[schema.n_numbers :],
        _class_sizes(rows, schema),
        np.asarray(margins.class_sizes),
        of_labels.T,
        strict=True,
    ):
        chosen, shift = _class_that_moved(before, sizes)
        classes.append([_UNSEEN_NAME, *(schema.columns[at].classes or ())][chosen])
        is_of_gaps = abs(own[-1]) >= np.abs(own).max() or np.isnan(shift[0])
        words.append(_in("more gaps", own[-1]) if is_of_gaps else _in(f"more {classes[-1]!r}", shift[0]))
        ends = np.column_stack([ends, shift])

    back, pvalues = np.argsort(schema.order), pvalues.astype(np.float32)
    effect, low, high = map(jax.device_put, ends[:, back].astype(np.float32))
    return Comparison(
        schema.names,
        _GROUPS,
        method,
        pvalue=jax.device_put(np.float32(pvalue)),
        adjusted_pvalue=jax.device_put(pvalues[back]),
        change=tuple(words_if_clear(words[at], pvalues[at]) for at in back),
        effect=effect,
        low=low,
        high=high,
        n_used=jax.device_put(_counts(rows)[back]),
        between=(_GROUPS,) * len(back),
        is_label=tuple(column.classes is not None for column in schema.columns),
        classes=tuple(classes[at] for at in back),
    )


@core
def _resampled(baseline: Baseline, deviations: Any, size: Any, key: Array) -> tuple[Array, Array, Array]:
    """The p-value, those of the columns, and each feature's z² with its sign. Both means are drawn anew each time."""
    batch, reference = (
        baseline.mean_weights(key, 3 + at, _N_RESAMPLES, n) for at, n in enumerate([size, baseline.count])
    )
    drawn = einsum("bp,pf->bf", batch - reference, baseline.noise())
    components, columns = jnp.split(all_scores(baseline, jnp.vstack([deviations, drawn]), size), [_N_COMPONENTS], 1)
    verdict = join_by_harmonic_mean(COMPONENT_WEIGHTS, Draws(components, jnp.full(_N_COMPONENTS, SCORE_NOISE, "f4")))
    return verdict.pvalue, stepped_down(columns, None), jnp.sign(deviations) * baseline.squares(deviations, size)


def _in(words: str, sign: float) -> str:
    return f"{words} in {_GROUPS[int(sign > 0)]}"


def _number_words(signed: np.ndarray) -> str:
    level, spread, *shapes, wild, gaps = np.abs(signed).tolist()
    shape = sum(shapes)
    if gaps >= max(level, spread, shape, wild):
        return _in("more gaps", signed[-1])
    if _SPREAD_OVER_LEVEL * level >= max(spread, shape, wild):
        return _in("higher", signed[LEVEL])
    if wild > max(spread, shape):
        return _in("more outliers", signed[-2])
    return _in("wider", signed[SPREAD]) if 2 * spread >= shape else "another shape"


def _superiority(margins: Margins, numbers: np.ndarray) -> np.ndarray:
    """P(batch > reference) with ties counted half, and its interval by DeLong's variance: shape (3, columns)."""
    quantiles, ordered = np.asarray(margins.quantiles), np.sort(np.ascontiguousarray(numbers.T))
    n_before, n_now = np.asarray(margins.counts)[: len(ordered)], np.sum(~np.isnan(ordered), axis=1)
    moments = np.full((len(ordered), 3), np.nan)
    for at in np.flatnonzero((n_before > 1) & (n_now > 1)):
        own, (below, up_to) = (
            ordered[at],
            (np.searchsorted(ordered[at], quantiles[at], side) for side in ("left", "right")),
        )
        theirs = (below + up_to) / (2 * n_now[at])
        places = np.bincount(np.append(below, up_to), minlength=len(own) + 1)[: n_now[at]].cumsum() / (2 * _N_QUANTILES)
        moments[at] = 1 - theirs.mean(), theirs.var() / (n_before[at] - 1), places.var() / (n_now[at] - 1)
    n_fewer = np.minimum(n_before, n_now)
    quantile = scipy.special.stdtrit(np.maximum(n_fewer - 1, 1), (1 + CONFIDENCE) / 2)
    return chance_interval(moments[:, 0], quantile * np.sqrt(moments[:, 1] + moments[:, 2]), n_fewer)


def _counts(rows: np.ndarray) -> np.ndarray:
    return np.sum(~np.isnan(rows), axis=0).astype(np.int32)


def _class_sizes(rows: np.ndarray, schema: Schema) -> np.ndarray:
    """Shape (labels, 1 + classes), with the unseen ones first."""
    width = 1 + max(schema.class_counts, default=0)
    sizes = [np.bincount(own[~np.isnan(own)].astype(int) + 1, minlength=width) for own in rows[:, schema.n_numbers :].T]
    return np.array(sizes, np.int32).reshape(-1, width)


def _class_that_moved(before: np.ndarray, now: np.ndarray) -> tuple[int, np.ndarray]:
    """The class whose share moved by the most standard errors, and that change with Agresti and Caffo's interval."""
    if not (before.any() and now.any()):
        return 0, np.full(3, np.nan)
    shifts, (a, b) = now / now.sum() - before / before.sum(), ((own + 1) / (own.sum() + 2) for own in (before, now))
    errors = np.sqrt(a * (1 - a) / (before.sum() + 2) + b * (1 - b) / (now.sum() + 2))
    chosen = int(np.lexsort([shifts, np.round(np.abs(shifts) / errors, 6), before + now > 0])[-1])
    n_rivals = np.sum((np.abs(shifts) / errors >= abs(shifts[chosen]) / errors[chosen] - 2) & (before + now > 0))
    margin = errors[chosen] * scipy.special.ndtri(
        1 - (1 - CONFIDENCE) / 2 / (n_rivals if np.sum(before + now > 0) > 2 else 1)
    )
    return chosen, np.clip([shifts[chosen], (b - a)[chosen] - margin, (b - a)[chosen] + margin], -1, 1)
