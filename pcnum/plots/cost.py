"""Figures of time and memory."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pcnum.experiments.claim import span
from pcnum.plots.style import HOLLOW, PAPER, POINT, FormerTitle, legend, lines, literal, panels, require, style

_PATHS = {"tuned": "-", "plain": "--"}


def time_and_memory(
    timing: pd.DataFrame, *, title: str = FormerTitle("NoFlo and LogSumExp cost about the same; C and the path matter")
) -> Figure:
    """Draw the paper's Figure 3: an epoch's time and the peak memory against the number of components.

    Args:
        timing: The rows of the result table `timing` for one device.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.time_and_memory(Results()["timing"].query("device == 'cpu'"))
    """
    if isinstance(title, FormerTitle):
        title = "Time and memory in training"
    require(
        timing, "components", "scheme", "path", "step_ms", "q1_ms", "q3_ms", "epoch_s", "peak_mb", "steps", "device"
    )
    if timing.duplicated(["components", "scheme", "path"]).any():
        raise ValueError("the table has several rows for one C, scheme and path; select one device")
    figure, (time, memory) = panels(timing, title, 2, (5, 3.6))
    for path, rows in timing.groupby("path"):
        for panel, column in ((time, "epoch_s"), (memory, "peak_mb")):
            lines(panel, rows, "components", column, "scheme", linestyle=_PATHS[str(path)], linewidth=1)
    low, high = (timing[name] * timing["epoch_s"] / timing["step_ms"] for name in ("q1_ms", "q3_ms"))
    time.vlines(timing["components"], low, high, [style(name)["color"] for name in timing["scheme"]], linewidth=1)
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
    table: pd.DataFrame, *, title: str = FormerTitle("Memory traffic, which the paper leaves out, predicts a step")
) -> Figure:
    """Draw the cost model's predictions beside the measured steps.

    Args:
        table: The table that `fit_cost_model` returns.
        title: A title of your own. The default is replaced by one that is computed from the table.
    Returns:
        The figure.
    Example:
        >>> from pcnum.experiments.noflo.cost import fit_cost_model
        >>> from pcnum.publishing.notebook import Results
        >>> table, _ = fit_cost_model(Results()["cost"].query("device == 'cpu'"))
        >>> figure = pcnum.plots.cost_model(table)
    """
    require(table, "components", "batch", "role", "step_ms", "model_ms", "paper_ms")
    held_out = table.query("role == 'held out'").sort_values("components")
    require(held_out)
    if isinstance(title, FormerTitle):
        misses = held_out["model_ms"] / held_out["step_ms"] - 1
        title = f"At sizes that were held out, our cost model is off by {span(misses, '+z.0%')}"
    figure, (time, miss) = panels(table, title, 2, (5, 3.4))
    measured, models = style("NoFlo") | POINT, {"model_ms": "black", "paper_ms": PAPER}
    time.plot(held_out["components"], held_out["step_ms"], **measured)
    miss.axhspan(0.7, 1.3, color="black", alpha=0.07, linewidth=0)
    for column, colour in models.items():
        time.plot(held_out["components"], held_out[column], color=colour, linewidth=1.2)
        for role, rows in table.groupby("role"):
            face = "none" if role == "fitted" else colour
            miss.plot(rows["components"], rows[column] / rows["step_ms"], "o", ms=5, mfc=face, color=colour)
    time.set(title=literal(f"Sizes that were held out, batch {held_out['batch'].iloc[0]}"), ylabel="ms a step")
    miss.set(title="Every size; the band marks ±30%", ylabel="predicted / measured")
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
