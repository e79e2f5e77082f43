"""Where each scheme fails on circuits that others have published, and our own circuits on those circuits' tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

import pcnum
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import one_of, whole_number
from pcnum.datasets.circuits import BINARY_SETS, CIRCUITS, load_binary_set
from pcnum.experiments.experiment import Experiment, Parameters, Results, count
from pcnum.experiments.sweep import Job, Place
from pcnum.plots.style import facets, legend, literal, origin, style

DTYPES = (torch.float64, torch.float32, torch.float16)
OWN = "your circuit"


def own_circuit(given: Parameters) -> str:
    """What jobs call the reader's circuit."""
    if "CIRCUIT" not in given:
        raise ValueError("this experiment needs the parameter CIRCUIT, which is a pcnum.Circuit")
    return OWN


def circuit_and_draws(name: str, draws: int, place: Place) -> tuple[Circuit, torch.Tensor]:
    """A published circuit or the reader's, and inputs that are drawn from it."""
    circuit = place.given["CIRCUIT"] if name == OWN else pcnum.read_circuit(pcnum.fetch_circuit(name))
    return circuit.on(place.device), pcnum.sample(circuit, draws, seed=place.given.get("SEED", 0))


@torch.no_grad()
def failures(circuit: Circuit, x: Any, probed: pd.DataFrame, schemes: Sequence[pcnum.Scheme]) -> pd.DataFrame:
    """A row for each scheme and dtype of the probe's table, with all of `x` held against the default in float64.

    `lost` is the share of `x` whose log p is not finite though the truth is, and `max_finite_error` is the largest
    error on the others.
    """
    truth, rows = pcnum.log_likelihood(circuit, x, dtype=torch.float64), []
    by_name = {scheme.name: scheme for scheme in schemes}
    for (name, dtype), layers in probed.groupby(["scheme", "dtype"], sort=False):
        found = pcnum.log_likelihood(circuit, x, by_name[str(name)], getattr(torch, str(dtype)))
        errors = (found - truth)[found.isfinite()].abs()
        row = {
            "scheme": name,
            "dtype": dtype,
            "lost": float((truth.isfinite() & ~found.isfinite()).double().mean()),
            "max_finite_error": float(errors.max()) if len(errors) else np.nan,
            "first_failed_depth": layers["depth"][layers["failure"] != "none"].min(),
        }
        rows.append(row)
    mass = pcnum.log_likelihood(circuit, np.zeros((1, circuit.variables)), observed=np.zeros(circuit.variables, bool))
    sizes = {"variables": circuit.variables, "nodes": circuit.starts[-1], "depth": circuit.depths()[-1]}
    return pd.DataFrame(rows).assign(**sizes, log_mass=mass.item(), mean_log_p=truth.mean().item())


@dataclass(frozen=True)
class Wild(Job):
    """`failures` on draws from a circuit, of which the first `probed` are probed.

    For the reader's own circuit, the table `wild-layers` has the probe's rows.
    """

    table: ClassVar[str] = "wild"
    circuit: str
    draws: int = 200
    probed: int = 4

    def check_data(self) -> None:
        pcnum.fetch_circuit(self.circuit)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        circuit, x = circuit_and_draws(self.circuit, self.draws, place)
        schemes, source = place.given.get("SCHEMES", pcnum.SCHEMES), "Draws from each circuit"
        probed = pcnum.probe(circuit, x[: self.probed], schemes, DTYPES, gradients=False, source=source)
        tables = {self.table: failures(circuit, x, probed, schemes).assign(source=source)}
        if self.circuit == OWN:
            tables["wild-layers"] = probed.assign(source=f"Draws from {OWN}")
        return tables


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


