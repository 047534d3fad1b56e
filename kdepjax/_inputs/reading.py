"""Reads a call's data arguments together: their shapes must fit, and their gaps are refused or left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from kdepjax._inputs.options import check_choice, is_concrete, warn
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.variable import Data, Variable, read_variable, to_sample, working_dtype
from kdepjax._numerics.devices import replicated

NanPolicy = Literal["raise", "omit"]
Names = tuple[Any, ...] | None


class Reading(NamedTuple):
    """One entry per argument. Column names stay out of the samples, where each new name would recompile."""

    samples: list[Sample]
    column_names: list[Names]
    masks: list[Any]


def read_paired(
    data: Mapping[str, Data],
    *,
    minimum: int,
    nan_policy: NanPolicy = "raise",
    mask: Any = None,
    may_be_empty: Collection[str] = (),
    companions: Mapping[str, Data] | None = None,
) -> Reading:
    """Variables observed on the same rows, then their companions. Those named in `may_be_empty` need no column."""
    variables = [read_variable(name, value) for name, value in {**data, **(companions or {})}.items()]
    shapes = describe_shapes(variables)
    variables, mask = _usable_rows(variables, "mask", mask, nan_policy, may_be_empty)
    _check_enough_rows(variables[0], mask, minimum, shapes)
    return _finish(variables, len(companions or ()), [mask] * len(variables))


def numbered(variables: Sequence[Data]) -> dict[str, Data]:
    """Names for the arguments of a function of two or more variables."""
    if len(variables) < 2:
        raise TypeError(f"two or more variables are needed, as separate arguments; got {len(variables)}")
    return {f"variables[{index}]": variable for index, variable in enumerate(variables)}


def complete_rows(data: Mapping[str, Data]) -> np.ndarray:
    """The numbers of the rows that nan_policy="omit" keeps."""
    return np.flatnonzero(~np.hstack([read_variable(name, value).gaps() for name, value in data.items()]).any(axis=1))


def read_conditional(x: Data, y: Data, z: Data, *, minimum: int, nan_policy: NanPolicy) -> Reading:
    """x, y and z, where no z reads as a constant one."""
    data = {"x": x, "y": y} | ({} if z is None else {"z": z})
    samples, names, masks = read_paired(data, minimum=minimum, nan_policy=nan_policy, may_be_empty={"z"})
    if z is None:
        return Reading([*samples, Sample.of(np.zeros(len(samples[0]), samples[0].dtype))], [*names, None], masks)
    return Reading(samples, names, masks)


def read_unpaired(
    data: Mapping[str, Data],
    *,
    minimum: int,
    nan_policy: NanPolicy = "raise",
    masks: Sequence[Any] | None = None,
    companions: Sequence[Mapping[str, Data]] | None = None,
    same_columns: bool = True,
) -> Reading:
    """Samples of one variable. Each may have companions on its own rows, which follow all samples in the result."""
    samples = [read_variable(name, value) for name, value in data.items()]
    shapes = describe_shapes(samples)
    if same_columns:
        samples = comparable(samples)
    usable, others, usable_masks = [], [], []
    for sample, mask, extra in zip(samples, masks or [None] * len(data), companions or [{}] * len(data), strict=True):
        variables = [sample, *(read_variable(name, value) for name, value in extra.items())]
        variables, mask = _usable_rows(variables, f"mask_{sample.name}", mask, nan_policy)
        _check_enough_rows(variables[0], mask, minimum, shapes)
        usable.append(variables[0])
        others.extend(variables[1:])
        usable_masks.append(mask)
    return _finish(usable + others, len(others), usable_masks)


def read_with_groups(
    x: Data, y: Data, groups: Data, *, paired: bool, minimum: int, nan_policy: NanPolicy
) -> tuple[Reading, Sample | None]:
    """Paired variables or two samples, and the groups of their rows. Two samples' come as a pair, or stacked."""
    if paired:
        extra = {} if groups is None else {"groups": groups}
        reading = read_paired({"x": x, "y": y}, minimum=minimum, nan_policy=nan_policy, companions=extra)
    else:
        x, y = read_variable("x", x), read_variable("y", y)
        extras = None if groups is None else [{"groups": part} for part in _groups_of_each(x, y, groups)]
        reading = read_unpaired({"x": x, "y": y}, minimum=minimum, nan_policy=nan_policy, companions=extras)
    if groups is None:
        return reading, None
    labels = stack_samples(reading.samples[2:])
    if isinstance(labels.parts[0], np.ndarray) and len(np.unique(np.hstack(labels.parts), axis=0)) == len(labels):
        warn("every row is a group of its own, so nothing can be permuted and p = 1. Is groups continuous?")
    return reading._replace(samples=reading.samples[:2]), labels


