"""The paper's Figure 1 and Table 1: the share of inliers and outliers that a threshold on the entropy flags."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure

from pcnum import plots
from pcnum.experiments.experiment import (
    NOT_RUN,
    PARTLY,
    REPRODUCED,
    Claim,
    Experiment,
    Parameters,
    Results,
    effect_verdict,
    overall,
    span,
)
from pcnum.experiments.sweep import Place, Tables
from pcnum.experiments.tdi.classifier import CHECKS, QUICK, THEIR_RECIPE, THEIR_SIZE, Classifier, Pair, own_pair, twins
from pcnum.experiments.tdi.data import HELD_OUT, YOUR_ARRAYS, YOUR_OUTLIERS
from pcnum.experiments.tdi.trainings import METHODS, NO_DROPOUT, TITLES, Curves, judged, seeds_range, setting, shown
from pcnum.uncertainty.comparison import MONTE_CARLO, PLAIN, TDI, flagged_curve

TABLE_1 = pd.DataFrame(
    [[29.3, 64.6, 68.5], [29.9, 66.1, 70.0], [30.3, 81.8, 84.9]], ["cifar100", "cinic10", "lsun"], METHODS
)
"""The paper's areas on each set of outliers, for circuits that were trained on SVHN."""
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
        Thresholds(**model.model, outliers=name, p=_ON_THE_PART.train_p, sampled=model.train_p > 0)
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
    return rows.assign(set=names.mask(part, names + " (part)"))


def curves(results: Results) -> pd.DataFrame:
    """The shown training's curves, as `pcnum.plots.flagged` takes them.

    The table `flagged` has only some of the thresholds, so the exact peak from `detection` joins each curve.
    """
    settings, runs = [field.name for field in fields(Thresholds)], shown(detections(results))
    points = results.rows("flagged")
    points = points.assign(
        method=points["method"].mask((points["method"] == PLAIN) & (points["train_p"] == 0), NO_DROPOUT)
    )
    points = runs[[*settings, "method", "set"]].merge(points, on=[*settings, "method"])
    peaks = runs.assign(
        threshold=runs["best_threshold"], flagged_in=runs["error_in"], flagged_out=100 - runs["error_out"]
    )
    columns = ["method", "set", "threshold", "flagged_in", "flagged_out"]
    return pd.concat([points[columns], peaks[columns]], ignore_index=True).rename(columns={"set": "outliers"})


def ranges(rows: pd.DataFrame, column: str, form: str) -> str:
    """Each method's range of values over the sets of outliers."""
    return "; ".join(f"{method}: {span(runs[column], form)}" for method, runs in rows.groupby("method", sort=False))


def caption(results: Results) -> str:
    rows = shown(detections(results))
    return (
        "The share of inputs whose entropy reaches a threshold, as in the TDI paper's Figure 1, which is on SVHN. "
        "Plain, TDI and Monte Carlo share one circuit, which was trained with dropout. The paper's score is the "
        f"area under the outliers' curve ({ranges(rows, 'area_out', '.1f')}). It ignores the inliers' area "
        f"({ranges(rows, 'area_in', '.1f')}). {setting(rows)}"
    )


def _svhn_areas(results: Results) -> pd.DataFrame:
    """Ours for each cell of `TABLE_1`, measured the authors' way. NaN where it has not run."""
    areas, rows = pd.DataFrame(index=TABLE_1.index, columns=TABLE_1.columns, dtype=float), results["detection"]
    if len(rows):
        rows = rows.query("dataset == 'svhn' and recipe == 'tdi' and standardised == 'own'")
        rows = rows[(rows["method"] == PLAIN) == (rows["train_p"] == 0)]
        areas.update(rows.pivot_table("area_out", "outliers", "method"))
    return areas


def table(results: Results) -> pd.DataFrame:
    ours, columns = _svhn_areas(results), {}
    for name in TABLE_1.index:
        columns[f"{TITLES[name]}, the paper's"] = TABLE_1.loc[name].map("{:.1f}".format)
        columns[f"{TITLES[name]}, here"] = ours.loc[name].map("{:.1f}".format, na_action="ignore").astype(object)
    return pd.DataFrame(columns).fillna(NOT_RUN).rename_axis("Area on SVHN's outliers").reset_index()


def _overconfident(results: Results) -> tuple[str, str]:
    def evidence(found: Curves) -> tuple[str, str]:
        area = found[NO_DROPOUT]["area_out"]
        return f"{span(area, '.1f')} (we ask for under 50)", overall(REPRODUCED if a < 50 else PARTLY for a in area)

    return judged(results.rows("detection", standardised="own"), "outliers", [NO_DROPOUT], evidence)


def _doubled(results: Results) -> tuple[str, str]:
    areas, rows = _svhn_areas(results), results.rows("detection", standardised="own")
    if len(ratios := (areas[TDI] / areas[PLAIN]).dropna()):
        ours = f"On SVHN, {span(ratios, '.2f')} times, against {len(ratios)} of the {len(areas)} sets"
        return ours, overall(effect_verdict(ratio - 1, enough=1) for ratio in ratios)

    def evidence(found: Curves) -> tuple[str, str]:
        plain, tdi, spread = (
            found[NO_DROPOUT]["area_out"],
            found[TDI]["area_out"],
            seeds_range(rows, "area_out", "outliers"),
        )
        verdicts = (effect_verdict(tdi[name] - plain[name], spread[name], enough=plain[name]) for name in plain.index)
        return f"{span(tdi / plain, '.2f')} times", overall(verdicts)

    return judged(rows, "outliers", [NO_DROPOUT, TDI], evidence)


def _competitive(results: Results) -> tuple[str, str]:
    def evidence(found: Curves) -> tuple[str, str]:
        share = found[TDI]["area_out"] / found[MONTE_CARLO]["area_out"]
        return f"{span(share, '.0%')} (we ask for 90%)", overall(REPRODUCED if s >= 0.9 else PARTLY for s in share)

    return judged(results.rows("detection", standardised="own"), "outliers", [TDI, MONTE_CARLO], evidence)


def claims(results: Results) -> list[Claim]:
    area = f"On SVHN, an area of {span(TABLE_1[PLAIN], '.1f')}"
    gain = f"On SVHN, {span(TABLE_1[TDI] / TABLE_1[PLAIN], '.1f')} times"
    share = f"On SVHN, {span(TABLE_1[TDI] / TABLE_1[MONTE_CARLO], '.0%')} of its area"
    return [
        Claim("TDI, Figure 1", "Plain circuits are overconfident on outliers", area).tested(_overconfident, results),
        Claim("TDI, Table 1", "TDI more than doubles that area", gain).tested(_doubled, results),
        Claim("TDI, Table 1", "TDI is competitive with Monte Carlo dropout", share).tested(_competitive, results),
    ]


def draw(results: Results) -> Figure:
    return plots.flagged(curves(results))


EXPERIMENT = Experiment(
    name="tdi-figure-1",
    notebook="08-tdi-out-of-distribution",
    jobs=jobs,
    own_jobs=own_jobs,
    checks=CHECKS,
    draw=draw,
    caption=caption,
    table=table,
    claims=claims,
)
