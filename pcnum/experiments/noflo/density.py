"""Tables 2 to 6: train a circuit with each scheme, score the test set once, and confirm the score."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pcnum.arithmetic.schemes import LogSumExp
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.limits import positive_number
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.experiment import (
    INCONCLUSIVE,
    NOT_REPRODUCED,
    NOT_RUN,
    REPRODUCED,
    Claim,
    Experiment,
    Results,
    count,
    effect_verdict,
    overall,
    span,
)
from pcnum.experiments.noflo import paper
from pcnum.experiments.noflo.paper import PAIR, ROUNDING, SCHEMES, finished_runs, numbers, paper_cells, paper_pairs
from pcnum.experiments.noflo.recipes import PATIENCE
from pcnum.experiments.noflo.run import KNOWN, LR, Run, differences
from pcnum.experiments.noflo.slips import SLIP_NAMES, SUSPECT
from pcnum.experiments.sweep import Place, Tables
from pcnum.plots.style import HOLLOW, PAPER, POINT, facets, legend, literal, origin, require, style

SETS = ("mnist", "fashion-mnist")
_NARROWEST = 0.1  # bpd on an axis, or a difference in the last digits would look like the paper's gap
_RING: dict[str, Any] = HOLLOW | {
    "markersize": 6.5,
    "markeredgewidth": 0.6,
}  # large enough to show around our own point


def total_mass(circuit: Circuit) -> float:
    """The sum over all states, by summing each leaf over its categories and carrying the sums to the root."""
    leaves, layers = circuit.to_arrays()
    masses = list(leaves.sum(-1))
    for children, weights in layers:
        for row, matrix in zip(children, weights, strict=True):
            masses.append(matrix @ np.prod([masses[child] for child in row if child >= 0], axis=0))
    return float(masses[-1].item())


@dataclass(frozen=True)
class Density(Run):
    """A row of `density` and the run's `curves`.

    `test_bpd` is from the run's own scheme. `correct_bpd` and `slip_bpd` score the same weights and images with
    `LogSumExp` and with the suspected slip. The rows' commit and hardware are those that trained the circuit.
    """

    table: ClassVar[str] = "density"

    def perform(self, place: Place) -> Tables:
        run = self.train(place)
        history = run.history
        log_p = run.log_p(run.test, place.scheme(self.scheme, KNOWN), self.dtype)
        kept = history[history["kept"]].iloc[0]
        row = {
            "test_bpd": run.bpd(log_p),
            "correct_bpd": run.bpd(run.log_p(run.test, LogSumExp(), self.dtype)),
            "slip_bpd": run.bpd(run.log_p(run.test, SUSPECT, self.dtype)),
            "validation_bpd": kept["validation_bpd"],
            "kept_epoch": kept["epoch"],
            "epochs": len(history),
            "stopped_by": "patience" if len(history) - kept["epoch"] >= PATIENCE else "max_epochs",
            "seconds": history["seconds"].sum(),
            "certified_error": run.certified_error(log_p),
            "total_mass": total_mass(run.circuit),
            "path": kept["path"],
        }
        tables = {"curves": history[["epoch", "train_bpd", "validation_bpd", "kept"]], self.table: pd.DataFrame([row])}
        return {name: rows.assign(source=run.source, **run.circuit.notes["origin"]) for name, rows in tables.items()}


def jobs(profile: str, device: str = "cpu") -> list[Density]:
    if profile == "quick":
        small = Density(SAMPLE, components=16, max_epochs=3)
        return [small, replace(small, scheme="LogSumExp"), replace(small, tree="cross"), replace(small, tree="halves")]
    if profile == "paper":
        cells = paper_cells().sort_values("components", kind="stable")[[*PAIR, "scheme"]].to_dict("records")
        return [Density(**cell, seed=seed) for seed, cell in product(range(5), cells)]
    main = [Density(name, tree) for tree, name in product(("neighbor", "halves"), SETS)]
    both = main + [Density(name, seed=seed) for seed, name in product((1, 2), SETS)]
    both += [*(Density("mnist", lr=lr) for lr in (0.1, 0.01, 0.005)), Density("mnist", components=128)]
    # One scheme does for the larger cells, since each row scores its weights both correctly and with the slip.
    larger = [("emnist-letters", "neighbor", 64), ("emnist-letters", "halves", 64), ("fashion-mnist", "neighbor", 128)]
    larger += [("mnist", "halves", 128), ("fashion-mnist", "halves", 128), ("emnist-letters", "neighbor", 128)]
    larger += [("mnist", "neighbor", 256), ("fashion-mnist", "neighbor", 256)]
    return [
        *(replace(run, scheme=scheme) for run, scheme in product(both, SCHEMES)),
        *(Density(name, "cross") for name in SETS),  # the evidence for the trees
        *(replace(run, init="uniform") for run in main),  # and for the start
        *(Density(name, tree, components, "LogSumExp") for name, tree, components in larger),
    ]


def shown_pairs(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's pairs of cells that have a run, or that the profile `full` would run."""
    planned = pd.DataFrame([job.settings for job in jobs("full")])
    return paper_pairs().merge(pd.concat([planned[PAIR], runs[PAIR]]).drop_duplicates())


