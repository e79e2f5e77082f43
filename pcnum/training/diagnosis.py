"""What went wrong in a run: a loss that is not finite, leaves that collapse, or a fit that learned nothing."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.emulation import EmulatedEvaluator
from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.plain import block_size, walk_from_weights
from pcnum.arithmetic.precision import Precision, dtype_name
from pcnum.arithmetic.trusted import ExtendedEvaluator, row_blocks
from pcnum.arithmetic.walk import Value
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import warn
from pcnum.training.plan import Plan
from pcnum.training.steppers import training_weights

_FAR = 10  # standard deviations, beyond which a value has no pull on a leaf
_MOST_NAMED = 8  # variables in one warning

_MARGIN = 1e-3  # the share of the loss by which a circuit must be better


class NonFiniteLoss(ValueError, FloatingPointError):
    """Training met a loss that is infinite or NaN, and stopped.

    The message names the scheme, the layer and the input. The circuit keeps its best epoch, or its starting weights.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[1.0, 0.0]]], [([[0]], [[[1.0]]])])
        >>> try:
        ...     pcnum.fit(circuit, [[1]], validation=0, progress=False)
        ... except pcnum.NonFiniteLoss as error:
        ...     print(str(error).split(":")[0])
        the training loss is not finite in epoch 1
    """


class NotFinite(Exception):
    """An objective's report (stage, cause) to the training loop, which turns it into a `NonFiniteLoss`."""


def invalid_layer(circuit: Circuit) -> int | None:
    """The first layer with a row of logits that defines no distribution."""
    return next((n for n, table in enumerate(circuit.tables) if table.invalid().any()), None)


def too_steep(layer: int, dtype: torch.dtype) -> str:
    return (
        f"the square of a gradient in layer {layer} is too large for {dtype_name(dtype)}, in which Adam keeps it; "
        "standardise the inputs, or train circuit.double()"
    )


@torch.no_grad()
def find_cause(plan: Plan, rows: np.ndarray) -> str:
    """Name the first layer in which one of the inputs `rows` goes wrong, and what happens there."""
    circuit, scheme, dtype = plan.circuit, plan.scheme or ExtendedRange(), plan.dtype
    who = f"{scheme.name if plan.scheme else 'the default arithmetic'} in {dtype_name(dtype)}"
    invalid = invalid_layer(circuit)
    if invalid is not None:
        return f"an update by {who} left weights in layer {invalid} that are not finite"
    values: Callable[[Tensor], Iterator[Value]]
    if isinstance(dtype, Precision):
        values = EmulatedEvaluator(circuit, scheme, dtype).values
    else:
        values = partial(walk_from_weights, circuit, scheme, dtype, training_weights(circuit, scheme, dtype))
    for block in row_blocks(rows, block_size(circuit, scheme)):
        codes = plan.evidence.codes(block)
        layers = [scheme.read(value) for value in values(codes)]
        failed = (~layers[-1][0].isfinite().all(1)).nonzero()
        if not len(failed):
            continue
        place = int(failed[0])
        for number, log_p in enumerate(layers):
            largest = log_p[:, place].amax(-1)
            if largest.isfinite().all():
                continue
            offset = int((~largest.isfinite()).nonzero()[0])
            where = f"layer {number} (region {circuit.starts[number] + offset}) for x[{block[place]}]"
            if largest[offset] != -math.inf:
                return f"{who} gives {float(largest[offset])} in {where}"
            if (ExtendedEvaluator(circuit).root(codes[place, None]) == -math.inf).any():
                return f"{who} gives probability 0 in {where}, as the weights rule that input out"
            return f"{who} underflows to 0 in {where}"
    return f"{who} gave it in layer {len(circuit.layers)}, the root, but the plain walk does not repeat it"


def warn_of_collapse(plan: Plan) -> None:
    """Name the variables on which a trained leaf without a variance range covers a single training value."""
    leaves = plan.circuit.leaves
    at_risk = leaves.can_collapse()
    if not at_risk.any() or not leaves.logits.requires_grad:
        return
    scopes = leaves.scopes.cpu().numpy()
    means, heights = (part.cpu().numpy() for part in leaves.modes(leaves.weights().detach()))
    evidence = plan.evidence
    x = evidence.x.reshape(len(evidence), -1)
    observed = None if evidence.observed is None else evidence.observed.reshape(x.shape)
    found: dict[int, str] = {}
    for (region, place), variable in np.ndenumerate(scopes):
        if variable < 0 or not at_risk[region] or variable in found:
            continue
        rows = plan.train_rows if observed is None else plan.train_rows[observed[plan.train_rows, variable]]
        values = np.unique(x[rows, variable]).astype(np.float64)
        collapse = _narrowest_collapse(values, means[region, place], 1 / (heights[region, place] * np.sqrt(2 * np.pi)))
        if collapse:
            name = f" ({plan.names[variable]!r})" if len(plan.names) == evidence.variables else ""
            found[variable] = f"variable {variable}{name} {collapse}"
    if found:
        named = [found[variable] for variable in sorted(found)[:_MOST_NAMED]]
        if len(found) > len(named):
            named.append(f"{len(found) - len(named)} more variables")
        warn(
            f"{leaves.kind.capitalize()} leaves collapse onto a single value: {'; '.join(named)}. Their variance "
            "shrinks for as long as training goes on, and inflates the likelihood. Drop a constant column, add noise "
            "to repeated values, or give the circuit a variance_range",
        )


def _narrowest_collapse(values: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> str | None:
    """Describe the narrowest component that is far from all the sorted, distinct `values` but one."""
    if len(values) == 0:
        return None
    if len(values) == 1:
        return f"is always {values[0]:g} (standard deviation {deviations.min():.2g})"
    for component in np.argsort(deviations):
        mean, deviation = means[component], deviations[component]
        above = int(np.searchsorted(values, mean))
        neighbours = values[max(0, above - 2) : above + 2]
        nearest, second = neighbours[np.argsort(np.abs(neighbours - mean))[:2]]
        if abs(second - mean) > _FAR * max(deviation, abs(nearest - mean)):
            return f"at {nearest:g} (standard deviation {deviation:.2g})"
    return None


def warn_of_independence(plan: Plan, history: pd.DataFrame, *, used_em: bool) -> None:
    """Compare the kept epoch with one distribution for each column, on the held-out rows if there are any."""
    circuit, held_out = plan.circuit, len(plan.validation_rows) > 0
    if not circuit.columns or circuit.variables < 2:
        return
    ours = float(history["validation_bpd" if held_out else "train_bpd"][history["kept"]].iloc[0])
    theirs = independent_bpd(plan, plan.validation_rows if held_out else plan.train_rows)
    if ours > theirs - _MARGIN * abs(theirs):
        cures = ["more epochs"] if used_em else ["more epochs", "EM"]
        if set(circuit.kinds[1:]) == {"elementwise"}:  # as `circuit_for` makes it
            # A fixed tree begins with pairs of leaves, and a Chow-Liu tree with single ones.
            cures.append("tree='chow-liu'" if circuit.layer(1).child_regions.shape[1] > 1 else "more components")
        warn(
            f"the fit is no better than independent columns: {ours:.4f} bpd on the "
            f"{'held-out' if held_out else 'training'} rows, against {theirs:.4f}. Unless the columns are independent, "
            f"try {', or '.join(cures)}"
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
