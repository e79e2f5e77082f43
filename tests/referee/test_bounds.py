"""The a priori bound stays above the measured error of every value, and is tight enough to catch a fault."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from circuits import SCHEMES, each, each_dtype, each_scheme, random_circuit
from hypothesis import given, settings
from hypothesis import strategies as st

import pcnum
from pcnum.referee.bounds import bound_for
from pcnum.reference.inputs import read_inputs
from pcnum.reference.truth import true_layers

FAST = [pcnum.LogSumExp(), pcnum.NoFlo(), pcnum.PowerOfTwo(), pcnum.PowerOfTwo(compensated=False)]


def check_every_value(circuit, x, observed, trials, device="cpu"):
    """Returns the share of the bounds that are finite."""
    truths = true_layers(circuit.to_arrays(), read_inputs(circuit, x, observed), "flint", 140)
    finite = []
    for scheme, dtype, path in trials:
        bound = bound_for(scheme, dtype, circuit)
        values = pcnum.layer_values(circuit, x, scheme, dtype=dtype, observed=observed, path=path, device=device)
        intervals = pcnum.layer_values(circuit, x, bound, dtype=torch.float64, observed=observed, device=device)
        for layer, (value, interval, truth) in enumerate(zip(values, intervals, truths, strict=True)):
            error, allowed = truth.distance(scheme.read(value).cpu().numpy()), bound.read(interval).cpu().numpy()
            assert not scheme.read(value).isnan().any()
            assert (error <= allowed).all(), f"{scheme.name}, {dtype}, {path} path, layer {layer}"
            finite.append(np.isfinite(allowed).mean())
    return np.mean(finite)


def inputs(circuit, count, missing, seed=0):
    rng, shape = np.random.default_rng(seed), (count, circuit.variables)
    return rng.integers(circuit.categories, size=shape), rng.random(shape) >= missing


@settings(max_examples=24)
@given(
    seed=st.integers(0, 2**32),
    variables=st.integers(1, 16),
    components=st.integers(1, 9),
    categories=st.integers(1, 5),
    zeros=st.sampled_from([0, 0.3]),
    spread=st.sampled_from([0.01, 1, 4, 25, 200]),
    heads=st.integers(1, 2),
    ragged=st.booleans(),
    missing=st.sampled_from([0, 0.4, 1]),
    dtype=st.sampled_from(pcnum.DTYPES),
)
def test_the_bound_holds_on_random_circuits(seed, missing, dtype, **sizes):
    circuit = random_circuit(seed, **sizes)
    trials = [(scheme, dtype, "plain") for scheme in SCHEMES] + [(FAST[seed % len(FAST)], torch.float32, "fast")]
    check_every_value(circuit, *inputs(circuit, 5, missing, seed), trials)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("components", [1, 7, 100])
@pytest.mark.parametrize("count", [1, 7])
def test_the_fast_path_stays_within_the_bound_at_awkward_sizes(components, count, device):
    circuit = pcnum.Circuit.random(pcnum.image_tree(3, 3), components, 5, seed=count)
    with torch.no_grad():
        for table in circuit.tables:
            table.logits.mul_(12)
            table.logits[:, 1::3] = -math.inf
    trials = [(scheme, torch.float32, "fast") for scheme in FAST]
    assert check_every_value(circuit, *inputs(circuit, count, 0.3), trials, device) == 1


@pytest.mark.cuda
def test_the_bound_holds_for_the_plain_path_on_cuda():
    circuit = random_circuit(0, variables=20, components=33, categories=4, zeros=0.1, spread=3)
    trials = [(scheme, dtype, "plain") for scheme in SCHEMES for dtype in pcnum.DTYPES]
    assert check_every_value(circuit, *inputs(circuit, 9, 0.2), trials, "cuda") > 0.5


@each_scheme
@each_dtype
def test_the_bound_is_finite_and_small_where_nothing_can_underflow(scheme, dtype):
    circuit = pcnum.Circuit.random(pcnum.table_tree(4), 3, 2)
    x = inputs(circuit, 8, 0)[0]
    bound = pcnum.error_bound(circuit, x, scheme, dtype=dtype)
    # Seven regions, each with at most ten roundings of a logarithm below 5 in size.
    assert bound.shape == (8,)
    assert (bound > 0).all()
    assert (bound < 7 * 10 * 5 * torch.finfo(dtype).eps / 2).all()


@each("scheme", [pcnum.LogSumExp(), pcnum.NoFlo(), pcnum.PowerOfTwo()])
def test_a_tenth_of_a_millinat_in_each_sum_breaks_the_bound_on_a_whole_image(scheme):
    @dataclass(frozen=True)
    class Heavy(type(scheme)):
        def weighted_sum(self, weights, value):
            return super().weighted_sum(weights * 1.0001, value)

    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 4)
    x = pcnum.load_dataset("fashion-mnist-sample").test.x[:2]
    truth = torch.tensor([float(e) for e in pcnum.certified_log_likelihood(circuit, x)], dtype=torch.float64)
    bound = pcnum.error_bound(circuit, x, scheme)
    assert ((pcnum.log_likelihood(circuit, x, scheme) - truth).abs() < bound).all()
    assert ((pcnum.log_likelihood(circuit, x, Heavy()) - truth).abs() > bound).all()
    with pytest.raises(ValueError, match="not for Heavy"):
        pcnum.error_bound(circuit, x, Heavy())


def test_the_bound_is_infinite_where_the_value_underflows_and_zero_where_the_truth_is_zero():
    circuit = pcnum.Circuit.from_arrays([[[1, 1e-60, 0]]], [([[0]], [[[1]]])])
    bound = pcnum.error_bound(circuit, [[0], [1], [2]], pcnum.LogSumExp())
    assert bound[0] < 1e-5
    assert bound[1:].tolist() == [math.inf, 0]
