"""Mini-batch EM and smoothing, against counts from enumeration and EM's own guarantees."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from circuits import all_states, each_path, each_scheme, latent_joint, marginals, random_circuit

import pcnum
from pcnum.training import loop
from pcnum.training.sharing import Spreader

X = np.random.default_rng(0).binomial(7, np.random.default_rng(1).random((60, 1)), (60, 4))
CLASSICAL = pcnum.EM(first_step=1, last_step=1, pseudo_count=0)


def fresh():
    return pcnum.Circuit.random(pcnum.table_tree(4), 3, 8)


def fit(circuit, x=X, **options):
    return pcnum.fit(circuit, x, **{"batch_size": len(x), "epochs": 1, "validation": 0, "progress": False} | options)


def tables(circuit):
    leaves, layers = circuit.to_arrays()
    return [leaves, *(weights for _, weights in layers)]


def enumerated_counts(circuit, x, observed=None):
    """p is linear in each weight, so an edge's share of p(x) is what p(x) loses without that edge."""
    leaves, layers = circuit.to_arrays()
    whole, counts = marginals(latent_joint(leaves, layers), x, observed)[:, 0], []
    for table in (leaves, *(weights for _, weights in layers)):
        counts.append(np.zeros_like(table))
        for place, weight in np.ndenumerate(table.copy()):
            table[place] = 0
            share = 1 - marginals(latent_joint(leaves, layers), x, observed)[:, 0] / whole
            table[place] = weight
            seen = observed[:, place[0]] if observed is not None and table is leaves else True
            counts[-1][place] = (share * seen).sum()
    return counts


