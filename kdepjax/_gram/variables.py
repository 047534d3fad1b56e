"""What every regularised method works on: paired variables, their kernels, and a rank."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from kdepjax._gram.factors import Factored, Thin, Whole
from kdepjax._inputs.sample import Sample
from kdepjax._numerics.orders import ROW_STREAMS, nth_key, scrambled
from kdepjax._numerics.pytree import Pytree
from kdepjax._scores.classes import without_repeats
from kdepjax.kernels._base import Kernel, fit_kernel
from kdepjax.kernels._composite import paired_with
from kdepjax.kernels._dot_product import Linear
from kdepjax.kernels._nystrom import Basis, draw_landmarks, gram_between

TARGET_LANDMARKS = 64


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

    def fitted(self, count: Array | None = None) -> "Variables":
        # A repeated column would count twice in the default kernel's distances.
        samples = [*self.samples[:2], without_repeats(self.samples[2])] if self.default_z else self.samples
        return self._replace(
            kernels=[fit_kernel(*pair, count) for pair in zip(self.kernels, samples, strict=True)], samples=samples
        )

    def both_vary(self) -> Array:
        """0 if x or y is constant, and otherwise 1."""
        return (~jnp.any(jnp.stack([sample.is_constant() for sample in self.samples[:2]]))).astype(self.dtype)

    def paired_with_z(self, count: int) -> "Variables":
        """With z joined to x if `count` is 1, and to y too if it is 2."""
        kernels, samples = list(self.kernels), list(self.samples)
        for index in range(count):
            kernels[index], samples[index] = paired_with(kernels[index], samples[index], kernels[2], samples[2])
        return self._replace(kernels=kernels, samples=samples)

    def basis(self, index: int) -> Basis:
        """Each variable draws its own landmarks: shared rows would tie x to y."""
        kernel, rows = self.kernels[index], self.samples[index]
        if type(kernel) is Linear and not rows.label_columns and rows.width <= (self.rank or len(rows)):
            # The axes span its space exactly, whatever the columns' offsets and scales.
            rows = rows._replace(parts=(jnp.eye(self.rank or len(rows), rows.width, dtype=rows.dtype),))
        elif self.rank:
            rows = draw_landmarks(kernel, rows, self.rank, nth_key(self.key, ROW_STREAMS - index))
        return Basis(kernel, rows, may_turn=True)

    def gram(self, index: int) -> Factored:
        sample = self.samples[index]
        if self.rank is None:
            return Whole(gram_between(self.kernels[index], sample, sample))
        return Thin(self.basis(index).features(sample))

    def as_targets(self, index: int) -> Array:
        """A few features of a variable: enough to judge how well a regression predicts it."""
        sample = self.samples[index]
        landmarks = sample[jnp.asarray(scrambled(len(sample))[:TARGET_LANDMARKS])]
        return Basis(self.kernels[index], landmarks).features(sample)
