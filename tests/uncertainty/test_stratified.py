"""Stratified Monte Carlo dropout has the limit of the ordinary kind, and its kernel skips only what is negligible."""

import math

import numpy as np
import pytest
import torch
from circuits import assert_within, each, random_rat
from test_dropout import enumerated_posterior, every_mask

import pcnum
from pcnum.kernels.cpu.dropout import RepetitionKernel
from pcnum.uncertainty.samplers import PlainSampler


def both_paths(circuit, x, p, passes, **options):
    """The kernel's posterior, after checking it against that of the same masks in float64 torch."""
    options |= {"masks": "node", "passes": passes, "stratified": True}
    fast = pcnum.monte_carlo_posterior(circuit, x, p, dtype=torch.float32, path="fast", **options)
    plain = pcnum.monte_carlo_posterior(circuit, x, p, path="plain", **options)
    assert_within(fast.mean, plain.mean.numpy(), 6e-5)
    assert_within(fast.variance, plain.variance.numpy(), 1e-4)
    assert torch.equal(fast.undefined, plain.undefined)
    return fast


@each("masks", ["edge", "node"])
@each("turns", [2, 5, 10, 50])
def test_one_round_gives_the_exact_mean_of_a_single_layer(masks, turns):
    """It does only if each node or edge is dropped exactly once."""
    circuit, x = random_rat(0, variables=4, depth=1, repetitions=3, leaves=4, heads=3), np.ones((1, 4))
    heads = pcnum.dropout_samples(circuit, x, 1 / turns, masks, turns, stratified=True).exp()
    plain = pcnum.log_likelihood(circuit, x, dtype=torch.float64).detach().exp()
    np.testing.assert_allclose(heads.mean(0), (1 - 1 / turns) * plain, rtol=1e-12)


@each("p", [0.2, 0.3, 0.6])
def test_every_turn_of_a_round_has_the_enumerated_distribution(p):
    circuit = random_rat(0, variables=5, depth=2, repetitions=1, sums=2, leaves=2, heads=2)
    x, turns, rounds = np.random.default_rng(0).normal(size=5), int(1 / p), 1500
    heads, chance = every_mask(circuit, x, p, "node")
    found = pcnum.dropout_samples(circuit, x[None], p, "node", turns * rounds, stratified=True).exp()[:, 0, 0].numpy()
    levels = np.quantile(heads[:, 0], np.linspace(0.3, 0.99, 30)) * (1 + 1e-9)
    below = (found.reshape(rounds, turns, 1) <= levels).mean(0)
    assert np.abs(below - chance @ (heads[:, :1] <= levels)).max() < 2 / math.sqrt(rounds)  # Kolmogorov's, at 0.1%


def test_the_kernel_reaches_the_enumerated_posterior():
    circuit = random_rat(1, variables=4, depth=2, repetitions=2, sums=2, leaves=2, heads=3)
    x, priors, passes = np.random.default_rng(0).normal(size=4), np.array([1, 2, 5]), 5000
    mean, variance, _ = enumerated_posterior(circuit, x, 0.2, "node", root=False, priors=priors)
    found = both_paths(circuit, x[None], 0.2, passes, priors=priors, root=False)
    assert_within(found.mean[0], mean, 3 * np.sqrt(variance / passes))
    np.testing.assert_allclose(found.variance[0], variance, rtol=0.15)


@each("masks", ["edge", "node"])
def test_the_average_settles_sooner(masks):
    circuit = random_rat(0, variables=16, depth=3, repetitions=2, sums=4, leaves=4, heads=3)
    x = np.random.default_rng(0).normal(size=(20, 16)) / 2

    def noise(stratified):
        heads = pcnum.dropout_samples(circuit, x, 0.2, masks, 1000, root=False, stratified=stratified)
        return heads.softmax(2).unflatten(0, (-1, 5)).mean(1).var(0).mean()

    assert noise(True) < noise(False) / 2


