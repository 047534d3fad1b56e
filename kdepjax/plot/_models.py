"""A chart of generative models' distances from the real rows."""

from typing import Any

import numpy as np

from kdepjax._judging.models import ModelScores
from kdepjax.plot._style import BLUE, GREY, VERMILION, axes_for, check_type, plain


def model_scores(scores: ModelScores, *, ax: Any = None) -> Any:
    """Each model's MMD² with its interval, the closest on top. One that copies, or that another beats, is marked.

    Example:
        >>> import kdepjax as kd
        >>> made = {"far": range(30, 60), "near": [value + 0.5 for value in range(30)]}
        >>> scores = kd.score_models(range(30), made, key=0)
        >>> [label.get_text() for label in kd.plot.model_scores(scores).get_yticklabels()]
        ['near', 'far (differs; another is closer)']
    """
    check_type(scores, ModelScores, "score_models")
    order, verdicts = np.argsort(np.asarray(scores.mmd2), kind="stable"), scores._verdicts()
    values, low, high = (np.asarray(own)[order] for own in (scores.mmd2, scores.low, scores.high))
    ax, places = axes_for(ax, (7, 1.2 + 0.4 * len(order))), np.arange(len(order))
    colours = [VERMILION if "copies" in verdicts[at] else GREY if "closer" in verdicts[at] else BLUE for at in order]
    ax.axvline(0, color=GREY, linewidth=0.7)
    ax.hlines(places, low, high, colors=colours)
    ax.scatter(values, places, c=colours, zorder=3)
    ax.set_yticks(places, [plain(scores.names[at]) + f" ({verdicts[at]})" * bool(verdicts[at]) for at in order])
    ax.set(xlabel=f"MMD² from the real rows, with its {100 * scores.confidence_level:g}% interval")
    ax.set_ylim(len(order) - 0.5, -0.5)
    return ax
