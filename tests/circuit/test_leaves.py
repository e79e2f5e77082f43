"""Binomial and mixed leaves, and several regions for one variable, against SciPy's densities."""

import copy
import itertools
import math
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import SCHEMES
from scipy import stats
from scipy.special import logsumexp

import pcnum
from pcnum.circuit.leaves import Leaves

F32, F64 = torch.float32, torch.float64
RNG = np.random.default_rng(0)
P, TABLE = RNG.uniform(0.1, 0.9, (2, 2)), RNG.dirichlet(np.ones(3), (2, 2))
MEANS, VARIANCES = RNG.normal(size=(2, 2, 2)), RNG.uniform(0.5, 2, (2, 2, 2))
INNER, ROOT = RNG.dirichlet(np.ones(2), (2, 1)), np.array([[[0.3, 0.7]]])
X = np.column_stack([RNG.integers(6, size=8), RNG.normal(size=8), RNG.integers(3, size=8), RNG.normal(size=8)])
SEEN = RNG.random(X.shape) < 0.6


def mixed():
    """Variable 0 is a count, 2 a category, and 1 and 3 are real. Each has a leaf in both halves of a mixture."""
    leaves = [
        pcnum.Binomials([0, 0], 5, P),
        pcnum.Gaussians([[1, 3], [3, 1]], MEANS, VARIANCES),
        pcnum.Categoricals([2, 2], TABLE),
    ]
    return pcnum.Circuit.from_arrays(leaves, [([[0, 2, 4], [1, 3, 5]], INNER), ([[[6], [7]]], ROOT, "mixture")])


def truth(x, seen=True):
    seen, terms = np.broadcast_to(seen, x.shape), []
    for half, component in np.ndindex(2, 2):
        logs = np.zeros(x.shape)
        logs[:, 0] = stats.binom.logpmf(x[:, 0], 5, P[half, component])
        logs[:, 2] = np.log(TABLE[half, component, x[:, 2].astype(int)])
        scope = [[1, 3], [3, 1]][half]
        logs[:, scope] = stats.norm.logpdf(x[:, scope], MEANS[half, component], VARIANCES[half, component] ** 0.5)
        terms.append((logs * seen).sum(1) + math.log(ROOT[0, 0, half] * INNER[half, 0, component]))
    return logsumexp(terms, 0)


def single(leaves):
    return pcnum.Circuit.from_arrays(leaves, [([[0]], [[[1.0]]])])


@pytest.mark.parametrize("scheme", [None, *SCHEMES, pcnum.ExtendedRange()], ids=str)
def test_every_scheme_gives_the_density_of_mixed_leaves(scheme):
    for dtype, tolerance in ((F64, 1e-12), (F32, 1e-5)):
        assert mixed()(X, scheme, dtype).detach().numpy() == pytest.approx(truth(X), abs=tolerance)
        assert mixed()(X, scheme, dtype, SEEN).detach().numpy() == pytest.approx(truth(X, SEEN), abs=tolerance)


def test_both_references_give_it():
    exact = pcnum.reference_log_likelihood(mixed(), X, observed=SEEN)
    assert list(map(float, exact)) == pytest.approx(truth(X, SEEN), abs=1e-13)
    enclosures = pcnum.certified_log_likelihood(mixed(), X, observed=SEEN)
    assert all(value in ends and ends.width < 1e-45 for value, ends in zip(exact, enclosures, strict=True))


def test_the_probe_finds_errors_within_their_bounds_and_right_gradients():
    table = pcnum.probe(mixed(), X, dtypes=[F32, F64], observed=SEEN)
    assert (table["max_error"] <= table["bound"]).all() and table["bound"].max() < 1e-3
    assert table.query("dtype == 'float64'")["gradient_error"].max() < 1e-12


def test_gradients_in_logits_and_real_inputs_equal_differences():
    circuit = mixed()

    def function(logits, real):
        x = torch.tensor(X).index_copy(1, torch.tensor([1, 3]), real)
        return torch.func.functional_call(circuit, {"leaves.logits": logits}, (x, None, F64, SEEN))

    arguments = circuit.leaves.logits.detach().requires_grad_(), torch.tensor(X[:, [1, 3]], requires_grad=True)
    assert torch.autograd.gradcheck(function, arguments)


def test_draws_have_the_circuits_distribution():
    draws = pcnum.sample(mixed(), 20_000).numpy()
    states = np.array([[k, 0, c, 0] for k in range(6) for c in range(3)], float)
    counts = [((draws[:, 0] == k) & (draws[:, 2] == c)).sum() for k, _, c, _ in states]
    assert stats.chisquare(counts, len(draws) * np.exp(truth(states, [True, False, True, False]))).pvalue > 0.01
    shares = ROOT[0, 0][:, None] * INNER[:, 0]
    assert draws[:, 1].mean() == pytest.approx((shares * [MEANS[0, :, 0], MEANS[1, :, 1]]).sum(), abs=0.04)


