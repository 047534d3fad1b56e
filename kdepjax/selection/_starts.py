"""Where to start learning one bandwidth per column.

With all columns at their median scale, noise columns hide a fine pattern, and the gradient leads to chance structure.
A kernel that looks at few columns sees the pattern at once.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax.kernels._defaults import is_list

_MOST_GROUPS = 12  # beyond this many columns, each start looks at several
_NARROWINGS = (1.0, 0.25)
_WIDENING = 2.0


def leaves_start_open(kernels: Any) -> tuple[bool, ...]:
    """For each side, whether its kernel has the bandwidth "per_column", not numbers that the user chose."""
    return tuple(getattr(k, "_rule", None) == "per_column" for k in (kernels if is_list(kernels) else [kernels]))


def best_start(score: Callable[[Any], Array], fitted: Any, is_open: tuple[bool, ...]) -> Any:
    """The best of the fitted kernels and of those that are narrow on one column of each open side."""
    if not any(is_open):
        return fitted
    sides = list(fitted) if is_list(fitted) else [fitted]
    widths = [len(kernel.log_bandwidth) for kernel, free in zip(sides, is_open, strict=True) if free]
    changes = [[np.zeros(width) for width in widths]]
    for narrowing in _NARROWINGS:
        changes += map(list, itertools.product(*(_focused(width, narrowing) for width in widths)))
    tables = [jnp.asarray(np.stack(side)) for side in zip(*changes, strict=True)]

    def candidate(index: Array) -> Any:
        rows = iter(tables)
        moved = tuple(
            k._replace(log_bandwidth=k.log_bandwidth + next(rows)[index].astype(k.log_bandwidth.dtype)) if free else k
            for k, free in zip(sides, is_open, strict=True)
        )
        return moved if is_list(fitted) else moved[0]

    values = jax.lax.map(lambda index: score(candidate(index)), jnp.arange(len(changes)))
    return candidate(jnp.argmax(jnp.where(jnp.isfinite(values), values, -jnp.inf)))


def _focused(width: int, narrowing: float) -> np.ndarray:
    """Changes to the log bandwidths, one row per group of columns. Median distances grow as the root of the width."""
    n_groups = min(width, _MOST_GROUPS)
    in_group = np.arange(width) % n_groups == np.arange(n_groups)[:, None]
    return np.where(in_group, math.log(narrowing / math.sqrt(n_groups)), math.log(_WIDENING))
