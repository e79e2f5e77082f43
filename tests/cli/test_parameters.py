"""`pcnum sweep` with other settings: the figures that it gives, and what is refused."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

import pcnum
from pcnum import cli
from pcnum.datasets.load import Split
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.noflo.timing import Timing
from pcnum.experiments.profiles import vary
from pcnum.experiments.sweep import RECORDED, read_table
from pcnum.experiments.tdi.rates import Outliers


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Returns the exit code, which is the message if there is one, and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def sweep_and_draw(run, monkeypatch, tmp_path):
    """Sweep on a few images, type the command that it prints for one figure, and return the folder of results."""
    data = pcnum.load_dataset("fashion-mnist-sample")
    few = replace(
        data, train=Split(data.train.x[:100], data.train.y[:100]), test=Split(data.test.x[:8], data.test.y[:8])
    )
    for name in ("pcnum.load_dataset", "pcnum.experiments.noflo.run.load_dataset"):
        monkeypatch.setattr(name, lambda *_, **__: few)

    def follow(options, figure):
        code, said = run(f"pcnum sweep quick {options} --quiet")
        command = said.rpartition("To draw the figures: ")[2].strip()
        assert code == 0 and run(f"{command} --only {figure}")[0] == 0
        assert not (tmp_path / "data").exists() and not (tmp_path / "figures").exists()
        folder = Path(command.split()[3])
        assert (folder / "figures" / f"{figure}.png").exists()
        return folder

    return follow


def test_figure_4_for_another_c(sweep_and_draw, monkeypatch):
    monkeypatch.setattr("pcnum.experiments.noflo.ablation.MPMATH_IMAGES", 1)
    folder = sweep_and_draw("--table ablation --components 3", "figure-4-float32")
    assert folder == Path("build/quick-components-3") and set(read_table(folder, "ablation")["components"]) == {3}
    assert {pcnum.Circuit.load(file).leaves.logits.shape[2] for file in Path("build/runs").glob("*.safetensors")} == {3}


def test_the_corruptions_for_another_p(sweep_and_draw):
    folder = sweep_and_draw("--table shift --p 0.3", "tdi-corruptions")
    assert read_table(folder, "shift")[["p", "train_p"]].drop_duplicates().values.tolist() == [[0.3, 0.3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("full --components 8 --results data/results", "a run with changed settings never changes"),
        ("full --seed 0 --results study/data/results", "a run with changed settings never changes"),
        ("full --p 0.3 --results RECORDED", "a run with changed settings never changes"),
        ("quick --table ablation --p 0.3", "--p applies to none of the chosen jobs, whose tables are ablation"),
        ("quick --study tdi --seed 1 --tree cross", "--tree applies to none"),
        ("quick --study noflo --recipe ours", "--recipe applies to none"),
        ("quick --components 0", "--components must be a whole number"),
        ("quick --p 1", "--p must be a share"),
        ("quick --tree ../oak", "--tree must be one of neighbor"),
        ("quick --start warm", "--start must be one of"),
        ("quick --recipe paper", "--recipe must be one of ours"),
        ("quick --train-on cifar", "unknown data set 'cifar'"),
        ("quick --dataset mnist", "--train-on changes them"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(run, tmp_path, options, message):
    assert message in run(f"pcnum sweep {options.replace('RECORDED', str(RECORDED))}")[0]
    assert not list(tmp_path.iterdir())


def test_each_flag_reaches_its_setting_and_the_recorded_folder_is_no_default(run, monkeypatch):
    swept = []
    monkeypatch.setattr("pcnum.experiments.sweep.sweep", lambda jobs, results, place: swept.extend(jobs) or jobs)
    monkeypatch.setattr("pcnum.experiments.profiles.with_data", lambda jobs: (jobs, []))
    flags = "--train-on FMNIST --tree cross -C 3 --start uniform --lr 0.2 --p 0.4 --sums 5 --recipe tdi --epochs 7"
    code, said = run(f"pcnum sweep full --table ablation --table shift --table cost {flags} --seed 9")
    assert code == 0 and "do not apply to them: cost." in said and "are not yet in build/full-train-on-fashion" in said
    shared = {"dataset": "fashion-mnist", "max_epochs": 7, "seed": 9}
    expected = {
        "ablation": shared | {"tree": "cross", "components": 3, "init": "uniform", "lr": 0.2},
        "shift": shared | {"p": 0.4, "train_p": 0.4, "sums": 5, "recipe": "tdi"},
    }
    assert {job.table for job in swept} == set(expected)
    assert all(expected[job.table].items() <= job.settings.items() for job in swept)


def test_values_combine_and_jobs_that_become_equal_run_once():
    jobs = [Density("mnist", components=4), Density("mnist", components=8), Timing(4)]
    runs = [Density("mnist", components=c, seed=seed) for c in (2, 3) for seed in (0, 1)]
    varied = vary(jobs, {"components": [2, 3], "seed": [0, 1]})
    assert len(varied) == 6 and set(varied) == {*runs, Timing(2), Timing(3)}


def test_a_change_keeps_what_makes_a_job_itself():
    pair, em = Outliers("mnist", outliers="fashion-mnist", train_p=0.0), Density("mnist", recipe="em", lr=0.8)
    assert vary([pair], {"p": [0.3]}) == [replace(pair, p=0.3)]
    assert vary([pair], {"train-on": ["fashion-mnist"]}) == [replace(pair, dataset="fashion-mnist", outliers="mnist")]
    assert vary([em, Density("mnist")], {"lr": [0.1]}) == [Density("mnist", lr=0.1)]
