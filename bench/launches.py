"""What one call asks of a GPU, read from its program as XLA compiles it for an H100. No GPU is needed.

It needs JAX's CUDA plug-in and NVIDIA's compiler, and a process of its own: `bench/README.md` has the commands.
"""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import nvidia
from jax.experimental import topologies

import kdepjax as kd
from bench.losses import cases
from bench.measure import Table, against

os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={Path(nvidia.__path__[0], 'cu13')}"
jax.config.update("jax_platforms", "cpu")

_H100 = {
    "cuda_compute_capability": "{major: 9}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "max_blocks_per_multiprocessor": 32,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.2.0"',
    "compile_time_toolkit_version": '"13.2.0"',
    "dnn_version": '"9.23.0"',
    "cub_version": '"3.1.2"',
}
_NOT_LAUNCHED = r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency|.*-done"


@cache
def _on_gpu() -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {{{fields}}}'
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1").devices
    return jax.sharding.make_single_device_sharding(device)


def _asked(bodies: dict[str, str], name: str) -> np.ndarray:
    """The launches and the waits for the host of one computation. Of a branch's sides, it takes the shortest."""
    total = np.zeros(2, int)
    for operation, details in re.findall(r" = .*?[\]})] ([a-z-]+)\((.*)", bodies[name]):
        called = [name for name in re.findall(r"%([\w.-]+)", details) if name in bodies]
        if operation == "conditional":
            total += min((_asked(bodies, side) for side in called), key=sum) + np.array([0, 1])
        elif operation == "while":
            n_steps = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', details)[1])
            total += n_steps * _asked(bodies, re.search(r"body=%([\w.-]+)", details)[1])
        elif operation == "call":
            total += _asked(bodies, called[0])
        elif not re.fullmatch(_NOT_LAUNCHED, operation):
            total[0] += 1
    return total


def counts(function: Callable[..., Any], *shapes: tuple[int, ...]) -> tuple[int, int, float]:
    """Launches, waits, and gigabytes of scratch memory."""
    arguments = [jax.ShapeDtypeStruct(shape, np.float32, sharding=_on_gpu()) for shape in shapes]
    compiled = jax.jit(function).lower(*arguments).compile()
    program = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) (.*?)^\}", program, re.MULTILINE | re.DOTALL))
    launches, waits = _asked(bodies, re.search(r"ENTRY %(\S+)", program)[1])
    return launches, waits, compiled.memory_analysis().temp_size_in_bytes / 1e9


def losses() -> Table:
    yield ["launches / waits, on 32 columns", "256 rows", "4,096 rows", "65,536 rows", "its scratch memory", "target"]
    fixed = {name: ours for name, (ours, _) in cases(32).items() if "linear" not in name}
    by_median = {f"`{loss.__name__}`, median bandwidth": loss for loss in (kd.mmd2, kd.hsic)}
    dense = [counts(jax.value_and_grad(cases(32)["`mmd2`"][1]), *[(n, 32)] * 2) for n in (256, 4096)]
    yield ["the formula for MMD", *(f"{launches} / {waits}" for launches, waits, _ in dense), "too large", "", ""]
    for name, loss in (fixed | by_median).items():
        small, medium, large = (counts(jax.value_and_grad(loss), *[(n, 32)] * 2) for n in (256, 4096, 65_536))
        most = 100 if name in by_median else 35
        targets = [
            against(f"{most} / 1", max(small[0], medium[0]) <= most and max(small[1], medium[1]) <= 1),
            against("1,000 / 1, 2.5 GB", large[0] <= 1000 and large[1] <= 1 and large[2] <= 2.5),
        ]
        cells = (f"{launches:,} / {waits}" for launches, waits, _ in (small, medium, large))
        yield [name, *cells, f"{large[2]:.1f} GB", "; ".join(targets)]


def tests() -> Table:
    yield ["test", "rows", "launches", "waits", "target"]
    wide = [(2000, 5)] * 2
    for test, shapes, most in (
        (kd.hsic_test, wide, 300),
        (kd.independence_test, wide, 300),
        (kd.two_sample_test, wide, 300),
        (kd.dhsic_test, [(2000,)] * 3, 2000),
        (kd.hsconic_test, [(500,), (500,), (500, 3)], 2000),
    ):
        launches, waits, _ = counts(partial(lambda test, *data: test(*data, key=0).pvalue, test), *shapes)
        target = against(f"{most:,}", launches <= most)
        yield [f"`{test.__name__}`", f"{shapes[0][0]:,}", f"{launches:,}", f"{waits}", target]
