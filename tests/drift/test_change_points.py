"""Change points on series whose changes are known."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import kdepjax as kd
from kdepjax._drift.segments import likeliest_cut


def autoregressive(rng, n=600):
    return signal.lfilter([1], [1, -0.7], rng.normal(size=(n + 50, 3)), axis=0)[50:]


@pytest.mark.parametrize(
    ("change", "columns"),
    [
        (lambda x: x + np.array([0, 3, 0]), (1,)),
        (lambda x: x * np.array([1, 1, 6]), (2,)),
        (lambda x: np.c_[x[:, 0], 0.98 * x[:, 0] + 0.2 * x[:, 1], x[:, 2]], (0, 1)),
        (lambda x: x * np.array([np.nan, 1, 1]), (0,)),
    ],
)
@pytest.mark.slow
def test_a_changed_middle_is_found_and_named(change, columns, rng):
    x = rng.normal(size=(600, 3))
    x[200:400] = change(x[200:400])
    found = kd.change_points(x, key=0, alpha=0.01, nan_policy="indicator")
    np.testing.assert_allclose(found.locations, [200, 400], atol=8)
    assert found.columns == (columns, columns)
    assert found.pvalue < 0.01


@pytest.mark.slow
def test_labels_gaps_and_the_result(rng):
    data = pd.DataFrame({"size": rng.normal(size=200), "kind": [*rng.choice(["a", "b"], 120), *["c"] * 80]})
    data.loc[10:29, "size"] = np.nan
    found = kd.change_points(data, key=0, nan_policy="omit")
    assert found.to_frame().values.tolist() == [[120, "kind"]]
    assert json.loads(json.dumps(found.to_dict()))["columns"] == [["kind"]]
    assert [line.get_xdata()[0] for line in kd.plot.change_points(found, data).lines[2:]] == [119.5]
    assert kd.change_points(data, key=0, nan_policy="omit", min_size=90, series=True).locations.tolist() == [110]
    with pytest.raises(ValueError, match="200 rows"):
        kd.plot.change_points(found, data[1:])


@pytest.mark.slow
def test_a_brief_burst_in_a_long_series_is_placed_to_the_row(rng):
    x = rng.normal(size=(140_000, 3))
    x[70_001:70_302] += 4
    assert kd.change_points(x, key=0).locations.tolist() == [70_001, 70_302]


def test_a_cut_does_not_stay_at_a_wrong_guess(rng):
    values = rng.normal(size=(300, 100)).astype(np.float32)
    values[100:, :10] += 1.5
    assert [likeliest_cut(values, guess, 5, 295) for guess in (70, 130)] == [100, 100]


@pytest.mark.slow
def test_memory_is_warned_of_and_allowed_for(rng):
    x = autoregressive(rng)
    with pytest.warns(kd.AssumptionWarning, match="series=True"):
        kd.change_points(x, key=0)
    x[300:, 0] += 5
    np.testing.assert_allclose(kd.change_points(x, key=0, series=True).locations, [300], atol=5)


@pytest.mark.parametrize(("length", "count"), [(25, 4), (100, 10)])
@pytest.mark.slow
def test_many_steps_do_not_pass_for_memory(length, count, rng):
    x = np.repeat(np.arange(count) % 2 * 5, length) + rng.normal(size=length * count)
    np.testing.assert_allclose(kd.change_points(x, key=0, series=True).locations, range(length, len(x), length), atol=2)


@pytest.mark.slow
def test_a_column_of_dates_is_warned_of(rng):
    with pytest.warns(kd.AssumptionWarning, match="'day' of x holds dates"):
        kd.change_points({"day": pd.date_range("2020", periods=100), "v": rng.normal(size=100)}, key=0, series=True)
