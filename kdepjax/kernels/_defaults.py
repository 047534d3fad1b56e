"""The kernel that a function uses when it is given None."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kdepjax._inputs.reading import Names
from kdepjax._inputs.sample import Sample
from kdepjax.kernels._base import Kernel, fit_kernel
from kdepjax.kernels._discrete import Delta
from kdepjax.kernels._radial import Gaussian


def resolve_kernel(name: str, kernel: Any, samples: Sequence[Sample], column_names: Names) -> Kernel:
    """The user's kernel, checked against the samples; for None, Gaussian on numbers times Delta on labels."""
    if not isinstance(kernel, Kernel):
        kernel = getattr(kernel, "kernels", kernel)  # what a selection chose
    if isinstance(kernel, Kernel):
        return kernel._checked(samples, column_names)
    if kernel is not None:
        raise TypeError(f"{name} must be a kernel such as kd.kernels.Gaussian(), or None; got {kernel!r}")
    numbers, labels = samples[0].number_columns, samples[0].label_columns
    if numbers and labels:
        return Gaussian().on(numbers) * Delta().on(labels)
    return Gaussian() if numbers else Delta()


def is_list(option: Any) -> bool:
    return type(option) in (list, tuple) or (isinstance(option, np.ndarray) and option.ndim == 1)


def resolve_kernels(name: str, kernels: Any, samples: Sequence[Sample], column_names: Names) -> Any:
    """`resolve_kernel` for one kernel, or a tuple of them for a list."""
    if not is_list(kernels):
        return resolve_kernel(name, kernels, samples, column_names)
    if len(kernels) == 0:
        raise ValueError(f"{name} is an empty list")
    return tuple(resolve_kernel(name, kernel, samples, column_names) for kernel in kernels)


def fit_kernels(kernels: Any, sample: Sample) -> tuple[Any, list[Kernel]]:
    """Fits what `resolve_kernels` gave. Returns it in that form, and as a list."""
    fitted = [fit_kernel(kernel, sample) for kernel in (kernels if is_list(kernels) else [kernels])]
    return tuple(fitted) if is_list(kernels) else fitted[0], fitted
