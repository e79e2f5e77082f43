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
from pcnum.arithmetic.walk import map_parts, parts
from pcnum.referee import measure
from pcnum.reference import double_double
from pcnum.reference.inputs import values_per_input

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


class Bits(pcnum.Scheme):
    """A user's scheme that offers its stored numbers: logarithms to the base 2."""

    def leaf(self, stored):
        return stored.log2()

    def product(self, children):
        return sum(children)

    def weighted_sum(self, weights, value):
        return (value.exp2() @ weights.mT).log2()

    def read(self, value):
        return value.double() * math.log(2)

    def read_exactly(self, value):
        return None, value, None


STORED_LOG = {  # of one value's stored numbers, in mpmath
    "Linear": mpmath.log,
    "LogSumExp": mpmath.mpf,
    "EdgeLogSumExp": mpmath.mpf,
    "NoFlo": lambda mantissa, scale: mpmath.log(mantissa) + scale,
    "PowerOfTwo": lambda mantissa, exponent: mpmath.log(mpmath.ldexp(mantissa, int(exponent))),
    "ExtendedRange": lambda mantissa, exponent: mpmath.log(mpmath.ldexp(mantissa, int(exponent))),
    "Bits": lambda bits: bits * mpmath.log(2),
}


def errors_in_mpmath(scheme, value, truth):
    numbers = [part.double().reshape(*part.shape[:3]).numpy() for part in parts(value)]
    with mpmath.workdps(50):
        return np.vectorize(lambda p, *ours: float(STORED_LOG[scheme.name](*ours) - mpmath.log(p)))(truth, *numbers)


@each(
    ("scheme", "dtype", "path"),
    [(scheme, F64, "plain") for scheme in (*pcnum.SCHEMES, pcnum.ExtendedRange(), Bits())]
    + [(pcnum.NoFlo(), F32, "plain"), (pcnum.NoFlo(), F32, "fast")],
)
def test_errors_equal_those_of_the_stored_numbers_in_mpmath(scheme, dtype, path):
    circuit = random_circuit(3, variables=6, components=4, categories=3, spread=10)
    x, observed = np.random.default_rng(0).integers(3, size=(7, 6)), np.arange(6) != 2
    found = pcnum.examine(circuit, x, [scheme], [dtype], observed=observed, path=path, gradients=False)
    values = pcnum.layer_values(circuit, x, scheme, dtype=dtype, observed=observed, path=path)
    truths, u = pcnum.reference_layers(circuit, x, observed=observed), torch.finfo(dtype).eps / 2
    for row, value, truth in zip(found.layers.itertuples(), values, truths, strict=True):
        error = errors_in_mpmath(scheme, value, truth)
        size, by_input = np.abs(error), np.sort(np.abs(error).max((0, 2)))
        expected = [size.max(), np.median(np.median(size, (0, 2))), error.mean(), by_input[0], by_input[3]]
        ours = [row.max_error, row.median_error, row.bias, row.input_error_5, row.input_error_50]
        assert row.resolution < 1e-24
        np.testing.assert_allclose(ours, expected, rtol=1e-13, atol=row.resolution)
        assert row.bits_lost == pytest.approx(math.log2(1 + size.max() / u))
        assert size[row.worst_region - circuit.starts[row.layer], row.worst_input].max() == size.max()
    np.testing.assert_allclose(found.inputs["error"], error[0, :, 0], rtol=1e-13, atol=1e-24)


def test_in_float64_the_probe_does_not_measure_its_own_reading():
    """Leaves near 2**-400 put log p where float64 resolves 1e-13. A power of two changes no mantissa's error."""

    class Coarse(pcnum.PowerOfTwo):
        def read(self, value):
            return super().read(value)

    weights = [([[0, 1], [2, 3]], np.full((2, 2, 2), [0.3, 0.7])), ([[4, 5]], [[[0.1, 0.9]]])]
    leaves = np.random.default_rng(0).uniform(0.1, 0.9, (4, 2, 1)) * [0, 2.0**-400] + [1, 0]
    schemes = [pcnum.PowerOfTwo(), pcnum.ExtendedRange(), Coarse()]
    root = pcnum.examine(pcnum.Circuit.from_arrays(leaves, weights), [[1] * 4], schemes, [F64]).root
    exact, coarse = root.iloc[:2], root.iloc[2]
    assert (exact["max_error"] < 8 * 2**-53).all() and (exact["max_local_error"] < 5 * 2**-53).all()
    assert (exact[["resolution", "local_resolution"]] < 1e-24).all(axis=None)
    assert 1e-14 < coarse["max_error"] < coarse["resolution"] == coarse["local_resolution"] < 1e-12


def test_an_exact_reading_of_the_wrong_form_is_named(small):
    class Wrong(Bits):
        def read_exactly(self, value):
            return value[0], None, None

    with pytest.raises(ValueError, match=r"Wrong.read_exactly must give \(mantissa, exponent, log_scale\)"):
        pcnum.probe(*small, [Wrong()], [F32])


