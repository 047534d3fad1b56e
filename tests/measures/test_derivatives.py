"""Forward, reverse and second derivatives in float32, against dense formulas that JAX differentiates in float64."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdepjax as kd
from kdepjax import kernels as K


def squared(z):
    return jnp.sum((z[:, None] - z) ** 2, axis=-1)


def of_distance(function, z, slope=0.0):
    """With this slope in r² at equal rows. A kink has none."""
    r2 = squared(z)
    return jnp.where(r2 == 0, function(0.0) + slope * r2, function(jnp.sqrt(jnp.where(r2 == 0, 1, r2))))


def gaussian(z, width):
    return jnp.exp(-squared(z / width) / 2)


def distance(z, exponent=1.0):
    norms = (jnp.sum(z**2, axis=1) + 1e-30) ** (exponent / 2)
    return (norms[:, None] + norms - (squared(z) if exponent == 2 else of_distance(lambda r: r**exponent, z))) / 2


def matern(z, width, nu):
    def of_r(r):
        s = np.sqrt(2 * nu) * r
        return {1.5: 1 + s, 2.5: 1 + s + s**2 / 3, 3.5: 1 + s + 0.4 * s**2 + s**3 / 15}[nu] * jnp.exp(-s)

    return of_distance(of_r, z / width, slope=-nu / (2 * nu - 2))


class Cauchy(K.Kernel):
    def __init__(self, width):
        self.width = width

    def evaluate(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.width**2)


def network(width, z):
    return (z - z[:, ::-1] / 2) / width


def city_block(a, b):
    return jnp.sum(jnp.sqrt(jnp.where(a == b, 1, (a - b) ** 2)) * (a != b))


# Each is a function of a width, and its dense matrix.
KERNELS = {
    "Gaussian": (K.Gaussian, gaussian),
    "per column": (lambda w: K.Gaussian(w * jnp.arange(1, 4)), lambda z, w: gaussian(z, w * jnp.arange(1, 4))),
    "Laplace": (K.Laplace, lambda z, w: of_distance(lambda r: jnp.exp(-r), z / w)),
    **{f"Matern {nu}": (partial(K.Matern, nu=nu), partial(matern, nu=nu)) for nu in (1.5, 2.5, 3.5)},
    "RationalQuadratic": (lambda w: K.RationalQuadratic(w, alpha=w), lambda z, w: (1 + squared(z / w) / 2 / w) ** -w),
    "Distance": (lambda w: w * K.Distance(), lambda z, w: w * distance(z)),
    "Distance 1.5": (lambda w: K.Distance(1.5), lambda z, w: distance(z, 1.5)),
    "Distance 2": (lambda w: K.Distance(2), lambda z, w: distance(z, 2)),
    "Linear": (lambda w: K.Linear(), lambda z, w: z @ z.T),
    "Polynomial": (lambda w: K.Polynomial(2, offset=w, scale=1 / w), lambda z, w: (z @ z.T / w + w) ** 2),
    "Exponential": (lambda w: K.Exponential(0.1 * w), lambda z, w: jnp.exp(0.1 * w * z @ z.T)),
    "sum": (
        lambda w: K.Gaussian(w) + w * K.Gaussian(w / 3) + K.Distance(),
        lambda z, w: gaussian(z, w) + w * gaussian(z, w / 3) + distance(z),
    ),
    "product": (
        lambda w: K.Gaussian(w).on([0, 1]) * K.Matern(w).on(2),
        lambda z, w: gaussian(z[:, :2], w) * matern(z[:, 2:], w, 1.5),
    ),
    "Deep": (lambda w: K.Deep(network, w, K.Gaussian(1.0)), lambda z, w: gaussian(network(w, z), 1.0)),
    "user's": (Cauchy, lambda z, w: 1 / (1 + squared(z) / w**2)),
    "metric": (
        lambda w: K.Distance(metric=lambda a, b: w * city_block(a, b)),
        lambda z, w: (lambda d: w * (d[:-1, -1:] + d[-1, :-1] - d[:-1, :-1]) / 2)(
            jax.vmap(jax.vmap(city_block, (None, 0)), (0, None))(*[jnp.vstack([z, 0 * z[:1]])] * 2)
        ),
    ),
}


def centred(matrix, shares):
    means = matrix @ shares
    return matrix - means - means[:, None] + shares @ means


def hsic(k, m, weights=None):
    shares = jnp.ones(len(k)) / len(k) if weights is None else weights / weights.sum()
    return shares @ (centred(k, shares) * centred(m, shares)) @ shares


def unbiased_hsic(k, m):
    n = len(k)
    k, m = (centred(own, jnp.ones(n) / n) * (1 - jnp.eye(n)) for own in (k, m))
    return (jnp.sum(k * m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * k.sum(0) @ m.sum(0) / (n - 2)) / n / (n - 3)


def aligned(inner, k, m):
    return inner(k, m) / jnp.sqrt(inner(k, k) * inner(m, m))


def mmd2(matrix, weights=None, unbiased=False):
    n = len(matrix) // 2
    u, v = (jnp.ones(n) / n,) * 2 if weights is None else (weights / weights.sum(), weights[::-1] / weights.sum())
    pairs = 1 - unbiased * jnp.eye(n)
    within = [w @ (block * pairs) @ w / (w @ pairs @ w) for w, block in ((u, matrix[:n, :n]), (v, matrix[n:, n:]))]
    return sum(within) - 2 * u @ matrix[:n, n:] @ v


def without_origin(matrix):
    """Minus half the squared distances between the rows' features."""
    return matrix - (jnp.diag(matrix) + jnp.diag(matrix)[:, None]) / 2


