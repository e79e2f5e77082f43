"""Training a classifier on cross-entropy, with dropout."""

import math
import time
import zlib
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from pcnum.arithmetic.plain import PlainEvaluator, block_size, gradient_walk, read_root
from pcnum.arithmetic.precision import as_dtype, dtype_name
from pcnum.arithmetic.schemes import NoFlo, Scheme, check_scheme
from pcnum.dropout.masks import MASKS, draw_mask
from pcnum.evidence import Evidence, check_labels
from pcnum.files import StrPath
from pcnum.limits import MAX_SEED, one_of, positive_number, require_memory, share, whole_number
from pcnum.model.circuit import Circuit, resolve_device
from pcnum.tables import set_columns, training_data
from pcnum.training.adam import Adam
from pcnum.training.diagnosis import find_cause, spoiled_layer
from pcnum.training.loop import batches, check_trainable, fingerprints, run_epochs, split_rows
from pcnum.training.state import Run, shelf
from pcnum.training.steppers import training_weights

_SCHEME = NoFlo()


def fit_classifier(
    circuit: Circuit,
    x: Any,
    y: Any,
    *,
    p: float = 0.2,
    masks: str = "node",
    hide: float = 0.2,
    lr: float = 0.1,
    leaf_lr: float = 0.01,
    anneal: bool = True,
    batch_size: int = 200,
    epochs: int = 20,
    validation: float = 0.05,
    seed: int = 0,
    scheme: Scheme = _SCHEME,
    dtype: torch.dtype | None = None,
    observed: Any = None,
    device: str | torch.device | None = None,
    checkpoint: StrPath | None = None,
    progress: bool = True,
    source: str = "unspecified",
) -> pd.DataFrame:
    """Minimise the cross-entropy of the labels `y` with Adam, in place, and return one row for each epoch.

    The posterior is Bayes' rule on the heads, with equal priors. Each step drops the share `p` of the edges or product
    nodes below the root, alike for its whole batch, and marginalises the share `hide` of the inputs' values. A sum
    that would lose every input keeps them all. With `anneal`, both rates fall to 0 along a cosine.

    The circuit keeps the epoch with the fewest errors on the held-out share `validation`. The rest is as in `fit`.
    """
    x, columns = training_data(circuit, x)
    evidence = Evidence(circuit, x, observed)
    labels = check_labels(y, len(evidence), circuit.heads)
    if circuit.heads == 1:
        raise ValueError("a classifier has a head for each class, and this root has one output; see fit for a density")
    check_trainable(circuit)
    noise = _Noise(share("p", p), one_of("masks", masks, MASKS), share("hide", hide))
    lr, leaf_lr = positive_number("lr", lr), positive_number("leaf_lr", leaf_lr)
    batch_size, epochs = whole_number("batch_size", batch_size), whole_number("epochs", epochs)
    scheme, dtype = check_scheme(scheme), as_dtype(dtype or circuit.leaves.logits.dtype)
    seed = whole_number("seed", seed, 0, MAX_SEED)
    train_rows, validation_rows = split_rows(len(evidence), validation, seed)
    steps, target = math.ceil(len(train_rows) / batch_size), resolve_device(device, circuit.device)
    require_memory(64 * sum(table.logits.numel() for table in circuit.tables), "training this circuit", target)
    recipe: dict[str, Any] = {
        "optimiser": f"Adam on cross-entropy, annealed over {epochs} epochs" if anneal else "Adam on cross-entropy",
        "scheme": scheme.name, "dtype": dtype_name(dtype), "lr": lr, "leaf_lr": leaf_lr, "batch_size": batch_size,
        "validation": float(validation), "seed": seed, **asdict(noise), "labels": zlib.crc32(labels.numpy().data),
    }  # fmt: skip
    with ExitStack() as cleanup:
        cleanup.callback(circuit.to, circuit.device)
        set_columns(circuit, columns)
        circuit.to(target)
        adam = Adam.start(circuit, lr)
        run = Run(circuit, adam, recipe, cleanup.enter_context(shelf()), "validation_error")

        def step(rows: np.ndarray, rng: np.random.Generator) -> float:
            loss, gradients = _gradients(circuit, scheme, dtype, noise, evidence.codes(rows), labels[rows], rng)
            if not math.isfinite(loss):
                raise run.failure("training", "under dropout, " + find_cause(circuit, scheme, dtype, evidence, rows))
            fade = (1 + math.cos(math.pi * adam.steps / (epochs * steps))) / 2 if anneal else 1
            for number, gradient in gradients.items():
                adam.update(run.logits, {number: gradient}, fade * (lr if number else leaf_lr))
            adam.advance()
            return loss

        def held_out(rows: np.ndarray) -> tuple[float, float]:
            evaluator = PlainEvaluator(circuit, scheme, dtype)
            heads = torch.cat([evaluator.root(evidence.codes(part)) for part in batches(rows, evaluator.block)]).cpu()
            if not heads.amax(1).isfinite().all():
                raise run.failure("validation", find_cause(circuit, scheme, dtype, evidence, rows))
            return float((heads.argmax(1) != labels[rows]).double().mean()), float(cross_entropy(heads, labels[rows]))

        def train_epoch(epoch: int, bar: tqdm) -> dict[str, Any]:
            began, total, rng = time.perf_counter(), 0.0, np.random.default_rng([seed, epoch])
            for rows in batches(rng.permutation(train_rows), batch_size):
                total += step(rows, rng) * len(rows)
                bar.update()
            if spoiled_layer(circuit) is not None:
                raise run.failure("training", find_cause(circuit, scheme, dtype, evidence, rows))
            error, loss = held_out(validation_rows) if len(validation_rows) else (math.nan, math.nan)
            return {
                "epoch": epoch, "train_loss": total / len(train_rows), "validation_error": error,
                "validation_loss": loss, "seconds": time.perf_counter() - began, "device": target.type,
            }  # fmt: skip

        if checkpoint is not None:
            recipe |= fingerprints(circuit, evidence, scheme)
        history = run_epochs(run, train_epoch, epochs, epochs, steps, checkpoint, progress)
    return history.assign(scheme=scheme.name, dtype=dtype_name(dtype), source=source)


