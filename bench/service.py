"""Change points under a season and in short segments, and a monitor on days that follow the clock."""

import warnings
from collections.abc import Callable

import numpy as np
from changeforest import changeforest
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

import kdepjax as kd
from bench.designs import series
from bench.measure import Table, against
from bench.seasons import pattern, wave


def _found(x: np.ndarray, key: int, **options: int) -> list[int]:
    with warnings.catch_warnings(action="ignore"):
        return kd.change_points(x, key=key, **options).locations.tolist()


def seasonal_changes(n_runs: int = 200) -> Table:
    """A change of the noise's standard deviation is found if a cut lies within a twentieth of the rows."""
    yield ["series", "rows", "false alarms", "with `season=1`", "change found", "targets"]
    seasons = {
        "a pattern of 7": lambda rng, n, noise: noise + rng.uniform(0.3, 3) * pattern(rng, n, 7),
        "a wave of 12": lambda rng, n, noise: noise + rng.uniform(0.3, 5) * wave(n, 12),
        "a pattern of 24": lambda rng, n, noise: noise + rng.uniform(0.3, 3) * pattern(rng, n, 24),
        "a wave of 24 times the noise": lambda rng, n, noise: np.exp(0.3 * noise + wave(n, 24)),
    }
    for name, seasonal in seasons.items():
        for n in (120, 600):
            rng, step = np.random.default_rng(0), np.arange(n) >= 0.4 * n
            calm, changed = ([seasonal(rng, n, rng.normal(size=n) + own) for _ in range(n_runs)] for own in (0, step))
            false, blind = (
                np.mean([bool(_found(x, key, **own)) for key, x in enumerate(calm[:count])])
                for own, count in (({}, None), ({"season": 1}, 50))
            )
            found = np.mean([any(abs(at - 0.4 * n) <= n / 20 for at in _found(x, 0)) for x in changed[: n_runs // 2]])
            target = against("0.08 at most", false <= 0.08)
            yield [name, str(n), *(f"{own:.2f}" for own in (false, blind, found)), target]


def class_segments(n_runs: int = 40) -> Table:
    """The classes come in random order, each cut to a random size. Two of them have 9 to 14 rows."""
    yield ["table", "`change_points`", "changeforest", "target"]
    tables = {"iris": datasets.load_iris, "wine": datasets.load_wine, "digits": datasets.load_digits}
    tables |= {"breast cancer": datasets.load_breast_cancer}
    for name, load in tables.items():
        (values, classes), rng, indexes = load(return_X_y=True), np.random.default_rng(0), []
        for key in range(n_runs):
            order = rng.permutation(np.unique(classes))[:6]
            sizes = rng.permutation(
                [*rng.integers(9, 15, min(2, len(order) - 1)), *rng.integers(25, 75, 4)][: len(order)]
            )
            parts = [rng.permutation(values[classes == own])[:size] for own, size in zip(order, sizes, strict=True)]
            x, truth = np.vstack(parts), np.repeat(order, list(map(len, parts)))
            cuts = _found(x, key), changeforest(x, "random_forest", "bs").split_points()
            indexes.append([adjusted_rand_score(truth, np.digitize(range(len(x)), own)) for own in cuts])
        ours, theirs = np.mean(indexes, axis=0)
        yield [name, f"{ours:.3f}", f"{theirs:.3f}", against("level", ours >= theirs - 0.01)]


def _departures(rng: np.random.Generator, size: int, rough: float = 0) -> np.ndarray:
    """One day in the order of the clock: the hour, a delay that builds up, a load with a peak, and a distance."""
    hour = np.sort(rng.beta(2, 2, rng.integers(0.85 * size, 1.15 * size)))
    noise = rng.normal(size=(3, len(hour))) + 0.1 * rng.normal(size=(3, 1))
    weather = rough * rng.exponential() * series(rng, 1 - 10 / size, 1, len(hour))[0]
    delay, load = np.exp(0.5 * (noise[0] + 2 * hour + weather)), noise[1] + 2 * np.sin(np.pi * hour) ** 2
    return np.c_[24 * hour, delay, load, noise[2]]


def _rows_to_alarm(monitor: kd.Monitor, rows: np.ndarray, day: Callable[[], np.ndarray], most: int) -> tuple[int, bool]:
    while True:
        monitor, alarm = monitor.update(rows)
        if alarm or (seen := int(alarm.start) + len(rows)) >= most:
            return (int(alarm.row) + 1, True) if alarm else (seen, False)
        rows = day()


def clock(n_references: int = 20) -> Table:
    """Each reference is watched for 10 times the asked run length, in streams that start at any time of a new day."""
    yield ["days", "rows in one", "asked", "run length", "load shifted", "distance shifted", "targets"]
    for n_days, size, rough, asked in [
        (30, 300, 0, 1000),
        (30, 300, 0, 10_000),
        (30, 900, 0.3, 10_000),
        (10, 900, 0.3, 10_000),
        (60, 100, 0.3, 10_000),
        (30, 900, 0, 200),
    ]:
        rng, total, n_alarms, found = np.random.default_rng(0), 0, 0, []
        day = lambda: _departures(rng, size, rough)  # noqa: B023, E731
        for key in range(n_references):
            reference = np.vstack(days := [day() for _ in range(n_days)])
            periods = np.repeat(range(n_days), list(map(len, days)))
            monitor = kd.Monitor.fit(reference, key=key, run_length=asked, periods=periods)
            end = total + 10 * asked
            while total < end:
                n_rows, is_alarm = _rows_to_alarm(monitor, day()[rng.integers(size) :], day, end - total)
                total, n_alarms = total + n_rows, n_alarms + is_alarm
            shifts = np.diag(reference.std(axis=0))[2:]
            found += [[bool(monitor.update(day() + shift)[1]) for shift in shifts] for _ in range(10)]
        ratio, shares = total / max(n_alarms, 1) / asked, np.mean(found, axis=0)
        targets = against("0.5 to 3", 0.5 <= ratio <= 3), against("found within a day", shares.min() >= 0.9)
        name = f"{n_days}" + ", with spells of weather" * bool(rough)
        yield [name, str(size), f"{asked:,}", f"{ratio:.2f}×", *(f"{own:.2f}" for own in shares), "; ".join(targets)]
