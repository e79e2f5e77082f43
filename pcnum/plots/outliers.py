"""Posteriors on outliers and on shifted images."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcnum.experiments.tdi.run import LONG_RUN, METHODS, MONTE_CARLO, PASSES, PLAIN
from pcnum.experiments.tdi.tables import at_training_rate, with_pair
from pcnum.plots.style import HOLLOW, POINT, legend, lines, literal, panels, require, style

_MAIN_PAIR = "MNIST against Fashion-MNIST"
_ENTROPY = "entropy, as a share of the largest"


def _two_lines(pair: object) -> str:
    return literal(pair).replace(" against ", "\nagainst ")


def entropies(table: pd.DataFrame, title: str = "The posterior's entropy on inliers and outliers") -> Figure:
    require(table, "side", "method", "entropy_from", "count")
    table = with_pair(table)
    pairs = list(table["pair"].unique())
    table = table[table["pair"] == (_MAIN_PAIR if _MAIN_PAIR in pairs else pairs[0])]
    figure, axes = panels(table, title, len(METHODS), (3, 2.8), share="y")
    for panel, method in zip(axes, METHODS, strict=True):
        for side, rows in table[table["method"] == method].groupby("side"):
            shares, edges = 100 * rows["count"] / rows["count"].sum(), [*rows["entropy_from"], 1]
            if side == "inliers":
                panel.stairs(shares, edges, color="black", zorder=3)
            else:
                panel.stairs(shares, edges, color=style(method)["color"], fill=True, zorder=2)
        panel.set(title=method, xlabel=_ENTROPY, yscale="log", ylim=(0.05, 100))
    axes[0].set_ylabel("% of images")
    legend(figure, [], {"inliers": {}, "outliers, filled": {"linewidth": 8, "color": style(PLAIN)["color"]}})
    return figure


def thresholds(table: pd.DataFrame, title: str = "Inliers and outliers flagged at each threshold") -> Figure:
    require(table, "side", "method", "entropy_from", "count")
    table = with_pair(table[table["method"].isin(METHODS)])
    figure, axes = panels(table, title, table["pair"].nunique(), (3.2, 3))
    for panel, (pair, runs) in zip(axes, table.groupby("pair", sort=False), strict=True):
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
    rows = table[table["method"].isin(methods)]
    nudges = 0.7 * ((rows["method"].map(methods.index) + 0.5) / len(methods) - 0.5)
    lines(panel, rows.assign(height=rows["pair"].map(pairs.index) + nudges), column, "height", "method", **look)
    panel.tick_params(labelleft=panel is panel.figure.axes[0])
    panel.set_yticks(range(len(pairs)), list(map(_two_lines, pairs)))
    panel.set_ylim(len(pairs) - 0.5, -0.5)
    for edge in range(1, len(pairs)):
        panel.axhline(edge - 0.5, color="#DDDDDD", linewidth=0.8)


def distance(table: pd.DataFrame, title: str = "Each posterior's distance from a long Monte Carlo run") -> Figure:
    require(table, "method", "distance_in", "distance_out")
    table = at_training_rate(table[table["method"] != LONG_RUN])
    require(table)
    figure, axes = panels(table, title, 2, (5.2, 4), share="x")
    pairs, methods = list(table["pair"].unique()), list(table["method"].unique())
    for panel, side in zip(axes, ("in", "out"), strict=True):
        _by_pair(panel, table, f"distance_{side}", pairs, methods, POINT)
        panel.set(xlabel="total variation from a long run", title=f"{side}liers")
        panel.tick_params(which="minor", labelbottom=False)
    axes[0].set_xscale("log")
    names = {MONTE_CARLO: f"{MONTE_CARLO}, {PASSES} passes"}
    legend(figure, [], {literal(names.get(method, method)): style(method) for method in methods})
    return figure


def standardising(table: pd.DataFrame, title: str = "Outlier scores under two ways to standardise") -> Figure:
    require(table, "method", "standardised", "area_out", "roc_auc")
    ours, theirs = (at_training_rate(table, way).query("seed == 0") for way in ("training", "own"))
    require(theirs)
    figure, axes = panels(theirs, title, 2, (5.2, 3.6))
    pairs = list(dict.fromkeys([*ours["pair"], *theirs["pair"]]))
    labels = {"area_out": "area on outliers", "roc_auc": "ROC AUC"}
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        for rows, look in ((ours, POINT), (theirs, HOLLOW)):
            _by_pair(panel, rows, column, pairs, list(METHODS), look)
        panel.set_xlabel(label)
    circle = {"marker": "o"}
    legend(figure, METHODS, {"training set's statistics": POINT | circle, "each set's own": HOLLOW | circle})
    return figure


def rates(table: pd.DataFrame, title: str = "Scores against the dropout rate at inference") -> Figure:
    require(table, "p", "method", "area_out", "roc_auc", "accuracy", "distance_out")
    table = with_pair(
        table[table["method"].isin(METHODS)].query("standardised == 'training' and seed == 0 and train_p > 0")
    )
    table = table[table.groupby("pair")["p"].transform("nunique") > 1]
    require(table)
    labels = {"area_out": "area on outliers", "roc_auc": "ROC AUC", "accuracy": "accuracy"}
    labels["distance_out"] = "distance from a long run, outliers"
    figure, axes = panels(table, title, 4, (3.2, 3))
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        lines(panel, table, "p", column, "method")
        panel.set(xlabel="p at inference", ylabel=label)
    axes[-1].set_yscale("log")
    legend(figure, METHODS, {})
    return figure


def density(table: pd.DataFrame, title: str = "Outlier scores of a density circuit") -> Figure:
    require(table, "method", "score", "roc_auc")
    table = with_pair(table)
    methods = dict(zip(table["method"], table["score"], strict=True))
    figure, (panel,) = panels(table, title, 1, (9, 2.8))
    _by_pair(panel, table, "roc_auc", list(table["pair"].unique()), list(methods), POINT)
    panel.axvline(0.5, color="black", linestyle=":")
    panel.set(xlabel="ROC AUC (0.5 is chance)", xlim=(-0.02, 1.02))
    legend(figure, [], {literal(f"{method}: {score}"): style(method) | POINT for method, score in methods.items()})
    return figure


def rotation(table: pd.DataFrame, title: str = "Entropy and accuracy under bilinear rotation") -> Figure:
    require(table, "shift", "strength", "median_entropy", "accuracy")
    table = _first_model(table).query("shift == 'rotation'")
    require(table)
    figure, axes = panels(table, title, 2, (4.5, 3.2))
    for panel, column in zip(axes, ("median_entropy", "accuracy"), strict=True):
        lines(panel, table, "strength", column, "method")
        panel.set(xlabel="degrees", ylabel=column.replace("_", " "), xticks=range(0, 91, 15))
    legend(figure, METHODS, {})
    return figure


def corruptions(table: pd.DataFrame, title: str = "Entropy and accuracy under corruption") -> Figure:
    require(table, "shift", "severity", "median_entropy", "accuracy")
    table = _first_model(table).query("shift != 'rotation'")
    require(table)
    count = table["shift"].nunique()
    figure, axes = panels(table, title, count, (3, 2.4), rows=2, share="y")
    for place, (shift, rows) in enumerate(table.groupby("shift")):
        upper, lower = axes[place], axes[count + place]
        lines(upper, rows, "severity", "median_entropy", "method")
        lines(lower, rows, "severity", "accuracy", "method")
        upper.set(title=literal(shift), xticks=rows["severity"].unique())
        lower.set(xlabel="severity", xticks=rows["severity"].unique())
    axes[0].set_ylabel("median entropy")
    axes[count].set_ylabel("accuracy")
    legend(figure, table["method"].unique(), {})
    return figure


def _first_model(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["recipe"] == table["recipe"].iloc[0]]
