"""Level, power and time of the tests that choose their own kernels."""

from functools import partial

import dcor
import jax.numpy as jnp
import numpy as np
from jax import Array, random
from jax.scipy.stats import norm

import kdepjax as kd
from bench.measure import (
    POWER_RUNS,
    SPEED_HEADER,
    Table,
    at_least,
    normal_pair,
    once,
    rate,
    relative_time,
    side_by_side,
    speedup,
    warm,
)

KINDS = ["normal", "Cauchy", "binary", "95% zeros", "sorted"]


def speed() -> Table:
    yield SPEED_HEADER
    for default, single, (x, y), size in (
        (kd.independence_test, kd.hsic_test, normal_pair(2000), "n = 2,000"),
        (kd.two_sample_test, kd.mmd_test, normal_pair(2000), "2,000 + 2,000"),
    ):
        ours, theirs = side_by_side(*(warm(partial(test, x, y, key=0)) for test in (default, single)))
        yield relative_time(f"`{default.__name__}`, {size}", ours, f"`{single.__name__}`", theirs, 6)

    prime, smooth = side_by_side(*(warm(partial(kd.hsic_test, *normal_pair(n), key=0)) for n in (2003, 2000)))
    yield relative_time("`hsic_test`, prime n = 2,003", prime, "n = 2,000", smooth, 2.5)

    test, (x, y) = partial(kd.hsic_test, n_resamples=199), normal_pair(200)

    def sampler(key: Array) -> Array:
        return random.normal(key, (2, 200, 5))

    def loop() -> float:
        return 20 * once(
            lambda: [dcor.independence.distance_covariance_test(x, y, num_resamples=199) for _ in range(50)]
        )

    ours, theirs = side_by_side(warm(lambda: kd.simulate(test, sampler, key=0, n_runs=1000)), loop)
    yield speedup("`simulate`: 1,000 `hsic_test` runs, n = 200, 199 resamples", ours, "dcor in a loop", theirs, 50)


def _independent(key: Array, n: int, kind: float, paired: bool) -> Array:
    """Every kind from one compiled sampler. Sorted pairs are in the order of x; sorted samples each in their own."""
    normal, other = random.normal(key, (2, 2, n))
    in_order = normal[:, jnp.argsort(normal[0])] if paired else jnp.sort(normal)
    return jnp.stack([normal, normal / other, normal > 0, normal * (other > 1.645), in_order])[jnp.int32(kind)]


def level() -> Table:
    yield ["test", "n", *KINDS]
    for test in (kd.independence_test, kd.two_sample_test):
        sampler, run = partial(_independent, paired=test is kd.independence_test), partial(test, n_resamples=199)
        for n in (20, 100, 300):
            rates = (rate(run, sampler, n=n, kind=float(kind)) for kind in range(len(KINDS)))
            yield [f"`{test.__name__}`", str(n), *(f"{value:.3f}" for value in rates)]


def coarse(key: Array, problem: float, n: int = 200) -> tuple[Array, Array]:
    x, e, f = random.normal(key, (3, n))
    t = random.uniform(random.fold_in(key, 1), (n,), maxval=2 * np.pi)
    pairs = [(x, 0.2 * x + e), (x, e * (1 + 0.6 * abs(x))), (jnp.cos(t) + 0.33 * e, jnp.sin(t) + 0.33 * f)]
    return tuple(jnp.array([*pairs, (x, jnp.sin(6 * x) + 1.6 * e)])[jnp.int32(problem)])


def ten_columns(key: Array, n: int = 200, slope: float = 0.12) -> tuple[Array, Array]:
    x, e = random.normal(key, (2, n, 10))
    return x, slope * x + e


def _moved(key: Array, shift: float, scale: float) -> tuple[Array, Array]:
    x, y = random.normal(key, (2, 100))
    return x, shift + scale * y


def _correlations(x: Array, y: Array, key: Array) -> Array:
    """Of each column with its counterpart, under Bonferroni's rule."""
    n, columns = len(x), [own.reshape(len(own), -1).T for own in (x, y)]
    r = jnp.diag(jnp.corrcoef(*columns), len(columns[0]))
    return jnp.minimum(1, 2 * len(r) * norm.sf((n - 3) ** 0.5 * jnp.arctanh(abs(r).max())))


def _t_tests(x: Array, y: Array, key: Array) -> Array:
    t = abs(x.mean(axis=0) - y.mean(axis=0)) / jnp.sqrt(x.var(axis=0, ddof=1) / len(x) + y.var(axis=0, ddof=1) / len(y))
    return jnp.minimum(1, 2 * t.size * norm.sf(t.max()))


def power() -> Table:
    yield ["problem", "default test", "median kernel", "distance kernel", "correlation or t test", "target"]
    independence = kd.independence_test, kd.hsic_test, kd.dcov_test, _correlations
    for frequency, target in ((2.0, 0.95), (3.0, 0.78), (4.0, 0.5)):
        rates = [rate(test, kd.datasets.sinusoid, POWER_RUNS, n=200, frequency=frequency) for test in independence]
        yield _row(f"sinusoid, frequency {frequency:g}", rates, target)
    problems = [(coarse, {"problem": float(index)}) for index in range(4)] + [(ten_columns, {})]
    for name, (sampler, point) in zip(("linear", "scale", "circle", "wave", "10 columns"), problems, strict=True):
        rates = [rate(test, sampler, POWER_RUNS, **point) for test in independence]
        yield _row(name, rates, max(max(rates[1:3]) - 0.1, 0))

    two_samples = kd.two_sample_test, kd.mmd_test, kd.energy_test, _t_tests
    for sigma, target in ((0.7, 0.51), (1.4, 0.25), (1.6, 0.68)):
        rates = [rate(test, kd.datasets.mixture, POWER_RUNS, n=500, sigma=sigma) for test in two_samples]
        yield _row(f"mixture, σ = {sigma}", rates, target)
    for name, shift, scale in (("shifted mean", 0.4, 1.0), ("wider spread", 0.0, 1.4)):
        yield _row(name, [rate(test, _moved, POWER_RUNS, shift=shift, scale=scale) for test in two_samples], None)


def _row(name: str, rates: list[float], target: float | None) -> list[str]:
    return [name, *(f"{value:.2f}" for value in rates), "" if target is None else at_least(rates[0], target)]
