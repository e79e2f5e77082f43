"""The error per layer: schemes and dtypes against the reference, on trained circuits for images."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

import pcnum
from pcnum.circuit.limits import whole_number
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.checks import choice, list_of
from pcnum.experiments.experiment import Experiment, Parameters, Results
from pcnum.experiments.noflo.run import EPOCHS, Run
from pcnum.experiments.sweep import Job, Place, train_once
from pcnum.kernels import FAST_SCHEMES
from pcnum.plots.precision import error_by_layer
from pcnum.plots.style import origin
from pcnum.reference.truth import DOUBLE_DOUBLE, REFERENCES


class Trained(NamedTuple):
    circuit: pcnum.Circuit


@dataclass(frozen=True)
class Probe(Job):
    """Train on the first `images` images, or on all if that is 0, and probe the first `probed` test images."""

    table: ClassVar[str] = "precision"
    dataset: str = SAMPLE
    images: int = 2000
    tree: str = "neighbor"
    components: int = 8
    init: str = "normal"
    max_epochs: int = 2
    seed: int = 0
    probed: int = 4
    against: str = DOUBLE_DOUBLE

    def check_data(self) -> None:
        pcnum.load_dataset(self.dataset)

    def train(self, place: Place) -> Trained:
        x = pcnum.load_dataset(self.dataset).train.x[: self.images or None]

        def fit(checkpoint: Path) -> tuple[pcnum.Circuit, pd.DataFrame]:
            tree = pcnum.image_tree(x.shape[1], x.shape[2], self.tree)
            circuit = pcnum.Circuit.random(tree, self.components, seed=self.seed, init=self.init).to(place.device)
            history = pcnum.fit(
                circuit, x, epochs=self.max_epochs, seed=self.seed, checkpoint=checkpoint, progress=place.progress
            )
            return circuit, history

        settings = [value for name, value in self.settings.items() if name not in ("probed", "against")]
        return Trained(train_once("-".join(map(str, [self.table, *settings])), place, fit, data=[x]))

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        data, schemes = pcnum.load_dataset(self.dataset), place.given.get("SCHEMES", pcnum.SCHEMES)
        x = data.test.x[: whole_number("PROBED", self.probed, most=len(data.test.x))]
        layers = pcnum.probe(self.train(place).circuit, x, schemes, reference=self.against, source=data.label)
        return {self.table: layers}


@dataclass(frozen=True)
class PaperProbe(Job):
    """Probe the circuit that `LogSumExp` trains in the NoFlo paper's runs.

    The first `probed` test images get every scheme and dtype. With 0, all of them get the three schemes that have
    kernels, in float64 and float32.
    """

    table: ClassVar[str] = "precision"
    dataset: str
    tree: str = "neighbor"
    components: int = 64
    init: str = "normal"
    max_epochs: int = EPOCHS
    seed: int = 0
    probed: int = 0

    @property
    def run(self) -> Run:
        return Run(**{name: value for name, value in self.settings.items() if name != "probed"}, scheme="LogSumExp")

    def check_data(self) -> None:
        self.run.check_data()

    def hours(self, device: str) -> tuple[str, str, int, float, float]:
        return self.run.hours(device)

    def perform(self, place: Place) -> dict[str, pd.DataFrame]:
        trained = self.run.train(place)
        x, dtypes = trained.test, pcnum.DTYPES[:2]
        schemes: list[pcnum.Scheme] = [kind() for kind in FAST_SCHEMES]
        if self.probed:
            x, schemes, dtypes = x[: self.probed], [*pcnum.SCHEMES, pcnum.PowerOfTwo(compensated=False)], pcnum.DTYPES
        layers = pcnum.probe(trained.circuit, x, schemes, dtypes, source=trained.source, progress=place.progress)
        return {self.table: layers}


def jobs(profile: str, device: str) -> list[Job]:
    if profile == "quick":
        return [Probe()]
    return [PaperProbe("fashion-mnist", probed=100), PaperProbe("mnist"), PaperProbe("fashion-mnist")]


def own_jobs(given: Parameters) -> list[Job]:
    training = given["DATASET"], given["IMAGES"] or 0, given["TREE"], given["C"], given["START"], given["EPOCHS"]
    return [Probe(*training, given["SEED"], given["PROBED"], given.get("REFERENCE", DOUBLE_DOUBLE))]


def _last_run(results: Results) -> pd.DataFrame:
    """Whole test sets come before any other run, and are shown together. Their `dtype` then names the set too."""
    rows = results.rows("precision")
    settings = [field.name for field in fields(Probe) if field.name in rows]
    if "probed" in rows and (rows["probed"] == 0).any():
        rows, settings = rows[rows["probed"] == 0], [field.name for field in fields(PaperProbe)[1:]]
        rows = rows.assign(dtype=rows["source"].str.removesuffix(" (full set)") + ", " + rows["dtype"])
    return rows[rows[settings].eq(rows[settings].iloc[-1]).all(axis=1)]


def _root(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["layer"] == rows["layer"].max()]


def draw(results: Results) -> Figure:
    return error_by_layer(_last_run(results))


def caption(results: Results) -> str:
    rows = _last_run(results)
    words = f"The largest and the median error in each layer, beside the a priori bound ({origin(rows)})."
    root = _root(rows)
    errors = root[root["dtype"].str.contains(r"\bfloat32$")].groupby("scheme", sort=False)["max_error"].max()
    finite = errors[errors < math.inf].sort_values()
    if len(finite):
        words += " In float32, log p is off by at most "
        words += ", ".join(f"{error:.1e} nats with {scheme}" for scheme, error in finite.items()) + "."
    if lost := [str(scheme) for scheme in errors.index if scheme not in finite]:
        words += f" An input is lost in float32 by {', '.join(lost)}."
    return words


def table(results: Results) -> pd.DataFrame:
    """The largest error of log p, in nats."""
    root = _root(_last_run(results))
    cells = root.assign(cell=[f"{error:.1e}" if error < math.inf else "lost" for error in root["max_error"]])
    cells = cells.pivot_table("cell", "scheme", "dtype", "first", sort=False).fillna("not run")
    return cells.rename_axis(index="Scheme", columns=None).reset_index()


EXPERIMENT = Experiment(
    name="error-by-layer",
    notebook="02-error-per-layer",
    jobs=jobs,
    own_jobs=own_jobs,
    checks={"REFERENCE": choice(*REFERENCES), "SIDES": list_of(whole_number)},
    draw=draw,
    caption=caption,
    table=table,
    finding="The error per layer",
)
