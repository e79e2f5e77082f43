"""Circuits that are given node by node: their shape, and where the schemes fail on them."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.plots.style import POINT, legend, literal, panels, require, style

_KINDS = {"leaves": "#999999", "products": "#CC79A7", "sums": "#6A3D9A"}


def graph_shape(table: pd.DataFrame, *, title: str = "The nodes at each depth") -> Figure:
    """Draw how many leaves, products and sums a graph has at each depth.

    Args:
        table: What `pcnum.experiments.wild.published.shape` returns.
        title: The figure's title.
    Returns:
        The figure.
    Example:
        >>> table = pd.DataFrame({"depth": [0, 1], "kind": ["leaves", "sums"], "nodes": [2, 1]})
        >>> figure = pcnum.plots.graph_shape(table)
    """
    require(table, "depth", "kind", "nodes")
    figure, (panel,) = panels(table, title, 1, (8, 2.4))
    for kind, rows in table.groupby("kind"):
        panel.plot(rows["depth"], rows["nodes"], ".", color=_KINDS[str(kind)])
    panel.set(xlabel="depth (0 = leaves)", ylabel="nodes", yscale="log")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, [], {kind: {"color": colour, "marker": "o", "linestyle": ""} for kind, colour in _KINDS.items()})
    return figure


def wild(table: pd.DataFrame, title: str = "The largest error of log p, and the inputs that are lost") -> Figure:
    """From the table `wild`, with a panel for each dtype. A cross on the right has the share that is lost."""
    require(table, "circuit", "scheme", "dtype", "max_finite_error", "lost")
    circuits, schemes = list(table["circuit"].unique()), list(table["scheme"].unique())
    figure, axes = panels(table, title, table["dtype"].nunique(), (3.6, 0.9 + 0.42 * len(circuits)))
    for panel, (dtype, part) in zip(axes, table.groupby("dtype", sort=False), strict=True):
        across = panel.get_yaxis_transform()
        for scheme, rows in part.groupby("scheme", sort=False):
            heights = rows["circuit"].map(circuits.index) + 0.7 * ((schemes.index(scheme) + 0.5) / len(schemes) - 0.5)
            look: dict[str, Any] = style(scheme) | POINT | {"markersize": 5}
            lost = rows["lost"] > 0
            panel.plot(rows["max_finite_error"].where(rows["max_finite_error"] > 0), heights, **look)
            panel.plot(np.full(lost.sum(), 0.85), heights[lost], transform=across, **dict(look, marker="x"))  # type: ignore[arg-type]
            for height, share in zip(heights[lost], rows["lost"][lost], strict=True):
                panel.text(0.88, height, f"{share:.1%}".replace(".0%", "%"), transform=across, va="center", size=7)
        panel.set(title=literal(dtype), xscale="log", xlabel="nats", ylim=(len(circuits) - 0.5, -0.5))
        low, high = np.log10(panel.get_xlim())
        panel.set_xlim(right=10 ** (high + 0.25 * (high - low)))
        panel.set_yticks(range(len(circuits)), list(map(literal, circuits)) if panel is axes[0] else [])
        panel.tick_params(which="minor", labelbottom=False)
        for edge in range(1, len(circuits)):
            panel.axhline(edge - 0.5, color="#DDDDDD", linewidth=0.8)
    legend(figure, schemes, {"inputs lost": {"marker": "x", "linestyle": ""}})
    return figure
