"""Marginals, conditionals, the forms that inputs may take, and requests that are too large."""

import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from circuits import (
    all_states,
    assert_within,
    each_path,
    each_scheme,
    exact_joint,
    logs,
    marginals,
    random_circuit,
    tolerance,
)

import pcnum

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_setting = pytest.mark.parametrize(
    ("dtype", "path"), [(torch.float64, "auto"), (torch.float32, "plain"), (torch.float32, "auto")]
)


@pytest.fixture(scope="module")
def mixture():
    circuit = random_circuit(4, variables=4, components=3, categories=3, zeros=0.4, heads=2)
    return circuit, exact_joint(circuit)


@pytest.fixture(scope="module")
def images():
    return pcnum.Circuit.random(pcnum.image_tree(2, 3), 2, 4), np.random.default_rng(0).integers(4, size=(5, 2, 3))


@each_setting
@each_scheme
def test_marginals_are_sums_of_the_joint(mixture, scheme, dtype, path):
    circuit, joint = mixture
    x = all_states(circuit)
    for observed in (np.random.default_rng(0).random(x.shape) < 0.6, np.arange(4) % 2 == 0, np.zeros(4, bool)):
        expected = logs(marginals(joint, x, observed))
        log_p = pcnum.log_likelihood(circuit, x, scheme, dtype, observed, path=path)
        assert_within(log_p, expected, tolerance(circuit, scheme, dtype, expected))


@each_setting
@each_scheme
def test_conditionals_are_ratios_of_marginals(mixture, scheme, dtype, path):
    circuit, joint = mixture
    x, rng = all_states(circuit), np.random.default_rng(0)
    given = rng.random(x.shape) < 0.4
    possible = (marginals(joint, x, given) > 0).all(1)
    x, given = x[possible], given[possible]
    for observed in (None, np.array([True, False, False, True])):
        above, below = marginals(joint, x, None if observed is None else observed | given), marginals(joint, x, given)
        allowed = tolerance(circuit, scheme, dtype, logs(above)) + tolerance(circuit, scheme, dtype, logs(below))
        log_p = pcnum.conditional_log_likelihood(
            circuit, x, scheme, given=given, observed=observed, dtype=dtype, path=path
        )
        assert_within(log_p, logs(above / below), allowed)


@each_path
def test_there_is_no_conditional_on_the_impossible(path):
    circuit = pcnum.Circuit.from_arrays([[[0, 1]], [[0.5, 0.5]]], [([[0, 1]], [[[1]]])])
    with pytest.raises(ValueError, match=r"given values of x\[1\] have probability 0"):
        pcnum.conditional_log_likelihood(circuit, [[1, 0], [0, 0]], given=[True, False], path=path)


@each_path
@each_scheme
def test_layer_values_agree_with_the_reference(mixture, scheme, path):
    circuit, _ = mixture
    x, observed = all_states(circuit)[::9], np.arange(4) > 0
    values = pcnum.layer_values(circuit, x, scheme, observed=observed, path=path)
    for value, truth in zip(values, pcnum.reference_layers(circuit, x, observed=observed), strict=True):
        expected = torch.tensor(truth.astype(float)).log().numpy()
        assert not scheme.read(value).requires_grad
        assert_within(scheme.read(value), expected, tolerance(circuit, scheme, torch.float32, expected))


