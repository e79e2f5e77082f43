"""Anyone's torch code under `rounding`: each operator is rounded as the format says, or refused by its name."""

import copy
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import pcnum
from pcnum import E5M2, Float, Posit, Precision

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
MODES = (torch.enable_grad, torch.no_grad, torch.inference_mode)
FORMAT = Float(8, 10)
EXACT_SUMS, COARSE_SUMS = Precision(FORMAT, accumulator=torch.float64), Precision(FORMAT, accumulator=Float(8, 1))
STOCHASTIC = Float(8, 7, rounding="stochastic")


def listed(text):
    return [line.strip() for line in text.replace(";", "\n").strip().splitlines()]


# Each is one operator of torch, on matrices a and b, a vector v, images x, filters w and places i.
ELEMENTWISE = listed("""
    a + b; a / b; a * 0.3; 1 - a; a**3; a.exp(); a.expm1(); a.sigmoid(); a.erf(); a.lerp(b, 0.3); a.addcmul(a, b)
    torch.atan2(a, b); torch.logaddexp(a, b); a.remainder(b); a.clamp(-0.3, 0.7); F.gelu(a); F.silu(a); F.softplus(a)
    F.logsigmoid(a); F.glu(a); F.prelu(a, v); a.prod(0); a.cumprod(1); a.max(1); a.sort(); a.median(); a.topk(2)
    a.argmax(); a > b; a.long(); F.max_pool2d(x, 2); F.embedding(i, a); F.interpolate(x, scale_factor=2)
    a.scatter(0, i[None], b); a.mul_(b); a[1:, ::2].add_(1); a.T.tanh_(); torch.exp(a, out=b); torch.mul(a, a, out=a)
    torch.sin(a, out=a.new_empty(0)); torch._foreach_mul_([a, v], 0.3); torch.max(a, 0, out=(v, i))
""")
SUMS = listed("""
    a @ b; a @ v; v @ v; v @ a; x[0] @ x[1]; torch.vdot(v, v); torch.addmm(v, a, b, beta=0.3, alpha=-2); v.addmv(b, v)
    x[0].baddbmm(x[0], x[1]); F.linear(a, b, v); torch.einsum("ij,kj->ik", a, b); torch.mm(a, a, out=b); a.addmm_(b, b)
    torch.mm(a, b, out=a.new_empty(0)); torch.sum(a, 0, out=v); v.addmv_(a, b[0]); x[0].baddbmm_(x[1], x[1]); a.sum()
    x.sum((0, -1), keepdim=True); a.nansum(); a.trace(); a.mean(1); torch.mean(a, 0, out=v); a.var(); a.std(0)
    torch.var_mean(x, (2, 3), correction=0); torch.std_mean(a); a.norm(dim=1); torch.dist(a, b); a.logsumexp(1)
    a.softmax(0); a.log_softmax(1); F.layer_norm(a, [6], v, v); F.group_norm(x, 2); F.mse_loss(a, b); F.nll_loss(a, i)
    F.huber_loss(a, b); F.smooth_l1_loss(a, b); F.soft_margin_loss(a, b); F.binary_cross_entropy_with_logits(a, b)
    F.batch_norm(a, v, b[0], training=True); F.conv1d(x[0, :, :2], w[:, :, 0], v, padding=2); F.conv2d(x[:, :2], w)
    F.conv2d(x, w, v, (2, 1), (1, 2), (1, 2), 2); F.conv3d(x[None], w[:, :, None], stride=2)
""")
OTHER_SUMS = {
    "a.cumsum(0)": "cumsum",
    "a.index_add_(0, i, b)": "index_add_",
    "a.scatter_add(0, i[None], b)": "scatter_add",
    "a.index_put_((i,), b, accumulate=True)": "index_put_",
    "a.addbmm(x[0], x[1])": "addbmm",
    "F.avg_pool2d(x, 2)": "avg_pool2d",
    "F.conv_transpose2d(x, w[:4])": "convolution",
    "F.interpolate(x, scale_factor=1.5, mode='bilinear')": "upsample_bilinear2d",
    "torch.cdist(a, b)": "_cdist_forward",
    "torch.linalg.inv(a)": "linalg_inv_ex",
    "torch.linalg.slogdet(a)": "_linalg_slogdet",
    "torch.linalg.matrix_exp(a)": "linalg_matrix_exp",
}
REFUSED = {
    "torch.fft.rfft(v)": "_fft_r2c",
    "torch.linalg.eig(a)": "linalg_eig",
    "torch.view_as_complex(a.view(-1, 2)).exp()": "exp",
    "a.to_sparse()": "_to_sparse",
    "a.nextafter_(b)": "nextafter_",
    "torch._scaled_dot_product_flash_attention_for_cpu(x, x, x)": "_scaled_dot_product_flash_attention_for_cpu",
    "a.bfloat16().exp()": "exp",
    "torch.ops.higher_order.cond(a.sum() > 0, torch.exp, torch.sin, (a,))": "cond",
}


