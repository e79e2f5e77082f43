"""How dropout moments work: against sampled masks, their bounds, their rounding and their cost."""

from itertools import product
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pcnum.experiments.claim import span
from pcnum.experiments.tdi.run import MONTE_CARLO, PASSES
from pcnum.experiments.tdi.workings import STRATIFIED, cheapest_matches, run_names
from pcnum.plots.style import POINT, legend, lines, literal, panels, require, style

_DASHED: dict[str, Any] = {"linestyle": "--"}
_LEVEL: dict[str, Any] = {"linestyle": ":", "linewidth": 1, "color": style(MONTE_CARLO)["color"]}
_LABELLED = (1, 10, 30, 100, 300, 1000)  # numbers of passes


def convergence(table: pd.DataFrame, title: str = "Sampled moments against the number of passes") -> Figure:
    require(table, "masks", "passes", "mean", "variance", "variance_if_ignored")
    figure, axes = panels(table, title, table["masks"].nunique(), (4.5, 3))
    for panel, (masks, rows) in zip(axes, table.groupby("masks", sort=False), strict=True):
        panel.axhline(1, color=style("exact")["color"])
        panel.axhline(rows["variance_if_ignored"].iloc[0], color=style("ignored")["color"])
        panel.plot(rows["passes"], rows["variance"], **style("Monte Carlo"))
        panel.plot(rows["passes"], rows["mean"], color=style("Monte Carlo")["color"], **_DASHED)
        panel.set(
            xscale="log",
            xlabel="passes",
            ylabel="over the exact value",
            title=f"{literal(masks)} masks",
            ylim=(0, None),
        )
    sampled = {
        "sampled variance": style("Monte Carlo"),
        "sampled mean": _DASHED | {"color": style("Monte Carlo")["color"]},
    }
    legend(figure, [], sampled | {name: style(name) | {"marker": ""} for name in ("exact", "ignored")})
    return figure


def bounds(table: pd.DataFrame, title: str = "The variance in each layer, for each treatment of covariances") -> Figure:
    require(table, "masks", "covariance", "layer", "relative_variance")
    figure, axes = panels(table, title, table["masks"].nunique(), (4.8, 3.2), share="y")
    for panel, (masks, rows) in zip(axes, table.groupby("masks", sort=False), strict=True):
        lines(panel, rows.query("relative_variance > 0"), "layer", "relative_variance", "covariance")
        panel.set(xlabel="layer (a bound of 0 is not drawn)", ylabel="median Var / mean²")
        panel.set(title=f"{literal(masks)} masks", xticks=rows["layer"].unique())
    axes[0].set_yscale("log")
    legend(figure, table["covariance"].unique(), {})
    return figure


def rounding(
    table: pd.DataFrame, title: str = "Rounding error of two formulas for a product's variance, in float32"
) -> Figure:
    require(table, "p", "formula", "dtype", "layer", "product_max_error", "product_median_error")
    table = table.query("dtype == 'float32' and layer > 1")
    require(table)
    figure, axes = panels(table, title, table["p"].nunique(), (4.5, 3.2), share="y")
    for panel, (p, rows) in zip(axes, table.groupby("p", sort=False), strict=True):
        lines(panel, rows, "layer", "product_max_error", "formula")
        lines(panel, rows, "layer", "product_median_error", "formula", **_DASHED)
        panel.set(title=f"p = {p}", xlabel="layer", ylabel="relative error", xticks=rows["layer"].unique())
    axes[0].set_yscale("log")
    legend(figure, [], {"ours": style("relative"), "as printed": style("printed"), "largest": {}, "median": _DASHED})
    return figure


def passes(table: pd.DataFrame, title: str | None = None) -> Figure:
    """A row of panels for each run. Runs without stratified passes are drawn only if there is no other."""
    require(table, "method", "passes", "ms_an_image", "distance_in", "distance_out")
    table = table.assign(run=run_names(table))
    stratified = table["run"].isin(table["run"][table["method"] == STRATIFIED])
    table, matches = table[stratified] if stratified.any() else table, cheapest_matches(table)
    if title is None:
        title = "Distance from a long Monte Carlo run, against time"
        if len(matches) == table["run"].nunique():
            title = (
                f"Stratified passes match {PASSES} ordinary ones in {span(matches['share_of_time'], '.0%')} of the time"
            )
    figure, axes = panels(table, title, 2, (4.2, 3), rows=table["run"].nunique(), share="x")
    sides = {"distance_in": "inliers", "distance_out": "outliers"}
    for panel, ((run, rows), column) in zip(axes, product(table.groupby("run", sort=False), sides), strict=True):
        on_a_curve = rows["method"].duplicated(keep=False)
        lines(panel, rows[~on_a_curve], "ms_an_image", column, "method", **POINT)
        lines(panel, rows[on_a_curve], "ms_an_image", column, "method")
        for row in rows[on_a_curve].to_dict("records"):
            point, below = (row["ms_an_image"], row[column]), row["method"] == STRATIFIED
            panel.errorbar(*point, row.get(f"{column}_error", 0), color=style(row["method"])["color"], linewidth=1)
            if row["passes"] in _LABELLED:
                place: dict[str, Any] = {"xytext": (-5, -7), "ha": "right"} if below else {"xytext": (4, 3)}
                panel.annotate(f"{row['passes']:,}", point, textcoords="offset points", size=8, **place)
            if (row["method"], row["passes"]) == (MONTE_CARLO, PASSES):
                panel.axhline(row[column], **_LEVEL)
        panel.set(xlabel="ms an image", ylabel=f"distance on {sides[column]}")
        panel.set_title(literal(run), size=9)
    for panel in axes:
        panel.set(xscale="log", yscale="log")
        panel.margins(0.12)
    legend(figure, table["method"].unique(), {f"{PASSES} ordinary passes": _LEVEL})
    return figure


def speed(table: pd.DataFrame, title: str = "The cost of one pass beside 100 sampled ones") -> Figure:
    require(table, "sums", "contestant", "value", "speedup", "memory_mb")
    labels = {"value": "ms an image", "speedup": "speed-up over 100 passes", "memory_mb": "working memory (MB)"}
    figure, axes = panels(table, title, 3, (3.8, 3.2))
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        if table[column].isna().all():
            panel.text(0.5, 0.5, "memory: not run", ha="center")
            panel.set_axis_off()
            continue
        lines(panel, table, "sums", column, "contestant")
        panel.set(yscale="linear" if column == "memory_mb" else "log", xlabel="sums a region", ylabel=label)
        panel.set_xticks(table["sums"].unique())
    legend(figure, table["contestant"].unique(), {})
    return figure
