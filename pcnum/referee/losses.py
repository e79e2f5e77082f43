"""Whether a named scheme lost a value that mattered, for the commands to say so."""

import math

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.precision import Dtype, dtype_name, unit_roundoff
from pcnum.arithmetic.queries import Query
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import Tolerance
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import warn
from pcnum.referee.bounds import bound_for

_JUDGED = 64  # rows; the bound takes as long as some ten evaluations on the plain path


@torch.no_grad()
def warn_of_losses(
    circuit: Circuit,
    evidence: Evidence,
    scheme: Scheme,
    dtype: Dtype,
    *,
    log_p: Tensor | None = None,
) -> bool:
    """Give a RuntimeWarning, and return True, if the scheme is farther from the default than its rounding explains.

    It costs one evaluation of the evidence by the default, and one by the scheme unless its `log_p` is given. A user's
    own scheme may differ on purpose, and passes.
    """
    if type(scheme) is ExtendedRange:
        return False
    rounding = bound_for(scheme, dtype, circuit, underflow=False)
    if bound_for(scheme, torch.float64, circuit) is None or not len(evidence):
        return False
    truth = Query(circuit, evidence, None, torch.float32).run()
    found = Query(circuit, evidence, scheme, dtype).run() if log_p is None else log_p.to(truth).view_as(truth)
    errors = torch.where(found == truth, 0, found - truth).abs().nan_to_num(math.inf, math.inf)
    size = truth.abs().nan_to_num(posinf=0)
    slack = 2 * (Tolerance.nats + Tolerance.share * size)  # for the default's own error
    excess = (errors / (slack + 16 * unit_roundoff(dtype) * (1 + size))).amax(1)
    suspects = np.array(excess.argsort(descending=True, stable=True)[: int((excess > 1).sum())].tolist(), np.int64)
    if not len(suspects):
        return False
    rows = suspects[:_JUDGED]
    observed = None if evidence.observed is None else evidence.observed[rows]
    allowed = torch.full_like(slack[rows], math.inf)  # a format without a bound is judged by what it loses outright
    if rounding is not None:
        allowed = Query(circuit, Evidence(circuit, evidence.x[rows], observed), rounding, torch.float64).run()
    lost = (errors[rows] > allowed + slack[rows]) | errors[rows].isinf()
    if not lost.any():
        return False
    place, head = lost.nonzero()[0].tolist()
    row, count = int(rows[place]), int(lost.any(1).sum())
    warn(
        f"{scheme.name} in {dtype_name(dtype)} lost values that matter, on "
        f"{'at least ' if len(suspects) > _JUDGED else ''}{count:,} of {len(evidence):,} inputs: x[{row}] gets "
        f"log p = {float(found[row, head]):.6g}, and the truth is {float(truth[row, head]):.6g}. "
        "The scheme ExtendedRange loses none",
        RuntimeWarning,
    )
    return True
