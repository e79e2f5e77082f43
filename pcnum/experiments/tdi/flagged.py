"""The paper's Figures 1 and 3 and its Table 1: the inliers and outliers that a threshold on the entropy flags."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar

import pandas as pd

from pcnum import plots
from pcnum.experiments.experiment import (
    PARTLY,
    REPRODUCED,
    Claim,
    Experiment,
    Parameters,
    Results,
    count,
    overall,
    span,
)
from pcnum.experiments.sweep import Place, Tables
from pcnum.experiments.tdi.classifier import CHECKS, QUICK, THEIR_RECIPE, THEIR_SIZE, Classifier, Pair, own_pair, twins
from pcnum.experiments.tdi.data import HELD_OUT, YOUR_ARRAYS, YOUR_OUTLIERS
from pcnum.experiments.tdi.trainings import (
    METHODS,
    NO_DROPOUT,
    TITLES,
    Decisive,
    by_training,
    first_seed,
    listed,
    setting,
    shown,
)
from pcnum.uncertainty.comparison import MONTE_CARLO, PLAIN, TDI, flagged_curve

TABLE_1 = pd.DataFrame(
    [[29.3, 64.6, 68.5], [29.9, 66.1, 70.0], [30.3, 81.8, 84.9]],
    ["cifar100", "cinic10", "lsun"],
    [NO_DROPOUT, TDI, MONTE_CARLO],
)
"""The paper's areas on each set of outliers, for circuits that were trained on SVHN."""
_PAPERS_GAIN = (28.7 + 21.8) - (13.2 + 10.2)  # the paper's two errors for the plain circuit, less those for TDI
_ON_THE_PART = Classifier("svhn-part", sums=20, train_p=0.1, max_epochs=40)  # the paper's size and rate for SVHN
_COLUMNS = [
    *("method", "accuracy", "area_in", "area_out", "roc_auc", "best_difference", "best_threshold", "error_in"),
    *("error_out", "deviation_in", "deviation_out", "images_in", "images_out", "source"),
]


@dataclass(frozen=True)
class Thresholds(Pair):
    """A row of `compare_dropout` for the plain circuit, TDI and, if `sampled`, 100 passes.

    The table `flagged` gets points of their curves, with a row for each method and threshold.
    """

    table: ClassVar[str] = "detection"
    images: int = 10_000
    standardised: str = "own"
    sampled: bool = True

    def perform(self, place: Place) -> Tables:
        table, parts = self.compare(self.train(place), self.standardised, passes=[100] if self.sampled else []), []
        for row in table.to_dict("records"):
            curve = flagged_curve(row["entropies_in"], row["entropies_out"])
            # Of up to 100,000 scores, keep those at which the two percentages together have fallen by 2 more points.
            level = (curve["flagged_in"] + curve["flagged_out"]) // 2
            kept = ~level.duplicated() | (curve["threshold"] == 1)
            parts.append(curve[kept].assign(method=row["method"], source=row["source"]))
        return {self.table: table[_COLUMNS], "flagged": pd.concat(parts, ignore_index=True)}


def jobs(profile: str, device: str) -> list[Thresholds]:
    """Monte Carlo takes most of the time. It never runs on a twin, and on MNIST only for the first seed."""
    models, names, p, images = {
        "quick": (twins(QUICK), [HELD_OUT], 0.2, 200),
        "full": (THEIR_SIZE, ["fashion-mnist", "kmnist", "emnist-letters"], 0.2, 10_000),
        "paper": (twins(replace(THEIR_RECIPE, dataset="svhn", train_p=0.1)), list(TABLE_1.index), 0.1, 90_000),
    }[profile]
    chosen = [
        Thresholds(**model.model, outliers=name, p=p, images=images, sampled=model.train_p > 0 and model.seed == 0)
        for model in models
        for name in names
    ]
    on_the_part = [
        Thresholds(**model.model, outliers=name, p=_ON_THE_PART.train_p, images=2000, sampled=model.train_p > 0)
        for seed in range(3)
        for model in twins(replace(_ON_THE_PART, seed=seed))
        for name in ("cifar100", "cinic10-part")
    ]
    return chosen + on_the_part if profile == "full" else chosen


