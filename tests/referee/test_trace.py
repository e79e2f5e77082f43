import copy
import ctypes
import gc
import math
import weakref
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import use_peers
from torch import nn
from torch.nn import functional
from trace_peers import CASES, draw, measure, outcome

import pcnum
from pcnum.referee.tracing import shadows, symptoms
from pcnum.uncertainty import moment_probe
from pcnum.uncertainty.masks import Dropout
from pcnum.uncertainty.treatments import Moments


def test_the_manuals_table_is_what_it_finds_in_other_packages(monkeypatch):
    use_peers(monkeypatch)
    if not all(map(find_spec, ["pyro", "pomegranate", "deeprob", "torchcrf", "torch_struct", "nflows", "normflows"])):
        pytest.skip("needs the packages of make install-peers")
    page = (Path(__file__).parents[2] / "docs" / "trace.md").read_text(encoding="utf-8")
    stated = {tuple(cells[1:3]): cells[4] for row in page.splitlines() if len(cells := f" {row} ".split(" | ")) == 6}
    found = {(case.package, case.input): outcome(case, *measure(case)) for case in CASES}
    assert stated == {("Package", "Input"): "The trace"} | found


def test_the_shadow_is_the_code_in_float64_through_views_and_writes():
    def scrambled(x):
        buffer = torch.zeros(3, 8, dtype=x.dtype)
        buffer[1, ::2] = x[0].exp()
        buffer.T[1::2].add_(x.T.sin(), alpha=3)
        buffer[torch.tensor([2, 2]), torch.tensor([0, 5])] += x[1, :2] / 7
        torch.mul(buffer[0], buffer[1], out=buffer[2])
        torch._foreach_div_([buffer[0], buffer[2]], 3)
        return torch.cat([buffer.flip(1), buffer.expand(2, 3, 8).sum(0)]).cumsum(1) - 20

    x = draw(3, 4)
    found, truth = pcnum.trace(scrambled, x), scrambled(x.double())
    assert found.error > 0 and found.error == pytest.approx((found.result - truth).abs().max().item(), rel=1e-9)


def test_an_effect_is_what_mending_the_line_would_change():
    def guarded(p, guard=1e-6):
        return (p + guard).log().sum()

    p = torch.tensor([1e-7, 0.5, 1e-9])
    wanted = guarded(p.double()) - guarded(p.double(), 0)
    assert pcnum.trace(guarded, p).culprit.effect == pytest.approx(wanted.item(), rel=1e-6)

    def rounded(x):
        logs = x.log_softmax(0)
        narrow = logs.half().float()
        return narrow.sum()

    logs = draw(50).double().log_softmax(0)
    found = pcnum.trace(rounded, draw(50))
    assert found.culprit.effect == pytest.approx((logs.half().double().sum() - logs.sum()).abs().item(), rel=1e-2)
    assert found.lines["line"][0] == found.culprit.line and (found.lines["effect"][1:] < 1e-4).all()


def test_guards_in_a_row_do_not_hide_each_other():
    def twice(x):
        first = x.log_softmax(0).clamp_min(-50)
        return first.clone().clamp_min(-50)

    def thrice(x):
        return torch.maximum(twice(x) * 1, torch.tensor(-40.0))

    culprit = pcnum.trace(thrice, torch.tensor([0.0, -300.0])).culprit
    assert culprit.symptom == "guard" and culprit.effect == pytest.approx(260) and "first =" in culprit.source


def test_it_runs_once_and_changes_nothing():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.LogSoftmax(1))
    for dtype in (torch.float32, torch.float64):
        plain, traced, calls = copy.deepcopy(model).to(dtype), copy.deepcopy(model).to(dtype), []
        traced.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        x = draw(5, 4).to(dtype)
        torch.manual_seed(1)
        wanted, state = plain(x), torch.get_rng_state()
        torch.manual_seed(1)
        found = pcnum.trace(traced, x, backward=True)
        assert torch.equal(found.result, wanted) and torch.equal(torch.get_rng_state(), state) and calls == [1]
        assert torch.equal(x, draw(5, 4).to(dtype)) and found.culprit is None
        torch.testing.assert_close(traced.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in traced.parameters())
        found.result.sum().backward()
    assert list(found.table["module"].unique()) == [f"Sequential.{number}" for number in range(5)]


