"""The error per layer: each scheme and dtype against the reference, on a trained circuit for images.

The recorded table `precision` is from `pcnum probe`, whose tables this figure draws as well as those of its own job.
"""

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
from pcnum.experiments.sweep import Job, Place, train_once
from pcnum.plots.precision import error_by_layer
from pcnum.plots.style import origin
from pcnum.reference.truth import REFERENCES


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
    against: str = "flint"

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


def own_jobs(given: Parameters) -> list[Job]:
    training = given["DATASET"], given["IMAGES"] or 0, given["TREE"], given["C"], given["START"], given["EPOCHS"]
    return [Probe(*training, given["SEED"], given["PROBED"], given.get("REFERENCE", "flint"))]


def _last_run(results: Results) -> pd.DataFrame:
    rows = results.rows("precision")
    settings = [field.name for field in fields(Probe) if field.name in rows]
    return rows[rows[settings].eq(rows[settings].iloc[-1]).all(axis=1)]


def _root(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["layer"] == rows["layer"].max()]


def draw(results: Results) -> Figure:
    return error_by_layer(_last_run(results))


def caption(results: Results) -> str:
    rows = _last_run(results)
    words = f"The largest error in each layer, beside its a priori bound ({origin(rows)})."
    errors = _root(rows).query("dtype == 'float32'").set_index("scheme")["max_error"]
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
    jobs=lambda profile, device: [Probe()] if profile == "quick" else [],
    own_jobs=own_jobs,
    checks={"REFERENCE": choice(*REFERENCES), "SIDES": list_of(whole_number)},
    draw=draw,
    caption=caption,
    table=table,
    finding="The error per layer",
)
