"""Filling in the missing variables, by a draw or by max-product. Both walk up, and then descend from the root."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.arithmetic.emulation import carrier, check_precision, emulated_leaves, in_format, layer_by_layer, prepared
from pcnum.arithmetic.extended import Extended, ExtendedRange, far_leaves, relative_logs
from pcnum.arithmetic.plain import log_marginals
from pcnum.arithmetic.precision import Dtype, as_format, strict
from pcnum.arithmetic.schemes import Scheme, check_scheme
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.walk import Value, map_parts, products, walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.layers import ElementwiseLayer
from pcnum.circuit.leaves import Leaves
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
        _refuse_impossible(values[-1].mantissa[0, :, head] == 0, range(rows.start, rows.stop))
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


@dataclass(frozen=True)
class _MaxProduct(Scheme):
    """Any scheme, with only the largest term of each sum. `choices` gets each layer's, as [regions, batch, outputs].

    The terms are compared as exact products of the rounded weights and inputs, and the first of equal ones wins.
    """

    scheme: Scheme
    choices: list[Tensor] = field(default_factory=list)

    def store(self, probabilities: Tensor, dtype: torch.dtype) -> Value:
        return self.scheme.store(probabilities, dtype)

    def leaf(self, stored: Value) -> Value:
        return self.scheme.leaf(stored)

    def leaf_from_log(self, log_density: Tensor, dtype: torch.dtype) -> Value:
        return self.scheme.leaf_from_log(log_density, dtype)

    def marginal(self, leaves: Leaves, weights: Tensor) -> Tensor:
        return leaves.modes(weights).heights

    def product(self, children: Sequence[Value]) -> Value:
        return self.scheme.product(children)

    def concatenate(self, partitions: Sequence[Value]) -> Value:
        return self.scheme.concatenate(partitions)

    def read(self, value: Value) -> Tensor:
        return self.scheme.read(value)

    def keep(self, weights: Tensor, dtype: Dtype, number: int) -> tuple[Value, Tensor]:
        """A layer's weights as the scheme stores them, each alone, and their logarithms [regions, outputs, inputs]."""
        weights = prepared(weights, dtype, number).mT
        with in_format(dtype, number, weights=True):
            kept = self.store(weights.reshape(-1, 1, 1), carrier(dtype))
        return kept, self.read(self.leaf(kept)).view(weights.shape)

    def layer_sums(self, stored: tuple[Value, Tensor], products: Value) -> Value:
        """From what `keep` gives."""
        logs = relative_logs(products) if isinstance(products, Extended) else self.read(products)
        best = (logs[:, :, None] + stored[1][:, None]).argmax(3)
        self.choices.append(best)

        def winners(part: Tensor) -> Tensor:
            """Each becomes a region of its own, with one input and one component."""
            spread = part.expand(*logs.shape, *part.shape[3:])
            return spread.take_along_dim(best.view(*best.shape, *[1] * (part.ndim - 3)), 2).flatten(0, 2)[:, None, None]

        rows = torch.arange(stored[1][..., 0].numel(), device=best.device).view(len(best), 1, -1)
        weights = map_parts(lambda part: part.index_select(0, (rows * logs.shape[2] + best).flatten()), stored[0])
        terms = self.scheme.layer_sums(weights, map_parts(winners, products))
        terms = map_parts(lambda part: part[:, 0].unflatten(0, best.shape), terms)
        outputs = [map_parts(lambda part, n=n: part[:, :, n], terms) for n in range(best.shape[2])]  # type: ignore[misc]
        return self.concatenate(outputs) if len(outputs) > 1 else outputs[0]

    def weighted_sum(self, weights: Tensor, value: Value) -> Value:
        return self.layer_sums(self.keep(weights.mT, weights.dtype, 0), value)


