"""The one reader: the checks that all data goes through, and the rows that are left after them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kdepjax._inputs.gaps import check_nan_policy, refuse_gaps, warn_of_losses, with_indicators
from kdepjax._inputs.mistakes import check_same_row_order, warn_of_mistakes
from kdepjax._inputs.types import NanPolicy
from kdepjax._inputs.variable import Role, Variable, describe_shapes, read_variable
from kdepjax._numerics.devices import replicated
from kdepjax._numerics.host import is_concrete


class Rows(NamedTuple):
    variables: list[Variable]
    kept: np.ndarray  # their numbers among the user's rows
    mask: Any


def read_rows(
    variables: list[Variable],
    minimum: int,
    nan_policy: NanPolicy,
    mask: Any = None,
    *,
    among: Sequence[Variable] = (),
    keeps_gaps: bool = False,
) -> Rows:
    """Of variables that were observed together, the first of which is data.

    Args:
        among: all the samples, if the first variable is one of several. The caller checks their pooled rows.
        keeps_gaps: leaves the gaps in data to the caller, unless they are refused. A row still needs its labels.
    """
    shapes, mask_name = describe_shapes(among or variables), f"mask_{variables[0].name}" if among else "mask"
    check_nan_policy(nan_policy, variables)
    if len({len(variable) for variable in variables}) > 1:
        raise ValueError(f"paired data need the same number of rows, but {describe_shapes(variables)}")
    for variable in variables:
        if variable.width == 0 and variable.role is not Role.GIVEN:
            raise ValueError(f"{variable.name} has no column: its shape is {variable.shape}")
    check_same_row_order([*variables, *([read_variable(mask_name, mask)] if hasattr(mask, "iloc") else [])])
    mask, complete = _read_mask(mask_name, mask, len(variables[0])), np.ones(len(variables[0]), bool)

    def treated(variable: Variable) -> Variable:
        if not (variable.is_concrete and variable.width) or (
            keeps_gaps and nan_policy != "raise" and is_data(variable)
        ):
            return variable
        (variable,) = with_indicators([variable]) if nan_policy == "indicator" else [variable]
        if not (gaps := variable.gaps()).any():
            return variable
        if nan_policy == "omit":
            complete[gaps.any(axis=1)] = False
        elif is_concrete(mask):
            refuse_gaps(variable, gaps if mask is None else gaps & mask[:, None])
        else:  # which rows count is unknown here; a NaN among them shows in the result, but no other gap would
            refuse_gaps(variable, gaps & np.hstack([np.isfinite(block.values) for block in variable.blocks]))
        return variable

    variables = list(map(treated, variables))
    if not complete.all():
        variables, mask = [variable.rows(complete) for variable in variables], None if mask is None else mask[complete]
    first = variables[0]
    if (count := int(mask.sum()) if isinstance(mask, np.ndarray) else len(first)) < minimum:
        hint = " Observations go in rows: is it transposed?" if count == 1 and first.width > 1 else ""
        raise ValueError(f"at least {minimum} rows are needed, but {first.name} has {count} usable; {shapes}.{hint}")
    if not among:
        for variable in filter(is_data, variables if minimum > 1 else ()):
            warn_of_mistakes([variable])
        warn_of_losses([first.name], [len(first)], [len(complete) - len(first)])
    return Rows(variables, np.flatnonzero(complete), mask)


def is_data(variable: Variable) -> bool:
    return variable.role in (Role.DATA, Role.GIVEN)


def _read_mask(name: str, mask: Any, n: int) -> Any:
    if mask is None:
        return None
    mask = np.asarray(mask) if is_concrete(mask) else replicated(mask)
    if mask.dtype != bool:
        raise TypeError(f"{name} must be boolean, True for the rows to use; got dtype {mask.dtype}")
    if mask.shape != (n,):
        raise ValueError(f"{name} must have shape {(n,)}, one entry per row; got {mask.shape}")
    return mask
