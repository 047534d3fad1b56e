import datetime
from decimal import Decimal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import kdepjax as kd
from kdepjax.kernels import Delta, Gaussian, Linear, Polynomial
from tests import dense
from tests.dense import near

X = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])
Y = np.array([2.0, 7, 1, 8, 2, 8, 1, 8, 2, 8, 4, 5])
WORDS = list("abcabbcacaba")
EXPECTED = dense.hsic(dense.gaussian(X), dense.gaussian(Y))
DAYS = [datetime.datetime(2020, 1, 1) + datetime.timedelta(int(day)) for day in X]

FORMS = {
    "list": X.tolist(),
    "decimals": [Decimal(int(value)) for value in X],
    **{str(dtype): X.astype(dtype) for dtype in ("int8", "uint8", "int32", "uint64", "float16", "object")},
    "bfloat16": jnp.asarray(X, jnp.bfloat16),
    "image": X.reshape(-1, 1, 1),
    "masked": np.ma.array(X),
    "series": pd.Series(X),
    "index": pd.Index(X),
    "nullable": pd.Series(X, dtype="Int64"),
    "object series": pd.Series(X, dtype=object),
    "frame": pd.DataFrame({"a": X, "constant": 1.5}),
    "repeated names": pd.DataFrame(np.c_[X, X], columns=["a", "a"]),
    "polars series": pl.Series(X),
    "polars frame": pl.DataFrame({"a": X}),
    "datetimes": DAYS,
    "datetime64": np.array(DAYS, "datetime64[ns]"),
    "zoned": pd.Series(DAYS).dt.tz_localize("Europe/Paris"),
    "polars dates": pl.Series(DAYS).dt.date(),
    "durations": pd.Series(pd.to_timedelta(X, "s")),
    "offset": X + 1.7e9,
    "identifiers": X + 2**62 + 123_456_789_012,
    "large": X * 1e12,
    "small": X * 1e-12,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_numbers_gives_the_same_value(form):
    assert kd.hsic(FORMS[form], Y) == near(EXPECTED, rel=1e-4)


LABELS = {
    "list": WORDS,
    "renamed": np.array([{"a": "zebra", "b": "ü", "c": ""}[word] for word in WORDS]),
    "bytes": np.array(WORDS, "S"),
    "series": pd.Series(WORDS),
    "categorical": pd.Categorical(WORDS),
    "numeric categorical": pd.Series([ord(word) for word in WORDS], dtype="category"),
    "polars": pl.Series(WORDS, dtype=pl.Categorical),
    "codes": kd.labels([ord(word) ** 5 for word in WORDS]),
}


@pytest.mark.parametrize("form", LABELS)
def test_labels_have_no_order_or_size(form):
    same = dense.delta(WORDS)
    assert kd.hsic(LABELS[form], Y) == near(dense.hsic(same, dense.gaussian(Y)), rel=1e-4)
    assert kd.dcov2(LABELS[form], Y) == near(dense.hsic(1 - same, dense.distances(Y)), rel=1e-4)


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, lambda c: [list(r) for r in zip(*c.values(), strict=True)]]
)
def test_a_mixed_table_gets_the_product_kernel(make):
    table = make({"word": WORDS, "number": X.tolist()})
    expected = dense.hsic(dense.gaussian(X) * dense.delta(WORDS), dense.gaussian(Y))
    assert kd.hsic(table, Y) == near(expected, rel=1e-4)


def test_two_tables_share_labels_and_match_columns_by_name():
    table = pd.DataFrame({"word": WORDS, "number": X})
    expected = dense.mmd2(dense.gaussian(X) * dense.delta(WORDS), 5)
    assert kd.mmd2(table[:5], pl.DataFrame({"number": X[5:] * 1.0, "word": WORDS[5:]})) == near(expected, 1e-4)


