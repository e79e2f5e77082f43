"""Training: the recipe, its repeatability, checkpoints, and how it stops."""

import copy
import inspect
import itertools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import assert_within, each, each_dtype, each_path, each_scheme, tolerance

import pcnum
from pcnum.circuit.evidence import Evidence
from pcnum.training import loop
from pcnum.training.plan import split_rows

X = np.random.default_rng(0).integers(4, size=(40, 5))  # noise, on which a circuit soon overfits


def fresh(seed=0):
    return pcnum.Circuit.random(pcnum.table_tree(5), 3, 4, seed)


def fit(circuit, x=X, **options):
    return pcnum.fit(circuit, x, **{"batch_size": 8, "epochs": 3, "validation": 0.25, "progress": False} | options)


def same_weights(a, b):
    return all(map(torch.equal, a.parameters(), b.parameters()))


def assert_same_history(a, b):
    pd.testing.assert_frame_equal(a.drop(columns="seconds"), b.drop(columns="seconds"), check_exact=True)


def assert_bpd(bpd, circuit, x, scheme, dtype=torch.float32, observed=None):
    log_p = np.array(pcnum.reference_log_likelihood(circuit, x, 20, observed=observed), float)
    assert abs(bpd * circuit.variables * math.log(2) + log_p.mean()) <= tolerance(circuit, scheme, dtype, log_p).mean()


def test_best_weights_that_wait_on_disk_come_back_the_same(monkeypatch):
    x, results = torch.randint(3, (60, 6), generator=torch.Generator().manual_seed(0)), []
    for largest in (2**26, 1):
        monkeypatch.setattr("pcnum.training.loop._LARGEST_IN_MEMORY", largest)
        circuit = pcnum.Circuit.random(pcnum.table_tree(6), 8, 3)
        history = pcnum.fit(circuit, x, batch_size=5, patience=2, validation=0.3, progress=False)
        assert not history["kept"].iloc[-1]
        results.append(circuit.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_defaults_are_the_papers_recipe_in_the_trusted_arithmetic(capsys):
    recipe = {"scheme": None, "lr": 0.05, "batch_size": 50, "epochs": 50, "patience": 5, "validation": 0.05}
    parameters = inspect.signature(pcnum.fit).parameters
    assert {name: parameters[name].default for name in list(parameters)[2:8]} == recipe
    history = pcnum.fit(fresh(), X, source="noise")
    assert list(history)[:4] == ["epoch", "train_bpd", "validation_bpd", "kept"]
    assert history[["scheme", "dtype", "source", "device"]].drop_duplicates().values.tolist() == [
        ["default", "float32", "noise", "cpu"]
    ]
    assert "validation_bpd" in capsys.readouterr().err
    fit(fresh(), progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("count", "share", "held_out"), [(60_000, 0.05, 3000), (2, 0.05, 1), (7, 0, 0)])
def test_the_split_uses_every_row_once(count, share, held_out):
    train, validation = split_rows(count, share, 0)
    assert len(validation) == held_out
    assert sorted([*train, *validation]) == list(range(count))


@each_path
def test_every_epoch_visits_each_training_row_once_in_a_new_order(path, monkeypatch):
    visits, codes = [], Evidence.codes
    monkeypatch.setattr(Evidence, "codes", lambda self, rows: visits.append(rows.tolist()) or codes(self, rows))
    fit(fresh(), epochs=2, path=path)
    assert [len(rows) for rows in visits] == [8, 8, 8, 6, 10] * 2
    first, second = sum(visits[:4], []), sum(visits[5:9], [])
    assert first != second and visits[4] == visits[9]
    assert sorted(first + visits[4]) == sorted(second + visits[4]) == list(range(40))


@each_scheme
def test_steps_are_torchs_adam_on_the_mean_loss(scheme, monkeypatch):
    monkeypatch.setattr("pcnum.training.steppers.block_size", lambda *_: 17)  # so that a batch takes several blocks
    circuit, steps, observed = fresh().double(), 4, np.random.default_rng(1).random(X.shape) < 0.8
    logits = [table.logits.detach().clone().requires_grad_() for table in circuit.tables]
    optimiser, losses = torch.optim.Adam(logits, 0.05), []
    for _ in range(steps):
        leaves, middle, root = (table.softmax(1) for table in logits)
        p = torch.where(torch.tensor(observed)[..., None], leaves[torch.arange(5), torch.tensor(X)], 1)
        loss = -(((p[:, :2].prod(1) @ middle[0]) * (p[:, 2:].prod(1) @ middle[1])) @ root[0]).log().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item() / (5 * math.log(2)))
    history = fit(circuit, scheme=scheme, batch_size=40, epochs=steps, validation=0, observed=observed)
    # Adam turns an error e in a gradient into at most lr * e / 1e-8 in a weight.
    allowed = steps * 0.05 * 6 * tolerance(circuit, scheme, torch.float64, 5 * math.log(4)) / 1e-8
    for ours, theirs in zip(circuit.parameters(), logits, strict=True):
        assert_within(ours, theirs.detach().numpy(), allowed)
    assert_within(history["train_bpd"], np.array(losses), allowed)


