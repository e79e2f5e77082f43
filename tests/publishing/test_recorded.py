"""The claims page and the figures follow from the recorded results, and from nothing else."""

import json
import math
import re
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex

import pcnum
from pcnum import plots
from pcnum.experiments.noflo.claims import claims
from pcnum.experiments.noflo.cost import fit_cost_model
from pcnum.experiments.noflo.density import Density
from pcnum.experiments.sweep import RECORDED, read_table
from pcnum.plots import outliers
from pcnum.plots.style import FormerTitle
from pcnum.publishing import gallery
from pcnum.publishing.claims_page import page, reports
from pcnum.publishing.notebook import Results

ROOT = Path(__file__).parents[2]
_DEFAULTS = [(getattr(plots, name).__kwdefaults__ or {}).get("title") for name in plots.__all__]
FORMER_TITLES = [default for default in _DEFAULTS if isinstance(default, FormerTitle)]


def test_the_committed_page_is_current():
    assert (ROOT / "docs" / "claims.md").read_text(encoding="utf-8") == page(RECORDED), "run `make figures`"


def test_each_paper_has_a_few_main_claims_and_every_claim_has_its_place():
    for paper in reports(RECORDED):
        assert 4 <= sum(claim.main for claim in paper.claims) <= 6
        assert [claim.claim for claim in paper.claims if not claim.place] == []
        for item in (*paper.claims, *paper.experiments):
            assert (ROOT / "notebooks" / f"{item.notebook}.ipynb").exists()
            assert item.figure in ("", *gallery.STRUCTURES, *gallery.FIGURES)


def test_without_results_only_the_derivation_has_a_verdict(tmp_path):
    table = claims(tmp_path)
    assert table.query("verdict != 'not run'")["claim"].str.contains("Equation 24").tolist() == [True]
    assert not re.search(r"\bnan\b", page(tmp_path), re.IGNORECASE)
    assert [name for name in gallery.FIGURES if gallery.draw(name, tmp_path)] == []
    assert Results(tmp_path).show("gap") == "Recorded, gap: not run"


def write_runs(folder, runs, **columns):
    table = pd.DataFrame([run.settings for run in runs]).assign(stopped_by="patience", **columns)
    pcnum.write_results(table, folder / "density.csv")


def test_the_two_columns_show_normal_runs_and_say_what_has_not_run(tmp_path):
    runs = [Density("mnist"), Density("fashion-mnist", init="uniform")]
    write_runs(tmp_path, runs, test_bpd=[1.3, 3.5], slip_bpd=[1.1, 3.4])
    first, *others = gallery.draw("two-columns", tmp_path).axes
    assert [line.get_ydata()[0] for line in first.lines] == [1.3, 1.1]
    assert [band.get_y() + band.get_height() / 2 for band in first.patches] == pytest.approx([1.22, 1.18])
    assert len(others) == 3 and all("not run" in [text.get_text() for text in panel.texts] for panel in others)


def test_tables_of_the_first_release_are_still_drawn_and_judged(tmp_path):
    for name in ("density", "curves", "samples", "slips", "ablation", "mass"):
        released = read_table(RECORDED, name).query("init == 'uniform'")
        released = released.drop(columns=["init", "correct_bpd", "slip_bpd"], errors="ignore")
        pcnum.write_results(released, tmp_path / f"{name}.csv")
    names = ["two-columns", "density", "mislabelled-trees", "recipes", "curves", "gap", "slips"]
    assert [name for name in names if gallery.draw(name, tmp_path) is None] == ["two-columns"]
    text = page(tmp_path)
    assert "normal start)" not in text and "uniform start)" in text


@pytest.mark.parametrize("name", [*gallery.STRUCTURES, *gallery.FIGURES])
def test_every_figure_can_be_drawn_and_is_committed(name):
    settings = mpl.rcParams.find_all("^(axes|font|lines)")
    figure = gallery.draw(name, RECORDED)
    axes = figure.axes
    assert title(figure) not in FORMER_TITLES
    assert axes and not pyplot.get_fignums() and mpl.rcParams.find_all("^(axes|font|lines)") == settings
    for panel in axes if name != "curves" else []:  # that one lets the first epoch's training loss run off the top
        for line in panel.lines:
            if line.get_transform() is panel.transData:
                for values, limits in zip(line.get_xydata().T, (panel.get_xlim(), panel.get_ylim()), strict=True):
                    assert not ((values < min(limits)) | (values > max(limits))).any(), "points are cut off"
    assert all((ROOT / "figures" / f"{name}.{suffix}").exists() for suffix in ("png", "pdf"))


def title(figure):
    return figure.get_suptitle().strip()


def edited(name, column, where, change):
    table = read_table(RECORDED, name)
    table.loc[table.eval(where), column] += change
    return table


