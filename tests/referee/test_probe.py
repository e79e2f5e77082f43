"""The probe's tables, against direct measurements and against faults planted in known places."""

import math
from dataclasses import dataclass

import mpmath
import numpy as np
import pandas as pd
import pytest
import torch
from circuits import all_states, each, random_circuit

import pcnum
from pcnum.referee import measure
from pcnum.reference import exact
from pcnum.reference.inputs import read_inputs
from pcnum.reference.truth import true_flows, true_layers

F32, F64 = torch.float32, torch.float64


@pytest.fixture(scope="module")
def small():
    circuit = random_circuit(3, variables=6, components=4, categories=3, spread=2)
    return circuit, np.random.default_rng(0).integers(3, size=(7, 6))


@pytest.fixture(scope="module")
def patches():
    return pcnum.Circuit.random(pcnum.image_tree(4, 4), 3, 2), np.random.default_rng(0).integers(2, size=(5, 4, 4))


@dataclass(frozen=True)
class Naive(pcnum.Scheme):
    """A user's scheme, with no `encode`: logarithms and no shift."""

    def leaf(self, stored):
        return pcnum.log(stored)

    def product(self, children):
        return sum(children)

    def weighted_sum(self, weights, value):
        return pcnum.log(value.exp() @ weights.mT)

    def read(self, value):
        return value.double()


def test_there_is_one_row_for_each_scheme_dtype_and_layer(small):
    table = pcnum.probe(*small, source="drawn at random")
    assert len(table) == len(table.drop_duplicates(["scheme", "dtype", "layer"])) == 20 * len(small[0].tables)
    fast = table["scheme"].isin(["LogSumExp", "NoFlo", "PowerOfTwo"]) & (table["dtype"] == "float32")
    assert table["path"].tolist() == np.where(fast, "fast", "plain").tolist()
    assert (table["max_error"] <= table["bound"]).all()
    assert table[["source", "device", "inputs"]].drop_duplicates().values.tolist() == [["drawn at random", "cpu", 7]]
    assert set(pcnum.probe(*small, pcnum.NoFlo(), "float32", path="plain")["path"]) == {"plain"}


@each("path", ["plain", "fast"])
def test_errors_equal_those_worked_out_in_mpmath(small, path):
    circuit, x = small
    observed, scheme = np.array([True, True, False, True, True, True]), pcnum.NoFlo()
    found = pcnum.examine(circuit, x, [scheme], [F32], observed=observed, path=path)
    values = pcnum.layer_values(circuit, x, scheme, observed=observed, path=path)
    truths = pcnum.reference_layers(circuit, x, observed=observed)
    for row, value, truth in zip(found.layers.itertuples(), values, truths, strict=True):
        with mpmath.workdps(50):
            error = np.vectorize(lambda ours, p: float(float(ours) - mpmath.log(p)))(scheme.read(value).numpy(), truth)
        size = np.abs(error)
        expected = [size.max(), np.median(np.median(size, (0, 2))), error.mean(), math.log2(1 + size.max() * 2**24)]
        np.testing.assert_allclose([row.max_error, row.median_error, row.bias, row.bits_lost], expected, rtol=1e-12)
        assert row.worst_region == circuit.starts[row.layer] + size.max((1, 2)).argmax()
    np.testing.assert_allclose(found.inputs["error"], error[0, :, 0], rtol=1e-12)


def test_both_references_and_any_block_size_give_the_same_table(monkeypatch):
    circuit = random_circuit(1, variables=4, components=3, categories=2, zeros=0.3, heads=2, ragged=True)
    arguments = circuit, all_states(circuit), [pcnum.LogSumExp(), pcnum.PowerOfTwo()], [F32]
    whole = pcnum.examine(*arguments, gradients=False)
    monkeypatch.setattr("pcnum.reference.inputs.MEDIUM", 50)
    monkeypatch.setattr(measure, "_COPIES", 10**9)
    pieces = pcnum.examine(*arguments, gradients=False, reference="mpmath")
    for name, table in vars(whole).items():
        pd.testing.assert_frame_equal(table.assign(reference="mpmath"), getattr(pieces, name), rtol=1e-9, atol=1e-30)


def test_local_error_singles_out_a_faulty_layer_and_the_map_its_pixels(patches):
    @dataclass(frozen=True)
    class Faulty(pcnum.LogSumExp):
        def weighted_sum(self, weights, value):
            result = super().weighted_sum(weights, value)
            return result + torch.tensor([0, 0.01, 0, 0], dtype=F64)[:, None, None] if len(weights) == 4 else result

    found = pcnum.examine(*patches, [Faulty()], [F64])
    np.testing.assert_allclose(found.layers["max_error"], [0, 0, 0.01, 0.01, 0.01], atol=1e-13)
    np.testing.assert_allclose(found.layers["max_local_error"], [0, 0, 0.01, 0, 0], atol=1e-13)
    assert found.layers["worst_region"][2] == 16 + 8 + 1
    assert found.layers["bound"].isna().all()
    expected = np.zeros((4, 4))
    expected[:2, 2:] = 0.01 / 4
    np.testing.assert_allclose(
        found.variables.pivot(index="row", columns="column")["contribution"].astype(float), expected, atol=1e-13
    )


