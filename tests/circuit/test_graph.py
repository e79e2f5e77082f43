"""Circuits that are given node by node, against an evaluator that shares nothing with them."""

import copy
import math

import numpy as np
import pytest
import torch
from circuits import each
from graphs import build, log_values, random_graph, states
from scipy.special import logsumexp

import pcnum
from pcnum.circuit import graph as graphs
from pcnum.circuit.files import read_tensors

SIZES, MIXED = (2, 3, 2, 4), (2, 0, 3, 0)
ALL_SCHEMES = (*pcnum.SCHEMES, pcnum.ExtendedRange())
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def mixed_inputs(seed, count=12):
    rng = np.random.default_rng(seed)
    x = np.where(np.array(MIXED) > 0, np.floor(rng.random((count, 4)) * MIXED), 2 * rng.standard_normal((count, 4)))
    return np.where(rng.random(x.shape) < 0.25, np.nan, x)


def assert_logs(found, truth, tolerance=1e-12):
    np.testing.assert_allclose(torch.as_tensor(found).detach().cpu(), truth, rtol=tolerance, atol=tolerance)


@each("seed", range(6))
@pytest.mark.parametrize("spread", [1, 30, 200])
def test_the_default_and_both_references_are_right(seed, spread):
    root, x = random_graph(seed, MIXED, spread=spread), mixed_inputs(seed, 40)
    circuit, truth, observed = build(root, MIXED), log_values(root, x), ~np.isnan(x)
    for path in ("fast", "plain"):
        assert_logs(circuit(x, observed=observed, path=path), truth)
    for reference in (pcnum.reference_log_likelihood, pcnum.certified_log_likelihood):
        assert_logs([np.float64(float(p)) for p in reference(circuit, x[:4], observed=observed[:4])], truth[:4])


@each("seed", range(8))
@pytest.mark.parametrize("spread", [1, 100, 200])
def test_a_graph_that_is_not_smooth_keeps_its_values_and_gets_its_marginals(seed, spread):
    root, x = random_graph(seed, SIZES, spread=spread, smooth=False), states(SIZES)
    circuit, truth = build(root, SIZES), log_values(root, x)
    assert_logs(circuit(x), truth)
    assert_logs(circuit(x[:4], observed=[False, False, False, True]), logsumexp(truth.reshape(-1, 4), 0))


@DEVICES
@each("scheme", ALL_SCHEMES)
def test_every_scheme_walks_a_graph(scheme, device):
    root, x = random_graph(1, MIXED), mixed_inputs(1)
    found = build(root, MIXED)(x, scheme, torch.float64, ~np.isnan(x), device=device)
    assert_logs(found, log_values(root, x))


@each("seed", range(4))
@pytest.mark.parametrize("spread", [1, 4, 25, 150])
def test_the_bound_holds_in_every_layer_and_the_gradient_is_right(seed, spread):
    x = mixed_inputs(seed, 6)
    circuit = build(random_graph(seed, MIXED, spread=spread), MIXED)
    dtypes, gradients = pcnum.DTYPES[seed % 2 :: 2], seed < 2 and spread == 150  # each dtype meets every spread twice
    table = pcnum.probe(circuit, x, ALL_SCHEMES, dtypes, observed=~np.isnan(x), gradients=gradients)
    assert (table["max_error"] <= table["bound"]).all()
    exact = pcnum.probe(circuit, x, [pcnum.ExtendedRange()], [torch.float64], observed=~np.isnan(x))
    assert exact["bound"].max() < 1e-10 and exact["gradient_error"].max() < 1e-10
    assert exact["depth"].is_monotonic_increasing and exact["depth"].max() <= exact["layer"].max()


@each("seed", range(6))
def test_the_bound_holds_for_wide_layers_that_are_not_normalised(seed):
    rng = np.random.default_rng(seed)
    tables = [np.exp(3 * seed * rng.standard_normal(shape) + seed) for shape in ((2, 5, 5), (1, 2, 5))]
    layers = list(zip(([[0, 1], [2, 3]], [[4, 5]]), tables, strict=True))
    leaves = rng.dirichlet([0.05] * 2, (4, 5))
    circuit, x = pcnum.Circuit.from_arrays(leaves, layers, normalised=False), states((2,) * 4)
    halves = [tables[0][n] @ (leaves[2 * n][:, x[:, 2 * n]] * leaves[2 * n + 1][:, x[:, 2 * n + 1]]) for n in (0, 1)]
    assert_logs(circuit(x), np.log(tables[1][0] @ (halves[0] * halves[1])).T)
    table = pcnum.probe(circuit, x, ALL_SCHEMES, gradients=False)
    assert (table["max_error"] <= table["bound"]).all()
    with pytest.raises(ValueError, match="must be normalised.*normalised=False"):
        pcnum.Circuit.from_arrays(leaves, layers)


