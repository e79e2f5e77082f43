"""Training a classifier on cross-entropy, with dropout."""

import math
import zlib
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.ladder import Rung, climb
from pcnum.arithmetic.paths import check_path
from pcnum.arithmetic.plain import block_size
from pcnum.arithmetic.precision import as_dtype
from pcnum.arithmetic.schemes import NoFlo, Scheme
from pcnum.arithmetic.trusted import UNCOMPENSATED
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import check_labels
from pcnum.circuit.hardware import torch_threads
from pcnum.circuit.limits import block_rows, positive_number
from pcnum.io.files import StrPath
from pcnum.kernels.masks import StepMasks
from pcnum.training.adam import Adam
from pcnum.training.diagnosis import NotFinite, find_cause
from pcnum.training.loop import train
from pcnum.training.noise import MaskedWalk, Noise
from pcnum.training.plan import Plan
from pcnum.training.state import Optimiser
from pcnum.training.steppers import Gradients
from pcnum.uncertainty.fast_paths import has_dropout_kernel


def fit_classifier(
    circuit: Circuit,
    x: Any,
    y: Any,
    *,
    p: float = 0.2,
    masks: str = "node",
    shared: bool = True,
    hide: float = 0.2,
    leaf_dropout: float = 0.0,
    lr: float = 0.1,
    leaf_lr: float = 0.01,
    anneal: bool = True,
    batch_size: int = 200,
    epochs: int = 20,
    validation: float = 0.05,
    seed: int = 0,
    scheme: Scheme | None = None,
    dtype: torch.dtype | None = None,
    observed: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    checkpoint: StrPath | None = None,
    progress: bool = True,
    source: str = "unspecified",
) -> pd.DataFrame:
    """Train the circuit in place with Adam, to minimise the cross-entropy of the labels `y`.

    The posterior is Bayes' rule on the heads, with equal priors. The circuit keeps the epoch with the fewest errors
    on the held-out inputs. A call that is refused changes nothing, and the warnings are those of `fit`.

    Args:
        circuit: A circuit with one head for each class, such as `rat_spn` makes.
        x: The inputs, as an array [inputs, variables], images, a data frame or a file.
        y: Each input's class, counted from 0.
        p: The share of the edges or product nodes below the root that a step drops.
        masks: Whether to drop each "edge" or each product "node".
        shared: Whether the whole batch gets one mask, under which a sum that would lose every input keeps them all.
            With False, each input gets its own mask on the nodes, which is drawn again if a region loses them all.
        hide: The share of the inputs' values that a step marginalises.
        leaf_dropout: The chance that a step marginalises one variable in one leaf component, for one input.
        lr: The learning rate of the sums.
        leaf_lr: The learning rate of the leaves.
        anneal: Whether both rates fall to 0 along a cosine.
        batch_size: The number of inputs in a step.
        epochs: The number of passes over the inputs.
        validation: The share of the inputs that is held out. With 0, the circuit keeps the last epoch.
        seed: Decides which inputs are held out, the order of the rest, and what is dropped and hidden.
        scheme: As in `fit`.
        dtype: The format of the walk, by default that of the parameters.
        observed: A boolean mask, shaped like `x` or like one input. False marginalises a value.
        device: Where to train, by default where the circuit is. The circuit ends on the device where it began.
        path: "plain", "fast", or "auto" for the kernels where they exist. They serve a RAT-SPN in float32 on the CPU,
            by default and under `NoFlo` or `ExtendedRange`. They leave to the plain path any input that underflow
            could change.
        checkpoint: A file that is written after every epoch. The same call resumes from it to the same result.
        progress: Whether to show a progress bar.
        source: A label for the data, which is copied into the history.

    Returns:
        The history, with one row for each epoch: `train_loss`, `validation_error` and `validation_loss`. `kept` marks
        the epoch whose weights the circuit has.

    Example:
        >>> circuit = pcnum.rat_spn(2, classes=2, depth=1, repetitions=1, leaves=2)
        >>> x = [[-1.0, -1.0], [1.0, 1.0]]
        >>> history = pcnum.fit_classifier(circuit, x, [0, 1], leaf_lr=0.1, validation=0, progress=False)
        >>> pcnum.posterior(circuit, x).mean.argmax(1).tolist()
        [0, 1]
    """
    plan = Plan(
        circuit,
        x,
        observed=observed,
        scheme=scheme,
        dtype=dtype,
        batch_size=batch_size,
        epochs=epochs,
        validation=validation,
        seed=seed,
        device=device,
        checkpoint=checkpoint,
        progress=progress,
        source=source,
    )
    as_dtype(plan.dtype)  # its masked walk takes no emulated format
    labels = check_labels(y, len(plan.evidence), circuit.heads)
    if circuit.heads == 1:
        raise ValueError("a classifier has a head for each class, and this root has one output; see fit for a density")
    noise = Noise(p, masks, hide, shared, leaf_dropout)
    lr, leaf_lr, anneal = positive_number("lr", lr), positive_number("leaf_lr", leaf_lr), bool(anneal)
    check_path(path)
    memory = 64 * sum(table.logits.numel() for table in circuit.tables)
    return train(plan, lambda: CrossEntropy(plan, labels, noise, lr, leaf_lr, anneal, path), plan.epochs, memory)


