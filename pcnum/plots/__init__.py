"""Figures. Each function draws one tidy table, and returns a matplotlib figure that pyplot does not own.

A default title either names what is drawn or is computed from it, so it holds for any table.
"""

from pcnum.plots.bits import front
from pcnum.plots.cost import cost_model, time_and_memory
from pcnum.plots.density import curves, density_cells, image_rows, recipes, samples, tree_evidence
from pcnum.plots.gaps import ablation, gap, mass, slips, two_columns
from pcnum.plots.graphs import graph_shape
from pcnum.plots.precision import error_by_layer, error_growth, error_map, magnitudes
from pcnum.plots.structures import circuit_units, partition_trees
from pcnum.plots.style import save

__all__ = [
    "ablation",
    "circuit_units",
    "cost_model",
    "curves",
    "density_cells",
    "error_by_layer",
    "error_growth",
    "error_map",
    "front",
    "gap",
    "graph_shape",
    "image_rows",
    "magnitudes",
    "mass",
    "partition_trees",
    "recipes",
    "samples",
    "save",
    "slips",
    "time_and_memory",
    "tree_evidence",
    "two_columns",
]
