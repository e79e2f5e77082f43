"""Figures of the gap between NoFlo and LogSumExp, and of the slips that might explain it."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from pcnum.experiments.claim import NOT_RUN, span
from pcnum.experiments.noflo.paper import PAIR, ROUNDING, SETS, paper_gaps, prefer_normal, slip_table
from pcnum.experiments.noflo.run import with_init
from pcnum.experiments.noflo.slips import SLIPS, SUSPECT
from pcnum.plots.style import PAPER, POINT, FormerTitle, legend, lines, literal, panels, require, style

_MARKERS = ["o", "s", "D", "^", "v", "<", ">", "p", "h", "P", "X"]


def two_columns(density: pd.DataFrame, *, title: str | None = None) -> Figure:
    """Draw the paper's two columns beside our correct circuit and our slip, for its Tables 2 and 3 at C = 64.

    Only runs from the normal start count, and a panel without one says so. A band is as wide as the paper's rounding.

    Args:
        density: The result table `density`.
        title: A title of your own.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.two_columns(Results()["density"])
    """
    require(density, "dataset", "tree", "test_bpd")
    cells = slip_table(density).query(f"table <= 3 and components == 64 and dataset in {list(SETS)}")
    require(cells.dropna(subset="correct"))
    heading = title or "The paper's two columns beside our correct circuit and our slip"
    shown = with_init(density).query("init == 'normal'").merge(cells[PAIR])
    figure, axes = panels(shown.drop(columns="hardware", errors="ignore"), heading, len(cells), (2.6, 3.1))
    looks = {"correct": style("LogSumExp"), "slip": style(SUSPECT.name)}
    values = cells[["LogSumExp", "NoFlo", *looks]]
    values = values.where(np.isfinite(values))
    lows, highs = values.min(axis=1), values.max(axis=1)
    reach = (highs - lows).max() / 2 + 0.015  # the same in every panel, so that the gaps can be compared
    for panel, cell, middle in zip(axes, cells.to_dict("records"), (lows + highs) / 2, strict=True):
        for scheme, x, side in (("LogSumExp", 1.65, "right"), ("NoFlo", -0.45, "left")):
            panel.axhspan(cell[scheme] - ROUNDING, cell[scheme] + ROUNDING, color=PAPER, alpha=0.25, linewidth=0)
            panel.text(x, cell[scheme], f"its {scheme}", ha=side, va="center", size=9)
        if np.isnan(cell["correct"]):
            panel.text(0.6, middle, NOT_RUN, ha="center", va="center")
        for x, (column, look) in enumerate(looks.items()):
            panel.plot(x, cell[column], **look | POINT)
            label = f"{cell[column]:.3f}"
            panel.annotate(label, (x, cell[column]), (8, -3), textcoords="offset points", color=look["color"])
        panel.set_xticks([0, 1], ["correct", "with the slip"])
        panel.set_title(f"{SETS[cell['dataset']]}\nits Table {cell['table']}, our {cell['tree']}", size=10)
        panel.set(xlim=(-0.5, 1.7), ylim=(middle - reach, middle + reach))
        panel.yaxis.set_major_locator(MultipleLocator(0.02))
    axes[0].set_ylabel("test bits per dimension (lower is better)")
    entries = {
        "the paper's number, as rounded": {"color": PAPER, "alpha": 0.25, "linewidth": 10},
        "our circuit: C = 64, normal start": looks["correct"] | POINT,
        "the same weights, with a ⊙ (b + c)": looks["slip"] | POINT,
    }
    legend(figure, [], entries)
    return figure


def gap(
    slips: pd.DataFrame,
    *,
    title: str = FormerTitle("A correct NoFlo gains nothing; one slip gains about the paper's gap"),
) -> Figure:
    """Draw the paper's gap between NoFlo and LogSumExp beside ours, and beside that of `SumInThreeWay`, in float32.

    Where a cell of the paper has several runs, a bar is their mean, and the default title gives the range of all the
    runs. Runs from the uniform start are drawn only in a cell that has none from the normal start.

    Args:
        slips: The result table `slips`.
        title: A title of your own. The default is replaced by one that is computed from the table.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.gap(Results()["slips"])
    """
    require(slips, *PAIR, "pixels", "evaluated_with", "evaluated_in", "gain_bpd")
    ours = slips.query("evaluated_in == 'float32' and pixels == '28x28'").merge(paper_gaps()[PAIR])
    require(ours)
    ours = prefer_normal(ours, PAIR)
    rows = paper_gaps()[[*PAIR, "named_tree", "gap"]].merge(ours[[*PAIR, "init"]].drop_duplicates())
    rows = rows.sort_values(["tree", "dataset"], ascending=False)
    gains = {name: ours[ours["evaluated_with"] == name] for name in ("NoFlo", SUSPECT.name)}
    for name, runs in gains.items():
        means = runs.groupby(PAIR)["gain_bpd"].agg(lambda values: values.mean(skipna=False))
        rows = rows.join(means.rename(name), on=PAIR)
    if isinstance(title, FormerTitle):
        correct, slip = (span(runs["gain_bpd"], "z.3f") for runs in gains.values())
        title = f"Our NoFlo gains {correct} bpd, and with one slip {slip}"
    figure, (panel,) = panels(slips, title, 1, (max(8.5, 1.8 * len(rows)), 3.2))
    bars = {
        "the paper's NoFlo": ("gap", PAPER),
        "our NoFlo": ("NoFlo", style("NoFlo")["color"]),
        "our NoFlo with a ⊙ (b + c) in three-way merges": (SUSPECT.name, style(SUSPECT.name)["color"]),
    }
    for number, (name, (column, colour)) in enumerate(bars.items()):
        places = np.arange(len(rows)) + 0.27 * (number - 1)
        heights = rows[column].where(np.isfinite(rows[column]), 0)  # an infinity or a NaN shows in the label alone
        panel.bar(places, heights, 0.25, color=colour, label=name)
        for x, y, value in zip(places, heights.clip(lower=0), rows[column], strict=True):
            label = "no value" if np.isnan(value) else format(value, ".0e" if abs(value) < 0.001 else ".2g")
            panel.annotate(label, (x, y), (0, 3), textcoords="offset points", ha="center", size=9, color=colour)
    form = "{dataset}, C = {components}\n{tree} (its “{named_tree}”)\n{init} start"
    panel.set_xticks(range(len(rows)), [form.format_map(row) for row in rows.to_dict("records")], size=9)
    averaged = ours.duplicated([*PAIR, "evaluated_with"]).any()
    panel.set_ylabel("mean bpd gained over LogSumExp" if averaged else "bpd gained over LogSumExp")
    panel.margins(y=0.1)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def ablation(table: pd.DataFrame, dtype: str = "float32", *, title: str | None = None) -> Figure:
    """Draw the paper's Figure 4: a panel for each scheme that trained, and a mark for each that evaluates.

    Args:
        table: The result table `ablation`.
        dtype: The dtype of both training and evaluation.
        title: The figure's title.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.ablation(Results()["ablation"], "float64")
    """
    require(table, "dtype", "scheme", "components", "evaluated_with", "evaluated_in", "test_bpd")
    table = table.query("dtype == @dtype and evaluated_in == @dtype and evaluated_with != 'Linear'")
    require(table)
    heading = title or f"The same weights, evaluated with each scheme in {dtype}"
    figure, axes = panels(table, heading, table["scheme"].nunique(), (3.6, 3.2), share="y")
    sizes = table[["components", "max_epochs"]].drop_duplicates().sort_values("components")
    schemes = table["evaluated_with"].unique().tolist()
    table = table.merge(sizes.assign(place=range(len(sizes))))
    table["place"] += 0.2 * (table["evaluated_with"].map(schemes.index) - 1)
    for panel, (trained, part) in zip(axes, table.groupby("scheme", sort=False), strict=True):
        lines(panel, part, "place", "test_bpd", "evaluated_with", **POINT)
        panel.set_xticks(range(len(sizes)), [f"{c}\n(≤ {epochs})" for c, epochs in sizes.to_numpy()])
        for place in set(range(len(sizes))) - set(part["place"].round()):
            panel.text(place, 0.05, NOT_RUN, transform=panel.get_xaxis_transform(), ha="center", size=9)
        panel.set(title=f"trained with {literal(trained)}", xlabel="C (epochs)", xlim=(-0.6, len(sizes) - 0.4))
        panel.grid(axis="y", alpha=0.25)
    axes[0].set_ylabel("test bits per dimension")
    legend(figure, [], {f"evaluated with {literal(name)}": style(name) | POINT for name in schemes})
    return figure


def slips(
    table: pd.DataFrame, *, title: str = FormerTitle("What each slip gains, on correctly trained weights")
) -> Figure:
    """Draw each slip's gain on each circuit, in float64, against the range of the paper's gaps.

    Args:
        table: The result table `slips`.
        title: A title of your own. The default is replaced by one that names what is drawn.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.slips(Results()["slips"])
    """
    if isinstance(title, FormerTitle):
        title = "What each slip gains over LogSumExp on the same weights"
    require(table, "dataset", "tree", "pixels", "components", "evaluated_with", "evaluated_in", "gain_bpd")
    circuit = ["dataset", "tree", "pixels", "components"]
    table = prefer_normal(table.query("evaluated_in == 'float64'"), circuit)
    require(table)
    figure, (panel,) = panels(table, title, 1, (9.5, 4.4))
    names, gaps = table["evaluated_with"].unique().tolist(), paper_gaps()["gap"]
    panel.axvspan(gaps.min(), gaps.max(), color=PAPER, alpha=0.25, linewidth=0, label="the paper's gaps, Tables 2 to 6")
    runs = table.groupby(circuit)
    for number, (_, rows) in enumerate(runs):
        y = rows["evaluated_with"].map(names.index) + 0.7 * ((number + 0.5) / len(runs) - 0.5)
        face = "black" if rows["dataset"].iloc[0] == "mnist" else "none"
        label = literal("{dataset}, {tree}, {pixels}, C = {components}, {init}".format_map(rows.iloc[0]))
        marker = _MARKERS[number % len(_MARKERS)]
        panel.plot(rows["gain_bpd"], y, marker, ms=5, mfc=face, color="black", label=label)
    panel.set_xscale("symlog", linthresh=0.001, linscale=0.5)
    panel.set_yticks(range(len(names)), ["NoFlo (no slip)" if name == "NoFlo" else literal(name) for name in names])
    panel.set_yticks(np.arange(len(names)) - 0.5, minor=True)
    panel.set(xlabel="bpd gained over LogSumExp (linear within ±0.001)", ylim=(len(names) - 0.5, -0.5))
    panel.grid(axis="y", which="minor", alpha=0.4)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def mass(
    table: pd.DataFrame, *, title: str = FormerTitle("Correct schemes sum to 1; a three-way merge exposes the slip")
) -> Figure:
    """Draw the float64 sum over all states in each scheme and slip, for the circuits that `NoFlo` trained.

    Args:
        table: The result table `mass`.
        title: A title of your own. The default is replaced by one that is computed from the table.
    Returns:
        The figure.
    Example:
        >>> from pcnum.publishing.notebook import Results
        >>> figure = pcnum.plots.mass(Results()["mass"])
    """
    require(table, "scheme", "pixels", "evaluated_with", "evaluated_in", "total_mass")
    table = table.query("scheme == 'NoFlo' and evaluated_in == 'float64'")
    require(table)
    if isinstance(title, FormerTitle):
        noflo, slip = (table["total_mass"][table["evaluated_with"] == name] for name in ("NoFlo", SUSPECT.name))
        title = f"Total probability: {span(noflo, '.7g')} with NoFlo, {span(slip, ',.4g')} with {SUSPECT.name}"
    figure, axes = panels(table, title, table["pixels"].nunique(), (5, 3))
    drawable = [1, *table.query("0 < total_mass < inf")["total_mass"]]
    limits = (min(drawable) / 3, max(drawable) * 100)
    others = [slip.name for slip in SLIPS if slip != SUSPECT]
    for panel, (pixels, rows) in zip(axes, table.groupby("pixels"), strict=True):
        panel.axvline(1, color=PAPER, linewidth=1)
        for name, total in zip(rows["evaluated_with"], rows["total_mass"], strict=True):
            look = {"color": "black", "marker": "."} if name in others else style(name)
            panel.plot([total], [literal(name)], **look | POINT)
            at = total if total in drawable else 1  # 0, an infinity or a NaN shows in the label alone
            panel.annotate(f"{total:.7g}", (at, literal(name)), (8, -3), textcoords="offset points", size=9)
        panel.set(title=f"{literal(pixels)} binary patches", xscale="log", xlim=limits, ylim=(len(rows) - 0.5, -0.5))
        panel.set_xlabel(f"sum of p over all {rows['states'].iloc[0]:,} states")
    return figure
