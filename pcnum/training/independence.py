"""Whether a table's circuit has learned anything that independent columns would not."""

import math

import numpy as np
import pandas as pd

from pcnum.circuit.notices import warn
from pcnum.training.plan import Plan

_MARGIN = 1e-3  # the share of the loss by which a circuit must be better


def warn_of_independence(plan: Plan, history: pd.DataFrame) -> None:
    """Compare the kept epoch with one distribution for each column, on the held-out rows if there are any."""
    circuit, held_out = plan.circuit, len(plan.validation_rows) > 0
    if not circuit.columns or circuit.variables < 2:
        return
    ours = float(history["validation_bpd" if held_out else "train_bpd"][history["kept"]].iloc[0])
    theirs = independent_bpd(plan, plan.validation_rows if held_out else plan.train_rows)
    if ours > theirs - _MARGIN * abs(theirs):
        warn(
            f"the fit is no better than independent columns: {ours:.4f} bpd on the "
            f"{'held-out' if held_out else 'training'} rows, against {theirs:.4f}. Unless the columns are independent, "
            "try tree='chow-liu', more epochs, or EM"
        )


def independent_bpd(plan: Plan, rows: np.ndarray) -> float:
    """A real column is normal, and any other has its training rows' frequencies, with half a count more for each."""
    circuit, evidence, total = plan.circuit, plan.evidence, 0.0
    x = evidence.x.reshape(len(evidence), -1)
    observed = np.broadcast_to(True, x.shape) if evidence.observed is None else evidence.observed.reshape(x.shape)
    for variable, size in enumerate(circuit.leaves.sizes):
        known, asked = (x[some[observed[some, variable]], variable] for some in (plan.train_rows, rows))
        if size:
            size = len(circuit.columns.labels_of(variable)) or size
            counts = np.bincount(known.astype(np.int64), minlength=circuit.leaves.sizes[variable]) + 0.5
            total += np.log(counts[asked.astype(np.int64)] / (len(known) + size / 2)).sum()
        elif len(known) and known.std() > 0:
            total -= (((asked - known.mean()) / known.std()) ** 2 + math.log(2 * math.pi * known.var())).sum() / 2
    return -total / (len(rows) * circuit.variables * math.log(2))
