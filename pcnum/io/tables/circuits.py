"""Where a table meets a circuit: a circuit that fits it, and the arrays that a query takes in its place."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.circuit.arrays import TableValues, as_numpy
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.columns import Columns, as_number, set_columns
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.hardware import default_device
from pcnum.circuit.leaves import CategoricalRegions, Leaves, MixedLeaves, StandardisedLeaves
from pcnum.circuit.limits import MAX_CATEGORIES, MAX_REAL, one_of, warn
from pcnum.circuit.structures import CHOW_LIU, IMAGE_TREES, TABLE_TREES, Tree, chow_liu_tree, image_tree, table_tree
from pcnum.io.tables.labels import is_numbering, quoted
from pcnum.io.tables.read import SOURCES, Data, DataWarning, read_data, variable_places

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
    for row, variable in zip(logits, real.tolist(), strict=True):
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


def training_arrays(circuit: Circuit, x: Any, **masks: Any) -> dict[str, Any]:
    """As `as_arrays`. A table also brings its columns, which training gives to a circuit that has none."""
    data, columns = _training_data(circuit, x)
    arrays = as_arrays(circuit, data, **masks)
    if isinstance(x, SOURCES):
        names = tuple(x.columns) if isinstance(x, pd.DataFrame) else ()
        arrays["x"] = replace(arrays["x"], columns=columns, names=names)
    return arrays


def _training_data(circuit: Circuit, x: Any) -> tuple[Any, Columns | None]:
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


def as_arrays(circuit: Circuit, x: Any, **masks: Any) -> dict[str, Any]:
    """`x` and the masks, by their names. Arrays and tensors pass as they are, and a table's gaps become its mask."""
    columns, reordered, values = check_circuit(circuit).columns or Columns(), False, x
    if isinstance(x, SOURCES):
        data = read_data(x, circuit)
        columns, reordered = data.columns, data.reordered and data is not x
        present = None if data.observed is None else as_numpy(data.observed, "observed")
        values = TableValues(as_numpy(data.x, "x"), present)
    for name, mask in masks.items():
        both_frames = isinstance(x, pd.DataFrame) and isinstance(mask, pd.DataFrame)
        if both_frames and not x.index.equals(mask.index) and x.index.isin(mask.index).all():
            raise ValueError(
                f"the rows of x and `{name}` could be paired in order or by their index, which differs; "
                f"give {name}.set_axis(x.index) for the first, or {name}.loc[x.index] for the second"
            )
        if isinstance(mask, pd.DataFrame | pd.Series) and not is_numbering(names := list(map(str, mask.axes[-1]))):
            try:
                places = variable_places(names, columns, circuit.variables)
            except ValueError as error:
                raise ValueError(f"cannot match `{name}` to the variables: {error}") from error
            masks[name] = (mask.iloc[:, places] if isinstance(mask, pd.DataFrame) else mask.iloc[places]).to_numpy()
        elif reordered and mask is not None and np.diff(np.atleast_1d(as_numpy(mask, name))).any():
            raise ValueError(
                f"x has its columns in another order than the circuit, and `{name}` has no names, so it could be in "
                "either order; give it as a data frame or a Series with the columns' names"
            )
    if x is not None and not isinstance(values, TableValues) and columns.has_two_readings:
        _check_bare_array(x, Evidence(circuit, x, masks.get("observed")), columns)
    return {"x": values, **masks}


def _check_bare_array(x: Any, evidence: Evidence, columns: Columns) -> None:
    """Refuse a NumPy array that is valid both as categories and as labels, and means something else as each.

    A data frame's `to_numpy` gives labels. pcnum gives categories as tensors, so a tensor or a list holds those.
    """
    cells = evidence.x.reshape(len(evidence), evidence.variables)
    observed = np.ones(cells.shape, bool) if evidence.observed is None else evidence.observed.reshape(cells.shape)
    marks = [number for number in map(as_number, columns.missing) if number is not None]
    names = []
    for place in range(evidence.variables):
        values, labels = cells[observed[:, place], place], columns.labels_of(place)
        codes = {number: code for code, number in enumerate(map(as_number, labels)) if number is not None}
        if labels and not np.isin(values, [*codes, *marks]).all():
            return  # no table of labels holds this column
        moved = [number for number, code in codes.items() if number != code]
        if np.isin(values, moved + marks).any():
            names.append(columns.name(place))
    if names and isinstance(x, np.ndarray):
        raise ValueError(
            f"x is a bare array that could hold labels or categories' numbers, and these differ in {quoted(names)}; "
            "give pcnum.read_data(x, circuit) for labels, or torch.as_tensor(x) for categories"
        )
    if names:
        warn(f"x is read as categories' numbers, which differ from the labels in {quoted(names)}", DataWarning)
