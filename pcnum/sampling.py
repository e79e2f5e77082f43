"""Drawing from a circuit, with or without evidence."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.schemes import EdgeLogSumExp
from pcnum.arithmetic.walk import products
from pcnum.evidence import Evidence
from pcnum.limits import MAX_SEED, require_memory, whole_number
from pcnum.model.circuit import Circuit
from pcnum.model.layers import ElementwiseLayer
from pcnum.model.leaves import GaussianLeaves

_BLOCK_VALUES = 2**22


def sample(circuit: Circuit, count: int, *, seed: int = 0, head: int = 0) -> Tensor:
    """`count` independent draws: [count, height, width] from an image circuit, else [count, variables]."""
    shape = (whole_number("count", count, 0), *(circuit.image_shape or (circuit.variables,)))
    require_memory(8 * math.prod(shape), f"drawing {count:,} samples")
    return impute(circuit, np.broadcast_to(0, shape), np.zeros(shape[1:], bool), seed=seed, head=head)


@torch.no_grad()
def impute(circuit: Circuit, x: Any, observed: Any = None, *, seed: int = 0, head: int = 0) -> Tensor:
    """`x`, with the variables that are False in `observed`, or missing, drawn given the others.

    Categories come as int64, and real numbers as float64.
    """
    evidence = Evidence(circuit, x, observed)
    head = whole_number("head", head, 0, circuit.heads - 1)
    generator = torch.Generator(circuit.device).manual_seed(whole_number("seed", seed, 0, MAX_SEED))
    require_memory(8 * evidence.x.size, f"completing {len(evidence):,} inputs", circuit.device)
    evaluator = PlainEvaluator(circuit, EdgeLogSumExp(), torch.float64)  # the scheme that cannot underflow
    kind = torch.int64 if circuit.categories else torch.float64
    drawn = torch.empty(len(evidence), circuit.variables, dtype=kind, device=circuit.device)
    widest = max(table.logits[..., 0].numel() for table in circuit.tables)
    for rows in evidence.slices(max(1, _BLOCK_VALUES // widest)):
        codes = evidence.codes(rows).to(circuit.device)
        missing = evidence.missing(codes)
        # Without evidence every value is log 1, whatever the input.
        blocks = [codes[:1]] if missing.all() else codes.split(evaluator.block)
        values = [torch.cat(layer, 1) for layer in zip(*map(evaluator.values, blocks), strict=True)]
        impossible = (values[-1][0, :, head] == -math.inf).nonzero()
        if len(impossible):
            raise ValueError(f"the observed values of x[{rows.start + int(impossible[0])}] have probability 0")
        drawn[rows] = torch.where(missing, _descend(evaluator, values, len(codes), head, generator).T, codes)
    return drawn.view(evidence.x.shape)


def _descend(evaluator: PlainEvaluator, values: list[Tensor], count: int, head: int, rng: torch.Generator) -> Tensor:
    """From the root down, let each region's chosen output pick a product, which names an output of its children."""
    circuit = evaluator.circuit
    chosen = torch.full((circuit.starts[-1], count), head, device=circuit.device)
    chosen[:-1] = 0
    reached = torch.zeros_like(chosen)  # a mixture picks one partition, so at most one parent reaches a region
    reached[-1] = 1

    def rows(number: int) -> Tensor:
        outputs = chosen[circuit.starts[number] : circuit.starts[number + 1]]
        return evaluator.stored[number].mT[torch.arange(len(outputs), device=circuit.device)[:, None], outputs]

    for number, layer in reversed(list(enumerate(circuit.layers, start=1))):
        picked = _draw(rows(number) + products(evaluator.scheme, layer, values), rng)
        children = layer.child_regions.reshape(len(picked), -1, layer.child_regions.shape[-1])
        region, partition, place = (torch.from_numpy(i).to(circuit.device) for i in np.nonzero(children >= 0))
        output, through = picked[region], reached[circuit.starts[number] + region]
        if not isinstance(layer, ElementwiseLayer):
            arity, width = children.shape[2], values[layer.sources[0][0]].shape[2]
            through &= output // width**arity == partition[:, None]
            output = output // width ** (arity - 1 - place[:, None]) % width
        below = torch.from_numpy(children[children >= 0]).to(circuit.device)
        chosen.index_add_(0, below, output * through)
        reached.index_add_(0, below, through)
    if not isinstance(circuit.leaves, GaussianLeaves):
        return _draw(rows(0), rng)
    means, variances = rows(0).chunk(2, 2)
    draws = torch.normal(means, variances.sqrt(), generator=rng) * reached[: len(means), :, None]
    scopes = circuit.leaves.scopes
    return draws.new_zeros(circuit.variables, count).index_add_(0, scopes[scopes >= 0], draws.mT[scopes >= 0])


def _draw(log_weights: Tensor, rng: torch.Generator) -> Tensor:
    cumulative = log_weights.softmax(-1).cumsum(-1)
    total = cumulative[..., -1:]
    uniform = torch.rand(total.shape, generator=rng, dtype=total.dtype, device=total.device)
    return (cumulative < (1 - uniform) * total).sum(-1)
