"""Making a circuit, and getting its weights back."""

import math

import numpy as np
import pytest
import torch
from circuits import random_arrays, random_circuit
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pcnum


def four_variables():
    """Leaves 0 to 3, regions 4 and 5, and the root 6."""
    return np.full((4, 2, 3), 1 / 3), [
        [np.array([[0, 1], [2, 3]]), np.full((2, 2, 2), 0.5)],
        [np.array([[4, 5]]), np.full((1, 1, 2), 0.5)],
    ]


def tables(leaves, layers):
    return [leaves, *(weights for _, weights in layers)]


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([0, 0.4]), st.sampled_from([0.1, 5, 100, 300]))
def test_weights_come_back_to_a_few_ulps_and_zeros_exactly(seed, variables, zeros, spread):
    arrays = random_arrays(seed, variables=variables, components=3, categories=4, zeros=zeros, spread=spread, heads=2)
    returned = pcnum.Circuit.from_arrays(*arrays).to_arrays()
    for given_table, table in zip(tables(*arrays), tables(*returned), strict=True):
        assert table.dtype == np.float64
        assert np.array_equal(table == 0, given_table == 0)
        # Three roundings in a weight and in its normaliser, a sum of n going in and coming out, and a division.
        assert (np.abs(table - given_table) <= (7 + 2 * table.shape[-1]) * np.spacing(given_table)).all()
    for (given_children, _), (children, _) in zip(arrays[1], returned[1], strict=True):
        assert np.array_equal(children, given_children)


def test_a_circuit_shares_no_memory_with_its_arrays():
    leaves, layers = four_variables()
    circuit = pcnum.Circuit.from_arrays(leaves, layers)
    for changed_leaves, changed_layers in ((leaves, layers), circuit.to_arrays()):
        changed_leaves[:] = changed_layers[0][0][:] = changed_layers[0][1][:] = 0
    np.testing.assert_equal(circuit.to_arrays(), pcnum.Circuit.from_arrays(*four_variables()).to_arrays())


def test_lists_tensors_and_float32_rows_are_accepted():
    leaves, layers = four_variables()
    layers = [(children.tolist(), torch.tensor(weights, requires_grad=True)) for children, weights in layers]
    circuit = pcnum.Circuit.from_arrays(leaves.astype(np.float32), layers, image_shape=(2, 2))
    assert (circuit.variables, circuit.categories, circuit.heads, circuit.image_shape) == (4, 3, 1, (2, 2))
    assert {parameter.dtype for parameter in circuit.parameters()} == {torch.float64}
    assert np.array_equal(circuit.to_arrays()[0], leaves)
    assert circuit.scopes() == [[0], [1], [2], [3], [0, 1], [2, 3], [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1.5, -0.5], "-0.5 in column 1 is negative"),
        ([math.nan, 1], "nan in column 0"),
        ([0, math.inf], "inf in column 1"),
        ([0.5, 0.4], "sum to 0.9"),
        ([0.5, 0.5001], "sum to 1.0001"),
        ([0, 0], "sum to 0"),
    ],
)
def test_a_row_that_is_no_distribution_is_named(row, message):
    leaves, layers = four_variables()
    layers[0][1][1, 0] = row
    with pytest.raises(ValueError, match=rf"region 5 \(layer 1\), row 0.*{message}"):
        pcnum.Circuit.from_arrays(leaves, layers)
    leaves[2, 1] = [*row, 0]
    with pytest.raises(ValueError, match=rf"region 2 \(the leaf of variable 2\), row 1.*{message}"):
        pcnum.Circuit.from_arrays(leaves, layers)


@pytest.mark.parametrize(
    ("children", "message"),
    [
        ([[0, 1], [1, 3]], "region 5 .* child 1, which is already a child of region 4"),
        ([[0, 1], [2, 2]], "region 5 .* child 2, which is already a child of region 5"),
        ([[0, 1], [2, -1]], "region 3 is nobody's child.*lacks variable 3"),
        ([[0, 1], [-1, -1]], "region 5 .* no children"),
        ([[0, 1], [2, 4]], "region 5 .* child 4, but earlier layers hold regions 0 to 3"),
        ([[0, 1], [2, 99]], "region 5 .* child 99"),
        ([[0, -2], [2, 3]], "region 4 .* child -2"),
        ([[0.0, 1.0], [2.0, 3.0]], "region 4: children must be integers"),
        ([0, 1, 2, 3], "region 4: children must be integers"),
        ([[0, 1, 2, 3]], r"region 4: weights must be \[1 regions"),
        ([[0, 1], [2]], "children of layer 1 is not a rectangular"),
    ],
)
def test_bad_wiring_is_named(children, message):
    leaves, layers = four_variables()
    layers[0][0] = children
    with pytest.raises(ValueError, match=message):
        pcnum.Circuit.from_arrays(leaves, layers)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda leaves, layers: (leaves[0], layers), r"leaves must be .*not \[2, 3\]"),
        (lambda leaves, layers: (leaves[:, :0], layers), r"leaves must be .*not \[4, 0, 3\]"),
        (lambda leaves, layers: (leaves + 0j, layers), "leaves must hold real numbers"),
        (lambda leaves, layers: (leaves[:, :1], layers), "region 4 .* takes 2 inputs, but its child 0 has 1"),
        (lambda leaves, layers: (leaves, []), "at least one layer"),
        (lambda leaves, layers: (leaves, None), "layers must be a list of pairs"),
        (lambda leaves, layers: (leaves, layers[:1]), "root alone, not regions 4 to 5"),
        (lambda leaves, layers: (leaves, [layers[0], layers[1][:1]]), "layer 2 must be a pair"),
        (lambda leaves, layers: (leaves, [layers[0], ([[4]], [[[0.5, 0.5]]])]), "region 5 is nobody's child"),
        (lambda leaves, layers: (leaves, [layers[0], ([[4, 5]], [[0.5, 0.5]])]), "region 6: weights must be"),
    ],
)
def test_bad_shapes_are_named(spoil, message):
    with pytest.raises(ValueError, match=message):
        pcnum.Circuit.from_arrays(*spoil(*four_variables()))


