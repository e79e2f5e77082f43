"""The start from the data, and EM's sharing between the places of an image."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import all_states, each_path, random_circuit
from test_em import CLASSICAL, assert_normalised, enumerated_counts, fit, tables

import pcnum
from pcnum.training import loop
from pcnum.training.sharing import alike_regions
from pcnum.training.start import start_from_data

X = np.random.default_rng(0).binomial(3, np.random.default_rng(1).random((60, 1)), (60, 4))
STILL = pcnum.EM(first_step=1e-9, last_step=1e-9, pseudo_count=0)  # leaves the start all but unchanged
EVERYTHING = {"em": pcnum.EM(), "smoothing": pcnum.Smoothing(taper=1), "sharing": pcnum.Sharing(), "start": "data"}


def image(seed=0):
    return pcnum.Circuit.random(pcnum.image_tree(2, 2), 2, 4, seed)


def assert_same(circuit, other):
    torch.testing.assert_close(circuit.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_regions_are_alike_if_they_are_the_same_piece_of_tree_in_another_place():
    circuit = pcnum.Circuit.random(pcnum.image_tree(5, 4), 1, 2)
    scopes, sets = circuit.scopes(), alike_regions(circuit)
    shapes = [{tuple(np.subtract(scopes[region], scopes[region][0])) for region in regions} for regions, _ in sets]
    assert shapes[:4] == [{(0, 4)}, {(0, 4, 8)}, {(0, 1, 4, 5)}, {(0, 1, 4, 5, 8, 9)}]
    assert [len(regions) for regions, _ in sets] == [4, 4, 2, 2, 2, 1]
    table = pcnum.Circuit.random(pcnum.table_tree(8), 1, 2)
    assert [len(regions) for regions, _ in alike_regions(table)] == [1] * 7


@each_path
@pytest.mark.parametrize("step", [1, 0.5])
def test_sharing_adds_the_mean_of_the_same_place_under_alike_regions(step, path):
    circuit, frequencies = image(), (np.bincount(X.ravel()) + 1) / (X.size + 4)
    leaves, middle, root = (
        step * new + (1 - step) * old * new.sum(-1, keepdims=True)
        for new, old in zip(enumerated_counts(circuit, X), tables(circuit), strict=True)
    )
    for row in (leaves[:2], leaves[2:]):  # the upper pixels of the two columns, and the lower ones
        pooled = row.sum(0) + 2 * frequencies
        row += 7 * pooled / pooled.sum(-1, keepdims=True)
    em = pcnum.EM(first_step=step, last_step=step, pseudo_count=2)
    fit(circuit, X, em=em, sharing=pcnum.Sharing(leaves=7), path=path)
    assert_normalised(circuit, [leaves, middle + 1, root + 1], 100 * 2.0**-24)


def test_sums_share_too_and_the_shared_count_grows_for_a_small_batch():
    x = np.tile([[0, 1, 1, 1, 0, 0, 1, 0]], (6, 1))  # all batches have the same counts
    circuit = pcnum.Circuit.random(pcnum.image_tree(1, 8), 2, 2, init="normal")
    circuit.leaves.requires_grad_(False)
    once, twice = copy.deepcopy(circuit), circuit
    for _ in range(2):  # batches of half the inputs, at half the count, are steps on them all
        fit(twice, x, em=CLASSICAL, sharing=pcnum.Sharing(sums=4))
    fit(once, x, em=CLASSICAL, sharing=pcnum.Sharing(sums=2), batch_size=3)
    assert_normalised(once, tables(twice), 100 * 2.0**-24)
    assert np.abs(tables(once)[1][:2] - tables(once)[1][2:]).max() > 0.01
    fit(once, x, em=CLASSICAL, sharing=pcnum.Sharing(sums=1e12))
    np.testing.assert_allclose(tables(once)[1][:2], tables(once)[1][2:], atol=1e-6)


def test_the_start_alone_finds_the_patterns_of_the_inputs_however_rare():
    patterns = np.random.default_rng(0).integers(5, size=(4, 8))
    circuit = pcnum.Circuit.random(pcnum.table_tree(8), 4, 5)
    fit(circuit, patterns.repeat([97, 1, 1, 1], axis=0), em=STILL, start="data")
    p = pcnum.log_likelihood(circuit, patterns).exp()
    assert (p > 0.1).all() and p.sum() < 1


def test_alike_regions_start_equal_and_learn_their_pooled_examples():
    rng = np.random.default_rng(0)
    upper = rng.integers(4, size=(1000, 1, 64))
    x = np.concatenate([upper, upper // 2 * 2 + rng.integers(2, size=upper.shape)], 1)  # in the same half of 0 to 3
    circuit = pcnum.Circuit.random(pcnum.image_tree(2, 64), 8, 4)
    start_from_data(circuit, torch.tensor(x).flatten(1), None, 0)
    leaves = tables(circuit)[0].reshape(2, 64, 8, 2, 2)
    assert (leaves == leaves[:, :1]).all()
    halves = leaves[:, 0].sum(-1)
    assert (halves.max(-1) > 0.9).all() and (halves[0].argmax(-1) == halves[1].argmax(-1)).all()


@pytest.mark.parametrize("seed", range(6))
def test_the_start_serves_any_tree_and_keeps_zeros_and_frozen_tables(seed):
    circuit = random_circuit(seed, variables=5, components=3, categories=3, zeros=0.3, ragged=True)
    x, before = pcnum.sample(circuit, 30, seed=seed), tables(circuit)
    observed = np.random.default_rng(seed).random(x.shape) < [0, 0.5, 0.9, 1, 1]
    frozen = seed % len(before)
    circuit.tables[frozen].requires_grad_(False)
    fit(circuit, x, lr=1e-12, observed=observed, start="data")
    after = tables(circuit)
    assert all(np.array_equal(old == 0, new == 0) for old, new in zip(before, after, strict=True))
    assert np.array_equal(before[frozen], after[frozen])
    assert max(np.abs(old - new).max() for old, new in zip(before, after, strict=True)) > 0.01
    assert abs(pcnum.log_likelihood(circuit, all_states(circuit), dtype=torch.float64).exp().sum().item() - 1) < 1e-13


def test_the_start_sees_neither_the_old_weights_nor_the_held_out_or_marginalised_values():
    held_out = np.random.default_rng([0, 0]).permutation(len(X))[:15]
    observed, other = np.random.default_rng(2).random(X.shape) < 0.8, X.copy()
    other[held_out] = 3 - other[held_out]
    other[~observed] = 0
    fit(first := image(0), X, validation=0.25, observed=observed, **EVERYTHING)
    fit(second := image(1), other, validation=0.25, observed=observed, **EVERYTHING)
    assert_same(first, second)


def test_the_start_takes_a_table_with_gaps_and_gives_spare_categories_nothing():
    pets = pd.DataFrame({"pet": ["dog", "cat", "eel", None] * 5, "tame": ["yes", "no", None, "no"] * 5})
    circuit = pcnum.Circuit.random(pcnum.table_tree(2), 3, 3)
    fit(circuit, pets, em=pcnum.EM(), start="data", epochs=5)
    assert (tables(circuit)[0][1, :, 2] == 0).all()
    tame, wild = pcnum.log_likelihood(circuit, pd.DataFrame({"pet": ["dog", "dog"], "tame": ["yes", "no"]}))
    assert tame > wild + 1


def test_a_run_with_everything_resumes_to_the_same_weights_and_only_as_itself(tmp_path, monkeypatch):
    options = EVERYTHING | {"batch_size": 16, "epochs": 3}
    fit(whole := image(), X, **options)
    save = loop.Run._save

    def save_then_stop(run, file):
        save(run, file)
        if len(run.history) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.Run, "_save", save_then_stop)
    options["checkpoint"] = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        fit(image(), X, **options)
    for change in ({"sharing": None}, {"sharing": pcnum.Sharing(sums=1)}, {"start": "given"}):
        with pytest.raises(ValueError, match="from another run: its optimiser"):
            fit(image(), X, **options | change)
    fit(resumed := image(), X, **options)
    assert_same(resumed, whole)


def test_a_refused_call_undoes_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        fit(circuit := image(), X, start="data", checkpoint=tmp_path / "file" / "run")
    assert_same(circuit, image())


def gaussians():
    return pcnum.rat_spn(4, 1, depth=2, repetitions=2, sums=2, leaves=3)


def outer():
    return pcnum.Circuit.from_arrays(np.full((4, 1, 4), 0.25), [([[0, 1, 2, 3]], [[[1.0]]], "outer")])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pcnum.Sharing(sums=0), "sums"),
        (lambda: pcnum.Sharing(leaves=math.inf), "leaves"),
        (lambda: fit(image(), X, em=pcnum.EM(), sharing=4), r"pcnum.Sharing\(\)"),
        (lambda: fit(image(), X, sharing=pcnum.Sharing()), r"em=pcnum.EM\(\)"),
        (lambda: fit(outer(), X, **EVERYTHING), "no image_shape"),
        (lambda: fit(image(), X, start="images"), "start must be one of given, data"),
        (lambda: fit(gaussians(), X, start="data"), "categorical leaves"),
        (lambda: fit(outer(), X, start="data"), "kinds are categorical, outer"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.cuda
def test_the_start_and_sharing_on_the_gpu():
    fit(here := image(), X, **EVERYTHING)
    fit(there := image(), X, device="cuda", **EVERYTHING)
    assert_normalised(there, tables(here), 100 * 2.0**-24)
