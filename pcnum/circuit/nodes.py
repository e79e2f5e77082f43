"""Nodes that point to their children, sorted into a circuit's layers. `Graph` and the converters all end here."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.leaves import Binomials, Categoricals, Gaussians, Histograms

_NEAR_ONE = 1e-14  # what a float64 softmax leaves of a row's sum
_FEW = 8  # children; the products with at most so many share a layer
_BAND = 1e-290  # the least weight of a leaf over its largest, with room for dividing by the number of weights
TOO_SMALL = "below 2e-308, where float64 would lose its digits or make it 0"


class Leaf(NamedTuple):
    """One region's share of the arrays of the type `arrays`: the fields for all its components, and those for each."""

    arrays: type
    variable: int
    shared: dict[str, Any]
    own: dict[str, np.ndarray]


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One region of `width` components: a `leaf`, or a layer's `kind` of products under `weights` [outputs, inputs].

    The products of a "mixture" are its children's components in turn. Without weights, the products are the outputs.
    """

    name: str
    width: int
    kind: str = "elementwise"
    children: Sequence["Node"] = field(default_factory=tuple)
    weights: np.ndarray | None = None
    leaf: Leaf | None = None

    def __repr__(self) -> str:
        return f"Node({self.name!r})"


def weighted(name: str, child: Node, weights: np.ndarray) -> Node:
    return Node(name, len(weights), "elementwise", [child], weights)


def categorical_node(name: str, variable: int, table: np.ndarray) -> Node:
    """From [components, categories]. A row that does not sum to 1 is a distribution under a weight."""
    return _with_mass(name, table, Categoricals, variable, {})


def histogram_node(name: str, variable: int, breaks: np.ndarray, masses: np.ndarray, whole: bool) -> Node:
    return _with_mass(name, masses, Histograms, variable, {"breaks": breaks, "whole": whole})


def binomial_node(name: str, variable: int, trials: int, p: np.ndarray, q: np.ndarray) -> Node:
    return Node(
        name, len(p), leaf=Leaf(Binomials, variable, {"variables": variable, "trials": trials}, {"p": p, "q": q})
    )


def gaussian_node(name: str, variable: int, means: np.ndarray, variances: np.ndarray) -> Node:
    own = {"means": means[:, None], "variances": variances[:, None]}
    return Node(name, len(means), leaf=Leaf(Gaussians, variable, {"scopes": [variable]}, own))


def _with_mass(name: str, table: np.ndarray, arrays: type, variable: int, shared: dict[str, Any]) -> Node:
    def distribution(weights: np.ndarray) -> Node:
        masses = weights.sum(1, keepdims=True)
        shares = np.divide(weights, masses, np.full(weights.shape, 1 / weights.shape[1]), where=masses > 0)
        leaf = Leaf(arrays, variable, {"variables": variable, **shared}, {"probabilities": shares})
        return Node(name, len(weights), leaf=leaf)

    masses = table.sum(1, keepdims=True)
    if np.abs(masses - 1).max() < _NEAR_ONE:
        return distribution(table)
    if ((table == 0) | (table >= masses * sys.float_info.min)).all():
        return weighted(name, distribution(table), np.diag(masses[:, 0]))
    # Some weight's share of the mass would underflow, so the leaf becomes a sum of leaves, one for each band of sizes.
    bands = []
    while table.any():
        bands.append(np.where(table >= table.max(1, keepdims=True) * _BAND, table, 0))
        table = table - bands[-1]
    weights = np.hstack([np.diag(band.sum(1)) for band in bands])
    return Node(name, len(table), "mixture", list(map(distribution, bands)), weights)


def from_logs(name: str, logs: Tensor, function: Callable[[Tensor], Tensor]) -> np.ndarray:
    """The weights that `function` makes of another library's logarithms, such as their exponentials or softmax."""
    weights = function(logs)
    if (weights[logs.isfinite()] < sys.float_info.min).any():
        raise ValueError(f"cannot convert {name}: one of its weights is not 0, but {TOO_SMALL}")
    return weights.numpy()


