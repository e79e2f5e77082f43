"""The audit without a circuit, on modules, and with the trace's culprit."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from trace_catalogue import draw

import pcnum


class Mixture(nn.Module):
    def __init__(self, variables=6, fault=""):
        super().__init__()
        self.leaves, self.weights = nn.Parameter(draw(variables, 3, 4, scale=2)), nn.Parameter(draw(4))
        self.fault = fault

    def forward(self, x, observed=None):
        tables = self.leaves.log_softmax(2 if self.fault == "axis" else 1)
        if self.fault == "half":
            tables = tables.half().to(tables.dtype)
        logs = tables[torch.arange(x.shape[1]), x]
        if observed is not None and self.fault != "mask ignored":
            logs = logs.where(observed[..., None], 0)
        joint = logs.sum(1) + self.weights.log_softmax(0)
        if self.fault == "epsilon":
            return (joint.exp().sum(1) + 1e-6).log()
        if self.fault == "linear":
            return joint.exp().sum(1).log()
        if self.fault == "detach":
            shift = joint.amax(1)
            return (joint - shift[:, None].detach()).exp().sum(1).log() + shift
        result = joint.logsumexp(1)
        changes = {
            "clamp": lambda: result.clamp_min(-12.3),
            "batch": lambda: result - 0.01 * result.mean(),
            "random": lambda: result + 0.01 * torch.rand_like(result),
            "nan": lambda: result + (1.5 - x[:, 0]).log() * 0,
            "float32": lambda: result.float(),
        }
        return changes.get(self.fault, lambda: result)()


def inputs(variables=6):
    return (draw(5, variables) > 0).long()


@pytest.mark.parametrize("variables", [6, 200])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float32,), (torch.float64,)])
def test_correct_code_passes(variables, dtypes):
    model, x = Mixture(variables), inputs(variables)
    report = pcnum.testing.assert_faithful(model, None, x, categories=3, observed=x >= 0, dtypes=dtypes)
    outcomes = {check.check: check.outcome for check in report.checks}
    assert outcomes["mass"] == ("passed" if variables == 6 else "not run") and outcomes["marginals"] == "passed"
    assert "without a circuit" in report.verdict and report.culprit is None and model.leaves.dtype == torch.float32


@pytest.mark.parametrize(
    ("fault", "variables", "check", "source"),
    [
        ("axis", 6, "mass", None),
        ("epsilon", 6, "mass", "1e-6"),
        ("epsilon", 200, "floor", "1e-6"),
        ("clamp", 200, "floor", "clamp_min"),
        ("half", 200, "trace", "half()"),
        ("linear", 200, "precision", "joint.exp()"),
        ("batch", 6, "batch", None),
        ("random", 6, "batch", None),
        ("nan", 6, "NaN", "1.5 - x"),
        ("mask ignored", 200, "marginals", None),
    ],
)
def test_a_fault_fails_its_check_and_its_line_is_named(fault, variables, check, source):
    x = inputs(variables)
    observed = x >= 0 if check == "marginals" else None
    report = pcnum.audit(Mixture(variables, fault), None, x, categories=3, observed=observed)
    assert report.outcome == "failed" and check in [found.check for found in report.findings if not found.inconclusive]
    if source:
        assert source in report.culprit.source and source in str(report) and "trace blames" in report._repr_html_()
    else:
        assert report.culprit is None


def test_code_that_ignores_the_dtype_is_inconclusive():
    assert pcnum.audit(Mixture(fault="float32"), None, inputs(), categories=3).outcome == "inconclusive"


def test_the_gradient():
    for fault, outcome in {"": "passed", "detach": "failed"}.items():
        model = Mixture(fault=fault).double()
        assert pcnum.audit(model, None, inputs(), categories=3, parameters=model.parameters()).outcome == outcome


def test_a_uniform_distribution_is_no_floor_and_zeros_are_no_fault():
    for probabilities in ([0.1] * 10, [0.5, 0.5] + [0.0] * 8, [0.8, 0.1, 0.1] + [0.0] * 7):

        def candidate(x, dtype, probabilities=probabilities):
            return torch.tensor(probabilities, dtype=dtype).log()[x].sum(1)

        assert pcnum.audit(candidate, None, [[0, 1]], categories=10).passed


def test_real_variables_numpy_and_missing_cells():
    def normal(x, dtype, observed, floor=-np.inf):
        logs = -0.5 * (x.astype(str(dtype).removeprefix("torch.")) ** 2 + np.log(2 * np.pi).item())
        return np.where(observed, logs, 0).sum(1).clip(min=floor)

    x = draw(9, 5).double().numpy()
    x[0, 1] = np.nan
    assert pcnum.audit(normal, None, x).passed
    assert pcnum.audit(lambda *given: normal(*given, floor=-100), None, x).findings[0].check == "floor"


def test_with_a_circuit_a_module_serves_and_the_culprit_is_named():
    model = Mixture().double()
    leaves, weights = model.leaves.softmax(1).mT.detach(), model.weights.softmax(0).detach()
    circuit = pcnum.Circuit.from_arrays(leaves, [([range(6)], weights[None, None])])
    assert pcnum.audit(model, circuit, inputs()).passed
    for fault, source in {"epsilon": "1e-6", "half": "half()", "clamp": "clamp_min"}.items():
        report = pcnum.audit(Mixture(fault=fault), circuit, inputs())
        assert report.outcome == "failed" and source in report.culprit.source and report.culprit.module == "Mixture"
    with pytest.raises(ValueError, match="this circuit has its own"):
        pcnum.audit(model, circuit, inputs(), categories=3)


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        ([0, 1], {}, "as .batch, variables."),
        ([[0, 3]], {"categories": 3}, r"x\[0, 1\] is 3, but a category is a whole number from 0 to 2"),
        ([[0, 1]], {"categories": [2, 2, 2]}, "one for each of the 2"),
        ([[0, 1]], {"categories": 2.5}, "whole number"),
        ([[0, 1]], {"observed": [1, 0]}, "boolean mask"),
        (pd.DataFrame([[0, 1]]), {}, "read_data"),
    ],
)
def test_bad_input(x, options, words):
    with pytest.raises(ValueError, match=words):
        pcnum.audit(Mixture(2), None, x, **options)
