"""Figures 1 and 2: a small circuit and the partition trees, drawn from real circuits."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.structures import IMAGE_TREES, image_tree, table_tree
from pcnum.experiments.experiment import Experiment, Results
from pcnum.plots.style import PAGE, picture

_COMPONENTS = 3
_BOX = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "black", "linewidth": 0.5}


def _children(circuit: Circuit) -> list[list[int]]:
    inner = [row[row >= 0].tolist() for layer in circuit.layers for row in layer.child_regions]
    return [[]] * circuit.variables + inner


def _places(circuit: Circuit) -> np.ndarray:
    """(x, y) of each region: a layer's regions are spread evenly from 0 to 1."""
    return np.array([((n + 0.5) / count, y) for y, count in enumerate(np.diff(circuit.starts)) for n in range(count)])


def _edge(panel: Axes, start: np.ndarray, end: np.ndarray, width: float = 0.5) -> None:
    panel.plot(*np.stack([start, end], 1), color="#555555", linewidth=width, zorder=0)


def _draw_tree(panel: Axes, circuit: Circuit) -> None:
    places = _places(circuit)
    for (x, y), scope, children in zip(places, circuit.scopes(), _children(circuit), strict=True):
        for child in children:
            _edge(panel, np.array([x, y]), places[child])
        panel.text(x, y, " ".join(map(str, scope)), ha="center", va="center", size=7, bbox=_BOX)
    panel.set(xlim=(0, 1), ylim=(-0.2, places[-1, 1] + 0.3))
    panel.set_axis_off()


def draw_circuit(results: Results) -> Figure:
    circuit, figure = Circuit.random(table_tree(4), _COMPONENTS, 2), picture(PAGE, 2.2)
    units, tree = figure.subplots(1, 2, width_ratios=[2, 1])
    places, (leaves, layers) = _places(circuit), circuit.to_arrays()
    matrices = [*leaves, *(matrix for _, weights in layers for matrix in weights)]

    def row(region: int, count: int, drop: float) -> np.ndarray:
        across = (np.arange(count) - (count - 1) / 2) * 0.9 / (_COMPONENTS * circuit.variables)
        return places[region] + np.stack([across, np.full(count, -drop)], 1)

    for region, (matrix, children) in enumerate(zip(matrices, _children(circuit), strict=True)):
        sums, inputs = row(region, matrix.shape[0], 0), row(region, matrix.shape[1], 0.45)
        for (output, given), weight in np.ndenumerate(matrix):
            _edge(units, sums[output], inputs[given], 1.8 * weight)
        for child in children:
            for start, end in zip(inputs, row(child, len(inputs), 0), strict=True):
                _edge(units, start, end)
        names = ["×" if children else f"x{chr(ord('₀') + region)}={value}" for value in range(len(inputs))]
        for (x, y), name in zip([*sums, *inputs], ["+"] * len(sums) + names, strict=True):
            shape = "circle,pad=0.1" if len(name) == 1 else "square,pad=0.15"
            units.text(x, y, name, ha="center", va="center", size=7.5, bbox=_BOX | {"boxstyle": shape})
    units.autoscale_view()
    units.set_axis_off()
    _draw_tree(tree, circuit)
    return figure


def draw_trees(results: Results) -> Figure:
    trees = {kind: image_tree(1, 8, kind) for kind in IMAGE_TREES} | {"neighbor, with an odd one out": image_tree(1, 7)}
    figure = picture(PAGE, 1.4)
    panels = figure.subplots(1, len(trees), gridspec_kw={"wspace": 0.08})
    for panel, (name, tree) in zip(panels, trees.items(), strict=True):
        _draw_tree(panel, Circuit.random(tree, 1, 2))
        panel.set_title(name)
    return figure


CIRCUIT = Experiment(
    name="figure-1-circuit",
    notebook="04-structures-time-and-memory",
    draw=draw_circuit,
    caption=lambda results: (
        "The NoFlo paper's Figure 1: a layered circuit on four binary variables with three components, and the tree "
        "that sums it up. A sum's edge is as thick as its weight."
    ),
)
TREES = Experiment(
    name="figure-2-trees",
    notebook=CIRCUIT.notebook,
    draw=draw_trees,
    caption=lambda results: (
        "Which variables each tree merges. The NoFlo paper's Figure 2 is cross, and halves is ours. An odd one out "
        "joins the last pair, in a three-way merge."
    ),
)
