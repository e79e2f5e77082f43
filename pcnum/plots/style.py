"""What all figures share: a colour for each scheme and method, titles, and saving."""

import io
import math
import textwrap
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from pcnum.io.files import StrPath, atomic

_STYLES = {  # Okabe and Ito's colours, which stay apart under colour blindness
    "Linear": ("#999999", "v"),
    "LogSumExp": ("#0072B2", "o"),
    "EdgeLogSumExp": ("#56B4E9", "s"),
    "NoFlo": ("#D55E00", "^"),
    "PowerOfTwo": ("#009E73", "D"),
    "PowerOfTwo(compensated=False)": ("#E69F00", "d"),
    "SumInThreeWay": ("#6A3D9A", "X"),
    "plain": ("#999999", "v"),
    "TDI": ("#D55E00", "^"),
    "TDI, exact covariance": ("#E69F00", "d"),
    "log-normal": ("#56B4E9", "s"),
    "ours": ("#009E73", "D"),
    "Monte Carlo": ("#0072B2", "o"),
    "Monte Carlo, stratified": ("#000000", "s"),
    "ignored": ("#D55E00", "^"),
    "exact": ("#E69F00", "d"),
    "upper": ("#6A3D9A", "X"),
    "lower": ("#CC79A7", "P"),
    "relative": ("#009E73", "D"),
    "printed": ("#D55E00", "^"),
}
_OTHERS = [(colour, marker) for colour in ("#CC79A7", "#000000", "#6A3D9A", "#8C510A") for marker in "P*hp<>"]
POINT: dict[str, Any] = {"linestyle": "", "markersize": 7}
HOLLOW: dict[str, Any] = POINT | {"markerfacecolor": "none"}
PAPER = "#777777"
_NOTEBOOK_DPI = 90
_WIDEST_PAIR = 17  # inches


class NothingToDraw(ValueError):
    """The table has none of the rows that a figure shows."""


class FormerTitle(str):
    """A default title of the first release. It stays in its signature and is never drawn, since it may not fit."""


class Picture(Figure):
    """A figure that a notebook can show without pyplot."""

    def _repr_png_(self) -> bytes:
        return _png(self)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_NOTEBOOK_DPI)
    return buffer.getvalue()


class SideBySide:
    """Two figures as one picture for a notebook. If they are too wide to read so, the second goes under the first.

    A line of text may stand in for a figure.
    """

    def __init__(self, first: Figure | str, second: Figure | str) -> None:
        self.figures = [_notice(side) if isinstance(side, str) else side for side in (first, second)]
        one, two = (Image.open(io.BytesIO(_png(figure))) for figure in self.figures)
        x, y = (one.width + 20, 0) if one.width + two.width <= _WIDEST_PAIR * _NOTEBOOK_DPI else (0, one.height + 20)
        both = Image.new("RGB", (max(one.width, x + two.width), max(one.height, y + two.height)), "white")
        both.paste(one, (0, 0))
        both.paste(two, (x, y))
        buffer = io.BytesIO()
        both.save(buffer, format="png")
        self.png = buffer.getvalue()

    def __repr__(self) -> str:
        return " | ".join(figure.get_suptitle().strip() for figure in self.figures)

    def _repr_png_(self) -> bytes:
        return self.png


def _notice(text: str) -> Figure:
    figure = Picture((5, 0.5))
    figure.suptitle(literal(text), fontweight="bold", y=0.85)
    return figure


def style(scheme: object) -> dict[str, Any]:
    """A scheme's colour and marker. A user's scheme keeps its own too, by its name."""
    colour, marker = _STYLES.get(str(scheme)) or _OTHERS[zlib.crc32(str(scheme).encode()) % len(_OTHERS)]
    return {"color": colour, "marker": marker, "markersize": 4}


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def require(table: pd.DataFrame, *columns: str) -> None:
    """Refuse a table that lacks one of the columns, or that has no rows."""
    if missing := [name for name in columns if name not in table]:
        raise ValueError(f"this figure needs a table with the columns {', '.join(missing)}")
    if table.empty:
        raise NothingToDraw("the table has no rows, so there is nothing to draw")