def classes_of(n):
    return np.arange(n) % 5 // 2


def stratified(k, m):
    each = [np.flatnonzero(classes_of(len(k)) == label) for label in range(3)]
    return sum(len(rows) / len(k) * unbiased_hsic(k[rows][:, rows], m[rows][:, rows]) for rows in each)


def hsconic(k, m):
    n, delta = len(k), np.equal.outer(*[classes_of(len(k))] * 2) * 1.0
    shares = jnp.ones(n) / n
    residuals = 0.01 * n * np.linalg.inv(centred(delta, np.ones(n) / n) + 0.01 * n * np.eye(n))
    return jnp.sum(residuals @ centred(k * delta, shares) @ residuals * centred(m * delta, shares)) / n**2


def hsic_power(k, m):
    shares = jnp.ones(len(k)) / len(k)
    return unbiased_hsic(k, m) / jnp.sqrt(4 * jnp.var((centred(k, shares) * centred(m, shares)) @ shares) + 1e-8)


def mmd_power(matrix):
    n = len(matrix) // 2
    witness = matrix[:, :n].mean(1) - matrix[:, n:].mean(1)
    return mmd2(matrix, unbiased=True) / jnp.sqrt(4 * (witness[:n].var() + witness[n:].var()) + 1e-8)


def paired(function, formula, **options):
    def ours(x, y, weights, kernel):
        given = {name: value(len(x), weights) if callable(value) else value for name, value in options.items()}
        return function(x, y, kernel_x=kernel, kernel_y=kernel, **given)

    return ours, lambda x, y, weights, matrix: formula(matrix(x), matrix(y), weights)


def pooled(function, formula):
    return function, lambda x, y, weights, matrix: formula(matrix(jnp.vstack([x, y])), weights)


def weighted_mmd2(x, y, weights, kernel, estimator="biased"):
    return kd.mmd2(x, y, kernel=kernel, weights=(weights, weights[::-1]), estimator=estimator)