@torch.no_grad()
def most_probable(
    circuit: Circuit,
    x: Any,
    observed: Any = None,
    *,
    scheme: Scheme | None = None,
    dtype: Any = torch.float64,
    head: int = 0,
    device: str | torch.device | None = None,
) -> Tensor:
    """Complete the inputs by max-product: each sum keeps only its largest term, and each missing value is a mode.

    That is the most probable completion if the circuit is deterministic, as PSDDs and compiled Bayesian networks are.
    In any other circuit it is the most probable completion and choice of one term in each sum, taken together.

    Args:
        circuit: The circuit.
        x: Its inputs, as `log_likelihood` takes them. The missing cells of a table are filled in too.
        observed: A boolean mask. The variables that are False are filled in.
        scheme: The arithmetic to study. By default each value has an exponent of its own, so that none underflows.
        dtype: The format to compute in, which may be emulated. In a narrow one, rounding can change the answer.
        head: Which output of the root to maximise, such as a classifier's class.
        device: Where to compute; by default where the circuit is.

    Returns:
        A tensor shaped like `x`: int64 if all variables are discrete, and else float64. Observed values of
        probability 0 raise a ValueError. If only a named scheme's underflow makes it 0, that is a tie like any other.

    Example:
        >>> coins = [[[0.9, 0.1], [0.1, 0.9]]] * 2
        >>> circuit = pcnum.Circuit.from_arrays(coins, [([[0, 1]], [[[0.5, 0.5]]])])
        >>> pcnum.most_probable(circuit, [[1, 0], [0, 0]], [True, False]).tolist()
        [[1, 1], [0, 0]]
    """
    evidence, circuit, dtype = Evidence(circuit, x, observed), circuit.on(device), as_format(dtype)
    head, leaves = whole_number("head", head, 0, circuit.heads - 1), circuit.leaves
    arithmetic = _MaxProduct(ExtendedRange() if scheme is None else check_scheme(scheme))
    check_precision(dtype, circuit, arithmetic.scheme)
    sizes = [table.logits.numel() for table in circuit.tables]
    require_memory(8 * evidence.x.size + 16 * sum(sizes) + 48 * max(sizes), "these completions", circuit.device)
    circuit.check_parameters()
    kind = torch.int64 if leaves.all_discrete else torch.float64
    completed = torch.empty(len(evidence), circuit.variables, dtype=kind, device=circuit.device)
    table, *weights = (table.weights() for table in circuit.tables)
    modes, regions = leaves.modes(table).values.mT, torch.arange(len(table), device=circuit.device)[:, None]
    with strict(circuit.device):
        stored = [arithmetic.keep(layer, dtype, number) for number, layer in enumerate(weights, start=1)]
        table = prepared(table, dtype, 0) if leaves.tabulated else table
        widest = max(*sizes[1:], table[:, 0].numel(), circuit.starts[-1])
        for rows in evidence.slices(block_rows(widest, circuit.device)):
            codes = evidence.codes(rows).to(circuit.device)
            arithmetic.choices.clear()
            if scheme is None and not leaves.tabulated:
                heights = log_marginals(leaves, arithmetic.marginal(leaves, table), codes)
                with in_format(dtype, 0, salt=rows.start):
                    far = far_leaves(leaves, table, codes, carrier(dtype))
                    values = arithmetic.product([far, arithmetic.leaf_from_log(heights, carrier(dtype))])
            else:
                values = emulated_leaves(circuit, arithmetic, dtype, table, codes, rows.start)
            *_, root = layer_by_layer(dtype, walk(circuit, arithmetic, values, stored), rows.start)
            lost = (arithmetic.read(root)[0, :, head] == -math.inf).nonzero()[:, 0].cpu().numpy()
            if len(lost):
                truth = ExtendedEvaluator(circuit).root(codes[lost])[:, head]
                _refuse_impossible(truth == -math.inf, rows.start + lost)

            def pick(number: int, outputs: Tensor) -> Tensor:
                return arithmetic.choices[number - 1].gather(2, outputs[..., None])[..., 0]

            chosen, reached = descend(circuit, len(codes), head, pick)
            completed[rows] = fill_in(circuit, codes, modes[regions, chosen], reached)
    return completed.view(evidence.x.shape)


def _refuse_impossible(is_impossible: Tensor, rows: Any) -> None:
    if is_impossible.any():
        raise ValueError(f"the observed values of x[{rows[int(is_impossible.nonzero()[0])]}] have probability 0")
