"""Are the moments right? Ever more sampled passes, beside the closed form."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import pcnum
from pcnum.experiments.experiment import INCONCLUSIVE, REPRODUCED, Claim, Experiment, Results, span
from pcnum.experiments.sweep import Job, Place, Tables
from pcnum.experiments.tdi.trainings import last_run
from pcnum.plots.style import COLUMN, facets, legend, style
from pcnum.uncertainty.comparison import MONTE_CARLO, TDI
from pcnum.uncertainty.masks import MASKS

_FEW_PASSES = 20_000


@dataclass(frozen=True)
class Convergence(Job):
    """A small random circuit's first head: the mean and variance of ever more passes, over the exact ones."""

    table: ClassVar[str] = "convergence"
    p: float = 0.2
    most_passes: int = 100_000

    def perform(self, place: Place) -> Tables:
        if self.p == 0:
            raise ValueError("without dropout there is no variance to compare, so p must be above 0")
        circuit = pcnum.rat_spn(8, 2, depth=3, repetitions=2, sums=2, leaves=2).to(place.device)
        x, rows = np.linspace(-1, 1, 8)[None], []
        for masks in MASKS:
            exact, ignored = (pcnum.dropout_moments(circuit, x, self.p, masks, name) for name in ("exact", "ignored"))
            heads = (pcnum.dropout_samples(circuit, x, self.p, masks, self.most_passes) - exact.log_mean)[:, 0, 0].exp()
            truth, without = (float(moments.relative_covariance[0, 0, 0]) for moments in (exact, ignored))
            for passes in np.geomspace(10, self.most_passes, 25).round().astype(int):
                mean, variance = float(heads[:passes].mean()), float(heads[:passes].var())
                rows.append((masks, passes, mean, variance / truth, without / truth, truth))
        columns = ["masks", "passes", "mean", "variance", "variance_if_ignored", "relative_variance"]
        return {self.table: pd.DataFrame(rows, columns=columns)}


def _rows(results: Results) -> pd.DataFrame:
    return last_run(results.rows("convergence"), ["p", "most_passes"])


def draw(results: Results) -> Figure:
    rows = _rows(results)
    sampled, ignored = style(MONTE_CARLO)["color"], style(TDI)["color"]
    looks: dict[str, dict[str, Any]] = {
        "mean": {"color": sampled, "linestyle": "--"},
        "variance": {"color": sampled},
        "variance without covariances": {"color": ignored},
    }
    figure, panels = facets(rows.assign(masks=rows["masks"] + " masks"), "masks", width=COLUMN, sharey=True)
    for panel, points in panels:
        panel.axhline(1, color="black", linewidth=0.5)
        for column, look in zip(["mean", "variance", "variance_if_ignored"], looks.values(), strict=True):
            panel.plot(points["passes"], points[column], **look)
        panel.set(xscale="log", xlabel="sampled passes")
    figure.axes[0].set(ylabel="ratio to the exact moment", ylim=(0, None))
    legend(figure, [], looks)
    return figure


def caption(results: Results) -> str:
    rows = _rows(results)
    return (
        "The mean and variance of sampled passes, beside those that one pass computes with exact covariances. Without "
        f"covariances, as in the authors' code, {span(rows['variance_if_ignored'], '.0%')} of the variance is left. "
        f"This is one head of a small random circuit, at p = {rows['p'].iloc[0]}."
    )


def _sampled(results: Results) -> tuple[str, str]:
    last = results.rows("convergence", masks="edge").nlargest(1, "passes").iloc[0]
    close = max(abs(last["mean"] - 1), abs(last["variance"] - 1)) < 0.05
    ours = f"{last['passes']:,} sampled passes give {last['mean']:.3f} and {last['variance']:.3f} times them"
    return ours, REPRODUCED if close else INCONCLUSIVE  # a sampled variance converges slowly


_JOBS = {"quick": [Convergence(most_passes=_FEW_PASSES)], "full": [Convergence()], "paper": []}
_CLAIM = Claim("TDI, §3.2", "One pass gives dropout's mean and variance", "exact")
EXPERIMENT = Experiment(
    name="tdi-convergence",
    notebook="07-tdi-how-it-works",
    jobs=lambda profile, device: _JOBS[profile],
    own_jobs=lambda given: [Convergence(given["P"], _FEW_PASSES)],
    draw=draw,
    caption=caption,
    claims=lambda results: [_CLAIM.tested(_sampled, results)],
)
