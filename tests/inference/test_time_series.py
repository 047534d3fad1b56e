from functools import partial

import jax
import numpy as np
import pytest

import kdepjax as kd
from tests import dense
from tests.dense import near


def test_the_shift_null_holds_the_rotations_beyond_the_memory(rng):
    x, y = map(np.asarray, kd.datasets.ar_pair(0, 400))
    result, k, m = kd.hsic_test(x, y, null="shift"), dense.centred(dense.gaussian(x)), dense.gaussian(y)
    rotations = np.array([np.mean(k * np.roll(m, (-s, -s), (0, 1))) for s in range(400)])
    np.testing.assert_allclose(result.null_distribution, rotations[3:-2], rtol=1e-3)
    assert result.pvalue == near((1 + np.sum(rotations[3:-2] >= rotations[0])) / 396)
    assert result.critical_value(0.05) == near(np.sort(rotations[3:-2])[-19], rel=1e-3)
    assert kd.hsic_test(x, rng.normal(size=400), null="shift").n_resamples == 399
    assert jax.jit(partial(kd.hsic_test, null="shift"))(x, y).pvalue == result.pvalue


@pytest.mark.slow
@pytest.mark.parametrize(("null", "coefficient", "most"), [("shift", 0.9, 0.06), ("wild", 0.5, 0.08)])
def test_level_and_power_on_autocorrelated_series(null, coefficient, most):
    """Both are approximate, and the wild null is known to be liberal."""
    test = partial(kd.dcov_test, null=null, n_resamples=99, estimator="unbiased")
    grid = {"n": [200], "coefficient": [coefficient], "coupling": [0.0, 0.8]}
    independent, coupled = kd.simulate(test, kd.datasets.ar_pair, key=0, n_runs=800, grid=grid).pvalues[0, 0]
    dense.assert_level(independent, most=most)
    dense.assert_power(coupled, 0.95)


def test_the_wild_null_reports_the_measure(rng):
    x, y = rng.normal(size=(2, 50))
    assert kd.hsic_test(x, y, null="wild", key=0).statistic == near(kd.hsic(x, y), rel=1e-4)
    assert kd.hsic_test(x, 0 * y, null="wild", key=0).pvalue == 1


def test_two_samples_have_no_time_series_null():
    with pytest.raises(ValueError, match="null must be one of"):
        kd.mmd_test(range(9), range(9), null="shift")


@pytest.mark.slow
def test_the_wild_null_holds_its_level_on_rare_events():
    test = partial(kd.hsic_test, null="wild", n_resamples=99)
    study = kd.simulate(test, lambda key: tuple(jax.random.bernoulli(key, 0.05, (2, 200))), key=0, n_runs=800)
    dense.assert_level(study.pvalues, alpha=0.3, least=0.04)  # it is very conservative here
    assert np.mean(study.pvalues <= 0.05) <= 0.05
