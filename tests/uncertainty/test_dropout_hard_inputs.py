"""The dropout functions are right on far inputs, peaked weights, zeros, wide products and long chains."""

import math

import numpy as np
import pytest
import torch
from circuits import assert_within, each, random_rat
from dropout_truths import LEAVES, SHAPES, Truth, floats, hard_case, normal_average, relative_logs
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pcnum

DTYPES = (torch.float32, torch.float64)
cases = st.builds(
    hard_case,
    seed=st.integers(0, 10**6),
    shape=st.sampled_from(SHAPES),
    leaves=st.sampled_from(LEAVES),
    spread=st.sampled_from([1, 30, 200]),
    zeros=st.sampled_from([0, 0.4]),
    far=st.sampled_from([1e3, 1e8, 1e30, 20, 1e5, 1]),
)
dropouts = st.tuples(st.sampled_from([0.2, 0.9, 1e-6, 0]), st.sampled_from(["edge", "node"]), st.booleans())
some_priors = st.sampled_from([(1, 1, 1), (0.2, 0.5, 0.3), (0, 1, 1)])


def assert_right(found, truth):
    truth = floats(truth)
    assert_within(found, truth, np.maximum(1e-4, 1e-6 * np.abs(truth)))


def assert_taylor_is_right_or_refused(moments, priors, mean, variance, largest):
    """It may refuse only where the `largest` R magnifies the moments' rounding to the tolerance."""
    if largest * float(moments.rounding_errors) > 1e-5:
        try:
            pcnum.taylor_posterior(moments, priors=priors)
        except ValueError as error:
            assert "terms cancel" in str(error)
            return
    found = pcnum.taylor_posterior(moments, priors=priors)
    assert_within(found.mean[0], mean, 1e-4 * max(1, np.abs(mean).max()))
    assert_within(found.variance[0], variance, 1e-4 * max(1, np.abs(variance).max()))


def softmax(logs):
    return torch.as_tensor(logs).softmax(-1).numpy()


@settings(max_examples=25)
@given(cases, dropouts, some_priors, st.sampled_from(["exact", "ignored", "upper"]))
def test_the_moments_and_their_posteriors_are_right(case, dropout, priors, covariance):
    (circuit, x, observed), (p, masks, root) = case, dropout
    covariance = "upper" if covariance == "exact" and not circuit.is_tree else covariance
    truth = Truth(*case, *dropout)
    context, (means, relative) = truth.context, truth.moments(covariance)
    logs, log1p = [context.ln(mean) for mean in means], np.frompyfunc(context.log1p, 1, 1)(relative)
    weighted = means * np.array(priors)
    if weighted.any():
        plain = weighted / weighted.sum()
        slopes = plain[:, None] * (np.eye(len(plain)) - plain)
        taylor = floats(plain - slopes @ relative @ plain), floats((slopes @ relative @ slopes.T).diagonal())
        centres = relative_logs(logs - log1p.diagonal() / 2, priors)
        lognormal = normal_average(centres, log1p.tolist(), context)
    for dtype in DTYPES:
        found = pcnum.dropout_moments(circuit, x, p, masks, covariance, dtype, root=root, observed=observed)
        assert_right(found.log_mean[0], logs)
        assert_right(found.log1p_relative_covariance[0], log1p)
        if weighted.any():
            assert_taylor_is_right_or_refused(found, priors, *taylor, relative.max())
            assert_within(pcnum.lognormal_posterior(found, priors=priors).mean[0], lognormal, 1e-4)
        else:
            with pytest.raises(ValueError, match="probability 0 in every class"):
                pcnum.taylor_posterior(found, priors=priors)


@settings(max_examples=25)
@given(cases, dropouts)
@example(hard_case(10, "chain", "gaussian", 30, 0.4, 1e8), (0.2, "edge", True))
def test_the_lower_bound_is_right(case, dropout):
    (circuit, x, observed), (p, masks, root) = case, dropout
    truth = Truth(*case, *dropout)
    variances = [truth.context.log1p(variance) for variance in truth.lower_variances()]
    for dtype in DTYPES:
        found = pcnum.dropout_moments(circuit, x, p, masks, "lower", dtype, root=root, observed=observed)
        assert_right(found.log1p_relative_covariance[0].diagonal(), variances)