@dataclass(frozen=True)
class _Noise:
    p: float
    masks: str
    hide: float

    def drop(self, weights: Tensor, rng: np.random.Generator) -> Tensor:
        kept = draw_mask(rng, self.masks, self.p, 1, weights.mT.shape)[0].mT.to(weights.device)
        return weights * (kept | ~(kept & (weights > 0)).any(1, keepdim=True))


@torch.enable_grad()
def _gradients(
    circuit: Circuit,
    scheme: Scheme,
    dtype: torch.dtype,
    noise: _Noise,
    codes: Tensor,
    labels: Tensor,
    rng: np.random.Generator,
) -> tuple[float, dict[int, Tensor]]:
    """One batch's mean loss, and its gradient in each table that is not frozen."""
    hidden = torch.from_numpy(rng.random(codes.shape, np.float32) < noise.hide)
    codes, size = codes.masked_fill(hidden, circuit.categories or math.nan), block_size(circuit, scheme)
    leaves, *inner, root = training_weights(circuit, dtype)
    weights = [leaves, *(noise.drop(table, rng) for table in inner), root]
    trained = {number: table.logits for number, table in enumerate(circuit.tables) if table.logits.requires_grad}
    loss, gradients = 0.0, {number: torch.zeros_like(logits) for number, logits in trained.items()}
    for block, wanted in zip(codes.split(size), labels.to(circuit.device).split(size), strict=True):
        heads = read_root(scheme, gradient_walk(circuit, scheme, dtype, weights, block))
        part = cross_entropy(heads, wanted, reduction="sum") / len(codes)
        loss += part.item()
        new = torch.autograd.grad(part, list(trained.values()), retain_graph=len(block) < len(codes))
        for total, gradient in zip(gradients.values(), new, strict=True):
            total += gradient
    return loss, gradients
