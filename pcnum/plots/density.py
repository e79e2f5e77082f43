"""Figures of trained densities. The paper's numbers are always hollow or grey, and named as the paper's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.experiments.noflo.paper import CELL, PAIR, SCHEMES, SPARSE_HCLT, paper_tables, summarise
from pcnum.experiments.noflo.run import with_init
from pcnum.plots.style import HOLLOW, PAPER, POINT, FormerTitle, legend, literal, panels, require, style

_EM: dict[str, Any] = {"color": "#000000", "marker": "*", "markersize": 6}
_STARTS: dict[str, dict[str, Any]] = {"normal": POINT, "uniform": POINT | {"alpha": 0.35}}
_RING: dict[str, Any] = HOLLOW | {"markersize": 11}  # large enough to show around our own point
_BPD = "test bits per dimension (lower is better)"


def density_cells(
    density: pd.DataFrame, *, title: str = FormerTitle("Our two schemes agree, where the paper's do not")
) -> Figure:
    """Draw each cell of the paper's Tables 2 to 6 that was run, on the matching tree, beside the paper's numbers.

    Runs from the uniform start are faint.

    Args:
        density: The result table `density`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.density_cells(Results()["density"])
    """
    if isinstance(title, FormerTitle):
        title = "Our likelihoods beside the paper's"
    require(density, "dataset", "tree", "test_bpd")
    ours = summarise(density).merge(paper_tables()[CELL])
    require(ours, "bpd")
    theirs = paper_tables().merge(ours[PAIR].drop_duplicates())
    height = 0.7 + 0.45 * theirs.groupby("dataset").size().max() / 2
    figure, axes = panels(density, title, theirs["dataset"].nunique(), (6, height))
    for panel, (dataset, cells) in zip(axes, theirs.groupby("dataset", sort=False), strict=True):
        names = []
        for y, (_, pair) in enumerate(cells.groupby(["table", "components"], sort=False)):
            runs = ours.merge(pair[CELL])
            heights = {"NoFlo": y - 0.12, "LogSumExp": y + 0.12}
            for cell in pair.to_dict("records"):
                look = style(cell["scheme"]) | _RING
                panel.plot(cell["paper_bpd"], heights[cell["scheme"]], **look)
            for run in runs.to_dict("records"):
                look = style(run["scheme"]) | _STARTS[run["init"]]
                panel.errorbar(run["bpd"], heights[run["scheme"]], xerr=run["sd"], **look)
            name = "{tree} (its “{named_tree}”)\nC = {components}, lr {lr}".format_map(pair.iloc[0])
            for run in runs.query("cut_at > 0").drop_duplicates(["init", "cut_at"]).to_dict("records"):
                name += "\n{init} start: {cut_at} epochs".format_map(run)
            names.append(name)
        panel.set_yticks(range(len(names)), names, size=8)
        panel.set(title=literal(dataset), xlabel=_BPD, ylim=(len(names) - 0.5, -0.5))
        panel.grid(axis="x", alpha=0.25)
    legend(figure, SCHEMES, _start_legend(ours) | {"the paper's": HOLLOW | {"marker": "o"}})
    return figure


def _start_legend(runs: pd.DataFrame) -> dict[str, dict[str, Any]]:
    return {f"ours, {init} start": _STARTS[init] | {"marker": "o"} for init in sorted(set(runs["init"]))}


def _correct_runs(density: pd.DataFrame) -> pd.DataFrame:
    """The mean `bpd` over the two correct schemes at the paper's usual rate, for each data set, tree, C and start."""
    cells = summarise(density).query(f"scheme in {SCHEMES} and lr == 0.05")
    return cells.groupby(["dataset", "tree", "components", "init"], as_index=False).agg(bpd=("bpd", "mean"))