@each_path
@each_dtype
@each_scheme
def test_every_scheme_and_dtype_learns(scheme, dtype, path):
    """Two variables that are always equal: no model without a mixture does better than 1 bit each."""
    circuit, x = pcnum.Circuit.random(pcnum.table_tree(2), 4, 2), np.array([[0, 0], [1, 1]])
    start = copy.deepcopy(circuit)
    history = fit(circuit, x, scheme=scheme, dtype=dtype, path=path, lr=0.3, epochs=15, validation=0)
    assert_bpd(history["train_bpd"][0], start, x, scheme, dtype)
    assert pcnum.bits_per_dimension(pcnum.reference_log_likelihood(circuit, x), 2) < (1 + 0.5) / 2
    assert history["validation_bpd"].isna().all() and history["kept"].tolist() == [False] * 14 + [True]
    assert all(p.dtype == torch.float32 and p.grad is None for p in circuit.parameters())


@each_path
def test_the_seed_alone_decides_the_result(path):
    circuits, state = [fresh() for _ in range(3)], torch.get_rng_state()
    histories = [fit(c, seed=seed, path=path) for c, seed in zip(circuits, (1, 1, 2), strict=True)]
    assert same_weights(circuits[0], circuits[1]) and not same_weights(circuits[0], circuits[2])
    assert_same_history(histories[0], histories[1])
    assert torch.equal(torch.get_rng_state(), state)


@each_path
@pytest.mark.parametrize("patience", [1, 3])
def test_training_stops_after_its_patience_and_keeps_the_best_epoch(patience, path):
    circuit, shorter = fresh(), fresh()
    history = fit(circuit, epochs=50, patience=patience, path=path)
    best = history["validation_bpd"].idxmin()
    assert history["epoch"].tolist() == list(range(1, best + patience + 2))
    assert history.index[history["kept"]].tolist() == [best]
    assert_bpd(history["validation_bpd"][best], circuit, X[split_rows(40, 0.25, 0)[1]], pcnum.NoFlo())
    fit(shorter, epochs=best + 1, path=path)
    assert same_weights(circuit, shorter)


@each_path
def test_zeros_stay_zero_and_frozen_tables_stay_put(path):
    circuit = fresh()
    circuit.leaves.logits.data[0, 1, 0] = circuit.tables[1].logits.data[0, 0, 1] = -math.inf
    fit(circuit, path=path)
    leaves, ((_, middle), (_, root)) = circuit.to_arrays()
    assert (np.argwhere(leaves == 0).tolist(), np.argwhere(middle == 0).tolist()) == ([[0, 0, 1]], [[0, 1, 0]])
    circuit.leaves.logits.requires_grad_(False)
    fit(circuit, path=path)
    assert np.array_equal(circuit.to_arrays()[0], leaves)
    assert not np.array_equal(circuit.to_arrays()[1][1][1], root)


def interrupt(monkeypatch, batch):
    """Press Ctrl-C, once, as training asks for this batch."""
    calls, codes = itertools.count(1), Evidence.codes

    def interrupted(self, rows):
        if isinstance(rows, np.ndarray) and next(calls) == batch:
            raise KeyboardInterrupt
        return codes(self, rows)

    monkeypatch.setattr(Evidence, "codes", interrupted)


