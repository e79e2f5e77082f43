"""The error against the stored bits."""

import math
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.plots.style import COLUMN, PAGE, PAPER, described, facets, legend, printed, require, style
from pcnum.referee.choice import MEASURES

_CHOSEN: dict[str, Any] = {"marker": "o", "markersize": 8, "markerfacecolor": "none", "linestyle": "", "color": "black"}
_TOLERANCE: dict[str, Any] = {"color": PAPER, "linestyle": ":"}


@printed()
def front(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """Draw what `fewest_bits` tried, with a panel for each family of formats and a line for each scheme.

    Args:
        table: The `table` of what `pcnum.fewest_bits` returns.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.3, 0.7]]], [([[0]], [[[1.0]]])])
        >>> figure = pcnum.plots.front(pcnum.fewest_bits(circuit, [[0], [1]], 0.01, families=[pcnum.Fixed]).table)
    """
    require(table, "scheme", "family", "bits", "error", "chosen", "measure", "tolerance")
    figure = errors_by_bits(table, panels_by="family", lines_by="scheme", height=2.4)
    origin = table.drop(columns="inputs", errors="ignore")  # which differ from point to point
    return described(figure, "The error against the stored bits", origin, title)


def errors_by_bits(table: pd.DataFrame, *, panels_by: str, lines_by: str, height: float, wrap: int = 4) -> Figure:
    """The rows of searches for the fewest bits, with each search's tolerance and choice."""
    width = COLUMN if table[panels_by].nunique() == 1 else PAGE
    figure, panels = facets(table, panels_by, width=width, height=height, wrap=wrap, sharey=True)
    measure = table["measure"].iloc[0]
    for panel, rows in panels:
        finite = rows[rows["error"] < math.inf].sort_values("bits", kind="stable")
        for name, line in finite.groupby(lines_by, sort=False):
            panel.plot(line["bits"], line["error"], **style(name))
        if finite.empty:
            panel.text(0.5, 0.8, "every width\nloses inputs", ha="center", color=PAPER, transform=panel.transAxes)
        chosen = rows[rows["chosen"]]
        panel.plot(chosen["bits"], chosen["error"], **_CHOSEN)
        panel.axhline(rows["tolerance"].iloc[0], **_TOLERANCE)
        panel.set(xlabel="bits", yscale="linear" if measure in ("classes", "completions") else "log")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[4, 8]))
    figure.supylabel(MEASURES[measure])
    legend(figure, sorted(set(table[lines_by])), {"tolerance": _TOLERANCE, "chosen": _CHOSEN})
    return figure