@pytest.mark.slow
def test_traced_labels_and_large_traced_integers_stay_distinct():
    expected = dense.hsic(dense.delta(X), dense.gaussian(Y))
    assert jax.jit(lambda codes: kd.hsic(kd.labels(codes), Y))(X - 2**30) == near(expected, rel=1e-4)
    assert kd.hsic(FORMS["identifiers"], Y, kernel_x=Delta()) == near(expected, rel=1e-4)
    assert np.isnan(jax.jit(lambda codes: kd.hsic(kd.labels(codes, n_classes=3), Y))(X))


def test_an_offset_does_not_matter_to_kernels_that_ignore_shifts():
    offset = X + 1.7e9
    assert kd.hsic(offset, Y, kernel_x=Linear()) == near(dense.hsic(np.outer(X, X), dense.gaussian(Y)), 1e-4)
    assert kd.energy_distance(offset, Y + 1.7e9) == near(kd.energy_distance(X, Y), rel=1e-5)
    np.testing.assert_allclose(Gaussian()(offset), dense.gaussian(X), atol=1e-6)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("exponent", [1, 2])
def test_distance_correlation_ignores_scale(scale, exponent):
    expected = dense.cka(dense.distances(X) ** exponent, dense.distances(Y) ** exponent, "biased")
    assert kd.dcor2(X * scale, Y * scale, exponent=exponent) == near(expected, rel=1e-4)


def test_one_huge_value_changes_one_row_only():
    x = np.append(1e12, X[1:] / 7)
    assert kd.hsic(x, Y) == near(dense.hsic(dense.gaussian(x), dense.gaussian(Y)), rel=1e-4)
    assert kd.dcor2(x, Y) == near(dense.cka(dense.distances(x), dense.distances(Y), "biased"), rel=1e-3)


def test_constant_data_is_independent_of_everything():
    constant = np.full(12, 0.37)
    assert [measure(constant, Y) for measure in (kd.hsic, kd.cka, kd.dcov2, kd.dcor2)] == [0] * 4
    assert kd.partial_dcor(constant, Y, X) == 0
    assert kd.hsic_test(np.c_[constant, X], Y, kernel_x=Polynomial().on(0), key=0).pvalue == 1


def test_one_odd_row_leaves_nothing_for_the_unbiased_estimator():
    odd = (np.arange(12) == 3) * 0.37
    assert kd.cka(odd, Y) == 0
    assert kd.hsic_test(odd, Y, estimator="unbiased", key=0).pvalue == 1


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, np.linspace(1, 2, 32)])
def test_one_odd_row_gives_cka_no_gradient_from_rounding(weights, rng):
    y, measure = rng.normal(size=(32, 3)), partial(kd.cka, weights=weights)
    nearly_dead = np.eye(32)[:, :, None] * rng.lognormal(size=(32, 1, 3))
    assert np.abs(jax.jit(jax.vmap(jax.grad(measure), (0, None)))(nearly_dead, y)).max() == 0


def test_counts_do_not_overflow_at_60000_rows():
    x = (np.arange(60_000) % 2).astype(np.int8)
    assert kd.dcov2(x, x.astype(bool)) == near(0.25, rel=1e-3)


def test_the_same_values_at_two_precisions_are_the_same_sample():
    values = np.where(X > 2, 0.1, 0.7)
    assert kd.mmd_test(jnp.asarray(values), values, key=0).pvalue == 1


def test_a_polynomial_kernel_bears_an_offset():
    years = X + 2020.0
    expected = dense.hsic((np.outer(years, years) + 1) ** 2, dense.gaussian(Y))
    assert kd.hsic(years, Y, kernel_x=Polynomial()) == near(expected, rel=1e-4)


def test_a_kernel_fitted_by_column_name_follows_the_name():
    table = pd.DataFrame({"a": X, "b": Y})
    assert kd.hsic(table[["b", "a"]], Y, kernel_x=Gaussian().on("a").fit(table)) == near(EXPECTED, rel=1e-4)


def test_data_that_defeats_a_call_gets_a_warning():
    with pytest.warns(UserWarning, match="centre it first"):
        kd.dcov2(X + 1.7e9, Y, metric_x=lambda a, b: jnp.abs(a - b).sum())
    with pytest.warns(UserWarning, match="group of its own"):
        kd.hsic_test(X, Y, strata=np.arange(12) / 7, key=0)


