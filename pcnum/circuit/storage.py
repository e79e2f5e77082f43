"""How a circuit is stored: as a state dict, with a mark of its structure, or as one safetensors file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from pcnum.circuit.columns import Columns
from pcnum.circuit.files import StrPath, read_tensors, write_tensors
from pcnum.circuit.layers import LAYERS, Layer
from pcnum.circuit.leaves import Leaves, restore_leaves
from pcnum.circuit.limits import NotEnoughMemory, warn
from pcnum.circuit.structures import Tree
from pcnum.circuit.weights import WeightTable, is_correction

if TYPE_CHECKING:
    from pcnum.circuit.circuit import Circuit

AnyCircuit = TypeVar("AnyCircuit", bound="Circuit")
MARK = "_extra_state"  # torch's name for what `get_extra_state` returns
_ASPECTS = ("tree", "kinds of layer", "scopes", "variance range or other settings of the leaves")

FORMAT, VERSION = "pcnum circuit", 3


class StateMismatch(ValueError, RuntimeError):
    """A state dict does not fit this circuit. It is a RuntimeError too, since that is what torch raises."""


def structure_mark(leaves: Leaves, layers: Sequence[Layer]) -> Tensor:
    """A row of fixed digits, then 16 hexadecimal digits of a hash for each of `_ASPECTS`.

    They are small whole numbers in the logits' dtype, so they survive when a state is cast, or averaged with another.
    """
    aspects = [
        [layer.child_regions.tolist() for layer in layers],
        [leaves.kind, *(layer.kind if layer.normalised else f"unnormalised {layer.kind}" for layer in layers)],
        leaves.scopes.tolist(),
        json.dumps({name: setting for name, setting in leaves.settings_as_json().items() if name != "scopes"}),
    ]
    rows = ["0123456789abcdef", *(hashlib.sha256(repr(aspect).encode()).hexdigest()[:16] for aspect in aspects)]
    digits = [[int(digit, 16) for digit in row] for row in rows]
    return torch.tensor(digits, dtype=leaves.logits.dtype, device=leaves.logits.device)


def prepare_loading(state: dict[str, Any], prefix: str, leaves: Leaves, layers: Sequence[Layer]) -> None:
    """Refuse a state of another structure. Otherwise, make `state` and the corrections fit, for torch to copy.

    A state without a mark, as the first release stored them, holds logits alone. Only its shapes can be checked.
    """
    tables: dict[str, WeightTable] = {f"{prefix}leaves.": leaves}
    tables |= {f"{prefix}inner.{n}.": layer for n, layer in enumerate(layers)}
    mark, marked = structure_mark(leaves, layers), prefix + MARK in state
    if marked:
        _check_mark(state[prefix + MARK], mark)
    for key, padding in ((f"{prefix}leaves.logits", 0), (f"{prefix}leaves.correction", 1)):
        if isinstance(state.get(key), Tensor):
            state[key] = leaves.repacked(state[key], padding)
    _check_tables(state, prefix, tables)
    if not marked and any(name + "logits" in state for name in tables):
        warn(
            f"the state dict has no {MARK}, so only its shapes were checked. It must be from a circuit of the same "
            "structure, built with the same seed",
        )
    state.setdefault(prefix + MARK, mark)
    for name, table in tables.items():
        if name + "correction" in state:
            table.correction = torch.ones_like(table.logits)
        elif marked and name + "logits" in state:
            table.correction = None
        elif table.correction is not None:
            state[name + "correction"] = table.correction


def _check_mark(given: Any, own: Tensor) -> None:
    if not isinstance(given, Tensor) or given.shape != own.shape:
        raise StateMismatch(f"the state dict's {MARK} is not the mark of a circuit's structure; nothing was loaded")
    # A program may have scaled and shifted every tensor. The row of fixed digits shows how.
    digits = given.cpu().double()
    digits = ((digits - digits[0, 0]) / (digits[0, -1] - digits[0, 0]) * 15).round()
    intact, *same = (digits == own.cpu()).all(1).tolist()
    if not intact:
        raise StateMismatch(
            f"the state dict's {MARK} has been altered, so its structure cannot be checked, and nothing was loaded. "
            "Leave that tensor as it is"
        )
    if not all(same):
        differing = " and ".join(aspect for aspect, equal in zip(_ASPECTS, same, strict=True) if not equal)
        raise StateMismatch(
            f"the state dict is from a circuit that differs in its {differing}, so nothing was loaded. "
            "Build this circuit with the same arguments and seed, or use Circuit.save and Circuit.load"
        )


def _check_tables(state: Mapping[str, Any], prefix: str, tables: Mapping[str, WeightTable]) -> None:
    for key, given in state.items():
        name, _, field = key.rpartition(".")
        if field not in ("logits", "correction") or not key.startswith((f"{prefix}leaves.", f"{prefix}inner.")):
            continue
        if name + "." not in tables:
            raise StateMismatch(f"the state dict holds {key}, and this circuit has no such layer; nothing was loaded")
        shape = list(tables[name + "."].logits.shape)
        found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
        if found != shape:
            raise StateMismatch(
                f"size mismatch for {key}: it is {found} in the state dict, and {shape} here; nothing was loaded"
            )
        if field == "correction" and not is_correction(given):
            raise StateMismatch(f"{key} must hold a factor near 1 for each logit; nothing was loaded")


def save_circuit(circuit: "Circuit", path: StrPath) -> None:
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
    # The oldest version that holds the circuit: 2 adds weights that are not normalised, and 3 packed leaves.
    version = 1 if circuit.normalised else 2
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
