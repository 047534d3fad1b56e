"""Our conditional independence test inside pgmpy's PC."""

import threading
from collections.abc import Iterable
from typing import Any

from kdepjax._inputs.types import Data, Key, NanPolicy
from kdepjax.interop._adapter import Adapter, strength_of

__all__ = ["ci_test"]


def ci_test(data: Data, *, key: Key, categorical: Any = None, nan_policy: NanPolicy = "raise") -> "_Test":
    """A test for PC's `ci_test=`. Fit PC on the same table.

    Called as `test(x, y, given, significance_level=0.05)` with the names of columns, it returns True for independence.
    `p_value_` and `effect_size_` are then those of this thread's last call. The effect size is the correlation that
    would have that p-value. `categorical` and `nan_policy` mean what they do in `kd.pc`.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> z, e, f = np.random.default_rng(0).normal(size=(3, 300))
        >>> test = kd.interop.pgmpy.ci_test({"x": z**2 + e, "y": z**2 + f, "z": z}, key=0)
        >>> test("x", "y", []), test("x", "y", ["z"], significance_level=0.01)
        (False, True)
    """
    return _Test(Adapter(data, key, None, categorical, nan_policy))


class _Test(threading.local):
    """Each thread has attributes of its own."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __call__(self, X: Any, Y: Any, Z: Iterable[Any] = (), significance_level: float = 0.05, **_: Any) -> bool:
        table = self._adapter.table
        x, y, *given = (table.position(name, "the test") for name in (X, Y, *Z))
        self.p_value_ = self._adapter.pvalue(x, y, given)
        self.effect_size_ = strength_of(self.p_value_, len(table.complete_rows([x, y, *given])))
        return self.p_value_ > significance_level

    def __reduce__(self) -> tuple[Any, ...]:
        return _Test, (self._adapter,)
