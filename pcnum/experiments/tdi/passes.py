"""TDI against Monte Carlo dropout: how near each comes to a long run, and in what time."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from pcnum import plots
from pcnum.circuit.hardware import torch_threads
from pcnum.experiments.experiment import Experiment, Parameters, Results
from pcnum.experiments.sweep import Place, Tables
from pcnum.experiments.tdi.classifier import CHECKS, QUICK, Pair, own_pair
from pcnum.experiments.tdi.data import HELD_OUT
from pcnum.experiments.tdi.trainings import METHODS, last_run, setting
from pcnum.uncertainty.comparison import MONTE_CARLO, PLAIN, STRATIFIED, TDI, over_repeats

PASSES, STRATIFIED_PASSES = (1, 10, 30, 100), (10, 30, 50, 60, 70, 80, 100)
REPEATS = 12  # all inputs share a pass's masks, so one call is only one draw


@dataclass(frozen=True)
class Passes(Pair):
    """A row for each method and number of passes: its time, and its mean distance from the long run.

    The time is one thread's CPU time, or the clock's on a GPU.
    """

    table: ClassVar[str] = "passes"
    long_run: int = 2000

    def perform(self, place: Place) -> Tables:
        trained = self.train(place)
        with torch_threads(1):
            options: dict[str, Any] = {"passes": PASSES, "stratified": STRATIFIED_PASSES, "long_run": self.long_run}
            table = self.compare(trained, repeats=REPEATS, cpu_time=trained.circuit.device.type == "cpu", **options)
        means = over_repeats(table).rename(columns={"ms_an_input": "ms_an_image"})
        return {self.table: means.assign(source=table["source"][0], hardware=table["hardware"][0])}


def own_jobs(given: Parameters) -> list[Passes]:
    return [Passes(**own_pair(given).settings, long_run=given.get("LONG_RUN", 2000))]


def _rows(results: Results) -> pd.DataFrame:
    return last_run(results.rows("passes", method=[*METHODS, STRATIFIED]), [field.name for field in fields(Passes)])


def draw(results: Results) -> Figure:
    return plots.distance_by_time(_rows(results).rename(columns={"ms_an_image": "ms_an_input"}))


def caption(results: Results) -> str:
    rows = _rows(results)
    keys = [(PLAIN, 1), (TDI, 1), (MONTE_CARLO, 100)]
    plain, tdi, usual = (rows[(rows["method"] == name) & (rows["passes"] == count)].iloc[0] for name, count in keys)
    sides = ["distance_in", "distance_out"]
    nearer = ("no nearer to its limit", "nearer to its limit on one set only", "nearer to its limit")
    text = (
        f"TDI's one pass is {usual['ms_an_image'] / tdi['ms_an_image']:.0f} times as fast as 100 passes of Monte Carlo "
        f"dropout, and {nearer[int((tdi[sides] < plain[sides]).sum())]} than the plain circuit is. On outliers the "
        f"distance is {tdi['distance_out']:.3f} for TDI, {plain['distance_out']:.3f} for the plain circuit and "
        f"{usual['distance_out']:.3f} for 100 passes. "
    )
    as_near = (rows["method"] == STRATIFIED) & (rows[sides] <= usual[sides].astype(float)).all(axis=1)
    for fewest in rows[as_near].nsmallest(1, "passes").to_dict("records"):
        share = fewest["ms_an_image"] / usual["ms_an_image"]
        text += (
            f"With stratified masks, {fewest['passes']} passes are as near as those 100, in {share:.0%} of the time. "
        )
    return text + (
        f"The distance is the total variation from {usual['long_run']:,} passes, and numbers on the curves count "
        f"passes. {setting(rows)}"
    )


_JOBS = {
    "quick": [Passes(**QUICK.model, outliers=HELD_OUT, images=100)],
    "full": [Passes("mnist", sums=20, outliers="fashion-mnist", images=500, long_run=10_000)],
    "paper": [],
}
EXPERIMENT = Experiment(
    name="tdi-passes",
    notebook="07-tdi-how-it-works",
    jobs=lambda profile, device: _JOBS[profile],
    own_jobs=own_jobs,
    checks=CHECKS,
    draw=draw,
    caption=caption,
    finding="TDI against Monte Carlo dropout",
)
