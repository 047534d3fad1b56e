"""Ten conditional nulls beyond those of `datasets.conditional`."""

import jax.numpy as jnp
from jax import Array, random

import kdepjax as kd

HELD_OUT = {
    "shared jump": 500,
    "shared kinks": 500,
    "jump on a quadrant": 500,
    "correlated z": 500,
    "bounded z": 500,
    "heavy-tailed z": 500,
    "binary x and y": 500,
    "counts": 500,
    "labels in z": 500,
    "100 rows": 100,
}


def held_out(key: Array, n: int, problem: str) -> tuple[Array, Array, Array]:
    """Every z has three columns."""
    keys = random.split(key, 5)
    e, f = random.normal(keys[0], (2, n))
    z, u = random.normal(keys[1], (3, n)), random.uniform(keys[2], (3, n))
    match problem:
        case "shared jump":
            x, y = 2.0 * (z[0] > 0.3) + 0.5 * z[1] + e, 2.0 * (z[0] > 0.3) - 0.5 * z[2] + f
        case "shared kinks":
            shared = 2 * jnp.abs(z[0]) + jnp.maximum(z[1], 0)
            x, y = shared + 0.5 * e, shared + 0.5 * f
        case "jump on a quadrant":
            shared = 2.0 * ((z[0] > 0) & (z[1] > 0))
            x, y = shared + e, shared + f
        case "correlated z":
            z = 0.9 * random.normal(keys[3], (n,)) + 0.436 * z
            x, y = z[0] - z[1] + jnp.tanh(z[2]) + 0.5 * e, 2 * (z[0] - z[1]) + z[2] ** 2 + 0.5 * f
        case "bounded z":
            z = u
            x, y = jnp.sin(5 * z[0]) * z[1] + 0.3 * e, 3 * z[0] * z[1] + jnp.sqrt(z[2]) + 0.3 * f
        case "heavy-tailed z":
            z = random.t(keys[3], 2, (3, n))
            x, y = z[0] + z[1] + e, z[0] - 0.5 * z[2] + f
        case "binary x and y":
            x, y = z[0] + z[1] + e > 1, z[0] - z[2] + f > 1.5
        case "counts":
            z = z.at[2].set(jnp.floor(4 * u[0]))
            x, y = random.poisson(keys[3], jnp.exp(0.5 * z[0] + 0.3 * z[2]), (2, n))
        case "labels in z":
            codes = jnp.floor(u * jnp.array([[12], [3], [2]]))
            shared = 2 * random.normal(keys[3], (12,))[codes[0].astype(int)] + codes[1] * codes[2]
            return shared + e, shared + f, kd.labels(codes.T.astype(int))
        case "100 rows":
            x, y = jnp.sin(z[0]) + z[1] + 0.5 * e, z[0] ** 2 + z[1] + 0.5 * f
    return x.astype(float), y.astype(float), z.T
