"""The level at α = 0.05 of each approximate method, on data where it fails without its correction.

`least` and `most` bound the true level, and `assert_level` adds the sampling error of the runs on both sides. Guards of
the nulls for independent rows stand beside those nulls' other tests.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy.signal import lfilter

import kdepjax as kd
from tests import dense

pytestmark = pytest.mark.slow

RUNS = 800
CLUSTERS = np.repeat(np.arange(24), np.repeat([2, 4, 6, 12], 6))
SITES = np.arange(120) % 20

independence = partial(kd.independence_test, n_resamples=99)
two_samples = partial(kd.two_sample_test, n_resamples=99)
lag_scan = partial(kd.lagged_dependence, lags=range(-3, 4), n_resamples=99)


def pairwise(x, y, *, key, **design):
    return kd.pairwise_dependence(x[:, None], y, key=key, **design)


def series(rng, count=2, n=128, coefficient=0.8):
    noise = rng.normal(size=(count, RUNS, 50 + n))
    return lfilter([(1 - coefficient**2) ** 0.5], [1, -coefficient], noise)[..., 50:]


def in_clusters(rng, count=2):
    return 2 * rng.normal(size=(count, RUNS, 24))[..., CLUSTERS] + rng.normal(size=(count, RUNS, len(CLUSTERS)))


def in_sites(rng):
    return 2 * rng.normal(size=(RUNS, 20))[:, SITES] + rng.normal(size=(2, RUNS, len(SITES)))


def following_z(x, y, z):
    return x + z, y + np.tanh(2 * z), z


def with_weights(test):
    return lambda x, y, weights, key: test(x, y, key=key, weights=weights)


def weighted(x, y, rng):
    return x, y, rng.gamma(2, size=x.shape[:2])


class Guard(NamedTuple):
    test: Callable
    draw: Callable
    least: float = 0.025
    most: float = 0.065


GUARDS = {
    "rotations of a series": Guard(partial(independence, series=True), series),
    "permuted stretches": Guard(partial(two_samples, series=True), series),
    "signs on stretches of unlike series": Guard(
        partial(two_samples, series=True),
        lambda rng: (series(rng, 1, 100, 0.9)[0] > 0.3, series(rng, 1, 200, 0.2)[0] > 0.3),
    ),
    "the conditional test on series": Guard(
        partial(kd.conditional_independence_test, series=True), lambda rng: following_z(*series(rng, 3, 200)), 0.02
    ),
    "the Granger test": Guard(kd.granger_test, series, 0.02),
    "the pairwise table on series": Guard(partial(pairwise, series=True), partial(series, n=200)),
    "the lag scan": Guard(lag_scan, series),
    "the conditional test in clusters": Guard(
        partial(kd.conditional_independence_test, clusters=CLUSTERS),
        lambda rng: following_z(*in_clusters(rng, 3)),
        0.015,
    ),
    "the pairwise table in clusters": Guard(partial(pairwise, clusters=CLUSTERS), in_clusters),
    "the pairwise table in strata": Guard(partial(pairwise, strata=SITES), in_sites),
    "signs on wide weighted rows": Guard(
        with_weights(independence), lambda rng: weighted(*rng.normal(size=(2, RUNS, 60, 12)), rng), 0.015
    ),
}


@pytest.mark.parametrize("name", GUARDS)
def test_the_level_holds(name, rng):
    guard = GUARDS[name]
    pvalues = dense.pvalues_of(guard.test, *(np.float32(runs) for runs in guard.draw(rng)))
    dense.assert_level(pvalues, least=guard.least, most=guard.most)


def test_the_level_of_signs_on_rare_events(rng):
    """The null is very conservative here, so the lower bound stands at a larger α."""
    pvalues = dense.pvalues_of(with_weights(independence), *weighted(*1.0 * (rng.random((2, RUNS, 200)) < 0.07), rng))
    dense.assert_level(pvalues, alpha=0.2, least=0.03)
    assert np.mean(pvalues <= 0.05) <= 0.075