def test_the_table_counts_each_symptom():
    def everything(x):
        small = (x - 200).exp()
        large = (x + 100).exp()
        both = small * large
        near = x.exp() - 1
        return both, near.half(), x.clamp(max=0.5)

    table = pcnum.trace(everything, torch.tensor([2.0**-12, 1.0, 150.0])).table.set_index(["operation", "call", "line"])
    columns = ["underflowed", "overflowed", "became_nan", "narrowed", "clamped"]
    counts = {name: table[name][table[name] > 0].droplevel([1, 2]).to_dict() for name in columns}
    assert counts["underflowed"] == {"exp": 2} and counts["became_nan"] == {"mul": 2}
    assert counts["clamped"] == {"clamp": 2}
    assert counts["narrowed"] == {"_to_copy": True} and table["overflowed"].tolist()[3] == 3
    assert table["cancelled_bits"].max() == pytest.approx(12, abs=0.01)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_any_mode_of_autograd(mode):
    def floored(x):
        weights = x.softmax(0)
        weights = torch.where(weights < 1e-3, 1e-3, weights)
        return (weights @ x.exp().to(x.dtype).diag()).log()

    with mode():
        assert "torch.where" in pcnum.trace(floored, torch.tensor([0.0, -20.0])).culprit.source


def test_float64_code_shows_its_guards_and_its_underflow():
    logs = torch.tensor([-900.0, -800.0], dtype=torch.float64)
    assert pcnum.trace(lambda x: x.exp().sum().log(), logs).culprit.symptom == "underflow"
    assert pcnum.trace(lambda x: x.logsumexp(0).clamp_min(-708), logs).culprit.effect == pytest.approx(92)
    assert pcnum.trace(lambda x: (x / 7).float().double().logsumexp(0), logs).culprit.symptom == "narrow"
    fine = pcnum.trace(lambda x: (x - x.max()).exp().sum().log() + x.max(), logs * 10)
    assert fine.culprit is None
    assert pcnum.trace(lambda x: (x - math.inf).exp().sum().log(), logs).culprit is None


def test_the_backward_pass_on_request():
    def masked(p):
        logs = p.log()
        return torch.where(p > 0, logs, 0).sum()

    p = torch.tensor([0.0, 0.5], requires_grad=True)
    assert pcnum.trace(masked, p).culprit is None
    culprit = pcnum.trace(masked, p, backward=True).culprit
    assert (culprit.source, culprit.backward, culprit.symptom) == ("logs = p.log()", True, "NaN") and p.grad is None
    with pytest.raises(ValueError, match="requires a gradient"):
        pcnum.trace(masked, p.detach(), backward=True)