def test_the_gradient_in_the_logits_is_that_of_the_values():
    circuit, x = build(random_graph(2, MIXED), MIXED), mixed_inputs(2)
    x = np.ma.masked_invalid(x[circuit(x, observed=~np.isnan(x)).isfinite().numpy()])
    circuit(x).sum().backward()
    moved, slope, generator = [copy.deepcopy(circuit) for _ in range(2)], 0, torch.Generator().manual_seed(0)
    for logits, up, down in zip(*(one.parameters() for one in (circuit, *moved)), strict=True):
        step = 1e-6 * torch.randn(logits.shape, generator=generator, dtype=torch.float64)
        slope += (logits.grad * step).sum().item()
        up.detach().add_(step)
        down.detach().sub_(step)
    assert (moved[0](x) - moved[1](x)).sum().item() / 2 == pytest.approx(slope, rel=1e-6)


def test_the_kernel_follows_changed_weights_on_any_number_of_threads():
    circuit, x = build(random_graph(3, SIZES), SIZES), np.tile(states(SIZES), (3, 1))
    before, threads = circuit(x), torch.get_num_threads()
    circuit.layers[-1].logits.data += 1
    torch.set_num_threads(3)
    try:
        assert_logs(circuit(x), before.detach() + 1)
    finally:
        torch.set_num_threads(threads)


def test_a_long_chain_and_a_wide_product_pass_every_range():
    graph, steps = pcnum.Graph(), 1500
    node = graph.categorical(0, [0.5, 0.5])
    for variable in range(1, steps):
        terms = [graph.product([node, graph.indicator(variable, value)]) for value in (0, 1)]
        node = graph.sum([*terms, terms[0]], [1.9e-200, 1.9e200, 1.9e-200])
    wide = [graph.categorical(variable, [0.99, 0.01]) for variable in range(steps, 3 * steps)]
    circuit = graph.circuit(graph.product([node, *wide]))
    x = np.repeat([[0], [1]], 3 * steps, 1)
    truth = math.log(0.5) + (steps - 1) * np.log([3.8e-200, 1.9e200]) + 2 * steps * np.log([0.99, 0.01])
    assert_logs(circuit(x), truth)


@DEVICES
def test_draws_follow_the_normalised_distribution(device):
    root, x = random_graph(5, SIZES, smooth=False), states(SIZES)
    p = torch.from_numpy(log_values(root, x)).softmax(0)
    draws = pcnum.sample(build(root, SIZES).to(device), 20_000).cpu()
    shares = (draws[:, None] == torch.from_numpy(x)).all(2).double().mean(0)
    assert ((shares - p).abs() <= 4.5 * (p / 20_000).sqrt()).all()


@pytest.mark.parametrize("whole", [False, True])
def test_a_histogram_draws_within_its_bins(whole):
    graph = pcnum.Graph()
    draws = pcnum.sample(graph.circuit(graph.histogram(0, [0, 1, 5], [2.0, 0.5], whole=whole)), 8000)[:, 0].numpy()
    np.testing.assert_allclose(np.histogram(draws, range(6))[0] / 8000, [0.5, *[0.125] * 4], atol=0.02)
    assert (draws == np.floor(draws)).all() == whole


def test_a_graph_is_saved_as_version_2_and_any_other_circuit_as_version_1(tmp_path):
    circuit, x = build(random_graph(0, MIXED), MIXED), np.ma.masked_invalid(mixed_inputs(0))
    circuit.save(tmp_path / "graph.spn")
    for load in (pcnum.Circuit.load, pcnum.read_circuit):
        again = load(tmp_path / "graph.spn")
        assert torch.equal(again(x), circuit(x)) and again.notes == circuit.notes and not again.normalised
    with pytest.raises(ValueError, match="format version 2"):
        read_tensors(tmp_path / "graph.spn", "pcnum circuit", 1)
    pcnum.Circuit.random(pcnum.table_tree(2), 2, 2).save(tmp_path / "tree")
    assert read_tensors(tmp_path / "tree", "pcnum circuit", 1)


def test_a_state_of_unnormalised_weights_does_not_load_into_normalised_ones():
    arrays = [[[0.5, 0.5]]], [([[0]], [[[1.0]]])]
    with pytest.raises(ValueError, match="kinds of layer"):
        pcnum.Circuit.from_arrays(*arrays).load_state_dict(
            pcnum.Circuit.from_arrays(*arrays, normalised=False).state_dict()
        )


