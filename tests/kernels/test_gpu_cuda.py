"""The kernels through the public functions, with device="cuda". A pretend GPU runs the small cases."""

import copy
import functools

import numpy as np
import pytest
import torch
from circuits import assert_within, each, tolerance

import pcnum

pytest.importorskip("triton")

from pcnum.circuit.evidence import Evidence
from pcnum.kernels.gpu import driver, selfcheck
from pcnum.kernels.gpu.selfcheck import SCHEMES, compare_steps, compare_values, flow_error

pytestmark = pytest.mark.cuda
each_scheme = each("scheme", SCHEMES)
DEVICE = "cuda"
TOO_SLOW = pytest.mark.real_gpu(reason="too slow for Triton's interpreter")
each_scheme_on_a_real_gpu = each("scheme", [SCHEMES[1], *(pytest.param(SCHEMES[n], marks=TOO_SLOW) for n in (0, 2, 3))])


def make(components=7, side=3, categories=8):
    return pcnum.Circuit.random(pcnum.image_tree(side, side), components, categories)


def draw(circuit, count):
    rng = np.random.default_rng(0)
    x = rng.binomial(circuit.categories - 1, 0.2, (count, circuit.variables))
    return x, rng.random(x.shape) < 0.9


def truth(circuit, x, observed):
    return np.array(list(map(float, pcnum.certified_log_likelihood(circuit, x, 20, observed=observed))))


def train(circuit, scheme=SCHEMES[1], **options):
    """33 inputs are left to train on, so the last batch holds one."""
    x, observed = draw(circuit, 37)
    options = {"epochs": 2, "validation": 0.1, "observed": observed, "device": DEVICE, "progress": False} | options
    return pcnum.fit(circuit, x, scheme, batch_size=32, **options)


@pytest.fixture
def short_self_check(monkeypatch):
    """A process that has not run the self-check yet, and will run it in one scheme at a small size."""
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "self_check", functools.partial(selfcheck.self_check, width=5, batch=4))
    monkeypatch.setattr(selfcheck, "SCHEMES", SCHEMES[1:2])


def same_weights(a, b):
    return all(map(torch.equal, a.parameters(), b.parameters()))


@TOO_SLOW
def test_the_self_check_passes():
    assert selfcheck.obstacle(torch.device(DEVICE)) is None


def test_the_self_check_passes_under_a_default_device(short_self_check):
    with torch.device(DEVICE):
        assert selfcheck.obstacle(torch.device(DEVICE)) is None


@each_scheme
@pytest.mark.parametrize("components", [pytest.param(1, marks=TOO_SLOW), 7, pytest.param(100, marks=TOO_SLOW)])
@each("path", ["fast", "plain"])
def test_likelihoods_are_near_the_certified_ones(scheme, components, path):
    pytest.importorskip("flint")
    circuit = make(components)
    x, observed = draw(circuit, 5)
    expected = truth(circuit, x, observed)
    log_p = pcnum.log_likelihood(circuit, x, scheme, observed=observed, device=DEVICE, path=path)
    assert_within(log_p, expected, tolerance(circuit, scheme, torch.float32, expected))


@each_scheme
def test_float64(scheme):
    circuit = make()
    x, observed = draw(circuit, 5)
    expected = np.array(list(map(float, pcnum.reference_log_likelihood(circuit, x, observed=observed))))
    log_p = pcnum.log_likelihood(circuit, x, scheme, torch.float64, observed, device=DEVICE)
    assert_within(log_p, expected, tolerance(circuit, scheme, torch.float64, expected))
    history = train(circuit.double(), scheme)
    assert set(history["path"]) == {"plain"} and history["train_bpd"].is_monotonic_decreasing


@TOO_SLOW
@each_scheme
@pytest.mark.parametrize("components", [64, 256])
def test_kernels_at_the_size_of_mnist(scheme, components):
    circuit = make(components, 28, 256).to(DEVICE)
    codes = Evidence(circuit, *draw(circuit, 100)).codes()
    with torch.no_grad():
        compare_values(circuit, scheme, codes)
        if components == 64:
            compare_steps(circuit, scheme, codes.split(50))


@TOO_SLOW
@each_scheme
def test_gradients_over_several_blocks(scheme):
    circuit = make()
    x, observed = draw(circuit, 5000)

    def gradients(dtype, path):
        log_p = pcnum.log_likelihood(circuit, x, scheme, dtype, observed, device=DEVICE, path=path)
        return torch.autograd.grad(log_p.mean(), list(circuit.parameters()))

    allowed = 2 * flow_error(circuit, scheme, Evidence(circuit, x, observed).codes())  # two terms, each at most 1
    for ours, theirs in zip(gradients(torch.float32, "fast"), gradients(torch.float64, "plain"), strict=True):
        assert_within(ours, theirs.numpy(), allowed)


@each_scheme_on_a_real_gpu
def test_fit_is_fast_by_default_repeatable_and_resumable(scheme, tmp_path):
    whole, again, resumed = (make(20, side=2) for _ in range(3))
    history = train(whole, scheme)
    assert set(history["path"]) == {"fast"} and history["train_bpd"].is_monotonic_decreasing
    assert whole.device.type == "cpu"
    train(again, scheme)
    train(make(20, side=2), scheme, epochs=1, checkpoint=tmp_path / "run")
    train(resumed, scheme, checkpoint=tmp_path / "run")
    assert same_weights(whole, again) and same_weights(whole, resumed)


@pytest.mark.real_gpu(reason="a CPU has no TF32")
@each("path", ["fast", "plain"])
def test_the_callers_tf32_is_ignored_and_restored(path, monkeypatch):
    circuit = make(64, side=2)
    x, _ = draw(circuit, 64)
    expected, before = pcnum.log_likelihood(circuit, x, device=DEVICE, path=path), torch.get_float32_matmul_precision()
    monkeypatch.setattr(selfcheck, "_verdicts", {})  # the self-check, too, must run under it
    torch.set_float32_matmul_precision("high")
    try:
        assert torch.equal(pcnum.log_likelihood(circuit, x, device=DEVICE, path=path), expected)
        train(circuit, path=path, epochs=1)
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision(before)


def test_a_failed_self_check_leaves_the_plain_path(monkeypatch):
    def fail(device):
        raise selfcheck.Mismatch("layer 1")

    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "self_check", fail)
    with pytest.warns(RuntimeWarning, match="takes the plain path"):
        assert set(train(make(), epochs=1)["path"]) == {"plain"}
    with pytest.raises(ValueError, match="self-check"):
        train(make(), path="fast")


@TOO_SLOW
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    circuit = make(64, 28, 4).to(DEVICE)
    codes = Evidence(circuit, *draw(circuit, 50)).codes()
    evaluator = driver.GpuEvaluator(circuit, pcnum.NoFlo())
    copies = 2**31 // (50 * 64 * (circuit.starts[-1] - 200)) + 1  # the upper layers then lie past 2**31 in their pool
    assert torch.equal(evaluator.root(codes.repeat(copies, 1)), evaluator.root(codes).repeat(copies, 1))


def test_a_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first = make(side=2)
    second = copy.deepcopy(first)
    assert set(train(second, device="cuda:1")["path"]) == {"fast"}
    assert torch.cuda.current_device() == 0
    train(first)
    assert same_weights(first, second)
