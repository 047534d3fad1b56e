"""Pictures of results, with Matplotlib. Each function takes `ax=` and returns it. Colours suit colour-blind readers."""

from kdepjax.plot._charts import comparison, dependence_matrix, lag_profile, null_distribution, power_curve, selection
from kdepjax.plot._graph import graph
from kdepjax.plot._witness import witness

__all__ = [
    "comparison",
    "dependence_matrix",
    "graph",
    "lag_profile",
    "null_distribution",
    "power_curve",
    "selection",
    "witness",
]
