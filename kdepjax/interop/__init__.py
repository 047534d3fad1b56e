"""Plug-ins for other libraries, which are imported only when one is used."""

from kdepjax.interop import causallearn, dowhy, pgmpy, sklearn, tigramite

__all__ = ["causallearn", "dowhy", "pgmpy", "sklearn", "tigramite"]
