"""Conditional nulls in which x and y share a surface in z. Many of the regression's kernels are there for one."""

from collections.abc import Callable

import numpy as np

import kdepjax as kd
from bench.measure import Table, against

RUNS = 300
Surface = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]  # it draws z, and gives its values there


def field(rng: np.random.Generator, places: np.ndarray, length: float) -> np.ndarray:
    """1.2 times a Gaussian random field with covariance exp(−r²/2·length²), as a sum of many random waves."""
    waves = np.cos(places @ rng.normal(size=(places.shape[1], 600)) / length + rng.uniform(0, 2 * np.pi, 600))
    return 1.2 * np.sqrt(2 / 600) * waves @ rng.normal(size=600)


def on_normals(width: int, formula: Callable[..., np.ndarray]) -> Surface:
    def draw(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        z = rng.normal(size=(n, width))
        return z, formula(*z.T)

    return draw


def on_square(length: float) -> Surface:
    def draw(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        z = rng.uniform(size=(n, 2))
        return z, field(rng, z, length)

    return draw


def towns(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    z = rng.uniform(size=(8, 2))[rng.integers(8, size=n)] + 0.06 * rng.normal(size=(n, 2))
    return z, field(rng, z, 0.08)


def among_covariates(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    places, others = rng.uniform(size=(n, 2)), rng.normal(size=(n, 4))
    others[:, 1] = 0.9 * others[:, 0] + 0.436 * others[:, 1]
    curves = 2 * others[:, 0] ** 2 + 2 * np.sin(2 * others[:, 1])
    return np.hstack([places, others]), field(rng, places, 0.12) + curves


def in_three_columns(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    z = rng.normal(size=(n, 3))
    return z, field(rng, z, 1)


# Each has the most that its level may be. The last is known to fail.
SURFACES: dict[str, tuple[Surface, float | None]] = {
    "map": (on_square(0.15), 0.08),
    "fine map": (on_square(0.07), 0.15),
    "map of eight towns": (towns, 0.15),
    "map among covariates": (among_covariates, 0.08),
    "random field in three columns": (in_three_columns, 0.08),
    "wave, sin(2z₁ + 2z₂)": (on_normals(3, lambda a, b, _: 1.4 * np.sin(2 * (a + b))), 0.08),
    "wave in a product, sin(1.5z₁z₂)": (on_normals(3, lambda a, b, _: 1.4 * np.sin(1.5 * a * b)), 0.08),
    "z₁z₂z₃": (on_normals(3, lambda a, b, c: a * b * c), 0.08),
    "z₁²z₂": (on_normals(3, lambda a, b, _: a**2 * b), 0.08),
    "three products": (on_normals(6, lambda a, b, c, d, e, f: 3 * (a * b - c * d + e * f)), 0.08),
    "bent index": (on_normals(6, lambda *z: 3 * np.tanh(0.8 * sum(z))), 0.08),
    "20 slight curves": (on_normals(20, lambda *z: 0.11 * sum(np.square(z))), 0.08),
    "ripples in four of six columns": (on_normals(6, lambda *z: 1.4 * np.cos(2 * np.linalg.norm(z[:4], axis=0))), None),
}


def rejects(surface: Surface, n: int, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    z, shared = surface(rng, n)
    x, y = shared + rng.normal(size=(2, n))
    return bool(kd.conditional_independence_test(x, y, z, key=seed).pvalue <= 0.05)


def level() -> Table:
    yield ["x and y share", "300 rows", "1,000 rows", "target"]
    for name, (surface, most) in SURFACES.items():
        rates = [np.mean([rejects(surface, n, seed) for seed in range(RUNS)]) for n in (300, 1000)]
        target = against(f"{most} at most", max(rates) <= most) if most else ""
        yield [name, *(f"{rate:.3f}" for rate in rates), target]
