"""Run as a script, since the number of devices is fixed when JAX starts: `python -m tests.devices [process port]`."""

import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import kdepjax as kd


def values(result):
    if isinstance(result, kd.TestResult):
        return np.append(result.statistic, result.null_distribution)
    return np.asarray(getattr(result, "pvalues", getattr(result, "pvalue", result)))


def assert_same(call, mesh, x, y):
    sharded = jax.device_put((x, y), NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    expected = values(call(x, y, mesh=None))
    np.testing.assert_allclose(values(call(*sharded, mesh=mesh)), expected, rtol=1e-3, atol=1e-4 * abs(expected).max())


def study(x, y, mesh):
    return kd.simulate(kd.dcov_test, kd.datasets.sinusoid, key=0, n_runs=21, grid={"n": [20]}, batch_size=2, mesh=mesh)


def gradient(x, y, mesh):
    return jax.jit(jax.grad(lambda x, y: kd.hsic(x, y, mesh=mesh), 1))(x, y)


def gradient_of_mmd2(x, y, mesh):
    return jax.jit(jax.grad(lambda x, y: kd.mmd2(x, y, mesh=mesh)))(x, y)


def on_four_devices(x, y):
    jax.config.update("jax_num_cpu_devices", 4)
    explicit = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    auto = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    assert "all_reduce" in jax.jit(partial(kd.hsic, mesh=auto)).lower(x, y).as_text()
    np.testing.assert_allclose(jax.grad(partial(kd.hsic, mesh=explicit), 1)(x, y), gradient(x, y, None), atol=1e-8)
    assert "all_reduce" in jax.jit(jax.grad(partial(kd.mmd2, mesh=auto))).lower(x, y).as_text()
    for call in (gradient, gradient_of_mmd2, partial(kd.mmd_test, key=0), study):
        assert_same(call, explicit, x, y)
    for call in (kd.dcov2, partial(kd.hsic_test, key=0, rank=8), partial(kd.independence_test, key=0)):
        assert_same(call, auto, x, y)
    assert_same(
        lambda x, y, mesh: kd.pairwise_dependence(np.tile(x, 8) * np.tile(y[::-1], 8), key=0, mesh=mesh), auto, x, y
    )
    assert_same(lambda x, y, mesh: jax.jit(kd.mmd2)(x, y), explicit, x, y)  # sharded data, and no mesh given
    pinned = jax.device_put(x[:50], jax.devices()[1])
    for result in (kd.hsic(pinned, y[:50]), kd.pairwise_dependence(pinned, y[:50, 0], key=0).pvalue):
        assert result.devices() == pinned.devices()
    on_first = jax.device_put(x[:50], jax.devices()[0])
    with jax.default_device(jax.devices()[1]):
        assert kd.hsic(on_first, y[:50]).devices() == on_first.devices()
    np.testing.assert_allclose(kd.hsic(pinned, y[:50], mesh=auto), kd.hsic(x[:50], y[:50]), rtol=1e-4)
    with jax.set_mesh(explicit):
        assert_same(kd.mmd2, explicit, x, y)


def on_two_processes(x, y, process, port):
    address = f"127.0.0.1:{port}"
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(process), **options)
    mesh = jax.make_mesh((2,), ("hosts",))
    for call in (partial(kd.hsic_test, key=0), study):
        assert_same(call, mesh, x, y)


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    data = np.random.default_rng(0).normal(size=(2, 2400, 2)).astype(np.float32)
    on_two_processes(*data, *sys.argv[1:]) if sys.argv[1:] else on_four_devices(*data)