def _means(results: Results) -> pd.DataFrame:
    """The mean over seeds for each scheme and other settings, which `label` names."""
    runs = results.rows("density", recipe="paper", smoothing=0, pixels="28x28", categories=256)
    runs = runs[~runs["scheme"].isin(SLIP_NAMES)]  # whose bpd is not a true one
    require(runs)
    runs = runs.assign(cut_at=runs["max_epochs"].where(runs["stopped_by"] == "max_epochs", 0))
    means = runs.groupby([*PAIR, "init", "cut_at", "dtype", "scheme"])["test_bpd"].agg(paper.mean).reset_index()
    labels = []
    for run, others in zip(means.to_dict("records"), differences(means, ["dtype"]), strict=True):
        words = [run["tree"], f"C = {run['components']}", *others]
        if run["lr"] != LR:
            words.append(f"lr {run['lr']}")
        if run["init"] != "normal":
            words.append(f"{run['init']} start")
        if run["cut_at"]:
            words.append(f"stopped at epoch {run['cut_at']}")
        labels.append(", ".join(words))
    means = means.assign(label=labels, unusual=means["lr"] != LR).merge(paper_pairs(), "left", on=PAIR)
    return means.sort_values(["tree", "unusual", "components", "lr", "init"], ascending=[False, *[True] * 4])


def draw(results: Results) -> Figure:
    means = _means(results)
    labels, schemes = list(means["label"].unique()), sorted(means["scheme"].unique(), key=lambda s: s not in SCHEMES)
    means = means.assign(title=means["dataset"].replace(paper.TITLES))
    means = means.sort_values("dataset", ascending=False, kind="stable")
    figure, panels = facets(means, "title", height=0.9 + 0.17 * len(labels), wrap=3, sharey=True)
    for panel, rows in panels:
        y = rows["label"].map(labels.index)
        for number, scheme in enumerate(schemes):
            offset, ours = 0.5 * ((number + 0.5) / len(schemes) - 0.5), rows["scheme"] == scheme
            panel.plot(rows["test_bpd"][ours], y[ours] + offset, linestyle="", **style(scheme))
        for scheme in SCHEMES:
            panel.plot(rows[scheme], y, **style(scheme) | _RING)
        for place in set(range(len(labels))) - set(y):
            panel.text(0.5, place, NOT_RUN, transform=panel.get_yaxis_transform(), color=PAPER, size=7, va="center")
        low, high = panel.get_xlim()
        padding = max(0, _NARROWEST - (high - low)) / 2
        panel.set(xlabel=paper.BPD, xlim=(low - padding, high + padding), ylim=(len(labels) - 0.5, -0.5))
        panel.set_yticks(range(len(labels)), map(literal, labels))
        panel.grid(axis="y", alpha=0.3)
    entries = {literal(f"our {scheme}"): style(scheme) | POINT for scheme in schemes}
    if means["table"].notna().any():
        entries |= {f"the paper's {scheme}": style(scheme) | _RING for scheme in SCHEMES}
    legend(figure, [], entries)
    return figure


def caption(results: Results) -> str:
    return (
        "The paper's recipe with each scheme; lower is better. A filled mark is our mean over the seeds. Where the "
        "paper's Tables 2 to 6 have the cell, hollow marks are its numbers: its “cross” stands beside our neighbor, "
        f"and its “neighbor” beside our halves. {origin(results.rows('density', recipe='paper')[['source']])}."
    )


