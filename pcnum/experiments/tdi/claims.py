"""The slides' claims beside the results. Each says what would count as reproduced, and is judged from the tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pcnum.experiments.claim import Claim, ReadTable, judge, select, span
from pcnum.experiments.tdi.run import MONTE_CARLO, PLAIN, TDI
from pcnum.experiments.tdi.tables import SLIDES, at_training_rate, svhn_areas
from pcnum.io.files import StrPath

WORKINGS, OUTLIERS, SHIFT = "07-tdi-how-it-works", "08-tdi-out-of-distribution", "09-tdi-shift"


def claims(results: StrPath) -> pd.DataFrame:
    """One row for each claim of the slides, as `judge` gives it."""
    sections = (_moments, _covariances, _cost, _accuracy, _outliers, _without_dropout, _svhn, _shift)
    return judge(results, sections).rename(columns={"the paper's": "the slides'"})


def _moments(read: ReadTable) -> Iterator[Claim]:
    claim = Claim(
        "The closed forms are dropout's mean and variance (within 5% of sampled edge masks)", "exact", WORKINGS
    )
    runs = select(read("convergence"), "masks == 'edge' and passes == passes.max()")
    if len(runs):
        last = runs.iloc[0]
        ours = f"{last['passes']:,} passes give {last['mean']:.3f} and {last['variance']:.3f} times them"
        claim = claim.found(ours, max(abs(last["mean"] - 1), abs(last["variance"] - 1)) < 0.05)
    yield claim


def _covariances(read: ReadTable) -> Iterator[Claim]:
    bounds = Claim("Cauchy-Schwarz bounds enclose the variance", "no number", WORKINGS)
    ignoring = Claim("Covariances can simply be ignored (the heads keep half their variance)", "no number", WORKINGS)
    table = read("bounds")
    if len(table):
        medians = table.pivot_table("relative_variance", ["layer", "masks"], "covariance")
        ratios = medians.div(medians["exact"], axis=0)
        heads = ratios.loc[table["layer"].max()]  # a row for each kind of mask
        ours = "at the heads, {lower:.2g} and {upper:.3g} times it, for edge masks".format_map(heads.loc["edge"])
        bounds = bounds.found(ours, ratios["lower"].round(9).max() <= 1 <= ratios["upper"].round(9).min())
        ours = "they keep {edge:.0%} for edge masks, and {node:.0%} for node masks".format_map(heads["ignored"])
        ignoring = ignoring.found(ours, heads["ignored"].min() >= 0.5)
    yield from (bounds, ignoring)


def _cost(read: ReadTable) -> Iterator[Claim]:
    saving = Claim("One pass is far cheaper than 100 (at least 10 times)", "1 pass for 100", WORKINGS)
    growth = Claim(
        "The cost is linear in the edges if covariances are ignored, and at most quadratic", "no number", WORKINGS
    )
    table = select(read("dropout-speed"), "device == device.iloc[-1]")
    if len(table):
        speedups, times = (table.pivot_table(column, "sums", "contestant") for column in ("speedup", "value"))
        ours = f"{span(speedups['ignored'], '.0f')} times if ignored; {span(speedups['exact'], '.2f')} if exact"
        saving = saving.found(ours, speedups["ignored"].max() >= 10)
        if len(times) > 1:
            power = {name: np.polyfit(3 * np.log(times.index), np.log(times[name]), 1)[0] for name in times}
            ours = f"time goes with the edges to the power {power['ignored']:.2f}, and {power['exact']:.2f} if exact"
            growth = growth.found(ours, power["ignored"] < 1.1 and power["exact"] < 2.1)
    yield from (saving, growth)


def _accuracy(read: ReadTable) -> Iterator[Claim]:
    claim = Claim("A RAT-SPN classifies MNIST (at least 96%)", "about 97%, on the authors' poster", OUTLIERS)
    runs = select(read("classifiers"), "dataset == 'mnist' and classes == 10 and train_p > 0")
    if len(runs):
        accuracy = runs["test_accuracy"]
        claim = claim.found(f"{span(accuracy, '.1%')} over {len(runs)} runs", accuracy.min() >= 0.96)
    yield claim


def _outliers(read: ReadTable) -> Iterator[Claim]:
    theirs = SLIDES.transpose()
    plain, gain = theirs[PLAIN], theirs[TDI] - theirs[PLAIN]
    share = gain / (theirs[MONTE_CARLO] - plain)
    listed = [
        Claim("Circuits are overconfident on outliers (an area below 50)", span(plain, ".1f"), OUTLIERS),
        Claim("TDI raises the area on outliers remarkably (by 10 or more)", span(gain, "+.1f"), OUTLIERS),
        Claim("TDI detects outliers better (ROC AUC up by 0.01 on average)", "not measured", OUTLIERS),
        Claim("TDI is competitive with Monte Carlo (three quarters of its gain in area)", span(share, ".0%"), OUTLIERS),
        Claim("The Taylor posterior is effective (nearer to Monte Carlo than the plain one)", "no number", OUTLIERS),
    ]
    table = at_training_rate(read("outliers"))
    if len(table):
        means: Any = table.groupby(["method", "pair"]).mean(numeric_only=True)
        plain_runs, tdi = means.loc[PLAIN], means.loc[TDI]
        tdi_gain, sampled_gain = tdi - plain_runs, means.loc[MONTE_CARLO] - plain_runs
        our_share = tdi_gain["area_out"] / sampled_gain["area_out"]
        ratios = pd.concat([tdi[column] / plain_runs[column] for column in ("distance_in", "distance_out")])
        left = (tdi["left_simplex_in"] + tdi["left_simplex_out"]) / (tdi["images_in"] + tdi["images_out"])
        areas = f"{span(tdi_gain['area_out'], '+.1f')}; Monte Carlo {span(sampled_gain['area_out'], '+.1f')}"
        detection = f"{span(tdi_gain['roc_auc'], '+.3f')}; Monte Carlo {span(sampled_gain['roc_auc'], '+z.3f')}"
        distance = f"{span(ratios, '.2f')} times the plain distance; {span(left, '.1%')} of the images leave [0, 1]"
        found = [
            (span(plain_runs["area_out"], ".1f"), plain_runs["area_out"].max() < 50),
            (areas, tdi_gain["area_out"].min() >= 10),
            (detection, tdi_gain["roc_auc"].mean() >= 0.01),
            (span(our_share, ".0%"), our_share.min() >= 0.75),
            (distance, ratios.max() < 1),
        ]
        listed = [claim.found(*evidence) for claim, evidence in zip(listed, found, strict=True)]
    yield from listed


def _without_dropout(read: ReadTable) -> Iterator[Claim]:
    claim = Claim("The area rises by 10, and competitively, if training had no dropout", "not measured", OUTLIERS)
    table = select(read("outliers"), "train_p == 0 and dataset != 'svhn'")
    if len(table):
        areas = table.groupby("method")["area_out"].mean()
        gains = areas - areas[PLAIN]
        ours = f"{gains[TDI]:+.1f}; Monte Carlo {gains[MONTE_CARLO]:+.1f}"
        claim = claim.found(ours, gains[TDI] >= max(10, 0.75 * gains[MONTE_CARLO]))
    yield claim


def _svhn(read: ReadTable) -> Iterator[Claim]:
    claim = Claim("The table on SVHN (each area within 5)", "below", OUTLIERS)
    off = (svhn_areas(read("outliers")).loc[SLIDES.index] - SLIDES).abs().to_numpy()
    if not np.isnan(off).any():  # every cell has run
        claim = claim.found(f"off by at most {off.max():.1f}", off.max() <= 5)
    yield claim


def _shift(read: ReadTable) -> Iterator[Claim]:
    kinds = [
        ("rotation", "shift == 'rotation'", "is retained (within 1 point)", -0.01),
        ("corruption", "shift != 'rotation'", "is higher (by 1 point)", 0.01),
    ]
    for kind, query, wanted, least_gain in kinds:
        entropy = Claim(f"Under {kind}, TDI's entropy rises more (by 0.05 more on average)", "curves", SHIFT)
        accuracy = Claim(f"Under {kind}, TDI's accuracy {wanted}", "curves", SHIFT)
        table = select(read("shift"), query)
        if len(table):
            before = table.query("severity == 0").groupby("method").mean(numeric_only=True)
            after = table.query("severity > 0").groupby("method").mean(numeric_only=True)
            rise, right = after["median_entropy"] - before["median_entropy"], after["accuracy"]
            ours = f"the median rises by {rise[TDI]:.3f}; plain {rise[PLAIN]:.3f}, Monte Carlo {rise[MONTE_CARLO]:.3f}"
            entropy = entropy.found(ours, rise[TDI] - rise[PLAIN] >= 0.05)
            ours = f"{right[TDI]:.1%} on average; plain {right[PLAIN]:.1%}, Monte Carlo {right[MONTE_CARLO]:.1%}"
            accuracy = accuracy.found(ours, right[TDI] - right[PLAIN] >= least_gain)
        yield from (entropy, accuracy)
