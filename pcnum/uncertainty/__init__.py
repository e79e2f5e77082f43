"""Uncertainty from dropout: moments, sampled passes, posteriors over classes, and their scores."""
