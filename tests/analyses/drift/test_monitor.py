"""The monitor: its arithmetic against NumPy, its streams, its input and its file."""

import pickle
from decimal import Decimal
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import kdepjax as kd
from kdepjax._analyses.drift import detector
from kdepjax._analyses.drift.features import _slots_of_classes
from kdepjax._analyses.drift.reference import read_reference
from tests.dense import near

VERSION_1 = Path(__file__).parents[2] / "stored" / "monitor_version_1.npz"


def table(seed, n):
    rng = np.random.RandomState(seed)  # this generator's stream never changes, and the stored file rests on it
    a, b = rng.normal(size=(2, n))
    return pd.DataFrame(
        {
            "site": rng.choice(["north", "south", "east"], n),
            "dose": np.exp(a),
            "age": np.where(rng.random_sample(n) < 0.1, np.nan, 1.7e9 + b + a),
            "ward": rng.choice([3, 7], n),
        }
    )


REFERENCE, LATER = table(0, 900), table(1, 300)


def fit(**options):
    return kd.Monitor.fit(REFERENCE, key=0, categorical="ward", **{"run_length": 500} | options)


@pytest.fixture(scope="module")
def monitor():
    return fit()


@pytest.fixture(scope="module")
def on_arrays():
    return kd.Monitor.fit(np.random.default_rng(0).normal(size=(300, 2)), key=0, run_length=50, nan_policy="raise")


def test_the_state_is_an_exponential_average_of_the_features(monitor):
    baseline = monitor._baseline
    features = jax.jit(lambda rows: baseline.features(rows) - baseline.means)(monitor._schema.read("x", LATER))
    for size, found in zip(np.ravel(monitor._detector.sizes), monitor.update(LATER)[0]._state.averages, strict=True):
        rate = 2 / (size + 1)
        np.testing.assert_allclose(found, signal.lfilter([rate], [1, rate - 1], features, axis=0)[-1], atol=1e-4)


@pytest.mark.parametrize("run_length", [20, 300, 30_000])
def test_the_threshold_of_independent_exponential_statistics_is_the_log_of_the_run_length(run_length, rng):
    found = detector._threshold(rng.exponential(size=(64, 2000)), run_length)
    assert found == pytest.approx(np.log(run_length), abs=0.15 if run_length < 1000 else 1)


@given(st.lists(st.integers(0, 300), max_size=4))
def test_the_cuts_of_a_stream_change_nothing(monitor, cuts):
    rows = LATER.assign(dose=LATER.dose * np.repeat([1, 9], 150))
    whole, statistics, edges = monitor.update(rows)[1], [], [0, *sorted(cuts), 300]
    for start, end in pairwise(edges):
        monitor, alarm = monitor.update(rows[start:end])
        statistics.append(alarm.statistics)
    assert (alarm.row, alarm.columns) == (whole.row, whole.columns)
    assert whole.row == np.argmax(np.asarray(whole.statistics) > whole.threshold)
    np.testing.assert_allclose(np.concatenate(statistics), whole.statistics, atol=1e-3)


def test_no_batch_size_compiles(monitor, compilations):
    monitor = monitor.update(LATER[:5])[0]
    compilations.clear()
    for n in (0, 1, 77, 9000):
        monitor = monitor.update(table(2, n))[0].reset()
    assert not compilations


@pytest.mark.parametrize(
    ("column", "values", "words"),
    [
        ("dose", 3 * LATER.dose, "higher in batch"),
        ("dose", LATER.dose**3, "wider in batch"),
        ("age", LATER.age.mask(LATER.index % 2 == 0), "more gaps in batch"),
        ("site", LATER.site.mask(LATER.index % 3 == 0, "west"), "more '(rare or new)' in batch"),
        ("ward", 7, "more 7 in batch"),
    ],
)
def test_the_column_that_moved_is_named(monitor, column, values, words):
    batch = LATER.assign(**{column: values})
    found, alarm = monitor.check(batch), monitor.update(batch)[1]
    assert dict(zip(found.names, found.change, strict=True)) == dict.fromkeys(LATER, "no clear change") | {
        column: words
    }
    assert alarm.row < 40
    assert column in alarm.columns
    assert not monitor.update(batch)[0].reset().update(LATER[:50])[1].raised


def test_effects_match_scipy(monitor):
    batch = LATER.assign(dose=1.5 * LATER.dose, ward=LATER.ward.mask(LATER.index < 60, 7))
    found = monitor.check(batch)
    wins = stats.mannwhitneyu(batch.dose, REFERENCE.dose).statistic / (300 * 900)
    assert found.effect[1] == pytest.approx(wins, abs=2e-3)
    assert found.high[1] - found.low[1] == near(2 * 1.96 * (1 / 12 / 300 + 1 / 12 / 900) ** 0.5, rel=0.08)
    assert found.effect[3] == near(np.mean(batch.ward == 7) - np.mean(REFERENCE.ward == 7))
    assert found.n_used[2] == batch.age.count()