@pytest.mark.parametrize(
    "trials, p", [(1, 0.5), (255, 1e-3), (65_535, 0.3), (40, 0.0), (40, 1.0), (1000, 1e-300), (9, 1 - 2**-50)]
)
def test_a_binomial_is_right_at_its_extremes(trials, p):
    circuit, x = single(pcnum.Binomials([0], trials, [[p]])), np.array([[0], [1], [trials // 3], [trials]])
    expected = stats.binom.logpmf(x[:, 0], trials, p)
    exact = np.array(pcnum.reference_log_likelihood(circuit, x), float)
    assert exact == pytest.approx(expected, rel=1e-9, abs=1e-9)
    assert [float(ends) for ends in pcnum.certified_log_likelihood(circuit, x)] == pytest.approx(exact)
    assert circuit(x).detach().numpy() == pytest.approx(expected, rel=1e-6, abs=1e-4)
    bound = pcnum.error_bound(circuit, x, pcnum.EdgeLogSumExp(), dtype=F64).numpy()
    possible = exact > -np.inf
    found = circuit(x, pcnum.EdgeLogSumExp(), F64).detach().numpy()
    assert (np.abs(found[possible] - exact[possible]) <= bound[possible]).all()
    circuit(x).sum().backward()
    assert circuit.leaves.logits.grad.isfinite().all()
    assert pcnum.sample(circuit, 2000).double().mean() == pytest.approx(trials * p, rel=0.01, abs=0.05)


def test_a_far_input_leaves_the_other_leaves_their_say():
    leaves = [pcnum.Binomials([0], 3, [[0.2, 0.6]]), pcnum.Gaussians([[1]], np.zeros((1, 2, 1)), np.ones((1, 2, 1)))]
    classifier = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [np.eye(2)])])
    chances = stats.binom.pmf(2, 3, [0.2, 0.6])
    for function in (pcnum.posterior, lambda *arguments: pcnum.dropout_posterior(*arguments, p=0)):
        assert function(classifier, [[2, 1e20]]).mean[0].tolist() == pytest.approx(chances / chances.sum(), abs=1e-5)


def test_training_finds_a_binomials_rate_and_resumes(tmp_path):
    x = RNG.binomial(20, 0.8, (200, 1))
    whole, resumed = (single(pcnum.Binomials([0], 20, [[0.3]])) for _ in range(2))
    options = {"validation": 0, "batch_size": 200, "lr": 0.1, "progress": False}
    pcnum.fit(whole, x, epochs=120, **options)
    assert whole.to_arrays()[0].p.item() == pytest.approx(x.mean() / 20, abs=2e-3)
    pcnum.fit(resumed, x, epochs=2, checkpoint=tmp_path / "run", **options)
    with pytest.raises(ValueError, match="from another run"):
        pcnum.fit(single(pcnum.Binomials([0], 21, [[0.3]])), x, epochs=3, checkpoint=tmp_path / "run", **options)


def test_mixed_leaves_train_and_pass_the_audit():
    circuit = mixed().float()
    pcnum.fit(circuit, pd.DataFrame(X), epochs=5, validation=0, progress=False)
    assert circuit(X).mean() > truth(X).mean() + 0.1
    assert pcnum.audit(lambda x, dtype: torch.tensor(truth(x)).to(dtype), mixed(), X).passed
    swapped = pcnum.audit(lambda x, dtype: torch.tensor(truth(x[:, [0, 3, 2, 1]])).to(dtype), mixed(), X)
    assert swapped.outcome == "failed"


@pytest.mark.parametrize(
    "make",
    [
        mixed,
        lambda: single(pcnum.Binomials([0], 5, [[0.3]])),
        lambda: single(pcnum.Categoricals([0], [[np.full(6, 1 / 6)]])),
    ],
)
def test_every_way_of_copying_keeps_the_leaves(make, tmp_path):
    circuit, blank = make(), make()
    x = X[:, : circuit.variables]
    circuit.save(tmp_path / "circuit")
    blank.leaves.logits.data += RNG.random()
    blank.load_state_dict(circuit.state_dict())
    twins = [
        pcnum.Circuit.load(tmp_path / "circuit"),
        copy.deepcopy(circuit),
        pickle.loads(pickle.dumps(circuit)),
        blank,
    ]
    assert all(torch.equal(twin(x), circuit(x)) for twin in twins)
    assert torch.allclose(pcnum.Circuit.from_arrays(*circuit.to_arrays())(x, dtype=F64), circuit(x, dtype=F64), 1e-14)


