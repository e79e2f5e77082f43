"""Leaves of very different sizes, whose table is packed, against the same leaves in a padded table."""

import math

import numpy as np
import pytest
import torch
from test_leaves import INNER, MEANS, ROOT, VARIANCES

import pcnum
from pcnum.circuit import limits, storage
from pcnum.circuit.columns import set_columns
from pcnum.circuit.files import read_tensors
from pcnum.circuit.leaves import mixed

F64 = torch.float64
RNG = np.random.default_rng(0)
TABLE, BINS = RNG.dirichlet(np.ones(41), (1, 2)), RNG.dirichlet(np.ones(3), (2, 2))
X = np.column_stack([RNG.integers(41, size=8), RNG.normal(size=8), RNG.uniform(0, 4, 8), RNG.normal(size=8)])
X = np.column_stack([X, RNG.integers(3, size=8)])


@pytest.fixture
def make(monkeypatch):
    """Packed tables are as small as these only with the threshold lowered."""

    def circuit(packed):
        monkeypatch.setattr(mixed, "_MOST_PADDING", 0 if packed else math.inf)
        leaves = [
            pcnum.Categoricals([0], TABLE),
            pcnum.Gaussians([[1, 3], [3, 1]], MEANS, VARIANCES),
            pcnum.Histograms([2, 2], [[0, 1, 2, 4]] * 2, BINS),
            pcnum.Categoricals([4, 4], BINS),
        ]
        layers = [([[0, 1, 3, 5], [0, 2, 4, 6]], INNER), ([[[7], [8]]], ROOT, "mixture")]
        made = pcnum.Circuit.from_arrays(leaves, layers)
        assert made.leaves.logits.shape == (7, 9 if packed else 41, 2)
        return made

    return circuit


def assert_same(packed, padded):
    np.testing.assert_allclose(packed(X, dtype=F64).detach(), padded(X, dtype=F64).detach(), rtol=1e-12)


@pytest.mark.parametrize("wide", ["categorical", "histogram"])
def test_one_wide_leaf_pads_no_other(wide, tmp_path):
    graph, count = pcnum.Graph(), 2000
    leaves = [graph.categorical(variable, [0.25, 0.75]) for variable in range(count)]
    table = np.arange(1, 4097) / (2048 * 4097)
    leaves.append(
        graph.categorical(count, table) if wide == "categorical" else graph.histogram(count, range(4097), table)
    )
    graph.circuit(graph.product(leaves)).save(tmp_path / "wide")
    circuit = pcnum.Circuit.load(tmp_path / "wide")
    assert circuit.leaves.logits.numel() <= 2 * count + 4096 + count + 1
    assert circuit([[1] * count + [99]]).item() == pytest.approx(count * math.log(0.75) + math.log(table[99]))
    with pytest.raises(ValueError, match="format version 3"):  # a release that expects padding must not read it
        read_tensors(tmp_path / "wide", "pcnum circuit", 2)


def test_values_gradients_and_modes(make):
    packed, padded = make(True), make(False)
    assert_same(packed, padded)
    for circuit in (packed, padded):
        circuit(X, dtype=F64).sum().backward()
    torch.testing.assert_close(packed.leaves.logits.grad, packed.leaves.repacked(padded.leaves.logits.grad))
    seen = [False, False, False, True, False]
    assert torch.equal(pcnum.most_probable(packed, X, seen), pcnum.most_probable(padded, X, seen))


def test_draws(make):
    assert torch.equal(pcnum.sample(make(True), 50), pcnum.sample(make(False), 50))


def test_a_far_input(make):
    far, gradients = X[:1] + [0, 1e12, 0, 0, 0], []
    for circuit in (make(False), make(True)):
        circuit(far, dtype=F64).backward()
        gradients.append(circuit.leaves.logits.grad)
    torch.testing.assert_close(gradients[1], circuit.leaves.repacked(gradients[0]))


def test_the_probe_finds_right_gradients(make):
    assert pcnum.probe(make(True), X, [pcnum.LogSumExp()], dtypes=[F64])["gradient_error"].max() < 1e-12


@pytest.mark.parametrize("em", [None, pcnum.EM()], ids=["Adam", "EM"])
def test_training_and_a_padded_state_dict_and_checkpoint(make, em, tmp_path):
    options = {"em": em, "validation": 0, "progress": False, "batch_size": 4, "epochs": 2}
    padded, packed, resumed = make(False), make(True), make(True)
    pcnum.fit(padded, X, checkpoint=tmp_path / "run", **options)
    pcnum.fit(packed, X, **options)
    assert_same(packed, padded)
    resumed.load_state_dict(padded.state_dict())
    assert_same(resumed, padded)
    pcnum.fit(resumed, X, checkpoint=tmp_path / "run", **options | {"epochs": 2 if em else 3})  # EM plans its steps
    if not em:
        pcnum.fit(padded := make(False), X, **options | {"epochs": 3})
    assert_same(resumed, padded)


def test_categories_without_a_label_lose_their_mass(make):
    circuit = make(True)
    set_columns(circuit, pcnum.Columns(tuple("abcde"), ((), (), (), (), ("no", "yes"))))
    labelled = BINS * [1, 1, 0]
    np.testing.assert_allclose(circuit.to_arrays()[0][3].probabilities, labelled / labelled.sum(2, keepdims=True))


def test_a_padded_file_opens_packed(make, tmp_path):
    padded = make(False)
    padded.save(tmp_path / "padded")
    assert read_tensors(tmp_path / "padded", "pcnum circuit", 1)
    shape = make(True).leaves.logits.shape
    loaded = pcnum.Circuit.load(tmp_path / "padded")
    assert loaded.leaves.logits.shape == shape and torch.equal(loaded(X, dtype=F64), padded(X, dtype=F64))


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**55), lambda: limits.require_memory(2**58, "this")], ids=["torch", "checked"]
)
def test_a_lack_of_memory_is_not_blamed_on_the_file(allocate, make, tmp_path, monkeypatch):
    make(False).save(tmp_path / "sound")
    monkeypatch.setattr(storage, "restore_leaves", lambda *arguments: allocate())
    with pytest.raises((RuntimeError, ValueError), match="memory") as caught:
        pcnum.read_circuit(tmp_path / "sound")
    assert "valid" not in str(caught.value)