def tree_evidence(
    density: pd.DataFrame, *, title: str = FormerTitle("The paper's trees seem to be mislabelled")
) -> Figure:
    """Draw our bpd on each tree at the smallest C, against bands between the paper's two columns at C = 64.

    Args:
        density: The result table `density`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.tree_evidence(Results()["density"])
    """
    if isinstance(title, FormerTitle):
        title = "Our trees beside the paper's"
    require(density, "dataset", "tree", "test_bpd")
    ours = _correct_runs(density).query("components == components.min()")
    require(ours, "bpd")
    figure, axes = panels(density, title, ours["dataset"].nunique(), (4.5, 3.2))
    theirs = paper_tables().query("components == 64 and lr == 0.05")
    for panel, (dataset, part) in zip(axes, ours.sort_values("bpd").groupby("dataset", sort=False), strict=True):
        for run in part.to_dict("records"):
            panel.plot([run["tree"]], [run["bpd"]], color="black", marker="o", **_STARTS[run["init"]])
            offset = (8, -6) if run["init"] == "normal" else (8, 1)
            panel.annotate(f"{run['bpd']:.3f}", (run["tree"], run["bpd"]), offset, textcoords="offset points", size=9)
        for name, pair in theirs[theirs["dataset"] == dataset].groupby("named_tree")["paper_bpd"]:
            panel.axhspan(pair.min(), pair.max(), color=PAPER, alpha=0.25, linewidth=0)
            panel.text(1.1, pair.mean(), f"the paper's “{name}”", ha="center", va="center", size=9)
        panel.set(title=f"{literal(dataset)}, C = {part['components'].iloc[0]}", xlabel="our tree", xlim=(-0.5, 2.7))
    axes[0].set_ylabel("test bpd")
    legend(figure, [], _start_legend(ours))
    return figure


def curves(
    table: pd.DataFrame, *, title: str = FormerTitle("The paper's recipe overfits within a few epochs")
) -> Figure:
    """Draw the training and validation bpd by epoch, with a ring around the epoch that was kept.

    Args:
        table: Rows of the result table `curves`, with one run for each data set, scheme, recipe and seed.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.curves(Results()["curves"].query("recipe == 'em'"))
    """
    if isinstance(title, FormerTitle):
        title = "Training and validation, epoch by epoch"
    require(table, "dataset", "scheme", "recipe", "seed", "epoch", "train_bpd", "validation_bpd", "kept")
    if table.duplicated(["dataset", "scheme", "recipe", "seed", "epoch"]).any():
        raise ValueError("the table has several runs for one data set, scheme, recipe and seed; select one")
    figure, axes = panels(table, title, table["dataset"].nunique(), (4.5, 3.2))
    for panel, (dataset, part) in zip(axes, table.groupby("dataset", sort=False), strict=True):
        for (recipe, scheme, _), rows in part.groupby(["recipe", "scheme", "seed"]):
            look = _EM if recipe == "em" else style(scheme)
            panel.plot(rows["epoch"], rows["validation_bpd"], linewidth=1, **look)
            panel.plot(rows["epoch"], rows["train_bpd"], ":", linewidth=1, color=look["color"])
            kept = rows[rows["kept"]]
            panel.plot(kept["epoch"], kept["validation_bpd"], "o", ms=11, mfc="none", color=look["color"])
        low, high = part[["train_bpd", "validation_bpd"]].min(axis=None), part["validation_bpd"].max()
        heading, with_adam = literal(dataset), with_init(part).query("recipe != 'em'")
        if len(with_adam):
            heading += f", Adam from a {' or '.join(with_adam['init'].unique())} start"
        panel.set(title=heading, xlabel="epoch", ylim=(low - (high - low) / 10, high + (high - low) / 5))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0].set_ylabel("bits per dimension")
    extras = {"EM with smoothing": _EM} if (table["recipe"] == "em").any() else {}
    extras |= {"validation": {}, "training, during the epoch": {"linestyle": ":"}, "kept": HOLLOW | {"marker": "o"}}
    legend(figure, table.query("recipe != 'em'")["scheme"].unique(), extras)
    return figure


