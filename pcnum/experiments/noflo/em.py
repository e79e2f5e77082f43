"""Our own recipes, which train the same circuit by EM, beside the paper's recipe and published numbers."""

from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pcnum.circuit.limits import positive_number
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.experiment import Experiment, Parameters, Results
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.noflo.paper import BPD, TITLES, paper_pairs
from pcnum.experiments.noflo.slips import SLIP_NAMES
from pcnum.plots.style import HOLLOW, PAPER, POINT, facets, legend, literal, origin, require

SPARSE_HCLT = {"mnist": 1.14, "fashion-mnist": 3.27}  # test bpd in Dang, Liu and Van den Broeck (2022)
_FIRST_STEP = 0.8
_SMOOTHING = 6.0  # grey levels, for the few images of the sample
_LOOKS: dict[str, Any] = {
    "our run": POINT | {"marker": "o", "color": "black"},
    "published": HOLLOW | {"marker": "o", "color": PAPER},
}


def jobs(profile: str, device: str = "cpu") -> list[Density]:
    """The settings were chosen on validation images, mostly cropped to 16×8 pixels.

    On MNIST it mattered most that the smoothing is narrow near black and white. Shifted copies gained little.
    """
    em = Density("mnist", recipe="em", lr=_FIRST_STEP, max_epochs=12)
    if profile == "quick":
        return [replace(em, dataset=SAMPLE, components=16, smoothing=_SMOOTHING)]
    shared = replace(em, recipe="em-shared", components=128)
    em = replace(em, init="uniform")  # as its rows have it; the recipe replaces any start
    runs = [replace(em, smoothing=4.0), replace(em, dataset="fashion-mnist", smoothing=1.5)]
    runs += [replace(shared, smoothing=2.0), replace(shared, dataset="fashion-mnist", smoothing=1.2)]
    return runs if profile == "full" else []


def own_jobs(given: Parameters) -> list[Density]:
    return [Density.own(given, recipe="em", lr=_FIRST_STEP, smoothing=given.get("SMOOTHING", _SMOOTHING))]


def _runs(results: Results) -> pd.DataFrame:
    """The correctly scored runs on whole images, of the data sets on which one of our recipes ran."""
    runs = results.rows("density", pixels="28x28", categories=256)
    runs = runs[~runs["scheme"].isin(SLIP_NAMES)]
    runs = runs[runs["dataset"].isin(runs["dataset"][runs["recipe"] != "paper"])]
    require(runs)
    return runs


def _points(results: Results) -> pd.DataFrame:
    """Each recipe and C with the settings that did best on the validation images, so the test set chooses nothing."""
    settings = ["dataset", "recipe", "components", "tree", "lr", "smoothing", "max_epochs", "init"]
    means = _runs(results).groupby(settings, as_index=False)[["validation_bpd", "test_bpd"]].mean()
    best = means.sort_values("validation_bpd").drop_duplicates(settings[:3])
    points = []
    for run in best.sort_values(["recipe", "components"]).to_dict("records"):
        recipe = "the paper's recipe" if run["recipe"] == "paper" else f"our recipe {run['recipe']}"
        points.append((run["dataset"], f"{recipe}, C = {run['components']}", run["test_bpd"], "our run"))
    for dataset in SPARSE_HCLT.keys() & set(best["dataset"]):
        theirs = paper_pairs().groupby("dataset")["NoFlo"].min()[dataset]
        points.append((dataset, "the paper's best NoFlo", theirs, "published"))
        points.append((dataset, "sparse HCLT", SPARSE_HCLT[dataset], "published"))
    table = pd.DataFrame(points, columns=["dataset", "label", "bpd", "whose"])
    text = [format(bpd, ".2f" if whose == "published" else ".3f") for _, _, bpd, whose in points]
    return table.assign(title=table["dataset"].replace(TITLES), text=text)


def draw(results: Results) -> Figure:
    points = _points(results)
    labels = list(points["label"].unique())
    points = points.sort_values("dataset", ascending=False, kind="stable")
    figure, panels = facets(points, "title", height=0.9 + 0.15 * len(labels), wrap=3, sharey=True)
    for panel, rows in panels:
        for row in rows.to_dict("records"):
            point = row["bpd"], labels.index(row["label"])
            panel.plot(*point, **_LOOKS[row["whose"]])
            panel.annotate(row["text"], point, (4, 0), textcoords="offset points", va="center", size=7.5)
        panel.set_yticks(range(len(labels)), map(literal, labels))
        panel.set(xlabel=BPD, ylim=(len(labels) - 0.5, -0.5))
        panel.margins(x=0.15)
    legend(figure, [], {whose: _LOOKS[whose] for whose in sorted(set(points["whose"]))})
    return figure


def caption(results: Results) -> str:
    return (
        "The same correct circuit, trained by the paper's recipe and by EM with smoothed leaves; lower is better. "
        "Each recipe and C has the settings that did best on the validation images, and a row without a mark was "
        f"not run. {origin(_runs(results)[['source']])}."
    )


def table(results: Results) -> pd.DataFrame:
    points = _points(results).sort_values("dataset", ascending=False, kind="stable")
    return points[["title", "label", "whose", "text"]].set_axis(["Data set", "Model", "Source", "Test bpd"], axis=1)


EXPERIMENT = Experiment(
    name="recipes",
    notebook="05-density-tables",
    jobs=jobs,
    own_jobs=own_jobs,
    checks={"SMOOTHING": positive_number},
    draw=draw,
    caption=caption,
    table=table,
)