@each_path
@each("scheme", [pcnum.NoFlo(), pcnum.EdgeLogSumExp()])
@pytest.mark.parametrize("batch", [2, 8, 15, 17])  # an epoch is four batches, and one of validation
def test_an_interrupted_run_resumes_to_the_same_bits(batch, scheme, path, tmp_path, monkeypatch):
    options = {"scheme": scheme, "path": path, "epochs": 6, "patience": 4}
    whole, circuit, so_far = fresh(), fresh(), fresh()
    expected = fit(whole, **options)
    if batch > 5:
        fit(so_far, **options | {"epochs": (batch - 1) // 5})
    interrupt(monkeypatch, batch)
    with pytest.raises(KeyboardInterrupt):
        fit(circuit, checkpoint=tmp_path / "run", **options)
    assert same_weights(circuit, so_far)
    for resumed in (circuit, fresh()):  # the second finds the run finished
        assert_same_history(fit(resumed, checkpoint=tmp_path / "run", **options), expected)
        assert same_weights(resumed, whole)


@each_path
def test_a_finished_run_can_be_extended_in_a_new_circuit(path, tmp_path):
    whole, extended = fresh(), fresh()
    fit(fresh(), epochs=2, validation=0, path=path, checkpoint=tmp_path / "run")
    history = fit(extended, epochs=4, validation=0, path=path, checkpoint=tmp_path / "run")
    assert_same_history(history, fit(whole, epochs=4, validation=0, path=path))
    assert same_weights(extended, whole)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scheme": pcnum.LogSumExp()}, "scheme is default, not LogSumExp"),
        ({"dtype": torch.float64}, "dtype is float32"),
        ({"lr": 0.01}, "lr is 0.05, not 0.01"),
        ({"batch_size": 9}, "batch_size"),
        ({"validation": 0.5}, "validation"),
        ({"seed": 1}, "seed"),
        ({"x": X[::-1]}, "data"),
        ({"observed": np.arange(5) > 0}, "data"),
        ({"circuit": pcnum.Circuit.random(pcnum.table_tree(5), 2, 4)}, "circuit"),
        ({"circuit": pcnum.Circuit.random(pcnum.table_tree(5, "random"), 3, 4)}, "circuit"),
        ({"epochs": 1}, "2 epochs, more than epochs=1"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_alone(change, cause, tmp_path):
    checkpoint, options = tmp_path / "run.ckpt", {"circuit": fresh(7), "epochs": 2, "path": "plain"}
    fit(fresh(), epochs=2, path="plain", checkpoint=checkpoint)
    content, before = checkpoint.read_bytes(), copy.deepcopy((options | change)["circuit"])
    with pytest.raises(ValueError, match=f"run.ckpt .*{cause}"):
        fit(checkpoint=checkpoint, **options | change)
    assert checkpoint.read_bytes() == content
    assert same_weights((options | change)["circuit"], before)


def test_a_file_that_is_no_checkpoint_is_not_overwritten(tmp_path):
    fresh().save(tmp_path / "model")
    with pytest.raises(ValueError, match="model is not a pcnum checkpoint"):
        fit(fresh(), path="plain", checkpoint=tmp_path / "model")
    assert same_weights(pcnum.Circuit.load(tmp_path / "model"), fresh())


@pytest.mark.filterwarnings("ignore:with the starting weights, Linear")
@each_path
@pytest.mark.parametrize(("dtype", "layer"), [(torch.float32, 5), (torch.float16, 2)])
def test_underflow_names_the_scheme_and_the_layer(dtype, layer, path):
    """Layer n holds about 256**-(2**n): float16 ends at 2**-24, and float32 at 2**-149."""
    circuit = pcnum.Circuit.random(pcnum.table_tree(64), 2)
    start = copy.deepcopy(circuit)
    message = f"epoch 1: Linear in {str(dtype)[6:]} underflows to 0 in layer {layer} .*keeps its starting weights"
    with pytest.raises(pcnum.NonFiniteLoss, match=message):
        fit(circuit, np.zeros((8, 64), int), scheme=pcnum.Linear(), dtype=dtype, path=path)
    assert same_weights(circuit, start)


@each_path
@pytest.mark.parametrize("stage", ["training", "validation"])
def test_an_input_that_the_weights_rule_out_is_named(stage, path):
    circuit, x = fresh(), X % 3
    row = split_rows(40, 0.25, 0)[stage == "validation"][3]
    circuit.leaves.logits.data[2, 3], x[row, 2] = -math.inf, 3
    start = copy.deepcopy(circuit)
    message = rf"{stage} loss .*default arithmetic .*layer 0 \(region 2\) for x\[{row}\], as the weights rule"
    with pytest.raises(pcnum.NonFiniteLoss, match=message):
        fit(circuit, x, path=path)
    assert same_weights(circuit, start)


@each_path
@pytest.mark.parametrize("validation", [0, 0.25])
@pytest.mark.parametrize("step", [5, 6], ids=["within an epoch", "at its end"])
def test_a_nan_gradient_stops_training_with_the_last_good_weights(step, validation, path):
    steps = itertools.count(1)

    class Faulty(pcnum.NoFlo):
        def leaf(self, stored):
            if stored.requires_grad and next(steps) == step:
                stored.register_hook(lambda gradient: gradient * math.nan)
            return super().leaf(stored)

    class Sound(pcnum.NoFlo):
        pass

    circuit, expected, options = fresh(), fresh(), {"batch_size": 14, "validation": validation, "path": path}
    fit(expected, scheme=Sound(), epochs=1, **options)
    with pytest.raises(pcnum.NonFiniteLoss, match="epoch 2: .*Faulty in float32 .*layer 0.*weights of epoch 1"):
        fit(circuit, scheme=Faulty(), **options)
    assert same_weights(circuit, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"lr": lr}, "lr must be") for lr in (0, -1, math.nan, math.inf, "0.1", True)),
        *(({"validation": share}, "validation must be") for share in (-0.1, 1, 5, math.nan, None)),
        *(({name: 0}, f"{name} must be") for name in ("batch_size", "epochs", "patience")),
        ({"seed": -1}, "seed must be"),
        ({"scheme": "NoFlo"}, "instance of pcnum.Scheme"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"path": "quick"}, "path must be"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"x": X[:1]}, "1 inputs, which leaves none"),
        ({"x": X[:0], "validation": 0}, "0 inputs"),
        ({"circuit": fresh().half()}, "float32 or float64"),
        ({"circuit": fresh().requires_grad_(False)}, "frozen"),
        ({"circuit": pcnum.Circuit.from_arrays([[[1]]], [([[0]], [[[1], [1]]])]), "x": [[0]] * 4}, "this root has 2"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"circuit": fresh()} | options)


