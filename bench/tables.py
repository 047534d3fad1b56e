"""`pairwise_dependence` and `pc`, beside causal-learn."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from causallearn.search.ConstraintBased.PC import pc as their_pc
from causallearn.utils.cit import CIT

import kdepjax as kd
from bench.measure import (
    SPEED_HEADER,
    Table,
    against,
    at_most_as_long,
    in_fresh_process,
    once,
    side_by_side,
    speedup,
    warm,
)


def speed() -> Table:
    yield SPEED_HEADER
    data = np.random.default_rng(0).normal(size=(2000, 200))
    ours, theirs = side_by_side(
        warm(lambda: kd.pairwise_dependence(data, key=0)),
        lambda: 19_900 / 5 * once(lambda: [CIT(data, "kci")(0, column) for column in range(1, 6)]),
    )
    yield speedup("`pairwise_dependence`, 200 columns × 2,000 rows", ours, "KCI, scaled from 5 pairs", theirs, 1000)

    setup = """data, truth = map(np.asarray, kd.datasets.random_dag(0, 10_000, 30, parents=2))
graphs = []; duration = once(lambda: graphs.append(kd.pc(data, key=0))); found = graphs[0].adjacency"""
    counts = "((found | found.T) & truth).sum(), truth.sum(), len(graphs[0].edges)"
    ours, right, n_true, n_found = in_fresh_process(f"[duration, {counts}]", setup)
    theirs = 20 * np.median([once(lambda: CIT(data, "kci")(0, 1, [2, 3, 4])) for _ in range(3)])
    case = f"`pc`, 30 nodes, 10,000 rows, first call: {right:.0f} of {n_true:.0f} edges, {n_found - right:.0f} false"
    yield speedup(case, ours, "20 KCI tests at n = 2,000", theirs, 1)


def false_discoveries() -> Table:
    yield ["columns", "false discovery rate", "true pairs found", "target"]
    rng, runs = np.random.default_rng(0), 100
    shapes = {"normal": lambda v: v, "skewed": lambda v: np.exp(2 * v), "binary, 5% ones": lambda v: v > 1.645}
    shapes["95% zeros"] = lambda v: v * (abs(v) > 1.96)
    first, second = np.triu_indices(60, 1)
    is_real = (first < 5) & (second == first + 5)
    for name, shape in shapes.items():
        shares, found = [], []
        for _ in range(runs):
            data = rng.normal(size=(2000, 60))
            data[:, 5:10] = 0.5 * data[:, :5] + 0.866 * data[:, 5:10]
            table = kd.pairwise_dependence(shape(data).astype(float), key=0)
            chosen = np.asarray(table.adjusted_pvalue)[first, second] <= 0.05
            shares.append(np.sum(chosen & ~is_real) / max(chosen.sum(), 1))
            found.append(chosen[is_real].mean())
        met = np.mean(shares) <= 0.05 + 2 * np.std(shares) / np.sqrt(runs)
        yield [name, f"{np.mean(shares):.3f}", f"{np.mean(found):.2f}", against("0.05 at most", met)]


def _their_skeleton(data: np.ndarray, method: str) -> np.ndarray:
    return their_pc(data, 0.05, method, show_progress=False).G.graph != 0


def _our_skeleton(data: Any) -> np.ndarray:
    adjacency = kd.pc(data, key=0).adjacency
    return adjacency | adjacency.T


METHODS = {"kdepjax": _our_skeleton} | {
    f"causal-learn, {m.upper()}": partial(_their_skeleton, method=m) for m in ("kci", "rcit")
}


def random_graphs() -> Table:
    yield ["PC with", "skeleton F1", "true edges", "false edges", "target"]
    problems = [tuple(map(np.asarray, kd.datasets.random_dag(seed, 500, 10, parents=1.5))) for seed in range(20)]
    scores = {}
    for name, method in METHODS.items():
        found = [(method(data.astype(float)), truth) for data, truth in problems]
        right, n_found, n_true = np.transpose([(np.sum(f & t), f.sum() / 2, t.sum()) for f, t in found])
        scores[name] = np.mean(2 * right / (n_found + n_true)), right.sum(), n_true.sum(), np.sum(n_found - right)
    for name, (f1, right, n_true, wrong) in scores.items():
        target = against("the highest", f1 == max(scores.values())[0]) if name == "kdepjax" else ""
        yield [name, f"{f1:.3f}", f"{right:.0f} of {n_true:.0f}", f"{wrong:.0f}", target]


def _linear_graph(seed: int, noise: float, n: int = 500, nodes: int = 6) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    arrows, data = np.triu(rng.random((nodes, nodes)) < 0.4, 1), rng.normal(size=(n, nodes))
    weights = arrows * rng.uniform(0.5, 1.5, arrows.shape) * rng.choice([-1, 1], arrows.shape)
    for node in np.flatnonzero(arrows.any(axis=0)):
        data[:, node] = data @ weights[:, node] + noise * data[:, node]
    return data, arrows


def linear_graphs() -> Table:
    def score(noise: float, test: Any) -> float:
        scores = []
        for data, truth in (_linear_graph(seed, noise) for seed in range(10)):
            found = kd.pc(data, key=0, test=test).adjacency
            scores.append(2 * np.sum((found | found.T) & truth) / (np.sum(found | found.T) / 2 + truth.sum()))
        return float(np.mean(scores))

    yield ["noise", "skeleton F1", "with Fisher's z", "target"]
    for noise in (1, 0.3, 0.1, 0.05):
        ours, fisher = score(noise, None), score(noise, kd.fisher_z_test)
        yield [str(noise), f"{ours:.3f}", f"{fisher:.3f}", against("0.03 below at most", ours >= fisher - 0.03)]


def sachs_graph(sachs: str) -> Table:
    path = Path(sachs).resolve()
    data, edges = np.log(pd.read_csv(path)), pd.read_csv(path.with_name("sachs_edges.csv"))
    truth = np.zeros((data.shape[1],) * 2, bool)
    truth[tuple(data.columns.get_indexer(edges.iloc[:, end]) for end in (0, 1))] = True

    def described(name: str) -> str:
        found = METHODS[name](data.to_numpy())
        return f"{np.sum(found & truth)} true edges, {found.sum() // 2 - np.sum(found & truth)} false"

    yield SPEED_HEADER
    cold = partial(
        in_fresh_process,
        "once(lambda: kd.pc(data, key=0))",
        f"data = np.log(np.loadtxt({str(path)!r}, delimiter=',', skiprows=1))",
    )
    ours, first, theirs = side_by_side(
        warm(lambda: kd.pc(data, key=0)), cold, partial(once, lambda: _their_skeleton(data.to_numpy(), "kci"))
    )
    yield speedup(f"`pc`: {described('kdepjax')}", ours, f"PC with KCI: {described('causal-learn, KCI')}", theirs, 10)
    yield speedup("`pc`, first call", first, "PC with KCI", theirs, 3)
    repeated, single = side_by_side(warm(lambda: kd.pc(data, key=0, n_subsamples=50)), warm(lambda: kd.pc(data, key=0)))
    yield at_most_as_long("`pc` with 50 half-samples", repeated, "one search", single, 15)


def penguins_graph(penguins: str) -> Table:
    """KCI gets the labels as numbers."""
    path = str(Path(penguins).resolve())
    table = pd.read_csv(path).dropna()
    numbers = table.apply(lambda column: column if column.dtype.kind in "fi" else column.factorize()[0]).to_numpy(float)
    read = f"import pandas as pd; data = pd.read_csv({path!r}).dropna()"
    cold = partial(in_fresh_process, "once(lambda: kd.pc(data, key=0))", read)
    first, theirs = side_by_side(cold, partial(once, lambda: _their_skeleton(numbers, "kci")))
    yield SPEED_HEADER
    yield speedup("`pc`, first call", first, "PC with KCI", theirs, 3)


def stability(n_graphs: int = 12) -> Table:
    yield ["stability", "edges", "true"]
    shares, are_true = [], []
    for seed in range(n_graphs):
        data, truth = map(np.asarray, kd.datasets.random_dag(seed, 500, 8, parents=1.5))
        shares += list(kd.pc(data, key=seed, n_subsamples=20).edge_stability[np.triu_indices(8, 1)])
        are_true += list((truth | truth.T)[np.triu_indices(8, 1)])
    for low, high in ((0.8, 1), (0.5, 0.8), (0.2, 0.5), (0, 0.2)):
        own = np.array(are_true)[(np.array(shares) > low) & (np.array(shares) <= high)]
        yield [f"over {low}, up to {high}", str(len(own)), str(own.sum())]
