"""Missing values: refused, left out, or read as values of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from kdepjax._inputs.columns import Columns, label_code
from kdepjax._inputs.options import caution, check_choice
from kdepjax._inputs.variable import Variable

NanPolicy = Literal["raise", "omit", "indicator"]

GAP_CODE = label_code("\0 a gap")
_UNEQUAL_LOSS = 0.1  # a smaller difference between the shares that two samples lose hardly biases a comparison
_STANDARD_ERRORS = 3.5


@dataclass(frozen=True)
class GapsOf:
    """The name of a label column that marks another's gaps. It keeps what is needed to read later rows alike."""

    column: int
    name: Any
    filler: Any

    def __repr__(self) -> str:
        return f"gaps of {self.name}"


def check_nan_policy(nan_policy: NanPolicy, variables: Sequence[Variable]) -> None:
    check_choice("nan_policy", nan_policy, ("raise", "omit", "indicator"))
    if nan_policy != "raise" and not all(variable.is_concrete for variable in variables):
        raise ValueError(
            f"nan_policy={nan_policy!r} needs concrete values; under jit, vmap or grad leave rows out with mask="
        )


def refuse_gaps(variable: Variable, gaps: np.ndarray) -> None:
    if gaps.any():
        row, column = np.argwhere(gaps)[0]
        raise ValueError(
            f"{variable.name} has a missing, NaN or infinite value at row {row}, {variable.describe_column(column)} "
            f"({gaps.sum()} in all). Measures and tests leave such rows out with nan_policy='omit'"
            + ("." if variable.name == "weights" else ", and read a gap as a value with 'indicator'.")
        )


def with_indicators(samples: Sequence[Variable]) -> list[Variable]:
    """Samples of one variable, where a gap is a class of its own, or a filler and a mark in a further column.

    The filler is the median of the pooled rows. One for each sample would tell the samples apart.
    """
    first = samples[0]
    if not first.width or not (has_gaps := np.any([own.gaps().any(axis=0) for own in samples], axis=0)).any():
        return list(samples)
    columns, names, marks = [own.single_columns() for own in samples], first.column_names or range(first.width), []
    for at in sorted(set(np.flatnonzero(has_gaps).tolist()) - set(first.label_columns)):
        present = np.sort(np.concatenate([own[at].values[~own[at].gaps()] for own in columns]))
        marks.append(GapsOf(at, names[at], present[(len(present) - 1) // 2].item() if len(present) else 0))
    return [filled(own, marks) for own in samples]


def gaps_as_values(samples: Sequence[Variable]) -> list[Variable]:
    """A weight that is missing has no meaning, so it stays a gap."""
    return list(samples) if samples[0].name == "weights" else with_indicators(samples)


def filled(variable: Variable, marks: Sequence[GapsOf]) -> Variable:
    """With the gaps of its labels as a class, and those of some number columns filled and marked."""
    columns, added = [gaps_as_class(own) if own.are_labels else own for own in variable.single_columns()], []
    for mark in marks:
        values, gaps = columns[mark.column].values, columns[mark.column].gaps()
        columns[mark.column] = Columns(np.where(gaps, np.array(mark.filler).astype(values.dtype), values))
        added.append(Columns(gaps.astype(np.int8), are_labels=True))
    if not added:
        return replace(variable, blocks=columns)
    names = (*(variable.column_names or range(variable.width)), *marks)
    return replace(variable, shape=(len(variable), len(names)), blocks=columns + added, column_names=names)


def gaps_as_class(labels: Columns) -> Columns:
    if not (gaps := labels.gaps()).any():
        return labels
    return Columns(np.where(gaps, GAP_CODE, np.where(gaps, 0, labels.values).astype(np.int64)), are_labels=True)


def warn_of_losses(names: Sequence[str], kept: Sequence[int], dropped: Sequence[int]) -> None:
    """Of samples that "omit" thinned unequally, or of paired rows that it took most of."""
    if not any(dropped):
        return
    totals = np.add(kept, dropped)
    shares, overall = dropped / totals, sum(dropped) / totals.sum()
    least, most = int(shares.argmin()), int(shares.argmax())
    error = np.sqrt(overall * (1 - overall) * (1 / totals[least] + 1 / totals[most]))
    if shares[most] - shares[least] > max(_UNEQUAL_LOSS, _STANDARD_ERRORS * error):
        caution(
            f"nan_policy='omit' dropped {shares[most]:.0%} of {names[most]} but {shares[least]:.0%} of {names[least]}, "
            "which is a difference in itself and may bias the rest. nan_policy='indicator' compares the gaps too."
        )
    elif overall > 0.5:
        caution(
            f"nan_policy='omit' dropped {overall:.0%} of the rows, and those left may not be typical. "
            "nan_policy='indicator' keeps them all."
        )
