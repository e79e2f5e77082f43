"""The training loop, with the NoFlo paper's recipe as its defaults."""

import math
import time
import zlib
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.precision import as_dtype, dtype_name, strict
from pcnum.arithmetic.schemes import NoFlo, Scheme, check_scheme
from pcnum.arithmetic.step import Adam, Stepper
from pcnum.files import StrPath, checksum
from pcnum.inference import bits_per_dimension
from pcnum.kernels import choose_counter, choose_evaluator, choose_stepper
from pcnum.limits import MAX_SEED, positive_number, require_memory, whole_number
from pcnum.model.circuit import Circuit, resolve_device
from pcnum.model.evidence import Evidence
from pcnum.training.diagnosis import NonFiniteLoss, find_cause, spoiled_layer
from pcnum.training.em import EM, EmStepper, RunningCounts, SmoothedAdamStepper
from pcnum.training.smoothing import Smoothing, Spreader, category_frequencies
from pcnum.training.state import Run, fingerprint, shelf

PAPER_SCHEME, PAPER_LR = NoFlo(), 0.05


def fit(
    circuit: Circuit,
    x: Any,
    scheme: Scheme = PAPER_SCHEME,
    lr: float = PAPER_LR,
    batch_size: int = 50,
    epochs: int = 50,
    patience: int = 5,
    validation: float = 0.05,
    seed: int = 0,
    *,
    em: EM | None = None,
    smoothing: Smoothing | None = None,
    observed: Any = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    checkpoint: StrPath | None = None,
    progress: bool = True,
    source: str = "unspecified",
) -> pd.DataFrame:
    """Maximise the likelihood of `x`, in place, and return one row for each epoch.

    The optimiser is Adam, or mini-batch EM if `em` is given. With either, `smoothing` shares the leaves' counts between
    neighbouring categories.

    The share `validation` of the inputs is held out. Training stops after `patience` epochs without a better
    validation loss, and the circuit keeps the best epoch's weights; with `validation=0` it keeps the last. It keeps
    them too if training is interrupted, or stops with `NonFiniteLoss`.

    The walk computes in `dtype`, by default that of the parameters. The file `checkpoint` is written after every
    epoch, and the same call resumes from it to the same result. `source` labels the data in the table.
    """
    evidence = Evidence(circuit, x, observed)
    scheme, dtype = check_scheme(scheme), as_dtype(dtype or circuit.leaves.logits.dtype)
    batch_size, epochs = whole_number("batch_size", batch_size), whole_number("epochs", epochs)
    patience, seed = whole_number("patience", patience), whole_number("seed", seed, 0, MAX_SEED)
    lr = positive_number("lr", lr)
    _check_options(lr, em, smoothing)
    train_rows, validation_rows = split_rows(len(evidence), validation, seed)
    steps = math.ceil(len(train_rows) / batch_size)
    _check_trainable(circuit)
    home, target = circuit.device, resolve_device(device, circuit.device)
    size = sum(table.logits.nbytes for table in circuit.tables)
    copies = (4 if smoothing and not em else 2) + (checkpoint is not None) + (target != home)
    require_memory(copies * size, "training this circuit", target)
    recipe: dict[str, Any] = {
        "scheme": scheme.name, "dtype": dtype_name(dtype), "lr": lr, "batch_size": batch_size,
        "validation": float(validation), "seed": seed,
        "optimiser": f"{em} over {epochs} epochs" if em else "Adam", "smoothing": repr(smoothing),
    }  # fmt: skip
    with ExitStack() as cleanup:
        cleanup.callback(circuit.to, home)
        circuit.to(target)
        stepper: Stepper
        state: Adam | RunningCounts
        if em or smoothing:
            counter = choose_counter(circuit, scheme, dtype, path)
            frequencies = category_frequencies(evidence, _batches(train_rows, 1024))
            spread = Spreader(smoothing.matrix(frequencies), circuit.leaves.logits) if smoothing else None
        if em:
            state = RunningCounts([torch.zeros_like(table.logits) for table in circuit.tables])
            stepper = EmStepper(circuit, counter, spread, em, state, frequencies, len(train_rows), epochs * steps - 1)
        elif smoothing and spread:
            stepper = SmoothedAdamStepper(circuit, counter, spread, state := Adam.start(circuit, lr))
        else:
            stepper = choose_stepper(circuit, scheme, dtype, state := Adam.start(circuit, lr), path)
        run = Run(circuit, state, recipe, cleanup.enter_context(shelf()))
        cleanup.callback(run.restore_kept)
        if checkpoint is not None:
            recipe |= _fingerprints(circuit, evidence) | {"scheme's settings": repr(scheme)}
            run.start = fingerprint(run.logits)
            if Path(checkpoint).exists():
                run.resume(checkpoint, epochs)
            else:
                run.save(checkpoint)  # so that a path that cannot be written costs no epoch

        def stop(rows: np.ndarray, stage: str) -> NonFiniteLoss:
            kept = f"the weights of epoch {run.kept_epoch}" if run.kept_epoch else "its starting weights"
            return NonFiniteLoss(
                f"the {stage} loss is not finite in epoch {len(run.history) + 1}: "
                f"{find_cause(circuit, scheme, dtype, evidence, rows)}. The circuit keeps {kept}."
            )

        def held_out_bpd(rows: np.ndarray, stage: str) -> float:
            evaluator = choose_evaluator(circuit, scheme, dtype, path)
            blocks = [evaluator.root(evidence.codes(block)) for block in _batches(rows, evaluator.block)]
            log_p = torch.cat(blocks)[:, 0].cpu()
            if not log_p.isfinite().all():
                raise stop(rows[~log_p.isfinite().numpy()], stage)
            return bits_per_dimension(log_p, circuit.variables)

        def train_epoch(epoch: int, bar: tqdm) -> dict[str, Any]:
            began, total = time.perf_counter(), 0.0
            stepper.reset()
            for rows in _batches(np.random.default_rng([seed, epoch]).permutation(train_rows), batch_size):
                loss = stepper.step(evidence.codes(rows))
                if not math.isfinite(loss):
                    raise stop(rows, "training")
                total += loss * len(rows)
                bar.update()
            if spoiled_layer(circuit) is not None:  # by the last update, which no further step has tried
                raise stop(rows, "training")
            if not len(validation_rows):
                held_out_bpd(rows, "training")  # the last update, too, must leave weights that work
            return {
                "epoch": epoch,
                "train_bpd": bits_per_dimension(-total / len(train_rows), circuit.variables),
                "validation_bpd": held_out_bpd(validation_rows, "validation") if len(validation_rows) else math.nan,
                "seconds": time.perf_counter() - began,
                "path": stepper.path,
                "device": target.type,
            }

        bar = tqdm(total=epochs * steps, initial=len(run.history) * steps, unit="step", disable=not progress)
        with bar, torch.no_grad(), strict(target):
            while len(run.history) < epochs and len(run.history) - run.kept_epoch < patience:
                run.finish_epoch(train_epoch(len(run.history) + 1, bar))
                bar.set_postfix({name: run.history[-1][name] for name in ("epoch", "train_bpd", "validation_bpd")})
                if checkpoint is not None:
                    run.save(checkpoint)
    history = pd.DataFrame(run.history).assign(scheme=scheme.name, dtype=dtype_name(dtype), source=source)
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


