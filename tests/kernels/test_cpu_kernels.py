"""The Numba kernels against their plain twins, in buffers that show any access out of place."""

import copy
import math
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numba
import numpy as np
import psutil
import pytest
import torch
from circuits import assert_within, each, random_circuit, tolerance
from hypothesis import given, settings
from hypothesis import strategies as st

import pcnum
from pcnum.arithmetic.paths import choose_evaluator
from pcnum.arithmetic.plain import PlainEvaluator
from pcnum.arithmetic.walk import map_parts, parts
from pcnum.kernels.cpu import driver, simd, workspace
from pcnum.kernels.cpu.driver import CpuEvaluator, CpuStepper, WalkStepper
from pcnum.kernels.cpu.layout import CHUNK
from pcnum.kernels.cpu.simd import LANES, floats, load, store
from pcnum.kernels.step import BETA_1, Adam
from pcnum.training.steppers import PlainStepper, choose_stepper

U = 2.0**-24
FAST = (pcnum.LogSumExp(), pcnum.NoFlo(), pcnum.PowerOfTwo(), pcnum.PowerOfTwo(compensated=False))
each_fast = each("scheme", FAST)
each_storage = each("storage", [torch.float32, torch.float64])

CASES = {  # the batch, and the arguments of `random_circuit`
    "C=1": (9, {"components": 1}),
    "C=7": (23, {"components": 7}),
    "C=100": (13, {"components": 100}),
    "C=128": (8, {"components": 128, "variables": 4}),
    "C=150": (5, {"components": 150, "variables": 4}),
    "one input": (1, {"components": 17}),
    "one variable": (6, {"components": 3, "variables": 1}),
    "one category": (3, {"components": 3, "categories": 1}),
    "zeros": (40, {"components": 5, "zeros": 0.6}),
    "ragged": (30, {"components": 70, "variables": 12, "ragged": True}),
    "heads": (11, {"components": 6, "heads": 19}),
    "many categories": (2 * CHUNK + 9, {"components": 9, "variables": 3, "categories": 1000}),
    "high arity": (CHUNK + 1, {}),
}
each_case = each("case", CASES)


def make(case, storage=torch.float32):
    """A circuit, and codes of which some are marginalised."""
    batch, sizes = CASES[case]
    if sizes:
        circuit = random_circuit(3, **{"variables": 7, "categories": 5} | sizes)
    else:
        circuit = pcnum.Circuit.random(pcnum.Tree(11, (np.arange(11)[None],), None), 18, 3)
    return stored_as(circuit, storage), random_codes(circuit, batch)


def stored_as(circuit, storage):
    """In float32 the kernels normalise the logits themselves; in float64 they are given rounded weights."""
    if storage == torch.float32:
        for table in circuit.tables:
            table.correction = None
    return circuit.to(storage)


