"""The most probable completion: max-product, as one more arithmetic on the walk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.emulated import check_precision, emulated_leaves, prepared
from pcnum.arithmetic.emulation import carrier, in_format, layer_by_layer
from pcnum.arithmetic.extended import Extended, ExtendedRange, relative_logs
from pcnum.arithmetic.far import far_leaves
from pcnum.arithmetic.plain import log_marginals
from pcnum.arithmetic.precision import Dtype, as_format, strict
from pcnum.arithmetic.sampling import descend, fill_in
from pcnum.arithmetic.schemes import Scheme, check_scheme
from pcnum.arithmetic.trusted import ExtendedEvaluator
from pcnum.arithmetic.values import Value, map_parts
from pcnum.arithmetic.walk import walk
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.leaves import Leaves
from pcnum.circuit.limits import block_rows, require_memory, whole_number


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
        for rows in evidence.slices(
            block_rows(max(*sizes[1:], table[:, 0].numel(), circuit.starts[-1]), circuit.device)
        ):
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
                _refuse_impossible(circuit, evidence, rows.start + lost, head)

            def pick(number: int, outputs: Tensor) -> Tensor:
                return arithmetic.choices[number - 1].gather(2, outputs[..., None])[..., 0]

            chosen, reached = descend(circuit, len(codes), head, pick)
            completed[rows] = fill_in(circuit, codes, modes[regions, chosen], reached)
    return completed.view(evidence.x.shape)


def _refuse_impossible(circuit: Circuit, evidence: Evidence, rows: Any, head: int) -> None:
    impossible = (ExtendedEvaluator(circuit).root(evidence.codes(rows))[:, head] == -math.inf).nonzero()
    if len(impossible):
        raise ValueError(f"the observed values of x[{rows[int(impossible[0])]}] have probability 0")
