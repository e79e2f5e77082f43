"""Training that names no scheme, held against logarithms on every edge in float64, where nothing underflows."""

import copy
import math

import numpy as np
import pytest
import torch

import pcnum
from pcnum.arithmetic import trusted
from pcnum.kernels.step import Adam
from pcnum.training.classifier import CrossEntropy, Noise
from pcnum.training.plan import Plan
from pcnum.training.steppers import choose_stepper

pytestmark = pytest.mark.filterwarnings("error")
each_path = pytest.mark.parametrize("path", ["plain", "auto"])
SLOW = [pytest.mark.cuda, pytest.mark.real_gpu(reason="too slow for Triton's interpreter")]
each_device_and_length = pytest.mark.parametrize(
    ("device", "length"),
    [("cpu", 100), pytest.param("cuda", 8, marks=pytest.mark.cuda), pytest.param("cuda", 100, marks=SLOW)],
)
ALL_ROWS = {"validation": 0, "progress": False}
CLASSICAL = pcnum.EM(first_step=1, last_step=1, pseudo_count=0)


def tosses(length):
    """The second row puts its winner 115 nats behind at first."""
    return np.array([[0] * length, [0] * (length // 4) + [1] * (length * 3 // 4)])


COINS = tosses(100)


def two_coins(length=100):
    """A chain with identity transitions. The shorter it is, the surer are its coins."""
    rare = 0.01 ** (100 / length)
    leaves = np.tile([[[1 - rare, rare], [rare, 1 - rare]]], (length, 1, 1))
    layers = [([[length - 2 + step if step > 1 else 0, step]], [np.eye(2)]) for step in range(1, length - 1)]
    return pcnum.Circuit.from_arrays(leaves, [*layers, ([[2 * length - 3, length - 1]], [[[0.5, 0.5]]])]).float()


def naive_bayes(variables, components=3, spread=4.0):
    odds = np.exp(spread * np.random.default_rng(0).normal(size=(variables, components)))
    leaves = np.stack([1 / (1 + odds), odds / (1 + odds)], 2)
    weights = np.full((1, 1, components), 1 / components)
    return pcnum.Circuit.from_arrays(leaves, [([range(variables)], weights)]).float()


def written_out(circuit, logits, x):
    """log p under elementwise products of categorical leaves, with none of the walk."""
    values = [table.log_softmax(0)[column] for table, column in zip(logits[0], torch.as_tensor(x).T, strict=True)]
    for layer, tables in zip(circuit.layers, logits[1:], strict=True):
        for children, table in zip(layer.child_regions, tables, strict=True):
            products = sum(values[child] for child in children if child >= 0)
            values.append((products[:, :, None] + table.log_softmax(0)).logsumexp(1))
    return values[-1][:, 0]


def in_float64(circuit):
    return [table.logits.detach().double().requires_grad_() for table in circuit.tables]


def assert_same_weights(circuit, logits, tolerance):
    for table, expected in zip(circuit.tables, logits, strict=True):
        torch.testing.assert_close(table.weights(), expected.softmax(1), rtol=tolerance, atol=1e-7)


@each_device_and_length
@each_path
def test_the_loss_counts_a_winner_that_falls_far_behind(path, device, length):
    circuit, x = two_coins(length), np.tile(tosses(length), (10, 1))
    history = pcnum.fit(circuit, x, lr=1e-9, epochs=1, validation=0.5, progress=False, path=path, device=device)
    rare = 0.01 ** (100 / length)
    truth = np.logaddexp(*(np.log(np.where(x == side, 1 - rare, rare)).sum(1) for side in (0, 1))) + math.log(0.5)
    assert length < 100 or pcnum.bits_per_dimension(truth, 100) == pytest.approx(0.853, abs=1e-3)
    halves = history[["train_bpd", "validation_bpd"]].iloc[0]
    assert halves.mean() == pytest.approx(pcnum.bits_per_dimension(truth, length), rel=1e-6)


@each_path
def test_em_separates_the_coins(path):
    circuit = two_coins()
    pcnum.fit(circuit, COINS, em=pcnum.EM(first_step=1, pseudo_count=1e-5), epochs=1, path=path, **ALL_ROWS)
    assert circuit(COINS).tolist() == pytest.approx([math.log(0.5)] * 2, abs=1e-2)


@each_device_and_length
@each_path
@pytest.mark.parametrize("make", [two_coins, lambda n: naive_bayes(n, spread=600 / n)], ids=["chain", "naive Bayes"])
def test_adam_takes_the_true_steps(make, path, device, length):
    circuit = make(length)
    x = np.concatenate([tosses(length), np.random.default_rng(0).integers(2, size=(6, length))])
    logits, losses = in_float64(circuit), []
    assert not torch.allclose(circuit(x, pcnum.NoFlo()), written_out(circuit, logits, x), rtol=1e-3)
    adam = torch.optim.Adam(logits, lr=0.05)
    for _ in range(3):
        adam.zero_grad()
        loss = -written_out(circuit, logits, x).mean()
        loss.backward()
        adam.step()
        losses.append(loss.item() / length / math.log(2))
    history = pcnum.fit(circuit, x, epochs=3, path=path, device=device, **ALL_ROWS)
    np.testing.assert_allclose(history["train_bpd"], losses, rtol=1e-5)
    assert_same_weights(circuit, logits, 2e-3)


@each_path
def test_the_ladder_does_not_try_float32_again_on_a_batch_in_doubt(path, monkeypatch):
    tried, watch = [], trusted._watch
    monkeypatch.setattr(
        trusted, "_watch", lambda *given: tried.append((given[1].dtype, len(given[2]))) or watch(*given)
    )
    circuit = two_coins()
    stepper = choose_stepper(circuit, None, torch.float32, Adam.start(circuit, 0.05), path)
    stepper.reset()
    assert stepper.step(torch.tensor(COINS, dtype=torch.int32)) == pytest.approx(0.853 * 100 * math.log(2), rel=1e-3)
    assert tried == [(torch.float64, 1)]


@pytest.mark.filterwarnings("ignore:Gaussian leaves collapse")
@pytest.mark.parametrize("em", [None, pcnum.EM()])
@pytest.mark.parametrize(("weight", "x"), [(1e-60, 0.0), (1e-310, 0.0), (0.5, 1e7)], ids=["tiny", "subnormal", "far"])
def test_a_graph_learns_from_a_row_that_only_its_least_likely_branch_allows(weight, x, em):
    graph = pcnum.Graph()
    branches = [graph.product([graph.indicator(0, side), graph.gaussian(1, 0.0, 1.0)]) for side in (0, 1)]
    circuit = graph.circuit(graph.sum(branches, [1 - weight, weight]))
    history = pcnum.fit(circuit, [[1, x], [1, x + 1]], em=em, epochs=1, **ALL_ROWS)
    log_p = math.log(weight) - (x**2 + (x + 1) ** 2) / 4 - math.log(2 * math.pi) / 2
    assert history["train_bpd"][0] == pytest.approx(-log_p / 2 / math.log(2), rel=1e-12)
    assert circuit([[1, 0.0]], observed=[True, False]) > math.log(weight) + 0.04


@each_path
@pytest.mark.parametrize("pseudo_count", [0, 0.3])
def test_em_takes_the_true_step_on_784_variables(pseudo_count, path):
    circuit, x = naive_bayes(784, spread=2), np.random.default_rng(0).integers(2, size=(12, 784))
    leaves, root = (table.log_softmax(1).detach().numpy() for table in in_float64(circuit))
    shares = torch.tensor(leaves[np.arange(784), x].sum(1) + root[0, :, 0]).softmax(1).numpy()
    frequencies = (np.bincount(x.ravel()) + 1) / (x.size + 2)
    counts = np.einsum("nvk,nc->vkc", np.eye(2)[x], shares) + pseudo_count * frequencies[:, None]
    expected = [counts, (shares.sum(0) + pseudo_count / 3)[None, :, None]]
    pcnum.fit(circuit, x, em=pcnum.EM(first_step=1, pseudo_count=pseudo_count), epochs=1, path=path, **ALL_ROWS)
    for table, weights in zip(circuit.tables, expected, strict=True):
        np.testing.assert_allclose(table.weights().detach(), weights / weights.sum(1, keepdims=True), rtol=1e-4)


def test_a_running_count_outlasts_float32():
    circuit, x = pcnum.Circuit.from_arrays([[[0.5, 0.5]]], [([[0]], [[[1.0]]])]).float(), np.zeros((100, 1), int)
    pcnum.fit(
        circuit, x, em=pcnum.EM(first_step=0.9, last_step=0.9, pseudo_count=0), batch_size=1, epochs=1, **ALL_ROWS
    )
    assert circuit([[1]]).item() == pytest.approx(math.log(0.5 * 0.1**100), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, pcnum.Float(8, 10)])
@pytest.mark.parametrize("em", [None, pcnum.EM()])
def test_leaves_that_are_computed_from_tiny_weights_keep_them(em, dtype):
    leaves = pcnum.Categoricals([0, 1], [[[1.0, 1e-50], [1.0, 1e-30]], [[0.0, 1.0], [1.0, 1e-35]]])
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.5, 0.5]]])]).float()
    history = pcnum.fit(circuit, [[1, 1]], em=em, dtype=dtype, epochs=1, **ALL_ROWS)
    assert history["train_bpd"][0] == pytest.approx(-math.log2(0.5e-50) / 2, rel=1e-4)