@each("threads", [1, 3])
@pytest.mark.parametrize(
    ("depth", "sums", "leaves", "p"),
    [(3, 1, 1, 0.2), (3, 7, 3, 0.3), (2, 17, 9, 0.2), (3, 2, 9, 0.6), (1, 2, 70, 0.2), (2, 3, 4, 0.02), (2, 3, 4, 0)],
)
def test_the_kernel_equals_its_twin(depth, sums, leaves, p, threads, monkeypatch):
    """At awkward widths, with missing values, blocks that cut rounds short, and sums that lose every input."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr("pcnum.kernels.cpu.dropout.MEDIUM", 3000)
    monkeypatch.setattr("pcnum.uncertainty.monte_carlo.MEDIUM", 9000)
    circuit = random_rat(0, variables=19, depth=depth, repetitions=3, sums=sums, leaves=leaves, heads=5)
    x = 2 * np.random.default_rng(0).normal(size=(333, 19))
    both_paths(circuit, x, p, 23, observed=np.abs(x) < 4 if sums > 2 else None, root=sums > 1, priors=[1, 0, 2, 3, 4])


def test_the_kernel_leaves_repetitions_out_and_needs_no_help(monkeypatch):
    circuit = random_rat(0, variables=32, depth=2, repetitions=4, sums=5, leaves=5, heads=3)
    x, asked, repetition = 4 * np.random.default_rng(0).normal(size=(600, 32)), [], RepetitionKernel.repetition

    def counted(kernel, number, evidence, rows, plan):
        asked.append(len(rows) * len(plan.masks))
        return repetition(kernel, number, evidence, rows, plan)

    monkeypatch.setattr(RepetitionKernel, "repetition", counted)
    both_paths(circuit, x, 0.2, 20)
    assert 0 < sum(asked) < 0.8 * 4 * 600 * 20
    monkeypatch.delattr(PlainSampler, "log_heads")
    pcnum.monte_carlo_posterior(circuit, x / 4, 0.2, "node", 20, stratified=True, dtype=torch.float32)


@pytest.mark.parametrize(("cause", "least"), [("dropout", 0.1), ("priors", 0.5)])
def test_a_repetition_that_is_far_behind_counts_once_it_matters(cause, least):
    """The first repetition says class 0, through one large product. The second, 16 nats behind it, says class 1."""
    means = np.array([[0.0, 7], [0, 7], [4, 4], [4, 4]])[..., None]
    leaves = pcnum.Gaussians([[0], [1], [0], [1]], means, np.ones_like(means))
    weights = np.array([[[1] * 4 + [1e-12] * 4, [1e-10] * 4 + [1] * 4]])
    circuit = pcnum.Circuit.from_arrays(leaves, [([[[0, 1], [2, 3]]], weights / weights.sum(2)[..., None], "mixture")])
    x = np.zeros((256, 2))  # whole tiles, which leave no room for runners-up
    assert pcnum.posterior(circuit, x).mean[0, 1] < 1e-6
    options = {"priors": [1e-7, 1], "root": False} if cause == "priors" else {}
    assert both_paths(circuit, x, 0.2, 20, **options).mean[:, 1].min() > least


def test_a_mixture_below_the_root_takes_the_ordinary_kernel():
    rng = np.random.default_rng(0)
    scopes = [[0], [1], [1], [0], [2], [3], [3], [2]]
    leaves = pcnum.Gaussians(scopes, rng.normal(size=(8, 2, 1)), np.ones((8, 2, 1)))
    layers = [
        (np.arange(8).reshape(2, 2, 2), rng.dirichlet(np.ones(8), (2, 3)), "mixture"),
        ([[8, 9]], rng.dirichlet(np.ones(9), (1, 2)), "outer"),
    ]
    both_paths(pcnum.Circuit.from_arrays(leaves, layers), rng.normal(size=(5, 4)), 0.2, 10)


def test_the_masks_depend_on_neither_the_blocks_nor_the_number_of_passes(monkeypatch):
    circuit, x = random_rat(0, variables=8, depth=3, repetitions=2, sums=3, leaves=2, heads=2), np.zeros((2, 8))
    whole = pcnum.dropout_samples(circuit, x, 0.2, "node", 30, stratified=True)
    monkeypatch.setattr("pcnum.uncertainty.masks.LARGE", 2**8)
    np.testing.assert_allclose(pcnum.dropout_samples(circuit, x, 0.2, "node", 11, stratified=True), whole[:11], 1e-12)
    own = pcnum.dropout_samples(circuit, x, 0.2, "node", 30, stratified=True, shared=False)
    assert not torch.equal(own[:, 0], own[:, 1])
    none = pcnum.monte_carlo_posterior(circuit, x[:0], masks="node", stratified=True, dtype=torch.float32)
    assert none.mean.shape == (0, 2)
