"""The drawing of a causal graph."""

import textwrap
from typing import Any

import numpy as np

from kdepjax._workflows.graph import CausalGraph
from kdepjax.plot._style import BLUE, GREY, VERMILION, axes_for, check_type, plain

_STYLES: dict[str, dict[str, Any]] = {
    "cause → effect": {"color": BLUE, "linestyle": "-"},
    "direction unknown": {"color": GREY, "linestyle": "-"},
    "conflict": {"color": VERMILION, "linestyle": "--"},
}


def graph(graph: CausalGraph, *, ax: Any = None) -> Any:
    """The columns on a circle, where no edge runs through a node, in an order that keeps edges short.

    Example:
        >>> import numpy as np, kdepjax as kd
        >>> data = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=1)
        >>> kd.plot.graph(kd.pc(data, test=kd.fisher_z_test)).texts[0].get_text()
        '0'
    """
    check_type(graph, CausalGraph, "pc")
    p = len(graph.names)
    ax = axes_for(ax, (min(5 + p / 6, 13), min(3.8 + p / 7, 11)))
    angles = np.pi / 2 - 2 * np.pi * _places_on_circle(graph.adjacency | graph.adjacency.T) / p
    points = dict(zip(graph.names, np.c_[np.cos(angles), np.sin(angles)], strict=True))
    box = {"boxstyle": "round,pad=0.35", "facecolor": "#EAF3FA", "edgecolor": BLUE, "linewidth": 0.8}
    style = {"ha": "center", "va": "center", "bbox": box, "size": 10 if p <= 15 else 8, "zorder": 3}
    nodes = {name: ax.text(*point, plain(textwrap.fill(str(name), 18)), **style) for name, point in points.items()}
    directed, used = graph.directed_edges, set()
    for a, b in graph.edges:
        kind = list(_STYLES)[2 if graph._reasons((a, b)) else int((a, b) not in directed)]
        ends = {"patchA": nodes[a].get_bbox_patch(), "patchB": nodes[b].get_bbox_patch(), "mutation_scale": 16}
        arrow = {"arrowstyle": "-|>" if (a, b) in directed else "-", "linewidth": 1.4, **ends, **_STYLES[kind]}
        # After the nodes, since their boxes have a size only once they are drawn.
        ax.annotate("", points[b], points[a], arrowprops=arrow, zorder=4)
        used.add(kind)
    if handles := [ax.plot([], label=kind, **style)[0] for kind, style in _STYLES.items() if kind in used]:
        ax.legend(handles=handles, loc="lower center", ncols=3, frameon=False, fontsize="small")
    ax.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.15))
    ax.set_axis_off()
    return ax


def _places_on_circle(linked: np.ndarray) -> np.ndarray:
    """Swaps two nodes as long as that shortens the edges."""
    p, (first, second) = len(linked), np.nonzero(np.triu(linked))

    def lengths(places: np.ndarray) -> np.ndarray:
        steps = np.abs(places[..., first] - places[..., second])
        return np.sqrt(np.minimum(steps, p - steps)).sum(axis=-1)

    places = np.arange(p)
    for node in list(range(p)) * 6:
        swapped = np.tile(places, (p, 1))
        swapped[:, node], swapped[range(p), range(p)] = places, places[node]
        if lengths(swapped).min() < lengths(places) - 1e-9:
            places = swapped[lengths(swapped).argmin()]
    return places
