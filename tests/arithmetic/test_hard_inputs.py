"""Inputs on which circuit libraries are known to go wrong. Precision settings are in test_precision.py."""

import math
import re

import numpy as np
import pytest
import torch
from circuits import SCHEMES, assert_within, each, each_dtype, each_path, each_scheme, tolerance

import pcnum

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def value_and_gradients(circuit, x, scheme, dtype, path):
    log_p = pcnum.log_likelihood(circuit, x, scheme, dtype, path=path)
    return log_p.detach(), torch.autograd.grad(log_p.sum(), list(circuit.parameters()))


@pytest.fixture(scope="module")
def uniform():
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 2)
    for logits in circuit.parameters():
        logits.data.zero_()
    return circuit, np.random.default_rng(0).integers(256, size=(1, 28, 28), dtype=np.uint8)


@each_path
@each_dtype
@each("scheme", [scheme for scheme in SCHEMES if scheme != pcnum.Linear()])
def test_784_uniform_leaves_cost_eight_bits_each_and_have_gradients(uniform, scheme, dtype, path):
    circuit, x = uniform
    log_p, (leaves, *_) = value_and_gradients(circuit, x, scheme, dtype, path)
    # Each layer's logarithms add up to log p. A leaf rounds them up to twice; a layer has two additions and a shift.
    u = 2.0**-53 if isinstance(scheme, pcnum.PowerOfTwo) else torch.finfo(dtype).eps / 2
    allowed = 8 * u * (2 + 4 * len(circuit.layers))
    assert abs(pcnum.bits_per_dimension(log_p, 784) - 8) <= allowed
    if dtype.itemsize > 2:
        assert round(log_p.item(), 2) == -4347.42
    seen = torch.nn.functional.one_hot(torch.tensor(x).long().ravel(), 256).bool()
    assert (leaves[seen] > 0).all() and (leaves[~seen] < 0).all()
    if dtype.itemsize > 2:  # the two components share a flow of 1, which each layer rounds at most eight times
        expected = (seen.double() - 1 / 256)[..., None].expand(-1, -1, 2).numpy() / 2
        assert_within(leaves, expected, 8 * len(circuit.tables) * 2.0**-24)


@each_dtype
def test_linear_underflows_to_minus_infinity_and_not_to_a_floor(uniform, dtype):
    assert pcnum.log_likelihood(*uniform, pcnum.Linear(), dtype).item() == -math.inf


HALVES, ONLY_1 = [0.5, 0.5], [0, 1]
IMPOSSIBLE = {
    "a leaf": ([[ONLY_1]], [([[0]], [[[1]]])]),
    "every component of a leaf, two layers down": (
        [[ONLY_1, ONLY_1], [HALVES, HALVES], [HALVES, HALVES]],
        [([[0, 1]], [[HALVES, HALVES]]), ([[2, 3]], [[HALVES]])],
    ),
    "children with no component in common": ([[ONLY_1, HALVES], [HALVES, ONLY_1]], [([[0, 1]], [[HALVES]])]),
    "a zero weight on the only possible component": ([[HALVES, ONLY_1]], [([[0]], [[ONLY_1]])]),
}


@each_path
@each_dtype
@each_scheme
def test_probability_0_is_minus_infinity(scheme, dtype, path):
    for name, arrays in IMPOSSIBLE.items():
        circuit = pcnum.Circuit.from_arrays(*arrays)
        log_p, gradients = value_and_gradients(circuit, np.zeros((1, circuit.variables)), scheme, dtype, path)
        assert log_p.item() == -math.inf, name
        assert not any(gradient.any() for gradient in gradients), name


@each_path
@each_dtype
@each_scheme
def test_one_impossible_component_leaves_finite_values_and_gradients(scheme, dtype, path):
    # The middle layer passes each component on, so the zero is a sum's output too. p = 1/2 * (1/2 * 1/2) * 1/2.
    leaves = [[ONLY_1, HALVES], [HALVES, HALVES], [HALVES, HALVES]]
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [np.eye(2)]), ([[2, 3]], [[HALVES]])])
    log_p, gradients = value_and_gradients(circuit, [[0, 0, 0]], scheme, dtype, path)
    allowed = tolerance(circuit, scheme, dtype, math.log(1 / 16))
    assert_within(log_p, np.log([1 / 16]), allowed)
    expected = [[[[0, 0.5], [0, -0.5]]] * 3, [[[0, 0], [0, 0]]], [[[-0.5], [0.5]]]]
    for gradient, truth in zip(gradients, expected, strict=True):
        assert_within(gradient, np.array(truth), allowed)  # every flow is 0 or the ratio of a value to itself


def far_apart():
    """Both terms of the root are e^-120 / 4: one by its weight, the other by its leaves."""
    small = math.exp(-60) / 2
    return pcnum.Circuit.from_arrays([[HALVES, [small, 1 - small]]] * 2, [([[0, 1]], [[[math.exp(-120), 1]]])])


