"""The best of some candidates, and what every way of choosing shares."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.options import is_concrete
from kdepjax._inputs.reading import NanPolicy, Reading, read_paired, read_unpaired
from kdepjax._inputs.sample import Sample, stack_samples
from kdepjax._inputs.user_function import UserFunction
from kdepjax._inputs.variable import Data
from kdepjax._numerics.pytree import layout_of
from kdepjax._runtime import core
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._defaults import is_list, resolve_kernel

Criterion = Callable[[Any, Any, Any], Array]


class Selection(NamedTuple):
    """The chosen `kernels`, fitted; the criterion's `value` for them; and its `history` over candidates or steps."""

    kernels: Any
    value: Array
    history: Array

    @property
    def diverged(self) -> Array:
        """Whether any candidate or step was not finite. `kernels` is then the best of those that were."""
        return _any_not_finite(self.history)


def search(
    criterion: Criterion, candidates: Iterable[Any], x: Data, y: Data, *, nan_policy: NanPolicy = "raise"
) -> Selection:
    """The candidate with the largest `criterion(kernels, x, y)`. `history` has one value per candidate.

    Args:
        criterion: one of this module's, or any JAX function with the same arguments.
        candidates: kernels for two samples x and y, or pairs of kernels for paired x and y. Under `jit` and `vmap`
            they may differ only in their parameters.

    Example:
        >>> import kdepjax as kd
        >>> x, y = kd.datasets.sinusoid(0, 300, frequency=3)
        >>> candidates = [(kd.kernels.Gaussian(width),) * 2 for width in (0.003, 0.3, 30)]
        >>> kd.selection.search(kd.selection.hsic_power, candidates, x, y).kernels
        (Gaussian(bandwidth=0.3), Gaussian(bandwidth=0.3))
    """
    fitted, samples = read_and_fit(candidates, x, y, nan_policy)
    score = UserFunction("criterion", criterion, samples, (x, y))
    if len({layout_of(kernels) for kernels in fitted}) == 1:
        selection = search_stacked(score, fitted, samples)
    else:
        values = [_score(score, kernels, samples) for kernels in fitted]
        if not all(map(is_concrete, values)):
            raise ValueError("under jit or vmap, candidates must be of one kind and differ only in their parameters")
        history = jax.device_put(np.array(values))
        selection = Selection(fitted[_best(history)], values[_best(history)], history)
    if is_concrete(selection.value) and not np.isfinite(selection.value):
        raise ValueError("the criterion is not finite for any candidate")
    return selection


def read_and_fit(candidates: Iterable[Any], x: Data, y: Data, nan_policy: NanPolicy) -> tuple[list[Any], list[Sample]]:
    """A pair of kernels means that x and y are paired; one kernel, that they are two samples."""
    candidates = list(candidates)
    if {len(kernels) if is_list(kernels) else None for kernels in candidates} not in ({2}, {None}):
        raise ValueError("give one or more kernels for two samples, or one or more pairs of kernels for paired data")
    reader: Callable[..., Reading] = read_paired if is_list(candidates[0]) else read_unpaired
    samples, names, _ = reader({"x": x, "y": y}, minimum=2, nan_policy=nan_policy)

    def checked(kernels: Any) -> Any:
        if not is_list(kernels):
            return resolve_kernel("kernels", kernels, samples, names[0])
        return tuple(resolve_kernel("kernels", kernels[side], [samples[side]], names[side]) for side in (0, 1))

    return [_fit(checked(kernels), samples) for kernels in candidates], samples


@core
def _any_not_finite(history: Array) -> Array:
    return ~jnp.all(jnp.isfinite(history), axis=-1)


@core
def _best(history: Array) -> Array:
    return jnp.argmax(jnp.where(jnp.isfinite(history), history, -jnp.inf))


@core
def _fit(kernels: Any, samples: list[Sample]) -> Any:
    return tuple(map(fit_kernel, kernels, samples)) if is_list(kernels) else fit_kernel(kernels, stack_samples(samples))


@core
def _score(score: UserFunction, kernels: Any, samples: list[Sample]) -> Array:
    return score(kernels, *samples)


@core
def search_stacked(score: UserFunction, candidates: list[Any], samples: list[Sample]) -> Selection:
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *candidates)

    def candidate(index: Array) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], stacked)

    history = jax.lax.map(lambda index: score(candidate(index), *samples), jnp.arange(len(candidates)))
    return Selection(candidate(_best(history)), history[_best(history)], history)
