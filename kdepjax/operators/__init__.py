"""Functions in a reproducing kernel Hilbert space."""

from kdepjax.operators._function import RKHSFunction

__all__ = ["RKHSFunction"]
