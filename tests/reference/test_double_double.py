"""The probe's double-double reference against mpmath: its proof, its logarithms, its gradients and its hand-over."""

import math

import mpmath
import numpy as np
import pytest
import torch
from circuits import all_states, each, random_circuit

import pcnum
from pcnum.reference import double_double as dd
from pcnum.reference.exact import mpmath_layers
from pcnum.reference.inputs import read_inputs
from pcnum.reference.stream import Reference


def run(circuit, x, observed=None):
    """The reference, once every value is found within its proved error of mpmath's."""
    reference, x = Reference(circuit, "double-double", 140, counting=True), read_inputs(circuit, x, observed)
    layers = zip(reference.block(x), mpmath_layers(reference.arrays, x, 300), reference.errors, strict=True)
    for (highs, lows, *_), truths, allowed in layers:
        assert allowed < 1e-26
        for high, low, p in zip(highs.flat, lows.flat, truths.flat, strict=True):
            error = abs(p.context.ln(p) - high - low) if p else float(high > -math.inf)
            assert error <= allowed + dd.LOG_ERROR + dd.LOG_SHARE * abs(high if p else 0)
    return reference


@each(("seed", "zeros", "spread"), [(0, 0, 1), (1, 0.5, 1), (2, 0, 50), (3, 0.5, 200), (4, 0.3, 300)])
def test_every_value_is_within_the_proof(seed, zeros, spread):
    circuit = random_circuit(seed, variables=5, components=5, categories=2, zeros=zeros, spread=spread, ragged=True)
    reference = run(circuit, all_states(circuit), np.random.default_rng(seed).random((32, 5)) < 0.8)
    assert spread > 1 or reference.handed_over == 0


def test_outer_products_and_mixtures_over_gaussians_and_a_far_input():
    circuit, x = pcnum.rat_spn(5, classes=2, depth=2, repetitions=2, sums=2, leaves=2), np.ones((3, 5))
    x[1], x[2, 0] = 40, 1e12
    assert run(circuit, x).handed_over == 1


@each("weights", [[0, 1], [1e-320, 1], [1e-300, 1e300]])
def test_a_component_far_behind_the_best_sends_only_its_own_input_to_flint(weights):
    leaves = [[[0.5, 0.5], [1, 1e-150]]] * 3
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1, 2]], [[weights]])], normalised=False)
    assert run(circuit, [[0, 0, 0], [1, 1, 1], [0, 1, 0]]).handed_over == 1


def test_a_layer_whose_proof_is_too_weak_goes_to_arbitrary_precision_which_may_be_mpmath(monkeypatch):
    monkeypatch.setattr(dd, "sum_error", lambda terms: 1e-20)
    monkeypatch.setattr("pcnum.reference.stream.find_spec", lambda name: None)
    circuit = random_circuit(0, variables=3, components=2, categories=2)
    reference = run(circuit, all_states(circuit))
    assert (reference.handed_over, reference.exact) == (8, "mpmath")


@each(("zeros", "spread"), [(0, 1), (0.2, 300)])
def test_true_gradients_equal_finite_differences_in_mpmath(zeros, spread):
    circuit = random_circuit(5, variables=3, components=2, categories=2, zeros=zeros, spread=spread, heads=2)
    arguments = circuit, all_states(circuit), np.arange(24).reshape(8, 3) % 5 > 0
    reference, codes = run(*arguments), read_inputs(*arguments)
    for _ in range(255):  # a plain running sum would lose several places here
        reference.block(codes)
    leaves, layers = arrays = circuit.to_arrays()
    *_, before = mpmath_layers(arrays, codes, 200)
    for table, counts in zip([leaves, *(weights for _, weights in layers)], reference.counts(), strict=True):
        for place in np.ndindex(table.shape):
            table[place] *= 2  # p is linear in each weight, so this difference has no truncation error
            *_, after = mpmath_layers(arrays, codes, 200)
            table[place] /= 2
            slope = sum(new / old - 1 for old, new in zip(before.flat, after.flat, strict=True) if old)
            assert counts.mT[place] / 256 == pytest.approx(float(slope), rel=2**-51, abs=1e-50)


def test_threads_change_no_digit(monkeypatch):
    circuit = random_circuit(0, variables=9, components=3, categories=2)
    x = read_inputs(circuit, all_states(circuit)[::50], None)
    monkeypatch.setattr("pcnum.reference.stream.CACHED", 1)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        reference = Reference(circuit, "double-double", 140, counting=True)
        results.append([reference.block(x), reference.counts()])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("log_pair", [dd.log_pair, dd.plain_log_pair])
def test_logarithms_are_within_their_stated_error(log_pair):
    rng = np.random.default_rng(0)
    hardest = 1 + (rng.integers(1024, size=300) + rng.choice([0.4999999, 0.5000001], 300)) / 1024
    mantissas = np.concatenate([hardest, np.exp(rng.uniform(-744, 709, 96)), [1, 2 - 2**-52, 5e-324, 1.7e308]])
    exponents, scales = rng.normal(size=(2, 400)) * rng.choice([0, 0, 1, 1e3, 1e15], (2, 400))
    highs, lows = log_pair(*map(torch.from_numpy, (mantissas, exponents, scales)))
    with mpmath.workdps(60):
        for m, exponent, scale, high, low in zip(
            mantissas, exponents, scales, highs.tolist(), lows.tolist(), strict=True
        ):
            terms = [mpmath.log(m), exponent * mpmath.log(2), scale]
            assert abs(sum(terms) - high - low) <= dd.LOG_ERROR + dd.LOG_SHARE * sum(map(abs, terms))
    odd = torch.tensor([[0, math.inf, math.nan, -1, 1, 1], [0] * 6, [0, 0, 0, 0, -math.inf, 0]], dtype=torch.float64)
    np.testing.assert_array_equal(log_pair(*odd), [[-math.inf, math.inf, math.nan, math.nan, -math.inf, 0], [0] * 6])
