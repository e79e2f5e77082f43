"""Drawing from a circuit, with or without evidence."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.extended import Extended, relative_logs
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.values import map_parts
from pcnum.arithmetic.walk import products
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.layers import ElementwiseLayer
from pcnum.circuit.limits import MAX_SEED, block_rows, require_memory, whole_number
from pcnum.circuit.weights import draw_outcome

_BLOCK_VALUES = 2**22  # the same on every device, since the draws of a seed depend on it


def sample(circuit: Circuit, count: int, *, seed: int = 0, head: int = 0) -> Tensor:
    """Independent draws from a circuit.

    Args:
        circuit: The circuit.
        count: How many to draw.
        seed: The same seed gives the same draws on the same device.
        head: Which output of the root to draw from, such as a classifier's class.

    Returns:
        [count, height, width] from an image circuit, and else [count, variables].

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.0, 1.0]], [[1.0, 0.0]]], [([[0, 1]], [[[1.0]]])])
        >>> pcnum.sample(circuit, 2).tolist()
        [[1, 0], [1, 0]]
    """
    shape = (whole_number("count", count, 0), *(circuit.image_shape or (circuit.variables,)))
    require_memory(8 * math.prod(shape), f"drawing {count:,} samples")
    return impute(circuit, np.broadcast_to(0, shape), np.zeros(shape[1:], bool), seed=seed, head=head)


@torch.no_grad()
def impute(circuit: Circuit, x: Any, observed: Any = None, *, seed: int = 0, head: int = 0) -> Tensor:
    """Complete the inputs, by drawing the variables that are not observed given those that are.

    Args:
        circuit: The circuit.
        x: Its inputs, as `log_likelihood` takes them. The missing cells of a table are drawn too.
        observed: A boolean mask. The variables that are False are drawn.
        seed, head: As in `sample`.

    Returns:
        A tensor shaped like `x`: int64 if all variables are discrete, and else float64.

    Example:
        >>> twins = [[[1.0, 0.0], [0.0, 1.0]]] * 2
        >>> circuit = pcnum.Circuit.from_arrays(twins, [([[0, 1]], [[[0.5, 0.5]]])])
        >>> pcnum.impute(circuit, [[1, 0], [0, 0]], observed=[True, False]).tolist()
        [[1, 1], [0, 0]]
    """
    evidence = Evidence(circuit, x, observed)
    head = whole_number("head", head, 0, circuit.heads - 1)
    generator = torch.Generator(circuit.device).manual_seed(whole_number("seed", seed, 0, MAX_SEED))
    require_memory(8 * evidence.x.size, f"completing {len(evidence):,} inputs", circuit.device)
    evaluator = ExtendedEvaluator(circuit)
    kind = torch.int64 if circuit.leaves.all_discrete else torch.float64
    drawn = torch.empty(len(evidence), circuit.variables, dtype=kind, device=circuit.device)
    widest = max(circuit.starts[-1] // 4, *(table.logits[..., 0].numel() for table in circuit.tables))
    for rows in evidence.slices(block_rows(widest, room=_BLOCK_VALUES)):
        codes = evidence.codes(rows).to(circuit.device)
        missing = (codes == evidence.missing) | codes.isnan()
        # Without evidence every value is its own mass, whatever the input.
        values = list(evaluator.values(codes[:1] if missing.all() else codes))
        impossible = (values[-1].mantissa[0, :, head] == 0).nonzero()
        if len(impossible):
            raise ValueError(f"the observed values of x[{rows.start + int(impossible[0])}] have probability 0")
        drawn[rows] = _draw(evaluator, values, codes, head, generator)
    return drawn.view(evidence.x.shape)


def _draw(
    evaluator: ExtendedEvaluator, values: list[Extended], codes: Tensor, head: int, rng: torch.Generator
) -> Tensor:
    circuit, scheme = evaluator.circuit, evaluator.scheme

    def rows(number: int, outputs: Tensor) -> Any:
        """The weights of each region's chosen output, as [regions, count, inputs]."""
        regions = torch.arange(len(outputs), device=circuit.device)[:, None]
        return map_parts(lambda part: part[regions, :, outputs], evaluator.stored[number])

    def pick(number: int, outputs: Tensor) -> Tensor:
        terms = scheme.product([rows(number, outputs), products(scheme, circuit.layer(number), values)])
        return draw_outcome(relative_logs(terms), rng)

    chosen, reached = descend(circuit, len(codes), head, pick)
    return fill_in(circuit, codes, circuit.leaves.draw_components(evaluator.stored[0], chosen, rng), reached)


def descend(circuit: Circuit, count: int, head: int, pick: Callable[[int, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """From the root down, let each region's chosen output pick a product, which names an output of its children.

    `pick` takes a layer's number and its chosen outputs [regions, count]. The result is each leaf region's chosen
    component, and 1 if the descent reached it or else 0.
    """
    chosen = torch.full((circuit.starts[-1], count), head, device=circuit.device)
    chosen[:-1] = 0
    reached = torch.zeros_like(chosen)  # a mixture picks one partition, so at most one parent reaches a region
    reached[-1] = 1
    widths = [table.logits.shape[2] for table in circuit.tables]
    for number, layer in reversed(list(enumerate(circuit.layers, start=1))):
        picked = pick(number, chosen[circuit.starts[number] : circuit.starts[number + 1]])
        children = layer.child_regions.reshape(len(picked), -1, layer.child_regions.shape[-1])
        region, partition, place = (torch.from_numpy(i).to(circuit.device) for i in np.nonzero(children >= 0))
        output, through = picked[region], reached[circuit.starts[number] + region]
        if not isinstance(layer, ElementwiseLayer):
            arity, width = children.shape[2], widths[layer.sources[0][0]]
            through &= output // width**arity == partition[:, None]
            output = output // width ** (arity - 1 - place[:, None]) % width
        below = torch.from_numpy(children[children >= 0]).to(circuit.device)
        chosen.index_add_(0, below, output * through)
        reached.index_add_(0, below, through)
    return chosen[: circuit.starts[1]], reached[: circuit.starts[1]]


def fill_in(circuit: Circuit, codes: Tensor, values: Tensor, reached: Tensor) -> Tensor:
    """The codes, with the `values` [regions, count, width] of the leaves that were reached in the missing places."""
    scopes, values = circuit.leaves.scopes, values * reached[..., None]
    found = values.new_zeros(circuit.variables, len(codes)).index_add_(0, scopes[scopes >= 0], values.mT[scopes >= 0])
    return torch.where((codes == circuit.leaves.missing) | codes.isnan(), found.T, codes)
