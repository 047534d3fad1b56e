import json
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import kdepjax as kd
from kdepjax._inference.nulls.pvalues import stepped_down
from tests import dense
from tests.dense import near

N = 300


@pytest.fixture
def trial():
    rng = np.random.default_rng(1)
    is_new, (a, b, c, d, e) = rng.random(N) < 0.5, rng.normal(size=(5, N))
    return pd.DataFrame(
        {
            "same": a,
            "lower": np.exp(b - is_new),
            "arm": np.where(is_new, "new", "control"),
            "wider": c * (1 + 1.5 * is_new),
            "gappy": np.where(rng.random(N) < 0.05 + 0.4 * is_new, np.nan, d),
            "kind": np.where(rng.random(N) < 0.4 * is_new, "x", rng.choice(list("xyz"), N)),
            "humps": np.where(is_new, stats.expon.ppf(stats.norm.cdf(e)) - 0.85, e),
        }
    )


@pytest.mark.slow
def test_it_says_what_differs(trial):
    found = kd.compare(trial, "arm", key=0)
    changes = "no clear change", "higher in control", "wider in new", "more gaps in new", "more 'x' in new"
    assert (found.groups, found.change[:5]) == (("control", "new"), changes)
    assert found.pvalue < 0.002
    a, b = trial[trial.arm == "control"], trial[trial.arm == "new"]
    assert found.effect[1] == near(stats.mannwhitneyu(b.lower, a.lower).statistic / len(a) / len(b))
    assert found.effect[4] == near((b.kind == "x").mean() - (a.kind == "x").mean())
    assert found.n_used.tolist() == trial.drop(columns="arm").count().tolist()
    assert np.all((found.low < found.effect) & (found.effect < found.high))
    assert kd.compare(pl.from_pandas(trial), "arm", key=0).to_dict() == found.to_dict()
    assert json.loads(json.dumps(found.to_dict()))["change"][1] == "higher in control"
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)
    assert "P(new > control)" in repr(found)
    assert found.to_frame().column.iloc[-1] == "same"
    assert [text.get_text() for text in kd.plot.comparison(found).get_yticklabels()].count("kind: x") == 1


@pytest.mark.slow
def test_the_interval_is_delongs(rng):
    a, b = rng.normal(size=400), rng.normal(1, 2, size=200)
    wins = b[:, None] > a
    error = np.sqrt(wins.mean(axis=0).var(ddof=1) / 400 + wins.mean(axis=1).var(ddof=1) / 200)
    found = kd.compare(np.r_[a, b][:, None], np.repeat([0, 1], [400, 200]), key=0, n_resamples=99)
    assert (found.high[0] - found.low[0]) / 2 == near(1.96 * error, rel=0.02)


def test_stepping_down_ranks_each_among_the_weaker_ones(rng):
    scores = rng.exponential(size=(200, 4)).astype(np.float32) * 9
    scores[0] *= 3
    weaker = scores[0][:, None] >= scores[0]
    each = np.array([np.mean(scores[:, own].max(axis=1) >= scores[0, at] * 0.999) for at, own in enumerate(weaker)])
    np.testing.assert_allclose(stepped_down(scores, None), [each[own].max() for own in weaker.T], atol=1e-6)


@pytest.mark.slow
def test_of_several_groups_it_takes_the_two_that_differ_most(rng):
    dose = pd.Categorical(np.repeat(["none", "low", "high"], 80), ["none", "low", "high"], ordered=True)
    found = kd.compare(pd.DataFrame({"dose": dose, "y": rng.normal(size=240) + dose.codes}), "dose", key=0)
    assert (found.groups, found.between, found.change) == (
        ("none", "low", "high"),
        (("none", "high"),),
        ("higher in high",),
    )


@pytest.mark.parametrize("keyword", ["given", "strata"])
@pytest.mark.slow
def test_what_is_adjusted_for_explains_a_difference(keyword, rng):
    site = rng.integers(0, 4, 600)
    arm, (a, b) = rng.random(600) < 0.2 + site / 5, rng.normal(size=(2, 600))
    data = {"by site": a + site, "real": b + site + arm, "site": site}
    assert kd.compare(data, arm, key=0, columns=["by site"]).change == ("higher in True",)
    found = kd.compare(data, arm, key=0, **{keyword: "site"})
    assert (found.names, found.change) == (("by site", "real"), ("no clear change", "higher in True"))
    assert found.low[0] < 0.5 < found.high[0]
    assert keyword == "given" or found.low[1] < stats.norm.cdf(0.5**0.5) < found.high[1]


