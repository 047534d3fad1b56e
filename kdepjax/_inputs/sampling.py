"""How the rows were collected: in strata, clusters or pairs, with weights, or in time."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.labels import Labels
from kdepjax._inputs.options import caution, is_concrete, to_host
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.variable import Data, Variable, to_sample
from kdepjax._numerics.arithmetic import class_sums, nan_unless, safe_divide
from kdepjax._numerics.pytree import Pytree
from kdepjax._numerics.sorting import count_below, first_equal
from kdepjax._runtime import core

_HANDFUL = 10  # of effective rows or of clusters. On fewer, the approximate nulls have not been seen to hold
_WHY_ALONE = {
    "paired": "pairs are compared within themselves, and each counts once. If pairs share a cluster or have weights, "
    "drop paired= and give both rows of a pair one label in clusters=",
    "series": "the nulls for series need one unbroken, unweighted series. For a panel of many series, drop series= "
    "and give each series one label in clusters=",
}


class Keywords(NamedTuple):
    """As the user passed them. Several samples have a tuple with one array each, or one array for their pooled rows."""

    strata: Data = None
    clusters: Data = None
    weights: Data = None
    paired: bool = False
    series: bool = False

    def given(self) -> list[str]:
        """Their names. It refuses a combination that has no valid null."""
        for flag in _WHY_ALONE:
            if not isinstance(getattr(self, flag), bool | np.bool_):
                raise TypeError(f"{flag} must be True or False (it is static under jit), got {getattr(self, flag)!r}")
        names = [*self.by_row(), *(flag for flag in _WHY_ALONE if getattr(self, flag))]
        if len(names) > 1 and names[-1] in _WHY_ALONE:
            raise ValueError(f"{names[-1]}=True has no valid null together with {names[0]}=: {_WHY_ALONE[names[-1]]}")
        return names

    def by_row(self) -> dict[str, Data]:
        return {name: value for name, value in zip(self._fields[:3], self, strict=False) if value is not None}


NO_KEYWORDS = Keywords()


def strata_or_groups(strata: Data, groups: Data) -> Data:
    if strata is not None and groups is not None:
        raise ValueError("groups= is another name for strata=: pass one of them")
    return groups if strata is None else strata


class Partition(Pytree):
    """Rows in classes, which are numbered from 0 by their first row, so that their names do not matter.

    There are `count` classes. Shapes rest on `most`, which is the same number unless the labels are traced.
    """

    def __init__(self, numbers: Any, count: Any, most: int, is_counted: bool) -> None:
        self.numbers, self.count, self.most, self.is_counted = numbers, count, most, is_counted

    @classmethod
    def of(cls, labels: Sample, given: Data = None) -> "Partition":
        """The labels as they were `given` may state their number of classes."""
        numbers, count = ahead_of_trace(_numbered, labels)
        if is_concrete(count):
            return cls(numbers, count, int(count), True)
        parts = given if isinstance(given, tuple | list) else [given]
        stated = [own.n_classes if isinstance(own, Labels) and labels.width == 1 else None for own in parts]
        return cls(numbers, count, min(len(labels), max(own or len(labels) for own in stated)), False)

    def of_rows(self, rows: np.ndarray) -> "Partition":
        """Numbered afresh, since a class may have none of these rows."""
        return self if len(rows) == len(self.numbers) else Partition.of(Sample.of(self.numbers[rows, None]))

    def sums(self, values: Array) -> Array:
        """Over the rows of each class, along the first axis."""
        return class_sums(values, self.numbers, self.most)

    def firsts(self) -> Array:
        """The first row of each class."""
        rows = jnp.arange(len(self.numbers), dtype=jnp.int32)
        return count_below(jax.lax.cummax(self.numbers), rows[: self.most]).clip(max=len(rows) - 1)


def ahead_of_trace(function: Callable[..., Any], *arguments: Any) -> Any:
    """A core's result as NumPy values if its arguments are concrete, even while the user's function is traced."""
    with jax.core.eval_context() if all(map(is_concrete, jax.tree.leaves(arguments))) else nullcontext():
        return to_host(function(*arguments))


@core
def _numbered(labels: Sample) -> tuple[Array, Array]:
    first = first_equal(jax.lax.stop_gradient(labels).identities().T)
    seen = jnp.cumsum(first == jnp.arange(len(first)), dtype=jnp.int32)
    return seen[first] - 1, seen[-1]


class Sampling(Pytree):
    """The keywords, checked, for the rows that are used. Several samples' rows are pooled.

    `mark` is 1, or NaN if traced labels or weights are not valid.
    """

    def __init__(self, keywords: Keywords, read: Mapping[str, Sample]) -> None:
        self.paired, self.series = bool(keywords.paired), bool(keywords.series)
        self.strata = Partition.of(read["strata"], keywords.strata) if "strata" in read else None
        self.clusters = Partition.of(read["clusters"], keywords.clusters) if "clusters" in read else None
        self.weights: Any = to_host(read["weights"].parts[0])[:, 0] if "weights" in read else None
        self.mark = ahead_of_trace(_mark, dict(read)) if read else None

    @classmethod
    def of(cls, keywords: Keywords, each: Mapping[str, Sequence[Variable]], dtype: Any) -> "Sampling":
        """From each keyword's values, for each sample."""
        return cls(keywords, {name: stack_samples([_rounded(own, dtype) for own in each[name]]) for name in each})

    @property
    def is_plain(self) -> bool:
        return self.mark is None and not (self.paired or self.series)

    def of_rows(self, rows: np.ndarray) -> "Sampling":
        """For some rows of a table, which has no weights."""
        each = {"strata": self.strata, "clusters": self.clusters}
        return self._replace(**{name: own.of_rows(rows) for name, own in each.items() if own})

    def marked(self, values: Array) -> Array:
        return values if self.mark is None else values * self.mark.astype(values.dtype)

    def warn_of_few_clusters(self, for_test: bool = True) -> None:
        """For a method that is approximate."""
        if not (self.clusters and self.clusters.is_counted and is_concrete(self.weights)):
            return
        totals = np.bincount(self.clusters.numbers, self.weights)
        count, effective = int(np.count_nonzero(totals)), _effective_count(totals)
        if count < _HANDFUL or effective < _HANDFUL / 2:
            unequal = f", so unequal that they count as {effective:.1f}" * (count >= _HANDFUL)
            advice = " If the question is about changes within these clusters, adjust for them instead, as strata."
            caution(
                f"the rows are in only {count} cluster{'s' * (count > 1)}{unequal}, and this method "
                f"is approximate: it needs about 20.{advice * for_test}"
            )

    def warn_of_small_samples(self, samples: Sequence[Variable], is_exact: bool) -> None:
        """Of a sample that has too few clusters or weighted rows of its own, however many the others have."""
        if not is_concrete(self.weights) or (self.clusters and not self.clusters.is_counted):
            return
        ends = np.cumsum([0, *map(len, samples)])
        units = self.clusters.numbers if self.clusters else np.arange(ends[-1])
        counts = [len(np.unique(units[start:stop])) for start, stop in itertools.pairwise(ends)]
        if (fewest := min(counts)) < (2 if is_exact else _HANDFUL / 2) and len(np.unique(units)) >= (
            4 if is_exact else _HANDFUL
        ):
            outcome = "reject" if len(samples) == 2 else "show that it differs from the others"
            caution(
                f"{samples[counts.index(fewest)].name} has only {fewest} {'cluster' if self.clusters else 'row'}"
                f"{'s' * (fewest > 1)}, so this test can hardly {outcome}, however large the effect."
            )

    def floored(self, pvalue: Array) -> Array:
        """A closed form cannot show more than that all clusters agree."""
        return jnp.maximum(pvalue, 2 * 0.5 ** self.clusters.count.astype(pvalue.dtype)) if self.clusters else pvalue


