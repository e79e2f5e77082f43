"""What all figures share: the printed size and type, a colour for each scheme and method, captions, and saving."""

import html
import io
import math
import textwrap
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatterSciNotation
from tueplots import axes as tue_axes

from pcnum.circuit.files import StrPath, atomic

COLUMN, PAGE = 3.25, 6.75
"""The widths, in inches, of one column and of both in the papers' format."""
_PRINT = {
    **tue_axes.lines(),
    **tue_axes.spines(right=False, top=False),
    **tue_axes.legend(frameon=False),
    **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize", "figure.labelsize", "figure.titlesize"], 8),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize", "legend.title_fontsize"], 7.5),
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # like Times, and both come with matplotlib
    "mathtext.fontset": "stix",
    "text.usetex": False,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse the default, Type 3
    "savefig.bbox": "standard",  # "tight" would change the width
}
_STYLES = {  # Okabe and Ito's colours, which stay apart under colour blindness
    "Linear": ("#999999", "v"),
    "LogSumExp": ("#0072B2", "o"),
    "EdgeLogSumExp": ("#56B4E9", "s"),
    "NoFlo": ("#D55E00", "^"),
    "PowerOfTwo": ("#009E73", "D"),
    "PowerOfTwo(compensated=False)": ("#E69F00", "d"),
    "SumInThreeWay": ("#6A3D9A", "X"),
    "Float": ("#0072B2", "o"),
    "Fixed": ("#999999", "s"),
    "Posit": ("#CC79A7", "^"),
    "Logarithmic": ("#E69F00", "D"),
    "plain": ("#999999", "v"),
    "plain, trained without dropout": ("#000000", "s"),
    "TDI": ("#D55E00", "^"),
    "Monte Carlo": ("#0072B2", "o"),
    "Monte Carlo, stratified": ("#000000", "s"),
}
_OTHER_COLOURS = ("#8C510A", "#B2182B", "#808000", "#004D40", "#E7298A", "#1A237E", "#00BFC4")
_OTHER_MARKERS = "P*hp<>"
POINT: dict[str, Any] = {"linestyle": "", "markersize": 4}
HOLLOW: dict[str, Any] = POINT | {"markerfacecolor": "none"}
PAPER = "#777777"


class NothingToDraw(ValueError):
    """The table has none of the rows that a figure shows."""


@contextmanager
def printed() -> Iterator[None]:
    """The style for print, for a block or, as a decorator, for a function. Afterwards matplotlib is as it was."""
    with mpl.rc_context(_PRINT):
        yield