def test_underflow_is_named_with_its_layer_where_one_shift_cannot_serve():
    leaf = [[0.5, 0.5], [0.5 * math.exp(-60), 1]]
    circuit = pcnum.Circuit.from_arrays([leaf, leaf], [([[0, 1]], [[[math.exp(-120), 1]]])])
    root = pcnum.examine(circuit, [[0, 0]], dtypes=[F32]).root.set_index("scheme")
    edge, others = root.loc["EdgeLogSumExp"], root.drop("EdgeLogSumExp")
    assert edge["failure"] == "none"
    assert pd.isna(edge["first_failed_layer"])
    assert edge["max_error"] <= edge["bound"] < 1e-4
    columns = "failure first_failed_layer worst_region underflowed weights_underflowed max_error bound".split()
    assert others[columns].values.tolist() == [["underflow", 1, 2, 1, 1, math.inf, math.inf]] * 4


def test_subnormals_are_counted_and_true_zeros_are_no_failure():
    circuit = pcnum.Circuit.from_arrays([[[1, 1e-40, 0]]], [([[0]], [[[1]]])])
    table = pcnum.probe(circuit, [[0], [1], [2]], [pcnum.Linear()], [F32])
    assert table[["subnormal", "weights_subnormal", "underflowed"]].values.tolist() == [[1, 1, 0], [1, 0, 0]]
    assert table["max_error"].tolist() == pytest.approx([abs(math.log(float(np.float32(1e-40)) / 1e-40))] * 2, rel=1e-6)
    assert set(table["failure"]) == {"none"}


def test_nan_and_an_epsilon_are_named():
    @dataclass(frozen=True)
    class Unguarded(Naive):
        def weighted_sum(self, weights, value):
            return super().weighted_sum(weights, value - value.amax(-1, True)) + value.amax(-1, True)

    @dataclass(frozen=True)
    class Floored(Naive):
        def leaf(self, stored):
            return (stored + 1e-9).log()

    circuit = pcnum.Circuit.from_arrays([[[0, 1]]], [([[0]], [[[1]]])])
    root = pcnum.examine(circuit, [[0], [1]], [Unguarded(), Floored()], [F32]).root
    found = root[["failure", "first_failed_layer", "nan", "spurious", "max_error"]].values.tolist()
    assert found == [["NaN", 1, 1, 0, math.inf], ["spurious mass", 0, 0, 1, math.inf]]


def test_a_users_scheme_is_probed_and_namesakes_stay_apart(small):
    table = pcnum.probe(*small, [Naive(), Naive()], [F32])
    assert table["scheme"].unique().tolist() == ["Naive", "Naive (2)"]
    # A handful of roundings of logarithms below 64 in size.
    assert table["max_local_error"].between(1e-10, 8 * 64 * 2**-24).all()


def test_local_error_without_encode_blames_the_leaves_for_a_fault_in_the_leaves(patches):
    class Floored(Naive):
        def leaf(self, stored):
            return (stored + 0.01).log()

    table = pcnum.probe(*patches, [Floored()], [F64])
    assert table["max_local_error"][0] > 0.01 and table["max_error"].iloc[-1] > 0.1
    assert table["max_local_error"][1:].max() < 1e-13


def test_an_inherited_encode_is_not_used_for_another_form_of_value(patches):
    class Halved(pcnum.LogSumExp):
        def leaf(self, stored):
            return super().leaf(stored) / 2

        def weighted_sum(self, weights, value):
            return super().weighted_sum(weights, 2 * value) / 2

        def read(self, value):
            return 2 * value.double()

    assert pcnum.probe(*patches, [Halved()], [F64])["max_local_error"].max() < 1e-13


def test_true_zeros_do_not_dilute_the_median_or_the_bias():
    circuit = pcnum.Circuit.from_arrays([[[0.3, 0.7, 0]]], [([[0]], [[[1]]])])
    table = pcnum.probe(circuit, [[0], [2], [2]], [pcnum.Linear()], [torch.bfloat16])
    error = math.log(float(torch.tensor(0.3).bfloat16()) / 0.3)
    np.testing.assert_allclose(table[["median_error", "median_local_error", "bias"]], error, rtol=1e-9)


def test_a_gradient_that_overflows_or_does_not_exist_is_reported(patches):
    leaf = [[0.5, 0.5], [0.5 * math.exp(-46), 1]]
    circuit = pcnum.Circuit.from_arrays([leaf, leaf], [([[0, 1]], [[[0, 1]]])])
    with torch.inference_mode():
        plain, fast = (pcnum.probe(circuit, [[0, 0]], [pcnum.NoFlo()], [F32], path=p) for p in ("plain", "fast"))
    assert plain["gradient_error"].max() == math.inf and fast["gradient_error"].max() < 1e-4

    class Detached(Naive):
        def read(self, value):
            return value.detach().double()

    with pytest.warns(UserWarning, match="Detached gives no gradient"):
        assert pcnum.probe(*patches, [Detached()], [F32])["gradient_error"].isna().all()


