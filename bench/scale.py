"""Large samples, low ranks and several processes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dcor
import jax.numpy as jnp
import numpy as np
from jax import Array, random

import kdepjax as kd
from bench.defaults import coarse, ten_columns
from bench.measure import (
    POWER_RUNS,
    SPEED_HEADER,
    Table,
    against,
    at_least,
    at_most_as_long,
    in_fresh_process,
    memory,
    normal_pair,
    rate,
    side_by_side,
    speedup,
    time_and_peak,
    warm,
)

SWITCH = 8192  # the most rows that the default tests treat exactly
EMBEDDINGS = """
rng = np.random.default_rng(0)
centres = rng.standard_normal((21, 384), np.float32)
def embed(clusters):
    rows = rng.standard_normal((len(clusters), 384), np.float32)
    for start in range(0, len(rows), 1000):
        part = rows[start : start + 1000]
        part += centres[clusters[start : start + 1000]] / 2
        part /= np.linalg.norm(part, axis=1, keepdims=True)
    return rows
x, y = embed(rng.integers(20, size=200_000)), embed(np.r_[rng.integers(20, size=1900), [20] * 100])
"""


def speed() -> Table:
    yield SPEED_HEADER
    x, y = normal_pair(10**6, 1, "float64")[..., 0]
    peers = [warm(partial(dcor.distance_covariance_sqr, x, y, method=method)) for method in ("mergesort", "avl")]
    ours, *theirs = side_by_side(warm(lambda: kd.dcov2(x, y)), *peers)
    yield speedup("scalar `dcov2`, n = 1,000,000", ours, "dcor's fastest", min(theirs), 1)
    for name, share in (("independence_test", 1), ("two_sample_test", 2)):
        call, case = f"kd.{name}(x, y, key=0)", f"`{name}`, 1,000,000 rows"
        (small, _), (large, peak) = (time_and_peak(call, f"x, y = normal_pair({n // share})") for n in (10**5, 10**6))
        yield speedup(case, large, "one scalar statistic by dcor", min(theirs), 1)
        yield memory(case, large, peak, 1.5e9)
        yield at_most_as_long(case, large, "100,000 rows", small, 12)
    usage = time_and_peak("kd.hsic_test(x, y, rank=64, key=0)", "x, y = normal_pair(10**6)")
    yield memory("`hsic_test(rank=64)`, 1,000,000 rows", *usage, 1.5e9)

    call = "kd.two_sample_test(x, y, key=0)"
    pvalue, duration, peak = in_fresh_process(f"[{call}.pvalue, once(lambda: {call}), peak_bytes()]", EMBEDDINGS)
    yield memory("200,000 against 2,000 embeddings, d = 384", duration, peak, 2e9)
    yield ["the same: 5% of the batch from a new cluster", "", "", f"p = {pvalue:.3f}", against("found", pvalue < 0.01)]
    two, one = side_by_side(partial(_pinned, 2), partial(_pinned, 1))
    yield speedup("exact `hsic_test`, n = 20,000, two pinned processes", two, "one pinned process", one, 1.6)


def _pinned(n_processes: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def run(process: int) -> float:
        setup = f"""
jax.distributed.initialize(
    "{address}", {n_processes}, {process}, coordinator_bind_address="{address}", cluster_detection_method="deactivate"
)
mesh, (x, y) = jax.make_mesh(({n_processes},), ("hosts",)), normal_pair(20_000)"""
        expression = "min(once(lambda: kd.hsic_test(x, y, key=0, mesh=mesh)) for _ in range(3))"
        return in_fresh_process(expression, setup, core=sorted(os.sched_getaffinity(0))[process])

    with ThreadPoolExecutor() as pool:
        return max(pool.map(run, range(n_processes)))


def _diluted(key: Array, n: int, problem: float, share: float) -> tuple[Array, Array]:
    """Problems in which a share of the rows are dependent, so that power stays between 0 and 1 on many rows."""
    own_key, mix_key = random.split(key)
    pairs = [coarse(own_key, index, n) for index in range(3)]
    pairs += [tuple(v[:, 0] for v in kd.datasets.sinusoid(own_key, n, frequency)) for frequency in (2, 3, 4)]
    x, y = jnp.array(pairs)[jnp.int32(problem)]
    rows = jnp.arange(n)
    cut = jnp.int32(share * n)
    return x, y[
        jnp.where(rows < cut, rows, cut + (rows - cut + 1 + random.bernoulli(mix_key)) % jnp.maximum(n - cut, 1))
    ]


def _ten_columns(key: Array, n: int, share: float) -> tuple[Array, Array]:
    return ten_columns(key, n, 0.12 * share)


def power() -> Table:
    yield ["problem, n = 2,000", "`rank=64`", "exact", "target"]
    tests = partial(kd.hsic_test, rank=64), kd.hsic_test
    level = rate(tests[0], _diluted, n=2000, problem=0.0, share=0.0)
    yield ["independent", f"{level:.3f}", "", against("0.05 ± 0.014", abs(level - 0.05) <= 0.014)]
    names = ["linear", "scale", "circle", "sinusoid 2", "sinusoid 3", "sinusoid 4"]
    problems = [(_diluted, {"problem": float(at), "share": 1.0 if at > 2 else 0.32}) for at in range(6)]
    for name, (sampler, point) in zip(
        [*names, "10 columns"], [*problems, (_ten_columns, {"share": 0.32})], strict=True
    ):
        low_rank, exact = (rate(test, sampler, POWER_RUNS, n=2000, **point) for test in tests)
        yield [name, f"{low_rank:.2f}", f"{exact:.2f}", at_least(low_rank, max(exact - 0.05, 0))]


def switch() -> Table:
    """On the same draws, less their last rows."""
    yield ["problem", "8,192 rows, exact", "8,194 rows, low rank", "target"]
    for name, test, sampler, point, n_samples in (
        ("linear", kd.independence_test, _diluted, {"problem": 0.0, "share": 0.16}, 1),
        ("10 columns", kd.independence_test, _ten_columns, {"share": 0.16}, 1),
        ("mixture, σ = 1.15", kd.two_sample_test, kd.datasets.mixture, {"sigma": 1.15}, 2),
        ("blobs, ε = 1.5", kd.two_sample_test, kd.datasets.blobs, {"epsilon": 1.5}, 2),
    ):
        draws = [sampler(random.key(seed), n=(SWITCH + 2) // n_samples, **point) for seed in range(100)]
        rates = [
            np.mean([test(x[:n], y[:n], key=key, n_resamples=199).pvalue <= 0.05 for key, (x, y) in enumerate(draws)])
            for n in (SWITCH // n_samples, None)
        ]
        yield [name, *(f"{value:.2f}" for value in rates), at_least(rates[1], rates[0] - 0.05)]