def test_a_named_scheme_still_fails_as_its_algorithm_does():
    with pytest.raises(pcnum.NonFiniteLoss, match="NoFlo in float32 underflows"):
        pcnum.fit(naive_bayes(784), np.random.default_rng(0).integers(2, size=(4, 784)), pcnum.NoFlo(), **ALL_ROWS)


@each_path
def test_a_run_with_rows_in_doubt_resumes_to_the_same_bits(path, tmp_path):
    x = np.concatenate([COINS, np.zeros((6, 100), int)])
    whole, resumed, options = two_coins(), two_coins(), {"batch_size": 4, "path": path} | ALL_ROWS
    pcnum.fit(whole, x, epochs=2, **options)
    for epochs in (1, 2):
        pcnum.fit(resumed, x, epochs=epochs, checkpoint=tmp_path / "run", **options)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_the_default_takes_up_a_checkpoint_of_noflo_and_of_no_other_scheme(tmp_path):
    def fit(scheme, name, epochs):
        return pcnum.fit(naive_bayes(3), [[0, 1, 1]], scheme, epochs=epochs, checkpoint=tmp_path / name, **ALL_ROWS)

    assert fit(pcnum.NoFlo(), "a", 1)["seconds"][0] == fit(None, "a", 2)["seconds"][0]
    fit(pcnum.LogSumExp(), "b", 1)
    with pytest.raises(ValueError, match="scheme is LogSumExp, not default"):
        fit(None, "b", 2)