@settings(max_examples=25)
@given(cases, dropouts, some_priors, st.booleans())
@example(hard_case(3, "rat", "tied", 30, 0.4, 1e8), (0.2, "node", True), (0, 1, 1), True)
@example(hard_case(4, "rat", "distant", 200, 0, 20), (0.2, "node", False), (0.2, 0.5, 0.3), True)
def test_the_passes_and_their_posterior_are_right(case, dropout, priors, stratified):
    (circuit, x, observed), (p, masks, root) = case, dropout
    passes = list(Truth(*case, *dropout).samples(8, 3, stratified))
    defined = [logs for logs in (relative_logs(heads, priors) for heads in passes) if logs is not None]
    for dtype, path in ((torch.float32, "auto"), (torch.float32, "plain"), (torch.float64, "auto")):
        options = {"root": root, "observed": observed, "seed": 3, "dtype": dtype, "path": path}
        options["stratified"] = stratified
        assert_right(pcnum.dropout_samples(circuit, x, p, masks, 8, **options)[:, 0], passes)
        if defined:
            found = pcnum.monte_carlo_posterior(circuit, x, p, masks, 8, priors=priors, **options)
            assert_within(found.mean[0], softmax(np.array(defined)).mean(0), 1e-4)
            assert_within(found.variance[0], softmax(np.array(defined)).var(0), 1e-4)
            assert int(found.undefined) == 8 - len(defined)


@settings(max_examples=25)
@given(cases, some_priors)
def test_the_plain_posterior_is_right(case, priors):
    circuit, x, observed = case
    logs = relative_logs(next(Truth(*case, 0, "edge", True).samples(1, seed=0)), priors)
    for dtype in DTYPES:
        if logs is None:
            with pytest.raises(ValueError, match="probability 0 in every class"):
                pcnum.posterior(circuit, x, priors=priors, dtype=dtype, observed=observed)
        else:
            found = pcnum.posterior(circuit, x, priors=priors, dtype=dtype, observed=observed)
            assert_within(found.mean[0], softmax(logs), 1e-4)


def posteriors(circuit, x, dtype, **options):
    """Every kind, as [kinds, batch, classes]."""
    given = {"dtype": dtype, **options}
    moments = [pcnum.dropout_moments(circuit, x, 0.2, "node", name, **given) for name in ("exact", "ignored")]
    found = [
        pcnum.posterior(circuit, x, **given),
        pcnum.monte_carlo_posterior(circuit, x, 0.2, "node", 10, **given),
        pcnum.monte_carlo_posterior(circuit, x, 0.2, "edge", 10, shared=False, **given),
        pcnum.dropout_posterior(circuit, x, 0.2, "node", passes=10, **given),
        *map(pcnum.taylor_posterior, moments),
        *map(pcnum.lognormal_posterior, moments),
    ]
    return torch.stack([posterior.mean for posterior in found])


def rat_with_an_idle_variable():
    """Variable 0 has the same density in every component, so that its value says nothing of the class."""
    leaves, layers = random_rat(0, variables=16, depth=3, repetitions=3, sums=3, leaves=3, heads=4).to_arrays()
    idle = (leaves.scopes == 0)[:, None]
    leaves = leaves._replace(means=np.where(idle, 0, leaves.means), variances=np.where(idle, 1, leaves.variances))
    x = np.random.default_rng(0).normal(size=(7, 16))
    x[:, 0] = [0, 1e3, 1, -1e8, 1e30, 1e5, 2]
    return pcnum.Circuit.from_arrays(leaves, layers), x


@each("dtype", DTYPES)
def test_a_far_value_that_says_nothing_of_the_class_changes_no_posterior_in_its_batch(dtype, monkeypatch):
    circuit, x = rat_with_an_idle_variable()
    truth = posteriors(circuit, x, torch.float64, observed=np.arange(16) > 0)
    assert_within(posteriors(circuit, x, dtype), truth.numpy(), 1e-4)
    for module in ("moments", "samplers"):
        monkeypatch.setattr(f"pcnum.uncertainty.{module}.MEDIUM", 300)
    assert_within(posteriors(circuit, x, dtype), truth.numpy(), 1e-4)


@each("covariance", ["exact", "ignored"])
def test_a_prior_variance_reaches_the_far_rows(covariance):
    circuit, x = rat_with_an_idle_variable()
    far, near = (
        pcnum.dropout_moments(circuit, rows, 0.2, "node", covariance, torch.float32, relative_leaf_variance=0.5)
        for rows in (x, x * (np.arange(16) > 0))
    )
    assert_within(far.log1p_relative_covariance, near.log1p_relative_covariance.numpy(), 1e-4)


@pytest.mark.cuda
@each("dtype", DTYPES)
def test_far_rows_are_redone_on_cuda(dtype):
    circuit, x = rat_with_an_idle_variable()
    found = posteriors(circuit, x[2:5], dtype, device="cuda")
    assert found.is_cuda
    assert_within(found, posteriors(circuit, x[2:5], torch.float64).numpy(), 1e-4)


def two_chains(steps):
    """Two heads, each of which has one path, through `steps` sums. One falls 900 nats behind, and then wins by 3:1."""
    half = steps // 2
    chances = np.full((steps + 1, 2), 0.5)
    chances[:half, 0] = chances[half:-1, 1] = 0.5 * math.exp(-900 / half)
    chances[-1] = 0.75, 0.25
    below = [0, *range(steps + 1, 2 * steps)]
    layers = [([[region, step]], np.eye(2)[None]) for step, region in enumerate(below, start=1)]
    circuit = pcnum.Circuit.from_arrays(np.stack([chances, 1 - chances], 2), layers)
    return circuit, np.zeros((1, steps + 1), int), np.log(chances).sum(0)


