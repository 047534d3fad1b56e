"""A table whose columns are separate variables, known by name."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from kdepjax._inputs.autocorrelation import Series, warn_of_autocorrelation, warn_of_wandering
from kdepjax._inputs.columns import Columns, as_labels
from kdepjax._inputs.gaps import GAP_CODE, NanPolicy, check_nan_policy, filled, gaps_as_values, refuse_gaps
from kdepjax._inputs.labels import Labels
from kdepjax._inputs.mistakes import check_same_row_order, warn_of_lone_classes, warn_of_row_numbers
from kdepjax._inputs.options import is_concrete, unchecked
from kdepjax._inputs.reading import DESIGNS_REMEDY
from kdepjax._inputs.repeated_rows import warn_of_repeated_rows
from kdepjax._inputs.sample import Sample, join_columns
from kdepjax._inputs.sampling import NO_KEYWORDS, Keywords, Sampling, check_weights
from kdepjax._inputs.variable import (
    Data,
    Variable,
    as_array,
    describe_shapes,
    native,
    on_their_device,
    read_variable,
    to_sample,
    working_dtype,
)


class Table(NamedTuple):
    """Gaps hold the median of their column. `present`, (p, n), is None if there are none."""

    names: tuple[Any, ...]
    sample: Sample
    present: np.ndarray | None
    given: list[Any]  # each column before rounding
    gaps_are_values: bool
    filled_columns: list[int]  # those with gaps that are read as values
    sampling: Sampling
    adjusting: list[int]  # the columns of given=, which come last
    original_rows: np.ndarray

    def position(self, name: Any, argument: str) -> int:
        return position_of(name, self.names, argument)

    def require_concrete(self, key: Any, needed_by: str, remedy: str = "it cannot run under jit or vmap") -> None:
        if len(self.given) < len(self.names) or not is_concrete(key):
            raise TypeError(f"{needed_by} needs concrete values: {remedy}")

    def has_value(self, column: int) -> np.ndarray:
        is_there = np.ones(len(self.sample), bool) if self.present is None else self.present[column]
        return is_there & (self.given[column] != GAP_CODE) if column in self.sample.label_columns else is_there

    def complete_rows(self, columns: Sequence[int]) -> np.ndarray:
        if self.present is None or self.gaps_are_values:
            return np.arange(len(self.sample))
        return np.flatnonzero(self.present[list(columns)].all(axis=0))

    def variable(self, columns: Sequence[int]) -> Sample:
        """Some columns, and if gaps are values, a label column for the gaps of each that has any."""
        sample = self.sample.columns(columns)
        if self.present is None or not self.gaps_are_values:
            return sample
        marks = [~self.present[column] for column in columns if not self.present[column].all()]
        if not marks:
            return sample
        labels = Sample([np.transpose(marks).astype(sample.dtype)], (len(marks),), tuple(range(len(marks))))
        return join_columns(sample, labels)

    def of_rows(self, rows: np.ndarray) -> "Table":
        return self._replace(
            sample=self.sample[rows],
            present=None if self.present is None else self.present[:, rows],
            given=[column[rows] for column in self.given],
            sampling=self.sampling.of_rows(rows),
            original_rows=self.original_rows[rows],
        )

    def keywords_for(self, rows: np.ndarray) -> dict[str, Any]:
        """Those that tell a test of these rows how they were collected."""
        clusters = self.sampling.clusters
        each = {"clusters": Labels(clusters.numbers[rows], None)} if clusters else {}
        return each | ({"series": True} if self.sampling.series else {})


def position_of(name: Any, names: tuple[Any, ...], argument: str) -> int:
    if name not in names:
        raise ValueError(f"{argument} names the column {name!r}, but the columns are {list(names)}")
    return names.index(name)


def is_name(value: Any, names: Collection[Any]) -> bool:
    return isinstance(value, str | int | np.integer) or (isinstance(value, tuple) and value in list(names))


def as_names(value: Any, names: Collection[Any], n_rows: float = math.inf) -> list[Any] | None:
    """The names in an argument that is one name or a list of them. It is None if the argument is data."""
    if is_name(value, names):
        return [value]
    is_list = isinstance(value, list | tuple | set) or type(value).__name__ == "Index"
    is_short = is_list and len(value) <= len(names) and len(value) < n_rows
    return list(value) if is_short and all(is_name(own, names) for own in value) else None


def columns_by_name(data: Data) -> dict[Any, Any]:
    """The columns of a table, a dict or an array, as they are."""
    if isinstance(data, Mapping):
        return dict(data)
    if nw.dependencies.is_into_dataframe(data := native(data)) and not hasattr(data, "collect"):
        return {column.name: column.to_native() for column in nw.from_native(data, eager_only=True).iter_columns()}
    if (array := as_array("data", data)).ndim != 2:
        raise ValueError(f"data needs shape (rows, columns), but has shape {array.shape}")
    return dict(enumerate(array.T))


def read_with_target(
    data: Data,
    target: Data,
    categorical: Any,
    nan_policy: NanPolicy,
    minimum: int,
    keywords: Keywords,
    given: Data = None,
) -> tuple[Table, int | None]:
    """And the place of the target, which is a column's name, or data, or None."""
    is_named = is_name(target, data if isinstance(data, Mapping) else getattr(data, "columns", ()))
    table = read_table(data, categorical, nan_policy, minimum, None if is_named else target, keywords, given)
    n_own = len(table.names) - len(table.adjusting)
    if is_named:
        return table, position_of(target, table.names[:n_own], "target")
    return table, None if target is None else n_own - 1