def test_an_interrupt_while_the_best_weights_are_written_leaves_one_whole_epoch(monkeypatch):
    x = torch.randint(3, (60, 6), generator=torch.Generator().manual_seed(0))
    first, circuit = (pcnum.Circuit.random(pcnum.table_tree(6), 4, 3) for _ in range(2))
    pcnum.fit(first, x, epochs=1, validation=0, progress=False)
    real, calls = loop._pieces, []

    def pieces(tables):
        calls.append(tables)
        for number, piece in enumerate(real(tables)):
            if len(calls) == 3 and number == 1:  # the starting weights, epoch 1, and now epoch 2
                raise KeyboardInterrupt
            yield piece

    monkeypatch.setattr(loop, "_pieces", pieces)
    with pytest.raises(KeyboardInterrupt):
        pcnum.fit(circuit, x, epochs=3, validation=0, progress=False)
    torch.testing.assert_close(circuit.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_notices_other_starting_weights_and_other_settings_of_a_scheme(tmp_path):
    @dataclass(frozen=True)
    class Tuned(pcnum.NoFlo):
        knob: int = 0

    def train(seed, knob):
        circuit = pcnum.Circuit.random(pcnum.table_tree(2), 2, 2, seed)
        pcnum.fit(circuit, [[0, 1], [1, 1]], Tuned(knob), epochs=1, checkpoint=tmp_path / "run", progress=False)

    train(0, 0)
    with pytest.warns(UserWarning, match="began from other weights"):
        train(1, 0)
    with pytest.raises(ValueError, match="knob=0.*knob=1"):
        train(0, 1)
