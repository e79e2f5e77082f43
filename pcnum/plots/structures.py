"""Small circuits and their partition trees, drawn from the circuits themselves."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcnum.circuit.circuit import Circuit
from pcnum.plots.style import literal, panels

_MOST_VARIABLES, _MOST_UNITS = 16, 6
_BOX = {"boxstyle": "round,pad=0.3", "facecolor": "white", "edgecolor": "black"}


def circuit_units(circuit: Circuit, *, title: str = "A layered circuit, and the tree that sums it up") -> Figure:
    """Draw every unit and edge of a small circuit beside its tree. A sum's edge is as thick as its weight.

    Args:
        circuit: A categorical circuit with at most 16 variables, and at most 6 components and categories.
        title: The figure's title.
    Returns:
        The figure.
    Example:
        >>> figure = pcnum.plots.circuit_units(pcnum.Circuit.random(pcnum.table_tree(2), 2, 2))
    """
    places = _places(circuit)
    leaves, layers = circuit.to_arrays()
    matrices = [*leaves, *(matrix for _, weights in layers for matrix in weights)]
    if (units := max(max(matrix.shape) for matrix in matrices)) > _MOST_UNITS:
        raise ValueError(f"at most {_MOST_UNITS} components or categories can be drawn, and this circuit has {units}")
    figure, (panel, tree) = panels(pd.DataFrame(), title, 2, (5.5, 3.6))

    def row(region: int, count: int, drop: float) -> np.ndarray:
        across = (np.arange(count) - (count - 1) / 2) * 0.8 / (units * circuit.variables)
        return places[region] + np.stack([across, np.full(count, -drop)], 1)

    def edge(start: np.ndarray, end: np.ndarray, width: float) -> None:
        panel.plot(*np.stack([start, end], 1), color="#555555", linewidth=width, zorder=0)

    for region, (matrix, children) in enumerate(zip(matrices, _children(circuit), strict=True)):
        sums, inputs = row(region, matrix.shape[0], 0), row(region, matrix.shape[1], 0.45)
        for (output, given), weight in np.ndenumerate(matrix):
            edge(sums[output], inputs[given], 2.5 * weight)
        for child in children:
            for start, end in zip(inputs, row(child, len(inputs), 0), strict=True):
                edge(start, end, 0.5)
        names = ["×" if children else f"$x_{{{region}}}^{{{category}}}$" for category in range(len(inputs))]
        for (x, y), name in zip([*sums, *inputs], ["+"] * len(sums) + names, strict=True):
            shape = "circle,pad=0.15" if len(name) == 1 else "square,pad=0.15"
            panel.text(x, y, name, ha="center", va="center", bbox=_BOX | {"boxstyle": shape})
    panel.autoscale_view()
    panel.set_axis_off()
    _draw_tree(tree, circuit)
    return figure


def partition_trees(circuits: Mapping[str, Circuit], *, title: str = "Which variables each tree merges") -> Figure:
    """Draw the trees of small circuits side by side. A region is labelled with its variables.

    Args:
        circuits: Categorical circuits with at most 16 variables, by the name of their panel.
        title: The figure's title.
    Returns:
        The figure.
    Example:
        >>> figure = pcnum.plots.partition_trees({"mine": pcnum.Circuit.random(pcnum.table_tree(3), 1, 2)})
    """
    figure, axes = panels(pd.DataFrame(), title, len(circuits), (3.3, 2.2))
    for panel, (name, circuit) in zip(axes, circuits.items(), strict=True):
        _draw_tree(panel, circuit)
        panel.set_title(literal(name), pad=14)
    return figure


def _children(circuit: Circuit) -> list[list[int]]:
    inner = [row[row >= 0].tolist() for layer in circuit.layers for row in layer.child_regions]
    return [[]] * circuit.variables + inner


def _places(circuit: Circuit) -> np.ndarray:
    """(x, y) of each region: a layer's regions are spread evenly from 0 to 1."""
    if not circuit.is_categorical_elementwise:
        raise ValueError("only categorical leaves under elementwise products can be drawn")
    if circuit.variables > _MOST_VARIABLES:
        raise ValueError(f"at most {_MOST_VARIABLES} variables can be drawn, and this circuit has {circuit.variables}")
    return np.array([((n + 0.5) / count, y) for y, count in enumerate(np.diff(circuit.starts)) for n in range(count)])


def _draw_tree(panel: Axes, circuit: Circuit) -> None:
    places = _places(circuit)
    for (x, y), scope, children in zip(places, circuit.scopes(), _children(circuit), strict=True):
        for child in children:
            panel.plot([x, places[child, 0]], [y, places[child, 1]], color="#555555", linewidth=1, zorder=0)
        panel.text(x, y, " ".join(map(str, scope)), ha="center", va="center", size=9, bbox=_BOX)
    panel.set(xlim=(-0.05, 1.05), ylim=(-0.2, places[-1, 1] + 0.2))
    panel.set_axis_off()