def inputs(dtype=torch.float32):
    rng = np.random.default_rng(0)
    shapes = {"a": (6, 6), "b": (6, 6), "v": (6,), "x": (2, 4, 6, 6), "w": (6, 2, 3, 2)}
    given = {name: torch.tensor(FORMAT.round(rng.normal(size=shape)), dtype=dtype) for name, shape in shapes.items()}
    return given | {"i": torch.tensor([0, 5, 2, 2, 1, 0])}


def run(code, format=None, dtype=torch.float32, mode=nullcontext):
    """The results, and then the inputs as the code leaves them."""
    given = inputs(dtype)
    with mode(), pcnum.rounding(format) if format else nullcontext():
        results = eval(code, {"torch": torch, "F": functional, **given})
    return [part for part in tree_leaves([results, given]) if part is not None]


def assert_rounded_once(code, format, mode=nullcontext):
    found, own = run(code, format, mode=mode), run(code)
    for ours, theirs, exact in zip(found, own, run(code, dtype=torch.float64), strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert torch.equal(ours.double(), FORMAT.round(exact) if exact.is_floating_point() else exact.double())
    assert [part.data_ptr() == found[0].data_ptr() for part in found] == [
        part.data_ptr() == own[0].data_ptr() for part in own
    ]


@pytest.mark.parametrize("code", [*ELEMENTWISE, *SUMS, *OTHER_SUMS])
def test_an_operator_is_rounded_once_and_keeps_its_dtypes_and_side_effects(code):
    for mode in MODES:
        assert_rounded_once(code, FORMAT, mode)
    if code in ELEMENTWISE:
        assert_rounded_once(code, COARSE_SUMS)
    elif code in SUMS:
        assert_rounded_once(code, EXACT_SUMS)
        coarse = run(code, COARSE_SUMS)
        assert not torch.equal(coarse[0], run(code, FORMAT)[0])
        assert all(map(torch.equal, coarse, run(code, COARSE_SUMS, mode=torch.inference_mode)))


@pytest.mark.parametrize(("code", "name"), (OTHER_SUMS | REFUSED).items())
def test_what_cannot_be_rounded_is_refused_by_name_and_changes_nothing(code, name):
    given, format = inputs(), COARSE_SUMS if code in OTHER_SUMS else FORMAT
    with pytest.raises(ValueError, match=f"torch's {name} is not emulated"), pcnum.rounding(format):
        eval(code, {"torch": torch, "F": functional, **given})
    torch.testing.assert_close(given, inputs(), rtol=0, atol=0)


def test_running_totals_stall_where_they_do_by_hand():
    """In E5M2, 8 + 1 is a tie that goes back to 8."""
    ones, signs, out = torch.ones(64), torch.tensor([1.0, -1.0] * 32), torch.zeros(1, 1)
    with pcnum.rounding(Precision(Float(5, 10), accumulator=E5M2)):
        assert torch.mm(ones[None], ones[:, None], out=out) is out and out.item() == 8
        assert out.addmm_(ones[None], ones[:, None]).item() == 16
        assert torch.addmm(out * torch.nan, ones[None], ones[:, None], beta=0).item() == 8
        assert functional.conv2d(ones.view(1, 4, 4, 4), ones.view(1, 4, 4, 4), ones[:1]).item() == 9
        assert [ones.mean().item(), ones.softmax(0)[0].item(), signs.var(correction=0).item()] == [1 / 8] * 3
        assert (ones > 0).sum(dtype=torch.float32).item() == 8 and (ones > 0).sum().item() == 64
        assert [ones[0].sum().item(), ones[:0].sum().item(), (ones[:0] @ ones[:0]).item()] == [1, 0, 0]


LAYERS = {
    "LSTM": lambda: (nn.LSTM(6, 4, 2, bidirectional=True), 1),
    "GRU": lambda: (nn.GRU(6, 4), 1),
    "RNN": lambda: (nn.RNN(6, 4), 1),
    "attention": lambda: (nn.MultiheadAttention(6, 2, batch_first=True).eval(), 3),
    "transformer": lambda: (nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), 1),
    "convolutions": lambda: (nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True), nn.MaxPool1d(2)), 1),
    "norms": lambda: (nn.Sequential(nn.InstanceNorm1d(6, track_running_stats=True), nn.RMSNorm(6), nn.Softmin(1)), 1),
    "dropout": lambda: (nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.RReLU(), nn.AlphaDropout()), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_follows_the_format_and_the_accumulator_alike_in_every_mode(name):
    torch.manual_seed(0)
    (layer, count), x = LAYERS[name](), inputs()["x"][0, :2]

    def outputs(format, mode=nullcontext):
        twin = copy.deepcopy(layer)
        block = pcnum.rounding(format, generator=torch.Generator().manual_seed(0)) if format else nullcontext()
        torch.manual_seed(0)
        with mode(), block:
            return tree_leaves([twin(*[x] * count), list(twin.buffers())])

    torch.testing.assert_close(outputs(Precision(torch.float32, accumulator=torch.float64)), outputs(None))
    found = outputs(FORMAT)
    assert all(torch.equal(FORMAT.round(part), part.double()) for part in found)
    assert not torch.equal(outputs(COARSE_SUMS)[0], found[0])
    first, *others = (outputs(STOCHASTIC, mode) for mode in MODES)
    assert all(all(map(torch.equal, first, other)) for other in others)
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("foreach", [False, True])
def test_a_training_step_is_rounded_too(foreach):
    def step(block):
        torch.manual_seed(0)
        model, given = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()), inputs()
        with block:
            functional.cross_entropy(model(given["a"]), given["i"]).backward()
            torch.optim.Adam(model.parameters(), foreach=foreach).step()
        return torch.cat([part.flatten() for one in model.parameters() for part in (one.detach(), one.grad)])

    found = step(pcnum.rounding(EXACT_SUMS))
    assert torch.equal(FORMAT.round(found).float(), found)
    torch.testing.assert_close(found, step(nullcontext()), rtol=0, atol=0.01)


