"""Tables 2 to 6: train a circuit, score the test set once, and confirm the score."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from pcnum.arithmetic.queries import bits_per_dimension
from pcnum.arithmetic.sampling import sample
from pcnum.arithmetic.schemes import LogSumExp
from pcnum.circuit.circuit import Circuit
from pcnum.experiments.noflo.recipes import PATIENCE
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.noflo.slips import SUSPECT
from pcnum.experiments.sweep import Place
from pcnum.reference.certified import certified_log_likelihood

CERTIFIED_IMAGES = 32
DIGITS = 20  # of a reference
SAMPLES = 12


def certified(circuit: Circuit, x: Tensor) -> np.ndarray:
    """log p of the first `CERTIFIED_IMAGES` images, from the certified reference."""
    return np.array(certified_log_likelihood(circuit, x[:CERTIFIED_IMAGES], DIGITS), float)


def total_mass(circuit: Circuit) -> float:
    """The sum over all states, by summing each leaf over its categories and carrying the sums to the root."""
    leaves, layers = circuit.to_arrays()
    masses = list(leaves.sum(-1))
    for children, weights in layers:
        for row, matrix in zip(children, weights, strict=True):
            masses.append(matrix @ np.prod([masses[child] for child in row if child >= 0], axis=0))
    return float(masses[-1].item())


@dataclass(frozen=True)
class Density(Run):
    """A row of `density` and the run's `curves`. `certified_error` is the largest on the first test images, in nats.

    `test_bpd` is from the run's own scheme. `correct_bpd` and `slip_bpd` score the same weights and images with
    `LogSumExp` and with the suspected slip. The rows' commit and hardware are those that trained the circuit.
    """

    table: ClassVar[str] = "density"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        history = run.history
        log_p = run.log_p(run.test, self.arithmetic, self.dtype).numpy()
        kept = history[history["kept"]].iloc[0]
        row = {
            "test_bpd": bits_per_dimension(log_p, run.circuit.variables),
            "correct_bpd": run.test_bpd(LogSumExp(), self.dtype),
            "slip_bpd": run.test_bpd(SUSPECT, self.dtype),
            "validation_bpd": kept["validation_bpd"],
            "kept_epoch": kept["epoch"],
            "epochs": len(history),
            "stopped_by": "patience" if len(history) - kept["epoch"] >= PATIENCE else "max_epochs",
            "seconds": history["seconds"].sum(),
            "certified_error": np.abs(log_p[:CERTIFIED_IMAGES] - certified(run.circuit, run.test)).max(),
            "total_mass": total_mass(run.circuit),
            "path": kept["path"],
        }
        tables = {"curves": history[["epoch", "train_bpd", "validation_bpd", "kept"]], self.table: pd.DataFrame([row])}
        return {name: rows.assign(source=run.source, **run.circuit.notes["origin"]) for name, rows in tables.items()}


@dataclass(frozen=True)
class Samples(Run):
    """The first draws from the trained circuit. `image` holds the pixels row by row, two hexadecimal digits each."""

    table: ClassVar[str] = "samples"

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        run = self.train(place)
        images = [image.byte().numpy().tobytes().hex() for image in sample(run.circuit, SAMPLES).cpu()]
        return {self.table: pd.DataFrame({"draw": range(SAMPLES), "image": images, "source": run.source})}