def _groups_of_each(x: Variable, y: Variable, groups: Data) -> list[Variable]:
    if isinstance(groups, tuple | list) and len(groups) == 2:
        return comparable([read_variable("groups", part) for part in groups])
    groups = read_variable("groups", groups)
    if len(groups) != len(x) + len(y):
        raise ValueError(f"groups must label the rows of x and then y, but {describe_shapes([x, y, groups])}")
    from_x = np.arange(len(groups)) < len(x)
    return [groups.rows(from_x), groups.rows(~from_x)]


def read_points(name: str, data: Data, like: Sample, column_names: Names) -> Sample:
    """New rows with the columns of a sample that was read before."""
    known = replace(read_variable("the sample", like), column_names=column_names)
    variable = comparable([known, read_variable(name, data)])[1]
    (variable,), _ = _usable_rows([variable], "mask", None, "raise")
    _check_enough_rows(variable, None, 1, describe_shapes([variable]))
    return to_sample(variable, working_dtype([variable, known]))


def _finish(variables: list[Variable], n_companions: int, masks: list[Any]) -> Reading:
    """The last variables are companions, which have no say in the dtype."""
    dtype = working_dtype(variables[: len(variables) - n_companions])
    return Reading([to_sample(own, dtype) for own in variables], [own.column_names for own in variables], masks)


def _usable_rows(
    variables: list[Variable], mask_name: str, mask: Any, nan_policy: NanPolicy, may_be_empty: Collection[str] = ()
) -> tuple[list[Variable], Any]:
    check_choice("nan_policy", nan_policy, ("raise", "omit"))
    if len({len(variable) for variable in variables}) > 1:
        raise ValueError(f"paired data need the same number of rows, but {describe_shapes(variables)}")
    for variable in variables:
        if variable.width == 0 and variable.name not in may_be_empty:
            raise ValueError(f"{variable.name} has no column: its shape is {variable.shape}")
    check_same_row_order([*variables, *([read_variable(mask_name, mask)] if hasattr(mask, "iloc") else [])])
    mask = _read_mask(mask_name, mask, len(variables[0]))
    if nan_policy == "omit" and not all(variable.is_concrete for variable in variables):
        raise ValueError("nan_policy='omit' needs concrete values; under jit, vmap or grad leave rows out with mask=")

    complete = np.ones(len(variables[0]), bool)
    for variable in variables:
        if not variable.is_concrete or variable.width == 0 or not (gaps := variable.gaps()).any():
            continue
        if nan_policy == "omit":
            complete &= ~gaps.any(axis=1)
        elif is_concrete(mask):
            refuse_gaps(variable, gaps if mask is None else gaps & mask[:, None])
        else:  # which rows count is unknown here; a NaN among them shows in the result, but no other gap would
            refuse_gaps(variable, gaps & np.hstack([np.isfinite(block.values) for block in variable.blocks]))
    if complete.all():
        return variables, mask
    return [variable.rows(complete) for variable in variables], None if mask is None else mask[complete]


def refuse_gaps(variable: Variable, gaps: np.ndarray) -> None:
    if gaps.any():
        row, column = np.argwhere(gaps)[0]
        raise ValueError(
            f"{variable.name} has a missing, NaN or infinite value at row {row}, {variable.describe_column(column)} "
            f"({gaps.sum()} in all). Measures and tests leave such rows out with nan_policy='omit'."
        )


def _read_mask(name: str, mask: Any, n: int) -> Any:
    if mask is None:
        return None
    mask = np.asarray(mask) if is_concrete(mask) else replicated(mask)
    if mask.dtype != bool:
        raise TypeError(f"{name} must be boolean, True for the rows to use; got dtype {mask.dtype}")
    if mask.shape != (n,):
        raise ValueError(f"{name} must have shape {(n,)}, one entry per row; got {mask.shape}")
    return mask


def _check_enough_rows(variable: Variable, mask: Any, minimum: int, shapes: str) -> None:
    count = int(mask.sum()) if isinstance(mask, np.ndarray) else len(variable)
    if count < minimum:
        hint = " Observations go in rows: is it transposed?" if count == 1 and variable.width > 1 else ""
        raise ValueError(f"at least {minimum} rows are needed, but {variable.name} has {count} usable; {shapes}.{hint}")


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
