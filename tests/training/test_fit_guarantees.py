"""What `fit` and `fit_classifier` promise besides learning: any layout, harmless refusals, and their warnings."""

import copy
import math
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import each, each_path

import pcnum
from pcnum.arithmetic import emulation
from pcnum.training import loop, steppers

RNG = np.random.default_rng(0)
X, Y = RNG.integers(4, size=(24, 4)), RNG.integers(2, size=24)
FRAME = pd.DataFrame(np.array(list("aabc"))[X], columns=list("wxyz"))  # three labels, so one category is ruled out
QUICK = {"batch_size": 8, "epochs": 2, "progress": False}


def density():
    return pcnum.Circuit.random(pcnum.table_tree(4), 3, 4)


def classifier():
    """Categorical, so that a frame gives it columns."""
    leaves, (middle, (children, _)) = density().to_arrays()
    return pcnum.Circuit.from_arrays(leaves, [middle, (children, [[[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]])])


def fit(circuit, x=X, **options):
    if circuit.heads > 1:
        return pcnum.fit_classifier(circuit, x, options.pop("y", Y), **QUICK | options)
    return pcnum.fit(circuit, x, **QUICK | options)


def same_weights(a, b):
    return all(map(torch.equal, a.parameters(), b.parameters()))


def memory_of(circuit):
    return [(id(logits), logits.data_ptr(), logits.stride(), logits.device) for logits in circuit.parameters()]


LAYOUTS = {
    "transposed": lambda logits: logits.mT.contiguous().mT,
    "regions last": lambda logits: logits.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "every other value": lambda logits: logits.repeat_interleave(2, 2)[..., ::2],
}
RECIPES = {
    "Adam": (density, {}),
    "plain Adam": (density, {"path": "plain"}),
    "fast Adam": (density, {"path": "fast"}),
    "float64": (lambda: density().double(), {}),
    "EM": (density, {"em": pcnum.EM()}),
    "plain EM": (density, {"em": pcnum.EM(), "path": "plain"}),
    "smoothing": (density, {"smoothing": pcnum.Smoothing(taper=math.inf)}),
    "Gaussians": (lambda: pcnum.rat_spn(4, 1, depth=2, repetitions=2, sums=2, leaves=3), {}),
    "classifier": (classifier, {}),
    "RAT-SPN": (lambda: pcnum.rat_spn(4, 2, depth=2, repetitions=2, sums=2, leaves=3), {}),
}


def laid_out(circuit, layout):
    for logits in circuit.parameters():
        logits.data = layout(logits.data)
    return circuit


@each("layout", LAYOUTS)
@each("recipe", RECIPES)
def test_the_layout_of_the_logits_does_not_change_the_training(recipe, layout, tmp_path):
    make, options = RECIPES[recipe]
    usual, unusual, resumed = make(), laid_out(make(), LAYOUTS[layout]), laid_out(make(), LAYOUTS[layout])
    memory = memory_of(unusual)
    expected = fit(usual, **options)
    history = fit(unusual, checkpoint=tmp_path / "run", **options)
    fit(resumed, checkpoint=tmp_path / "run", **options)
    assert same_weights(unusual, usual) and same_weights(resumed, usual) and not same_weights(usual, make())
    pd.testing.assert_frame_equal(history.drop(columns="seconds"), expected.drop(columns="seconds"), check_exact=True)
    assert memory_of(unusual) == memory


@each_path
def test_expanded_logits_train_as_their_copy_does(path):
    expanded = laid_out(density(), lambda logits: logits[:1].expand(logits.shape))
    usual = laid_out(copy.deepcopy(expanded), torch.Tensor.contiguous)
    fit(expanded, path=path)
    fit(usual, path=path)
    assert same_weights(expanded, usual) and not torch.equal(*usual.leaves.logits[:2])


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(circuit, folder, error, message, **options):
    before, memory, files = copy.deepcopy(circuit), memory_of(circuit), files_in(folder)
    with pytest.raises(error, match=message):
        fit(circuit, FRAME, **options)
    assert same_weights(circuit, before) and memory_of(circuit) == memory
    assert circuit.columns is None
    assert files_in(folder) == files


def test_the_frame_of_these_tests_changes_a_circuit_before_its_first_step():
    circuit = density()
    fit(circuit, FRAME)
    assert circuit.columns.names == tuple("wxyz") and circuit.leaves.logits[:, 3].isneginf().all()


SHARED_FAULTS = [{"lr": 0}, {"device": "cuda:99"}, {"device": "tpu"}, {"source": ["a"] * 3}, {"checkpoint": 5}]
FAULTS = [
    *((make, fault) for make in (density, classifier) for fault in SHARED_FAULTS),
    (density, {"path": "typo"}),
    (density, {"path": "typo", "em": pcnum.EM()}),
    (density, {"path": "fast", "scheme": pcnum.Linear()}),
    (density, {"path": "fast", "dtype": torch.float64, "smoothing": pcnum.Smoothing()}),
    (classifier, {"masks": "typo"}),
    (classifier, {"y": Y + 1}),
]


@pytest.mark.parametrize(("make", "fault"), FAULTS)
def test_a_bad_option_changes_nothing(make, fault, tmp_path):
    circuit = laid_out(make(), LAYOUTS["transposed"])
    options = {"checkpoint": tmp_path / "new" / "run"} | fault
    assert_refused(circuit, tmp_path, ValueError, f"{next(iter(fault))}", **options)


@pytest.mark.parametrize("make", [density, classifier])
def test_a_checkpoint_that_cannot_be_used_changes_nothing(make, tmp_path):
    fit(make(), FRAME, seed=1, checkpoint=tmp_path / "foreign")
    (tmp_path / "text").write_text("notes")
    assert_refused(make(), tmp_path, ValueError, "its seed is 1", checkpoint=tmp_path / "foreign")
    assert_refused(make(), tmp_path, ValueError, "not a safetensors file", checkpoint=tmp_path / "text")
    assert_refused(make(), tmp_path, ValueError, "is a folder", checkpoint=tmp_path)
    assert_refused(make(), tmp_path, (OSError, ValueError), "text", checkpoint=tmp_path / "text" / "run")
    assert_refused(make(), tmp_path, OSError, "too long", checkpoint=tmp_path / "new" / ("x" * 300))


def test_a_checkpoint_in_a_read_only_folder_is_read_but_not_continued(tmp_path, monkeypatch):
    trained, loaded = density(), density()
    fit(trained, FRAME, checkpoint=tmp_path / "run")
    real_open = os.open

    def read_only(path, flags, *arguments, **options):  # permissions would not stop root
        if str(path).startswith(str(tmp_path)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise PermissionError("read-only folder")
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", read_only)
    assert_refused(density(), tmp_path, PermissionError, "read-only", checkpoint=tmp_path / "run", epochs=3)
    fit(loaded, FRAME, checkpoint=tmp_path / "run")
    assert same_weights(loaded, trained)


@pytest.mark.parametrize("make", [density, classifier])
def test_too_little_memory_changes_nothing(make, tmp_path, monkeypatch):
    circuit = make()
    monkeypatch.setattr("pcnum.circuit.limits._SMALL", 500)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500))
    assert_refused(circuit, tmp_path, ValueError, "GB of memory", checkpoint=tmp_path / "run")


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("error", [ValueError, MemoryError, torch.OutOfMemoryError])
def test_running_out_of_memory_within_the_first_epoch_changes_nothing(error, resumed, tmp_path, monkeypatch):
    options = {"path": "plain", "checkpoint": tmp_path / "a" / "b" / "run"}
    if resumed:
        fit(density(), FRAME, epochs=1, **options)
    steps, real_step = [], steppers.PlainStepper.step

    def step(self, codes):
        steps.append(codes)
        if len(steps) == 2:
            raise error("no memory")
        return real_step(self, codes)

    monkeypatch.setattr(steppers.PlainStepper, "step", step)
    assert_refused(density(), tmp_path, error, "no memory", **options)


