"""`conditional_independence_test` beside causal-learn's KCI and RCIT."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from causallearn.utils.cit import CIT

import kdepjax as kd
from bench.held_out import HELD_OUT, held_out
from bench.measure import (
    SPEED_HEADER,
    Table,
    against,
    at_least,
    at_most_as_long,
    memory,
    once,
    side_by_side,
    speedup,
    time_and_peak,
    warm,
)

NULLS = ["null1", "null2", "null3", "null4", "index", "spread", "product", "warped", "tight"]
POWER = {"alt1": 0.27, "alt2": 0.84, "alt3": 0.76, "flip": 0.95}
HEADER = ["problem", "kdepjax", "KCI", "RCIT", "target"]
PEER_RUNS = 40


def causal_learn_test(method: str, x: Any, y: Any, z: Any) -> float:
    table = np.column_stack([x, y, getattr(z, "codes", z)]).astype(float)
    return CIT(table, method)(0, 1, list(range(2, table.shape[1])))


def _rates(generator: Callable[..., Any], problem: str, n: int, n_runs: int, peers: tuple[str, ...]) -> list[float]:
    # Plain calls, so that problems of one shape share a compilation.
    draw = jax.jit(lambda seed: generator(jax.random.key(seed), n, problem))
    pvalues = [[kd.conditional_independence_test(*draw(seed), key=seed).pvalue.item() for seed in range(n_runs)]]
    pvalues += [[causal_learn_test(method, *draw(seed)) for seed in range(PEER_RUNS)] for method in peers]
    if np.isnan(pvalues[0]).any():
        raise ArithmeticError(f"a p-value on {problem} is NaN")
    return [np.mean(np.array(values) <= 0.05) for values in pvalues]


def _level_row(problem: str, rates: list[float], limit: float) -> list[str]:
    return [problem, *(f"{rate:.3f}" for rate in rates), against(f"{limit} at most", rates[0] <= limit)]


def level_and_power() -> Table:
    yield HEADER
    for problem in NULLS:
        yield _level_row(problem, _rates(kd.datasets.conditional, problem, 500, 1000, ("kci", "rcit")), 0.07)
    for problem, target in POWER.items():
        rates = _rates(kd.datasets.conditional, problem, 500, 1000, ("kci", "rcit"))
        yield [problem, *(f"{rate:.3f}" for rate in rates), at_least(rates[0], target)]


def level_at_5000() -> Table:
    yield ["problem", "kdepjax", "target"]
    for problem in NULLS:
        yield _level_row(problem, _rates(kd.datasets.conditional, problem, 5000, 300, ()), 0.09)


def level_held_out() -> Table:
    yield HEADER
    for problem, n in HELD_OUT.items():
        yield _level_row(problem, _rates(held_out, problem, n, 1000, ("kci", "rcit")), 0.07)


def speed() -> Table:
    yield SPEED_HEADER
    (small, _), (large, peak) = (
        time_and_peak(
            "kd.conditional_independence_test(*data, key=0)", f"data = kd.datasets.conditional(0, {n}, 'product')"
        )
        for n in (10_000, 100_000)
    )
    data = kd.datasets.conditional(0, 2000, "product")
    kci = partial(once, lambda: causal_learn_test("kci", *data))
    ours, theirs = side_by_side(warm(lambda: kd.conditional_independence_test(*data, key=0)), kci)
    yield speedup("n = 2,000", ours, "KCI", theirs, 50)
    yield at_most_as_long("n = 100,000", large, "n = 10,000", small, 12)
    yield memory("n = 100,000", large, peak)
