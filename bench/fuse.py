"""`two_sample_test` beside MMD-FUSE (Biggs, Schrab and Gretton 2023), on that paper's problems."""

from functools import partial

import jax.numpy as jnp
from jax import Array, nn, random, vmap

import kdepjax as kd
from bench.measure import Table, against, rate

_RUNS = 400
_PERMUTATIONS = 299


def perturbed_uniform(key: Array, d: int, scale: float, n: int = 500) -> tuple[Array, Array]:
    """Uniform rows, and rows whose density has a bump and a dip along each axis in each of 2^d cells."""
    keys = random.split(key, 4)
    tried, signs = random.uniform(keys[0], (4 * n, d)), random.rademacher(keys[1], (2,) * d)
    places = (4 * tried) % 2
    bumps = jnp.where(places < 1, 1, -1) * jnp.exp(1 - 1 / jnp.maximum(1 - (2 * (places % 1) - 1) ** 2, 1e-9))
    density = 1 + scale * signs[tuple((2 * tried).astype(int).T)] * bumps.prod(axis=1)
    is_refused = random.uniform(keys[2], (4 * n,), maxval=1 + scale) > density
    return random.uniform(keys[3], (n, d)), tried[jnp.argsort(is_refused)[:n]]


def mmd_fuse(x: Array, y: Array, *, key: Array) -> Array:
    """A soft maximum of the normalised MMD² under ten Laplace and ten Gaussian kernels. The samples are of one size."""
    n, gaps = len(x), jnp.vstack([x, y])[:, None] - jnp.vstack([x, y])
    signs = jnp.repeat(jnp.array([1.0, -1.0]), n)
    signs = jnp.vstack([signs, vmap(lambda own: random.permutation(own, signs))(random.split(key, _PERMUTATIONS))])
    scores = []
    for power in (1, 2):
        distances = jnp.linalg.norm(gaps, power, axis=2)
        low, high = jnp.quantile(distances[::8, 4::8], jnp.array([0.05, 0.95]))
        for bandwidth in jnp.linspace(low / 2, 2 * high, 10):
            gram = jnp.exp(-((distances / bandwidth) ** power) / power) - jnp.eye(2 * n)
            mmd2 = (jnp.sum(signs @ gram * signs, axis=1) + gram.sum() / (2 * n - 1)) / (n * (n - 1))
            scores.append(n * mmd2 / jnp.sqrt(jnp.sum(gram**2) / (n * (n - 1))))
    statistics = nn.logsumexp(jnp.array(scores), axis=0)
    return jnp.mean(statistics >= statistics[0])


def power() -> Table:
    yield ["problem, 500 + 500 rows", "kdepjax", "MMD-FUSE", "target"]
    for name, sampler in {
        "perturbed uniform, 1 column": partial(perturbed_uniform, d=1, scale=0.3),
        "perturbed uniform, 2 columns": partial(perturbed_uniform, d=2, scale=0.6),
        "mixture, σ = 1.4": partial(kd.datasets.mixture, n=500, sigma=1.4),
    }.items():
        ours, theirs = (rate(test, sampler, _RUNS) for test in (kd.two_sample_test, mmd_fuse))
        yield [name, f"{ours:.2f}", f"{theirs:.2f}", against("level with it", ours >= theirs - 0.02)]