def test_the_audit_passes_our_own_evaluator_and_fails_one_that_normalises():
    root, x = random_graph(5, SIZES, smooth=False), states(SIZES)
    circuit, mass = build(root, SIZES), logsumexp(log_values(root, x))
    assert pcnum.audit(lambda x, dtype: log_values(root, x), circuit, x[:4]).passed
    report = pcnum.audit(lambda x, dtype: log_values(root, x) - mass, circuit, x[:4])
    assert {"reference", "mass"} <= {finding.check for finding in report.findings} and report.outcome == "failed"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda g: g.product([g.indicator(0, 0), g.indicator(0, 1)], name="both"),
            "both: .* variable 0.*not decomposable",
        ),
        (
            lambda g: g.sum([g.gaussian(0, 0, 1), g.indicator(1, 0, name="b")], name="a"),
            "a: .*not smooth.* b lacks variable 0",
        ),
        (lambda g: g.sum([g.indicator(0, 0)], [-0.5], name="minus"), "minus: -0.5 is negative.*squared circuits"),
        (lambda g: g.sum([g.indicator(0, 0)], [math.nan]), "node 1: a weight is a number"),
        (lambda g: g.sum([g.indicator(0, 0)], [1, 2]), "1 children, but 2 weights"),
        (lambda g: [g.indicator(0, 0), g.gaussian(0, 0, 1)], "real numbers, and an earlier leaf gave it 0 to 1"),
        (lambda g: g.circuit(g.indicator(1, 0)), "holds variable 0"),
        (lambda g: g.circuit(g.constant(2)), "is a constant"),
        (lambda g: g.product([pcnum.Graph().indicator(0, 0)]), "not a node of this graph"),
        (lambda g: g.product([g.constant(1e-200), g.constant(1e-200)]), "its constants come to"),
        (lambda g: g.histogram(0, [0, 1e-30, 1], [1e-300, 1]), "density times its width is below 2e-308"),
        (lambda g: g.product([None] * 10_000_001), "a graph has at most"),
        (lambda g: g.histogram(0, [0, 0], [1]), "breaks must"),
        (lambda g: g.gaussian(0, 0, 0), "variance must"),
        (lambda g: g.indicator(10**9, 0), "variable must"),
    ],
)
def test_a_bad_graph_is_refused_by_the_node_at_fault(make, message):
    with pytest.raises(ValueError, match=message):
        make(pcnum.Graph())


@pytest.mark.parametrize("weights", [[1e200, 1e-200], [1e-300, 1e300, 1e5, 3e-20]])
@pytest.mark.parametrize("path", ["fast", "plain"])
def test_a_leaf_keeps_weights_whose_ratio_float64_cannot_hold(weights, path):
    graph, x = pcnum.Graph(), np.arange(len(weights))[:, None]
    circuit = graph.circuit(graph.categorical(0, weights))
    assert_logs(circuit(x, path=path), np.log(weights))
    assert_logs(circuit([[0]], observed=[False], path=path), np.log([sum(weights)]))
    graph = pcnum.Graph()
    assert_logs(graph.circuit(graph.histogram(0, range(len(x) + 1), weights))(x, path=path), np.log(weights))


@pytest.mark.skipif(np.finfo(np.longdouble).minexp > -2000, reason="longdouble is float64 here")
def test_a_longdouble_does_not_become_0():
    with pytest.raises(ValueError, match="below 2e-308"):
        pcnum.Graph().categorical(0, np.exp(np.longdouble([0, -1000])))


@pytest.mark.parametrize("limit", ["MAX_NODES", "MAX_EDGES", "MAX_DEPTH"])
def test_a_graph_is_refused_as_it_passes_a_limit(limit, monkeypatch):
    monkeypatch.setattr(graphs, limit, 10)
    graph = pcnum.Graph()
    node = graph.indicator(0, 0)
    with pytest.raises(ValueError, match="a graph has at most"):
        for _ in range(11):
            node = graph.sum([node])


def test_dropout_refuses_weights_that_are_not_normalised():
    circuit = pcnum.Circuit.from_arrays([[[0.5, 0.5]]], [([[0]], [[[2.0], [1.0]]])], normalised=False)
    for call in (pcnum.dropout_moments, pcnum.dropout_samples, pcnum.dropout_posterior, pcnum.probe_moments):
        with pytest.raises(ValueError, match="needs normalised weights"):
            call(circuit, [[0]])
