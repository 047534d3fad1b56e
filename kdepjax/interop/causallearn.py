"""Our conditional independence test inside causal-learn's PC, FCI and CD-NOD."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kdepjax._inputs.options import Key, as_key, require
from kdepjax._inputs.table import read_table
from kdepjax._workflows.column_tests import ColumnTests, Query

__all__ = ["register"]


def register(name: str = "kdepjax", *, key: Key, test: Callable[..., Any] | None = None) -> str:
    """Makes a test known to causal-learn, and returns its name, for `indep_test=` or `independence_test_method=`.

    Args:
        test: as in `pc`; by default `conditional_independence_test`. causal-learn passes on the keywords
            `categorical=` and `nan_policy=`, which mean what they do in `pc`.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> from causallearn.search.ConstraintBased.PC import pc
        >>> name = kd.interop.causallearn.register(key=0, test=kd.fisher_z_test)
        >>> data = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=1)
        >>> pc(data, indep_test=name, show_progress=False).G.get_num_edges()
        2
    """
    cit, key = require("causallearn.utils.cit", "interop"), as_key(key, "register")

    class Test(cit.CIT_Base):  # type: ignore[name-defined]
        def __init__(
            self, data: np.ndarray, categorical: Any = None, nan_policy: Any = "raise", cache_path: Any = None
        ) -> None:
            super().__init__(data, cache_path)
            self.check_cache_method_consistent(name, cit.NO_SPECIFIED_PARAMETERS_MSG)
            self.tests = ColumnTests(read_table(data, categorical, nan_policy, minimum=2), key, test)

        def __call__(self, X: int, Y: int, condition_set: Iterable[int] | None = None) -> float:
            (x,), (y,), given, cache_key = self.get_formatted_XYZ_and_cachekey(X, Y, condition_set)
            if cache_key not in self.pvalue_cache:
                ((_, self.pvalue_cache[cache_key]),) = self.tests.pvalues([Query(x, y, tuple(given))])
            return self.pvalue_cache[cache_key]

    cit.register_ci_test(name, Test)
    return name
