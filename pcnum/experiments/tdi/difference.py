"""The paper's Figure 3: the outliers that a threshold flags, less the inliers. It shares Figure 1's runs."""

import pandas as pd

from pcnum import plots
from pcnum.experiments.experiment import Claim, Experiment, Results, effect_verdict, overall, span
from pcnum.experiments.tdi.flagged import curves, detections, jobs, own_jobs, ranges
from pcnum.experiments.tdi.trainings import NO_DROPOUT, Curves, by_training, judged, seeds_range, setting, shown
from pcnum.uncertainty.comparison import TDI

_PAPERS_GAIN = (28.7 + 21.8) - (13.2 + 10.2)  # the paper's two errors for the plain circuit, less those for TDI


def caption(results: Results) -> str:
    rows = shown(detections(results))
    return (
        "The percentage of outliers flagged less that of the inliers, as in the TDI paper's Figure 3, which is on "
        "SVHN. A dot marks each peak over all thresholds, and a higher one means fewer errors "
        f"({ranges(rows, 'best_difference', '.1f')}). {setting(rows)}"
    )


def table(results: Results) -> pd.DataFrame:
    """Every training, and not only the one that is drawn."""
    rows = by_training(detections(results)).drop_duplicates(["training", "set", "method"])
    rows = pd.concat([runs for _, runs in rows.groupby(["training", "set"], sort=False)], ignore_index=True)
    columns = {
        "Training": "{training}",
        "Outliers": "{set}",
        "Method": "{method}",
        "Accuracy": "{accuracy:.1%}",
        "Area, inliers": "{area_in:.1f}",
        "Area, outliers": "{area_out:.1f}",
        "ROC AUC": "{roc_auc:.3f}",
        "Peak": "{best_difference:.1f}",
        "Its threshold": "{best_threshold:.2g}",
    }
    return pd.DataFrame({name: rows.apply(form.format_map, axis=1) for name, form in columns.items()})


def _balanced(results: Results) -> tuple[str, str]:
    rows = results.rows("detection", standardised="own")

    def evidence(found: Curves) -> tuple[str, str]:
        plain, tdi, verdicts = found[NO_DROPOUT], found[TDI], []
        for column, enough in {"best_difference": _PAPERS_GAIN, "best_threshold": 0.0}.items():
            gain, spread = tdi[column] - plain[column], seeds_range(rows, column, "outliers")
            verdicts += [effect_verdict(gain[name], spread[name], enough=enough) for name in gain.index]
        points = span(tdi["best_difference"] - plain["best_difference"], "+.1f")
        places = f"{span(tdi['best_threshold'], '.2g')} against {span(plain['best_threshold'], '.2g')}"
        return f"{points} points, at {places}", overall(verdicts)

    return judged(rows, "outliers", [NO_DROPOUT, TDI], evidence)


_CLAIM = Claim(
    "TDI, Figure 3",
    "TDI tells outliers from inliers with fewer errors, at a higher threshold",
    f"On SVHN, a peak of {_PAPERS_GAIN:+.1f} points, at 0.6 against 0.05",
)
EXPERIMENT = Experiment(
    name="tdi-figure-3",
    notebook="08-tdi-out-of-distribution",
    jobs=jobs,
    own_jobs=own_jobs,
    draw=lambda results: plots.flagged_difference(curves(results)),
    caption=caption,
    table=table,
    claims=lambda results: [_CLAIM.tested(_balanced, results)],
)
