"""Test problems: functions `(key, n, ...) -> arrays` that work under `jit` and `vmap`. Sizes are static."""

from kdepjax.datasets._conditional import conditional, random_dag
from kdepjax.datasets._independence import ar_pair, radial_regression, rotated_sources, sinusoid
from kdepjax.datasets._two_samples import am_signals, blobs, mixture

__all__ = [
    "am_signals",
    "ar_pair",
    "blobs",
    "conditional",
    "mixture",
    "radial_regression",
    "random_dag",
    "rotated_sources",
    "sinusoid",
]
