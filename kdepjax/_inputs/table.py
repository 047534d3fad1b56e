"""A table whose columns are separate variables, known by name."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kdepjax._inputs.columns import Columns
from kdepjax._inputs.options import check_choice
from kdepjax._inputs.reading import NanPolicy, check_same_row_order, describe_shapes, refuse_gaps
from kdepjax._inputs.sample import Sample, join_columns
from kdepjax._inputs.variable import Data, Variable, read_variable, to_sample, working_dtype


class Table(NamedTuple):
    """Gaps hold another value of their column. `present`, (p, n), is None if there are none."""

    names: tuple[Any, ...]
    sample: Sample
    present: np.ndarray | None
    given: list[Any]  # each column before rounding

    def position(self, name: Any, argument: str) -> int:
        return position_of(name, self.names, argument)


def position_of(name: Any, names: tuple[Any, ...], argument: str) -> int:
    if name not in names:
        raise ValueError(f"{argument} names the column {name!r}, but the columns are {list(names)}")
    return names.index(name)


def read_table(data: Data, categorical: Any, nan_policy: NanPolicy, minimum: int, target: Data = None) -> Table:
    """A `target` that comes as data is the last column."""
    check_choice("nan_policy", nan_policy, ("raise", "omit"))
    variables = [_read_columns("data", data), *([] if target is None else [read_variable("target", target)])]
    shapes, n = describe_shapes(variables), len(variables[0])
    if len(variables[0].shape) != 2 or any(len(variable) != n or variable.width != 1 for variable in variables[1:]):
        raise ValueError(f"data needs shape (rows, columns), and a target one value per row; but {shapes}")
    if n < minimum or variables[0].width + len(variables) < 3:
        raise ValueError(f"at least {minimum} rows and two columns are needed, but {shapes}")
    check_same_row_order(variables)
    names = variables[0].column_names or tuple(range(variables[0].width))
    if repeated := [name for at, name in enumerate(names) if name in names[:at]]:
        raise ValueError(f"columns are known by name, but data has two named {repeated[0]!r}")
    chosen = [categorical] if isinstance(categorical, str) or not isinstance(categorical, Iterable) else categorical
    as_labels = {position_of(name, names, "categorical") for name in (() if categorical is None else chosen)}

    gaps = [_gaps(variable, nan_policy) for variable in variables]
    variables = [_filled(variable, own) for variable, own in zip(variables, gaps, strict=True)]
    first, *rest = (to_sample(variable, working_dtype(variables)) for variable in variables)
    sample = first._replace(label_columns=tuple(sorted(as_labels | set(first.label_columns))))
    present = ~np.hstack(gaps).T
    given = [column for block in variables[0].blocks if variables[0].is_concrete for column in block.values.T]
    if rest:
        names, sample = (*names, *(variables[1].column_names or ["target"])), join_columns(sample, rest[0])
    return Table(names, sample, None if present.all() else present, given)


def as_classes(name: str, data: Data) -> Variable:
    """Any values, numbers too, as labels."""
    variable = read_variable(name, data)
    return replace(variable, blocks=[block._replace(are_labels=True) for block in variable.blocks])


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
        if nan_policy == "omit":
            raise ValueError("nan_policy='omit' needs concrete values")
        return np.zeros((len(variable), variable.width), bool)
    gaps = variable.gaps()
    if nan_policy == "raise":
        refuse_gaps(variable, gaps)
    elif (empty := gaps.all(axis=0)).any():
        raise ValueError(f"{variable.name} has no value in {variable.describe_column(int(empty.argmax()))}")
    return gaps


def _filled(variable: Variable, gaps: np.ndarray) -> Variable:
    if not gaps.any():
        return variable
    ends, blocks = np.cumsum([block.values.shape[1] for block in variable.blocks]), []
    for block, own in zip(variable.blocks, np.split(gaps, ends[:-1], axis=1), strict=True):
        first_present = np.take_along_axis(block.values, own.argmin(axis=0)[None], axis=0)
        blocks.append(Columns(np.where(own, first_present, block.values), block.are_labels))
    return replace(variable, blocks=blocks)
