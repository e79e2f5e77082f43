"""Gradients of the log-likelihood, against finite differences in mpmath, and evaluation in blocks."""

import math
from functools import cache

import mpmath
import numpy as np
import pytest
import torch
from circuits import (
    all_states,
    assert_within,
    each,
    each_dtype,
    each_path,
    each_scheme,
    latent_joint,
    marginals,
    random_circuit,
    tolerance,
)

import pcnum
from pcnum.arithmetic import plain
from pcnum.arithmetic.walk import parts

CASES = {
    "dense": {"seed": 3, "variables": 4, "components": 2, "categories": 2},
    "zeros": {"seed": 4, "variables": 4, "components": 2, "categories": 3, "zeros": 0.4},
    "heads": {"seed": 6, "variables": 3, "components": 3, "categories": 2, "zeros": 0.2, "heads": 2, "ragged": True},
}


def finite_differences(circuit, x, observed, upstream):
    """log p, and the gradient in the logits of Σ upstream * log p over the possible inputs, to about 30 digits."""
    leaves, layers = circuit.to_arrays()
    with mpmath.workdps(60):
        tables = [np.frompyfunc(mpmath.mpf, 1, 1)(table) for table in (leaves, *(weights for _, weights in layers))]

        def log_p():
            first, *others = (table / table.sum(-1, keepdims=True) for table in tables)
            joint = latent_joint(first, [(children, w) for (children, _), w in zip(layers, others, strict=True)])
            return np.frompyfunc(mpmath.log, 1, 1)(marginals(joint, x, observed))

        base, step = log_p(), mpmath.mpf(10) ** -30
        possible = base > -math.inf
        gradients = [np.zeros(table.shape) for table in tables]
        for table, gradient in zip(tables, gradients, strict=True):
            for place, weight in np.ndenumerate(table.copy()):
                table[place] = weight * mpmath.exp(step)
                gradient[place] = ((log_p()[possible] - base[possible]) * upstream[possible]).sum() / step
                table[place] = weight
    return base.astype(float), [gradient.swapaxes(1, 2) for gradient in gradients]


@cache
def case(name):
    circuit, rng = random_circuit(**CASES[name]), np.random.default_rng(0)
    x = rng.integers(circuit.categories, size=(8, circuit.variables))
    observed, upstream = rng.random(x.shape) < 0.8, rng.uniform(-1, 1, (len(x), circuit.heads))
    return circuit, x, observed, upstream, *finite_differences(circuit, x, observed, upstream)


def gradients_of(circuit, x, upstream, *arguments, **options):
    log_p = pcnum.log_likelihood(circuit, x, *arguments, **options)
    return torch.autograd.grad(log_p, list(circuit.parameters()), torch.tensor(upstream).to(log_p).view(log_p.shape))


def gradient_tolerance(circuit, scheme, dtype, log_p, upstream):
    """An edge's flow is at most 1, and is a ratio of two values, carried by a pass as long as the forward one.

    That makes three times the error of a value. The softmax takes a difference of two such flows.
    """
    return 6 * (np.abs(upstream) * tolerance(circuit, scheme, dtype, log_p)).sum()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("dtype", "path"), [("float64", "auto"), ("float32", "plain"), ("float32", "auto")])
@each_scheme
def test_gradients_agree_with_finite_differences(scheme, dtype, path, device):
    for name in CASES:
        circuit, x, observed, upstream, log_p, expected = case(name)
        allowed = gradient_tolerance(circuit, scheme, getattr(torch, dtype), log_p, upstream)
        gradients = gradients_of(circuit, x, upstream, scheme, dtype, observed, path=path, device=device)
        for gradient, truth, logits in zip(gradients, expected, circuit.parameters(), strict=True):
            assert_within(gradient, truth, allowed)
            assert (gradient[logits == -math.inf] == 0).all()


def test_the_cases_hold_possible_and_impossible_inputs():
    log_p = case("zeros")[4]
    assert (log_p == -math.inf).any() and np.isfinite(log_p).any()


def one_leaf():
    """p(x) = (1/4, 3/4) under a root that mixes two such components evenly."""
    return pcnum.Circuit.from_arrays([[[0.25, 0.75]] * 2], [([[0]], [[[0.5, 0.5]]])])


