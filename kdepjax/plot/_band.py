"""How far noise alone moves a witness function."""

from typing import Any

import numpy as np

from kdepjax._display import USUAL_LEVEL
from kdepjax._inputs.options import generator_of
from kdepjax._inputs.sample import Sample
from kdepjax._measures.embeddings import HSICWitness
from kdepjax._numerics.host import to_host
from kdepjax._runtime import core
from kdepjax.kernels._nystrom import gram_between
from kdepjax.operators import RKHSFunction

_N_RESAMPLES = 399
_MOST_ROWS = 1000  # of each sample. More are stood for by these, with the noise scaled down
_LEAST_WIDTH = 0.3  # of the band, over its widest. Far from the data, a few rows would otherwise set it everywhere

_gram_between = core(gram_between)


def noise_band(function: Any, grids: list[Sample], key: Any) -> np.ndarray:
    """Half the width of a band that holds the whole witness of 95% of permutations, at the points of a grid.

    An HSIC witness has a grid for x and one for y, and its band has shape (y's points, x's points).
    """
    rng = generator_of(key, "a noise band")
    draws = np.array(
        _of_pairs(function, grids, rng) if isinstance(function, HSICWitness) else _of_samples(function, grids[0], rng)
    )
    widths = draws.std(axis=0)
    widths = np.maximum(widths, max(_LEAST_WIDTH * widths.max(), 1e-30))
    largest = np.sort(np.abs(draws / widths).reshape(len(draws), -1).max(axis=1))
    return widths * largest[-round(USUAL_LEVEL * (_N_RESAMPLES + 1))]


def _of_samples(function: RKHSFunction, grid: Sample, rng: np.random.Generator) -> list[np.ndarray]:
    weights = np.asarray(function.weights, float)
    each = [np.flatnonzero(weights > 0), np.flatnonzero(weights < 0)]
    if (
        function._projected_from
        or any(not len(rows) or np.ptp(weights[rows]) for rows in each)
        or abs(weights.sum()) > 1e-3 * abs(weights).sum()
    ):
        raise ValueError(
            "a band permutes the rows of a witness, so it needs one from mmd_witness or hsic_witness, without rank="
        )
    each = [rng.permutation(rows)[:_MOST_ROWS] for rows in each]
    contrast = np.concatenate([np.full(len(rows), sign / len(rows)) for rows, sign in zip(each, (1, -1), strict=True)])
    contrast *= np.linalg.norm(weights) / np.linalg.norm(contrast)
    values = _kernel_values(function, grid, np.concatenate(each))
    return [values @ rng.permutation(contrast) for _ in range(_N_RESAMPLES)]


def _of_pairs(function: HSICWitness, grids: list[Sample], rng: np.random.Generator) -> list[np.ndarray]:
    n = len(function._mean_x._sample)
    rows = rng.permutation(n)[:_MOST_ROWS]
    of_x, of_y = (
        _kernel_values(mean, grid, rows) for mean, grid in zip((function._mean_x, function._mean_y), grids, strict=True)
    )
    of_x = (of_x - of_x.mean(axis=1, keepdims=True)) / (n * len(rows)) ** 0.5
    return [rng.permutation(of_y, axis=1) @ of_x.T for _ in range(_N_RESAMPLES)]


def _kernel_values(function: RKHSFunction, grid: Sample, rows: np.ndarray) -> np.ndarray:
    return np.asarray(_gram_between(function.kernel, grid, to_host(function._sample)[rows]))
