"""A compiled libcirkit circuit as a pcnum circuit. It reads the layers' wiring and weights, and imports nothing."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves import Gaussians
from pcnum.circuit.weights import unnormalised

_INPUTS = ("TorchCategoricalLayer", "TorchGaussianLayer")
_PRODUCTS = {"TorchHadamardLayer": "elementwise", "TorchKroneckerLayer": "outer"}
_SUMS = {"TorchSumLayer": "elementwise", "TorchCPTLayer": "elementwise", "TorchTuckerLayer": "outer"}


@dataclass(eq=False)
class _Node:
    """One fold of a layer. `table` is [components, parameters] for an input, the weights of a sum, or None."""

    layer: str
    kind: str
    children: list["_Node"]
    width: int
    table: np.ndarray | None = None
    variable: int = -1
    depth: int = 0
    region: int = -1


def from_cirkit(compiled: Any, *, image_shape: tuple[int, int] | None = None) -> Circuit:
    """The same distribution as a float64 circuit, with cirkit's parameter graphs evaluated in float64.

    It takes categorical or Gaussian inputs under `cp`, `cp-t`, `tucker` and mixing layers, folded and optimised or not,
    with normalised weights. Any other layer is refused by its name.

    Args:
        compiled: What `cirkit.pipeline.compile` returns.
        image_shape: (height, width), if the variables are pixels.
    Returns:
        The circuit, on the CPU.
    Example:
        >>> from cirkit.pipeline import compile
        >>> from cirkit.templates import data_modalities, utils
        >>> softmax = utils.Parameterization(activation="softmax", initialization="normal")
        >>> symbolic = data_modalities.image_data(
        ...     (1, 2, 2), "quad-tree-2", input_layer="categorical", num_input_units=2,
        ...     sum_product_layer="cp", num_sum_units=2, sum_weight_param=softmax,
        ... )
        >>> pcnum.from_cirkit(compile(symbolic)).variables
        4
    """
    if not hasattr(compiled, "address_book"):
        raise ValueError(
            f"expected a compiled cirkit circuit, not a {type(compiled).__name__}; use cirkit.pipeline.compile"
        )
    inputs, root = _unfold(compiled)
    leaves = _leaves(inputs)
    groups: dict[tuple[Any, ...], list[_Node]] = defaultdict(list)
    for node in _regions(root):
        assert node.table is not None
        arity = 0 if node.kind == "elementwise" else len(node.children)
        groups[node.depth, node.kind, node.table.shape, arity].append(node)
    layers, count = [], len({node.variable for node in inputs})
    for (_, kind, *_), nodes in sorted(groups.items()):
        children = np.full((len(nodes), max(len(node.children) for node in nodes)), -1)
        for row, node in zip(children, nodes, strict=True):
            row[: len(node.children)], node.region, count = [child.region for child in node.children], count, count + 1
        weights = np.array([node.table for node in nodes])
        layers.append((children[..., None] if kind == "mixture" else children, weights, kind))
    return Circuit.from_arrays(leaves, layers, image_shape=image_shape)


def _unfold(compiled: Any) -> tuple[list[_Node], _Node]:
    """Let the circuit's own address book route the nodes' numbers, as it would route their values."""
    nodes: list[_Node] = []
    outputs: list[torch.Tensor] = []
    device = next(compiled.buffers()).device
    for place, (layer, given) in enumerate(compiled.address_book.lookup(outputs)):
        if layer is None:
            break
        kind = type(layer).__name__
        name, first = f"{kind} (layer {place})", len(nodes)
        if not type(layer).__module__.startswith("cirkit.") or kind not in (*_INPUTS, *_PRODUCTS, *_SUMS):
            raise ValueError(f"cannot convert {name}; pcnum knows {', '.join((*_INPUTS, *_PRODUCTS, *_SUMS))}")
        width = layer.num_output_units
        if kind in _INPUTS:
            tables = zip(_input_tables(layer, name), layer.scope_idx[:, 0].tolist(), strict=True)
            nodes += [_Node(name, kind, [], width, table, variable) for table, variable in tables]
        else:
            weights = _checked(_evaluate(layer.weight), name) if kind in _SUMS else [None] * layer.num_folds
            ours = "mixture" if kind == "TorchSumLayer" and layer.arity > 1 else (_PRODUCTS | _SUMS)[kind]
            for row, table in zip(given[0].flatten(1).tolist(), weights, strict=True):
                nodes.append(_Node(name, ours, [nodes[number] for number in row], width, table))
        outputs.append(torch.arange(first, len(nodes), device=device).view(-1, 1, 1))
    roots = [nodes[number] for number in given[0].flatten().tolist()]
    if len(roots) > 1:
        raise ValueError(f"cannot convert {roots[1].layer}: it is a second output layer, and a circuit has one root")
    return [node for node in nodes if not node.children], roots[0]


def _evaluate(parameter: Any) -> np.ndarray:
    with torch.no_grad():
        values = copy.deepcopy(parameter).cpu().double()()
    return values.detach().numpy()


def _input_tables(layer: Any, name: str) -> np.ndarray:
    if hasattr(layer, "num_categories"):
        return _checked(_evaluate(layer.probs) if layer.logits is None else np.exp(_evaluate(layer.logits)), name)
    if layer.log_partition is not None:
        raise ValueError(f"cannot convert {name}: it has a log-partition, so it is not normalised")
    return np.stack([_evaluate(layer.mean), _evaluate(layer.stddev) ** 2], 2)


def _checked(weights: np.ndarray, name: str) -> np.ndarray:
    if weights.dtype.kind == "c" or not (weights >= 0).all() or unnormalised(weights).any():
        raise ValueError(
            f"cannot convert {name}: its weights are not distributions, which are not negative and sum to 1. "
            "Parameterise them with a softmax"
        )
    return weights


def _leaves(inputs: list[_Node]) -> Any:
    """One leaf for each variable. If several inputs share it, or it is padded, each selects its own components."""
    for node in inputs:
        if node.kind != inputs[0].kind:
            raise ValueError(f"cannot convert {node.layer} beside {inputs[0].layer}: all leaves have one kind")
    by_variable: dict[int, list[_Node]] = defaultdict(list)
    for node in inputs:
        by_variable[node.variable].append(node)
    if lacking := set(range(max(by_variable))) - set(by_variable):
        raise ValueError(f"no input layer holds variable {min(lacking)}; the variables must be numbered from 0")
    width = max(sum(node.width for node in nodes) for nodes in by_variable.values())
    tables = np.zeros((len(by_variable), width, max(np.shape(node.table)[1] for node in inputs)))  # type: ignore[arg-type]
    for variable, nodes in by_variable.items():
        leaf, first = _Node("", "", [], width, region=variable), 0
        for node in nodes:
            assert node.table is not None
            tables[variable, first : first + node.width, : node.table.shape[1]] = node.table
            if node.width == width:
                node.region = variable
            else:
                node.kind, node.children, node.table = "elementwise", [leaf], np.eye(node.width, width, first)
            first += node.width
        tables[variable, first:] = tables[variable, 0]
    gaussian = "Gaussian" in inputs[0].layer
    return Gaussians(np.arange(len(tables))[:, None], tables[..., :1], tables[..., 1:]) if gaussian else tables


def _regions(root: _Node) -> Iterator[_Node]:
    """Children first. A sum takes in the product below it, and any other product gets the identity for its weights."""
    if not root.children:
        root = _Node(root.layer, "elementwise", [root], root.width)
    stack, done = [root], set()
    while stack:
        node = stack[-1]
        while node.kind == "elementwise" and (merged := _merged(node)):
            node.kind, node.children = merged
        waiting = [child for child in node.children if child.children and child not in done]
        stack += waiting
        if not waiting and stack.pop() not in done:
            done.add(node)
            node.depth = 1 + max(child.depth for child in node.children)
            node.table = np.eye(node.width) if node.table is None else node.table
            yield node


def _merged(node: _Node) -> tuple[str, list[_Node]] | None:
    if len(node.children) == 1 and node.children[0].table is None and node.children[0].children:
        return node.children[0].kind, node.children[0].children
    return None
