"""Training a density, by default with the NoFlo paper's optimiser and in the trusted arithmetic."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pcnum.arithmetic.paths import check_path
from pcnum.arithmetic.precision import Precision
from pcnum.arithmetic.queries import bits_per_dimension
from pcnum.arithmetic.schemes import Scheme
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.files import StrPath
from pcnum.circuit.limits import one_of, positive_number, whole_number
from pcnum.kernels.step import Adam
from pcnum.training.diagnosis import NotFinite, find_cause, warn_of_independence
from pcnum.training.em import EM, EmStepper, RunningCounts
from pcnum.training.loop import Optimiser, train
from pcnum.training.plan import Plan
from pcnum.training.sharing import Sharing, Smoothing, Spreader, category_frequencies
from pcnum.training.start import STARTING_INPUTS, STARTS, start_from_data
from pcnum.training.steppers import Counter, CountingAdamStepper, Stepper, choose_stepper

PAPER_LR = 0.05
_SOLID_PSEUDO_COUNT = 1e-6  # beside which a count that float32 loses is nothing


def fit(
    circuit: Circuit,
    x: Any,
    scheme: Scheme | None = None,
    lr: float = PAPER_LR,
    batch_size: int = 50,
    epochs: int = 50,
    patience: int = 5,
    validation: float = 0.05,
    seed: int = 0,
    *,
    em: EM | None = None,
    smoothing: Smoothing | None = None,
    sharing: Sharing | None = None,
    start: str = "given",
    observed: Any = None,
    dtype: Any = None,
    device: str | torch.device | None = None,
    path: str = "auto",
    checkpoint: StrPath | None = None,
    progress: bool = True,
    source: str = "unspecified",
) -> pd.DataFrame:
    """Train the circuit in place to maximise the likelihood of `x`.

    The circuit keeps the weights of its best epoch, even if training is interrupted or stops with `NonFiniteLoss`.
    A call that is refused changes nothing. A warning says if a Gaussian leaf collapses, or if a table's circuit ends
    no better than independent columns. Weights that are not normalised are normalised first, in a way that keeps the
    distribution.

    Args:
        circuit: A circuit whose root has one output. Tables whose logits do not require a gradient stay as they are.
        x: The inputs, as an array [inputs, variables], images, a data frame or a file.
        scheme: The arithmetic to study, such as the paper's `NoFlo()`, or None for the one to trust, in which no
            underflow changes a loss or a step.
        lr: Adam's learning rate.
        batch_size: The number of inputs in a step.
        epochs: The largest number of passes over the inputs.
        patience: Training stops after this many epochs without a better validation loss.
        validation: The share of the inputs that is held out. With 0, the circuit keeps the last epoch.
        seed: Decides which inputs are held out, the order of the rest, and the examples of the start "data".
        em: Train by mini-batch EM with these settings, and not by Adam.
        smoothing: Share the leaves' counts between neighbouring categories, under either optimiser.
        sharing: Share EM's counts between the alike regions of a circuit for images.
        start: "given" starts from the circuit's weights. "data" first replaces them by weights that favour examples
            from the training inputs, and never from the held-out ones. It needs categorical leaves under elementwise
            products.
        observed: A boolean mask, shaped like `x` or like one input. False marginalises a value.
        dtype: The format of the walk, by default that of the parameters. In an emulated one, the gradient is exact at
            the rounded values.
        device: Where to train, by default where the circuit is. The circuit ends on the device where it began.
        path: "plain", "fast", or "auto" for the kernels where they exist.
        checkpoint: A file that is written after every epoch. The same call resumes from it to the same result.
        progress: Whether to show a progress bar.
        source: A label for the data, which is copied into the history.

    Returns:
        The history, with one row for each epoch. `train_bpd` is the mean over the epoch's steps, `validation_bpd` is
        measured after them, and `kept` marks the epoch whose weights the circuit has.

    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.5, 0.5]]], [([[0]], [[[1.0]]])])
        >>> history = pcnum.fit(circuit, [[0], [1], [1], [1]], epochs=100, validation=0, progress=False)
        >>> round(pcnum.log_likelihood(circuit, [[1]]).exp().item(), 2)
        0.75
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
    lr, patience, path = positive_number("lr", lr), whole_number("patience", patience), check_path(path)
    _check_options(circuit, lr, em, smoothing, sharing, start)
    copies = 4 if smoothing and not em else 2  # of the logits, for the optimiser's state, counts and gradients
    if checkpoint is not None:
        copies += 1
    memory = copies * sum(table.logits.nbytes for table in circuit.tables)

    def set_start() -> None:
        if start == "data":
            start_from_data(circuit, plan.evidence.codes(plan.train_rows[:STARTING_INPUTS]), smoothing, plan.seed)

    objective = partial(_Likelihood, plan, lr, em, smoothing, sharing, start, path)
    history = train(plan, objective, patience, memory, set_start)
    warn_of_independence(plan, history, used_em=em is not None)
    return history


