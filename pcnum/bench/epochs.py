"""What the trusted default costs in training, over whole epochs. The weights grow peaked, so a late one counts too."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

import pcnum
from pcnum.bench.report import stages, stamp
from pcnum.bench.workload import CPU, DATASET, SIDE
from pcnum.circuit.hardware import resolve_device
from pcnum.circuit.limits import whole_number
from pcnum.referee.timing import quartiles


def epoch_cost(
    components: int = 64,
    *,
    dataset: str = DATASET,
    repeats: int = 5,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """Train one circuit by `NoFlo` and one by the default, an epoch each in turn, with the NoFlo paper's recipe.

    Args:
        components: The components in each region.
        dataset: The name of a set of 28×28 images.
        repeats: The number of epochs.
        device: "cpu" or "cuda".
        progress: Whether to show a progress bar.
    Returns:
        A row for each. `value` is an epoch's time in ms, with its validation. `over_noflo` is the ratio of the total
        times, and `worst_over_noflo` the largest ratio in one epoch.
    Example:
        >>> pcnum.bench.epoch_cost(2, repeats=1, progress=False)["contestant"].tolist()
        ['NoFlo', 'default']
    """
    data, target = pcnum.load_dataset(dataset), resolve_device(device, CPU)
    schemes, histories = {"NoFlo": pcnum.NoFlo(), "default": None}, {}

    def train(name: str, x: torch.Tensor, epochs: int, checkpoint: Path | None) -> pd.DataFrame:
        circuit = pcnum.Circuit.random(pcnum.image_tree(SIDE, SIDE), components, init="normal").to(target)
        return pcnum.fit(
            circuit, x, schemes[name], epochs=epochs, patience=epochs, checkpoint=checkpoint, progress=False
        )

    for name in schemes:  # so that no timed epoch compiles
        train(name, data.train.x[:100], 1, None)
    with TemporaryDirectory() as folder:
        for epoch in stages(range(1, whole_number("repeats", repeats) + 1), "epoch {}".format, progress):
            for name in schemes:
                histories[name] = train(name, data.train.x, epoch, Path(folder, name))
    rows, paper = [], histories["NoFlo"]["seconds"]
    for name, history in histories.items():
        seconds = history["seconds"]
        row = {"task": "epoch", "components": components, "images": len(data.train.x), "contestant": name}
        row |= {"over_noflo": seconds.sum() / paper.sum(), "worst_over_noflo": (seconds / paper).max()}
        rows.append(row | quartiles(seconds.tolist()) | {"bpd": history["validation_bpd"].min()})
    return stamp(pd.DataFrame(rows), target).assign(source=data.label)
