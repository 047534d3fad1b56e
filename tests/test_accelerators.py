"""What a GPU would run, with none at hand: the program as it is lowered for CUDA, and its values on the CPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdepjax as kd
from kdepjax._runtime.platforms import ACCELERATOR, PLATFORM
from kdepjax.kernels import Distance, Gaussian, Laplace
from tests import dense
from tests.dense import near

SLOW = pytest.mark.slow
SUM = Gaussian(3.0) + Gaussian(1.0) + Distance()
LOSSES = {
    "mmd2": kd.mmd2,
    "energy_distance": kd.energy_distance,
    "hsic": kd.hsic,
    "cka": lambda x, y: kd.cka(x, y, kernel_x=SUM, strata=y[:, 0] > 0, weights=y[:, 1] ** 2, mask=y[:, 2] < 1),
    "dcov2": kd.dcov2,
    "dcor2 of scalars": lambda x, y: kd.dcor2(x[:, 0], y[:, 0]),
    "stein_discrepancy": lambda x, y: kd.stein_discrepancy(x, scores=y - x),
}
# A loop of known length tests nothing but its counter against a constant.
COUNTED = r"\s+%(\w+) = stablehlo.constant dense<\d+> : \S+\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, %\1,"


def program_for_cuda(function, *shape):
    rows = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.jit(function).trace(rows, rows).lower(lowering_platforms=("cuda",)).as_text()


def loops_of_unknown_length(program):
    return [test for test in re.findall(r"cond \{(.*?)\} do \{", program, re.DOTALL) if not re.match(COUNTED, test)]


def test_a_loop_of_unknown_length_is_told_from_a_counted_one():
    def counted(x, y):
        return jax.lax.scan(lambda total, row: (total + row, None), y[0], x)[0]

    def open_ended(x, y):
        return jax.lax.while_loop(lambda rows: rows.sum() < 1, lambda rows: rows + y, x)

    assert [len(loops_of_unknown_length(program_for_cuda(own, 9, 2))) for own in (counted, open_ended)] == [0, 1]


@pytest.mark.parametrize("n", [256, pytest.param(65_536, marks=SLOW)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_no_loop_of_unknown_length_and_no_callback(name, n):
    program = program_for_cuda(jax.value_and_grad(LOSSES[name]), n, 32)
    assert "dot_general" in program
    assert not loops_of_unknown_length(program)
    assert "callback" not in program


def on_accelerator(function):
    """The branches and the block sizes that an accelerator takes, compiled for this machine."""

    @jax.jit
    def run(*arguments):
        with PLATFORM(ACCELERATOR):
            return function(*arguments)

    return run


@pytest.mark.parametrize("name", LOSSES)
@SLOW
def test_an_accelerators_losses_are_the_cpus(name, rng):
    """On ordinary rows it skips the checks for lost digits. On far clusters and on near copies it must not."""
    n = 1100 if "scalars" in name else 60
    x, y = rng.normal(size=(2, n, 20)).astype(np.float32)
    apart, copies = np.float32(3000) * (np.arange(n)[:, None] < n // 5), np.vstack([x[::2], x[::2] + y[::2] / 1000])
    loss = jax.value_and_grad(LOSSES[name])
    ours, theirs = on_accelerator(loss), jax.jit(loss)
    for rows in ((x, y), (x + apart.astype(np.float32), y), (copies, y)):
        for found, expected in zip(ours(*rows), theirs(*rows), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("values", [[0, 0, 0], [0, 1, 1, 1], [0, 0, 1, 4], [0, 1, 3, 7, 15], [5]])
def test_an_accelerator_sorts_for_the_median(values):
    assert on_accelerator(kd.kernels.median_bandwidth)(np.float32(values)) == near(dense.median(values))


@pytest.mark.parametrize(
    "test",
    [
        partial(kd.hsic_test, kernel_x=[Gaussian(), Laplace()]),
        kd.independence_test,
        lambda x, y, **options: kd.dhsic_test(x[:, 0], x[:, 1], y, **options),
    ],
)
@SLOW
def test_an_accelerators_tests_are_the_cpus(test, rng):
    x, y = rng.normal(size=(2, 50, 2)).astype(np.float32)
    call = partial(test, key=0, n_resamples=99)
    found, expected = on_accelerator(call)(x, y), call(x, y)
    np.testing.assert_allclose(found.null_distribution, expected.null_distribution, rtol=0.02, atol=1e-4)
