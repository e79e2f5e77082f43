"""The run that all training shares: the loop over epochs, the best weights so far, and the checkpoint file."""

import math
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from pcnum.arithmetic.precision import dtype_name, strict
from pcnum.arithmetic.trusted import row_blocks
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.columns import set_columns
from pcnum.circuit.files import checksum, read_tensors, write_tensors
from pcnum.circuit.limits import require_memory, warn
from pcnum.training.diagnosis import NonFiniteLoss, NotFinite, find_cause, invalid_layer, too_steep, warn_of_collapse
from pcnum.training.plan import DEFAULT, Plan
from pcnum.training.start import normalise

FORMAT, VERSION = "pcnum checkpoint", 1
_LARGEST_IN_MEMORY = 2**26  # bytes of the best weights. They are touched once an epoch, so more wait in a file


class Optimiser(Protocol):
    """What a checkpoint needs of Adam or EM."""

    steps: int

    @property
    def tables(self) -> dict[str, list[Tensor]]: ...


class Run:
    """A run between two epochs.

    `file` has room for two copies of the weights. The first starts as the caller's own, and stays so until this call
    finishes an epoch. The copy at `kept_at` is the best so far.
    """

    def __init__(
        self, plan: Plan, optimiser: Optimiser, recipe: dict[str, Any], criterion: str, file: IO[bytes]
    ) -> None:
        self.plan, self.optimiser, self.criterion, self.file = plan, optimiser, criterion, file
        self.recipe = plan.recipe | recipe
        self.logits: list[Tensor] = [table.logits for table in plan.circuit.tables]
        self.history: list[dict[str, Any]] = []
        self.kept_epoch = 0
        self.start = ""  # the checksum of the starting weights, in a run with a checkpoint
        self.progressed = False  # whether this call has finished an epoch
        self.callers_columns = plan.circuit.columns
        self.created: list[Path] = []  # the checkpoint and its folders, as far as this call made them
        self.kept_at = -1  # bytes into `file`
        self._keep(self.logits)

    def begin(self, patience: int, start: Callable[[], None]) -> None:
        """Give the circuit its columns, and resume from the checkpoint or start one. A bad path costs no epoch.

        `start` may replace the weights of a run that is not resumed.
        """
        set_columns(self.plan.circuit, self.plan.columns)
        path = self.plan.checkpoint
        if path is None:
            start()
            return
        self.recipe |= _identity(self.plan)
        self.start = _fingerprint(self.logits)
        if not path.exists():
            self.created = [part for part in (path, *path.parents) if not (part.exists() or part.is_symlink())]
            start()
            self._save(path)
            return
        self._resume(path)
        if not self.finished(patience):
            tempfile.TemporaryFile(dir=path.parent).close()  # raises if the next epoch could not be saved

    def finished(self, patience: int) -> bool:
        return len(self.history) >= self.plan.epochs or len(self.history) - self.kept_epoch >= patience

    def finish_epoch(self, row: dict[str, Any]) -> None:
        """Record an epoch, and keep its weights if they are the best. Without validation, the latest are."""
        best = self.history[self.kept_epoch - 1][self.criterion] if self.kept_epoch else math.inf
        self.progressed = True
        self.history.append(row)
        if math.isnan(row[self.criterion]) or row[self.criterion] < best:
            self._keep(self.logits)
            self.kept_epoch = len(self.history)
        if self.plan.checkpoint is not None:
            self._save(self.plan.checkpoint)

    def restore_kept(self) -> None:
        self._recall(self.logits, self.kept_at)

    def abandon(self, *, refused: bool) -> None:
        """After an error, leave the best weights. If there are none, or the call is refused, undo all that it did."""
        if self.kept_epoch and (self.progressed or not refused):
            self.restore_kept()
            return
        self._recall([logits.data for logits in self.logits], 0)  # autograd need not hear of an undone change
        self.plan.circuit.columns = self.callers_columns
        for path in self.created:
            with suppress(OSError):  # it was never made, or another run now uses the folder
                if path == self.plan.checkpoint:
                    path.unlink()
                else:
                    path.rmdir()

    def _save(self, path: Path) -> None:
        header = {
            "recipe": self.recipe,
            "steps": self.optimiser.steps,
            "kept": self.kept_epoch,
            "history": self.history,
            "start": self.start,
        }
        kept = [torch.empty(table.shape, dtype=table.dtype, device="cpu") for table in self.logits]
        self._recall(kept, self.kept_at)
        write_tensors(path, FORMAT, VERSION, self._tensors() | _named("kept", kept), header)

    def _resume(self, path: Path) -> None:
        """Take up the state in a checkpoint, which must come from this very recipe, and be within its epochs."""
        saved, header = read_tensors(path, FORMAT, VERSION)
        if self.plan.scheme_name == DEFAULT and header["recipe"]["scheme's settings"] == "NoFlo()":
            # In a checkpoint of an earlier release, that is also what a call without a scheme wrote.
            header["recipe"] |= {"scheme": DEFAULT, "scheme's settings": DEFAULT}
        for name, theirs in header["recipe"].items():
            if theirs != self.recipe.get(name):
                raise ValueError(
                    f"the checkpoint {path} is from another run: its {name} is {theirs}, not {self.recipe.get(name)}. "
                    "Give another path, or delete the file to start afresh"
                )
        done, epochs = len(header["history"]), self.plan.epochs
        if done > epochs:
            raise ValueError(f"the checkpoint {path} holds {done} epochs, more than epochs={epochs}")
        # Leaves that were saved with padding have another checksum, so their start cannot be compared.
        comparable = saved["0.logits"].shape == self.logits[0].shape
        saved |= {name: self.plan.circuit.leaves.repacked(saved[name]) for name in saved if name.startswith("0.")}
        kept = [saved[name] for name in _named("kept", self.logits)]
        if comparable and self.start not in (header["start"], _fingerprint(kept)):
            warn(f"the checkpoint {path} began from other weights than this circuit's, and replaces them")
        self.start = header["start"]
        for name, tensor in self._tensors().items():
            tensor.detach().copy_(saved[name])
        if header["kept"]:
            self._keep(kept)
        self.optimiser.steps, self.kept_epoch, self.history = header["steps"], header["kept"], header["history"]

    def _tensors(self) -> dict[str, Tensor]:
        groups = {"logits": self.logits} | self.optimiser.tables
        return {name: table for group, tables in groups.items() for name, table in _named(group, tables).items()}

    def _keep(self, tables: list[Tensor]) -> None:
        """Write beside the last copy and then switch, so that an interrupt leaves one of the two whole."""
        place = sum(table.nbytes for table in tables) if self.kept_at == 0 else 0
        self.file.seek(place)
        try:
            for piece in _pieces(tables):
                self.file.write(piece.cpu().contiguous().numpy().data)
            self.file.flush()
        except OSError as error:
            raise OSError(f"cannot keep the best weights in a temporary file (see TMPDIR): {error}") from error
        self.kept_at = place

    def _recall(self, tables: list[Tensor], place: int) -> None:
        self.file.seek(place)
        for piece in _pieces(tables):
            content = bytearray(self.file.read(piece.nbytes))
            piece.copy_(torch.frombuffer(content, dtype=piece.dtype).view(piece.shape))


