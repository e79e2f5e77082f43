"""The cost model: the paper's count of clock cycles, and our model of a step from bandwidth and arithmetic."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from scipy.optimize import nnls

from pcnum.bench.contestants import Ours
from pcnum.bench.workload import DATASET, Workload
from pcnum.datasets import load_dataset
from pcnum.experiments.checks import components, list_of, naming
from pcnum.experiments.experiment import NOT_RUN, Claim, Experiment, Parameters, Results, effect_verdict, span
from pcnum.experiments.noflo.operations import (
    POWERS,
    check_prices,
    cycles,
    executed_operations,
    paper_operations,
    price_list,
)
from pcnum.experiments.noflo.paper import SCHEMES
from pcnum.experiments.noflo.run import KNOWN
from pcnum.experiments.noflo.timing import BATCH, against_components, on_one_device, step_times, workload
from pcnum.experiments.sweep import Job, Place, Tables
from pcnum.plots.style import PAGE, PAPER, POINT, legend, lines, picture, require, style

TERMS = ["steps", "bytes", "flops", "values"]
_RATES = {"bytes": "GB/s", "flops": "GFLOP/s", "values": "billion values a second"}
_SIGNIFICANCE = 0.01
_MODELS = {"model_ms": {"color": "black"}, "paper_ms": {"color": PAPER, "linestyle": "--"}}


@dataclass(frozen=True)
class Operations(Job):
    """The operations in one region, as the paper counts them and as each scheme executes them, with their `price`.

    `prices` is JSON, for the operations whose price is not the usual one.
    """

    table: ClassVar[str] = "operations"

    schemes: str = shlex.join(SCHEMES)
    prices: str = "{}"

    def perform(self, place: Place) -> Tables:
        executed = [executed_operations(place.scheme(name, KNOWN)) for name in shlex.split(self.schemes)]
        rows = pd.concat([paper_operations(), *executed], ignore_index=True)
        return {self.table: rows.assign(price=price_list(rows, json.loads(self.prices)))}


@dataclass(frozen=True)
class Cost(Job):
    """`NoFlo`'s tuned step at several C, all in turns, for `fit_cost_model`.

    The sizes in `fitted` are timed at batches of 25 and 100, and those in `held_out` at the paper's 50.
    """

    table: ClassVar[str] = "cost"

    fitted: str
    held_out: str
    device: str = "cpu"

    def perform(self, place: Place) -> Tables:
        if both := set(self.fitted.split()) & set(self.held_out.split()):
            raise ValueError(f"C = {min(both)} is among both the fitted sizes and those that test the fit")
        sizes = [(int(c), batch, "fitted") for c in self.fitted.split() for batch in (BATCH // 2, 2 * BATCH)]
        sizes += [(int(c), BATCH, "held out") for c in self.held_out.split()]
        workload(max(c for c, _, _ in sizes), place.device).require_room(3, training=True)
        entries = [(Ours(workload(c, place.device), "auto", place.scheme("NoFlo")), batch) for c, batch, _ in sizes]
        times = step_times(entries, 5, 2 if self.device == "cpu" else 20)  # a GPU's steps are short, so it takes more
        rows = [(*size, np.median(ms), len(ms)) for size, ms in zip(sizes, times, strict=True)]
        table = pd.DataFrame(rows, columns=["components", "batch", "role", "step_ms", "samples"])
        return {self.table: table.assign(source=load_dataset(DATASET).label)}


def jobs(profile: str, device: str) -> list[Job]:
    sizes = ("16 48 80", "32 64 96") if profile == "quick" else ("16 48 96 192", "32 64 128 256")
    return [] if profile == "paper" else [Operations(), Cost(*sizes, device)]


def own_jobs(given: Parameters) -> list[Job]:
    names = shlex.join(scheme.name for scheme in given["SCHEMES"])
    fitted, held_out = (" ".join(map(str, sizes)) for sizes in (given.get("FITTED", [12, 24, 48]), given["SIZES"]))
    return [Operations(names, json.dumps(given.get("PRICES", {}))), Cost(fitted, held_out, given["DEVICE"])]


def _check_fitted(name: str, value: Any) -> list[int]:
    sizes = list_of(components)(name, value)
    if 2 * len(set(sizes)) < len(TERMS):
        raise ValueError(f"{name} needs at least two values of C, to fit {len(TERMS)} prices, not {value!r}")
    return sizes


def work_in_a_step(components: int, batch: int) -> list[float]:
    """The `TERMS`: one step, 24 bytes a parameter, 6 operations a weight and image, and the values in all regions."""
    work = Workload((28, 28), components)
    regions = work.tree.variables + sum(map(len, work.tree.layers))
    return [1, 24 * work.parameters, 6 * work.weights * batch, regions * components * batch]


def fit_cost_model(cost: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Fit the prices of the `TERMS` to measured steps, by non-negative least squares on the relative error.

    Args:
        cost: The rows of the result table `cost` for one device. Only those whose `role` is "fitted" set the prices.
    Returns:
        The table with each row's `model_ms`, relative `miss` and `paper_ms`, and the prices in seconds. `paper_ms` is
        Equation 24 for every image, times the one factor that suits the same rows best, since clock cycles are not
        seconds. A price can be 0, or little but noise, so show them with `price_table`.
    Example:
        >>> from pcnum.experiments.noflo.cost import fit_cost_model
        >>> table, prices = fit_cost_model(pcnum.notebook.Results()["cost"].query("device == 'cpu'"))
        >>> prices.index.tolist()
        ['steps', 'bytes', 'flops', 'values']
    """
    work = _work(cost)
    paper = np.polyval(cycles(paper_operations()).loc["NoFlo, as printed"], cost["components"]) * cost["batch"]
    fitted, seconds = (cost["role"] == "fitted").to_numpy(), cost["step_ms"].to_numpy() / 1e3
    if fitted.sum() < len(TERMS):
        raise ValueError(f"{len(TERMS)} prices need as many fitted rows, and the table has {fitted.sum()}")
    paper_work = paper.to_numpy(float)[:, None]
    prices, factor = (_fit(terms[fitted], seconds[fitted])[0] for terms in (work, paper_work))
    table = cost.assign(model_ms=1e3 * work @ prices, paper_ms=1e3 * paper_work @ factor)
    return table.assign(miss=table["model_ms"] / table["step_ms"] - 1), pd.Series(prices, TERMS)