class CrossEntropy:
    """The `Objective` of a classifier."""

    criterion = "validation_error"

    def __init__(
        self, plan: Plan, classes: Tensor, noise: Noise, lr: float, leaf_lr: float, anneal: bool, path: str
    ) -> None:
        self.plan, self.classes, self.noise = plan, classes, noise
        self.lr, self.leaf_lr, self.anneal = lr, leaf_lr, anneal
        self.adam = Adam.start(plan.circuit, lr)
        self.optimiser: Optimiser = self.adam
        self.block = block_size(plan.circuit, plan.scheme or UNCOMPENSATED)
        if noise.leaf_dropout:  # whose factors are kept apart
            leaves = plan.circuit.leaves
            self.block = min(self.block, block_rows(leaves.scopes.numel() * leaves.logits.shape[2], plan.device))
        self.kernel = _choose_kernel(plan, path)
        self.labels = {"path": "plain" if self.kernel is None else "fast"}
        schedule = f", annealed over {plan.epochs} epochs" if anneal else ""
        self.recipe: dict[str, Any] = {
            "optimiser": f"Adam on cross-entropy{schedule}",
            "lr": lr,
            "leaf_lr": leaf_lr,
            **vars(noise),
            "labels": zlib.crc32(classes.numpy().data),
        }

    def start_epoch(self) -> None:
        pass

    def step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        with torch.no_grad(), torch_threads(torch.get_num_threads() if self.kernel is None else 1):
            return self._step(rows, rng)

    def _step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        plan, adam = self.plan, self.adam
        codes, masks = self.noise.draw(plan.circuit, plan.evidence.codes(rows), rng)
        loss, gradients = self.gradients(codes, self.classes[rows], masks)
        if not math.isfinite(loss):
            raise NotFinite("training", "under dropout, " + find_cause(plan, rows))
        fade = (1 + math.cos(math.pi * adam.steps / (plan.epochs * plan.steps_per_epoch))) / 2 if self.anneal else 1
        logits: list[Tensor] = [table.logits for table in plan.circuit.tables]
        for number, gradient in gradients.items():
            lr = fade * (self.leaf_lr if number == 0 else self.lr)
            if self.kernel is None:
                adam.update(logits, {number: gradient}, lr)
            else:
                self.kernel.update(adam, number, gradient, lr)
        adam.advance()
        return loss

    def scores(self, train_loss: float, last_rows: np.ndarray) -> dict[str, float]:
        plan, rows = self.plan, self.plan.validation_rows
        error = loss = math.nan
        if len(rows):
            heads = plan.log_p(rows, "plain")  # only a step has kernels
            if not heads.amax(1).isfinite().all():
                raise NotFinite("validation", find_cause(plan, rows))
            error = float((heads.argmax(1) != self.classes[rows]).double().mean())
            loss = float(cross_entropy(heads, self.classes[rows]))
        return {"train_loss": train_loss, "validation_error": error, "validation_loss": loss}

    def gradients(self, codes: Tensor, classes: Tensor, masks: StepMasks) -> tuple[float, dict[int, Tensor]]:
        """One batch's mean loss, and its gradient in each table that is not frozen."""
        circuit, scheme, total = self.plan.circuit, self.plan.scheme, Gradients(self.plan.circuit)

        def by_kernel(rows: np.ndarray) -> np.ndarray:
            total.loss, found, in_doubt = self.kernel.gradients(codes, classes, masks)
            total.tables = {number: found[number] for number in total.trained}
            return ~np.isin(rows, in_doubt)

        @torch.enable_grad()
        def plain(scheme: Scheme, dtype: torch.dtype, *, watch: bool = False) -> Rung:
            masked = MaskedWalk(circuit, scheme, dtype, masks, watch=watch)

            @torch.enable_grad()
            def answer(rows: np.ndarray) -> np.ndarray:
                with torch_threads(self.kernel.threads if self.kernel else torch.get_num_threads()):
                    heads = masked.heads(codes, torch.from_numpy(rows)).cpu()
                    sure = ~heads.isnan().any(1) | (not watch)
                    if sure.any():
                        total.add(cross_entropy(heads[sure], classes[rows][sure], reduction="sum") / len(codes))
                return sure.numpy()

            return Rung(self.block, answer)

        def scaled(dtype: torch.dtype) -> Rung:
            return plain(scheme, dtype) if scheme else plain(UNCOMPENSATED, dtype, watch=True)

        kernel = Rung(len(codes), by_kernel) if self.kernel else None
        climb(len(codes), self.plan.dtype, scaled, partial(plain, ExtendedRange()), kernel)
        return total.loss, total.tables


def _choose_kernel(plan: Plan, path: str) -> Any:
    """A `ClassifierKernel`, or None for the plain path."""
    circuit, obstacle = plan.circuit, None
    if plan.scheme and type(plan.scheme) not in (NoFlo, ExtendedRange):
        obstacle = f"a classifier's kernels serve NoFlo and ExtendedRange themselves, not {plan.scheme.name}"
    elif not has_dropout_kernel(circuit, plan.dtype):
        obstacle = "a classifier's kernels serve a RAT-SPN in float32 on the CPU"
    elif any(t.logits.dtype != torch.float32 or not t.logits.is_contiguous() for t in circuit.tables):
        obstacle = "a classifier's kernels need contiguous float32 parameters"
    if path == "fast" and obstacle:
        raise ValueError(f"there is no fast path here: {obstacle}")
    if path == "plain" or obstacle:
        return None
    from pcnum.kernels.cpu.classifier_driver import ClassifierKernel

    return ClassifierKernel(circuit, min(plan.batch_size, len(plan.train_rows)))