def jobs(profile: str, device: str) -> list[Job]:
    """All need files, so only the profile `full` has them."""
    if profile != "full":
        return []
    chosen = (  # on the split `valid`, among about ten settings for each set
        TableDensity("nltcs", 64, batch_size=100, pseudo_count=0.3, max_epochs=30),
        TableDensity("plants", 128, batch_size=100, pseudo_count=0.1, max_epochs=40),
        TableDensity("baudio", 32, batch_size=100, pseudo_count=0.5, max_epochs=40),
        TableDensity("dna", 32, lr=0.02),
        TableDensity("bbc", 32),
    )
    return [*map(Wild, CIRCUITS), *map(TableDensity, BINARY_SETS), *chosen]


def own_jobs(given: Parameters) -> list[Job]:
    return [Wild(own_circuit(given), given.get("DRAWS", 200), given["PROBED"])]


def _last_runs(results: Results) -> pd.DataFrame:
    return results.rows("wild").drop_duplicates(["circuit", "scheme", "dtype"], keep="last")


def draw(results: Results) -> Figure:
    runs = _last_runs(results)
    circuits, schemes = list(runs["circuit"].unique()), list(runs["scheme"].unique())
    figure, panels = facets(runs, "dtype", height=1.0 + 0.06 * max(5, len(schemes)) * len(circuits), sharey=True)
    for panel, part in panels:
        across = panel.get_yaxis_transform()
        for scheme, rows in part.groupby("scheme", sort=False):
            heights = rows["circuit"].map(circuits.index) + 0.8 * ((schemes.index(scheme) + 0.5) / len(schemes) - 0.5)
            look, lost = style(scheme), rows["lost"] > 0
            panel.plot(rows["max_finite_error"].where(rows["max_finite_error"] > 0), heights, linestyle="", **look)
            panel.plot(np.full(lost.sum(), 0.81), heights[lost], "x", transform=across, color=look["color"])
            for height, share in zip(heights[lost], rows["lost"][lost], strict=True):
                panel.text(0.84, height, f"{share:.1%}".replace(".0%", "%"), transform=across, va="center", size=7)
        panel.set(xscale="log", xlabel="largest finite error (nats)", ylim=(len(circuits) - 0.5, -0.5))
        low, high = np.log10(panel.get_xlim())
        panel.set_xlim(right=10 ** (high + 0.3 * (high - low)))  # room for the crosses
        panel.set_yticks(range(len(circuits)), list(map(literal, circuits)))
        panel.tick_params(which="minor", labelbottom=False)
        for edge in range(1, len(circuits)):
            panel.axhline(edge - 0.5, color="#DDDDDD", linewidth=0.5)
    legend(figure, schemes, {"share of inputs lost": {"marker": "x", "linestyle": ""}})
    return figure


def caption(results: Results) -> str:
    runs = _last_runs(results)
    lost = runs.query("dtype == 'float32' and lost > 0").groupby("scheme", sort=False)["circuit"].nunique()
    losers = ", and ".join(f"{scheme} loses inputs of {count(number, 'circuit')}" for scheme, number in lost.items())
    return (
        f"The largest error of log p, and the share of inputs that are lost ({origin(runs)}). "
        "Errors are measured against the default scheme in float64, and one of 0 has no mark. "
        f"In float32, {losers or 'no scheme loses an input'}."
    )


def table(results: Results) -> pd.DataFrame:
    """Each circuit's size, the logarithm of its mass, and the mean log p of its draws."""
    runs = _last_runs(results).drop_duplicates("circuit")
    columns = {
        "Circuit": runs["circuit"],
        **{name.capitalize(): runs[name].map("{:,}".format) for name in ("variables", "nodes", "depth")},
        "Log of the mass": runs["log_mass"].map("{:.1e}".format),
        "Mean log p": runs["mean_log_p"].map("{:.2f}".format),
    }
    return pd.DataFrame(columns).reset_index(drop=True)


EXPERIMENT = Experiment(
    name="wild",
    notebook="12-circuits-from-the-wild",
    jobs=jobs,
    own_jobs=own_jobs,
    checks={
        "DRAWS": whole_number,
        "VARIABLES": whole_number,
        "PUBLISHED": lambda name, value: value and one_of(name, value, CIRCUITS),
    },
    draw=draw,
    caption=caption,
    table=table,
)
