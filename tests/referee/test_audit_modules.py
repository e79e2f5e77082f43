"""The audit takes modules as people write them, and leaves everything as it was."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from graphs import use_peers
from torch import nn

import pcnum

X = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]])


class Coins(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([-1.0, 0.3, 2.0, 0.7]))

    def log_prob(self, x):
        """NaN is missing."""
        signs = 2 * x.to(self.logits.dtype) - 1
        return nn.functional.logsigmoid(signs.nan_to_num() * self.logits).where(~signs.isnan(), 0).sum(1)

    def forward(self, x):
        return self.log_prob(x)


class WithOptions(Coins):
    def forward(self, x, dropout=0.0, *rest, cache=None, **more):
        return self.log_prob(nn.functional.dropout(x.double(), dropout))


class WithLateMask(Coins):
    def forward(self, x, temperature=1, *, mask=None):
        assert not x.is_floating_point()
        return self.log_prob(x if mask is None else x.where(mask, torch.nan)) / temperature


class Keeping(Coins):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.kept = {}
        self(X)

    def forward(self, x):
        self.calls += 1
        self.last = self.kept["root"] = self.log_prob(x)
        return self.last


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.identity = [Coins()], torch.eye(1)

    def forward(self, x):
        return self.parts[0](x)[:, None] @ self.identity


class AsFunction(Coins):
    def forward(self, x, kind, seen):
        return self.log_prob(x.where(seen, torch.nan)).to(kind)


@pytest.mark.parametrize("make", [Coins, WithOptions, WithLateMask, Keeping, Unregistered, lambda: Coins().log_prob])
def test_a_module_is_audited_as_it_is(make):
    report = pcnum.testing.assert_faithful(make(), None, X, categories=2, observed=X >= 0)
    assert {check.check for check in report.checks if check.passed} >= {"mass", "marginals", "precision"}


def test_a_module_that_wants_the_dtype_second_is_a_function():
    assert pcnum.audit(AsFunction().double(), None, X, categories=2, observed=X >= 0)


def test_a_module_that_cannot_marginalise_or_be_copied_is_told_so():
    with pytest.raises(ValueError, match="got NaN for what is missing"):
        pcnum.audit(nn.Embedding(2, 1), None, X[:, :1], categories=2, observed=X[:, :1] > 0)
    model = Coins()
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied.*pass a function"):
        pcnum.audit(model, None, X, categories=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_is_left_as_it_was(dtype):
    model = Keeping().to(dtype)
    last, before = model.last, copy.deepcopy(model.state_dict())
    report = pcnum.testing.assert_faithful(model, None, X, categories=2, parameters=model.parameters())
    assert report.checks[-1].check == "gradient" and report.checks[-1].passed
    assert model.last is last is model.kept["root"] and last.requires_grad and model.logits.grad is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("raises", [False, True])
def test_the_random_states_are_left_as_they_were(raises):
    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)

    def noisy(x, dtype):
        return (-9 - sum(draws())) / (not raises) * torch.ones(len(x), dtype=dtype)

    seed()
    wanted = draws()
    seed()
    try:
        assert "random" in pcnum.audit(noisy, None, X, categories=2).cause
    except ValueError:
        assert raises
    assert draws() == wanted


def test_a_compiled_module_is_not_compiled_again_and_stays_compiled():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *arguments: (runs.append(graph), graph(*arguments))[1]

    model = torch.compile(WithLateMask(), backend=backend, fullgraph=True, dynamic=False)
    model(X)
    assert pcnum.audit(model, None, X, categories=2, observed=X >= 0) and len(graphs) == 1
    runs.clear()
    model(X), model(X[:2])
    assert runs == graphs and len(graphs) == 2


def test_a_model_of_spflow_is_audited_as_it_is(monkeypatch):
    use_peers(monkeypatch)
    from spflow.meta import Scope
    from spflow.modules.leaves import Bernoulli
    from spflow.zoo.rat import RatSPN

    torch.manual_seed(0)
    model = RatSPN([Bernoulli(Scope(list(range(20))), out_channels=2, num_repetitions=2)], 1, 2, 2, 2)
    x = torch.randint(2, (4, 20)).float()
    assert pcnum.audit(model, None, x, categories=2).outcome == "inconclusive"
    assert pcnum.testing.assert_faithful(model, None, x, categories=2, observed=x >= 0)
