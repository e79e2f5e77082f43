"""Tables 2 to 6: train a circuit, and score the test set once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import torch

from pcnum.arithmetic.schemes import SCHEMES, Scheme
from pcnum.datasets import Dataset, load_dataset
from pcnum.experiments.sweep import Job, Place
from pcnum.inference import bits_per_dimension, log_likelihood
from pcnum.model.circuit import Circuit
from pcnum.model.structures import image_tree
from pcnum.training.fit import fit

PATIENCE = 5


def train_once(circuit: Circuit, x: Any, file: Path, place: Place, **options: Any) -> tuple[Circuit, pd.DataFrame]:
    """`fit`, resumed from a checkpoint beside `file`. Once that file holds the result, it is only read."""
    checkpoint = file.with_suffix(".checkpoint")
    if not file.exists():
        history = fit(circuit, x, checkpoint=checkpoint, device=place.device, progress=place.progress, **options)
        circuit.notes["history"] = history.to_dict("list")
        circuit.save(file)
    checkpoint.unlink(missing_ok=True)
    trained = Circuit.load(file)
    return trained, pd.DataFrame(trained.notes["history"])


@dataclass(frozen=True)
class Density(Job):
    """One run. `max_epochs` is 50 in the paper; the column `stopped_by` says whether a run reached it."""

    table: ClassVar[str] = "density"

    dataset: str
    tree: str = "neighbor"
    components: int = 64
    scheme: str = "NoFlo"
    recipe: str = "paper"
    lr: float = 0.05
    max_epochs: int = 50
    seed: int = 0

    @property
    def arithmetic(self) -> Scheme:
        return {scheme.name: scheme for scheme in SCHEMES}[self.scheme]

    def train(self, data: Dataset, place: Place) -> tuple[Circuit, pd.DataFrame]:
        _, height, width = data.train.x.shape
        circuit = Circuit.random(image_tree(height, width, self.tree), self.components, seed=self.seed)
        return train_once(
            circuit, data.train.x, place.work / f"{self.name}.safetensors", place, scheme=self.arithmetic, lr=self.lr,
            epochs=self.max_epochs, patience=PATIENCE, seed=self.seed, source=data.label,
        )  # fmt: skip

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        data = load_dataset(self.dataset)
        circuit, history = self.train(data, place)
        with torch.no_grad():
            log_p = log_likelihood(circuit, data.test.x, self.arithmetic, device=place.device)
        kept = history[history["kept"]].iloc[0]
        row = {
            "test_bpd": bits_per_dimension(log_p, circuit.variables),
            "validation_bpd": kept["validation_bpd"],
            "kept_epoch": kept["epoch"],
            "epochs": len(history),
            "stopped_by": "patience" if len(history) - kept["epoch"] >= PATIENCE else "max_epochs",
            "seconds": history["seconds"].sum(),
            "path": kept["path"],
            "source": data.label,
        }
        curve = history[["epoch", "train_bpd", "validation_bpd", "kept", "seconds", "source"]]
        return {"curves": curve, self.table: pd.DataFrame([row])}
