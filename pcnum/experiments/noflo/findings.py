"""Our own experiments around the NoFlo paper, in words and tables. The paper claims none of this."""

from collections.abc import Iterator

import pandas as pd

from pcnum.datasets.catalog import EMNIST_PART
from pcnum.experiments.claim import NOT_RUN, Cells, Experiment, ReadTable, count, select, span
from pcnum.experiments.noflo.cost import TERMS, fit_cost_model
from pcnum.experiments.noflo.paper import (
    CELL,
    PAIR,
    ROUNDING,
    SCHEMES,
    SETS,
    SPARSE_HCLT,
    comparable,
    paper_gaps,
    prefer_normal,
    slip_table,
    summarise,
)
from pcnum.experiments.noflo.run import with_init
from pcnum.experiments.noflo.slips import SLIPS, SUSPECT

UNDERFLOW, COST, TIME = "01-circuits-and-underflow", "03-cost-model", "04-structures-time-and-memory"
DENSITY, ABLATION = "05-density-tables", "06-ablation-and-answer"
_TITLES = SETS | {EMNIST_PART: "a part of EMNIST MNIST"}
_RUN_COLUMNS = {
    "dataset": "Data set",
    "tree": "Tree",
    "components": "C",
    "scheme": "Scheme",
    "recipe": "Recipe",
    "init": "Start",
    "lr": "lr",
    "smoothing": "Smoothing",
    "seed": "Seed",
    "validation_bpd": "Validation bpd",
    "test_bpd": "Test bpd",
    "epochs": "Kept epoch",
    "certified_error": "Error (nats)",
    "total_mass": "Mass − 1",
}


def _number(value: float | None, form: str) -> str:
    return NOT_RUN if value is None or pd.isna(value) else format(value, form)


def _slip(read: ReadTable) -> Iterator[Experiment | Cells]:
    table = slip_table(read("density"))
    table["gain"] = (table["correct"] - table["slip"]).astype(float)
    ran = table.dropna(subset="gain")

    question = "Would one slip in NoFlo's code, a sum for a product where three regions merge, give the paper's gap?"
    experiment = Experiment(question, ABLATION, main=True, figure="two-columns")
    if len(ran):
        near = ((ran["gain"] - ran["gap"]).abs() <= 2 * ROUNDING).sum()
        experiment = experiment.found(
            f"on correctly trained weights it gains {span(ran['gain'], '.3f')} bpd, where the paper's gap is "
            f"{span(ran['gap'], '.2f')}; the two agree within the paper's rounding in {near} of "
            f"{count(len(ran), 'pair')} of cells. That cannot show what the authors' unpublished code does"
        )
    yield experiment

    experiment = Experiment("Does the slip's gain grow with C, as the paper's gap does on MNIST in Table 3?", ABLATION)
    along_c = "table == 3 and dataset == 'mnist'"
    gains = ran.query(along_c).set_index("components")["gain"]
    if len(gains):
        theirs = paper_gaps().query(along_c).set_index("components")["gap"]
        parts = [f"C = {c}: {_number(gains.get(c), '.3f')} (the paper's {gap:.2f})" for c, gap in theirs.items()]
        experiment = experiment.found("; ".join(parts))
    yield experiment

    columns = {
        "Table": table["table"],
        "Data set": table["dataset"].replace(SETS),
        "C": table["components"],
        "Its LogSumExp": table["LogSumExp"].map("{:.2f}".format),
        "Ours, correct": table["correct"].apply(_number, form=".3f"),
        "Its NoFlo": table["NoFlo"].map("{:.2f}".format),
        "Ours, with the slip": table["slip"].apply(_number, form=".3f"),
        "Its gap": table["gap"].map("{:.2f}".format),
        "The slip's gain": table["gain"].apply(_number, form=".3f"),
        "Runs": table["runs"].fillna(0).astype(int),
    }
    caption = (
        "All runs start from normal logits, and are scored on the whole test set. “Correct” is the mean over the runs "
        "that `LogSumExp` or `NoFlo` trained, and “with the slip” scores the same weights with "
        "[a ⊙ (b + c) in three-way merges](noflo.md#the-gap)."
    )
    yield Cells("Our slip beside the paper's two columns", caption, pd.DataFrame(columns), own=True)


