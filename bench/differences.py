"""How often the intervals of `compare`'s differences cover the truth."""

import warnings
from typing import Any

import numpy as np
from scipy import signal, stats

import kdepjax as kd
from bench.measure import Table, against

DESIGNS = (
    "15 against 45 rows",
    "three groups",
    "20 pairs",
    "5 strata",
    "20 clusters",
    "groups within 12 clusters",
    "weights",
    "series, before and after",
    "series, in turns",
    "given a baseline, 50 rows",
    "given a square, 100 rows",
    "given a wave and a product, 400 rows",
    "given a square, in 30 clusters",
)
SHIFT, SHARES = 0.5, (0.3, 0.5)


def _layout(rng: np.random.Generator, design: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
    """The groups; what confounds them; three columns of standard normal noise; and the keywords."""
    n = {"15 against 45 rows": 60, "20 pairs": 40, "three groups": 90}.get(design, 400 if "series" in design else 200)
    n = int(design.split()[-2]) if design.startswith("given") and design.endswith("rows") else n
    rows, noise, z = np.arange(n), rng.normal(size=(3, n)), rng.normal(size=(3, n))
    clusters = rng.integers(int(design.split()[-2]), size=n) if design.endswith("clusters") else None
    if clusters is not None:
        noise = 0.5**0.5 * (noise + rng.normal(size=(3, n))[:, clusters])
    if "series" in design:
        noise = signal.lfilter([0.51**0.5], [1, -0.7], rng.normal(size=(3, n + 50)))[:, 50:]
    if design.startswith("given"):
        shared = 2 * z[0] if "baseline" in design else z[0] ** 2 - 1
        shared = np.sin(3 * z[0]) + z[1] * z[2] if "wave" in design else shared
        pull = 0 if "baseline" in design else shared
        return (pull + rng.logistic(size=n) > 0) * 1, shared, noise, {"given": z.T, "clusters": clusters}
    match design:
        case "15 against 45 rows":
            return (rows >= 15) * 1, 0 * rows, noise, {}
        case "three groups":
            return rows % 3, 0 * rows, noise, {}
        case "20 pairs":
            return rows % 2, 2 * z[0, rows // 2], noise, {"strata": rows // 2}
        case "5 strata":
            return (rng.random(n) < 0.2 + 0.15 * (rows % 5)) * 1, rows % 5, noise, {"strata": rows % 5}
        case "20 clusters":
            return clusters % 2, 0 * rows, noise, {"clusters": clusters}
        case "groups within 12 clusters":
            return rows % 2, 0 * rows, noise, {"clusters": clusters}
        case "weights":
            return rows % 2, 0 * rows, noise, {"weights": rng.gamma(2, size=n)}
    return (rows // (200 if "before" in design else 10)) % 2, 0 * rows, noise, {"series": True}


def covers(design: str, seed: int) -> np.ndarray:
    """For a normal column that is twice as wide in the first group, a skewed one, and a yes-or-no one."""
    groups, shared, (a, b, c), keywords = _layout(np.random.default_rng(seed), design)
    is_shifted = groups == 1
    data = {
        "normal": shared + SHIFT * is_shifted + a * np.where(groups == 0, 2, 1),
        "skewed": shared + SHIFT * is_shifted + stats.gamma.ppf(stats.norm.cdf(b), 2),
        "flag": stats.norm.cdf(c) < np.take(SHARES, is_shifted),
    }
    with warnings.catch_warnings(action="ignore"):
        found = kd.compare(data, groups, key=seed, n_resamples=19, **keywords)
    truth = np.array([SHIFT, SHIFT, SHARES[1] - SHARES[0]]) * (np.array(found.other) == 1)
    return (np.asarray(found.difference_low) <= truth) & (truth <= np.asarray(found.difference_high))


def coverage() -> Table:
    yield ["design", "normal", "skewed", "yes or no", "target"]
    for design in DESIGNS:
        shares = np.mean([covers(design, seed) for seed in range(600)], axis=0)
        is_met = 0.93 <= shares.min() <= shares.max() <= 0.97
        yield [design, *(f"{share:.3f}" for share in shares), against("0.93 to 0.97", is_met)]
