"""The loop over epochs that all training shares, and what it leaves behind when it stops."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from pcnum.arithmetic.extended import ExtendedRange
from pcnum.arithmetic.gradients import Query
from pcnum.arithmetic.plain import block_size, read_root, walk_from_weights
from pcnum.arithmetic.precision import Precision, dtype_name, strict
from pcnum.arithmetic.schemes import EdgeLogSumExp
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import require_memory
from pcnum.circuit.notices import warn
from pcnum.referee.losses import warn_of_losses
from pcnum.training.collapse import warn_of_collapse
from pcnum.training.diagnosis import NonFiniteLoss, NotFinite, find_cause, invalid_layer
from pcnum.training.normalising import normalise
from pcnum.training.placement import bytes_to_place, placed
from pcnum.training.plan import Plan
from pcnum.training.state import Optimiser, Run, weights_file
from pcnum.training.steppers import training_weights

_ALWAYS_CHECKED = 2**18  # values of x that the check for lost values takes, however short the run
_VISITS_PER_CHECK = 32  # beyond those, it takes one input for so many that training visits


class Objective(Protocol):
    """What `fit` or `fit_classifier` minimises. Its methods raise `NotFinite` if the loss is not finite."""

    optimiser: Optimiser
    recipe: dict[str, Any]  # its own settings, for the checkpoint
    path: str  # the one on which it evaluates the circuit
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
    with placed(circuit, plan.device), weights_file() as file, torch.no_grad():
        objective = make_objective()
        run = Run(plan, objective.optimiser, objective.recipe, objective.criterion, file)
        try:
            run.begin(patience, begin)
            if not run.finished(patience):
                _warn_of_losses(plan, objective.path, "the starting weights", epochs=1)
            with strict(plan.device):
                _run_epochs(plan, objective, run, patience)
        except BaseException as error:
            run.abandon(refused=not isinstance(error, NotFinite | KeyboardInterrupt))
            if isinstance(error, NotFinite):
                warn_of_collapse(plan)
                raise _failure(error, run) from None
            raise
        run.restore_kept()
        _warn_of_losses(plan, objective.path, "the kept weights", epochs=len(run.history))
        warn_of_collapse(plan)
    history = pd.DataFrame(run.history)
    history.insert(3, "kept", history["epoch"] == run.kept_epoch)
    return history.assign(scheme=plan.scheme.name, dtype=dtype_name(plan.dtype), source=plan.source)


def _run_epochs(plan: Plan, objective: Objective, run: Run, patience: int) -> None:
    steps = plan.steps_per_epoch
    bar = tqdm(total=plan.epochs * steps, initial=len(run.history) * steps, unit="step", disable=not plan.progress)
    with bar:
        while not run.finished(patience):
            row = _train_epoch(plan, objective, len(run.history) + 1, bar)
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
    scores = objective.scores(total / len(plan.train_rows), rows)
    seconds = time.perf_counter() - began
    return {"epoch": epoch, **scores, "seconds": seconds, **objective.labels, "device": plan.device.type}


def _warn_of_losses(plan: Plan, path: str, weights: str, epochs: int) -> None:
    """Compare the scheme with the default, on as many evenly spaced inputs as a small share of `epochs` pays for."""
    if type(plan.scheme) is ExtendedRange:  # which loses nothing
        return
    circuit, evidence = plan.circuit, plan.evidence
    affordable = max(1, _ALWAYS_CHECKED // circuit.variables, len(evidence) * epochs // _VISITS_PER_CHECK)
    stride = math.ceil(len(evidence) / affordable)
    when = f"with {weights}, "
    if stride > 1:
        observed = None if evidence.observed is None else evidence.observed[::stride]
        evidence = Evidence(circuit, evidence.x[::stride], observed)
        when += f"and with the sample x[::{stride}] as x, "
    try:
        log_p = _as_trained(plan, evidence, path)
        warn_of_losses(circuit, evidence, plan.scheme, plan.dtype, log_p=log_p, when=when)
    except (ValueError, MemoryError, torch.OutOfMemoryError) as error:  # it may need more memory than training does
        warn(f"{when}the check for lost values could not run: {error}", RuntimeWarning)


@torch.no_grad()
def _as_trained(plan: Plan, evidence: Evidence, path: str) -> torch.Tensor:
    """The log-likelihoods that a step sees. Its softmax can lose a weight that `EdgeLogSumExp` would have kept."""
    circuit, scheme, dtype = plan.circuit, plan.scheme, plan.dtype
    if not isinstance(scheme, EdgeLogSumExp) or isinstance(dtype, Precision):
        return Query(circuit, evidence, scheme, dtype, path).run()
    weights, blocks = training_weights(circuit, scheme, dtype), evidence.slices(block_size(circuit, scheme))
    walks = (walk_from_weights(circuit, scheme, dtype, weights, evidence.codes(rows)) for rows in blocks)
    return torch.cat([read_root(scheme, values) for values in walks])


def _failure(error: NotFinite, run: Run) -> NonFiniteLoss:
    stage, cause = error.args
    kept = f"the weights of epoch {run.kept_epoch}" if run.kept_epoch else "its starting weights"
    return NonFiniteLoss(
        f"the {stage} loss is not finite in epoch {len(run.history) + 1}: {cause}. The circuit keeps {kept}."
    )
