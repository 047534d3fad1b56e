"""Outcomes beside a model's draws for each, and a proper score of those."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._gram.matrix import Gram
from kdepjax._inputs.cautions import unchecked
from kdepjax._inputs.reading import Reading, read_paired
from kdepjax._inputs.sample import Sample, all_finite, stack_samples
from kdepjax._inputs.types import Data
from kdepjax._inputs.variable import describe_shapes, read_variable
from kdepjax._numerics.arithmetic import nan_unless
from kdepjax._numerics.batching import batched_map
from kdepjax._runtime import core
from kdepjax.kernels import Distance, Kernel
from kdepjax.kernels._base import fit_kernel
from kdepjax.kernels._defaults import resolve_kernel
from kdepjax.kernels._radial import with_changed_rules


def read_forecasts(y: Data, draws: Data, minimum: int, x: Data = None) -> Reading:
    """y, the draws, and then any x."""
    outcomes, made = read_variable("y", y), read_variable("draws", draws)
    is_alike = made.shape[2:] == outcomes.shape[1:] or (outcomes.width == 1 and set(made.shape[2:]) <= {1})
    if len(made.shape) < 2 or len(made) != len(outcomes) or not is_alike:
        wanted = ", ".join(map(str, [len(outcomes), "m", *outcomes.shape[1:]]))
        hint = ". Swap its first two axes" * (made.shape[1:2] == (len(outcomes),) and len(made) != len(outcomes))
        hint += ". For one draw each, pass draws[:, None]" * (made.shape == outcomes.shape)
        raise ValueError(
            f"draws needs the shape ({wanted}), with m for each row, but {describe_shapes([outcomes, made])}{hint}"
        )
    for variable in (variable for variable in (outcomes, made) if variable.label_columns):
        raise TypeError(
            f"{variable.name} holds labels, and forecasts must be numbers: give each class a column of 0 and 1"
        )
    with unchecked():  # many draws for a few rows are not transposed
        return read_paired({"y": outcomes, "draws": made} | ({} if x is None else {"x": x}), minimum=minimum)


def pool_of(outcome: Sample, draws: Sample) -> Sample:
    """From the parts of one row of each: the outcome, and then its draws."""
    width = outcome.width
    rows = [outcome._replace(parts=tuple(part.reshape(-1, width) for part in own.parts)) for own in (outcome, draws)]
    return stack_samples(rows)


def kernel_score(y: Data, draws: Data, *, kernel: Kernel | None = None) -> Array:
    """For each row, k(y, y) − 2 E k(X, y) + E k(X, X′) over its draws X: a proper score, of which lower is better.

    By default that is the energy score E‖X − y‖ − ½ E‖X − X′‖, which for one column is the CRPS. A draw is never
    paired with itself, so the mean score does not depend on the number of draws. A single draw is a point forecast.

    Args:
        y: the outcomes, of shape (n,) or (n, ...).
        draws: m from the model for each row, of shape (n, m) or (n, m, ...). The score is differentiable in them.
        kernel: any other. A bandwidth that is set by a rule comes from y alone.

    Example:
        >>> import kdepjax as kd
        >>> print(kd.kernel_score([0.0, 5.0], [[-1.0, 0.5, 1.0], [-1.0, 0.5, 1.0]]).round(2))
        [0.17 4.17]
    """
    (outcomes, made), names = read_forecasts(y, draws, 1)
    kernel = None if kernel is None else resolve_kernel("kernel", kernel, [outcomes], names[0])
    return _scores(kernel, outcomes, made)


@core
def _scores(kernel: Kernel | None, outcomes: Sample, draws: Sample) -> Array:
    m, is_crps = draws.width // outcomes.width, kernel is None and outcomes.width == 1
    given = Distance() if kernel is None else kernel
    fitted = with_changed_rules(given, fit_kernel(given, outcomes), jax.lax.stop_gradient)

    def of_row(row: Any) -> Array:
        pool = pool_of(*row)
        if is_crps:
            errors = jnp.sort(sum(part[1:, 0] - part[0, 0] for part in pool.parts))
            places = jnp.arange(1 - m, m, 2, dtype=errors.dtype)
            return jnp.mean(jnp.abs(errors)) - jnp.sum(places * errors) / max(m * (m - 1), 1)
        diagonal, sums = Gram.of(fitted, pool).margins()
        among = (sums[1:].sum() - sums[0]) / (m * (m - 1)) if m > 1 else diagonal[1]
        return diagonal[0] - 2 * sums[0] / m + among

    def marked(row: Any) -> Array:
        return nan_unless(all_finite(row), of_row(row))

    return batched_map(marked, (outcomes, draws), item_size=draws.width * (1 if is_crps else m))
