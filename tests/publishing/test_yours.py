"""A reader's own run: its rows, its figures, and the circuits that are kept for it."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import pcnum
from pcnum.experiments.noflo.ablation import Mass
from pcnum.experiments.noflo.run import Run
from pcnum.publishing import kept
from pcnum.publishing.notebook import Results, Yours

X = np.random.default_rng(0).integers(0, 2, (40, 4))
OPTIONS = {"epochs": 2, "progress": False, "path": "plain"}
PATCH = Mass("fashion-mnist-sample", components=2, max_epochs=1, pixels="2x2", categories=2)


@pytest.fixture
def fresh(tmp_path):
    """Each call stands for one run of a notebook."""
    return lambda: Yours(device="cpu", figures=tmp_path / "figures", kept=tmp_path / "kept")


@pytest.fixture
def trainings(monkeypatch):
    """The plans of the trainings that really took place."""
    plans, train = [], pcnum.fit.__globals__["train"]
    monkeypatch.setitem(pcnum.fit.__globals__, "train", lambda plan, *more: plans.append(plan) or train(plan, *more))
    return plans


def start(seed=0):
    return pcnum.Circuit.random(pcnum.image_tree(2, 2), 2, 2, seed)


def test_a_second_run_gets_the_weights_and_history_of_a_real_one_without_training(fresh, trainings):
    first, second, plain = start(), start(), start()
    history = fresh().remembering(pcnum.fit)(first, X, **OPTIONS)
    again = fresh().remembering(pcnum.fit)(second, X, **OPTIONS)
    assert len(trainings) == 1
    pcnum.fit(plain, X, **OPTIONS)
    torch.testing.assert_close(second.state_dict(), plain.state_dict(), rtol=0, atol=0)
    pd.testing.assert_frame_equal(again, history)


@pytest.mark.parametrize("change", ["start", "data", "option", "setting", "scheme", "frozen", "code"])
def test_any_change_trains_again(fresh, trainings, monkeypatch, change):
    fresh().remembering(pcnum.fit)(start(), X, pcnum.NoFlo(), em=pcnum.EM(), **OPTIONS)
    circuit = start(seed=int(change == "start"))
    circuit.leaves.logits.requires_grad_(change != "frozen")
    if change == "code":
        monkeypatch.setattr(kept, "_CODE", "another")
    fresh().remembering(pcnum.fit)(
        circuit,
        1 - X if change == "data" else X,
        pcnum.LogSumExp() if change == "scheme" else pcnum.NoFlo(),
        em=pcnum.EM(first_step=0.5) if change == "setting" else pcnum.EM(),
        **OPTIONS | ({"epochs": 3} if change == "option" else {}),
    )
    assert len(trainings) == 2


def test_a_readers_scheme_and_a_file_are_never_kept(fresh, tmp_path):
    @dataclass(frozen=True)
    class Mine(pcnum.NoFlo):
        pass

    np.save(tmp_path / "x.npy", X)
    fit = fresh().remembering(pcnum.fit)
    assert len(fit(start(), X, Mine(), **OPTIONS)) == len(fit(start(), str(tmp_path / "x.npy"), **OPTIONS)) == 2
    assert not (tmp_path / "kept").exists()


def test_a_run_that_warns_does_so_every_time(fresh, monkeypatch):
    monkeypatch.setattr("pcnum.training.loop.warn_of_collapse", lambda plan: warnings.warn("collapsed", stacklevel=1))
    for _ in range(2):
        with pytest.warns(UserWarning, match="collapsed"):
            fresh().remembering(pcnum.fit)(start(), X, **OPTIONS)


def test_a_job_keeps_its_circuit_or_scores_the_one_that_it_is_given(fresh, trainings):
    for _ in range(2):
        fresh().run(PATCH)
    yours, circuit = fresh(), start()
    assert len(trainings) == 1
    with pytest.raises(ValueError, match="remembering"):
        yours.run(PATCH, circuit=circuit)
    yours.remembering(pcnum.fit)(circuit, X, **OPTIONS)
    yours.run(PATCH, circuit=circuit)
    test = PATCH.cut(pcnum.load_dataset(PATCH.dataset).test.x)
    assert yours["mass"]["test_bpd"][0] == pytest.approx(pcnum.bits_per_dimension(circuit(test), 4), rel=1e-6)
    assert len(trainings) == 2


def test_rows_replace_their_jobs_earlier_ones_and_must_agree_with_it(fresh):
    yours, run = fresh(), Run("mnist")
    for job, bpd in ((run, 1.0), (replace(run, seed=1), 2.0), (run, 3.0)):
        yours.add("density", {"test_bpd": bpd, "scheme": "NoFlo"}, job)
    assert yours["density"][["seed", "test_bpd"]].values.tolist() == [[1, 2.0], [0, 3.0]]
    with pytest.raises(ValueError, match="the job has scheme = 'NoFlo'"):
        yours.add("density", {"scheme": "Linear"}, run)
    yours.add("density", [{"test_bpd": 4.0}])
    assert yours["density"]["test_bpd"].tolist() == [4.0]


def test_beside_draws_your_rows_and_the_recorded_ones(fresh, tmp_path):
    yours = fresh()
    yours.add("density", {"test_bpd": 9.25, "stopped_by": "patience"}, Run("mine", "cross", 3))
    picture = yours.beside("density")
    mine, recorded = picture.figures
    assert [line.get_xdata()[0] for line in mine.axes[0].lines if line.get_marker() == "^"] == [9.25]
    assert mine.get_suptitle().startswith("Your run: ")
    assert recorded.get_suptitle() == Results().show("density").get_suptitle()
    assert (tmp_path / "figures/density.png").read_bytes() == picture._repr_png_()
    assert Image.open(tmp_path / "figures/density.png").width > 90 * recorded.get_figwidth()
