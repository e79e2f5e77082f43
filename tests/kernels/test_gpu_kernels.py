"""Each GPU kernel against its twin: on CUDA, or on the CPU when `gpu_interpret.py` runs this file."""

import copy
import functools
import math
import os
import sys
import warnings
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from circuits import assert_within, each, exact_joint, logs, marginals, random_circuit, tolerance

import pcnum
from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.schemes import BinaryScaled
from pcnum.arithmetic.walk import parts
from pcnum.kernels.gpu import backward, driver, forward, selfcheck, update
from pcnum.kernels.gpu.driver import GpuEvaluator, GpuStepper
from pcnum.kernels.gpu.selfcheck import SCHEMES, U, compare_flows, compare_steps, compare_values
from pcnum.kernels.gpu.workspace import Wiring, Workspace
from pcnum.kernels.step import Adam

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else [pytest.mark.cuda]
each_scheme = each("scheme", SCHEMES)


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """In this mode torch.empty is full of NaN, so reading what no kernel wrote shows."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def make(seed=0, variables=3, components=7, categories=5, **options):
    return random_circuit(seed, variables=variables, components=components, categories=categories, **options).to(DEVICE)


def draw(circuit, batch, seed=0):
    """Codes, some of which marginalise."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(circuit.categories + 1, (batch, circuit.variables), generator=generator, dtype=torch.int32)


def signed(circuit, batch):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, circuit.heads, generator=generator, dtype=torch.float64).to(DEVICE)


def trainable(circuit):
    """float32 logits with no correction."""
    tree = pcnum.Tree(circuit.variables, tuple(layer.child_regions for layer in circuit.layers))
    return pcnum.Circuit(tree, [(table.logits.detach().float(), None) for table in circuit.tables])


def start(circuit, scheme=SCHEMES[1]):
    result = GpuStepper(circuit, scheme, Adam.start(circuit, 0.05))
    result.reset()
    return result


def state(steps):
    return [
        t.detach().clone() for t in (*(table.logits for table in steps.tables), *steps.adam.first, *steps.adam.second)
    ]


def same(ours, theirs):
    return all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in zip(ours, theirs, strict=True))


@each_scheme
@pytest.mark.parametrize(("components", "batch"), [(1, 3), (7, 1), (100, 33), (256, 2), (300, 1)])
def test_values(scheme, components, batch):
    circuit = make(variables=2, components=components, zeros=0.2, heads=2)
    compare_values(circuit, scheme, draw(circuit, batch))


@pytest.mark.parametrize("seed", range(8))
def test_values_and_flows_on_any_structure(seed):
    circuit = make(seed, variables=7, components=5, categories=3, zeros=0.4, heads=1 + seed % 3, ragged=True)
    codes, scheme = draw(circuit, 6, seed), SCHEMES[seed % 4]
    compare_values(circuit, scheme, codes)
    compare_flows(circuit, scheme, codes, signed(circuit, 6))


@each_scheme
def test_root_is_near_the_exact_marginal(scheme):
    circuit = make(2, variables=4, components=3, categories=3, zeros=0.5, heads=2)
    codes = draw(circuit, 30)
    expected = logs(marginals(exact_joint(circuit), codes.numpy(), codes.numpy() < 3))
    assert np.isneginf(expected).any() and np.isfinite(expected).any()
    log_p = GpuEvaluator(circuit, scheme).root(codes)
    assert log_p.dtype == torch.float64
    assert_within(log_p, expected, tolerance(circuit, scheme, torch.float32, expected))


