"""Training on graphs and on any kind of leaf, learned trees, and tables with real columns."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import each, random_rat
from graphs import build, log_values, published, random_graph, states
from scipy.special import logsumexp
from scipy.stats import binom, norm
from typer.testing import CliRunner

import pcnum
from pcnum.circuit.structures import mutual_information
from pcnum.cli import app

SIZES = (2, 3, 2, 4)
CLASSICAL = {"em": pcnum.EM(first_step=1, last_step=1, pseudo_count=0), "batch_size": 10**6}
QUIET = {"validation": 0, "progress": False}


@each("seed", range(4))
@pytest.mark.parametrize("options", [CLASSICAL, {"scheme": pcnum.ExtendedRange()}, {}], ids=["em", "extended", "adam"])
def test_a_graph_starts_from_its_own_distribution_and_ends_normalised(seed, options):
    root = random_graph(seed, SIZES, smooth=False)
    circuit = build(root, SIZES)
    x = pcnum.sample(circuit, 50)
    start = log_values(root, x).mean() - logsumexp(log_values(root, states(SIZES)))
    with pytest.warns(UserWarning, match="Training first divides"):
        history = pcnum.fit(circuit, x, epochs=4, **options, **QUIET)
    assert history["train_bpd"][0] == pytest.approx(pcnum.bits_per_dimension(start, 4), rel=1e-9)
    assert circuit(x).mean() > start and circuit(states(SIZES)).logsumexp(0).abs() < 1e-12
    assert "em" not in options or history["train_bpd"].is_monotonic_decreasing


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_one_step_of_em_on_mixed_leaves_is_the_textbooks(device):
    rng, prior, p, means = np.random.default_rng(0), np.array([0.3, 0.7]), np.array([0.2, 0.6]), np.array([-1.0, 1.0])
    masses = np.array([[0.5, 0.5], [0.1, 0.9]])
    x = np.stack([rng.integers(6, size=60), rng.normal(size=60), rng.uniform(0, 3, 60)], 1)
    leaves = [
        pcnum.Binomials([0], 5, [p]),
        pcnum.Gaussians([[1]], means[None, :, None], np.ones((1, 2, 1))),
        pcnum.Histograms([2], [[0, 1, 3]], [masses]),
    ]
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1, 2]], [[prior]])])
    pcnum.fit(circuit, x, epochs=1, device=device, **CLASSICAL, **QUIET)
    joint = prior * binom.pmf(x[:, :1], 5, p) * norm.pdf(x[:, 1:2], means) * masses.T[(x[:, 2] >= 1).astype(int)]
    shares = joint / joint.sum(1, keepdims=True)
    mean = x.T @ shares / shares.sum(0)
    (counts, normals, bins), _ = circuit.to_arrays()
    np.testing.assert_allclose(counts.p[0], mean[0] / 5)
    np.testing.assert_allclose(normals.means.ravel(), mean[1])
    np.testing.assert_allclose(normals.variances.ravel(), ((x[:, 1:2] - mean[1]) ** 2 * shares).sum(0) / shares.sum(0))
    np.testing.assert_allclose(bins.probabilities[0, :, 0], shares[x[:, 2] < 1].sum(0) / shares.sum(0))


def test_em_never_loses_under_outer_products_with_missing_values():
    circuit = random_rat(0, variables=8, depth=2, repetitions=2, leaves=2, heads=1)
    rng, resumed = np.random.default_rng(0), copy.deepcopy(circuit)
    x, observed = rng.normal(size=(200, 8)), rng.random((200, 8)) < 0.8
    history = pcnum.fit(circuit, x, observed=observed, epochs=6, **CLASSICAL, **QUIET)
    assert history["train_bpd"].is_monotonic_decreasing
    batches = pcnum.fit(resumed, x, observed=observed, epochs=6, em=pcnum.EM(), batch_size=50, **QUIET)
    assert batches["train_bpd"].iloc[-1] < history["train_bpd"][1]


def test_a_refused_fit_leaves_a_graph_as_it_was():
    circuit = build(random_graph(0, SIZES), SIZES)
    x, before = pcnum.sample(circuit, 5), circuit(states(SIZES))
    circuit.layers[-1].requires_grad_(False)
    with pytest.raises(ValueError, match="is frozen, but its weights must be normalised"):
        pcnum.fit(circuit, x, **QUIET)
    assert torch.equal(circuit(states(SIZES)), before)


def shuffled_chain(rows=2000, variables=9):
    """A Markov chain, and the column of each of its steps."""
    rng = np.random.default_rng(0)
    flips = rng.random((rows, variables)) < [0.5, *[0.1] * (variables - 1)]
    order = rng.permutation(variables)
    return (flips.cumsum(1) % 2)[:, np.argsort(order)], order


def test_mutual_information_has_its_closed_form_on_the_rows_that_have_both():
    levels = np.array([[0, 0, 0], [1, 1, 0], [0, 0, 1], [1, 1, 1], [1, -1, -1]], np.int8)
    np.testing.assert_allclose(mutual_information(levels)[1], [np.log(2), np.log(2), 0], atol=1e-15)


def test_the_tree_of_a_chain_is_that_chain_rooted_at_its_middle():
    x, order = shuffled_chain()
    circuit = pcnum.circuit_for(x, 4, "chow-liu")
    ends = [sorted(order[:n]) for n in range(1, 5)] + [sorted(order[-n:]) for n in range(1, 5)]
    assert sorted(circuit.scopes()[9:-1]) == sorted(ends)
    history = pcnum.fit(circuit, x, epochs=8, progress=False)
    entropy = (1 - 8 * (0.1 * np.log2(0.1) + 0.9 * np.log2(0.9))) / 9
    assert history["path"][0] == "fast" and history["train_bpd"].min() == pytest.approx(entropy, abs=0.02)


@pytest.mark.parametrize("shape", [(30, 1), (1, 2), (30, 3, 4), (30, 200)], ids=str)
def test_any_table_gets_a_tree_without_a_very_wide_product(shape):
    circuit = pcnum.circuit_for(np.zeros(shape, int), 2, "chow-liu")
    assert max(layer.child_regions.shape[1] for layer in circuit.layers) <= 32
    assert circuit.image_shape == (shape[1:] if len(shape) == 3 else None)
    assert circuit(np.zeros(shape, int), observed=np.zeros(shape, bool)).abs().max() < 1e-4


def people(rows=600):
    rng = np.random.default_rng(0)
    rich = rng.random(rows) < 0.5
    pay = np.where(rich, 9e6, 2e6) + 3e5 * rng.standard_normal(rows)
    return pd.DataFrame(
        {"pay": pay, "home": np.where(rich, "villa", "flat"), "fee": 0.5, "age": rng.integers(18, 60, rows)}
    )


@pytest.mark.parametrize("options", [{}, {"em": pcnum.EM(), "batch_size": 200}], ids=["adam", "em"])
def test_real_columns_train_in_their_own_units_above_a_floor(options, tmp_path):
    frame = people()
    circuit = pcnum.circuit_for(pcnum.read_data(frame, real=["AGE"]), 4, "chow-liu")
    assert circuit.leaves.sizes.tolist() == [0, 2, 0, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pcnum.fit(circuit, frame, epochs=20, progress=False, **options)
    circuit.save(tmp_path / "c")
    circuit = pcnum.Circuit.load(tmp_path / "c")
    best = norm.logpdf(frame["pay"], np.where(frame["home"] == "villa", 9e6, 2e6), 3e5).mean() + np.log(0.5)
    assert circuit(frame, observed=[True, True, False, False]).mean().item() == pytest.approx(best, abs=0.1)
    assert circuit(frame, observed=[False, False, True, False]).max() <= norm.logpdf(0, scale=1e-3**0.5) + 1e-4
    drawn = circuit.columns.decode(pcnum.sample(circuit, 500))
    assert drawn.groupby("home", observed=True)["pay"].median().round(-6).tolist() == [2e6, 9e6]
    errors = pcnum.probe(circuit, frame[:2], [pcnum.NoFlo()], [torch.float64])
    assert errors["max_error"].max() < 1e-12 and errors["gradient_error"].max() < 1e-10


def test_the_gradient_of_standardised_leaves_is_autograds():
    circuit, x = pcnum.circuit_for(people(), 3).double(), people()[:3]
    quick, traced = (
        torch.autograd.grad(circuit(x).sum(), circuit.leaves.logits, create_graph=graph)[0] for graph in (False, True)
    )
    torch.testing.assert_close(quick, traced.detach())


def test_real_numbers_as_users_save_them(tmp_path):
    frame = people(30)[["pay", "home"]]
    frame.to_csv(tmp_path / "commas.csv", sep=";", decimal=",", index=False)
    assert torch.equal(pcnum.read_data(tmp_path / "commas.csv").x, pcnum.read_data(frame).x)
    assert pcnum.circuit_for(np.array([[0.5, 1.0], [1.5, 0.0]]), 2).leaves.sizes.tolist() == [0, 2]
    assert pcnum.circuit_for(np.array([[0.5, 1.25], [1.5, -3.0]]), 2).leaves.sizes.tolist() == [0, 0]
    for cells, message in {
        ("1,000", "2,500"): "'1,000' has a mark that may be decimal or for thousands",
        ("1.5", "2.5", "lots"): "row 2.*'lots'",
    }.items():
        with pytest.raises(ValueError, match=message):
            pcnum.read_data(pd.DataFrame({"pay": cells}))
    with pytest.raises(ValueError, match="no column 'wage'"):
        pcnum.read_data(frame, real="wage")


def test_a_fit_that_is_no_better_than_independent_columns_says_so():
    x, _ = shuffled_chain()
    with pytest.warns(
        UserWarning, match="no better than independent columns.*try more epochs, or EM, or tree='chow-liu'$"
    ):
        pcnum.fit(pcnum.circuit_for(x, 1), x, epochs=3, progress=False)
    with pytest.warns(UserWarning, match="try more epochs, or more components$"):
        pcnum.fit(pcnum.circuit_for(x, 1, "chow-liu"), x, epochs=1, em=pcnum.EM(), batch_size=1000, progress=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pcnum.fit(pcnum.circuit_for(x, 4, "chow-liu"), x, epochs=3, progress=False)


def test_the_command_learns_a_tree_unless_it_resumes_a_balanced_one(tmp_path):
    x, _ = shuffled_chain(200)
    np.save(tmp_path / "x.npy", x)

    def train(*options):
        command = ["train", tmp_path / "x.npy", "--out", tmp_path / "c", "--components", 2, "--overwrite", *options]
        done = CliRunner().invoke(app, [*map(str, command), "--quiet"])
        assert done.exit_code == 0, done.exception
        return pcnum.Circuit.load(tmp_path / "c").scopes()

    for name, first in {"chow-liu": [], "balanced": ["--tree", "balanced"]}.items():
        scopes = pcnum.circuit_for(x, 2, name).scopes()
        assert train("--epochs", 1, "--checkpoint", tmp_path / name, *first) == scopes
        assert train("--epochs", 2, "--checkpoint", tmp_path / name) == scopes


def test_adult_trains_as_it_is():
    with pytest.warns(pcnum.DataWarning):
        data = pcnum.read_data(published("data/adult/adult.data.gz"))
    circuit = pcnum.circuit_for(data, 8, "chow-liu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        history = pcnum.fit(circuit, data, epochs=2, batch_size=500, progress=False)
    assert (
        np.flatnonzero(circuit.leaves.sizes == 0).tolist() == [2] and history["validation_bpd"].is_monotonic_decreasing
    )