def test_the_title_follows_a_table_in_which_noflo_gains(tmp_path):
    assert title(gallery.draw("gap", RECORDED)).startswith("Our NoFlo gains 0.000 bpd")
    pcnum.write_results(edited("slips", "gain_bpd", "evaluated_with == 'NoFlo'", 0.04), tmp_path / "slips.csv")
    assert title(Results(tmp_path).show("gap")).startswith("Recorded: Our NoFlo gains 0.040 bpd")
    assert title(gallery.draw("gap", tmp_path, title="Mine")) == title(Results(tmp_path).show("gap", "Mine"))[-4:]


@pytest.mark.parametrize(
    ("change", "words"), [(-0.5, "-0.500 to 0.000 bpd"), (math.inf, "0.000 to inf bpd"), (math.nan, "0.000 or NaN bpd")]
)
def test_one_odd_run_reaches_the_title(change, words):
    figure = plots.gap(edited("slips", "gain_bpd", "evaluated_with == 'NoFlo' and tree == 'halves'", change))
    assert words in title(figure) and figure._repr_png_()


def test_runs_that_cancel_in_a_bar_still_reach_the_title():
    runs = [edited("slips", "gain_bpd", "evaluated_with == 'NoFlo'", change) for change in (-0.04, 0.04)]
    figure = plots.gap(pd.concat(runs))
    assert "-0.040 to 0.040 bpd" in title(figure) and figure.axes[0].get_ylabel().startswith("mean")


def test_a_title_claims_nothing_of_a_slip_that_was_not_run():
    for draw, name in ((plots.gap, "slips"), (plots.mass, "mass")):
        assert "(not run)" in title(draw(read_table(RECORDED, name).query("evaluated_with != 'SumInThreeWay'")))


@pytest.mark.parametrize(("change", "words"), [(0, ": 1 with"), (-0.25, ": 0.75 with"), (math.inf, ": inf with")])
def test_the_title_gives_the_mass(change, words):
    figure = plots.mass(edited("mass", "total_mass", "evaluated_with == 'NoFlo'", change))
    assert f"{words} NoFlo" in title(figure) and figure._repr_png_()


def test_the_title_gives_the_cost_models_miss():
    table, _ = fit_cost_model(read_table(RECORDED, "cost").query("device == 'cpu'"))
    assert title(plots.cost_model(table.assign(model_ms=3 * table["step_ms"]))).endswith("off by +200%")


def test_lines_show_every_row_exactly_and_do_not_bridge_a_lost_one():
    table = read_table(RECORDED, "shift").query("shift == 'rotation' and method in ['plain', 'TDI'] and severity < 6")
    lost = (table["method"] == "TDI") & (table["severity"] == 2)
    for value in (math.nan, math.inf):
        panel = outliers.rotation(table.assign(accuracy=table["accuracy"].mask(lost, value))).axes[1]
        plain, tdi = (table["accuracy"][table["method"] == name].tolist() for name in ("plain", "TDI"))
        drawn = [(to_hex(line.get_color()), list(line.get_ydata())) for line in panel.lines]
        assert drawn == [("#999999", plain), ("#d55e00", tdi[:2]), ("#d55e00", tdi[3:])]
    twice = outliers.rotation(pd.concat([table, table.assign(accuracy=0.0)])).axes[1]
    np.testing.assert_array_equal(np.sort(twice.lines[0].get_ydata()), np.sort([0.0] * 6 + plain))


def test_the_gap_figure_shows_the_tables_numbers():
    slips = read_table(RECORDED, "slips").query("components == 64 and evaluated_in == 'float32' and init == 'uniform'")
    _, ours, suspect = plots.gap(slips).axes[0].containers
    for bars, name in ((ours, "NoFlo"), (suspect, "SumInThreeWay")):
        assert sorted(bars.datavalues) == sorted(slips["gain_bpd"][slips["evaluated_with"] == name])


def test_the_recorded_cost_model_is_within_30_percent_at_sizes_that_it_never_saw():
    table, _ = fit_cost_model(read_table(RECORDED, "cost").query("device == 'cpu'"))
    fitted, held_out = (table[table["role"] == role] for role in ("fitted", "held out"))
    assert set(fitted["components"]).isdisjoint(held_out["components"]) and held_out["miss"].abs().max() < 0.3


@pytest.mark.parametrize("file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_committed_notebook_ran_through_without_a_warning(file):
    cells = [cell for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    assert not [out for cell in cells for out in cell["outputs"] if out.get("name") == "stderr" or "ename" in out]
    text = json.dumps(
        [output.get("text") or output.get("data", {}).get("text/plain") for c in cells for output in c["outputs"]]
    )
    assert not re.findall(r"\b(?:inf|nan) ?(?:%|\w+/s|times|m?s\b)", text), "a rate or a time is not a number"
