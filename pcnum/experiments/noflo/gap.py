"""The slips: what each gains on correctly trained weights, and whether its probabilities still sum to 1."""

from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from pcnum.arithmetic.schemes import Linear, LogSumExp, NoFlo
from pcnum.circuit.structures import image_tree
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.experiment import NOT_RUN, Experiment, Parameters, Results, span
from pcnum.experiments.noflo.paper import BAND, paper_pairs
from pcnum.experiments.noflo.run import DTYPES, Run, with_own
from pcnum.experiments.noflo.slips import SLIP_NAMES, SLIPS, SUSPECT
from pcnum.experiments.sweep import Place, Tables
from pcnum.plots.style import HOLLOW, PAGE, PAPER, POINT, legend, literal, origin, picture, require, style

MAX_STATES = 2**20
_IMAGES = 200
_PATCHES = ("3x5", "4x4")  # with three-way merges, and without
_COMPUTES = {"NoFlo": "a ⊙ b ⊙ c, which is correct"} | {slip.name: slip.computes for slip in SLIPS}
_LOOKS = {True: POINT | {"markersize": 3}, False: HOLLOW | {"markersize": 6, "markeredgewidth": 0.6}}


def three_way_merges(pixels: str, tree: str) -> int:
    height, width = map(int, pixels.split("x"))
    return sum(int(((children >= 0).sum(1) == 3).sum()) for children in image_tree(height, width, tree).layers)


@dataclass(frozen=True)
class Forensics(Run):
    """What each slip gains over `LogSumExp` on the first test images, in bpd. Correct `NoFlo` is the control."""

    table: ClassVar[str] = "slips"

    def perform(self, place: Place) -> Tables:
        run, rows = self.train(place), []
        x = run.test[:_IMAGES]
        for dtype in DTYPES:
            correct = run.log_p(x, LogSumExp(), dtype)
            for scheme in with_own([NoFlo(), *SLIPS], place):
                gain = run.bpd(correct - run.log_p(x, scheme, dtype))
                rows.append({"evaluated_with": scheme.name, "evaluated_in": dtype, "gain_bpd": gain})
        merges = three_way_merges(self.pixels, self.tree)
        return {self.table: pd.DataFrame(rows).assign(images=len(x), three_way_merges=merges, source=run.source)}


@dataclass(frozen=True)
class Mass(Run):
    """The sum of p over every state of a small patch, in each scheme and slip. A distribution has 1."""

    table: ClassVar[str] = "mass"

    def perform(self, place: Place) -> Tables:
        variables = self.shape[0] * self.shape[1]
        if self.categories**variables > MAX_STATES:
            raise ValueError(f"{self.categories}^{variables} states are too many to sum; the limit is {MAX_STATES:,}")
        run = self.train(place)
        states = torch.from_numpy(np.indices([self.categories] * variables, np.uint8).reshape(variables, -1).T)
        rows = [
            {
                "evaluated_with": scheme.name,
                "evaluated_in": dtype,
                "total_mass": np.exp(run.log_p(states, scheme, dtype)).sum(),
                "test_bpd": run.bpd(run.log_p(run.test, scheme, dtype)),
            }
            for scheme, dtype in product(with_own([NoFlo(), LogSumExp(), Linear(), *SLIPS], place), DTYPES)
        ]
        return {self.table: pd.DataFrame(rows).assign(states=len(states), source=run.source)}


def _controls(run: Run) -> list[Run]:
    """32×32 images, which have no three-way merge, and binary patches, which have few states."""
    patches = [replace(Mass(**run.settings), pixels=pixels, categories=2) for pixels in _PATCHES]
    return [replace(Forensics(**run.settings), pixels="32x32"), *patches]


def jobs(profile: str, device: str) -> list[Run]:
    if profile == "quick":
        small = Forensics(SAMPLE, components=4, max_epochs=1)
        return [small, *_controls(small)]
    cells = [(name, tree, 64) for tree, name in product(("neighbor", "halves"), ("mnist", "fashion-mnist"))]
    cells += [("mnist", "neighbor", 128), ("mnist", "neighbor", 256)]
    runs = [Forensics(name, tree, components, "LogSumExp") for name, tree, components in cells]
    return [*runs, *_controls(Run("mnist", components=8, max_epochs=2))] if profile == "full" else []


