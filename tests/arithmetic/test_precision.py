"""Rounding into a dtype, where torch computes more widely, and the caller's precision settings."""

import contextlib
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from circuits import each, each_dtype, each_path, nearest

import pcnum
from pcnum.arithmetic.precision import as_dtype, round_to, strict, unit_roundoff

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
each_16_bit = each("dtype", [torch.bfloat16, torch.float16])


def test_unit_roundoffs_and_names():
    assert [unit_roundoff(dtype) for dtype in pcnum.DTYPES] == [2.0**-53, 2.0**-24, 2.0**-8, 2.0**-11]
    assert [as_dtype(name) for name in ("float64", "float32", "bfloat16", "float16")] == list(pcnum.DTYPES)


@each_16_bit
def test_round_to_is_right_on_both_sides_of_every_tie(dtype):
    codes = torch.arange(2**15, dtype=torch.int16)
    grid = codes.view(dtype)[codes.view(dtype).isfinite()].double()
    ties = (grid + torch.cat([grid[1:], 2 * grid[-1:] - grid[-2:-1]])) / 2
    below, above = grid, torch.cat([grid[1:], torch.tensor([math.inf])])
    even = torch.where(codes[: len(grid)] % 2 == 0, below, above)
    cases = [(grid, grid), (ties.nextafter(below), below), (ties, even), (ties.nextafter(above), above)]
    for values, expected in cases:
        for sign in (1, -1):
            rounded = round_to(sign * values, dtype)
            assert rounded.dtype == dtype
            assert torch.equal(rounded.double(), sign * expected)


@each_dtype
def test_round_to_agrees_with_exact_rounding(dtype):
    rng = np.random.default_rng(0)
    values = np.ldexp(rng.uniform(-1, 1, 2000), np.r_[rng.integers(-160, 140, 1000), rng.integers(-30, 20, 1000)])
    assert round_to(torch.tensor(values), dtype).tolist() == [nearest(Fraction(value), dtype) for value in values]


@each_dtype
def test_round_to_keeps_special_values_and_passes_gradients(dtype):
    values = torch.tensor([math.inf, -math.inf, math.nan, 0.0, 0.1], dtype=torch.float64, requires_grad=True)
    rounded = round_to(values, dtype)
    np.testing.assert_equal(rounded[:4].tolist(), values[:4].tolist())
    rounded.backward(torch.arange(5, dtype=dtype))
    assert values.grad.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("batch", "terms"), [(1, 5), (3, 65), (64, 257)])
@each_16_bit
def test_torch_accumulates_16_bit_sums_in_float32(dtype, batch, terms, device):
    u = unit_roundoff(dtype)
    # A 16-bit accumulator that starts at the 1 absorbs every u.
    rows = torch.tensor([1] + [u] * (terms - 1), dtype=dtype, device=device).repeat(2, batch, 1)
    ones = torch.ones(2, terms, batch, dtype=dtype, device=device)
    # The tie 1 + u goes down to 1, since float32 is too narrow to keep a further 2**-26.
    tie = torch.tensor([[[1, u, 2.0**-13]]], dtype=dtype, device=device)
    factors = torch.tensor([[[1], [1], [2.0**-13]]], dtype=dtype, device=device)
    with strict(torch.device(device)):
        assert (rows @ ones).unique().tolist() == rows.sum(-1).unique().tolist() == [1 + (terms - 1) * u]
        assert (tie @ factors).item() == 1


def switches():
    """Every setting that `strict` touches, as the caller would read it."""
    matmul = torch.backends.cuda.matmul
    state = [torch.backends.fp32_precision, matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
    state += [matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction]
    for old in (torch.get_float32_matmul_precision, lambda: matmul.allow_tf32):
        try:
            state.append(old())
        except RuntimeError:  # torch refuses to read an old switch that disagrees with a new one
            state.append("mixed")
    return state


CALLERS = {
    "untouched": lambda: None,
    "old high": lambda: torch.set_float32_matmul_precision("high"),
    "old medium": lambda: torch.set_float32_matmul_precision("medium"),
    "old allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "new global": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "new cuda": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "new cpu": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "old then new": lambda: (
        torch.set_float32_matmul_precision("high"),
        setattr(torch.backends.cuda.matmul, "fp32_precision", "ieee"),
        setattr(torch.backends.mkldnn.matmul, "fp32_precision", "ieee"),
    ),
}


