"""A user's scheme is priced and measured like ours."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import pcnum
from pcnum.bench.contestants import Ours
from pcnum.bench.fresh import run_fresh, training_memory
from pcnum.bench.workload import Workload
from pcnum.experiments.noflo import cost
from pcnum.experiments.noflo.operations import cycles, executed_operations
from pcnum.experiments.sweep import Place, perform
from pcnum.referee.timing import conditions


def from_notebook():
    """The base-2 scheme, which no other process can import."""
    (file,) = (Path(__file__).parents[2] / "notebooks").glob("02-*.ipynb")
    cells = ["".join(cell["source"]) for cell in json.loads(file.read_text(encoding="utf-8"))["cells"]]
    names = {"__name__": "__main__", "dataclass": dataclass, "math": math, "pcnum": pcnum}
    exec(next(cell for cell in cells if "class LogSumExp2" in cell), names)
    return names["LogSumExp2"]()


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


def test_a_timing_row_names_its_scheme_its_threads_and_its_heap(monkeypatch, tmp_path):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setattr(cost, "_workload", lambda components, device: Workload((2, 2), components))
    monkeypatch.setattr(cost, "run_fresh", lambda job, *arguments: job(*arguments))
    mine = cost.measure_training([from_notebook()], 64)
    assert mine[["scheme", "path"]].values.tolist() == [["LogSumExp2", "tuned"], ["LogSumExp2", "plain"]]
    assert "LogSumExp2" in [text.get_text() for text in pcnum.plots.time_and_memory(mine).legends[0].texts]
    for rows in (mine, perform(cost.Timing(64, "NoFlo"), Place(tmp_path))["timing"]):
        assert set(rows["hardware"]) == {conditions("cpu")}
    assert conditions("cpu").startswith(pcnum.describe("cpu")) and "MALLOC_TRIM_THRESHOLD_=65536" in conditions("cpu")
