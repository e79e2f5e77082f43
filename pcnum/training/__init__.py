"""Fitting a circuit to data."""
