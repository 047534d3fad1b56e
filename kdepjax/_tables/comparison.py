"""What differs between the groups of a table."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._diagnostics.designs import warn_of_few_clusters
from kdepjax._display import USUAL_LEVEL, Display, Result, format_pvalue, left_out, listed, stated_pvalue, to_frame
from kdepjax._inputs.labels import Labels
from kdepjax._inputs.names import as_classes, as_names, columns_by_name, is_name, position_of, value_at
from kdepjax._inputs.options import as_key
from kdepjax._inputs.sampling import Keywords
from kdepjax._inputs.text import cleaned
from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax._inputs.variable import Role
from kdepjax._nulls.pvalues import adjusted, stepped_down
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax._tables.column_tests import ColumnTests, Query
from kdepjax._tables.effects import Effect, Effects
from kdepjax._tables.table import Table, read_table
from kdepjax._tests.conditional.test import FEWEST_ROWS
from kdepjax._tests.multiscale.scales import AllScales

_MOST_GROUPS = 50
_FIELDS = "adjusted_pvalue", "change", "effect", "low", "high", "n_used"


class Comparison(Result, Pytree):
    """What `compare` returns. All but `pvalue`, `method`, `groups` and `n_dropped` have one entry for each column.

    Attributes:
        pvalue: of no difference in all columns together.
        names: of the columns. `groups` are those of the groups, in order.
        adjusted_pvalue: family-wise, so that with a chance of at least 95% no unchanged column gets 0.05 or less.
        change: in a few words, such as "higher in b"; "no clear change" if the adjusted p-value is above 0.05, and
            "not tested" if it is NaN.
        between: the two groups, (a, b), that the effect compares. Of more than two, they are those that differ most.
        effect: for numbers P(b > a) + P(b = a)/2, and for labels b's share less a's of the class that moved most.
        low, high: its 95% interval, which is not corrected for the other columns.
        is_label: whether the column holds labels. `classes` has the class that moved most, or else None.
        n_used: the rows that have a value.
        n_dropped: the rows that were left out, since they lack a group, a stratum, a cluster or a given value.

    Example:
        >>> import kdepjax as kd
        >>> data = {"arm": ["old", "new"] * 10, "days": [9, 4, 7, 5, 8, 3, 6, 2, 9, 1] * 2}
        >>> kd.compare(data, "arm", key=0).to_frame()[["column", "change", "effect"]].values.tolist()
        [['days', 'higher in old', 1.0]]
    """

    _plain = (
        "method groups pvalue names adjusted_pvalue change effect low high n_used n_dropped between is_label classes"
    )
    n_dropped = 0
    _static = ("names", "groups", "between", "classes")

    def __init__(
        self,
        names: tuple[Any, ...],
        groups: tuple[Any, ...],
        method: str,
        pvalue: Array,
        adjusted_pvalue: Array,
        effects: Sequence[Effect],
        classes: dict[int, Any],
    ) -> None:
        """`classes` has the one that moved most, at the place of each label column."""
        self.names, self.groups, self.method = names, groups, method
        self.pvalue, self.adjusted_pvalue = pvalue, adjusted_pvalue
        self.is_label = tuple(at in classes for at in range(len(names)))
        self.classes = tuple(map(classes.get, range(len(names))))
        self.between = tuple((groups[effect.a], groups[effect.b]) for effect in effects)
        self.change = tuple(
            _words_if_clear(effect.words.format(group=groups[effect.more_in], name=repr(name)), adjusted)
            for effect, name, adjusted in zip(
                effects, self.classes, np.asarray(adjusted_pvalue, np.float32), strict=True
            )
        )
        ends = np.array([(effect.estimate, effect.low, effect.high) for effect in effects], pvalue.dtype)
        self.effect, self.low, self.high = map(jax.device_put, ends.T)
        self.n_used = jax.device_put(np.array([effect.n_used for effect in effects], np.int32))

    def to_frame(self) -> Any:
        """One row per column, the clearest change first, as a pandas table, or a polars one if only that is there."""
        return to_frame(self._columns())

    def _order(self) -> np.ndarray:
        sizes = np.abs(np.asarray(self.effect) - 0.5 * ~np.array(self.is_label))
        return np.lexsort([-sizes, np.asarray(self.adjusted_pvalue)])

    def _columns(self) -> dict[str, Any]:
        order = self._order()
        columns = {"column": [self.names[at] for at in order]}
        columns |= {field: np.asarray(getattr(self, field))[order].tolist() for field in _FIELDS}
        return columns | {side: [self.between[at][end] for at in order] for end, side in enumerate("ab")}

    def _shown_change(self, column: int) -> str:
        words, _, group = self.change[column].rpartition(" in ")
        shown = {str(group): shown_group(group) for group in self.groups}
        return f"{words} in {shown[group]}" if group in shown else self.change[column]

    def _display(self) -> Display:
        groups, count = list(map(shown_group, self.groups)), len(self.names)
        title = " against ".join(groups) if len(groups) == 2 else f"{len(groups)} groups ({listed(groups, 6)})"
        title += f", on {count} column{'s' * (count > 1)}: {stated_pvalue(self.pvalue)}{left_out(self.n_dropped)}"
        rows = []
        for at, (name, pvalue, _, effect, low, high, n_used, *pair) in zip(
            self._order(), zip(*self._columns().values(), strict=True), strict=True
        ):
            (a, b), estimate = map(shown_group, pair), f"{effect:.2f} ({low:.2f} to {high:.2f})"
            meaning = f"share of {self.classes[at]!r}, {b} less {a}" if self.is_label[at] else f"P({b} > {a})"
            rows.append([str(name), format_pvalue(pvalue, 2), self._shown_change(at), estimate, meaning, str(n_used)])
        return Display(title, rows, ["column", "adjusted_pvalue", "change", "effect (95% interval)", "of", "n_used"])


def shown_group(group: Any) -> str:
    """A bare number would read as a value, as in P(1 > 0)."""
    return group if isinstance(group, str) else f"group {group}"


def compare(
    data: Data,
    by: Data,
    *,
    key: Key,
    columns: Any = None,
    given: Data = None,
    strata: Data = None,
    clusters: Data = None,
    series: bool = False,
    weights: Data = None,
    categorical: Any = None,
    n_resamples: int = 999,
    nan_policy: NanPolicy = "indicator",
) -> Comparison:
    """Whether the groups of a table differ, in which columns, in what way and by how much.

    The overall p-value is `two_sample_test`'s. Each column is ranked by Westfall and Young's step-down among the same
    resamples. With `given`, or if gaps are omitted, each column has its own `conditional_independence_test` instead,
    and Holm's and Simes' rules join them.

    Args:
        data: a table, a dict of columns or an array, of shape (n, p).
        by: the name of the column that holds each row's group, or those labels, of shape (n,).
        key: a JAX key or a seed.
        columns: the names of those to compare. By default they are all that no other argument names.
        given: columns to adjust for, by name or as data.
        strata, clusters, weights: by name or as data. They and `series` are as in `independence_test`.
        categorical: the names of number columns to read as labels.
        n_resamples: the fewest to draw. No p-value is below one over their number.
        nan_policy: "indicator" compares the gaps too; "omit" leaves them out, column by column; or "raise".

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> age, dose, weight = np.random.default_rng(0).normal(size=(3, 300))
        >>> arm = np.repeat(["control", "treated"], 150)
        >>> data = {"age": age, "dose": dose + (arm == "treated"), "weight": weight * np.where(arm == "treated", 2, 1)}
        >>> kd.compare(data, arm, key=0).change
        ('no clear change', 'higher in treated', 'wider in treated')
    """
    key, raw = as_key(key, "compare"), columns_by_name(data)
    if given is not None and weights is not None:
        raise ValueError("given= has no valid null together with weights=, since its regressions are not weighted")
    if is_name(by, raw):
        for argument, value in {"columns": columns, "given": given, "strata": strata, "clusters": clusters}.items():
            if by in (as_names(value, raw) or ()):
                raise ValueError(f"the column {by!r} is named both by by= and by {argument}=")
        by = raw.pop(list(raw)[position_of(by, tuple(raw), "by")])
    if columns is not None:
        named = [name for value in (given, strata, clusters, weights) for name in as_names(value, raw) or ()]
        wanted = list(columns) if isinstance(columns, Iterable) and not is_name(columns, raw) else [columns]
        categorical = [
            name for name in as_names(categorical, raw) or () if name in (*wanted, *named) or name not in raw
        ]
        raw = {name: raw[list(raw)[position_of(name, tuple(raw), "columns")]] for name in (*wanted, *named)}
    keywords = Keywords(strata, clusters, weights, series=series)
    table = read_table(raw, categorical, nan_policy, 4, as_classes("by", by).acting_as(Role.LABELS), keywords, given)
    table.require_concrete(key, "compare")

    target = len(table.names) - len(table.adjusting) - 1
    tested, (groups, group_names) = list(range(target)), _groups(table, target, by)
    omits = table.present is not None and not table.gaps_are_values
    by_tests = table.adjusting or (omits and weights is None)
    usable = [at for at in tested if _can_be_tested(table, at, groups, 2 if by_tests else len(group_names))]
    if not usable:
        raise ValueError("no column has enough values in the groups to compare them")
    if by_tests:
        method, pvalue, pvalues = _by_conditional_tests(table, usable, target, key)
    else:
        method, pvalue, pvalues = _by_resampling(table, usable, groups, group_names, key, n_resamples)
    if usable != tested:
        known = dict(zip(usable, np.asarray(pvalues), strict=True))
        pvalues = jax.device_put(np.array([known.get(at, np.nan) for at in tested], pvalue.dtype))

    labels, between = set(table.sample.label_columns), Effects(groups, table)
    effects = [between.of(table.values[at], table.has_value(at), at in labels, table.gaps_are_values) for at in tested]
    rows = {at: table.original_rows[effects[at].row_of_class] for at in tested if at in labels}
    classes = {at: value_at(raw[table.names[at]], row) for at, row in rows.items()}
    found = Comparison(table.names[:target], group_names, method, pvalue, pvalues, effects, classes)
    return found._replace(n_dropped=table.n_dropped)


def _words_if_clear(words: str, adjusted_pvalue: np.float32) -> str:
    if np.isnan(adjusted_pvalue):
        return "not tested"
    return words if adjusted_pvalue <= np.float32(USUAL_LEVEL) else "no clear change"


def _groups(table: Table, column: int, by: Data) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each row's group, and the groups' names: in the order of an ordered categorical, or else sorted."""
    _, first, groups = np.unique(table.values[column], return_index=True, return_inverse=True)
    if not 2 <= len(first) <= _MOST_GROUPS:
        raise ValueError(
            f"by must make from 2 to {_MOST_GROUPS} groups, but has {len(first):,} distinct values. "
            "For dependence on a number, use pairwise_dependence."
        )
    names = [value_at(by, row) for row in table.original_rows[first]]
    declared = list(map(cleaned, getattr(getattr(by, "dtype", None), "categories", ())))
    places = [declared.index(name) if name in declared else 0 for name in names]
    order = sorted(range(len(names)), key=lambda at: (places[at], isinstance(names[at], str), names[at]))
    return np.argsort(order)[groups], tuple(names[at] for at in order)