def price_table(cost: pd.DataFrame) -> pd.DataFrame:
    """Say what each term of the cost model comes to, where the measured steps determine that.

    The terms grow together, and arithmetic can hide behind the wait for memory. The fit may then give a term a price
    near 0, whose inverse is no rate of any machine. So a term gets a figure only if the fit is significantly worse
    without it, by an F-test at the 1% level.

    Args:
        cost: The rows of the result table `cost` for one device.
    Returns:
        A row for each of the `TERMS`. `largest_share` is the most that it takes of any fitted step, and `amounts_to`
        is text, such as "47 GB/s" or "not determined by these timings".
    Example:
        >>> from pcnum.experiments.noflo.cost import price_table
        >>> price_table(pcnum.notebook.Results()["cost"].query("device == 'cpu'"))["term"].tolist()
        ['steps', 'bytes', 'flops', 'values']
    """
    prices, fitted = fit_cost_model(cost)[1].to_numpy(), cost[cost["role"] == "fitted"]
    work, seconds = _work(fitted), fitted["step_ms"].to_numpy() / 1e3
    squares, freedom = _fit(work, seconds)[1], len(fitted) - len(TERMS)
    noise = max(squares / freedom, np.finfo(float).eps) if freedom else math.inf
    rows = []
    for number, (term, price) in enumerate(zip(TERMS, prices, strict=True)):
        worsening = _fit(np.delete(work, number, axis=1), seconds)[1] - squares
        text = "not determined by these timings"
        if freedom and worsening > noise * stats.f.isf(_SIGNIFICANCE, 1, freedom):
            text = f"{1e-9 / price:.3g} {_RATES[term]}" if term in _RATES else f"{1e3 * price:.3g} ms a step"
        rows.append((term, (work[:, number] * price / (work @ prices)).max(), text))
    return pd.DataFrame(rows, columns=["term", "largest_share", "amounts_to"])


def _work(cost: pd.DataFrame) -> np.ndarray:
    return np.array([work_in_a_step(c, batch) for c, batch in zip(cost["components"], cost["batch"], strict=True)])


def _fit(terms: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, float]:
    """The prices, and the sum of the squared relative errors that they leave."""
    relative = terms / seconds[:, None]
    scaled, residual = nnls(relative / relative.max(0), np.ones(len(relative)))
    return scaled / relative.max(0), residual**2


def _last_job(rows: pd.DataFrame, *settings: str) -> pd.DataFrame:
    return rows.merge(rows[list(settings)].tail(1))


def _operations(results: Results) -> pd.DataFrame:
    return _last_job(results.rows("operations"), "schemes", "prices")


def _cycles(results: Results) -> pd.DataFrame:
    rows = _operations(results)
    return cycles(rows, prices=dict(zip(rows["operation"], rows["price"], strict=True)))


