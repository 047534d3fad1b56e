"""Choosing on some rows, and testing on the others."""

from collections.abc import Callable
from typing import Any

from jax import Array

from kdepjax._inputs.options import Key, as_key, as_probability, as_static_number
from kdepjax._inputs.reading import read_paired, read_unpaired
from kdepjax._inputs.user_function import take_rows
from kdepjax._inputs.variable import Data
from kdepjax._numerics.orders import nth_key, random_order
from kdepjax._runtime import core
from kdepjax.selection._search import Selection


def split_test(
    select: Callable[[Any, Any], Any],
    test: Callable[..., Any],
    x: Data,
    y: Data,
    *,
    key: Key,
    paired: bool,
    fraction: float = 0.5,
) -> Any:
    """Shuffles the rows, runs `select(x, y)` on a fraction of them, and `test(kernels, x, y, key=)` on the rest.

    Selection never sees a tested row, so the test keeps its level however hard the kernel was tuned.

    Args:
        select: returns kernels, or a `Selection`.
        test: returns this function's result.
        x, y: shape (n,) or (n, ...), with no missing values.
        paired: true if x and y share their rows, as for HSIC; false for two samples, which are each split.
        fraction: the share of rows that selection gets.

    Example:
        >>> import kdepjax as kd
        >>> candidates = [kd.kernels.Gaussian(width) for width in (0.5, 5, 50)]
        >>> result = kd.selection.split_test(
        ...     lambda x, y: kd.selection.search(kd.selection.mmd_power, candidates, x, y),
        ...     lambda kernel, x, y, key: kd.mmd_test(x, y, kernel=kernel, key=key),
        ...     *kd.datasets.mixture(0, 500, sigma=0.3), key=0, paired=False)
        >>> print(result.kernels, result.n_used, result.pvalue < 0.01)
        (Gaussian(bandwidth=0.5),) 500 True
    """
    if not isinstance(paired, bool):
        raise TypeError(f"paired must be True for paired data or False for two samples, got {paired!r}")
    key, fraction = as_key(key, "split_test"), float(as_probability("fraction", as_static_number("fraction", fraction)))
    reader: Any = read_paired if paired else read_unpaired
    for_selection, for_test = [], []
    for side, (data, sample) in enumerate(zip((x, y), reader({"x": x, "y": y}, minimum=4).samples, strict=True)):
        n, cut = len(sample), round(fraction * len(sample))
        if not 2 <= cut <= n - 2:
            raise ValueError(f"fraction={fraction} of {n} rows leaves fewer than 2 rows in one part")
        first, second = _parts(key, 0 if paired else side, n, cut)
        for_selection.append(take_rows(data, sample, first))
        for_test.append(take_rows(data, sample, second))
    chosen = select(*for_selection)
    return test(chosen.kernels if isinstance(chosen, Selection) else chosen, *for_test, key=nth_key(key, 2))


@core(static="n cut")
def _parts(key: Array, stream: int, n: int, cut: int) -> tuple[Array, Array]:
    order = random_order(nth_key(key, stream), n)
    return order[:cut], order[cut:]
