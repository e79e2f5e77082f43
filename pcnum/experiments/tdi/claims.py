"""The slides' claims beside the results. Each says what would count as reproduced, and is judged from the tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from pcnum.experiments.claim import Claim, Tables, judge, select
from pcnum.experiments.tdi.run import MONTE_CARLO, PLAIN, TDI
from pcnum.experiments.tdi.tables import SLIDES, svhn_areas, usual
from pcnum.io.files import StrPath

WORKINGS, OUTLIERS, SHIFT = "07-tdi-how-it-works", "08-tdi-out-of-distribution", "09-tdi-shift"


def claims(results: StrPath) -> pd.DataFrame:
    return judge(results, (_formulas, _cost, _outliers, _shift)).rename(columns={"the paper's": "the slides'"})


def _span(values: Any, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (values.min(), values.max())))


def _formulas(read: Tables) -> Iterator[Claim]:
    claim = Claim(
        "The closed forms are dropout's mean and variance (within 5% of sampled edge masks)", "exact", WORKINGS
    )
    runs = select(read("convergence"), "masks == 'edge' and passes == passes.max()")
    if len(runs):
        last = runs.iloc[0]
        ours = f"{last['passes']:,} passes give {last['mean']:.3f} and {last['variance']:.3f} times them"
        claim = claim.found(ours, max(abs(last["mean"] - 1), abs(last["variance"] - 1)) < 0.05)
    yield claim
    bounds = Claim("Cauchy-Schwarz bounds enclose the variance", "no number", WORKINGS)
    ignoring = Claim("Covariances can simply be ignored (the heads keep half their variance)", "no number", WORKINGS)
    table = read("bounds")
    if len(table):
        medians = table.pivot_table("relative_variance", ["layer", "masks"], "covariance")
        ratios = medians.div(medians["exact"], axis=0)
        heads = ratios.loc[table["layer"].max()].T
        ours = f"at the heads, {heads['edge']['lower']:.2g} and {heads['edge']['upper']:.3g} times it, for edge masks"
        bounds = bounds.found(ours, ratios["lower"].round(9).max() <= 1 <= ratios["upper"].round(9).min())
        ours = "they keep {edge:.0%} for edge masks, and {node:.0%} for node masks".format_map(heads.T["ignored"])
        ignoring = ignoring.found(ours, heads.loc["ignored"].min() >= 0.5)
    yield from (bounds, ignoring)


def _cost(read: Tables) -> Iterator[Claim]:
    saving = Claim("One pass is far cheaper than 100 (at least 10 times)", "1 pass for 100", WORKINGS)
    growth = Claim(
        "The cost is linear in the edges if covariances are ignored, and at most quadratic", "no number", WORKINGS
    )
    table = select(read("dropout-speed"), "device == device.iloc[-1]")
    if len(table):
        speedups, times = (table.pivot_table(column, "sums", "contestant") for column in ("speedup", "value"))
        ours = f"{_span(speedups['ignored'], '.0f')} times if ignored; {_span(speedups['exact'], '.2f')} if exact"
        saving = saving.found(ours, speedups["ignored"].max() >= 10)
        if len(times) > 1:
            power = {name: np.polyfit(3 * np.log(times.index), np.log(times[name]), 1)[0] for name in times}
            ours = f"time goes with the edges to the power {power['ignored']:.2f}, and {power['exact']:.2f} if exact"
            growth = growth.found(ours, power["ignored"] < 1.1 and power["exact"] < 2.1)
    yield from (saving, growth)


def _outliers(read: Tables) -> Iterator[Claim]:
    claim = Claim("A RAT-SPN classifies MNIST (at least 96%)", "about 97%, on the authors' poster", OUTLIERS)
    runs = select(read("classifiers"), "dataset == 'mnist' and classes == 10 and train_p > 0")
    if len(runs):
        accuracy = runs["test_accuracy"]
        claim = claim.found(f"{_span(accuracy, '.1%')} over {len(runs)} runs", accuracy.min() >= 0.96)
    yield claim
    outliers = read("outliers")
    plain, gain = SLIDES.loc[PLAIN], SLIDES.loc[TDI] - SLIDES.loc[PLAIN]
    share = gain / (SLIDES.loc[MONTE_CARLO] - plain)
    listed = [
        Claim("Circuits are overconfident on outliers (an area below 50)", _span(plain, ".1f"), OUTLIERS),
        Claim("TDI raises the area on outliers remarkably (by 10 or more)", _span(gain, "+.1f"), OUTLIERS),
        Claim("TDI detects outliers better (ROC AUC up by 0.01 on average)", "not measured", OUTLIERS),
        Claim(
            "TDI is competitive with Monte Carlo (three quarters of its gain in area)", _span(share, ".0%"), OUTLIERS
        ),
        Claim("The Taylor posterior is effective (nearer to Monte Carlo than the plain one)", "no number", OUTLIERS),
    ]
    table = usual(outliers)
    if len(table):
        means: Any = table.groupby(["method", "pair"]).mean(numeric_only=True)
        none, tdi, sampled = (means.loc[method] for method in (PLAIN, TDI, MONTE_CARLO))
        raised, share = tdi - none, (tdi - none)["area_out"] / (sampled - none)["area_out"]
        ratios = pd.concat([tdi[column] / none[column] for column in ("distance_in", "distance_out")])
        left = (tdi["left_simplex_in"] + tdi["left_simplex_out"]) / (tdi["images_in"] + tdi["images_out"])
        found = [
            (_span(none["area_out"], ".1f"), none["area_out"].max() < 50),
            (
                f"{_span(raised['area_out'], '+.1f')}; Monte Carlo {_span((sampled - none)['area_out'], '+.1f')}",
                raised["area_out"].min() >= 10,
            ),
            (
                f"{_span(raised['roc_auc'], '+.3f')}; Monte Carlo {_span((sampled - none)['roc_auc'], '+z.3f')}",
                raised["roc_auc"].mean() >= 0.01,
            ),
            (_span(share, ".0%"), share.min() >= 0.75),
            (
                f"{_span(ratios, '.2f')} times the plain distance; {_span(left, '.1%')} of the images leave [0, 1]",
                ratios.max() < 1,
            ),
        ]
        listed = [claim.found(*evidence) for claim, evidence in zip(listed, found, strict=True)]
    yield from listed
    claim = Claim("The area rises by 10, and competitively, if training had no dropout", "not measured", OUTLIERS)
    table = select(outliers, "train_p == 0 and dataset != 'svhn'")
    if len(table):
        areas = table.groupby("method")["area_out"].mean()
        gains = areas - areas[PLAIN]
        ours = f"{gains[TDI]:+.1f}; Monte Carlo {gains[MONTE_CARLO]:+.1f}"
        claim = claim.found(ours, gains[TDI] >= max(10, 0.75 * gains[MONTE_CARLO]))
    yield claim
    claim = Claim("The table on SVHN (each area within 5)", "below", OUTLIERS)
    off = (svhn_areas(outliers).loc[SLIDES.index] - SLIDES).abs().to_numpy()
    if not np.isnan(off).any():  # every cell has run
        claim = claim.found(f"off by at most {off.max():.1f}", off.max() <= 5)
    yield claim


def _shift(read: Tables) -> Iterator[Claim]:
    for kind, query in (("rotation", "shift == 'rotation'"), ("corruption", "shift != 'rotation'")):
        entropy = Claim(f"Under {kind}, TDI's entropy rises more (by 0.05 more on average)", "curves", SHIFT)
        wanted, least = (
            ("is retained (within 1 point)", -0.01) if kind == "rotation" else ("is higher (by 1 point)", 0.01)
        )
        accuracy = Claim(f"Under {kind}, TDI's accuracy {wanted}", "curves", SHIFT)
        table = select(read("shift"), query)
        if len(table):
            means: Any = table.groupby([table["severity"] > 0, "method"]).mean(numeric_only=True)
            rise, right = (means.loc[True] - means.loc[False])["median_entropy"], means.loc[True]["accuracy"]
            ours = f"the median rises by {rise[TDI]:.3f}; plain {rise[PLAIN]:.3f}, Monte Carlo {rise[MONTE_CARLO]:.3f}"
            entropy = entropy.found(ours, rise[TDI] - rise[PLAIN] >= 0.05)
            ours = f"{right[TDI]:.1%} on average; plain {right[PLAIN]:.1%}, Monte Carlo {right[MONTE_CARLO]:.1%}"
            accuracy = accuracy.found(ours, right[TDI] - right[PLAIN] >= least)
        yield from (entropy, accuracy)
