import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import kdepjax as kd
from tests import dense
from tests.dense import near


@given(arrays(np.int8, st.sampled_from([(7, 2), (8, 2)]), elements=st.integers(-3, 3)), st.integers(-25, 25))
def test_the_median_is_numpys_at_any_scale(x, power):
    scaled = x * 10.0**power
    assert kd.kernels.median_bandwidth(scaled) == near(dense.median(scaled), rel=1e-5)


def test_the_median_is_exact_at_1000_rows(rng, float64):
    x = rng.normal(size=(1000, 2))
    assert kd.kernels.median_bandwidth(x) == near(dense.median(x), rel=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng, n: np.sort(rng.uniform(size=n)),
        lambda rng, n: rng.lognormal(sigma=3, size=n),
        lambda rng, n: np.sort(rng.exponential(size=n) * (rng.uniform(size=n) < 0.02)),
        lambda rng, n: np.arange(n) % 4 * 10 + rng.normal(size=n),
    ],
    ids=["sorted", "skewed", "tied", "periodic"],
)
def test_the_median_of_many_rows_is_within_five_percent(make, rng):
    x = make(rng, 4000)
    assert kd.kernels.median_bandwidth(x) == near(dense.median(x), rel=0.05)


def test_per_column_ignores_units_outliers_and_constant_columns(rng):
    x = np.column_stack([rng.normal(size=50), rng.uniform(size=50) < 0.1, np.ones(50)])
    x[0, 0] = 1e12
    kernel = kd.kernels.Gaussian("per_column")
    np.testing.assert_allclose(kernel(x * [-1e-6, 1e6, 3] + [0, 5, 1]), kernel(x), atol=1e-5)
    assert 0.1 < kernel.fit(x).bandwidth[0] < 10
