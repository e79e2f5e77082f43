"""How dropout moments work: against sampled masks, their bounds, their rounding and their cost."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pcnum.plots.style import POINT, legend, lines, literal, panels, require, style

_DASHED: dict[str, Any] = {"linestyle": "--"}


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


def passes(
    table: pd.DataFrame, title: str = "Distance from a long Monte Carlo run, and accuracy, against time"
) -> Figure:
    require(table, "method", "passes", "ms_an_image", "distance_in", "distance_out", "accuracy")
    labels = {"distance_in": "distance on inliers", "distance_out": "distance on outliers", "accuracy": "accuracy"}
    figure, axes = panels(table, title, 3, (3.8, 3.2))
    on_a_curve = table["method"].duplicated(keep=False)
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        lines(panel, table[~on_a_curve], "ms_an_image", column, "method", **POINT)
        lines(panel, table[on_a_curve], "ms_an_image", column, "method")
        if column != "accuracy":
            for count, x, y in table.loc[on_a_curve, ["passes", "ms_an_image", column]].itertuples(index=False):
                panel.annotate(f"{count:,}", (x, y), (4, 3), textcoords="offset points", size=8)
        panel.set(xscale="log", yscale="linear" if column == "accuracy" else "log", xlabel="ms an image", ylabel=label)
        panel.margins(0.12)
    legend(figure, table["method"].unique(), {})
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
