"""The default tests as XLA compiles them for users, against NumPy's evaluation. Most other tests skip LLVM's passes."""

from functools import partial

import jax
import numpy as np
import pytest

import kdepjax as kd

TESTS = {
    "independence": lambda x, y, z: kd.independence_test(x, y, key=0, n_resamples=199),
    "two samples": lambda x, y, z: kd.two_sample_test(x, y, key=0, n_resamples=199),
    "conditional": lambda x, y, z: kd.conditional_independence_test(x[:, 0], y[:, 0], z, key=0),
}


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", TESTS)
def test_a_default_test_gives_the_same_values_compiled(name, compile_mode, rng):
    """On no effect, a weak one and a strong one."""
    x, noise, z = rng.normal(size=(3, 3, 100, 3)).astype(np.float32)
    runs = x, noise + np.float32([0, 0.2, 2])[:, None, None] * x**2, z
    compile_mode("never")
    expected = np.array([tuple(TESTS[name](*run)) for run in zip(*runs, strict=True)])
    assert expected[0, 1] > 0.05 > 0.01 > expected[2, 1]
    compile_mode("always")
    plain = [tuple(TESTS[name](*run)) for run in zip(*runs, strict=True)]
    batched = np.transpose(tuple(jax.jit(jax.vmap(TESTS[name]))(*runs)))
    # Rounding may move a rank among the 199 resamples by one.
    agree = partial(np.testing.assert_allclose, desired=expected, rtol=0.02, atol=0.006)
    agree(plain)
    agree(batched)