def _trained_with_slip(read: ReadTable) -> Iterator[Experiment]:
    experiment = Experiment("What does a circuit score if the slip also trains it?", ABLATION)
    runs = comparable(read("density")).query(f"scheme == '{SUSPECT.name}' and init == 'normal' and cut_at == 0")
    cells = runs.groupby(PAIR, as_index=False)[["test_bpd", "correct_bpd"]].mean().merge(paper_gaps())
    form = (
        "on {dataset} at C = {components} (Table {table}), {test_bpd:.3f} bpd by the slip and {correct_bpd:.3f} in "
        "truth, where the paper has {NoFlo:.2f} for NoFlo and {LogSumExp:.2f} for LogSumExp"
    )
    parts = [form.format_map(cell) for cell in cells.replace({"dataset": SETS}).to_dict("records")]
    yield experiment.found("; ".join(parts) or NOT_RUN)


def _mass(read: ReadTable) -> Iterator[Experiment]:
    experiment = Experiment("Do the slip's “probabilities” sum to 1?", ABLATION)
    rows = select(
        read("mass"), f"scheme == 'NoFlo' and evaluated_with == '{SUSPECT.name}' and evaluated_in == 'float64'"
    )
    if len(rows):
        parts = [
            f"to {span(totals, ',.4g')} over all binary {str(pixels).replace('x', '×')} patches"
            for pixels, totals in rows.groupby("pixels")["total_mass"]
        ]
        experiment = experiment.found(f"they sum {', and '.join(parts)}")
    yield experiment


def _other_slips(read: ReadTable) -> Iterator[Cells]:
    rows, table = select(read("slips"), "evaluated_in == 'float64' and pixels == '28x28'"), pd.DataFrame()
    if len(rows):
        rows = prefer_normal(rows.query("recipe == 'paper'"), PAIR).merge(paper_gaps())
    if len(rows):
        cells = ["table", "dataset", "components", "init", "gap"]
        gains = rows.pivot_table("gain_bpd", cells, "evaluated_with").reindex(columns=[slip.name for slip in SLIPS])
        gains = gains.map(_number, form="z.3f").rename(columns="`{}`".format).reset_index()
        gains = gains.sort_values(cells[:3], ascending=[False, False, True])
        table = gains.assign(dataset=gains["dataset"].replace(SETS), gap=gains["gap"].map("{:.2f}".format))
        table = table.rename(columns=_RUN_COLUMNS | {"table": "Table", "gap": "Its gap"})
    caption = (
        "The bpd that each [slip](noflo.md#the-gap) gains over `LogSumExp` on the same weights, in float64 on the "
        "first test images."
    )
    yield Cells("Every slip that we tried", caption, table, own=True)


def _start(read: ReadTable) -> Iterator[Experiment]:
    experiment = Experiment("What does the start do? The paper states none", DENSITY)
    cells = summarise(read("density")).query(f"scheme in {SCHEMES} and cut_at == 0")
    both = cells.query("init == 'uniform'").merge(cells.query("init == 'normal'"), on=CELL, suffixes=("_uniform", ""))
    if len(both):
        change = span(both["bpd_uniform"] - both["bpd"], "+.3f")
        experiment = experiment.found(f"uniform logits in place of normal ones change the bpd by {change}")
    yield experiment


def _emnist_part(read: ReadTable) -> Iterator[Experiment]:
    question = "Is there a gap on [a part of EMNIST MNIST](data.md#a-part-of-emnist)? It is no cell of the paper's"
    runs = comparable(read("density")).query(f"dataset == '{EMNIST_PART}' and scheme in {SCHEMES} and cut_at == 0")
    parts = []
    for (tree, components), same in runs.query("init == 'normal' and lr == 0.05").groupby(["tree", "components"]):
        bpd, gain = same.groupby("scheme")["test_bpd"].mean(), (same["correct_bpd"] - same["slip_bpd"]).mean()
        scores = " and ".join(f"{_number(bpd.get(scheme), '.4f')} with {scheme}" for scheme in SCHEMES)
        parts.append(f"on `{tree}` at C = {components}, {scores}; the slip gains {_number(gain, '.3f')}")
    yield Experiment(question, DENSITY).found("; ".join(parts) or NOT_RUN)


