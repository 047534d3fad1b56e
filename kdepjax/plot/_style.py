"""What all plots share."""

from typing import Any

from kdepjax._inputs.options import require

# Okabe and Ito's palette
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = COLOURS = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
GREY = "#666666"


def axes_for(ax: Any, size: tuple[float, float] = (6, 3.8)) -> Any:
    if ax is None:
        ax = require("matplotlib.pyplot").subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def check_type(value: Any, wanted: Any, source: str) -> None:
    if not isinstance(value, wanted):
        raise TypeError(f"this plot takes what {source} returns, got {type(value).__name__}")


def plain(name: Any) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return str(name).replace("$", r"\$")
