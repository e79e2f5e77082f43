"""Schemes in emulated formats."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import torch
from circuits import each, random_circuit, random_rat
from graphs import build, log_values, random_graph, states
from hypothesis import given, settings
from hypothesis import strategies as st

import pcnum
from pcnum import Fixed, Float, Logarithmic, Posit, Precision
from pcnum.arithmetic.emulation import keeping_mass

ALL_SCHEMES = (*pcnum.SCHEMES, pcnum.ExtendedRange())
CIRCUIT = random_circuit(0, variables=6, components=4, categories=3)
X = pcnum.sample(CIRCUIT, 8)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


class Bits(pcnum.Scheme):
    """A user's scheme, which knows nothing of formats."""

    def leaf(self, stored):
        return stored.log2()

    def product(self, children):
        return reduce(torch.add, children)

    def weighted_sum(self, weights, value):
        shift = value.detach().amax(-1, keepdim=True)
        return ((value - shift).exp2_() @ weights.mT).log2() + shift

    def read(self, value):
        return value.double() * math.log(2)


@each("scheme", (*ALL_SCHEMES, Bits()))
@pytest.mark.parametrize(("dtype", "format"), [(torch.float16, Float(5, 10)), (torch.bfloat16, Float(8, 7))], ids=str)
def test_emulated_16_bits_agree_with_torchs_own(scheme, dtype, format):
    """With two terms a sum has only one order."""
    for circuit in (
        random_circuit(1, variables=7, components=2, categories=2),
        random_rat(0, variables=2, depth=1, repetitions=2, leaves=1, heads=2),
    ):
        x = pcnum.sample(circuit, 30)
        with torch.no_grad():
            assert torch.equal(
                circuit(x, scheme, Precision(format, accumulator=torch.float32)), circuit(x, scheme, dtype)
            )


@DEVICES
@pytest.mark.parametrize("order", ["sequential", "pairwise", None])
@pytest.mark.parametrize(
    "values", [Float(6, 4), Fixed(1, 12), Posit(10, 1), Logarithmic(6, 3, rounding="zero")], ids=repr
)
def test_linear_takes_the_steps_that_one_takes_by_hand(values, order, device):
    rng, weights, total, top = np.random.default_rng(0), Float(4, 2), Float(6, 5), Posit(12, 1)
    leaves, lower, root = (rng.dirichlet(np.ones(4), shape) for shape in ((2, 4), (1, 4), (1, 1)))
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], lower), ([[2]], root)])
    sums = {"accumulator": total, "order": order} if order else {}
    precision = Precision(values, weights, layers={2: top}, **sums)

    def dot(matrix, inputs):
        a, b, c, d = (matrix[:, n, None] * inputs[n] for n in range(4))
        if order == "pairwise":
            a, b, c, d = map(total.round, (a, b, c, d))
            return total.round(total.round(a + b) + total.round(c + d))
        return total.round(total.round(total.round(total.round(a) + b) + c) + d) if order else a + b + c + d

    x, stored = states((4, 4)), weights.round(leaves)
    middle = values.round(dot(weights.round(lower[0]), values.round(stored[0][:, x[:, 0]] * stored[1][:, x[:, 1]])))
    found = circuit(x, pcnum.Linear(), precision, device=device).detach().cpu()
    np.testing.assert_allclose(found, np.log(top.round(dot(top.round(root[0]), middle))[0]), rtol=1e-14)


