"""What choosing a kernel from data gains."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array

import kdepjax as kd
from bench.measure import POWER_RUNS, Table, against, at_least, rate
from kdepjax import selection
from kdepjax.kernels import Gaussian


def learned_test(x: Array, y: Array, key: Array) -> kd.TestResult:
    def select(x: Array, y: Array) -> selection.Selection:
        return selection.optimize(selection.hsic_power, (Gaussian("per_column"),) * 2, x, y, steps=20)

    def test(kernels: Any, x: Array, y: Array, key: Array) -> kd.TestResult:
        return kd.hsic_test(x, y, kernel_x=kernels[0], kernel_y=kernels[1], key=key, n_resamples=199)

    return selection.split_test(select, test, x, y, key=key, paired=True)


def learned() -> Table:
    yield ["sinusoid with 4 noise columns, n = 1,000", "learned per column", "median kernel", "target"]
    for name, frequency, n_runs in (("power, frequency 2", 2.0, POWER_RUNS // 4), ("level", 0.0, POWER_RUNS)):
        point = {"n": 1000, "frequency": frequency, "noise_columns": 4}
        ours, median = (rate(test, kd.datasets.sinusoid, n_runs, **point) for test in (learned_test, kd.hsic_test))
        target = at_least(ours, 0.8) if frequency else against("0.05 ± 0.022", ours <= 0.072)
        yield [name, f"{ours:.3f}", f"{median:.3f}", target]


def linear_time() -> Table:
    """Type II errors. The last columns check the predicted error of one fixed kernel."""
    yield ["problem", "median", "largest MMD", "power criterion", "`combine`", "fixed kernel", "its prediction"]
    candidates, fixed = list(map(Gaussian, 2.0 ** np.arange(-2, 6))), Gaussian(1.0)
    choices = [
        lambda x, y: Gaussian(),
        partial(selection.search, _linear_mmd2, candidates),
        partial(selection.search, selection.linear_mmd_power, candidates),
        partial(selection.combine, candidates),
        lambda x, y: fixed,
    ]
    for name, sampler, n in (
        ("blobs, ε = 100", partial(kd.datasets.blobs, epsilon=100.0), 10_000),
        ("AM signals, noise 0.05", partial(kd.datasets.am_signals, noise=0.05), 2000),
    ):
        errors = [1 - rate(partial(_choose_then_test, choose), sampler, POWER_RUNS, n=2 * n) for choose in choices]
        predicted = selection.linear_mmd_type2_error(*sampler(1, 100_000), kernel=fixed, n=n)
        yield [f"{name}, n = {n:,}", *(f"{error:.2f}" for error in (*errors, predicted))]


def _linear_mmd2(kernel: Gaussian, x: Array, y: Array) -> Array:
    return kd.mmd2(x, y, kernel=kernel, estimator="linear")


def _choose_then_test(choose: Callable[..., Any], x: Array, y: Array, key: Array) -> kd.TestResult:
    half = len(x) // 2
    return kd.mmd_test(x[half:], y[half:], kernel=choose(x[:half], y[:half]), estimator="linear", key=key)
