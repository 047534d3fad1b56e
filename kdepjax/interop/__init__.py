"""Plug-ins for other libraries, which are imported only when one is used."""

from kdepjax.interop import causallearn, sklearn

__all__ = ["causallearn", "sklearn"]
