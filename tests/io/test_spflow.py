"""Models of the real SPFlow 1.1. `make install-peers` installs it."""

import copy
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from graphs import use_peers

import pcnum


@pytest.fixture
def sp(monkeypatch):
    use_peers(monkeypatch)
    torch.manual_seed(0)
    rooms = ["meta", "zoo.rat", "zoo.einet", "learn.learn_spn", "modules.sums.signed_sum"]
    rooms += [f"modules.{name}" for name in ("leaves", "sums", "products", "ops")]
    return SimpleNamespace(**{k: v for room in rooms for k, v in vars(import_module(f"spflow.{room}")).items()})


def leaves(sp, kind, variables, channels=3, repetitions=2):
    options = {
        "Categorical": {"K": 4},
        "Binomial": {"total_count": torch.tensor(5.0)},
        "Histogram": {"bin_edges": torch.tensor([-1.0, 0.0, 0.5, 3.0])},
    }
    sizes = {"out_channels": channels, "num_repetitions": repetitions}
    return getattr(sp, kind)(sp.Scope(list(variables)), **sizes, **options.get(kind, {}))


def candidate(model):
    copies = {dtype: copy.deepcopy(model).to(dtype) for dtype in (torch.float32, torch.float64)}

    def call(x, dtype, observed=None):
        return copies[dtype].log_likelihood(x.to(dtype) if observed is None else x.to(dtype).where(observed, torch.nan))

    return call


def assert_same(model):
    circuit = pcnum.from_spflow(model)
    x = pcnum.sample(circuit, 10)
    observed = torch.rand(x.shape) < 0.8
    ours = circuit(x, observed=observed, dtype=torch.float64)
    torch.testing.assert_close(ours, candidate(model)(x, torch.float64, observed).view_as(ours), rtol=1e-12, atol=1e-12)
    return circuit, x


@pytest.mark.parametrize("kind", ["Normal", "Bernoulli", "Binomial", "Categorical"])
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("classes", [1, 3])
def test_a_rat_spn(sp, kind, outer, classes):
    assert_same(sp.RatSPN([leaves(sp, kind, range(9), 2 + outer)], classes, 2, 2, 2, outer_product=outer))


@pytest.mark.parametrize("layer", ["einsum", "linsum"])
@pytest.mark.parametrize("structure", ["top-down", "bottom-up"])
@pytest.mark.parametrize("depth", [0, 1, 3])
def test_an_einet(sp, layer, structure, depth):
    assert_same(sp.Einet([leaves(sp, "Normal", range(8))], 2, 4, 3, depth, 2, layer, structure))


@pytest.mark.parametrize("channels", [1, 2])
def test_what_learn_spn_gives(sp, channels):
    x = torch.randn(400, 5) + 4 * torch.randint(2, (400, 1)) * torch.tensor([1.0, 1, -1, 0, 0])
    assert_same(sp.learn_spn(x, leaves(sp, "Normal", range(5), channels, 1), min_instances_slice=150))


def test_mixed_leaves_and_unequal_widths(sp):
    kinds = ["Normal", "Binomial", "Histogram", "Categorical"]
    parts = [leaves(sp, kind, [n], 1 + n, 1) for n, kind in enumerate(kinds)]
    first = [sp.Sum(sp.OuterProduct(parts[1:3]), out_channels=2) for _ in range(2)]
    mixed = sp.ElementwiseProduct([parts[0], sp.ElementwiseSum(first, out_channels=2), parts[3]])
    assert assert_same(sp.Sum(mixed, out_channels=2))[0].heads == 2


@pytest.mark.parametrize("kind", ["Normal", "Categorical"])
def test_spflow_passes_the_audit(sp, kind):
    model = sp.RatSPN([leaves(sp, kind, range(6))], 1, 2, 2, 2, outer_product=True)
    circuit, x = assert_same(model)
    assert pcnum.testing.assert_faithful(candidate(model), circuit, x)


def test_anything_else_is_refused_by_name(sp):
    normal = leaves(sp, "Normal", range(2), repetitions=1)
    for model, message in [
        (sp.Sum(leaves(sp, "Poisson", [0], repetitions=1), out_channels=1), "cannot convert Poisson; pcnum knows"),
        (sp.SignedSum(sp.Product(normal), out_channels=1), "SignedSum.*no negative weights"),
        (normal, r"features and repetitions \[2, 1\]"),
        (np.zeros(2), "expected a module of SPFlow 1.1"),
    ]:
        with pytest.raises(ValueError, match=message):
            pcnum.from_spflow(model)


@pytest.mark.parametrize("kind", ["Bernoulli", "Categorical", "Sum"])
def test_a_weight_below_float64s_range_is_refused(sp, kind):
    leaf = leaves(sp, "Normal" if kind == "Sum" else kind, [0], repetitions=1)
    model = sp.Sum(leaf, out_channels=1)
    next((model if kind == "Sum" else leaf).parameters()).data.view(-1)[0] = -1000
    with pytest.raises(ValueError, match=f"cannot convert {kind}.* is not 0, but below"):
        pcnum.from_spflow(model)


def test_the_trace_finds_the_first_nan_of_a_column_that_is_always_one(sp):
    x = (torch.rand(200, 2) < torch.tensor([0.3, 1.0])).float()
    model = sp.learn_spn(x, leaves(sp, "Bernoulli", range(2), 1, 1), min_instances_slice=1000)
    found = pcnum.trace(model.log_likelihood, x)
    assert found.result.isnan().all() and found.culprit.file.endswith("leaf.py")
    assert (found.culprit.symptom, found.culprit.source) == ("NaN", "log_prob = dist.log_prob(data_q)")