# Each takes x, y, weights, and a kernel or its dense matrix as a function of rows.
MEASURES = {
    "mmd2": pooled(lambda x, y, w, k: kd.mmd2(x, y, kernel=k), lambda k, w: mmd2(k)),
    "hsic": paired(kd.hsic, lambda k, m, w: hsic(k, m)),
    "weighted mmd2": pooled(weighted_mmd2, mmd2),
    "cka": paired(kd.cka, lambda k, m, w: aligned(unbiased_hsic, k, m)),
    "mmd_value": pooled(lambda x, y, w, k: kd.selection.mmd_value(k, x, y), lambda k, w: mmd2(k, unbiased=True)),
    "weighted hsic": paired(kd.hsic, hsic, weights=lambda n, w: w),
    "mmd_power": pooled(lambda x, y, w, k: kd.selection.mmd_power(k, x, y), lambda k, w: mmd_power(k)),
    "strata": paired(
        kd.hsic, lambda k, m, w: stratified(k, m), estimator="unbiased", strata=lambda n, w: classes_of(n)
    ),
    "hsic_power": paired(
        lambda x, y, kernel_x, kernel_y: kd.selection.hsic_power((kernel_x, kernel_y), x, y),
        lambda k, m, w: hsic_power(k, m),
    ),
    "hsconic": paired(
        partial(kd.hsconic, epsilon=0.01, kernel_z=K.Delta()),
        lambda k, m, w: hsconic(k, m),
        z=lambda n, w: classes_of(n),
    ),
    "weighted unbiased mmd2": pooled(partial(weighted_mmd2, estimator="unbiased"), partial(mmd2, unbiased=True)),
}
OF_DISTANCES = {
    "energy_distance": (
        lambda x, y, w, k: kd.energy_distance(x, y, weights=(w, w[::-1])),
        lambda x, y, w, k: 2 * mmd2(distance(jnp.vstack([x, y])), w),
    ),
    "dcov2": (lambda x, y, w, k: kd.dcov2(x, y), lambda x, y, w, k: 4 * hsic(distance(x), distance(y))),
    "dcor2": (lambda x, y, w, k: kd.dcor2(x, y), lambda x, y, w, k: aligned(hsic, distance(x), distance(y))),
}
# These need a kernel's own values, which far from the origin are too large for float32 to hold their differences.
NEED_THE_ORIGIN = {"hsconic", "weighted unbiased mmd2"}, {"Distance 2", "Linear", "Polynomial", "metric"}
WITH_DISTANCES = {"Distance", "Distance 1.5", "Distance 2", "sum", "metric"}


def cases():
    """Every measure with every kernel; CI takes each kernel twice. Then both sides of each change of path."""
    for (row, measure), (column, kernel) in itertools.product(enumerate(MEASURES), enumerate(KERNELS)):
        is_in_ci = (row - column) % len(MEASURES) in (0, 1)
        marks = [] if row < 2 and column == 0 else [pytest.mark.slow] + [pytest.mark.long] * (not is_in_ci)
        yield pytest.param(measure, kernel, 21, 3, marks=marks)
    shapes = [(measure, "Distance", 21, width) for measure in OF_DISTANCES for width in (3, 13)]
    shapes += [("mmd2", "Gaussian", 21, width) for width in (4, 5, 17)] + [("mmd2", "sum", 21, 12)]
    shapes += [("hsic", "Matern 2.5", 21, width) for width in (5, 100, 101)] + [("hsic", "user's", 21, 17)]
    shapes += [("cka", "Linear", 21, width) for width in (21, 22)]
    shapes += [("mmd2", "Gaussian", n, 5) for n in (550, 551, 777, 778)] + [("weighted mmd2", "sum", 779, 13)]
    shapes += [("hsic", "Gaussian", 1100, 2), ("cka", "Gaussian", 1101, 5), ("strata", "Laplace", 1101, 2)]
    shapes += [("mmd_power", "Gaussian", 551, 2), ("hsic_power", "Gaussian", 1101, 2)]
    shapes += [("dcor2", "Distance", n, 1) for n in (1000, 1001)]
    yield from (pytest.param(*shape, marks=pytest.mark.slow) for shape in shapes)


