"""Pictures of a circuit itself: the shape of its graph, and rows of the grey images that it takes or draws."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.plots.style import PAGE, described, legend, literal, picture, printed, require, titled

_KINDS = {"leaves": "#999999", "products": "#CC79A7", "sums": "#6A3D9A"}


@printed()
def graph_shape(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """Draw how many leaves, products and sums a graph has at each depth, from `experiments.nodes_by_depth`."""
    require(table, "depth", "kind", "nodes")
    figure = picture()
    panel = figure.subplots()
    for kind, rows in table.groupby("kind"):
        panel.plot(rows["depth"], rows["nodes"], ".", color=_KINDS[str(kind)])
    panel.set(xlabel="depth (0 = leaves)", ylabel="nodes", yscale="log")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(figure, [], {kind: {"color": colour, "marker": "o", "linestyle": ""} for kind, colour in _KINDS.items()})
    return described(figure, "The nodes at each depth", table, title)


@printed()
def image_rows(images: Mapping[str, Any], title: str | None = None) -> Figure:
    """Draw a row of pictures for each label's array [count, height, width] of grey levels from 0 to 255."""
    longest = max(map(len, images.values()))
    letters = max(len(line) for label in images for line in str(label).splitlines() or [""])
    side = min(0.6, (PAGE - min(3, 0.2 + 0.055 * letters)) / longest)  # inches, less the room for the labels
    figure = picture(PAGE, side * len(images) + (0.3 if title else 0.1))
    panel = figure.subplots()
    for y, row in enumerate(images.values()):
        for x, image in enumerate(row):
            panel.imshow(image, cmap="gray", vmin=0, vmax=255, extent=(x, x + 0.95, y + 0.475, y - 0.475))
    panel.set_yticks(range(len(images)), map(literal, images))
    panel.set(xticks=[], xlim=(0, longest), ylim=(len(images) - 0.5, -0.5), frame_on=False, anchor="E")
    panel.tick_params(length=0)
    return titled(figure, title)
