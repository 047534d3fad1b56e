"""The coverage of intervals, and the verdicts on generative models, samplers and forecasts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import kdepjax as kd
from bench.designs import rejections, series
from bench.measure import (
    SPEED_HEADER,
    Table,
    against,
    at_least,
    at_most_as_long,
    in_fresh_process,
    memory,
    once,
    speedup,
    time_and_peak,
)

Draw = Callable[[np.random.Generator], Any]


def _runs(draw: Draw, count: int) -> list[Any]:
    rng = np.random.default_rng(0)
    return [draw(rng) for _ in range(count)]


def _rows(rng: np.random.Generator, n: int, d: int, tails: float) -> np.ndarray:
    return rng.normal(size=(n, d)) / (np.sqrt(rng.chisquare(tails, (n, 1)) / tails) if tails else 1)


def _shifted(rng: np.random.Generator, sizes: tuple[int, int], d: int, tails: float, effect: float) -> tuple:
    return _rows(rng, sizes[0], d, tails), _rows(rng, sizes[1], d, tails) + effect * d**-0.25


def _tied(rng: np.random.Generator, sizes: tuple[int, int], d: int, tails: float, effect: float) -> tuple:
    x, noise = (_rows(rng, sizes[0], d, tails) for _ in range(2))
    return x, noise + effect * x


def coverage(n_runs: int = 500) -> Table:
    """The truth is the mean estimate on 20 samples of 2,000 rows, each with its own default bandwidth."""
    effects = 0, 0.2, 0.5, 1.5
    yield ["interval", "data", *(f"effect {own}" for own in effects), "width over the normal limit's", "target"]
    cases = [((100, 100), 2, 0), ((100, 100), 50, 0), ((100, 100), 500, 0), ((100, 100), 5, 3), ((40, 300), 5, 0)]
    for name, draw, measure in (("mmd2", _shifted, kd.mmd2), ("hsic", _tied, kd.hsic)):
        each = jax.jit(partial(jax.lax.map, lambda pair: getattr(kd, f"{name}_interval")(*pair)))  # noqa: B023
        for sizes, d, tails in cases:
            shares = []
            for effect in effects:
                large = _runs(partial(draw, sizes=(2000, 2000), d=d, tails=tails, effect=effect), 20 * bool(effect))
                truth = np.mean([measure(*own, estimator="unbiased") for own in large] or [0])
                runs = _runs(partial(draw, sizes=sizes, d=d, tails=tails, effect=effect), n_runs)
                found = each([np.array(own, np.float32) for own in zip(*runs, strict=True)])
                shares.append(np.mean((found.low <= truth) & (truth <= found.high)))
            error = getattr(kd._measures.intervals, f"{name}_and_error")
            kernel = kd.kernels.Gaussian() if name == "mmd2" else [kd.kernels.Gaussian()] * 2
            plain = jax.jit(lambda *pair: error(kernel, list(map(kd._inputs.sample.Sample.of, pair)), "unbiased")[1])  # noqa: B023
            ratio = np.mean((found.high - found.low)[:50]) / np.mean([3.92 * plain(*own) for own in runs[:50]])
            rows = f"{sizes[0]} and {sizes[1]}" if name == "mmd2" else sizes[0]
            data = f"{rows} rows, {d} columns" + ", t with 3 degrees" * bool(tails)
            target = against("0.92 to 0.99", 0.92 <= min(shares) <= max(shares) <= 0.99)
            yield [f"`{name}_interval`", data, *(f"{own:.3f}" for own in shares), f"{ratio:.2f}", target]


def models(n_runs: int = 300) -> Table:
    yield ["case", "`score_models`", "the plain way", "target"]

    def scored(shifts: list[float]) -> list[kd.ModelScores]:
        runs = _runs(lambda rng: rng.normal(size=(1 + len(shifts), 300, 10)), n_runs)
        return [kd.score_models(real, dict(enumerate(made + np.c_[shifts][..., None])), key=0) for real, *made in runs]

    def by_two_variances(own: kd.ModelScores) -> bool:
        errors = (np.asarray(own.high) - np.asarray(own.low)) / 3.92
        return np.diff(own.mmd2)[0] > 1.645 * np.linalg.norm(errors)

    for name, shifts in {"perfect": [0, 0, 0], "equally poor": [0.3, 0.3, -0.3]}.items():
        found = scored(shifts)
        worse = np.mean([own.adjusted_pvalue <= 0.05 for own in found], axis=0).max()
        yield [f"one of three {name} models is called worse", f"{worse:.3f}", "", against("0.06", worse <= 0.06)]
        if name == "perfect":
            differs = np.mean([own.pvalue <= 0.05 for own in found])
            yield ["a perfect model is said to differ", f"{differs:.3f}", "", against("0.06", differs <= 0.06)]
    found = scored([0.3, 0.38])
    ours, theirs = np.mean([(own.adjusted_pvalue[1] <= 0.05, by_two_variances(own)) for own in found], axis=0)
    yield ["a shift of 0.38 is called worse than 0.3", f"{ours:.2f}", f"{theirs:.2f}", against("ahead", ours > theirs)]

    for name, (count, scale) in {"an honest model": (0, 1), "a narrow one": (0, 0.7), "3% near copies": (9, 1)}.items():
        rates = []
        for real, training, made in _runs(lambda rng: rng.normal(size=(3, 300, 10)), n_runs):
            made = np.vstack([training[:count] + 0.1 * made[:count], scale * made[count:]])
            plain = stats.mannwhitneyu(*(cdist(own, training).min(axis=1) for own in (made, real)), alternative="less")
            rates.append([kd.score_models(real, {0: made}, key=0, training=training).copying_pvalue[0], plain.pvalue])
        ours, theirs = np.mean(np.array(rates) <= np.float32(0.05), axis=0)
        target = at_least(ours, 0.8) if count else against("0.06", ours <= 0.06)
        yield [f"{name}, called a copier", f"{ours:.3f}", f"{theirs:.3f}", target]


def _metropolis(rng: np.random.Generator, d: int, n: int = 1000) -> np.ndarray:
    chain, steps, chances = [rng.normal(size=d)], rng.normal(0, 2.4 / d**0.5, (n, d)), np.log(rng.random(n))
    for step, chance in zip(steps, chances, strict=True):
        here, there = chain[-1], chain[-1] + step
        chain.append(there if chance < (here @ here - there @ there) / 2 else here)
    return np.array(chain[1:])


def _stein_rate(
    draw: Draw, score: Callable[[np.ndarray], np.ndarray], n_runs: int, series: bool = False
) -> list[float]:
    """The shares that are rejected and that are refused as too short."""
    each = jax.jit(
        partial(jax.lax.map, lambda own: kd.stein_test(own[1], scores=own[2], key=own[0], series=series).pvalue)
    )
    draws = np.array(_runs(draw, n_runs), np.float32)
    pvalues = np.asarray(each((np.arange(n_runs), draws, score(draws))))
    return [np.mean(pvalues[~np.isnan(pvalues)] <= np.float32(0.05)), np.mean(np.isnan(pvalues))]


def _gamma_score(x: np.ndarray) -> np.ndarray:
    return 4 / x - 1 / 5


def stein_level(n_runs: int = 600) -> Table:
    yield ["draws", "rejected", "refused as too short", "target"]
    cases = {
        "500 normal, 1 parameter": (lambda rng: rng.normal(size=500), np.negative, False),
        "500 normal, 20 parameters": (lambda rng: rng.normal(size=(500, 20)), np.negative, False),
        "500 from Gamma(5)": (lambda rng: rng.gamma(5, 5, 500), _gamma_score, False),
        "500 from t with 3 degrees": (lambda rng: rng.standard_t(3, (500, 2)), lambda x: -4 * x / (3 + x**2), False),
        "AR(0.9), 1,000 steps": (lambda rng: series(rng, 0.9, 1, 1000).T, np.negative, True),
        "AR(0.9), 1,000 steps, 5 parameters": (lambda rng: series(rng, 0.9, 5, 1000).T, np.negative, True),
        "AR(−0.8), 1,000 steps": (lambda rng: series(rng, -0.8, 2, 1000).T, np.negative, True),
        "500 from the lognormal": (lambda rng: rng.lognormal(size=500), lambda x: -(1 + np.log(x)) / x, False),
        "Metropolis, 1,000 steps": (partial(_metropolis, d=1), np.negative, True),
        "Metropolis, 1,000 steps, 5 parameters": (partial(_metropolis, d=5), np.negative, True),
    }
    for name, (draw, score, is_chain) in cases.items():
        (rejected, refused), most = _stein_rate(draw, score, n_runs, is_chain), 0.08 if is_chain else 0.06
        yield [name, f"{rejected:.3f}", f"{refused:.3f}", against(str(most), rejected <= most + 1e-9)]


def stein_power(n_runs: int = 400) -> Table:
    yield ["draws", "`stein_test`", "KSDAgg, published", "target"]
    for delta, published in ((0.2, 0.5), (0.3, 0.82)):
        ours = _stein_rate(lambda rng, shape=5 + delta: rng.gamma(shape, 5, 500), _gamma_score, n_runs)[0]
        yield [f"Gamma({5 + delta}) for Gamma(5)", f"{ours:.2f}", f"{published:.2f}", at_least(ours, published - 0.05)]
    others = {
        "Laplace for normal, of equal variance": lambda rng: rng.laplace(0, 0.5**0.5, 500),
        "one of 20 parameters is 20% too wide": lambda rng: rng.normal(size=(500, 20)) * [1.2, *[1] * 19],
        "a correlation of 0.2 for none": lambda rng: rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 1]], 500),
    }
    for name, draw in others.items():
        yield [name, f"{_stein_rate(draw, np.negative, n_runs // 2)[0]:.2f}", "", ""]
    ours = _stein_rate(lambda rng: 1.3 * _metropolis(rng, 2), np.negative, n_runs // 2, True)[0]
    yield ["Metropolis, 1,000 steps, 30% too wide", f"{ours:.2f}", "", ""]


def _forecasts(rng: np.random.Generator, made: Callable[..., np.ndarray]) -> tuple:
    x, noise = rng.normal(size=(200, 3)), rng.normal(size=(200, 20))
    return x, x[:, 0] + noise[:, 0], made(x[:, :1], noise[:, 1:], x)


def predictive(n_runs: int = 400) -> Table:
    yield ["19 draws for each of 200 rows", "`predictive_test`", "rank histogram", "target"]
    cases = {
        "right": (lambda mean, noise, x: mean + noise, None),
        "the prior, for the posterior": (lambda mean, noise, x: 2**0.5 * noise, 0.95),
        "20% too narrow": (lambda mean, noise, x: mean + 0.8 * noise, 0.8),
        "biased by 0.2": (lambda mean, noise, x: mean + 0.2 + noise, 0),
        "a width that wrongly follows a column": (lambda mean, noise, x: mean + noise * np.exp(0.25 * x[:, 1:2]), 0),
        "a bias that follows a product": (lambda mean, noise, x: mean + noise + 0.4 * x[:, 1:2] * x[:, 2:], 0),
    }
    for name, (made, least) in cases.items():
        runs = _runs(partial(_forecasts, made=made), n_runs * (1 if least is not None else 3))
        (ours,) = rejections(lambda key, *data: kd.predictive_test(*data, key=key, n_resamples=199), [runs])
        counts = [np.bincount(np.sum(draws < y[:, None], axis=1), minlength=20) for _, y, draws in runs]
        plain = np.mean(stats.chisquare(counts, axis=1).pvalue <= 0.05)
        target = against("exact", abs(ours - 0.05) < 0.015) if least is None else at_least(ours, least) if least else ""
        yield [name, f"{ours:.3f}", f"{plain:.3f}", target]


def embeddings() -> tuple[np.ndarray, dict[int, np.ndarray]]:
    real, *made = np.random.default_rng(0).standard_normal((4, 10_000, 2048), np.float32)
    return real, dict(enumerate(made))


def _dense_kid(x: np.ndarray, y: np.ndarray) -> float:
    def mean(a: np.ndarray, b: np.ndarray) -> float:
        k = a @ b.T / a.shape[1] + 1
        k *= k * k
        return k.mean() if a is not b else (k.sum() - np.trace(k)) / (len(a) * (len(a) - 1))

    return mean(x, x) + mean(y, y) - 2 * mean(x, y)


def _dense_stein(x: np.ndarray, s: np.ndarray) -> float:
    """At one bandwidth."""
    squared, rate = cdist(x, x, "sqeuclidean"), np.median(pdist(x[:1000])) ** -2
    q, mixed = 1 / (1 + rate * squared), np.sum(s * x, axis=1)[:, None] - s @ x.T
    h = np.sqrt(q) * (s @ s.T + rate * q * (mixed + mixed.T + x.shape[1] - 3 * rate * q * squared))
    np.fill_diagonal(h, 0)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (999, len(x)))
    return np.mean(np.sum(signs @ h * signs, axis=1) >= h.sum())


def speed() -> Table:
    yield SPEED_HEADER
    (real, made), case = embeddings(), "`score_models`, 3 models of 10,000 × 2,048"
    theirs = once(lambda: [_dense_kid(real, own) for own in made.values()])
    call = "kd.score_models(*data, key=0, kernel=kd.kernels.Polynomial(3, scale=1 / 2048)).mmd2"
    first, peak = in_fresh_process(
        f"[once(lambda: {call}), peak_bytes()]", "from bench.judging import embeddings; data = embeddings()"
    )
    yield at_most_as_long(f"{case}, first call", first, "dense KID in NumPy", theirs, 1.5)
    yield memory("the same", first, peak, 2e9)
    x, case = np.random.default_rng(0).normal(size=(10_000, 20)), "`stein_test`, 10,000 draws of 20 parameters"
    theirs, setup = once(lambda: _dense_stein(x, -x)), "x = normal_pair(10_000, 20)[0]"
    ours, peak = time_and_peak(call := "kd.stein_test(x, scores=-x, key=0)", setup)
    yield speedup(case, ours, "dense NumPy, one bandwidth", theirs, 3)
    yield speedup("the same, first call", in_fresh_process(f"once(lambda: {call})", setup), "dense NumPy", theirs)
    yield memory("the same", ours, peak)
