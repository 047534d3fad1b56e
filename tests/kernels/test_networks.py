"""`Deep` kernels on networks as people write them: in half precision, on tokens, and with running statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdepjax as kd
from kdepjax import selection
from kdepjax.kernels import Deep, Gaussian
from tests import dense
from tests.dense import near


def convolved(filters, rows):
    """It refuses rows and filters of different dtypes."""
    return jax.lax.conv(rows[:, None], filters, (1,), "VALID")


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_network_in_half_precision_gets_its_rows_and_parameters_as_given(transform, rng):
    (x, y), filters = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in ((2, 20, 6), (2, 1, 3)))
    expected = dense.mmd2(dense.gaussian(convolved(filters, jnp.vstack([x, y])), bandwidth=3), 20)
    found = transform(lambda w, x, y: kd.mmd2(x, y, kernel=Deep(convolved, w, Gaussian(3.0))))(filters, x, y)
    assert found == near(expected, rel=5e-3)  # compiled code may round the features less often


@pytest.mark.parametrize("dtype", [np.int64, np.uint16])
def test_tokens_reach_a_network_as_integers(dtype, rng):
    tokens, (y, z), table = rng.integers(50, size=(30, 4)).astype(dtype), rng.normal(size=(2, 30)), rng.normal(size=50)
    kernel = Deep(lambda table, rows: jnp.asarray(table)[rows], table, Gaussian())
    expected = near(kd.hsic(table[tokens], y), rel=1e-4)
    assert kd.hsic(tokens, y, kernel_x=kernel) == expected
    assert jax.jit(lambda tokens: kd.hsic(tokens, y, kernel_x=kernel))(tokens) == expected
    assert kd.hsic(tokens, y, kernel_x=kernel.on([0, 1])) == near(kd.hsic(table[tokens[:, :2]], y), rel=1e-4)
    assert kd.hsconic(tokens, y, z, kernel_x=kernel) == near(kd.hsconic(table[tokens], y, z), rel=1e-3)


def test_arithmetic_on_pixels_does_not_wrap_around(rng):
    x, y = rng.integers(256, size=(2, 30, 4)).astype(np.uint8)
    kernel = Deep(lambda scale, rows: (rows - 128) / scale, 128.0, Gaussian(1.0))
    assert kd.mmd2(x, y, kernel=kernel) == near(kd.mmd2(x / 128, y / 128, kernel=Gaussian(1.0)), rel=1e-3)
    embedded = Deep(lambda table, rows: jnp.asarray(table)[rows], np.arange(3.0), Gaussian(1.0))
    assert embedded.evaluate(np.array([0]), np.array([2])) == near(np.exp(-2))


def test_fractions_beside_integers_are_not_rounded():
    kernel = Deep(jnp.multiply, 1.0, Gaussian(1.0))
    np.testing.assert_allclose(kernel([0, 1], [0.5]), np.exp(-1 / 8), rtol=1e-6)


def test_a_network_may_close_over_what_is_differentiated(rng):
    x, y = rng.normal(size=(2, 20, 2))

    def closed(t, x):
        return kd.mmd2(x, y, kernel=Deep(lambda _, rows: jnp.tanh(t * rows), (), Gaussian(1.0)))

    def passed(t, x):
        return kd.mmd2(jnp.tanh(t * x), jnp.tanh(t * y), kernel=Gaussian(1.0))

    for found, expected in zip(*(jax.jit(jax.grad(own, (0, 1)))(0.7, x) for own in (closed, passed)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def in_nnx():
    """A network's function and parameters, and how to read one of its running statistics and one of its weights."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax lags behind the newest JAX; CI has the oldest
    module = nnx.BatchNorm(2, use_running_average=True, rngs=nnx.Rngs(0))
    return lambda module, rows: module(rows), module, lambda module: (module.var[...], module.scale[...])


def in_linen():
    module = pytest.importorskip("flax.linen").BatchNorm(use_running_average=True)
    variables = module.init(jax.random.key(0), jnp.ones((1, 2)))
    return module.apply, variables, lambda own: (own["batch_stats"]["var"], own["params"]["scale"])


@pytest.mark.parametrize("network", [in_nnx, in_linen])
@pytest.mark.slow
def test_running_statistics_are_not_learned(network, rng):
    (x, y), (apply, params, read) = rng.normal(size=(2, 30, 2)), network()
    found = selection.optimize(selection.mmd_power, Deep(apply, params, Gaussian(1.0)), x, 2 * y, steps=5)
    variances, scales = read(found.kernels.params)
    np.testing.assert_array_equal(variances, 1)
    assert np.all(scales != 1)
