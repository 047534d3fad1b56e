"""The measures as losses, beside the few lines of `jnp` that a user would otherwise write."""

import gc
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kdepjax as kd
from bench.measure import Table, against, in_fresh_process, once, seconds, side_by_side, times
from kdepjax.kernels import Distance, Gaussian, Linear

ROWS = (64, 129, 256, 511, 1024, 2049, 4096)
WIDTHS = (2, 16, 17, 64, 512)
Loss = Callable[[jax.Array, jax.Array], jax.Array]


def _squared(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T


def gaussian(width: float) -> Loss:
    return lambda a, b: jnp.exp(-_squared(a, b) / (2 * width**2))


def _distance(a: jax.Array, b: jax.Array) -> jax.Array:
    return -jnp.sqrt(jnp.maximum(_squared(a, b), 1e-12)) / 2


def _sum(width: float) -> Loss:
    def kernel(a: jax.Array, b: jax.Array) -> jax.Array:
        squared = _squared(a, b)
        gaussians = sum(jnp.exp(-squared / (2 * (factor * width) ** 2)) for factor in (0.5, 1, 2))
        return gaussians - jnp.sqrt(jnp.maximum(squared, 1e-12)) / 2

    return kernel


def _mmd2(k: Loss) -> Loss:
    return lambda x, y: k(x, x).mean() + k(y, y).mean() - 2 * k(x, y).mean()


def _centred(gram: jax.Array) -> jax.Array:
    return gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()


def _hsic(k: Loss) -> Loss:
    return lambda x, y: jnp.mean(k(x, x) * _centred(k(y, y)))


def _cka(k: Loss) -> Loss:
    def cka(x: jax.Array, y: jax.Array) -> jax.Array:
        a, b = _centred(k(x, x)), _centred(k(y, y))
        return jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b))

    return cka