def classifier_step(circuit, x, path, scheme=None, noise=(0.2, "node", 0.2, True, 0.0)):
    options = {"observed": None, "dtype": None, "epochs": 1, "seed": 0, "device": None, "checkpoint": None}
    plan = Plan(circuit, x, scheme=scheme, batch_size=len(x), source="", **options, **ALL_ROWS)
    y, noise = torch.arange(len(x)) % circuit.heads, Noise(*noise)
    codes, masks = noise.draw(circuit, plan.evidence.codes(), np.random.default_rng(0))
    return CrossEntropy(plan, y, noise, 0.1, 0.1, False, path).gradients(codes, y, masks)


@each_path
@pytest.mark.parametrize("gap", [0, 150], ids=["even weights", "weights that underflow"])
@pytest.mark.parametrize(
    "noise", [(0.5, "node", 0.2, True, 0), (0.5, "edge", 0, True, 0), (0.2, "node", 0, False, 0.2)]
)
def test_a_classifier_has_the_true_loss_and_gradient_on_grey_levels(noise, gap, path):
    circuit = pcnum.rat_spn(16, classes=3, depth=2, repetitions=2, sums=3, leaves=3)
    for layer in circuit.layers:
        layer.logits.data[:, 1:] -= gap
    x = np.random.default_rng(0).integers(256, size=(12, 16)) * np.logspace(-3, 0, 12)[:, None]
    with torch.no_grad():
        loss, gradients = classifier_step(circuit, x, path, noise=noise)
        truth, slopes = classifier_step(copy.deepcopy(circuit).double(), x, "plain", pcnum.EdgeLogSumExp(), noise)
    assert loss == pytest.approx(truth, rel=1e-5)
    for number, slope in slopes.items():
        torch.testing.assert_close(gradients[number].double(), slope, rtol=1e-3, atol=1e-4 * (1 + slope.abs().max()))


