"""Every figure that is drawn from a folder of results."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from pcnum import plots
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.structures import IMAGE_TREES, image_tree, table_tree
from pcnum.experiments.noflo.cost import fit_cost_model
from pcnum.experiments.sweep import read_table
from pcnum.experiments.tdi.tables import first_seed
from pcnum.io.files import StrPath
from pcnum.plots import bits, detection, graphs, moments, outliers
from pcnum.plots.density import usual_curves
from pcnum.plots.style import NothingToDraw, literal


def _small_circuit() -> Figure:
    return plots.circuit_units(Circuit.random(table_tree(4), 3, 2))


def _trees() -> Figure:
    trees = {kind: image_tree(1, 8, kind) for kind in IMAGE_TREES} | {"neighbor, odd": image_tree(1, 7)}
    return plots.partition_trees({name: Circuit.random(tree, 1, 2) for name, tree in trees.items()})


def _last_device(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["device"] == table["device"].iloc[-1]]


STRUCTURES: dict[str, Callable[[], Figure]] = {
    "figure-1-circuit": _small_circuit,
    "figure-2-trees": _trees,
}
FIGURES: dict[str, tuple[str, Callable[[pd.DataFrame], Figure]]] = {
    "error-by-layer": ("precision", plots.error_by_layer),
    "local-error-by-layer": ("precision", partial(plots.error_by_layer, local=True)),
    "cost-model": ("cost", lambda table: plots.cost_model(fit_cost_model(_last_device(table))[0])),
    "figure-3-time-and-memory": ("timing", lambda table: plots.time_and_memory(_last_device(table))),
    "two-columns": ("density", plots.two_columns),
    "density": ("density", plots.density_cells),
    "mislabelled-trees": ("density", plots.tree_evidence),
    "recipes": ("density", plots.recipes),
    "curves": ("curves", usual_curves),
    "samples": ("samples", plots.samples),
    "figure-4-float32": ("ablation", plots.ablation),
    "figure-4-float64": ("ablation", partial(plots.ablation, dtype="float64")),
    "gap": ("slips", plots.gap),
    "slips": ("slips", plots.slips),
    "mass": ("mass", plots.mass),
    "tdi-convergence": ("convergence", moments.convergence),
    "tdi-bounds": ("bounds", moments.bounds),
    "tdi-rounding": ("moment-errors", moments.rounding),
    "tdi-passes": ("passes", moments.passes),
    "tdi-speed": ("dropout-speed", lambda table: moments.speed(_last_device(table))),
    "tdi-training": ("classifier-curves", lambda table: detection.training(first_seed(table))),
    "tdi-figure-1": ("flagged", lambda table: detection.flagged(first_seed(table))),
    "tdi-figure-3": ("flagged", lambda table: detection.differences(first_seed(table))),
    "tdi-figure-4": ("rotation", lambda table: detection.rotation(first_seed(table))),
    "tdi-entropies": ("entropies", outliers.entropies),
    "tdi-thresholds": ("entropies", outliers.thresholds),
    "tdi-distance": ("outliers", outliers.distance),
    "tdi-standardising": ("outliers", outliers.standardising),
    "tdi-rates": ("outliers", outliers.rates),
    "tdi-density": ("density-scores", outliers.density),
    "tdi-rotation": ("shift", outliers.rotation),
    "tdi-corruptions": ("shift", outliers.corruptions),
    "wild": ("wild", graphs.wild),
    "fronts": ("fronts", bits.fronts),
}
"""For each figure, its table and what draws it."""


def draw(name: str, results: StrPath, *, title: str | None = None) -> Figure | None:
    """Draw one of the figures of the two papers' studies from a folder of results.

    Args:
        name: The name of a file in `figures/`, without its suffix.
        results: A folder of result tables, such as `data/results`.
        title: A title of your own. The default names what is drawn, or is computed from it.
    Returns:
        The figure, or None if the runs that it shows are not among the results.
    Example:
        >>> from pcnum.publishing import gallery
        >>> gallery.draw("figure-2-trees", ".").get_suptitle().strip()
        'Which variables each tree merges'
        >>> print(gallery.draw("gap", "."))
        None
    """
    if name not in STRUCTURES and name not in FIGURES:
        raise ValueError(f"there is no figure {name!r}; choose from {', '.join([*STRUCTURES, *FIGURES])}")
    if name in STRUCTURES:
        figure = STRUCTURES[name]()
    else:
        table_name, function = FIGURES[name]
        table = read_table(results, table_name)
        if table.empty:
            return None
        try:
            figure = function(table)
        except NothingToDraw:
            return None
    if title is not None:
        old = figure.get_suptitle()  # its empty lines at the end make room for the caption
        figure.suptitle(old.replace(old.rstrip("\n"), literal(title)), fontweight="bold")
    return figure


def redraw(results: StrPath, out: StrPath) -> Iterator[tuple[str, bool]]:
    """Write each figure into `out` as PNG and PDF, and yield its name and whether there was anything to draw."""
    if not Path(results).is_dir():
        raise FileNotFoundError(f"there is no folder of results at {results}")
    for name in (*STRUCTURES, *FIGURES):
        figure = draw(name, results)
        if figure is not None:
            for suffix in ("png", "pdf"):
                plots.save(figure, Path(out) / f"{name}.{suffix}")
                figure.set_layout_engine("none")  # it is laid out now, and that is most of the time
        yield name, figure is not None
