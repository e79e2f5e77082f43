"""What the trace blames, and what it advises. In each function, the line to blame is marked `# fault`."""

import math

import mpmath
import pytest
import torch
from torch import distributions
from torch.nn import functional
from trace_peers import draw

import pcnum
from pcnum.referee.tracing import symptoms

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """In a large run, only the causes with a symptom are followed."""
    if request.param == "large":
        monkeypatch.setattr(symptoms, "SMALL", 0)


def normal_tail(x):
    error = torch.erf(x / math.sqrt(2))
    total = 1 + error  # fault
    return torch.log(0.5 * total)


def tail_ratio(x):
    mass = distributions.Normal(0, 1).cdf(x)  # fault
    return (-0.5 * x * x).exp() / mass


def far_bin(x):
    below = torch.stack([x, x + 1]).sigmoid()
    mass = below[1] - below[0]  # fault
    return mass.log()


def log_difference(m):
    s = torch.logaddexp(m[0], m[1])
    gap = m[0] - s  # fault
    rest = 1 - gap.exp()
    return s + rest.log()


def variance(x):
    mean = x.sum() / len(x)
    squares = (x * x).sum() / len(x)
    return squares - mean**2  # fault


def deviation(x):
    spread = (x * x).mean() - x.mean() ** 2  # fault
    return spread.sqrt()


def rise(x):
    grown = x.exp()
    return grown - 1  # fault


def complement(x):
    on = x.sigmoid()
    off = 1 - on  # fault
    return off.log()


def absorbed(x):
    total = 1 + x
    return total - 1  # fault


def none_of_many(p):
    spared = 1 - p  # fault
    return 1e15 * spared.log()


def wave(x):
    angle = x[0] * x[1]  # fault
    return angle.cos()


def positions(x):
    steps = torch.arange(3000, dtype=x.dtype)  # fault
    return steps.cos()


def running_total(x):
    total = torch.zeros_like(x)
    for _ in range(300):
        total = total + x  # fault
    return total


def squared_length(x):
    squares = x * x  # fault
    return squares.sum().sqrt()


def log_determinant(x):
    volume = torch.det(x * torch.eye(200, dtype=x.dtype))  # fault
    return volume.log()


def log_of_softmax(x):
    p = x.softmax(0)  # fault
    return p.log()


def log_of_sigmoid(x):
    p = x.sigmoid()  # fault
    return p.log()


def log_of_erfc(x):
    tail = torch.erfc(-x / math.sqrt(2))  # fault
    return (tail / 2).log()


def log_of_sum(x):
    p = x.exp()  # fault
    weighted = 0.3 * p
    return weighted.sum().log()


def log_of_product(x):
    joint = x.expand(200).prod()  # fault
    return joint.log()


def by_hand(x):
    p = x.exp()  # fault
    return p / p.sum()


def soft(x):
    grown = x.exp()  # fault
    return (1 + grown).log()


def no_mass(x):
    shift = x.max()
    relative = x - shift  # fault
    return relative.exp().sum().log() + shift


def entropy(p):
    logs = p.log()
    return -(p * logs).sum()  # fault


def rounded(x):
    narrow = x.half()  # fault
    return narrow.float().log()


def autocast(x):
    with torch.autocast(x.device.type, BF16):
        sums = x[None] @ x[:, None]  # fault
    return sums.float().log()


def narrow_buffer(x):
    out, logs = torch.empty(x.shape, dtype=BF16), x.log()
    out[:] = logs  # fault
    return out.float()


def mask_of_underflow(x):
    p = x.exp()  # fault
    return torch.where(p > 0, p.log(), -1e4)


def logistic(x):
    odds = (-x).exp()  # fault
    return (1 / (1 + odds)).log()


def small_root(b):
    root = (b * b - 4).sqrt()
    return (root - b) / 2  # fault


def log_ndtr(x):
    return mpmath.log(mpmath.ncdf(x))


def shifted_by_zero(x):
    shift = x.max().nan_to_num(neginf=0)
    return (x - shift).exp().sum().log() + shift


