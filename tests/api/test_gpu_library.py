"""The whole library on a GPU: the same answers as on the CPU, the same bits twice, and within the free memory."""

import copy
import dataclasses
import inspect
import math

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import assert_within, each

import pcnum
from pcnum.uncertainty import scores

pytestmark = pytest.mark.cuda

RNG = np.random.default_rng(0)
CODES, REALS, CLASSES = RNG.integers(3, size=(12, 4)), RNG.normal(size=(12, 4)), RNG.integers(2, size=12)
SEEN = RNG.random((12, 4)) < 0.8
FRAME = pd.DataFrame(np.array(list("abc"))[CODES], columns=list("wxyz"))
ONE_SCHEME = {"schemes": [pcnum.NoFlo()], "dtypes": [torch.float64]}
TRAINING = {"epochs": 2, "batch_size": 8, "validation": 0.2, "progress": False}


def table():
    return pcnum.Circuit.random(pcnum.table_tree(4, "random"), 3, 3)


def rat(heads=2):
    return pcnum.rat_spn(4, heads, depth=2, repetitions=2, sums=2, leaves=2)


def mixed():
    """A categorical, a Binomial and two Gaussian variables. `CODES` are valid inputs."""
    leaves = [
        pcnum.Categoricals([0], [[[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]]),
        pcnum.Binomials([1], 2, [[0.3, 0.8]]),
        pcnum.Gaussians([[2, 3]], [[[0.0, 1.0], [2.0, 0.5]]], np.ones((1, 2, 2))),
    ]
    return pcnum.Circuit.from_arrays(leaves, [([[0, 1, 2]], [[[0.4, 0.6]]])])


def weights(circuit):
    return [logits.detach().cpu() for logits in circuit.parameters()]


def trained(circuit, x=CODES, **options):
    if circuit.heads > 1:
        pcnum.fit_classifier(circuit, x, CLASSES, **TRAINING | options)
    else:
        pcnum.fit(circuit, x, **TRAINING | options)
    return circuit


def gradients(circuit, x, **options):
    return torch.autograd.grad(pcnum.log_likelihood(circuit, x, **options).sum(), list(circuit.parameters()))


# Repeatable training

RECIPES = {
    "Adam": lambda: trained(table(), device="cuda", path="plain"),
    "Adam in float64": lambda: trained(table().double(), device="cuda"),
    "Adam in Linear": lambda: trained(table(), device="cuda", scheme=pcnum.Linear(), observed=SEEN),
    "EM": lambda: trained(table().double(), device="cuda", em=pcnum.EM()),
    "smoothing": lambda: trained(table().double(), device="cuda", smoothing=pcnum.Smoothing(taper=math.inf)),
    "Gaussians": lambda: trained(rat(1), REALS, device="cuda"),
    "classifier": lambda: trained(rat(), REALS, device="cuda"),
    "mixed leaves": lambda: trained(mixed(), device="cuda"),
}


@each("recipe", RECIPES)
def test_plain_training_repeats_bit_for_bit(recipe):
    first, second = RECIPES[recipe](), RECIPES[recipe]()
    assert all(map(torch.equal, weights(first), weights(second))) and first.device.type == "cpu"


def test_a_gradient_repeats_where_three_partitions_share_their_regions():
    rng, leaves = np.random.default_rng(0), table().to_arrays()[0][:2]
    mixture = ([[[0, 1]] * 3], rng.dirichlet(np.ones(27), (1, 1)), "mixture")
    circuit = pcnum.Circuit.from_arrays(leaves, [mixture]).cuda()
    first, second = (gradients(circuit, CODES[:, :2], dtype=torch.float64) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_the_gradient_of_an_input_repeats_where_many_regions_hold_its_variable():
    circuit = pcnum.rat_spn(4, 1, depth=2, repetitions=8, sums=2, leaves=2).cuda()
    x = torch.tensor(REALS, device="cuda", requires_grad=True)
    first, second = (torch.autograd.grad(circuit(x).sum(), x)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_transposed_logits_train_the_same_on_another_device_and_come_home():
    usual, transposed = table().double(), table().double()
    for logits in transposed.parameters():
        logits.data = logits.data.mT.contiguous().mT
    memory = [(logits.data_ptr(), logits.stride()) for logits in transposed.parameters()]
    assert all(map(torch.equal, weights(trained(usual, device="cuda")), weights(trained(transposed, device="cuda"))))
    assert [(logits.data_ptr(), logits.stride()) for logits in transposed.parameters()] == memory


@pytest.mark.parametrize(("home", "device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_refused_fit_leaves_the_circuit_on_its_device(home, device):
    circuit = table().to(home)
    with pytest.raises(ValueError, match="no fast path"):
        trained(circuit, FRAME, device=device, path="fast", scheme=pcnum.Linear())
    assert {tensor.device.type for tensor in (*circuit.parameters(), *circuit.buffers())} == {home}
    assert all(map(torch.equal, weights(circuit), weights(table()))) and circuit.columns is None


# Blocks that fit the free memory

FREE = 2**24  # bytes
WIDE = pcnum.Circuit.random(pcnum.table_tree(16), 32, 2)
MANY = RNG.integers(2, size=(2048, 16))  # whose leaves' values alone fill half of `FREE`, in float64
WIDE_RAT = pcnum.rat_spn(16, 2, depth=2, repetitions=8, sums=4, leaves=16)
MANY_REALS = RNG.normal(size=(512, 16))
LARGE_CALLS = {
    "float64": lambda: pcnum.log_likelihood(WIDE, MANY, dtype=torch.float64, device="cuda"),
    "its gradient": lambda: gradients(WIDE, MANY, dtype=torch.float64, device="cuda"),
    "error_bound": lambda: pcnum.error_bound(WIDE, MANY[:1024], device="cuda"),
    "a step": lambda: trained(copy.deepcopy(WIDE).double(), MANY, batch_size=2048, epochs=1, device="cuda"),
    "dropout_moments": lambda: pcnum.dropout_moments(WIDE_RAT, MANY_REALS[:64], device="cuda"),
    "dropout_samples": lambda: pcnum.dropout_samples(WIDE_RAT, MANY_REALS, passes=2, device="cuda"),
}


@pytest.fixture
def crowded_gpu(monkeypatch):
    """A GPU that says it has `FREE` bytes left. Returns a function for the most that was used since."""
    square = torch.ones(8, 8, device="cuda", requires_grad=True)
    (square @ square).sum().backward()  # cuBLAS takes a workspace once for each thread
    torch.cuda.empty_cache()
    start, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (FREE + start - torch.cuda.memory_allocated(), total))
    torch.cuda.reset_peak_memory_stats()
    return lambda: torch.cuda.max_memory_allocated() - start


@each("call", LARGE_CALLS)
def test_blocks_fit_the_free_memory(call, crowded_gpu):
    LARGE_CALLS[call]()
    assert 0 < crowded_gpu() <= FREE


def test_the_draws_of_a_seed_do_not_depend_on_the_free_memory(request):
    circuit, observed = copy.deepcopy(WIDE).cuda(), np.arange(16) < 8
    expected = pcnum.impute(circuit, MANY[:300], observed)
    request.getfixturevalue("crowded_gpu")
    assert torch.equal(pcnum.impute(circuit, MANY[:300], observed), expected)


def test_the_kernels_blocks_fit_the_free_memory(crowded_gpu):
    pytest.importorskip("triton")
    from pcnum.kernels.gpu.driver import GpuEvaluator

    evaluator = GpuEvaluator(copy.deepcopy(WIDE).cuda(), pcnum.NoFlo())
    assert FREE / 32 < evaluator.block * evaluator.wiring.bytes_per_input(backward=True) <= FREE / 8


# Scores


@pytest.mark.parametrize("labels_on", ["cuda", "cpu"])
def test_scores_take_tensors_on_a_gpu(labels_on):
    posterior = torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.9, 0.1], [0.7, 0.3]], dtype=torch.float64).cuda()
    labels = torch.tensor([0, 1, 1, 0], device=labels_on)
    inliers, outliers = torch.tensor([0.1, 0.2, 0.5, 0.9]).cuda(), torch.tensor([0.4, 0.8]).cuda()
    assert scores.accuracy(posterior, labels) == 0.75
    assert scores.calibration_error(posterior, labels) == pytest.approx((0.4 + 0.3) / 2)
    assert scores.false_positive_rate(inliers, outliers) == 0.5
    assert scores.roc_auc(inliers, outliers) == 5 / 8


# The default arithmetic, where it redoes rows


@each("path", ["plain", "auto"])
def test_the_default_redoes_rows_that_underflow(path):
    leaves = np.tile([[[1 - 1e-6, 1e-6], [1e-6, 1 - 1e-6]]], (20, 1, 1))
    circuit = pcnum.Circuit.from_arrays(leaves, [([list(range(20))], [[[0.5, 0.5]]])])
    x = np.array([[0] * 20, [0] * 8 + [1] * 12])
    truth = [math.log(0.5 * (1 - 1e-6) ** 20), math.log(0.5 * 1e-48 * (1 - 1e-6) ** 12)]
    log_p = pcnum.log_likelihood(circuit, x, device="cuda", path=path)
    assert log_p.is_cuda
    assert_within(log_p, np.array(truth), 1e-4)
    (gradient,) = torch.autograd.grad(log_p[1], circuit.tables[1].logits)
    assert_within(gradient.flatten(), np.array([-0.5, 0.5]), 1e-4)
    conditional = pcnum.conditional_log_likelihood(circuit, x, given=np.arange(20) < 19, device="cuda", path=path)
    assert_within(conditional, np.full(2, math.log1p(-1e-6)), 1e-4)


def far_gaussians():
    means = np.tile([[[0.0], [15.0]]], (2, 1, 1))
    leaves = pcnum.Gaussians(np.array([[0], [1]]), means, np.ones_like(means))
    return pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[0.5, 0.5]]])])