@pytest.mark.parametrize(
    "format",
    [Float(15, 30), Posit(48, 8), Logarithmic(14, 30), Precision(Float(15, 30), accumulator=Float(15, 32))],
    ids=repr,
)
def test_linear_in_a_wide_format_holds_what_float64_cannot(format):
    leaves = np.tile([[[1e-30, 1.0], [1.0, 1e-30]]], (60, 1, 1))
    halves = [np.arange(60).reshape(2, 30), [np.eye(2), [[0.5, 0.5], [0.0, 1.0]]]]
    circuit, x = (
        pcnum.Circuit.from_arrays(leaves, [halves, ([[60, 61]], [[[0.5, 0.5]]])]),
        [[0] * 30 + [1] * 30, [0] * 45 + [1] * 15],
    )
    assert circuit(x, pcnum.Linear(), torch.float64)[0] == -math.inf
    found, truth = circuit(x, pcnum.Linear(), format), circuit(x, dtype=torch.float64)
    torch.testing.assert_close(found, truth, rtol=0, atol=1e-6)
    for ours, theirs in zip(
        *(torch.autograd.grad(one.sum(), circuit.parameters()) for one in (found, truth)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    table = pcnum.probe(circuit, x, [pcnum.Linear()], [format])
    assert table["max_local_error"].max() < 1e-6 and set(table["dtype"]) == {repr(format)}


def test_a_wide_format_has_ends_too_and_holds_a_far_gaussian():
    normal = pcnum.Circuit.from_arrays(pcnum.Gaussians([[0]], [[[0.0]]], [[[1.0]]]), [([[0]], [[[1.0]]])])
    found = normal([[50.0], [60.0]], pcnum.Linear(), Float(12, 20)).tolist()  # it ends near e^-1432
    assert found == [pytest.approx(-1250 - math.log(2 * math.pi) / 2, abs=1e-6), -math.inf]


@each("scheme", (None, *ALL_SCHEMES))
@pytest.mark.parametrize(
    "format", [Float(8, 30, specials="none"), Fixed(8, 44), Posit(48), Logarithmic(8, 32)], ids=repr
)
def test_probability_zero_is_minus_infinity_in_every_format(scheme, format):
    root, x = random_graph(2, (2, 3, 2), deterministic=True), states((2, 3, 2))
    truth = log_values(root, x)
    assert np.isinf(truth).any()
    np.testing.assert_allclose(build(root, (2, 3, 2))(x, scheme, format).detach(), truth, atol=1e-5)


@each("scheme", (pcnum.Linear(), pcnum.PowerOfTwo()))
def test_a_stochastic_gradient_uses_the_forward_draws(scheme):
    """With one-hot leaves, the root's gradient in its logits shows the rounded value that it divides by."""
    weights = np.random.default_rng(0).dirichlet(np.ones(8))
    circuit = pcnum.Circuit.from_arrays([np.eye(8)], [([[0]], [[weights]])])
    seen = set()
    for seed in range(8):
        format = Float(5, 1, rounding="stochastic", seed=seed)
        log_p = circuit([[3]], scheme, format)
        (gradient,) = torch.autograd.grad(log_p.sum(), circuit.layer(1).logits)
        assert gradient[0, 3, 0].item() == pytest.approx(weights[3] * (1 - weights[3]) / log_p.exp().item())
        assert circuit([[3]], scheme, format) == log_p
        seen.add(log_p.item())
    assert len(seen) == 2


def test_keeping_the_mass_takes_neighbours_whose_sum_is_nearer():
    weights, format = (
        torch.randn(50, 64, 3, generator=torch.Generator().manual_seed(0)).mul(3).double().softmax(1),
        Float(6, 3),
    )
    kept, below = keeping_mass(weights, format), replace(format, rounding="zero").round(weights)
    assert torch.equal(format.round(kept), kept) and ((kept >= below) & (kept <= below * 1.125)).all()
    assert (kept.sum(1) - 1).abs().mean() < (format.round(weights).sum(1) - 1).abs().mean() / 3


@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    exponent=st.integers(3, 13),
    fraction=st.integers(2, 24),
    top=st.sampled_from([None, 1, 2, 3]),
    options=st.fixed_dictionaries(
        {
            "signed": st.booleans(),
            "subnormals": st.booleans(),
            "specials": st.sampled_from(["ieee", "none"]),
            "rounding": st.sampled_from(["nearest", "zero", "stochastic"]),
        }
    ),
    others=st.sampled_from([{}, {"keep_mass": True}, {"weights": Float(5, 6)}, {"accumulator": Float(5, 9)}, "same"]),
)
def test_the_bound_is_above_the_error_in_any_float(seed, exponent, fraction, top, options, others):
    format = Float(exponent, fraction, bias=top and 2**exponent - 1 - top, **options)
    precision = Precision(format, **({"accumulator": format} if others == "same" else others))
    circuit = random_circuit(seed, variables=4, components=3, categories=3, zeros=0.1, spread=1 + seed % 5)
    schemes = [one for one in ALL_SCHEMES if not precision.keep_mass or type(one).store is pcnum.Scheme.store]
    table = pcnum.probe(circuit, states((3,) * 4)[seed % 20 :: 20], schemes, [precision], gradients=False)
    assert (table["max_error"] <= table["bound"]).all()


def test_the_bound_is_finite_where_it_should_be_and_refuses_other_formats():
    for scheme, format in [
        (pcnum.PowerOfTwo(), Float(5, 11, False, 29)),
        (pcnum.Linear(), Float(15, 11)),
        (pcnum.NoFlo(), Float(6, 14)),
    ]:
        assert (pcnum.error_bound(CIRCUIT, X, scheme, dtype=format) < 0.05).all()
    with pytest.raises(ValueError, match="not for Posit"):
        pcnum.error_bound(CIRCUIT, X, dtype=Posit(16))


def test_the_probe_counts_lost_bits_in_each_layers_own_format():
    precision = Precision(Float(6, 20), layers={1: Posit(10, 0)})
    table = pcnum.probe(CIRCUIT, X, [pcnum.PowerOfTwo(), Bits()], [precision]).query("layer < 2")
    np.testing.assert_allclose(table["bits_lost"], np.log2(1 + table["max_error"] / ([2.0**-21, 2.0**-8] * 2)))
    assert set(table["path"]) == {"emulated"} and table["bound"].isna().all()
    with pytest.raises(ValueError, match="names layer 9"):
        CIRCUIT(X, dtype=Precision(Posit(8), layers={9: Posit(16)}))


def test_completions_and_training_run_in_a_format():
    graph = pcnum.Graph()
    close = graph.circuit(graph.sum([graph.indicator(0, 0), graph.indicator(0, 1)], [0.5, 0.501]))
    assert [pcnum.most_probable(close, [[0]], [False], dtype=Posit(bits)).item() for bits in (8, 16)] == [0, 1]
    histories = [
        pcnum.fit(
            pcnum.Circuit.random(pcnum.table_tree(6), 2, 3).double(),
            X,
            dtype=dtype,
            epochs=3,
            validation=0,
            progress=False,
        )
        for dtype in (torch.float64, Float(8, 40))
    ]
    np.testing.assert_allclose(histories[0]["train_bpd"], histories[1]["train_bpd"], rtol=1e-8)
    with pytest.raises(pcnum.NonFiniteLoss, match="Linear in Fixed.* underflows to 0"):
        pcnum.fit(CIRCUIT, X, pcnum.Linear(), dtype=Fixed(1, 3), progress=False)


def test_what_cannot_be_emulated_is_refused():
    for call, message in [
        (lambda: CIRCUIT(X, dtype=Posit(8), path="fast"), "no fast path"),
        (lambda: CIRCUIT(X, pcnum.EdgeLogSumExp(), Precision(Posit(8), keep_mass=True)), "keep_mass needs a scheme"),
        (
            lambda: torch.autograd.grad(CIRCUIT(X, dtype=Posit(8)).sum(), CIRCUIT.leaves.logits, create_graph=True),
            "first derivatives",
        ),
        (lambda: pcnum.dropout_moments(CIRCUIT, X, dtype=Posit(8)), "dtype must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


class Idiomatic(Bits):
    """With `out`, work in place, a vector's matmul, and operators that hide a sum."""

    def product(self, children):
        return torch.add(children[0], reduce(torch.add, children[1:], 0), out=torch.empty_like(children[0]))

    def weighted_sum(self, weights, value):
        terms = (weights.pow(1).pow_(1).log2()[:, None] + value[:, :, None]).unsqueeze(0).squeeze_(0)
        return (terms * math.log(2)).logsumexp(-1) / math.log(2)


def test_a_scheme_may_write_in_place_and_its_hidden_sums_use_the_accumulator():
    with torch.no_grad():
        truth = CIRCUIT(X, dtype=torch.float64)
        for fine in (Float(8, 40), Precision(Float(8, 40), accumulator=Float(8, 44))):
            torch.testing.assert_close(CIRCUIT(X, Idiomatic(), fine), truth, rtol=0, atol=1e-9)
        assert (CIRCUIT(X, Idiomatic(), Precision(Float(8, 40), accumulator=Float(8, 2))) - truth).abs().max() > 0.01


def test_a_schemes_own_float32_tensor_is_rounded_where_it_meets_a_value():
    class Shifted(pcnum.Linear):
        def leaf(self, stored):
            return stored * torch.tensor([1.1])

    coin = pcnum.Circuit.from_arrays([[[0.125, 0.875]]], [([[0]], [[[1.0]]])])
    assert coin([[1]], Shifted(), pcnum.E5M2).exp().item() == pytest.approx(0.875)  # and 0.9625 would round to 1


@each("scheme", (None, pcnum.Linear(), pcnum.LogSumExp(), pcnum.PowerOfTwo(), Bits()))
@pytest.mark.parametrize(
    "format", [Float(14, 9), Precision(Float(6, 5, rounding="stochastic"), accumulator=Float(6, 7))], ids=repr
)
def test_a_likelihood_is_the_same_in_every_mode_of_autograd(scheme, format):
    rat = random_rat(0, variables=2, depth=1, repetitions=2, leaves=2, heads=2)
    for circuit, x in [(CIRCUIT, X), (rat, [[0.5, -2.0]])]:
        recorded = circuit(x, scheme, format).detach()
        assert 1e-4 < (recorded - circuit(x)).abs().max() < 2
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(circuit(x, scheme, format), recorded)


def test_every_other_entry_is_the_same_under_inference_mode():
    circuit, format = random_circuit(0, variables=4, components=2, categories=3), Float(5, 1)
    x, half, scheme = states((3,) * 4)[::9], [True, False] * 2, pcnum.Linear()

    def entries():
        search = pcnum.fewest_bits(circuit, x, 0.01, schemes=[scheme], families=[Fixed])
        found = [
            search.bits,
            search.table["error"],
            pcnum.probe(circuit, x[:2], [scheme], [format]).select_dtypes(float),
            pcnum.conditional_log_likelihood(circuit, x, given=half, dtype=format).detach(),
            pcnum.most_probable(circuit, x, half, dtype=format),
            *pcnum.layer_values(circuit, x, scheme, dtype=format),
        ]
        return list(map(np.asarray, found))

    with torch.inference_mode():
        inside = entries()
    np.testing.assert_equal(inside, entries())


@pytest.mark.parametrize("made_in", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read_in", [torch.no_grad, torch.inference_mode])
def test_a_wide_value_is_read_in_another_mode_than_it_was_made_in(made_in, read_in):
    with made_in():
        root = pcnum.layer_values(CIRCUIT, X, pcnum.Linear(), dtype=Float(14, 9))[-1]
    with read_in():
        found = pcnum.Linear().read(root[0, :, 0])
    assert torch.equal(found, CIRCUIT(X, pcnum.Linear(), Float(14, 9)))
