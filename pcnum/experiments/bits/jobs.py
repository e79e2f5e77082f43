"""The fronts of the published circuits, and the record in 8 and 16 bits."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch

import pcnum
from pcnum.arithmetic.precision import as_format
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.sweep import Job, Place

PUBLISHED = (
    *("nltcs.psdd", "alarm.net.ac", "HAR_TAN26F.net.ac", "NLTCS_200.spn", "NIPS5.spn", "NIPS80.spn"),
    *("dna.psdd", "baudio.psdd", "plants.psdd", "bbc.psdd"),
)


def mantissa(bits: int, top: int = 2, rounding: str = "nearest") -> pcnum.Float:
    """A float without a sign for numbers below 2**`top`. A product of two of `PowerOfTwo`'s mantissas is below 4."""
    return pcnum.Float(4, bits - 4, signed=False, bias=16 - top, specials="none", rounding=rounding)


CONTENDERS = {
    "16 bits": (pcnum.PowerOfTwo(), pcnum.Precision(mantissa(16), mantissa(16, top=1))),
    "8 bits, to nearest": (pcnum.PowerOfTwo(), mantissa(8)),
    "8 bits, keeping mass": (pcnum.PowerOfTwo(), pcnum.Precision(mantissa(8), mantissa(8, top=1), keep_mass=True)),
    "8 bits, stochastic": (pcnum.PowerOfTwo(), pcnum.Precision(mantissa(8, rounding="stochastic"), mantissa(8, top=1))),
    "8 bits, logarithmic": (pcnum.PowerOfTwo(), pcnum.Logarithmic(5, 3, signed=False, bias=30)),
    "8-bit weights alone": (pcnum.PowerOfTwo(), pcnum.Precision(torch.float32, mantissa(8, top=1))),
    "float16": (pcnum.LogSumExp(), torch.float16),
    "bfloat16": (pcnum.LogSumExp(), torch.bfloat16),
}
"""Chosen on the test images 5,000 to 5,039, which the record does not use."""


@dataclass(frozen=True)
class Record(Run):
    """The error of each of the `CONTENDERS` on the first test images, against the default in float64."""

    table: ClassVar[str] = "record"
    images: ClassVar[int] = 1000

    @torch.no_grad()
    def measure(self, circuit: pcnum.Circuit, x: torch.Tensor) -> pd.DataFrame:
        truth, rows = circuit(x, dtype=torch.float64), []
        for name, (scheme, dtype) in CONTENDERS.items():
            error = (circuit(x, scheme, dtype) - truth).cpu().numpy()
            row = {"contender": name, "arithmetic": scheme.name, "format": str(as_format(dtype)), "inputs": len(x)}
            sizes = pd.Series(abs(error))
            rows.append(row | {"median_error": sizes.median(), "max_error": sizes.max(), "bias": error.mean()})
        return pd.DataFrame(rows)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        trained = self.train(place)
        return {self.table: self.measure(trained.circuit, trained.test[: self.images]).assign(source=trained.source)}


@dataclass(frozen=True)
class Front(Job):
    """`fewest_bits` on draws from a published circuit, for the largest error."""

    table: ClassVar[str] = "fronts"
    circuit: str
    draws: int = 40
    tolerance: float = 0.01

    def check_data(self) -> None:
        pcnum.fetch_circuit(self.circuit)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        circuit = pcnum.read_circuit(pcnum.fetch_circuit(self.circuit))
        found = pcnum.fewest_bits(circuit, pcnum.sample(circuit, self.draws), self.tolerance, device=place.device)
        return {self.table: found.table.drop(columns="tolerance").assign(source="Draws from each circuit")}


def jobs(profile: str, device: str = "cpu") -> list[Job]:
    """All need files, so only the profile `full` has them."""
    return [Record("fashion-mnist", max_epochs=3), *map(Front, PUBLISHED)] if profile == "full" else []