def test_a_hessian_is_rounded_too():
    with pcnum.rounding(E5M2):
        found = torch.func.hessian(lambda x: x.exp().sum())(torch.tensor([1.0, 2.0]))
    assert found.tolist() == [[2.5, 0], [0, 7]]


def test_tensors_from_inference_mode_and_whole_numbers_and_limits():
    with torch.inference_mode():
        made = torch.tensor([[1.1, 3.9, torch.inf]])
    with pcnum.rounding(E5M2):
        assert (made[:, :2].double() @ torch.ones(2).double()).tolist() == [5] and made[0, 1].long() == 4
        assert (torch.arange(3) / 3).tolist() == [0, 0.3125, 0.625]
        assert made.nan_to_num().tolist() == [[1, 4, 57344]]


def test_the_innermost_format_holds_and_a_circuit_takes_its_own():
    x, circuit = torch.tensor([1.1]), pcnum.Circuit.random(pcnum.table_tree(2), 2, 2)
    with pcnum.rounding(E5M2):
        with pcnum.rounding(Float(5, 4)):
            assert (x * 1).item() == 1.125
        assert (x * 1).item() == 1 and Float(5, 4).round([1.1]) == 1.125
        with pytest.raises(ValueError, match="give the format as the call's dtype"):
            circuit([[0, 1]])


