"""Smoothness and decomposability where regions may be shared, in time and memory that are linear in the circuit.

A set of variables for each region would grow with the square of a chain's depth. So each variable gets a random 128-bit
key, and a region holds only the sum of its variables' keys. Partitions with equal sums hold the same variables equally
often, except by a chance of 2**-100 or less. Then one walk down from the root shows that none is held twice.
"""

import random

import numpy as np

from pcnum.circuit.limits import MAX_VARIABLES
from pcnum.circuit.structures import Tree

OVERLAP = "scopes overlap, so the circuit is not decomposable"


def check_scopes(tree: Tree, leaves: np.ndarray) -> None:
    """Check the layers of `tree` above leaves that hold the variables `leaves` [regions, width], padded with -1."""
    graph = _Graph(leaves)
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


class _Graph:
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