def test_a_disk_that_fills_up_later_leaves_the_finished_epoch(tmp_path, monkeypatch):
    circuit, expected, real_write = density(), density(), loop.write_tensors
    fit(expected, FRAME, epochs=1)

    def write(path, kind, version, tensors, header):
        if header["history"]:
            raise OSError("disk full")
        real_write(path, kind, version, tensors, header)

    monkeypatch.setattr(loop, "write_tensors", write)
    with pytest.raises(OSError, match="disk full"):
        fit(circuit, FRAME, checkpoint=tmp_path / "run")
    assert same_weights(circuit, expected) and circuit.columns == expected.columns


def test_a_refused_call_leaves_a_pending_backward_pass_valid(tmp_path):
    circuit = density()
    fit(density(), seed=1, checkpoint=tmp_path / "run")
    log_p = pcnum.log_likelihood(circuit, X, path="plain").sum()
    expected = torch.autograd.grad(log_p, circuit.leaves.logits, retain_graph=True)
    with pytest.raises(ValueError, match="another run"):
        fit(circuit, checkpoint=tmp_path / "run")
    assert torch.equal(*expected, *torch.autograd.grad(log_p, circuit.leaves.logits))


def gaussians(heads=1):
    """Two components over three variables, with no variance range."""
    means = np.broadcast_to(np.array([0.2, 2.0])[:, None], (1, 2, 3))
    leaves = pcnum.Gaussians(np.array([[2, 0, 1]]), means, np.ones((1, 2, 3)))
    return pcnum.Circuit.from_arrays(leaves, [([[0]], [[[0.5, 0.5], [0.3, 0.7]][:heads]])])


