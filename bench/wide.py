"""Power on wide tables, and the functions that find the columns."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy import stats
from sklearn.feature_selection import mutual_info_regression

import kdepjax as kd
from bench import designs
from bench.measure import SPEED_HEADER, Table, against, at_least, in_fresh_process, seconds

RUNS, ROWS = 400, 200


def _two_samples(key: object, x: np.ndarray, y: np.ndarray) -> kd.TestResult:
    return kd.two_sample_test(x, y, key=key)


def _changed(rng: np.random.Generator, width: int, change: Callable[..., np.ndarray]) -> np.ndarray:
    x, y = rng.normal(size=(2, ROWS, width)).astype(np.float32)
    y[:, 7] = change(y[:, 7], y[:, 3])
    return x, y


def _kolmogorov_smirnov(runs: list) -> float:
    """Its power with Bonferroni's correction. The statistic is computed for all columns at once."""
    rejections = []
    for x, y in runs:
        signs = np.where(np.argsort(np.vstack([x, y]), axis=0) < len(x), 1, -1)
        column = np.abs(signs.cumsum(axis=0)).max(axis=0).argmax()
        rejections.append(stats.ks_2samp(x[:, column], y[:, column]).pvalue * x.shape[1] <= 0.05)
    return float(np.mean(rejections))


def power() -> Table:
    yield ["problem", "default test", "Kolmogorov-Smirnov, Bonferroni", "target"]
    rng = np.random.default_rng(0)
    problems = {
        "no change": (lambda: _changed(rng, 30, lambda own, _: own), None),
        "one column shifted by 0.45": (lambda: _changed(rng, 30, lambda own, _: own + 0.45), 0.75),
        "one column scaled by 1.8": (lambda: _changed(rng, 30, lambda own, _: 1.8 * own), 0.95),
        "two columns gain a correlation of 0.6": (
            lambda: _changed(rng, 30, lambda own, other: 0.8 * own + 0.6 * other),
            0.45,
        ),
        "every column shifted by 0.08": (
            lambda: rng.normal(size=(2, ROWS, 30)) + np.reshape([0, 0.08], (2, 1, 1)),
            0.5,
        ),
    }
    data = [[draw() for _ in range(RUNS)] for draw, _ in problems.values()]
    for (name, (_, target)), ours, runs in zip(
        problems.items(), designs.rejections(_two_samples, data), data, strict=True
    ):
        yield [name, f"{ours:.2f}", f"{_kolmogorov_smirnov(runs):.2f}", at_least(ours, target) if target else ""]
    runs = [(x, 0.45 * x[:, 7] ** 2 + rng.normal(size=ROWS)) for x in rng.normal(size=(RUNS, ROWS, 30))]
    (ours,) = designs.rejections(lambda key, x, y: kd.independence_test(x, y, key=key), [runs])
    yield ["independence: y = 0.45·x₇² + e", f"{ours:.2f}", "", at_least(ours, 0.95)]


