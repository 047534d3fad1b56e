"""The choice between the exact path and the low-rank one, which the user makes by `rank=`."""

from collections.abc import Sequence
from typing import Any

import jax

from kdepjax._inputs.options import as_count, as_key, warn
from kdepjax._inputs.sample import Sample
from kdepjax._numerics.orders import nth_key
from kdepjax.kernels import Kernel
from kdepjax.kernels._features import Approximated, FeatureKernel, refuse_distorted

_SLOW_WORK = 1e11  # pairs of narrow rows visited: about two minutes on two cores


def with_rank(
    kernels: Sequence[Any], rank: Any, key: Any, *, for_test: bool = False, centred: bool = True
) -> list[Any]:
    """Each variable's kernel or kernels, to be approximated if there is a rank."""
    key = as_key(key, None if rank is None else "rank=")
    if rank is None:
        return list(kernels)
    if not for_test:
        refuse_distorted(kernels)

    def approximated(index: int, own: Any) -> Any:
        # Each variable draws its own landmarks: shared rows would tie x to y.
        own_key, count = nth_key(key, -11 - index), as_count("rank", rank)
        return jax.tree.map(lambda k: Approximated(k, count, own_key, centred), own, is_leaf=_is_kernel)

    return [approximated(index, own) for index, own in enumerate(kernels)]


def is_low_rank(kernels: Any) -> bool:
    return all(isinstance(kernel, Approximated | FeatureKernel) for kernel in jax.tree.leaves(kernels, _is_kernel))


def warn_if_slow(kernels: Any, samples: Sequence[Sample], *, pooled: bool = False, sweeps: float = 1) -> None:
    """`sweeps` is the call's time over that of one measure."""
    n = sum(map(len, samples)) if pooled else len(samples[0])
    work = n * n * sweeps * len(jax.tree.leaves(kernels, _is_kernel)) / 2 * max(max(s.width for s in samples) / 64, 1)
    if work > _SLOW_WORK and not is_low_rank(kernels):
        warn(
            f"this exact call on {n:,} rows may run for {2 * work / _SLOW_WORK:,.0f} minutes on two cores. "
            "With rank= and a key, every test and kernel measure takes linear time; for a distance measure, subsample."
        )


def _is_kernel(node: Any) -> bool:
    return isinstance(node, Kernel)
