"""Reads a call's data arguments together: their shapes must fit, and their gaps are refused or left out."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdepjax._inputs.autocorrelation import Series, warn_of_autocorrelation, warn_of_wandering
from kdepjax._inputs.gaps import (
    GapsOf,
    NanPolicy,
    check_nan_policy,
    filled,
    gaps_as_values,
    refuse_gaps,
    warn_of_losses,
    with_indicators,
)
from kdepjax._inputs.matching import comparable, match_columns
from kdepjax._inputs.mistakes import (
    check_same_row_order,
    warn_if_nothing_moves,
    warn_if_transposed,
    warn_of_lone_classes,
    warn_of_row_numbers,
    warn_of_unequal_rounding,
)
from kdepjax._inputs.options import is_concrete, to_host
from kdepjax._inputs.repeated_rows import warn_of_repeated_rows
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.sampling import NO_KEYWORDS, Keywords, Sampling, check_weights
from kdepjax._inputs.variable import (
    Data,
    Variable,
    describe_shapes,
    on_their_device,
    read_variable,
    to_sample,
    working_dtype,
)
from kdepjax._numerics.arithmetic import nan_unless
from kdepjax._numerics.devices import replicated

Names = tuple[Any, ...] | None

DESIGNS_REMEDY = (
    "For rows in time order pass series=True, and for repeated measures or batches pass their labels as clusters=."
)
_OTHER_REMEDY = (
    "The default tests take series=True and clusters=. Here, keep only rows that lie far enough apart, or test one row "
    "per subject or period, such as its mean."
)


@dataclass(frozen=True)
class Reading:
    """One entry per argument. Column names stay out of the samples, where each new name would recompile."""

    samples: list[Sample]
    variables: list[Variable]  # as they were before rounding
    masks: list[Any]
    n_dropped: tuple[int, ...]  # by "omit": one count for paired rows, or one for each sample
    is_paired: bool
    sampling: Sampling
    strata: Series | None = None  # of all rows, if the host can read them
    z_was_filled: bool = False

    @property
    def column_names(self) -> list[Names]:
        return [variable.column_names for variable in self.variables]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.samples, self.column_names, self.masks))

    def check_rows(
        self, *, are_series: bool = False, takes_designs: bool = False, residuals: np.ndarray | None = None
    ) -> None:
        """Warns if a test cannot take these rows as independent.

        A conditional test that has its own `residuals` of x's and y's columns, of shape (k, n), passes them.
        """
        variables = [variable for variable in self.variables if variable.width]
        if not all(variable.is_concrete for variable in variables):
            return
        for variable in variables:
            warn_of_row_numbers(variable)
        if self.sampling.paired or not self.is_paired:
            warn_of_unequal_rounding(variables)
        if self.sampling.paired:
            sides = [Series.of_differences(*variables), Series.membership(list(map(len, variables)))]
        elif self.is_paired:
            sides = [Series.of(variable) for variable in variables]
        else:
            sides = [Series.of(*variables), Series.membership(list(map(len, variables)))]
        given = sides.pop() if variables[-1].name == "z" else None
        if self.sampling.series:
            warn_of_wandering(sides, self.is_paired, residuals)
        if are_series or self.sampling.series or self.sampling.clusters:
            return
        # Half precision ties rows on a grid of uneven steps, which would pass for copies.
        if not (self.sampling.paired or any(variable.half_precision for variable in variables)):
            warn_of_repeated_rows([*sides, given] if given else sides, self.is_paired)
        warn_of_autocorrelation(sides, _remedy_for(takes_designs, self.sampling), given, self.strata, residuals)


def _remedy_for(takes_designs: bool, sampling: Sampling) -> str:
    if sampling.paired:
        return "Drop paired=True, and give each subject or long period one label in clusters=, in both samples."
    return DESIGNS_REMEDY if takes_designs else _OTHER_REMEDY


def read_paired(
    data: Mapping[str, Data],
    *,
    minimum: int,
    nan_policy: NanPolicy = "raise",
    mask: Any = None,
    may_be_empty: Collection[str] = (),
    keywords: Keywords = NO_KEYWORDS,
) -> Reading:
    """Variables observed on the same rows. Those in `may_be_empty` need no column."""
    keywords.given()
    variables = [read_variable(name, value) for name, value in {**data, **keywords.by_row()}.items()]
    shapes, n = describe_shapes(variables), len(variables[0])
    check_nan_policy(nan_policy, variables)
    z_was_filled = nan_policy == "indicator" and any(v.name == "z" and v.width and v.gaps().any() for v in variables)
    if nan_policy == "indicator":
        variables = [gaps_as_values([variable])[0] for variable in variables]
    variables, mask = _usable_rows(variables, "mask", mask, nan_policy, may_be_empty)
    _check_enough_rows(variables[0], mask, minimum, shapes)
    if minimum > 1:
        for variable in variables[: len(data)]:
            warn_if_transposed(variable)
            warn_of_lone_classes([variable])
    masks, n_dropped = [mask] * len(data), (n - len(variables[0]),)
    by_row = [[variable] for variable in variables[len(data) :]]
    reading = _finish(variables[: len(data)], keywords, by_row, masks, n_dropped, minimum, is_paired=True)
    return replace(reading, z_was_filled=z_was_filled)


def numbered(variables: Sequence[Data]) -> dict[str, Data]:
    """Names for the arguments of a function of two or more variables."""
    if len(variables) < 2:
        raise TypeError(f"two or more variables are needed, as separate arguments; got {len(variables)}")
    return {f"variables[{index}]": variable for index, variable in enumerate(variables)}


def complete_rows(data: Mapping[str, Data]) -> np.ndarray:
    """The numbers of the rows that nan_policy="omit" keeps."""
    return np.flatnonzero(~np.hstack([read_variable(name, value).gaps() for name, value in data.items()]).any(axis=1))


def read_conditional(
    x: Data,
    y: Data,
    z: Data,
    *,
    minimum: int,
    nan_policy: NanPolicy,
    keywords: Keywords = NO_KEYWORDS,
    mask: Any = None,
) -> Reading:
    """x, y and z, where no z reads as a constant one."""
    data = {"x": x, "y": y} | ({} if z is None else {"z": z})
    reading = read_paired(
        data, minimum=minimum, nan_policy=nan_policy, mask=mask, may_be_empty={"z"}, keywords=keywords
    )
    if z is not None:
        return reading
    n, dtype = len(reading.samples[0]), reading.samples[0].dtype
    samples = [*reading.samples, Sample.of(np.zeros(n, dtype))]
    return replace(reading, samples=samples, variables=[*reading.variables, Variable("z", (n, 0), [])])


def read_unpaired(
    data: Mapping[str, Data],
    *,
    minimum: int,
    nan_policy: NanPolicy = "raise",
    masks: Sequence[Any] | None = None,
    keywords: Keywords = NO_KEYWORDS,
    same_columns: bool = True,
) -> Reading:
    """Samples of one variable. If they are `paired`, a gap in one row leaves out its pair."""
    samples = [read_variable(name, value) for name, value in data.items()]
    shapes, sets = describe_shapes(samples), [comparable(samples)] if same_columns else [[own] for own in samples]
    keywords.given()
    by_row = [_for_each(samples, name, value) for name, value in keywords.by_row().items()]
    check_nan_policy(nan_policy, [*samples, *itertools.chain(*by_row)])
    if nan_policy == "indicator":
        sets, by_row = list(map(with_indicators, sets)), list(map(gaps_as_values, by_row))
    if keywords.paired:
        if len(samples) != 2:
            raise ValueError(f"paired=True compares two samples, got {len(samples)}: pass the units as strata= instead")
        both = dict(zip(data, sets[0], strict=True))
        return read_paired(both, minimum=minimum, nan_policy=nan_policy, keywords=keywords)
    usable, usable_masks = [], []
    for at, sample in enumerate(itertools.chain(*sets)):
        mask = masks[at] if masks else None
        variables, mask = _usable_rows([sample, *(own[at] for own in by_row)], f"mask_{sample.name}", mask, nan_policy)
        _check_enough_rows(variables[0], mask, minimum, shapes)
        usable.append(variables)
        usable_masks.append(mask)
    variables, *by_row = map(list, zip(*usable, strict=True))
    n_dropped = [len(sample) - len(left) for sample, left in zip(samples, variables, strict=True)]
    if minimum > 1 and same_columns:
        warn_if_transposed(max(variables, key=len))
        warn_of_lone_classes(variables)
    return _finish(variables, keywords, by_row, usable_masks, tuple(n_dropped), minimum, is_paired=False)


def read_for_test(
    data: Mapping[str, Data], keywords: Keywords, *, is_paired: bool, minimum: int, nan_policy: NanPolicy
) -> Reading:
    """Paired variables, or else samples of one."""
    reader: Any = read_paired if is_paired else read_unpaired
    reading = reader(data, minimum=minimum, nan_policy=nan_policy, keywords=keywords)
    if strata := reading.sampling.strata:
        sizes = list(map(len, reading.samples))
        sides = reading.samples if is_paired else [Sample.of(np.repeat(np.arange(len(sizes)), sizes))]
        warn_if_nothing_moves(strata.numbers, dict(zip("xy" if is_paired else ["the sample"], sides, strict=True)))
    return reading


def _for_each(samples: list[Variable], name: str, values: Data) -> list[Variable]:
    """Labels or weights for each sample's rows. They come as one array for each, or stacked."""
    if isinstance(values, tuple | list) and len(values) == len(samples):
        if name == "weights":
            values = [np.ones(len(s), np.int8) if own is None else own for s, own in zip(samples, values, strict=True)]
        each = [read_variable(name, own) for own in values]
        named = [replace(own, name=f"the {name} of {sample.name}") for own, sample in zip(each, samples, strict=True)]
        return each if name == "weights" else [replace(own, name=name) for own in comparable(named)]
    stacked, sizes = read_variable(name, values), list(map(len, samples))
    if len(stacked) != sum(sizes):
        raise ValueError(
            f"{name} must be a tuple with an array for each sample, or one array for the rows of all samples in turn; "
            f"but {describe_shapes([*samples, stacked])}"
        )
    return [stacked.rows(np.repeat(np.arange(len(sizes)), sizes) == at) for at in range(len(sizes))]