def read_table(
    data: Data,
    categorical: Any,
    nan_policy: NanPolicy,
    minimum: int,
    target: Data = None,
    keywords: Keywords = NO_KEYWORDS,
    given: Data = None,
    target_name: str = "target",
) -> Table:
    """The table's own columns, then a `target` that comes as data, and then the `given` ones.

    Columns that the `keywords` name leave the table. A target that is called "by" holds labels, and needs a value.
    """
    keywords.given()
    whole = _with_labels(read_columns("data", data), categorical)
    columns, design = split_off(whole, keywords.by_row() | ({} if given is None else {"given": given}))
    targets = [] if target is None else [(as_classes if target_name == "by" else read_variable)(target_name, target)]
    adjusting = [own for own in [design.pop("given", None)] if own and own.width]
    variables = [columns, *targets, *adjusting]
    check_nan_policy(nan_policy, [*variables, *design.values()])
    shapes, n = describe_shapes([*variables, *design.values()]), len(columns)
    if len(whole.shape) != 2 or any(len(own) != n or own.width != 1 for own in targets):
        raise ValueError(
            f"data needs shape (rows, columns), and {target_name} is one column's name or one value per row; "
            f"but {shapes}"
        )
    if any(len(own) != n for own in (*adjusting, *design.values())):
        raise ValueError(f"each row of data needs one value in each argument, but {shapes}")
    if n < minimum or columns.width + len(targets) < 2:
        raise ValueError(f"at least {minimum} rows and two columns are needed, but {shapes}")
    check_same_row_order([*variables, *design.values()])

    if nan_policy == "indicator":
        design = {name: gaps_as_values([own])[0] for name, own in design.items()}
    is_known = _has_values([*design.values(), *targets * (target_name == "by" and nan_policy == "omit")], n, nan_policy)
    if not is_known.all():
        variables, design = [own.rows(is_known) for own in variables], {k: v.rows(is_known) for k, v in design.items()}
    filled_columns = []
    if nan_policy == "indicator":
        filled_columns = np.flatnonzero(variables[0].gaps().any(axis=0)).tolist()
        variables = [filled(variable, marks=()) for variable in variables]

    gaps = [_gaps(variable, nan_policy) for variable in variables]
    for variable in variables:
        warn_of_lone_classes([variable])
    warn_of_row_numbers(variables[0])
    present, dtype = ~np.hstack(gaps).T, working_dtype(variables)
    if "weights" in design:
        with unchecked():
            check_weights([design["weights"]], ["data"], [None])
    sampling = Sampling.of(keywords, {name: [own] for name, own in design.items()}, dtype)
    _check_rows(variables, present, sampling, design.get("strata"))
    variables = [_with_fillers(variable, own) for variable, own in zip(variables, gaps, strict=True)]
    sample = reduce(join_columns, on_their_device([to_sample(own, dtype) for own in variables], variables))
    names = [*(columns.column_names or range(columns.width))]
    names += [name for own in variables[1:] for name in own.column_names or [own.name] * own.width]
    return Table(
        tuple(names),
        sample,
        None if present.all() else present,
        [column for own in variables if own.is_concrete for block in own.blocks for column in block.values.T],
        nan_policy == "indicator",
        filled_columns,
        sampling,
        list(range(columns.width + len(targets), len(names))),
        np.flatnonzero(is_known),
    )


def categorical_positions(table: Variable, categorical: Any) -> set[int]:
    names = table.column_names or tuple(range(table.width))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"columns are known by name, but {table.name} has two named {repeated[0]!r}")
    is_one = not isinstance(categorical, Iterable) or is_name(categorical, names)
    chosen = () if categorical is None else [categorical] if is_one else categorical
    return {position_of(name, names, "categorical") for name in chosen}