def with_gap(gap, values=X):
    return [*values[:2], gap, *values[2:]]


GAPS = {
    "nan": with_gap(np.nan),
    "infinity": np.array(with_gap(np.inf)),
    "none": with_gap(None),
    "nullable": pd.Series(with_gap(pd.NA), dtype="Int64"),
    "object": pd.Series(with_gap(pd.NA), dtype=object),
    "polars": pl.Series(with_gap(None, X.tolist())),
    "masked": np.ma.masked_equal(with_gap(-99), -99),
    "date": pd.Series(with_gap(pd.NaT, DAYS)),
}


@pytest.mark.parametrize("form", GAPS)
def test_a_gap_is_named_or_left_out(form):
    with pytest.raises(ValueError, match=r"y has a missing.* row 2, column 0"):
        kd.hsic(with_gap(0, Y), GAPS[form])
    assert kd.hsic(with_gap(0, Y), GAPS[form], nan_policy="omit") == near(EXPECTED, rel=1e-4)


def test_gaps_in_labels_and_groups_are_named_and_left_out():
    table = pd.DataFrame({"number": with_gap(0), "word": with_gap(None, WORDS)})
    with pytest.raises(ValueError, match="row 2, column 'word'"):
        kd.mmd2(table, table)
    assert kd.hsic_test(table.number, table.number, strata=table.word, key=0, nan_policy="omit").n_used == 12


@pytest.mark.parametrize(("text", "message"), [(list("121212121212"), "as text"), (list("abcdefghijkl"), "distinct")])
def test_suspicious_text_gets_a_warning(text, message):
    with pytest.warns(UserWarning, match=f"'price'.*{message}") as caught:
        kd.hsic(pd.DataFrame({"price": text}), Y)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kd.hsic(pd.Series(X), pd.Series(Y)[::-1]), ValueError, "another order"),
        (lambda: kd.hsic(pd.Series(Y), kd.labels(pd.Series(X)[::-1])), ValueError, "another order"),
        (lambda: kd.hsic(pd.Series(X), Y, mask=pd.Series(X > 1)[::-1]), ValueError, "another order"),
        (lambda: kd.mmd2(np.ones((9, 2)), np.ones(9)), ValueError, r"\(9, 2\).*\(9,\)"),
        (lambda: kd.hsic(X, Y[1:]), ValueError, r"\(12,\).*\(11,\)"),
        (lambda: kd.mmd2(X[None], Y[None]), ValueError, r"\(1, 12\).*\(1, 12\).*transposed"),
        (lambda: kd.hsic([], []), ValueError, "at least 2 rows"),
        (lambda: kd.cka(X[:3], Y[:3]), ValueError, "at least 4 rows"),
        (lambda: kd.hsic(X, Y, mask=X > 8), ValueError, "at least 2 rows"),
        (lambda: kd.hsic(X, Y, mask=X), TypeError, "boolean"),
        (lambda: kd.hsic(np.ones((12, 0)), Y), ValueError, "no column"),
        (lambda: kd.hsic(X * 1j, Y), TypeError, "complex"),
        (lambda: kd.hsic(X * 1e100, Y), ValueError, "beyond float32"),
        (lambda: kd.hsic(3.0, Y), TypeError, "one row per observation"),
        (lambda: kd.mmd2(Y, kd.Normal), TypeError, "got the class Normal: call it"),
        (lambda: kd.hsic([[1, 2], [3]], [1, 2]), ValueError, "same shape"),
        (lambda: kd.hsic(X, Y, nan_policy="drop"), ValueError, "'omit'"),
        (lambda: jax.jit(lambda x: kd.hsic(x, Y, nan_policy="omit"))(X), ValueError, "concrete"),
        (lambda: kd.mmd2(WORDS, Y), TypeError, "labels in only one"),
        (lambda: kd.labels([0.5]), ValueError, "whole numbers"),
        (lambda: kd.labels(X, n_classes=3), ValueError, r"range\(3\)"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