def children_first(root: Node) -> list[Node]:
    """Every node under the root once, and the root last."""
    order, seen, stack = [], {root}, [(root, iter(root.children))]
    while stack:
        node, children = stack[-1]
        child = next((child for child in children if child not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append((child, iter(child.children)))
    return order


def from_model(root: Node, image_shape: tuple[int, int] | None, pack: bool) -> Circuit:
    """The circuit of another library's model. Each sum takes in the product below it, which changes the nodes."""
    nodes = children_first(root)
    for node in nodes:
        below = node.children[0] if len(node.children) == 1 and node.kind == "elementwise" else None
        if below and below.children and below.weights is None:
            node.kind, node.children = below.kind, below.children
    normalised = all(node.weights is None or np.abs(node.weights.sum(1) - 1).max() < _NEAR_ONE for node in nodes)
    return assemble(root, image_shape, normalised, pack)[0]


def assemble(
    root: Node, image_shape: tuple[int, int] | None, normalised: bool, pack: bool = False
) -> tuple[Circuit, list[str]]:
    """The circuit, and the name of each of its regions.

    Nodes of one depth, kind and shape share a layer. With `pack`, a variable's leaves of one kind share a region.
    """
    nodes = children_first(root if root.children else Node(root.name, root.width, children=[root]))
    leaves, names, regions, selections = _leaves([node for node in nodes if node.leaf], pack)
    depths, groups = dict.fromkeys(regions, 0), defaultdict(list)
    for node in (selections.get(node, node) for node in nodes if node not in regions):
        children = [selections.get(child, child) for child in node.children]
        depths[node] = 1 + max(map(depths.__getitem__, children))
        count, inputs = len(children), children[0].width
        if node.kind != "outer" and (inputs == 1 or node.kind == "elementwise"):  # so that few layers hold them all
            count = 2 ** (max(count, 1 if node.kind == "mixture" else _FEW) - 1).bit_length()
        groups[depths[node], node.kind, node.width, inputs, count].append((node, children))
    layers = []
    for (_, kind, outputs, inputs, count), members in sorted(groups.items()):
        most = max(len(children) for _, children in members)
        rows: np.ndarray = np.full((len(members), most), -1)
        weights = np.zeros(
            (len(members), outputs, {"mixture": most * inputs, "outer": inputs**count}.get(kind, inputs))
        )
        identity = np.eye(outputs if any(node.weights is None for node, _ in members) else 0)
        for place, (node, children) in enumerate(members):
            rows[place, : len(children)] = [regions[child] for child in children]
            table = identity if node.weights is None else node.weights
            weights[place, :, : table.shape[1]] = table
            regions[node] = len(names)
            names.append(node.name)
        if kind == "mixture":  # a shorter sum repeats its first child, with the weight 0
            rows = np.where(rows < 0, rows[:, :1], rows)[..., None]
        layers.append((rows, weights, kind))
    return Circuit.from_arrays(leaves, layers, image_shape=image_shape, normalised=normalised), names


def _leaves(nodes: list[Node], pack: bool) -> tuple[Any, list[str], dict[Node, int], dict[Node, Node]]:
    """The leaves' arrays and names, the region of each, and the node that stands in for a leaf that is part of one.

    All regions are as wide as the widest, so a narrower leaf is padded, and weights of 0 and 1 select its components.
    """
    sharing = defaultdict(list)
    for place, node in enumerate(nodes):
        leaf = node.leaf
        assert leaf is not None
        shapes = [array.shape[1:] for array in leaf.own.values()]
        sharing[leaf.arrays.__name__, str(shapes), leaf.variable, repr(leaf.shared) if pack else place].append(node)
    width = max(sum(node.width for node in members) for members in sharing.values())
    keys = sorted(sharing)
    is_table = {key[0] for key in keys} == {"Categoricals"} and sorted(key[2] for key in keys) == list(range(len(keys)))
    if pack and is_table:
        keys.sort(key=lambda key: key[2])
    names: list[str] = []
    parts, regions, selections = defaultdict(list), {}, {}
    for key in keys:
        members, first = sharing[key], 0
        leaves = [node.leaf for node in members if node.leaf]
        own = {name: np.concatenate([leaf.own[name] for leaf in leaves]) for name in leaves[0].own}
        parts[leaves[0].arrays, key[1]].append(
            leaves[0].shared | {name: array[np.arange(width) % len(array)] for name, array in own.items()}
        )
        whole = members[0] if members[0].width == width else Node(members[0].name, width)
        regions[whole] = len(names)
        names.append(whole.name)
        for node in members:
            if node is not whole:
                selections[node] = weighted(node.name, whole, np.eye(node.width, width, first))
            first += node.width
    arrays = [
        kind(**{name: np.array([row[name] for row in rows]) for name in rows[0]}) for (kind, _), rows in parts.items()
    ]
    return _table(arrays) if pack and is_table else arrays, names, regions, selections


def _table(parts: list[Categoricals]) -> np.ndarray:
    """One leaf for each variable, as the kernels take them. A variable's spare categories get the probability 0."""
    shapes = np.array([part.probabilities.shape for part in parts])
    table = np.zeros((shapes[:, 0].sum(), *shapes[:, 1:].max(0)))
    for variables, probabilities in parts:
        table[variables, :, : probabilities.shape[2]] = probabilities
    return table
