"""The bound for every input: against all states and masks of small circuits, and a search on large ones."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from circuits import SCHEMES, each, each_scheme, random_circuit, random_rat
from graphs import build, published, random_graph

import pcnum
from pcnum import Float, Precision
from pcnum.referee.ranges import extremes_of


def every_leaf(seed, spread, zeros, normalised):
    """Categorical, binomial and histogram leaves, under outer products and a mixture with two heads."""
    rng = np.random.default_rng(seed)

    def rows(*shape, heavy=False):
        weights = np.exp(spread * rng.normal(size=shape))
        weights *= (rng.random(shape) >= zeros) | (weights == weights.max(-1, keepdims=True))
        return weights if heavy else weights / weights.sum(-1, keepdims=True)

    q, p = np.moveaxis(rows(2, 2, 2), 2, 0)
    leaves = [
        pcnum.Categoricals([0, 0], rows(2, 2, 2)),
        pcnum.Binomials([1, 1], 3, p, q),
        pcnum.Histograms([2, 2], [[0, 0.25, 3], [0, 0.01, 2]], rows(2, 2, 2)),
    ]
    pairs = [[0, 2], [1, 5]], rows(2, 2, 4, heavy=not normalised), "outer"
    root = [[[6, 4], [7, 3]]], rows(1, 2, 8, heavy=not normalised), "mixture"
    return pcnum.Circuit.from_arrays(leaves, [pairs, root], normalised=normalised), [(0, 1), range(4), (0, 1, 2.5, 3)]


def table(seed, spread, zeros, _):
    sizes = {"variables": 4, "components": 3, "categories": 2, "heads": 2, "ragged": True}
    return random_circuit(seed, spread=spread, zeros=zeros, **sizes), [(0, 1)] * 4


def graph(seed, spread, *_):
    return build(random_graph(seed, (2, 3, 2), spread=spread), (2, 3, 2)), [(0, 1), (0, 1, 2), (0, 1)]


def every_input(values):
    """All states under all masks."""
    x = np.array(list(itertools.product(*[[*own, math.nan] for own in values])))
    return np.nan_to_num(x), ~np.isnan(x)


@torch.no_grad()
def errors(circuit, x, observed, truth, scheme, dtype):
    found = pcnum.log_likelihood(circuit, x, scheme, dtype, observed)
    return torch.where(found == truth, 0, (found - truth).abs()).nan_to_num(math.inf, math.inf)


def random_format(rng):
    """Often with so little range that underflow and overflow matter more than rounding."""

    def one():
        exponent = rng.choice([3, 4, 5, 6, 8, 13])
        return Float(
            exponent,
            rng.choice([5, 12, 30]),
            bias=2**exponent - rng.choice([3, 4, 6, 2 ** (exponent - 1) + 1]),
            subnormals=rng.random() < 0.7,
            specials=rng.choice(["ieee", "nan", "none"]),
            rounding=rng.choice(["nearest", "zero", "stochastic"]),
        )

    same = one()
    mixed = Precision(one(), one(), one(), layers={1: one()})
    return rng.choice([same, same, Precision(same, accumulator=same), mixed, rng.choice(pcnum.DTYPES[1:])])


@pytest.mark.parametrize("make", [table, graph, every_leaf])
def test_both_bounds_hold_on_every_state_and_mask(make):
    proved = set()
    for seed, settings in enumerate([(1, 0, True), (1, 0.3, False), (4, 0, False), (4, 0.3, True), (15, 0.2, True)]):
        (circuit, values), rng = make(seed, *settings), random.Random(f"{make.__name__} {seed}")
        x, observed = every_input(values)
        truth = torch.tensor(np.array(pcnum.certified_log_likelihood(circuit, x, observed=observed), float))
        for scheme in SCHEMES:
            for dtype in (random_format(rng), random_format(rng)):
                error = errors(circuit, x, observed, truth, scheme, dtype)
                bound = pcnum.error_bound(circuit, None, scheme, dtype=dtype)
                assert error.max() <= bound, (seed, scheme, dtype)
                assert (error <= pcnum.error_bound(circuit, x, scheme, dtype=dtype, observed=observed)).all()
                proved |= {scheme} if bound < 1 else set()
    assert proved == set(SCHEMES)


@pytest.mark.parametrize("make", [table, graph, every_leaf])
def test_the_ranges_enclose_every_value(make):
    for seed, zeros in itertools.product(range(3), (0, 0.3)):
        circuit, values = make(seed, 5, zeros, False)
        (x, observed), scheme = every_input(values), pcnum.EdgeLogSumExp()
        layers = pcnum.layer_values(circuit, x, scheme, dtype=torch.float64, observed=observed)
        for logs, extremes in zip(layers, extremes_of(circuit), strict=True):
            below = logs.amax(2, keepdim=True) - logs
            inside = (extremes.low <= logs + 1e-9) & (logs <= extremes.high + 1e-9) & (below <= extremes.gap + 1e-9)
            assert (inside | (logs == -math.inf)).all()


def coins(*rows):
    """Independent variables under one product."""
    return pcnum.Circuit.from_arrays([[row] for row in rows], [([range(len(rows))], [[[1.0]]])])


def test_it_counts_the_roundings_of_a_product_and_truncation_comes_near():
    just_below = 0.5 + 0.99 * 2.0**-13  # the next number after 1/2
    circuit, format = coins(*[[just_below, 1 - just_below]] * 20), Float(8, 12, rounding="zero")
    bound = pcnum.error_bound(circuit, None, pcnum.Linear(), dtype=format)
    assert bound.shape == () and bound == pytest.approx((20 + 19) * 2.0**-12, rel=0.01)
    assert 20 * math.log(just_below) - circuit([[0] * 20], pcnum.Linear(), format) > 0.49 * bound


RARE = 2.0**-80
OPPOSED = pcnum.Circuit.from_arrays(
    [[[1, RARE], [RARE, 1]]] * 3, [([[0, 1]], [[[1, 0], [0, 1]]]), ([[3, 2]], [[[0, 1]]])]
)
HEAVY = pcnum.Circuit.from_arrays(
    [[[1.0]]] * 2, [([[0], [1]], [[[1e30]]] * 2), ([[2, 3]], [[[1e-60]]])], normalised=False
)


@each_scheme
@pytest.mark.parametrize(
    ("circuit", "failing"),
    [
        (coins([1, RARE], [1, RARE]), {"Linear"}),
        (OPPOSED, {"Linear", "LogSumExp", "NoFlo", "PowerOfTwo"}),
        (HEAVY, {"Linear", "LogSumExp", "NoFlo", "PowerOfTwo"}),
    ],
    ids=["small", "opposed", "heavy"],
)
def test_it_is_infinite_just_where_some_input_leaves_float32s_range(circuit, failing, scheme):
    x, observed = every_input([range(circuit.categories)] * circuit.variables)
    truth = torch.tensor(np.array(pcnum.certified_log_likelihood(circuit, x, observed=observed), float))
    is_lost = errors(circuit, x, observed, truth, scheme, torch.float32).max() == math.inf
    assert is_lost == (pcnum.error_bound(circuit, None, scheme) > 0.01) == (type(scheme).__name__ in failing)


@each("scheme", [pcnum.LogSumExp(), pcnum.EdgeLogSumExp()])
@each("overflow", ["saturate", "nan"])
def test_a_logarithm_past_a_formats_end_is_not_merely_lost(scheme, overflow):
    circuit = pcnum.Circuit.from_arrays([[[0.5, 0.5], [1, 1e-9]]], [([[0]], [[[0.5, 0.5]]])])
    format = Float(6, 30, bias=60, specials="nan", overflow=overflow)  # which ends at 16
    error = errors(circuit, [[1]], None, math.log(0.25 + 0.5e-9), scheme, format)
    assert error > 1e-7 and pcnum.error_bound(circuit, [[1]], scheme, dtype=format) == math.inf


def test_a_product_of_mantissas_may_be_rounded_up_past_a_formats_end():
    circuit, format = coins(*[[15 / 16, 1 / 16]] * 2), Float(4, 3, bias=14, specials="nan", rounding="stochastic")
    assert circuit([[0, 0]] * 200, pcnum.PowerOfTwo(), format).isnan().any()  # 1.875² lies just above 3.5
    assert all(pcnum.error_bound(circuit, x, dtype=format) == math.inf for x in (None, [[0, 0]]))


def worst_found(circuit, scheme, dtype, rounds, rows):
    """Breed inputs and masks for their error, from random ones and from the least likely."""
    rng, sizes = np.random.default_rng(0), circuit.leaves.sizes
    x, worst = rng.integers(sizes, size=(rows, len(sizes))), 0
    for _ in range(rounds):
        observed, states = x < sizes, x % sizes
        truth = pcnum.log_likelihood(circuit, states, dtype=torch.float64, observed=observed).detach()
        error = errors(circuit, states, observed, truth, scheme, dtype)
        worst = max(worst, error.max())
        parents = [*error.argsort()[-rows // 16 :], *truth.nan_to_num(neginf=0).argsort()[: rows // 16]]
        x = np.where(rng.random(x.shape) < 0.05, rng.integers(sizes + 1, size=x.shape), x[parents].repeat(8, 0))
    return worst


def test_22_bits_are_proved_for_alarm_and_a_search_finds_no_worse_input():
    alarm = pcnum.read_circuit(published("circuits/ace/alarm.net.ac"))
    found = pcnum.fewest_bits(alarm, None, 0.01, schemes=[pcnum.Linear()])
    assert (found.bits, found.dtype.exponent) == (22, 8)
    bound = pcnum.error_bound(alarm, None, found.scheme, dtype=found.dtype)
    assert bound / 20 < worst_found(alarm, found.scheme, found.dtype, 8, 128) <= bound <= 0.01


@each("scheme", [pcnum.LogSumExp(), pcnum.NoFlo(), pcnum.PowerOfTwo()])
def test_a_whole_image_circuit_is_proved_in_float32(scheme):
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 4, 16, init="normal")
    assert worst_found(circuit, scheme, torch.float32, 3, 32) <= pcnum.error_bound(circuit, None, scheme) < 0.02


def test_what_cannot_be_proved_is_refused():
    gaussian = random_rat(0, variables=4, depth=1, repetitions=1, leaves=2, heads=1)
    mixed = build(random_graph(0, (2, 0)), (2, 0))
    for circuit in (gaussian, mixed):
        with pytest.raises(ValueError, match="nothing can be proved.* gaussian leaves"):
            pcnum.error_bound(circuit, None)
    with pytest.raises(ValueError, match="floating-point formats"):
        pcnum.error_bound(OPPOSED, None, dtype=pcnum.Posit(16))
    with pytest.raises(ValueError, match="every mask"):
        pcnum.error_bound(OPPOSED, None, observed=[True] * 3)


@pytest.mark.cuda
@each_scheme
def test_a_gpu_proves_the_same_bound(scheme):
    circuit = every_leaf(0, 1, 0.3, False)[0]
    found = pcnum.error_bound(circuit, None, scheme, device="cuda")
    assert found.is_cuda and found.item() == pytest.approx(pcnum.error_bound(circuit, None, scheme).item())