def _rounded(variable: Variable, dtype: Any) -> Sample:
    if variable.name != "weights" or not variable.is_concrete:
        return to_sample(variable, dtype)
    weights = variable.blocks[0].values.astype(float)  # likelihood ratios may lie beyond the range of float32
    return Sample.of((weights / weights.max(where=np.isfinite(weights), initial=0)).astype(dtype))


@core
def _mark(read: dict[str, Sample]) -> Array:
    checks = [own.is_finite() for own in read.values()]
    if "weights" in read:
        checks += [jnp.all(read["weights"].values >= 0), jnp.any(read["weights"].values > 0)]
    return nan_unless(jnp.all(jnp.stack(checks)), jnp.ones((), jnp.float32))


def check_weights(each: Sequence[Variable], owners: Sequence[str], masks: Sequence[Any]) -> None:
    """Those of each sample, or of paired rows."""
    for weights, owner, mask in zip(each, owners, masks, strict=False):
        name = f"the weights of {owner}" if len(each) > 1 else "weights"
        if weights.width != 1 or weights.label_columns:
            raise TypeError(f"{name} must be one number for each row; got labels, or the shape {weights.shape}")
        if not (weights.is_concrete and is_concrete(mask)):
            continue
        values = weights.blocks[0].values[slice(None) if mask is None else mask, 0].astype(float)
        if np.any(values < 0):
            raise ValueError(f"{name} must not be negative, but one is {values[values < 0][0]:g}")
        if not values.any():
            raise ValueError(f"{name} are all 0")
        if (effective := _effective_count(values)) < min(_HANDFUL, len(values) / 2):
            caution(
                f"{name} leave only {effective:.1f} effective rows of {len(values):,}, and the result rests on those "
                "few. Trim the largest weights, or find rows that are more like the population."
            )


def _effective_count(weights: np.ndarray) -> float:
    """Kish's: so many equal weights would give a mean of the same variance."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / np.sum(scaled**2))


def to_effective_count(weights: Array) -> Array:
    """The weights, scaled to add up to their effective number of rows."""
    scaled = safe_divide(weights, jax.lax.stop_gradient(weights.max()))
    return scaled * (scaled.sum() / jnp.sum(scaled**2))