def value_at(column: Data, row: int) -> Any:
    """As the user wrote it, in Python's own types."""
    value = np.asarray(getattr(column, "codes", column) if isinstance(column, Labels) else column).ravel()[row]
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind != "m" else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_labels(table: Variable, categorical: Any) -> Variable:
    if not (positions := categorical_positions(table, categorical)):
        return table
    return replace(
        table, blocks=[as_labels(c) if at in positions else c for at, c in enumerate(table.single_columns())]
    )


def split_off(table: Variable, by_row: dict[str, Data]) -> tuple[Variable, dict[str, Variable]]:
    """The table without the columns that some keywords name, and each keyword's values."""
    names, design = table.column_names or tuple(range(table.width)), {}
    taken: set[int] = set()
    for keyword, value in by_row.items():
        if (wanted := as_names(value, names, len(table))) is None:
            design[keyword] = read_columns(keyword, value)
            continue
        chosen = [position_of(name, names, keyword) for name in wanted]
        design[keyword], taken = replace(_columns_at(table, chosen), name=keyword), taken | set(chosen)
    return _columns_at(table, [at for at in range(table.width) if at not in taken]) if taken else table, design


def _columns_at(table: Variable, chosen: list[int]) -> Variable:
    columns, names = table.single_columns(), table.column_names or range(table.width)
    blocks, chosen_names = [columns[at] for at in chosen], tuple(names[at] for at in chosen)
    return replace(table, shape=(len(table), len(chosen)), blocks=blocks, column_names=chosen_names)


def _has_values(variables: list[Variable], n: int, nan_policy: NanPolicy) -> Any:
    """The rows that have these, without which a row is of no use to any column."""
    policy: NanPolicy = "omit" if nan_policy == "omit" else "raise"
    return ~np.hstack([np.zeros((n, 0), bool), *(_gaps(own, policy) for own in variables)]).any(axis=1)


def _check_rows(variables: list[Variable], present: np.ndarray, sampling: Sampling, strata: Variable | None) -> None:
    if sampling.clusters or not all(own.is_concrete for own in (*variables, *filter(None, [strata]))):
        return
    rows = np.flatnonzero(present.all(axis=0))
    sides = [Series.of(variable) for variable in (*variables, *filter(None, [strata]))]
    sides = [side._replace(values=side.values[:, rows]) for side in sides]
    groups = sides.pop() if strata else None
    if sampling.series:
        warn_of_wandering(sides, is_paired=True)
    else:
        warn_of_repeated_rows(sides)
        warn_of_autocorrelation(sides, DESIGNS_REMEDY, groups=groups)


def as_classes(name: str, data: Data) -> Variable:
    """Any values, numbers too, as labels."""
    variable = read_variable(name, data)
    return replace(variable, blocks=list(map(as_labels, variable.blocks)))


def read_columns(name: str, data: Data) -> Variable:
    if not isinstance(data, Mapping):
        return read_variable(name, data)
    columns = [read_variable(f"{name}, column {label!r},", values) for label, values in data.items()]
    if not columns or any(not c.is_concrete or (len(c), c.width) != (len(columns[0]), 1) for c in columns):
        raise ValueError(f"{name} needs concrete columns of one length, but {describe_shapes(columns) or 'has none'}")
    check_same_row_order(columns)
    return Variable(name, (len(columns[0]), len(columns)), [column.blocks[0] for column in columns], tuple(data))


def _gaps(variable: Variable, nan_policy: NanPolicy) -> np.ndarray:
    if not variable.is_concrete:
        return np.zeros((len(variable), variable.width), bool)
    gaps = variable.gaps()
    if nan_policy == "raise":
        refuse_gaps(variable, gaps)
    elif nan_policy == "omit" and (empty := gaps.all(axis=0)).any():
        raise ValueError(f"{variable.name} has no value in {variable.describe_column(int(empty.argmax()))}")
    return gaps


def _with_fillers(variable: Variable, gaps: np.ndarray) -> Variable:
    if not gaps.any():
        return variable
    ends, blocks = np.cumsum([block.values.shape[1] for block in variable.blocks]), []
    for block, own in zip(variable.blocks, np.split(gaps, ends[:-1], axis=1), strict=True):
        order = np.lexsort([block.values.T, own.T]).T  # each column's present values, rising, and then its gaps
        middle = np.take_along_axis(order, np.maximum(np.sum(~own, axis=0, keepdims=True) - 1, 0) // 2, axis=0)
        medians = np.where(own.all(axis=0), 0, np.take_along_axis(block.values, middle, axis=0))
        blocks.append(Columns(np.where(own, medians, block.values), block.are_labels))
    return replace(variable, blocks=blocks)