def is_checkpoint_of(path: Path, circuit: Circuit) -> bool:
    """Whether the file is a checkpoint of a circuit with this structure."""
    return path.is_file() and read_tensors(path, FORMAT, VERSION)[1]["recipe"]["circuit"] == _structure(circuit)


def _structure(circuit: Circuit) -> str:
    wiring = {str(n): torch.tensor(layer.child_regions, device="cpu") for n, layer in enumerate(circuit.layers)}
    wiring |= circuit.leaves.fingerprint()
    shapes = [circuit.leaves.padded_shape, *(list(layer.logits.shape) for layer in circuit.layers)]
    sizes = ", ".join(f"{dtype_name(t.logits.dtype)} {shape}" for t, shape in zip(circuit.tables, shapes, strict=True))
    return f"{sizes}, on the tree {checksum(wiring)}"


def _identity(plan: Plan) -> dict[str, Any]:
    """What tells a checkpoint of this circuit and data from one of another."""
    evidence, data = plan.evidence, 0
    for rows in evidence.slices(1024):
        data = zlib.crc32(evidence.codes(rows).numpy().data, data)
    return {
        "circuit": _structure(plan.circuit),
        "data": f"{len(evidence)} inputs, CRC {data:08x}",
        "scheme's settings": plan.scheme_settings,
    }


def _fingerprint(tables: list[Tensor]) -> str:
    return checksum(_named("logits", tables))