@each_path
@each_dtype
@each_scheme
def test_terms_beyond_the_dtypes_range_are_right_or_minus_infinity(scheme, dtype, path):
    circuit, expected = far_apart(), np.array([-120 - math.log(2)])
    log_p, gradients = value_and_gradients(circuit, [[0, 0]], scheme, dtype, path)
    if scheme in (pcnum.EdgeLogSumExp(), pcnum.ExtendedRange()) or dtype == torch.float64:
        assert_within(log_p, expected, tolerance(circuit, scheme, dtype, expected))
        assert gradients[1][0, 0, 0] > 0
    else:
        assert log_p.item() == -math.inf
    assert all(gradient.isfinite().all() for gradient in gradients)


@each_path
@each_dtype
@each_scheme
def test_a_subnormal_leaf_is_not_flushed(scheme, dtype, path):
    p = torch.finfo(dtype).tiny / 4
    circuit, expected = pcnum.Circuit.from_arrays([[[p, 1 - p]]], [([[0]], [[[1]]])]), np.log([p])
    log_p = pcnum.log_likelihood(circuit, [[0]], scheme, dtype, path=path)
    assert_within(log_p, expected, tolerance(circuit, scheme, dtype, expected))


ENTRIES = {
    "log_likelihood": pcnum.log_likelihood,
    "plain": lambda circuit, x: pcnum.log_likelihood(circuit, x, path="plain"),
    "conditional": lambda circuit, x: pcnum.conditional_log_likelihood(circuit, x, given=np.arange(6) < 1),
    "layer_values": pcnum.layer_values,
    "reference": pcnum.reference_log_likelihood,
    "reference_layers": pcnum.reference_layers,
    "certified": pcnum.certified_log_likelihood,
    "impute": lambda circuit, x: pcnum.impute(circuit, x, np.arange(6) > 0),
    "fit": pcnum.fit,
}
each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)


@pytest.fixture
def circuit():
    return pcnum.Circuit.random(pcnum.image_tree(2, 3), 2)


@each_entry
def test_a_value_that_is_no_category_is_named_with_its_place(circuit, entry):
    cases = [(-1, "i1"), (-1, "i8"), (256, "i2"), (2**32, "i8"), (2**64 - 1, "u8"), (256.0, "f2"), (-1.0, "f8")]
    cases += [(0.9, "f4"), (254.5, "f8"), (math.nan, "f4"), (math.inf, "f8"), (-math.inf, "f2")]
    for value, kind in cases:
        x = np.zeros((4, 2, 3), kind)
        x[3, 1, 2] = value
        for form in (x, torch.from_numpy(x)):
            with pytest.raises(ValueError, match=re.escape(f"x[3, 1, 2] is {value}, ") + ".*from 0 to 255"):
                entry(circuit, form)


def test_the_place_is_right_far_into_a_long_input(circuit):
    x = np.zeros((400_000, 6), np.int16)
    x[399_999, 4] = 256
    with pytest.raises(ValueError, match=re.escape("x[399999, 4] is 256")):
        pcnum.log_likelihood(circuit, x)


def test_uint8_values_beyond_a_smaller_number_of_categories_are_refused():
    with pytest.raises(ValueError, match=r"x\[0, 1\] is 2, .*from 0 to 1"):
        pcnum.log_likelihood(pcnum.Circuit.random(pcnum.table_tree(2), 2, 2), np.array([[1, 2]], np.uint8))


@each_entry
def test_scaled_images_and_missing_values_get_a_hint(circuit, entry):
    with pytest.raises(ValueError, match=r"x\[0, 0, 1\] is 0.00390625.*scaled to \[0, 1\]"):
        entry(circuit, np.arange(24).reshape(4, 2, 3) / 256)
    with pytest.raises(ValueError, match="is nan.*`observed`"):
        entry(circuit, np.full((4, 6), np.nan))


@each_entry
def test_a_wrong_shape_is_named(circuit, entry):
    causes = {(4, 7): "has 7 variables", (4, 5): "has 5", (4, 2, 4): "has 8", (4, 3, 2, 3): "has 18", (4, 3, 2): ""}
    causes |= {(6,): r"x\[None\]", (2, 3): r"x\[None\]", (): ""}
    for shape, cause in causes.items():
        with pytest.raises(
            ValueError, match=re.escape(f"{list(shape)}, but this circuit takes [batch, 6]") + f".*{cause}"
        ):
            entry(circuit, np.zeros(shape, int))


@each_path
@each_scheme
def test_uint8_images_work_up_to_255_and_255_is_not_marginalised(circuit, scheme, path):
    x = np.array([[[0, 255, 128], [127, 254, 255]]], np.uint8)
    expected = np.array(pcnum.reference_log_likelihood(circuit, x.astype(int)), float)
    marginal = pcnum.reference_log_likelihood(circuit, x, observed=x < 255)[0]
    assert expected[0] < marginal - 2 * (math.log(256) - 1)  # logits in [0, 1) keep every p below e / 256
    for form in (x, torch.from_numpy(x)):
        log_p = pcnum.log_likelihood(circuit, form, scheme, path=path)
        assert_within(log_p, expected, tolerance(circuit, scheme, torch.float32, expected))
