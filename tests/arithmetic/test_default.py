"""With no scheme named, every query is within the larger of 1e-4 nats and 1e-6 of its size, with gradients to match."""

import math

import mpmath
import numpy as np
import pytest
import torch
from circuits import assert_within, each, each_path, random_arrays, random_rat
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import pcnum
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.queries import Query
from pcnum.arithmetic.trusted import watched_root
from pcnum.circuit.evidence import Evidence
from pcnum.cli import app
from pcnum.referee.losses import warn_of_losses

each_dtype = each("dtype", [torch.float32, torch.float64])
seeds, dtypes = st.integers(0, 10**6), st.sampled_from([torch.float32, torch.float64])


def assert_right(found, truth):
    truth = np.array(truth, float)
    assert_within(found, truth, np.maximum(1e-4, 1e-6 * np.abs(np.nan_to_num(truth, neginf=0))))


def bernoullis(count=100, p=0.01, weights=((0.5, 0.5),)):
    leaves = np.tile([[[1 - p, p], [p, 1 - p]]], (count, 1, 1))
    return pcnum.Circuit.from_arrays(leaves, [(np.arange(count)[None], np.array([weights]))])


def gaussians(means, weights=((0.5, 0.5),), variance=1.0):
    """A mixture with a leaf for each variable. `means` is [components, variables]."""
    means = np.array(means, float).T[..., None]
    leaves = pcnum.Gaussians(np.arange(len(means))[:, None], means, np.full_like(means, variance))
    return pcnum.Circuit.from_arrays(leaves, [(np.arange(len(means))[None], np.array([weights]))])


def chain(leaves, transition, start):
    steps = len(leaves.scopes if isinstance(leaves, pcnum.Gaussians) else leaves)
    layers = [([[0]], [transition])] + [([[n, steps + n - 1]], [transition]) for n in range(1, steps)]
    return pcnum.Circuit.from_arrays(leaves, [*layers[:-1], (layers[-1][0], [[start]])])