def two_clusters():
    return np.random.default_rng(1).normal(size=(60, 3)) + np.repeat([0, 6], 30)[:, None]


LONG = {"epochs": 40, "batch_size": 20, "validation": 0, "lr": 0.2}


def test_a_constant_column_is_named():
    x, observed = two_clusters(), np.ones((60, 3), bool)
    x[1:, 1], observed[0, 1] = 3.0, False  # the one other value is hidden
    with pytest.warns(UserWarning, match=r"value: variable 1 is always 3 \(standard deviation [^;]*\)\. ") as caught:
        fit(gaussians(), x, observed=observed)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"variable 1 \('age'\) is always 3"):
        fit(gaussians(2), pd.DataFrame(x[1:], columns=["height", "age", "weight"]), y=np.arange(59) % 2)


def test_a_component_that_shrinks_onto_a_repeated_value_is_named():
    x, circuit = two_clusters(), gaussians()
    x[:30, 2] = 0
    with pytest.warns(UserWarning, match=r"value: variable 2 at 0 \(standard deviation [^;]*\)\. "):
        fit(circuit, x, **LONG)
    assert circuit.to_arrays()[0].variances[0, 0, 0] < 0.01


def test_healthy_bounded_and_frozen_gaussians_get_no_warning():
    constant, frozen = np.ones((8, 3)), gaussians()
    frozen.leaves.requires_grad_(False)
    with warnings.catch_warnings(action="error"):
        fit(gaussians(), two_clusters(), **LONG)
        fit(gaussians(), two_clusters().round(), **LONG)
        fit(pcnum.rat_spn(3, 1, depth=1, repetitions=1, leaves=2), constant)
        fit(frozen, constant)


def tiny_weights():
    """x = [1, 1] has the probability 2e-100, by way of a tiny sum weight and two tiny leaves."""
    leaves = [[[1.0, 1e-50], [0.0, 1.0]], [[1.0, 1e-50], [1.0, 1e-50]]]
    return pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[1.0, 1e-50]]])]).float()


@pytest.mark.filterwarnings("error")
def test_extended_range_trains_on_weights_that_float32_cannot_hold():
    history = pcnum.fit(tiny_weights(), [[1, 1]], pcnum.ExtendedRange(), epochs=2, validation=0, progress=False)
    assert history["train_bpd"][0] == pytest.approx(-np.log2(2e-100) / 2, rel=1e-6)
    assert history["train_bpd"][1] < history["train_bpd"][0]


def test_a_stochastic_format_draws_afresh_in_every_step_and_a_run_repeats(monkeypatch):
    def run():
        seen = []
        monkeypatch.setattr(emulation, "stored", lambda *given: seen.append(stored(*given)) or seen[-1])
        circuit = pcnum.Circuit.random(pcnum.table_tree(4), 8, 2)
        for layer in circuit.layers:
            layer.logits.requires_grad_(False)  # so that only the draws can differ between steps
        dtype = pcnum.Float(5, 2, rounding="stochastic")
        pcnum.fit(
            circuit,
            [[0, 1, 1, 0]] * 3,
            pcnum.Linear(),
            batch_size=1,
            epochs=1,
            validation=0,
            dtype=dtype,
            progress=False,
        )
        return [tuple(table.numbers.flatten().tolist()) for table in seen if len(table) == 2], circuit.leaves.logits

    stored = emulation.stored
    (first, logits), (second, again) = run(), run()
    assert first == second and torch.equal(logits, again)
    assert len(set(first)) == 3  # a step's value and its gradient share their draws


def test_a_circuit_from_inference_mode_is_probed_as_any_other_and_trained_only_as_a_copy():
    def make():
        return pcnum.Circuit.random(pcnum.table_tree(5), 2, 3)

    with torch.inference_mode():
        circuit = make()
    x, options = [[0, 1, 2, 1, 0]], {"epochs": 1, "validation": 0, "path": "plain", "progress": False}
    ours, usual = (pcnum.probe(c, x, [pcnum.NoFlo()], [torch.float32], path="plain") for c in (circuit, make()))
    assert (usual["gradient_error"] < 1e-6).all() and ours["gradient_error"].equals(usual["gradient_error"])
    with pytest.raises(ValueError, match="inference_mode"):
        pcnum.fit(circuit, x, **options)
    twin, usual = copy.deepcopy(circuit), make()
    with torch.inference_mode():
        pcnum.fit(twin, x, **options)
    pcnum.fit(usual, x, **options)
    assert all(map(torch.equal, twin.parameters(), usual.parameters()))
