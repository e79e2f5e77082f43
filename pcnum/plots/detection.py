"""The TDI paper's own figures, with a row or a column for each way of training, and the classifiers' training."""

import math
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcnum.circuit.limits import one_of
from pcnum.experiments.claim import NOT_RUN
from pcnum.experiments.tdi.run import PLAIN, STANDARDISED, TDI
from pcnum.experiments.tdi.tables import CURVES, NO_DROPOUT, by_training, outlier_names, training_names
from pcnum.plots.style import PAPER, legend, literal, panels, require, style

_COLOURS = ("#6A3D9A", "#CC79A7", "#009E73", "#8C510A", "#56B4E9", "#E69F00")  # for what is no method
_THRESHOLD = "threshold on the entropy"
_WAYS = {"own": "by their own statistics", "training": "as in training"}


def _look(curve: str) -> dict[str, Any]:
    if curve == NO_DROPOUT:
        return {"color": "black", "marker": "s", "markersize": 3}
    return style(curve) | ({"markersize": 7} if curve == PLAIN else {})  # so that it shows from under TDI


def _line(curve: str) -> dict[str, Any]:
    return {"color": _look(curve)["color"], "linewidth": 4 if curve == PLAIN else 1.5}


def _two_lines(training: object) -> str:
    return literal(training).replace(", ", "\n", 1)


def _not_run(panel: Axes) -> None:
    panel.text(0.5, 0.5, NOT_RUN, ha="center", va="center", color=PAPER, transform=panel.transAxes)


def _flagged(table: pd.DataFrame, standardised: str) -> pd.DataFrame:
    require(table, "standardised", "outliers", "method", "threshold", "flagged_in", "flagged_out")
    table = table[table["standardised"] == one_of("standardised", standardised, STANDARDISED)]
    require(table)
    table = by_training(table)
    return table.assign(set=outlier_names(table), difference=table["flagged_out"] - table["flagged_in"])


def flagged(table: pd.DataFrame, title: str | None = None, *, standardised: str = "own") -> Figure:
    """The paper's Figure 1, from the table `flagged`."""
    table = _flagged(table, standardised)
    trainings, colours = table.groupby("training", sort=False), dict(zip(table["set"].unique(), cycle(_COLOURS)))
    title = title or f"Images flagged, with outliers standardised {_WAYS[standardised]}"
    figure, axes = panels(table, title, len(CURVES), (2.7, 2.4), rows=len(trainings), share="y")
    for row, (training, runs) in enumerate(trainings):
        for column, curve in enumerate(CURVES):
            panel, shown = axes[row * len(CURVES) + column], runs[runs["curve"] == curve]
            for name, rows in shown.groupby("set", sort=False):
                rows = rows.drop_duplicates("threshold")
                panel.plot(rows["threshold"], rows["flagged_out"], color=colours[name])
            if shown.empty:
                _not_run(panel)
            else:
                panel.plot(rows["threshold"], rows["flagged_in"], "--", color="black")
            panel.set(xlim=(0, 1), ylim=(-3, 103), xlabel=_THRESHOLD if row == len(trainings) - 1 else "")
            panel.set_title(curve if row == 0 else "", size=11)
        axes[row * len(CURVES)].set_ylabel(f"{_two_lines(training)}\n% flagged", size=9)
    sets = {literal(name): {"color": colour} for name, colour in colours.items()}
    legend(figure, [], {"inliers": {"linestyle": "--"}, **sets})
    return figure