@each_path
@pytest.mark.parametrize("scale", [1, 1e6])
def test_a_classifier_trains_on_inputs_that_are_not_standardised(scale, path):
    circuit = pcnum.rat_spn(16, classes=2, depth=2, repetitions=2, sums=2, leaves=3)
    x = scale * np.random.default_rng(0).integers(256, size=(20, 16))
    history = pcnum.fit_classifier(circuit, x, np.arange(20) % 2, epochs=2, validation=0.2, progress=False, path=path)
    assert np.isfinite(history[["train_loss", "validation_loss"]]).all(axis=None)


def normal(mean=0.0):
    return pcnum.Circuit.from_arrays(pcnum.Gaussians([[0]], [[[mean]]], [[[1.0]]]), [([[0]], [[[1.0]]])])


@pytest.mark.filterwarnings("ignore:Gaussian leaves collapse")
def test_a_gradient_whose_square_adam_cannot_hold_is_refused():
    with pytest.raises(pcnum.NonFiniteLoss, match="too large for float32.*standardise"):
        pcnum.fit(normal().float(), [[1e12], [2e12]], epochs=1, **ALL_ROWS)


@pytest.mark.parametrize("scheme", [None, pcnum.LogSumExp()])
@pytest.mark.parametrize("mean", [1e3, 1.7e9])
def test_one_step_of_em_gives_the_variance_however_far_the_mean_moves(mean, scheme, monkeypatch):
    monkeypatch.setattr("pcnum.training.em.MEDIUM", 64)  # so that blocks are joined
    circuit, x = normal(), np.random.default_rng(0).normal(mean, 1, (200, 1))
    pcnum.fit(circuit, x, scheme, batch_size=200, epochs=1, em=CLASSICAL, **ALL_ROWS)
    _, means, variances = circuit.to_arrays()[0]
    assert (means.item(), variances.item()) == pytest.approx((x.mean(), x.var()), rel=1e-6)


@pytest.mark.filterwarnings("ignore:Gaussian leaves collapse")
@pytest.mark.parametrize("dtype", [torch.float32, pcnum.Float(8, 23), pcnum.Float(14, 23)])
def test_em_fits_the_variance_to_the_mean_that_float32_holds(dtype):
    circuit, x = normal().float(), np.random.default_rng(0).normal(1.7e9 + 40, 1, (200, 1))
    pcnum.fit(circuit, x, pcnum.LogSumExp(), batch_size=200, epochs=1, em=CLASSICAL, dtype=dtype, **ALL_ROWS)
    _, means, variances = circuit.to_arrays()[0]
    assert means.item() == np.float32(x.mean())
    assert variances.item() == pytest.approx(np.mean((x - means.item()) ** 2), rel=1e-5)


