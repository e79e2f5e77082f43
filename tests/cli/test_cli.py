"""The `pcnum` command, as a user types it."""

import io
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from matplotlib.figure import Figure
from typer.testing import CliRunner

import pcnum
from pcnum import bench, cli
from pcnum.cli.options import is_figure
from pcnum.datasets import Split
from pcnum.experiments.sweep import RECORDED

SAMPLE = "fashion-mnist-sample"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Returns the exit code, which is the message if there is one, and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["pcnum", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return run


def test_train_then_probe(run, tmp_path, monkeypatch):
    whole = pcnum.load_dataset(SAMPLE)
    few = {name: Split(split.x[:200], split.y[:200]) for name, split in [("train", whole.train), ("test", whole.test)]}
    monkeypatch.setattr(pcnum, "load_dataset", lambda name: replace(whole, **few))
    code, said = run(f"train {SAMPLE} --out c.st --history h.csv --components 2 --epochs 1 --scheme logsumexp --seed 3")
    data, twin = pcnum.load_dataset(SAMPLE), pcnum.Circuit.random(pcnum.image_tree(28, 28), 2, seed=3)
    pcnum.fit(twin, data.train.x, pcnum.LogSumExp(), epochs=1, seed=3, progress=False)
    assert code == 0
    torch.testing.assert_close(pcnum.Circuit.load("c.st").state_dict(), twin.state_dict(), rtol=0, atol=0)
    bpd = pcnum.bits_per_dimension(pcnum.log_likelihood(twin, data.test.x, pcnum.LogSumExp()), 784)
    assert f"(bundled sample): {bpd:.4f}" in said
    assert pcnum.read_results("h.csv")["source"].tolist() == [data.label]

    code, said = run(f"probe c.st {SAMPLE} --images 2 --scheme NoFlo --dtype float32 --out p.csv --figures f --quiet")
    expected = pcnum.probe(twin, data.test.x[:2], [pcnum.NoFlo()], [torch.float32])
    assert code == 0 and "bundled sample" in said
    assert pcnum.read_results("p.csv")["max_error"].tolist() == expected["max_error"].tolist()
    assert len(list((tmp_path / "f").glob("*.png"))) == 3


def test_train_offers_em_with_its_start_smoothing_and_sharing(run):
    x = pcnum.load_dataset(SAMPLE).train.x[:100, 12:16, 12:16].numpy()
    np.save("x.npy", x)
    code, _ = run("train x.npy --out c.st --components 2 --epochs 1 --em --start data --smoothing 3 --sharing --quiet")
    twin, options = pcnum.circuit_for(x, 2), {"smoothing": pcnum.Smoothing(width=3), "sharing": pcnum.Sharing()}
    pcnum.fit(twin, x, epochs=1, em=pcnum.EM(), start="data", progress=False, **options)
    assert code == 0
    torch.testing.assert_close(pcnum.Circuit.load("c.st").state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"train {SAMPLE} --out old.st", "old.st exists"),
        (f"train {SAMPLE} --out new.st --sharing", "give --em too"),
        (f"train {SAMPLE} --out new.st --start images", "--start must be one of random, data"),
        (f"train {SAMPLE} --out new.st --checkpoint ./new.st", "given twice"),
        (f"train {SAMPLE} --out old.st/new.st", "old.st"),
        (f"train {SAMPLE} --out new.st --scheme fast", "unknown scheme 'fast'"),
        (f"train {SAMPLE} --out new.st --components 1000000", "GB of memory"),
        (f"train {SAMPLE} --out new.st --components 2 --scheme Linear", "Linear in float32 underflows to 0 in layer"),
        (f"train {SAMPLE} --out new.st --history old.st", "old.st exists"),
        ("train cifar --out new.st", "cifar"),
        (f"probe missing.st {SAMPLE}", "missing.st"),
        (f"probe old.st {SAMPLE} --out old.st", "given twice"),
        (f"probe old.st {SAMPLE} --images -1", "--images must be"),
        (f"probe old.st {SAMPLE}", "this circuit takes"),
        ("bench --device tpu", "tpu"),
        (f"claims --results {RECORDED} --out old.st", "old.st exists"),
    ],
)
def test_a_mistake_gets_one_message_and_loses_nothing(run, tmp_path, line, message):
    pcnum.Circuit.random(pcnum.table_tree(3), 2, 2).save("old.st")
    before = (tmp_path / "old.st").read_bytes()
    assert message in run(line)[0]
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"old.st": before}


def test_bench_writes_the_table_that_it_prints(run, monkeypatch):
    monkeypatch.setitem(bench.references.__kwdefaults__, "streamed", ())
    code, said = run("bench references --components 1 --quiet")
    table = pcnum.read_results("bench-references.csv")
    assert code == 0 and bench.render(table) in said
    pd.testing.assert_series_equal(table["speedup"], table["mpmath_s"] / table["flint_s"], check_names=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep quick --results data/results", "a quick run never changes"),
        (f"sweep quick --results {RECORDED}/../results", "a quick run never changes"),
        ("sweep huge", "unknown profile 'huge'"),
        ("sweep quick --table prices", "no job with the table prices"),
        ("sweep quick --dataset mnist", "no job with the dataset mnist"),
        ("reproduce", "pcnum notebooks"),
        ("figures --results none", "no folder of results"),
        ("figures --only gaps", "the figure must be one of error-by-layer, "),
        ("claims --results none", "no folder of results"),
    ],
)
def test_a_mistake_about_results_writes_nothing(run, tmp_path, line, message):
    assert message in run(line)[0] and not list(tmp_path.iterdir())


