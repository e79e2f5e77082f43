"""Work and memory grow linearly with a chain's depth. They are counted, never timed."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pcnum
from pcnum.bench import features
from pcnum.referee.probe import variable_table


class Written(TorchDispatchMode):
    """Counts the numbers in the new tensors that torch makes, in backward passes too."""

    numbers = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if not function.is_view and not function._schema.is_mutable:
            self.numbers += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def numbers_written(call):
    with Written() as counter:
        call()
    return counter.numbers


def lines_run(call):
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("count", [lines_run, numbers_written])
@pytest.mark.parametrize("leaves", features.LEAVES)
def test_each_step_adds_as_much_work_as_the_one_before(leaves, count, tmp_path):
    """Counts are exact, so short chains are enough: a term in the square of the depth shows in second differences."""
    for call in features.chain_operations(leaves, 2, 2, tmp_path).values():
        call()  # imports and compiles
    work = [
        {name: count(call) for name, call in features.chain_operations(leaves, steps, 2, tmp_path).items()}
        for steps in (8, 24, 40)
    ]
    bends = {name: (work[2][name] - work[1][name]) / max(1, work[1][name] - work[0][name]) for name in work[0]}
    assert {name: bend for name, bend in bends.items() if bend > 1.02} == {}


def shared_chain(steps):
    """Each step mixes two partitions, which share the step before."""
    shape = (2 * steps, 1, 1)
    leaves = pcnum.Gaussians(np.arange(2 * steps)[:, None] // 2, np.zeros(shape), np.ones(shape))
    layers = [([[[0], [1]]], [[[0.5, 0.5]]], "mixture")]
    for step in range(1, steps):
        before = 2 * steps + step - 1
        layers.append(([[[2 * step, before], [before, 2 * step + 1]]], [[[0.5, 0.5]]], "mixture"))
    return leaves, layers


@pytest.mark.parametrize("make", [shared_chain, lambda steps: features.chain("gaussian", steps, 2)])
def test_building_a_chain_takes_linear_memory(make):
    def peak(steps):
        arrays = make(steps)
        tracemalloc.start()
        try:
            circuit = pcnum.Circuit.from_arrays(*arrays)
            variable_table(circuit, np.ones(circuit.starts[-1]))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) < 4.5 * peak(200)


def test_a_chain_deeper_than_the_recursion_limit_matches_the_forward_algorithm():
    steps = sys.getrecursionlimit() + 50
    leaves, layers = features.chain("categorical", steps, 2)
    x, message, expected = np.random.default_rng(0).integers(2, size=steps), np.ones(2), 0.0
    for emission, (_, transition), symbol in zip(leaves, layers, x, strict=True):
        message = transition[0] @ (message * emission[:, symbol])
        expected += np.log(message.sum())
        message /= message.sum()
    circuit = pcnum.Circuit.from_arrays(leaves, layers)
    log_p = circuit(x[None], pcnum.LogSumExp(), torch.float64)
    assert log_p.item() == pytest.approx(expected, abs=1e-9)
    assert torch.autograd.grad(log_p, circuit.leaves.logits)[0].abs().amax((1, 2)).min() > 0


@st.composite
def graphs(draw):
    """A few leaves under mixtures of any earlier regions: most are not smooth, or not decomposable."""
    scopes = draw(st.lists(st.integers(0, 2), min_size=2, max_size=4))
    regions = []
    for number in range(len(scopes), len(scopes) + draw(st.integers(1, 3))):
        arity = draw(st.integers(1, 3))
        partition = st.lists(st.integers(0, number - 1), min_size=arity, max_size=arity, unique=arity <= number)
        regions.append(draw(st.lists(partition, min_size=1, max_size=2)))
    used = {child for region in regions for partition in region for child in partition}
    orphans = sorted(set(range(len(scopes) + len(regions))) - used)
    return scopes, [*regions, draw(st.sampled_from([[orphans], [[orphan] for orphan in orphans]]))]


@given(graphs())
def test_the_check_of_scopes_agrees_with_sets(graph):
    variables, regions = graph
    scopes, valid = [{variable} for variable in variables], True
    for region in regions:
        held = [sorted(variable for child in partition for variable in scopes[child]) for partition in region]
        valid &= all(one == sorted(set(held[0])) for one in held)
        scopes.append(set(held[0]))
    shape = (len(variables), 1, 1)
    leaves = pcnum.Gaussians(np.array(variables)[:, None], np.zeros(shape), np.ones(shape))
    layers = [([region], np.full((1, 1, len(region)), 1 / len(region)), "mixture") for region in regions]
    if not valid or scopes[-1] != set(range(len(scopes[-1]))):
        with pytest.raises(ValueError, match="not smooth|not decomposable|no leaf holds"):
            pcnum.Circuit.from_arrays(leaves, layers)
        return
    contributions, expected = np.arange(1.0, len(scopes) + 1), np.zeros(len(scopes[-1]))
    for scope, contribution in zip(scopes, contributions, strict=True):
        expected[list(scope)] += contribution / len(scope)
    found = variable_table(pcnum.Circuit.from_arrays(leaves, layers), contributions)
    np.testing.assert_allclose(found["contribution"], expected)
