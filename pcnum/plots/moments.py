"""How dropout moments work: against sampled masks, their bounds, their rounding and their cost."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pcnum.plots.style import POINT, legend, panels, require, style

_DASHED: dict[str, Any] = {"linestyle": "--"}


def convergence(table: pd.DataFrame, title: str = "Sampled masks converge to the exact moments") -> Figure:
    require(table, "masks", "passes", "mean", "variance", "variance_if_ignored")
    figure, axes = panels(table, title, table["masks"].nunique(), (4.5, 3))
    for panel, (masks, rows) in zip(axes, table.groupby("masks", sort=False), strict=True):
        panel.axhline(1, color=style("exact")["color"])
        panel.axhline(rows["variance_if_ignored"].iloc[0], color=style("ignored")["color"])
        panel.plot(rows["passes"], rows["variance"], **style("Monte Carlo"))
        panel.plot(rows["passes"], rows["mean"], color=style("Monte Carlo")["color"], **_DASHED)
        panel.set(xscale="log", xlabel="passes", ylabel="over the exact value", title=f"{masks} masks", ylim=(0, None))
    lines = {
        "sampled variance": style("Monte Carlo"),
        "sampled mean": _DASHED | {"color": style("Monte Carlo")["color"]},
    }
    legend(figure, [], lines | {name: style(name) | {"marker": ""} for name in ("exact", "ignored")})
    return figure


def bounds(
    table: pd.DataFrame, title: str = "The bounds part with depth, and ignoring covariances loses most of the variance"
) -> Figure:
    require(table, "masks", "covariance", "layer", "relative_variance")
    figure, axes = panels(table, title, table["masks"].nunique(), (4.8, 3.2), share="y")
    for panel, (masks, rows) in zip(axes, table.groupby("masks", sort=False), strict=True):
        for name, line in rows.query("relative_variance > 0").groupby("covariance", sort=False):
            panel.plot(line["layer"], line["relative_variance"], **style(name))
        panel.set(yscale="log", xlabel="layer (a bound of 0 is not drawn)", ylabel="median Var / mean²")
        panel.set(title=f"{masks} masks", xticks=rows["layer"].unique())
    legend(figure, table["covariance"].unique(), {})
    return figure


def rounding(table: pd.DataFrame, title: str = "The printed product variance cancels in float32") -> Figure:
    require(table, "p", "formula", "dtype", "layer", "product_max_error", "product_median_error")
    table = table.query("dtype == 'float32' and layer > 1")
    figure, axes = panels(table, title, table["p"].nunique(), (4.5, 3.2), share="y")
    for panel, (p, rows) in zip(axes, table.groupby("p", sort=False), strict=True):
        for name, line in rows.groupby("formula", sort=False):
            panel.plot(line["layer"], line["product_max_error"], **style(name))
            panel.plot(line["layer"], line["product_median_error"], **style(name) | _DASHED)
        panel.set(yscale="log", xlabel="layer", ylabel="relative error of a product's variance")
        panel.set(title=f"p = {p}", xticks=rows["layer"].unique())
    legend(figure, [], {"ours": style("relative"), "as printed": style("printed"), "largest": {}, "median": _DASHED})
    return figure


def passes(
    table: pd.DataFrame, title: str = "Our one pass is as near as 30 to 100 sampled ones, but takes longer"
) -> Figure:
    require(table, "method", "passes", "ms_an_image", "distance_in", "distance_out", "accuracy")
    labels = {"distance_in": "distance on inliers", "distance_out": "distance on outliers", "accuracy": "accuracy"}
    figure, axes = panels(table, title, 3, (3.8, 3.2))
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        for method, rows in table.groupby("method", sort=False):
            panel.plot(rows["ms_an_image"], rows[column], **style(method) | ({} if len(rows) > 1 else POINT))
            for row in rows.to_dict("records") if len(rows) > 1 and column != "accuracy" else ():
                place = (row["ms_an_image"], row[column])
                panel.annotate(f"{row['passes']:,}", place, (-3, -10), textcoords="offset points", ha="right", size=8)
        panel.set(xscale="log", yscale="linear" if column == "accuracy" else "log", xlabel="ms an image", ylabel=label)
        panel.margins(0.12)
    legend(figure, table["method"].unique(), {})
    return figure


def speed(
    table: pd.DataFrame, title: str = "Only with covariances ignored is one pass faster than 100 sampled ones"
) -> Figure:
    require(table, "sums", "contestant", "value", "speedup", "memory_mb")
    labels = {"value": "ms an image", "speedup": "speed-up over 100 passes", "memory_mb": "working memory (MB)"}
    figure, axes = panels(table, title, 3, (3.8, 3.2))
    for panel, (column, label) in zip(axes, labels.items(), strict=True):
        if table[column].isna().all():
            panel.text(0.5, 0.5, "memory: not run", ha="center")
            panel.set_axis_off()
            continue
        for name, rows in table.sort_values("sums").groupby("contestant", sort=False):
            panel.plot(rows["sums"], rows[column], **style(name))
        panel.set(yscale="linear" if column == "memory_mb" else "log", xlabel="sums a region", ylabel=label)
        panel.set_xticks(table["sums"].unique())
    legend(figure, table["contestant"].unique(), {})
    return figure