def test_what_it_cannot_see_it_says():
    @torch.library.custom_op("pcnum_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    def through_numpy(x):
        y = x.exp()
        y.numpy()[0] = 5
        return y.log()

    def by_address(x):
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out.exp()

    circuit = pcnum.Circuit.random(pcnum.table_tree(3), 2, 2)
    cases = [
        (through_numpy, "NumPy"),
        (lambda x: twice(x.exp()), "pcnum_tests.twice.default is a custom kernel"),
        (by_address, "wrote into an empty tensor"),
        (lambda x: x * x.exp().sum().item(), "Python number"),
        (lambda x: torch.fft.fft(x).abs(), "complex"),
        (lambda x: x.exp().view(torch.int32).float(), "bits of a number"),
        (lambda x: circuit(x[None] > 0, pcnum.NoFlo()), "NumPy"),
    ]
    for function, words in cases:
        with torch.no_grad():
            found = pcnum.trace(function, draw(3))
        assert found.culprit is None and words in " ".join(found.unseen) and "Not seen" in str(found)
    assert pcnum.trace(lambda x: x.exp().log().item(), torch.tensor(-200.0)).culprit.symptom == "underflow"
    assert "Nothing could be judged" in pcnum.trace(np.exp, np.ones(2)).verdict
    with pytest.raises(ValueError, match="takes a function"):
        pcnum.trace(draw(3))
    with pytest.raises(ZeroDivisionError):
        pcnum.trace(lambda x: 1 / 0, draw(3))


def test_memory_does_not_grow_with_the_operations(monkeypatch):
    buffers, write, alive = [], shadows.Ledger.write, []

    def watched(self, tensor, worlds):
        shadow = write(self, tensor, worlds)
        buffers.extend(map(weakref.ref, shadow.buffers.values()))
        return shadow

    def chain(x):
        for _ in range(60):
            x = (x - x.max()).exp().log()
            alive.append(sum(buffer() is not None for buffer in buffers))
        return x

    monkeypatch.setattr(shadows.Ledger, "write", watched)
    gc.disable()
    try:
        pcnum.trace(chain, draw(10))
    finally:
        gc.enable()
    assert len(buffers) > 200 and max(alive[30:]) <= max(alive[:5]) < 10


def test_a_large_run_says_which_effects_it_lacks(monkeypatch):
    monkeypatch.setattr(symptoms, "SMALL", 0)
    some, every = (pcnum.trace(torch.sin, draw(3), every_line=every_line) for every_line in (False, True))
    assert some.lines["effect"].isna().any() and "every_line=True" in str(some)
    assert every.lines["effect"].notna().all() and "every_line=True" not in str(every)


class Plain(pcnum.LogSumExp):
    """A subclass takes the plain walk."""


def test_on_the_plain_walk_it_agrees_with_the_probe():
    circuit = pcnum.Circuit.random(pcnum.image_tree(8, 8), 4, init="normal")
    x = pcnum.sample(circuit, 5)
    with torch.no_grad():
        found = pcnum.trace(circuit, x, Plain(), torch.float32)
    probed = pcnum.probe(circuit, x, [Plain()], [torch.float32], gradients=False)
    sums = found.table.query("function == 'weighted_sum' and operation == 'add'")
    np.testing.assert_allclose(sums["error"], probed["max_error"][1:], rtol=1e-5)
    assert found.culprit is None and found.error == pytest.approx(probed["max_error"].iloc[-1], rel=1e-5)

    class Lost(pcnum.Linear):
        pass

    probed = pcnum.probe(circuit, x, [Lost()], [torch.float32], gradients=False)
    with torch.no_grad():
        found = pcnum.trace(circuit, x, Lost(), torch.float32)
    sums = found.table.query("function == 'weighted_sum'")
    assert found.culprit.symptom == "underflow" and "torch.mul" in found.culprit.source
    assert sums["call"][sums["error"] == math.inf].min() == probed["layer"][probed["failure"] != "none"].min()


def test_it_names_the_subtraction_in_the_variance_that_tdi_prints():
    children = [Moments(-300 * draw(2, 5, 3, seed=n).abs(), 1e-3 * draw(2, 5, 3, 1, seed=n).abs()) for n in (1, 2)]
    culprit = pcnum.trace(
        lambda: moment_probe.AsPrinted(Dropout(0.2, "edge", True)).product(children).spread.log()
    ).culprit
    assert culprit.symptom == "cancellation" and "log_square - 2 * log_mean" in culprit.source


def test_the_report_reads_as_text_as_a_page_and_as_a_figure():
    found = pcnum.trace(lambda x: x.exp().masked_fill(x<-1e9, 0).sum().log(), torch.tensor([-200.0]))  # fmt: skip
    assert "test_trace.py, line" in str(found) and "x<-1e9" in str(found) and "torch.logsumexp" in str(found)
    assert "| NaN " in str(pcnum.trace(torch.sqrt, -torch.ones(1)))
    assert "x&lt;-1e9" in found._repr_html_() and "x<-1e9" not in found._repr_html_()
    assert any("exp: inf nats" in text.get_text() for text in found.plot().legends[0].get_texts())


@pytest.mark.cuda
def test_on_a_gpu():
    def mine(x):
        probabilities = x.exp()
        return probabilities.sum(1).log()

    found = pcnum.trace(mine, (draw(4, 3) - 200).cuda())
    assert found.culprit.source == "probabilities = x.exp()" and found.result.is_cuda


# Under `inference_mode`, torch hands the trace operators that autograd would take apart.
COMPOSITE = {
    "batch norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "views of a parameter": lambda x: x.narrow(0, 1, 2).chunk(2, 1)[0].exp(),
    "a conjugate": lambda x: torch.linalg.vecdot(torch.complex(x, x), torch.complex(x, 2 * x)).imag,
    "a cast": lambda x: (x / 7).half().to(torch.float32) @ x.T,
}


@pytest.mark.parametrize("name", COMPOSITE)
def test_the_trace_is_the_same_under_inference_mode_and_on_its_tensors(name):
    x = torch.linspace(-3, 4, 12).view(3, 4).requires_grad_()
    with torch.no_grad():
        expected = pcnum.trace(COMPOSITE[name], x)
    with torch.inference_mode():
        inside, made_inside = pcnum.trace(COMPOSITE[name], x), x.clone()
    for found in (inside, pcnum.trace(COMPOSITE[name], made_inside)):
        assert torch.equal(found.result, COMPOSITE[name](x))
        assert found.error == expected.error and list(found.table["operation"]) == list(expected.table["operation"])


def test_an_input_that_retains_its_gradient_keeps_the_one_that_it_had():
    x = 2 * torch.ones(3, requires_grad=True)
    x.retain_grad()
    pcnum.trace(torch.exp, x, backward=True)
    assert x.grad is None
    x.sum().backward(retain_graph=True)
    pcnum.trace(torch.exp, x, backward=True)
    assert x.grad.tolist() == [1, 1, 1]
