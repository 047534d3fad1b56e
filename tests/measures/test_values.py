import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import kdepjax as kd
from kdepjax.kernels import Distance, Gaussian, Linear
from tests import dense
from tests.dense import near

estimators = pytest.mark.parametrize("estimator", ["biased", "unbiased"])
seeds = st.integers(0, 2**32)


def dependent(rng, n, width=2):
    x = rng.normal(size=(n, width))
    return x, x[:, :1] ** 2 + rng.normal(size=(n, 3))


@estimators
@pytest.mark.parametrize(("n", "width"), [(30, 2), (1101, 20)])
def test_hsic_and_cka(n, width, estimator, rng, float64):
    x, y = dependent(rng, n, width)
    options = {"kernel_x": Gaussian(3), "kernel_y": Gaussian(2), "estimator": estimator}
    k, m = dense.gaussian(x, bandwidth=3), dense.gaussian(y, bandwidth=2)
    assert kd.hsic(x, y, **options) == near(dense.hsic(k, m, estimator), rel=1e-9)
    assert kd.cka(x, y, **options) == near(dense.cka(k, m, estimator), rel=1e-9)


@pytest.mark.parametrize("bandwidth", [0.2, 1e4])
def test_float32_is_accurate_for_narrow_and_wide_kernels(bandwidth, rng):
    x, y = rng.normal(size=(2, 30, 8))
    value = kd.hsic(x, x + 0.1 * y, kernel_x=Gaussian(bandwidth), kernel_y=Linear(), estimator="unbiased")
    expected = dense.hsic(dense.gaussian(x, bandwidth=bandwidth), (x + 0.1 * y) @ (x + 0.1 * y).T, "unbiased")
    assert value == near(expected, rel=1e-3)


@estimators
def test_distance_covariance_is_four_times_hsic(estimator, rng, float64):
    x, y = dependent(rng, 30)
    a, b = dense.distances(x) ** 0.5, dense.distances(y) ** 0.5
    value = kd.dcov2(x, y, exponent=0.5, estimator=estimator)
    assert value == near(dense.hsic(a, b, estimator), rel=1e-9)
    assert value == near(4 * dense.hsic(np.array(Distance(0.5)(x)), np.array(Distance(0.5)(y)), estimator))
    assert kd.dcor2(x, y, exponent=0.5, estimator=estimator) == near(dense.cka(a, b, estimator), rel=1e-9)


def test_partial_dcor(rng, float64):
    x, y = dependent(rng, 30)
    z = x[:, 0] + rng.normal(size=30)
    xy, xz, yz = (dense.cka(dense.distances(a), dense.distances(b), "unbiased") for a, b in ((x, y), (x, z), (y, z)))
    assert kd.partial_dcor(x, y, z) == near((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)), rel=1e-9)
    assert kd.partial_dcor(x, y, np.ones((30, 0))) == near(xy, rel=1e-9)


@estimators
def test_mmd_and_energy_distance(estimator, rng, float64):
    x, y = rng.normal(size=(20, 2)), rng.normal(1, size=(9, 2))
    pooled = np.vstack([x, y])
    assert kd.mmd2(x, y, estimator=estimator) == near(dense.mmd2(dense.gaussian(pooled), 20, estimator))
    expected = -dense.mmd2(dense.distances(pooled), 20, estimator)
    assert kd.energy_distance(x, y, estimator=estimator) == near(expected, rel=1e-9)


def test_linear_mmd(rng, float64):
    x, y = rng.normal(size=20), rng.normal(1, size=9)
    k = dense.gaussian(np.append(x, y))
    terms = [k[i, i + 1] + k[20 + i, 21 + i] - k[i, 21 + i] - k[20 + i, i + 1] for i in range(0, 8, 2)]
    assert kd.mmd2(x, y, estimator="linear") == near(np.mean(terms), rel=1e-9)


@given(seeds)
def test_scalar_peers_agree(seed):
    x, y = np.random.default_rng(seed).standard_t(3, (2, 25))
    assert kd.energy_distance(x, y) == near(stats.energy_distance(x, y) ** 2, rel=1e-4)
    assert kd.dcor2(x, y, exponent=2) == near(stats.pearsonr(x, y).statistic ** 2, abs=1e-6)


@given(seeds)
def test_hsic_is_symmetric_and_ignores_rotations_and_row_order(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, 25, 3))
    order, rotation = rng.permutation(25), stats.ortho_group.rvs(3, random_state=rng)
    assert kd.hsic(y[order], x[order] @ rotation) == near(kd.hsic(x, y), rel=1e-4)


@pytest.mark.parametrize(
    ("measure", "n"), [(kd.hsic, 30), (kd.cka, 30), (kd.dcov2, 30), (kd.dcor2, 30), (kd.hsic, 1101)]
)
@pytest.mark.slow
def test_masked_rows_are_left_out_whatever_they_hold(measure, n, rng):
    x, y = dependent(rng, n)
    mask = rng.permutation(n) < 20
    padded = np.where(mask[:, None], x, np.nan)
    value, gradient = jax.jit(jax.value_and_grad(lambda x, mask: measure(x, y, mask=mask)))(padded, mask)
    assert value == near(measure(x[mask], y[mask]), rel=1e-4)
    assert np.isfinite(gradient).all()
    assert not gradient[~mask].any()


@pytest.mark.parametrize("estimator", ["biased", "unbiased", "linear"])
@pytest.mark.slow
def test_masks_of_two_samples(estimator, rng):
    x, y = rng.normal(size=20), rng.normal(1, size=15)
    mask_x, mask_y = rng.permutation(20) < 9, rng.permutation(15) < 12
    masked = jax.jit(lambda a, b: kd.mmd2(x, y, mask_x=a, mask_y=b, estimator=estimator))
    assert masked(mask_x, mask_y) == near(kd.mmd2(x[mask_x], y[mask_y], estimator=estimator), rel=1e-4)
    assert np.isnan(masked(np.arange(20) == 3, mask_y))


@pytest.mark.slow
def test_gradient_memory_is_linear_in_n():
    x = jax.ShapeDtypeStruct((20_000, 5), jnp.float32)
    compiled = jax.jit(jax.value_and_grad(kd.hsic)).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 300e6