@pytest.mark.parametrize("x_on", ["cpu", "cuda"])
def test_gradients_reach_inputs_far_from_every_gaussian(x_on):
    x = torch.tensor([[0.0, 15.0], [1.0, 0.0], [1e8, 15.0]], dtype=torch.float64, device=x_on, requires_grad=True)
    log_p = pcnum.log_likelihood(far_gaussians().cuda(), x)
    truth = np.array([-112.5, -0.5 - math.log(2), -((1e8 - 15) ** 2) / 2 - math.log(2)]) - math.log(2 * math.pi)
    assert_within(log_p, truth, np.maximum(1e-4, 1e-6 * np.abs(truth)))
    log_p.sum().backward()
    slopes = np.array([[7.5, -7.5], [-1, 0], [15 - 1e8, 0]])
    assert x.grad.device.type == x_on
    assert_within(x.grad, slopes, np.maximum(1e-4, 1e-6 * np.abs(slopes)))


def test_second_derivatives_and_torch_func_work():
    circuit, x = far_gaussians().cuda(), torch.tensor([[1.0, 0.0]], dtype=torch.float64, device="cuda")

    def log_p(x):
        return pcnum.log_likelihood(circuit, x, dtype=torch.float64).sum()

    assert_within(torch.func.grad(log_p)(x), np.array([[-1.0, 0]]), 1e-9)
    assert_within(torch.autograd.functional.hessian(log_p, x).view(2, 2), -np.eye(2), 1e-9)