@each_scheme
def test_layer_takes_the_values_that_it_is_given(scheme):
    circuit = make(3, variables=6, ragged=True)
    evaluator = GpuEvaluator(circuit, scheme)
    values = evaluator.values(draw(circuit, 2))
    evaluator.values(draw(circuit, 2, seed=1))  # must not overwrite the earlier result
    for number in range(1, len(values)):
        result = evaluator.layer(number, values[:number])
        assert type(result) is type(values[number]) and same(parts(result), parts(values[number]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_are_rounded_once_and_power_of_two_rounds_nothing(dtype):
    circuit = make(components=20, categories=9, spread=40).to(dtype)
    with torch.no_grad():
        circuit.leaves.logits[0, 0] = circuit.leaves.logits[0, 1:].amax(0) - 100  # subnormal in every component
    codes, scheme = draw(circuit, 8), pcnum.PowerOfTwo()
    codes[0, 0] = 0
    ours = GpuEvaluator(circuit, scheme).values(codes)[0]
    assert ours.exponent.min() < -126
    assert same(ours, next(PlainEvaluator(circuit, scheme, torch.float32).values(codes)))


@pytest.mark.parametrize("terms", [16, 256])
def test_compensated_sum_keeps_what_a_running_sum_drops(terms):
    """After the first term, each is below half the sum's last place."""
    weights = np.full((1, 1, terms), 0.9 * U / 2)
    weights[..., 0] = 1 - weights[..., 1:].sum()
    circuit = pcnum.Circuit.from_arrays(np.ones((1, terms, 1)), [([[0]], weights)]).to(DEVICE)
    evaluator = GpuEvaluator(circuit, pcnum.PowerOfTwo())
    ones = BinaryScaled(torch.ones(1, 1, terms, device=DEVICE), torch.zeros(1, 1, 1, dtype=torch.int32, device=DEVICE))
    result = evaluator.layer(1, [ones])
    exact = sum(map(Fraction, evaluator.stored[1].flatten().tolist()))
    # One rounding at the end, and a running sum of `terms` low parts that add up to less than 2**-11.
    assert abs(Fraction(result.mantissa.item() * 2.0 ** result.exponent.item()) - exact) <= U * (1 + terms * 2**-11)


@pytest.mark.parametrize(("components", "categories", "batch"), [(1, 1, 2), (7, 256, 1), (100, 40, 33), (256, 2, 2)])
def test_flows(components, categories, batch):
    circuit = make(variables=2, components=components, categories=categories, zeros=0.2, heads=3)
    compare_flows(circuit, pcnum.NoFlo(), draw(circuit, batch), signed(circuit, batch))


@pytest.mark.parametrize("size", [0, 1e-60, 1e60])
def test_flows_take_an_upstream_beyond_float32(size):
    circuit = make()
    compare_flows(circuit, pcnum.NoFlo(), draw(circuit, 3), size * signed(circuit, 3))


def test_flows_add_over_blocks():
    circuit = make()
    evaluator, codes, upstream = GpuEvaluator(circuit, pcnum.NoFlo()), draw(circuit, 5), signed(circuit, 5)
    blocks = [(codes[:4], upstream[:4]), (codes[4:], upstream[4:])]
    for both, *apart in zip(evaluator.flows(blocks), *(evaluator.flows([block]) for block in blocks), strict=True):
        assert torch.equal(both, sum(apart))


@each_scheme
def test_impossible_inputs_and_marginalised_leaves_count_for_nothing(scheme):
    circuit = make()
    with torch.no_grad():
        circuit.leaves.logits[0, 0] = -math.inf
    evaluator, codes = GpuEvaluator(circuit, scheme), torch.tensor([[1, 5, 2], [0, 1, 1]], dtype=torch.int32)
    upstream = torch.tensor([[1], [math.nan]], dtype=torch.float64, device=DEVICE)
    flows = evaluator.flows([(codes, upstream)])
    assert all(map(torch.equal, flows, evaluator.flows([(codes[:1], upstream[:1])])))
    assert flows[0][0].any() and not flows[0][1].any()


@each_scheme
def test_a_subnormal_sum_has_a_finite_gradient(scheme):
    circuit = pcnum.Circuit.from_arrays([[[1, 0], [0, 1]]], [([[0]], [[[1, 2.0**-145]]])]).to(DEVICE)
    codes, upstream = torch.ones(1, 1, dtype=torch.int32), torch.ones(1, 1, dtype=torch.float64, device=DEVICE)
    leaves, root = GpuEvaluator(circuit, scheme).flows([(codes, upstream)])
    assert leaves.flatten().tolist() == [0, 0, 0, 1] and root.flatten().tolist() == [0, 1]


@each_scheme
def test_steps(scheme):
    circuit = trainable(make(1, variables=4, zeros=0.1, ragged=True))
    compare_steps(circuit, scheme, [draw(circuit, batch, seed) for seed, batch in enumerate([5, 5, 1, 5])])


@pytest.mark.parametrize(("components", "categories", "batch"), [(1, 1, 2), (2, 300, 3), (100, 3, 33)])
def test_steps_at_awkward_sizes(components, categories, batch):
    circuit = trainable(make(variables=2, components=components, categories=categories))
    compare_steps(circuit, pcnum.NoFlo(), [draw(circuit, batch, seed) for seed in range(2)])


@each("scheme", SCHEMES[:3])
@pytest.mark.parametrize(("table", "logit"), [(0, -math.inf), (0, math.inf), (-1, math.nan)])
def test_a_loss_that_is_not_finite_changes_nothing(scheme, table, logit):
    circuit = trainable(make(variables=2))
    steps, codes = start(circuit, scheme), torch.zeros(2, 2, dtype=torch.int32)
    assert math.isfinite(steps.step(codes))
    with torch.no_grad():
        circuit.tables[table].logits[0, 0] = logit
    before = state(steps)
    assert not math.isfinite(steps.step(codes))
    assert same(state(steps), before) and steps.adam.steps == 1


def test_a_resumed_run_is_the_same_bit_for_bit():
    circuit = trainable(make(variables=2))
    batches = [draw(circuit, batch, seed) for seed, batch in enumerate([3, 1, 3, 2, 1])]
    steps = start(circuit)
    for codes in batches[:2]:
        steps.step(codes)
    resumed = GpuStepper(copy.deepcopy(circuit), steps.scheme, copy.deepcopy(steps.adam))
    resumed.reset()
    assert [steps.step(codes) for codes in batches[2:]] == [resumed.step(codes) for codes in batches[2:]]
    assert same(state(steps), state(resumed))


@pytest.mark.parametrize("moved", [False, True])
def test_a_step_sees_new_weights(moved):
    circuit, other = trainable(make(variables=2)), trainable(make(variables=2))
    steps, codes = start(circuit), draw(circuit, 3)
    steps.step(codes)
    for table, new in zip(circuit.tables, other.tables, strict=True):
        if moved:
            table.logits.data = new.logits.detach().clone()
        else:
            table.logits.data.copy_(new.logits.detach())
    fresh = GpuStepper(other, steps.scheme, copy.deepcopy(steps.adam))
    assert steps.step(codes) == fresh.step(codes)
    assert same(state(steps), state(fresh))


def test_a_step_refuses_logits_transposed_where_they_lie():
    circuit = trainable(make(variables=2, categories=7))
    steps, codes = start(circuit), draw(circuit, 1)
    steps.step(codes)
    circuit.leaves.logits.data = circuit.leaves.logits.data.mT
    with pytest.raises(ValueError, match="contiguous float32"):
        steps.step(codes)


def test_fit_and_log_likelihood_run_on_the_kernels(monkeypatch):
    """The interpreter's tensors are on the CPU, so there the GPU's classes stand in for the CPU's."""
    stand_in = SimpleNamespace(CpuEvaluator=GpuEvaluator, CpuStepper=GpuStepper, CpuCounter=lambda *_, **__: None)
    monkeypatch.setitem(sys.modules, "pcnum.kernels.cpu.driver", stand_in)
    circuit = trainable(make(variables=2))
    x, scheme = draw(circuit, 8) % 2, pcnum.NoFlo()
    history = pcnum.fit(circuit, x, batch_size=5, epochs=2, validation=0.25, path="fast", progress=False)
    assert set(history["path"]) == {"fast"} and history["train_bpd"][1] < history["train_bpd"][0]

    def results(dtype, path):
        mean = pcnum.log_likelihood(circuit, x, scheme, dtype, path=path).mean()
        return mean, *torch.autograd.grad(mean, list(circuit.parameters()))

    allowed = 2 * selfcheck.flow_error(circuit, scheme, x)  # a gradient has two terms, each at most 1
    for ours, theirs in zip(results(torch.float32, "fast"), results(torch.float64, "plain"), strict=True):
        assert_within(ours, theirs.detach().cpu().numpy(), allowed)


def test_a_step_invalidates_what_autograd_saved():
    circuit = trainable(make(variables=2))
    steps, codes = start(circuit), draw(circuit, 1)
    for _ in range(2):
        squares = [table.logits.square().sum() for table in circuit.tables]
        steps.step(codes)
        for square in squares:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                square.backward()


def test_refusals():
    circuit = make()
    with pytest.raises(ValueError, match="contiguous float32"):
        start(circuit)
    with pytest.raises(ValueError, match="do not serve Linear"):
        GpuEvaluator(circuit, pcnum.Linear()).root(draw(circuit, 1))
    with pytest.raises(ValueError, match="GB of memory"):
        Workspace(Wiring(circuit), pcnum.NoFlo(), 10**12)
    with torch.no_grad():
        circuit.tables[-1].logits[0, 0] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        GpuEvaluator(circuit, pcnum.NoFlo()).root(draw(circuit, 1))


@pytest.mark.parametrize("backward", [False, True])
def test_the_workspace_is_as_large_as_announced(backward):
    wiring = Wiring(make(variables=9, ragged=True))
    space = Workspace(wiring, pcnum.NoFlo(), 3, backward=backward)
    buffers = [buffer for group in vars(space).values() if isinstance(group, dict) for buffer in group.values()]
    assert sum(buffer.nbytes for buffer in [space.codes, *buffers]) == 3 * wiring.bytes_per_input(backward=backward)


@pytest.fixture
def unchecked(monkeypatch):
    """A process that has not run the self-check yet. The interpreter gets a short one."""
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    if INTERPRETED:
        monkeypatch.setattr(selfcheck, "self_check", functools.partial(selfcheck.self_check, width=5, batch=4))
        monkeypatch.setattr(selfcheck, "SCHEMES", SCHEMES[1:2])


def test_the_self_check_at_its_real_size(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(selfcheck, "SCHEMES", SCHEMES[2:3])
    selfcheck.self_check(DEVICE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_self_check_leaves_the_caller_alone(unchecked, mode):
    def settings():
        generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(DEVICE.type)
        return [generator.tolist() for generator in generators], modes, torch.get_float32_matmul_precision()

    with mode(), torch.autocast(DEVICE.type):
        before = settings()
        assert selfcheck.obstacle(DEVICE) is None
        assert settings() == before


def test_the_self_check_runs_inside_a_backward_pass(unchecked):
    x, verdicts = torch.ones((), device=DEVICE, requires_grad=True), []
    x.register_hook(lambda _: verdicts.append(selfcheck.obstacle(DEVICE)))
    (2 * x).backward()
    assert verdicts == [None] and x.grad == 2


def to_tf32(tensor):
    tensor.detach().view(torch.int32).bitwise_and_(-(2**13))


def flush(tensor):
    tensor.masked_fill_(tensor < 2.0**-126, 0)


def explode(_):
    raise RuntimeError("ptxas is missing")


FAULTS = {  # the module and its kernel, which argument is spoilt before the launch and how, and what is reported
    "flushed leaves": (forward, "gather_kernel", 1, lambda t: t.requires_grad or flush(t), "layer 0"),
    "TF32 weights": (forward, "layer_kernel", 4, to_tf32, "layer 1"),
    "lost flow": (backward, "flow_kernel", 0, lambda t: t[:, -1].zero_(), "the gradient"),
    "wrong softmax": (update, "softmax_kernel", 0, lambda t: t.detach()[-1, -1].add_(0.5), "a training step"),
    "wrong rate": (update, "adam_kernel", 4, lambda t: t[0].mul_(1.001), "the logits"),
    "no gate": (update, "adam_kernel", 5, lambda t: t.nan_to_num_(posinf=0), "the loss"),
    "no compiler": (forward, "gather_kernel", 0, explode, "could not be compiled or run .*ptxas is missing"),
}


def assert_falls_back(message):
    with pytest.warns(RuntimeWarning, match=f"{message}.*takes the plain path"):
        reason = selfcheck.obstacle(DEVICE)
    with warnings.catch_warnings(action="error"):
        assert reason and selfcheck.obstacle(DEVICE) == reason


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_finds_a_planted_fault(unchecked, monkeypatch, fault):
    module, name, position, spoil, message = FAULTS[fault]
    launch = module.launch

    def faulty(kernel, programs, *arguments, **constants):
        if kernel is getattr(module, name):
            spoil(arguments[position])
        launch(kernel, programs, *arguments, **constants)

    monkeypatch.setattr(module, "launch", faulty)
    assert_falls_back(message)


def test_the_self_check_finds_a_graph_that_does_nothing(unchecked, monkeypatch):
    monkeypatch.setattr(driver, "capture", lambda work, device: lambda: None)
    assert_falls_back("a training step")
