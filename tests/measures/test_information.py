import math

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import digamma
from sklearn.metrics import mutual_info_score

import kdepjax as kd
from tests.dense import near

N = 4000
NOISE = 4 / math.sqrt(N)  # these estimates have a standard error of about 1/√n
NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2


def test_gaussian_values_match_their_closed_forms(rng):
    x, e, z = rng.normal(size=(3, N))
    assert kd.mutual_information(x, x + e) == near(math.log(2) / 2, abs=NOISE)
    assert kd.mutual_information(x + z, e + z, z) == near(0, abs=NOISE)
    assert kd.mutual_information(x, e, x + e + z) == near(-math.log(0.75) / 2, abs=NOISE)
    assert kd.entropy(np.c_[x, 3 * e], base=2) == near((2 * NORMAL_ENTROPY + math.log(3)) / math.log(2), abs=2 * NOISE)
    assert kd.kl_divergence(x, 2 * e[:3000]) == near(math.log(2) - 3 / 8, abs=NOISE)


def test_neighbour_counts_match_a_dense_search(rng, float64):
    x, y, z = rng.normal(size=(3, 80, 2))
    dx, dy, dz = (np.abs((v / v.std(0))[:, None] - v / v.std(0)).max(2) for v in (x, x + y, z))
    radius = np.sort(np.maximum.reduce([dx, dy, dz]))[:, 4, None]
    xz, yz, only_z = (digamma(np.sum(d < radius, 1)) for d in (np.maximum(dx, dz), np.maximum(dy, dz), dz))
    assert kd.mutual_information(x, x + y, z, neighbors=4) == near(digamma(4) - np.mean(xz + yz - only_z), rel=1e-10)


def test_ties_do_not_inflate_the_neighbour_estimates(rng):
    (a, b), (x, e) = rng.integers(2, size=(2, N)), rng.normal(size=(2, N))
    for first, second, nats in (
        (a, b, 0),
        (a, a, math.log(2)),
        (x.round(1), e.round(1), 0),
        (x * (x > 1.6), e * (e > 1.6), 0),
        (x.round(1), (x + e).round(1), math.log(2) / 2),
        (kd.labels(a), x + 20 * a, math.log(2)),
    ):
        assert kd.mutual_information(first, second) == near(nats, abs=NOISE)
    for data, nats in ((5 * a, math.log(2)), (x.round(2), NORMAL_ENTROPY), (np.c_[x, a], NORMAL_ENTROPY + math.log(2))):
        assert kd.entropy(data) == near(nats, abs=NOISE)
    assert kd.kl_divergence(a, a | b) == near(stats.entropy([1, 1], [1, 3]), abs=NOISE)


@given(st.integers(0, 2**31), st.integers(2, 6))
@pytest.mark.slow
def test_binned_information_is_a_sum_of_entropies(seed, bins):
    x, y, z = np.random.default_rng(seed).normal(size=(3, 60)).cumsum(0).round(1)

    def h(*columns):
        return kd.entropy(np.column_stack(columns), method="binned", bins=bins)

    options = {"method": "binned", "bins": bins}
    assert kd.mutual_information(x, y, **options) == near(h(x) + h(y) - h(x, y), abs=1e-5)
    assert kd.mutual_information(x, y, z, **options) == near(h(x, z) + h(y, z) - h(x, y, z) - h(z), abs=1e-5)


def test_labels_get_the_plug_in_values(rng):
    x, y = rng.choice(list("abc"), (2, 50))
    counts = [np.unique(v, return_counts=True)[1] for v in (x, y)]
    assert kd.mutual_information(x, y) == near(mutual_info_score(x, y), rel=1e-4)
    assert kd.kl_divergence(x, y, base=2) == near(stats.entropy(*counts, base=2), rel=1e-4)


def test_a_label_that_y_never_shows_gives_an_infinite_divergence(rng):
    x, y = (pd.DataFrame({"word": list(words) * 10, "number": rng.normal(size=20)}) for words in ("ab", "aa"))
    assert kd.kl_divergence(x, y) == kd.kl_divergence(x.word, y.word) == np.inf
    assert np.isfinite(kd.kl_divergence(y, x))


def test_a_constant_z_changes_nothing(rng):
    x, y = rng.normal(size=(2, 100))
    for method in ("knn", "binned"):
        expected = kd.mutual_information(x, x + y, method=method)
        assert kd.mutual_information(x, x + y, np.ones(100), method=method) == near(expected, rel=1e-5)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="bins= needs"):
        kd.entropy(range(9), bins=3)
    with pytest.raises(ValueError, match="base must be above 1"):
        kd.entropy(range(9), base=1)
    with pytest.raises(ValueError, match="at least 10 rows"):
        kd.entropy(range(9), neighbors=9)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(kd.entropy)(np.arange(9.0))


def test_copies_outliers_and_small_classes_do_not_mislead(rng):
    x, e = rng.normal(size=(2, N))
    for rows in (np.tile(np.arange(N // 4), 4), rng.integers(N, size=N)):
        assert kd.mutual_information(x[rows], e[rows]) == near(0, abs=2 * NOISE)
    assert kd.mutual_information(np.append(1e12, x[1:]), x + e) == near(math.log(2) / 2, abs=NOISE)
    subjects = np.arange(N) // 3
    with pytest.warns(kd.AssumptionWarning, match="classes of 6 or fewer"):
        assert kd.mutual_information(kd.labels(subjects), subjects + e / 100) == near(math.log(N / 3), rel=0.1)
    for rounded in (np.append(0.123, x[1:].round(1)), np.float32(x.round(2) + 1000), x.astype(np.float16)):
        assert kd.entropy(rounded) == near(NORMAL_ENTROPY, abs=NOISE)