def test_a_state_dict_of_other_trials_is_refused():
    with pytest.raises(ValueError, match="other settings of the leaves"):
        single(pcnum.Binomials([0], 5, [[0.3]])).load_state_dict(single(pcnum.Binomials([0], 6, [[0.3]])).state_dict())


@dataclass(frozen=True)
class MaxProduct(pcnum.Linear):
    def marginal(self, leaves, weights):
        return leaves.modes(weights).heights

    def weighted_sum(self, weights, value):
        return (value[:, :, None] * weights[:, None]).amax(3)


def test_a_scheme_says_what_a_marginalised_leaf_is():
    categorical = pcnum.Circuit.from_arrays(TABLE, [([[0, 1]], ROOT)])
    states = np.array(list(itertools.product(range(3), repeat=2)))
    every = categorical(states, MaxProduct(), F64).view(3, 3)
    assert torch.allclose(categorical(states[::3], MaxProduct(), F64, [True, False]), every.amax(1))
    history = pcnum.fit(categorical.float(), states, MaxProduct(), observed=[True, False], epochs=1, validation=0)
    assert history["train_bpd"][0] == pytest.approx(pcnum.bits_per_dimension(every.amax(1), 2), rel=1e-5)
    grid = np.array(list(itertools.product(range(6), MEANS.ravel(), range(3), [0.5])))
    best = mixed()(grid[:1], MaxProduct(), F64, [False, False, False, True])
    assert best.item() == pytest.approx(mixed()(grid, MaxProduct(), F64).max().item())


@pytest.mark.parametrize(
    "leaves, message",
    [
        (pcnum.Binomials([0], 0, [[0.5]]), "trials must be a whole number from 1 to 65,535"),
        (pcnum.Binomials([0], 2.5, [[0.5]]), "trials must be"),
        (pcnum.Binomials([0], 2, [[1.5]]), "region 0 .a Binomial leaf.*negative"),
        (pcnum.Binomials([0], 2, [0.5]), r"\[regions, components\]"),
        (pcnum.Binomials([0, 1], 2, [[0.5]]), "one for each region"),
        (pcnum.Binomials([-1], 2, [[0.5]]), "scope of region 0"),
        ([pcnum.Binomials([0], 2, [[0.5]]), pcnum.Binomials([1], 2, [[0.5, 0.5]])], "same number of components"),
        ([pcnum.Binomials([0], 2, [[0.5]]), np.ones((1, 1, 1))], "a list of leaves holds"),
    ],
)
def test_bad_leaves_are_refused_by_name(leaves, message):
    with pytest.raises(ValueError, match=message):
        single(leaves)


def test_a_variable_has_one_set_of_values():
    leaves = [pcnum.Binomials([0], 2, [[0.5]]), pcnum.Gaussians([[0]], [[[0.0]]], [[[1.0]]])]
    with pytest.raises(ValueError, match="variable 0 disagree on its values: real numbers, or 0 to 2"):
        pcnum.Circuit.from_arrays(leaves, [([[[0], [1]]], [[[0.5, 0.5]]], "mixture")])
    for row, message in (([6, 0, 0, 0], "from 0 to 5"), ([0, 0, 0.5, 0], "from 0 to 2"), ([0, 1e31, 0, 0], "within")):
        with pytest.raises(ValueError, match=message):
            mixed()([row])


class Laplaces(Leaves):
    """A further kind, with no more than the methods that `Leaves` asks for. Its logits are a centre and a log-scale."""

    kind = "laplace"
    to_arrays = settings = draw = modes = accuracy = None

    def weights(self):
        centres, log_scales = self.logits.double().chunk(2, 1)
        return torch.cat([centres, log_scales.exp()], 1)

    def region_sizes(self):
        return np.zeros(len(self.logits), int)

    def log_values(self, weights, codes, dtype):
        (centres, scales), x = weights.chunk(2, 1), self.inputs(codes)
        return (-(x.nan_to_num(0) - centres).abs() / scales - (2 * scales).log()).masked_fill(x.isnan(), 0)


def test_a_new_kind_gets_its_gradient_from_autograd_and_no_rough_answer():
    leaves = Laplaces(torch.tensor([[[1.0], [math.log(2)]]]), None, [[0]])
    circuit = pcnum.Circuit(pcnum.table_tree(1), [leaves, (torch.zeros(1, 1, 1), None)])
    circuit([[4.0]]).backward()
    assert leaves.logits.grad.flatten().tolist() == pytest.approx([1 / 2, 3 / 2 - 1])
    with pytest.raises(ValueError, match="laplace leaves have no precise_log"):
        circuit([[1e17]]).backward()