@pytest.mark.slow
def test_designs_widen_the_interval_and_weights_move_the_effect(rng):
    patient = np.arange(N) // 10
    data = {"y": 2 * rng.normal(size=30)[patient] + rng.normal(size=N), "patient": patient, "arm": patient % 2}
    found = kd.compare(data, "arm", key=0, clusters="patient")
    assert "permuting clusters" in found.method
    assert 0.3 < found.high[0] - found.low[0] < 0.5
    x, counts = rng.normal(size=(N, 1)), rng.integers(1, 4, N)
    weighted, many = kd.compare(x, patient % 2, key=0, weights=counts), np.repeat(np.arange(N), counts)
    a, b = (x[many, 0][patient[many] % 2 == arm] for arm in (0, 1))
    assert weighted.effect[0] == near(np.mean(b[:, None] > a))
    slow = np.asarray(kd.datasets.ar_pair(0, N, 0.8)[0]).reshape(N, 1)
    assert "stretches" in kd.compare(slow, np.arange(N) < 150, key=0, series=True).method
    assert "null for series" in kd.compare(slow, rng.random(N) < 0.5, key=0, series=True).method


@pytest.mark.slow
def test_omitted_gaps_leave_the_other_columns_whole(trial):
    found = kd.compare(trial, "arm", key=0, columns=["gappy", "lower"], nan_policy="omit")
    assert found.change == ("no clear change", "higher in control")
    assert found.n_used.tolist() == [trial.gappy.count(), N]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "group"}, "by names the column 'group'"),
        ({"by": "same"}, "from 2 to 50 groups, but has 300"),
        ({"by": "arm", "columns": ["age"]}, "columns names the column 'age'"),
        ({"by": "arm", "weights": "same"}, "must not be negative"),
        ({"by": "arm", "weights": "lower", "given": "same"}, "cannot be combined"),
        ({"by": "arm", "nan_policy": "raise"}, "column 'gappy'"),
    ],
)
@pytest.mark.filterwarnings("ignore:by.*is read as labels")
def test_bad_arguments_are_refused(options, message, trial):
    with pytest.raises(ValueError, match=message):
        kd.compare(trial, key=0, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kdepjax.AssumptionWarning")
@pytest.mark.simulation
def test_the_family_wise_level_and_the_coverage_beside_a_column_that_differs(rng):
    groups, data = np.arange(80) % 2, rng.exponential(size=(500, 80, 5)).astype(np.float32)
    data[:, 1::2, 0] *= 3
    found = [kd.compare(own, groups, key=seed, n_resamples=79) for seed, own in enumerate(data)]
    pvalues, low, high = np.swapaxes(jax.device_get([(f.adjusted_pvalue, f.low, f.high) for f in found]), 0, 1)
    dense.assert_level(pvalues[:, 1:].min(axis=1), alpha=0.1, least=0.08)
    truth = np.array([0.75, 0.5, 0.5, 0.5, 0.5])
    dense.assert_level(1.0 * ((low < truth) & (truth < high)), least=0.04, most=0.055)


@pytest.mark.slow
def test_a_shift_in_rare_events_is_not_called_wider(rng):
    is_b = np.arange(2000) % 2
    data = {"flag": rng.random(2000) < 0.05 + 0.1 * is_b, "count": rng.poisson(0.1 + 0.2 * is_b)}
    assert kd.compare(data, np.array(["a", "b"])[is_b], key=0).change == ("higher in b", "higher in b")


@pytest.mark.slow
def test_a_small_group_with_no_event_does_not_shrink_the_interval():
    found = kd.compare({"kind": ["rare"] * 15 + ["usual"] * 305}, ["a"] * 300 + ["b"] * 20, key=0)
    assert 2 / 20 < (found.high[0] - found.low[0]) / 2 < 4 / 20  # the rule of three


@pytest.mark.slow
def test_a_tiny_group_does_not_take_over_a_clear_difference(rng):
    groups = np.repeat(["a", "b", "c"], [400, 400, 2])
    values = np.append(rng.normal(size=800) + (groups[:800] == "b") / 2, [1.0, 1.5])
    assert kd.compare({"value": values}, groups, key=0).between == (("a", "b"),)


def test_groups_that_are_numbers_do_not_print_as_values():
    found = kd.compare({"days": [9, 4, 7, 5, 8, 3, 6, 2, 9, 1] * 2}, [0, 1] * 10, key=0)
    assert found.change == ("higher in 0",)
    assert all(own in repr(found) for own in ("group 0 against group 1", "higher in group 0", "P(group 1 > group 0)"))


def test_an_empty_column_is_not_tested_and_a_series_is_one_column(rng):
    table, groups = pd.DataFrame({"a": rng.normal(size=30), "empty": np.nan}), np.arange(30) % 2
    found = kd.compare(table, groups, key=0)
    assert found.change[1] == "not tested" and found.pvalue == kd.compare(table.a, groups, key=0).pvalue


def test_a_column_that_the_adjustment_determines_is_not_tested_and_says_why(rng):
    age, other = rng.normal(size=(2, 60))
    table = pd.DataFrame({"months": 12 * age, "other": other, "age": age})
    found = kd.compare(table, np.arange(60) % 2, given="age", key=0)
    assert found.change[0] == "not tested" and "the adjustment leaves too little" in found.note[0]
    assert found.change[1] != "not tested"
