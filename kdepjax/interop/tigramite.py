"""Our conditional independence test inside tigramite's PCMCI and PCMCI+."""

from typing import Any

from kdepjax._inputs.options import require

__all__ = ["ConditionalTest"]  # noqa: F822


def __getattr__(name: str) -> Any:
    """The test derives from tigramite's class, so it is defined on first use."""
    if name != "ConditionalTest":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return require("kdepjax.interop._tigramite", "tigramite").ConditionalTest
