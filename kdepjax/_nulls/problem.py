"""What every null distribution of HSIC is computed from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax import Array

from kdepjax._gram.centred import Centred, Estimator, centre_each
from kdepjax._gram.matrix import Gram
from kdepjax._gram.rotations import KernelPairs
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._numerics.arithmetic import nan_unless


@dataclass(frozen=True)
class Problem:
    """Are the rows behind `xs` independent of those behind `ys`? Each list holds one Gram matrix per kernel."""

    xs: Sequence[Gram]
    ys: Sequence[Gram]
    estimator: Estimator
    pairs: KernelPairs = ((0, 0),)
    groups: Array | None = None
    y_is_design: bool = False  # y marks the sample that each row came from, so a bootstrap keeps it

    @property
    def n(self) -> int:
        return self.xs[0].rows.n

    def within(self, groups: Sequence[Sample]) -> "Problem":
        """The problem with permutations kept within groups, if any are given: one sample of labels per data sample."""
        if not groups:
            return self
        labels = stack_samples(groups)
        xs = [replace(gram, scale=nan_unless(labels.is_finite(), gram.scale)) for gram in self.xs]
        return replace(self, xs=xs, groups=labels.identities())

    def centred(self, prepare: Callable[[Gram], Gram] = Gram.stored) -> tuple[list[Centred], list[Centred]]:
        xs, ys = (centre_each(list(map(prepare, side)), self.estimator) for side in (self.xs, self.ys))
        return xs, ys


class Draws(NamedTuple):
    """A value for each pair of kernels and each arrangement, the observed one first: shape (pairs, 1 + B)."""

    values: Array
    noise: Array  # for each pair, how far rounding may part equal values; NaN if the data is not finite
    to_statistics: Callable[[Array], Array] = lambda values: values