BOTH = (F32, F64)
# The code, its input and dtypes, the symptom, a part of the cure, the code with that cure, and the true result.
CURES = [
    (normal_tail, -10.0, BOTH, "cancellation", "log_ndtr", torch.special.log_ndtr, log_ndtr(-10)),
    (normal_tail, -5.0, [F32], "cancellation", "log_ndtr", torch.special.log_ndtr, log_ndtr(-5)),
    (log_of_erfc, -40.0, BOTH, "underflow", "log_ndtr", torch.special.log_ndtr, log_ndtr(-40)),
    (rise, 1e-20, BOTH, "cancellation", "expm1", torch.expm1, 1e-20),
    (rise, -1e-6, [F32], "cancellation", "expm1", torch.expm1, math.expm1(-1e-6)),
    (complement, 40.0, BOTH, "cancellation", "logsigmoid(-x)", lambda x: functional.logsigmoid(-x), -40),
    (none_of_many, 1e-15, BOTH, "rounding", "log1p", lambda p: 1e15 * torch.log1p(-p), -1),
    (variance, [1e4, 1e4 + 1], [F32], "cancellation", "torch.var", lambda x: x.var(correction=0), 0.25),
    (variance, [1e9, 1e9 + 1], [F64], "cancellation", "torch.var", lambda x: x.var(correction=0), 0.25),
    (log_difference, [-3300, -3307], [F32], "cancellation", "float64", lambda m: log_difference(m.double()), -3307),
    (wave, [1800, 0.56], [F16], "narrow", "must be float32", lambda x: wave(x.float()), math.cos(1800 * 1147 / 2048)),
    (running_total, 1.0, [BF16], "narrow", "must be float32", lambda x: running_total(x.float()), 300),
    (squared_length, [300, 400], [F16], "overflow", "must be float32", lambda x: squared_length(x.float()), 500),
    (rounded, 1 + 2**-12, [F32], "narrow", "must be float32", torch.log, math.log1p(2**-12)),
    (log_determinant, 2**-6, BOTH, "underflow", "slogdet", lambda x: (x * torch.eye(200)).slogdet()[1], -831.7766),
    (log_of_softmax, [0, -800], BOTH, "underflow", "log_softmax", lambda x: x.log_softmax(0), [0, -800]),
    (log_of_sigmoid, -800, BOTH, "underflow", "logsigmoid", functional.logsigmoid, -800),
    (log_of_sum, [-800], BOTH, "underflow", "logsumexp", lambda x: (x + math.log(0.3)).logsumexp(0), -801.20397),
    (log_of_product, 2**-6, BOTH, "underflow", "add them", lambda x: x.expand(200).log().sum(), -831.7766),
    (by_hand, [800, 800], BOTH, "overflow", "torch.softmax", lambda x: x.softmax(0), [0.5, 0.5]),
    (soft, 800, BOTH, "overflow", "softplus", functional.softplus, 800),
    (no_mass, [-math.inf], BOTH, "NaN", "shift by 0", shifted_by_zero, -math.inf),
    (entropy, [0, 0.5, 0.5], BOTH, "NaN", "xlogy", lambda p: -torch.xlogy(p, p).sum(), math.log(2)),
]


def blamed(function, values, dtype=F32, **options):
    x = torch.as_tensor(values, dtype=dtype).requires_grad_(bool(options))
    return pcnum.trace(function, x, **options).culprit


def is_right(result, truth):
    truth = torch.tensor(truth if isinstance(truth, list) else float(truth), dtype=F64)
    return torch.allclose(result.double(), truth, rtol=1e-5 if truth.abs().max() < 1000 else 1e-7, atol=0)


@pytest.mark.parametrize("case", CURES, ids=lambda case: case[0].__name__)
def test_the_line_is_blamed_and_its_cure_mends_it(case):
    function, values, dtypes, symptom, advice, cured, truth = case
    for dtype in dtypes:
        x, culprit = torch.tensor(values, dtype=dtype), blamed(function, values, dtype)
        assert culprit.source.endswith("# fault") and culprit.symptom == symptom and advice in culprit.cure
        assert not is_right(function(x), truth)
        assert is_right(cured(x), truth)


