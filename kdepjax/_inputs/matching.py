"""Samples of one variable, brought to the same columns, order and precision."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kdepjax._inputs.cautions import caution
from kdepjax._inputs.variable import Variable, describe_shapes
from kdepjax._numerics.host import library_of


def comparable(samples: Sequence[Variable]) -> list[Variable]:
    """Samples of one variable, with the same columns in the same order and at the same precision."""
    matched = [match_columns(sample, samples[0]) for sample in samples]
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
            values = library_of(values).where(chosen, values.astype(np.float32).astype(np.float64), values)
        blocks.append(block._replace(values=values))
        start += len(chosen)
    return replace(variable, blocks=blocks)


def match_columns(variable: Variable, first: Variable) -> Variable:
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
        elif isinstance(names[0], str) and isinstance(wanted[0], str):
            caution(
                f"{first.name} and {variable.name} share no column name, so they are compared by position: "
                f"{wanted[0]!r} with {names[0]!r}, and so on. Give them the same names, or pass arrays."
            )
    if unlike := set(variable.label_columns) ^ set(first.label_columns):
        column = variable.describe_column(min(unlike))
        raise TypeError(
            f"{column} holds labels in only one of {first.name} and {variable.name}, numbers in the other. "
            "Give it one type in both: for labels, convert it with astype(str), or wrap integer codes in kd.labels."
        )
    return variable
