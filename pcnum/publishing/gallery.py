"""The figures of a folder of results, and their tables as LaTeX."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from pcnum.circuit.files import StrPath, atomic
from pcnum.experiments.catalog import EXPERIMENTS, named
from pcnum.experiments.experiment import Results
from pcnum.plots.style import NothingToDraw, save, titled

__all__ = ["draw"]

LATEX_HEADER = "% `pcnum figures` writes this table. It needs the package booktabs.\n"
_SHORT_HEADING, _LONG_LABEL = 9, 20  # characters
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\r": " "}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "−": "$-$", "≤": r"$\le$", "≥": r"$\ge$", "≈": r"$\approx$"}
    | {"[": "{[}", "*": "{*}"}  # which would be options of the line break before them
)


def draw(name: str, results: StrPath, *, title: str | None = None) -> Figure | None:
    """Draw one of the studies' figures from a folder of results, at its printed size.

    Args:
        name: The name of a file in `figures/`, without its suffix.
        results: A folder of result tables, such as `data/results`.
        title: A title of your own. Without one the picture has none, and `get_suptitle()` returns its caption.
    Returns:
        The figure, or None if the runs that it shows are not among the results.
    Example:
        >>> from pcnum.publishing import gallery
        >>> gallery.draw("wild", pcnum.notebook.Results().folder).get_figwidth().item()
        6.75
        >>> print(gallery.draw("wild", "."))
        None
    """
    figure = named(name).figure(Results(results))
    return figure and titled(figure, title)


def caption(name: str, results: StrPath) -> str | None:
    """A figure's caption as plain text, or None if its runs are not among the results."""
    try:
        return named(name).caption(Results(results))
    except NothingToDraw:
        return None


def latex(table: pd.DataFrame) -> str:
    """The table as a `tabular`, in which every cell is text. pandas' own escaping leaves <, > and [ as they are."""

    def escape(cell: object) -> str:
        return str(cell).translate(_LATEX)

    def heading(name: object) -> str:
        """In several lines if it is longer than its cells, or the table would be wider than a page."""
        width = max([_SHORT_HEADING, *(len(str(cell)) for cell in table[name])])
        lines = [escape(line) for line in textwrap.wrap(str(name), width, break_long_words=False)]
        stacked = r"\\".join(lines)
        return stacked if len(lines) < 2 else r"\begin{tabular}[b]{@{}l@{}}" + stacked + r"\end{tabular}"

    cells = table.map(escape)
    labels, rest = cells.iloc[:, 0], cells.iloc[:, 1:].copy()
    starts = labels != labels.shift()
    if labels.map(len).max() > _LONG_LABEL and starts.mean() <= 1 / 3:  # it stands once, above the rows that share it
        above = rf"\multicolumn{{{rest.shape[1]}}}{{l}}{{\itshape " + labels + "} \\\\\n"
        rest.iloc[:, 0] = above.where(starts, "") + rest.iloc[:, 0]
        cells = rest
    return LATEX_HEADER + cells.rename(columns=heading).to_latex(index=False, escape=False)


def files(out: StrPath, only: Sequence[str] = ()) -> list[Path]:
    """What `redraw` may write."""
    return [
        Path(out) / f"{name}.{suffix}"
        for name in only or EXPERIMENTS
        for suffix in (("png", "pdf", "tex") if named(name).table else ("png", "pdf"))
    ]


def redraw(results: StrPath, out: StrPath, only: Sequence[str] = ()) -> Iterator[tuple[str, bool]]:
    """Write each figure into `out` as PNG and PDF, and its table as LaTeX. Yield its name, and whether it was drawn."""
    if not Path(results).is_dir():
        raise FileNotFoundError(f"there is no folder of results at {results}")
    for name in only or EXPERIMENTS:
        figure, make_table = draw(name, results), named(name).table
        if figure is not None:
            for suffix in ("png", "pdf"):
                save(figure, Path(out) / f"{name}.{suffix}")
                figure.set_layout_engine("none")  # it is laid out now, and that is most of the time
        if figure is not None and make_table:
            with suppress(NothingToDraw), atomic(Path(out) / f"{name}.tex") as temporary:
                temporary.write_text(latex(make_table(Results(results))), encoding="utf-8")
        yield name, figure is not None
