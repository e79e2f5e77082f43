"""Figures of the gap between NoFlo and LogSumExp, and of the slips that might explain it."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pcnum.experiments.noflo.paper import paper_gaps
from pcnum.experiments.noflo.slips import SLIPS, SUSPECT
from pcnum.plots.style import PAPER, POINT, legend, literal, panels, require, style


def gap(
    slips: pd.DataFrame, *, title: str = "A correct NoFlo gains nothing; one slip gains about the paper's gap"
) -> Figure:
    """For each circuit in a `slips` table that the paper has too: its gap, ours, and the suspect's, in float32."""
    require(slips, "evaluated_with", "evaluated_in", "gain_bpd")
    keys = ["dataset", "tree", "components", "lr"]
    ours = slips.query("evaluated_in == 'float32' and pixels == '28x28'")
    rows = paper_gaps().merge(ours.pivot_table("gain_bpd", keys, "evaluated_with").reset_index(), on=keys)
    require(rows := rows.sort_values(["tree", "dataset"], ascending=False), "gap")
    figure, (panel,) = panels(slips, title, 1, (8.5, 3))
    bars = {
        "the paper's NoFlo": ("gap", PAPER, "{:.2f}"),
        "our NoFlo": ("NoFlo", style("NoFlo")["color"], "{:.0e}"),
        "our NoFlo with a ⊙ (b + c) in three-way merges": (SUSPECT.name, style(SUSPECT.name)["color"], "{:.3f}"),
    }
    for place, (name, (column, colour, form)) in enumerate(bars.items()):
        drawn = panel.bar(np.arange(len(rows)) + 0.27 * (place - 1), rows[column], 0.25, color=colour, label=name)
        for bar, value in zip(drawn, rows[column], strict=True):
            at = (bar.get_x() + bar.get_width() / 2, max(0, value))
            panel.annotate(
                form.format(value), at, (0, 3), textcoords="offset points", ha="center", size=9, color=colour
            )
    names = ["{dataset}, C = {components}\n{tree} (its “{named_tree}”)".format_map(r) for r in rows.to_dict("records")]
    panel.set_xticks(range(len(rows)), names, size=9)
    panel.set(ylabel="bpd gained over LogSumExp")
    panel.margins(y=0.1)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def ablation(table: pd.DataFrame, dtype: str = "float32", *, title: str | None = None) -> Figure:
    """Figure 4: a panel for each scheme that trained, and a mark for each that evaluates, all in `dtype`."""
    require(table, "dtype", "scheme", "components", "evaluated_with", "evaluated_in", "test_bpd")
    require(table := table.query("dtype == @dtype and evaluated_in == @dtype and evaluated_with != 'Linear'"), "dtype")
    heading = title or f"Only the slip changes the likelihood of the same weights, in {dtype}"
    figure, axes = panels(table, heading, table["scheme"].nunique(), (3.6, 3.2), share="y")
    sizes = table[["components", "max_epochs"]].drop_duplicates().sort_values("components")
    schemes = table["evaluated_with"].unique().tolist()
    table = table.merge(sizes.assign(place=range(len(sizes))))
    for panel, (trained, part) in zip(axes, table.groupby("scheme", sort=False), strict=True):
        for name, rows in part.groupby("evaluated_with"):
            panel.plot(rows["place"] + 0.2 * (schemes.index(name) - 1), rows["test_bpd"], **style(name) | POINT)
        panel.set_xticks(range(len(sizes)), [f"{c}\n(≤ {epochs})" for c, epochs in sizes.to_numpy()])
        panel.set(title=f"trained with {literal(trained)}", xlabel="C (epochs)", xlim=(-0.6, len(sizes) - 0.4))
        panel.grid(axis="y", alpha=0.25)
    axes[0].set_ylabel("test bits per dimension")
    legend(figure, [], {f"evaluated with {literal(name)}": style(name) | POINT for name in schemes})
    return figure


def slips(table: pd.DataFrame, *, title: str = "What each slip gains, on correctly trained weights") -> Figure:
    """The float64 gain of each slip on each circuit in a `slips` table, against the range of the paper's gaps."""
    require(table, "evaluated_with", "evaluated_in", "gain_bpd")
    table = table.query("evaluated_in == 'float64'")
    figure, (panel,) = panels(table, title, 1, (9.5, 4.4))
    names, gaps = table["evaluated_with"].unique().tolist(), paper_gaps()["gap"]
    panel.axvspan(gaps.min(), gaps.max(), color=PAPER, alpha=0.25, linewidth=0, label="the paper's gaps, Tables 2 to 6")
    runs = table.groupby(["dataset", "tree", "pixels", "components"])
    for number, (key, rows) in enumerate(runs):
        y = rows["evaluated_with"].map(names.index) + 0.7 * ((number + 0.5) / len(runs) - 0.5)
        face, label = "black" if key[0] == "mnist" else "none", literal("{}, {}, {}, C = {}".format(*key))
        panel.plot(rows["gain_bpd"], y, "osD^v<>ph"[number % 9], ms=5, mfc=face, color="black", label=label)
    panel.set_xscale("symlog", linthresh=0.001, linscale=0.5)
    panel.set_yticks(range(len(names)), [literal(name) + " (correct)" * (name == "NoFlo") for name in names])
    panel.set_yticks(np.arange(len(names)) - 0.5, minor=True)
    panel.set(xlabel="bpd gained over LogSumExp (linear within ±0.001)", ylim=(len(names) - 0.5, -0.5))
    panel.grid(axis="y", which="minor", alpha=0.4)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def mass(table: pd.DataFrame, *, title: str = "Correct schemes sum to 1; a three-way merge exposes the slip") -> Figure:
    """The float64 sum over all states in each scheme and slip, for the `NoFlo` runs of a `mass` table."""
    require(table, "scheme", "pixels", "evaluated_with", "evaluated_in", "total_mass")
    require(table := table.query("scheme == 'NoFlo' and evaluated_in == 'float64'"), "scheme")
    figure, axes = panels(table, title, table["pixels"].nunique(), (5, 3))
    others = [slip.name for slip in SLIPS if slip != SUSPECT]
    for panel, (pixels, rows) in zip(axes, table.groupby("pixels"), strict=True):
        panel.axvline(1, color=PAPER, linewidth=1)
        for name, total in zip(rows["evaluated_with"], rows["total_mass"], strict=True):
            look = {"color": "black", "marker": "."} if name in others else style(name)
            panel.plot([total], [literal(name)], **look | POINT)
            panel.annotate(f"{total:.7g}", (total, literal(name)), (8, -3), textcoords="offset points", size=9)
        limits = (table["total_mass"].min() / 3, table["total_mass"].max() * 100)
        panel.set(title=f"{literal(pixels)} binary patches", xscale="log", xlim=limits, ylim=(len(rows) - 0.5, -0.5))
        panel.set_xlabel(f"sum of p over all {rows['states'].iloc[0]:,} states")
    return figure
