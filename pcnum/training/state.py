"""Where a training run stands, and its checkpoint file."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pcnum.arithmetic.step import Adam
from pcnum.files import StrPath, read_tensors, write_tensors
from pcnum.model.circuit import Circuit

FORMAT, VERSION = "pcnum checkpoint", 1


@dataclass
class Run:
    """A run between two epochs. `kept` holds the best weights so far, or the starting ones before any epoch."""

    circuit: Circuit
    adam: Adam
    recipe: dict[str, Any]
    kept: list[Tensor]
    kept_epoch: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def logits(self) -> list[Tensor]:
        return [table.logits for table in self.circuit.tables]

    def finish_epoch(self, row: dict[str, Any]) -> None:
        """Record an epoch, and keep its weights if they are the best. Without validation, the latest are."""
        best = self.history[self.kept_epoch - 1]["validation_bpd"] if self.kept_epoch else math.inf
        self.history.append(row)
        if math.isnan(row["validation_bpd"]) or row["validation_bpd"] < best:
            _copy(self.logits, self.kept)
            self.kept_epoch = len(self.history)

    def restore_kept(self) -> None:
        _copy(self.kept, self.logits)

    def save(self, path: StrPath) -> None:
        header = {"recipe": self.recipe, "steps": self.adam.steps, "kept": self.kept_epoch, "history": self.history}
        write_tensors(path, FORMAT, VERSION, self._tensors(), header)

    def resume(self, path: StrPath, epochs: int) -> None:
        """Take up the state in a checkpoint, which must come from this very recipe, and be within `epochs`."""
        saved, header = read_tensors(path, FORMAT, VERSION)
        for name, theirs in header["recipe"].items():
            if theirs != self.recipe[name]:
                raise ValueError(
                    f"the checkpoint {path} is from another run: its {name} is {theirs}, not {self.recipe[name]}. "
                    "Give another path, or delete the file to start afresh"
                )
        if len(header["history"]) > epochs:
            raise ValueError(f"the checkpoint {path} holds {len(header['history'])} epochs, more than epochs={epochs}")
        ours = self._tensors()
        _copy([saved[name] for name in ours], list(ours.values()))
        self.adam.steps, self.kept_epoch, self.history = header["steps"], header["kept"], header["history"]

    def _tensors(self) -> dict[str, Tensor]:
        groups = {"logits": self.logits, "kept": self.kept, "first": self.adam.first, "second": self.adam.second}
        return {f"{number}.{name}": tensor for name, group in groups.items() for number, tensor in enumerate(group)}


@torch.no_grad()
def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
