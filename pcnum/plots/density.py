"""Figures of trained densities. The paper's numbers are always hollow or grey, and named as the paper's."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pcnum.experiments.noflo.paper import PAIR, SCHEMES, SPARSE_HCLT, paper_tables, prefer_normal, summarise
from pcnum.experiments.noflo.run import with_init
from pcnum.plots.style import (
    HOLLOW,
    PAPER,
    POINT,
    FormerTitle,
    legend,
    literal,
    panels,
    require,
    stacked_panels,
    style,
)

_EM: dict[str, Any] = {"color": "#000000", "marker": "*", "markersize": 6}
_STARTS: dict[str, dict[str, Any]] = {"normal": POINT, "uniform": POINT | {"alpha": 0.35}}
_RING: dict[str, Any] = HOLLOW | {"markersize": 11}  # large enough to show around our own point
_BPD = "test bits per dimension (lower is better)"
_NARROWEST = 0.1  # bpd on an axis, or a difference in the last digits would look like the paper's gap
_USUAL = {"pixels": "28x28", "categories": 256, "dtype": "float32", "components": 64, "tree": "neighbor", "lr": 0.05}
_WORDS = {
    "tree": "{}",
    "scheme": "{}",
    "lr": "lr {}",
    "smoothing": "smoothing {}",
    "max_epochs": "{} epochs",
    "init": "{} start",
    "seed": "seed {}",
    "dtype": "{}",
}


def _prefer(runs: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """For each column in turn, the rows with the given value, or with the last row's if none has it."""
    for column, value in values.items():
        runs = runs[runs[column] == (value if (runs[column] == value).any() else runs[column].iloc[-1])]
    return runs