def assert_normalised(circuit, counts, tolerance):
    for actual, count in zip(tables(circuit), counts, strict=True):
        np.testing.assert_allclose(actual, count / count.sum(-1, keepdims=True), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def counts():
    return enumerated_counts(fresh(), X)


@each_scheme
@each_path
def test_a_classical_step_normalises_the_expected_counts(scheme, path, counts):
    fit(circuit := fresh(), scheme=scheme, path=path, em=CLASSICAL)
    assert_normalised(circuit, counts, 100 * 2.0**-24)


def test_missing_values_give_their_leaves_no_counts():
    observed, circuit = np.random.default_rng(2).random(X.shape) < 0.7, fresh()
    expected = enumerated_counts(circuit, X, observed)
    fit(circuit, em=CLASSICAL, observed=observed)
    assert_normalised(circuit, expected, 100 * 2.0**-24)


def test_a_partial_step_mixes_the_old_weights_in_and_adds_the_pseudo_count(counts):
    circuit, frequencies = fresh(), (np.bincount(X.ravel()) + 1) / (X.size + 8)
    old, shares = tables(circuit), [frequencies, 1 / 3, 1 / 3]
    fit(circuit, em=pcnum.EM(first_step=0.25, last_step=0.25, pseudo_count=2))
    mixed = [
        0.25 * new + 0.75 * weights * new.sum(-1, keepdims=True) + 2 * share
        for new, weights, share in zip(counts, old, shares, strict=True)
    ]
    assert_normalised(circuit, mixed, 100 * 2.0**-24)


def test_smoothing_spreads_only_the_leaves_counts(counts):
    smoothing, frequencies = pcnum.Smoothing(taper=math.inf), (np.bincount(X.ravel()) + 1) / (X.size + 8)
    fit(circuit := fresh(), em=CLASSICAL, smoothing=smoothing)
    spread = counts[0] @ smoothing.matrix(torch.tensor(frequencies)).numpy().T
    assert_normalised(circuit, [spread, *counts[1:]], 100 * 2.0**-24)


@pytest.mark.parametrize("seed", range(4))
def test_classical_em_never_lowers_the_likelihood_and_keeps_zeros(seed):
    circuit = random_circuit(seed, variables=4, components=3, categories=3, zeros=0.2, ragged=True)
    x, zeros = pcnum.sample(circuit, 50, seed=seed), [table == 0 for table in tables(circuit)]
    losses = fit(circuit, x, em=CLASSICAL, epochs=8)["train_bpd"].to_numpy()
    assert (np.diff(losses) < 1e-13).all() and losses[-1] < losses[0]
    assert all((table[was] == 0).all() for table, was in zip(tables(circuit), zeros, strict=True))
    zeros = [table == 0 for table in tables(circuit)]  # now also the categories that never occur
    fit(circuit, x, em=pcnum.EM(), smoothing=pcnum.Smoothing(taper=math.inf), batch_size=10)
    assert all(np.array_equal(table == 0, was) for table, was in zip(tables(circuit), zeros, strict=True))
    total = pcnum.log_likelihood(circuit, all_states(circuit), dtype=torch.float64).exp().sum()
    assert abs(total.item() - 1) < 1e-13


@each_scheme
def test_adam_with_too_narrow_a_smoothing_is_plain_adam(scheme):
    plain, smoothed = fresh().double(), fresh().double()
    fit(plain, scheme=scheme, batch_size=20)
    fit(smoothed, scheme=scheme, batch_size=20, smoothing=pcnum.Smoothing(width=0.1))
    torch.testing.assert_close(smoothed.state_dict(), plain.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("em", [None, pcnum.EM()], ids=["Adam", "EM"])
def test_smoothing_helps_where_few_inputs_have_many_ordered_categories(em):
    x = np.random.default_rng(0).normal(32, 8, (1100, 2)).round().clip(0, 63)
    scores = []
    for smoothing in (None, pcnum.Smoothing(width=3, taper=math.inf)):
        circuit = pcnum.Circuit.random(pcnum.table_tree(2), 8, 64)
        fit(circuit, x[:100], em=em, smoothing=smoothing, batch_size=20, epochs=20)
        scores.append(pcnum.log_likelihood(circuit, x[100:]).mean())
    assert scores[1] > scores[0]


@pytest.mark.parametrize(("width", "taper"), list(itertools.product([0.5, 4, 1000], [0.1, math.inf])))
def test_smoothing_conserves_counts_and_frequencies(width, taper):
    frequencies = torch.rand(100, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** 3
    matrix = pcnum.Smoothing(width=width, taper=taper).matrix(frequencies := frequencies / frequencies.sum())
    torch.testing.assert_close(matrix.sum(0), torch.ones_like(frequencies))
    torch.testing.assert_close(matrix @ frequencies, frequencies)
    assert (matrix >= 0).all() and (matrix[0, 0] == 1) == (taper == 0.1)
    counts = torch.rand(2, 100, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    torch.testing.assert_close(Spreader(matrix.to(counts))(counts), matrix @ counts)


def test_far_from_the_ends_and_with_even_frequencies_the_kernel_is_gaussian():
    column = pcnum.Smoothing(width=3).matrix(torch.full((256,), 1 / 256, dtype=torch.float64))[:, 128]
    gaussian = torch.distributions.Normal(128, 3).log_prob(torch.arange(256.0)).exp()
    torch.testing.assert_close(column.float(), gaussian, rtol=0, atol=1e-4)  # the tails are cut at four widths


@each_path
def test_an_interrupted_em_run_resumes_to_the_same_weights(path, tmp_path, monkeypatch):
    options = {"em": pcnum.EM(), "smoothing": pcnum.Smoothing(taper=1), "batch_size": 16, "epochs": 4, "path": path}
    fit(whole := fresh(), **options)
    save = loop.Run._save

    def save_then_stop(run, file):
        save(run, file)
        if len(run.history) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.Run, "_save", save_then_stop)
    with pytest.raises(KeyboardInterrupt):
        fit(fresh(), checkpoint=tmp_path / "run", **options)
    with pytest.raises(ValueError, match="from another run: its optimiser"):
        fit(fresh(), checkpoint=tmp_path / "run", **options | {"epochs": 5})
    fit(resumed := fresh(), checkpoint=tmp_path / "run", **options)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_em_leaves_frozen_tables_alone():
    circuit = fresh()
    circuit.leaves.requires_grad_(False)
    before = copy.deepcopy(circuit)
    fit(circuit, em=pcnum.EM())
    assert [torch.equal(*pair) for pair in zip(circuit.parameters(), before.parameters(), strict=True)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pcnum.EM(first_step=1.5), "first_step"),
        (lambda: pcnum.EM(last_step=0), "last_step"),
        (lambda: pcnum.EM(pseudo_count=-1), "pseudo_count"),
        (lambda: pcnum.Smoothing(width=math.nan), "width"),
        (lambda: fit(fresh(), em=True), r"pcnum.EM\(\)"),
        (lambda: fit(fresh(), smoothing=2.0), r"pcnum.Smoothing\(\)"),
        (lambda: fit(fresh(), em=pcnum.EM(), lr=0.5), "EM does not use it"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.cuda
def test_a_classical_step_on_the_gpu(counts):
    fit(circuit := fresh(), em=CLASSICAL, device="cuda")
    assert_normalised(circuit, counts, 100 * 2.0**-24)