def own_jobs(given: Parameters) -> list[Run]:
    return [Forensics.own(given), *_controls(Run.own(given))]


def _points(results: Results) -> pd.DataFrame:
    """The gains and the masses of correctly trained circuits in float64, with the name of their `measure`."""
    tables = [results[name].assign(measure=name) for name in ("slips", "mass")]
    rows = pd.concat(tables, ignore_index=True)
    require(rows)
    rows = rows[(rows["evaluated_in"] == "float64") & ~rows["scheme"].isin(SLIP_NAMES)]
    rows = rows[~rows["evaluated_with"].isin(["LogSumExp", "Linear"])]  # the table `mass` has them too
    require(rows)
    rows = rows.reindex(columns=rows.columns.union(["gain_bpd", "total_mass"]))
    merges = {shape: three_way_merges(*shape) > 0 for shape in set(zip(rows["pixels"], rows["tree"], strict=True))}
    value = rows["gain_bpd"].where(rows["measure"] == "slips", rows["total_mass"])
    return rows.assign(value=value, merges=[merges[shape] for shape in zip(rows["pixels"], rows["tree"], strict=True)])


def draw(results: Results) -> Figure:
    points, gaps = _points(results), paper_pairs()["gap"]
    names = list(points["evaluated_with"].unique())
    figure = picture(PAGE, 0.95 + 0.19 * len(names))
    gain, mass = figure.subplots(1, 2, sharey=True)
    gain.axvspan(gaps.min(), gaps.max(), color=PAPER, alpha=0.25, linewidth=0)
    mass.axvline(1, color=PAPER, linewidth=0.6)
    for panel, measure in ((gain, "slips"), (mass, "mass")):
        rows = points[points["measure"] == measure]
        for (name, merges), own in rows.groupby(["evaluated_with", "merges"]):
            colour = "black" if name in SLIP_NAMES and name != SUSPECT.name else style(name)["color"]
            panel.plot(own["value"], own["evaluated_with"].map(names.index), "o", color=colour, **_LOOKS[bool(merges)])
        if rows.empty:
            panel.text(0.5, 0.5, NOT_RUN, transform=panel.transAxes, ha="center", color=PAPER)
        panel.grid(axis="y", alpha=0.3)
    gain.set_xscale("symlog", linthresh=0.01, linscale=1)
    gain.set(xlabel="bits per dimension gained over LogSumExp", ylim=(len(names) - 0.5, -0.5))
    gain.set_yticks(range(len(names)), [literal(_COMPUTES.get(name, name)) for name in names])
    gain.set_title("In a product of a, b and c:  ", loc="left", ha="right")
    mass.set(xscale="log", xlabel="sum of p over all states of a binary patch")
    entries = {
        "the tree has three-way merges": _LOOKS[True] | {"marker": "o"},
        "it has none": _LOOKS[False] | {"marker": "o"},
        "the paper's gaps": BAND,
    }
    legend(figure, [], entries)
    return figure


def table(results: Results) -> pd.DataFrame:
    points, columns = _points(results), {}
    names = points["evaluated_with"].unique()
    for (measure, pixels), rows in points.groupby(["measure", "pixels"], sort=False):
        title, form = ("Gain", "z.3f") if measure == "slips" else ("Mass", ",.4g")
        spans = [span(rows["value"][rows["evaluated_with"] == name], form) for name in names]
        columns[f"{title}, {str(pixels).replace('x', '×')}"] = spans
    return pd.DataFrame({"Scheme": names} | columns)


def caption(results: Results) -> str:
    points = _points(results)
    suspect = points.query("evaluated_with == @SUSPECT.name and measure == 'mass'")
    total, control = (span(suspect["value"][suspect["merges"] == merges], ",.4g") for merges in (True, False))
    return (
        "NoFlo with one deliberate mistake at a time, on correctly trained weights in float64. The slip that we "
        "suspect is a ⊙ (b + c): in log space an odd row of pixels joins its neighbour by an addition, and the slip "
        f"carries that addition over to plain vectors. Its probabilities sum to {total} where three regions merge, "
        f"and to {control} where none do. The gain's axis is linear within ±0.01. {origin(points[['source']])}."
    )


EXPERIMENT = Experiment(
    name="gap", notebook="06-ablation-and-answer", jobs=jobs, own_jobs=own_jobs, draw=draw, caption=caption, table=table
)