def _recipes(read: ReadTable) -> Iterator[Experiment]:
    """Of our recipes, the one that did best on the validation images, so that the test set chooses nothing."""
    question = "Can a correct circuit with a recipe of ours pass sparse HCLT's published test bpd?"
    task = f"pixels == '28x28' and categories == 256 and scheme not in {[slip.name for slip in SLIPS]}"
    density, parts = read("density"), {}
    for name, published in SPARSE_HCLT.items():
        runs = select(density, f"recipe != 'paper' and dataset == '{name}' and {task}")
        if len(runs):
            settings = runs.groupby(["recipe", "tree", "components", "lr", "smoothing", "max_epochs"], as_index=False)
            means = settings.agg(validation=("validation_bpd", "mean"), bpd=("test_bpd", "mean"))
            best = means.sort_values("validation").iloc[0]
            answer = "yes" if best["bpd"] < published else "no"
            if abs(best["bpd"] - published) <= ROUNDING:
                answer = "it is level within the rounding"
            parts[name] = (
                f"{answer}, {best['bpd']:.3f} against {published:.2f} "
                f"(`{best['recipe']}` on `{best['tree']}` at C = {best['components']})"
            )
    ours = "; ".join(f"on {SETS[name]} {parts.get(name, NOT_RUN)}" for name in SPARSE_HCLT) if parts else NOT_RUN
    yield Experiment(question, DENSITY, ours, main=True, figure="recipes")


def _cost_model(read: ReadTable) -> Iterator[Experiment]:
    experiment = Experiment("Can [a model with memory traffic](noflo.md#time-and-memory) predict a step's time?", COST)
    cost = select(read("cost"), "device == device.iloc[-1]")
    if len(cost) and (cost["role"] == "fitted").sum() >= len(TERMS):
        table = fit_cost_model(cost)[0].query("role == 'held out'")
        ours, theirs = (span(table[column] / table["step_ms"] - 1, "+z.0%") for column in ("model_ms", "paper_ms"))
        experiment = experiment.found(
            f"at sizes that were held out it is off by {ours}, and Equation 24, scaled to suit, by {theirs} "
            f"({cost['hardware'].iloc[0]})"
        )
    yield experiment


def _runs(read: ReadTable) -> Iterator[Cells]:
    density = with_init(read("density"))
    caption = (
        "[These recipes](noflo.md#a-better-recipe) are ours, and each has its own start. For EM, `lr` is the first "
        "step. “Error” is the largest distance from the certified reference on the first 32 test images, and † marks a "
        "run that its limit on epochs stopped."
    )
    table = _listed(select(density, "recipe != 'paper'"), without=["init"])
    yield Cells("Every run of our own recipes", caption, table, own=True)
    caption = (
        f"The columns are as above. A run that `{SUSPECT.name}` trained is scored by that slip too, so its bpd is not "
        "a true one, as its error shows."
    )
    table = _listed(select(density, "recipe == 'paper'"), without=["recipe", "smoothing", "validation_bpd"])
    yield Cells("Every run of the paper's recipe", caption, table, own=True)


def _listed(runs: pd.DataFrame, without: list[str]) -> pd.DataFrame:
    if runs.empty:
        return runs
    runs = runs.sort_values(["dataset", "recipe", "init", "tree", "components", "lr", "scheme", "seed"])
    capped = runs["stopped_by"].map({"max_epochs": " †"}).fillna("")
    runs = runs.assign(
        dataset=runs["dataset"].replace(_TITLES),
        validation_bpd=runs["validation_bpd"].map("{:.4f}".format),
        test_bpd=runs["test_bpd"].map("{:.4f}".format),
        epochs=runs.apply("{kept_epoch} of {epochs}".format_map, axis=1) + capped,
        certified_error=runs["certified_error"].map("{:.0e}".format),
        total_mass=(runs["total_mass"] - 1).map("{:.0e}".format),
    )
    return runs[list(_RUN_COLUMNS)].drop(columns=without).rename(columns=_RUN_COLUMNS)


SECTIONS = (_slip, _trained_with_slip, _mass, _other_slips, _start, _emnist_part, _recipes, _cost_model, _runs)
