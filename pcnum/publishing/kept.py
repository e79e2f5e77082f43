"""Trained circuits that are kept between runs of a notebook, under a hash of all that decides their weights."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.hardware import describe
from pcnum.experiments.sweep import origin

Fit = Callable[..., pd.DataFrame]
_PACKAGE = Path(__file__).parents[1]
_NEVER_TRAIN = ("cli", "plots", "publishing")  # rooms


def _hash_of_code() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {np.__version__}".encode())
    for file in sorted(_PACKAGE.rglob("*.py")):
        if file.relative_to(_PACKAGE).parts[0] not in _NEVER_TRAIN:
            digest.update(file.read_bytes())
    return digest.hexdigest()


_CODE = _hash_of_code()  # as it is on import, since a later edit does not change what runs


def folder_for(kept: Path, device: str) -> Path:
    """The folder in `kept` for circuits that this code trains on this hardware."""
    return kept / hashlib.sha256(f"{_CODE} {describe(device)}".encode()).hexdigest()[:12]


def is_ours(thing: Any) -> bool:
    """Whether pcnum defines this function or class. A reader's own code can change without our seeing it."""
    return str(getattr(thing, "__module__", "")).split(".")[0] == "pcnum"


class _Unknown(Exception):
    """An argument whose effect on training cannot be told from its value."""


def _identity(value: Any) -> Any:
    """What JSON can hold of an argument, such that equal identities train alike."""
    if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device):
        return repr(value)
    if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:  # which NumPy lacks
        value = value.detach().cpu().numpy()
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return [str(value.dtype), value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()]
    if type(value) in (list, tuple):
        return [_identity(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _identity(item) for name, item in value.items()}
    if is_dataclass(value) and is_ours(type(value)):
        return [type(value).__name__, _identity({field.name: getattr(value, field.name) for field in fields(value)})]
    raise _Unknown


def _name_of_call(fit: Fit, circuit: Circuit, x: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    """A hash of the start, the data and the options, or "" if something else may decide the result."""
    if not is_ours(fit) or type(circuit) is not Circuit or isinstance(x, str) or options.get("checkpoint"):
        return ""
    trainable = [logits.requires_grad for logits in circuit.parameters()]
    try:
        call = _identity([fit.__name__, circuit.state_dict(), circuit.device, trainable, x, arguments, options])
    except _Unknown:
        return ""
    return hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()[:32]


def fit_once(fit: Fit, kept: Path, circuit: Circuit, /, x: Any, *arguments: Any, **options: Any) -> pd.DataFrame:
    """Call `fit`, or give the circuit the weights that the same call gave before. Its notes get the history.

    A call that warns is never kept, so that it warns again.
    """
    device = str(options.get("device") or check_circuit(circuit).device)
    name = _name_of_call(fit, circuit, x, arguments, options)
    file = folder_for(kept, device) / f"{name}.safetensors"
    if name and file.exists():
        earlier = Circuit.load(file)
        circuit.load_state_dict(earlier.state_dict())
        circuit.notes |= {key: earlier.notes[key] for key in ("history", "origin")}
        return pd.DataFrame(earlier.notes["history"])
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = fit(circuit, x, *arguments, **options)
    finally:
        for warning in caught:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    circuit.notes |= {"history": history.to_dict("list"), "origin": origin(device)}
    if name and not caught:
        circuit.save(file)
    return history
