"""The shape of a circuit that is given node by node."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.plots.style import described, legend, picture, printed, require

_KINDS = {"leaves": "#999999", "products": "#CC79A7", "sums": "#6A3D9A"}


@printed()
def graph_shape(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """Draw how many leaves, products and sums a graph has at each depth.

    Args:
        table: What `experiments.nodes_by_depth` returns.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> table = pd.DataFrame({"depth": [0, 1], "kind": ["leaves", "sums"], "nodes": [2, 1]})
        >>> figure = pcnum.plots.graph_shape(table)
    """
    require(table, "depth", "kind", "nodes")
    figure = picture()
    panel = figure.subplots()
    for kind, rows in table.groupby("kind"):
        panel.plot(rows["depth"], rows["nodes"], ".", color=_KINDS[str(kind)])
    panel.set(xlabel="depth (0 = leaves)", ylabel="nodes", yscale="log")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, [], {kind: {"color": colour, "marker": "o", "linestyle": ""} for kind, colour in _KINDS.items()})
    return described(figure, "The nodes at each depth", table, title)
