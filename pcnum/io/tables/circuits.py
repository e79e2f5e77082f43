"""Circuits that fit a table, and remember its columns."""

import math
from dataclasses import replace
from typing import Any

from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.limits import MAX_CATEGORIES
from pcnum.circuit.structures import TABLE_TREES, image_tree, table_tree
from pcnum.io.tables.columns import Columns
from pcnum.io.tables.data import SOURCES
from pcnum.io.tables.read import read_data


def circuit_for(data: Any, components: int = 64, tree: str | None = None, *, seed: int = 0) -> Circuit:
    """Make an untrained circuit for a table. It remembers the table's columns, and reads other tables by them.

    A column with fewer labels than the widest gives its spare categories the probability 0.

    Args:
        data: Anything that `read_data` takes.
        components: The number of components in each region.
        tree: The name of a tree of `table_tree` or `image_tree`. By default "balanced", or "neighbor" for images.
        seed: The seed of the weights, and of a random tree.
    Returns:
        A float32 circuit with random weights.
    Example:
        >>> pets = pd.DataFrame({"pet": ["dog", "cat"], "tame": ["yes", "no"]})
        >>> circuit = pcnum.circuit_for(pets, components=4)
        >>> circuit.variables, circuit.categories
        (2, 2)
    """
    table = read_data(data)
    if table.columns.labels and not isinstance(data, SOURCES):
        raise ValueError(
            "this array's values are labels, and not the categories' numbers from 0, as a bare array's must be; "
            "give pcnum.read_data(array) here and wherever you would give the array"
        )
    if not table.categories:
        raise ValueError(f"{table.label} holds real numbers, which need Gaussian leaves, as pcnum.rat_spn makes them")
    shape = table.x.shape[1:]
    if len(shape) == 2 and tree not in TABLE_TREES:
        graph = image_tree(shape[0], shape[1], tree or "neighbor")
    else:
        graph = table_tree(math.prod(shape), tree or "balanced", seed=seed)
    circuit = Circuit.random(graph, components, table.categories, seed)
    set_columns(circuit, table.columns)
    return circuit


def set_columns(circuit: Circuit, columns: Columns | None) -> None:
    """Give a circuit its first columns, and take all mass from the categories that have no label."""
    if columns and not circuit.columns:
        circuit.columns = columns
        for logits, labels in zip(circuit.leaves.logits.detach(), columns.labels or (), strict=False):
            logits[len(labels) :] = -math.inf


def training_data(circuit: Circuit, x: Any) -> tuple[Any, Columns | None]:
    """`x`, and the columns that the circuit has after training on it: those of the first table that it meets."""
    if check_circuit(circuit).columns or not isinstance(x, SOURCES):
        return x, circuit.columns
    if circuit.categories:
        data = read_data(x, categories=min(max(2, circuit.categories), MAX_CATEGORIES))
    else:
        data = read_data(x, circuit)
    columns = data.columns.fitting(circuit.variables, circuit.leaves.sizes)
    return replace(data, columns=replace(columns, labels=None)), columns
