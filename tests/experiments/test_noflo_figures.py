"""The NoFlo paper's pictures, tables and verdicts follow from the rows, here made up or changed on purpose."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import pcnum
from pcnum.bench.workload import Workload
from pcnum.experiments.catalog import STUDIES, named
from pcnum.experiments.experiment import Results
from pcnum.experiments.noflo import timing
from pcnum.experiments.noflo.cost import Operations, fit_cost_model
from pcnum.experiments.noflo.run import Run
from pcnum.experiments.sweep import RECORDED, Place

recorded = Results(RECORDED)


@pytest.fixture
def results(tmp_path):
    def write(**tables):
        for name, rows in tables.items():
            pcnum.write_results(pd.DataFrame(rows), tmp_path / f"{name}.csv")
        return Results(tmp_path)

    return write


def run(bpd, dataset="mnist", *, scores=None, **settings):
    row = {"test_bpd": bpd, "slip_bpd": bpd - 0.035, "validation_bpd": bpd, "stopped_by": "patience", "source": "Mine"}
    return Run(dataset, **settings).settings | row | (scores or {})


def pairs(gap, spread, level=1.22, **settings):
    """Two seeds of each scheme, or one if the spread is None."""
    offsets = [0] if spread is None else [-spread / 2, spread / 2]
    bpd = {"LogSumExp": level, "NoFlo": level - gap}
    return [run(bpd[s] + off, scheme=s, seed=seed, **settings) for s in bpd for seed, off in enumerate(offsets)]


def verdicts(name, results):
    return [claim.verdict for claim in named(name).claims(results)]


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize(
    ("gap", "spread", "expected"),
    [
        (0.04, 0.002, "reproduced"),
        (0.01, 0.002, "partly"),
        (0.001, 0.002, "not reproduced"),
        (0.01, 0.05, "inconclusive"),
        (0.04, None, "inconclusive"),
        (-0.01, 0.002, "not reproduced"),
        (np.nan, 0.002, "inconclusive"),
    ],
)
def test_a_gap_is_weighed_against_the_seeds_and_the_papers_gap(results, gap, spread, expected):
    assert verdicts("density", results(density=pairs(gap, spread)))[0] == expected


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        (pairs(0, 0.004, 1.224), "reproduced"),
        (pairs(0, 0.004, 1.227), "inconclusive"),
        (pairs(0, 0.004, 1.24), "not reproduced"),
        (pairs(0, 0.002) + pairs(0, 0.002, 3.5, dataset="fashion-mnist"), "partly"),
        *(
            (pairs(0, 0.004, **other), "not run")
            for other in (
                {"init": "uniform"},
                {"scores": {"stopped_by": "max_epochs"}},
                {"recipe": "em"},
                {"dataset": "kmnist"},
                {"pixels": "32x32"},
                {"smoothing": 2.0},
                {"dtype": "float64"},
            )
        ),
    ],
)
def test_a_cell_is_judged_only_on_the_papers_task(results, runs, expected):
    assert verdicts("density", results(density=runs))[1] == expected


@pytest.mark.parametrize(("cross", "expected"), [(0.9, "reproduced"), (1.2, "partly"), (1.4, "not reproduced")])
def test_the_trees_are_compared_as_the_text_builds_them(results, cross, expected):
    assert verdicts("density", results(density=[*pairs(0, 0.002), run(cross, tree="cross")]))[2] == expected


def test_seeds_are_averaged_and_other_runs_stand_apart(results):
    runs = [run(1.0), run(1.5, seed=1), run(9.0, init="uniform"), run(0.5, scheme="SumInThreeWay")]
    found = results(density=[*runs, run(4.0, "mine", components=3, max_epochs=1, scores={"stopped_by": "max_epochs"})])
    mnist, mine = named("density").figure(found).axes
    labels = ["neighbor, C = 3, stopped at epoch 1", "neighbor, C = 64", "neighbor, C = 64, uniform start"]
    assert texts(mnist.get_yticklabels()) == labels
    assert [list(line.get_xdata()) for line in mnist.lines] == [[1.25, 9.0], [1.18, 1.18], [1.22, 1.22]]
    assert np.ptp(mine.get_xlim()) > 0.06, "a difference in the last digits must not look like the paper's gap"
    cell = named("density").table(found).set_index(["Table", "Data set", "C"]).loc[3, "MNIST", 64]
    assert cell.tolist() == ["1.18", "1.2500 (2 seeds)", "1.22", "not run"]


def test_the_two_columns_show_correctly_trained_normal_runs(results):
    runs = [run(1.3), run(3.5, "fashion-mnist", init="uniform"), run(0.5, scheme="SumInThreeWay")]
    found = results(density=[*runs, run(1.19, components=256, scores={"slip_bpd": 1.17})])
    figure = named("two-columns").figure(found)
    (panel,) = figure.axes
    assert [line.get_ydata()[0] for line in panel.lines] == pytest.approx([1.3, 1.265])
    assert [band.get_y() + band.get_height() / 2 for band in panel.patches] == pytest.approx([1.22, 1.18])
    assert "0.020 to 0.035" in figure.get_suptitle() and "in 1 of the 2 pairs" in figure.get_suptitle()
    table = named("two-columns").table(found).set_index(["Table", "Data set", "C"])
    assert table["Trained with it"][3, "MNIST", 64] == "0.500" and table["Gain"][3, "MNIST", 128] == "not run"


def test_a_recipes_settings_are_chosen_on_the_validation_images(results):
    lucky = run(1.10, recipe="em", smoothing=3.0, scores={"validation_bpd": 1.2})
    found = results(density=[run(1.3), run(0.5, scheme="SumInThreeWay"), lucky, run(1.12, recipe="em")])
    assert named("recipes").table(found)["Test bpd"].tolist() == ["1.120", "1.300", "1.14", "1.14"]
    assert named("recipes").figure(results(density=[run(1.3)])) is None


def test_each_run_has_its_own_row_of_samples(results):
    found = results(
        samples=[Run("mine", pixels="1x1", seed=seed).settings | {"image": "ff", "source": "Mine"} for seed in (1, 2)]
    )
    assert [name[-6:] for name in texts(named("samples").figure(found).axes[0].get_yticklabels())] == [
        "seed 1",
        "seed 2",
    ]


def ablation(gap, **settings):
    scores = product({"NoFlo": 1.2, "LogSumExp": 1.2 + gap}.items(), ("float32", "float64"))
    return [run(bpd, **settings) | {"evaluated_with": name, "evaluated_in": dtype} for (name, bpd), dtype in scores]


@pytest.mark.parametrize(
    ("gap", "expected"), [(0.04, "reproduced"), (0.002, "partly"), (1e-15, "not reproduced"), (np.nan, "inconclusive")]
)
def test_the_same_weights_are_compared_up_to_rounding(results, gap, expected):
    assert verdicts("figure-4-float32", results(ablation=ablation(gap))) == [expected]


def test_figure_4_has_the_rows_bars_and_says_which_of_the_papers_are_missing(results):
    figure = named("figure-4-float32").figure(results(ablation=ablation(0.04)))
    noflo, logsumexp = figure.axes
    assert [bar.get_height() for bar in noflo.patches] == [1.2, 1.24] and "at most 0.04 bpd" in figure.get_suptitle()
    assert [texts(panel.texts).count("not run") for panel in (noflo, logsumexp)] == [3, 4]
    own = ablation(0, components=4) + ablation(np.inf, components=4, tree="cross")
    (panel,) = named("figure-4-float32").figure(results(ablation=own)).axes
    assert texts(panel.get_xticklabels()) == ["4\nneighbor", "4\ncross"] and "inf" in texts(panel.texts)


@pytest.mark.parametrize(
    ("device", "power", "offset", "memory", "expected"),
    [
        ("cuda", 1, 2, 1, "reproduced"),
        ("cuda", 1, 2, 2, "partly"),
        ("cuda", 2, -2, 2, "not reproduced"),
        ("cpu", 1, 2, 1, "not run"),
    ],
)
def test_only_a_gpu_judges_figure_3(results, device, power, offset, memory, expected):
    sizes = pd.DataFrame({"components": [32, 64, 128], "path": "plain", "device": device, "baseline_mb": 0})
    base = sizes.assign(scheme="LogSumExp", step_ms=sizes["components"] ** power, peak_mb=100)
    rows = pd.concat([base, base.assign(scheme="NoFlo", step_ms=base["step_ms"] + offset, peak_mb=100 * memory)])
    rows = rows.assign(q1_ms=rows["step_ms"] - 0.5, q3_ms=rows["step_ms"] + 0.5)
    assert verdicts("figure-3-time-and-memory", results(timing=rows)) == [expected]


def test_figure_3_has_the_papers_two_curves_and_a_readers_choice(results):
    figure = named("figure-3-time-and-memory").figure(recorded)
    assert texts(figure.legends[0].texts) == ["NoFlo", "LogSumExp"]
    mine = recorded.rows("timing", scheme="NoFlo").assign(scheme="Mine")
    figure = named("figure-3-time-and-memory").figure(results(timing=pd.concat([recorded["timing"], mine])))
    assert texts(figure.legends[0].texts) == ["NoFlo", "LogSumExp", "Mine"]


def test_a_long_timing_adds_up_a_whole_epoch_on_the_tuned_path(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "workload", lambda components, device: Workload((1, 2), components))
    monkeypatch.setattr(timing, "run_fresh", lambda job, entry, size: entry.label() | {"value": 9, "baseline_mb": 1})
    monkeypatch.setattr(timing, "step_times", lambda _, turns, steps: [np.array([1001] + [1] * (turns * steps - 1))])
    rows = timing.Timing(2, "NoFlo", length="long").perform(Place(tmp_path))["timing"]
    assert rows[["path", "steps", "epoch_s"]].values.tolist() == [["tuned", 1140, 2.14], ["plain", 100, 1.14]]


def test_the_slips_figure_gives_the_recorded_mass(results):
    mass = recorded["mass"].assign(total_mass=lambda rows: np.where(rows["pixels"] == "3x5", 7.5, 0.25))
    figure = named("gap").figure(results(mass=mass))
    assert "sum to 7.5 where three regions merge, and to 0.25 where none do" in figure.get_suptitle()
    assert texts(figure.axes[0].texts) == ["not run"]


def test_the_recorded_operations_are_those_of_this_code(tmp_path):
    counted = Operations().perform(Place(tmp_path))["operations"]
    assert recorded["operations"][counted.columns].values.tolist() == counted.values.tolist()


def test_the_recorded_cost_model_is_within_30_percent_at_sizes_that_it_never_saw():
    table, _ = fit_cost_model(recorded.rows("cost", device="cpu"))
    fitted, held_out = (table[table["role"] == role] for role in ("fitted", "held out"))
    assert set(fitted["components"]).isdisjoint(held_out["components"]) and held_out["miss"].abs().max() < 0.3


def test_tables_without_a_start_are_drawn_but_stand_in_no_cell(results):
    names = ("density", "samples", "slips", "ablation", "mass", "cost", "timing")
    old = {name: recorded[name].drop(columns=["init", "correct_bpd", "slip_bpd"], errors="ignore") for name in names}
    found = results(**old)
    missing = [experiment.name for experiment in STUDIES["noflo"][2:] if experiment.figure(found) is None]
    assert missing == ["two-columns"] and set(verdicts("density", found)) == {"not run"}
