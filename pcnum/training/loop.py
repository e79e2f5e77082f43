"""The loop over epochs that all training shares, and what it leaves behind when it stops."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.precision import dtype_name, strict
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.limits import require_memory
from pcnum.training.diagnosis import NonFiniteLoss, NotFinite, find_cause, invalid_layer, too_steep, warn_of_collapse
from pcnum.training.plan import Plan
from pcnum.training.start import normalise
from pcnum.training.state import Optimiser, Run, bytes_to_place, placed, weights_file


class Objective(Protocol):
    """What `fit` or `fit_classifier` minimises. Its methods raise `NotFinite` if the loss is not finite."""

    optimiser: Optimiser
    recipe: dict[str, Any]  # its own settings, for the checkpoint
    criterion: str  # the score in which less is better
    labels: dict[str, str]  # further columns of the history

    def start_epoch(self) -> None: ...

    def step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        """Take a step on these inputs, and return their mean loss."""

    def scores(self, train_loss: float, last_rows: np.ndarray) -> dict[str, float]:
        """An epoch's scores, given the mean loss of its steps and the inputs of the last one."""


def train(
    plan: Plan,
    make_objective: Callable[[], Objective],
    patience: int,
    memory: int,
    start: Callable[[], None] = lambda: None,
) -> pd.DataFrame:
    """Train from where the checkpoint stands, and return the history. The objective needs `memory` bytes.

    However it ends, the circuit keeps the best weights. A call that is refused before it finishes an epoch leaves the
    circuit and the files as they were. `start` may replace the weights before the first epoch.
    """
    circuit = plan.circuit

    def begin() -> None:
        normalise(circuit)
        start()

    require_memory(memory + bytes_to_place(circuit, plan.device), "training this circuit", plan.device)
    with torch.inference_mode(False), placed(circuit, plan.device), weights_file() as file, torch.no_grad():
        objective = make_objective()
        run = Run(plan, objective.optimiser, objective.recipe, objective.criterion, file)
        try:
            run.begin(patience, begin)
            with strict(plan.device):
                _run_epochs(plan, objective, run, patience)
        except BaseException as error:
            run.abandon(refused=not isinstance(error, NotFinite | KeyboardInterrupt))
            if isinstance(error, NotFinite):
                warn_of_collapse(plan)
                raise _failure(error, run) from None
            raise
        run.restore_kept()
        warn_of_collapse(plan)
    history = pd.DataFrame(run.history)
    history.insert(3, "kept", history["epoch"] == run.kept_epoch)
    return history.assign(scheme=plan.scheme_name, dtype=dtype_name(plan.dtype), source=plan.source)


def _run_epochs(plan: Plan, objective: Objective, run: Run, patience: int) -> None:
    steps = plan.steps_per_epoch
    bar = tqdm(total=plan.epochs * steps, initial=len(run.history) * steps, unit="step", disable=not plan.progress)
    with bar:
        while not run.finished(patience):
            try:
                row = _train_epoch(plan, objective, len(run.history) + 1, bar)
            except ValueError as error:
                if any(table.loses_weights() for table in plan.circuit.tables):
                    cause = "a step took a weight below 1e-308, which float64 cannot hold; lower the learning rate"
                    raise NotFinite("training", cause) from error
                raise
            run.finish_epoch(row)
            bar.set_postfix(dict(list(row.items())[:3]))


def _train_epoch(plan: Plan, objective: Objective, epoch: int, bar: tqdm) -> dict[str, Any]:
    """Visit every training row once, and return the epoch's row of the history."""
    began, total = time.perf_counter(), 0.0
    rng = np.random.default_rng([plan.seed, epoch])
    objective.start_epoch()
    for rows in row_blocks(rng.permutation(plan.train_rows), plan.batch_size):
        total += objective.step(rows, rng) * len(rows)
        bar.update()
    if invalid_layer(plan.circuit) is not None:  # by the last update, which no further step has tried
        raise NotFinite("training", find_cause(plan, rows))
    if plan.scheme is None:
        _refuse_overflow(objective.optimiser)
    scores = objective.scores(total / len(plan.train_rows), rows)
    seconds = time.perf_counter() - began
    return {"epoch": epoch, **scores, "seconds": seconds, **objective.labels, "device": plan.device.type}


def _refuse_overflow(optimiser: Optimiser) -> None:
    """Adam divides by the root of a mean square. Where that has overflowed, a weight would never move again."""
    for number, squares in enumerate(optimiser.tables.get("second", [])):
        if not squares.max().isfinite():
            raise NotFinite("training", too_steep(number, squares.dtype))


def _failure(error: NotFinite, run: Run) -> NonFiniteLoss:
    stage, cause = error.args
    kept = f"the weights of epoch {run.kept_epoch}" if run.kept_epoch else "its starting weights"
    return NonFiniteLoss(
        f"the {stage} loss is not finite in epoch {len(run.history) + 1}: {cause}. The circuit keeps {kept}."
    )
