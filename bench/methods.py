"""Time series, the classifier test, mutual information and dHSIC."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from hyppo.d_variate import dHsic
from jax import Array, random
from sklearn.datasets import load_digits
from sklearn.feature_selection import mutual_info_regression

import kdepjax as kd
from bench.measure import (
    SPEED_HEADER,
    Table,
    against,
    at_least,
    memory,
    normal_pair,
    rate,
    scaled,
    side_by_side,
    speedup,
    time_and_peak,
    warm,
)


def series() -> Table:
    yield ["coefficient", "n", "shift", "wild", "permutation", "target for shift"]
    tests = [partial(kd.hsic_test, null=null, n_resamples=199) for null in ("shift", "wild", "permutation")]
    for coefficient, n in ((0.5, 200), (0.9, 200), (0.97, 200), (0.9, 1000)):
        rates = [rate(test, kd.datasets.ar_pair, n=n, coefficient=coefficient) for test in tests]
        target = against("0.07 at most", rates[0] <= 0.07) if coefficient == 0.9 else ""
        yield [str(coefficient), f"{n:,}", *(f"{value:.3f}" for value in rates), target]


def classifier() -> Table:
    yield ["case", "result", "target"]
    images, digits = load_digits(return_X_y=True)

    def halves(key: Array, same_image: float) -> tuple[Array, Array]:
        top, bottom = (random.choice(own, jnp.asarray(images), (300,), replace=False) for own in random.split(key))
        return top[:, :32], jnp.where(same_image, top, bottom)[:, 32:]

    level = rate(partial(kd.classifier_test, steps=50), halves, same_image=0.0)
    yield ["level: halves of different digits, 50 steps", f"{level:.3f}", against("0.05 ± 0.014", level <= 0.064)]
    power = rate(kd.classifier_test, halves, n_runs=200, same_image=1.0)
    yield ["power: top and bottom halves of 300 digits, 200 runs", f"{power:.3f}", at_least(power, 0.9)]
    result = kd.classifier_test(images, kd.labels(digits), key=0)
    rows = np.asarray(result.ranked_rows)
    accuracy = np.mean(result.predict(images[rows], np.arange(10)) == digits[rows])
    yield ["held-out accuracy on all 1,797 digits", f"{accuracy:.3f}", at_least(accuracy, 0.85)]


def speed() -> Table:
    yield SPEED_HEADER
    for n in (5000, 100_000):
        x, y = normal_pair(n, 1)
        clocks = warm(partial(kd.mutual_information, x, y)), warm(partial(mutual_info_regression, x, y[:, 0]))
        ours, theirs = side_by_side(*clocks)
        yield speedup(f"`mutual_information`, scalars, n = {n:,}", ours, "scikit-learn", theirs, 1)
    usage = time_and_peak("kd.mutual_information(x, y)", "x, y = normal_pair(100_000, 1)")
    yield memory("`mutual_information`, scalars, n = 100,000", *usage)
    variables = np.random.default_rng(0).normal(size=(3, 1000, 1)).astype("float32")
    peer = scaled(lambda count: dHsic().test(*variables, reps=count), 30)
    ours, theirs = side_by_side(warm(lambda: kd.dhsic_test(*variables, key=0)), peer)
    yield speedup("`dhsic_test`, three scalars, n = 1,000", ours, "hyppo `dHsic`", theirs, 50)