@pytest.fixture(params=CALLERS)
def caller(request):
    """Set torch up as some caller has, and put the defaults back afterwards."""
    CALLERS[request.param]()
    yield request.param
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_strict_overrides_the_callers_switches_and_restores_them(caller, tf32, fails):
    before = switches()
    with contextlib.suppress(KeyboardInterrupt), strict(CPU, tf32=tf32):
        assert torch.backends.cuda.matmul.allow_tf32 == tf32
        assert torch.backends.cuda.matmul.fp32_precision in (["tf32"] if tf32 else ["ieee", "none"])
        assert torch.backends.mkldnn.matmul.fp32_precision in ("ieee", "none")
        if fails:
            raise KeyboardInterrupt
    assert switches() == before


@pytest.mark.parametrize("caller", ["new global"], indirect=True)
def test_the_global_switch_still_works_afterwards(caller):
    with strict(CPU):
        pass
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_evaluation_gradients_and_training_all_run_under_strict(caller):
    seen = set()

    class Watched(pcnum.NoFlo):
        def weighted_sum(self, weights, value):
            seen.add((torch.backends.cuda.matmul.allow_tf32, torch.is_autocast_enabled("cpu")))
            return super().weighted_sum(weights, value)

    circuit, x, before = pcnum.Circuit.random(pcnum.table_tree(2), 2, 2), np.zeros((4, 2), int), switches()
    with torch.autocast("cpu"):
        pcnum.log_likelihood(circuit, x, Watched()).sum().backward()
        pcnum.layer_values(circuit, x, Watched())
        pcnum.fit(circuit, x, Watched(), epochs=1, path="plain", progress=False)
        assert torch.is_autocast_enabled("cpu")
    assert seen == {(False, False)}
    seen.clear()
    pcnum.log_likelihood(circuit, x, Watched(), tf32=True).sum().backward()
    assert seen == {(True, False)}
    assert switches() == before


@pytest.mark.parametrize("device", DEVICES)
@each_path
def test_autocast_changes_no_bit_of_a_value_or_gradient(path, device):
    circuit = pcnum.Circuit.random(pcnum.table_tree(6), 16, 3).to(device)
    x = np.random.default_rng(0).integers(3, size=(32, 6))

    def results():
        log_p = pcnum.log_likelihood(circuit, x, pcnum.NoFlo(), path=path)
        return log_p, *torch.autograd.grad(log_p.sum(), list(circuit.parameters()))

    expected = results()
    with torch.autocast(device):
        assert all(map(torch.equal, results(), expected))


@pytest.mark.parametrize("device", DEVICES)
def test_float32_keeps_the_bits_that_tf32_drops(caller, device):
    p = 1024.5 / 2048  # one bit more than TF32 holds
    identity = ([[0]], np.eye(64)[None])
    circuit = pcnum.Circuit.from_arrays(np.tile([p, 1 - p], (1, 64, 1)), [identity])
    before = switches()
    root = pcnum.layer_values(circuit, np.zeros((256, 1), int), pcnum.Linear(), device=device)[-1]
    assert root.unique().tolist() == [p]
    assert switches() == before


@pytest.mark.cuda
def test_16_bit_accumulators_are_off_on_cuda_and_restored():
    matmul, before = torch.backends.cuda.matmul, switches()
    with strict(torch.device("cuda")):
        assert not matmul.allow_fp16_reduced_precision_reduction
        assert not matmul.allow_bf16_reduced_precision_reduction
        assert not matmul.allow_fp16_accumulation
    assert switches() == before
