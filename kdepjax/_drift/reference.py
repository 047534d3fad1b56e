"""Reads the rows that features are fitted on: a monitor's reference, or a whole series."""

from typing import Any, NamedTuple

import numpy as np

from kdepjax._drift.schema import Schema, as_floats, plain_name
from kdepjax._inputs.gaps import NanPolicy, check_nan_policy, refuse_gaps
from kdepjax._inputs.mistakes import check_same_row_order, warn_of_lone_classes, warn_of_row_numbers
from kdepjax._inputs.options import caution
from kdepjax._inputs.table import as_names, read_columns, split_off
from kdepjax._inputs.variable import Data, describe_shapes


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
    as_ranks: bool = False,
) -> Reference:
    """`thinning` is a generator, and the most rows to keep. `as_ranks` ranks the numbers before they are rounded."""
    whole = read_columns(name, data)
    table, design = split_off(whole, {} if periods is None else {"periods": periods})
    variables = [table, *design.values()]
    if not all(own.is_concrete for own in variables):
        raise TypeError(f"{name} needs concrete values: it cannot be read under jit or vmap")
    check_nan_policy(nan_policy, variables)
    if not table.width or any(len(own) != len(table) or not own.width for own in design.values()):
        wanted = ", and periods one label for each row" * bool(design)
        raise ValueError(f"{name} needs at least one column{wanted}, but {describe_shapes(variables)}")
    check_same_row_order(variables)
    for own in variables if nan_policy == "raise" else variables[1:]:
        refuse_gaps(own, own.gaps())
    kept = np.flatnonzero(~table.gaps().any(axis=1)) if nan_policy == "omit" else np.arange(len(table))
    if len(kept) < minimum:
        raise ValueError(
            f"at least {minimum} rows are needed, but {name} has {len(kept)} usable, and shape {whole.shape}"
        )
    warn_of_lone_classes([table])
    warn_of_row_numbers(table)
    if thinning and len(kept) > thinning[1]:
        kept = np.sort(thinning[0].choice(kept, thinning[1], replace=False))

    values, names = as_floats(table, kept), whole.column_names or range(whole.width)
    ignored = tuple(map(plain_name, as_names(periods, names, len(whole)) or ()))
    schema = Schema.of(data, table, kept, values, categorical, nan_policy=nan_policy, ignored=ignored)
    for column in (own for own in schema.columns if own.kind == "dates" and own.classes is None):
        caution(
            f"column {column.name!r} of {name} holds dates, and is watched as data. If it says when each row came, it "
            "will always drift: drop it. If it is meant, turn it into an age or a duration."
        )
    rows = schema.encoded(values, np.isin(range(table.width), table.label_columns).tolist())
    for at in range(schema.n_numbers if as_ranks else 0):
        rows[:, at] = _ranks(values[:, schema.order[at]])
    labels = np.unique(as_floats(design["periods"], kept), axis=0, return_inverse=True)[1].ravel() if design else None
    return Reference(schema, rows, kept, labels, len(table))


def _ranks(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (counts.cumsum() - counts / 2)[places])