@pytest.mark.parametrize("shape", [(2, 3), (4,), 4, (-2, -2), (2.0, 2.0), ("2", "2"), (None, 4)])
def test_an_image_shape_must_fit_the_variables(shape):
    with pytest.raises(ValueError, match="height"):
        pcnum.Circuit.from_arrays(*four_variables(), image_shape=shape)


def test_a_random_circuit_follows_its_seed_alone():
    tree, state = pcnum.image_tree(3, 4), torch.get_rng_state()
    first, again, other = (pcnum.Circuit.random(tree, 5, 7, seed) for seed in (3, 3, 4))
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_equal(first.to_arrays(), again.to_arrays())
    assert [table.shape for table in tables(*first.to_arrays())] == [(12, 5, 7), (4, 5, 5), (2, 5, 5), (1, 1, 5)]
    for ours, theirs in zip(first.parameters(), other.parameters(), strict=True):
        assert ours.dtype == torch.float32
        assert ours.min() >= 0 and ours.max() < 1
        assert not torch.equal(ours, theirs)
    for table in tables(*first.to_arrays()):
        assert np.abs(table.sum(-1) - 1).max() <= 2 * table.shape[-1] * 2.0**-53


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree": [[0, 1]]}, "tree must come from"),
        ({"components": 0}, "components"),
        ({"categories": 2.5}, "categories"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"components": 10**7}, "parameters needs [0-9,.]+ GB"),
        ({"categories": 10**15}, "parameters needs [0-9,.]+ GB"),
    ],
)
def test_random_refuses_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pcnum.Circuit.random(**{"tree": pcnum.table_tree(4)} | options)


@pytest.mark.parametrize("logit", [math.nan, math.inf, -math.inf])
def test_invalid_parameters_are_named_wherever_they_are_used(logit, tmp_path):
    circuit, x = pcnum.Circuit.random(pcnum.table_tree(4), 2, 2), np.zeros((4, 4), int)
    circuit.tables[1].logits.data[1, :, 0] = logit
    for use in (
        circuit.to_arrays,
        lambda: circuit.save(tmp_path / "circuit"),
        lambda: pcnum.log_likelihood(circuit, x, path="plain"),
        lambda: pcnum.log_likelihood(circuit, x),
        lambda: pcnum.reference_log_likelihood(circuit, x),
        lambda: pcnum.sample(circuit, 1),
        lambda: pcnum.fit(circuit, x),
    ):
        with pytest.raises(ValueError, match=r"region 5 \(layer 1\), row 0"):
            use()


def test_the_random_test_circuits_reach_every_kind_of_wiring():
    circuits = [random_circuit(seed, variables=9, components=3, categories=2, ragged=True) for seed in range(20)]
    layers = [(circuit.starts, n, layer) for circuit in circuits for n, layer in enumerate(circuit.layers)]
    assert {arity for *_, layer in layers for arity in (layer.child_regions >= 0).sum(1)} == {1, 2, 3, 4}
    assert any((layer.child_regions[:, 0] == -1).any() for *_, layer in layers)
    assert any(0 <= child < starts[n] for starts, n, layer in layers for child in layer.child_regions.flat)
    assert {layer.logits.shape[2] for *_, layer in layers} == {1, 2, 3}


def test_the_normal_start_is_standard_normal():
    logits = pcnum.Circuit.random(pcnum.image_tree(4, 4), 8, init="normal").leaves.logits.detach()
    assert stats.kstest(logits.flatten(), "norm").pvalue > 0.01
    with pytest.raises(ValueError, match="init must be one of uniform, normal"):
        pcnum.Circuit.random(pcnum.image_tree(4, 4), 8, init="Gaussian")