def _batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def _check_options(lr: float, em: EM | None, smoothing: Smoothing | None) -> None:
    for name, option, kind in (("em", em, EM), ("smoothing", smoothing, Smoothing)):
        if not (option is None or isinstance(option, kind)):
            raise ValueError(f"{name} must be None or made by pcnum.{kind.__name__}(), not {option!r}")
    if em and lr != PAPER_LR:
        raise ValueError("lr is Adam's, and EM does not use it; give EM its first_step and last_step instead")


def _check_trainable(circuit: Circuit) -> None:
    if circuit.heads != 1:
        raise ValueError(f"fit trains a density, whose root has one output; this root has {circuit.heads}")
    if any(p.dtype not in (torch.float32, torch.float64) for p in circuit.parameters()):
        raise ValueError("the parameters must be float32 or float64; to compute in less, pass `dtype`")
    if not any(p.requires_grad for p in circuit.parameters()):
        raise ValueError("every parameter is frozen (requires_grad is False), so there is nothing to train")
    circuit.check_parameters()


def _fingerprints(circuit: Circuit, evidence: Evidence) -> dict[str, Any]:
    """What tells a checkpoint of this circuit and data from one of another."""
    data = 0
    for rows in evidence.slices(1024):
        data = zlib.crc32(evidence.codes(rows).numpy().data, data)
    wiring = {str(number): torch.tensor(layer.child_regions) for number, layer in enumerate(circuit.layers)}
    sizes = ", ".join(f"{dtype_name(t.logits.dtype)} {list(t.logits.shape)}" for t in circuit.tables)
    return {"circuit": f"{sizes}, on the tree {checksum(wiring)}", "data": f"{len(evidence)} inputs, CRC {data:08x}"}
