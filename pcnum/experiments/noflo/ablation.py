"""Figure 4: train with one scheme, and evaluate the same weights with each."""

from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pcnum.arithmetic.schemes import Linear, LogSumExp, NoFlo
from pcnum.datasets.catalog import SAMPLE
from pcnum.experiments.experiment import NOT_RUN, Claim, Experiment, Results, count, effect_verdict, overall
from pcnum.experiments.noflo.paper import BPD, ROUNDING, SCHEMES, mean, paper_pairs
from pcnum.experiments.noflo.run import DIGITS, DTYPES, SETTINGS, Run, differences, with_own
from pcnum.experiments.noflo.slips import SUSPECT
from pcnum.experiments.sweep import Place, Tables
from pcnum.plots.style import PAPER, facets, legend, literal, origin, require, style
from pcnum.reference.exact import reference_log_likelihood

MPMATH_IMAGES = 2
_WIDEST_FOR_MPMATH = 64  # its time grows with C², to several minutes an image at 256
_PIXELS = 28 * 28
_BAR = [name for name in SETTINGS if name != "seed"]  # what a bar's runs have in common


@dataclass(frozen=True)
class Ablation(Run):
    """Evaluate the test set with each scheme in each dtype. Errors are the largest on the first images, in nats.

    `lost` counts the images whose likelihood is 0, or subnormal in `Linear`. `survivors_error` is the largest distance
    from float64 `LogSumExp` on the others. A wide circuit meets the certified reference alone.
    """

    table: ClassVar[str] = "ablation"

    def perform(self, place: Place) -> Tables:
        run, schemes = self.train(place), with_own([NoFlo(), LogSumExp(), Linear(), SUSPECT], place)
        slow_truth: np.ndarray = np.full(MPMATH_IMAGES, np.nan)
        if self.components <= _WIDEST_FOR_MPMATH:
            slow_truth = np.array(reference_log_likelihood(run.circuit, run.test[:MPMATH_IMAGES], DIGITS), float)
        cases = product(schemes, DTYPES)
        scores = {(scheme.name, dtype): run.log_p(run.test, scheme, dtype) for scheme, dtype in cases}
        rows = []
        for (name, dtype), log_p in scores.items():
            survived = log_p > (np.log(float(np.finfo(dtype).tiny)) if name == "Linear" else -np.inf)
            distances = pd.Series(log_p - scores["LogSumExp", "float64"]).abs()
            row = {
                "evaluated_with": name,
                "evaluated_in": dtype,
                "test_bpd": run.bpd(log_p),
                "certified_error": run.certified_error(log_p),
                "mpmath_error": np.abs(log_p[:MPMATH_IMAGES] - slow_truth).max(),
                "images": len(log_p),
                "lost": int((~survived).sum()),
                "survivors_error": distances[survived].max(),
            }
            rows.append(row)
        return {self.table: pd.DataFrame(rows).assign(source=run.source)}


def jobs(profile: str, device: str = "cpu") -> list[Ablation]:
    if profile == "quick":
        return [Ablation(SAMPLE, components=4, scheme=scheme, max_epochs=1) for scheme in SCHEMES]
    sizes = [(64, "float32"), (128, "float32"), (256, "float32"), (64, "float64")] if profile == "full" else []
    return [Ablation("mnist", components=c, scheme=name, dtype=dtype) for (c, dtype), name in product(sizes, SCHEMES)]


def _bars(results: Results) -> pd.DataFrame:
    """Each circuit in the dtype that trained it. Among the paper's own runs, one that is missing has an empty row."""
    rows = results.rows("ablation")
    rows = rows[(rows["evaluated_in"] == rows["dtype"]) & rows["evaluated_with"].isin([*SCHEMES, *rows["scheme"]])]
    require(rows)
    bars = rows.groupby([*_BAR, "evaluated_with"], sort=False)["test_bpd"].agg(mean).reset_index()
    planned = pd.DataFrame([job.settings for job in jobs("full")])[_BAR]
    if len(bars.merge(planned)):
        bars = pd.concat([bars, planned[~planned.apply(tuple, axis=1).isin(bars[_BAR].apply(tuple, axis=1))]])
    others = differences(bars, [name for name in _BAR if name not in ("components", "scheme")])
    return bars.assign(label=["\n".join([str(c), *words]) for c, words in zip(bars["components"], others, strict=True)])


