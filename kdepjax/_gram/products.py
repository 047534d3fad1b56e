"""The entrywise product of several Gram matrices, behind dHSIC.

Each matrix is held as its mean a plus deviations δ. In Π(a + δ), the constant cancels in dHSIC and the terms linear in
δ have mean 0, so neither is ever formed: in float32 they would drown the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.matrix import Rows
from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import nan_unless, sum_by_layers
from kdepjax._numerics.diagonals import Diagonals, sum_over_diagonals
from kdepjax._numerics.pairs import Entries, Matched
from kdepjax.kernels._base import Kernel


@dataclass(frozen=True)
class Factor:
    """One variable's Gram matrix, over a size that keeps products in range."""

    mean: Array
    entries: Entries  # δ
    diagonal: Array  # δ's
    row_means: Array  # δ's
    size: Array

    @classmethod
    def of(cls, kernel: Kernel, sample: Sample) -> "Factor":
        entries, n = kernel._entries(sample, for_centring=False), len(sample)
        diagonal, varies = entries(Matched()), (~sample.is_constant()).astype(sample.dtype)
        row_means = (Rows(n).off_diagonal_row_sums(entries)[0] + diagonal) / n
        size = nan_unless(sample.is_finite(), jnp.where(jnp.any(diagonal != 0), jnp.abs(diagonal).mean(), 1))
        mean, scale = row_means.mean(), varies / size
        deviations = (diagonal - mean) * scale, (row_means - mean) * scale
        return cls(mean / size, lambda pairs: (entries(pairs) - mean) * scale, *deviations, size)

    def take(self, order: Array) -> "Factor":
        return replace(
            self,
            entries=lambda pairs: self.entries(pairs.through(order)),
            diagonal=self.diagonal[order],
            row_means=self.row_means[order],
        )


def expand(means: Any, deviations: Any) -> tuple[Array, Array]:
    """The terms of Π(mean + deviation) that are linear in the deviations, and those of higher order."""
    constant, linear, higher = means[0], deviations[0], jnp.zeros_like(deviations[0])
    for mean, deviation in zip(means[1:], deviations[1:], strict=True):
        higher = higher * (mean + deviation) + linear * deviation
        linear, constant = linear * mean + constant * deviation, constant * mean
    return linear, higher


def constant_part(factors: Sequence[Factor]) -> Array:
    """What the diagonals' means add to dHSIC, which is its null mean. Under narrow kernels it dwarfs the rest."""
    return _higher(factors, [factor.diagonal.mean() for factor in factors]) / len(factors[0].diagonal)


def varying_parts(factors: Sequence[Factor], shifts: Array | None = None) -> Array:
    """dHSIC less its constant part. With `shifts`, (count, d − 1), for each rotation of the later variables' rows."""
    n = len(factors[0].diagonal)

    def totals(arrays: list[Array], adjust: Callable[[Array], Array] = lambda terms: terms) -> Array:
        if shifts is None:
            return sum_by_layers(adjust(_higher(factors, arrays)))
        first, *rest = arrays
        twice = jax.lax.optimization_barrier([jnp.concatenate([array, array], axis=-1) for array in rest])

        def total(by: Array) -> Array:
            rotated = [jax.lax.dynamic_slice_in_dim(array, by[at], n, axis=-1) for at, array in enumerate(twice)]
            return sum_by_layers(adjust(_higher(factors, [first, *rotated])))

        return jax.lax.map(total, shifts)

    def of_diagonals(pairs: Diagonals) -> Array:
        return totals([factor.entries(pairs) for factor in factors], pairs.counted_once)

    off_diagonal = 2 * sum_over_diagonals(of_diagonals, n, 4 * len(factors))
    diagonal = totals([factor.diagonal for factor in factors], lambda terms: terms - n * constant_part(factors))
    return ((off_diagonal + diagonal) / n - 2 * totals([factor.row_means for factor in factors])) / n


def _higher(factors: Sequence[Factor], deviations: list[Array]) -> Array:
    return expand([factor.mean for factor in factors], deviations)[1]
