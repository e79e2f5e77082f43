"""Dropout moments and the plain posterior beside 100 passes of Monte Carlo dropout: time and memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import pcnum
from pcnum.bench.fresh import call_fresh, rise_in_memory
from pcnum.bench.report import stages, stamp
from pcnum.bench.workload import DATASET
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number
from pcnum.referee.timing import quartiles, race, timed

BASELINE, PASSES = "Monte Carlo", 100
_SETTINGS: dict[str, Any] = {"p": 0.2, "masks": "node", "root": False, "dtype": torch.float32}
_QUICK: dict[str, Callable[..., Any]] = {
    BASELINE: partial(pcnum.monte_carlo_posterior, passes=PASSES, **_SETTINGS),
    "ignored": partial(pcnum.dropout_moments, covariance="ignored", **_SETTINGS),
    "plain": pcnum.posterior,
}
CONTESTANTS: dict[str, Callable[..., Any]] = {
    **_QUICK,
    **{name: partial(pcnum.dropout_moments, covariance=name, **_SETTINGS) for name in ("exact", "upper", "lower")},
}
_FEWER = 16  # the others take a few inputs at a time anyway, so a sixteenth of the images gives their time an image


def dropout_speed(
    sums: Sequence[int] = (5, 10, 20),
    *,
    images: int = 2048,
    repeats: int = 5,
    memory: bool = True,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each width and contestant, in float32, on a RAT-SPN that has had a few steps of training.

    `value` is in ms an image, and `speedup` is Monte Carlo's median over the contestant's. `memory_mb` is how far a
    call takes a fresh process above what it held before.

    Args:
        sums: The widths of RAT-SPN to time.
        images: The number of images in a call.
        repeats: The number of timed turns for each contestant.
        memory: Whether to measure memory too, which takes a new process for each row.
        device: "cpu" or "cuda".
        progress: Whether to show a progress bar.

    Returns:
        The table.

    Example:
        >>> pcnum.bench.dropout_speed([2], images=16, memory=False, progress=False)["contestant"][0]
        'Monte Carlo'
    """
    target, train, rows = resolve_device(device, torch.device("cpu")), pcnum.load_dataset(DATASET).train, []
    images, repeats = whole_number("images", images, _FEWER, len(train.x)), whole_number("repeats", repeats)
    x = (train.x[:images] - train.x.float().mean()) / train.x.float().std()
    inputs = {name: x if name in _QUICK else x[: images // _FEWER] for name in CONTESTANTS}
    for width in stages(list(sums), "{} sums".format, progress):
        circuit = pcnum.rat_spn(x.shape[1:], sums=width, leaves=width).to(target)
        pcnum.fit_classifier(circuit, x, train.y[:images], epochs=1, validation=0, progress=False)
        calls = {name: partial(call, x=inputs[name]) for name, call in CONTESTANTS.items()}
        first = {name: timed(target, call, circuit)[0] for name, call in calls.items()}
        seconds, _ = race(target, calls, [[circuit]] * repeats)
        times = {name: quartiles([each / len(inputs[name]) for each in seconds[name]]) for name in calls}
        for name, found in times.items():
            row = {"sums": width, "contestant": name, "images": len(inputs[name]), **found, "first_call_s": first[name]}
            row["speedup"] = times[BASELINE]["value"] / found["value"]
            row["memory_mb"] = call_fresh(target, _memory, name, circuit, inputs[name].clone()) if memory else None
            rows.append(row)
    return stamp(pd.DataFrame(rows).astype({"memory_mb": float}), target)


def _memory(name: str, circuit: Circuit, x: Tensor) -> float:
    CONTESTANTS[name](pcnum.rat_spn(4, depth=2, sums=2, leaves=2).to(circuit.device), torch.zeros(1, 4))
    return rise_in_memory(circuit.device, lambda: CONTESTANTS[name](circuit, x))["value"]
