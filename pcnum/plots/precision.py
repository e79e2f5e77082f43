"""Figures of rounding and underflow."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.arithmetic.precision import as_format, dtype_name
from pcnum.plots.style import COLUMN, PAGE, PAPER, described, facets, legend, literal, picture, printed, require, style

_WORST: dict[str, Any] = {"label": "largest finite"}
_MEDIAN: dict[str, Any] = {"label": "median", "linestyle": ":", "linewidth": 0.9, "marker": ""}
_BOUND: dict[str, Any] = {"label": "finite bound", "linestyle": "--", "linewidth": 0.6, "marker": ""}
_LOST: dict[str, Any] = {"linestyle": "", "marker": "x", "markersize": 3.5, "markeredgewidth": 0.8}
_CURVES = {
    "max_error": {"max_finite_error": _WORST, "median_error": _MEDIAN, "bound": _BOUND},
    "max_local_error": {"max_finite_local_error": _WORST, "median_local_error": _MEDIAN},
}
_LABELS = {
    "max_error": "error (nats)",
    "max_local_error": "local error (nats)",
    "gradient_error": "relative error of the gradient",
}
_CAPTIONS = {
    "max_error": "The error in each layer, beside its a priori bound",
    "max_local_error": "The error that each layer adds",
}


@printed()
def error_by_layer(
    table: pd.DataFrame, *, local: bool = False, column: str | None = None, title: str | None = None
) -> Figure:
    """Draw the largest and the median error in each layer beside the bound, with a panel for each dtype.

    A cross marks a layer in which a value was lost or is NaN. A graph's layers are drawn by depth, each at its worst.

    Args:
        table: What `pcnum.probe` returns, for one circuit.
        local: Draw the error that each layer adds, in place of the accumulated error.
        column: Another column to draw, such as "gradient_error".
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.Circuit.random(pcnum.image_tree(2, 2), 2, 2)
        >>> table = pcnum.probe(circuit, [[0, 1, 1, 0]], [pcnum.Linear()], [torch.float16])
        >>> pcnum.plots.error_by_layer(table).axes[0].get_title()
        'float16'
    """
    if local and column:
        raise ValueError("local=True stands for the column max_local_error, so give only one of the two")
    column = column or ("max_local_error" if local else "max_error")
    curves = _CURVES.get(column, {column: {}})
    curves = {name: line for name, line in curves.items() if name in table or line is not _MEDIAN}
    require(table, "scheme", "dtype", "layer", column, *curves)
    _require_one_run(table, "layer", numbers=column)
    x, rows = "layer", table
    if "depth" in table and table["depth"].lt(table["layer"]).any():
        errors = list({column, *curves})
        x, rows = "depth", table.groupby(["scheme", "dtype", "depth"], sort=False, as_index=False)[errors].max()
    figure = _errors(rows, x, column, curves, f"{x} (0 = leaves)")
    return described(figure, _CAPTIONS.get(column, f"The {column} in each layer"), table, title)


@printed()
def error_growth(table: pd.DataFrame, by: str, *, title: str | None = None) -> Figure:
    """Draw the largest error of log p against a size, such as the depth.

    Args:
        table: What `experiments.error_by_depth` or `experiments.error_by_components` returns.
        by: The column that holds the size.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> table = pcnum.notebook.Results()["precision"].query("dtype == 'float32' and dataset == 'mnist'")
        >>> figure = pcnum.plots.error_growth(table, "layer")
    """
    require(table, "scheme", "dtype", by, "max_error", "max_finite_error", "bound")
    _require_one_run(table, by)
    figure = _errors(table, by, "max_error", {"max_finite_error": _WORST, "bound": _BOUND}, by)
    sizes = table[by].unique()
    for panel in figure.axes:
        if sizes.max() > 10 * sizes.min() > 0:
            panel.set_xscale("log", base=2)
        panel.set_xticks(sizes, list(map(str, sizes)))
    return described(figure, f"The error of log p against {by}", table, title)


def _errors(table: pd.DataFrame, x: str, column: str, curves: dict[str, Any], label: str) -> Figure:
    """The `curves`, which are columns with their looks, and a cross wherever `column` is infinite."""
    figure, panels = facets(table, "dtype", width=COLUMN if table["dtype"].nunique() == 1 else PAGE, height=2.6)
    schemes = table["scheme"].unique().tolist()
    for panel, part in panels:
        panel.set(xlabel=literal(label), yscale="log")
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        # Where nothing is rounded, a bound can be so far below every error that it would flatten the panel.
        least = _drawable(part[next(iter(curves))]).min()
        for scheme, rows in part.sort_values(x).groupby("scheme", sort=False):
            look, lost = style(scheme), rows[x][rows[column] == math.inf]
            for name, line in curves.items():
                sizes = _drawable(rows[name].abs())
                panel.plot(rows[x], sizes.mask(sizes < least) if name == "bound" else sizes, **look | line)
            height = np.full(len(lost), 0.98 - 0.035 * schemes.index(scheme))
            panel.plot(lost, height, transform=panel.get_xaxis_transform(), **look | _LOST)
        if (part[column] == math.inf).any():  # room for the crosses
            low, high = np.log10(panel.get_ylim())
            panel.set_ylim(top=10 ** min(300, high + (high - low) * 0.045 * (len(schemes) + 1)))
        panel.grid(alpha=0.25)
    figure.axes[0].set_ylabel(_LABELS.get(column, literal(f"size of {column}")))
    extras = {line["label"]: line for line in curves.values() if line}
    legend(figure, schemes, extras | ({"lost or NaN": _LOST} if (table[column] == math.inf).any() else {}))
    return figure


def _require_one_run(table: pd.DataFrame, *axes: str, numbers: str | None = None) -> None:
    for axis in (*axes, numbers or axes[0]):
        if not pd.api.types.is_numeric_dtype(table[axis]):
            raise ValueError(f"an axis needs numbers, which {axis} does not hold")
    if table.duplicated(["scheme", "dtype", *axes]).any():
        raise ValueError(f"the table has several rows for one scheme, dtype and {' and '.join(axes)}; select one run")


def _drawable(errors: pd.Series) -> pd.Series:
    return errors.where((errors > 0) & (errors < math.inf))


@printed()
def error_map(table: pd.DataFrame, dtype: torch.dtype | str = torch.float32, *, title: str | None = None) -> Figure:
    """Draw where in the image the error of log p arises, with a picture for each scheme on its own scale.

    Args:
        table: The table `variables` of what `pcnum.examine` returns.
        dtype: The dtype whose rows are drawn.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.Circuit.random(pcnum.image_tree(2, 2), 2, 2)
        >>> found = pcnum.examine(circuit, [[0, 1, 1, 0]], [pcnum.Linear()], [torch.float16])
        >>> figure = pcnum.plots.error_map(found.variables, torch.float16)
    """
    require(table, "scheme", "dtype", "row", "column", "contribution", "root_failed")
    _require_one_run(table, "row", "column")
    name = dtype_name(as_format(dtype))
    table = table[table["dtype"] == name]
    if table.empty:
        raise ValueError(f"the table has no rows for {name}")
    width = COLUMN if table["scheme"].nunique() <= 2 else PAGE
    figure, panels = facets(table, "scheme", width=width, height=2.0, wrap=5)
    for panel, rows in panels:
        image = rows.pivot(index="row", columns="column", values="contribution")
        drawn = panel.imshow(image, cmap="magma", vmin=0, aspect="equal" if len(image) > 1 else "auto")
        note = "\n(log p itself is lost)" if rows["root_failed"].any() else ""
        panel.set_title(panel.get_title() + note, color=style(rows["scheme"].iloc[0])["color"])
        panel.set_axis_off()
        figure.colorbar(
            drawn, ax=panel, location="bottom", shrink=0.8, label="nats a pixel", format="%.2g", ticks=MaxNLocator(2)
        )
    return described(figure, f"Where in the image the error arises, in {name}", table, title)


@printed()
def magnitudes(table: pd.DataFrame, *, title: str | None = None) -> Figure:
    """Draw the range of the true log-probabilities in each layer, beside each dtype's smallest number.

    Args:
        table: What `experiments.magnitudes` returns.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> circuit = pcnum.Circuit.random(pcnum.image_tree(2, 2), 2, 2)
        >>> figure = pcnum.plots.magnitudes(pcnum.experiments.magnitudes(circuit, [[0, 1, 1, 0]]))
    """
    require(table, "layer", "smallest", "largest")
    figure = picture(COLUMN, 2.7)
    panel = figure.subplots()
    panel.fill_between(table["layer"], table["smallest"], table["largest"], color="black", alpha=0.12, linewidth=0)
    panel.plot(table["layer"], table["largest"], "k.-", label="largest in the layer")
    panel.plot(table["layer"], table["smallest"], "k.:", label="smallest")
    for dtype in (torch.float16, torch.float32, torch.float64):
        floor = math.log(torch.finfo(dtype).tiny * torch.finfo(dtype).eps)
        line = panel.axhline(floor, color=PAPER, linewidth=0.6)
        panel.annotate(dtype_name(dtype), (0, floor), (3, -8), ("axes fraction", "data"), "offset points", color=PAPER)
    line.set_label("a dtype's smallest number")
    panel.set_yscale("symlog", linthresh=1)
    panel.set(xlabel="layer (0 = leaves)", ylabel="true log p (nats)", ylim=(None, 0))
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=2)
    return described(figure, "True probabilities beside each format's smallest number", table, title)
