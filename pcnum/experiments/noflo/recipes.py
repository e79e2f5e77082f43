"""The paper's recipe, and our two: mini-batch EM with smoothed leaves, from a start that is taken from the images.

"em-shared" also shares counts between the places of the image, and needs only the public options of `fit`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.io.tables import as_arrays
from pcnum.training.em import EM
from pcnum.training.plan import split_rows
from pcnum.training.sharing import Sharing, Smoothing, category_frequencies

PATIENCE = 5
VALIDATION = 0.05
BATCH_SIZES = {"paper": 50, "em": 1000, "em-shared": 1000}
_STARTING_IMAGES = 5000
_STARTING_BAND = Smoothing(width=6, taper=0.3)
_SUM_DEVIATION = 2.0  # of the sums' starting logits
_SHARED_TAPER = 0.05


def prepare(recipe: str, circuit: Circuit, x: Tensor, lr: float, smoothing: float, seed: int) -> dict[str, Any]:
    """Give a random circuit the recipe's start, and return its options for `fit`. For EM, `lr` is the first step."""
    if recipe not in BATCH_SIZES:
        raise ValueError(f"unknown recipe {recipe!r}; choose from {', '.join(BATCH_SIZES)}")
    options: dict[str, Any] = {
        "batch_size": BATCH_SIZES[recipe],
        "patience": PATIENCE,
        "validation": VALIDATION,
        "seed": seed,
        "smoothing": Smoothing(width=smoothing) if smoothing else None,
    }
    if recipe == "paper":
        return options | {"lr": lr}
    options["em"] = EM(first_step=lr, last_step=lr / 25)
    if recipe == "em-shared":
        narrow = Smoothing(width=smoothing, taper=_SHARED_TAPER) if smoothing else None
        return options | {"smoothing": narrow, "sharing": Sharing(), "start": "data"}
    training_rows, _ = split_rows(len(x), VALIDATION, seed)
    start_from_images(circuit, x[training_rows[:_STARTING_IMAGES]], seed=seed)
    return options


@torch.no_grad()
def start_from_images(circuit: Circuit, x: Any, *, seed: int = 0) -> None:
    """Start each leaf component near the grey levels of a real pair of pixels, and each sum near few products.

    A pair is two leaves under one region, from any such region of any image. The first pair is black. In each layer,
    all first children share one start, and all the others another. From nearly equal components, as in
    `Circuit.random`, EM would take many steps to tell them apart. This is the start of the recipe "em". For other
    work, `fit` has `start="data"`.

    Args:
        circuit: A categorical circuit, whose weights are replaced.
        x: Training images.
        seed: The seed of the random choices.
    Returns:
        Nothing. The circuit is changed in place.
    Example:
        >>> circuit = pcnum.Circuit.random(pcnum.image_tree(2, 2), 2)
        >>> from pcnum.experiments.noflo.recipes import start_from_images
        >>> start_from_images(circuit, [[0, 10, 200, 255]])
    """
    evidence = Evidence(circuit, **as_arrays(circuit, x))
    generator = torch.Generator("cpu").manual_seed(seed)
    siblings = torch.tensor(circuit.layers[0].child_regions[:, :2], device="cpu")
    pairs = evidence.codes().cpu()[:, siblings].flatten(0, 1)
    pairs = pairs[pairs.any(1)]
    if not len(pairs):
        raise ValueError("every image is black, so there are no grey levels to start from")
    levels = pairs[torch.randint(len(pairs), circuit.leaves.logits.shape[2:], generator=generator, device="cpu")].T
    levels[:, 0] = 0
    frequencies = category_frequencies(evidence, [np.arange(len(evidence))]).cpu()
    near = _STARTING_BAND.matrix(frequencies)[:, levels].movedim(0, 1)
    starts = [(0.99 * near + 0.01 * frequencies[:, None]).log()]
    for layer in circuit.layers:
        starts.append(_SUM_DEVIATION * torch.randn(2, *layer.logits.shape[1:], generator=generator, device="cpu"))
    later = torch.ones(circuit.starts[-1], dtype=torch.int64, device="cpu")  # 0 for a parent's first child
    later[torch.from_numpy(np.concatenate([layer.child_regions[:, 0] for layer in circuit.layers])).long()] = 0
    for table, start, sides in zip(circuit.tables, starts, later.tensor_split(circuit.starts[1:-1]), strict=True):
        table.logits.copy_(start.float()[sides])
