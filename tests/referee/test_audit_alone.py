"""The audit without a circuit, and with the trace's culprit."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions, nn

import pcnum


def draw(*shape, scale=1):
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def finding(report, check):
    return next(found for found in report.checks if found.check == check)


class Mixture(nn.Module):
    def __init__(self, variables=6, fault=""):
        super().__init__()
        self.leaves, self.weights = nn.Parameter(draw(variables, 3, 4, scale=2)), nn.Parameter(draw(4))
        self.fault = fault

    def forward(self, x, observed=None):
        tables = self.leaves.log_softmax(2 if self.fault == "axis" else 1)
        if self.fault == "half":
            tables = tables.half().to(tables.dtype)
        if self.fault == "one leaf":
            tables = tables + 0.01 * (torch.arange(len(tables)) == 77)[:, None, None]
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
            "flat": lambda: 0.001 * result - 0.3,
            "float32": lambda: result.float(),
        }
        return changes.get(self.fault, lambda: result)()


def as_circuit(model):
    leaves, weights = model.leaves.detach().double().softmax(1).mT, model.weights.detach().double().softmax(0)
    return pcnum.Circuit.from_arrays(leaves, [([range(len(leaves))], weights[None, None])])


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
        ("one leaf", 200, "marginals", None),
        ("axis", 200, "marginals", None),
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


@pytest.mark.parametrize(
    ("kind", "categories", "outcome"),
    [(torch.int64, 3, "failed"), (torch.int64, None, "failed"), (torch.float32, 3, "failed")]
    + [(torch.float32, None, "inconclusive")],  # whole numbers in floats may be a density's inputs
)
def test_distinct_inputs_that_sum_to_more_than_1_fail(kind, categories, outcome):
    model, x = Mixture(20, "flat").double(), (draw(8, 20) > 0).to(kind)
    seen = {}

    def candidate(x, dtype):
        seen.update(zip(map(tuple, x.tolist()), model(x.long()).exp().tolist(), strict=True))
        return model(x.long()).to(dtype)

    report = pcnum.audit(candidate, None, x, categories=categories)
    assert report.outcome == outcome and report.findings[0].check == "mass"
    assert f"{len(seen)} distinct inputs sum to {sum(seen.values()):.9f}"[:-2] in report.findings[0].evidence


def test_repeated_inputs_and_densities_may_sum_to_more_than_1():
    def coins(x, dtype):
        return torch.tensor([0.999, 0.001], dtype=dtype).log()[x].sum(1)

    def narrow(x, dtype):
        return distributions.Normal(*torch.tensor([0, 0.1], dtype=dtype)).log_prob(x.to(dtype)).sum(1)

    assert pcnum.audit(coins, None, torch.zeros(50, 20).long(), categories=2).outcome == "inconclusive"
    assert pcnum.audit(narrow, None, draw(50, 3, scale=0.1)).outcome == "inconclusive"
    assert pcnum.audit(narrow, None, torch.zeros(5, 3).long(), categories=0).outcome == "inconclusive"


@pytest.mark.parametrize("fault", ["", "one leaf"])
def test_nothing_passes_without_evidence_on_the_mass(fault):
    model, x = Mixture(784, fault), inputs(784)
    report = pcnum.audit(model, None, x, categories=3)
    assert report.outcome == "inconclusive" and [found.check for found in report.findings] == ["mass"]
    assert all(words in report.cause for words in ("`observed`", "65,536 states", "a circuit"))
    assert pcnum.audit(model, None, x, categories=3, observed=x >= 0).outcome == ("failed" if fault else "passed")


def test_in_float32_a_little_mass_in_each_variable_fails():
    """Together they double it."""
    model, x = Mixture(784), inputs(784)

    def heavy(x, dtype, observed):
        return model(x, observed) + 1e-3 * observed.sum(1)

    options = {"categories": 3, "observed": x >= 0, "dtypes": [torch.float32]}
    assert pcnum.audit(heavy, None, x, **options).outcome == "failed"
    assert pcnum.audit(model, None, x, **options).passed


def test_a_mask_is_no_evidence_unless_every_variable_can_be_summed():
    for categories in (None, [3] * 5 + [0]):
        report = pcnum.audit(Mixture(), None, inputs(), categories=categories, observed=inputs() >= 0)
        assert report.outcome == "inconclusive" and "`categories`" in report.cause


@pytest.mark.parametrize("variables", [1, 2, 30])
@pytest.mark.parametrize(
    ("scale", "factor", "outcome"),
    [(1, 1, "passed"), (1, 1.01, "failed"), (1, 0.9, "inconclusive"), (0.004, 1, "inconclusive")],
)
def test_a_density_is_integrated(variables, scale, factor, outcome):
    """A grid can miss mass, and it cannot resolve a narrow peak, so neither of those is shown to be a fault."""

    def candidate(x, dtype, observed=True):
        normal = distributions.Normal(*torch.tensor([[100, 101], [scale, 1]], dtype=dtype))
        logs = (normal.log_prob(x.to(dtype)[..., None]) + math.log(factor)) * torch.as_tensor(observed)[..., None]
        return logs.sum(1).logsumexp(1) - math.log(2)

    x = 100 + draw(20, variables)
    assert pcnum.audit(candidate, None, x, observed=x > 0 if variables > 2 else None).outcome == outcome


@pytest.mark.parametrize(
    "density",
    [
        lambda x: distributions.Gamma(2, 1).log_prob(x),  # which raises below 0
        lambda x: (2 * x).log(),  # NaN below 0
        lambda x: -x,  # an exponential's formula, which grows below 0
        lambda x: 0 * x,  # a uniform one, which goes on above 1
        lambda x: (0 * x).where((x > 0) & (x < 1), -math.inf),
    ],
)
def test_a_density_that_ends_does_not_fail(density):
    x = torch.linspace(0.02, 0.98, 16)[:, None]
    assert pcnum.audit(lambda x, dtype: density(x.to(dtype)), None, x).outcome != "failed"
    assert pcnum.audit(lambda x, dtype: density(x.to(dtype)) + 2, None, x).outcome != "passed"


def test_a_round_probability_is_no_floor():
    def table(x, dtype):
        return torch.tensor([0.1, 0.1, 0.8], dtype=dtype).log()[x].sum(1)

    assert pcnum.audit(table, None, torch.tensor([[2, 2]]), categories=3).passed


def test_a_backward_pass_may_raise_any_error():
    class Unfinished(Mixture):
        def forward(self, x):
            result = super().forward(x)
            if result.requires_grad:
                result.register_hook(lambda gradient: {}["saved"])
            return result

    model = Unfinished(2)
    report = pcnum.audit(model, None, torch.tensor([[0, 1]]), categories=3, parameters=model.parameters())
    assert report.outcome == "failed" and "KeyError" in finding(report, "gradient").evidence


def test_a_last_category_that_no_variable_can_take_is_tried():
    def clamped(x, dtype):
        return distributions.Categorical(probs=torch.tensor([1, 0], dtype=dtype)).log_prob(x)

    circuit = pcnum.Circuit.from_arrays([[[1.0, 0.0]]], [([[0]], [[[1.0]]])])
    report = pcnum.audit(clamped, circuit, torch.tensor([[0]]))
    assert report.outcome == "failed" and report.culprit.symptom == "guard"


def test_the_gradient_is_checked_under_inference_mode():
    model = Mixture(2)
    with torch.inference_mode():
        report = pcnum.audit(model, None, torch.tensor([[0, 1]]), categories=3, parameters=model.parameters())
    assert finding(report, "gradient").passed


@pytest.mark.parametrize(("variables", "known"), [(6, "categories"), (200, "categories"), (200, ""), (200, "circuit")])
def test_a_blank_input_is_run_alone(variables, known):
    """Alone, it gets one class from `one_hot`, which broadcasts over a whole table: log p is 0."""
    tables, x = draw(variables, 2).double().softmax(1), (draw(40, variables) > 0).long()
    circuit = pcnum.Circuit.from_arrays(tables[:, None], [([range(variables)], [[[1]]])])

    def candidate(x, dtype):
        return (nn.functional.one_hot(x) * tables.to(dtype)).sum(2).log().sum(1)

    categories = 2 if known == "categories" else None
    report = pcnum.audit(candidate, circuit if known == "circuit" else None, x, categories=categories)
    assert "alone" in report.findings[0].evidence and abs(candidate(0 * x[:1], torch.float64)) < 1e-12
    assert report.outcome == "failed" and report.findings[0].check == "batch" and "one_hot" in report.cause


@pytest.mark.parametrize("has_circuit", [False, True])
def test_the_cause_is_the_clamp_that_the_trace_found(has_circuit):
    tables = torch.tensor([[[1, 0], [1, 0]], [[0.25, 0.75], [0.375, 0.625]]])  # [variables, components, categories]

    def candidate(x, dtype):
        leaves = distributions.Categorical(probs=tables.to(dtype))
        return leaves.log_prob(x[..., None]).sum(1).logsumexp(1) - math.log(2)

    circuit = pcnum.Circuit.from_arrays(tables, [([[0, 1]], [[[0.5, 0.5]]])]) if has_circuit else None
    report = pcnum.audit(candidate, circuit, [[1, 0], [0, 1]], categories=None if has_circuit else 2)
    assert report.outcome == "failed" and report.culprit.symptom == "guard" and "clamp" in report.cause
    assert report.culprit.source in finding(report, "reference" if has_circuit else "precision").cause
    assert "cancels" not in str(report) and "out of range" not in str(report)


def test_code_that_ignores_the_dtype_is_inconclusive():
    assert pcnum.audit(Mixture(fault="float32"), None, inputs(), categories=3).outcome == "inconclusive"


def test_the_gradient():
    for fault, outcome in {"": "passed", "detach": "failed"}.items():
        model = Mixture(fault=fault)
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
    model = Mixture()
    circuit = as_circuit(model)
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