@each_path
def test_every_form_of_the_same_input_gives_the_same_bits(images, path):
    circuit, x = images
    forms = [x.astype(kind) for kind in ("u1", "i1", "u2", ">i4", "u8", "f2", "f4", "f8")]
    forms += [torch.tensor(x, dtype=dtype) for dtype in (torch.uint8, torch.int16, torch.int64, *pcnum.DTYPES)]
    forms += [x.tolist(), x.reshape(5, 6), x[:, None], x[..., None], np.asfortranarray(x), x[::-1].copy()[::-1]]
    forms += [pd.DataFrame(x.reshape(5, 6)), torch.tensor(x, dtype=torch.float32, requires_grad=True)]
    expected = pcnum.log_likelihood(circuit, x, path=path)
    for form in forms:
        assert torch.equal(pcnum.log_likelihood(circuit, form, path=path), expected)
    assert torch.equal(*(pcnum.log_likelihood(circuit, form, path=path) for form in (x > 1, x // 2)))


@each_path
def test_every_form_of_a_mask_hides_whatever_is_under_it(images, path):
    circuit, x = images
    mask = np.array([[True, False, True], [False, False, True]])
    whole = np.tile(mask, (5, 1, 1))
    expected = pcnum.log_likelihood(circuit, x, observed=mask, path=path)
    for form in (mask.ravel(), mask.tolist(), torch.tensor(mask), whole, whole.reshape(5, 6)):
        for hidden in (-1, 4, 2**40, 0.5, math.nan, math.inf):
            spoiled = np.where(mask, x, hidden)
            assert torch.equal(pcnum.log_likelihood(circuit, spoiled, observed=form, path=path), expected)


@each_path
def test_no_inputs_give_no_results_and_no_gradient(images, path):
    circuit, x = images
    log_p = pcnum.log_likelihood(circuit, x[:0], path=path)
    assert (log_p.shape, log_p.dtype) == ((0,), torch.float64)
    assert not any(gradient.any() for gradient in torch.autograd.grad(log_p.sum(), list(circuit.parameters())))
    for layers in (pcnum.layer_values, pcnum.reference_layers):
        with pytest.raises(ValueError, match="no inputs"):
            layers(circuit, x[:0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"circuit": "model.safetensors"}, "Circuit, not a str"),
        ({"scheme": pcnum.NoFlo}, "instance of pcnum.Scheme"),
        ({"scheme": "NoFlo"}, "instance of pcnum.Scheme"),
        ({"dtype": torch.int32}, "dtype must be.*not torch.int32"),
        ({"dtype": np.float32}, "dtype must be"),
        ({"path": "quick"}, "path must be.*'quick'"),
        ({"path": "fast", "dtype": torch.float16}, "no fast path.*float16"),
        ({"path": "fast", "tf32": True}, "never uses TF32"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "meta"}, "meta is not supported"),
        ({"device": "cuda:99"}, "cuda:99 was asked for"),
        ({"observed": np.ones((5, 2, 3), int)}, "boolean mask, not int"),
        ({"observed": np.ones((3, 2), bool)}, r"shaped like x.*not \[3, 2\]"),
        ({"observed": np.ones(5, bool)}, r"shaped like x.*not \[5\]"),
        ({"x": None}, "x must hold real numbers"),
        ({"x": [["0"] * 6]}, "x must hold real numbers"),
        ({"x": [[0] * 6, [0] * 5]}, "not a rectangular"),
        ({"x": torch.eye(6).to_sparse()}, "x is a tensor that NumPy cannot hold"),
    ],
)
def test_bad_arguments_are_named(images, options, message):
    with pytest.raises(ValueError, match=message):
        pcnum.log_likelihood(**{"circuit": images[0], "x": images[1]} | options)


def test_bits_per_dimension_takes_what_any_evaluator_returns():
    circuit, x = pcnum.Circuit.from_arrays([[[1 / 4] * 4]] * 2, [([[0, 1]], [[[1]]])]), [[0, 1], [2, 3]]
    for evaluate in (pcnum.log_likelihood, pcnum.reference_log_likelihood, pcnum.certified_log_likelihood):
        assert abs(pcnum.bits_per_dimension(evaluate(circuit, x), 2) / 2 - 1) <= 4 * 2.0**-53
    assert pcnum.bits_per_dimension([-1, -math.inf], 2) == math.inf
    with pytest.raises(ValueError, match="variables"):
        pcnum.bits_per_dimension([-1], 0)
    with pytest.raises(ValueError, match="log_p is empty"):
        pcnum.bits_per_dimension([], 2)


def many(count):
    """Inputs that take no memory themselves."""
    return np.broadcast_to(np.uint8(0), (count, 4))


LARGE_REQUESTS = {
    "random": lambda circuit: pcnum.Circuit.random(pcnum.table_tree(4), 8192),
    "from_arrays": lambda circuit: pcnum.Circuit.from_arrays(
        np.broadcast_to(2.0**-24, (1, 1, 2**24)), [([[0]], [[[1]]])]
    ),
    "to_arrays": lambda circuit: circuit.to_arrays(),
    "log_likelihood": lambda circuit: pcnum.log_likelihood(circuit, many(1), path="plain"),
    "layer_values": lambda circuit: pcnum.layer_values(narrow(), many(10**6)),
    "plain layer_values": lambda circuit: pcnum.layer_values(narrow(), many(10**6), path="plain"),
    "reference_layers": lambda circuit: pcnum.reference_layers(narrow(), many(10**5)),
    "sample": lambda circuit: pcnum.sample(narrow(), 10**15),
    "impute": lambda circuit: pcnum.impute(narrow(), many(3 * 10**6), np.zeros(4, bool)),
    "fit": lambda circuit: pcnum.fit(circuit, many(4)),
}


def narrow():
    return pcnum.Circuit.random(pcnum.table_tree(4), 8, 2)


@pytest.fixture(scope="module")
def large():
    return pcnum.Circuit.random(pcnum.table_tree(4), 32, 2**16)


@pytest.mark.parametrize("name", LARGE_REQUESTS)
def test_what_does_not_fit_in_memory_is_refused_before_it_is_allocated(name, large, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**7))
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
        pytest.raises(ValueError, match=r"needs [0-9,.]+ GB of memory, and 0.0 GB is free"),
    ):
        LARGE_REQUESTS[name](large)
    assert max((event.cpu_memory_usage for event in profile.events()), default=0) < 10**7


@pytest.mark.cuda
def test_a_device_argument_leaves_the_circuit_where_it_is(images):
    circuit, x = images
    assert pcnum.log_likelihood(circuit, torch.tensor(x).cuda(), device="cuda").is_cuda
    assert circuit.device.type == "cpu"