def test_em_separates_far_clusters_beside_other_leaves_and_missing_values():
    x = np.random.default_rng(0).normal(size=(40, 2)) + np.repeat([[-1e9, 0], [1e9, 0]], 20, 0)
    x[:, 1], observed = x[:, 1] > 0, np.ones((40, 2), bool)
    observed[::4, 1] = False
    leaves = [pcnum.Gaussians([[0]], [[[-1.0], [1.0]]], [[[1.0], [1.0]]]), pcnum.Binomials([1], 1, [[0.5, 0.5]])]
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.5, 0.5]]])])
    pcnum.fit(circuit, x, observed=observed, epochs=1, em=CLASSICAL, **ALL_ROWS)
    gaussians, binomials = circuit.to_arrays()[0]
    np.testing.assert_allclose(gaussians.variances.ravel(), x[:, 0].reshape(2, 20).var(1), rtol=1e-6)
    np.testing.assert_allclose(binomials.p.ravel(), np.where(observed[:, 1], x[:, 1], 0.5).reshape(2, 20).mean(1))


def test_an_unnormalised_classifier_ends_as_the_model_that_was_trained():
    leaves, root = [[[0.6, 0.4], [0.4, 0.6]]] * 2, ([[0, 1]], [[[0.9, 0.1], [0.3, 0.7]]])
    x, y, found = [[0, 0], [1, 1]] * 5, [0, 1] * 4 + [1, 1], []
    for normalised in (True, False):
        circuit = pcnum.Circuit.from_arrays(leaves, [root], normalised=normalised)
        pcnum.fit_classifier(circuit, x, y, p=0, hide=0, epochs=10, **ALL_ROWS)
        found.append(circuit(x))
    torch.testing.assert_close(*found, rtol=1e-5, atol=0)


@pytest.mark.parametrize("noise", [{"p": 0, "leaf_dropout": 0.5}, {"p": 0.5}, {"p": 0.5, "shared": False}])
def test_dropout_among_true_zeros_does_not_stop_a_classifier(noise):
    layers = [([[0]], [[[0.5, 0.5], [0.4, 0.6]]]), ([[2, 1]], [[[0.9, 0.1], [0.3, 0.7]]])]
    circuit, x = pcnum.Circuit.from_arrays([np.eye(2)] * 2, layers), [[0, 0], [1, 1]]
    pcnum.fit_classifier(circuit, x, [0, 1], hide=0, **noise, **ALL_ROWS)
    assert (pcnum.posterior(circuit, x).mean.diagonal() > 0.9).all()


def test_many_rows_do_not_overflow_the_counts_of_float16():
    circuit = pcnum.Circuit.from_arrays([np.eye(2)], [([[0]], [[[0.99, 0.01]]])]).float()
    em = pcnum.EM(first_step=1, pseudo_count=2)
    pcnum.fit(circuit, [[1]] * 998, dtype=torch.float16, batch_size=998, em=em, epochs=1, **ALL_ROWS)
    assert circuit([[0]]).exp().item() == pytest.approx(0.001, rel=1e-2)


def test_em_without_a_pseudo_count_remembers_a_rare_category():
    circuit, x = pcnum.Circuit.from_arrays([[[0.5, 0.5]]], [([[0]], [[[1.0]]])]), [[1]] + [[0]] * 99
    em = pcnum.EM(first_step=1 - 1e-12, last_step=1 - 1e-12, pseudo_count=0)
    history = pcnum.fit(circuit, x, batch_size=1, epochs=2, em=em, **ALL_ROWS)
    assert np.isfinite(history["train_bpd"]).all() and circuit([[1]]).isfinite()


def test_a_rate_that_throws_a_weight_out_of_range_is_named():
    circuit = pcnum.Circuit.from_arrays([[[0.5, 0.5]]] * 3, [([[0, 1, 2]], [[[1.0]]])]).float()
    with pytest.raises(pcnum.NonFiniteLoss, match="lower the learning rate"):
        pcnum.fit(circuit, [[0, 0, 0]] * 3 + [[0, 1, 0]], lr=100, epochs=20, path="plain", **ALL_ROWS)
