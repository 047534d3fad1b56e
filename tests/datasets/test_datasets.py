"""Moments of each problem against its definition. With 40,000 rows, 0.03 is four standard errors or more."""

import jax
import numpy as np
import pytest

from kdepjax import datasets
from tests.dense import near

N = 40_000


def draw(generator, *parameters, **sizes):
    batch = jax.jit(jax.vmap(lambda key, *p: generator(key, N, *p, **sizes)))(
        np.arange(1), *np.array(parameters)[:, None]
    )
    return [np.asarray(array[0], float) for array in batch]


@pytest.mark.slow
def test_sinusoid():
    x, y = draw(datasets.sinusoid, 3, noise_columns=1)
    np.testing.assert_allclose(np.mean(np.sin(3 * x) * np.sin(3 * y), axis=0), [0.25, 0], atol=0.01)


@pytest.mark.slow
def test_rotated_sources_are_white():
    np.testing.assert_allclose(np.cov(np.hstack(draw(datasets.rotated_sources, 0.5, d=2)).T), np.eye(4), atol=0.05)


def test_mixture():
    x, y = (np.var(sample - 20 * np.sign(sample)) for sample in draw(datasets.mixture, 2.0))
    assert (x, y) == (near(1, 0.03), near(1.75, 0.03))


@pytest.mark.slow
def test_blobs():
    x, y = (np.corrcoef((sample - np.round(sample, -1)).T)[0, 1] for sample in draw(datasets.blobs, 3.0))
    assert (x, y) == (near(0, abs=0.03), near(0.5, abs=0.03))


@pytest.mark.slow
def test_am_signals_have_equal_power():
    power = (2**2 + 0.5**2 / 2) / 2 + 0.3**2
    assert [np.mean(sample**2) for sample in draw(datasets.am_signals, 0.3)] == [near(power, 0.01)] * 2
