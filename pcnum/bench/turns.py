"""One task at one size, for several contestants: check them, warm them up, and time them in turn."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pcnum.arithmetic.precision import strict
from pcnum.arithmetic.queries import bits_per_dimension
from pcnum.bench.contestants import Contestant, Disagreement, Theirs, admit, agree, exact_log_p, label
from pcnum.referee.timing import quartiles, race, timed

Rows = list[dict[str, Any]]
CHECKED_IMAGES = 50
SMALLEST_BLOCK = 50


@torch.no_grad()
def time_steps(
    contestants: Sequence[Contestant], images: int, batch_size: int, *, warmup: int, repeats: int, steps: int
) -> Rows:
    """Time `repeats` turns of `steps` Adam steps, after a first call and `warmup` more steps.

    All start from the same weights and draw the same batches from `images` images, so they meet the same subnormals.
    `bpd` is the loss on the last batch, and shows that they have learnt the same.
    """
    work, generator = contestants[0].work, np.random.default_rng(0)
    x = work.images(images)
    count = 1 + warmup + repeats * steps
    first, *batches = (generator.choice(images, batch_size, replace=False) for _ in range(count))
    with strict(work.device):
        rows = admit(contestants, x[first])
        truth = exact_log_p(work.circuit(), x[first]).mean()
        steppers = {}
        for contestant, row in rows.items():
            preparing, steppers[contestant] = timed(work.device, contestant.stepper, x)
            stepping, loss = timed(work.device, steppers[contestant], first)
            agree(contestant, torch.tensor(-loss, dtype=torch.float64, device="cpu"), truth)
            row["first_call_s"] = preparing + stepping
        race(work.device, steppers, [batches[:warmup]])
        turns = [batches[start : start + steps] for start in range(warmup, len(batches), steps)]
        seconds, losses = race(work.device, steppers, turns)
    for contestant, row in rows.items():
        if not math.isfinite(losses[contestant]):  # such a step skips its update, and would look fast
            raise Disagreement(f"the loss of {contestant} became {losses[contestant]} while it was timed")
        row |= {"bpd": bits_per_dimension(-losses[contestant], work.tree.variables), **quartiles(seconds[contestant])}
    return [{"task": "step", "images": images, "batch": batch_size, **label(c), **rows.get(c, {})} for c in contestants]


def time_evaluations(contestants: Sequence[Contestant], images: int, *, repeats: int) -> Rows:
    """Time `repeats` evaluations of `images` images, each from the logits and the raw images, after a first call."""
    work = contestants[0].work
    x = work.images(images)
    with strict(work.device):
        rows = admit(contestants, x[:CHECKED_IMAGES])
        truth = exact_log_p(work.circuit(), x[-CHECKED_IMAGES:])
        for contestant, row in rows.items():
            if isinstance(contestant, Theirs):
                row["batch"] = _choose_block(contestant, x)
            row["first_call_s"], log_p = timed(work.device, contestant.evaluate, x)
            agree(contestant, log_p[-CHECKED_IMAGES:], truth)
            row["bpd"] = bits_per_dimension(log_p, work.tree.variables)
        seconds, _ = race(work.device, {contestant: contestant.evaluate for contestant in rows}, [[x]] * repeats)
    for contestant, row in rows.items():
        row |= quartiles(seconds[contestant])
    return [{"task": "evaluate", "images": images, **label(c), **rows.get(c, {})} for c in contestants]


def _choose_block(contestant: Theirs, x: np.ndarray) -> int:
    """Give cirkit the fastest of the batch sizes len(x), len(x) / 2, len(x) / 4 and so on that fit in memory."""
    work = contestant.work
    seconds: dict[int, float] = {}
    blocks = [len(x)]
    while blocks[-1] >= 2 * SMALLEST_BLOCK:
        blocks.append(math.ceil(blocks[-1] / 2))
    if contestant.compiled:  # every size takes minutes to compile, so it gets a quarter, a sixteenth and so on
        blocks = blocks[2::2] or [len(x)]
    for block in reversed(blocks):
        if seconds and not work.has_room(block):
            break
        contestant.block = block
        if contestant.compiled or work.device.type == "cuda":
            contestant.evaluate(x)  # there, a new shape has a cost of its own
        seconds[block] = timed(work.device, contestant.evaluate, x)[0]
    contestant.block = min(seconds, key=lambda block: seconds[block])
    return contestant.block
