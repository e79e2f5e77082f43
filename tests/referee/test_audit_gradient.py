"""With `parameters`, the audit holds a candidate's gradient against differences of its own values."""

import copy

import numpy as np
import pytest
import torch
from circuits import random_circuit, random_rat

import pcnum


class Model:
    """Log-sum-exp with one shift a region, on logits or on unnormalised probabilities."""

    def __init__(self, subtracted=torch.Tensor.detach, added=torch.Tensor.detach, logits=True, spread=1):
        self.circuit = random_circuit(1, variables=8, components=3, categories=3, spread=spread)
        leaves, layers = self.circuit.to_arrays()
        self.children = [children for children, _ in layers]
        tables = [torch.tensor(table) for table in (leaves, *(weights for _, weights in layers))]
        self.parameters = [(table.log() if logits else table).requires_grad_() for table in tables]
        self.subtracted, self.added, self.logits = subtracted, added, logits
        self.x = pcnum.sample(self.circuit, 4)

    def __call__(self, x, dtype):
        leaves, *layers = ((p if self.logits else p.log()).softmax(2).to(dtype) for p in self.parameters)
        values = [leaf.T[column].log() for leaf, column in zip(leaves, torch.as_tensor(x).T, strict=True)]
        for children, weights in zip(self.children, layers, strict=True):
            for row, matrix in zip(children, weights, strict=True):
                product = sum(values[child] for child in row if child >= 0)
                shift = product.amax(1, keepdim=True)
                values.append(((product - self.subtracted(shift)).exp() @ matrix.T).log() + self.added(shift))
        return values[-1]

    def audit(self, candidate=None, **options):
        return pcnum.audit(candidate or self, self.circuit, self.x, **{"parameters": self.parameters} | options)


def attached(shift):
    return shift


def gradient(report):
    return next(check for check in report.checks if check.check == "gradient")


@pytest.mark.parametrize(
    "steps", [{}, {"subtracted": attached, "added": attached}, {"logits": False}, {"logits": False, "spread": 8}]
)
def test_a_right_gradient_passes(steps):
    report = Model(**steps).audit(dtypes=[torch.float64])
    assert report.passed and gradient(report).passed


@pytest.mark.parametrize("steps", [{"added": attached}, {"subtracted": attached}, {"added": attached, "logits": False}])
def test_a_shift_that_is_detached_on_one_side_fails_only_if_gradients_are_asked_for(steps):
    model = Model(**steps)
    without, report = model.audit(parameters=None), model.audit(dtypes=[torch.float32])
    assert without.passed and gradient(without).outcome == "not run"
    assert report.outcome == "failed" and report.findings == [gradient(report)] and "detached" in report.cause


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda value: value.detach(), "No gradient"),
        (lambda value: value.detach().numpy(), "No gradient"),
        (lambda value: value + 63 * (value - value.detach()), "64 times"),
        (lambda value: value + 0.003 * (value - value.detach()), "1.003 times"),
        (lambda value: value.detach() + (value - value.detach()).mean(), "slope"),
        (lambda value: value + (value - value.detach()).sqrt(), "NaN or inf"),
        (lambda value: (value * 0).exp().sub_(1) + value, "backward pass raised"),
    ],
)
def test_a_wrong_gradient_is_described(spoil, words):
    model = Model()
    report = model.audit(lambda x, dtype: spoil(model(x, dtype)), dtypes=[torch.float64])
    assert report.outcome == "failed" and words in str(gradient(report))


@pytest.mark.parametrize(
    "circuit",
    [
        random_circuit(2, variables=6, components=3, categories=3, zeros=0.4, heads=2),
        random_rat(0, variables=4, depth=2, repetitions=2, leaves=2, heads=2),
    ],
    ids=["zeros", "gaussian"],
)
def test_pcnums_own_gradient_passes_and_everything_is_restored(circuit):
    tensors = list(circuit.parameters())
    tensors[0].grad = torch.full_like(tensors[0], 7)
    tensors[1].requires_grad_(False)
    before, x = copy.deepcopy(tensors), pcnum.sample(circuit, 3).numpy()
    pending = tensors[0].exp().mul(tensors[0].clamp_min(0)).sum()

    def candidate(x, dtype, observed):
        return pcnum.log_likelihood(circuit, x, dtype=dtype, observed=observed, path="plain")

    report = pcnum.testing.assert_faithful(candidate, circuit, x, observed=x > 0, parameters=circuit.parameters())
    assert gradient(report).passed
    for tensor, original in zip(tensors, before, strict=True):
        assert torch.equal(tensor.view(torch.int64), original.view(torch.int64))
        assert tensor.requires_grad == original.requires_grad
    assert (tensors[0].grad == 7).all() and all(tensor.grad is None for tensor in tensors[1:])
    torch.autograd.grad(pending, tensors[0])  # raises if a tensor counts as changed


def test_the_tensors_are_restored_after_an_interrupt():
    model = Model()
    before = copy.deepcopy(model.parameters)

    def impatient(x, dtype):
        if not torch.equal(model.parameters[1], before[1]):
            raise KeyboardInterrupt
        return model(x, dtype)

    with pytest.raises(KeyboardInterrupt):
        model.audit(impatient)
    assert all(map(torch.equal, model.parameters, before))


def test_tensors_that_the_candidate_does_not_read_are_inconclusive():
    model = Model()
    report = model.audit(parameters=copy.deepcopy(model.parameters))
    assert report.outcome == "inconclusive" and "copied" in report.cause


@pytest.mark.parametrize(
    ("parameters", "message"),
    [([], "is empty"), (torch.zeros(2), "is float32"), ([np.zeros(2)], "must be a tensor"), (3, "must be a tensor")],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        Model().audit(parameters=parameters)
