"""Why a loss was not finite."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.emulated import EmulatedEvaluator
from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.ladder import row_blocks
from pcnum.arithmetic.plain import block_size, walk_from_weights
from pcnum.arithmetic.precision import Precision, dtype_name
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.values import Value
from pcnum.circuit.circuit import Circuit
from pcnum.training.plan import Plan
from pcnum.training.steppers import training_weights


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
