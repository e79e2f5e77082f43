"""Images drawn from the trained circuits."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pcnum.arithmetic.completion import sample
from pcnum.experiments.experiment import Experiment, Parameters, Results
from pcnum.experiments.noflo import density, em
from pcnum.experiments.noflo.paper import TITLES
from pcnum.experiments.noflo.run import SETTINGS, Run, differences
from pcnum.experiments.sweep import Place, Tables
from pcnum.plots.images import image_rows
from pcnum.plots.style import origin

_DRAWS = 12


@dataclass(frozen=True)
class Samples(Run):
    """The first draws from the trained circuit. `image` holds the pixels row by row, two hexadecimal digits each."""

    table: ClassVar[str] = "samples"

    def perform(self, place: Place) -> Tables:
        run = self.train(place)
        images = [image.byte().numpy().tobytes().hex() for image in sample(run.circuit, _DRAWS).cpu()]
        return {self.table: pd.DataFrame({"draw": range(_DRAWS), "image": images, "source": run.source})}


def jobs(profile: str, device: str) -> list[Samples]:
    runs = [] if profile == "paper" else [density.jobs(profile)[0], *em.jobs(profile)[:2]]
    return [Samples(**run.settings) for run in runs]


def own_jobs(given: Parameters) -> list[Samples]:
    return [Samples.own(given, scheme=given["SCHEMES"][0].name), Samples(**em.own_jobs(given)[0].settings)]


def draw(results: Results) -> Figure:
    images, draws = {}, results.rows("samples").sort_values(["dataset", "recipe"], ascending=False, kind="stable")
    for _, alike in draws.groupby(["dataset", "recipe"], sort=False):
        runs = alike.groupby(SETTINGS)["image"].agg("".join).reset_index()
        for run, others in zip(runs.to_dict("records"), differences(runs, SETTINGS), strict=True):
            recipe = "the paper's recipe" if run["recipe"] == "paper" else f"our recipe {run['recipe']}"
            name = "\n".join([TITLES.get(run["dataset"], run["dataset"]), recipe, *others])
            levels = np.frombuffer(bytes.fromhex(run["image"]), np.uint8)
            images[name] = levels.reshape(-1, *map(int, run["pixels"].split("x")))
    return image_rows(images)


def caption(results: Results) -> str:
    draws = results.rows("samples")
    sizes = " and ".join(map(str, sorted(set(draws["components"]))))
    return f"The first draws from each trained circuit, at C = {sizes}. {origin(draws[['source']])}."


EXPERIMENT = Experiment(
    name="samples", notebook="05-density-tables", jobs=jobs, own_jobs=own_jobs, draw=draw, caption=caption
)