def panels(
    table: pd.DataFrame, title: str, count: int, size: tuple[float, float], rows: int = 1, share: str = ""
) -> tuple[Figure, list[Axes]]:
    """Rows of `count` panels, each of `size` inches, under a title and a line that says where the table comes from.

    A row has one scale on the axis `share`, "x" or "y". Axes that are shared after drawing can cut points off.
    """
    width = max(8, count * size[0])
    figure = Picture((width, rows * size[1] + 1.2), layout="constrained")
    caption = textwrap.wrap(_origin(table), int(13 * width), max_lines=2) or [""]
    figure.suptitle(literal(title) + "\n" * len(caption), fontweight="bold")
    figure.text(0.5, 1 - 0.33 / figure.get_figheight(), literal("\n".join(caption)), ha="center", va="top", size=9)
    axes = [figure.add_subplot(rows, count, place + 1) for place in range(rows * count)]
    for place, panel in enumerate(axes):
        panel.spines[["top", "right"]].set_visible(False)
        first_in_row = axes[place - place % count]
        if share == "x":
            panel.sharex(first_in_row)
        elif share == "y":
            panel.sharey(first_in_row)
    return figure, axes


def _origin(table: pd.DataFrame) -> str:
    """The data, the reference and the hardware that the table names, each once."""
    parts = []
    if "source" in table:
        sources = table["source"].dropna().astype(str).str.split(" against ").explode()
        parts.append(", ".join(sources.unique()))
    for column, form in {"inputs": "inputs: {:,}", "reference": "against {}", "hardware": "{}"}.items():
        if column in table:
            parts.append(" / ".join(form.format(value) for value in table[column].dropna().unique()))
    return "; ".join(parts)


def stacked_panels(table: pd.DataFrame, title: str, heights: Sequence[float]) -> tuple[Figure, list[Axes]]:
    """Like `panels`, but one under another, each with its own height in inches, and room for a title and an axis."""
    figure, axes = panels(table, title, 1, (8, sum(heights) / len(heights) + 0.6), rows=len(heights))
    grid = axes[0].get_gridspec()
    assert grid is not None
    grid.set_height_ratios(heights)
    return figure, axes


def lines(panel: Axes, table: pd.DataFrame, x: str, y: str, by: str, **look: Any) -> None:
    """Draw every row as it is, with a line for each scheme or method in the column `by`. `look` goes to matplotlib.

    Make an axis logarithmic only after all its lines are drawn, or seaborn drops the zeros and rounds the rest.
    """
    names = list(table[by].unique())
    table = table.sort_values(x, kind="stable", ignore_index=True)
    finite = table[[x, y]].abs().lt(math.inf).all(axis=1)
    if not finite.any():
        return
    sns.lineplot(
        table,
        x=x,
        y=y,
        hue=by,
        hue_order=names,
        style=by,
        units=(~finite).groupby(table[by]).cumsum().rename("stretch"),  # or a line would bridge a NaN or an infinity
        estimator=None,
        sort=False,
        palette={name: style(name)["color"] for name in names},
        markers={name: style(name)["marker"] for name in names},
        dashes=False,
        legend=False,
        ax=panel,
        **{"markersize": 4, "markeredgecolor": "auto", "markeredgewidth": 1} | look,
    )
    panel.set(xlabel="", ylabel="")


def legend(figure: Figure, schemes: Iterable[str], extras: dict[str, dict[str, Any]]) -> None:
    """The schemes, then the meaning of some kinds of line."""
    entries = {literal(scheme): style(scheme) for scheme in schemes}
    entries |= {name: {"color": "black"} | line for name, line in extras.items()}
    handles = [Line2D([], [], **line) for line in entries.values()]
    columns = len(entries)
    if sum(0.65 + 0.07 * len(name) for name in entries) > figure.get_figwidth():  # inches that one row would take
        columns = min(columns, int(figure.get_figwidth() / 2.3))
    figure.legend(handles, list(entries), loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def save(figure: Figure, path: StrPath) -> None:
    """Write a figure atomically, in the format that the file's suffix names.

    Args:
        figure: Any matplotlib figure.
        path: The file, such as `errors.png` or `errors.pdf`. Its folder is made if need be.
    Returns:
        Nothing.
    Example:
        >>> table = pd.DataFrame({"layer": [0, 1], "smallest": [-5.0, -9.0], "largest": [-1.0, -3.0]})
        >>> pcnum.plots.save(pcnum.plots.magnitudes(table), "magnitudes.png")
    """
    dated = {"CreationDate": None} if Path(path).suffix == ".pdf" else None  # the same figure gives the same bytes
    with atomic(path) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=120, metadata=dated)
