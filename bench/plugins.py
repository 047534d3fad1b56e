"""Our conditional test inside tigramite, pgmpy and dowhy, beside their own. Each search has a fresh process."""

import subprocess
import warnings
from pkgutil import resolve_name
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

import kdepjax as kd
from bench.measure import Table, in_fresh_process, once, seconds

_ALPHA = 0.01
_PATIENCE = 180  # seconds for one search
# Each is (cause, effect, lag), and a function.
_LINKS = {
    (0, 1, 1): lambda v: 0.8 * np.abs(v),
    (1, 2, 2): lambda v: 1.2 * np.sin(v),
    (2, 3, 0): lambda v: 0.5 * v,
    (0, 3, 3): lambda v: 1.2 * np.cos(1.5 * v),
    (3, 4, 1): lambda v: 0.9 * np.tanh(v),
}
_ARROWS = [("a", "b"), ("b", "c"), ("b", "d"), ("e", "d"), ("d", "f")]


def lagged_search(method: str, seed: int) -> list[float]:
    """The time, F1 and share of false links, over the links between different series and at unused lags."""
    from tigramite.data_processing import DataFrame
    from tigramite.pcmci import PCMCI

    series = np.random.default_rng(seed).normal(size=(600, 5))
    for t in range(3, 600):
        for effect in range(5):
            causes = (f(series[t - lag, cause]) for (cause, own, lag), f in _LINKS.items() if own == effect)
            series[t, effect] += 0.5 * series[t - 1, effect] + sum(causes)
    tests = {
        "kdepjax": lambda: kd.interop.tigramite.ConditionalTest(key=seed),
        "GPDC": resolve_name("tigramite.independence_tests.gpdc.GPDC"),
        # Its own estimate of the block length fails on NumPy 2.4.
        "CMIknn": lambda: resolve_name("tigramite.independence_tests.cmiknn.CMIknn")(sig_blocklength=5),
    }
    search, graphs = PCMCI(DataFrame(series[100:]), tests[method]()), []
    with warnings.catch_warnings(action="ignore"):
        duration = once(lambda: graphs.append(search.run_pcmciplus(tau_max=3, pc_alpha=_ALPHA)["graph"]))
    truth, counts = np.zeros((5, 5, 4), bool), np.ones((5, 5, 4), bool)
    truth[tuple(np.transpose(list(_LINKS)))] = True
    counts[:, :, 0], counts[range(5), range(5), 1] = np.triu(counts[:, :, 0], 1), False
    found = (graphs[0] != "") & counts
    return [duration, 2 * np.sum(found & truth) / (found.sum() + truth.sum()), found[counts & ~truth].mean()]


def lagged(n_series: int = 8) -> Table:
    yield ["PCMCI+ with", "series", "first search", "F1", "false links"]
    _, f1, false = np.mean([lagged_search("kdepjax", seed) for seed in range(n_series)], axis=0)
    yield ["kdepjax", f"mean of {n_series}", "", f"{f1:.2f}", f"{false:.3f}"]
    for method in ("kdepjax", "GPDC", "CMIknn"):
        call, setup = f"lagged_search({method!r}, 0)", "from bench.plugins import lagged_search"
        try:
            duration, f1, false = in_fresh_process(call, setup, timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            yield [method, "the first", f"not done after {_PATIENCE} s", "", ""]
        else:
            yield [method, "the first", seconds(duration), f"{f1:.2f}", f"{false:.3f}"]


def _curved(seed: int, n: int = 1000) -> pd.DataFrame:
    a, e, *noise = np.random.default_rng(seed).normal(size=(6, n))
    b = np.abs(a) * 2 - 1.6 + noise[0] / 2
    d = np.cos(2 * b) + np.abs(e) + noise[1] / 2
    return pd.DataFrame(
        {"a": a, "b": b, "c": np.sin(2 * b) + noise[2] / 2, "d": d, "e": e, "f": np.abs(d - 1) + noise[3] / 2}
    )


def pgmpy_search(is_ours: bool, seed: int) -> list[float]:
    """The time, and whether the skeleton is right."""
    from pgmpy.causal_discovery import PC

    data = _curved(seed)
    search = PC(ci_test=kd.interop.pgmpy.ci_test(data, key=seed) if is_ours else None, show_progress=False)
    duration = once(lambda: search.fit(data))
    return [duration, float(set(map(frozenset, search.skeleton_.edges)) == set(map(frozenset, _ARROWS)))]


def falsification(is_ours: bool, seed: int) -> list[float]:
    """The time, and whether the true graph is rejected."""
    from dowhy.gcm.falsify import falsify_graph
    from dowhy.gcm.util.general import set_random_seed

    set_random_seed(seed)
    test, results = kd.interop.dowhy.independence_test(key=seed), []
    options: dict[str, Any] = {"independence_test": test, "conditional_independence_test": test} if is_ours else {}
    options |= {"n_jobs": 1, "show_progress_bar": False}
    duration = once(lambda: results.append(falsify_graph(nx.DiGraph(_ARROWS), _curved(seed), **options)))
    return [duration, float(results[0].falsified)]


def static(n_runs: int = 20) -> Table:
    yield ["search", "test", "first search", "outcome"]
    for name, search, outcome in (
        ("pgmpy's `PC`", pgmpy_search, "the right skeleton"),
        ("dowhy's `falsify_graph`", falsification, "the true graph rejected"),
    ):
        for is_ours in (True, False):
            setup = f"from bench.plugins import {search.__name__} as search"
            duration, first = in_fresh_process(f"search({is_ours}, 0)", setup)
            runs = 1 if search is falsification and not is_ours else n_runs
            count = first + sum(search(is_ours, seed)[1] for seed in range(1, runs))
            yield [
                name,
                "kdepjax" if is_ours else "its default",
                seconds(duration),
                f"{outcome} in {count:.0f} of {runs}",
            ]
