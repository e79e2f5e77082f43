"""Figures. Each function draws one tidy table, and returns a matplotlib figure that pyplot does not own.

A default title either names what is drawn or is computed from it, so it holds for any table.
"""

from pcnum.plots.bits import front
from pcnum.plots.dropout import distance_by_time, flagged, flagged_difference, scores_by
from pcnum.plots.images import graph_shape, image_rows
from pcnum.plots.precision import error_by_layer, error_growth, error_map, magnitudes
from pcnum.plots.style import palette, save

__all__ = [
    "distance_by_time",
    "error_by_layer",
    "error_growth",
    "error_map",
    "flagged",
    "flagged_difference",
    "front",
    "graph_shape",
    "image_rows",
    "magnitudes",
    "palette",
    "save",
    "scores_by",
]
