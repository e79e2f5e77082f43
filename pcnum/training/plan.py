"""The set-up that `fit` and `fit_classifier` share. It checks their options, and changes nothing."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.precision import Precision, as_format, dtype_name
from pcnum.arithmetic.schemes import Scheme, check_scheme
from pcnum.circuit.arrays import TableValues
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.files import StrPath
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import MAX_SEED, share, whole_number
from pcnum.training.steppers import evaluate

DEFAULT = "default"  # in a history or a checkpoint, for a run that names no scheme


class Plan:
    """What to train, on which rows, and how. The arguments are those of `fit`."""

    def __init__(
        self,
        circuit: Circuit,
        x: Any,
        *,
        observed: Any,
        scheme: Scheme | None,
        dtype: Any,
        batch_size: int,
        epochs: int,
        validation: float,
        seed: int,
        device: str | torch.device | None,
        checkpoint: StrPath | None,
        progress: bool,
        source: str,
    ) -> None:
        self.circuit, self.evidence = circuit, Evidence(circuit, x, observed)
        self.columns: Any = x.columns if isinstance(x, TableValues) else None
        self.names: tuple[Any, ...] = x.names if isinstance(x, TableValues) else ()
        _check_trainable(circuit)
        self.scheme = None if scheme is None else check_scheme(scheme)
        self.dtype: Any = as_format(dtype or circuit.leaves.logits.dtype)
        self.scheme_name, self.scheme_settings = (DEFAULT, DEFAULT) if scheme is None else (scheme.name, repr(scheme))
        if scheme is None and isinstance(self.dtype, Precision):
            self.scheme = ExtendedRange()  # as in a query
        self.batch_size = whole_number("batch_size", batch_size)
        self.epochs = whole_number("epochs", epochs)
        self.seed = whole_number("seed", seed, 0, MAX_SEED)
        self.train_rows, self.validation_rows = split_rows(len(self.evidence), validation, self.seed)
        self.steps_per_epoch = math.ceil(len(self.train_rows) / self.batch_size)
        self.device = resolve_device(device, circuit.device)
        if not (checkpoint is None or isinstance(checkpoint, str | os.PathLike)):
            raise ValueError(f"checkpoint must be the name of a file, not {checkpoint!r}")
        self.checkpoint = None if checkpoint is None else Path(checkpoint)
        if pd.api.types.is_list_like(source) or callable(source):
            raise ValueError(f"source must be one label for the data, not a {type(source).__name__}")
        self.progress, self.source = bool(progress), source
        # A checkpoint stores these, and resumes only a run that has the same.
        self.recipe: dict[str, Any] = {
            "scheme": self.scheme_name,
            "dtype": dtype_name(self.dtype),
            "batch_size": self.batch_size,
            "validation": float(validation),
            "seed": self.seed,
        }

    def log_p(self, rows: np.ndarray, path: str) -> Tensor:
        """[rows, heads] on the CPU, in the run's arithmetic."""

        def codes(places: np.ndarray) -> Tensor:
            return self.evidence.codes(rows[places])

        return evaluate(self.circuit, codes, len(rows), self.scheme, self.dtype, path)[0].cpu()


def split_rows(count: int, validation: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `fit` trains on, and those that it holds out: at least one, unless `validation` is 0."""
    validation = share("validation", 0 if validation is False else validation)
    held_out = max(1, round(count * validation)) if validation else 0
    if count <= held_out:
        raise ValueError(f"x holds {count} inputs, which leaves none to train on with validation={validation}")
    order = np.random.default_rng([seed, 0]).permutation(count)
    return order[held_out:], order[:held_out]


def _check_trainable(circuit: Circuit) -> None:
    if any(p.dtype not in (torch.float32, torch.float64) for p in circuit.parameters()):
        raise ValueError("the parameters must be float32 or float64; to compute in less, pass `dtype`")
    if not any(p.requires_grad for p in circuit.parameters()):
        raise ValueError("every parameter is frozen (requires_grad is False), so there is nothing to train")
    if any(tensor.is_inference() for tensor in (*circuit.parameters(), *circuit.buffers())):
        raise ValueError("the circuit was made under torch.inference_mode(), so train copy.deepcopy(circuit) instead")
    circuit.check_parameters()