def test_every_form_of_a_row_reads_alike(monitor):
    expected, row = monitor.update(LATER[3:4])[1].statistics, LATER.iloc[3]
    forms = row, row.to_dict(), [row.to_dict()], list(row), pl.from_pandas(LATER[3:4]), LATER[3:4].iloc[:, ::-1]
    for form in (*forms, LATER[3:4].astype({"ward": "category", "site": "category"})):
        assert monitor.update(form)[1].statistics == expected
    assert np.isfinite(monitor.update(dict.fromkeys(LATER))[1].statistics).all()


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (LATER.drop(columns="age"), ValueError, r"lacks \['age'\]"),
        (LATER.assign(id=1), ValueError, r"extra \['id'\]"),
        (LATER.astype({"dose": str}), TypeError, "'dose', holds numbers as text: .* at row 0"),
        (LATER.assign(dose="high"), TypeError, "'dose' holds labels, where the reference had numbers"),
        (LATER.assign(site=1), TypeError, "'site' holds numbers, where the reference had text"),
        (LATER.astype({"ward": str}), TypeError, "'ward' holds text, where the reference had numbers"),
        (np.zeros((9, 3)), ValueError, r"4 columns.*\(9, 3\)"),
    ],
)
def test_other_columns_are_refused_by_name(monitor, batch, error, message):
    for method in (monitor.check, monitor.update):
        with pytest.raises(error, match=message):
            method(batch)


def schema_of(data, categorical=None):
    return read_reference("reference", data, categorical, "indicator", 2).schema


@pytest.mark.parametrize(
    "values",
    [pd.date_range("2020", periods=3), pd.to_timedelta([1, 2.5, 3], "s"), [Decimal("0.1"), Decimal(2), Decimal(3)]],
)
def test_times_and_decimals_may_be_classes(values):
    data = pd.DataFrame({"c": np.repeat(values, [4, 3, 2])})
    assert schema_of(data, "c").read("batch", data).ravel().tolist() == [0] * 4 + [1] * 3 + [2] * 2


def test_what_would_be_misread_is_refused():
    waits = pd.DataFrame({0: pd.to_timedelta(np.arange(9), "s")})
    assert schema_of(waits).read("batch", waits[0][:5]).shape == (5, 1)
    with pytest.raises(TypeError, match="holds numbers, where the reference had durations"):
        schema_of(waits).read("batch", waits.astype("int64"))
    with pytest.raises(ValueError, match=r"rows of shape \(3, 2\)"):
        schema_of(np.ones((9, 3, 2))).read("batch", np.ones((9, 2, 3)))
    with pytest.raises(ValueError, match="float64 cannot tell apart"):
        schema_of(2**60 + np.arange(9) % 3, 0)
    with pytest.raises(ValueError, match="float32 cannot tell apart"):
        jax.eval_shape(partial(schema_of(codes := 10**8 + np.arange(9) % 3, 0).read, "batch"), codes)


def test_no_two_classes_have_the_same_features():
    assert len(np.unique(_slots_of_classes(256), axis=0)) == 257


def test_bad_references_are_refused():
    with pytest.raises(ValueError, match="at least 50 rows"):
        kd.Monitor.fit(REFERENCE[:49], key=0)
    with pytest.raises(ValueError, match="run_length"):
        fit(run_length=0.05)
    with pytest.raises(ValueError, match="column 'age'"):
        fit(nan_policy="raise")
    with pytest.raises(ValueError, match="at least 5 periods"):
        fit(periods="site")


@pytest.mark.slow
def test_update_works_under_scan(on_arrays, rng):
    rows = rng.normal(size=(60, 2)).astype(np.float32) + np.outer(np.arange(60) > 9, [0, 4]).astype(np.float32)
    expected = on_arrays.update(rows)[1]
    final, alarms = jax.lax.scan(kd.Monitor.update, on_arrays, rows)
    np.testing.assert_allclose(alarms.statistics.ravel(), expected.statistics, atol=1e-3)
    assert final.update(rows[:0])[1].row == alarms.row[-1] == expected.row >= 0
    assert len(kd.plot.monitor(alarms).lines) == 3
    with pytest.raises(ValueError, match="row 0, column 1"):
        on_arrays.update([0, np.nan])


def test_update_works_under_vmap(on_arrays, rng):
    streams = (rng.normal(size=(2, 8, 2)) + np.reshape([0, 6], (2, 1, 1))).astype(np.float32)
    alarms = jax.vmap(on_arrays.update)(streams)[1]
    expected = [on_arrays.update(rows)[1].statistics for rows in streams]
    np.testing.assert_allclose(alarms.statistics, expected, rtol=1e-3, atol=1e-3)
    assert alarms.raised.tolist() == [False, True]


