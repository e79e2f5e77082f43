"""Figures. Each function draws one tidy table, and returns a matplotlib figure that pyplot does not own."""

from pcnum.plots.precision import error_by_layer, error_growth, error_map, magnitudes
from pcnum.plots.style import save

__all__ = ["error_by_layer", "error_growth", "error_map", "magnitudes", "save"]
