"""Dicts of arrays as data: their leaves are columns, which are matched by their paths."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import kdepjax as kd
from kdepjax.kernels import Gaussian
from tests import dense
from tests.dense import near
from tests.inputs.test_every_function import CASES, X, Y, value


def nested(rows):
    return {"mu": rows[:, 4], "layer": {"weights": rows[:, :4].reshape(-1, 2, 2)}}


def test_a_nested_dict_is_its_leaves_side_by_side(rng):
    x, y = rng.normal(size=(2, 30, 5))
    reordered = dict(reversed(nested(y).items()))
    assert kd.mmd2(nested(x), reordered) == near(dense.mmd2(dense.gaussian(np.vstack([x, y])), 30), rel=1e-4)
    assert kd.hsic(nested(x), y, kernel_x=Gaussian().on("mu")) == near(kd.hsic(x[:, 4], y), rel=1e-5)
    assert kd.hsic(nested(x), y, kernel_x=Gaussian().on("layer.weights[1, 0]")) == near(kd.hsic(x[:, 2], y), rel=1e-5)


def test_a_dict_has_the_gradient_of_its_leaves_in_the_order_of_a_plain_call(rng):
    x, y = rng.normal(size=(2, 30, 5))
    loss = jax.jit(jax.value_and_grad(lambda x, y: kd.mmd2(x, y, kernel=Gaussian(np.arange(1.0, 6)))))
    (found, slopes), (expected, of_array) = loss(nested(x), nested(y)), loss(x, y)
    assert found == near(expected, rel=1e-4) == kd.mmd2(nested(x), nested(y), kernel=Gaussian(np.arange(1.0, 6)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), slopes, nested(of_array))


def test_a_dict_is_matched_with_a_table_by_name_and_may_hold_labels(rng):
    x, y = (pd.DataFrame({"site": rng.choice(list("ab"), 30), "age": rng.normal(size=30)}) for _ in range(2))
    as_dict = {name: column.to_numpy() for name, column in x.items()}
    assert kd.mmd2(as_dict, y) == near(kd.mmd2(x, y), rel=1e-4) == kd.mmd2(y, as_dict)


@pytest.mark.parametrize("case", CASES, ids=[case.function.__name__ for case in CASES])
@pytest.mark.slow
def test_every_function_takes_a_dict(case):
    if case.function is kd.hsic_witness:  # its own case takes a slice of x
        case = case._replace(run=lambda f, x, y: f(x, y)(x, y)[1])
    wrapped = value(case, {"a": X}, {"a": Y} if case.kind == "samples" else Y)
    assert wrapped == near(value(case, X), rel=2e-3)


def test_a_table_may_be_a_nested_dict(rng):
    x, arms = rng.normal(size=(30, 5)), np.arange(30) % 2
    found, expected = (kd.compare(data, arms, key=0).to_frame() for data in (nested(x), x[:, [4, 0, 1, 2, 3]]))
    np.testing.assert_array_equal(found.adjusted_pvalue, expected.adjusted_pvalue)
    assert "layer.weights[1, 0]" in found.to_string()


def test_a_users_statistic_gets_the_dict_back(rng):
    x, y = rng.normal(size=(30, 5)), rng.normal(size=30)
    found = kd.permutation_test(lambda x, y: x["layer"]["weights"][:, 1, 0] @ y + x["mu"] @ y, nested(x), y, key=0)
    assert found.statistic == near((x[:, 2] + x[:, 4]) @ y, rel=1e-4)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ({"a": X, "b": Y}, {"a": X, "c": Y}, "same names"),
        ({"a": X, "b": Y[1:]}, {"a": X, "b": Y}, r"one length.*'b', has shape \(39,\)"),
        ({"a": X, "b": Y}, np.c_[X, Y], "both as dicts"),
        ({}, {}, "has none"),
        ({"a": X, "b": np.append(Y[1:], np.nan)}, {"a": X, "b": Y}, "row 39, column 'b'"),
        ({"a": pd.Series(X), "b": pd.Series(Y)[::-1]}, {"a": X, "b": Y}, "another order"),
    ],
)
def test_dicts_that_do_not_fit_are_refused(x, y, message):
    with pytest.raises(ValueError, match=message):
        kd.mmd2(x, y)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_tuple_of_matrices_is_refused_with_both_readings(transform):
    x = jnp.ones((20, 8))
    with pytest.raises(TypeError, match=r"pass a dict.*jnp\.stack"):
        transform(kd.mmd2)((x[:, :4], x[:, 4:]), (x[:, :4], x[:, 4:]))


def test_a_dicts_columns_are_never_paired_by_position(rng):
    x = rng.normal(size=(30, 2))
    table = pd.DataFrame(x * [1, 5], columns=["a", "b"])
    assert kd.mmd2({"u": table}, {"u": table[["b", "a"]]}) == near(0, abs=1e-6)
    with pytest.raises(ValueError, match="need the same columns"):
        kd.mmd2({0: x[:, 0], 1: x[:, 1]}, {2: x[:, 0], 3: x[:, 1]})
    with pytest.raises(TypeError, match="parts of the same rows"):
        kd.mmd2({"layers": [x, x]}, {"layers": [x, x]})
    fitted = pickle.loads(pickle.dumps(kd.operators.kernel_ridge({"weight": x[:, 0], "age": x[:, 1]}, x[:, 0])))
    assert fitted({"weight": [1.0], "age": [-1.0]}) == near(1, abs=0.2)
    with pytest.raises(ValueError, match="is a dict"):
        fitted(x)
