"""The exact tests beside dcor, hyppo and R's energy, and the level of each null distribution."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial

import dcor
import jax
import numpy as np
from hyppo.independence import Dcorr, Hsic
from scipy.spatial.distance import pdist

import kdepjax as kd
from bench.measure import (
    SPEED_HEADER,
    Clock,
    Table,
    at_most_as_long,
    memory,
    normal_pair,
    once,
    scaled,
    side_by_side,
    speedup,
    time_and_peak,
    warm,
)


def speed() -> Table:
    yield SPEED_HEADER
    yield from _independence()
    yield from _two_samples()
    yield from _large()


def dcor_test(x: np.ndarray, y: np.ndarray) -> Clock:
    return partial(once, lambda: dcor.independence.distance_covariance_test(x, y, num_resamples=999))


def dcor_energy_test(x: np.ndarray, y: np.ndarray) -> Clock:
    return scaled(lambda count: dcor.homogeneity.energy_test(x, y, num_resamples=count), 30)


def _independence() -> Table:
    x, y = normal_pair(2000)
    ours = [warm(partial(test, x, y, key=0)) for test in (kd.hsic_test, kd.dcov_test)]
    hsic, dcov, peer = side_by_side(*ours, dcor_test(x, y))
    yield speedup("`hsic_test`, n = 2,000", hsic, "dcor", peer, 1000)
    yield speedup("`dcov_test`, n = 2,000", dcov, "dcor", peer, 1000)
    for name, time, test in (("hsic_test", hsic, Hsic()), ("dcov_test", dcov, Dcorr())):
        clock = scaled(lambda count, test=test: test.test(x, y, reps=count, auto=False), 10)
        yield speedup(f"`{name}`, n = 2,000", time, f"hyppo `{type(test).__name__}`", clock())
    if r_seconds := _r_energy():
        yield speedup("`dcov_test`, n = 2,000", dcov, "R energy", r_seconds)
    for case, (x, y), target in (
        ("float64", normal_pair(2000, dtype="float64"), None),
        ("d = 512", normal_pair(2000, 512), 150),
    ):
        with jax.enable_x64(x.dtype == np.float64):
            hsic, peer = side_by_side(warm(partial(kd.hsic_test, x, y, key=0)), dcor_test(x, y))
        yield speedup(f"`hsic_test`, {case}", hsic, "dcor", peer, target)


def _r_energy() -> float | None:
    script = """x <- matrix(rnorm(1e4), 2000); y <- matrix(rnorm(1e4), 2000)
    if (requireNamespace("energy")) cat(system.time(energy::dcov.test(x, y, R = 999))[["elapsed"]])"""
    printed = shutil.which("Rscript") and subprocess.run(["Rscript", "-e", script], capture_output=True).stdout
    return float(printed) if printed else None


def _numpy_mmd_test(x: np.ndarray, y: np.ndarray) -> float:
    """All permutations in one matrix product, with the median from 1,000 rows."""
    rng, pooled = np.random.default_rng(0), np.vstack([x, y])
    norms, width = np.sum(pooled**2, axis=1), np.median(pdist(rng.permutation(pooled)[:1000]))
    gram = np.exp((2 * pooled @ pooled.T - norms - norms[:, None]) / np.float32(2 * width**2))
    contrast = np.repeat(np.float32([1 / len(x), -1 / len(y)]), [len(x), len(y)])
    weights = np.vstack([contrast, rng.permuted(np.tile(contrast, (999, 1)), axis=1)])
    values = np.sum(weights @ gram * weights, axis=1)
    return float(np.mean(values >= values[0]))


def _two_samples() -> Table:
    x, y = normal_pair(2000)
    ours, baseline, peer = side_by_side(
        warm(lambda: kd.mmd_test(x, y, key=0)), warm(lambda: _numpy_mmd_test(x, y)), dcor_energy_test(x, y)
    )
    yield speedup("`mmd_test`, 2,000 + 2,000", ours, "dcor", peer, 1000)
    yield speedup("`mmd_test`, 2,000 + 2,000", ours, "one NumPy product", baseline, 4)


def _large() -> Table:
    (small, _), (large, peak) = (
        time_and_peak("kd.hsic_test(x, y, key=0)", f"x, y = normal_pair({n})") for n in (10_000, 50_000)
    )
    yield memory("`hsic_test`, n = 50,000", large, peak)
    yield at_most_as_long("`hsic_test`, n = 50,000", large, "n = 10,000", small, 35)


def nulls() -> Table:
    """How often each null distribution of `hsic_test` rejects independent data."""
    runs, rng = 1000, np.random.default_rng(0)
    problems: dict[str, Callable[[], np.ndarray]] = {
        "normal, n = 20": lambda: rng.normal(size=(2, runs, 20)),
        "normal, n = 60": lambda: rng.normal(size=(2, runs, 60)),
        "normal, n = 50, d = 50": lambda: rng.normal(size=(2, runs, 50, 50)),
        "95% zeros, n = 60": lambda: rng.normal(size=(2, runs, 60)) * (rng.random((2, runs, 60)) < 0.05),
    }
    names = ["permutation", "bootstrap", "gamma", "spectral", "saddlepoint"]
    yield ["x and y", *names]
    for problem, draw in problems.items():
        data, cells = (jax.random.split(jax.random.key(0), runs), *draw()), []
        for null in names:
            test = partial(kd.hsic_test, null=null, n_resamples=199)
            pvalues = jax.lax.map(lambda run, test=test: test(*run[1:], key=run[0]).pvalue, data, batch_size=10)
            cells.append(f"{np.mean(pvalues <= 0.05):.3f} / {np.mean(pvalues <= 0.005):.3f}")
        yield [problem, *cells]