class _PlainPowers(LogFormatterSciNotation):
    """A logarithmic axis's labels as 1e−6, since a raised exponent would be smaller than 7 points."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        if not super().__call__(x, pos):
            return ""
        if x == 0 or 1e-3 <= abs(x) < 1e5:
            return self.fix_minus(f"{x:g}")
        mantissa, exponent = f"{x:.2e}".split("e")
        return self.fix_minus(f"{float(mantissa):g}e{int(exponent)}")


class Picture(Figure):
    """A figure that pyplot does not own. It keeps the style for print wherever it is drawn, shown or saved."""

    def draw(self, renderer: Any) -> None:
        with printed():  # ticks are made only now
            super().draw(renderer)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        for axis in (axis for panel in self.axes for axis in (panel.xaxis, panel.yaxis)):
            for formatter in (axis.get_major_formatter(), axis.get_minor_formatter()):
                if type(formatter) is LogFormatterSciNotation:
                    formatter.__class__ = _PlainPowers  # it keeps its base, and its choice of the ticks to label
        with printed():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=130)
        return buffer.getvalue()

    def _ipython_display_(self) -> None:
        show_in_notebook(self._repr_png_(), [self])


def show_in_notebook(png: bytes, figures: Sequence[Figure]) -> None:
    """Show a picture, with the figures' captions below it."""
    from IPython.display import Image, display

    display(Image(png))
    if captions := [figure.get_suptitle() for figure in figures if figure.get_suptitle()]:
        page = "".join(f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</p>' for text in captions)
        display({"text/html": page, "text/plain": "\n".join(captions)}, raw=True)


def captioned(figure: Figure, caption: str) -> Figure:
    """Give the figure a caption, which `get_suptitle` returns and a notebook shows, but which is not drawn."""
    figure.suptitle(caption, visible=False, in_layout=False, parse_math=False)
    return figure


def titled(figure: Figure, title: str | None) -> Figure:
    """Draw a user's own title, if there is one, in place of the caption."""
    if title:
        with printed():
            figure.suptitle(title, visible=True, in_layout=True, parse_math=False, wrap=True, fontweight="bold")
    return figure


def described(figure: Figure, what: str, table: pd.DataFrame, title: str | None) -> Figure:
    """The figure with a user's title, or else with a caption that says what it shows and where the table is from."""
    source = origin(table)
    return titled(captioned(figure, f"{what} ({source})." if source else f"{what}."), title)


def picture(width: float = COLUMN, height: float = 2.1) -> Picture:
    """An empty figure, of a size in inches."""
    return Picture((width, height), layout="constrained")


def facets(
    table: pd.DataFrame,
    by: str,
    *,
    width: float = PAGE,
    height: float = 2.1,
    wrap: int = 4,
    sharex: bool = False,
    sharey: bool = False,
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A figure with a titled panel for each value in the column `by`, and each panel with its rows.

    `height` is that of one row of at most `wrap` panels. Seaborn's `FacetGrid` would hand the figure to pyplot.
    """
    require(table, by)
    groups = table.groupby(by, sort=False, observed=True)
    columns = min(wrap, len(groups))
    rows = math.ceil(len(groups) / columns)
    figure = picture(width, rows * height)
    axes = figure.subplots(rows, columns, sharex=sharex, sharey=sharey, squeeze=False).ravel()
    for unused in axes[len(groups) :]:
        unused.remove()
    for panel, (value, _) in zip(axes, groups, strict=False):
        panel.set_title(textwrap.fill(literal(value), int(16 * width / columns)))
        panel.tick_params(labelbottom=True)
    return figure, [(panel, part) for panel, (_, part) in zip(axes, groups, strict=False)]


def style(scheme: object) -> dict[str, Any]:
    """A scheme's or a method's colour and marker. A user's scheme keeps its own too, in every figure."""
    name = str(scheme)
    if name not in _STYLES:
        first = zlib.crc32(name.encode())  # so that it mostly has the same look in another process
        colours = [_OTHER_COLOURS[(first + step) % len(_OTHER_COLOURS)] for step in range(len(_OTHER_COLOURS))]
        taken = [colour for colour, _ in _STYLES.values()]
        _STYLES[name] = min(colours, key=taken.count), _OTHER_MARKERS[first % len(_OTHER_MARKERS)]
    colour, marker = _STYLES[name]
    return {"color": colour, "marker": marker, "markersize": 3}


def palette(schemes: Iterable[Any]) -> dict[Any, str]:
    """The schemes' colours, for seaborn's `palette`."""
    return {scheme: style(scheme)["color"] for scheme in schemes}


def literal(text: object) -> str:
    """Text that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def require(table: pd.DataFrame, *columns: str) -> None:
    """Refuse a table that lacks one of the columns, or that has no rows."""
    if missing := [name for name in columns if name not in table]:
        raise ValueError(f"this figure needs a table with the columns {', '.join(missing)}")
    if table.empty:
        raise NothingToDraw("the table has no rows, so there is nothing to draw")


def origin(table: pd.DataFrame) -> str:
    """The data, the reference and the hardware that the table names, each once, for a caption."""
    parts = []
    if "source" in table:
        sources = table["source"].dropna().astype(str).str.split(" against ").explode()
        parts.append(", ".join(sources.unique()))
    for column, form in {"inputs": "inputs: {:,}", "reference": "against {}", "hardware": "{}"}.items():
        if column in table:
            parts.append(" / ".join(form.format(value) for value in table[column].dropna().unique()))
    return "; ".join(parts)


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
        palette=palette(names),
        markers={name: style(name)["marker"] for name in names},
        dashes=False,
        legend=False,
        ax=panel,
        **{"markersize": 3, "markeredgecolor": "auto", "markeredgewidth": 0.6} | look,
    )
    panel.set(xlabel="", ylabel="")


def legend(figure: Figure, schemes: Iterable[str], extras: Mapping[str, Mapping[str, Any]] | None = None) -> None:
    """One legend below all panels: the schemes, then the meaning of some kinds of line."""
    entries = {literal(scheme): style(scheme) for scheme in schemes}
    entries |= {name: {"color": "black", **line} for name, line in (extras or {}).items()}
    handles = [Line2D([], [], **line) for line in entries.values()]
    inches = [0.36 + 0.052 * len(name) for name in entries]
    columns = len(entries) if sum(inches) <= figure.get_figwidth() else int(figure.get_figwidth() / max(inches))
    spacing: dict[str, Any] = {"handlelength": 1.6, "handletextpad": 0.4, "columnspacing": 1.0}
    figure.legend(handles, list(entries), loc="outside lower center", ncols=max(1, columns), **spacing)


def save(figure: Figure, path: StrPath) -> None:
    """Write any matplotlib figure atomically, in the format that the file's suffix names. Its folder is made too."""
    dated = {"CreationDate": None} if Path(path).suffix == ".pdf" else None  # the same figure gives the same bytes
    with atomic(path) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=240, metadata=dated)
