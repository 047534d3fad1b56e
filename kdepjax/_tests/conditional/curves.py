"""The smooth functions of z that the regressions choose from."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kdepjax._numerics import loops
from kdepjax._numerics.arithmetic import einsum, positive_or_one
from kdepjax._numerics.batching import map_axis
from kdepjax._numerics.distances import Points
from kdepjax._numerics.linalg import quick_whitener
from kdepjax._numerics.orders import some_rows
from kdepjax._numerics.pairs import Tile
from kdepjax._tests.conditional.ridge import MANY_ROWS, Groups
from kdepjax._tests.conditional.tuning import TUNED

_MOST_COLUMNS = 12  # beyond them z gets the lowest band only, and no products
_MOST_CUBED_COLUMNS = 6  # and beyond these no products of three


def smooth_features(scores: Array, linear: Array, key: Array) -> tuple[Array, Groups]:
    """Curves in each column of z, products of columns, `linear`, and kernel features; built a few rows at a time."""
    is_narrow = len(scores) <= _MOST_COLUMNS
    bands, (first, second) = TUNED.bands if is_narrow else TUNED.bands[:1], np.triu_indices(len(scores) * is_narrow, 1)
    varies, (joint, n_landmarks) = jnp.any(scores != 0, axis=1), _joint_features(scores, key)
    groups = [("line", 1), *zip(("slow", "fast", "fast"), bands, strict=False)] * len(scores)
    groups += [("products", len(first)), ("line", len(linear)), *[("joint", n_landmarks)] * len(TUNED.joint_bandwidths)]

    cubed = range(len(scores) * (len(scores) <= _MOST_CUBED_COLUMNS))
    triples, bent = list(itertools.combinations(cubed, 3)), [(a, a, b) for a, b in itertools.permutations(cubed, 2)]
    cubes = np.array(triples + bent, int).reshape(-1, 3).T
    groups += [("products", len(triples)), ("bent products", len(bent))]

    def of_rows(scores: Array, linear: Array) -> Array:
        squares = scores[first] * scores[second]
        return jnp.vstack([curves(scores, varies, sum(bands)), squares, linear, *joint(scores), scores[cubes].prod(0)])

    return map_axis(of_rows, [scores, linear], axis=1, item_size=sum(size for _, size in groups)), groups


def curves(scores: Array, varies: Array, count: int) -> Array:
    """For each column a line and `count` cosines, all 0 unless it varies."""
    first = jnp.cos((jnp.clip(scores, -4, 4) + 4) * (math.pi / 8))

    def chebyshev(last_two: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        before, current = last_two
        return (current, 2 * first * current - before), current  # far cheaper than a cosine each

    curves = jnp.concatenate([scores[None], loops.scan(chebyshev, (jnp.ones_like(first), first), length=count)[1]])
    return jnp.where(varies[:, None, None], curves.swapaxes(0, 1), 0).reshape(-1, scores.shape[1])


def _joint_features(scores: Array, key: Array) -> tuple[Callable[[Array], Array], int]:
    """Nyström features of Gaussian kernels on all of z. More rows resolve more, so they get more landmarks."""
    d, n = scores.shape
    landmarks = scores[
        :, some_rows(key, n, int(np.clip(min(n / 50, 12 * d * d), np.clip(4.4 * math.sqrt(n), 16, 44), 96)))
    ]
    count, squared_widths = landmarks.shape[1], jnp.asarray(TUNED.joint_bandwidths, scores.dtype)[:, None, None] ** 2
    rates = -0.5 / (squared_widths * positive_or_one(jnp.mean(scores**2) * len(scores)))

    def grams(rows: Array) -> Array:
        points = Points(jnp.hstack([landmarks, rows]).T, np.inf)
        return jnp.exp(rates * Tile(slice(count), slice(count, None)).squared_distances(points))

    among = grams(landmarks)
    whiteners = jax.lax.map(partial(quick_whitener, ridge=1e-3, in_blocks=n > MANY_ROWS), among)
    return lambda rows: einsum("kab,kbn->kan", whiteners, grams(rows) - among[:, :, :1]), count
