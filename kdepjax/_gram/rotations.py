"""The statistics of all n rotations of y's rows, for the price of one FFT per diagonal."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kdepjax._gram.centred import Centred, varying_part_of_whole
from kdepjax._numerics.batching import sum_over
from kdepjax._numerics.diagonals import Diagonals, sum_over_diagonals

KernelPairs = Sequence[tuple[int, int]]


def varying_parts_of_rotations(xs: Sequence[Centred], ys: Sequence[Centred], chosen: KernelPairs) -> Array:
    """`varying_part(xs[p], ys[q])` with y's rows rotated by s, for each chosen (p, q) and each s: shape (pairs, n).

    Rotating the rows rotates every wrapped diagonal, so the n statistics are a sum of circular cross-correlations.
    """
    n = xs[0].rows.n
    if all(side.features for side in (*xs, *ys)):
        return jnp.stack([_of_features(xs[p], ys[q]) for p, q in chosen])

    def cross_spectra(x_series: list[Array], y_series: list[Array]) -> Array:
        x_spectra = [jnp.conj(jnp.fft.rfft(series.reshape(-1, n))) for series in x_series]
        y_spectra = [jnp.fft.rfft(series.reshape(-1, n)) for series in y_series]
        return jnp.stack([jnp.sum(x_spectra[p] * y_spectra[q], axis=0) for p, q in chosen])

    def of_diagonals(pairs: Diagonals) -> Array:
        return cross_spectra([pairs.counted_once(x.entries(pairs)) for x in xs], [y.entries(pairs) for y in ys])

    spectra = 2 * sum_over_diagonals(of_diagonals, n, max(len(xs), len(ys)))
    if xs[0].estimator == "biased":
        spectra += cross_spectra([x.spike_weight * x.spikes for x in xs], [y.spikes for y in ys])
    return jnp.fft.irfft(spectra, n)


def _of_features(a: Centred, b: Centred) -> Array:
    """By one cross-correlation for each pair of features."""
    assert a.features and b.features
    n = a.rows.n
    of_x, of_y = jnp.conj(jnp.fft.rfft(a.features.stored().T)), jnp.fft.rfft(b.features.stored().T)
    whole = sum_over(lambda at: jnp.sum(jnp.fft.irfft(of_x[at] * of_y, n) ** 2, axis=0), len(of_x))
    of_spikes = jnp.fft.irfft(jnp.conj(jnp.fft.rfft(a.spikes)) * jnp.fft.rfft(b.spikes), n)
    return varying_part_of_whole(a, b, whole, of_spikes)
