"""The paper's two columns beside one set of weights, which is scored correctly and with the suspected slip."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from pcnum.experiments.experiment import Experiment, Results, count, span
from pcnum.experiments.noflo import density, paper
from pcnum.experiments.noflo.paper import PAIR, ROUNDING, SCHEMES, finished_runs, numbers
from pcnum.experiments.noflo.slips import SUSPECT
from pcnum.plots.style import PAPER, POINT, facets, legend, require, style

_LOOKS = {"correct": style("LogSumExp") | POINT, "slip": style(SUSPECT.name) | POINT}


def jobs(profile: str, device: str) -> list[density.Density]:
    """If the authors made the slip, it also trained their circuits, so one run is trained with it."""
    return [*density.jobs(profile), density.Density("mnist", scheme=SUSPECT.name)] if profile == "full" else []


def _pairs(results: Results) -> pd.DataFrame:
    """`correct` and `slip` are means over the runs that a correct scheme trained. What has not run is NaN."""
    runs = finished_runs(results, [*SCHEMES, SUSPECT.name])
    correct = runs["scheme"].isin(SCHEMES)
    ours = runs[correct].groupby(PAIR).agg(correct=("test_bpd", "mean"), slip=("slip_bpd", "mean"))
    trained = runs[~correct].groupby(PAIR)["test_bpd"].mean().rename("trained")
    pairs = density.shown_pairs(runs).join(ours, on=PAIR).join(trained, on=PAIR)
    return pairs.assign(gain=pairs["correct"] - pairs["slip"])


def draw(results: Results) -> Figure:
    pairs = _pairs(results).query("table <= 3 and components == 64").dropna(subset="gain")
    require(pairs)
    pairs = pairs.sort_values("table", ascending=False, kind="stable")
    pairs["title"] = pairs["dataset"].replace(paper.TITLES) + ", Table " + pairs["table"].astype(str)
    values = pairs[[*SCHEMES, *_LOOKS]]
    pairs["middle"] = (values.min(axis=1) + values.max(axis=1)) / 2
    reach = (values.max(axis=1) - pairs["middle"]).max() + 0.012  # alike in every panel, so that gaps can be compared
    figure, panels = facets(pairs, "title", height=2.1, wrap=4 if len(pairs) <= 4 else 3)
    for panel, rows in panels:
        cell = rows.iloc[0]
        for scheme, x, side in (("LogSumExp", 2.05, "right"), ("NoFlo", -0.35, "left")):
            panel.axhspan(cell[scheme] - ROUNDING, cell[scheme] + ROUNDING, color=PAPER, alpha=0.25, linewidth=0)
            panel.text(x, cell[scheme], f"its {scheme}", ha=side, va="center", size=7.5)
        for x, (column, look) in zip((0, 1.2), _LOOKS.items(), strict=True):
            point, text = (x, cell[column]), f"{cell[column]:.3f}"
            panel.plot(*point, **look)
            panel.annotate(text, point, (4, 0), textcoords="offset points", va="center", color=look["color"], size=7.5)
        panel.set_xticks([0, 1.2], ["correct", "with the slip"])
        panel.set(xlim=(-0.4, 2.1), ylim=(cell["middle"] - reach, cell["middle"] + reach))
        panel.yaxis.set_major_locator(MultipleLocator(0.02))
    panels[0][0].set_ylabel(paper.BPD)
    entries = {
        "the paper's number, as rounded": paper.BAND,
        "our circuit": _LOOKS["correct"],
        "the same weights, with a ⊙ (b + c) for a ⊙ b ⊙ c": _LOOKS["slip"],
    }
    legend(figure, [], entries)
    return figure


def caption(results: Results) -> str:
    ran = _pairs(results).dropna(subset="gain")
    near = ((ran["gain"] - ran["gap"]).abs() <= 2 * ROUNDING).sum()  # the gap is a difference of two rounded numbers
    return (
        "The paper's two columns at C = 64, beside our circuit on the whole test set; lower is better. One slip in "
        f"NoFlo, a sum for a product where three regions merge, takes {span(ran['gain'], '.3f')} bits per dimension "
        f"off the same weights. The paper's gap is {span(ran['gap'], '.2f')}, and the two agree within its rounding "
        f"in {near} of the {count(len(ran), 'pair')} of cells that we ran. The start and the match of the trees are "
        "our inferences, and nothing here can show what the authors' unpublished code does."
    )


def table(results: Results) -> pd.DataFrame:
    pairs = _pairs(results)
    columns = {
        "Its LogSumExp": numbers(pairs["LogSumExp"], ".2f"),
        "Correct": numbers(pairs["correct"], ".3f"),
        "Its NoFlo": numbers(pairs["NoFlo"], ".2f"),
        "With the slip": numbers(pairs["slip"], ".3f"),
        "Trained with it": numbers(pairs["trained"], ".3f"),
        "Its gap": numbers(pairs["gap"], ".2f"),
        "Gain": numbers(pairs["gain"], ".3f"),
    }
    return pd.DataFrame(paper.cell_names(pairs) | columns)


EXPERIMENT = Experiment(
    name="two-columns",
    notebook="06-ablation-and-answer",
    jobs=jobs,
    draw=draw,
    caption=caption,
    table=table,
    finding="Where the NoFlo paper's gap may come from",
)
