"""The paper's claims beside the results. Every number of ours, and every verdict, is computed from the tables."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pcnum.arithmetic.schemes import LogSumExp, NoFlo
from pcnum.experiments.noflo.operations import cycles, executed_operations, paper_operations
from pcnum.experiments.noflo.paper import NOT_RUN, SCHEMES, beside_the_paper, spread
from pcnum.experiments.sweep import read_table
from pcnum.files import StrPath

ROUNDING = 0.005  # bpd; the paper prints two decimals
TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST"}
UNDERFLOW, COST, TIME = "01-circuits-and-underflow", "03-cost-model", "04-structures-time-and-memory"
DENSITY, ABLATION = "05-density-tables", "06-ablation-and-answer"
Tables = Callable[[str], pd.DataFrame]


@dataclass(frozen=True)
class Claim:
    claim: str
    paper: str
    notebook: str
    ours: str = ""
    holds: bool | None = None

    @property
    def verdict(self) -> str:
        return NOT_RUN if self.holds is None else "reproduced" if self.holds else "not reproduced"

    def found(self, ours: str, holds: bool | np.bool_) -> "Claim":
        return Claim(self.claim, self.paper, self.notebook, ours, bool(holds))


def claims(results: StrPath) -> pd.DataFrame:
    """One row for each claim: the paper's number, ours, the verdict and the notebook."""
    sections = (_foundations, _gaps, _levels, _costs, _ablation)
    found = [claim for section in sections for claim in section(lambda name: read_table(results, name))]
    rows = [(c.claim, c.paper, c.ours or NOT_RUN, c.verdict, c.notebook) for c in found]
    return pd.DataFrame(rows, columns=["claim", "the paper's", "ours", "verdict", "notebook"])


def _select(table: pd.DataFrame, query: str) -> pd.DataFrame:
    return table if table.empty else table.query(query)


def _foundations(read: Tables) -> Iterator[Claim]:
    claim = Claim("§1: plain probabilities underflow, and both tricks avoid that", "no number", UNDERFLOW)
    errors = _select(read("precision"), "dtype == 'float32' and layer == layer.max()")
    if len(errors):
        root = errors.set_index("scheme")
        worst, layer = root.loc[SCHEMES, "max_error"].max(), root["first_failed_layer"]["Linear"]
        ours = f"`Linear` fails from layer {layer:.0f} in float32; both are within {worst:.1e} nats"
        claim = claim.found(ours, root.loc["Linear", "max_error"] == math.inf and worst < 1)
    yield claim
    claim = Claim("Proposition 2.3: a layered circuit is a distribution", "mass 1", ABLATION)
    mass = _select(read("mass"), f"evaluated_with in {SCHEMES} and evaluated_in == 'float64'")
    if len(mass):
        off = (mass["total_mass"] - 1).abs().max()
        claim = claim.found(f"1 within {off:.0e}, over all states of small patches", off < 1e-12)
    yield claim


def _gaps(read: Tables) -> Iterator[Claim]:
    cells = beside_the_paper(read("density"))
    main = "table == 3 and components == 64"
    groups = {
        f"Table 3: NoFlo's bpd is below LogSumExp's, on {title} at C = 64": f"{main} and dataset == '{name}'"
        for name, title in TITLES.items()
    }
    groups |= {
        "Table 3: and at C = 128 and 256": f"table == 3 and components > 64 and dataset in {list(TITLES)}",
        "Table 2: and on the other tree": f"table == 2 and dataset in {list(TITLES)}",
        "Tables 4 to 6: and at other learning rates": f"table > 3 and dataset in {list(TITLES)}",
        "Tables 2 to 6: and on EMNIST": f"dataset not in {list(TITLES)}",
    }
    for text, query in groups.items():
        pairs = cells.query(query).pivot(index=["table", "dataset", "components"], columns="scheme")
        theirs = pairs["paper_bpd"]["LogSumExp"] - pairs["paper_bpd"]["NoFlo"]
        ours = (pairs["bpd"]["LogSumExp"] - pairs["bpd"]["NoFlo"]).astype(float).dropna()
        claim = Claim(text, f"by {_range(theirs, '.2f')}", DENSITY)
        if len(ours):
            detail = f", in {len(ours)} of {len(theirs)} pairs of cells"
            if len(theirs) == 1:
                detail = ": {NoFlo} against {LogSumExp}".format_map(pairs["ours"].iloc[0])
            claim = claim.found(f"by {_range(ours, '.4f')}{detail}", (ours >= theirs[ours.index] - 2 * ROUNDING).all())
        yield claim


def _levels(read: Tables) -> Iterator[Claim]:
    cells = beside_the_paper(read("density"))
    for name, title in TITLES.items():
        for scheme in SCHEMES:
            row = cells.query(f"dataset == '{name}' and table == 3 and components == 64 and scheme == '{scheme}'")
            cell = row.iloc[0]
            claim = Claim(f"Table 3: {scheme}'s bpd on {title} at C = 64", f"{cell['paper_bpd']:.2f}", DENSITY)
            near = abs(cell["bpd"] - cell["paper_bpd"]) <= ROUNDING + 2 * np.nan_to_num(cell["sd"])
            yield claim if pd.isna(cell["bpd"]) else claim.found(spread(cell), near)
    mnist = cells.query("dataset == 'mnist' and scheme == 'NoFlo'").set_index(["table", "components"])
    series = {
        "Table 3: on MNIST, NoFlo's bpd is lowest at C = 256, of 64, 128 and 256": [(3, 64), (3, 128), (3, 256)],
        "Tables 3 to 6: and at C = 64 for the learning rate 0.05, of 0.005, 0.01, 0.05 and 0.1": [
            (table, 64) for table in (4, 5, 3, 6)
        ],
    }
    for text, keys in series.items():
        rows = mnist.loc[keys]
        claim = Claim(text, ", ".join(map("{:.2f}".format, rows["paper_bpd"])), DENSITY)
        same_best = rows["bpd"].notna().all() and rows["bpd"].idxmin() == rows["paper_bpd"].idxmin()
        yield claim.found("; ".join(rows["ours"]), same_best) if rows["bpd"].notna().all() else claim
    yield _trees(read("density"), mnist.reindex([(3, 64), (2, 64)])["paper_bpd"])
    claim = Claim("Tables 2 to 6: the variance over seeds is negligible", "no number", DENSITY)
    largest = cells["sd"].max()
    yield claim if pd.isna(largest) else claim.found(f"a deviation of at most {largest:.4f}", largest < ROUNDING)


