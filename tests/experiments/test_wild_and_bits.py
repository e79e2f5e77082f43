"""The jobs on others' circuits, and the sparse benchmark, on a file whose answers are known."""

import math

import numpy as np
import pytest
import torch

import pcnum
from pcnum.experiments.bits import CONTENDERS, Front, Record
from pcnum.experiments.sweep import Place, sweep
from pcnum.experiments.wild import Wild
from pcnum.publishing import gallery

COINS = 30


@pytest.fixture
def coins(tmp_path, monkeypatch):
    """Fair coins, in the place of a published file. Every state has a probability that float16 cannot hold."""
    lines = [f"T {n} 0 {n + 1} {math.log(0.5)}" for n in range(COINS)]
    lines += [f"D {COINS + n} 0 1 {COINS + n - 1 if n else 0} {n + 1} 0.0" for n in range(COINS - 1)]
    file = tmp_path / "circuits/psdd/dna.psdd"
    file.parent.mkdir(parents=True)
    file.write_text("\n".join(lines))
    monkeypatch.setenv("PCNUM_DATA", str(tmp_path))
    return file


def test_the_wild_job_finds_where_plain_probabilities_end(coins, tmp_path):
    sweep([Wild("dna.psdd", draws=5, probed=1)], tmp_path, Place(tmp_path, progress=False))
    table = pcnum.read_results(tmp_path / "wild.csv")
    assert table.query("lost > 0")[["scheme", "dtype", "lost"]].values.tolist() == [["Linear", "float16", 1.0]]
    np.testing.assert_allclose(table["mean_log_p"], -COINS * math.log(2))
    assert gallery.draw("wild", tmp_path).axes


def test_the_front_job_records_a_choice_that_holds(coins, tmp_path):
    coins.write_text(f"psdd 1\nT 0 0 1 {math.log(0.3)}\n")
    sweep([Front("dna.psdd", draws=20)], tmp_path, Place(tmp_path, progress=False))
    (chosen,) = pcnum.read_results(tmp_path / "fronts.csv").query("chosen").itertuples()
    found = pcnum.read_circuit(coins)([[0], [1]], getattr(pcnum, chosen.scheme)(), chosen.dtype)
    np.testing.assert_allclose(found.detach(), np.log([0.7, 0.3]), atol=0.01)
    assert gallery.draw("fronts", tmp_path).axes


def test_the_record_measures_each_contender_in_its_bits():
    circuit = pcnum.Circuit.random(pcnum.image_tree(4, 4), 4)
    x = pcnum.sample(circuit, 9)
    table = Record("fashion-mnist").measure(circuit, x).set_index("contender")
    error = circuit(x, pcnum.LogSumExp(), torch.float16) - circuit(x, dtype=torch.float64)
    assert table["median_error"]["float16"] == error.abs().median().item()
    assert all(dtype.bits == int(name.split()[0]) for name, (_, dtype) in CONTENDERS.items() if " bits" in name)


def test_the_sparse_benchmarks_contestants_all_get_the_answer(coins):
    pytest.importorskip("klay")
    table = pcnum.bench.sparse_speed([coins], rows=8, repeats=1, progress=False)
    assert len(table) == 4 and (table["max_error"] < 1e-4).all() and "dna.psdd" in pcnum.bench.render(table)
