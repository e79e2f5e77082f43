"""Hidden Chow-Liu trees on five tables of binary variables."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch

import pcnum
from pcnum.datasets.circuits import load_binary_set
from pcnum.experiments.sweep import Job, Place


@dataclass(frozen=True)
class TableDensity(Job):
    """The mean log p of the splits `valid` and `test`, after training on `train`.

    The defaults are those of `pcnum train`, but for C. With a `pseudo_count`, EM trains on every row, to the end.
    """

    table: ClassVar[str] = "table-density"
    dataset: str
    components: int = 16
    lr: float = 0.05
    batch_size: int = 50
    pseudo_count: float = 0.0
    max_epochs: int = 50
    seed: int = 0

    def check_data(self) -> None:
        load_binary_set(self.dataset, "test")

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        x = load_binary_set(self.dataset, "train")
        circuit = pcnum.circuit_for(x, self.components, "chow-liu", seed=self.seed)
        history = pcnum.fit(
            circuit,
            x,
            lr=self.lr,
            batch_size=self.batch_size,
            epochs=self.max_epochs,
            validation=0 if self.pseudo_count else 0.05,
            seed=self.seed,
            em=pcnum.EM(pseudo_count=self.pseudo_count) if self.pseudo_count else None,
            device=place.device,
            progress=place.progress,
        )
        with torch.no_grad():
            row = {split: circuit(load_binary_set(self.dataset, split)).mean().item() for split in ("valid", "test")}
        return {self.table: pd.DataFrame([row]).assign(epochs=len(history), source=self.dataset)}
