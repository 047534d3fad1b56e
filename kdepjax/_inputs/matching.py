"""Checks that a call's arguments line up, by row and by column."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from kdepjax._inputs.variable import Variable


def describe_shapes(variables: Sequence[Variable]) -> str:
    return " and ".join(f"{variable.name} has shape {variable.shape}" for variable in variables)


def comparable(samples: Sequence[Variable]) -> list[Variable]:
    """Samples of one variable, with the same columns in the same order and at the same precision."""
    matched = [_match_columns(sample, samples[0]) for sample in samples]
    # 0.1 in float32 is not 0.1 in float64, and on tied data that alone would tell two samples apart.
    coarse = np.any([_float32_columns(sample) for sample in matched], axis=0)
    return [_rounded(sample, coarse) for sample in matched] if coarse.any() else matched


def _float32_columns(variable: Variable) -> np.ndarray:
    if variable.checked is not None:
        return np.full(variable.width, variable.checked.dtype == np.float32 and len(variable.checked.parts) == 1)
    return np.array([b.values.dtype == np.float32 for b in variable.blocks for _ in range(b.values.shape[1])], bool)


def _rounded(variable: Variable, coarse: np.ndarray) -> Variable:
    blocks, start = [], 0
    for block in variable.blocks:
        values, chosen = block.values, coarse[start : start + block.values.shape[1]]
        if values.dtype == np.float64 and chosen.any():
            library = np if isinstance(values, np.ndarray) else jnp
            values = library.where(chosen, values.astype(np.float32).astype(np.float64), values)
        blocks.append(block._replace(values=values))
        start += len(chosen)
    return replace(variable, blocks=blocks)


def check_same_row_order(variables: Sequence[Variable]) -> None:
    indexed = [variable for variable in variables if variable.index is not None]
    for other in indexed[1:]:
        first = indexed[0]
        if not first.index.equals(other.index) and set(first.index) == set(other.index):
            raise ValueError(
                f"the indexes of {first.name} and {other.name} hold the same labels in another order, and rows are "
                f"paired by position. Align them with {other.name}.loc[{first.name}.index], or reset both indexes."
            )


def _match_columns(variable: Variable, first: Variable) -> Variable:
    """Checks that both have the same columns. Tables with the same names in another order are matched by name."""
    if (variable.shape[1:] or (1,)) != (first.shape[1:] or (1,)):
        raise ValueError(f"the samples need the same columns, but {describe_shapes([first, variable])}")
    names, wanted = variable.column_names, first.column_names
    if names and wanted and names != wanted and variable.width > 1:
        if set(names) == set(wanted) and len(set(names)) == len(names):
            variable = replace(variable, blocks=[variable.blocks[names.index(n)] for n in wanted], column_names=wanted)
        elif set(names) & set(wanted):
            raise ValueError(
                f"the samples need the same columns, but {first.name} has {wanted}, {variable.name} {names}"
            )
    if unlike := set(variable.label_columns) ^ set(first.label_columns):
        column = variable.describe_column(min(unlike))
        raise TypeError(f"{column} holds labels in only one of {first.name} and {variable.name}, numbers in the other")
    return variable