@each_path
@each_dtype
@each_scheme
def test_the_gradient_of_many_inputs_neither_stalls_nor_overflows(scheme, dtype, path):
    """A running sum in bfloat16 stops growing at 256 times its term, and one in float16 ends at 65504."""
    count, circuit = 2**16, one_leaf()
    leaves, root = gradients_of(circuit, np.zeros((count, 1), int), np.ones(count), scheme, dtype, path=path)
    summing = count * min(torch.finfo(dtype).eps / 2, 2.0**-24)
    allowed = tolerance(circuit, scheme, dtype, math.log(0.25)) + summing  # with one leaf, a flow is just a value
    assert_within(leaves / count, np.array([[[3 / 8] * 2, [-3 / 8] * 2]]), allowed)
    assert_within(root / count, np.zeros((1, 2, 1)), allowed)


@each_path
@each_dtype
@each_scheme
def test_impossible_and_unobserved_inputs_add_nothing(scheme, dtype, path):
    circuit = pcnum.Circuit.from_arrays([[[0, 1]] * 2, [[0.3, 0.7], [0.6, 0.4]]], [([[0, 1]], [[[0.2, 0.8]]])])
    assert not any(g.any() for g in gradients_of(circuit, [[0, 1]], [1.0], scheme, dtype, path=path))
    leaves, _ = gradients_of(circuit, [[1, 1]], [1.0], scheme, dtype, [True, False], path=path)
    assert not leaves.any()


@each_path
def test_gradients_accumulate_and_skip_frozen_tables(path):
    circuit, x = pcnum.Circuit.random(pcnum.table_tree(4), 2, 2), [[0, 1, 1, 0]]
    expected = gradients_of(circuit, x, [1.0], path=path)
    circuit.leaves.logits.requires_grad_(False)
    for _ in range(2):
        pcnum.log_likelihood(circuit, x, path=path).sum().backward()
    assert circuit.leaves.logits.grad is None
    assert torch.equal(circuit.tables[1].logits.grad, 2 * expected[1])


def test_the_backward_pass_sees_the_inputs_and_weights_of_the_forward_pass():
    circuit, x, observed = one_leaf(), np.zeros((1, 1), int), np.ones(1, bool)
    log_p = pcnum.log_likelihood(circuit, x, dtype=torch.float64, observed=observed)
    x[:], observed[:] = 1, False
    log_p.backward(retain_graph=True)
    assert circuit.leaves.logits.grad[0, 0, 0] > 0
    with torch.no_grad():
        circuit.leaves.logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        log_p.backward()


@each("dtype", [torch.float64, torch.float32])
@each_scheme
def test_blocks_bound_the_walk_and_change_no_result(scheme, dtype, monkeypatch):
    circuit, x, observed, upstream, log_p, expected = case("heads")
    tables = [table.logits for table in circuit.tables]
    widest = max(tables[0][:, 0].numel(), *((t if scheme.per_edge else t[:, 0]).numel() for t in tables[1:]))
    monkeypatch.setattr(plain, "block_rows", lambda values, device: 3 * widest // values)
    batches = []

    class Watched(type(scheme)):
        def leaf(self, stored):
            batches.append(parts(stored)[0].shape[1])
            return super().leaf(stored)

    watched = Watched(**vars(scheme))
    values = pcnum.log_likelihood(circuit, x, watched, dtype, observed)
    assert batches == [3, 3, 2]
    assert_within(values, log_p, tolerance(circuit, scheme, dtype, log_p))
    for gradient, truth in zip(gradients_of(circuit, x, upstream, watched, dtype, observed), expected, strict=True):
        assert_within(gradient, truth, gradient_tolerance(circuit, scheme, dtype, log_p, upstream))
    assert max(batches) == 3


@each("dtype", [torch.bfloat16, torch.float16])
@each_scheme
def test_an_inputs_values_do_not_depend_on_its_neighbours(scheme, dtype):
    circuit = random_circuit(5, variables=5, components=2, categories=2, zeros=0.2)
    x = all_states(circuit)
    together = parts(pcnum.layer_values(circuit, x, scheme, dtype=dtype)[-1])
    for row in (0, 13, 31):
        alone = parts(pcnum.layer_values(circuit, x[row, None], scheme, dtype=dtype)[-1])
        assert all(torch.equal(a[:, 0], b[:, row]) for a, b in zip(alone, together, strict=True))
