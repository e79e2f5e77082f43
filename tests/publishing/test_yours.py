"""A reader's own run: its parameters, its rows, its figures, and the circuits that are kept for it."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image

import pcnum
from pcnum import notebook
from pcnum.experiments.noflo import run as training
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.noflo.run import Run

PATCH = Density("fashion-mnist-sample", components=2, max_epochs=1, pixels="2x2", categories=2)


@dataclass(frozen=True)
class Mine(pcnum.NoFlo):
    gain: float = 0.0

    def read(self, value):
        return super().read(value) + self.gain


@pytest.fixture
def fresh(tmp_path):
    """Each call stands for one run of a notebook."""
    folders = {"figures": tmp_path / "figures", "kept": tmp_path / "kept"}
    return lambda **parameters: notebook.Yours(device="cpu", **folders, **{"IMAGES": 100} | parameters)


@pytest.fixture
def trainings(monkeypatch):
    """The circuits that were really trained."""
    circuits, fit = [], training.fit
    monkeypatch.setattr(training, "fit", lambda circuit, x, **more: circuits.append(circuit) or fit(circuit, x, **more))
    return circuits


def test_a_second_run_gets_the_first_ones_result_without_training(fresh, trainings):
    first, second = fresh(), fresh()
    first.run(PATCH)
    second.run(PATCH)
    assert len(trainings) == 1 and second["density"].equals(first["density"])


@pytest.mark.parametrize("change", ["setting", "scheme", "images", "data", "code"])
def test_any_change_trains_again_and_loses_nothing(fresh, trainings, change):
    fresh().run(PATCH)
    job = {"setting": replace(PATCH, seed=1), "scheme": replace(PATCH, scheme="LogSumExp")}.get(change, PATCH)
    with pytest.MonkeyPatch.context() as patch:
        if change == "code":
            patch.setattr(notebook, "_CODE", "another")
        if change == "data":
            data = pcnum.load_dataset(PATCH.dataset)
            inverted = replace(data, train=replace(data.train, x=255 - data.train.x))
            patch.setattr(training, "load_dataset", lambda name: inverted)
        for _ in range(2):
            fresh().run(job, IMAGES=99 if change == "images" else 100)
    fresh().run(PATCH)
    assert len(trainings) == 2


def test_a_circuit_of_a_readers_scheme_is_never_kept(fresh, trainings, tmp_path):
    for _ in range(2):
        fresh(SCHEMES=[Mine()]).run(replace(PATCH, scheme="Mine"))
    assert len(trainings) == 2 and not (tmp_path / "kept").exists()


def test_an_experiment_runs_with_the_readers_scheme_and_shows_the_last_run(fresh, tmp_path):
    yours = fresh(C=1, PROBED=1, SCHEMES=[Mine(gain=0.5)])
    yours.run("error-by-layer", SEED=1, SCHEMES=[pcnum.NoFlo()])
    yours.run("error-by-layer")
    assert yours.table("error-by-layer")[["Scheme", "float64"]].values.tolist() == [["Mine", "5.0e-01"]]
    assert yours.circuit("error-by-layer").leaves.logits.shape[2] == 1
    assert len(list((tmp_path / "kept").glob("*/*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"C": [4]}, "C must be a whole number"),
        ({"SIZES": 4}, "SIZES must be a list"),
        ({"DTYPE": "float"}, "DTYPE: .*float64, float32, bfloat16, float16"),
        ({"DATASET": "minst"}, "DATASET: .*choose from .*fashion-mnist-sample"),
        ({"REFERENCE": "exact"}, "REFERENCE must be one of .*mpmath"),
        ({"SCHEMES": [pcnum.NoFlo]}, "SCHEMES: a scheme is an instance"),
        ({"SCHEMES": [Mine(), Mine(gain=1)]}, "the name Mine is taken"),
        ({"SCHEMES": [type("NoFlo", (pcnum.NoFlo,), {"__module__": "__main__"})()]}, "the name NoFlo is taken"),
        ({"EPOCH": 1}, "must be one of .*EPOCHS"),
        ({"device": "gpu"}, "DEVICE: .*'cpu' or 'cuda'"),
    ],
)
def test_a_bad_parameter_is_named_at_once_with_the_choices(parameters, message):
    with pytest.raises(ValueError, match=message):
        notebook.Yours(**parameters)


def test_rows_replace_their_jobs_earlier_ones_and_must_agree_with_it(fresh):
    yours, run = fresh(), Run("mnist")
    for job, bpd in ((run, 1.0), (replace(run, seed=1), 2.0), (run, 3.0)):
        yours.add("density", {"test_bpd": bpd, "scheme": "NoFlo"}, job)
    assert yours["density"][["seed", "test_bpd"]].values.tolist() == [[1, 2.0], [0, 3.0]]
    with pytest.raises(ValueError, match="the job has scheme = 'NoFlo'"):
        yours.add("density", {"scheme": "Linear"}, run)
    yours.add("density", [{"test_bpd": 4.0}])
    assert yours["density"]["test_bpd"].tolist() == [4.0]


def test_your_run_is_shown_beside_the_recorded_one_and_saved_alone(fresh, tmp_path):
    yours = fresh(SCHEMES=[Mine(gain=0.25)], DRAWS=2, PROBED=1)
    with pytest.raises(ValueError, match=r"call run\('wild'\) first"):
        yours.save("wild")
    with pytest.raises(ValueError, match="needs the parameter CIRCUIT"):
        yours.run("wild")
    yours.run("wild", CIRCUIT=pcnum.Circuit.random(pcnum.table_tree(2), 2, 2).to(torch.float64))
    mine, recorded = yours.beside("wild").figures
    np.testing.assert_allclose(mine.axes[0].lines[0].get_xdata(), [0.25])
    assert mine.get_suptitle().startswith("Your run: ") and recorded.get_suptitle().startswith("Recorded: ")
    assert Image.open(tmp_path / "figures/wild.png").height > 130 * (mine.get_figheight() + recorded.get_figheight())
    yours.save("wild")
    assert b"/MediaBox [ 0 0 486 " in (tmp_path / "figures/wild.pdf").read_bytes()
