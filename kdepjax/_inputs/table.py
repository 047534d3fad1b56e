"""A table whose columns are separate variables, known by name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kdepjax._inputs.autocorrelation import Series, warn_of_autocorrelation, warn_of_wandering
from kdepjax._inputs.columns import Columns, as_labels
from kdepjax._inputs.gaps import NanPolicy, check_nan_policy, filled, refuse_gaps
from kdepjax._inputs.labels import Labels
from kdepjax._inputs.mistakes import check_same_row_order, warn_of_lone_classes, warn_of_row_numbers
from kdepjax._inputs.reading import DESIGNS_REMEDY, describe_shapes, gaps_as_values
from kdepjax._inputs.repeated_rows import warn_of_repeated_rows
from kdepjax._inputs.sample import Sample, join_columns
from kdepjax._inputs.sampling import NO_KEYWORDS, Keywords, Sampling
from kdepjax._inputs.variable import Data, Variable, on_their_device, read_variable, to_sample, working_dtype


class Table(NamedTuple):
    """Gaps hold the median of their column. `present`, (p, n), is None if there are none."""

    names: tuple[Any, ...]
    sample: Sample
    present: np.ndarray | None
    given: list[Any]  # each column before rounding
    gaps_are_values: bool
    filled_columns: list[int]  # those with gaps that are read as values
    sampling: Sampling

    def position(self, name: Any, argument: str) -> int:
        return position_of(name, self.names, argument)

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

    def keywords_for(self, rows: np.ndarray) -> dict[str, Any]:
        """Those that tell a test of these rows how they were collected."""
        clusters = self.sampling.clusters
        each = {"clusters": Labels(clusters.numbers[rows], None)} if clusters else {}
        return each | ({"series": True} if self.sampling.series else {})


def position_of(name: Any, names: tuple[Any, ...], argument: str) -> int:
    if name not in names:
        raise ValueError(f"{argument} names the column {name!r}, but the columns are {list(names)}")
    return names.index(name)


def read_table(
    data: Data,
    categorical: Any,
    nan_policy: NanPolicy,
    minimum: int,
    target: Data = None,
    keywords: Keywords = NO_KEYWORDS,
) -> Table:
    """A `target` that comes as data is the last column. Columns that the `keywords` name leave the table."""
    keywords.given()
    columns, design = _split_off(_read_columns("data", data), keywords.by_row())
    variables = [columns, *([] if target is None else [read_variable("target", target)])]
    variables, design = _with_known_design(variables, design, nan_policy)
    check_nan_policy(nan_policy, variables)
    shapes, n = describe_shapes(variables), len(variables[0])
    if len(variables[0].shape) != 2 or any(len(variable) != n or variable.width != 1 for variable in variables[1:]):
        raise ValueError(
            f"data needs shape (rows, columns), and a target is one column's name or one value per row; but {shapes}"
        )
    if n < minimum or variables[0].width + len(variables) < 3:
        raise ValueError(f"at least {minimum} rows and two columns are needed, but {shapes}")
    check_same_row_order(variables)
    names = variables[0].column_names or tuple(range(variables[0].width))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"columns are known by name, but data has two named {repeated[0]!r}")
    is_one = not isinstance(categorical, Iterable) or (isinstance(categorical, str | tuple) and categorical in names)
    chosen = () if categorical is None else [categorical] if is_one or isinstance(categorical, str) else categorical
    chosen = [
        name for name in chosen if not any(name in (own.column_names or ()) for own in design.values()) or name in names
    ]
    if positions := {position_of(name, names, "categorical") for name in chosen}:
        blocks = [as_labels(own) if at in positions else own for at, own in enumerate(variables[0].single_columns())]
        variables[0] = replace(variables[0], blocks=blocks)
    filled_columns = []
    if nan_policy == "indicator":
        filled_columns = np.flatnonzero(variables[0].gaps().any(axis=0)).tolist()
        variables = [filled(variable, marks=()) for variable in variables]

    gaps = [_gaps(variable, nan_policy) for variable in variables]
    for variable in variables:
        warn_of_lone_classes([variable])
    warn_of_row_numbers(variables[0])
    present = ~np.hstack(gaps).T
    sampling = Sampling.of(keywords, {name: [own] for name, own in design.items()}, working_dtype(variables))
    _check_rows(variables, present, sampling, design.get("strata"))
    variables = [_with_fillers(variable, own) for variable, own in zip(variables, gaps, strict=True)]
    sample, *rest = on_their_device([to_sample(own, working_dtype(variables)) for own in variables], variables)
    given = [column for block in variables[0].blocks if variables[0].is_concrete for column in block.values.T]
    if rest:
        names, sample = (*names, *(variables[1].column_names or ["target"])), join_columns(sample, rest[0])
    gaps_are_values = nan_policy == "indicator"
    return Table(names, sample, None if present.all() else present, given, gaps_are_values, filled_columns, sampling)


def _split_off(table: Variable, by_row: dict[str, Data]) -> tuple[Variable, dict[str, Variable]]:
    """The table without the columns that some keywords name, and each keyword's values."""
    names, design = table.column_names or tuple(range(table.width)), {}
    taken: set[int] = set()
    for keyword, value in by_row.items():
        is_list = isinstance(value, list | tuple) and len(value) < min(len(table), len(names))
        if is_list or isinstance(value, str | int | np.integer):
            wanted = value if is_list and value not in names else [value]
            chosen = [position_of(name, names, keyword) for name in wanted]
            design[keyword], taken = replace(_columns_at(table, chosen), name=keyword), taken | set(chosen)
        else:
            design[keyword] = read_variable(keyword, value)
    return _columns_at(table, [at for at in range(table.width) if at not in taken]) if taken else table, design


def _columns_at(table: Variable, chosen: list[int]) -> Variable:
    columns, names = table.single_columns(), table.column_names or range(table.width)
    blocks, chosen_names = [columns[at] for at in chosen], tuple(names[at] for at in chosen)
    return replace(table, shape=(len(table), len(chosen)), blocks=blocks, column_names=chosen_names)


def _with_known_design(
    variables: list[Variable], design: dict[str, Variable], nan_policy: NanPolicy
) -> tuple[list[Variable], dict[str, Variable]]:
    """Gaps in the keywords' values are refused, or become a class, or take their rows out of the whole table."""
    if not design:
        return variables, design
    everything = [*variables, *design.values()]
    if len(set(map(len, everything))) > 1:
        raise ValueError(f"each row of data needs one value in each argument, but {describe_shapes(everything)}")
    check_same_row_order(everything)
    check_nan_policy(nan_policy, everything)
    if nan_policy == "indicator":
        design = {name: gaps_as_values([own])[0] for name, own in design.items()}
    policy: NanPolicy = "omit" if nan_policy == "omit" else "raise"
    is_known: Any = ~np.hstack([_gaps(own, policy) for own in design.values()]).any(axis=1)
    if is_known.all():
        return variables, design
    return [own.rows(is_known) for own in variables], {name: own.rows(is_known) for name, own in design.items()}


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


def _read_columns(name: str, data: Data) -> Variable:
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
