"""The claims page and the figures follow from the recorded results, and from nothing else."""

import json
import shutil
from pathlib import Path

import pytest

import pcnum
from pcnum.experiments.noflo.claims import claims
from pcnum.experiments.noflo.cost import fit_cost_model
from pcnum.experiments.sweep import RECORDED, read_table
from pcnum.experiments.tdi import claims as tdi
from pcnum.publishing import gallery
from pcnum.publishing.claims_page import page
from pcnum.publishing.notebook import Results

ROOT = Path(__file__).parents[1]


def verdict(results, words):
    table = claims(results)
    return table["verdict"][table["claim"].str.contains(words, regex=False)].item()


def test_the_committed_page_is_current():
    assert (ROOT / "docs" / "claims.md").read_text(encoding="utf-8") == page(RECORDED), "run `make figures`"
    cited = {*claims(RECORDED)["notebook"], *tdi.claims(RECORDED)["notebook"]}
    assert all((ROOT / "notebooks" / f"{name}.ipynb").exists() for name in cited)


def test_without_results_only_the_derivation_has_a_verdict(tmp_path):
    table = claims(tmp_path)
    assert table.query("verdict != 'not run'")["claim"].str[:11].tolist() == ["Equation 24"]
    assert [name for name in gallery.FIGURES if gallery.draw(name, tmp_path)] == []
    assert Results(tmp_path).show("gap") == "Recorded, gap: not run"


def test_verdicts_would_turn_if_the_results_had_the_papers_gap(tmp_path):
    shutil.copytree(RECORDED, tmp_path, dirs_exist_ok=True)
    for name, column in (("density", "scheme"), ("ablation", "evaluated_with")):
        table = read_table(tmp_path, name)
        table["test_bpd"] -= 0.04 * (table[column] == "NoFlo")
        pcnum.write_results(table, tmp_path / f"{name}.csv")
    for words in ("below LogSumExp's, on MNIST", "Figure 4", "still do in float64"):
        assert (verdict(RECORDED, words), verdict(tmp_path, words)) == ("not reproduced", "reproduced")


@pytest.mark.parametrize("name", [*gallery.STRUCTURES, *gallery.FIGURES])
def test_every_figure_can_be_drawn_and_is_committed(name):
    axes = gallery.draw(name, RECORDED).axes
    assert axes
    for panel in axes if name != "curves" else []:  # that one lets the first epoch's training loss run off the top
        for line in panel.lines:
            if line.get_transform() is panel.transData:
                for values, limits in zip(line.get_xydata().T, (panel.get_xlim(), panel.get_ylim()), strict=True):
                    assert not ((values < min(limits)) | (values > max(limits))).any(), "points are cut off"
    assert all((ROOT / "figures" / f"{name}.{suffix}").exists() for suffix in ("png", "pdf"))


def test_the_main_figure_shows_the_tables_numbers():
    slips = read_table(RECORDED, "slips").query("components == 64 and evaluated_in == 'float32'")
    _, ours, suspect = gallery.draw("gap", RECORDED).axes[0].containers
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