def test_sweep_then_figures_and_claims(run, tmp_path):
    sweep = "sweep quick --table convergence"
    assert run(f"{sweep} --dry-run")[1].startswith("1 of 1 jobs") and not list(tmp_path.iterdir())
    assert "Performed 1." in run(f"{sweep} --quiet")[1]
    assert "0 of 1 jobs" in run(sweep)[1] and not (tmp_path / "data").exists()
    assert run("figures --results build/results --only tdi-convergence")[0] == 0
    assert {file.stem for file in (tmp_path / "build/figures").iterdir()} == {"tdi-convergence"}
    assert "lacks the runs of gap" in run("figures --results build/results --only gap")[0]
    code, said = run("figures --results build/results")
    assert code == 0 and "gap," in said.partition("Not run, and so left out:")[2]
    assert not (tmp_path / "figures").exists()
    assert run("claims --results build/results --out claims.md")[0] == 0
    assert (tmp_path / "claims.md").read_text(encoding="utf-8").count("**reproduced**") == 1


def test_a_users_latex_table_is_kept_and_ours_is_not(run, monkeypatch):
    monkeypatch.setattr("pcnum.publishing.gallery.save", lambda figure, path: None)  # the pictures take seconds
    for _ in range(2):
        assert run("figures --only fronts --out .")[0] == 0
    Path("fronts.tex").write_text("mine")
    assert "fronts.tex exists, and would be lost" in run("figures --only fronts --out .")[0]


def test_a_sweep_without_its_data_fails_and_records_nothing(run, tmp_path, monkeypatch):
    def missing(name):
        raise FileNotFoundError(f"put {name} here")

    monkeypatch.setattr("pcnum.experiments.noflo.run.load_dataset", missing)
    assert "150 jobs were not run, for want of their data" in run("sweep paper --dataset emnist-letters")[0]
    assert not list(tmp_path.rglob("*.csv"))


def test_a_users_table_from_training_to_a_precision(run, tmp_path):
    rows = ["red,yes", "blue,no", "red,", "green,no"]
    (tmp_path / "a.csv").write_text("\n".join(["colour,tame", *rows * 10]))
    (tmp_path / "b.csv").write_text("Later\nTAME;Colour\nno;Blue\n;red\n")
    code, said = run("train a.csv --out c.st --test b.csv --components 2 --epochs 3 --quiet")
    circuit = pcnum.Circuit.load("c.st")
    expected = pcnum.log_likelihood(circuit, [[0, 0], [2, 0]], observed=[[True, True], [True, False]])
    assert code == 0 and "10 cells missing" in said and f"mean log p of {expected.mean():.4f}" in said
    assert run("score c.st b.csv --out p.csv")[0] == 0
    assert pcnum.read_results("p.csv")["log_p"].tolist() == expected.tolist()
    assert "on 2 rows of b.csv" in run("probe c.st b.csv --dtype float64 --quiet")[1]
    assert [run(f"precision c.st b.csv --tolerance {nats}")[0] for nats in (1e-3, 1e-30)] == [0, 1]
    for line in ("score c.st b.csv --out b.csv", "train a.csv --out a.csv --overwrite"):
        assert "given twice" in run(line)[0]


def test_the_commands_take_binomial_and_gaussian_leaves(run, tmp_path):
    leaves = [pcnum.Binomials([0], 4, [[0.5]]), pcnum.Gaussians([[1]], [[[0.0]]], [[[1.0]]])]
    pcnum.Circuit.from_arrays(leaves, [([[0, 1]], [[[1.0]]])]).save("c.st")
    (tmp_path / "a.csv").write_text("hits,height\n2,0.5\n4,\n")
    code, said = run("score c.st a.csv --out p.csv")
    expected = [math.log(6 / 16) - 0.125 - math.log(2 * math.pi) / 2, math.log(1 / 16)]
    assert code == 0 and "missing cells, 1 of 4" in said
    assert pcnum.read_results("p.csv")["log_p"].tolist() == pytest.approx(expected, abs=1e-6)
    assert "on 2 rows of a.csv" in run("probe c.st a.csv --dtype float32 --scheme NoFlo --quiet")[1]
    (tmp_path / "a.csv").write_text("hits,height\n5,0.5\n")
    assert "line 2, column 'hits': 5 is not a whole number from 0 to 4" in run("score c.st a.csv")[0]


def test_the_options_for_reading_apply_to_a_data_set_too(run):
    pcnum.Circuit.random(pcnum.image_tree(28, 28), 1).save("c.st")
    zeros = int((pcnum.load_dataset(SAMPLE).test.x == 0).sum())
    assert f"missing cells, {zeros:,} of 784,000" in run(f"score c.st {SAMPLE} --missing 0")[1]


