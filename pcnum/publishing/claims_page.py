"""The claims page, as Markdown."""

import pandas as pd

from pcnum.experiments.claim import NOT_RUN
from pcnum.experiments.noflo.claims import claims
from pcnum.experiments.noflo.paper import ROUNDING, SETS, slip_table
from pcnum.experiments.noflo.run import with_init
from pcnum.experiments.profiles import jobs
from pcnum.experiments.sweep import read_table, unfinished
from pcnum.experiments.tdi import claims as tdi
from pcnum.experiments.tdi.tables import pair_scores, slides_table
from pcnum.io.files import StrPath

_RUN_COLUMNS = {
    "dataset": "Data set",
    "tree": "Tree",
    "components": "C",
    "scheme": "Scheme",
    "recipe": "Recipe",
    "start": "Start",
    "lr": "lr",
    "seed": "Seed",
    "test_bpd": "Test bpd",
    "epochs": "Kept epoch",
    "certified_error": "Error (nats)",
    "total_mass": "Mass − 1",
}
TITLE = "# Claims"
_PAGE = """{title}

`pcnum claims` writes this page from the recorded results. {missing}

## The NoFlo paper

[noflo.md](noflo.md) has the method and the explanation. “The paper” is *The Normalized Float Trick: Numerical
Stability for Probabilistic Circuits without the LogSumExp Trick*. Its “cross” is compared with our `neighbor` and its
“neighbor” with our `halves` ([why](noflo.md#the-trees)). Ours is the mean ± the standard deviation over seeds, and a
gap compares runs with the same seed and start.

The paper does not say how it starts its weights. That they start from standard normal logits is [our
inference](noflo.md#the-start). Where no such run is recorded yet, a run from uniform logits is shown and labelled.

{claims}

A bpd counts as reproduced within the paper's rounding, {rounding}, plus two standard errors, and a gap within
{twice}. A deviation, a difference on the same weights or a loss of mass counts from {rounding} bpd. Figure 3 is
judged on the plain path: its exponent within 0.25, and its memory within 15%, without the imports. These are shown and
get no verdict: a bpd from the uniform start, a run that was cut short, a run on a part of a data set, and a CPU's time
for a claim about a GPU.

### Our slip beside the paper's two columns

This is our own experiment, and no claim of the paper. All runs start from normal logits, and are scored on the whole
test set. “Correct” is the mean over the runs that `LogSumExp` or `NoFlo` trained, and “with the slip” scores the same
weights with [a ⊙ (b + c) in three-way merges](noflo.md#the-gap).

{slip}

### The density runs

“Error” is the largest distance from the certified reference on the first 32 test images. For the recipe `em`, `lr` is
the first step. A run that its limit on epochs stopped is marked †. A run that `SumInThreeWay` trained is scored by
that slip too, so its bpd is not a true one, as its error shows.

{runs}

## The TDI slides

[tdi.md](tdi.md) has the method. “The slides” present *Probabilistic Circuits That Know What They Don't Know*
(Ventola, Braun, Yu, Mundt and Kersting, UAI 2023). **Our data sets are others, and our circuits are smaller and
trained differently.** A verdict on a formula carries to any circuit. One on an experiment says whether the effect
appears here too, and cannot confirm or refute the numbers on SVHN. A range spans our pairs of data sets, each with
its mean over seeds.

{tdi}

### The slides' table

The area on outliers, for a circuit trained on SVHN. `pcnum sweep paper --dataset svhn` fills it in, given [the
files](data.md#photos).

{slides}

### Our pairs

Every set is standardised with the training set's statistics. “Distance” is the total variation from a long Monte
Carlo run, and “left [0, 1]” counts the images whose Taylor mean did. Two numbers are for inliers / outliers, and ± is
the deviation over seeds.

{pairs}
"""


def page(results: StrPath) -> str:
    """The claims page for a folder of results."""
    density, outliers = read_table(results, "density"), read_table(results, "outliers")
    pairs = pair_scores(outliers)
    planned = jobs("full")
    left = pd.Series([job.table for job in unfinished(planned, results)]).value_counts(sort=False)
    missing = f"All {len(planned)} jobs of the `full` profile have run."
    if len(left):
        kinds = ", ".join(f"{count} in `{name}`" for name, count in left.items())
        missing = f"Of the {len(planned)} jobs of the `full` profile, {left.sum()} have not run: {kinds}."
    return _PAGE.format(
        title=TITLE,
        rounding=ROUNDING,
        twice=2 * ROUNDING,
        claims=_claims(claims(results)),
        tdi=_claims(tdi.claims(results)),
        slides=_markdown(slides_table(outliers)),
        pairs=_markdown(pairs) if len(pairs) else "None has run.",
        slip=_slip(density),
        runs=_runs(density),
        missing=missing,
    )


def _claims(table: pd.DataFrame) -> str:
    table["notebook"] = [f"[{name[:2]}](../notebooks/{name}.ipynb)" for name in table["notebook"]]
    table["verdict"] = [verdict if verdict == NOT_RUN else f"**{verdict}**" for verdict in table["verdict"]]
    return _markdown(table.rename(columns=str.capitalize))


def _slip(density: pd.DataFrame) -> str:
    table = slip_table(density)

    def ours(column: str) -> pd.Series:
        return table[column].map("{:.3f}".format).where(table[column].notna(), NOT_RUN)

    columns = {
        "Table": table["table"],
        "Data set": table["dataset"].replace(SETS),
        "Our tree": table["tree"],
        "C": table["components"],
        "The paper's LogSumExp": table["LogSumExp"].map("{:.2f}".format),
        "Ours, correct": ours("correct"),
        "The paper's NoFlo": table["NoFlo"].map("{:.2f}".format),
        "Ours, with the slip": ours("slip"),
        "Runs": table["runs"].fillna(0).astype(int),
        "Trained with the slip": ours("trained_with_slip"),
    }
    return _markdown(pd.DataFrame(columns))


def _runs(density: pd.DataFrame) -> str:
    if density.empty:
        return "None has run."
    runs = with_init(density).sort_values(["dataset", "recipe", "init", "tree", "components", "lr", "scheme", "seed"])
    capped = runs["stopped_by"].map({"max_epochs": " †", "patience": ""})
    runs = runs.assign(
        start=runs["init"].mask(runs["recipe"] == "em", "from images"),
        test_bpd=runs["test_bpd"].map("{:.4f}".format),
        epochs=runs.apply("{kept_epoch} of {epochs}".format_map, axis=1) + capped,
        certified_error=runs["certified_error"].map("{:.0e}".format),
        total_mass=(runs["total_mass"] - 1).map("{:.0e}".format),
    )
    return _markdown(runs[list(_RUN_COLUMNS)].rename(columns=_RUN_COLUMNS))


def _markdown(table: pd.DataFrame) -> str:
    rows = [list(table.columns), ["---"] * len(table.columns), *table.astype(str).to_numpy().tolist()]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|").replace("<", "&lt;") for cell in row) + " |" for row in rows
    )
