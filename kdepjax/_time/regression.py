"""Least squares of series on functions of time."""

from typing import Any

import numpy as np

from kdepjax._numerics.host import library_of

_RIDGE = 1e-4  # two seasons may share harmonics. Further rounds take back what it shrinks
_ROUNDS, _ROUNDS_WITH_GAPS = 2, 16


def product(a: Any, b: Any) -> Any:
    """The matrix product, at full precision on any device."""
    return a @ b if library_of(a, b) is np else library_of(a, b).matmul(a, b, precision="highest")


def standard(columns: Any) -> Any:
    """With mean 0, and variance 1 or 0."""
    xp, centred = library_of(columns), columns - columns[:, :1]
    centred = centred / xp.maximum(xp.abs(centred).max(axis=1, keepdims=True), 1e-30)
    centred = centred - centred.mean(axis=1, keepdims=True)
    return centred / xp.maximum(centred.std(axis=1, keepdims=True), 1e-15)


def tamed(columns: Any, share: float = 0.02) -> Any:
    """With wild values pulled in, so that one does not become a season. At most a `share` at each end is wild."""
    xp, tail = library_of(columns), int(share * columns.shape[1]) + 1
    ordered = xp.sort(columns, axis=1)
    low, high = ordered[:, tail, None], ordered[:, -1 - tail, None]
    return xp.clip(columns, low - (high - low) / 2, high + (high - low) / 2)


def polynomials(steps: np.ndarray, degree: int) -> np.ndarray:
    """Shape (1 + degree, n): uncorrelated, each with a mean square of 1, and the constant first."""
    times = 2 * (steps - steps.min()) / max(np.ptp(steps), 1) - 1
    return np.linalg.qr(np.polynomial.legendre.legvander(times, degree))[0].T * len(steps) ** 0.5


class Regression:
    """On some blocks of regressors, each of shape (p, n) and of about unit size. `present` marks the values to fit."""

    def __init__(self, blocks: list[Any], present: np.ndarray | None = None) -> None:
        xp, self.present = library_of(*blocks), present
        self.design, self.ends = xp.vstack(blocks), np.cumsum([len(block) for block in blocks])
        gram = product(self.design, self.design.T) / self.design.shape[1]
        self.inverse = xp.linalg.inv(gram + _RIDGE * xp.eye(len(gram), dtype=gram.dtype))
        # For each block, the degrees of freedom that it takes.
        self.degrees = [part.sum() for part in xp.split(xp.sum(gram * self.inverse, axis=1), self.ends[:-1])]

    def slopes(self, columns: Any) -> list[Any]:
        """For each block, of shape (k, p)."""
        xp, errors, slopes = library_of(columns, self.design), columns, 0
        for _ in range(_ROUNDS if self.present is None else _ROUNDS_WITH_GAPS):
            errors = errors if self.present is None else errors * self.present
            step = product(product(errors, self.design.T), self.inverse) / columns.shape[1]
            slopes, errors = slopes + step, errors - product(step, self.design)
        return xp.split(slopes, self.ends[:-1], axis=1)

    def parts(self, columns: Any) -> list[Any]:
        """What each block adds to the fit: each of shape (k, n)."""
        return list(map(product, self.slopes(columns), library_of(self.design).split(self.design, self.ends[:-1])))