def test_train_names_no_scheme_unless_it_is_given_one(run, monkeypatch):
    np.save("x.npy", [[0, 1], [1, 0]] * 20)
    schemes, fit = [], pcnum.fit
    monkeypatch.setattr(pcnum, "fit", lambda *given, **more: schemes.append(given[2]) or fit(*given, **more))
    for options in ("", "--scheme NoFlo"):
        assert run(f"train x.npy --test x.npy --out c.st --overwrite --components 2 --epochs 1 {options}")[0] == 0
    assert schemes == [None, pcnum.NoFlo()]


TABLE_WRITERS = [
    "train größe≤.csv --out new.st --components 2 --epochs 1 --history",
    "score c.st größe≤.csv --out",
    "probe c.st größe≤.csv --scheme NoFlo --dtype float32 --out",
    "precision c.st größe≤.csv --tolerance 0.1 --out",
    "bits c.st größe≤.csv --tolerance 0.1 --scheme NoFlo --family Posit --out",
    "bench references --components 1 --out",
]
OWN_FILES = [
    b"age,answer\n31,yes\n",
    "age;größe\n31;2\n".encode("utf-16"),
    b"row,log_p,format_version,my note\n0,-1.5,1,odd\n",
    b"name,format_version\nreport,7\n",
    b"# Claims\n\nMy notes on `pcnum claims`.\n",
]


@pytest.mark.parametrize("line", [*TABLE_WRITERS, "claims --out", "train größe≤.csv --out"])
@pytest.mark.parametrize("content", OWN_FILES)
def test_a_users_file_is_refused_before_anything_is_read(run, tmp_path, line, content):
    (tmp_path / "survey.csv").write_bytes(content)
    assert "survey.csv exists, and would be lost" in run(f"{line} survey.csv")[0]
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"survey.csv": content}


@pytest.mark.parametrize("line", TABLE_WRITERS)
def test_our_table_is_replaced_and_a_users_only_on_request(run, tmp_path, monkeypatch, line):
    """The output goes where Windows would send it, too."""
    pcnum.Circuit.random(pcnum.table_tree(2), 2, 2).save("c.st")
    (tmp_path / "größe≤.csv").write_text("a,b\n" + "0,1\n1,0\n" * 10)
    pcnum.write_results(pd.DataFrame({"old": [1]}), "ours.csv")
    (tmp_path / "survey.csv").write_bytes(OWN_FILES[0])
    monkeypatch.setattr(bench, "references", lambda **_: pcnum.read_results(RECORDED / "bench-references.csv"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert run(f"{line} ours.csv")[0] == 0 and "old" not in pcnum.read_results("ours.csv")
    assert run(f"{line} survey.csv --overwrite")[0] == 0 and "age" not in pcnum.read_results("survey.csv")


def test_claims_replace_their_own_page_and_print_it_on_windows(run, tmp_path, monkeypatch):
    shutil.copy(ROOT / "docs" / "claims.md", "claims.md")
    monkeypatch.setattr("pcnum.publishing.claims.claims_page", lambda results: "# Claims ≤ 2⁻²⁴\n")
    monkeypatch.setattr(sys, "stdout", redirected := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert run("claims --out claims.md")[0] == 0 and run("claims")[0] == 0
    assert redirected.buffer.getvalue() == (tmp_path / "claims.md").read_bytes() == "# Claims ≤ 2⁻²⁴\n".encode()


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("figures --out mine", "mine/density.pdf"),
        ("reproduce", "figures/density.png"),
        ("probe c.st a.csv --figures mine", "mine/error-map-float16.png"),
        ("bits c.st a.csv --tolerance 1 --figure mine/a.png", "mine/a.png"),
    ],
)
def test_a_users_figure_is_kept_and_ours_is_not(run, line, file):
    Path(file).parent.mkdir()
    Figure().savefig(file)
    assert f"{file} exists, and would be lost" in run(line)[0]
    pcnum.plots.save(Figure(), file)
    assert is_figure(Path(file)) and is_figure(ROOT / "figures" / f"density{Path(file).suffix}")


def test_every_command_with_an_output_can_overwrite():
    for command in typer.main.get_command(cli.app).commands.values():
        names = {parameter.name for parameter in command.params}
        assert "overwrite" in names or not names & {"out", "history"}, command.name


def test_the_options_that_settle_a_table_reach_the_reader(tmp_path):
    (tmp_path / "a.csv").write_text("kg;kind\n" + "1,200;Aa\n2,500;aa\n" * 10)
    command = ["train", str(tmp_path / "a.csv"), "--out", str(tmp_path / "c"), "--epochs", "1", "--path", "plain"]
    result = CliRunner().invoke(cli.app, [*command, "--decimal", ",", "--no-match-case", "--real", "kg"])
    assert result.exit_code == 0, result.exception
    circuit = pcnum.Circuit.load(tmp_path / "c")
    assert circuit.leaves.sizes[0] == 0 and len(circuit.columns.labels[1]) == 1
    assert 1.2 < pcnum.sample(circuit, 200)[:, 0].mean() < 2.5
