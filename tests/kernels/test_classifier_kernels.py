"""A classifier's step under dropout: the plain walk against logarithms written out, and the kernels against both."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import pcnum
from pcnum.circuit.evidence import Evidence
from pcnum.kernels.step import KeyedMask
from pcnum.training.classifier import CrossEntropy, Noise, _never_empty
from pcnum.training.plan import Plan
from pcnum.uncertainty.fast_paths import fast_heads

each = pytest.mark.parametrize
NOISES = {
    "none": (0, "node", 0, True, 0),
    "nodes": (0.3, "node", 0.2, True, 0),
    "nearly all nodes": (0.97, "node", 0, True, 0),
    "edges": (0.7, "edge", 0.2, True, 0),
    "published": (0.3, "node", 0, False, 0.3),
    "everything": (0.7, "node", 0.2, False, 0.4),
}
SHAPES = {
    "tiny": {"depth": 2, "repetitions": 1, "sums": 1, "leaves": 2},
    "flat": {"depth": 1, "repetitions": 3, "sums": 1, "leaves": 5},
    "uneven": {"depth": 3, "repetitions": 2, "sums": 7, "leaves": 3},
}


def step(circuit, x, noise, path, scheme=None, seed=0):
    """The loss and the gradients of one step, with what it drew."""
    options = {"observed": None, "dtype": None, "epochs": 1, "validation": 0, "seed": 0, "device": None}
    options |= {"checkpoint": None, "progress": False, "source": "", "scheme": scheme or pcnum.ExtendedRange()}
    plan, y = Plan(circuit, x, batch_size=len(x), **options), torch.arange(len(x)) % circuit.heads
    objective = CrossEntropy(plan, y, noise, 0.1, 0.1, False, path)
    codes, masks = noise.draw(circuit, plan.evidence.codes(), np.random.default_rng(seed))
    with torch.no_grad():
        loss, gradients = objective.gradients(codes, y, masks)
    return loss, list(gradients.values()), (codes, y, masks)


def written_out(circuit, codes, y, masks):
    """The same in float64, with a logarithm on every edge and none of the walk."""
    logits = [table.logits.detach().double().requires_grad_() for table in circuit.tables]
    (means, free), scopes = logits[0].chunk(2, 1), circuit.leaves.scopes
    x = codes[:, scopes, None]
    factors = torch.distributions.Normal(means, (0.1 + 0.9 * free.sigmoid()).sqrt()).log_prob(x.nan_to_num())
    counted = ~x.isnan() & (scopes >= 0)[..., None]
    if masks.leaves:
        counted = counted & masks.leaves.stays().transpose(0, 1)
    regions = list((factors * counted).sum(2).unbind(1))
    for index, (layer, table) in enumerate(zip(circuit.layers, logits[1:], strict=True)):
        for place, pairs in enumerate(layer.child_regions.reshape(len(table), -1, 2)):
            products = torch.cat([(regions[a][:, :, None] + regions[b][:, None]).flatten(1) for a, b in pairs], 1)
            edges = products[:, :, None] + table[place].log_softmax(0)
            if index in masks.products:
                edges = edges.masked_fill(~_never_empty(masks.products[index])[place, :, :, None], -math.inf)
            if index in masks.weights:
                kept = masks.weights[index][place].T
                edges = edges.masked_fill(~kept & kept.any(0), -math.inf)
            regions.append(edges.logsumexp(1))
    loss = torch.nn.functional.cross_entropy(regions[-1], y)
    return loss.item(), torch.autograd.grad(loss, logits)


def assert_close(found, truth, tolerance):
    assert found[0] == pytest.approx(truth[0], rel=tolerance)
    largest = max(float(gradient.abs().max()) for gradient in truth[1])
    for ours, theirs in zip(found[1], truth[1], strict=True):
        cancelled = torch.finfo(ours.dtype).eps  # a gradient is a difference of flows that add up to about 1
        np.testing.assert_allclose(ours, theirs, atol=tolerance * largest + cancelled, rtol=0)


@each("path", ["plain", "fast"])
@each("noise", NOISES)
@each("shape", SHAPES)
def test_a_step_has_the_true_gradient(shape, noise, path):
    circuit = pcnum.rat_spn(19, 3, init="tdi", **SHAPES[shape])
    x = np.random.default_rng(1).normal(size=(300 if shape == "uneven" else 21, 19))
    *found, drawn = step(circuit, x, Noise(*NOISES[noise]), path)
    assert_close(found, written_out(circuit, *drawn), 2e-5)


@each("noise", ["nodes", "published"])
def test_the_kernel_leaves_what_underflows_to_the_scheme(noise):
    circuit = pcnum.rat_spn(16, 3, depth=2, repetitions=2, sums=2, leaves=3, init="tdi")
    x = np.random.default_rng(2).normal(size=(64, 16)) * np.geomspace(1, 30, 64)[:, None]
    *found, drawn = step(circuit, x, Noise(*NOISES[noise]), "fast")
    assert_close(found, written_out(circuit, *drawn), 2e-4)  # far leaves have steep slopes, which magnify rounding
    plain, fast = (step(circuit, x, Noise(*NOISES[noise]), path, pcnum.NoFlo())[0] for path in ("plain", "fast"))
    assert plain != pytest.approx(found[0], rel=1e-4)  # NoFlo does lose values here
    np.testing.assert_allclose(fast, plain, rtol=2e-5)


@each("noise", ["none", "nodes", "published"])
def test_products_without_weight_are_left_out_at_no_cost(noise):
    circuit = pcnum.rat_spn(19, 3, depth=3, repetitions=2, sums=5, leaves=6, init="tdi")
    with torch.no_grad():
        for layer in circuit.layers:
            layer.logits[:, -7:] = -math.inf
    *found, drawn = step(circuit, np.random.default_rng(7).normal(size=(21, 19)), Noise(*NOISES[noise]), "fast")
    assert_close(found, written_out(circuit, *drawn), 2e-5)


@each("scheme", [pcnum.LogSumExp(), pcnum.PowerOfTwo(), pcnum.EdgeLogSumExp(), pcnum.Linear()], ids=lambda s: s.name)
def test_any_scheme_takes_a_mask_for_each_input(scheme):
    circuit = pcnum.rat_spn(8, 3, depth=2, repetitions=2, sums=2, leaves=2).double()
    *found, drawn = step(
        circuit, np.random.default_rng(3).normal(size=(9, 8)), Noise(*NOISES["everything"]), "auto", scheme
    )
    assert_close(found, written_out(circuit, *drawn), 1e-10)


@each("options", [{}, {"shared": False, "leaf_dropout": 0.2}], ids=["shared", "own"])
def test_both_paths_train_alike_and_leave_frozen_tables_alone(options):
    x, y = np.random.default_rng(4).normal(size=(70, 8)), np.arange(70) % 3
    circuits = [pcnum.rat_spn(8, 3, depth=3, repetitions=2, sums=3, leaves=3) for _ in range(4)]
    options = options | {"epochs": 2, "batch_size": 32, "validation": 0, "progress": False}
    threads = torch.get_num_threads()
    try:
        for circuit, path, count in zip(circuits, ("plain", "fast", "auto"), (1, 1, 3), strict=False):
            torch.set_num_threads(count)
            circuit.layers[0].logits.requires_grad_(False)
            history = pcnum.fit_classifier(circuit, x, y, path=path, **options)
            assert torch.get_num_threads() == count
            assert set(history["path"]) == {"plain" if path == "plain" else "fast"}
    finally:
        torch.set_num_threads(threads)
    for number, (plain, fast, threaded, start) in enumerate(zip(*(c.tables for c in circuits), strict=True)):
        np.testing.assert_allclose(fast.logits.detach(), plain.logits.detach(), atol=2e-3)
        assert torch.equal(fast.logits, threaded.logits)
        assert torch.equal(fast.logits, start.logits) == (number == 1)


def test_keyed_masks_are_independent_draws():
    rng = np.random.default_rng(5)
    nodes, inputs = (torch.from_numpy(rng.integers(-(2**31), 2**31, size, np.int32) | 1) for size in ((1, 1000), 1000))
    dropped = ~KeyedMask(nodes, inputs, 0.2).stays()[0].numpy()
    corners = dropped.reshape(500, 2, 500, 2).transpose(0, 2, 1, 3).reshape(-1, 4)  # whose products of keys are related
    ones = np.array([pattern.bit_count() for pattern in range(16)])
    expected = len(corners) * 0.2**ones * 0.8 ** (4 - ones)
    assert stats.chisquare(np.bincount(corners @ [1, 2, 4, 8]), expected).pvalue > 1e-3
    pairs = _never_empty(KeyedMask(nodes.view(500, 2), inputs, 0.5)).flatten(0, 1).numpy()
    np.testing.assert_allclose(np.bincount(pairs @ [1, 2]) / len(pairs), [0, 1 / 3, 1 / 3, 1 / 3], atol=3e-3)


def test_every_kind_of_leaf_has_its_factors():
    gaussians = pcnum.Gaussians([[0, 1]], [[[0.0, 1.0]]], [[[1.0, 4.0]]])
    circuit = pcnum.Circuit.from_arrays([gaussians, pcnum.Binomials([2], 3, [[0.25]])], [([[0, 1]], [[[1.0]]])])
    codes = torch.tensor([[0.5, 2, 1], [math.nan, 0, 3]], dtype=torch.float64)
    found = circuit.leaves.log_factors(circuit.leaves.weights(), codes, torch.float64)[..., 0].detach()
    wide, count = stats.norm(1, 2).logpdf, stats.binom(3, 0.25).logpmf
    expected = [[[stats.norm.logpdf(0.5), wide(2)], [0, wide(0)]], [[count(1), 0], [count(3), 0]]]
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_the_published_start():
    circuit = pcnum.rat_spn(784, sums=4, init="tdi")
    (means, free), logits = circuit.leaves.logits.detach().chunk(2, 1), circuit.layers[0].logits.detach()
    truncated = stats.truncnorm(-2, 2, scale=0.5)
    for values, law in ((means, stats.norm), (free, truncated), (logits, truncated)):
        assert stats.kstest(values.flatten(), law.cdf).pvalue > 1e-3


@each(
    "options, cause",
    [
        ({"shared": False, "masks": "edge"}, "needs masks='node'"),
        ({"leaf_dropout": 1}, "leaf_dropout"),
        ({"path": "fast", "scheme": pcnum.LogSumExp()}, "not LogSumExp"),
        ({"path": "fast", "dtype": torch.float64}, "RAT-SPN in float32"),
        ({"path": "quick"}, "path"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        pcnum.fit_classifier(pcnum.rat_spn(4, 2, depth=2), np.eye(4), [0, 1, 0, 1], **options)


@each("shape", SHAPES)
def test_the_default_evaluates_a_rat_spn_by_its_kernel_and_has_the_true_gradient(shape):
    circuit, rng = pcnum.rat_spn(19, 3, init="tdi", **SHAPES[shape]), np.random.default_rng(6)
    with torch.no_grad():
        for layer in circuit.layers:
            layer.logits.mul_(100)  # so that some rows underflow
    x = rng.normal(size=(70, 19)) * np.geomspace(1, 1e6, 70)[:, None]
    observed = rng.random(x.shape) < 0.8
    quick, _ = fast_heads(circuit, Evidence(circuit, x, observed))
    assert quick.isfinite().any() and quick.isnan().any()
    found = pcnum.log_likelihood(circuit, x, observed=observed, path="fast")
    truth = pcnum.log_likelihood(circuit, x, pcnum.EdgeLogSumExp(), torch.float64, observed)
    np.testing.assert_allclose(found.detach(), truth.detach(), rtol=1e-6, atol=1e-4)
    gradients = (torch.autograd.grad(log_p[:20].sum(), list(circuit.parameters())) for log_p in (found, truth))
    for ours, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * float(theirs.abs().max()) + 1e-5)
    posterior = pcnum.posterior(circuit, x[:40], observed=observed[:40]).mean
    np.testing.assert_allclose(posterior, truth[:40].detach().softmax(1), atol=1e-4)
    with pytest.raises(ValueError, match="no fast path"):
        pcnum.log_likelihood(circuit, x, pcnum.NoFlo(), path="fast")