def _trees(density: pd.DataFrame, theirs: pd.Series) -> Claim:
    text = "Tables 2 and 3: on MNIST at C = 64, “cross” beats “neighbor”, as §4.1 describes them"
    claim = Claim(text, "{:.2f} against {:.2f}".format(*theirs), DENSITY)
    runs = _select(
        density, "dataset == 'mnist' and components == 64 and recipe == 'paper' and lr == 0.05 and scheme == 'NoFlo'"
    )
    if runs.empty or not {"cross", "neighbor"} <= set(runs["tree"]):
        return claim
    bpd = runs.groupby("tree")["test_bpd"].mean()
    return claim.found("{cross:.3f} against {neighbor:.3f}".format_map(bpd), bpd["cross"] < bpd["neighbor"])


def _costs(read: Tables) -> Iterator[Claim]:
    executed = [executed_operations(scheme) for scheme in (NoFlo(), LogSumExp())]
    priced = cycles(pd.concat([paper_operations(), *executed], ignore_index=True))
    terms = {model: "{}C² + {}C + {}".format(*row).removesuffix(" + 0") for model, row in priced.iterrows()}
    theirs = "8C² + 18C + 48 against 8C² + 108C"
    claim = Claim("Equation 24: NoFlo takes slightly fewer cycles than LogSumExp", theirs, COST)
    ours = "{NoFlo, corrected} corrected and {NoFlo, executed} as executed, against {LogSumExp, executed}"
    saved = np.polyval(priced.loc["LogSumExp, executed"] - priced.loc["NoFlo, executed"], 64)
    yield claim.found(ours.format_map(terms), bool(saved > 0))
    timing = _select(read("timing"), f"path == 'plain' and scheme in {SCHEMES}")
    linear = Claim("Figure 3: on a GPU, an epoch's time is almost linear in C", "a plot", TIME)
    slower = Claim("Figure 3: on a GPU, NoFlo is somewhat slower than LogSumExp", "a plot", TIME)
    memory = Claim("Figure 3: both take the same memory", "no significant difference", TIME)
    for device, rows in timing.groupby("device") if len(timing) else ():
        wide = rows.pivot(index="components", columns="scheme")
        time, peak = (wide[column]["NoFlo"] / wide[column]["LogSumExp"] for column in ("epoch_s", "peak_mb"))
        power = np.polyfit(np.log(wide.index), np.log(wide["epoch_s"]["NoFlo"]), 1)[0]
        growth, ratio = f"C^{power:.1f} on the plain path", f"{_range(time, '.2f')} times its time on the plain path"
        memory = memory.found(f"a ratio of {_range(peak, '.2f')}, on the {device}", (peak - 1).abs().max() < 0.15)
        if device == "cuda":
            linear, slower = linear.found(growth, abs(power - 1) < 0.25), slower.found(ratio, time.median() > 1)
        else:  # which sorts first, so a GPU's rows replace these
            linear = Claim(linear.claim, linear.paper, TIME, f"on a CPU, {growth}")
            slower = Claim(slower.claim, slower.paper, TIME, f"on a CPU, {ratio}")
    yield from (linear, slower, memory)


def _ablation(read: Tables) -> Iterator[Claim]:
    table = _select(read("ablation"), f"scheme in {SCHEMES} and evaluated_with in {SCHEMES}")
    texts = {
        "float32": "Figure 4: the same weights get a lower bpd from NoFlo than from LogSumExp",
        "float64": "§4.3: and still do in float64",
    }
    for dtype, text in texts.items():
        claim = Claim(text, "a plot" if dtype == "float32" else "no number", ABLATION)
        rows = _select(table, f"evaluated_in == '{dtype}'")
        if len(rows):
            bpd = rows.pivot_table("test_bpd", ["dataset", "components", "scheme", "dtype", "seed"], "evaluated_with")
            gaps = bpd["LogSumExp"] - bpd["NoFlo"]
            claim = claim.found(
                f"they differ by at most {gaps.abs().max():.0e} bpd, in {len(gaps)} circuits", (gaps > ROUNDING).all()
            )
        yield claim
    claim = Claim("§4.3: LogSumExp loses probability mass", "no number", ABLATION)
    rows = _select(table, "evaluated_with == 'LogSumExp'")
    if len(rows):
        error = rows.groupby("evaluated_in")["certified_error"].max()
        ours = "it is within {float32:.0e} nats of the certified value in float32, and {float64:.0e} in float64"
        claim = claim.found(ours.format_map(error), error.max() > ROUNDING * 784 * math.log(2))
    yield claim


def _range(values: pd.Series, form: str) -> str:
    return " to ".join(dict.fromkeys(format(end, form).replace("-", "−") for end in (values.min(), values.max())))