def test_true_gradients_equal_finite_differences_in_mpmath():
    circuit = random_circuit(5, variables=3, components=2, categories=2, zeros=0.2, spread=300, heads=2)
    codes = read_inputs(circuit, all_states(circuit), np.arange(24).reshape(8, 3) % 5 > 0)
    leaves, layers = arrays = circuit.to_arrays()
    tables = [leaves, *(weights for _, weights in layers)]
    counts = [np.zeros_like(table) for table in tables]
    true_flows(arrays, codes, true_layers(arrays, codes, "flint", 140), counts)
    *_, before = exact.mpmath_layers(arrays, codes, 200)
    for table, count in zip(tables, counts, strict=True):
        for place in np.ndindex(table.shape):
            table[place] *= 2  # p is linear in each weight, so this difference has no truncation error
            *_, after = exact.mpmath_layers(arrays, codes, 200)
            table[place] /= 2
            slope = sum(new / old - 1 for old, new in zip(before.flat, after.flat, strict=True) if old)
            assert count[place] == pytest.approx(float(slope), rel=1e-12, abs=1e-50)


def test_gradient_error_sees_a_wrong_gradient_under_right_values(patches):
    @dataclass(frozen=True)
    class Leaky(pcnum.LogSumExp):
        def leaf(self, stored):
            return super().leaf(0.75 * stored + 0.25 * stored.detach())

    table = pcnum.probe(*patches, [Leaky()], [F64])
    np.testing.assert_allclose(table["gradient_error"], [0.25, 0, 0, 0, 0], atol=1e-13)
    assert table["max_error"].max() < 1e-13
    assert all(parameter.grad is None for parameter in patches[0].parameters())


def test_power_of_two_is_far_more_accurate_on_trained_weights():
    data = pcnum.load_dataset("fashion-mnist-sample")
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 8)
    pcnum.fit(circuit, data.train.x[:2000], epochs=2, progress=False)
    schemes, dtypes = [pcnum.LogSumExp(), pcnum.PowerOfTwo()], [F32, torch.bfloat16]
    root = pcnum.examine(circuit, data.test.x[:16], schemes, dtypes, gradients=False).root
    theirs, ours = (root[root["scheme"] == scheme.name].set_index("dtype") for scheme in schemes)
    assert ours["max_error"]["float32"] <= theirs["max_error"]["float32"] / 5
    assert ours["median_error"]["bfloat16"] <= theirs["median_error"]["bfloat16"] / 30


@pytest.mark.cuda
def test_the_probe_runs_on_cuda(small):
    table = pcnum.probe(*small, device="cuda")
    assert set(table["device"]) == {"cuda"}
    assert (table["max_error"] <= table["bound"]).all()
    assert table.loc[table["dtype"] == "float64", "gradient_error"].max() < 1e-12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schemes": []}, "schemes is empty"),
        ({"schemes": [pcnum.NoFlo]}, "an instance of pcnum.Scheme"),
        ({"dtypes": [torch.int8]}, "dtype must be"),
        ({"reference": "decimal"}, "flint, mpmath"),
        ({"digits": 5}, "digits must be"),
        ({"path": "fast"}, "no fast path"),
        ({"x": np.zeros((0, 6))}, "no inputs"),
        ({"x": np.full((1, 6), 3)}, r"x\[0, 0\] is 3"),
    ],
)
def test_bad_arguments_are_named(small, options, message):
    with pytest.raises(ValueError, match=message):
        pcnum.probe(**{"circuit": small[0], "x": small[1]} | options)


def test_too_many_inputs_are_refused_with_their_size():
    circuit = pcnum.Circuit.random(pcnum.table_tree(2), 100_000, 1)
    with pytest.raises(ValueError, match=r"probing 1,000,000 inputs needs [\d,.]+ GB"):
        pcnum.probe(circuit, np.zeros((10**6, 2), np.uint8))


def test_a_far_input_is_probed_as_far_as_it_can_be():
    leaves = pcnum.Gaussians([[0], [1]], [[[0.0], [0.0]], [[0.0], [1.0]]], np.ones((2, 2, 1)))
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.25, 0.75]]])])
    schemes, x = [pcnum.LogSumExp(), pcnum.PowerOfTwo()], [[2.0**99, 0.5]]
    with pytest.warns(UserWarning, match="PowerOfTwo cannot hold"), pytest.warns(UserWarning, match="no true gradient"):
        found = pcnum.examine(circuit, x, schemes, [torch.float64])
    assert found.inputs[["scheme", "log_p"]].values.tolist() == [["LogSumExp", -(2.0**197)]]
    assert found.layers["gradient_error"].isna().all()
    choice = pcnum.choose_precision(circuit, x, 1e60, schemes=schemes, dtypes=[torch.float64], repeats=1)
    assert choice.table[["scheme", "meets"]].values.tolist() == [["LogSumExp", True], ["PowerOfTwo", False]]
