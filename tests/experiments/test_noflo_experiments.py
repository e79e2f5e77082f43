"""The NoFlo paper's experiments at a tiny size: its slips, its cost model, and the profiles."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from circuits import all_states, each

import pcnum
from pcnum.experiments import profiles
from pcnum.experiments.images import centre
from pcnum.experiments.noflo import operations
from pcnum.experiments.noflo.ablation import Ablation
from pcnum.experiments.noflo.cost import fit_cost_model, price_table, work_in_a_step
from pcnum.experiments.noflo.density import Density, total_mass
from pcnum.experiments.noflo.gap import Forensics, Mass
from pcnum.experiments.noflo.paper import paper_cells, paper_pairs
from pcnum.experiments.noflo.run import _usual_epochs
from pcnum.experiments.noflo.slips import SLIPS, SUSPECT
from pcnum.experiments.sweep import RECORDED, Place, read_table, sweep, unfinished

SAMPLE = "fashion-mnist-sample"
TINY = {"dataset": SAMPLE, "components": 2, "max_epochs": 1, "categories": 2}
THREE_WAY = ["SumInThreeWay", "ThirdVectorLeftOut", "ThirdScaleLeftOut"]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return Place(tmp_path_factory.mktemp("runs"), progress=False)


@each("slip", SLIPS)
def test_each_slip_computes_what_it_says_and_is_not_public(slip):
    circuit = pcnum.Circuit.random(pcnum.image_tree(1, 3), 3, 2).double()
    leaves, [(_, weights)] = circuit.to_arrays()
    x = all_states(circuit)
    values = [leaves[variable][:, x[:, variable]] for variable in range(3)]
    (a, b, c), (s, t, u) = [v / v.max(0) for v in values], [v.max(0) for v in values]
    expected = {
        "SumInThreeWay": a * (b + c) * s * t * u,
        "ThirdVectorLeftOut": a * b * s * t * u,
        "ThirdScaleLeftOut": a * b * c * s * t,
        "LeftScaleTwice": a * b * c * s * s * u,
        "Epsilon(1e-7)": (a * b * c + 1e-7) * s * t * u,
        "Epsilon(1e-3)": (a * b * c + 1e-3) * s * t * u,
    }[slip.name]
    actual = pcnum.log_likelihood(circuit, x, slip, torch.float64).detach().exp()
    np.testing.assert_allclose(actual, weights[0, 0] @ expected, rtol=1e-13)
    assert not hasattr(pcnum, type(slip).__name__)


def test_the_suspects_gradient_is_that_of_what_it_computes():
    circuit, x = pcnum.Circuit.random(pcnum.image_tree(1, 3), 2, 2).double(), [[0, 1, 0]]
    (gradient,) = torch.autograd.grad(pcnum.log_likelihood(circuit, x, SUSPECT, torch.float64), circuit.leaves.logits)
    ends = []
    with torch.no_grad():
        for step in (1e-6, -2e-6):
            circuit.leaves.logits += step * gradient
            ends.append(pcnum.log_likelihood(circuit, x, SUSPECT, torch.float64).item())
    assert (ends[0] - ends[1]) / 2e-6 == pytest.approx(gradient.square().sum().item(), rel=1e-6)


@pytest.mark.parametrize("pixels", ["1x5", "2x4"])
def test_only_a_three_way_merge_lets_those_slips_create_mass(pixels, place):
    table = Mass(pixels=pixels, **TINY).perform(place)["mass"].query("evaluated_in == 'float64'")
    wrong = set(table["evaluated_with"][(table["total_mass"] - 1).abs() > 1e-13])
    assert wrong == {slip.name for slip in SLIPS if pixels == "1x5" or slip.name not in THREE_WAY}
    slips = Forensics(pixels=pixels, **TINY).perform(place)["slips"].query("evaluated_in == 'float64'")
    assert set(slips["evaluated_with"][slips["gain_bpd"].abs() > 1e-13]) == wrong
    assert (slips["three_way_merges"] == (pixels == "1x5")).all()


def test_too_many_states_are_refused_before_training(place):
    with pytest.raises(ValueError, match="too many to sum"):
        Mass("mnist").perform(place)


def test_the_ablation_tells_correct_schemes_from_the_slip(place):
    table = Ablation(pixels="1x5", **TINY).perform(place)["ablation"].set_index(["evaluated_with", "evaluated_in"])
    errors = table[["certified_error", "mpmath_error"]]
    assert (errors.loc[SUSPECT.name] > 0.1).all(axis=None)
    for dtype, allowed in {"float32": 100 * 2.0**-24, "float64": 100 * 2.0**-53}.items():
        assert (errors.drop(SUSPECT.name, level=0).xs(dtype, level=1) < allowed).all(axis=None)


@pytest.mark.parametrize("recipe", ["paper", "em", "em-shared"])
def test_a_density_row_is_the_test_sets_likelihood(recipe, place):
    settings = {} if recipe == "paper" else {"recipe": recipe, "lr": 0.8, "smoothing": 1.0}
    job = Density(SAMPLE, components=2, max_epochs=2, pixels="1x2", categories=4, **settings)
    row, circuit = job.perform(place)["density"].iloc[0], job.train(place).circuit
    x = pcnum.load_dataset(SAMPLE).test.x[:, 14, 13:15].numpy() // 64
    leaves, [(_, weights)] = circuit.to_arrays()
    p = weights[0, 0] @ (leaves[0][:, x[:, 0]] * leaves[1][:, x[:, 1]])
    assert row["test_bpd"] == pytest.approx(-np.log2(p).mean() / 2, rel=1e-6) and row["test_bpd"] < 2
    assert row["stopped_by"] == "max_epochs" and "sample" in row["source"] and 0 < row["certified_error"] < 1e-5


def test_rows_and_circuits_of_the_first_release_count_as_uniform_and_never_as_normal(tmp_path):
    place = Place(tmp_path / "runs", progress=False)
    uniform, normal = (Density(pixels="1x3", init=init, **TINY) for init in ("uniform", "normal"))
    sweep([uniform], tmp_path, place)
    assert read_table(tmp_path, "density")["components"].dtype == np.int64
    released_name = f"{SAMPLE}-neighbor-2-NoFlo-paper-0.05-0.0-1-0-float32-1x3-2.safetensors"
    assert [file.name for file in place.work.glob("*.safetensors")] == [released_name]
    for name in ("density", "curves"):
        pcnum.write_results(read_table(tmp_path, name).drop(columns="init"), tmp_path / f"{name}.csv")
    assert unfinished([uniform, normal], tmp_path) == [normal]
    assert sweep([uniform, normal], tmp_path, place) == [normal]
    for name, column in (("density", "test_bpd"), ("curves", "train_bpd")):
        table = read_table(tmp_path, name)
        assert table["init"].tolist() == ["uniform", "normal"] and table[column].nunique() == 2


def test_the_papers_recipe_starts_from_normal_logits(place):
    circuit, _ = Density(pixels="2x2", **TINY).start(torch.zeros(20, 2, 2), place)
    expected = pcnum.Circuit.random(pcnum.image_tree(2, 2), 2, 2, init="normal")
    assert torch.equal(circuit.leaves.logits, expected.leaves.logits)


def test_total_mass_sees_weights_that_are_not_normalised(monkeypatch):
    circuit = pcnum.Circuit.random(pcnum.image_tree(2, 3), 2, 2)
    leaves, layers = circuit.to_arrays()
    assert total_mass(circuit) == pytest.approx(1, abs=1e-14)
    monkeypatch.setattr(circuit, "to_arrays", lambda: (2 * leaves, layers))
    assert total_mass(circuit) == pytest.approx(2**6)


def test_padding_then_cutting_gives_the_images_back():
    images = pcnum.load_dataset(SAMPLE).test.x[:3]
    assert torch.equal(centre(centre(images, 32), 28), images) and centre(images, 32).sum() == images.sum()


def test_equation_24_as_printed_corrected_and_executed():
    printed = operations.cycles(operations.paper_operations())
    assert printed.to_numpy().tolist() == [[8, 108, 0], [8, 18, 48], [8, 12, 54]]
    lse, noflo = (operations.cycles(operations.executed_operations(s)) for s in (pcnum.LogSumExp(), pcnum.NoFlo()))
    assert lse.to_numpy().tolist() == [[8, 108, 4]]  # both guard against a region of zeros: compare, and select
    assert noflo.to_numpy().tolist() == [[8, 12 - 5 + 19, 54 - 19 + 4]]  # C divisions, for one and C multiplications


def test_the_cost_model_recovers_known_prices_and_ignores_held_out_rows():
    prices = np.array([2e-3, 1 / 20e9, 1 / 90e9, 1e-9])
    sizes = [*product([16, 48, 96], [25, 100], ["fitted"]), (64, 50, "held out")]
    cost = pd.DataFrame(sizes, columns=["components", "batch", "role"])
    cost["step_ms"] = [1e3 * prices @ work_in_a_step(c, n) * (1 + (role != "fitted")) for c, n, role in sizes]
    table, found = fit_cost_model(cost)
    np.testing.assert_allclose(found, prices, rtol=1e-6)
    np.testing.assert_allclose(table["miss"], [0] * 6 + [-0.5], atol=1e-6)
    circuit = pcnum.Circuit.random(pcnum.image_tree(28, 28), 2)
    assert work_in_a_step(2, 1)[1] == 24 * sum(p.numel() for p in circuit.parameters())


@pytest.mark.parametrize(("seconds_a_flop", "expected"), [(0, None), (1e-13, None), (1e-11, 100)])
def test_a_price_that_is_only_noise_is_given_no_rate(seconds_a_flop, expected):
    cost = pd.DataFrame(product([16, 48, 96, 192], [25, 100]), columns=["components", "batch"])
    work = np.array([work_in_a_step(*size) for size in cost.to_numpy().tolist()])
    for seed in range(5):
        noise = np.random.default_rng(seed).normal(1, 0.005, len(cost))
        cost = cost.assign(role="fitted", step_ms=1e3 * work @ [0.01, 1 / 40e9, seconds_a_flop, 1e-9] * noise)
        amounts = price_table(cost).set_index("term")["amounts_to"]
        assert float(amounts["bytes"].removesuffix(" GB/s")) == pytest.approx(40, rel=0.05)
        if expected is None:
            assert amounts["flops"] == "not determined by these timings"
        else:
            assert float(amounts["flops"].removesuffix(" GFLOP/s")) == pytest.approx(expected, rel=0.1)
        assert np.isfinite(fit_cost_model(cost)[0]["model_ms"]).all()
        cost = cost[["components", "batch"]]


def test_every_recorded_run_is_a_job_of_the_profile_full():
    jobs = profiles.jobs("full", study="noflo")
    for name in {job.table for job in jobs}:
        table = read_table(RECORDED, name)
        matched = np.any([job.matches(table) for job in jobs if job.table == name], axis=0)
        assert matched[table.get("device", pd.Series("cpu", table.index)) == "cpu"].all(), name
    long = Ablation("mnist", components=256, scheme="LogSumExp")  # hours of training, so its files must stay found
    assert (
        long in jobs
        and long.circuit_name == "mnist-neighbor-256-LogSumExp-paper-0.05-0.0-50-0-float32-28x28-256-normal"
    )


def test_a_circuit_of_fewer_images_is_another_circuit_and_says_so(place):
    job, fewer = Density(pixels="1x3", **TINY), replace(place, given={"IMAGES": 100})
    few, all_of_them = job.train(fewer), job.train(place)
    assert few.source == f"100 images of {all_of_them.source}"
    assert not torch.equal(few.circuit.leaves.logits, all_of_them.circuit.leaves.logits)


def test_the_paper_profile_is_the_whole_grid():
    planned = pd.DataFrame([job.settings for job in profiles.jobs("paper", study="noflo")])
    assert len(planned) == len(planned.drop_duplicates()) == 5 * 6 * 3 * 2 * 5  # tables, sets, sizes, schemes, seeds
    assert set(planned["tree"]) == {"neighbor", "halves"} and (planned["max_epochs"] == 50).all()
    assert (paper_pairs()["gap"] > 0).all() and len(paper_cells()) == len(planned) / 5
    assert {getattr(job, "dataset", SAMPLE) for job in profiles.jobs("quick", study="noflo")} == {SAMPLE}


def test_the_estimate_counts_shared_circuits_once_and_scales_with_the_images():
    runs = [kind(name, components=2, pixels="2x2") for name in ("mnist", "emnist-letters") for kind in (Density, Mass)]
    table = profiles.estimate(runs).set_index("dataset")
    assert table["runs"].tolist() == [1, 1] and (table["hours"] > 0).all()
    most = table["hours_at_most"]
    assert most["emnist-letters"] / most["mnist"] == pytest.approx(124_800 / 60_000)


def test_the_estimate_expects_as_many_epochs_as_the_recorded_runs_took():
    run = Density("emnist-letters", "halves", components=2, pixels="2x2")
    (epochs,) = read_table(RECORDED, "density").query("dataset == @run.dataset and tree == 'halves'")["epochs"]
    for job, expected in ((run, epochs), (replace(run, lr=0.123), 50), (replace(run, max_epochs=3), 3)):
        *_, likely, most = job.hours("cpu")
        assert likely / most == pytest.approx(expected / job.max_epochs)


def test_the_estimate_needs_no_recorded_run(monkeypatch, tmp_path):
    monkeypatch.setattr("pcnum.experiments.noflo.run.RECORDED", tmp_path)
    monkeypatch.setattr("pcnum.experiments.noflo.run._usual_epochs", _usual_epochs.__wrapped__)  # without its cache
    *_, likely, most = Density("mnist", components=2, pixels="2x2").hours("cpu")
    assert likely == most > 0


def test_a_density_row_scores_the_same_weights_correctly_and_with_the_slip(place):
    job = Density(pixels="1x3", scheme=SUSPECT.name, **TINY)
    row, run = job.perform(place)["density"].iloc[0], job.train(place)
    leaves, [(_, weights)] = run.circuit.to_arrays()
    a, b, c = (leaves[variable][:, run.test[:, 0, variable]] for variable in range(3))
    slipped = a * (b * c.max(0) + c * b.max(0))
    assert row["correct_bpd"] == pytest.approx(-np.log2(weights[0, 0] @ (a * b * c)).mean() / 3, abs=1e-6)
    assert row["slip_bpd"] == row["test_bpd"] == pytest.approx(-np.log2(weights[0, 0] @ slipped).mean() / 3, abs=1e-6)
