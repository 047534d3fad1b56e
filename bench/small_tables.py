"""The conditional test on small tables, beside least squares."""

import itertools
from functools import partial

import jax
import numpy as np
from scipy import signal, stats

import kdepjax as kd
from bench.conditional import NULLS
from bench.designs import f_test
from bench.held_out import HELD_OUT, held_out
from bench.measure import Table, against

NOISES = ("normal", "skewed", "heteroscedastic")
SHAPES = ((30, 1), (30, 3), (50, 3), (100, 10), (300, 3), (1000, 10))
MOST_BEHIND = {"dose": 0.12, "arm": 0.12, "flag": 0.2}
MOST_LEVEL = {30: None, 60: 0.08, 120: 0.08}


def linear(seed: int, n: int, k: int, kind: str, noise: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, a y that does not depend on it, and k columns of z that act linearly. The flag marks 10 rows."""
    rng = np.random.default_rng(seed)
    z, (e, f) = rng.normal(size=(n, k)), rng.normal(size=(2, n))
    index = z.sum(axis=1) / np.sqrt(k)
    x = 0.7 * index + e
    x = {"dose": x, "arm": x > 0, "flag": x >= np.sort(x)[-10]}[kind].astype(float)
    f = {"normal": f, "skewed": rng.exponential(size=n) - 1, "heteroscedastic": f * np.exp(0.4 * z[:, 0])}[noise]
    return x, index + f, z


def least_squares(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> tuple[float, float, int]:
    """The slope on x, its HC3 error, and the degrees of freedom."""
    design = np.column_stack([x, z, np.ones(len(x))])
    pulls = np.linalg.pinv(design)
    errors = (y - design @ (pulls @ y)) / (1 - np.sum(design * pulls.T, axis=1))
    return pulls[0] @ y, np.linalg.norm(pulls[0] * errors), len(x) - design.shape[1]


def powers(n: int, k: int, kind: str, noise: str, n_runs: int) -> tuple[float, float]:
    """Ours and that of least squares, at the slope where that is 0.8 on these draws."""
    draws = [linear(seed, n, k, kind, noise) for seed in range(n_runs)]
    slopes, errors, degrees = np.transpose([least_squares(*draw) for draw in draws])
    margins = stats.t.ppf(0.975, degrees) * errors
    slope = np.quantile(margins - slopes, 0.8)
    test = kd.conditional_independence_test
    ours = [test(x, y + slope * x, z, key=seed).pvalue.item() <= 0.05 for seed, (x, y, z) in enumerate(draws)]
    return float(np.mean(ours)), float(np.mean(np.abs(slopes + slope) > margins))


def power() -> Table:
    yield ["rows, covariates", "x", *(f"{noise} noise" for noise in NOISES), "target"]
    for (n, k), (kind, most) in itertools.product(SHAPES, MOST_BEHIND.items()):
        rates = [powers(n, k, kind, noise, 400 if n < 300 else 200) for noise in NOISES]
        is_met = all(round(theirs - ours, 3) <= most for ours, theirs in rates)
        yield [f"{n:,}, {k}", kind, *(f"{ours:.2f}" for ours, _ in rates), against(f"within {most} of 0.8", is_met)]


def null_rate(problem: str, n: int, n_runs: int) -> float:
    draw = jax.jit(partial(held_out if problem in HELD_OUT else kd.datasets.conditional, n=n, problem=problem))
    test = kd.conditional_independence_test
    return float(np.mean([test(*draw(jax.random.key(seed)), key=seed).pvalue <= 0.05 for seed in range(n_runs)]))


def level() -> Table:
    yield ["problem", *(f"{n} rows" for n in MOST_LEVEL), "target"]
    for problem in [*NULLS, *HELD_OUT]:
        rates = {n: null_rate(problem, n, 500) for n in MOST_LEVEL}
        is_met = all(rates[n] <= most for n, most in MOST_LEVEL.items() if most)
        yield [problem, *(f"{rate:.3f}" for rate in rates.values()), against("0.08 at most", is_met)]


def _lagged(seed: int, n: int, effects: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """Two AR(1) series with coefficient 0.5, where x enters y at some lags."""
    e, f = np.random.default_rng(seed).normal(size=(2, n + 50))
    x = signal.lfilter([1], [1, -0.5], e)
    y = signal.lfilter([1], [1, -0.5], f + sum(effect * np.roll(x, lag) for lag, effect in effects.items()))
    return x[50:], y[50:]


def granger() -> Table:
    yield ["rows", "x enters y", "kdepjax", "F test", "target"]
    for n, size in ((150, 0.35), (400, 0.19)):
        cases = {"not at all": {}, "at lag 3": {3: size}, "at every lag": dict.fromkeys(range(1, 13), size / 6)}
        for case, effects in cases.items():
            draws = [_lagged(seed, n, effects) for seed in range(200 if n < 200 else 100)]
            ours = np.mean([kd.granger_test(*draw, key=0, lags=12).pvalue <= 0.05 for draw in draws])
            theirs = np.mean([f_test(*draw, 12) <= 0.05 for draw in draws])
            target = against("within 0.15", theirs - ours <= 0.15) if effects else against("0.08", ours <= 0.08)
            yield [str(n), case, f"{ours:.2f}", f"{theirs:.2f}", target]