def _by_dataset(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The rows of each data set, with the paper's sets first and in its order."""
    names = dict.fromkeys([*paper_tables()["dataset"], *table["dataset"]])
    return [(name, table[table["dataset"] == name]) for name in names if (table["dataset"] == name).any()]


def _what_differs(run: Mapping[Any, Any], runs: pd.DataFrame, columns: Sequence[str]) -> str:
    """Those of the run's settings in which the runs differ, each after a comma."""
    differing = [column for column in columns if column in runs and runs[column].nunique() > 1]
    return "".join(", " + _WORDS[column].format(run[column]) for column in differing)


def density_cells(
    density: pd.DataFrame, *, title: str = FormerTitle("Our two schemes agree, where the paper's do not")
) -> Figure:
    """Draw the runs of the paper's recipe by tree, C and learning rate, with its numbers where its tables have any.

    A mark is the mean over the seeds, and a bar their deviation. Runs from the uniform start are faint.

    Args:
        density: The result table `density`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.density_cells(Results()["density"])
    """
    require(density, "dataset", "tree", "test_bpd")
    ours = summarise(density)
    require(ours, "bpd")
    theirs = paper_tables().merge(ours[PAIR].drop_duplicates())
    if isinstance(title, FormerTitle):
        title = "Test likelihoods" + (", with the paper's where it has them" if len(theirs) else " of each scheme")
    schemes = [
        name for name in dict.fromkeys([*SCHEMES, *ours["scheme"]]) if name in {*ours["scheme"], *theirs["scheme"]}
    ]
    parts = _by_dataset(ours)
    shown = density[density["recipe"] == "paper"]
    figure, axes = stacked_panels(shown, title, [0.2 + 0.45 * part.groupby(PAIR).ngroups for _, part in parts])
    for panel, (dataset, part) in zip(axes, parts, strict=True):
        names = []
        for y, (_, runs) in enumerate(part.groupby(["tree", "lr", "components"])):
            heights = {name: y + 0.66 * ((place + 0.5) / len(schemes) - 0.5) for place, name in enumerate(schemes)}
            pair = theirs.merge(runs[PAIR].head(1))
            for cell in pair.to_dict("records"):
                panel.plot(cell["paper_bpd"], heights[cell["scheme"]], **style(cell["scheme"]) | _RING)
            for run in runs.to_dict("records"):
                look = style(run["scheme"]) | _STARTS[run["init"]]
                panel.errorbar(run["bpd"], heights[run["scheme"]], xerr=run["sd"], **look)
            name = runs["tree"].iloc[0] + (f" (its “{pair['named_tree'].iloc[0]}”)" if len(pair) else "")
            name += "\nC = {components}, lr {lr}".format_map(runs.iloc[0])
            for run in runs.query("cut_at > 0").drop_duplicates(["init", "cut_at"]).to_dict("records"):
                name += "\n{init} start: stopped at epoch {cut_at}".format_map(run)
            names.append(literal(name))
        panel.set_yticks(range(len(names)), names, size=8)
        panel.set(title=literal(dataset), ylim=(len(names) - 0.5, -0.5))
        low, high = panel.get_xlim()
        padding = max(0, _NARROWEST - (high - low)) / 2
        panel.set_xlim(low - padding, high + padding)
        panel.grid(axis="x", alpha=0.25)
    axes[-1].set_xlabel(_BPD)
    entries = {literal(name if name in SCHEMES else f"trained with {name}"): style(name) | POINT for name in schemes}
    entries |= _start_legend(ours) | ({"the paper's": HOLLOW | {"marker": "o"}} if len(theirs) else {})
    legend(figure, [], entries)
    return figure


def _start_legend(runs: pd.DataFrame) -> dict[str, dict[str, Any]]:
    return {f"ours, {init} start": _STARTS[init] | {"marker": "o"} for init in sorted(set(runs["init"]))}


def _correct_runs(density: pd.DataFrame) -> pd.DataFrame:
    """The mean `bpd` over the two correct schemes for each data set, tree, C and start, at one learning rate."""
    cells = summarise(density).query(f"scheme in {SCHEMES}")
    if len(cells):
        cells = pd.concat(_prefer(part, lr=_USUAL["lr"]) for _, part in _by_dataset(cells))
    return cells.groupby([*PAIR, "init"], as_index=False).agg(bpd=("bpd", "mean"), cut_at=("cut_at", "max"))


def tree_evidence(
    density: pd.DataFrame, *, title: str = FormerTitle("The paper's trees seem to be mislabelled")
) -> Figure:
    """Draw our bpd on each tree at one C, against bands between the paper's two columns if it has that C.

    The C is 64 if that was run. Data sets with one tree are left out if another has several.

    Args:
        density: The result table `density`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.tree_evidence(Results()["density"])
    """
    require(density, "dataset", "tree", "test_bpd")
    ours = _correct_runs(density)
    require(ours, "bpd")
    parts = [(dataset, _prefer(part, components=_USUAL["components"])) for dataset, part in _by_dataset(ours)]
    parts = [(dataset, part) for dataset, part in parts if part["tree"].nunique() > 1] or parts
    ours = pd.concat(part for _, part in parts)
    theirs = paper_tables().merge(ours[["dataset", "components", "lr"]].drop_duplicates())
    if isinstance(title, FormerTitle):
        title = "Our trees beside the paper's" if len(theirs) else "The test likelihood on each tree"
    figure, axes = panels(density.merge(ours[PAIR].drop_duplicates()), title, len(parts), (4.5, 3.2))
    for panel, (dataset, part) in zip(axes, parts, strict=True):
        for run in part.sort_values("bpd").to_dict("records"):
            point = (literal(run["tree"]), run["bpd"])
            panel.plot([point[0]], [point[1]], color="black", marker="o", **_STARTS[run["init"]])
            offset = (8, -6) if run["init"] == "normal" else (8, 1)
            panel.annotate(f"{run['bpd']:.3f}", point, offset, textcoords="offset points", size=9)
        for name, pair in theirs[theirs["dataset"] == dataset].groupby("named_tree")["paper_bpd"]:
            panel.axhspan(pair.min(), pair.max(), color=PAPER, alpha=0.25, linewidth=0)
            panel.text(1.1, pair.mean(), f"the paper's “{name}”", ha="center", va="center", size=9)
        heading = f"{literal(dataset)}, C = {part['components'].iloc[0]}"
        panel.set(title=heading, xlabel="our tree", xlim=(-0.5, max(3, part["tree"].nunique()) - 0.3))
    axes[0].set_ylabel("test bpd")
    legend(figure, [], _start_legend(ours))
    return figure


def usual_curves(table: pd.DataFrame) -> Figure:
    """`curves` of one run for each data set, recipe and scheme, with the paper's usual settings if those were run."""
    require(table, "dataset", "recipe", "max_epochs", *_USUAL)
    chosen = []
    for _, runs in with_init(table).groupby(["dataset", "recipe"], sort=False):
        runs = _prefer(runs, **_USUAL, init="normal", smoothing=0, seed=0)
        chosen.append(_prefer(runs, max_epochs=runs["max_epochs"].max()))
    return curves(pd.concat(chosen))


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
    parts = _by_dataset(with_init(table))
    figure, axes = panels(table, title, len(parts), (4.5, 3.2))
    our_recipes = sorted(set(table["recipe"]) - {"paper"})
    looks = {recipe: _EM | {"marker": marker} for recipe, marker in zip(our_recipes, cycle("*Ps1+"))}
    for panel, (dataset, part) in zip(axes, parts, strict=True):
        for (recipe, scheme, _), rows in part.groupby(["recipe", "scheme", "seed"]):
            look = looks.get(recipe) or style(scheme)
            panel.plot(rows["epoch"], rows["validation_bpd"], linewidth=1, **look)
            panel.plot(rows["epoch"], rows["train_bpd"], ":", linewidth=1, color=look["color"])
            kept = rows[rows["kept"]]
            panel.plot(kept["epoch"], kept["validation_bpd"], "o", ms=11, mfc="none", color=look["color"])
        low, high = part[["train_bpd", "validation_bpd"]].min(axis=None), part["validation_bpd"].max()
        heading, with_adam = literal(dataset), part.query("recipe == 'paper'")
        if len(with_adam):
            heading += f"\nAdam from a {' or '.join(with_adam['init'].unique())} start{_sizes(with_adam)}"
        if high > low:  # the first epoch's training loss may run off the top
            panel.set_ylim(low - (high - low) / 10, high + (high - low) / 5)
        panel.set(title=heading, xlabel="epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[0].set_ylabel("bits per dimension")
    extras = {literal(f"our recipe {name}{_sizes(table[table['recipe'] == name])}"): looks[name] for name in looks}
    extras |= {"validation": {}, "training, during the epoch": {"linestyle": ":"}, "kept": HOLLOW | {"marker": "o"}}
    legend(figure, table.query("recipe == 'paper'")["scheme"].unique(), extras)
    return figure


def _sizes(runs: pd.DataFrame) -> str:
    return f", C = {' or '.join(map(str, runs['components'].unique()))}" if "components" in runs else ""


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
    for _, runs in with_init(table).groupby(["dataset", "recipe", "components", "pixels"], sort=False):
        for _, rows in runs.groupby([column for column in _WORDS if column in runs], sort=False):
            run = rows.iloc[0].to_dict()
            height, width = map(int, run["pixels"].split("x"))
            levels = np.frombuffer(bytes.fromhex("".join(rows["image"])), np.uint8)
            name = "{dataset}\n{recipe} recipe, C = {components}".format_map(run) + _what_differs(run, runs, [*_WORDS])
            images[name] = levels.reshape(-1, height, width)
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
    """Draw the runs of our own recipes beside our runs of the paper's, and beside published numbers.

    Of the paper's recipe, runs from the uniform start are drawn only where none started normal.

    Args:
        density: The result table `density`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.recipes(Results()["density"])
    """
    require(density, "dataset", "recipe", "test_bpd")
    own = density.query("recipe != 'paper' and pixels == '28x28' and categories == 256")
    require(own)
    adam = prefer_normal(_correct_runs(density), PAIR)
    points = {name: _recipe_points(name, runs, adam[adam["dataset"] == name]) for name, runs in _by_dataset(own)}
    if isinstance(title, FormerTitle):
        published = paper_tables()["dataset"].isin(points).any()
        title = "Our recipes beside the paper's" + (", and published numbers" if published else "")
    shown = density[density["dataset"].isin(points)]
    figure, axes = stacked_panels(shown, title, [0.2 + 0.25 * len(marks) for marks in points.values()])
    for panel, (dataset, marks) in zip(axes, points.items(), strict=True):
        marks.sort(key=lambda mark: mark[1])
        for y, (_, bpd, look) in enumerate(marks):
            panel.plot([bpd], [y], **look)
            label = f"{bpd:.2f}" if look["color"] == PAPER else f"{bpd:.3f}"
            panel.annotate(label, (bpd, y), (9, -3), textcoords="offset points")
        panel.set_yticks(range(len(marks)), [literal(name) for name, _, _ in marks], size=9)
        panel.set(title=literal(dataset), ylim=(-0.7, len(marks) - 0.3))
        panel.margins(x=0.2)
    axes[-1].set_xlabel(_BPD)
    return figure


def _recipe_points(dataset: str, own: pd.DataFrame, adam: pd.DataFrame) -> list[tuple[str, float, dict[str, Any]]]:
    """A label, a bpd and a look for each of our recipes' runs, those of Adam, and the published numbers."""
    points = []
    adam = adam[adam["tree"].isin([_USUAL["tree"], *own["tree"]])]
    trees = pd.concat([own[["tree"]], adam[["tree"]]])
    for run in adam.to_dict("records"):
        name = "ours, Adam from a {init} start, C = {components}".format_map(run) + _what_differs(run, trees, ["tree"])
        name += f", stopped at epoch {run['cut_at']}" if run["cut_at"] else ""
        points.append((name, run["bpd"], _STARTS[run["init"]] | {"color": "black", "marker": "o"}))
    for (recipe, components), runs in own.groupby(["recipe", "components"]):
        for run in runs.to_dict("records"):
            name = f"ours, recipe {recipe}, C = {components}" + _what_differs(run, trees, ["tree"])
            name += _what_differs(run, runs, [column for column in _WORDS if column != "tree"])
            points.append((name, run["test_bpd"], _EM | POINT | {"markersize": 11}))
    theirs = paper_tables().query("dataset == @dataset and table == 3 and scheme == 'NoFlo'")
    published = {f"the paper's NoFlo, C = {c}": bpd for c, bpd in theirs.set_index("components")["paper_bpd"].items()}
    if dataset in SPARSE_HCLT:
        published["sparse HCLT, as published"] = SPARSE_HCLT[dataset]
    return points + [(name, bpd, HOLLOW | {"marker": "o", "color": PAPER}) for name, bpd in published.items()]
