"""How few bits the published circuits need, and the record of an image circuit in 8 and 16 bits."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from matplotlib.figure import Figure

import pcnum
from pcnum.arithmetic.precision import as_format
from pcnum.circuit.limits import one_of, positive_number
from pcnum.experiments.checks import list_of
from pcnum.experiments.experiment import Experiment, Parameters, Results, span
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.sweep import Job, Place
from pcnum.experiments.wild import circuit_and_draws, own_circuit
from pcnum.plots.bits import errors_by_bits
from pcnum.referee.narrowest import FAMILIES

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
    """`fewest_bits` on draws from a published circuit or the reader's, for the largest error."""

    table: ClassVar[str] = "fronts"
    circuit: str
    draws: int = 40
    tolerance: float = 0.01

    def check_data(self) -> None:
        pcnum.fetch_circuit(self.circuit)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        circuit, x = circuit_and_draws(self.circuit, self.draws, place)
        families = place.given.get("FAMILIES", FAMILIES)
        found = pcnum.fewest_bits(circuit, x, self.tolerance, families=families, device=place.device)
        return {self.table: found.table.drop(columns="tolerance").assign(source="Draws from each circuit")}


def jobs(profile: str, device: str) -> list[Job]:
    """All need files, so only the profile `full` has them."""
    return [Record("fashion-mnist", max_epochs=3), *map(Front, PUBLISHED)] if profile == "full" else []


def _family(name: str, value: str) -> type:
    by_name = {family.__name__: family for family in FAMILIES}
    return by_name[one_of(name, value, by_name)]


def own_jobs(given: Parameters) -> list[Job]:
    return [Front(own_circuit(given), given.get("DRAWS", 40), given.get("TOLERANCE", 0.01))]


def _searches(results: Results) -> pd.DataFrame:
    """The last search on each circuit."""
    rows = results.rows("fronts")
    return rows.merge(rows[["circuit", "draws", "tolerance"]].drop_duplicates("circuit", keep="last"))


def draw(results: Results) -> Figure:
    rows = _searches(results)
    ordered = rows.sort_values(["bits", "error"])
    best = ordered["error"] <= ordered.groupby(["circuit", "family"])["error"].cummin()
    shown = rows[best.sort_index() | rows["chosen"]]
    height = 1.6 if rows["circuit"].nunique() > 5 else 2.3
    return errors_by_bits(shown, panels_by="circuit", lines_by="family", height=height, wrap=5)


def caption(results: Results) -> str:
    rows = _searches(results)
    bits, tolerance = rows["bits"][rows["chosen"]], span(rows["tolerance"], "g")
    found = f"The chosen formats store {span(bits, 'g')} bits" if len(bits) else "No format is enough"
    return (
        "The error of each family of formats against its bits, in its best scheme, on draws from each circuit. "
        f"{found} for an error of at most {tolerance} nats."
    )


def table(results: Results) -> pd.DataFrame:
    """The fewest bits, among the widths that were tried, that meet the tolerance."""
    rows = _searches(results)
    # Only a format that came up for the choice has a held-out error, so a missing one does not count against it.
    meets = (rows["error"] <= rows["tolerance"]) & ~(rows["held_out_error"] > rows["tolerance"])
    fewest = rows.assign(bits=rows["bits"].where(meets)).groupby(["circuit", "family"])["bits"].min().unstack()
    cells = fewest.reindex(rows["circuit"].unique()).map("{:g}".format, na_action="ignore")
    chosen = rows[rows["chosen"]].set_index("circuit")
    cells["Chosen"] = chosen["scheme"] + " in " + chosen["family"]
    return cells.astype(object).fillna("none").rename_axis(index="Circuit", columns=None).reset_index()


EXPERIMENT = Experiment(
    name="fronts",
    notebook="13-how-few-bits",
    jobs=jobs,
    own_jobs=own_jobs,
    checks={"TOLERANCE": positive_number, "FAMILIES": list_of(_family)},
    draw=draw,
    caption=caption,
    table=table,
)
