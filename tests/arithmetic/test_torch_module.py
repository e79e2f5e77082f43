"""Gradients in the inputs, second derivatives and torch.func, against closed forms and finite differences."""

import numpy as np
import pytest
import torch
from circuits import assert_within, each, random_circuit, random_rat
from graphs import build, random_graph
from torch.func import functional_call

import pcnum

each_scheme = each("scheme", [None, *pcnum.SCHEMES, pcnum.ExtendedRange()])


class Scorer(torch.nn.Module):
    def __init__(self, circuit, scheme, dtype=torch.float64):
        super().__init__()
        self.circuit, self.scheme, self.dtype = circuit, scheme, dtype

    def forward(self, x, observed=None):
        return pcnum.log_likelihood(self.circuit, x, self.scheme, self.dtype, observed)


def rat():
    return random_rat(0, variables=5, depth=2, repetitions=2, leaves=2, heads=2)


def points(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def normal(mean, variance):
    return pcnum.Circuit.from_arrays(pcnum.Gaussians([[0]], [[[mean]]], [[[variance]]]), [([[0]], [[[1]]])])


@each_scheme
def test_first_and_second_derivatives_in_x_match_differences(scheme):
    x, observed = points(2, 5).requires_grad_(), np.array([True, False, True, True, True])
    scorer = Scorer(rat(), scheme)
    assert torch.autograd.gradcheck(lambda x: scorer(x, observed), [x], fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: scorer(x, observed), [x], fast_mode=True)


@each_scheme
@pytest.mark.parametrize("real", [False, True])
def test_derivatives_in_lent_weights_match_differences(scheme, real):
    circuit = rat() if real else random_circuit(0, variables=4, components=2, categories=3)
    x, scorer = points(2, 5) if real else torch.tensor([[0, 1, 2, 1]]), Scorer(circuit, scheme)
    names, tables = zip(*((n, (p.detach() + points(*p.shape) / 4)) for n, p in scorer.named_parameters()), strict=True)
    tables = [table.requires_grad_() for table in tables]

    def score(*tables):
        return functional_call(scorer, dict(zip(names, tables, strict=True)), (x,))

    assert torch.autograd.gradcheck(score, tables, fast_mode=True)
    assert torch.autograd.gradgradcheck(score, tables, fast_mode=True)
    by_func = torch.func.grad(lambda tables: score(*tables).sum())(tables)
    torch.testing.assert_close(by_func, list(torch.autograd.grad(score(*tables).sum(), tables)))


@each_scheme
@each("dtype", [torch.float32, torch.float64])
def test_torch_func_gives_the_closed_forms(scheme, dtype):
    scorer, x = Scorer(normal(1.0, 4.0), scheme, dtype), torch.tensor([[3.0]])
    total = lambda x: scorer(x).sum()  # noqa: E731
    assert torch.func.grad(total)(x).item() == pytest.approx(-0.5, rel=1e-5)
    assert torch.func.jacrev(scorer)(x).item() == pytest.approx(-0.5, rel=1e-5)
    assert torch.func.jvp(scorer, (x,), (torch.ones_like(x),))[1].item() == pytest.approx(-0.5, rel=1e-5)
    assert torch.func.hessian(total)(x).item() == pytest.approx(-0.25, rel=1e-5)
    assert torch.autograd.functional.hessian(total, x).item() == pytest.approx(-0.25, rel=1e-5)


@pytest.mark.parametrize("far", [30, 12345.6, 1e8, 1e30])
def test_derivatives_far_out(far):
    circuit, x = normal(0.0, 4.0), torch.tensor([[far]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(pcnum.log_likelihood(circuit, x), x)[0].item() == pytest.approx(-far / 4, rel=1e-6)
    total = lambda x: pcnum.log_likelihood(circuit, x).sum()  # noqa: E731
    assert torch.func.grad(total)(x).item() == pytest.approx(-far / 4, rel=1e-6)
    if far < 1e8:
        assert torch.func.hessian(total)(x).item() == pytest.approx(-0.25, rel=1e-6)
    else:
        with pytest.raises(ValueError, match="second derivative"):
            torch.func.hessian(total)(x)


def test_an_encoder_gets_its_gradient_through_a_frozen_circuit():
    circuit = pcnum.rat_spn((2, 2), 3, depth=2, repetitions=2, sums=2, leaves=2).requires_grad_(False)
    weight, data = points(3, 4).float().requires_grad_(), points(6, 3).float()
    loss = lambda weight, dtype: pcnum.log_likelihood(circuit, (data @ weight).view(6, 2, 2), dtype=dtype).sum()  # noqa: E731
    loss(weight, torch.float32).backward()
    step = 1e-2 * points(3, 4).float()
    slope = (loss(weight + step, torch.float64) - loss(weight - step, torch.float64)).item() / 2
    assert (weight.grad * step).sum().item() == pytest.approx(slope, rel=1e-3)


def test_a_conditional_is_differentiable_in_x_and_a_missing_value_gets_0():
    circuit, x = rat(), points(2, 5)
    x[0, 4] = torch.nan
    mask = {"given": np.arange(5) < 2, "observed": ~x.isnan()}
    conditional = lambda x: pcnum.conditional_log_likelihood(circuit, x, dtype=torch.float64, **mask)  # noqa: E731
    assert torch.autograd.gradcheck(conditional, [x.nan_to_num().requires_grad_()], fast_mode=True)
    gradient = torch.func.grad(lambda x: conditional(x).sum())(x)
    assert gradient[0, 4] == 0 and gradient.isfinite().all()


def test_a_gradient_penalty_reaches_the_weights_on_the_fast_path_too():
    circuit = pcnum.Circuit.from_arrays([[[0.25, 0.75]]], [([[0]], [[[1]]])]).float()
    logits = circuit.leaves.logits
    (gradient,) = torch.autograd.grad(pcnum.log_likelihood(circuit, [[1]], path="fast"), logits, create_graph=True)
    (second,) = torch.autograd.grad(gradient.square().sum(), logits)  # of 2 p², where p = 1/4
    assert_within(second.flatten(), np.array([1, -1]) * 4 * 0.25**2 * 0.75, 1e-6)


def test_vmap_is_refused_by_name():
    scorer, x = Scorer(rat(), None), points(2, 5)
    with pytest.raises(ValueError, match="vmap"):
        torch.func.vmap(scorer)(points(3, 2, 5))
    stacked = {name: torch.stack([table, table]) for name, table in scorer.named_parameters()}
    with pytest.raises(ValueError, match="vmap"):
        torch.func.vmap(lambda tables: functional_call(scorer, tables, (x,)))(stacked)


@each_scheme
def test_nested_forward_mode_is_refused_and_never_zero(scheme):
    circuit, x = normal(1.0, 4.0), torch.tensor([[3.0]])
    for function in (lambda x: circuit(x, scheme).sum(), lambda x: pcnum.log(x).sum()):
        with pytest.raises(ValueError, match="cannot be nested"):
            torch.func.jacfwd(torch.func.jacfwd(function))(x)


def test_a_list_of_tensors_does_not_lose_its_gradient_in_silence():
    with pytest.raises(ValueError, match="torch.stack"):
        normal(0.0, 1.0)([torch.ones(1, requires_grad=True)])
    assert normal(0.0, 1.0)([torch.ones(1)]) == normal(0.0, 1.0)([[1.0]])


@each("dtype", [torch.float32, torch.float64])
def test_each_row_gets_its_slope_however_small_its_share_of_the_loss(dtype):
    x = torch.tensor([[3.0], [20.0], [9.0], [37.0]], dtype=torch.float64, requires_grad=True)
    reciprocals = (-normal(0.0, 1.0)(x, dtype=dtype)).exp()
    reciprocals.sum().backward()
    assert torch.allclose(x.grad[:, 0], (x[:, 0] * reciprocals).detach(), rtol=1e-5)


def test_a_subnormal_weight_has_its_gradient_under_torch_func():
    circuit = pcnum.Circuit.from_arrays([[[1.0, 1e-310]]], [([[0]], [[[1.0]]])])

    def function(logits):
        return functional_call(circuit, {"leaves.logits": logits}, ([[1]],)).sum()

    logits = circuit.leaves.logits.detach()
    for transform in (torch.func.grad, torch.func.jacrev, torch.func.jacfwd):
        assert transform(function)(logits).flatten().tolist() == pytest.approx([-1, 1])
    with pytest.raises(ValueError, match="below 1e-300"):
        torch.func.hessian(function)(logits)


@each("parameters", [torch.float32, torch.float64])
def test_a_conditionals_gradient_is_free_of_the_given_values_steep_slopes(parameters):
    leaves = pcnum.Gaussians([[0], [1]], [[[0.0], [0.0]], [[-1.0], [1.0]]], [[[1e-6], [1e-6]], [[1.0], [1.0]]])
    circuit = pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.3, 0.7]]])]).to(parameters)
    x = torch.tensor([[10.0, 0.0]], dtype=parameters, requires_grad=True)
    pcnum.conditional_log_likelihood(circuit, x, given=[True, False]).backward()
    assert x.grad[0].tolist() == pytest.approx([0, 0.7 - 0.3], abs=1e-5)
    assert circuit.leaves.logits.grad[0].sum(1).tolist() == pytest.approx([0, 0], abs=1e-5)
    far = pcnum.conditional_log_likelihood(circuit, [[1e9, 0.0]], given=[True, False])
    assert far.item() == pytest.approx(-0.5 - 0.5 * np.log(2 * np.pi))
    with pytest.raises(ValueError, match="a conditional's gradient"):
        far.backward()


