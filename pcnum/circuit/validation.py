"""What makes arrays a circuit. Every message names the region at fault."""

import random
from collections.abc import Sequence

import numpy as np

from pcnum.circuit.layers import LAYERS
from pcnum.circuit.limits import MAX_COMPONENTS, MAX_VARIABLES, whole_number
from pcnum.circuit.structures import Tree

_MOST_FACTORS = 16

OVERLAP = "scopes overlap, so the circuit is not decomposable"


def check_structure(shapes: Sequence[tuple[int, ...]], tree: Tree) -> None:
    """Check that the layers form one graph of regions, which is smooth and decomposable.

    `shapes` are [regions, components, parameters] for the leaves, then [regions, outputs, inputs].
    Without `tree.scopes`, leaf v holds variable v.
    """
    if len(shapes[0]) != 3 or 0 in shapes[0]:
        raise ValueError(f"leaves must be [variables, components, categories], none of them 0, not {list(shapes[0])}")
    leaves = shapes[0][0]
    whole_number("the number of components", max(shape[1] for shape in shapes if len(shape) == 3), 0, MAX_COMPONENTS)
    if tree.scopes is None and leaves > MAX_VARIABLES:
        raise ValueError(f"a circuit has at most {MAX_VARIABLES:,} variables, not {leaves:,}")
    if not tree.layers:
        raise ValueError("a circuit needs at least one layer above its leaves, the root")
    widths = [shapes[0][1]] * leaves
    parents: dict[int, int] = {}
    may_share = "mixture" in tree.kinds  # a mixture's partitions may share regions
    for layer, (rows, kind, shape) in enumerate(zip(tree.layers, tree.layer_kinds, shapes[1:], strict=True), start=1):
        first = len(widths)
        _check_layer(rows, kind, shape, f"layer {layer}, which starts at region {first}")
        for region, row in enumerate(rows.reshape(len(rows), -1).tolist(), start=first):
            where = f"region {region} (layer {layer})"
            if all(child == -1 for child in row):
                raise ValueError(f"{where} has no children")
            for child in (child for child in row if child != -1):
                if not 0 <= child < first:
                    raise ValueError(f"{where} has the child {child}, but earlier layers hold regions 0 to {first - 1}")
                inputs = widths[child]
                if kind != "elementwise":
                    inputs = inputs ** rows.shape[-1] * (len(row) // rows.shape[-1])
                if inputs != shape[2]:
                    products = "" if kind == "elementwise" else f" components, which make {inputs} products"
                    raise ValueError(
                        f"{where} takes {shape[2]} inputs, but its child {child} has {widths[child]}{products}"
                    )
                if child in parents and not may_share:
                    raise ValueError(
                        f"{where} has the child {child}, which is already a child of region {parents[child]}: "
                        + OVERLAP
                    )
                parents[child] = region
        widths += [shape[1]] * len(rows)
    root = len(widths) - 1
    if len(tree.layers[-1]) != 1:
        raise ValueError(
            f"the last layer must hold the root alone, not regions {root + 1 - len(tree.layers[-1])} to {root}"
        )
    for region in range(root):
        if region not in parents:
            what = f"variable {region}" if region < leaves and tree.scopes is None else "its variables"
            raise ValueError(
                f"region {region} is nobody's child, so the scope of the root, region {root}, lacks {what}"
            )
    if tree.scopes is not None or may_share:  # otherwise one parent each is proof enough
        check_scopes(tree, np.arange(leaves)[:, None] if tree.scopes is None else tree.scopes)


def _check_layer(rows: np.ndarray, kind: str, shape: tuple[int, ...], where: str) -> None:
    if not isinstance(kind, str) or kind not in LAYERS:
        raise ValueError(f"{where}: unknown kind {kind!r}; choose from {', '.join(LAYERS)}")
    axes = ["regions", "partitions", "arity"] if kind == "mixture" else ["regions", "arity"]
    if rows.ndim != len(axes) or rows.size == 0 or rows.dtype.kind not in "iu":
        raise ValueError(f"{where}: children must be integers [{', '.join(axes)}], not {rows.dtype} {list(rows.shape)}")
    if len(shape) != 3 or 0 in shape or shape[0] != len(rows):
        raise ValueError(f"{where}: weights must be [{len(rows)} regions, outputs, inputs], not {list(shape)}")
    if kind != "elementwise" and ((rows < 0).any() or rows.shape[-1] > _MOST_FACTORS):
        raise ValueError(f"{where}: an outer product takes 1 to {_MOST_FACTORS} children, and no padding")


# Smoothness and decomposability where regions may be shared, in time and memory that are linear in the circuit.
#
# A set of variables for each region would grow with the square of a chain's depth. So each variable gets a random
# 128-bit key, and a region holds only the sum of its variables' keys. Partitions with equal sums hold the same
# variables equally often, except by a chance of 2**-100 or less. Then one walk down from the root shows that none is
# held twice.


def check_scopes(tree: Tree, leaves: np.ndarray) -> None:
    """Check the layers of `tree` above leaves that hold the variables `leaves` [regions, width], padded with -1."""
    graph = _FirstPartitions(leaves)
    rng = random.Random(0)
    variable_keys = {variable: rng.getrandbits(128) for variable in np.unique(leaves[leaves >= 0]).tolist()}
    keys = [sum(variable_keys[variable] for variable in scope) for scope in graph.leaves]
    sizes = [len(scope) for scope in graph.leaves]
    for layer, rows in enumerate(tree.layers, start=1):
        for padded in rows.reshape(len(rows), -1, rows.shape[-1]).tolist():
            partitions = [[child for child in row if child >= 0] for row in padded]
            region = graph.add(partitions[0], layer)
            sums = {sum(keys[child] for child in children) for children in partitions}
            sizes.append(sum(sizes[child] for child in partitions[0]))
            if len(sums) > 1 or sizes[-1] > len(variable_keys):
                first, *others = (graph.variables(region, children) for children in partitions)
                odd = next(first ^ other for other in others if other != first)
                raise ValueError(
                    f"{graph.name(region)} is not smooth: only some of its partitions hold variable {min(odd)}"
                )
            keys.append(sums.pop())
    root = len(keys) - 1
    held = graph.variables(root, graph.children[root])
    lacking = set(range(max(held))) - held
    if lacking:
        raise ValueError(f"no leaf holds variable {min(lacking)}")


class _FirstPartitions:
    """Each region's first partition. Below a leaf are its variables, numbered -1, -2, ... to tell them from regions."""

    def __init__(self, leaves: np.ndarray) -> None:
        self.leaves = [[variable for variable in row if variable != -1] for row in leaves.tolist()]
        for region, scope in enumerate(self.leaves):
            if not scope or len(set(scope)) != len(scope) or not 0 <= min(scope) <= max(scope) < MAX_VARIABLES:
                raise ValueError(
                    f"the scope of region {region} must list one or more different variables, "
                    f"from 0 to {MAX_VARIABLES - 1:,}, and -1 for padding"
                )
        self.children = [[-1 - variable for variable in scope] for scope in self.leaves]
        self.layers = [0] * len(self.leaves)

    def add(self, children: list[int], layer: int) -> int:
        self.children.append(children)
        self.layers.append(layer)
        return len(self.children) - 1

    def name(self, region: int) -> str:
        return f"region {region} (layer {self.layers[region]})"

    def variables(self, top: int, partition: list[int]) -> set[int]:
        """The variables under one partition of the region `top`. Reaching anything by two ways is an error."""
        parents: dict[int, int] = {}
        waiting = [(top, partition)]
        while waiting:
            region, children = waiting.pop()
            for child in children:
                if child in parents:
                    one, other = region, parents[child]
                    while one != other:  # climb to where the two ways part; a parent has the higher number
                        one, other = parents[min(one, other)], max(one, other)
                    raise ValueError(f"{self.name(one)} multiplies children that share a variable: {OVERLAP}")
                parents[child] = region
                if child >= 0:
                    waiting.append((child, self.children[child]))
        return {-1 - node for node in parents if node < 0}
