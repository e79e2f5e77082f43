"""The TDI paper's study, with one file for each figure. The calls here prepare the inputs in its notebooks."""

from pcnum.experiments.tdi.classifier import load_inliers, load_outliers
from pcnum.experiments.tdi.data import standardised
from pcnum.experiments.tdi.rotation import rotated
from pcnum.experiments.tdi.shift import SHIFTS, shifted

__all__ = ["SHIFTS", "load_inliers", "load_outliers", "rotated", "shifted", "standardised"]
