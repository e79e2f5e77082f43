"""A user's scheme is priced and measured like ours."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

import pcnum
from pcnum.bench.contestants import Ours, run_fresh, training_memory
from pcnum.bench.workload import Workload
from pcnum.experiments.noflo import ablation, cost, run, timing
from pcnum.experiments.noflo.operations import POWERS, cycles, executed_operations
from pcnum.plots.style import style


def from_notebook(number="02", name="LogSumExp2"):
    """A scheme that no other process can import."""
    (file,) = (Path(__file__).parents[2] / "notebooks").glob(f"{number}-*.ipynb")
    cells = ["".join(cell["source"]) for cell in json.loads(file.read_text(encoding="utf-8"))["cells"]]
    names = {"__name__": "__main__", "dataclass": dataclass, "math": math, "pcnum": pcnum}
    exec(next(cell for cell in cells if f"class {name}" in cell), names)
    return names[name]()


def summing_by(weighted_sum):
    return type("Mine", (pcnum.Linear,), {"weighted_sum": staticmethod(weighted_sum)})()


def priced(scheme, **prices):
    return cycles(executed_operations(scheme), prices=prices).iloc[0].tolist()


def test_the_base_2_scheme_pays_for_its_exponentials():
    # As LogSumExp, but `sum` adds a first 0, the logarithm is divided, and nan_to_num guards the shift.
    assert priced(from_notebook()) == [8, 108 + 3 + 19, 12]
    assert priced(from_notebook(), exp2=20.5) == [8, 108 + 3 + 19 - 68 + 20.5, 12]
    with torch.inference_mode():
        assert priced(from_notebook()) == [8, 108 + 3 + 19, 12]


@pytest.mark.parametrize("scheme", [*pcnum.SCHEMES, pcnum.ExtendedRange()], ids=lambda scheme: scheme.name)
def test_only_moving_data_is_free(scheme):
    operations = executed_operations(scheme)
    each = cycles(operations.assign(model=operations["operation"])).sum(axis=1)
    assert (each.drop("move", errors="ignore") > 0).all() and len(each) == len(operations)
    assert priced(type("Same", (type(scheme),), {})()) == priced(scheme)


@pytest.mark.parametrize(
    ("weighted_sum", "name", "expected"),
    [
        (lambda w, v: (v @ w.mT).sqrt(), "sqrt", [8, 5 + 100, 0]),
        (lambda w, v: (v[:, :, None] * w[:, None]).logsumexp(-1), "logsumexp", [5 + 100, 5, 0]),
        (lambda w, v: torch.from_numpy(np.exp((v @ w.mT).numpy())), "outside torch", [8, 5 + 100, 0]),
        (lambda w, v: torch.tensor((v @ w.mT).tolist()), "outside torch", [8, 5 + 100, 0]),
    ],
)
def test_an_operation_without_a_price_asks_for_one(weighted_sum, name, expected):
    with pytest.raises(ValueError, match=f"prices={{'{name}': ...}}"):
        priced(summing_by(weighted_sum))
    assert priced(summing_by(weighted_sum), **{name: 100}) == expected


@pytest.mark.parametrize(
    ("weighted_sum", "expected"),
    [
        (lambda w, v: torch.einsum("rbi,roi->rbo", v, w), [8, 5, 0]),
        (lambda w, v: (v[:, :, None] * w[:, None]).sum(-1), [8, 5, 0]),
        (lambda w, v: (w[0] @ v[0, 0])[None, None], [8, 5, 0]),
        (lambda w, v: (v[:, :, None] * w[:, None]).max(-1).values, [5 + 2, 5, 0]),
        (lambda w, v: torch.add(v @ w.mT, v, alpha=2), [8, 5 + 3 + 5, 0]),
    ],
)
def test_the_price_does_not_depend_on_the_spelling(weighted_sum, expected):
    assert priced(summing_by(weighted_sum)) == expected


@pytest.mark.parametrize("prices", [{"exp": -1}, {"exp": math.nan}, {"exp": "68"}, {"Exp": 1}])
def test_a_wrong_price_is_refused(prices):
    with pytest.raises(ValueError, match="(?i)exp"):
        priced(pcnum.LogSumExp(), **prices)


def test_an_empty_subclass_that_cannot_be_imported_takes_the_same_memory():
    class Same(pcnum.LogSumExp):
        pass

    ours, same = (
        run_fresh(training_memory, Ours(Workload((4, 4), 2), "plain", scheme), 5)["value"]
        for scheme in (pcnum.LogSumExp(), Same())
    )
    assert same == pytest.approx(ours, abs=15)  # MB. Loading the kernels for only one of them would add over 100.


def test_a_lookup_costs_what_it_fetches_and_not_the_size_of_its_table():
    counts = executed_operations(from_notebook("03", "Log1pTable")).set_index("operation")
    assert counts.loc["lookup", POWERS].tolist() == [2, -2, 0]  # two entries for each of an output's C - 1 additions
    assert not {"exp", "log"} & set(counts.index)


def test_a_scheme_from_a_notebook_goes_through_the_whole_study(monkeypatch, tmp_path):
    data = pcnum.load_dataset("fashion-mnist-sample")
    few = replace(data, test=replace(data.test, x=data.test.x[:4], y=data.test.y[:4]))
    monkeypatch.setattr(run, "load_dataset", lambda name: few)
    monkeypatch.setattr(ablation, "MPMATH_IMAGES", 1)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setattr(timing, "workload", lambda components, device: Workload((2, 2), components))
    monkeypatch.setattr(timing, "run_fresh", lambda job, entry, size: entry.label() | {"value": 9, "baseline_mb": 1})
    table = from_notebook("03", "Log1pTable")
    coarse = type("A coarse table", (type(table),), {"table": (table.table * 4).round() / 4})()
    given = {"SCHEMES": [pcnum.NoFlo(), table], "C": 2, "IMAGES": 60, "SIZES": [16], "PATHS": ["plain"]}
    yours = pcnum.notebook.Yours(device="cpu", kept=tmp_path, PRICES={"lookup": 100}, **given)
    yours.add("cost", pcnum.notebook.Results()["cost"])
    yours.run(cost.own_jobs(yours.parameters | {"DEVICE": "cpu"})[0], "figure-4-float32")
    yours.run("figure-3-time-and-memory", SCHEMES=[table, coarse])  # an approximation is timed like any other

    for name in ("cost-model", "figure-3-time-and-memory", "figure-4-float32"):
        (legend,) = yours.show(name).legends
        (line,) = (
            line for line, text in zip(legend.get_lines(), legend.texts, strict=True) if "Log1p" in text.get_text()
        )
        assert line.get_color() == style("Log1pTable")["color"]
    assert "with 100 for lookup" in yours.show("cost-model").get_suptitle()
    assert yours["timing"]["scheme"].tolist() == ["Log1pTable", "A coarse table"]
    assert all("MALLOC_TRIM_THRESHOLD_=65536" in hardware for hardware in yours["timing"]["hardware"])
    errors = yours.rows("ablation", evaluated_with="Log1pTable", evaluated_in="float64")["certified_error"]
    interpolation = (1 / 64) ** 2 / 8 / 4  # h² / 8 times the largest second derivative, in each of 783 additions
    assert len(errors) == 2 and errors.between(1e-6, 783 * interpolation).all()
