"""What the NoFlo paper says, beside the results. Every number of ours and every verdict is computed from them."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from pcnum.arithmetic.schemes import LogSumExp, NoFlo
from pcnum.experiments.claim import (
    INCONCLUSIVE,
    NOT_REPRODUCED,
    NOT_RUN,
    PARTLY,
    REPRODUCED,
    Cells,
    Claim,
    ReadTable,
    Report,
    count,
    effect_verdict,
    gather,
    judge,
    marked,
    overall,
    power_verdict,
    select,
    span,
)
from pcnum.experiments.noflo import findings
from pcnum.experiments.noflo.findings import ABLATION, COST, DENSITY, TIME, UNDERFLOW
from pcnum.experiments.noflo.operations import cycles, executed_operations, paper_operations
from pcnum.experiments.noflo.paper import (
    PAIR,
    ROUNDING,
    SCHEMES,
    SETS,
    cell_verdicts,
    comparable,
    our_gaps,
    paper_gaps,
    paper_tables,
    prefer_normal,
    seeds_spread,
    summarise,
)
from pcnum.experiments.noflo.run import with_init
from pcnum.io.files import StrPath

_PIXELS = 28 * 28
_SAME_MEMORY = 0.15
_INTRODUCTION = f"""\
“The paper” is *The Normalized Float Trick: Numerical Stability for Probabilistic Circuits without the LogSumExp
Trick*, and [noflo.md](noflo.md) has our method. Two readings of it are **our inferences**:

- It does not say how it starts its weights. We take [standard normal logits](noflo.md#the-start).
- We compare its “cross” with our `neighbor`, and its “neighbor” with our `halves` ([why](noflo.md#the-trees)).

A *gap* is LogSumExp's bits per dimension (bpd) less NoFlo's, between runs with the same seed and start. *The seeds'
spread* is the largest difference between two seeds of any one cell, from either start. Where the same weights are
scored twice, the spread is what rounding can do in a sum of {_PIXELS} terms.

The thresholds that are ours concern Figure 3, which is judged on the plain path: “almost linear” is an exponent within
0.25 of 1, and “the same memory” is within {_SAME_MEMORY:.0%}, without the imports. A CPU gives no verdict on it.\
"""


def claims(results: StrPath) -> pd.DataFrame:
    """One row for each claim of the paper, as `judge` gives it."""
    return judge(results, _SECTIONS)


def report(results: StrPath) -> Report:
    """The paper's claims, its tables beside our runs, and our own experiments."""
    return gather(results, (*_SECTIONS, _tables, *findings.SECTIONS), "The NoFlo paper", _INTRODUCTION)


def _gaps(read: ReadTable) -> Iterator[Claim]:
    density = read("density")
    pairs, spread = prefer_normal(our_gaps(density), PAIR), seeds_spread(density)
    pairs["ours"] = pairs["ours"].astype(float)
    known = "is not known yet" if math.isnan(spread) else f"is {spread:.4f}"

    def cells_of(query: str) -> tuple[pd.DataFrame, str]:
        """Our mean gap in each pair of cells, and the range of those in words."""
        runs = pairs.query(query)
        cells = runs.groupby(PAIR)[["ours", "gap"]].agg(partial(pd.Series.mean, skipna=False))
        extent = f"{len(cells)} of its {len(paper_gaps().query(query))} pairs of cells have run"
        starts = f"{count(len(runs), 'pair')} of runs, {_starts(runs)}"
        ours = f"a gap of {span(cells['ours'], '+z.4f')} bpd, where the seeds' spread {known}"
        return cells, f"{ours}; {extent} ({starts})"

    def size(text: str, query: str, place: str, main: bool = False) -> Claim:
        theirs = f"a gap of {span(paper_gaps().query(query)['gap'], '.2f')} bpd"
        claim = Claim(text, theirs, DENSITY, place=place, main=main, figure="gap")
        cells, ours = cells_of(query)
        if cells.empty:
            return claim
        least = cells["gap"].mean() - 2 * ROUNDING  # it is the difference of two rounded numbers
        return claim.found(ours, effect_verdict(cells["ours"].mean(skipna=False), spread, published=least))

    text = "Changing the scheme from LogSumExp to NoFlo considerably improves the density estimates"
    yield size(text, "table <= 3", "Abstract, Tables 2 and 3", main=True)
    text = "NoFlo's bpd is the lower one, whatever the tree, the data set and C"
    claim = Claim(text, "in every pair of cells", DENSITY, place="§4.1")
    cells, _ = cells_of("table <= 3")
    if len(cells):
        verdicts = [effect_verdict(gap, spread) for gap in cells["ours"]]
        ours = f"it is lower in {(cells['ours'] > 0).sum()} of {count(len(cells), 'pair')} of cells"
        beyond = f"and by more than the seeds' spread in {verdicts.count(REPRODUCED)}"
        claim = claim.found(f"{ours}, {beyond}", overall(verdicts))
    yield claim
    yield size("The gap is there at C = 128 and 256 too", "table <= 3 and components > 64", "§4.1")
    yield size("The gap is there on EMNIST too", f"table <= 3 and dataset not in {list(SETS)}", "§4.1")
    yield size("Other learning rates behave alike", "table > 3", "§4.1, Tables 4 to 6")


def _starts(runs: pd.DataFrame) -> str:
    return " and ".join(sorted(set(runs["init"]))) + " start"


def _columns(read: ReadTable) -> Iterator[Claim]:
    cells = cell_verdicts(read("density"))
    for scheme in ("LogSumExp", "NoFlo"):
        column = cells[cells["scheme"] == scheme]
        first = column.query("table == 3 and components == 64").set_index("dataset")["paper_bpd"]
        theirs = f"such as {first['mnist']:.2f} on MNIST and {first['fashion-mnist']:.2f} on Fashion-MNIST"
        text, main = f"Circuits trained with {scheme} reach the bpd in its columns", scheme == "LogSumExp"
        claim = Claim(text, theirs, DENSITY, place="Tables 2 to 6", main=main, figure="density")
        judged = column[column["verdict"] != NOT_RUN]
        if len(judged):
            equal, others = (judged[(judged["verdict"] == REPRODUCED) == wanted] for wanted in (True, False))
            ours = f"from the start that we infer, ours rounds to it in {len(equal)} of {count(len(judged), 'cell')}"
            if len(others):
                ours += f", and is otherwise off by {span(others['bpd'] - others['paper_bpd'], '+.3f')}"
            claim = claim.found(f"{ours}; {len(column) - len(judged)} cells have not run", overall(judged["verdict"]))
        yield claim


def _tables(read: ReadTable) -> Iterator[Cells]:
    cells = cell_verdicts(read("density"))
    titles = {
        "Table 2: its “neighbor”, our `halves`": [2],
        "Table 3: its “cross”, our `neighbor`": [3],
        "Tables 4 to 6: its “cross” at other learning rates": [4, 5, 6],
    }
    how_to_read = (
        "Ours is the mean test bpd ± the deviation over seeds. A cell is reproduced if ours rounds to the paper's, and "
        "inconclusive if it misses that by no more than the seeds' spread. A run from the uniform start is shown where "
        "there is no other, and gets no verdict. Nor does one that was cut short. "
    )
    for title, numbers in titles.items():
        pairs, rows = cells[cells["table"].isin(numbers)].groupby(PAIR, sort=False), []
        for _, pair in pairs:
            if pair["seeds"].isna().all():
                continue
            first = pair.iloc[0]
            row = {
                "Data set": SETS.get(first["dataset"], first["dataset"]),
                "C": first["components"],
                "lr": first["lr"],
            }
            for cell in pair.sort_values("scheme").to_dict("records"):
                verdict = "" if cell["verdict"] == NOT_RUN else f": {marked(cell['verdict'])}"
                row[f"Its {cell['scheme']}"] = f"{cell['paper_bpd']:.2f}"
                row[f"Our {cell['scheme']}"] = cell["ours"] + verdict
            rows.append(row)
        left = f"Of its {len(pairs)} pairs of cells, {len(pairs) - len(rows)} have not run and are left out."
        yield Cells(title, (how_to_read if numbers == [2] else "") + left, pd.DataFrame(rows))


def _ablation(read: ReadTable) -> Iterator[Claim]:
    text = "The same weights get a lower bpd from NoFlo than from LogSumExp"
    listed = {
        "float32": Claim(text, "a plot", ABLATION, place="§4.3, Figure 4", main=True, figure="figure-4-float32"),
        "float64": Claim("That difference remains with 64 bits", "no number", ABLATION, place="§4.3"),
    }
    mass = Claim("Evaluation with LogSumExp loses probability mass", "no number", ABLATION, place="§4.3")
    table = select(read("ablation"), f"scheme in {SCHEMES} and evaluated_with in {SCHEMES} and pixels == '28x28'")
    least = paper_gaps()["gap"].min() - 2 * ROUNDING  # §4.3 studies the cause of the tables' gap
    errors, losses = [], []
    for dtype, claim in listed.items():
        rows = select(table, f"evaluated_in == '{dtype}'")
        if rows.empty:
            yield claim
            continue
        circuits = ["dataset", "tree", "components", "scheme", "recipe", "lr", "max_epochs", "dtype", "seed", "init"]
        bpd = with_init(rows).groupby([*circuits, "evaluated_with"])["test_bpd"].mean().unstack()
        gaps, rounding = bpd["LogSumExp"] - bpd["NoFlo"], _PIXELS * np.finfo(dtype).eps * bpd.median().max()
        ours = f"they differ by at most {gaps.abs().max(skipna=False):.0e} bpd, in {count(len(gaps), 'circuit')}"
        yield claim.found(ours, overall(effect_verdict(gap, rounding, published=least) for gap in gaps))
        error = rows.query("evaluated_with == 'LogSumExp'")["certified_error"].max(skipna=False)
        errors.append(f"{error:.0e} nats in {dtype}")
        if error <= rounding * _PIXELS * math.log(2):
            losses.append(NOT_REPRODUCED)
        else:  # the recorded error has no sign, so the gap must give it
            losses.append(REPRODUCED if gaps.max() > rounding else INCONCLUSIVE)
    if errors:
        mass = mass.found(f"it is off the certified value by at most {', and '.join(errors)}", overall(losses))
    yield mass


def _foundations(read: ReadTable) -> Iterator[Claim]:
    text = "Plain probabilities underflow, and both LogSumExp and NoFlo avoid that"
    claim = Claim(text, "no number", UNDERFLOW, place="§1, §3", main=True, figure="error-by-layer")
    errors = select(read("precision"), "dtype == 'float32' and layer == layer.max()")
    if len(errors):
        root = errors.set_index("scheme")
        worst, layer = root.loc[SCHEMES, "max_error"].max(skipna=False), root["first_failed_layer"]["Linear"]
        underflows = root.loc["Linear", "max_error"] == math.inf
        plain = f"fails from layer {layer:.0f}" if underflows else "does not fail"
        ours = f"in float32, `Linear` {plain}, and both tricks stay within {worst:.1e} nats"
        if not math.isfinite(worst):
            claim = claim.found(ours, NOT_REPRODUCED)
        else:
            claim = claim.found(ours, REPRODUCED if underflows else INCONCLUSIVE)
    yield claim
    claim = Claim("Layered circuits are valid distributions", "a total of 1", ABLATION, place="Proposition 2.3")
    mass = select(read("mass"), f"evaluated_with in {SCHEMES} and evaluated_in == 'float64'")
    if len(mass):
        off = (mass["total_mass"] - 1).abs()
        within_rounding = (off <= mass["states"] * np.finfo(float).eps).all()
        claim = claim.found(f"1 within {off.max(skipna=False):.0e}, over all states of small patches", within_rounding)
    yield claim


def _trees(read: ReadTable) -> Iterator[Claim]:
    first = f"dataset == 'mnist' and components == 64 and lr == 0.05 and scheme in {SCHEMES}"
    theirs = paper_tables().query(f"{first} and scheme == 'NoFlo'").set_index("named_tree")["paper_bpd"]
    form = "{cross:.2f} against {neighbor:.2f}"
    text = "The “cross” tree that §4.1 describes gives a lower bpd than its “neighbor” tree"
    claim = Claim(text, f"{form.format_map(theirs)} on MNIST at C = 64", DENSITY, place="Tables 2 and 3")
    density = read("density")
    runs = comparable(density).query(f"{first} and cut_at == 0")
    for init in ("uniform", "normal"):  # the later one replaces the earlier
        ours = runs[runs["init"] == init].groupby("tree")["test_bpd"].mean()
        if "cross" in ours and "neighbor" in ours:
            least = theirs["neighbor"] - theirs["cross"] - 2 * ROUNDING
            verdict = effect_verdict(ours["neighbor"] - ours["cross"], seeds_spread(density), published=least)
            claim = claim.found(f"{form.format_map(ours)}, with both built from its text ({init} start)", verdict)
    yield claim


def _seeds(read: ReadTable) -> Iterator[Claim]:
    claim = Claim("The variance over runs is negligible", "no number", DENSITY, place="Captions of Tables 2 to 6")
    cells = summarise(read("density")).merge(paper_tables()).query("seeds > 1")
    if len(cells):
        largest, verdict = cells["sd"].max(), NOT_REPRODUCED
        if largest < ROUNDING:
            verdict = REPRODUCED
        elif largest < paper_gaps()["gap"].min():  # it would show in the tables, but not hide their gaps
            verdict = PARTLY
        extent = f"{count(len(cells), 'cell')}, {_starts(cells)}"
        claim = claim.found(f"a deviation of at most {largest:.4f} bpd ({extent})", verdict)
    yield claim


def _cycles(read: ReadTable) -> Iterator[Claim]:
    executed = [executed_operations(scheme) for scheme in (NoFlo(), LogSumExp())]
    priced = cycles(pd.concat([paper_operations(), *executed], ignore_index=True))
    terms = {model: "{}C² + {}C + {}".format(*row).removesuffix(" + 0") for model, row in priced.iterrows()}
    text, theirs = "NoFlo takes slightly fewer clock cycles than LogSumExp", "8C² + 18C + 48 against 8C² + 108C"
    claim = Claim(text, theirs, COST, place="§3.3, Equation 24", main=True)
    ours = "{NoFlo, corrected} corrected and {NoFlo, executed} as executed, against {LogSumExp, executed}"
    saved = np.polyval(priced.loc["LogSumExp, executed"] - priced.loc["NoFlo, executed"], 64)
    yield claim.found(f"by its prices, {ours.format_map(terms)}", effect_verdict(float(saved)))


def _figure_3(read: ReadTable) -> Iterator[Claim]:
    """Only a GPU's rows give a verdict. Until there are some, a CPU's are shown."""
    texts = {
        "On a GPU, an epoch's time is almost linear in C with both schemes": "a plot",
        "On a GPU, NoFlo takes some more time than LogSumExp": "a constant offset",
        "On a GPU, both take the same memory": "no significant difference",
    }
    listed = [Claim(text, theirs, TIME, place="§4.2, Figure 3") for text, theirs in texts.items()]
    timing = select(read("timing"), f"path == 'plain' and scheme in {SCHEMES}")
    if timing.empty:
        yield from listed
        return
    on_gpu = timing["device"].str.startswith("cuda")
    rows = timing[on_gpu] if on_gpu.any() else timing
    rows = rows.assign(added_mb=rows["peak_mb"] - rows["baseline_mb"], scatter=rows["q3_ms"] - rows["q1_ms"])
    step, scatter, memory = (
        rows.pivot_table(column, "components", "scheme") for column in ("step_ms", "scatter", "added_mb")
    )
    time_ratio, memory_ratio = step["NoFlo"] / step["LogSumExp"], memory["NoFlo"] / memory["LogSumExp"]
    growth = ("one size cannot show it", INCONCLUSIVE)
    if len(step) > 1:
        powers = pd.Series(np.polyfit(np.log(step.index), np.log(step), 1)[0])
        growth = (f"it goes with C to the power {span(powers, '.2f')}", overall(map(power_verdict, powers)))
    slower = overall(map(effect_verdict, step["NoFlo"] - step["LogSumExp"], scatter.max(axis=1)))
    same = overall(REPRODUCED if abs(ratio - 1) < _SAME_MEMORY else NOT_REPRODUCED for ratio in memory_ratio)
    found = [
        growth,
        (f"NoFlo takes {span(time_ratio, '.2f')} times the time", slower),
        (f"NoFlo takes {span(memory_ratio, '.2f')} times the memory", same),
    ]
    for claim, (ours, verdict) in zip(listed, found, strict=True):
        yield claim.found(ours, verdict) if on_gpu.any() else claim.found(f"on a CPU, {ours}", NOT_RUN)


_SECTIONS = (_gaps, _columns, _ablation, _foundations, _cycles, _trees, _seeds, _figure_3)
