"""The measures as training losses: where a fit starts and where it ends, classes, masks, and rows that lie close."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kdepjax as kd
from kdepjax.kernels import Distance, Gaussian, Laplace, Linear, Matern, Polynomial
from tests import dense
from tests.dense import near

SLOW = pytest.mark.slow


def test_the_default_mmd2_converges_from_afar(rng):
    x, y = rng.normal(size=(2, 50))
    optimizer = optax.adam(0.2)

    def step(state, _):
        changes, inner = optimizer.update(jax.grad(lambda shift: kd.mmd2(x + shift, y + 5))(state[0]), state[1])
        return (state[0] + changes, inner), None

    (shift, _), _ = jax.lax.scan(step, (-10.0, optimizer.init(-10.0)), length=300)
    assert shift == near(5 + y.mean() - x.mean(), abs=0.15)


@pytest.mark.parametrize("options", [{"estimator": "linear"}, {"rank": 8, "key": 0}, {"estimator": "unbiased"}])
@SLOW
def test_mmd2_holds_its_median_fixed(options, rng):
    x, y = rng.normal(size=(2, 20, 2))
    held, fixed = (
        jax.jit(jax.grad(partial(kd.mmd2, kernel=2 * Gaussian(width), **options)))(x, y)
        for width in ("median", dense.median(np.vstack([x, y])))
    )
    np.testing.assert_allclose(held, fixed, atol=1e-3 * np.abs(fixed).max())


@pytest.mark.parametrize(
    ("kernel", "width", "slope"),
    [(Gaussian(1.0), 20, 1), (Matern(1.0), 3, 3), pytest.param(Matern(1.0, nu=2.5), 20, 5 / 3, marks=SLOW)],
)
def test_a_kernels_mixed_derivative_at_equal_rows(kernel, width, slope, rng):
    row = rng.normal(size=width)
    assert np.trace(jax.jit(jax.jacfwd(jax.grad(kernel.evaluate), 1))(row, row)) == near(slope * width, rel=1e-5)


@SLOW
def test_second_derivatives_where_a_loss_is_zero(rng):
    along = jax.jit(jax.hessian(lambda t, x: kd.mmd2(x + t, x, kernel=Gaussian(1.0))))
    shrunk = jax.jit(jax.hessian(lambda t, x: kd.hsic(t * x, x, kernel_x=Gaussian(1.0), kernel_y=Gaussian(1.0))))
    for x in rng.normal(size=(12, 20, 2)):
        gram, sums = dense.gaussian(x, bandwidth=1), (x.sum(1)[:, None] - x.sum(1)) ** 2
        assert along(0.0, x) == near(2 * np.mean(gram * (2 - sums)), rel=1e-4)
        assert shrunk(0.0, x) == near(2 * dense.hsic(x @ x.T, gram), rel=1e-4)


def test_a_kernels_weight_may_be_zero(rng):
    x, y = rng.normal(size=(2, 20, 2))
    loss = jax.jit(jax.value_and_grad(lambda c: kd.mmd2(x, y, kernel=Gaussian(1.0) + c * Distance())))
    plain = dense.mmd2(dense.gaussian(np.vstack([x, y]), bandwidth=1), 20)
    assert loss(0.0) == (near(plain, rel=1e-4), near(dense.mmd2(-dense.distances(np.vstack([x, y])) / 2, 20), rel=1e-4))
    assert kd.mmd2(x, y, kernel=Gaussian(1.0) + 0 * Distance()) == near(plain, rel=1e-4)
    assert np.isnan(loss(-1.0)[0])


@pytest.mark.parametrize("width", [5, 17, 70])
@pytest.mark.parametrize("n", [40, 700])
@pytest.mark.parametrize("apart", [300, 3e4])
def test_clusters_far_apart_keep_their_digits(width, n, apart, rng):
    x, y = (rng.normal(size=(2, n, width)) + apart * (-1) ** np.arange(n)[:, None]).astype(np.float32)
    gram, noise = dense.gaussian(np.vstack([x, y]), bandwidth=4), rng.normal(size=n)
    assert kd.mmd2(x, y, kernel=Gaussian(4.0)) == near(dense.mmd2(gram, n), rel=2e-3)
    expected = dense.hsic(gram[:n, :n], np.outer(noise, noise))
    assert kd.hsic(x, noise, kernel_x=Gaussian(4.0), kernel_y=Linear()) == near(expected, rel=1e-3)


@pytest.mark.parametrize("n", [40, pytest.param(800, marks=SLOW)])
def test_the_gradient_among_clusters_far_apart(n, rng):
    x, y = (rng.normal(size=(2, n, 17)) + 300 * (-1) ** np.arange(n)[:, None]).astype(np.float32)
    pooled, signs = np.vstack([x, y]).astype(float), np.repeat([1, -1], n) / n
    pulls = signs * dense.gaussian(x, pooled, 4)
    expected = 2 / n * (pulls @ pooled - pulls.sum(1, keepdims=True) * x) / 16
    found = jax.jit(jax.grad(partial(kd.mmd2, kernel=Gaussian(4.0))))(x, y)
    # The two samples' pulls on a row nearly cancel, and each is rounded at the size of the row, 300.
    np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())


@pytest.mark.parametrize("width", [3, 17])
@SLOW
def test_the_gradient_in_the_bandwidth_among_clusters_far_apart(width, rng):
    x, y = (rng.normal(size=(2, 40, width)) + 3000 * (np.arange(40)[:, None] < 10)).astype(np.float32)
    squared = dense.distances(np.vstack([x, y])) ** 2
    expected = dense.mmd2(np.exp(-squared / 32) * squared / 64, 40)
    assert jax.jit(jax.grad(lambda w: kd.mmd2(x, y, kernel=Gaussian(w))))(4.0) == near(expected, rel=1e-3)


def test_wide_rows_that_nearly_coincide_keep_their_distance(rng):
    x = rng.normal(size=(3, 50, 160)).astype(np.float32)
    y = x + np.float32([1e-3, 1, 0])[:, None, None] * rng.normal(size=x.shape).astype(np.float32)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(kd.energy_distance)))(x, y)
    for a, b, value, gradient in zip(x, y, values, gradients, strict=True):
        pooled, signs = np.vstack([a, b]).astype(float), np.repeat([-1, 1], 50)
        distances = dense.distances(pooled)
        assert value == near(dense.mmd2(-distances, 50), rel=1e-3, abs=1e-6)
        pulls = signs / np.where(distances[:50] > 0, distances[:50], np.inf)
        np.testing.assert_allclose(gradient, 2 * (pulls.sum(1)[:, None] * a - pulls @ pooled) / 50**2, atol=1e-6)


def test_a_test_reports_the_measure_on_clusters_far_apart(rng):
    x, y = (rng.normal(size=(2, 60, 17)) + 300 * (-1) ** np.arange(60)[:, None]).astype(np.float32)
    expected = dense.mmd2(dense.gaussian(np.vstack([x, y]), bandwidth=4), 60)
    assert kd.mmd_test(x, y, kernel=Gaussian(4.0), estimator="biased", key=0).statistic == near(expected, rel=2e-3)


def within(classes, k, m, estimator):
    each = map(np.flatnonzero, classes == np.unique(classes)[:, None])
    each = [rows for rows in each if len(rows) >= (4 if estimator == "unbiased" else 1)]
    values = [dense.hsic(k[np.ix_(rows, rows)], m[np.ix_(rows, rows)], estimator) for rows in each]
    return np.average(values, weights=list(map(len, each)))


@given(st.integers(0, 2**31), st.integers(1, 9), st.sampled_from(["biased", "unbiased"]))
def test_strata_give_the_mean_over_the_classes(seed, count, estimator):
    rng = np.random.default_rng(seed)
    classes, (x, noise) = rng.integers(count, size=40), rng.normal(size=(2, 40, 2))
    x, y = x + 3 * classes[:, None], x + noise
    k, m = dense.gaussian(x), dense.gaussian(y)
    cross, own_x, own_y = (within(classes, *pair, estimator) for pair in ((k, m), (k, k), (m, m)))
    names = np.array(list("abcdefghi"))[classes]
    assert kd.hsic(x, y, strata=names, estimator=estimator) == near(cross, rel=1e-4, abs=1e-8)
    assert kd.cka(x, y, strata=classes, estimator=estimator) == near(cross / np.sqrt(own_x * own_y), abs=1e-4)


@pytest.mark.parametrize("n", [60, 1300])
@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_strata_go_with_masks_and_weights(n, estimator, rng):
    classes, (x, noise), mask = np.sort(rng.integers(3, size=n)), rng.normal(size=(2, n)), rng.random(n) < 0.8
    x, y = np.where(mask, x + 100 * classes, np.nan), x + noise
    measure = partial(kd.hsic, kernel_x=Distance(), kernel_y=Linear(), estimator=estimator)
    expected = within(classes[mask], -dense.distances(x[mask]) / 2, np.outer(y[mask], y[mask]), estimator)
    assert measure(x, y, strata=classes, mask=mask) == near(expected, rel=1e-3)
    weights = rng.uniform(0.5, 2, n)
    each = [mask & (classes == label) for label in range(3)]
    values = [measure(x, y, mask=rows, weights=weights) for rows in each]
    expected = np.average(values, weights=[weights[rows].sum() for rows in each])
    assert measure(x, y, strata=classes, mask=mask, weights=weights) == near(expected, rel=1e-3)


@pytest.mark.parametrize(("count", "apart"), [(4, 100), (50, 3), (180, 1)])
@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_strata_far_apart_keep_their_digits(count, apart, estimator, rng):
    classes, (x, y) = np.sort(rng.integers(count, size=400)), rng.normal(size=(2, 400))
    x, y = x + apart * classes, x + y + apart * classes
    options = {"kernel_x": Linear(), "kernel_y": Linear(), "estimator": estimator, "strata": classes}
    k, m = np.outer(x, x), np.outer(y, y)
    cross, own_x, own_y = (within(classes, *pair, estimator) for pair in ((k, m), (k, k), (m, m)))
    assert kd.hsic(x, y, **options) == near(cross, rel=2e-3)
    assert kd.cka(x, y, **options) == near(cross / np.sqrt(own_x * own_y), rel=2e-3)


@pytest.mark.parametrize("rows", [slice(5), slice(400, 405), slice(-5, None), slice(None, None, 222)])
@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
def test_energy_distance_bears_sentinels_anywhere(rows, estimator, rng):
    x, y = rng.normal(size=(2, 1000, 2)).astype(np.float32) + np.float32([0, 0.2])[:, None, None]
    x[rows] = y[::-1][rows] = 999_999
    expected = dense.mmd2(-dense.distances(np.vstack([x, y])), 1000, estimator)
    assert kd.energy_distance(x, y, estimator=estimator) == near(expected, rel=2e-3)


def test_too_few_positive_weights_are_refused():
    with pytest.raises(ValueError, match="4 rows with a positive weight, got 3"):
        kd.cka([1, 2, 3, 5], [2, 1, 5, 3], weights=[1, 1, 1, 0])


def test_one_positive_weight_is_too_few_for_the_unbiased_mmd2():
    x, y, weights = [1, 2, 3], [2, 1], (None, np.array([0.0, 1]))
    with pytest.raises(ValueError, match="2 rows of y with a positive weight, got 1"):
        kd.mmd2(x, y, weights=weights, estimator="unbiased")
    assert kd.mmd2(x, y, weights=weights, kernel=Linear()) == near(1)


def test_a_constant_may_be_added_to_a_kernel(rng):
    x, y = rng.normal(size=(2, 20, 2))
    kernel, gram = (
        (Gaussian(1.0) + 0.1) * (2 + Linear()),
        lambda z: (dense.gaussian(z, bandwidth=1) + 0.1) * (2 + z @ z.T),
    )
    np.testing.assert_allclose(pickle.loads(pickle.dumps(kernel))(x), gram(x), atol=1e-5)
    assert kd.mmd2(x, y, kernel=kernel) == near(dense.mmd2(gram(np.vstack([x, y])), 20), rel=1e-4)
    assert kd.hsic(x, y, kernel_x=Gaussian() + 1e9) == near(kd.hsic(x, y), rel=1e-5)
    assert repr(Gaussian(1.0) + 0.1) == "(Gaussian(bandwidth=1) + 0.1)"
    with pytest.raises(ValueError, match="positive"):
        Gaussian() + -1


@pytest.mark.parametrize("loss", [kd.mmd2, kd.energy_distance, kd.cka])
@SLOW
def test_clean_rows_raise_no_false_alarm_when_debugged(loss, rng):
    x, y = rng.normal(size=(2, 12, 13)).astype(np.float32)
    expected = loss(x, y)
    with jax.debug_nans(True), jax.disable_jit():
        assert jax.value_and_grad(loss)(x, y)[0] == near(expected, rel=1e-4)


def test_strata_may_be_traced_and_must_hold_enough_rows(rng):
    (x, y), classes = rng.normal(size=(2, 30)), np.stack([np.arange(30) % 2, np.arange(30) // 3])
    values = jax.jit(jax.vmap(lambda labels: kd.cka(x, y, strata=labels)))(classes)
    assert values[0] == near(kd.cka(x, y, strata=classes[0]), rel=1e-4)
    assert np.isnan(values[1])
    with pytest.raises(ValueError, match="the largest has 1"):
        kd.hsic(x, y, strata=x)
    assert np.isnan(jax.jit(lambda labels: kd.hsic(x, y, strata=labels))(x))


def test_a_weight_of_zero_leaves_out_any_row(rng):
    x, y = rng.normal(size=(2, 30, 2))
    wild, weights = np.vstack([x, [[1e30, 0]]]), np.append(np.ones(30), 0)
    assert kd.mmd2(wild, y, kernel=Linear(), weights=(weights, None)) == near(kd.mmd2(x, y, kernel=Linear()), rel=1e-4)
    assert kd.cka(wild, np.vstack([y, y[:1]]), weights=weights) == near(kd.cka(x, y), rel=1e-4)


@pytest.mark.parametrize("origin", [0, 1e6])
def test_the_weighted_unbiased_energy_distance_does_not_depend_on_the_origin(origin, rng):
    (x, y), weights = rng.normal(size=(2, 30, 2)), rng.uniform(0.2, 2, (2, 30))
    y, (u, v) = y + 1, weights / weights.sum(axis=1, keepdims=True)
    distances, options = dense.distances(np.vstack([x, y])), {"weights": tuple(weights), "estimator": "unbiased"}
    within = u @ distances[:30, :30] @ u / (1 - u @ u) + v @ distances[30:, 30:] @ v / (1 - v @ v)
    energy = 2 * u @ distances[:30, 30:] @ v - within
    assert kd.energy_distance(x + origin, y + origin, **options) == near(energy, rel=1e-4)
    assert kd.mmd2(x + origin, y + origin, kernel=Distance(), **options) == near(energy / 2, rel=1e-4)


def test_weighted_unbiased_mmd2_of_features_equals_that_of_their_matrix(rng):
    (x, y), weights = rng.normal(size=(2, 600, 2)), tuple(rng.uniform(0, 2, (2, 600)) ** 3)
    kernel = kd.kernels.nystrom(Gaussian(1.0), x, rank=5, key=0)
    measure = partial(kd.mmd2, weights=weights, estimator="unbiased")
    expected = measure(kernel.features(x), kernel.features(y + 0.2), kernel=Linear())
    assert measure(x, y + 0.2, kernel=kernel) == near(expected, rel=1e-4)


def test_a_large_diagonal_has_no_part_in_the_weighted_unbiased_mmd2(rng):
    x, y = rng.normal(size=(2, 100, 16))
    measure = partial(kd.mmd2, x, y, kernel=kd.kernels.Exponential(), estimator="unbiased")
    assert measure(weights=(np.ones(100), None)) == near(measure(), rel=1e-3)


@pytest.mark.parametrize("unit", [1e-19, 1e19])
def test_linear_measures_take_units_far_apart(unit, rng):
    x, noise = rng.normal(size=(2, 30, 3))
    for measure in (kd.hsic, kd.cka):
        linear = partial(measure, kernel_x=Linear(), kernel_y=Linear(), estimator="biased")
        assert linear(unit * x, (x + noise) / unit) == near(linear(x, x + noise), rel=1e-4)


@pytest.mark.parametrize("function", [kd.dhsic, partial(kd.dhsic_test, null="gamma"), kd.mmd_witness])
def test_a_linear_kernel_far_from_the_origin_is_refused_where_it_would_cancel(function, rng):
    x, y = 2000 + rng.normal(size=(2, 100))
    with pytest.raises(ValueError, match="varies too little"):
        function(x, y, **{"kernel" if function is kd.mmd_witness else "kernels": Linear()})


def test_energy_distance_takes_masks_and_weights(rng):
    (x, y), mask, counts = rng.normal(size=(2, 30, 2)), np.arange(30) % 3 > 0, rng.integers(1, 4, 30)
    expected = dense.mmd2(-dense.distances(np.vstack([x[mask], y.repeat(counts, axis=0)])), 20)
    padded = np.where(mask[:, None], x, np.nan)
    assert kd.energy_distance(padded, y, mask_x=mask, weights=(None, counts)) == near(expected, rel=1e-4)
    assert kd.energy_distance(y, padded, mask_y=mask, weights=(counts, None)) == near(expected, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"rank": 40, "key": 0}])
@pytest.mark.parametrize("kind", ["numbers", "labels", "none"])
def test_hsconic_takes_a_mask(options, kind, rng):
    (x, y, z), mask = rng.normal(size=(3, 40)), np.arange(40) % 4 > 0
    z = {"numbers": z, "labels": np.where(z > 0, "a", "b"), "none": None}[kind]
    expected = kd.hsconic(x[mask], (x + y)[mask], z if z is None else z[mask], epsilon=0.01, **options)
    assert kd.hsconic(np.where(mask, x, np.nan), x + y, z, epsilon=0.01, mask=mask, **options) == near(
        expected, rel=2e-3
    )


@pytest.mark.parametrize("epsilon", [1e-6, 1e-3, 1.0])
@pytest.mark.parametrize("count", [1, 3, 25])
def test_hsconic_within_classes_is_the_dense_formula(epsilon, count, rng):
    classes, (x, y) = rng.integers(count, size=50), rng.normal(size=(2, 50))
    delta, x, y = dense.delta(classes), x + classes, x + y
    residuals = 50 * epsilon * np.linalg.inv(dense.centred(delta) + 50 * epsilon * np.eye(50))
    a, b = (dense.centred(dense.gaussian(own) * delta) for own in (x, y))
    expected = np.trace(a @ residuals @ b @ residuals) / 50**2
    assert kd.hsconic(x, y, kd.labels(classes), epsilon=epsilon) == near(expected, rel=1e-3)


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize("size", [1, 1e5, 1e9])
def test_linear_cka_bears_outliers(estimator, size, rng):
    x = rng.normal(size=(300, 12))
    y = x[:, :7] + rng.normal(size=(300, 7))
    x[[3, 50, 99], [0, 1, 2]], y[3, 0] = size, size
    x, y = x.astype(np.float32).astype(float), y.astype(np.float32).astype(float)
    expected = dense.cka(x @ x.T, y @ y.T, estimator)
    assert kd.cka(x, y, kernel_x=Linear(), kernel_y=Linear(), estimator=estimator) == near(expected, rel=2e-3)


def test_a_polynomial_has_a_scale(rng):
    x, y = rng.normal(size=(2, 20, 5)) + 1
    kernel, pooled = Polynomial(3, offset=2.0, scale=1 / 5), np.vstack([x, y])
    gram = (pooled @ pooled.T / 5 + 2) ** 3
    np.testing.assert_allclose(kernel(pooled), gram, rtol=1e-5)
    assert kd.mmd2(x, y, kernel=kernel, estimator="unbiased") == near(dense.mmd2(gram, 20, "unbiased"), rel=1e-3)


@pytest.mark.parametrize("measure", [kd.mmd2, kd.energy_distance, kd.cka, partial(kd.hsic, kernel_x=Laplace(1.0))])
@SLOW
def test_a_gradients_memory_is_linear_in_the_rows(measure):
    rows = jax.ShapeDtypeStruct((20_000, 20), jnp.float32)
    assert jax.jit(jax.grad(measure)).lower(rows, rows).compile().memory_analysis().temp_size_in_bytes < 2e8
