"""Uncertainty from dropout: moments, sampled passes, posteriors over classes, and their scores."""

from pcnum.arithmetic.paths import KERNELS, Kernel, Task
from pcnum.kernels import why_not_rat_spn

KERNELS.append(Kernel(Task.DEFAULT_QUERY, "cpu", why_not_rat_spn, "pcnum.uncertainty.fast_paths:fast_heads"))