def read_points(name: str, data: Data, like: Sample, column_names: Names) -> Sample:
    """New rows with the columns of a sample that was read before."""
    variable, known = read_variable(name, data), replace(read_variable("the sample", like), column_names=column_names)
    marks = [own for own in column_names or () if isinstance(own, GapsOf)]
    if marks and variable.checked is None:
        check_nan_policy("indicator", [variable])
        width = like.width - len(marks)
        bare = read_variable("the sample", to_host(like).columns(range(width)))
        bare = replace(bare, column_names=column_names and column_names[:width])
        variable = replace(filled(match_columns(variable, bare), marks), column_names=column_names)
    variable = comparable([known, variable])[1]
    (variable,), _ = _usable_rows([variable], "mask", None, "raise")
    _check_enough_rows(variable, None, 1, describe_shapes([variable]))
    return on_their_device(to_sample(variable, working_dtype([variable, known])), [variable])


def _finish(
    variables: list[Variable],
    keywords: Keywords,
    by_row: list[list[Variable]],
    masks: list[Any],
    n_dropped: tuple[int, ...],
    minimum: int,
    is_paired: bool,
) -> Reading:
    """`by_row` has each keyword's values, for each sample or for the paired rows. They have no say in the dtype."""
    warn_of_losses([own.name for own in variables], [len(own) for own in variables[: len(n_dropped)]], n_dropped)
    dtype = working_dtype(variables)
    samples = on_their_device([to_sample(own, dtype) for own in variables], variables)
    for mask in (mask for mask in masks if not is_concrete(mask)):
        # Through the data, so that every function's value and gradient are NaN alike.
        samples = jax.tree.map(partial(nan_unless, jnp.sum(mask) >= minimum), samples)
    each = dict(zip(keywords.by_row(), by_row, strict=True))
    if "weights" in each:
        check_weights(each["weights"], [own.name for own in variables[: len(n_dropped)]], masks)
    strata = Series.of(*each["strata"]) if "strata" in each and all(s.is_concrete for s in each["strata"]) else None
    return Reading(samples, variables, masks, n_dropped, is_paired, Sampling.of(keywords, each, dtype), strata)


def _usable_rows(
    variables: list[Variable], mask_name: str, mask: Any, nan_policy: NanPolicy, may_be_empty: Collection[str] = ()
) -> tuple[list[Variable], Any]:
    if len({len(variable) for variable in variables}) > 1:
        raise ValueError(f"paired data need the same number of rows, but {describe_shapes(variables)}")
    for variable in variables:
        if variable.width == 0 and variable.name not in may_be_empty:
            raise ValueError(f"{variable.name} has no column: its shape is {variable.shape}")
    check_same_row_order([*variables, *([read_variable(mask_name, mask)] if hasattr(mask, "iloc") else [])])
    mask = _read_mask(mask_name, mask, len(variables[0]))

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
