"""Uncertainty from dropout: moments, sampled passes, posteriors over classes, and their scores."""

from pcnum.arithmetic.paths import SHORTCUTS
from pcnum.uncertainty.fast_paths import fast_heads

SHORTCUTS.append(fast_heads)
