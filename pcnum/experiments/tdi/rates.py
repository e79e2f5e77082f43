"""What the dropout rate does at inference, and how the methods compare on other pairs of data sets."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pandas as pd

from pcnum import plots
from pcnum.circuit.limits import share
from pcnum.experiments.checks import list_of
from pcnum.experiments.experiment import Experiment, Parameters, Results
from pcnum.experiments.sweep import Place, Tables
from pcnum.experiments.tdi.classifier import CHECKS, QUICK, Pair, own_pair
from pcnum.experiments.tdi.data import HELD_OUT
from pcnum.experiments.tdi.trainings import METHODS, TITLES, last_run, listed, setting
from pcnum.uncertainty.comparison import TDI

_RUN = ["dataset", "classes", "sums", "recipe", "train_p", "max_epochs", "seed", "outliers", "images", "long_run"]
_FEW_RATES = (0.05, 0.2, 0.5)


@dataclass(frozen=True)
class Outliers(Pair):
    """A row of `compare_dropout` for each method, with its distance from a long run."""

    table: ClassVar[str] = "outliers"
    long_run: int = 2000
    standardised: str = "training"

    def perform(self, place: Place) -> Tables:
        table = self.compare(self.train(place), self.standardised, long_run=self.long_run)
        sided = [f"{name}_{side}" for side in ("in", "out") for name in ("area", "distance", "left_simplex", "images")]
        return {
            self.table: table[["method", "accuracy", "calibration_error", "roc_auc", "fpr_at_95", *sided, "source"]]
        }


def jobs(profile: str, device: str) -> list[Outliers]:
    if profile == "quick":
        return [Outliers(**QUICK.model, outliers=HELD_OUT, p=p, images=200) for p in _FEW_RATES]
    first = Outliers("mnist", outliers="fashion-mnist")
    others = [Outliers("fashion-mnist", outliers="mnist"), replace(first, outliers="cifar100")]
    others += [replace(first, classes=5, outliers=HELD_OUT), replace(first, seed=1), replace(first, seed=2)]
    rates = [replace(first, p=p) for p in (0.02, 0.05, 0.1, 0.3, 0.5)]
    return [first, *others, replace(first, train_p=0.0), *rates] if profile == "full" else []


def own_jobs(given: Parameters) -> list[Outliers]:
    job = Outliers(**own_pair(given).settings, long_run=given.get("LONG_RUN", 2000))
    return [replace(job, p=p) for p in given.get("RATES", _FEW_RATES)]


def _rows(results: Results) -> pd.DataFrame:
    """The last circuit that was asked at the most rates."""
    rows = results.rows("outliers", standardised="training", method=METHODS)
    rates = rows.groupby(_RUN)["p"].transform("nunique")
    return last_run(rows[rates == rates.max()], _RUN)


def caption(results: Results) -> str:
    rows = _rows(results)
    tdi = rows[rows["method"] == TDI].sort_values("p")
    low, high = tdi.iloc[0], tdi.iloc[-1]
    return (
        f"One circuit, asked at several dropout rates. From p = {low['p']} to {high['p']}, TDI's area goes from "
        f"{low['area_out']:.0f} to {high['area_out']:.0f} on outliers and from {low['area_in']:.0f} to "
        f"{high['area_in']:.0f} on inliers, and its ROC AUC from {low['roc_auc']:.2f} to {high['roc_auc']:.2f}. The "
        f"distance is the total variation from {low['long_run']:,} passes. {setting(rows)}"
    )


def table(results: Results) -> pd.DataFrame:
    """Every run, and not only those that are drawn."""
    rows = results.rows("outliers", standardised="training", method=METHODS).replace(TITLES)
    columns = {"Inliers": "{dataset}", "Outliers": "{outliers}", "Seed": "{seed}", "Trained at": "{train_p:g}"}
    columns |= {"p": "{p:g}", "Method": "{method}", "Area, outliers": "{area_out:.1f}", "ROC AUC": "{roc_auc:.3f}"}
    return listed(rows, [*_RUN, "p"], columns | {"Distance": "{distance_out:.3f}"})


EXPERIMENT = Experiment(
    name="tdi-rates",
    notebook="08-tdi-out-of-distribution",
    jobs=jobs,
    own_jobs=own_jobs,
    checks=CHECKS | {"RATES": list_of(share)},
    draw=lambda results: plots.scores_by(_rows(results), "p", ["area_in", "area_out", "roc_auc", "distance_out"]),
    caption=caption,
    table=table,
)