def test_a_long_chain_has_its_closed_form():
    steps, p = 600, 0.001
    circuit, x, logs = two_chains(steps)
    moments = pcnum.dropout_moments(circuit, x, p, dtype=torch.float32)
    assert_right(moments.log_mean[0], logs + steps * math.log1p(-p))
    assert_right(moments.log1p_relative_covariance[0], -steps * math.log1p(-p) * np.eye(2))
    heads = pcnum.dropout_samples(circuit, x, p, passes=8, dtype=torch.float32)[:, 0].numpy()
    assert 0 < np.isfinite(heads).sum() < heads.size
    assert_right(heads, np.where(np.isfinite(heads), logs, -math.inf))
    assert_within(pcnum.dropout_posterior(circuit, x, 0, passes=1).mean[0], [0.75, 0.25], 1e-4)


def equal_heads(height):
    """Both heads are one value, whose R is 10**height under p = 0.9. So the expansion's true correction is 0."""
    layers = [([[level]], [[[1.0]]]) for level in range(height)]
    return pcnum.Circuit.from_arrays([[[0.5, 0.5]]], [*layers, ([[height]], [[[1.0], [1.0]]])])


def test_the_taylor_posterior_is_right_where_its_terms_cancel_or_else_refuses():
    for dtype in DTYPES:
        found = pcnum.taylor_posterior(
            pcnum.dropout_moments(equal_heads(7), [[0]], 0.9, dtype=dtype, root=False), priors=[1, 3]
        )
        assert_within(found.mean[0], [0.25, 0.75], 1e-6)
        assert_within(found.variance[0], [0, 0], 1e-6)
    for height in (15, 400):  # the second R overflows float64
        with pytest.raises(ValueError, match=r"at 1 of 1 inputs, first x\[0\], the expansion's terms cancel"):
            pcnum.taylor_posterior(pcnum.dropout_moments(equal_heads(height), [[0]], 0.9, root=False), priors=[1, 3])


@each("path", ["fast", "plain"])
def test_float32_moments_have_the_digits_that_the_taylor_posterior_needs(path):
    """R is about 1e5, and near a tie between two classes the expansion's terms cancel."""
    circuit = random_rat(0, variables=16, depth=3, repetitions=1, sums=2, leaves=2, heads=2)
    x = np.random.default_rng(0).normal(size=(400, 16))
    single, double = (pcnum.dropout_moments(circuit, x, 0.9, "node", "ignored", dtype, path=path) for dtype in DTYPES)
    truth = pcnum.taylor_posterior(double).mean
    assert_within(pcnum.taylor_posterior(single).mean, truth.numpy(), 1e-4 * truth.abs().clamp_min(1).numpy())
    assert 0 < int((single.rounding_errors < 1e-10).sum()) < len(x) / 2  # only those rows took float64


def test_a_taylor_mean_past_float64_is_not_renormalised():
    found = pcnum.taylor_posterior(pcnum.DropoutMoments(torch.tensor([[0.0, -1]]), 800 * torch.eye(2)[None]))
    assert found.mean.tolist() == [[-math.inf, math.inf]]
    with pytest.raises(ValueError, match="overflowed float64"):
        found.clipped()


def test_the_lower_bound_refuses_where_two_huge_variances_cancel():
    layers = [([[level]], np.eye(2)[None]) for level in range(20)]
    circuit = pcnum.Circuit.from_arrays(np.full((1, 2, 2), 0.5), [*layers, ([[20]], [[[0.5, 0.5]]])])
    with pytest.raises(ValueError, match="the lower bound is a difference"):
        pcnum.dropout_moments(circuit, [[0]], 0.9, covariance="lower", root=False)
    found = pcnum.dropout_moments(circuit, [[0]], 0.9, covariance="lower")
    assert_right(found.log1p_relative_covariance, [[[math.log(9 * 1e20 / 2)]]])


@pytest.mark.parametrize(
    ("masks", "shared", "released"),
    [
        ("edge", True, [-10.06851, -9.31639, -8.98307]),
        ("edge", False, [-9.84977, -10.68575, -9.51283]),
        ("node", True, [-9.13811, -math.inf, -8.46733]),
        ("node", False, [-10.95824, -9.0722, -10.28346]),
    ],
)
def test_a_seed_gives_the_passes_of_the_first_release(masks, shared, released):
    circuit, x = pcnum.rat_spn(4, 2, depth=2, repetitions=1, sums=2, leaves=2), np.arange(8).reshape(2, 4) / 4
    for dtype in DTYPES:
        heads = pcnum.dropout_samples(circuit, x, 0.3, masks, 3, seed=7, shared=shared, dtype=dtype)
        assert_within(heads[:, 1, 0], released, 1e-5)
