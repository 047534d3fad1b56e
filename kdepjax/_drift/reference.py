"""Reads the rows that features are fitted on: a monitor's reference, or a whole series."""

from typing import Any, NamedTuple

import numpy as np

from kdepjax._drift.schema import Schema, as_floats, plain_name
from kdepjax._inputs.cautions import caution
from kdepjax._inputs.mistakes import warn_of_row_numbers
from kdepjax._inputs.names import as_names, read_columns, split_off, with_declared_text
from kdepjax._inputs.rows import read_rows
from kdepjax._inputs.types import Data, NanPolicy


class Reference(NamedTuple):
    schema: Schema
    rows: np.ndarray  # encoded
    kept: np.ndarray  # their numbers among the user's rows
    periods: np.ndarray | None  # numbered from 0
    n_given: int


def read_reference(
    name: str,
    data: Data,
    categorical: Any,
    nan_policy: NanPolicy,
    minimum: int,
    periods: Data = None,
    thinning: tuple[np.random.Generator, int] | None = None,
    is_series: bool = False,
) -> Reference:
    """`thinning` is a generator, and the most rows to keep. A series' numbers are ranked before rounding."""
    whole = with_declared_text(read_columns(name, data), categorical)
    table, design = split_off(whole, {} if periods is None else {"periods": periods})
    variables = [table, *design.values()]
    if not all(variable.is_concrete for variable in variables):
        raise TypeError(f"{name} needs concrete values: it cannot be read under jit or vmap")
    (_, *labels), kept, *_ = read_rows(
        variables, minimum, nan_policy, keeps_gaps=nan_policy == "indicator", in_time=is_series
    )
    warn_of_row_numbers(table)
    chosen: Any = slice(None)
    if thinning and len(kept) > thinning[1]:
        kept = kept[chosen := np.sort(thinning[0].choice(len(kept), thinning[1], replace=False))]

    values, ignored = as_floats(table, kept), tuple(map(plain_name, as_names(periods, whole.names, len(whole)) or ()))
    schema = Schema.of(data, table, kept, values, categorical, nan_policy=nan_policy, ignored=ignored)
    for column in (column for column in schema.columns if column.kind == "dates" and column.classes is None):
        caution(
            f"column {column.name!r} of {name} holds dates, and is watched as data. If it says when each row came, it "
            "will always drift: drop it. If it is meant, turn it into an age or a duration."
        )
    rows = schema.encoded(values, np.isin(range(table.width), table.label_columns).tolist())
    for at in range(schema.n_numbers if is_series else 0):
        rows[:, at] = _ranks(values[:, schema.order[at]])
    numbers = np.unique(as_floats(labels[0], chosen), axis=0, return_inverse=True)[1].ravel() if labels else None
    return Reference(schema, rows, kept, numbers, len(table))


def _ranks(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (counts.cumsum() - counts / 2)[places])
