"""Experiments. Each function returns a tidy table that says which data it comes from."""

from pcnum.experiments.precision import error_by_components, error_by_depth, magnitudes

__all__ = ["error_by_components", "error_by_depth", "magnitudes"]
