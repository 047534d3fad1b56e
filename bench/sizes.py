"""The default tests and a few workflows at growing sizes, on whichever device JAX has. It needs no peer."""

from functools import partial

import jax

import kdepjax as kd
from bench.measure import Table, normal_pair, once, seconds, warm


def speed() -> Table:
    yield ["case", "first call", "compiled"]
    calls = {}
    for n in (2000, 100_000):
        x, y = normal_pair(n)
        calls[f"`independence_test`, n = {n:,}"] = partial(kd.independence_test, x, y, key=0)
        calls[f"`conditional_independence_test`, n = {n:,}"] = partial(
            kd.conditional_independence_test, x[:, 0], y[:, 0], x[:, 1:4], key=0
        )
    calls["`two_sample_test`, 2,000 + 2,000"] = partial(kd.two_sample_test, *normal_pair(2000), key=0)
    calls["`hsic_test`, exact, n = 10,000"] = partial(kd.hsic_test, *normal_pair(10_000), key=0)
    calls["`jit(grad(mmd2))`, 4,096 + 4,096, d = 128"] = partial(
        jax.jit(jax.grad(partial(kd.mmd2, kernel=kd.kernels.Gaussian(16.0)))),
        *jax.device_put([*normal_pair(4096, 128)]),
    )
    for name, call in calls.items():
        yield [name, seconds(once(call)), seconds(warm(call)())]