def kinds():
    binomial = pcnum.Circuit.from_arrays(pcnum.Binomials([0], [301], [[0.3, 0.6]]), [([[0]], [[[0.5, 0.5]]])])
    return [
        rat(),
        binomial,
        random_circuit(0, variables=4, components=2, categories=3),
        build(random_graph(2, (2, 3, 2)), (2, 3, 2)),
    ]


@each("dtype", [torch.float64, torch.float32, torch.float16])
def test_type_casts_the_parameters_and_leaves_the_wiring(dtype):
    for circuit, twin in zip(kinds(), kinds(), strict=True):
        x = pcnum.sample(circuit, 3)
        torch.nn.Sequential(circuit).type(dtype)
        assert circuit.leaves.logits.dtype == dtype
        assert torch.equal(circuit(x, path="plain"), twin.to(dtype)(x, path="plain"))


def test_a_graph_in_bfloat16_gives_the_truth_for_its_rounded_weights():
    graph = kinds()[-1].bfloat16()
    assert graph([[0, 0, 0]]).item() == pytest.approx(float(pcnum.reference_log_likelihood(graph, [[0, 0, 0]])[0]))


def test_a_cast_or_a_device_that_cannot_serve_is_refused_and_changes_nothing():
    graph = kinds()[-1]
    before = graph.to_arrays()
    for dtype in (torch.float8_e5m2, torch.complex64, torch.int64):
        with pytest.raises(ValueError, match=f"parameters can be .*, and not {dtype}"):
            graph.type(dtype)
    np.testing.assert_equal(graph.to_arrays(), before)
    with pytest.raises(ValueError, match="mps is not supported"):
        graph([[0, 0, 0]], device="mps")
    with pytest.raises(ValueError, match="meta is not supported"):
        graph.to("meta")([[0, 0, 0]])