# The audit


def candidate_for(circuit, bias=0.0):
    def candidate(x, dtype):
        return pcnum.log_likelihood(circuit, x, dtype=dtype, path="plain") + bias

    return candidate


def test_the_audit_tells_a_right_candidate_from_a_wrong_one():
    circuit, x = table().cuda(), torch.tensor(CODES).cuda()
    assert pcnum.audit(candidate_for(circuit), circuit, x, dtypes=[torch.float32]).passed
    assert not pcnum.audit(candidate_for(circuit, 0.5), circuit, x, dtypes=[torch.float32]).passed


# torch.set_default_device("cuda")


def resumed(to, folder):
    trained(to(table().double()), checkpoint=folder / "run", epochs=1)
    return trained(to(table().double()), checkpoint=folder / "run")


def reloaded(circuit, folder):
    circuit.save(folder / "circuit")
    loaded = pcnum.Circuit.load(folder / "circuit")
    loaded.load_state_dict(circuit.state_dict())
    return pcnum.Circuit.from_arrays(*loaded.to_arrays())


def results_reread(folder):
    pcnum.write_results(pd.DataFrame({"bpd": [1.5]}), folder / "results.csv")
    return pcnum.read_results(folder / "results.csv")["bpd"]


def audited(circuit):
    return pcnum.audit(candidate_for(circuit), circuit, torch.tensor(CODES, device=circuit.device)).passed