def test_compiled_code_is_rounded_inside_and_compiled_afterwards():
    graphs = []
    third = torch.compile(lambda x: x / 3, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with pcnum.rounding(E5M2):
        assert third(torch.ones(1)).item() == 0.3125
    assert third(torch.ones(1)).item() == pytest.approx(1 / 3) and len(graphs) == 1


@pytest.mark.parametrize("kept", ["nothing", "the format", "the block"])
def test_stochastic_rounding_goes_on_drawing_from_block_to_block(kept):
    weights, block = torch.ones(2000), pcnum.rounding(STOCHASTIC)
    for _ in range(100):
        format = STOCHASTIC if kept == "the format" else Float(8, 7, rounding="stochastic")
        with block if kept == "the block" else pcnum.rounding(format):
            weights += 2**-9
    places = (weights - 1) * 2**7  # binomial, with 100 trials and a chance of 1/4
    assert places.min() > 0 and places.mean() == pytest.approx(25, abs=0.6)
    assert places.var() == pytest.approx(18.75, abs=4)


def test_a_seed_repeats_a_whole_program():
    program = """
weights = torch.ones(20)
for _ in range(8):
    with pcnum.rounding(pcnum.Float(8, 7, rounding="stochastic", seed=seed)):
        weights += 2**-9
"""
    here, other = ({"torch": torch, "pcnum": pcnum, "seed": seed} for seed in (271828, 314159))
    exec(program, here), exec(program, other)
    command = [sys.executable, "-c", f"import torch, pcnum; seed = 271828{program}print(weights.tolist())"]
    again = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    assert again == str(here["weights"].tolist()) != str(other["weights"].tolist())


@DEVICES
def test_a_users_code_in_a_format_is_that_code_in_torchs_dtype(device):
    def mine(x, weights):
        hidden = (x @ weights.T).tanh()
        hidden[:, 0] *= 3
        hidden.view(-1).add_(x.flatten())
        return torch.exp(hidden / x.amax(), out=torch.empty_like(x)).sum(1).log()

    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(shape, generator=generator).bfloat16() for shape in ((50, 2), (2, 2)))
    given = x.float().to(device), weights.float().to(device)
    with pcnum.rounding(Precision(torch.bfloat16, accumulator=torch.float32)):
        found = mine(*given)
    assert found.dtype == torch.float32 and torch.equal(found.cpu(), mine(x, weights).float())
    assert torch.equal(given[0].cpu(), x.float()) and not torch.equal(found, mine(*given))


def test_rounding_accumulates_draws_and_refuses():
    ones = torch.ones(64)
    with pcnum.rounding(Precision(Float(5, 10), accumulator=pcnum.E5M2)):
        assert [
            ones.sum().item(),
            (ones @ ones).item(),
            torch.nn.functional.linear(ones[None], ones[None], ones[:1]).item(),
        ] == [8, 8, 9]
    torch.manual_seed(0)
    plain = torch.nn.functional.dropout(ones) > 0, torch.randn(3)
    torch.manual_seed(0)
    with pcnum.rounding(Posit(8, rounding="stochastic")):
        inside = torch.nn.functional.dropout(ones) > 0, torch.randn(3)
    assert all(map(torch.equal, plain, inside))
    with pytest.raises(ValueError, match="float32 cannot hold"), pcnum.rounding(Posit(32)):
        ones + 1
    with pytest.raises(ValueError, match="one format"):
        pcnum.rounding(Precision(Posit(8), Posit(16)))
