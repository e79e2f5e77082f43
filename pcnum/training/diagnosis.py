"""Why a loss was not finite."""

import math

import numpy as np
import torch

from pcnum.arithmetic.plain import block_size, read_root, store_tables, stored_walk
from pcnum.arithmetic.precision import dtype_name
from pcnum.arithmetic.schemes import EdgeLogSumExp, Scheme
from pcnum.evidence import Evidence
from pcnum.model.circuit import Circuit
from pcnum.training.steppers import training_weights


class NonFiniteLoss(ValueError, FloatingPointError):
    """Training met a loss that is infinite or NaN, and stopped."""


def spoiled_layer(circuit: Circuit) -> int | None:
    """The first layer with a row of logits that defines no distribution."""
    return next((n for n, table in enumerate(circuit.tables) if table.spoiled().any()), None)


@torch.no_grad()
def find_cause(circuit: Circuit, scheme: Scheme, dtype: torch.dtype, evidence: Evidence, rows: np.ndarray) -> str:
    """Name the first layer in which one of the inputs `rows` goes wrong, and what happens there."""
    who = f"{scheme.name} in {dtype_name(dtype)}"
    if (number := spoiled_layer(circuit)) is not None:
        return f"an update by {who} left weights in layer {number} that are not finite"
    stored = store_tables(circuit, scheme, training_weights(circuit, dtype), dtype)
    size = block_size(circuit, scheme)
    for block in np.split(rows, range(size, len(rows), size)):
        codes = evidence.codes(block)
        layers = [scheme.read(value) for value in stored_walk(circuit, scheme, stored, codes)]
        failed = (~layers[-1][0].isfinite().all(1)).nonzero()
        if not len(failed):
            continue
        place = int(failed[0])
        for number, log_p in enumerate(layers):
            largest = log_p[:, place].amax(-1)
            for offset in (~largest.isfinite()).nonzero()[:1, 0].tolist():
                where = f"layer {number} (region {circuit.starts[number] + offset}) for x[{block[place]}]"
                if largest[offset] != -math.inf:
                    return f"{who} gives {float(largest[offset])} in {where}"
                if _impossible(circuit, codes[place, None]):
                    return f"{who} gives probability 0 in {where}, as the weights rule that input out"
                return f"{who} underflows to 0 in {where}"
    return f"{who} gave it in layer {len(circuit.layers)}, the root, but the plain walk does not repeat it"


def _impossible(circuit: Circuit, codes: torch.Tensor) -> bool:
    log_weights = [table.logits.double().log_softmax(1) for table in circuit.tables]
    if not circuit.categories:
        log_weights[0] = circuit.leaves.weights()
    log_p = read_root(EdgeLogSumExp(), stored_walk(circuit, EdgeLogSumExp(), log_weights, codes))
    return bool((log_p == -math.inf).any())
