"""Where a training run stands, and its checkpoint file."""

import math
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from pcnum.files import StrPath, checksum, read_tensors, write_tensors
from pcnum.model.circuit import Circuit
from pcnum.training.adam import Adam
from pcnum.training.diagnosis import NonFiniteLoss
from pcnum.training.em import RunningCounts

FORMAT, VERSION = "pcnum checkpoint", 1
_LARGEST_IN_MEMORY = 2**26  # bytes


def shelf() -> IO[bytes]:
    """A place for the best weights. They are touched once an epoch, so large ones wait in a temporary file."""
    return tempfile.SpooledTemporaryFile(_LARGEST_IN_MEMORY)


@dataclass
class Run:
    """A run between two epochs. `kept` holds the best weights so far, or the starting ones before any epoch."""

    circuit: Circuit
    optimiser: Adam | RunningCounts
    recipe: dict[str, Any]
    kept: IO[bytes]
    criterion: str = "validation_bpd"  # the column of the history in which less is better
    kept_at: int = -1  # bytes into `kept`; nothing is there yet
    kept_epoch: int = 0
    start: str = ""  # the checksum of the starting weights, in a run with a checkpoint
    history: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._keep(self.logits)

    @property
    def logits(self) -> list[Tensor]:
        return [table.logits for table in self.circuit.tables]

    def finish_epoch(self, row: dict[str, Any]) -> None:
        """Record an epoch, and keep its weights if they are the best. Without validation, the latest are."""
        best = self.history[self.kept_epoch - 1][self.criterion] if self.kept_epoch else math.inf
        self.history.append(row)
        if math.isnan(row[self.criterion]) or row[self.criterion] < best:
            self._keep(self.logits)
            self.kept_epoch = len(self.history)

    def failure(self, stage: str, cause: str) -> NonFiniteLoss:
        kept = f"the weights of epoch {self.kept_epoch}" if self.kept_epoch else "its starting weights"
        return NonFiniteLoss(
            f"the {stage} loss is not finite in epoch {len(self.history) + 1}: {cause}. The circuit keeps {kept}."
        )

    def restore_kept(self) -> None:
        self._recall(self.logits)

    def save(self, path: StrPath) -> None:
        header = {
            "recipe": self.recipe,
            "steps": self.optimiser.steps,
            "kept": self.kept_epoch,
            "history": self.history,
        }
        header["start"] = self.start
        kept = [torch.empty(table.shape, dtype=table.dtype, device="cpu") for table in self.logits]
        self._recall(kept)
        write_tensors(path, FORMAT, VERSION, self._tensors() | _named("kept", kept), header)

    def resume(self, path: StrPath, epochs: int) -> None:
        """Take up the state in a checkpoint, which must come from this very recipe, and be within `epochs`."""
        saved, header = read_tensors(path, FORMAT, VERSION)
        for name, theirs in header["recipe"].items():
            if theirs != self.recipe.get(name):
                raise ValueError(
                    f"the checkpoint {path} is from another run: its {name} is {theirs}, not {self.recipe.get(name)}. "
                    "Give another path, or delete the file to start afresh"
                )
        if len(header["history"]) > epochs:
            raise ValueError(f"the checkpoint {path} holds {len(header['history'])} epochs, more than epochs={epochs}")
        ours, kept = self._tensors(), [saved[name] for name in _named("kept", self.logits)]
        if self.start not in (header["start"], fingerprint(kept)):
            warnings.warn(
                f"the checkpoint {path} began from other weights than this circuit's, and replaces them", stacklevel=3
            )
        self.start = header["start"]
        with torch.no_grad():
            for name, tensor in ours.items():
                tensor.copy_(saved[name])
        self._keep(kept)
        self.optimiser.steps, self.kept_epoch, self.history = header["steps"], header["kept"], header["history"]

    def _tensors(self) -> dict[str, Tensor]:
        groups = {"logits": self.logits} | self.optimiser.tables
        return {name: table for group, tables in groups.items() for name, table in _named(group, tables).items()}

    def _keep(self, tables: list[Tensor]) -> None:
        """Write beside the last copy and then switch, so that an interrupt leaves one of the two whole."""
        place = 0 if self.kept_at else sum(table.nbytes for table in tables)
        self.kept.seek(place)
        try:
            for piece in _pieces(tables):
                self.kept.write(piece.cpu().contiguous().numpy().data)
            self.kept.flush()
        except OSError as error:
            raise OSError(f"cannot keep the best weights in a temporary file (see TMPDIR): {error}") from error
        self.kept_at = place

    def _recall(self, tables: list[Tensor]) -> None:
        self.kept.seek(self.kept_at)
        for piece in _pieces(tables):
            piece.copy_(torch.frombuffer(bytearray(self.kept.read(piece.nbytes)), dtype=piece.dtype).view(piece.shape))


def fingerprint(tables: list[Tensor]) -> str:
    return checksum(_named("logits", tables))


def _pieces(tables: list[Tensor]) -> Iterator[Tensor]:
    """Views of a few megabytes each, in order."""
    return (piece for table in tables for piece in table.detach().split(1 + 2**22 // table[0].nbytes))


def _named(group: str, tables: list[Tensor]) -> dict[str, Tensor]:
    return {f"{number}.{group}": table for number, table in enumerate(tables)}