def random_codes(circuit, batch, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(circuit.categories, size=(batch, circuit.variables), dtype=np.int32)
    codes[rng.random(codes.shape) < 0.15] = circuit.categories
    return torch.from_numpy(codes)


def truth(circuit):
    """Its errors are 2^-29 of those allowed here, and it never underflows."""
    return PlainEvaluator(circuit, pcnum.EdgeLogSumExp(), torch.float64)


def assert_logs_close(circuit, scheme, actual, expected):
    assert_within(actual, expected.numpy(), tolerance(circuit, scheme, torch.float32, expected.numpy()))


def flow_tolerance(circuit, scheme, codes, upstream):
    """A bound on the sum of the errors of one region's flows.

    An input's flows through a region are a posterior, which the forward errors move by at most twice the error of
    log p. On the way down, each layer adds a sum over its outputs, two over the batch, and four more roundings.
    """
    log_p = truth(circuit).root(codes).numpy()
    backward = U * sum(table.logits.shape[2] + 2 * len(codes) + 4 for table in circuit.tables)
    return float((upstream.abs().numpy() * (2 * tolerance(circuit, scheme, torch.float32, log_p) + backward)).sum())


def assert_regions_close(actual, expected, allowed):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert_within((ours - theirs).abs().sum((1, 2)), np.zeros(len(ours)), allowed)


def assert_flows_close(circuit, scheme, blocks):
    allowed = flow_tolerance(circuit, scheme, *map(torch.cat, zip(*blocks, strict=True)))
    actual = CpuEvaluator(circuit, scheme).flows(blocks)
    assert_regions_close(actual, truth(circuit).flows(blocks), allowed)
    for flows, table in zip(actual, circuit.tables, strict=True):
        assert not flows[table.logits == -math.inf].any()


def random_upstream(circuit, codes):
    return torch.from_numpy(np.random.default_rng(1).standard_normal((len(codes), circuit.heads)))


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def all_parts(values):
    return [part for value in values for part in parts(value)]


def state(stepper):
    """A copy of the logits and both moments."""
    logits = [table.logits for table in stepper.circuit.tables]
    return [tensor.detach().clone() for tensor in (*logits, *stepper.adam.first, *stepper.adam.second)]


def start(circuit, scheme, path="auto", lr=0.05):
    stepper = choose_stepper(circuit, scheme, torch.float32, Adam.start(circuit, lr), path)
    stepper.reset()
    return stepper


@pytest.fixture(autouse=True)
def guarded_buffers(monkeypatch):
    """Every buffer starts as NaN and lies between two margins, which must be untouched when the test ends."""
    poison, margin, margins = 0x7FFBAD00, 1024, []

    def guarded(*shape, dtype=torch.float32):
        words = torch.full((math.prod(shape) * dtype.itemsize // 4 + 2 * margin,), poison, dtype=torch.int32)
        margins.extend([words[:margin].numpy(), words[-margin:].numpy()])
        return words[margin:-margin].view(dtype).view(shape)

    monkeypatch.setattr(workspace, "_buffer", guarded)
    yield
    assert all((words == poison).all() for words in margins), "a kernel wrote outside its buffer"


@pytest.fixture
def set_threads(monkeypatch):
    """Sets the thread count, and makes even the smallest circuit use it all."""
    before = torch.get_num_threads()
    monkeypatch.setattr(workspace, "_WORK_PER_THREAD", 1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


# Evaluation


@each_case
@each_fast
@each_storage
def test_the_root_and_every_layer_are_within_the_bound(case, scheme, storage):
    circuit, codes = make(case, storage)
    fast, exact = CpuEvaluator(circuit, scheme), truth(circuit)
    values, twins = fast.values(codes), list(PlainEvaluator(circuit, scheme, torch.float32).values(codes))
    assert [type(value) for value in values] == [type(twin) for twin in twins]
    assert [(p.shape, p.dtype) for p in all_parts(values)] == [(p.shape, p.dtype) for p in all_parts(twins)]
    for value, expected in zip(values, exact.values(codes), strict=True):
        assert_logs_close(circuit, scheme, scheme.read(value), expected)
    assert torch.equal(fast.root(codes), scheme.read(values[-1])[0])
    if scheme != pcnum.LogSumExp():
        assert torch.equal(values[0].mantissa, twins[0].mantissa)


@each_fast
def test_zeros_and_marginals_agree_with_mpmath(scheme):
    circuit, codes = make("zeros")
    x, observed = codes % circuit.categories, codes < circuit.categories
    exact = pcnum.reference_log_likelihood(circuit, x, observed=observed)
    expected = torch.tensor([float(log_p) for log_p in exact], dtype=torch.float64)
    assert expected.isfinite().any() and expected.isinf().any()
    assert_logs_close(
        circuit, scheme, pcnum.log_likelihood(circuit, x, scheme, observed=observed, path="fast"), expected
    )


@each_case
@each_fast
def test_a_layer_alone_computes_from_the_values_it_is_given(case, scheme):
    circuit, codes = make(case)
    fast, wide = CpuEvaluator(circuit, scheme), PlainEvaluator(circuit, scheme, torch.float64)
    own = fast.values(codes)
    foreign = list(PlainEvaluator(circuit, scheme, torch.float32).values(random_codes(circuit, 10, seed=5)))
    widened = [map_parts(lambda part: part.double() if part.is_floating_point() else part, v) for v in foreign]
    for number in range(1, len(own)):
        assert same(parts(fast.layer(number, own[:number])), parts(own[number]))
        expected = scheme.read(wide.layer(number, widened[:number]))
        assert_logs_close(circuit, scheme, scheme.read(fast.layer(number, foreign[:number])), expected)


@each("compensated", [True, False])
def test_only_a_compensated_sum_keeps_terms_below_half_its_last_place(compensated):
    weights = np.array([[[1 - 2.0**-18] + [2.0**-26] * 256]])
    circuit = pcnum.Circuit.from_arrays(np.ones((1, 257, 1)), [([[0]], weights)])
    root = pcnum.layer_values(circuit, [[0]], pcnum.PowerOfTwo(compensated=compensated), path="fast")[-1]
    assert math.ldexp(root.mantissa.item(), root.exponent.item()) == (1 if compensated else 1 - 2.0**-18)


@each("case", ["C=7", "zeros", "ragged", "high arity"])
@each_fast
def test_inputs_that_share_rows_have_the_bits_they_have_alone(case, scheme):
    circuit, _ = make(case)
    rng, bases = np.random.default_rng(2), random_codes(circuit, 4)
    codes = bases[rng.integers(4, size=24)]
    codes[np.arange(12), rng.integers(circuit.variables, size=12)] = 0  # half differ from a base in one place at most
    fast = CpuEvaluator(circuit, scheme)
    together, roots = all_parts(fast.values(codes)), fast.root(codes)
    assert fast.space.regions["distinct"][-1] == len(codes.unique(dim=0)) < len(codes)
    for b in range(len(codes)):
        assert same(all_parts(fast.values(codes[b : b + 1])), [part[:, b : b + 1] for part in together])
        assert torch.equal(fast.root(codes[b : b + 1]), roots[b : b + 1])
    assert_flows_close(circuit, scheme, [(codes, random_upstream(circuit, codes))])


@each_fast
def test_blocks_change_no_bit(scheme, monkeypatch):
    circuit, _ = make("C=7")
    x = random_codes(circuit, driver._LARGEST_BLOCK + 1) % circuit.categories
    whole = pcnum.log_likelihood(circuit, x, scheme, path="fast").detach()
    assert_logs_close(circuit, scheme, whole, truth(circuit).root(x)[:, 0])
    monkeypatch.setattr(driver, "_LARGEST_BLOCK", 50)
    assert torch.equal(pcnum.log_likelihood(circuit, x, scheme, path="fast"), whole)


@each_fast
def test_an_evaluator_takes_batches_that_grow_and_shrink(scheme):
    circuit, codes = make("many categories")
    fast, expected = CpuEvaluator(circuit, scheme), CpuEvaluator(circuit, scheme).root(codes)
    for size in (2, CHUNK, 1, CHUNK + 1, 50):
        assert torch.equal(fast.root(codes[-size:]), expected[-size:])


def with_subnormals(storage):
    """At x = (0, 0) a leaf is subnormal, and so are a weight and the root's sum. All are exact in float32."""
    tiny = 2.0**-140
    leaves = np.array([[[tiny, 1], [3 * tiny, 1]], [[0.5, 0.5], [0, 1]]])
    middle = ([[0], [1]], np.stack([np.eye(2)[[0, 0]], np.eye(2)]))
    root = ([[2, 3]], [[[2.0**-149, 1]]])
    circuit = pcnum.Circuit.from_arrays(leaves, [middle, root])
    return stored_as(circuit, storage), torch.zeros(1, 2, dtype=torch.int32), -290 * math.log(2)


@each_fast
@each_storage
def test_subnormals_are_kept_and_their_flows_do_not_overflow(scheme, storage):
    circuit, codes, log_p = with_subnormals(storage)
    assert_logs_close(circuit, scheme, CpuEvaluator(circuit, scheme).root(codes), torch.tensor([[log_p]], dtype=float))
    assert_flows_close(circuit, scheme, [(codes.repeat(50, 1), torch.full((50, 1), 1000.0, dtype=float))])


@each("logit", [math.nan, math.inf, -math.inf])
@each("number", [0, -1])
@each_storage
def test_logits_that_define_no_distribution_are_named(logit, number, storage):
    circuit, codes = make("C=7", storage)
    circuit.tables[number].logits.data[0, slice(None) if logit < 0 else 2, 0] = logit
    with pytest.raises(ValueError, match=rf"region {circuit.starts[:-1][number]} \(layer \d+\), row 0"):
        CpuEvaluator(circuit, pcnum.NoFlo()).root(codes)


# Gradients


@each_case
@each_fast
@each_storage
def test_flows_are_the_expected_counts(case, scheme, storage):
    circuit, codes = make(case, storage)
    assert_flows_close(circuit, scheme, [(codes, random_upstream(circuit, codes))])


@each_fast
@each("scale", [2.0**-80, 1.0, 2.0**80])
def test_flows_add_up_over_blocks_at_any_scale(scheme, scale, monkeypatch):
    monkeypatch.setattr(driver, "_LARGEST_BLOCK", 7)
    circuit, codes = make("C=7")
    upstream, sizes = scale * random_upstream(circuit, codes), [2, 15, 6]
    assert_flows_close(circuit, scheme, list(zip(codes.split(sizes), upstream.split(sizes), strict=True)))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    batch=st.integers(1, 2 * CHUNK + 1),
    scheme=st.sampled_from(FAST),
    sizes=st.fixed_dictionaries(
        {
            "variables": st.integers(1, 9),
            "components": st.integers(1, 140),
            "categories": st.integers(1, 40),
            "heads": st.integers(1, 3),
            "zeros": st.sampled_from([0, 0.5]),
        }
    ),
)
def test_any_sizes_fit_the_buffers(seed, batch, scheme, sizes):
    circuit = stored_as(random_circuit(seed, ragged=True, **sizes), torch.float32)
    codes = random_codes(circuit, batch, seed)
    assert_logs_close(circuit, scheme, CpuEvaluator(circuit, scheme).root(codes), truth(circuit).root(codes))
    assert_flows_close(circuit, scheme, [(codes, random_upstream(circuit, codes))])


# Training


def assert_steps_are_adam(stepper, batches, lr=0.05):
    """Each step's gradient, read from the first moment, is the true one, and moves the logits as torch's Adam does.

    The two are checked apart, since Adam magnifies the error of a gradient near 0 to a step of any size up to lr.
    """
    circuit, scheme, adam = stepper.circuit, stepper.scheme, stepper.adam
    twins = [table.logits.detach().double() for table in circuit.tables]
    optimiser, drift = torch.optim.Adam(twins, lr=lr), [0] * len(twins)
    for count, codes in enumerate(batches, start=1):
        codes = codes[truth(circuit).root(codes)[:, 0].isfinite()]
        log_p, upstream = truth(circuit).root(codes), torch.full((len(codes), 1), 1 / len(codes), dtype=float)
        flows = zip(circuit.tables, truth(circuit).flows([(codes, upstream)]), strict=True)
        gradients = [table.weights().detach() * flow.sum(1, keepdim=True) - flow for table, flow in flows]
        allowed = 2 * flow_tolerance(circuit, scheme, codes, upstream) + 32 * U  # two terms, and reading it back
        before = [first.double() for first in adam.first]

        loss = stepper.step(codes)

        assert abs(loss + log_p.mean()) <= tolerance(circuit, scheme, torch.float32, log_p.numpy()).mean()
        assert adam.steps == count
        for twin, old, new in zip(twins, before, adam.first, strict=True):
            twin.grad = (new.double() - BETA_1 * old) / (1 - BETA_1)
        assert_regions_close([twin.grad for twin in twins], gradients, allowed)
        optimiser.step()
        for number, (twin, table) in enumerate(zip(twins, circuit.tables, strict=True)):
            # A gradient is read back to 16u of the largest so far, which is at most √count times Adam's divisor, and
            # enters the step twice. The moments round 4 times a step, the update 8 times, and the logit once.
            size = twin.nan_to_num(neginf=0).abs().numpy()
            drift[number] += U * (lr * (32 * math.sqrt(count) + 4 * count + 8) + size)
            assert_within(table.logits, twin.numpy(), drift[number])


def batches_for(circuit, size):
    return [random_codes(circuit, count, seed) for seed, count in enumerate([size, size + 3, max(1, size // 2), size])]


@each("case", [case for case in CASES if case != "heads"])
@each_fast
def test_the_fused_step_is_adam(case, scheme):
    circuit, codes = make(case)
    stepper = start(circuit, scheme)
    assert type(stepper) is CpuStepper
    assert_steps_are_adam(stepper, batches_for(circuit, len(codes)))


@each("case", ["C=7", "C=100", "zeros"])
@each_fast
def test_a_step_of_several_blocks_is_adam(case, scheme, monkeypatch):
    monkeypatch.setattr(driver, "_LARGEST_BLOCK", 12)
    circuit, codes = make(case)
    assert_steps_are_adam(start(circuit, scheme), batches_for(circuit, len(codes)))


@each("case", ["C=1", "C=7", "C=100", "zeros", "ragged"])
@each("scheme", [pcnum.Linear(), pcnum.EdgeLogSumExp(), pcnum.NoFlo()])
def test_the_plain_walk_under_the_fused_optimiser_is_adam(case, scheme, monkeypatch):
    monkeypatch.setattr(driver, "block_size", lambda *_: 12)
    circuit, codes = make(case)
    stepper = WalkStepper(circuit, scheme, torch.float32, Adam.start(circuit, 0.05))
    stepper.reset()
    assert_steps_are_adam(stepper, batches_for(circuit, len(codes)))


@each("lr", [2.0, 100.0])
def test_the_normaliser_follows_logits_that_move_far(lr):
    circuit, codes = make("C=7")
    stepper = start(circuit, pcnum.PowerOfTwo(), lr=lr)
    for _ in range(3):
        assert math.isfinite(stepper.step(codes[:1]))
        for table, normaliser in zip(circuit.tables, stepper.normalisers, strict=True):
            _, outcomes, outputs = table.logits.shape
            shift, inverse = normaliser[:, :, None, :outputs].double().unbind(1)
            total = ((table.logits.detach() - shift).exp() * inverse).sum(1)
            # Each term is added once. It has a difference, of size log(2 outcomes) + 1 on average, and an exponential.
            assert_within(total, np.ones(total.shape), U * (outcomes + math.log(2 * outcomes) + 4))


@each("scheme", [*FAST, pcnum.EdgeLogSumExp()])
@each("block", [2048, 7])
def test_a_step_whose_loss_is_not_finite_leaves_no_trace(scheme, block, monkeypatch):
    monkeypatch.setattr(driver, "_LARGEST_BLOCK", block)
    monkeypatch.setattr(driver, "block_size", lambda *_: block)
    circuit, codes = make("zeros")
    possible = truth(circuit).root(codes)[:, 0].isfinite()
    good = codes[possible].repeat(2, 1)
    disturbed, calm = start(circuit, scheme), start(copy.deepcopy(circuit), scheme)
    before = state(disturbed)
    assert disturbed.step(torch.cat([good, codes[~possible]])) == math.inf
    assert same(state(disturbed), before) and disturbed.adam.steps == 0
    assert disturbed.step(good) == calm.step(good)
    assert same(state(disturbed), state(calm))


def test_a_fused_step_invalidates_a_graph_made_before_it():
    circuit, codes = make("C=7")
    log_p = pcnum.log_likelihood(circuit, codes % circuit.categories)
    start(circuit, pcnum.NoFlo()).step(codes)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        log_p.sum().backward()


# Threads, settings and caches


@each_fast
def test_no_bit_depends_on_the_number_of_threads(scheme, set_threads):
    def results(threads):
        set_threads(threads)
        circuit = pcnum.Circuit.random(pcnum.image_tree(9, 11, "neighbor"), 20, 4)
        codes = random_codes(circuit, 30)
        fast, stepper = CpuEvaluator(circuit, scheme), start(circuit, scheme)
        found = [fast.root(codes), *all_parts(fast.values(codes))]
        found += fast.flows([(codes, random_upstream(circuit, codes))])
        found.append(torch.tensor([stepper.step(codes) for _ in range(3)], dtype=float))
        assert len(fast.space.jobs) == len(stepper.space.jobs) == torch.get_num_threads() == threads
        assert (len(fast.space.schedule.waves) > 1) == (threads > 1)
        return found + state(stepper)

    alone = results(1)
    assert same(results(2), alone) and same(results(5), alone)


def test_callers_in_several_threads_do_not_disturb_each_other(set_threads):
    set_threads(2)
    circuit = pcnum.Circuit.random(pcnum.image_tree(6, 6, "cross"), 16, 4)
    inputs, found = [random_codes(circuit, 200, seed) for seed in range(4)], {}

    def evaluate(number):
        found[number] = CpuEvaluator(circuit, pcnum.NoFlo()).root(inputs[number])

    callers = [threading.Thread(target=evaluate, args=[number]) for number in range(4)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert same([found[n] for n in range(4)], map(CpuEvaluator(circuit, pcnum.NoFlo()).root, inputs))


def flushes():
    with np.errstate(under="ignore"):
        return bool((np.float32(2.0**-126) * np.float32(0.5)).view(np.int32) == 0)


@each("flush", [False, True])
def test_the_callers_flush_to_zero_and_thread_count_stay_and_reach_no_kernel(flush, set_threads):
    set_threads(2)
    circuit, codes, log_p = with_subnormals(torch.float32)
    try:
        if not torch.set_flush_denormal(flush):
            pytest.skip("this processor has no flush-to-zero mode")
        found = pcnum.log_likelihood(circuit, codes, pcnum.NoFlo(), path="fast")
        assert flushes() == flush
        found.backward()
        assert flushes() == flush
        pcnum.fit(circuit, codes, epochs=1, validation=0, path="fast", progress=False)
        assert flushes() == flush and torch.get_num_threads() == 2
    finally:
        torch.set_flush_denormal(False)
    assert_logs_close(circuit, pcnum.NoFlo(), found, torch.tensor([log_p], dtype=float))


def _through_data(circuit, other, x):
    for table, new in zip(circuit.tables, other.tables, strict=True):
        table.logits.data.copy_(new.logits)


def _through_new_data(circuit, other, x):
    for table, new in zip(circuit.tables, other.tables, strict=True):
        table.logits.data = new.logits.detach().clone()


def _through_numpy(circuit, other, x):
    for table, new in zip(circuit.tables, other.tables, strict=True):
        table.logits.detach().numpy()[:] = new.logits.detach().numpy()


def _through_an_optimiser(circuit, other, x):
    pcnum.log_likelihood(circuit, x).sum().backward()
    torch.optim.SGD(circuit.parameters(), lr=0.1).step()


CHANGES = {
    "data": _through_data,
    "new data": _through_new_data,
    "numpy": _through_numpy,
    "optimiser": _through_an_optimiser,
    "load_state_dict": lambda circuit, other, x: circuit.load_state_dict(other.state_dict()),
    "assign": lambda circuit, other, x: circuit.load_state_dict(other.state_dict(), assign=True),
    "fit": lambda circuit, other, x: pcnum.fit(circuit, x, epochs=1, validation=0, progress=False),
}


@each("change", CHANGES)
@each_storage
def test_changing_the_weights_leaves_nothing_stale(change, storage):
    def use(circuit):
        log_p = pcnum.log_likelihood(circuit, x, path="fast")
        found = [log_p.detach(), *torch.autograd.grad(log_p.sum(), list(circuit.parameters()))]
        pcnum.fit(circuit, x, batch_size=8, epochs=1, validation=0, progress=False)
        return found + [table.logits.detach().clone() for table in circuit.tables]

    tree = pcnum.image_tree(2, 3, "neighbor")
    circuit, other, fresh = (pcnum.Circuit.random(tree, 5, 4, seed).to(storage) for seed in range(3))
    x = random_codes(circuit, 20) % 4
    use(circuit)
    before = pcnum.log_likelihood(circuit, x, path="fast").detach()
    CHANGES[change](circuit, other, x)
    fresh.load_state_dict(circuit.state_dict())
    expected, found = truth(fresh).root(x)[:, 0], use(circuit)
    assert_logs_close(fresh, pcnum.PowerOfTwo(), found[0], expected)
    assert (found[0] != before).all()
    assert same(found, use(fresh))


@each("scheme", [pcnum.NoFlo(), pcnum.Linear()])
def test_a_reset_stepper_sees_new_weights(scheme):
    circuit, codes = make("C=7")
    stepper = start(circuit, scheme)
    stepper.step(codes)
    for table in circuit.tables:
        table.logits.data = 3 * table.logits.detach() + 50
    fresh = choose_stepper(copy.deepcopy(circuit), scheme, torch.float32, copy.deepcopy(stepper.adam), "auto")
    stepper.reset()
    fresh.reset()
    assert stepper.step(codes) == fresh.step(codes)
    assert same(state(stepper), state(fresh))


# Who gets the kernels


@dataclass(frozen=True)
class Own(pcnum.Scheme):
    compensated: str = "a field that means nothing to the kernels"
    leaf, product, weighted_sum, read = (getattr(pcnum.Linear, n) for n in ("leaf", "product", "weighted_sum", "read"))


@each("scheme", [Own(), *(type(f"My{type(s).__name__}", (type(s),), {})() for s in FAST[:3])])
def test_a_subclass_or_a_users_scheme_takes_the_plain_walk(scheme):
    circuit, codes = make("C=7")
    assert type(choose_evaluator(circuit, scheme, torch.float32, "auto")) is PlainEvaluator
    with pytest.raises(ValueError, match=f"no fast path.*not {scheme.name}"):
        choose_evaluator(circuit, scheme, torch.float32, "fast")
    stepper = start(circuit, scheme)
    assert type(stepper) is WalkStepper
    assert_steps_are_adam(stepper, [codes])


@each_fast
def test_the_kernels_are_the_default_in_float32_alone(scheme):
    circuit, _ = make("C=7")
    for dtype in pcnum.DTYPES:
        expected = CpuEvaluator if dtype == torch.float32 else PlainEvaluator
        assert type(choose_evaluator(circuit, scheme, dtype, "auto")) is expected
    assert type(start(circuit, scheme, "plain")) is PlainStepper
    assert type(start(circuit.double(), scheme)) is PlainStepper


def test_logits_that_are_not_contiguous_are_evaluated_but_not_fused():
    circuit, codes = make("C=7")
    expected = CpuEvaluator(circuit, pcnum.NoFlo()).root(codes)
    circuit.leaves.logits.data = circuit.leaves.logits.detach().mT.contiguous().mT
    assert torch.equal(CpuEvaluator(circuit, pcnum.NoFlo()).root(codes), expected)
    assert type(start(circuit, pcnum.NoFlo())) is PlainStepper


@pytest.mark.parametrize("shape", [(2, 40, 5), (2, 5, 40), (1, 5, 5), (3, 5, 5)], ids=str)
def test_logits_replaced_by_others_of_another_shape_are_refused(shape):
    circuit = pcnum.Circuit.random(pcnum.image_tree(2, 2, "neighbor"), 5, 4)
    x = np.zeros((3, 4), int)
    circuit.layers[0].logits.data = torch.zeros(shape)
    with pytest.raises(ValueError, match="no longer fit"):
        pcnum.log_likelihood(circuit, x, path="fast")
    with pytest.raises(ValueError, match="no longer fit"):
        pcnum.fit(circuit, x, path="fast", progress=False)


@each("use", ["root", "values", "flows", "step"])
def test_what_is_too_large_is_refused_with_its_size_before_any_buffer_is_made(use, monkeypatch):
    circuit = pcnum.Circuit.random(pcnum.image_tree(2, 2, "neighbor"), 2000, 2)
    codes, fast, stepper = random_codes(circuit, 2000), CpuEvaluator(circuit, FAST[1]), start(circuit, FAST[1])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    monkeypatch.setattr(workspace, "_buffer", lambda *_, **__: pytest.fail("a buffer was allocated"))
    arguments = [(codes, random_upstream(circuit, codes))] if use == "flows" else codes
    with pytest.raises(ValueError, match=r"a block of 2,000 inputs needs 0\.[1-9] GB of memory"):
        getattr(stepper if use == "step" else fast, use)(arguments)


# Elementary functions


def on_arrays(function):
    @numba.njit
    def apply(source, target, count):
        for j in range(0, count, LANES):
            store(floats(target), j, function(load(floats(source), j)))

    def call(x):
        padded = np.resize(np.asarray(x, np.float32), len(x) + LANES)
        result = np.empty_like(padded)
        apply(padded.ctypes.data, result.ctypes.data, len(x))
        return result[: len(x)]

    return call


def floats_between(low, high, step):
    """Every `step`-th float32 from one number to another of the same sign."""
    first, last = sorted(np.float32([low, high]).view(np.uint32).tolist())
    return np.append(np.arange(first, last, step), last).astype(np.uint32).view(np.float32)


def ulps(actual, exact):
    return np.abs(actual - exact) / np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 24, -149))


def test_exp_is_within_one_unit_in_the_last_place():
    exp = on_arrays(simd.exp)
    x = np.concatenate(
        [floats_between(*r) for r in [(-0.0, -110, 1009), (0, simd.LARGEST_EXPONENT, 1009), (-0.25, -104, 37)]]
    )
    assert ulps(exp(x), np.exp(x.astype(float))).max() <= 1
    np.testing.assert_array_equal(exp([0, -0.0, -104.1, -3e38, -math.inf, math.nan]), [1, 1, 0, 0, 0, math.nan])


def test_log_is_within_one_unit_in_the_last_place():
    log = on_arrays(simd.log)
    x = np.concatenate([floats_between(*r) for r in [(2.0**-149, 3.4e38, 1009), (0.25, 4, 17), (0.999, 1.001, 1)]])
    assert ulps(log(x), np.log(x.astype(float))).max() <= 1
    np.testing.assert_array_equal(log([1, 0, -0.0, math.nan]), [0, -math.inf, -math.inf, math.nan])
