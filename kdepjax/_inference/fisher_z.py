"""The test of partial correlation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._inputs.options import Key, as_key
from kdepjax._inputs.reading import NanPolicy, read_conditional
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.variable import Data
from kdepjax._nulls.laws import HalfNormal
from kdepjax._nulls.result import TestResult
from kdepjax._numerics.arithmetic import epsilon_of, nan_unless
from kdepjax._runtime import core

_HOST_EPSILON = 2.0**-44  # two float32 parts hold 48 bits


def fisher_z_test(
    x: Data, y: Data, z: Data = None, *, key: Key | None = None, nan_policy: NanPolicy = "raise"
) -> TestResult:
    """Tests whether the partial correlation r of x and y given z is 0, by √(n − rank z − 3)·|atanh r|.

    That is conditional independence only for jointly normal data.

    Args:
        x, y: numbers, of shape (n,).
        z: numbers, of shape (n,) or (n, d).
        key: not used; accepted as by every test.

    Example:
        >>> import kdepjax as kd
        >>> x, y, z = kd.datasets.conditional(0, 200, "index")
        >>> print(kd.fisher_z_test(x, y).pvalue < 1e-9, kd.fisher_z_test(x, y, z).pvalue < 0.01)
        True False
    """
    as_key(key)
    samples = read_conditional(x, y, z, minimum=4, nan_policy=nan_policy).samples
    for name, sample in zip("xyz", samples, strict=True):
        if sample.label_columns:
            raise TypeError(f"fisher_z_test needs numbers, but {name} holds labels: use conditional_independence_test")
        if name != "z" and sample.width != 1:
            raise ValueError(f"fisher_z_test needs one column in {name}, got {sample.width}")
    if z is not None and len(samples[2]) < samples[2].width + 4:
        raise ValueError(f"at least {samples[2].width + 4} rows are needed for this z, got {len(samples[2])}")
    if all(isinstance(sample.parts[0], np.ndarray) for sample in samples):
        # In float64: close columns of z, or one outlier, cost more digits than float32 has.
        x, y, z = (np.sum(sample.parts, axis=0, dtype=np.float64) for sample in samples)
        statistic = _statistic(np, np.hstack([x, y]), z, _HOST_EPSILON)
        return _result(statistic.astype(samples[0].dtype), len(x))
    return _traced_test(*samples)


@core
def _traced_test(x: Sample, y: Sample, z: Sample) -> TestResult:
    pair, given = jnp.hstack([x.centred_numbers(), y.centred_numbers()]), jax.lax.stop_gradient(z.centred_numbers())
    with jax.default_matmul_precision("highest"):
        statistic = _statistic(jnp, pair, jnp.nan_to_num(given), epsilon_of(pair))
    return _result(nan_unless(x.is_finite() & y.is_finite() & z.is_finite(), statistic), len(x))


def _statistic(xp: Any, pair: Any, given: Any, epsilon: float) -> Any:
    def unit_columns(columns: Any, least: float = 0.0) -> Any:
        spreads = xp.sqrt(xp.mean(columns**2, axis=0))
        return xp.where(spreads > least, columns / xp.where(spreads > least, spreads, 1), 0)

    def centred(columns: Any) -> Any:
        columns = columns - columns[0]
        return unit_columns(columns - columns.mean(axis=0))

    pair, noise = centred(pair), 16 * epsilon
    directions, sizes, _ = xp.linalg.svd(centred(given), full_matrices=False)
    counts = sizes > noise * sizes[0]  # a constant or repeated column adds no direction
    directions = xp.where(counts, directions, 0)
    a, b = unit_columns(pair - directions @ (directions.T @ pair), noise).T
    # atanh r = ½·log(‖a + b‖²/‖a − b‖²), which keeps its precision as r nears 1.
    agree, differ = (xp.maximum(xp.mean(v**2), noise**2) for v in (a + b, a - b))
    return xp.sqrt(len(pair) - 3 - xp.sum(counts, dtype=pair.dtype)) * xp.abs(xp.log(agree / differ)) / 2


@core(static="n")
def _result(statistic: Array, n: int) -> TestResult:
    verdict = HalfNormal(jnp.zeros_like(statistic), jnp.ones_like(statistic)).verdict(statistic, statistic)
    return TestResult(verdict, method="Fisher's z test", null_hypothesis="x and y are uncorrelated given z", n_used=n)
