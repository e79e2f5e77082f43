"""The most probable completion, against enumeration."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import each
from graphs import build, log_values, random_graph, states

import pcnum

SIZES = (2, 3, 2, 4)


@each("seed", range(4))
@each("scheme", (None, *pcnum.SCHEMES))
def test_it_is_the_mode_of_a_deterministic_circuit(seed, scheme):
    root, x = random_graph(seed, SIZES, deterministic=True), states(SIZES)
    truth = log_values(root, x)
    rows = x[np.isfinite(truth)]
    observed = np.random.default_rng(seed).random(rows.shape) < 0.4
    agree = ((x == rows[:, None]) | ~observed[:, None]).all(2)
    found = pcnum.most_probable(build(root, SIZES), rows, observed, scheme=scheme)
    assert found.dtype == torch.int64 and (found.numpy() == rows)[observed].all()
    np.testing.assert_allclose(log_values(root, found), np.where(agree, truth, -np.inf).max(1), rtol=1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@each("scheme", (None, pcnum.NoFlo(), pcnum.PowerOfTwo(), pcnum.LogSumExp()))
def test_in_any_other_it_is_the_mode_over_the_hidden_states_too(scheme, device):
    rng = np.random.default_rng(0)
    leaves, lower, top = (rng.dirichlet([0.5] * 3, shape) for shape in ((4, 3), (2, 3), (1, 2)))
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1], [2, 3]], lower), ([[4, 5]], top)])
    x = states((3,) * 4)
    for head, value in itertools.product(range(2), range(3)):
        pairs = [leaves[n][:, x[:, n]] * leaves[n + 1][:, x[:, n + 1]] for n in (0, 2)]
        joint = np.einsum("r,ra,rb,ax,bx->rabx", top[0, head], *lower, *pairs).max((0, 1, 2)) * (x[:, 1] == value)
        options = {"scheme": scheme, "head": head, "device": device}
        found = pcnum.most_probable(circuit, [[0, value, 0, 0]], [False, True, False, False], **options)
        assert found.tolist() == [x[joint.argmax()].tolist()]


def test_a_far_input_does_not_drown_a_small_difference():
    leaves = pcnum.Gaussians([[0], [1]], [[[0.0], [0.0]], [[-1.0], [2.0]]], [[[1.0], [1.0]], [[1.0], [0.99]]])
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.5, 0.5]]])])
    assert pcnum.most_probable(circuit, [[1e12, 0]], [True, False]).tolist() == [[1e12, 2.0]]


def test_rounding_can_change_the_answer():
    graph = pcnum.Graph()
    circuit = graph.circuit(graph.sum([graph.indicator(0, 0), graph.indicator(0, 1)], [0.5, 0.5001]))
    found = [pcnum.most_probable(circuit, [[0]], [False], dtype=dtype).item() for dtype in pcnum.DTYPES]
    assert found == [1, 1, 0, 0]


def test_only_values_that_are_truly_impossible_are_refused():
    circuit = pcnum.Circuit.from_arrays([[[1, 1e-60, 0]], [[0.2, 0.8, 0]]], [([[0, 1]], [[[1.0]]])])
    options = {"observed": [True, False], "scheme": pcnum.Linear(), "dtype": torch.float32}
    assert pcnum.most_probable(circuit, [[1, 0]], **options).tolist() == [[1, 1]]
    with pytest.raises(ValueError, match=r"x\[1\] have probability 0"):
        pcnum.most_probable(circuit, [[1, 0], [2, 0]], **options)


def test_a_tables_missing_cells_are_filled_in_and_images_keep_their_shape():
    pets = pd.DataFrame({"pet": ["dog", "cat"] * 30, "sound": ["woof", "meow"] * 30})
    circuit = pcnum.circuit_for(pets, 4, "chow-liu")
    pcnum.fit(circuit, pets, validation=0, progress=False)
    with pytest.warns(pcnum.DataWarning):
        found = pcnum.most_probable(circuit, pd.DataFrame({"pet": ["dog", None], "sound": [None, "meow"]}))
    assert circuit.columns.decode(found).values.tolist() == [["dog", "woof"], ["cat", "meow"]]
    images = pcnum.Circuit.random(pcnum.image_tree(2, 3), 2, 2)
    assert pcnum.most_probable(images, np.zeros((0, 2, 3), int)).shape == (0, 2, 3)
