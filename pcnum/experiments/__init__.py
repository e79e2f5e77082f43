"""The studies, with one file for each figure, and a few functions that return a tidy table of a user's circuit."""

from pcnum.experiments.precision import error_by_components, error_by_depth, magnitudes, nodes_by_depth

__all__ = ["error_by_components", "error_by_depth", "magnitudes", "nodes_by_depth"]