def coin(folder):
    (folder / "coin.psdd").write_text("psdd 1\nT 0 0 1 -1.0\n")
    return pcnum.read_circuit(folder / "coin.psdd")


def rounded(logits):
    with pcnum.rounding(pcnum.E5M2):
        return logits.detach().exp().sum(1)


ONE_FAMILY = {"schemes": [pcnum.Linear()], "families": [pcnum.Float]}
# Each call gets a function `to` that puts a circuit on its device, and a folder. Its name lists what it covers.
CALLS = {
    "table_tree rat_spn": lambda to, _: [to(table()), to(rat())],
    "image_tree": lambda to, _: to(pcnum.Circuit.random(pcnum.image_tree(2, 3), 2, 2)),
    "read_data circuit_for": lambda to, _: [pcnum.read_data(FRAME).x, to(pcnum.circuit_for(FRAME, 2))],
    "files": lambda to, folder: [reloaded(to(make()), folder) for make in (table, rat, mixed)],
    "write_results read_results": lambda _, folder: results_reread(folder),
    "load_dataset": lambda *_: pcnum.load_dataset("fashion-mnist-sample").test.x[:2],
    "log": lambda *_: pcnum.log(torch.tensor([0.0, 0.5])),
    "log_likelihood": lambda to, _: [to(table())(CODES), gradients(to(table()), CODES, observed=SEEN)],
    "log_likelihood of Gaussians": lambda to, _: [to(rat())(30 * REALS), gradients(to(rat()), 30 * REALS)],
    "log_likelihood of mixed leaves": lambda to, _: [to(mixed())(CODES), gradients(to(mixed()), CODES, observed=SEEN)],
    "impute mixed leaves": lambda to, _: pcnum.impute(to(mixed()), CODES, SEEN).cpu().numpy()[SEEN],
    "probe mixed leaves": lambda to, _: pcnum.probe(to(mixed()), CODES[:2], **ONE_SCHEME)["max_error"],
    "conditional_log_likelihood": lambda to, _: pcnum.conditional_log_likelihood(to(rat()), 30 * REALS, given=SEEN),
    "layer_values": lambda to, _: [pcnum.layer_values(to(table()), CODES, s, path="plain") for s in pcnum.SCHEMES],
    "bits_per_dimension": lambda to, _: pcnum.bits_per_dimension(to(rat(1))(REALS), 4),
    "sample": lambda to, _: [pcnum.sample(to(table()), 5).shape, pcnum.sample(to(rat(1)), 5).shape],
    "impute": lambda to, _: pcnum.impute(to(table()), CODES, SEEN).cpu().numpy()[SEEN],
    "fit": lambda to, _: [trained(to(table().double()), FRAME), trained(to(rat(1).double()), REALS)],
    "fit by EM": lambda to, _: trained(to(table().double()), em=pcnum.EM(), smoothing=pcnum.Smoothing(taper=1)),
    "fit with smoothing": lambda to, _: trained(to(table().double()), smoothing=pcnum.Smoothing(taper=1)),
    "fit by kernels": lambda to, _: pcnum.fit(to(table()), CODES, epochs=1, progress=False)["train_bpd"],
    "fit by Linear": lambda to, _: pcnum.fit(to(table()), CODES, pcnum.Linear(), epochs=1, progress=False)["train_bpd"],
    "fit with a checkpoint": resumed,
    "fit_classifier": lambda to, folder: trained(to(rat().double()), REALS, checkpoint=folder / "run"),
    "reference_log_likelihood": lambda to, _: pcnum.reference_log_likelihood(to(table()), CODES[:2]),
    "reference_layers": lambda to, _: pcnum.reference_layers(to(rat()), REALS[:1]),
    "certified_log_likelihood": lambda to, _: pcnum.certified_log_likelihood(to(table()), CODES[:2]),
    "error_bound": lambda to, _: [pcnum.error_bound(to(table()), CODES), pcnum.error_bound(to(rat()), REALS)],
    "probe": lambda to, _: pcnum.probe(to(table()), CODES[:2], **ONE_SCHEME)["max_error"],
    "examine": lambda to, _: pcnum.examine(to(rat()), REALS[:2], **ONE_SCHEME).root["max_error"],
    "choose_precision": lambda to, _: pcnum.choose_precision(to(table()), CODES, 1e-9, **ONE_SCHEME).dtype.itemsize,
    "audit": lambda to, _: audited(to(table())),
    "posterior": lambda to, _: pcnum.posterior(to(rat()), 30 * REALS, priors=[0.2, 0.8]),
    "dropout_moments": lambda to, _: pcnum.dropout_moments(to(rat()), REALS).relative_covariance,
    "tdi_posterior": lambda to, _: pcnum.tdi_posterior(to(rat()), REALS),
    "compare_dropout": lambda to, _: pcnum.compare_dropout(to(rat()), REALS, 2 * REALS, passes=5)["area_out"],
    "dropout_posterior": lambda to, _: pcnum.dropout_posterior(to(rat()), REALS, priors=[0.2, 0.8]),
    "taylor_posterior": lambda to, _: pcnum.taylor_posterior(pcnum.dropout_moments(to(rat()), REALS)),
    "lognormal_posterior": lambda to, _: pcnum.lognormal_posterior(pcnum.dropout_moments(to(rat()), REALS)),
    "dropout_samples": lambda to, _: pcnum.dropout_samples(to(rat()), REALS, passes=3).exp(),
    "monte_carlo_posterior": lambda to, _: pcnum.monte_carlo_posterior(to(rat()), REALS, passes=3),
    "probe_moments": lambda to, _: len(pcnum.probe_moments(to(rat()), REALS[:1], dtypes=[torch.float64])),
    "read_circuit": lambda to, folder: to(coin(folder))([[0], [1]]),
    "most_probable": lambda to, _: pcnum.most_probable(to(table()), CODES, SEEN),
    "log_likelihood in a format": lambda to, _: to(table())(CODES, pcnum.NoFlo(), pcnum.Float(5, 6)),
    "fewest_bits": lambda to, _: pcnum.fewest_bits(to(table()), CODES[:4], 0.1, **ONE_FAMILY).bits,
    "rounding": lambda to, _: rounded(to(table()).leaves.logits),
    "trace": lambda to, _: pcnum.trace(to(table()), CODES, pcnum.NoFlo(), path="plain").table["values"],
    "describe": lambda *_: torch.cuda.get_device_name() in pcnum.describe("cuda"),
}