def test_a_saved_monitor_goes_on_where_it_was(monitor, tmp_path):
    monitor = monitor.update(LATER[:100])[0]
    monitor.save(tmp_path / "watch")
    assert [path.name for path in tmp_path.iterdir()] == ["watch"]
    for loaded in (kd.Monitor.load(tmp_path / "watch"), pickle.loads(pickle.dumps(monitor))):
        assert jax.tree.structure(loaded) == jax.tree.structure(monitor)
        assert loaded.update(LATER[100:])[1].to_dict() == monitor.update(LATER[100:])[1].to_dict()
    assert b"_drift" not in pickle.dumps(monitor)


def test_a_failed_save_leaves_the_old_file(monitor, tmp_path, monkeypatch):
    monitor.save(path := tmp_path / "watch.npz")
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        monitor.update(LATER)[0].save(path)
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [before]


def test_saving_into_a_missing_folder_names_that_folder(monitor, tmp_path):
    with pytest.raises(FileNotFoundError) as error:
        monitor.save(tmp_path / "absent" / "watch.npz")
    assert error.value.filename == str(tmp_path / "absent")


def test_other_files_are_refused(tmp_path):
    path, whole = tmp_path / "watch.npz", VERSION_1.read_bytes()
    for damaged in (b"", whole[:-100], whole[:2000] + bytes(50) + whole[2050:], pickle.dumps([1])):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated or damaged"):
            kd.Monitor.load(path)
    np.savez(path, x=[1])
    with pytest.raises(ValueError, match="holds no monitor"):
        kd.Monitor.load(path)
    with np.load(VERSION_1) as arrays:
        np.savez(path, **dict(arrays, version=3))
    with pytest.raises(ValueError, match="format version 3"):
        kd.Monitor.load(path)


def test_the_file_of_version_1_gives_the_values_that_it_gave():
    """It was fitted on REFERENCE in ten periods, and has seen 40 rows."""
    loaded, batch = kd.Monitor.load(VERSION_1), LATER.assign(dose=4 * LATER.dose)
    alarm, found = loaded.update(batch)[1], loaded.check(batch)
    assert (int(alarm.row), alarm.columns) == (50, ("dose",))
    np.testing.assert_allclose(
        np.asarray(alarm.statistics)[[0, 5, 299]], [1.6725, -0.0128, 55.5102], rtol=1e-3, atol=1e-3
    )
    np.testing.assert_allclose(found.effect, [0.0611, 0.8679, 0.5264, 0.0644], atol=1e-3)
    assert found.change == ("no clear change", "higher in batch", "no clear change", "no clear change")


def days(rng, n_days):
    return (rng.normal(size=(n_days, 200, 2)) + 0.3 * rng.normal(size=(n_days, 1, 2))).reshape(-1, 2)


@pytest.mark.slow
def test_periods_excuse_ordinary_days_and_no_others(rng):
    flagged = np.zeros(2)
    for _ in range(6):  # one reference may happen to have calm days
        with pytest.warns(kd.AssumptionWarning, match="periods="):
            blind = kd.Monitor.fit(reference := days(rng, 30), key=0, run_length=10)
        told = kd.Monitor.fit(reference, key=0, run_length=10, periods=np.arange(6000) // 200)
        for day in np.split(days(rng, 15), 15):
            flagged += [own.check(day).pvalue <= 0.05 for own in (blind, told)]
    assert flagged[0] > 60
    assert 1 <= flagged[1] <= stats.binom.ppf(0.999, 90, 0.07)
    assert told.check(rng.normal(size=(200, 2)) + np.array([0, 2])).change == ("no clear change", "higher in batch")


@pytest.mark.filterwarnings("ignore::kdepjax.AssumptionWarning")
def test_a_check_gives_the_answer_that_compare_gives(rng):
    def rows(counts, shift):
        n, kinds = sum(counts), rng.permutation(np.repeat(list("abc"), counts))
        return pd.DataFrame(
            {"kind": kinds, "size": rng.normal(size=n) + shift, "spread": rng.normal(size=n) * (1 + shift)}
        )

    reference, batch = rows([300, 294, 6], 0), rows([114, 156, 30], 1)
    checked = kd.Monitor.fit(reference, key=0, run_length=10).check(batch)
    compared = kd.compare(pd.concat([reference, batch], ignore_index=True), np.arange(900) >= 600, key=0)
    assert checked.classes == compared.classes == ("c", None, None)
    assert checked.change == ("more 'c' in batch", "higher in batch", "wider in batch")
    assert compared.change == ("more 'c' in True", "higher in True", "wider in True")
    np.testing.assert_allclose([checked.effect, checked.low], [compared.effect, compared.low], atol=2e-3)


def test_an_outage_of_all_columns_names_them_all(rng):
    _, alarm = kd.Monitor.fit(rng.normal(size=(1500, 8)), key=0).update(np.full((20, 8), np.nan))
    assert alarm.columns == alarm.gaps == tuple(range(8))
