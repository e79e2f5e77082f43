"""Posteriors on outliers and on shifted images."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcnum.experiments.tdi.run import LONG_RUN, METHODS, PLAIN
from pcnum.experiments.tdi.tables import named, usual
from pcnum.plots.style import HOLLOW, POINT, legend, literal, panels, require, style

_ENTROPY = "entropy, as a share of the largest"


def _two_lines(pair: object) -> str:
    return literal(pair).replace(" against ", "\nagainst ")


def entropies(
    table: pd.DataFrame, title: str = "The circuit is sure of many outliers, and dropout changes that little"
) -> Figure:
    require(table, "side", "method", "entropy_from", "count")
    table = (table := named(table))[
        table["pair"] == min(table["pair"], key=lambda pair: pair != "MNIST against Fashion-MNIST")
    ]
    figure, axes = panels(table, title, len(METHODS), (3, 2.8), share="y")
    for panel, method in zip(axes, METHODS, strict=True):
        for side, rows in table[table["method"] == method].groupby("side"):
            look = {"color": "black"} if side == "inliers" else {"fill": True, "color": style(method)["color"]}
            panel.stairs(
                100 * rows["count"] / rows["count"].sum(),
                [*rows["entropy_from"], 1],
                zorder=2 + (side == "inliers"),
                **look,
            )
        panel.set(title=method, xlabel=_ENTROPY, yscale="log", ylim=(0.05, 100))
    axes[0].set_ylabel("% of images")
    legend(figure, [], {"inliers": {}, "outliers, filled": {"linewidth": 8, "color": style(PLAIN)["color"]}})
    return figure


def thresholds(
    table: pd.DataFrame, title: str = "Dropout flags a few more outliers, and a few more inliers too"
) -> Figure:
    require(table, "side", "method", "entropy_from", "count")
    table = named(table)
    figure, axes = panels(table, title, min(4, table["pair"].nunique()), (3.2, 3))
    for panel, (pair, runs) in zip(axes, table.groupby("pair", sort=False), strict=False):
        for (side, method), rows in runs.groupby(["side", "method"], sort=False):
            flagged = 100 * (1 - np.cumsum([0, *rows["count"]]) / rows["count"].sum())
            line = "--" if side == "inliers" else "-"
            panel.plot([*rows["entropy_from"], 1], flagged, line, color=style(method)["color"])
        panel.set(title=_two_lines(pair), xlabel="threshold on the entropy")
    axes[0].set_ylabel("% flagged")
    legend(figure, METHODS, {"outliers": {}, "inliers": {"linestyle": "--"}})
    return figure


def _by_pair(panel: Axes, table: pd.DataFrame, column: str, pairs: list[str], methods: list[str], look: dict) -> None:
    """A point for each run, with the pairs down the side."""
    for place, method in enumerate(methods):
        rows = table[table["method"] == method]
        heights = rows["pair"].map(pairs.index) + 0.7 * ((place + 0.5) / len(methods) - 0.5)
        panel.plot(rows[column], heights, **style(method) | look)
    labels = [_two_lines(pair) if panel.get_subplotspec().is_first_col() else "" for pair in pairs]  # type: ignore[union-attr]
    panel.set_yticks(range(len(pairs)), labels)
    panel.set_ylim(len(pairs) - 0.5, -0.5)
    for edge in range(1, len(pairs)):
        panel.axhline(edge - 0.5, color="#DDDDDD", linewidth=0.8)


def distance(
    table: pd.DataFrame, title: str = "Of the one-pass posteriors, ours is the nearest to Monte Carlo dropout"
) -> Figure:
    require(table, "method", "distance_in", "distance_out")
    require(table := usual(table[table["method"] != LONG_RUN]))
    figure, axes = panels(table, title, 2, (5.2, 4), share="x")
    pairs, methods = list(table["pair"].unique()), list(table["method"].unique())
    for panel, side in zip(axes, ("in", "out"), strict=True):
        _by_pair(panel, table, f"distance_{side}", pairs, methods, POINT)
        panel.set(xscale="log", xlabel="total variation from a long run", title=f"{side}liers")
        panel.tick_params(which="minor", labelbottom=False)
    legend(figure, methods[:-1], {"Monte Carlo, 100 passes": style(methods[-1])})
    return figure


def standardising(
    table: pd.DataFrame, title: str = "Each set's own statistics move the scores about as much as dropout does"
) -> Figure:
    require(table, "method", "standardised", "area_out", "roc_auc")
    ours, theirs = (usual(table, way).query("seed == 0") for way in ("training", "own"))
    require(theirs)
    figure, axes = panels(theirs, title, 2, (5.2, 3.6))
    pairs = list(dict.fromkeys([*ours["pair"], *theirs["pair"]]))
    for panel, (column, label) in zip(
        axes, {"area_out": "the slides' area", "roc_auc": "ROC AUC"}.items(), strict=True
    ):
        for rows, look in ((ours, POINT), (theirs, HOLLOW)):
            _by_pair(panel, rows, column, pairs, list(METHODS), look)
        panel.set_xlabel(label)
    circle = {"marker": "o"}
    legend(figure, METHODS, {"training set's statistics": POINT | circle, "each set's own": HOLLOW | circle})
    return figure


def _lines(panel: Axes, table: pd.DataFrame, across: str, column: str) -> None:
    for method in METHODS:
        rows = table[table["method"] == method].sort_values(across)
        panel.plot(rows[across], rows[column], **style(method))


def rates(
    table: pd.DataFrame, title: str = "A larger p raises the slides' area, and does not help detection"
) -> Figure:
    require(table, "p", "method", "area_out", "roc_auc", "accuracy", "distance_out")
    table = named(table.query("standardised == 'training' and seed == 0 and train_p > 0"))
    require(table := table[table.groupby("pair")["p"].transform("nunique") > 1])
    labels = {"area_out": "the slides' area", "roc_auc": "ROC AUC", "accuracy": "accuracy"}
    labels["distance_out"] = "distance from a long run, outliers"
    figure, axes = panels(table, title, 4, (3.2, 3))
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        _lines(panel, table, "p", column)
        panel.set(xlabel="p at inference", ylabel=label)
    axes[-1].set_yscale("log")
    legend(figure, METHODS, {})
    return figure


def density(
    table: pd.DataFrame, title: str = "For a density, dropout variance points to MNIST, whichever set trained it"
) -> Figure:
    require(table, "method", "score", "roc_auc")
    table, methods = named(table), dict(zip(table["method"], table["score"], strict=True))
    figure, (panel,) = panels(table, title, 1, (9, 2.8))
    _by_pair(panel, table, "roc_auc", list(table["pair"].unique()), list(methods), POINT)
    panel.axvline(0.5, color="black", linestyle=":")
    panel.set(xlabel="ROC AUC (0.5 is chance)", xlim=(-0.02, 1.02))
    legend(figure, [], {f"{method}: {score}": style(method) | POINT for method, score in methods.items()})
    return figure


def rotation(
    table: pd.DataFrame, title: str = "Under rotation, accuracy falls far faster than any entropy rises"
) -> Figure:
    require(table, "shift", "strength", "median_entropy", "accuracy")
    require(table := _first_model(table).query("shift == 'rotation'"))
    figure, axes = panels(table, title, 2, (4.5, 3.2))
    for panel, column in zip(axes, ("median_entropy", "accuracy"), strict=True):
        _lines(panel, table, "strength", column)
        panel.set(xlabel="degrees", ylabel=column.replace("_", " "), xticks=range(0, 91, 15))
    legend(figure, METHODS, {})
    return figure


def corruptions(
    table: pd.DataFrame, title: str = "Under corruption, dropout adds some entropy and no accuracy"
) -> Figure:
    require(table, "shift", "severity", "median_entropy", "accuracy")
    require(table := _first_model(table).query("shift != 'rotation'"))
    count = table["shift"].nunique()
    figure, axes = panels(table, title, count, (3, 2.4), rows=2, share="y")
    for place, (shift, rows) in enumerate(table.groupby("shift")):
        for row, column in enumerate(("median_entropy", "accuracy")):
            panel = axes[row * count + place]
            _lines(panel, rows, "severity", column)
            panel.set(xlabel="severity" * row, title="" if row else literal(shift), xticks=rows["severity"].unique())
            axes[row * count].set_ylabel(column.replace("_", " "))
    legend(figure, METHODS, {})
    return figure


def _first_model(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["recipe"] == table["recipe"].iloc[0]]