def own_jobs(given: Parameters) -> list[Thresholds]:
    pair = own_pair(given)
    # In a reader's table, outliers may differ by just their mean or scale, which their own statistics would remove.
    way = "training" if pair.dataset == YOUR_ARRAYS or pair.outliers == YOUR_OUTLIERS else "own"
    return [Thresholds(**job.settings, standardised=way, sampled=job.train_p > 0) for job in twins(pair)]


def detections(results: Results) -> pd.DataFrame:
    """The table `detection`, standardised as in the authors' code if any row is. `set` names the outliers."""
    rows = results.rows("detection", method=METHODS)
    rows = rows[rows["standardised"] == "own"] if "own" in set(rows["standardised"]) else rows
    names, part = rows["outliers"].replace(TITLES), rows["source"].str.contains(r"against [^(]*\(part")
    return rows.assign(set=names.mask(part, names.str.removesuffix(" (part)") + " (part)"))


def curves(results: Results) -> pd.DataFrame:
    """The curves of the shown training's first seed, as `pcnum.plots.flagged` takes them.

    The table `flagged` has only some of the thresholds, so the exact peak from `detection` joins each curve.
    """
    settings, runs = [field.name for field in fields(Thresholds)], first_seed(shown(detections(results)))
    points = results.rows("flagged")
    of_a_twin = (points["method"] == PLAIN) & (points["train_p"] == 0)
    points = points.assign(method=points["method"].mask(of_a_twin, NO_DROPOUT))
    points = runs[[*settings, "method", "set"]].merge(points, on=[*settings, "method"])
    peaks = runs.assign(
        threshold=runs["best_threshold"], flagged_in=runs["error_in"], flagged_out=100 - runs["error_out"]
    )
    columns = ["method", "set", "threshold", "flagged_in", "flagged_out"]
    return pd.concat([points[columns], peaks[columns]], ignore_index=True).rename(columns={"set": "outliers"})


def _ranges(rows: pd.DataFrame, column: str) -> str:
    """Each method's range of values over the sets of outliers."""
    return "; ".join(f"{method}: {span(runs[column], '.1f')}" for method, runs in rows.groupby("method", sort=False))


def caption_1(results: Results) -> str:
    rows = first_seed(shown(detections(results)))
    return (
        "The share of inputs whose entropy reaches a threshold, as in the TDI paper's Figure 1, for one seed. "
        "Plain, TDI and Monte Carlo share one circuit, which was trained with dropout. The paper's score is the "
        f"area under the outliers' curve ({_ranges(rows, 'area_out')}). It ignores the inliers' area "
        f"({_ranges(rows, 'area_in')}). {setting(rows)}"
    )


def caption_3(results: Results) -> str:
    rows = first_seed(shown(detections(results)))
    return (
        "The percentage of outliers flagged less that of the inliers, as in the TDI paper's Figure 3, for one seed. "
        "A dot marks each peak over all thresholds, and a higher one means fewer errors "
        f"({_ranges(rows, 'best_difference')}). {setting(rows)}"
    )


def table_1(results: Results) -> pd.DataFrame:
    """The paper's areas, and below them the shown training's scores, each as its range over the seeds."""
    rows = shown(detections(results))
    lines = [
        {"Run": "The paper's, on SVHN", "Score": f"Area, {TITLES[str(name)]}", **areas.map("{:.1f}".format)}
        for name, areas in TABLE_1.iterrows()
    ]
    dataset = rows["dataset"].iloc[0]
    ours = f"{TITLES.get(dataset, dataset)}, {count(rows['seed'].nunique(), 'seed')}"
    scores = [("Accuracy (%)", rows.assign(percent=100 * rows["accuracy"]), "percent", ".1f")]
    scores.append(("Area, inliers", rows, "area_in", ".1f"))
    for title, column, form in (("Area", "area_out", ".1f"), ("ROC AUC", "roc_auc", ".3f")):
        scores += [(f"{title}, {name}", runs, column, form) for name, runs in rows.groupby("set", sort=False)]
    for score, runs, column, form in scores:
        lines.append({"Run": ours, "Score": score, **runs.groupby("method")[column].apply(span, form)})
    return pd.DataFrame(lines, columns=["Run", "Score", NO_DROPOUT, *METHODS]).fillna("")