def one_column() -> Table:
    changes = {
        "shifted by 0.45": lambda own, _: own + 0.45,
        "scaled by 1.8": lambda own, _: 1.8 * own,
        "skewed": lambda own, _: stats.expon.ppf(stats.norm.cdf(own)) - 1,
        "two-humped": lambda own, other: 0.92 * np.sign(own) + 0.39 * stats.norm.ppf(2 * stats.norm.cdf(abs(own)) - 1),
    }
    yield ["columns", *changes, "target"]
    rng = np.random.default_rng(0)
    for width, n_runs in ((10, RUNS), (100, RUNS), (1000, RUNS // 4)):
        data = [[_changed(rng, width, change) for _ in range(n_runs)] for change in changes.values()]
        ours, theirs = np.array(designs.rejections(_two_samples, data)), np.array(list(map(_kolmogorov_smirnov, data)))
        cells = [f"{a:.2f} / {b:.2f}" for a, b in zip(ours, theirs, strict=True)]
        yield [f"{width:,}", *cells, against("0.03 below at most", np.all(ours >= theirs - 0.03))]


def _trial(rng: np.random.Generator, design: str) -> tuple[dict, np.ndarray, dict]:
    """Columns 0 and 1 are shifted by 0.8 and 0.4 standard deviations."""
    patients, site = designs.unequal_clusters(30, ROWS), np.arange(ROWS) % 5
    arm, values = (
        rng.random(ROWS) < 0.4 + (site - 2) / 10 * (design in ("strata", "given")),
        rng.normal(size=(10, ROWS)),
    )
    keywords = {"strata": site, "given": site / 2, "clusters": patients, "weights": rng.gamma(4, size=ROWS)}
    if design == "clusters":
        arm, values = (rng.permutation(30) < 15)[patients], designs.clustered(rng, patients, 0.3, 10)
    values[:2] += np.outer([0.8, 0.4], arm)
    values[2:] += site / 2 * (design in ("strata", "given"))
    columns = [*values[:2], *np.exp(values[2:7]), *np.round(values[7:9]), kd.labels(np.digitize(values[9], [0, 1]))]
    return dict(enumerate(columns)), arm, {name: own for name, own in keywords.items() if name == design}


def comparisons() -> Table:
    yield ["design", "family-wise error", "intervals that cover: unchanged", "changed", "targets"]
    truth = np.array([*stats.norm.cdf(np.array([0.8, 0.4]) / 2**0.5), *[0.5] * 7, 0])
    for design in ("none", "strata", "clusters", "weights", "given"):
        rng, errors, covers = np.random.default_rng(0), [], []
        for seed in range(600):
            data, arm, keywords = _trial(rng, design)
            with warnings.catch_warnings(action="ignore"):
                found = kd.compare(data, arm, key=seed, n_resamples=199, **keywords)
            errors.append(np.min(np.asarray(found.adjusted_pvalue)[2:]) <= np.float32(0.05))
            covers.append((np.asarray(found.low) <= truth) & (truth <= np.asarray(found.high)))
        error, shares = np.mean(errors), [np.mean(own) for own in np.split(np.array(covers), [2], axis=1)[::-1]]
        targets = (
            against("0.06 at most", error <= 0.06),
            against("0.93 to 0.97", 0.93 <= min(shares) <= max(shares) <= 0.97),
        )
        yield [design, *(f"{own:.3f}" for own in (error, *shares)), "; ".join(targets)]


def _causes(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(size=(1000, 100))
    x[:, 5:10] = 0.9 * x[:, :5] + 0.19**0.5 * x[:, 5:10]
    a, b, c, d, e = x[:, :5].T
    return x, 0.7 * a**2 + 1.4 * np.sin(2 * b) + 1.5 * np.abs(c) + 1.5 * np.tanh(d) + 2 * np.cos(e) + rng.normal(
        size=1000
    )


def selections() -> Table:
    yield ["case", "`select_features`", "mutual information", "target"]
    rng, causes = np.random.default_rng(0), set(range(5))
    runs = [_causes(rng) for _ in range(40)]
    ours = np.mean([set(kd.select_features(x, y, key=0).selected) == causes for x, y in runs])
    theirs = np.mean([set(np.argsort(mutual_info_regression(x, y, random_state=0))[-5:]) == causes for x, y in runs])
    yield [
        "exactly the five causes",
        f"{ours:.2f}",
        f"{theirs:.2f}",
        against("0.80, and ahead", ours >= 0.8 and ours > theirs),
    ]
    empty = np.mean(
        [not kd.select_features(_causes(rng)[0], rng.normal(size=1000), key=0).selected for _ in range(100)]
    )
    yield ["no cause, and nothing taken", f"{empty:.2f}", "", at_least(empty, 0.93)]


def speed() -> Table:
    yield SPEED_HEADER
    setup = "rng = np.random.default_rng(0); x = rng.standard_normal((100_000, 100), np.float32)"
    setup += "; by = rng.random(100_000) < 0.5"
    call = "once(lambda: kd.compare(x, by, key=0))"
    first, second, peak = in_fresh_process(f"[{call}, {call}, peak_bytes()]", setup)
    for name, duration in (("first", first), ("second", second)):
        target = against("under 10 s and 1.5 GB", duration < 10 and peak < 1.5e9)
        yield [
            f"`compare`, 100,000 rows × 100 columns, {name} call",
            seconds(duration),
            "",
            f"{peak / 1e6:.0f} MB",
            target,
        ]
    setup = "from bench.wide import _causes; x, y = _causes(np.random.default_rng(0))"
    call = "once(lambda: kd.select_features(x, y, key=0))"
    for name, duration in zip(("first", "second"), in_fresh_process(f"[{call}, {call}]", setup), strict=True):
        yield [f"`select_features`, 1,000 rows × 100 columns, {name} call", seconds(duration), "", "", ""]
