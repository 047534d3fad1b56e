import jax
import numpy as np
import pytest

import kdepjax as kd
from tests import dense
from tests.dense import near

N = 1100


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_offset_tied_and_masked_data_match_the_dense_formula(estimator, rng):
    x, y = rng.normal(size=(2, N))
    x, y, mask = 1.7e9 + 100 * x, y.round(1), rng.random(N) < 0.9
    a, b = dense.distances(x[mask]), dense.distances(y[mask])
    x[~mask] = np.nan
    assert kd.dcov2(x, y, mask=mask, estimator=estimator) == near(dense.hsic(a, b, estimator), rel=1e-6)
    assert kd.dcor2(x, y, mask=mask, estimator=estimator) == near(dense.cka(a, b, estimator), rel=1e-6)
    assert kd.dcor2(y * 0, y, mask=mask, estimator=estimator) == 0


@pytest.mark.parametrize("measure", [kd.dcov2, kd.dcor2])
@pytest.mark.slow
def test_gradients_match_those_of_the_quadratic_path_also_at_ties(measure, rng, float64):
    x, y = rng.normal(size=(2, N)).cumsum(0).round(2)
    expected = jax.grad(lambda x, y: measure(x[:, None] * np.array([1.0, 0]), y), (0, 1))(x, y)
    np.testing.assert_allclose(jax.grad(measure, (0, 1))(x, y), expected, rtol=1e-6, atol=1e-12)


def test_many_rows_under_vmap_match_a_closed_form(rng):
    """For two coins, dCov² is 4·cov²."""
    x, y = rng.integers(2, size=(2, 2, 200_000)).astype(np.float32)
    x[1, 5] = np.nan
    values = jax.vmap(kd.dcov2)(x, y)
    assert values[0] == near(4 * np.cov(x[0], y[0], bias=True)[0, 1] ** 2, rel=1e-5)
    assert np.isnan(values[1])


def test_the_unbiased_value_ignores_how_far_an_extreme_lies(rng):
    x, e = rng.normal(size=(2, N))
    values = [kd.dcor2(np.append(extreme, x[1:]), x**2 + e, estimator="unbiased") for extreme in (10, 1e12)]
    assert values[1] == near(values[0])
