import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from kdepjax._numerics import linalg
from kdepjax._numerics.arithmetic import exp_minus
from kdepjax._numerics.batching import BATCH_ELEMENTS, batched_map
from kdepjax._numerics.diagonals import sum_over_diagonals
from kdepjax._numerics.orders import random_order
from kdepjax._numerics.sorting import middle_positives
from kdepjax._numerics.strips import sweep
from kdepjax._runtime import core

middle = jax.jit(middle_positives)


@given(arrays(np.float32, 12, elements=st.sampled_from([0, 1, 2]) | st.floats(2.0**-60, 2.0**60, width=32)))
def test_middle_positives_are_the_middle_order_statistics(values):
    positive = np.sort(values[values > 0])
    expected = positive[[(len(positive) - 1) // 2, len(positive) // 2]] if len(positive) else [0, 0]
    np.testing.assert_array_equal(middle(values), expected)


@pytest.mark.parametrize("one", [0.0, 1.0])
@pytest.mark.parametrize("mode", ["always", "never"])
def test_exp_minus_keeps_relative_precision(one, mode, monkeypatch):
    monkeypatch.setenv("KDEPJAX_COMPILE", mode)
    t = -np.geomspace(1e-20, 80, 2000).astype(np.float32)
    expected = (np.expm1 if one else np.exp)(t.astype(float))
    np.testing.assert_allclose(core(lambda t, one: exp_minus(t, one))(t, np.float32(one)), expected, rtol=1e-6)


@pytest.mark.parametrize("per_batch", [1, 3, 100])
def test_batched_map_equals_vmap(per_batch):
    squares = batched_map(jnp.square, jnp.arange(10), item_size=BATCH_ELEMENTS // per_batch)
    np.testing.assert_array_equal(squares, np.arange(10) ** 2)


SHAPES = [(2, 1), (3, 20), (10, 20), (601, 3), (1500, 2), (1501, 20)]


@pytest.mark.parametrize(("n", "width"), SHAPES)
def test_diagonals_hold_every_pair_once(n, width, rng):
    x = rng.integers(-3, 4, (n, width)).astype(np.float32)

    def row_sums(rows):
        def of_block(pairs):
            block, ends = pairs.counted_once(pairs.inner_products(rows)), pairs.ends(jnp.arange(n))
            return sum(jnp.zeros(n).at[end].add(block) for end in jnp.broadcast_arrays(*ends))

        return sum_over_diagonals(of_block, n)

    np.testing.assert_array_equal(jax.jit(row_sums)(x), x @ x.sum(0) - (x**2).sum(1))


@pytest.mark.parametrize(("n", "width"), SHAPES)
def test_strips_hold_every_pair_once(n, width, rng):
    x, weights, count = rng.integers(-1, 2, (n, width)).astype(np.float32), rng.integers(0, 3, n), max(n - 7, 2)
    matrix = x @ x.T * (1 - np.eye(n))

    @jax.jit
    def sums(rows, count):
        def of_strip(strip):
            block = strip.counted(strip.inner_products(rows))
            return strip.total(block), strip.row_sums(block, weights.astype(np.float32))

        return sweep(of_strip, n, count=count)

    for kept, used in ((None, np.ones(n)), (count, np.arange(n) < count)):
        total, row_sums = sums(x, kept)
        assert total == used @ matrix @ used
        np.testing.assert_array_equal(row_sums, used * (matrix @ (used * weights)))


def test_random_orders_are_uniform_within_groups():
    groups = jnp.array([7.0, 2, 7, 2, 7, 0])[:, None]
    orders = jax.jit(jax.vmap(lambda key: random_order(key, 6, groups)))(jax.random.split(jax.random.key(0), 6000))
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(distinct) == 3 * 2 * 2
    assert (groups[distinct] == groups).all()
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.slow
def test_factorisations_are_never_batched_and_keep_their_gradients(rng, float64):
    def ours(root, values):
        matrix = root @ root.T
        return (
            jnp.sum(linalg.cholesky_solve(linalg.cholesky(matrix), values) ** 2)
            + linalg.eigh(matrix)[0][0]
            + linalg.eigvalsh(matrix)[0]
        )

    def plain(root, values):
        return jnp.sum(jnp.linalg.solve(root @ root.T, values) ** 2)

    roots, values = rng.normal(size=(2, 3, 4, 9)), rng.normal(size=(2, 3, 4))
    batched, expected = (jax.jit(jax.vmap(jax.vmap(jax.grad(f)))) for f in (ours, plain))
    np.testing.assert_allclose(batched(roots, values), expected(roots, values), rtol=1e-8)
    calls = [line for line in batched.lower(roots, values).as_text().splitlines() if "@lapack" in line]
    assert jax.default_backend() != "cpu" or (calls and all(": (tensor<4x4xf64>" in line for line in calls))
