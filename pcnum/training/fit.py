"""Training a density, with the NoFlo paper's recipe as its defaults."""

import math
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.precision import as_dtype, dtype_name
from pcnum.arithmetic.schemes import NoFlo, Scheme, check_scheme
from pcnum.evidence import Evidence
from pcnum.files import StrPath
from pcnum.inference import bits_per_dimension
from pcnum.kernels import choose_evaluator
from pcnum.limits import MAX_SEED, positive_number, require_memory, whole_number
from pcnum.model.circuit import Circuit, resolve_device
from pcnum.tables import set_columns, training_data
from pcnum.training.adam import Adam
from pcnum.training.counts import choose_counter
from pcnum.training.diagnosis import NonFiniteLoss, find_cause, spoiled_layer
from pcnum.training.em import EM, EmStepper, RunningCounts, SmoothedAdamStepper
from pcnum.training.loop import batches, check_trainable, fingerprints, run_epochs, split_rows
from pcnum.training.smoothing import Smoothing, Spreader, category_frequencies
from pcnum.training.state import Run, shelf
from pcnum.training.steppers import Stepper, choose_stepper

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
    x, columns = training_data(circuit, x)
    evidence = Evidence(circuit, x, observed)
    scheme, dtype = check_scheme(scheme), as_dtype(dtype or circuit.leaves.logits.dtype)
    batch_size, epochs = whole_number("batch_size", batch_size), whole_number("epochs", epochs)
    patience, seed = whole_number("patience", patience), whole_number("seed", seed, 0, MAX_SEED)
    lr = positive_number("lr", lr)
    _check_options(circuit, lr, em, smoothing)
    train_rows, validation_rows = split_rows(len(evidence), validation, seed)
    steps = math.ceil(len(train_rows) / batch_size)
    check_trainable(circuit)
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
        set_columns(circuit, columns)
        circuit.to(target)
        stepper: Stepper
        state: Adam | RunningCounts
        if em or smoothing:
            counter = choose_counter(circuit, scheme, dtype, path)
            frequencies = category_frequencies(evidence, batches(train_rows, 1024))
            spread = Spreader(smoothing.matrix(frequencies), circuit.leaves.logits) if smoothing else None
        if em:
            state = RunningCounts([torch.zeros_like(table.logits) for table in circuit.tables])
            stepper = EmStepper(circuit, counter, spread, em, state, frequencies, len(train_rows), epochs * steps - 1)
        elif smoothing and spread:
            stepper = SmoothedAdamStepper(circuit, counter, spread, state := Adam.start(circuit, lr))
        else:
            stepper = choose_stepper(circuit, scheme, dtype, state := Adam.start(circuit, lr), path)
        run = Run(circuit, state, recipe, cleanup.enter_context(shelf()))

        def stop(rows: np.ndarray, stage: str) -> NonFiniteLoss:
            return run.failure(stage, find_cause(circuit, scheme, dtype, evidence, rows))

        def held_out_bpd(rows: np.ndarray, stage: str) -> float:
            evaluator = choose_evaluator(circuit, scheme, dtype, path)
            blocks = [evaluator.root(evidence.codes(block)) for block in batches(rows, evaluator.block)]
            log_p = torch.cat(blocks)[:, 0].cpu()
            if not log_p.isfinite().all():
                raise stop(rows[~log_p.isfinite().numpy()], stage)
            return bits_per_dimension(log_p, circuit.variables)

        def train_epoch(epoch: int, bar: tqdm) -> dict[str, Any]:
            began, total = time.perf_counter(), 0.0
            stepper.reset()
            for rows in batches(np.random.default_rng([seed, epoch]).permutation(train_rows), batch_size):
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

        if checkpoint is not None:
            recipe |= fingerprints(circuit, evidence, scheme)
        history = run_epochs(run, train_epoch, epochs, patience, steps, checkpoint, progress)
    return history.assign(scheme=scheme.name, dtype=dtype_name(dtype), source=source)


def _check_options(circuit: Circuit, lr: float, em: EM | None, smoothing: Smoothing | None) -> None:
    if circuit.heads != 1:
        raise ValueError(
            f"fit trains a density, whose root has one output; this root has {circuit.heads}. See fit_classifier"
        )
    if (em or smoothing) and not circuit.categories:
        raise ValueError("EM and smoothing need categorical leaves, and these are Gaussian")
    for name, option, kind in (("em", em, EM), ("smoothing", smoothing, Smoothing)):
        if not (option is None or isinstance(option, kind)):
            raise ValueError(f"{name} must be None or made by pcnum.{kind.__name__}(), not {option!r}")
    if em and lr != PAPER_LR:
        raise ValueError("lr is Adam's, and EM does not use it; give EM its first_step and last_step instead")