@pytest.mark.parametrize(
    ("function", "values", "dtype", "symptom"),
    [
        (tail_ratio, -10.0, F64, "cancellation"),
        (far_bin, 40.0, F32, "cancellation"),
        (far_bin, 40.0, F64, "cancellation"),
        (log_difference, [-3300, -3350], F32, "cancellation"),
        (log_difference, [-3300, -3350], F64, "cancellation"),
        (log_difference, [-3300, -3325], F64, "cancellation"),
        (absorbed, 1e-20, F64, "cancellation"),
        (deviation, [1e9 + 0.1 * n for n in range(7)], F64, "cancellation"),
        (wave, [1e15, 0.56], F64, "rounding"),
        (log_of_sum, [-735], F64, "underflow"),
        (squared_length, [1e-200], F64, "underflow"),
        (logistic, -800, F64, "overflow"),
        (small_root, 1e9, F64, "cancellation"),
    ],
)
def test_what_float64_shares_is_blamed_and_not_sent_to_float64(function, values, dtype, symptom):
    culprit = blamed(function, values, dtype)
    assert culprit.source.endswith("# fault") and culprit.symptom == symptom and "float64" not in culprit.cure


@pytest.mark.parametrize(
    ("function", "values", "dtype", "symptom"),
    [
        (autocast, [0.3, 0.7], F32, "narrow"),
        (narrow_buffer, [0.3, 0.7], F32, "narrow"),
        (mask_of_underflow, [-200], F32, "underflow"),
        (log_of_sum, [-800], F64, "underflow"),
        (logistic, [-800], F64, "overflow"),
        (log_difference, [-3300, -3307], F32, "cancellation"),
        (normal_tail, [-10], F64, "cancellation"),
        (wave, [1800, 0.56], F16, "narrow"),
        (entropy, [0, 1], F32, "NaN"),
    ],
)
def test_a_symptom_is_found_in_a_run_of_any_size(function, values, dtype, symptom, size):
    culprit = blamed(function, values, dtype)
    assert culprit.source.endswith("# fault") and culprit.symptom == symptom


@pytest.mark.parametrize("dtype", BOTH)
def test_careful_layers_have_no_culprit(dtype, size):
    def layers(logs):
        logs = (logs - torch.tensor([0, 0, 150.0, 900.0])).clamp(min=-900)  # terms that do not count
        logs = logs.masked_fill(torch.arange(8)[:, None] == 3, -math.inf)
        for depth in range(6):
            shift = logs.amax(1, keepdim=True).clamp(min=torch.finfo(dtype).min)
            relative = logs - shift
            logs = (relative.exp_() @ draw(4, 4, seed=depth).to(dtype).softmax(0)).log() + shift
        return logs

    x = (draw(8, 4) - 50).to(dtype)
    found = pcnum.trace(layers, x)
    assert found.culprit is None and not found.unseen and torch.equal(found.result, layers(x))


TRUE_ZEROS = {
    "a given 1": lambda x: (1 - x).log(),
    "a share of counts": lambda x: (1 - 4 * x / 4).log(),
    "a circle's edge": lambda x: (1 - x * x).sqrt(),
    "exp at 0": lambda x: 1 - (-x).exp(),
    "the least of its kind": lambda x: (y := (x + 0.3).log().exp()) - y.min(),
    "the same twice": lambda x: ((x + 2).sin() - (x + 2).sin()).abs(),
    "a mask": lambda x: (x + (1 - x.round() * x.round()) * torch.finfo(x.dtype).min).softmax(0),
}


@pytest.mark.parametrize("name", TRUE_ZEROS)
@pytest.mark.parametrize("dtype", BOTH)
def test_a_true_zero_is_no_cancellation(name, dtype):
    assert blamed(TRUE_ZEROS[name], [0, 0.3, 1], dtype) is None