def _by_resampling(
    table: Table, tested: list[int], groups: np.ndarray, names: Sequence[Any], key: Array, n_resamples: int
) -> tuple[str, Array, Array]:
    rows, sampling = table.complete_rows(tested), table.sampling
    # Groups that take turns in time are no separate series, and are shifted against the columns instead.
    is_pooled = not (sampling.series and np.count_nonzero(np.diff(groups)) >= len(names))
    rows, sample = rows[np.argsort(groups[rows], kind="stable")] if is_pooled else rows, table.variable(tested)
    if is_pooled:
        data: dict[str, Data] = {f"group {name!r}": sample[rows[groups[rows] == at]] for at, name in enumerate(names)}
    else:
        data = {"x": sample[rows], "y": Labels(groups[rows], None)}
    result = AllScales(is_pooled, tests_columns=True).test(
        data, table.keywords_for(rows), key, n_resamples, None, "raise"
    )
    marked = [at for at in tested if sample.width > len(tested) and not table.present[at].all()]  # type: ignore[index]
    scores, is_used = result._column_scores
    return result.method, result.pvalue, _family_wise(scores, is_used, np.array(marked, np.int32))


@core
def _family_wise(scores: Array, is_used: Array | None, marked: Any) -> Array:
    """The last columns of the scores are those of the gaps of the `marked` ones."""
    of_columns, of_gaps = jnp.split(scores, [scores.shape[1] - len(marked)], axis=1)
    return stepped_down(of_columns.at[:, marked].max(of_gaps) if len(marked) else of_columns, is_used)


def _can_be_tested(table: Table, column: int, groups: np.ndarray, fewest_groups: int) -> bool:
    rows = table.complete_rows([column])
    return len(rows) == len(groups) or (len(rows) >= FEWEST_ROWS and len(np.unique(groups[rows])) >= fewest_groups)


def _by_conditional_tests(table: Table, tested: list[int], target: int, key: Array) -> tuple[str, Array, Array]:
    warn_of_few_clusters(table.sampling)
    queries = [Query(column, target, tuple(table.adjusting)) for column in tested]
    pvalues = ColumnTests(table, key).in_order(queries)
    return "Residual covariance tests, Holm and Simes", *_holm_and_simes(pvalues)


@core
def _holm_and_simes(pvalues: Any) -> tuple[Array, Array]:
    return jnp.nanmin(adjusted(pvalues, "bh")), adjusted(pvalues, "holm")
