"""The paper's recipe, and ours: mini-batch EM with smoothed leaves, from a start that is taken from the images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.evidence import Evidence
from pcnum.model.circuit import Circuit
from pcnum.training.em import EM
from pcnum.training.plan import split_rows
from pcnum.training.smoothing import Smoothing, category_frequencies

PATIENCE, VALIDATION = 5, 0.05
BATCH_SIZES = {"paper": 50, "em": 1000}
_STARTING_IMAGES, _STARTING_BAND, _SPREAD = 5000, Smoothing(width=6, taper=0.3), 2.0


def prepare(recipe: str, circuit: Circuit, x: Tensor, lr: float, smoothing: float, seed: int) -> dict[str, Any]:
    """Give a random circuit the recipe's start, and return its options for `fit`. For EM, `lr` is the first step."""
    if recipe not in BATCH_SIZES:
        raise ValueError(f"unknown recipe {recipe!r}; choose from {', '.join(BATCH_SIZES)}")
    options: dict[str, Any] = {
        "batch_size": BATCH_SIZES[recipe], "patience": PATIENCE, "validation": VALIDATION, "seed": seed,
        "smoothing": Smoothing(width=smoothing) if smoothing else None,
    }  # fmt: skip
    if recipe == "paper":
        return options | {"lr": lr}
    training_rows, _ = split_rows(len(x), VALIDATION, seed)
    start_from_images(circuit, x[training_rows[:_STARTING_IMAGES]], seed=seed)
    return options | {"em": EM(first_step=lr, last_step=lr / 25)}


@torch.no_grad()
def start_from_images(circuit: Circuit, x: Any, *, seed: int = 0) -> None:
    """Start each component of the leaves near the grey levels of a real pair of pixels, and each sum near few products.

    A pair is two leaves under one region, from any such region of any image. The first pair is black.
    In each layer, all first children share one start, and all the others another. From nearly equal components, as in
    `Circuit.random`, EM would take many steps to tell them apart.
    """
    evidence, generator = Evidence(circuit, x), torch.Generator().manual_seed(seed)
    siblings = torch.tensor(circuit.layers[0].child_regions[:, :2])
    pairs = evidence.codes()[:, siblings].flatten(0, 1)
    pairs = pairs[pairs.any(1)]
    if not len(pairs):
        raise ValueError("every image is black, so there are no grey levels to start from")
    levels = pairs[torch.randint(len(pairs), circuit.leaves.logits.shape[2:], generator=generator)].T
    levels[:, 0] = 0
    frequencies = category_frequencies(evidence, [np.arange(len(evidence))])
    near = _STARTING_BAND.matrix(frequencies)[:, levels].movedim(0, 1)
    starts = [(0.99 * near + 0.01 * frequencies[:, None]).log()]
    starts += [_SPREAD * torch.randn(2, *layer.logits.shape[1:], generator=generator) for layer in circuit.layers]
    later = torch.ones(circuit.starts[-1], dtype=torch.int64)  # 0 for a region that is its parent's first child
    later[np.concatenate([layer.child_regions[:, 0] for layer in circuit.layers])] = 0
    for table, start, sides in zip(circuit.tables, starts, later.tensor_split(circuit.starts[1:-1]), strict=True):
        table.logits.copy_(start.float()[sides])
