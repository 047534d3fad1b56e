"""Losses and tests beside plain `jnp`, at the sizes for which people use an accelerator."""

from functools import partial

import jax
import jax.numpy as jnp

import kdepjax as kd
from bench.losses import cases, data, gaussian, ratios
from bench.measure import Table, once, seconds, side_by_side, warm

CELLS = ((256, 16), (1024, 64), (4096, 16), (16_384, 64))


def losses() -> Table:
    """Time of the value and the gradient in x, over the dense formula's."""
    yield ["loss", *(f"{rows:,} × {columns}" for rows, columns in CELLS)]
    for name in ("`mmd2`", "`energy_distance`", "`hsic`", "`cka`", "`mmd2`, sum of kernels", "`stein_discrepancy`"):
        each = (ratios([jax.value_and_grad(loss) for loss in cases(cell[1])[name]], *data(*cell)) for cell in CELLS)
        yield [name, *(f"{ratio:.2f}" for ratio, _ in each)]


@jax.jit
def _dense_mmd_test(x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
    pooled, contrast = jnp.vstack([x, y]), jnp.repeat(jnp.array([1.0, -1.0]), len(x))
    weights = jnp.vstack([contrast, jax.random.permutation(key, jnp.tile(contrast, (999, 1)), 1, independent=True)])
    values = jnp.sum(weights @ gaussian(3.0)(pooled, pooled) * weights, axis=1)
    return jnp.mean(values >= values[0])


@jax.jit
def _dense_hsic_test(x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
    gram_x, gram_y = gaussian(3.0)(x, x), gaussian(3.0)(y, y)
    centred = gram_x - gram_x.mean(0) - gram_x.mean(1)[:, None] + gram_x.mean()
    orders = jax.random.permutation(key, jnp.tile(jnp.arange(len(x)), (999, 1)), 1, independent=True)
    values = jax.lax.map(lambda order: jnp.sum(centred * gram_y[order][:, order]), orders)
    return (1 + jnp.sum(values >= jnp.sum(centred * gram_y))) / 1000


def tests() -> Table:
    yield ["test, on 5 columns", "rows", "first call", "warm", "dense permutation test, warm"]
    key = jax.random.key(0)
    for rows in (500, 5000):
        x, y = data(rows, 5)
        for test, dense in (
            (kd.mmd_test, _dense_mmd_test),
            (kd.hsic_test, _dense_hsic_test),
            (kd.two_sample_test, _dense_mmd_test),
            (kd.independence_test, _dense_hsic_test),
        ):
            call = partial(test, x, y, key=key)
            first = once(call)
            durations = side_by_side(warm(call, 0.1), warm(partial(dense, x, y, key), 0.1))
            yield [f"`{test.__name__}`", f"{rows:,}", *map(seconds, (first, *durations))]