def test_in_16_bits_it_names_each_line_that_must_be_float32_and_no_other():
    def waves(x):
        fast = x * 0.56
        slow = x * 0.0001
        other = x * 0.77
        return fast.cos() + slow.cos() + other.sin()

    first = waves.__code__.co_firstlineno
    cure = blamed(waves, range(1800, 1810), F16).cure
    assert [f".py:{first + line}" in cure for line in range(1, 5)] == [True, False, True, False]
    assert blamed(positions, 0, F16).source.endswith("# fault")
    for dtype in (F16, BF16):
        assert blamed(lambda x: (x - x.max()).exp().sum().log() + x.max(), 5 * draw(50), dtype) is None


def test_the_effect_of_a_cancellation_is_the_error_that_it_makes():
    x = 1000 + draw(1000)
    found, truth = pcnum.trace(variance, x), x.double().var(correction=0)
    assert found.culprit.effect == pytest.approx((found.result / truth).log().abs().item(), rel=0.01)
    # The rounding of one line alone may make the variance negative, where the real run's is not.
    traces = [pcnum.trace(variance, 3000 + draw(100, scale=0.7, seed=seed)) for seed in range(8)]
    assert all((found.lines["effect"] < math.inf).all() for found in traces if found.result > 0)


def test_a_gradient_is_blamed_on_the_line_that_first_loses_it():
    def length(x):
        squares = (x * x).sum()
        return squares.sqrt()  # fault

    def cured(x):
        squares = (x * x).sum()
        return squares.where(squares > 0, 1).sqrt() * (squares > 0)

    for sign in (1, -1):
        culprit = blamed(lambda x, sign=sign: sign * length(x), [0, 0], backward=True)
        assert culprit.source.endswith("# fault") and culprit.backward and "torch.where" in culprit.cure
    assert blamed(cured, [0, 0], backward=True) is None
    for function in (log_of_sum, by_hand):
        culprit = blamed(function, [-800, -801], F64, backward=True)
        assert culprit.source.endswith("# fault") and (culprit.symptom, culprit.backward) == ("underflow", False)


def test_a_constant_sum_of_results_is_no_fault():
    for function in (lambda x: x.softmax(-1), by_hand, lambda x: x.softmax(-1).sum()):
        assert blamed(function, draw(4, 5), backward=True) is None


def test_a_table_may_lose_an_entry_that_does_not_count():
    logs = draw(2, 3, 4).index_put((torch.tensor(0),) * 3, torch.tensor(-120.0))
    for axes in [(0,), (1, 2), (0, 2), (0, 1, 2)]:
        assert blamed(lambda x, axes=axes: (x - x.logsumexp(axes, keepdim=True)).exp(), logs) is None
    assert blamed(torch.exp, logs).symptom == "underflow"


def test_a_floor_gets_its_effect_and_no_order():
    culprit = blamed(lambda p: p.clamp(1e-3, 1 - 1e-3).log(), 1e-30)
    assert culprit.effect == pytest.approx(27 * math.log(10)) and "remove" not in str(culprit).lower()


