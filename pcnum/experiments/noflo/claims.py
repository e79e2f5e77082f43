"""The paper's claims beside the results. Every number of ours, and every verdict, is computed from the tables."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from pcnum.arithmetic.schemes import LogSumExp, NoFlo
from pcnum.experiments.claim import Claim, Tables, judge, select
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.noflo.operations import cycles, executed_operations, paper_operations
from pcnum.experiments.noflo.paper import CELL, SCHEMES, beside_the_paper, comparable, our_gaps, paper_gaps
from pcnum.experiments.noflo.profiles import jobs
from pcnum.io.files import StrPath

ROUNDING = 0.005  # bpd; the paper prints two decimals
TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST"}
UNDERFLOW, COST, TIME = "01-circuits-and-underflow", "03-cost-model", "04-structures-time-and-memory"
DENSITY, ABLATION = "05-density-tables", "06-ablation-and-answer"


def claims(results: StrPath) -> pd.DataFrame:
    return judge(results, (_foundations, _gaps, _levels, _costs, _ablation))


def _foundations(read: Tables) -> Iterator[Claim]:
    claim = Claim("§1: plain probabilities underflow, and both tricks avoid that", "no number", UNDERFLOW)
    errors = select(read("precision"), "dtype == 'float32' and layer == layer.max()")
    if len(errors):
        root = errors.set_index("scheme")
        worst, layer = root.loc[SCHEMES, "max_error"].max(), root["first_failed_layer"]["Linear"]
        ours = f"`Linear` fails from layer {layer:.0f} in float32; both are within {worst:.1e} nats"
        claim = claim.found(ours, root.loc["Linear", "max_error"] == math.inf and worst < 1)
    yield claim
    claim = Claim("Proposition 2.3: a layered circuit is a distribution", "mass 1", ABLATION)
    mass = select(read("mass"), f"evaluated_with in {SCHEMES} and evaluated_in == 'float64'")
    if len(mass):
        off = (mass["total_mass"] - 1).abs().max()
        claim = claim.found(f"1 within {off:.0e}, over all states of small patches", off < 1e-12)
    yield claim


def _gaps(read: Tables) -> Iterator[Claim]:
    main, sets = "table == 3 and components == 64", f"dataset in {list(TITLES)}"
    groups = {
        f"Table 3: NoFlo's bpd is below LogSumExp's, on {title} at C = 64": f"{main} and dataset == '{name}'"
        for name, title in TITLES.items()
    }
    groups |= {
        "Table 3: and at C = 128 and 256": f"table == 3 and components > 64 and {sets}",
        "Table 2: and on the other tree": f"table == 2 and {sets}",
        "Tables 4 to 6: and at other learning rates": f"table > 3 and {sets}",
        "Tables 2 to 6: and on EMNIST": f"not ({sets})",
    }
    for text, query in groups.items():
        theirs, pairs = paper_gaps().query(query), our_gaps(read("density")).query(query)
        claim = Claim(text, f"by {_range(theirs['gap'], '.2f')}", DENSITY)
        if len(pairs):
            cells = pairs.groupby(["table", "dataset", "components"])[["ours", "gap"]].mean()
            detail = f", in {len(cells)} of {len(theirs)} pairs of cells"
            if len(theirs) == 1:
                detail = f" ± {pairs['ours'].std():.4f} ({len(pairs)} seeds)" if len(pairs) > 1 else " (1 seed)"
            near = (cells["ours"] - cells["gap"]).abs() <= 2 * ROUNDING
            claim = claim.found(f"by {_range(cells['ours'], '.4f')}{detail}", near.all())
        yield claim


def _levels(read: Tables) -> Iterator[Claim]:
    """A row for each cell of the `full` profile. A run that was cut short gets no verdict."""
    cells = beside_the_paper(read("density"))
    planned = pd.DataFrame([job.settings for job in jobs("full") if isinstance(job, Density)])
    for _, cell in cells.merge(
        planned.query("recipe == 'paper' and init == 'uniform'")[CELL].drop_duplicates()
    ).iterrows():
        text = "Table {table}: {scheme}'s bpd on {title}, “{named_tree}”, C = {components}, lr {lr}"
        claim = Claim(text.format(title=TITLES[cell["dataset"]], **cell), f"{cell['paper_bpd']:.2f}", DENSITY)
        allowed = ROUNDING + 2 * np.nan_to_num(cell["sd"] / math.sqrt(cell["seeds"]))
        near = abs(cell["bpd"] - cell["paper_bpd"]) <= allowed
        yield claim.found(cell["ours"], near) if cell["cap"] == 0 else replace(claim, ours=cell["ours"])
    first = "dataset == 'mnist' and components == 64 and lr == 0.05 and scheme == 'NoFlo'"
    theirs = cells.query(first).set_index("named_tree")["paper_bpd"]
    ours = comparable(read("density")).query(f"{first} and seed == 0").set_index("tree")["test_bpd"]
    text = "Tables 2 and 3: on MNIST, “cross” beats “neighbor”, built as §4.1 says"
    form = "{cross:.2f} against {neighbor:.2f}"
    claim = Claim(text, form.format_map(theirs), DENSITY)
    both = {"cross", "neighbor"} <= set(ours.index)
    yield claim.found(form.format_map(ours), ours["cross"] < ours["neighbor"]) if both else claim
    claim = Claim("Tables 2 to 6: the variance over seeds is negligible", "no number", DENSITY)
    largest = cells["sd"].max()
    yield claim if pd.isna(largest) else claim.found(f"a deviation of at most {largest:.4f}", largest < ROUNDING)


def _costs(read: Tables) -> Iterator[Claim]:
    executed = [executed_operations(scheme) for scheme in (NoFlo(), LogSumExp())]
    priced = cycles(pd.concat([paper_operations(), *executed], ignore_index=True))
    terms = {model: "{}C² + {}C + {}".format(*row).removesuffix(" + 0") for model, row in priced.iterrows()}
    theirs = "8C² + 18C + 48 against 8C² + 108C"
    claim = Claim("Equation 24: NoFlo takes slightly fewer cycles than LogSumExp", theirs, COST)
    ours = "{NoFlo, corrected} corrected and {NoFlo, executed} as executed, against {LogSumExp, executed}"
    saved = np.polyval(priced.loc["LogSumExp, executed"] - priced.loc["NoFlo, executed"], 64)
    yield claim.found(ours.format_map(terms), bool(saved > 0))
    timing = select(read("timing"), f"path == 'plain' and scheme in {SCHEMES}")
    figure_3 = [
        Claim("Figure 3: on a GPU, an epoch's time is almost linear in C", "a plot", TIME),
        Claim("Figure 3: on a GPU, NoFlo is somewhat slower than LogSumExp", "a plot", TIME),
        Claim("Figure 3: on a GPU, both take the same memory", "no significant difference", TIME),
    ]
    if timing.empty:
        yield from figure_3
        return
    for device, rows in timing.groupby("device"):  # a GPU's rows come last
        wide = rows.assign(added_mb=rows["peak_mb"] - rows["baseline_mb"]).pivot(index="components", columns="scheme")
        time, peak = (wide[column]["NoFlo"] / wide[column]["LogSumExp"] for column in ("epoch_s", "added_mb"))
        power = np.polyfit(np.log(wide.index), np.log(wide["epoch_s"]["NoFlo"]), 1)[0]
        findings = {
            f"C^{power:.1f}": abs(power - 1) < 0.25,
            f"NoFlo takes {_range(time, '.2f')} times the time": time.median() > 1,
            f"NoFlo takes {_range(peak, '.2f')} times the memory": (peak - 1).abs().max() < 0.15,
        }
        figure_3 = [
            claim.found(ours, holds) if device == "cuda" else replace(claim, ours=f"on a CPU, {ours}")
            for claim, (ours, holds) in zip(figure_3, findings.items(), strict=True)
        ]
    yield from figure_3


def _ablation(read: Tables) -> Iterator[Claim]:
    table = select(read("ablation"), f"scheme in {SCHEMES} and evaluated_with in {SCHEMES}")
    texts = {
        "float32": "Figure 4: the same weights get a lower bpd from NoFlo than from LogSumExp",
        "float64": "§4.3: and still do in float64",
    }
    for dtype, text in texts.items():
        claim = Claim(text, "a plot" if dtype == "float32" else "no number", ABLATION)
        rows = select(table, f"evaluated_in == '{dtype}'")
        if len(rows):
            bpd = rows.pivot_table("test_bpd", ["dataset", "components", "scheme", "dtype", "seed"], "evaluated_with")
            gaps = bpd["LogSumExp"] - bpd["NoFlo"]
            claim = claim.found(
                f"they differ by at most {gaps.abs().max():.0e} bpd, in {len(gaps)} circuits", (gaps > ROUNDING).all()
            )
        yield claim
    claim = Claim("§4.3: LogSumExp loses probability mass", "no number", ABLATION)
    rows = select(table, "evaluated_with == 'LogSumExp'")
    if len(rows):
        error = rows.groupby("evaluated_in")["certified_error"].max()
        ours = "it is within {float32:.0e} nats of the certified value in float32, and {float64:.0e} in float64"
        claim = claim.found(ours.format_map(error), error.max() > ROUNDING * 784 * math.log(2))
    yield claim


def _range(values: pd.Series, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form).replace("-", "−") for end in (values.min(), values.max())))
