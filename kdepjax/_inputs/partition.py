"""Rows in classes, such as strata or clusters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.labels import Labels
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.types import Data
from kdepjax._numerics.arithmetic import class_sums
from kdepjax._numerics.host import ahead_of_trace, is_concrete
from kdepjax._numerics.pytree import Pytree
from kdepjax._numerics.sorting import count_below, first_equal
from kdepjax._runtime.dispatch import core


class Partition(Pytree):
    """Rows in classes, which are numbered from 0 by their first row, so that their names do not matter.

    There are `count` classes. Shapes rest on `most`, which is the same number unless the labels are traced.
    """

    def __init__(self, numbers: Any, count: Any, most: int, is_counted: bool) -> None:
        self.numbers, self.count, self.most, self.is_counted = numbers, count, most, is_counted

    @classmethod
    def of(cls, labels: Sample, given: Data = None) -> "Partition":
        """The labels as they were `given` may state their number of classes."""
        numbers, count = ahead_of_trace(_numbered, labels)
        if is_concrete(count):
            return cls(numbers, count, int(count), True)
        parts = given if isinstance(given, tuple | list) else [given]
        stated = [part.n_classes if isinstance(part, Labels) and labels.width == 1 else None for part in parts]
        return cls(numbers, count, min(len(labels), max(classes or len(labels) for classes in stated)), False)

    def of_rows(self, rows: np.ndarray) -> "Partition":
        """Numbered afresh, since a class may have none of these rows."""
        return self if len(rows) == len(self.numbers) else Partition.of(Sample.of(self.numbers[rows, None]))

    def sums(self, values: Array) -> Array:
        """Over the rows of each class, along the first axis."""
        return class_sums(values, self.numbers, self.most)

    def firsts(self) -> Array:
        """The first row of each class."""
        rows = jnp.arange(len(self.numbers), dtype=jnp.int32)
        return count_below(jax.lax.cummax(self.numbers), rows[: self.most]).clip(max=len(rows) - 1)


@core
def _numbered(labels: Sample) -> tuple[Array, Array]:
    first = first_equal(jax.lax.stop_gradient(labels).identities().T)
    seen = jnp.cumsum(first == jnp.arange(len(first)), dtype=jnp.int32)
    return seen[first] - 1, seen[-1]
