"""Two samples that differ only at a fine scale."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, random
from jax.typing import ArrayLike

from kdepjax._inputs.options import as_count, as_key, as_number
from kdepjax._inputs.types import Key
from kdepjax._runtime import core

_OVERTONES = ((1.0, 0.0, 0.0, 0.0), (0.5, 0.5, 0.5, 0.5))  # each instrument's amplitudes, with equal power


def mixture(key: Key, n: int, sigma: ArrayLike = 1.6) -> tuple[Array, Array]:
    """Four equally likely unit Gaussians at (±20, ±20). In y, one has standard deviation `sigma`.

    From Biggs, Schrab and Gretton (2023). Returns x and y of shape (n, 2); sigma = 1 is the null.

    Example:
        >>> import kdepjax as kd
        >>> kd.datasets.mixture(0, 500, sigma=0.7)[1].shape
        (500, 2)
    """
    return _mixture(as_key(key, "mixture"), as_count("n", n), as_number(sigma))


@core(static="n")
def _mixture(key: Array, n: int, sigma: ArrayLike) -> tuple[Array, Array]:
    corner_key, noise_key = random.split(key)
    corners = random.bernoulli(corner_key, shape=(2, n, 2))
    noise = random.normal(noise_key, corners.shape)
    noise = noise.at[1].multiply(jnp.where(corners[1].all(axis=1, keepdims=True), sigma, 1.0))
    x, y = jnp.where(corners, 20.0, -20.0) + noise
    return x, y


def blobs(key: Key, n: int, epsilon: ArrayLike = 6.0) -> tuple[Array, Array]:
    """A 5 × 5 grid of Gaussians 10 apart: with unit covariance in x, and correlation (ε − 1)/(ε + 1) in y.

    Returns x and y of shape (n, 2); epsilon = 1 is the null.

    Example:
        >>> import kdepjax as kd
        >>> kd.datasets.blobs(0, 500, epsilon=4)[1].shape
        (500, 2)
    """
    return _blobs(as_key(key, "blobs"), as_count("n", n), as_number(epsilon))


@core(static="n")
def _blobs(key: Array, n: int, epsilon: ArrayLike) -> tuple[Array, Array]:
    cell_key, noise_key = random.split(key)
    noise = random.normal(noise_key, (2, n, 2))
    correlation = 1 - 2 / (jnp.asarray(epsilon, noise.dtype) + 1)
    noise = noise.at[1, :, 1].set(correlation * noise[1, :, 0] + jnp.sqrt(1 - correlation**2) * noise[1, :, 1])
    x, y = 10 * random.randint(cell_key, noise.shape, 0, 5).astype(noise.dtype) + noise
    return x, y


def am_signals(
    key: Key, n: int, noise: ArrayLike = 0.1, *, depth: ArrayLike = 0.5, offset: ArrayLike = 2.0, length: int = 32
) -> tuple[Array, Array]:
    """Windows of (depth·s(t) + offset)·cos(ωt) + noise·e(t), for two synthetic instruments s of the same pitch.

    x's instrument is a pure tone; y's has the same power in four harmonics. Each window starts at a random time of the
    sound and of the carrier. Returns x and y of shape (n, length); depth = 0 is the null.

    Example:
        >>> import kdepjax as kd
        >>> kd.datasets.am_signals(0, 100, noise=0.2)[1].shape
        (100, 32)
    """
    noise, depth, offset = map(as_number, (noise, depth, offset))
    return _am_signals(as_key(key, "am_signals"), as_count("n", n), noise, depth, offset, as_count("length", length))


@core(static="n length")
def _am_signals(key: Array, n: int, noise: Any, depth: Any, offset: Any, length: int) -> tuple[Array, Array]:
    time, (phase_key, noise_key) = jnp.arange(length, dtype=float), random.split(key)
    sound_phase, carrier_phase = random.uniform(phase_key, (2, 2, n, 1), maxval=2 * math.pi)
    harmonics = jnp.sin((2 * math.pi / 32 * time + sound_phase)[..., None] * jnp.arange(1.0, 5.0))
    sound = jnp.sum(harmonics * jnp.asarray(_OVERTONES)[:, None, None], axis=-1)
    signal = (depth * sound + offset) * jnp.cos(2 * math.pi / 3 * time + carrier_phase)
    x, y = signal + noise * random.normal(noise_key, signal.shape)
    return x, y
