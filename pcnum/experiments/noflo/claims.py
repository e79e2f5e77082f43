"""The paper's claims beside the results. Every number of ours, and every verdict, is computed from the tables."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from pcnum.arithmetic.schemes import LogSumExp, NoFlo
from pcnum.datasets.catalog import EMNIST_PART
from pcnum.experiments.claim import Claim, ReadTable, judge, select, span
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.noflo.operations import cycles, executed_operations, paper_operations
from pcnum.experiments.noflo.paper import (
    CELL,
    PAIR,
    ROUNDING,
    SCHEMES,
    SETS,
    beside_the_paper,
    comparable,
    our_gaps,
    paper_gaps,
    paper_tables,
    prefer_normal,
    summarise,
)
from pcnum.experiments.noflo.profiles import jobs
from pcnum.experiments.noflo.run import with_init
from pcnum.io.files import StrPath

UNDERFLOW, COST, TIME = "01-circuits-and-underflow", "03-cost-model", "04-structures-time-and-memory"
DENSITY, ABLATION = "05-density-tables", "06-ablation-and-answer"


def claims(results: StrPath) -> pd.DataFrame:
    """One row for each claim of the paper, as `judge` gives it."""
    return judge(results, (_foundations, _gaps, _levels, _trees, _seeds, _cycles, _figure_3, _ablation))


def _foundations(read: ReadTable) -> Iterator[Claim]:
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


def _gaps(read: ReadTable) -> Iterator[Claim]:
    density = read("density")
    main, sets = "table == 3 and components == 64", f"dataset in {list(SETS)}"
    groups = {
        f"Table 3: NoFlo's bpd is below LogSumExp's, on {title} at C = 64": f"{main} and dataset == '{name}'"
        for name, title in SETS.items()
    }
    groups |= {
        "Table 3: and at C = 128 and 256": f"table == 3 and components > 64 and {sets}",
        "Table 2: and on the other tree": f"table == 2 and {sets}",
        "Tables 4 to 6: and at other learning rates": f"table > 3 and {sets}",
        "Tables 2 to 6: and on EMNIST": f"not ({sets})",
    }
    whole_sets = prefer_normal(our_gaps(density), PAIR)
    emnist_part = our_gaps(select(density, f"dataset == '{EMNIST_PART}'").assign(dataset="emnist-mnist"))
    for text, query in groups.items():
        theirs, pairs, on_the_part = paper_gaps().query(query), whole_sets.query(query), emnist_part.query(query)
        claim = Claim(text, f"by {span(theirs['gap'], '.2f')}", DENSITY)
        if len(pairs):
            cells = pairs.groupby(PAIR)[["ours", "gap"]].mean()
            ours = f"by {span(cells['ours'], '.4f')}"
            extent = f"{len(cells)} of {len(theirs)} pairs of cells"
            if len(theirs) == 1 and len(pairs) == 1:
                extent = "1 seed"
            elif len(theirs) == 1:
                ours, extent = f"{ours} ± {pairs['ours'].std():.4f}", f"{len(pairs)} seeds"
            near = (cells["ours"] - cells["gap"]).abs() <= 2 * ROUNDING
            claim = claim.found(f"{ours} ({extent}, {_starts(pairs)})", near.all())
        elif len(on_the_part):
            claim = replace(claim, ours=f"on a part of EMNIST MNIST, by {span(on_the_part['ours'], '.4f')}")
        yield claim


def _starts(runs: pd.DataFrame) -> str:
    return " and ".join(sorted(set(runs["init"]))) + " start"


def _levels(read: ReadTable) -> Iterator[Claim]:
    """A row for each cell of the `full` profile. A run that was cut short, or that started uniform, gets no verdict."""
    planned = pd.DataFrame([job.settings for job in jobs("full") if isinstance(job, Density)])
    planned = planned.query("recipe == 'paper'")[CELL].drop_duplicates()
    for _, cell in beside_the_paper(read("density")).merge(planned).iterrows():
        text = "Table {table}: {scheme}'s bpd on {title}, “{named_tree}”, C = {components}, lr {lr}"
        claim = Claim(text.format(title=SETS[cell["dataset"]], **cell), f"{cell['paper_bpd']:.2f}", DENSITY)
        if cell["init"] == "normal" and cell["cut_at"] == 0:
            standard_error = cell["sd"] / math.sqrt(cell["seeds"]) if cell["seeds"] > 1 else 0
            yield claim.found(cell["ours"], abs(cell["bpd"] - cell["paper_bpd"]) <= ROUNDING + 2 * standard_error)
        else:
            yield replace(claim, ours=cell["ours"])


def _trees(read: ReadTable) -> Iterator[Claim]:
    first = "dataset == 'mnist' and components == 64 and lr == 0.05 and scheme == 'NoFlo'"
    form = "{cross:.2f} against {neighbor:.2f}"
    theirs = paper_tables().query(first).set_index("named_tree")["paper_bpd"]
    text = "Tables 2 and 3: on MNIST, “cross” beats “neighbor”, built as §4.1 says"
    claim = Claim(text, form.format_map(theirs), DENSITY)
    runs = comparable(read("density")).query(f"{first} and seed == 0")
    for init in ("uniform", "normal"):  # the later one replaces the earlier
        ours = runs[runs["init"] == init].set_index("tree")["test_bpd"]
        if "cross" in ours and "neighbor" in ours:
            claim = claim.found(f"{form.format_map(ours)} ({init} start)", ours["cross"] < ours["neighbor"])
    yield claim


def _seeds(read: ReadTable) -> Iterator[Claim]:
    claim = Claim("Tables 2 to 6: the variance over seeds is negligible", "no number", DENSITY)
    cells = summarise(read("density")).merge(paper_tables()).query("seeds > 1")
    if len(cells):
        largest = cells["sd"].max()
        claim = claim.found(f"a deviation of at most {largest:.4f} ({_starts(cells)})", largest < ROUNDING)
    yield claim


def _cycles(read: ReadTable) -> Iterator[Claim]:
    executed = [executed_operations(scheme) for scheme in (NoFlo(), LogSumExp())]
    priced = cycles(pd.concat([paper_operations(), *executed], ignore_index=True))
    terms = {model: "{}C² + {}C + {}".format(*row).removesuffix(" + 0") for model, row in priced.iterrows()}
    theirs = "8C² + 18C + 48 against 8C² + 108C"
    claim = Claim("Equation 24: NoFlo takes slightly fewer cycles than LogSumExp", theirs, COST)
    ours = "{NoFlo, corrected} corrected and {NoFlo, executed} as executed, against {LogSumExp, executed}"
    saved = np.polyval(priced.loc["LogSumExp, executed"] - priced.loc["NoFlo, executed"], 64)
    yield claim.found(ours.format_map(terms), bool(saved > 0))


def _figure_3(read: ReadTable) -> Iterator[Claim]:
    """Only a GPU's rows give a verdict. Until there are some, a CPU's are shown."""
    listed = [
        Claim("Figure 3: on a GPU, an epoch's time is almost linear in C", "a plot", TIME),
        Claim("Figure 3: on a GPU, NoFlo is somewhat slower than LogSumExp", "a plot", TIME),
        Claim("Figure 3: on a GPU, both take the same memory", "no significant difference", TIME),
    ]
    timing = select(read("timing"), f"path == 'plain' and scheme in {SCHEMES}")
    if timing.empty:
        yield from listed
        return
    device = "cuda" if "cuda" in set(timing["device"]) else "cpu"
    rows = timing[timing["device"] == device].assign(added_mb=timing["peak_mb"] - timing["baseline_mb"])
    seconds = rows.pivot(index="components", columns="scheme", values="epoch_s")
    memory = rows.pivot(index="components", columns="scheme", values="added_mb")
    time_ratio, memory_ratio = seconds["NoFlo"] / seconds["LogSumExp"], memory["NoFlo"] / memory["LogSumExp"]
    power = np.polyfit(np.log(seconds.index), np.log(seconds["NoFlo"]), 1)[0]
    findings = [
        (f"C^{power:.1f}", abs(power - 1) < 0.25),
        (f"NoFlo takes {span(time_ratio, '.2f')} times the time", time_ratio.median() > 1),
        (f"NoFlo takes {span(memory_ratio, '.2f')} times the memory", (memory_ratio - 1).abs().max() < 0.15),
    ]
    for claim, (ours, holds) in zip(listed, findings, strict=True):
        yield claim.found(ours, holds) if device == "cuda" else replace(claim, ours=f"on a CPU, {ours}")


def _ablation(read: ReadTable) -> Iterator[Claim]:
    table = select(read("ablation"), f"scheme in {SCHEMES} and evaluated_with in {SCHEMES}")
    texts = {
        "float32": "Figure 4: the same weights get a lower bpd from NoFlo than from LogSumExp",
        "float64": "§4.3: and still do in float64",
    }
    for dtype, text in texts.items():
        claim = Claim(text, "a plot" if dtype == "float32" else "no number", ABLATION)
        rows = select(table, f"evaluated_in == '{dtype}'")
        if len(rows):
            circuits = ["dataset", "components", "scheme", "dtype", "seed", "init"]
            bpd = with_init(rows).pivot_table("test_bpd", circuits, "evaluated_with")
            gaps = bpd["LogSumExp"] - bpd["NoFlo"]
            claim = claim.found(
                f"they differ by at most {gaps.abs().max():.0e} bpd, in {len(gaps)} circuits", (gaps > ROUNDING).all()
            )
        yield claim
    claim = Claim("§4.3: LogSumExp loses probability mass", "no number", ABLATION)
    rows = select(table, "evaluated_with == 'LogSumExp'")
    if len(rows):
        error = rows.groupby("evaluated_in")["certified_error"].max()
        distances = ", and ".join(f"{nats:.0e} nats in {dtype}" for dtype, nats in error.items())
        visible = ROUNDING * 28 * 28 * math.log(2)  # the paper's rounding, in nats an image
        claim = claim.found(f"it is off the certified value by at most {distances}", error.max() > visible)
    yield claim