def samples(table: pd.DataFrame, *, title: str = "The first draws from each trained circuit") -> Figure:
    """Draw a row of sampled images for each run.

    Args:
        table: Rows of the result table `samples`.
        title: The figure's title.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.samples(Results()["samples"].head(3))
    """
    require(table, "dataset", "recipe", "components", "pixels", "image")
    images = {}
    for _, rows in table.groupby(["dataset", "recipe", "components", "pixels"], sort=False):
        run = rows.iloc[0]
        height, width = map(int, run["pixels"].split("x"))
        levels = np.frombuffer(bytes.fromhex("".join(rows["image"])), np.uint8)
        images["{dataset}\n{recipe} recipe, C = {components}".format_map(run)] = levels.reshape(-1, height, width)
    return image_rows(images, title, table)


def image_rows(images: Mapping[str, Any], title: str, origin: pd.DataFrame | None = None) -> Figure:
    """Draw a labelled row of pictures for each array of grey levels.

    Args:
        images: For each label, an array [count, height, width] with values from 0 to 255.
        title: The figure's title.
        origin: A table whose `source` and `hardware` are named under the title.
    Returns:
        The figure.
    Example:
        >>> pcnum.plots.image_rows({"black": np.zeros((3, 4, 4))}, "Three images").axes[0].get_xlim() == (0, 3)
        True
    """
    longest = max(map(len, images.values()))
    size = (0.8 * longest + 1.4, 0.8 * len(images) - 0.3)
    figure, (panel,) = panels(pd.DataFrame() if origin is None else origin, title, 1, size)
    for y, row in enumerate(images.values()):
        for x, image in enumerate(row):
            panel.imshow(image, cmap="gray", vmin=0, vmax=255, extent=(x, x + 0.95, y + 0.475, y - 0.475))
    panel.set_yticks(range(len(images)), list(map(literal, images)), size=9)
    panel.set(xticks=[], xlim=(0, longest), ylim=(len(images) - 0.5, -0.5), frame_on=False)
    panel.tick_params(length=0)
    return figure


def recipes(
    density: pd.DataFrame, *, title: str = FormerTitle("A better recipe, with the same correct circuit")
) -> Figure:
    """Draw our `em` runs beside our runs of the paper's recipe at the same C, and beside published numbers.

    Args:
        density: The result table `density`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.recipes(Results()["density"])
    """
    if isinstance(title, FormerTitle):
        title = "Two recipes for the same circuit, beside published numbers"
    require(density, "dataset", "recipe", "test_bpd")
    better, usual = summarise(density, "em"), _correct_runs(density)
    require(better, "bpd")
    figure, axes = panels(density, title, better["dataset"].nunique(), (7, 2.4))
    for panel, (dataset, part) in zip(axes, better.groupby("dataset"), strict=True):
        same = usual.merge(part[["dataset", "tree", "components"]])
        theirs = paper_tables().query("dataset == @dataset and table == 3 and scheme == 'NoFlo' and components != 128")
        points: list[tuple[str, float, dict[str, Any]]] = []
        for run in same.to_dict("records"):
            name = "ours, Adam from a {init} start, C = {components}".format_map(run)
            points.append((name, run["bpd"], _STARTS[run["init"]] | {"color": "black", "marker": "o"}))
        for run in part.to_dict("records"):
            name = "ours, EM and smoothing, C = {components}".format_map(run)
            points.append((name, run["bpd"], _EM | POINT | {"markersize": 11}))
        published = {
            f"the paper's NoFlo, C = {c}": bpd for c, bpd in theirs.set_index("components")["paper_bpd"].items()
        }
        if dataset in SPARSE_HCLT:
            published["sparse HCLT, as published"] = SPARSE_HCLT[str(dataset)]
        points += [(name, bpd, HOLLOW | {"marker": "o", "color": PAPER}) for name, bpd in published.items()]
        for name, bpd, look in sorted(points, key=lambda point: point[1]):
            panel.plot([bpd], [name], **look)
            label = f"{bpd:.2f}" if name in published else f"{bpd:.3f}"
            panel.annotate(label, (bpd, name), (9, -3), textcoords="offset points")
        panel.set(title=literal(dataset), xlabel=_BPD)
        panel.margins(0.25, 0.15)
    return figure
