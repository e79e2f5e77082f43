"""A RAT-SPN's training step, by the kernels and on the plain path, under our recipe and the TDI paper's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.bench.contestants import Disagreement
from pcnum.bench.report import stages, stamp
from pcnum.bench.workload import DATASET
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number
from pcnum.referee.timing import quartiles, race, timed
from pcnum.training.classifier import CrossEntropy
from pcnum.training.noise import Noise
from pcnum.training.plan import Plan

BATCH = 200
_RECIPES = {  # the start, and the noise. Both run under NoFlo, which is the quickest scheme on the plain path
    "default recipe": ("narrow", Noise(p=0.2, masks="node", hide=0.2, shared=True, leaf_dropout=0)),
    "TDI's recipe": ("tdi", Noise(p=0.2, masks="node", hide=0, shared=False, leaf_dropout=0.2)),
}
_STEPS_A_TURN = 3


def classifier_step(
    sums: Sequence[int] = (5, 10, 20), *, repeats: int = 5, device: str | torch.device = "cpu", progress: bool = True
) -> pd.DataFrame:
    """Time a step of `fit_classifier` on 200 images: the masks, the gradient and Adam's update.

    Args:
        sums: The widths of RAT-SPN to time.
        repeats: The number of timed turns for each contestant.
        device: "cpu", or "cuda", which has only the plain path.
        progress: Whether to show a progress bar.

    Returns:
        A row for each width, recipe and path. `value` is in ms, and `vs_plain` is the plain path's median over it.

    Example:
        >>> pcnum.bench.classifier_step([2], repeats=1, progress=False)["contestant"][0]
        'default recipe, plain'
    """
    target, train, rows = resolve_device(device, torch.device("cpu")), pcnum.load_dataset(DATASET).train, []
    x, y = (train.x[:BATCH] - train.x.float().mean()) / train.x.float().std(), train.y[:BATCH].long()
    turns = [range(_STEPS_A_TURN)] * whole_number("repeats", repeats)
    paths = ("plain", "fast") if target.type == "cpu" else ("plain",)
    for width in stages(list(sums), "steps at {} sums".format, progress):
        for recipe, (init, noise) in _RECIPES.items():
            steps = {path: _stepper(width, init, noise, path, x, y, target) for path in paths}
            first = {path: timed(target, step, 0) for path, step in steps.items()}
            losses = [loss for _, loss in first.values()]
            if not np.allclose(losses, losses[0], rtol=1e-3):
                raise Disagreement(f"under the {recipe}, the plain and the fast path have the losses {losses}")
            seconds, _ = race(target, steps, turns)
            times = {path: quartiles(seconds[path]) for path in paths}
            for path, found in times.items():
                row = {"sums": width, "contestant": f"{recipe}, {path}", "batch": BATCH, **found}
                rows.append(
                    row | {"first_call_s": first[path][0], "vs_plain": times["plain"]["value"] / found["value"]}
                )
    return stamp(pd.DataFrame(rows), target)


def _stepper(
    sums: int, init: str, noise: Noise, path: str, x: Tensor, y: Tensor, device: torch.device
) -> Callable[[int], float]:
    circuit = pcnum.rat_spn(x.shape[1:], sums=sums, leaves=sums, init=init).to(device)
    unused: dict[str, Any] = dict.fromkeys(("observed", "dtype", "device", "checkpoint", "source"))
    plan = Plan(
        circuit, x, scheme=pcnum.NoFlo(), batch_size=BATCH, epochs=1, validation=0, seed=0, progress=False, **unused
    )
    objective, rng = CrossEntropy(plan, y, noise, 1e-3, 1e-3, False, path), np.random.default_rng(0)
    return lambda _: objective.step(plan.train_rows, rng)