def table(results: Results) -> pd.DataFrame:
    runs = finished_runs(results)
    pairs = shown_pairs(runs)
    columns = paper.cell_names(pairs)
    for scheme in SCHEMES:
        ours = pairs.join(runs[runs["scheme"] == scheme].groupby(PAIR)["test_bpd"].agg(["mean", "size"]), on=PAIR)
        seeds = ours["size"].map(lambda size: f" ({size:.0f} seeds)" if size > 1 else "")
        columns[f"The paper's {scheme}"] = numbers(pairs[scheme], ".2f")
        columns[f"Our {scheme}"] = numbers(ours["mean"], ".4f") + seeds
    return pd.DataFrame(columns)


def _spread(runs: pd.DataFrame) -> float:
    """The largest difference in bpd between two seeds of one cell. It is NaN until a cell has two."""
    cells = runs.merge(paper_cells()).groupby([*PAIR, "scheme"])["test_bpd"].agg(["min", "max", "size"])
    return float((cells["max"] - cells["min"])[cells["size"] > 1].max())


def _gap(results: Results) -> tuple[str, str]:
    runs = finished_runs(results)
    noflo, logsumexp = (runs[runs["scheme"] == scheme] for scheme in SCHEMES)
    seeds = noflo.merge(logsumexp, on=[*PAIR, "seed"], suffixes=("_noflo", "_logsumexp"))
    seeds = seeds.assign(ours=seeds["test_bpd_logsumexp"] - seeds["test_bpd_noflo"]).merge(paper_pairs())
    require(seeds)
    cells, spread = seeds.groupby(PAIR)[["ours", "gap"]].agg(paper.mean), _spread(runs)
    least = cells["gap"].mean() - 2 * ROUNDING  # it is the difference of two rounded numbers
    gap = cells["ours"].mean(skipna=False)
    ours = f"trained apart, {gap:+z.4f} bpd on average over {len(cells)} of its {len(paper_pairs())} pairs of cells; "
    ours += "one seed" if np.isnan(spread) else f"seeds differ by up to {spread:.4f}"
    return ours, effect_verdict(gap, spread, published=least)


def _column(results: Results) -> tuple[str, str]:
    runs = finished_runs(results)
    cells = runs.merge(paper_cells()).query("scheme == 'LogSumExp'").groupby(PAIR)[["test_bpd", "paper_bpd"]].mean()
    require(cells)
    misses, spread = cells["test_bpd"] - cells["paper_bpd"], _spread(runs)
    verdicts = [
        REPRODUCED if beyond <= 0 else NOT_REPRODUCED if beyond > spread else INCONCLUSIVE
        for beyond in misses.abs() - ROUNDING
    ]
    ours = f"ours rounds to it in {verdicts.count(REPRODUCED)} of {count(len(cells), 'cell')}"
    return f"{ours}, and is within {misses.abs().max():.3f} bpd in all", overall(verdicts)


def _trees(results: Results) -> tuple[str, str]:
    first = f"dataset == 'mnist' and components == 64 and lr == {LR}"
    runs, theirs = finished_runs(results), paper_pairs().query(first).set_index("named_tree")["NoFlo"]
    ours = runs.query(first).groupby("tree")["test_bpd"].mean()
    if "cross" not in ours or "neighbor" not in ours:
        return NOT_RUN, NOT_RUN
    least = theirs["neighbor"] - theirs["cross"] - 2 * ROUNDING
    verdict = effect_verdict(ours["neighbor"] - ours["cross"], _spread(runs), published=least)
    return f"{ours['cross']:.2f} against {ours['neighbor']:.2f}, with both built from its text", verdict


def claims(results: Results) -> list[Claim]:
    gap = f"a gap of {span(paper_pairs()['gap'], '.2f')} bpd"
    tests = {
        Claim("NoFlo, Tables 2 to 6", "NoFlo gives considerably better densities than LogSumExp", gap): _gap,
        Claim("NoFlo, Tables 2 to 6", "LogSumExp reaches the bpd in its columns", "such as 1.22 on MNIST"): _column,
        Claim("NoFlo, §4.1", "The tree “cross” has a lower bpd than “neighbor”", "1.18 against 1.49 on MNIST"): _trees,
    }
    return [claim.tested(test, results) for claim, test in tests.items()]


EXPERIMENT = Experiment(
    name="density",
    notebook="05-density-tables",
    jobs=jobs,
    own_jobs=lambda given: [Density.own(given, scheme=scheme.name) for scheme in given["SCHEMES"]],
    checks={"LR": positive_number},
    draw=draw,
    caption=caption,
    table=table,
    claims=claims,
)