def every_training(results: Results) -> pd.DataFrame:
    rows = by_training(first_seed(detections(results))).drop_duplicates(["training", "set", "method"])
    columns = {"Training": "{training}", "Outliers": "{set}", "Method": "{method}", "Accuracy": "{accuracy:.1%}"}
    columns |= {"Area, inliers": "{area_in:.1f}", "Area, outliers": "{area_out:.1f}", "ROC AUC": "{roc_auc:.3f}"}
    columns |= {"Peak": "{best_difference:.1f}", "Its threshold": "{best_threshold:.2g}"}
    return listed(rows, ["training", "set"], columns)


def _decisive(results: Results, *methods: str) -> Decisive:
    return Decisive(results.rows("detection", standardised="own"), "outliers", methods)


def _overconfident(results: Results) -> tuple[str, str]:
    run = _decisive(results, NO_DROPOUT)
    areas = run.mean(NO_DROPOUT, "area_out")
    verdict = overall(REPRODUCED if area < 50 else PARTLY for area in areas)
    return run.says(f"{span(areas, '.1f')} (we ask for under 50)", verdict)


def _doubled(results: Results) -> tuple[str, str]:
    run = _decisive(results, NO_DROPOUT, TDI)
    outliers, inliers = (run.mean(TDI, area) / run.mean(NO_DROPOUT, area) for area in ("area_out", "area_in"))
    text = f"{span(outliers, '.2f')} times, and the inliers' area {span(inliers, '.2f')} times"
    return run.says(text, run.larger("area_out", enough=run.mean(NO_DROPOUT, "area_out")))


def _competitive(results: Results) -> tuple[str, str]:
    run = _decisive(results, TDI, MONTE_CARLO)
    shares = run.mean(TDI, "area_out") / run.mean(MONTE_CARLO, "area_out")
    verdict = overall(REPRODUCED if share >= 0.9 else PARTLY for share in shares)
    return run.says(f"{span(shares, '.0%')} (we ask for 90%)", verdict)


def _balanced(results: Results) -> tuple[str, str]:
    run = _decisive(results, NO_DROPOUT, TDI)
    gain = run.mean(TDI, "best_difference") - run.mean(NO_DROPOUT, "best_difference")
    places = " against ".join(span(run.mean(method, "best_threshold"), ".2g") for method in (TDI, NO_DROPOUT))
    verdict = overall([run.larger("best_difference", enough=_PAPERS_GAIN), run.larger("best_threshold")])
    return run.says(f"{span(gain, '+.1f')} points, at {places}", verdict)


def claims(results: Results) -> list[Claim]:
    area = f"On SVHN, an area of {span(TABLE_1[NO_DROPOUT], '.1f')}"
    gain = f"On SVHN, {span(TABLE_1[TDI] / TABLE_1[NO_DROPOUT], '.1f')} times"
    share = f"On SVHN, {span(TABLE_1[TDI] / TABLE_1[MONTE_CARLO], '.0%')} of its area"
    return [
        Claim("TDI, Figure 1", "Plain circuits are overconfident on outliers", area).tested(_overconfident, results),
        Claim("TDI, Table 1", "TDI more than doubles that area", gain).tested(_doubled, results),
        Claim("TDI, Table 1", "TDI is competitive with Monte Carlo dropout", share).tested(_competitive, results),
    ]


_FEWER_ERRORS = Claim(
    "TDI, Figure 3",
    "TDI tells outliers from inliers with fewer errors, at a higher threshold",
    f"On SVHN, a peak of {_PAPERS_GAIN:+.1f} points, at 0.6 against 0.05",
)
FIGURE_1 = Experiment(
    name="tdi-figure-1",
    notebook="08-tdi-out-of-distribution",
    jobs=jobs,
    own_jobs=own_jobs,
    checks=CHECKS,
    draw=lambda results: plots.flagged(curves(results)),
    caption=caption_1,
    table=table_1,
    claims=claims,
)
FIGURE_3 = replace(
    FIGURE_1,
    name="tdi-figure-3",
    draw=lambda results: plots.flagged_difference(curves(results)),
    caption=caption_3,
    table=every_training,
    claims=lambda results: [_FEWER_ERRORS.tested(_balanced, results)],
)