@st.composite
def hard_cases(draw):
    """A circuit, and inputs that it finds unlikely."""
    seed, kind = draw(seeds), draw(st.sampled_from(["peaked", "wide", "chain", "far"]))
    rng, spread = np.random.default_rng(seed), draw(st.sampled_from([3, 30, 100, 300]))
    zeros = draw(st.sampled_from([0, 0.3]))
    if kind == "far":
        circuit = random_rat(seed, variables=8, depth=2, repetitions=2, leaves=3, heads=2, spread=spread)
        x = rng.normal(size=(3, 8))
        far = rng.random(x.shape) < 0.3
        return circuit, np.where(far, x.clip(-1, 1) * 10.0 ** draw(st.integers(1, 30)), x)
    variables = {"peaked": 9, "wide": 150, "chain": 60}[kind]
    leaves, layers = random_arrays(seed, variables=variables, components=3, categories=3, zeros=zeros, spread=spread)
    weights = layers[0][1][0]
    if kind == "peaked":
        circuit = pcnum.Circuit.from_arrays(leaves, layers)
    elif kind == "wide":
        circuit = pcnum.Circuit.from_arrays(leaves, [(np.arange(variables)[None], weights[None])])
    else:
        circuit = chain(leaves, weights, weights[0])
    x = pcnum.sample(circuit, 4, seed=seed).numpy()
    x[2, variables // 2 :] = x[0, variables // 2 :]
    x[3] = rng.integers(3, size=variables)
    return circuit, x


def true_gradient(circuit, x, observed, direction):
    """The derivative of the sum of the finite log p along `direction`, from the reference on moved weights."""
    leaves, layers = circuit.to_arrays()
    step = 2.0**-20

    def total(sign):
        moved = []
        for (children, weights, *kind), change in zip(layers, direction, strict=True):
            weights = weights * np.exp(sign * step * change.mT.numpy())
            moved.append((children, weights / weights.sum(2, keepdims=True), *kind))
        log_p = pcnum.reference_log_likelihood(pcnum.Circuit.from_arrays(leaves, moved), x, 100, observed=observed)
        return mpmath.fsum(value for value in np.ravel(log_p) if value > -math.inf)

    with mpmath.workdps(100):
        return float((total(1) - total(-1)) / (2 * step))


@settings(max_examples=60)
@given(hard_cases(), dtypes, st.sampled_from(["auto", "plain"]), seeds)
def test_marginals_and_gradients_match_the_reference(case, dtype, path, seed):
    (circuit, x), generator = case, torch.Generator().manual_seed(seed)
    observed = np.random.default_rng(seed).random(x.shape) < 0.9
    log_p = pcnum.log_likelihood(circuit, x, dtype=dtype, observed=observed, path=path)
    assert_right(log_p, pcnum.reference_log_likelihood(circuit, x, observed=observed))
    gradients = torch.autograd.grad(log_p.sum(), list(circuit.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)
    direction = [torch.randn(g.shape, generator=generator, dtype=torch.float64) for g in gradients[1:]]
    slope = sum(float((g * d).sum()) for g, d in zip(gradients[1:], direction, strict=True))
    assert slope == pytest.approx(true_gradient(circuit, x, observed, direction), rel=1e-4, abs=1e-4)


@settings(max_examples=40)
@given(hard_cases(), dtypes, seeds)
def test_conditionals_and_posteriors_match_the_reference(case, dtype, seed):
    circuit, x = case
    condition = (np.random.default_rng(seed).random(x.shape) < 0.8) | (np.abs(x) > 5)
    with mpmath.workdps(100):
        joint = np.array(pcnum.reference_log_likelihood(circuit, x, 100))
        marginal = np.array(pcnum.reference_log_likelihood(circuit, x, 100, observed=condition))
        rows = (marginal > -math.inf).reshape(len(x), -1).all(1)
        found = pcnum.conditional_log_likelihood(circuit, x[rows], given=condition[rows], dtype=dtype)
        assert_right(found, (joint - marginal)[rows])
        rows = (joint > -math.inf).reshape(len(x), -1).any(1)
        if circuit.heads > 1 and rows.any():
            relative = np.array(joint[rows] - joint[rows].max(1, keepdims=True), float)
            truth = torch.from_numpy(relative).softmax(1).numpy()
            assert_within(pcnum.posterior(circuit, x[rows], dtype=dtype).mean, truth, 1e-4 * truth + 1e-300)


@each_path
@each_dtype
@pytest.mark.parametrize(("count", "zeros"), [(100, 25), (1000, 400)])
def test_a_component_that_falls_behind_can_still_win(count, zeros, dtype, path):
    x = (np.arange(count) >= zeros).astype(int)
    truth = math.log(0.5) + zeros * math.log(0.01) + (count - zeros) * math.log(0.99)
    assert_right(pcnum.log_likelihood(bernoullis(count), [x, x[::-1]], dtype=dtype, path=path), [truth, truth])
    assert pcnum.posterior(bernoullis(count, weights=np.eye(2)), x[None], dtype=dtype).mean.argmax() == 1
    assert pcnum.impute(bernoullis(count), np.tile(x, (50, 1)), np.arange(count) > 0)[:, 0].sum() > 45


@each_dtype
def test_textbook_inputs(dtype):
    between = pcnum.log_likelihood(gaussians([[0, 0], [15, 15]]), [[0, 15]], dtype=dtype)
    assert_right(between, [-112.5 - math.log(2 * math.pi)])
    for tiny in (1e-50, 5e-324):
        circuit = pcnum.Circuit.from_arrays([[[1, tiny]]], [([[0]], [[[1]]])])
        log_p = pcnum.log_likelihood(circuit, [[1]], dtype=dtype)
        assert_right(log_p, [math.log(tiny)])
        assert_within(torch.autograd.grad(log_p, circuit.leaves.logits)[0].flatten(), [-1, 1], 1e-6)
    for far in (1e8, 1e30):
        assert_right(pcnum.log_likelihood(gaussians([[0]], [[1]]), [[far]], dtype=dtype), [-(far**2) / 2])


def test_a_named_scheme_keeps_its_failures():
    x = (np.arange(100) >= 25)[None].astype(int)
    assert pcnum.log_likelihood(bernoullis(), x, pcnum.PowerOfTwo()).item() == pytest.approx(-346.332, abs=1e-3)
    with pytest.raises(ValueError, match="name no scheme"):
        pcnum.log_likelihood(gaussians([[0]], [[1]]), [[1e8]], pcnum.PowerOfTwo())


@each("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_only_rounding_remains(dtype):
    log_p = pcnum.log_likelihood(bernoullis(), (np.arange(100) >= 25)[None].astype(int), dtype=dtype)
    assert log_p.item() == pytest.approx(-116.576, abs=200 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("far", [1e3, 1e8, 1e15, 1e30])
def test_far_inputs_cancel_exactly(far):
    """Between means of 0 and 1, the inputs far and -far pull equally. What is left is a difference of 1 nat."""
    x, second = [[far, -far, 0.5]], 1 / (1 + math.e)
    means = [[0, 0, 0], [1, 1, 1]]
    assert_within(pcnum.posterior(gaussians(means, np.eye(2)), x).mean, [[1 - second, second]], 1e-5)
    circuit = gaussians([[0, 0, 0], [1, 1, 50]])
    found = pcnum.conditional_log_likelihood(circuit, [[far, -far, 50]], given=[True, True, False])
    assert_right(found, [math.log(second) - math.log(2 * math.pi) / 2])
    drawn = pcnum.impute(circuit, np.repeat(x, 1000, 0), [True, True, False])[:, 2]
    assert (drawn > 25).double().mean() == pytest.approx(second, abs=4 * math.sqrt(0.25 / 1000))
    mixture = gaussians(means)
    (gradient,) = torch.autograd.grad(pcnum.log_likelihood(mixture, x), mixture.layers[0].logits)
    assert_within(gradient.flatten(), [0.5 - second, second - 0.5], 1e-5)


def test_a_prior_of_0_on_the_likeliest_class_leaves_the_others_their_digits():
    circuit = gaussians([[1e12, 0], [0, 0], [0, 1]], np.eye(3))
    found = pcnum.posterior(circuit, [[1e12, 0]], priors=[0, 1, 1]).mean
    assert_within(found, [[0, 1 / (1 + math.exp(-0.5)), 1 / (1 + math.exp(0.5))]], 1e-9)


@each_path
def test_roundings_that_all_have_one_sign_do_not_add_up(path):
    count, p = 8000, 1 - 2.0**-25 + 2.0**-40  # which float32 rounds to 1
    circuit = pcnum.Circuit.from_arrays(np.tile([[[p, 1 - p]]], (count, 1, 1)), [(np.arange(count)[None], [[[1]]])])
    x, truth = np.zeros((1, count), int), count * math.log(p)
    assert truth < -2e-4
    assert_right(pcnum.log_likelihood(circuit, x, path=path), [truth])


@each_path
def test_ordinary_rows_keep_the_bits_of_power_of_two(path):
    circuit = pcnum.Circuit.random(pcnum.image_tree(7, 7), 19, 16)
    x = np.random.default_rng(0).integers(16, size=(20, 49))
    query = Query(circuit, Evidence(circuit, x), None, torch.float32, path)
    assert torch.equal(query.run()[:, 0], pcnum.log_likelihood(circuit, x, pcnum.PowerOfTwo(), path=path))
    assert [len(answer.rows) for answer in query.answers] == [20]


@pytest.mark.parametrize("components", [3, 8, 19])
def test_the_kernel_doubts_the_same_rows_as_its_twin(components):
    arrays = random_arrays(1, variables=12, components=components, categories=4, spread=6)
    circuit, x = pcnum.Circuit.from_arrays(*arrays), np.random.default_rng(0).integers(4, size=(300, 12))
    circuit.leaves.logits.data[:, 0] -= 50
    kernel, codes = choose_evaluator(circuit, pcnum.PowerOfTwo(), torch.float32, "fast"), Evidence(circuit, x).codes()
    twin = watched_root(circuit, kernel.values(codes), len(codes))
    assert twin.isnan().any() and not twin.isnan().all()
    torch.testing.assert_close(kernel.watched_root(codes), twin, rtol=0, atol=0, equal_nan=True)


@each_path
@pytest.mark.parametrize("factor", [1e-60, 1e60])
def test_a_gradient_is_linear_in_what_follows(factor, path):
    circuit, x = bernoullis(4, 0.3), [[0, 1, 1, 1]]
    usual, scaled = (
        torch.autograd.grad(size * pcnum.log_likelihood(circuit, x, path=path), circuit.leaves.logits)[0]
        for size in (1, factor)
    )
    assert_within(scaled / factor, usual.numpy(), 1e-6)


@each("scheme", [*pcnum.SCHEMES, pcnum.ExtendedRange()])
def test_a_loss_that_matters_is_told_and_rounding_is_not(scheme, recwarn):
    circuit, x = bernoullis(), np.array([np.zeros(100, int), np.arange(100) >= 25])
    for dtype in pcnum.DTYPES:
        assert not warn_of_losses(circuit, Evidence(circuit, x[:1]), scheme, dtype)
    lost = warn_of_losses(circuit, Evidence(circuit, x), scheme, torch.float32)
    assert lost == (scheme.name in ("Linear", "NoFlo", "PowerOfTwo")) == bool(recwarn)
    if lost:
        assert "1 of 2 inputs: x[1]" in str(recwarn[0].message) and "truth is -116.576" in str(recwarn[0].message)


def test_score_is_right_by_default_and_says_what_a_named_scheme_lost(tmp_path):
    gaussians([[0, 0], [15, 15]]).save(tmp_path / "circuit")
    np.save(tmp_path / "x.npy", [[0.0, 15.0]])
    command = ["score", str(tmp_path / "circuit"), str(tmp_path / "x.npy")]
    assert "-114.3379 nats" in CliRunner().invoke(app, command).output
    with pytest.warns(RuntimeWarning, match=r"PowerOfTwo in float32 lost .* -inf, and the truth is -114.338"):
        CliRunner().invoke(app, [*command, "--scheme", "PowerOfTwo"])
    bernoullis(2, 0.0).save(tmp_path / "circuit")
    np.save(tmp_path / "x.npy", [[0, 0], [0, 1]])
    with pytest.warns(UserWarning, match="probability 0 to 1 of 2 rows, first to row 1"):
        CliRunner().invoke(app, command)


@pytest.mark.parametrize("logit", [-744.0, -1000.0, -1e9])
@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("call", [pcnum.log_likelihood, pcnum.reference_log_likelihood, pcnum.fit])
def test_a_weight_that_is_not_zero_never_becomes_zero(call, layer, logit, tmp_path):
    circuit = pcnum.Circuit.random(pcnum.table_tree(2), 2, 2)
    circuit.leaves.logits.data[0, 1, 0] = -math.inf  # so the input needs the other component
    circuit.tables[layer].logits.data[0, 1, -1] = logit
    circuit.save(tmp_path / "kept")
    with pytest.raises(ValueError, match=f"layer {layer} stands for a weight below 1e-308"):
        call(pcnum.Circuit.load(tmp_path / "kept"), [[1, 1], [1, 0]])


@each_path
def test_a_loss_that_no_sum_depends_on_is_no_reason_for_doubt(path):
    leaves = np.tile([[[0.5, 0.5], [1e-30, 1.0]]], (3, 1, 1))
    layers = [([[0, 1]], [np.eye(2)]), ([[3, 2]], [[[0.5, 0.5]]])]  # the second sum of the first layer underflows
    circuit = pcnum.Circuit.from_arrays(leaves, layers).float()
    query = Query(circuit, Evidence(circuit, [[0, 0, 0]]), None, torch.float32, path)
    assert_right(query.run()[:, 0], [math.log(0.5**4)])
    assert [answer.dtype for answer in query.answers] == [torch.float32]


def test_gaussians_under_weights_that_are_not_normalised():
    leaves = pcnum.Gaussians([[0], [1]], [[[0.0], [0.0]]] * 2, [[[1.0], [1.0]]] * 2)
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[1.0, 2, 3, 4]]], "outer")], normalised=False)
    assert_right(circuit([[0.0, 0.0]]), [math.log(10 / (2 * math.pi))])
