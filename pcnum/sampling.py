"""Drawing from a circuit, with or without evidence."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.schemes import EdgeLogSumExp
from pcnum.arithmetic.walk import products
from pcnum.limits import MAX_SEED, require_memory, whole_number
from pcnum.model.circuit import Circuit
from pcnum.model.evidence import Evidence

_BLOCK_VALUES = 2**22


def sample(circuit: Circuit, count: int, *, seed: int = 0, head: int = 0) -> Tensor:
    """`count` independent draws: int64 [count, height, width] from an image circuit, else [count, variables]."""
    shape = (whole_number("count", count, 0), *(circuit.image_shape or (circuit.variables,)))
    require_memory(8 * math.prod(shape), f"drawing {count:,} samples")
    return impute(circuit, np.broadcast_to(0, shape), np.zeros(shape[1:], bool), seed=seed, head=head)


@torch.no_grad()
def impute(circuit: Circuit, x: Any, observed: Any, *, seed: int = 0, head: int = 0) -> Tensor:
    """`x` as int64, with the variables that are False in `observed` drawn from their distribution given the others."""
    evidence = Evidence(circuit, x, observed)
    head = whole_number("head", head, 0, circuit.heads - 1)
    generator = torch.Generator(circuit.device).manual_seed(whole_number("seed", seed, 0, MAX_SEED))
    require_memory(8 * evidence.x.size, f"completing {len(evidence):,} inputs", circuit.device)
    evaluator = PlainEvaluator(circuit, EdgeLogSumExp(), torch.float64)  # the scheme that cannot underflow
    drawn = torch.empty(len(evidence), circuit.variables, dtype=torch.int64, device=circuit.device)
    widest = max(table.logits[..., 0].numel() for table in circuit.tables)
    for rows in evidence.slices(max(1, _BLOCK_VALUES // widest)):
        codes = evidence.codes(rows).to(circuit.device)
        missing = codes == circuit.categories
        # Without evidence every value is log 1, whatever the input.
        blocks = [codes[:1]] if missing.all() else codes.split(evaluator.block)
        values = [torch.cat(layer, 1) for layer in zip(*map(evaluator.values, blocks), strict=True)]
        impossible = (values[-1][0, :, head] == -math.inf).nonzero()
        if len(impossible):
            raise ValueError(f"the observed values of x[{rows.start + int(impossible[0])}] have probability 0")
        drawn[rows] = torch.where(missing, _descend(evaluator, values, len(codes), head, generator).T, codes)
    return drawn.view(evidence.x.shape)


def _descend(evaluator: PlainEvaluator, values: list[Tensor], count: int, head: int, rng: torch.Generator) -> Tensor:
    """From the root down, let each region's chosen output pick an input, which all its children then take."""
    circuit = evaluator.circuit
    chosen = torch.full((circuit.starts[-1], count), head, device=circuit.device)

    def log_weights(number: int) -> Tensor:
        outputs = chosen[circuit.starts[number] : circuit.starts[number + 1]]
        return evaluator.stored[number].mT[torch.arange(len(outputs), device=circuit.device)[:, None], outputs]

    for number, layer in reversed(list(enumerate(circuit.layers, start=1))):
        picked = _draw(log_weights(number) + products(evaluator.scheme, layer, values), rng)
        region, place = np.nonzero(layer.child_regions >= 0)
        chosen[layer.child_regions[region, place]] = picked[region]
    return _draw(log_weights(0), rng)


def _draw(log_weights: Tensor, rng: torch.Generator) -> Tensor:
    cumulative = log_weights.softmax(-1).cumsum(-1)
    total = cumulative[..., -1:]
    uniform = torch.rand(total.shape, generator=rng, dtype=total.dtype, device=total.device)
    return (cumulative < (1 - uniform) * total).sum(-1)
