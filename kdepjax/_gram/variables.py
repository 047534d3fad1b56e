"""The arguments that every regularised method shares: paired variables, their kernels, and a rank."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from kdepjax._gram.arguments import unmasked
from kdepjax._gram.centred import Centred
from kdepjax._gram.factors import Factored, Thin, Whole, checked_rank
from kdepjax._gram.matrix import Gram
from kdepjax._inputs.gaps import NanPolicy
from kdepjax._inputs.options import is_concrete
from kdepjax._inputs.reading import Reading, read_conditional, read_paired
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._numerics.orders import ROW_STREAMS, nth_key, scrambled
from kdepjax._numerics.pytree import Pytree
from kdepjax._runtime import core
from kdepjax._scores.classes import without_repeats
from kdepjax.kernels._base import Kernel, fit_kernel
from kdepjax.kernels._composite import paired_with
from kdepjax.kernels._defaults import resolve_kernel
from kdepjax.kernels._nystrom import Basis, draw_landmarks, gram_between

_TARGET_LANDMARKS = 64


class Variables(Pytree):
    """x, y and perhaps z, in that order."""

    def __init__(
        self, kernels: list[Kernel], samples: list[Sample], rank: int | None, key: Any, default_z: bool
    ) -> None:
        self.kernels, self.samples, self.rank, self.key = kernels, samples, rank, key
        self.default_z = default_z

    def __len__(self) -> int:
        return len(self.samples[0])

    @property
    def dtype(self) -> Any:
        return self.samples[0].dtype

    def with_rank(self, rank: Any, key: Any) -> "Variables":
        rank, key = checked_rank(rank, key, len(self))
        return self._replace(rank=rank, key=key)

    def fitted(self, count: Array | None = None) -> "Variables":
        # A repeated column would count twice in the default kernel's distances.
        samples = [*self.samples[:2], without_repeats(self.samples[2])] if self.default_z else self.samples
        return self._replace(
            kernels=[fit_kernel(*own, count) for own in zip(self.kernels, samples, strict=True)], samples=samples
        )

    def both_vary(self) -> Array:
        """0 if x or y is constant, and otherwise 1."""
        return (~self.samples[0].is_constant() & ~self.samples[1].is_constant()).astype(self.dtype)

    def paired_with_z(self, count: int) -> "Variables":
        """With z joined to x if `count` is 1, and to y too if it is 2."""
        kernels, samples = list(self.kernels), list(self.samples)
        for index in range(count):
            kernels[index], samples[index] = paired_with(kernels[index], samples[index], kernels[2], samples[2])
        return self._replace(kernels=kernels, samples=samples)

    def basis(self, index: int) -> Basis:
        """Each variable draws its own landmarks: shared rows would tie x to y."""
        kernel, rows = self.kernels[index], self.samples[index]
        return Basis(
            kernel,
            draw_landmarks(kernel, rows, self.rank, nth_key(self.key, ROW_STREAMS - index)) if self.rank else rows,
        )

    def gram(self, index: int) -> Factored:
        sample = self.samples[index]
        if self.rank is None:
            return Whole(gram_between(self.kernels[index], sample, sample))
        return Thin(self.basis(index).features(sample))

    def as_targets(self, index: int) -> Array:
        """A few features of a variable: enough to judge how well a regression predicts it."""
        sample = self.samples[index]
        landmarks = sample[jnp.asarray(scrambled(len(sample))[:_TARGET_LANDMARKS])]
        return Basis(self.kernels[index], landmarks).features(sample)


def read_variables(
    data: Mapping[str, tuple[Data, Any]],
    rank: Any,
    key: Any,
    nan_policy: NanPolicy,
    minimum: int = 2,
    centred: str = "xyz",
) -> tuple[Variables, Reading]:
    """Reads `{name: (data, kernel)}`. `centred` names those that will be."""
    variables, reading = read_unranked(data, nan_policy, minimum, centred)
    return variables.with_rank(rank, key), reading


def read_unranked(
    data: Mapping[str, tuple[Data, Any]],
    nan_policy: NanPolicy,
    minimum: int = 2,
    centred: str = "xyz",
    mask: Any = None,
) -> tuple[Variables, Reading]:
    values = {name: value for name, (value, _) in data.items()}
    if "z" in data:
        reading = read_conditional(*values.values(), minimum=minimum, nan_policy=nan_policy, mask=mask)
    else:
        reading = read_paired(values, minimum=minimum, nan_policy=nan_policy, mask=mask)
    samples, names = [unmasked(sample, reading.masks[0]) for sample in reading.samples], reading.column_names
    # With no z to act on, a user's kernel for it need not fit the constant that stands in.
    given = {name: None if name == "z" and value is None else kernel for name, (value, kernel) in data.items()}
    kernels = [resolve_kernel(f"kernel_{name}", given[name], [samples[at]], names[at]) for at, name in enumerate(data)]
    for name, kernel, sample in zip(data, kernels, samples, strict=True):
        if given[name] is not None and name in centred and len(sample):
            _refuse_if_flat(name, kernel, sample)
    return Variables(kernels, reading.samples, None, None, default_z="z" in data and given["z"] is None), reading


def _refuse_if_flat(name: str, kernel: Kernel, sample: Sample) -> None:
    is_flat = _is_flat(kernel, sample[scrambled(len(sample))[:_TARGET_LANDMARKS]])
    if is_concrete(is_flat) and is_flat:
        raise ValueError(
            f"{kernel!r} varies too little over {name} for {sample.dtype} to resolve. "
            f"Centre {name}, take a narrower kernel, or enable jax_enable_x64."
        )


@core
def _is_flat(kernel: Kernel, rows: Sample) -> Array:
    """Whether centring the Gram matrix would leave mostly rounding error."""
    fitted = fit_kernel(kernel, rows)
    gram = Whole(gram_between(fitted, rows, rows))
    true_level = Centred(Gram.of(fitted, rows).stored(), "biased").mean_excess
    return (true_level > 0) & (true_level < 2 * gram.least_epsilon())
