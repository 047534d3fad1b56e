"""Score functions for scikit-learn's `SelectKBest`, `SelectFdr` and their kin."""

from typing import Any

import numpy as np

from kdepjax._inputs.table import as_classes
from kdepjax._workflows.pairwise import pairwise_dependence

__all__ = ["hsic_classif", "hsic_regression"]


def hsic_regression(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The strengths and p-values of `pairwise_dependence`, each of shape (p,), for X of shape (n, p) and numbers y.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> from sklearn.feature_selection import SelectKBest
        >>> X = np.random.default_rng(0).normal(size=(200, 4))
        >>> print(SelectKBest(kd.interop.sklearn.hsic_regression, k=1).fit(X, X[:, 2] ** 2).get_support(indices=True))
        [2]
    """
    table = pairwise_dependence(X.toarray() if hasattr(X, "toarray") else X, y, key=0, adjust="none", progress=False)
    return np.array(table.strength, float), np.array(table.pvalue, float)


def hsic_classif(X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """As `hsic_regression`, for class labels y of any type, of shape (n,).

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> X = np.random.default_rng(0).normal(size=(200, 4))
        >>> print(kd.interop.sklearn.hsic_classif(X, abs(X[:, 1]) > 1)[1].argmin())
        1
    """
    return hsic_regression(X, as_classes("y", y))
