"""A circuit as a torch module: calls, state dicts and the default device."""

import copy
import inspect

import numpy as np
import pytest
import safetensors.torch
import torch
from circuits import all_states, random_arrays, random_circuit
from torch import nn

import pcnum


def on_tree(kind, seed=0, components=3):
    return pcnum.Circuit.random(pcnum.image_tree(4, 4, kind), components, 2, seed)


def rat(seed=0, **options):
    return pcnum.rat_spn(8, 2, depth=2, repetitions=2, sums=2, leaves=2, seed=seed, **options)


def of_kind(kind):
    return pcnum.Circuit.from_arrays([[[0.5, 0.5]], [[0.2, 0.8]]], [([[0, 1]], [[[1.0]]], kind)])


def logits_alone(circuit):
    """A state dict as the first release made it."""
    return {name: tensor.detach().clone() for name, tensor in circuit.named_parameters()}


def score(circuit):
    return circuit(all_states(circuit), pcnum.EdgeLogSumExp(), torch.float64)


def assert_refused(module, state, cause, **options):
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=cause) as caught:
        module.load_state_dict(state, **options)
    assert isinstance(caught.value, RuntimeError)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_call_is_log_likelihood():
    circuit = random_circuit(0, variables=3, components=2, categories=2)
    x, observed = all_states(circuit), [True, False, True]
    assert torch.equal(circuit(x, path="plain"), pcnum.log_likelihood(circuit, x, path="plain"))
    arguments = x, pcnum.Linear(), torch.float16, observed
    assert torch.equal(circuit(*arguments), pcnum.log_likelihood(circuit, *arguments))
    names = list(inspect.signature(pcnum.log_likelihood).parameters)
    assert list(inspect.signature(circuit.forward).parameters) == names[1:]


PAIRS = {
    "tree": lambda: (on_tree("neighbor"), on_tree("cross", 1)),
    "kinds": lambda: (of_kind("outer"), of_kind("elementwise")),
    "scopes": lambda: (rat(0), rat(1)),
    "variance range": lambda: (rat(), rat(variance_range=(0.5, 2))),
}


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
@pytest.mark.parametrize("aspect", PAIRS)
def test_a_state_of_another_structure_is_refused_and_changes_nothing(aspect, options):
    ours, theirs = PAIRS[aspect]()
    assert_refused(ours, theirs.state_dict(), f"differs in its {aspect}", **options)
    assert_refused(ours, {name: tensor.half() for name, tensor in theirs.state_dict().items()}, aspect, **options)
    assert_refused(nn.Sequential(ours), nn.Sequential(theirs).state_dict(), aspect, **options)


@pytest.mark.parametrize("make", [nn.Module.state_dict, logits_alone])
def test_a_fault_half_way_changes_nothing(make):
    ours, state = on_tree("neighbor"), make(on_tree("neighbor", 1))
    for strict in (True, False):
        assert_refused(ours, state | {"inner.2.logits": torch.zeros(2, 3, 4)}, "size mismatch", strict=strict)
        assert_refused(ours, state | {"inner.2.logits": [1.0]}, "size mismatch", strict=strict)
        assert_refused(ours, state | {"inner.9.logits": torch.zeros(1)}, "inner.9", strict=strict)
        assert_refused(ours, state | {"inner.3.correction": torch.zeros(1, 3, 1)}, "near 1", strict=strict)
    del state["inner.2.logits"]
    assert_refused(ours, state, "Missing keys.*inner.2.logits")
    outcome = ours.load_state_dict(state | {"inner.1.other": torch.zeros(1)}, strict=False)
    assert (outcome.missing_keys, outcome.unexpected_keys) == (["inner.2.logits"], ["inner.1.other"])


@pytest.mark.parametrize("assign", [False, True])
def test_corrections_come_and_go_with_the_state(assign, tmp_path):
    leaves, layers = random_arrays(0, variables=4, components=2, categories=2, spread=100)
    given = pcnum.Circuit.from_arrays(leaves, layers)
    tree = pcnum.Tree(4, tuple(children for children, _ in layers))
    bare = pcnum.Circuit(tree, [(torch.zeros_like(table.logits), None) for table in given.tables])
    target = copy.deepcopy(bare)
    safetensors.torch.save_file(given.state_dict(), tmp_path / "a")
    torch.save(bare.state_dict(), tmp_path / "b")
    target.load_state_dict(safetensors.torch.load_file(tmp_path / "a"), assign=assign)
    assert np.array_equal(target.to_arrays()[0], given.to_arrays()[0]) and torch.equal(score(target), score(given))
    target.load_state_dict(torch.load(tmp_path / "b", weights_only=True), assign=assign)
    assert (target.to_arrays()[0] == 0.5).all()


def test_a_state_of_logits_alone_loads_strictly():
    given = random_circuit(0, variables=4, components=2, categories=2, spread=100)
    target, parent = copy.deepcopy(given), nn.Sequential(copy.deepcopy(given))
    for module, source in [(target, given), (parent, nn.Sequential(given))]:
        for parameter in module.parameters():
            parameter.data.zero_()
        with pytest.warns(UserWarning, match="only its shapes were checked"):
            assert module.load_state_dict(logits_alone(source)) == ([], [])
    assert torch.equal(score(target), score(given)) and torch.equal(score(parent[0]), score(given))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_states_can_be_cast_and_averaged(dtype):
    ours, states = on_tree("cross"), [on_tree("cross", seed).state_dict() for seed in (1, 2, 3)]
    mean = {name: torch.stack([state[name] for state in states]).mean(0).to(dtype) for name in states[0]}
    ours.load_state_dict(mean)
    assert torch.equal(ours.leaves.logits, mean["leaves.logits"].float())


@pytest.mark.filterwarnings("error")
def test_a_state_whose_every_tensor_was_scaled_is_still_checked():
    ours = on_tree("cross")
    scaled = {name: 0.3 * tensor + 1 for name, tensor in ours.state_dict().items()}
    ours.load_state_dict(scaled)
    assert torch.equal(ours.leaves.logits, scaled["leaves.logits"])
    with pytest.raises(ValueError, match="differs in its tree"):
        on_tree("neighbor").load_state_dict(scaled)
    with pytest.raises(ValueError, match="has been altered"):
        ours.load_state_dict({name: tensor.square() for name, tensor in scaled.items()})


def test_functional_call_takes_a_state_dict_and_leaves_the_circuit_alone():
    ours, theirs, x = on_tree("cross"), on_tree("cross", 1), np.eye(16, dtype=int)
    before = ours(x, path="plain")
    for state in (theirs.state_dict(), logits_alone(theirs)):
        assert torch.equal(torch.func.functional_call(ours, state, (x,), {"path": "plain"}), theirs(x, path="plain"))
    assert torch.equal(ours(x, path="plain"), before) and not torch.equal(before, theirs(x, path="plain"))


@pytest.mark.parametrize("make", [rat, lambda: on_tree("cross"), lambda: of_kind("outer")])
def test_the_default_device_changes_no_draw(make, tmp_path):
    with torch.device("meta"):  # a tensor that is made without a device has no values here
        make().save(tmp_path / "circuit")
        found = pcnum.Circuit.load(tmp_path / "circuit").state_dict()
    torch.testing.assert_close(found, make().state_dict(), rtol=0, atol=0)
