"""What all training shares: the split, the loop over epochs, and its checkpoint."""

import zlib
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.precision import dtype_name, strict
from pcnum.arithmetic.schemes import Scheme
from pcnum.evidence import Evidence
from pcnum.files import StrPath, checksum
from pcnum.model.circuit import Circuit
from pcnum.model.leaves import GaussianLeaves
from pcnum.training.state import Run, fingerprint


def run_epochs(
    run: Run,
    train_epoch: Callable[[int, tqdm], dict[str, Any]],
    epochs: int,
    patience: int,
    steps: int,
    checkpoint: StrPath | None,
    progress: bool,
) -> pd.DataFrame:
    """Train from where the checkpoint stands, and return the history. However it ends, the best weights are left."""
    try:
        if checkpoint is not None:
            run.start = fingerprint(run.logits)
            if Path(checkpoint).exists():
                run.resume(checkpoint, epochs)
            else:
                run.save(checkpoint)  # so that a path that cannot be written costs no epoch
        bar = tqdm(total=epochs * steps, initial=len(run.history) * steps, unit="step", disable=not progress)
        with bar, torch.no_grad(), strict(run.circuit.device):
            while len(run.history) < epochs and len(run.history) - run.kept_epoch < patience:
                run.finish_epoch(train_epoch(len(run.history) + 1, bar))
                bar.set_postfix(dict(list(run.history[-1].items())[:3]))
                if checkpoint is not None:
                    run.save(checkpoint)
    finally:
        run.restore_kept()
    history = pd.DataFrame(run.history)
    history.insert(3, "kept", history["epoch"] == run.kept_epoch)
    return history


def split_rows(count: int, validation: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `fit` trains on, and those that it holds out: at least one, unless `validation` is 0."""
    if not (isinstance(validation, Real) and 0 <= float(validation) < 1):
        raise ValueError(f"validation must be a share of the inputs, from 0 up to but not including 1: {validation!r}")
    held_out = max(1, round(count * float(validation))) if validation else 0
    if count <= held_out:
        raise ValueError(f"x holds {count} inputs, which leaves none to train on with validation={validation}")
    order = np.random.default_rng([seed, 0]).permutation(count)
    return order[held_out:], order[:held_out]


def batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def check_trainable(circuit: Circuit) -> None:
    if any(p.dtype not in (torch.float32, torch.float64) for p in circuit.parameters()):
        raise ValueError("the parameters must be float32 or float64; to compute in less, pass `dtype`")
    if not any(p.requires_grad for p in circuit.parameters()):
        raise ValueError("every parameter is frozen (requires_grad is False), so there is nothing to train")
    circuit.check_parameters()


def fingerprints(circuit: Circuit, evidence: Evidence, scheme: Scheme) -> dict[str, Any]:
    """What tells a checkpoint of this circuit and data from one of another."""
    data = 0
    for rows in evidence.slices(1024):
        data = zlib.crc32(evidence.codes(rows).numpy().data, data)
    wiring = {str(number): torch.tensor(layer.child_regions) for number, layer in enumerate(circuit.layers)}
    if isinstance(circuit.leaves, GaussianLeaves):
        wiring |= {"scopes": circuit.leaves.scopes, "range": torch.tensor(circuit.leaves.variance_range or ())}
    sizes = ", ".join(f"{dtype_name(t.logits.dtype)} {list(t.logits.shape)}" for t in circuit.tables)
    return {
        "circuit": f"{sizes}, on the tree {checksum(wiring)}",
        "data": f"{len(evidence)} inputs, CRC {data:08x}",
        "scheme's settings": repr(scheme),
    }
