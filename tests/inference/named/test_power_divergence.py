import jax
import numpy as np
import pytest
from scipy import stats

import kdepjax as kd
from tests import dense
from tests.dense import near

TABLE = 100 + np.array([[15, 9, 7], [11, 39, 7], [8, 10, 55]])


def rows_of(table):
    return [kd.labels(np.repeat(axis.ravel(), table.ravel())) for axis in np.indices(table.shape)]


@pytest.mark.parametrize("power", [-2, -1, -0.5, 0, 1e-6, 2 / 3, 1, 2])
@pytest.mark.parametrize("table", [TABLE, np.stack([TABLE, TABLE.T + 3])])
def test_tables_match_scipy(table, power):
    expected = stats.chi2_contingency(table, correction=False, lambda_=power)
    result = kd.power_divergence_test(*rows_of(table), lambda_=power)
    assert result.statistic == near(expected.statistic, rel=1e-4)
    assert result.pvalue == near(expected.pvalue, rel=1e-3)
    assert f"on {' × '.join(map(str, table.shape))} cells" in result.method


def test_empty_cells_count_and_empty_bins_do_not():
    table = np.array([[20, 0], [10, 30]])
    x, y = (labels.codes for labels in rows_of(table))
    result = kd.power_divergence_test(x, y, bins=[[-5, 1, 7], [1]])  # a value on a cut goes up
    assert result.pvalue == near(stats.chi2_contingency(table, correction=False).pvalue, rel=1e-3)
    with pytest.raises(ValueError, match="empty cell"):
        kd.power_divergence_test(x, y, lambda_=-1)


def test_float32_resolves_many_rows():
    table = np.array([[50_100, 49_900], [49_950, 50_050]])
    expected = stats.chi2_contingency(table, correction=False).statistic
    assert kd.power_divergence_test(*rows_of(table)).statistic == near(expected, rel=1e-3)


@pytest.mark.parametrize(("n", "bins"), [(46, 2), (125, 5), (1000, 14)])
def test_the_default_keeps_five_rows_per_cell(n, bins, rng):
    x, y = rng.normal(size=(2, n))
    table = stats.contingency.crosstab(*(((stats.rankdata(v) - 0.5) * bins // n) for v in (x, y))).count
    expected = stats.chi2_contingency(table, correction=False)
    assert expected.expected_freq.min() >= 5
    assert kd.power_divergence_test(x, y).pvalue == near(expected.pvalue, rel=1e-3)


@pytest.mark.slow
def test_sparse_cells_warn_and_permutations_stay_exact(rng):
    x, y = rng.normal(size=(2, 800, 40, 30))  # 2⁶⁰ cells
    with pytest.warns(UserWarning, match="too sparse"):
        kd.power_divergence_test(x[0], y[0])

    def pvalue(key, x, y):
        return kd.power_divergence_test(x[:, :2], y[:, 0], y[:, 1], key=key, null="permutation", n_resamples=99).pvalue

    dense.assert_level(jax.vmap(pvalue)(jax.random.split(jax.random.key(0), 800), x, y))


@pytest.mark.parametrize("bins", [1, [0.5, 1.5], [[1, 0], [1]], [[0]], "auto"])
def test_bad_bins_are_refused(bins):
    with pytest.raises((ValueError, TypeError), match="bins"):
        kd.power_divergence_test(range(40), range(40), bins=bins)


@pytest.mark.slow
@pytest.mark.long
def test_many_small_biases_do_not_add_up(rng):
    x, y = rng.normal(size=(2, 800, 5000))
    dense.assert_level(jax.vmap(lambda x, y: kd.power_divergence_test(x, y, lambda_=-0.5).pvalue)(x, y))
    with pytest.warns(UserWarning, match="too sparse"):
        kd.power_divergence_test(x[0], y[0], lambda_=-0.5, bins=30)


def test_dates_are_cut_at_dates():
    days = np.datetime64("2020-01-01") + np.arange(40)
    assert kd.power_divergence_test(days, range(40), bins=[[days[20]], [20]]).statistic == near(40, rel=1e-5)