@each("reference", ["flint", "mpmath"])
def test_every_reference_and_any_block_size_give_the_same_table(monkeypatch, reference):
    circuit = random_circuit(1, variables=4, components=3, categories=2, zeros=0.3, heads=2, ragged=True)
    arguments = circuit, all_states(circuit), [pcnum.LogSumExp(), pcnum.PowerOfTwo()], [F32]
    whole = pcnum.examine(*arguments, gradients=False)
    monkeypatch.setattr("pcnum.referee.probe._BLOCK", 5 * values_per_input(circuit))
    pieces = pcnum.examine(*arguments, gradients=False, reference=reference, every_bound=True)
    for name, table in vars(pieces).items():
        same = table.columns.drop(["reference", "resolution", "local_resolution"], errors="ignore")
        pd.testing.assert_frame_equal(table[same], getattr(whole, name)[same], rtol=1e-9, atol=1e-24)
    checked = whole.layers.iloc[0]
    assert (checked["reference"], checked["checked_against"]) == ("double-double", "flint")
    assert checked["inputs_checked"] >= 1 and 0 < checked["check_error"] < 1e-24


def test_a_stream_finds_one_bad_input_and_bounds_it(monkeypatch):
    """The second leaf's failure is neither its layer's first, nor on the least likely input."""
    leaves = [[[1, 1e-60]], [[1, 1e-50]]]
    circuit, x = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[1.0]]])]), np.zeros((40, 2), int)
    x[17, 0] = x[31, 1] = 1
    monkeypatch.setattr("pcnum.referee.probe._BLOCK", 4 * values_per_input(circuit))
    found = pcnum.examine(circuit, x, [pcnum.Linear()], [F32])
    assert found.layers[["worst_input", "underflowed", "inputs_bounded"]].values.tolist() == [[17, 2, 6]] * 2
    assert found.regions["bound"].tolist() == [math.inf] * 3
    assert np.flatnonzero(found.inputs["error"]).tolist() == [17, 31]


def test_a_reference_that_fails_its_check_gives_no_table(small, monkeypatch):
    right = double_double.forward

    def faulty(values, *others):
        right(values, *others)
        values[1, -1::-1][:7] += 1e-20

    monkeypatch.setattr(double_double, "forward", faulty)
    with pytest.raises(ValueError, match="which its proof does not allow"):
        pcnum.probe(*small, [pcnum.NoFlo()], [F64])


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
def test_on_a_gpu_the_comparison_stays_on_the_device_and_agrees_with_the_cpus(small, monkeypatch):
    arguments = *small, [*pcnum.SCHEMES, pcnum.ExtendedRange(), Bits()], [F32, F64]
    on_cpu, summary, devices = pcnum.examine(*arguments), measure._summary, set()
    monkeypatch.setattr(measure, "_summary", lambda *given: devices.add(given[0].device.type) or summary(*given))
    found = pcnum.examine(*arguments, device="cuda")
    table, expected = found.layers, on_cpu.layers
    assert devices == set(table["device"]) == {"cuda"}
    assert not (table["max_error"] > table["bound"]).any()
    assert table.loc[table["dtype"] == "float64", "gradient_error"].max() < 1e-12
    same = ["scheme", "dtype", "layer", "bound", "values_probed", "failure", "subnormal", "resolution"]
    pd.testing.assert_frame_equal(table[same], expected[same], rtol=1e-6, atol=0)
    np.testing.assert_allclose(found.inputs["log_p"], on_cpu.inputs["log_p"], rtol=1e-14)
    # The two devices round sums in their own orders, so the GPU's own stored numbers are read again in mpmath.
    circuit, x = small[0].on("cuda"), small[1]
    truths = pcnum.reference_layers(circuit, x)
    for scheme in arguments[2]:
        rows = table[(table["scheme"] == scheme.name) & (table["dtype"] == "float64")]
        values = [map_parts(torch.Tensor.cpu, value) for value in pcnum.layer_values(circuit, x, scheme, dtype=F64)]
        sizes = [np.abs(errors_in_mpmath(scheme, *pair)) for pair in zip(values, truths, strict=True)]
        expected = [[size.max(), np.median(np.median(size, (0, 2)))] for size in sizes]
        np.testing.assert_allclose(rows[["max_error", "median_error"]], expected, rtol=1e-12, atol=1e-24)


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


def test_tables_that_would_not_fit_are_refused_with_their_size(monkeypatch):
    monkeypatch.setattr("pcnum.circuit.limits.free_memory", lambda device=None: 10**9)
    with pytest.raises(ValueError, match=r"probing 1,000,000 inputs needs [\d,.]+ GB"):
        pcnum.probe(pcnum.Circuit.random(pcnum.table_tree(2), 2, 1), np.zeros((10**6, 2), np.uint8))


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