def differences(table: pd.DataFrame, title: str | None = None, *, standardised: str = "own") -> Figure:
    """The paper's Figure 3, from the table `flagged`."""
    table = _flagged(table, standardised)
    trainings, sets = table.groupby("training", sort=False), list(table["set"].unique())
    title = title or f"Outliers less inliers flagged, standardised {_WAYS[standardised]}"
    figure, axes = panels(table, title, len(sets), (3.4, 2.4), rows=len(trainings), share="y")
    for row, (training, runs) in enumerate(trainings):
        for column, name in enumerate(sets):
            panel, shown = axes[row * len(sets) + column], runs[runs["set"] == name]
            for curve, rows in shown.groupby("curve", sort=False):
                rows = rows.drop_duplicates("threshold")
                panel.plot(rows["threshold"], rows["difference"], **_line(str(curve)))
            if shown.empty:
                _not_run(panel)
            panel.set(xlim=(0, 1), ylim=(min(0, table["difference"].min()) - 3, 103))
            panel.set(xlabel=_THRESHOLD if row == len(trainings) - 1 else "", title=literal(name) if row == 0 else "")
        axes[row * len(sets)].set_ylabel(f"{_two_lines(training)}\ndifference, in points", size=9)
    legend(figure, [], {curve: _line(curve) for curve in CURVES if curve in set(table["curve"])})
    return figure


def rotation(table: pd.DataFrame, title: str = "Entropy, accuracy and deviation under rotation") -> Figure:
    """The paper's Figure 4, from the table `rotation`."""
    require(table, "degrees", "method", "accuracy", "entropy", "deviation")
    table = by_training(table)
    trainings = table.groupby("training", sort=False)
    figure, axes = panels(table, title, len(trainings), (4.2, 2.7), rows=2)
    in_their_code = {"color": style(TDI)["color"], "linestyle": ":"}
    for column, (training, runs) in enumerate(trainings):
        upper, lower = axes[column], axes[len(trainings) + column]
        right = upper.twinx()
        for curve, rows in runs.groupby("curve", sort=False):
            rows, look = rows.drop_duplicates("degrees").sort_values("degrees"), _look(str(curve))
            upper.plot(rows["degrees"], rows["entropy"], **look)
            right.plot(rows["degrees"], 100 * rows["accuracy"], "--", color=look["color"], linewidth=1)
            if curve not in (PLAIN, NO_DROPOUT):
                lower.plot(rows["degrees"], rows["deviation"], **look)
            if curve == TDI and "deviation_in_their_code" in rows:
                lower.plot(rows["degrees"], rows["deviation_in_their_code"], **in_their_code)
        right.set(ylim=(-3, 103), ylabel="accuracy in % (dashed)")
        right.spines["top"].set_visible(False)
        upper.set_title(_two_lines(training), size=11)
        upper.set(ylabel="median entropy, in nats", xticks=range(0, 91, 15))
        lower.set(ylabel="median deviation", xlabel="rotation in degrees", xticks=range(0, 91, 15))
        for panel in (upper, lower):
            panel.set_ylim(-0.03 * panel.dataLim.y1, 1.05 * panel.dataLim.y1 or None)
    entries = {curve: _look(curve) for curve in CURVES if curve in set(table["curve"])}
    if "deviation_in_their_code" in table:
        entries["TDI, as in their code"] = in_their_code
    legend(figure, [], entries)
    return figure


def training(table: pd.DataFrame, title: str = "The classifiers' loss during training") -> Figure:
    """From the table `classifier-curves`."""
    require(table, "epoch", "train_loss", "train_p")
    table = table.assign(training=training_names(table))
    figure, (panel,) = panels(table, title, 1, (8, 3.4))
    colours = dict(zip(table["training"].unique(), cycle(_COLOURS)))
    for (name, rate), rows in table.groupby(["training", "train_p"], sort=False):
        panel.plot(rows["epoch"], rows["train_loss"], "-" if rate else "--", color=colours[name], marker=".", ms=3)
    for classes in table["classes"].unique():
        panel.axhline(math.log(classes), color=PAPER, linestyle=":")
    panel.set(xscale="log", yscale="log", xlabel="epoch", ylabel="cross-entropy, in nats")
    entries: dict[str, dict[str, Any]] = {literal(name): {"color": colour} for name, colour in colours.items()}
    entries |= {"without dropout": {"linestyle": "--"}, "a uniform guess": {"linestyle": ":", "color": PAPER}}
    legend(figure, [], entries)
    return figure