def draw(results: Results) -> Figure:
    bars = _bars(results)
    labels = list(bars.sort_values(["dtype", "components"])["label"].unique())
    schemes = list(bars["evaluated_with"].dropna().unique())
    width = 0.8 / len(schemes)
    figure, panels = facets(bars.assign(title="trained with " + bars["scheme"]), "title", height=2.3, sharey=True)
    for panel, rows in panels:
        for number, scheme in enumerate(schemes):
            own = rows[rows["evaluated_with"] == scheme]
            x = own["label"].map(labels.index) + width * (number + 0.5) - 0.4
            heights = own["test_bpd"].where(np.isfinite(own["test_bpd"]), 0)  # an infinity shows in the label alone
            drawn = panel.bar(x, heights, 0.92 * width, color=style(scheme)["color"])
            panel.bar_label(drawn, own["test_bpd"].map("{:.4f}".format), padding=2, rotation=90, size=7.5)
        ran = rows.dropna(subset="evaluated_with")["label"].map(labels.index)
        for place in set(range(len(labels))) - set(ran):
            panel.text(place, 0.04, NOT_RUN, transform=panel.get_xaxis_transform(), ha="center", color=PAPER)
        panel.set_xticks(range(len(labels)), map(literal, labels))
        panel.set(xlabel="components, C", xlim=(-0.6, len(labels) - 0.4))
        panel.margins(y=0.4)
    panels[0][0].set_ylabel(BPD)
    swatch = {"linewidth": 5, "solid_capstyle": "butt"}
    legend(figure, [], {literal(f"evaluated with {s}"): swatch | {"color": style(s)["color"]} for s in schemes})
    return figure


def _gaps(results: Results, dtype: str) -> pd.DataFrame:
    """For each circuit, `gap` is LogSumExp's bpd less NoFlo's, and `rounding` what a sum over the pixels can lose."""
    rows = results.rows("ablation", evaluated_with=SCHEMES, evaluated_in=dtype)
    bpd = rows.groupby([*SETTINGS, "evaluated_with"])["test_bpd"].agg(mean).unstack()
    rounding = _PIXELS * float(np.finfo(dtype).eps) * bpd["NoFlo"]
    return pd.DataFrame({"gap": bpd["LogSumExp"] - bpd["NoFlo"], "rounding": rounding})


def _same_weights(results: Results) -> tuple[str, str]:
    single, double = (_gaps(results, dtype) for dtype in DTYPES)
    least = paper_pairs()["gap"].min() - 2 * ROUNDING  # §4.3 studies the cause of the tables' gap
    verdicts = [effect_verdict(*row, published=least) for row in pd.concat([single, double]).to_numpy()]
    largest = [gaps["gap"].abs().max(skipna=False) for gaps in (single, double)]
    ours = f"they differ by at most {largest[0]:.1g} bpd in float32 and {largest[1]:.1g} in float64"
    return f"{ours}, on {count(len(single), 'circuit')}", overall(verdicts)


def caption(results: Results) -> str:
    return (
        "The NoFlo paper's Figure 4: one scheme trains a circuit, and each scheme evaluates the same weights; lower "
        f"is better. The paper has NoFlo below LogSumExp in both panels. Here {_same_weights(results)[0]}. "
        f"{origin(results.rows('ablation')[['source']])}."
    )


def _largest(errors: pd.Series) -> str:
    return f"{errors.max(skipna=False):.2g}"


def table(results: Results) -> pd.DataFrame:
    """The worst over all the circuits. Two schemes that agree might both be wrong, so each meets two references."""
    rows, keys = results.rows("ablation"), ["evaluated_with", "evaluated_in"]
    groups, narrow = rows.groupby(keys, sort=False), rows[rows["components"] <= _WIDEST_FOR_MPMATH]
    errors = groups[["certified_error"]].agg(_largest).join(narrow.groupby(keys)[["mpmath_error"]].agg(_largest))
    errors = errors.assign(lost=(groups["lost"].sum() / groups["images"].sum()).map("{:.0%}".format)).reset_index()
    names = ["Evaluated with", "In", "Nats from the certified value", f"From mpmath, to C = {_WIDEST_FOR_MPMATH}"]
    return errors.astype(object).fillna(NOT_RUN).set_axis([*names, "Images lost"], axis=1)


_CLAIM = Claim("NoFlo, Figure 4", "The same weights get a lower bpd from NoFlo, with 64 bits too", "a plot")
EXPERIMENT = Experiment(
    name="figure-4-float32",
    notebook="06-ablation-and-answer",
    jobs=jobs,
    own_jobs=lambda given: [Ablation.own(given, scheme=scheme.name) for scheme in given["SCHEMES"]],
    draw=draw,
    caption=caption,
    table=table,
    claims=lambda results: [_CLAIM.tested(_same_weights, results)],
    finding="NoFlo against LogSumExp on the same weights",
)