def _held_out(results: Results) -> pd.DataFrame:
    cost = _last_job(on_one_device(results.rows("cost")), "fitted", "held_out")
    held_out = fit_cost_model(cost)[0].query("role == 'held out'").sort_values("components")
    require(held_out)
    return held_out


def _polynomial(coefficients: pd.Series) -> str:
    """Such as "8C² + C − 3"."""
    terms = zip(coefficients[POWERS], ("C²", "C", ""), strict=True)
    words = [power if number == 1 and power else f"{number:g}{power}" for number, power in terms if number]
    return " + ".join(words).replace("+ -", "− ") or "0"


def draw(results: Results) -> Figure:
    held_out, figure, names = _held_out(results), picture(PAGE, 2.0), []
    count, time = figure.subplots(1, 2)
    if results["operations"].empty:
        count.text(0.5, 0.5, NOT_RUN, transform=count.transAxes, ha="center", color=PAPER)
    else:
        sizes, executed = 2 ** np.arange(1, 9), _cycles(results).filter(like=", executed", axis=0)
        names = [model.removesuffix(", executed") for model in executed.index]
        per_weight = pd.DataFrame(executed.to_numpy() @ np.vander(sizes, 3).T / sizes**2, names, sizes)
        rows = per_weight.reset_index(names="scheme").melt("scheme", var_name="components", value_name="cycles")
        lines(count, rows.astype({"components": int}), "components", "cycles", "scheme")
        against_components(count, pd.Series(sizes))
    count.set(title="Counted, in one region", ylabel="cycles for each weight")
    for column, look in _MODELS.items():
        time.plot(held_out["components"], held_out[column], **look)
    measured = style("NoFlo") | POINT | {"marker": "x"}
    time.plot(held_out["components"], held_out["step_ms"], **measured)
    against_components(time, held_out["components"])
    time.set(title="Timed, at sizes that were not fitted", ylabel="ms a training step")
    models = {"NoFlo, timed": measured, "our model": _MODELS["model_ms"], "Equation 24, scaled": _MODELS["paper_ms"]}
    legend(figure, names, models)
    return figure


def caption(results: Results) -> str:
    held_out, operations = _held_out(results), results["operations"]
    ours, theirs = (span(held_out[column] / held_out["step_ms"] - 1, "+z.0%") for column in _MODELS)
    own: Mapping[str, float] = json.loads(operations["prices"].iloc[-1]) if len(operations) else {}
    changed = "".join(f", with {price:g} for {name}" for name, price in own.items())
    return (
        f"Left: the operations that each scheme executes, priced by the NoFlo paper's Table 1{changed}. Right: our "
        f"model with memory traffic misses a step's time by {ours}, and the paper's count of cycles, scaled to suit, "
        f"by {theirs}. {held_out['hardware'].iloc[0]}."
    )


def table(results: Results) -> pd.DataFrame:
    """The paper's Table 1 and Equations 17 to 24, beside what is executed."""
    rows = _operations(results)
    counts = rows.set_index(["operation", "model"]).apply(_polynomial, axis=1).unstack()
    prices, totals = rows.groupby("operation", sort=False)["price"].first(), _cycles(results).apply(_polynomial, axis=1)
    table = counts.loc[prices.index, totals.index].fillna("")
    table.insert(0, "Cycles", prices.map("{:g}".format))
    table.loc["all, in cycles"] = ["", *totals]
    return table.rename_axis(index="Operation", columns=None).reset_index()


def _fewer_cycles(results: Results) -> tuple[str, str]:
    priced = _cycles(results)
    if not {"NoFlo, executed", "LogSumExp, executed"} <= set(priced.index):
        return NOT_RUN, NOT_RUN
    noflo, logsumexp = (priced.T[f"{scheme}, executed"] for scheme in SCHEMES)
    saved = float(np.polyval(logsumexp - noflo, 64))  # at the paper's smallest C
    return f"as executed, {_polynomial(noflo)} against {_polynomial(logsumexp)}", effect_verdict(saved)


_CLAIM = Claim("NoFlo, Equation 24", "NoFlo takes slightly fewer clock cycles", "8C² + 18C + 48 against 8C² + 108C")
EXPERIMENT = Experiment(
    name="cost-model",
    notebook="03-cost-model",
    jobs=jobs,
    own_jobs=own_jobs,
    checks={"FITTED": _check_fitted, "PRICES": naming(check_prices)},
    draw=draw,
    caption=caption,
    table=table,
    claims=lambda results: [_CLAIM.tested(_fewer_cycles, results)],
    finding="The cost model",
)