def _linear_hsic(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.sum(((x - x.mean(0)).T @ (y - y.mean(0))) ** 2) / len(x) ** 2


def _linear_cka(x: jax.Array, y: jax.Array) -> jax.Array:
    return _linear_hsic(x, y) / jnp.sqrt(_linear_hsic(x, x) * _linear_hsic(y, y))


def _stein(widths: list[float]) -> Loss:
    """The biased discrepancy under a sum of Gaussian kernels, where the scores are y − x."""

    def discrepancy(x: jax.Array, y: jax.Array) -> jax.Array:
        scores, squared = y - x, _squared(x, x)
        own, mixed, agreement = (scores * x).sum(1), scores @ x.T, scores @ scores.T
        cross = own[:, None] + own - mixed - mixed.T + x.shape[1]
        each = (jnp.exp(-squared / (2 * w**2)) * (agreement + cross / w**2 - squared / w**4) for w in widths)
        return jnp.mean(sum(each))

    return discrepancy


def cases(columns: int) -> dict[str, tuple[Loss, Loss]]:
    """The package's loss, and the dense formula."""
    width = columns**0.5
    one, smooth = Gaussian(width), Gaussian(width / 2) + Gaussian(width) + Gaussian(2 * width)
    many, biased_cka = smooth + Distance(), partial(kd.cka, estimator="biased")

    def stein(kernel: kd.kernels.Kernel, x: jax.Array, y: jax.Array) -> jax.Array:
        return kd.stein_discrepancy(x, scores=y - x, kernel=kernel, estimator="biased")

    return {
        "`mmd2`": (partial(kd.mmd2, kernel=one), _mmd2(gaussian(width))),
        "`energy_distance`": (kd.energy_distance, lambda x, y: 2 * _mmd2(_distance)(x, y)),
        "`hsic`": (partial(kd.hsic, kernel_x=one, kernel_y=one), _hsic(gaussian(width))),
        "`cka`": (partial(biased_cka, kernel_x=one, kernel_y=one), _cka(gaussian(width))),
        "`mmd2`, sum of kernels": (partial(kd.mmd2, kernel=many), _mmd2(_sum(width))),
        "`hsic`, sum of kernels": (partial(kd.hsic, kernel_x=many, kernel_y=many), _hsic(_sum(width))),
        "`cka`, sum of kernels": (partial(biased_cka, kernel_x=many, kernel_y=many), _cka(_sum(width))),
        "`stein_discrepancy`": (partial(stein, one), _stein([width])),
        "`stein_discrepancy`, sum of kernels": (partial(stein, smooth), _stein([width / 2, width, 2 * width])),
        "`hsic`, linear": (partial(kd.hsic, kernel_x=Linear(), kernel_y=Linear()), _linear_hsic),
        "`cka`, linear": (partial(biased_cka, kernel_x=Linear(), kernel_y=Linear()), _linear_cka),
    }


def data(*shape: int) -> tuple[jax.Array, jax.Array]:
    x, noise = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    return jnp.asarray(x), jnp.asarray(0.3 * x + noise + 0.2)


def ratios(functions: list[Callable[..., Any]], *arguments: Any) -> tuple[float, float]:
    """The first function's time over the second's, warm and to compile. Their results must agree."""
    compiled, compiling, results = [], [], []
    for function in functions:
        gc.collect()  # or a collection of earlier cells' garbage may fall into this one's time
        start = time.perf_counter()
        compiled.append(jax.jit(function).lower(*arguments).compile())
        compiling.append(time.perf_counter() - start)
        results.append(jax.block_until_ready(compiled[-1](*arguments)))
    for ours, dense in zip(*map(jax.tree.leaves, results), strict=True):
        # The dense formula's own distances are off by the root of a rounding error where rows are equal.
        np.testing.assert_allclose(ours, dense, atol=0.02 * np.abs(dense).max())
    clocks = [partial(once, partial(function, *arguments)) for function in compiled]
    duration = clocks[1]()
    ours, dense = side_by_side(*clocks, rounds=int(np.clip(0.15 / duration, 1 if duration > 0.5 else 3, 300)))
    return ours / dense, compiling[0] / compiling[1]


def speed() -> Table:
    """Value and gradient in x, in every cell of the sweep."""
    # Each group of cells, and the ratio that none of them should exceed.
    groups = {
        "under 256 rows": (lambda rows, columns: rows < 256, 1.3),
        "from 256 rows": (lambda rows, columns: rows >= 256, 1.0),
        "from 2,049 rows, to 64 columns": (lambda rows, columns: rows >= 2048 and columns <= 64, 0.55),
        "4,096 rows, to 16 columns": (lambda rows, columns: rows == 4096 and columns <= 16, 0.35),
    }
    yield ["loss", *groups, "worst cell", "compiling", "target"]
    for name in cases(1):
        warm, compiling = {}, {}
        for cell in itertools.product(ROWS, WIDTHS):
            functions = [jax.value_and_grad(loss) for loss in cases(cell[1])[name]]
            warm[cell], compiling[cell] = ratios(functions, *data(*cell))
        cells, targets = [], []
        for holds, limit in groups.values():
            own = np.array([ratio for cell, ratio in warm.items() if holds(*cell)])
            cells.append(f"{np.median(own):.2f} ({own.max():.2f})")
            targets.append(against(f"{limit} in {np.sum(own <= limit)} of {len(own)}", own.max() <= limit))
        typical = np.median(list(compiling.values()))
        targets.append(against("3", typical <= 3))
        rows, columns = max(warm, key=warm.__getitem__)
        compiled = f"{typical:.1f} ({max(compiling.values()):.1f})"
        yield [name, *cells, f"{rows:,} × {columns}", compiled, "" if "linear" in name else "; ".join(targets)]


def share_of_work(name: str, mode: str, rows: int) -> float:
    """One of four devices' arithmetic over that of a single device, as XLA counts it. Call it in a new process."""
    jax.config.update("jax_num_cpu_devices", 4)
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh, loss, arrays = jax.make_mesh((4,), ("rows",), (axis_type,)), cases(16)[name][0], data(rows, 16)
    shared = jax.shard_map(partial(loss, axis_name="rows"), mesh=mesh, in_specs=P("rows"), out_specs=P())

    def work(loss: Loss, arrays: Any) -> float:
        return jax.jit(jax.value_and_grad(loss)).lower(*arrays).compile().cost_analysis()["flops"]

    sharded = jax.device_put(arrays, NamedSharding(mesh, P("rows")))
    return work(shared if mode == "named" else loss, sharded) / work(loss, arrays)


def shared() -> Table:
    yield ["each of four devices' share of the arithmetic", "`axis_name=`", "automatic axes", "explicit axes", "target"]
    for name in ("`mmd2`", "`hsic`"):
        setup = "from bench.losses import share_of_work"
        modes = "named", "auto", "explicit"
        shares = [in_fresh_process(f"share_of_work({name!r}, {mode!r}, 512)", setup) for mode in modes]
        yield [f"{name}, 512 × 16", *(f"{share:.2f}" for share in shares), against("0.3", max(shares) <= 0.3)]


def batched() -> Table:
    yield ["`mmd2` under `vmap`, 300 × 80 rows", *(f"{columns} columns" for columns in WIDTHS[:4]), "target"]
    for name, transform in (("value", lambda loss: loss), ("value and gradient", jax.value_and_grad)):
        each = [
            ratios([jax.vmap(transform(loss)) for loss in cases(columns)["`mmd2`"]], *data(300, 80, columns))[0]
            for columns in WIDTHS[:4]
        ]
        yield [name, *(f"{ratio:.2f}" for ratio in each), against("1.2", max(each) <= 1.2)]


_GRADIENT = "f = jax.jit(jax.value_and_grad(lambda x, y: kd.{})); k = kd.kernels.Gaussian(3.0); call = lambda: f(x, y)"
_OPTIMIZE = "call = lambda: kd.selection.optimize(kd.selection.{}, {}, x, y + x / 2, steps=100).history"
_BESIDE_EARLIER = [  # the case, its rows, the call, and by how much it should be faster
    ("gradient of `mmd2`", 20_000, _GRADIENT.format("mmd2(x, y, kernel=k)"), 5),
    ("gradient of `hsic`", 20_000, _GRADIENT.format("hsic(x, y, kernel_x=k, kernel_y=k)"), 5),
    ("`optimize(mmd_power)`", 1000, _OPTIMIZE.format("mmd_power", "kd.kernels.Gaussian()"), 3),
    ("`optimize(hsic_power)`", 1000, _OPTIMIZE.format("hsic_power", "(kd.kernels.Gaussian(),) * 2"), 3),
]


def _time_and_peak(rows: int, call: str, package: str = "") -> np.ndarray:
    setup = f"x, y = normal_pair({rows}, 8)\n{call}\nwarm_up(call)"
    return in_fresh_process("[once(call), peak_bytes()]", setup, package=package)


def large() -> Table:
    yield ["on 8 columns", "rows", "time", "peak memory of the process", "target"]
    for name, rows, call, _ in _BESIDE_EARLIER:
        duration, peak = _time_and_peak(rows, call)
        yield [
            name,
            f"{rows:,}",
            seconds(duration),
            f"{peak / 1e6:.0f} MB",
            against("500 MB", peak < 5e8) * (rows > 1000),
        ]


def beside(earlier: str) -> Table:
    """Beside an earlier release, from the folder that holds its checkout."""
    for name, rows, call, target in _BESIDE_EARLIER:
        ours, theirs = (_time_and_peak(rows, call, package)[0] for package in ("", earlier))
        yield [
            name,
            seconds(ours),
            seconds(theirs),
            times(theirs / ours),
            against(times(target), theirs >= target * ours),
        ]