class _Likelihood:
    """The `Objective` of a density: the mean of -log p."""

    criterion = "validation_bpd"

    def __init__(
        self,
        plan: Plan,
        lr: float,
        em: EM | None,
        smoothing: Smoothing | None,
        sharing: Sharing | None,
        start: str,
        path: str,
    ) -> None:
        self.plan, self.path = plan, path
        self.optimiser, self.stepper = _choose_optimiser(plan, lr, em, smoothing, sharing, path)
        self.labels = {"path": self.stepper.path}
        optimiser = f"{em} over {plan.epochs} epochs" if em else "Adam"
        if sharing:
            optimiser += f" with {sharing}"
        if start == "data":
            optimiser += ", started from the data"
        self.recipe: dict[str, Any] = {"lr": lr, "optimiser": optimiser, "smoothing": repr(smoothing)}

    def start_epoch(self) -> None:
        self.stepper.reset()

    def step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        loss = self.stepper.step(self.plan.evidence.codes(rows))
        if not math.isfinite(loss):
            raise NotFinite("training", find_cause(self.plan, rows))
        return loss

    def scores(self, train_loss: float, last_rows: np.ndarray) -> dict[str, float]:
        if len(self.plan.validation_rows):
            held_out = self._bpd(self.plan.validation_rows, "validation")
        else:
            self._bpd(last_rows, "training")  # the last update, too, must leave weights that work
            held_out = math.nan
        return {"train_bpd": bits_per_dimension(-train_loss, self.plan.circuit.variables), "validation_bpd": held_out}

    def _bpd(self, rows: np.ndarray, stage: str) -> float:
        plan = self.plan
        log_p = plan.log_p(rows, self.path)[:, 0]
        if not log_p.isfinite().all():
            raise NotFinite(stage, find_cause(plan, rows[~log_p.isfinite().numpy()]))
        return bits_per_dimension(log_p, plan.circuit.variables)


def _choose_optimiser(
    plan: Plan, lr: float, em: EM | None, smoothing: Smoothing | None, sharing: Sharing | None, path: str
) -> tuple[Optimiser, Stepper]:
    """The optimiser's state, and the stepper that advances it."""
    circuit = plan.circuit
    if em is None and smoothing is None and not isinstance(plan.dtype, Precision):
        adam = Adam.start(circuit, lr)
        return adam, choose_stepper(circuit, plan.scheme, plan.dtype, adam, path)
    dtype, kept_in = plan.dtype, circuit.leaves.logits.dtype
    if em and em.pseudo_count < _SOLID_PSEUDO_COUNT and plan.scheme is None:
        # Nothing is added to the counts, so however small they are, they become the weights.
        dtype, kept_in, path = torch.float64 if dtype == torch.float32 else dtype, torch.float64, "plain"
    counter = Counter(circuit, plan.scheme, dtype, path)
    frequencies = category_frequencies(plan.evidence, row_blocks(plan.train_rows, 1024))
    spread = Spreader(smoothing.matrix(frequencies).to(circuit.device, kept_in)) if smoothing else None
    if em is None:
        adam = Adam.start(circuit, lr)
        return adam, CountingAdamStepper(circuit, counter, spread, adam)
    counts = RunningCounts([torch.zeros_like(table.logits, dtype=kept_in) for table in circuit.tables])
    last_step = plan.epochs * plan.steps_per_epoch - 1
    inputs = len(plan.train_rows)
    batch_size = min(plan.batch_size, inputs)
    return counts, EmStepper(circuit, counter, spread, em, counts, frequencies, inputs, last_step, batch_size, sharing)


def _check_options(
    circuit: Circuit, lr: float, em: EM | None, smoothing: Smoothing | None, sharing: Sharing | None, start: str
) -> None:
    if circuit.heads != 1:
        raise ValueError(
            f"fit trains a density, whose root has one output; this root has {circuit.heads}. See fit_classifier"
        )
    if smoothing and not circuit.leaves.tabulated:
        raise ValueError(
            f"smoothing needs categorical leaves, one for each variable, and these are {circuit.leaves.kind}"
        )
    for name, option, kind in (("em", em, EM), ("smoothing", smoothing, Smoothing), ("sharing", sharing, Sharing)):
        if not (option is None or isinstance(option, kind)):
            raise ValueError(f"{name} must be None or made by pcnum.{kind.__name__}(), not {option!r}")
    if em and lr != PAPER_LR:
        raise ValueError("lr is Adam's, and EM does not use it; give EM its first_step and last_step instead")
    if sharing and not em:
        raise ValueError("sharing works on EM's counts, so give em=pcnum.EM() too")
    if sharing and not circuit.image_shape:
        raise ValueError("sharing is between the places of an image, and this circuit has no image_shape")
    if (one_of("start", start, STARTS) == "data" or sharing) and not circuit.is_categorical_elementwise:
        raise ValueError(
            "sharing and the start from the data need one region of categorical leaves for each variable, under "
            f"elementwise products, and this circuit's kinds are {', '.join(dict.fromkeys(circuit.kinds))}"
        )