def derivatives(function, arguments, directions):
    """The value; forward mode in x; reverse mode in all arguments; and the change of x's gradient as all move."""
    x, *others = arguments
    value, forward = jax.jvp(lambda x: function(x, *others), (x,), directions[:1])
    second = jax.jvp(jax.grad(function), arguments, directions)[1]
    return value, forward, *jax.grad(function, (0, 1, 2, 3))(*arguments), second


@pytest.mark.parametrize(("measure", "kernel", "n", "width"), list(cases()))
@pytest.mark.crossed
def test_derivatives_equal_those_of_the_dense_formula(measure, kernel, n, width, rng):
    (ours, formula), (build, matrix) = (MEASURES | OF_DISTANCES)[measure], KERNELS[kernel]
    if measure == "weighted unbiased mmd2" and kernel in WITH_DISTANCES:
        matrix = lambda z, w: without_origin(KERNELS[kernel][1](z, w))  # noqa: E731
    x, noise, dx, dy = np.round(rng.normal(size=(4, n, width)) * 2**12) / 2**12  # a shift by 1,024 is then exact
    y, weights = np.round((0.6 * x + noise + 0.5) * 2**12) / 2**12, rng.uniform(0.5, 2, n) * (np.arange(n) % 4 > 0)
    points = {
        "plain": (x, y),
        "coincident": (np.vstack([x[:3], x[:-3]]), np.vstack([x[:5], y[5:]])),
        "constant": (np.ones_like(x), y),
        "far": (x + 1024, y + 1024),
    }
    if kernel == "Exponential" or (measure in NEED_THE_ORIGIN[0] and kernel in NEED_THE_ORIGIN[1]):
        del points["far"]
    directions, bandwidth = (dx, dy, rng.normal(size=n), 0.3), np.sqrt(2.0 * width)
    in_float32 = jax.jit(partial(derivatives, lambda x, y, weights, w: ours(x, y, weights, build(w))))
    in_float64 = jax.jit(partial(derivatives, lambda x, y, weights, w: formula(x, y, weights, lambda z: matrix(z, w))))
    for point, rows in points.items():
        found = in_float32((*rows, weights, bandwidth), directions)
        with jax.enable_x64(True):
            expected = list(map(np.asarray, in_float64((*rows, weights, bandwidth), directions)))
        if point == "plain":
            sizes = [np.abs(own).max() for own in expected]
            sizes[1] = np.linalg.norm(expected[2])  # a derivative along one direction may happen to cancel
            sizes[4:6] = [max(size, sizes[0] / scale) for size, scale in zip(sizes[4:6], (n, bandwidth), strict=True)]
        if point == "constant" and measure in ("cka", "dcor2", "hsconic"):
            expected = [np.zeros(np.shape(own)) for own in expected]  # by definition
        for order, (own, right, size) in enumerate(zip(found, expected, sizes, strict=True)):
            tolerance = 1e-3 * max(size, np.abs(right).max())
            np.testing.assert_allclose(own, right, rtol=0, atol=tolerance, equal_nan=False, err_msg=f"{point}, {order}")


@pytest.mark.parametrize("kernel", ["sum", "Matern 1.5"])
@pytest.mark.parametrize("width", [2, 13])
@pytest.mark.slow
def test_second_derivatives_survive_a_users_loop(kernel, width, rng):
    """JAX drops custom rules from a loop that it has differentiated once."""
    kernel, (x, y, direction) = KERNELS[kernel][0](3.0), rng.normal(size=(3, 2, 9, width))

    def loss(x, y):
        return kd.mmd2(x, y, kernel=kernel) + kd.cka(x, y, kernel_x=kernel, kernel_y=kernel)

    def second(total):
        return jax.jit(lambda x, y: jax.jvp(jax.grad(total), (x, y), (direction, direction[::-1]))[1])(x, y)

    looped = second(lambda x, y: jax.lax.map(lambda rows: loss(*rows), (x, y)).sum())
    np.testing.assert_allclose(looped, second(lambda x, y: jax.vmap(loss)(x, y).sum()), atol=1e-5, equal_nan=False)
