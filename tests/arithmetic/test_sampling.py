"""Samples and imputations, against exact probabilities."""

import math

import numpy as np
import pytest
import torch
from circuits import all_states, exact_joint, random_circuit

import pcnum
from pcnum.arithmetic import completion

DRAWS = 20_000


def assert_drawn_from(draws, joint):
    """Each state's count obeys Bernstein's inequality, at a level that a correct sampler fails once in 10**9."""
    p = (joint / joint.sum()).astype(float).ravel()
    counts = np.bincount(np.ravel_multi_index(draws.cpu().numpy().T, joint.shape), minlength=len(p))
    level = math.log(2 * len(p) * 10**9)
    assert not counts[p == 0].any()
    assert (np.abs(counts - len(draws) * p) <= np.sqrt(2 * len(draws) * p * (1 - p) * level) + 2 * level / 3).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("seed", range(6))
def test_samples_follow_each_heads_distribution(seed, device):
    circuit = random_circuit(seed, variables=4, components=3, categories=2, zeros=0.3, heads=2, ragged=seed % 2)
    joint = exact_joint(circuit)
    for head in range(2):
        assert_drawn_from(pcnum.sample(circuit.to(device), DRAWS, seed=seed, head=head), joint[..., head])


@pytest.mark.parametrize("seed", range(6))
def test_imputations_follow_each_rows_own_conditional(seed, monkeypatch):
    monkeypatch.setattr(completion, "_BLOCK_VALUES", 2**16)
    circuit = random_circuit(seed, variables=4, components=3, categories=2, zeros=0.2, spread=2, ragged=seed % 2)
    joint, states = exact_joint(circuit)[..., 0], all_states(circuit)
    x = states[joint.ravel() > 0][[0, -1, 0]]
    observed = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
    with_gaps = np.tile(np.where(observed, x, np.nan), (DRAWS, 1))
    draws = pcnum.impute(circuit, with_gaps, ~np.isnan(with_gaps), seed=seed)
    for row in range(3):
        agrees = ((states == x[row]) | ~observed[row]).all(1).reshape(joint.shape)
        assert_drawn_from(draws[row::3], joint * agrees)


def test_evidence_far_below_float64s_range_still_decides_the_component():
    leaves = [[[1e-200, 1], [1e-300, 1]]] * 3 + [[[0, 1], [1, 0]]]
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1, 2, 3]], [[[1e-100, 1]]])])
    assert pcnum.impute(circuit, np.zeros((50, 4)), np.arange(4) < 3).tolist() == [[0, 0, 0, 1]] * 50


def test_shapes_seeds_and_the_callers_state():
    circuit, state = pcnum.Circuit.random(pcnum.image_tree(3, 5), 2, 7), torch.get_rng_state()
    first, again, other = (pcnum.sample(circuit, 4, seed=seed) for seed in (1, 1, 2))
    assert (first.shape, first.dtype) == ((4, 3, 5), torch.int64)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert pcnum.sample(circuit, 0).shape == (0, 3, 5)
    x = np.full((2, 15), 6, np.uint8)
    assert pcnum.impute(circuit, x, np.ones((3, 5), bool)).tolist() == x.tolist()
    assert (pcnum.impute(circuit, x, np.zeros(15, bool)) != 6).any() and (x == 6).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_blocks_do_not_repeat_their_random_numbers(monkeypatch):
    monkeypatch.setattr(completion, "_BLOCK_VALUES", 1)
    assert len(pcnum.sample(pcnum.Circuit.random(pcnum.table_tree(8), 2), 5).unique(dim=0)) == 5


def test_impossible_evidence_is_named(monkeypatch):
    monkeypatch.setattr(completion, "_BLOCK_VALUES", 8)
    circuit = pcnum.Circuit.from_arrays([[[0, 1]], [[0.5, 0.5]]], [([[0, 1]], [[[1]]])])
    with pytest.raises(ValueError, match=r"x\[3\] have probability 0"):
        pcnum.impute(circuit, [[1, 0]] * 3 + [[0, 0]], [True, False])


@pytest.mark.parametrize("options", [{"count": -1}, {"count": 2.0}, {"seed": -1}, {"head": 1}, {"head": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        pcnum.sample(pcnum.Circuit.random(pcnum.table_tree(2), 2, 2), **{"count": 1} | options)
