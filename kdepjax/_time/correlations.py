"""How much a series resembles its own past."""

import math
from typing import Any

import numpy as np

from kdepjax._numerics.host import library_of
from kdepjax._time.tuning import TUNED

_N_LAGS = 10


def neighbour_correlations(series: Any) -> Any:
    """From one row to the next. They come from the steps, since the usual estimate stays 3/n short on a line."""
    xp = library_of(series)
    variances, steps = series.var(axis=1), xp.mean(xp.diff(series, axis=1) ** 2, axis=1)
    return xp.where(variances > 1e-6, 1 - steps / xp.maximum(2 * variances, 1e-6), 0)


def autocorrelations(centred: Any, n_lags: int) -> Any:
    """At the lags from 1 on: shape (k, n_lags)."""
    xp, length = library_of(centred), 1 << (centred.shape[1] + n_lags).bit_length()
    spectra = xp.fft.rfft(centred, length)
    covariances = xp.fft.irfft(spectra * xp.conj(spectra), length)[:, : n_lags + 1]
    return covariances[:, 1:] / xp.maximum(covariances[:, :1], 1e-12)


def have_memory(columns: np.ndarray, only_positive: bool = False) -> np.ndarray:
    """For each column, whether its level or its spread is autocorrelated, at the first lag or over the first few.

    With `only_positive` it is the level alone, and neighbours must agree.
    """
    (k, n), middle = columns.shape, np.median(columns, axis=1, keepdims=True)
    sizes = np.abs(columns - middle)
    bounded = (columns - middle) / (sizes + 2 * np.quantile(sizes, 0.75, axis=1, keepdims=True) + 1e-300)
    both = np.vstack([bounded, np.abs(bounded) * (not only_positive)])
    scores = autocorrelations(both - both.mean(axis=1, keepdims=True), _N_LAGS) * math.sqrt(n)
    sums = np.cumsum(scores, axis=1) / np.sqrt(np.arange(1, _N_LAGS + 1))
    largest = np.maximum(-sums[:, 0] * (not only_positive), sums.max(axis=1)).reshape(2, k).max(axis=0)
    return largest > math.sqrt(TUNED.memory_score**2 + 2 * math.log(max(k / 2, 1)))
