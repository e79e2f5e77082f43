"""Figures of time and memory."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pcnum.plots.style import HOLLOW, PAPER, POINT, legend, literal, panels, require, style

_PATHS = {"tuned": "-", "plain": "--"}


def time_and_memory(
    timing: pd.DataFrame, *, title: str = "NoFlo and LogSumExp cost about the same; C and the path matter"
) -> Figure:
    """Figure 3, from the rows of a `timing` table for one device."""
    require(
        timing, "components", "scheme", "path", "step_ms", "q1_ms", "q3_ms", "epoch_s", "peak_mb", "steps", "device"
    )
    if timing.duplicated(["components", "scheme", "path"]).any():
        raise ValueError("the table has several rows for one C, scheme and path; select one device")
    figure, (time, memory) = panels(timing, title, 2, (5, 3.6))
    for (scheme, path), rows in timing.sort_values("components").groupby(["scheme", "path"]):
        for panel, column in ((time, "epoch_s"), (memory, "peak_mb")):
            panel.plot(rows["components"], rows[column], linestyle=_PATHS[str(path)], linewidth=1, **style(scheme))
        low, high = (rows[name] * rows["epoch_s"] / rows["step_ms"] for name in ("q1_ms", "q3_ms"))
        time.vlines(rows["components"], low, high, color=style(scheme)["color"], linewidth=1)
    fewest, most = timing["steps"].min(), timing["steps"].max()
    time.set(
        title=f"An epoch of 57,000 images, with quartiles,\nextrapolated from {fewest} to {most} steps",
        ylabel="seconds",
    )
    measure = "resident set, with the imports" if (timing["device"] == "cpu").all() else "max_memory_allocated"
    memory.set(title=f"Peak memory in training\n({measure})", ylabel="MB")
    for panel in (time, memory):
        _against_components(panel, timing)
    legend(figure, timing["scheme"].unique(), {f"{path} path": {"linestyle": line} for path, line in _PATHS.items()})
    return figure


def cost_model(
    table: pd.DataFrame, *, title: str = "Memory traffic, which the paper leaves out, predicts a step"
) -> Figure:
    """The table of `fit_cost_model`: the times at the sizes that were held out, and every size's miss."""
    require(table, "components", "batch", "role", "step_ms", "model_ms", "paper_ms")
    figure, (time, miss) = panels(table, title, 2, (5, 3.4))
    held_out = table.query("role == 'held out'").sort_values("components")
    measured, models = style("NoFlo") | POINT, {"model_ms": "black", "paper_ms": PAPER}
    time.plot(held_out["components"], held_out["step_ms"], **measured)
    miss.axhspan(0.7, 1.3, color="black", alpha=0.07, linewidth=0)
    for column, colour in models.items():
        time.plot(held_out["components"], held_out[column], color=colour, linewidth=1.2)
        for role, rows in table.groupby("role"):
            face = "none" if role == "fitted" else colour
            miss.plot(rows["components"], rows[column] / rows["step_ms"], "o", ms=5, mfc=face, color=colour)
    time.set(title=literal(f"Sizes that were held out, batch {held_out['batch'].iloc[0]}"), ylabel="ms a step")
    miss.set(title="Every size; the band is within 30%", ylabel="predicted / measured")
    _against_components(time, held_out)
    _against_components(miss, table)
    names = {"our model": {}, "the paper's Eq. 24, scaled": {"color": PAPER}, "fitted on": HOLLOW | {"marker": "o"}}
    legend(figure, [], {"NoFlo, measured": measured} | names)
    return figure


def _against_components(panel: Axes, table: pd.DataFrame) -> None:
    sizes = np.unique(table["components"])
    panel.set(xscale="log", yscale="log", xlabel="components, C")
    panel.set_xticks(sizes, list(map(str, sizes)))
    panel.set_xticks([], minor=True)
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.yaxis.set_minor_formatter("")
    panel.grid(alpha=0.25)
