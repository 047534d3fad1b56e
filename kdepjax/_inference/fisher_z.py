"""The test of partial correlation."""

import jax
import jax.numpy as jnp
from jax import Array

from kdepjax._inputs.options import Key, as_key
from kdepjax._inputs.reading import NanPolicy, read_conditional
from kdepjax._inputs.sample import Sample
from kdepjax._inputs.scores import standardised
from kdepjax._inputs.variable import Data
from kdepjax._nulls.laws import HalfNormal
from kdepjax._nulls.result import TestResult
from kdepjax._numerics.arithmetic import einsum, epsilon_of, nan_unless, positive_or_one, safe_divide, safe_sqrt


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
    return _compiled_test(*samples)


@jax.jit
def _compiled_test(x: Sample, y: Sample, z: Sample) -> TestResult:
    n, pair, given = len(x), jnp.hstack([_columns(x), _columns(y)]), jax.lax.stop_gradient(_columns(z))
    noise = 64 * epsilon_of(pair)
    directions, sizes, _ = jnp.linalg.svd(jnp.nan_to_num(given), full_matrices=False)
    counts = sizes > noise * sizes[0]  # a constant or repeated column adds no direction
    directions = jnp.where(counts, directions, 0)
    residuals = pair - einsum("nd,dk->nk", directions, einsum("nd,nk->dk", directions, pair))
    spreads = safe_sqrt(jnp.mean(residuals**2, axis=0))
    a, b = jnp.where(spreads > noise, safe_divide(residuals, spreads), 0).T
    # atanh r = ½·log(‖a + b‖²/‖a − b‖²), which keeps its precision as r nears 1.
    agree, differ = (jnp.maximum(jnp.mean(v**2), noise**2) for v in (a + b, a - b))
    statistic = jnp.sqrt(n - 3 - jnp.sum(counts, dtype=pair.dtype)) * jnp.abs(jnp.log(agree / differ)) / 2
    statistic = nan_unless(x.is_finite() & y.is_finite() & z.is_finite(), statistic)
    verdict = HalfNormal(jnp.zeros_like(statistic), jnp.ones_like(statistic)).verdict(statistic, statistic)
    return TestResult(verdict, method="Fisher's z test", null_hypothesis="x and y are uncorrelated given z", n_used=n)


def _columns(sample: Sample) -> Array:
    numbers = sample.centred_numbers()
    return standardised(numbers / positive_or_one(jnp.abs(numbers).max(axis=0)))