def test_it_says_where_a_clamp_is():
    class SafeLog(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.log()

        @staticmethod
        def backward(context, gradient):
            return gradient / context.saved_tensors[0].clamp(min=1e-7)  # fault

    culprit = blamed(SafeLog.apply, 1e-9, backward=True)
    assert culprit.source.endswith("# fault") and culprit.backward and not culprit.inside
    culprit = blamed(lambda p: distributions.Categorical(probs=p).logits, [1, 1e-20])
    assert culprit.file == __file__ and culprit.inside.startswith("torch/distributions/utils.py, line ")
    assert "inside a library" in str(culprit) and "`logits`" in culprit.cure
    assert blamed(lambda p: distributions.Categorical(logits=p.log()).logits, [1, 1e-20]) is None


def test_it_does_not_advise_what_the_line_does():
    weights = torch.tensor([0.0, 1.0])
    shifted = blamed(lambda x: ((x - x.max()).exp() @ weights).log() + x.max(), [0, -200])
    assert shifted.symptom == "underflow" and "maximum" not in shifted.cure
    summed = blamed(lambda x: (x - x.logsumexp(0)).exp().mul(weights).sum().log(), [0, -200])
    assert summed.symptom == "underflow" and "logsumexp" not in summed.cure
    assert blamed(lambda x: (x - x.max()).exp().sum() / 0, [0, -200]).cure == ""


@pytest.mark.parametrize(
    ("function", "values", "dtype", "untrue"),
    [
        (lambda x: (x.exp() - 1).log(), 100, F32, "softplus"),
        (lambda x: x / x.exp().sum(), [-105, -105], F32, "softmax"),
        (lambda x: x[0].erf() - x[1].erf(), [0.500001, 0.5], F32, "log_ndtr"),
        (lambda x: x[0] * x[1].log(), [math.inf, 1], F32, "xlogy"),
        (lambda x: (x * 0.56).cos() + (1 + x).log() / 100, 1803, F16, "log1p"),
    ],
)
def test_it_does_not_advise_a_function_that_computes_something_else(function, values, dtype, untrue):
    assert untrue not in blamed(function, values, dtype).cure


@pytest.mark.parametrize(
    "ending",
    [
        lambda y: functional.avg_pool1d(y.relu(), 2),
        lambda y: y.clamp(min=0) / 3,
        lambda y: 0.5 * y**2,
        lambda y: functional.mse_loss(y, torch.zeros_like(y), reduction="none"),
    ],
)
def test_a_value_that_was_signed_may_be_near_0(ending):
    assert blamed(lambda x: ending(x * 0.1 - 0.3), [[3.00001, -1, 20, 30]]) is None


def test_an_error_carries_the_report():
    def model(x):
        scale = x.sqrt()  # fault
        return distributions.Normal(torch.zeros(2).exp(), scale, validate_args=True)  # torch.compile turns that off

    def sampled(x):
        return torch.multinomial(by_hand(x), 1)

    def from_sums(x):
        return distributions.Normal(0, variance(x).sqrt(), validate_args=True)

    def explained(x):
        if by_hand(x).isnan().any():
            raise ValueError(f"NaN from inputs between {x.min().item()} and {x.max().item()}")

    def factorised(x):
        kernel = (-(x[:, None] - x).square()).exp()  # fault
        return torch.linalg.cholesky(kernel)

    cases = [(model, [1.0, -1], "NaN"), (sampled, [100.0, 0], "overflow"), (from_sums, [1e4, 1e4 + 1], "cancellation")]
    cases += [(explained, [100.0, 0], "overflow"), (factorised, [0, 1e-4, 5], "rounding")]
    for function, values, symptom in cases:
        with pytest.raises((ValueError, RuntimeError)) as plain:
            function(torch.tensor(values))
        with pytest.raises(plain.type) as traced:
            blamed(function, values)
        culprit = traced.value.trace.culprit
        assert culprit.source.endswith("# fault") and culprit.symptom == symptom
        assert traced.value.args == plain.value.args and str(culprit) in traced.value.__notes__[0]
    with pytest.raises(ZeroDivisionError) as unrelated:
        blamed(lambda x: x.exp() * (1 / 0), -200)
    assert unrelated.value.trace.culprit is None


def test_a_lazy_module_makes_its_parameters_during_the_trace():
    assert blamed(torch.nn.LazyLinear(3), draw(2, 4), backward=True) is None


def test_a_compiled_function_is_traced_eagerly_and_stays_compiled():
    runs = []

    def backend(graph, _):
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    def either(x):
        return torch.cond(x.sum() < 0, log_of_sum, torch.sum, (x,))

    x = torch.tensor([-200.0])
    for function, whole in [(log_of_sigmoid, False), (either, True)]:
        compiled = torch.compile(function, backend=backend, fullgraph=whole)
        assert pcnum.trace(compiled, x).culprit.source.endswith("# fault") and not runs
        compiled(x)
        assert runs.pop()
    assert pcnum.trace(either, x).culprit.source.endswith("# fault")
    assert blamed(either, [-1.0], backward=True) is None
