"""The TDI paper's figures, for any data, from the table that `compare_dropout` returns."""

import json
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pcnum.circuit.limits import one_of
from pcnum.plots.style import COLUMN, PAGE, described, facets, legend, literal, picture, printed, require, style
from pcnum.uncertainty.comparison import PLAIN, STRATIFIED, flagged_curve, over_repeats

_SETS = ("#6A3D9A", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#8C510A")  # colours for sets of outliers
_INLIERS: dict[str, Any] = {"color": "black", "linestyle": "--"}
_THRESHOLD = "threshold on the entropy"
_LABELS = {
    "area_in": "area, inliers",
    "area_out": "area, outliers",
    "roc_auc": "ROC AUC",
    "distance_in": "distance, inliers",
    "distance_out": "distance, outliers",
    "entropy": "median entropy (nats)",
    "median_entropy": "median entropy",
    "median_entropy_in": "median entropy",
    "deviation": "median deviation",
    "deviation_in": "median deviation",
}


@printed()
def flagged(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """The share of inliers and outliers that each threshold flags, with a panel for each method: the paper's Figure 1.

    Args:
        table: From `compare_dropout`. For several sets of outliers, concatenate their tables, with each set's name
            in a column `outliers`.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.rat_spn(4, classes=2, depth=1, leaves=2)
        >>> table = pcnum.compare_dropout(circuit, np.eye(4), 5 * np.eye(4))
        >>> [panel.get_title() for panel in pcnum.plots.flagged(table).axes]
        ['plain', 'TDI', 'Monte Carlo']
    """
    curves = _curves(table)
    colours = dict(zip(curves["outliers"].unique(), cycle(_SETS)))
    figure, panels = facets(curves, "method", height=1.9, sharey=True)
    for panel, rows in panels:
        for _, curve in rows.groupby("curve", sort=False):
            first = curve.iloc[0]
            panel.plot(curve["threshold"], curve["flagged_out"], color=colours[first["outliers"]], ds=first["steps"])
            if first["outliers"] == rows["outliers"].iloc[0]:  # the sets share their inliers
                panel.plot(curve["threshold"], curve["flagged_in"], ds=first["steps"], **_INLIERS)
        panel.set(xlim=(0, 1), ylim=(-3, 103), xlabel=_THRESHOLD, ylabel="% flagged")
        panel.yaxis.label.set_visible(panel.get_subplotspec().is_first_col())  # type: ignore[union-attr]
    legend(figure, [], {"inliers": _INLIERS} | {literal(name): {"color": colour} for name, colour in colours.items()})
    return described(figure, "The share of inputs whose entropy reaches a threshold", table, title)


@printed()
def flagged_difference(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """The percentage of outliers flagged less that of the inliers, with a dot on each peak: the paper's Figure 3.

    Args:
        table, title: As in `flagged`. Each set of outliers gets a panel.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.rat_spn(4, classes=2, depth=1, leaves=2)
        >>> table = pcnum.compare_dropout(circuit, np.eye(4), 5 * np.eye(4))
        >>> pcnum.plots.save(pcnum.plots.flagged_difference(table), "difference.pdf")
    """
    curves = _curves(table)
    sets = curves["outliers"].nunique()
    height = 2.1 if sets > 1 else 2.8  # in one column, the legend may take a line for each method
    figure, panels = facets(curves, "outliers", width=_width(sets), height=height, sharey=True)
    for panel, rows in panels:
        for _, curve in rows.groupby("curve", sort=False):
            first, difference = curve.iloc[0], curve["flagged_out"] - curve["flagged_in"]
            peak, look = difference.argmax(), _look(first["method"])
            panel.plot(curve["threshold"], difference, markevery=[peak], ds=first["steps"], **look)
        panel.set(xlim=(-0.03, 1), xlabel=_THRESHOLD)
    figure.axes[0].set_ylabel("% outliers − % inliers flagged")
    _legend(figure, curves)
    return described(figure, "The percentage of outliers that a threshold flags, less that of inliers", table, title)


@printed()
def scores_by(
    table: pd.DataFrame,
    by: str,
    columns: str | Sequence[str] | None = None,
    *,
    across: str | None = None,
    title: str | None = None,
) -> Figure:
    """Each method's scores against a setting, such as the strength of a shift: the paper's Figures 4 and 5.

    Args:
        table: Several tables from `compare_dropout`, concatenated. Repeats are averaged.
        by: The column of the setting: `p`, or one that you added. Its name labels the axis.
        columns: The scores, each of which gets a panel. By default they are the inliers' median entropy and
            deviation, and their accuracy if `compare_dropout` had labels.
        across: A column, such as the kind of shift, each of whose values gets a column of panels.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.rat_spn(4, classes=2, depth=1, leaves=2)
        >>> tables = [pcnum.compare_dropout(circuit, np.eye(4) + a, None).assign(offset=a) for a in (0, 1)]
        >>> pcnum.plots.scores_by(pd.concat(tables), "offset", ["area_in"]).axes[0].get_xlabel()
        'offset'
    """
    require(table, "method")
    if columns is None:
        columns = ["median_entropy_in", *(["accuracy"] if "accuracy" in table else []), "deviation_in"]
    columns = [columns] if isinstance(columns, str) else columns
    for name in (by, *columns, across or by):
        one_of("a column to draw", name, list(map(str, table.columns)))
    rows = _named(table, but=by)
    kinds = list(rows.groupby(across, sort=False)) if across else [("", rows)]
    shape = (len(columns), len(kinds)) if across else (1, len(columns))
    figure = picture(_width(shape[1]), 0.5 + 1.4 * shape[0])
    axes = figure.subplots(*shape, sharex=True, sharey="row" if across else False, squeeze=False)
    for panels, column in zip(axes.reshape(len(columns), len(kinds)), columns, strict=True):
        for panel, (_, part) in zip(panels, kinds, strict=True):
            for method, points in part.groupby("method", sort=False):
                means = points.groupby(by)[column].mean()
                panel.plot(means.index, means, **_look(str(method)))
        panels[0].set_ylabel(literal(_LABELS.get(column, column)))
    for panel, (kind, _) in zip(axes[0], kinds, strict=False):
        panel.set_title(literal(kind))
    for panel in axes[-1]:
        panel.set_xlabel(literal(by))
    _legend(figure, rows)
    return described(figure, f"Each method's scores against {by}", table, title)


@printed()
def distance_by_time(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """How near each method comes to Monte Carlo's limit, against its time. Numbers on the curves count passes.

    Args:
        table: From `compare_dropout` with a `long_run`, and best with several numbers of `passes`. Repeats are
            averaged, and give bars of one standard error.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.rat_spn(4, classes=2, depth=2, sums=2, leaves=2)
        >>> table = pcnum.compare_dropout(circuit, np.eye(4), 5 * np.eye(4), passes=[10, 100], long_run=1000)
        >>> [panel.get_title() for panel in pcnum.plots.distance_by_time(table).axes]
        ['inliers', 'outliers']
    """
    require(table, "method", "passes", "ms_an_input")
    if "distance_in" not in table:
        raise ValueError("the table has no distances; give compare_dropout a `long_run`")
    means = table if "distance_in_error" in table else over_repeats(table)
    sides = [side for side in ("in", "out") if f"distance_{side}" in means]
    figure = picture(_width(len(sides)), 2.3)
    for panel, side in zip(figure.subplots(1, len(sides), squeeze=False)[0], sides, strict=True):
        for method, rows in means.sort_values("passes", kind="stable").groupby("method", sort=False):
            times, distances = rows["ms_an_input"], rows[f"distance_{side}"]
            panel.errorbar(times, distances, rows[f"distance_{side}_error"], **style(method) | {"markersize": 4})
            place: dict[str, Any] = {"xytext": (0, -10), "ha": "center"} if method == STRATIFIED else {"xytext": (4, 2)}
            for row in rows.iloc[[0, -1]].to_dict("records") if len(rows) > 4 else rows.to_dict("records"):
                if len(rows) > 1 or row["passes"] > 1:  # of many points only the ends, since labels would overlap
                    point = (row["ms_an_input"], row[f"distance_{side}"])
                    panel.annotate(f"{row['passes']:,}", point, textcoords="offset points", size=7, **place)
        panel.set(title=f"{side}liers", xlabel="time for an input (ms)", xscale="log", yscale="log")
        panel.margins(0.1, 0.15)
    figure.axes[0].set_ylabel("distance from a long run")
    legend(figure, means["method"].unique())
    return described(figure, "The total variation from a long Monte Carlo run, against the time", table, title)


def _width(panels: int) -> float:
    return PAGE if panels > 1 else COLUMN


def _named(table: pd.DataFrame, but: str = "") -> pd.DataFrame:
    """The table, in which a method that ran with several settings has them in its name."""
    table = table.reset_index(drop=True)
    names = table["method"].astype(str)
    for column, form in {"passes": ", {:,} passes", "p": ", p = {}"}.items():
        if column != but and column in table:
            varies = (table.groupby("method")[column].transform("nunique") > 1) & (table["method"] != PLAIN)
            names = names.mask(varies, names + table[column].map(form.format))
    return table.assign(method=names)


def _curves(table: pd.DataFrame) -> pd.DataFrame:
    """The points of every curve, from the scores in each row. A study's table holds some of the points themselves."""
    table = table if "outliers" in table else table.assign(outliers="outliers")
    if "threshold" in table:
        numbers = table.groupby(["method", "outliers"], sort=False).ngroup()
        return table.assign(curve=numbers, steps="default").sort_values(["curve", "threshold"])
    require(table, "method", "entropies_in")
    if "entropies_out" not in table:
        raise ValueError("the table has no outliers' scores; give compare_dropout some `outliers`")
    parts = []
    for number, row in enumerate(_named(table).to_dict("records")):
        cells = (row["entropies_in"], row["entropies_out"])
        curve = flagged_curve(*(json.loads(cell) if isinstance(cell, str) else cell for cell in cells))  # from a CSV
        parts.append(curve.assign(method=row["method"], outliers=row["outliers"], curve=number, steps="steps-pre"))
    return pd.concat(parts, ignore_index=True)


def _look(method: str) -> dict[str, Any]:
    """The plain circuit's line is wide, so that it shows from under TDI's."""
    return style(method) | ({"linewidth": 2.5, "markersize": 5} if method == PLAIN else {"linewidth": 1})


def _legend(figure: Figure, rows: pd.DataFrame) -> None:
    legend(figure, [], {literal(method): _look(method) for method in rows["method"].unique()})
