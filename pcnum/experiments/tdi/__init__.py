"""Tractable Dropout Inference against Monte Carlo dropout."""
