"""Circuits that fit a table, and remember its columns."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pcnum.circuit.chow_liu import CHOW_LIU, chow_liu_tree
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.hardware import default_device
from pcnum.circuit.leaves import CategoricalRegions, Leaves, MixedLeaves, StandardisedLeaves
from pcnum.circuit.limits import MAX_CATEGORIES, MAX_REAL, one_of
from pcnum.circuit.structures import IMAGE_TREES, TABLE_TREES, Tree, image_tree, table_tree
from pcnum.io.tables.columns import Columns, as_number
from pcnum.io.tables.data import SOURCES, Data
from pcnum.io.tables.matching import is_numbering
from pcnum.io.tables.read import read_data

VARIANCE_FLOOR = 1e-3  # of a real column's own variance
_WIDER = 2.0  # a Chow-Liu tree's uniform logits are multiplied by it. From [0, 1), its components stay alike


def circuit_for(data: Any, components: int = 64, tree: str | None = None, *, seed: int = 0) -> Circuit:
    """Make an untrained circuit for a table. It remembers the table's columns, and reads other tables by them.

    A column with fewer labels than the widest gives its spare categories the probability 0. A column of real numbers
    gets Gaussian leaves, which standardise it themselves, and keep at least 0.001 of its variance.

    Args:
        data: Anything that `read_data` takes.
        components: The number of components in each region.
        tree: "chow-liu", which is learned from the data and usually the best, or the name of a tree of `table_tree` or
            `image_tree`. By default "balanced", or "neighbor" for images.
        seed: The seed of the weights, and of a random tree.
    Returns:
        A float32 circuit with random weights.
    Example:
        >>> pets = pd.DataFrame({"pet": ["dog", "cat"], "tame": ["yes", "no"]})
        >>> circuit = pcnum.circuit_for(pets, components=4, tree="chow-liu")
        >>> circuit.variables, circuit.categories
        (2, 2)
    """
    table = read_data(data)
    if table.columns.labels and not isinstance(data, SOURCES) and not all(map(is_numbering, table.columns.labels)):
        raise ValueError(
            "this array's values are labels, and not the categories' numbers from 0, as a bare array's must be; "
            "give pcnum.read_data(array) here and wherever you would give the array"
        )
    shape, variables = table.x.shape[1:], math.prod(table.x.shape[1:])
    image_shape = (shape[0], shape[1]) if len(shape) == 2 else None
    x = table.x.cpu().numpy().reshape(-1, variables)
    observed = np.ones(x.shape, bool) if table.observed is None else table.observed.cpu().numpy().reshape(x.shape)
    if tree is not None:
        one_of("tree", tree, (CHOW_LIU, *TABLE_TREES, *(IMAGE_TREES if image_shape else ())))
    if tree == CHOW_LIU:
        ordered = [None not in map(as_number, table.columns.labels_of(place)) for place in range(variables)]
        graph = chow_liu_tree(x, observed, ordered, image_shape)
    elif image_shape and tree not in TABLE_TREES:
        graph = image_tree(*image_shape, tree or "neighbor")
    else:
        graph = table_tree(variables, tree or "balanced", seed=seed)
    categories = table.categories or max(2, *map(len, table.columns.labels or [()]))
    circuit = Circuit.random(graph, components, categories, seed)
    if tree == CHOW_LIU:
        for logits in circuit.parameters():
            logits.detach().mul_(_WIDER)
    if not table.categories:
        circuit = _with_gaussians(circuit, table, x, observed, seed)
    set_columns(circuit, table.columns)
    return circuit


def _with_gaussians(circuit: Circuit, table: Data, x: np.ndarray, observed: np.ndarray, seed: int) -> Circuit:
    """The circuit with Gaussians for its columns without labels. Each component starts at a quantile of its column."""
    is_real = np.array([not table.columns.labels_of(place) for place in range(circuit.variables)])
    labelled, real = np.flatnonzero(~is_real), np.flatnonzero(is_real)
    rng, components = np.random.default_rng(seed), circuit.leaves.logits.shape[2]
    logits, centres, scales = np.zeros((len(real), 2, components), np.float32), [], []
    for row, variable in zip(logits, real, strict=True):
        values = x[observed[:, variable], variable]
        if not len(values) or np.abs(values).max() > MAX_REAL:
            raise ValueError(f"column {table.columns.name(variable)!r} must have values, all within ±{MAX_REAL:g}")
        centres.append(values.mean())
        scales.append(values.std() if np.ptp(values) > 1 / MAX_REAL else 1.0)
        row[0] = (np.quantile(values, (rng.permutation(components) + 0.5) / components) - centres[-1]) / scales[-1]
    start = torch.from_numpy(logits).to(default_device())
    leaves: Leaves = StandardisedLeaves(start, None, real[:, None], centres, scales, VARIANCE_FLOOR)
    if len(labelled):
        leaves = MixedLeaves(
            [CategoricalRegions(circuit.leaves.logits.detach()[labelled], None, labelled[:, None]), leaves]
        )
    regions = np.r_[np.argsort(np.r_[labelled, real]), circuit.variables : circuit.starts[-1], -1]  # the last pads
    tree = Tree(0, tuple(regions[layer.child_regions] for layer in circuit.layers), circuit.image_shape)
    return Circuit(tree, [leaves, *((layer.logits.detach(), None) for layer in circuit.layers)])


def set_columns(circuit: Circuit, columns: Columns | None) -> None:
    """Give a circuit its first columns, and take all mass from the categories that have no label."""
    if columns and not circuit.columns:
        circuit.columns, leaves = columns, circuit.leaves
        for logits, variable in zip(leaves.logits.detach(), leaves.scopes[:, 0].tolist(), strict=True):
            if labels := columns.labels_of(variable):
                logits[len(labels) : leaves.sizes[variable]] = -math.inf


def training_data(circuit: Circuit, x: Any) -> tuple[Any, Columns | None]:
    """`x`, and the columns that the circuit has after training on it: those of the first table that it meets."""
    if check_circuit(circuit).columns or not isinstance(x, SOURCES):
        return x, circuit.columns
    if circuit.categories:
        data = read_data(x, categories=min(max(2, circuit.categories), MAX_CATEGORIES))
        if not data.categories:
            name = data.columns.name((data.columns.labels or ()).index(()))
            raise ValueError(
                f"column {name!r} of {data.label} holds real numbers, and a categorical leaf takes no measurements; "
                "pcnum.circuit_for makes a circuit that fits"
            )
    else:
        data = read_data(x, circuit)
    columns = data.columns.fitting(circuit.variables, circuit.leaves.sizes)
    return replace(data, columns=replace(columns, labels=None)), columns
