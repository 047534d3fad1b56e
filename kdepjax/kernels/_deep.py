"""A kernel on learned features."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from kdepjax._inputs.sample import Sample
from kdepjax._numerics.arithmetic import nan_unless
from kdepjax._numerics.pairs import Entries
from kdepjax.kernels._base import BlockKernel, Kernel, fit_kernel


class Deep(BlockKernel):
    """k(a, b) = base(φ(a), φ(b)), with φ = apply(params, ·). The network runs on the whole sample, never per pair.

    Args:
        apply: maps `params` and rows of shape (n, ...) to features of shape (n, ...).
        params: any pytree of arrays.
        base: the kernel on the features. Its unset bandwidths are fitted to them.

    Example:
        >>> import jax.numpy as jnp, kdepjax as kd
        >>> kernel = kd.kernels.Deep(lambda w, rows: rows @ w, jnp.ones((2, 1)), kd.kernels.Linear())
        >>> print(kernel([[1.0, 2.0]]))
        [[9.]]
    """

    def __init__(self, apply: Callable[[Any, Array], Array], params: Any, base: Kernel) -> None:
        if not callable(apply):
            raise TypeError(f"apply must be a function of (params, rows), got {apply!r}")
        if not isinstance(base, Kernel):
            raise TypeError(f"base must be a kernel such as Gaussian(), got {base!r}")
        self.apply = apply
        self.params = params
        self.base = base

    def _gets_rounded_rows(self) -> bool:
        return True

    def _features(self, sample: Sample) -> Sample:
        features = jnp.asarray(self.apply(self.params, sample.for_user())).astype(sample.dtype)
        if features.shape[:1] != (len(sample),):
            raise ValueError(f"apply must return one row for each of the {len(sample)} given, got {features.shape}")
        return Sample.of(nan_unless(jnp.all(jnp.isfinite(features)), features))

    def _fit(self, sample: Sample, count: Array | None) -> Self:
        return self._replace(base=fit_kernel(self.base, self._features(sample), count))

    def _entries(self, sample: Sample, *, for_centring: bool) -> Entries:
        return self.base._entries(self._features(sample), for_centring=for_centring)
