"""Our conditional independence test inside tigramite's PCMCI and PCMCI+."""

from kdepjax.interop._adapter import defined_on_use

__all__ = ["ConditionalTest"]  # noqa: F822

__getattr__ = defined_on_use(__name__, "ConditionalTest", "kdepjax.interop._tigramite", "tigramite")