def test_the_calls_cover_every_public_function():
    functions = {name for name in pcnum.__all__ if inspect.isfunction(getattr(pcnum, name))}
    left_out = {"from_cirkit", "from_spflow", "load_photos", "fetch_circuit"}  # they need other libraries, or downloads
    assert functions - set(" ".join(CALLS).split()) == left_out


def flattened(result):
    """All that a result holds, as one list of numbers."""
    if isinstance(result, pcnum.Circuit):
        result = weights(result)
    elif dataclasses.is_dataclass(result) and not hasattr(result, "__float__"):
        result = list(vars(result).values())
    elif isinstance(result, torch.Tensor | np.ndarray | pd.Series):
        result = result.tolist()
    if isinstance(result, list | tuple):
        return [item for part in result for item in flattened(part)]
    return [] if result is None else [float(result)]


@each("call", CALLS)
def test_a_default_device_changes_no_answer(call, tmp_path_factory):
    """With the circuit where pcnum makes it, and with the circuit on the GPU."""
    expected = flattened(CALLS[call](lambda circuit: circuit, tmp_path_factory.mktemp("cpu")))
    torch.set_default_device("cuda")
    try:
        for to in (torch.nn.Module.cpu, torch.nn.Module.cuda):
            found = flattened(CALLS[call](to, tmp_path_factory.mktemp("cuda")))
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-4, nan_ok=True)
    finally:
        torch.set_default_device(None)
