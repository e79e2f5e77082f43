"""The error against the stored bits."""

import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.plots.style import PAPER, legend, literal, panels, require, style
from pcnum.referee.judge import MEASURES

_FAMILIES = {
    "Float": ("#0072B2", "o"),
    "Fixed": ("#999999", "s"),
    "Posit": ("#CC79A7", "^"),
    "Logarithmic": ("#E69F00", "D"),
}
_CHOSEN: dict[str, Any] = {
    "marker": "o",
    "markersize": 13,
    "markerfacecolor": "none",
    "linestyle": "",
    "color": "black",
}
_TOLERANCE: dict[str, Any] = {"color": PAPER, "linestyle": ":"}


def front(table: pd.DataFrame, *, title: str = "The error against the stored bits") -> Figure:
    """Draw what `fewest_bits` tried, with a panel for each family of formats and a line for each scheme.

    Args:
        table: The `table` of what `pcnum.fewest_bits` returns.
        title: The figure's title.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.Circuit.from_arrays([[[0.3, 0.7]]], [([[0]], [[[1.0]]])])
        >>> figure = pcnum.plots.front(pcnum.fewest_bits(circuit, [[0], [1]], 0.01, families=[pcnum.Fixed]).table)
    """
    require(table, "scheme", "family", "bits", "error", "chosen", "measure", "tolerance")
    families = [name for name in _FAMILIES if name in set(table["family"])]
    figure, axes = panels(table.drop(columns="inputs", errors="ignore"), title, len(families), (2.9, 3), share="y")
    for panel, family in zip(axes, families, strict=True):
        rows = table[table["family"] == family]
        for scheme, own in rows.groupby("scheme", sort=False):
            _line(panel, own, style(scheme))
        _finish(panel, rows, family)
    axes[0].set_ylabel(MEASURES[table["measure"].iloc[0]])
    legend(figure, sorted(set(table["scheme"])), {"tolerance": _TOLERANCE, "chosen": _CHOSEN})
    return figure


def fronts(
    table: pd.DataFrame, title: str = "Each family's error against the stored bits, in its best scheme"
) -> Figure:
    """From the table `fronts`, with a panel for each circuit."""
    require(table, "circuit", "family", "bits", "error", "chosen", "measure", "tolerance")
    circuits = table.groupby("circuit", sort=False)
    columns = min(4, len(circuits))
    origin = table.drop(columns="inputs", errors="ignore")  # which differ from point to point
    figure, axes = panels(origin, title, columns, (2.9, 2.4), rows=math.ceil(len(circuits) / columns), share="y")
    looks = {name: {"color": colour, "marker": marker, "markersize": 3} for name, (colour, marker) in _FAMILIES.items()}
    for panel, (circuit, rows) in zip(axes, circuits, strict=False):
        for family, own in rows.groupby("family", sort=False):
            best = own.sort_values(["bits", "error"])
            _line(panel, best[best["error"] <= best["error"].cummin()], looks[str(family)])
        _finish(panel, rows, str(circuit))
    for panel in axes[len(circuits) :]:
        panel.set_axis_off()
    for panel in axes[::columns]:
        panel.set_ylabel(MEASURES[table["measure"].iloc[0]], size=9)
    legend(figure, [], looks | {"tolerance": _TOLERANCE, "chosen": _CHOSEN})
    return figure


def _line(panel: Axes, rows: pd.DataFrame, look: dict[str, Any]) -> None:
    rows = rows[rows["error"] < math.inf].sort_values("bits")
    panel.plot(rows["bits"], rows["error"], **look)


def _finish(panel: Axes, rows: pd.DataFrame, title: str) -> None:
    chosen = rows[rows["chosen"]]
    panel.plot(chosen["bits"], chosen["error"], **_CHOSEN)
    panel.axhline(rows["tolerance"].iloc[0], **_TOLERANCE)
    if rows["measure"].iloc[0] not in ("classes", "completions"):
        panel.set_yscale("log")
    if not (rows["error"] < math.inf).any():
        panel.text(0.5, 0.8, "every width\nloses inputs", ha="center", color=PAPER, transform=panel.transAxes)
    panel.set(title=literal(title), xlabel="bits")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[4, 8]))