def _pieces(tables: list[Tensor]) -> Iterator[Tensor]:
    """Views of a few megabytes each, in order."""
    for table in tables:
        yield from table.detach().split(1 + 2**22 // table[0].nbytes)


def _named(group: str, tables: list[Tensor]) -> dict[str, Tensor]:
    return {f"{number}.{group}": table for number, table in enumerate(tables)}


class Objective(Protocol):
    """What `fit` or `fit_classifier` minimises. Its methods raise `NotFinite` if the loss is not finite."""

    optimiser: Optimiser
    recipe: dict[str, Any]  # its own settings, for the checkpoint
    criterion: str  # the score in which less is better
    labels: dict[str, str]  # further columns of the history

    def start_epoch(self) -> None: ...

    def step(self, rows: np.ndarray, rng: np.random.Generator) -> float:
        """Take a step on these inputs, and return their mean loss."""

    def scores(self, train_loss: float, last_rows: np.ndarray) -> dict[str, float]:
        """An epoch's scores, given the mean loss of its steps and the inputs of the last one."""


def train(
    plan: Plan,
    make_objective: Callable[[], Objective],
    patience: int,
    memory: int,
    start: Callable[[], None] = lambda: None,
) -> pd.DataFrame:
    """Train from where the checkpoint stands, and return the history. The objective needs `memory` bytes.

    However it ends, the circuit keeps the best weights. A call that is refused before it finishes an epoch leaves the
    circuit and the files as they were. `start` may replace the weights before the first epoch.
    """
    circuit = plan.circuit

    def begin() -> None:
        normalise(circuit)
        start()

    moved = [logits for logits in circuit.parameters() if logits.device != plan.device or not logits.is_contiguous()]
    require_memory(memory + sum(logits.nbytes for logits in moved), "training this circuit", plan.device)
    file = tempfile.SpooledTemporaryFile(_LARGEST_IN_MEMORY)  # noqa: SIM115
    with file, torch.inference_mode(False), placed(circuit, plan.device), torch.no_grad():
        objective = make_objective()
        run = Run(plan, objective.optimiser, objective.recipe, objective.criterion, file)
        try:
            run.begin(patience, begin)
            with strict(plan.device):
                _run_epochs(plan, objective, run, patience)
        except BaseException as error:
            run.abandon(refused=not isinstance(error, NotFinite | KeyboardInterrupt))
            if isinstance(error, NotFinite):
                warn_of_collapse(plan)
                raise _failure(error, run) from None
            raise
        run.restore_kept()
        warn_of_collapse(plan)
    history = pd.DataFrame(run.history)
    history.insert(3, "kept", history["epoch"] == run.kept_epoch)
    return history.assign(scheme=plan.scheme_name, dtype=dtype_name(plan.dtype), source=plan.source)


def _run_epochs(plan: Plan, objective: Objective, run: Run, patience: int) -> None:
    steps = plan.steps_per_epoch
    bar = tqdm(total=plan.epochs * steps, initial=len(run.history) * steps, unit="step", disable=not plan.progress)
    with bar:
        while not run.finished(patience):
            try:
                row = _train_epoch(plan, objective, len(run.history) + 1, bar)
            except ValueError as error:
                if any(table.loses_weights() for table in plan.circuit.tables):
                    cause = "a step took a weight below 1e-308, which float64 cannot hold; lower the learning rate"
                    raise NotFinite("training", cause) from error
                raise
            run.finish_epoch(row)
            bar.set_postfix(dict(list(row.items())[:3]))


def _train_epoch(plan: Plan, objective: Objective, epoch: int, bar: tqdm) -> dict[str, Any]:
    """Visit every training row once, and return the epoch's row of the history."""
    began, total = time.perf_counter(), 0.0
    rng = np.random.default_rng([plan.seed, epoch])
    objective.start_epoch()
    for rows in row_blocks(rng.permutation(plan.train_rows), plan.batch_size):
        total += objective.step(rows, rng) * len(rows)
        bar.update()
    if invalid_layer(plan.circuit) is not None:  # by the last update, which no further step has tried
        raise NotFinite("training", find_cause(plan, rows))
    if plan.scheme is None:
        _refuse_overflow(objective.optimiser)
    scores = objective.scores(total / len(plan.train_rows), rows)
    seconds = time.perf_counter() - began
    return {"epoch": epoch, **scores, "seconds": seconds, **objective.labels, "device": plan.device.type}


def _refuse_overflow(optimiser: Optimiser) -> None:
    """Adam divides by the root of a mean square. Where that has overflowed, a weight would never move again."""
    for number, squares in enumerate(optimiser.tables.get("second", [])):
        if not squares.max().isfinite():
            raise NotFinite("training", too_steep(number, squares.dtype))


def _failure(error: NotFinite, run: Run) -> NonFiniteLoss:
    stage, cause = error.args
    kept = f"the weights of epoch {run.kept_epoch}" if run.kept_epoch else "its starting weights"
    return NonFiniteLoss(
        f"the {stage} loss is not finite in epoch {len(run.history) + 1}: {cause}. The circuit keeps {kept}."
    )


@contextmanager
def placed(circuit: Circuit, device: torch.device) -> Iterator[None]:
    """Hold the circuit on `device` with contiguous logits, and afterwards return their values to where they were."""
    home = circuit.device
    originals = [table.logits.data for table in circuit.tables]
    try:
        circuit.to(device)
        for table in circuit.tables:
            table.logits.data = table.logits.data.contiguous()
        yield
    finally:
        for table, original in zip(circuit.tables, originals, strict=True):
            trained = table.logits.data
            if _overlaps_itself(original):
                if not torch.equal(original, trained.to(home)):
                    continue  # there is no room for the new values, so the table keeps its copy
            elif trained.data_ptr() != original.data_ptr():
                original.copy_(trained)
            table.logits.data = original
        circuit.to(home)


def _overlaps_itself(tensor: Tensor) -> bool:
    """True if two of its values may share their memory, as they do after `expand`."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
