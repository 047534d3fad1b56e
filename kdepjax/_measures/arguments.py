"""The host's part of every kernel measure and test: data and kernels in, checked samples and kernels out."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._gram.centred import FEWEST_ROWS
from kdepjax._gram.matrix import Gram
from kdepjax._inputs.options import check_choice, is_concrete
from kdepjax._inputs.reading import NanPolicy, Reading, read_paired, read_unpaired
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._numerics.orders import kept_first
from kdepjax.kernels._base import Kernel, fit_kernel
from kdepjax.kernels._defaults import resolve_kernel


def read_with_kernels(
    data: Mapping[str, Data], kernels: Sequence[Any], estimator: str, nan_policy: NanPolicy, mask: Any = None
) -> tuple[list[Kernel], Reading]:
    """Paired variables, each with a kernel of its own."""
    check_choice("estimator", estimator, FEWEST_ROWS)
    reading = read_paired(data, minimum=FEWEST_ROWS[estimator], nan_policy=nan_policy, mask=mask, may_be_empty={"z"})
    return [
        resolve_kernel(f"kernel_{name}", kernel, [_unmasked(sample, reading.masks[0])], names)
        for name, kernel, sample, names in zip(data, kernels, reading.samples, reading.column_names, strict=True)
    ], reading


def read_two_samples(
    x: Data, y: Data, kernel: Any, nan_policy: NanPolicy, masks: Sequence[Any] | None = None
) -> tuple[Kernel, Reading]:
    """Two samples of one variable, with one kernel."""
    reading = read_unpaired({"x": x, "y": y}, minimum=2, nan_policy=nan_policy, masks=masks)
    samples = list(map(_unmasked, reading.samples, reading.masks))
    return resolve_kernel("kernel", kernel, samples, reading.column_names[0]), reading


def drop_masked(samples: Sequence[Sample], mask: Array | None) -> tuple[list[Sample], Array | None]:
    """Moves the rows to use to the front and returns their count. Padding is overwritten, so it may hold anything."""
    if mask is None:
        return list(samples), None
    order = kept_first(mask)
    return [sample[order] for sample in samples], jnp.sum(mask, dtype=jnp.int32)


def fitted_grams(kernels: Sequence[Kernel], samples: Sequence[Sample], mask: Array | None = None) -> list[Gram]:
    samples, count = drop_masked(samples, mask)
    return [Gram.of(fit_kernel(k, s, count), s, count).stored() for k, s in zip(kernels, samples, strict=True)]


def _unmasked(sample: Sample, mask: Any) -> Sample:
    """The rows whose values a kernel may object to."""
    if mask is None or not isinstance(sample.parts[0], np.ndarray):
        return sample
    return sample[mask if is_concrete(mask) else slice(0)]
