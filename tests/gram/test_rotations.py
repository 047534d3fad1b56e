import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdepjax._gram.centred import centre, to_statistic
from kdepjax._gram.matrix import Gram
from kdepjax._gram.rotations import varying_parts_of_rotations
from kdepjax._inputs.sample import Sample
from kdepjax._nulls.ranking import rank_observed
from kdepjax.kernels import Distance, Gaussian
from tests import dense
from tests.dense import near


def rotations(x, y, estimator):
    a = centre(Gram.of(Gaussian(3.0), Sample.of(x)), estimator)
    b = centre(Gram.of(Distance(), Sample.of(y)), estimator)
    return to_statistic(a, b, varying_parts_of_rotations([a], [b], [(0, 0)])[0])


@pytest.mark.parametrize(
    ("n", "width", "estimator"),
    [(2, 1, "biased"), (4, 1, "unbiased"), (11, 2, "biased"), (12, 20, "unbiased"), (1301, 2, "biased")],
)
def test_each_rotation_matches_the_dense_formula(n, width, estimator, rng, float64):
    x, y = rng.normal(size=(2, n, width))
    values = jax.jit(rotations, static_argnums=2)(x, y, estimator)
    k, m = dense.gaussian(x, bandwidth=3), -dense.distances(y) / 2
    for shift in range(0, n, 1 + n // 15):
        assert values[shift] == near(dense.hsic(k, np.roll(m, -shift, (0, 1)), estimator), rel=1e-9)


@pytest.mark.parametrize(("n", "n_sets"), [(6, 1), (5, 2), (4, 3)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_level_is_exact_by_enumeration(n, n_sets, tied, rng):
    """Under the null every arrangement of y is equally likely, as is each further shuffle: count them all."""
    x, y = np.arange(n) % 2.0 if tied else rng.normal(size=n), np.arange(n) // 2.0 if tied else rng.normal(size=n)
    orders = np.array(list(itertools.permutations(range(n))))
    sets = jax.jit(jax.vmap(lambda y: rotations(jnp.asarray(x), y, "biased")))(y[orders])
    outcomes = np.array(list(itertools.product(range(len(orders)), repeat=n_sets)))
    pvalues = jax.jit(jax.vmap(lambda values: rank_observed(values).pvalue))(sets[outcomes].reshape(-1, n * n_sets))
    ranks = np.rint(np.asarray(pvalues) * n * n_sets)
    excess = [np.mean(ranks <= rank) - rank / (n * n_sets) for rank in range(1, n * n_sets + 1)]
    assert max(excess) < 1e-12
    if n_sets == 1 and not tied:
        assert min(excess) > -1e-12
