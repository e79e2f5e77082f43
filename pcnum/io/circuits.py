"""A circuit as one safetensors file. docs/formats.md describes it."""

from dataclasses import asdict
from typing import Any, TypeVar

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.layers import LAYERS
from pcnum.circuit.leaves import restore_leaves
from pcnum.circuit.limits import NotEnoughMemory
from pcnum.circuit.structures import Tree
from pcnum.io.files import StrPath, read_tensors, write_tensors
from pcnum.io.tables.columns import Columns

FORMAT, VERSION = "pcnum circuit", 3
AnyCircuit = TypeVar("AnyCircuit", bound=Circuit)


def save_circuit(circuit: Circuit, path: StrPath) -> None:
    circuit.check_parameters(in_range=False)
    tensors = {}
    for number, layer in enumerate(circuit.layers, start=1):
        tensors[f"{number}.children"] = torch.tensor(layer.child_regions, device="cpu")
    for number, table in enumerate(circuit.tables):
        tensors[f"{number}.logits"] = table.logits
        if table.correction is not None:
            tensors[f"{number}.correction"] = table.correction
    header: dict[str, Any] = {"kinds": circuit.kinds, "image_shape": circuit.image_shape, "notes": circuit.notes}
    for name, setting in circuit.leaves.settings().items():
        if isinstance(setting, Tensor):
            tensors[f"0.{name}"] = setting
        else:
            header[name] = setting
    if circuit.columns:
        header["columns"] = asdict(circuit.columns.fitting(circuit.variables, circuit.leaves.sizes))
    if not circuit.normalised:
        header["normalised"] = [layer.normalised for layer in circuit.layers]
    version = 1 if circuit.normalised else 2  # the oldest that holds the circuit
    if list(circuit.leaves.logits.shape) != circuit.leaves.padded_shape:
        version = 3
    write_tensors(path, FORMAT, version, tensors, header)


def load_circuit(cls: type[AnyCircuit], path: StrPath) -> AnyCircuit:
    tensors, header = read_tensors(path, FORMAT, VERSION)
    try:
        (leaf_kind, *kinds), shape, notes = (header.pop(name) for name in ("kinds", "image_shape", "notes"))
        columns, normalised = header.pop("columns", None), header.pop("normalised", [True] * len(kinds))
        if set(kinds) - set(LAYERS):
            raise ValueError(f"this release does not know the kinds of layer {kinds}")
        tables = [(tensors.pop(f"{n}.logits"), tensors.pop(f"{n}.correction", None)) for n in range(len(kinds) + 1)]
        children = tuple(tensors.pop(f"{n + 1}.children").numpy() for n in range(len(kinds)))
        settings = header | {name.removeprefix("0."): tensor for name, tensor in tensors.items()}  # all that is left
        leaves = restore_leaves(leaf_kind, *tables[0], settings)
        layers = [(*table, flag) for table, flag in zip(tables[1:], normalised, strict=True)]
        circuit = cls(Tree(0, children, shape, kinds=tuple(kinds)), [leaves, *layers])
        circuit.notes = dict(notes)
        if columns is not None:
            circuit.columns = Columns(**columns).fitting(circuit.variables, circuit.leaves.sizes)
        circuit.check_parameters(in_range=False)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, NotEnoughMemory) or "allocate memory" in str(error):  # torch's has no class of its own
            raise
        raise ValueError(f"{path} does not hold a valid circuit: {error}") from error
    return circuit
