"""Distances as a matrix or by name, against dense formulas: PERMANOVA's F and a Mantel test of dCov."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist, squareform

import kdepjax as kd

N = 36
COUNTS = np.random.default_rng(0).poisson(3, (N, 6))
Y = np.random.default_rng(1).normal(size=N) + COUNTS[:, 0] / 3
BRAY = squareform(pdist(COUNTS, "braycurtis"))


def centred(distances):
    centring = np.eye(len(distances)) - 1 / len(distances)
    return centring @ distances @ centring


def pseudo_f(distances, groups):
    """Anderson's, from the sums of squared distances in all and within groups."""
    each = [distances[np.ix_(groups == group, groups == group)] for group in np.unique(groups)]
    total, within = np.sum(distances**2) / len(distances), sum(np.sum(part**2) / len(part) for part in each)
    return (total - within) / (len(each) - 1) / (within / (len(distances) - len(each)))


@pytest.mark.parametrize("exponent", [0.5, 1, 2])
def test_a_matrix_and_a_name_give_the_dense_value(exponent):
    a, b = centred(BRAY**exponent), centred(squareform(pdist(Y[:, None])) ** exponent)
    for x, metric in ((BRAY, "precomputed"), (pd.DataFrame(BRAY), "precomputed"), (COUNTS, "braycurtis")):
        options = {"metric_x": metric, "exponent": exponent}
        np.testing.assert_allclose(kd.dcov2(x, Y, **options), np.mean(a * b), rtol=1e-4)
        np.testing.assert_allclose(
            kd.dcor2(x, Y, **options), np.sum(a * b) / np.sqrt(np.sum(a * a) * np.sum(b * b)), rtol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"strata": np.arange(N) % 3}, {"clusters": np.arange(N) // 2}])
def test_euclidean_matrices_give_the_plain_test(design):
    y = Y[np.arange(N) // 2 * 2]
    matrices = [squareform(pdist(values.reshape(N, -1))) for values in (COUNTS, y)]
    expected = kd.dcov_test(COUNTS, y, key=0, **design)
    found = kd.dcov_test(*matrices, metric_x="precomputed", metric_y="precomputed", key=0, **design)
    np.testing.assert_allclose(list(found), list(expected), rtol=1e-3)


@pytest.mark.slow
def test_squared_distances_against_two_groups_are_permanova():
    distances, groups = BRAY[:11, :11], np.arange(11) < 4
    each = [pseudo_f(distances, np.isin(range(11), rows)) for rows in itertools.combinations(range(11), 4)]
    exact = np.mean(np.array(each) >= pseudo_f(distances, groups) - 1e-9)
    result = kd.dcov_test(distances, kd.labels(groups), metric_x="precomputed", exponent=2, key=0, n_resamples=20_000)
    assert abs(result.pvalue - exact) < 0.015  # four standard errors


def test_gaps_and_masks_leave_out_rows_of_the_matrix():
    y, x, kept = (
        np.where(np.arange(N) == 3, np.nan, Y),
        np.where(np.arange(N)[:, None] == 3, np.nan, COUNTS),
        np.arange(N) != 3,
    )
    expected = kd.dcor2(COUNTS[kept], Y[kept], metric_x="braycurtis")
    found = [
        kd.dcor2(BRAY, y, metric_x="precomputed", nan_policy="omit"),
        kd.dcor2(x, Y, metric_x="braycurtis", nan_policy="omit"),
        kd.dcor2(x, Y, metric_x="braycurtis", mask=kept),
    ]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
def test_a_traced_matrix_has_a_gradient_and_is_checked():
    value = jax.jit(jax.value_and_grad(lambda matrix: kd.dcov2(matrix, Y, metric_x="precomputed")))
    slopes, off_diagonal = centred(squareform(pdist(Y[:, None]))) / N**2, ~np.eye(N, dtype=bool)
    np.testing.assert_allclose(value(BRAY)[1][off_diagonal], slopes[off_diagonal], atol=1e-6)
    assert np.isnan(value(1 - BRAY)[0])


def cosine(a, b):
    return 1 - jnp.sum(a * b) / jnp.sqrt(jnp.sum(a * a) * jnp.sum(b * b))


@pytest.mark.parametrize("metric", ["cosine", cosine])
@pytest.mark.parametrize("rows", [[7], [7, 8]])
def test_a_row_with_no_distance_is_named(metric, rows):
    with pytest.raises(ValueError, match="no finite distance from row 7,"):
        kd.dcov_test(COUNTS * ~np.isin(range(N), rows)[:, None], Y, metric_x=metric, key=0)


def test_empty_sites_are_alike_under_bray_curtis():
    counts = COUNTS * (np.arange(N) > 1)[:, None]
    matrix = np.nan_to_num(squareform(pdist(counts, "braycurtis")))
    assert kd.dcor2(counts, Y, metric_x="braycurtis") == pytest.approx(kd.dcor2(matrix, Y, metric_x="precomputed"))


@pytest.mark.parametrize(
    ("matrix", "text"),
    [
        (COUNTS, "n × n"),
        (pdist(COUNTS), "squareform"),
        (1 - BRAY, "diagonal"),
        (np.triu(BRAY), "symmetric"),
        (np.where(BRAY > 0.5, -1, BRAY), "negative"),
        (np.where(BRAY > 0.5, np.nan, BRAY), "complete"),
        (pd.DataFrame(BRAY, index=range(N - 1, -1, -1)), "another order"),
    ],
)
def test_what_is_no_distance_matrix_is_refused(matrix, text):
    with pytest.raises(ValueError, match=text):
        kd.dcor2(matrix, pd.Series(Y), metric_x="precomputed")


def test_distances_are_no_kernel():
    with pytest.raises(ValueError, match='metric_x="precomputed"'):
        kd.kernels.Precomputed(BRAY)


@pytest.mark.slow
def test_a_named_metric_takes_a_rank_and_has_its_rows_checked(rng):
    options = {"metric_x": "euclidean", "key": 0}
    assert kd.dcov_test(COUNTS, COUNTS[:, 0] + Y, rank=20, **options).pvalue < 0.01
    with pytest.warns(kd.AssumptionWarning, match="autocorrelation"):
        kd.dcov_test(*rng.normal(size=(2, 120)).cumsum(axis=1), **options)
