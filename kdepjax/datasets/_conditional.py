"""Triples (x, y, z) for tests of conditional independence."""

import math

import jax.numpy as jnp
from jax import Array, random

from kdepjax._inputs.options import Key, as_count, as_key, check_choice
from kdepjax._runtime import core

_COLUMNS = dict.fromkeys(["null1", "null2", "null3", "null4"], 7)
_COLUMNS |= {"index": 5, "spread": 3, "product": 3, "warped": 5, "tight": 1, "alt1": 7, "alt2": 7, "alt3": 7, "flip": 3}


def conditional(key: Key, n: int, problem: str = "index") -> tuple[Array, Array, Array]:
    """A problem with standard normal z. Returns x and y of shape (n,), and z of shape (n, d).

    x and y are independent given z in "null1" to "null4", "index", "spread", "product", "warped" and "tight". They are
    dependent given z in "alt1" to "alt3" and "flip". `docs/simulation.md` has the formulas.

    Example:
        >>> import kdepjax as kd
        >>> kd.datasets.conditional(0, 100, "flip")[2].shape
        (100, 3)
    """
    check_choice("problem", problem, _COLUMNS)
    return _conditional(as_key(key, "conditional"), as_count("n", n), problem)


@core(static="n problem")
def _conditional(key: Array, n: int, problem: str) -> tuple[Array, Array, Array]:
    normal_key, warp_key = random.split(key)
    normals = random.normal(normal_key, (2 + _COLUMNS[problem], n))
    e, f, z = normals[0], normals[1], dict(enumerate(normals[2:], 1))
    index, wave = normals[2:].sum(axis=0) / math.sqrt(len(z)), jnp.sin(2 * math.pi * z[1])
    match problem:
        case "null1":
            x = 0.4 * z[1] + 0.5 * z[2] + 0.6 * z[3] - 0.7 * z[4] + z[7] + e
            y = 0.6 * z[1] - 0.2 * z[2] + 0.3 * z[4] + 0.9 * z[5] - 0.5 * z[6] + f
        case "null2":
            x, y = jnp.tanh(0.5 * z[1] - 0.9 * z[2] + z[3] + e), jnp.exp(-0.8 * z[4] * z[5] + 0.6 * z[6] * z[7] + f)
        case "null3":
            x = 0.5 * z[1] - 0.9 * z[2] + 0.4 * z[3] ** 2 + z[4] * z[5] * e
            y = -0.8 * z[4] + z[5] ** 2 + jnp.exp(z[6]) + jnp.sin(2 * math.pi * z[7]) * f
        case "null4":
            x, y = wave + 0.1 * e, wave + f
        case "index":
            x, y = index + 0.5 * e, index + 0.5 * f
        case "spread":
            x, y = jnp.exp(0.7 * z[1]) * e, jnp.exp(0.7 * z[1]) * f
        case "product":
            x, y = z[1] * z[2] + 0.5 * e, z[1] * z[2] + 0.5 * f
        case "warped":
            x, y = map(_warp, random.split(warp_key), (index + e, index + f))
        case "tight":
            x, y = jnp.cos(z[1]) + 0.1 * e, jnp.exp(z[1]) + 0.1 * f
        case "alt1":
            x = 0.7 * z[1] + z[2] + e
            y = 0.4 * z[3] - 0.2 * z[4] - 0.1 * x + f
        case "alt2":
            x = jnp.sin(z[1]) + e
            y = jnp.tanh(z[2]) + 0.2 * x**2 * z[3] + f
        case "alt3":
            x = 0.2 * z[2] ** 3 + jnp.tanh(z[4]) + e
            y = jnp.sin(math.pi * z[1]) - 0.4 * z[2] ** 2 + jnp.cos(0.2 * math.pi * x) * f
        case _:
            x, y = z[2] + e, z[3] + 0.5 * jnp.sign(z[1]) * e + f
    return x, y, normals[2:].T


def _warp(key: Array, u: Array) -> Array:
    return random.choice(key, jnp.stack([u, u**2, u**3, jnp.tanh(u), jnp.exp(-jnp.abs(u))]))
