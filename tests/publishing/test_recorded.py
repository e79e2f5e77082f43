"""The claims page and the figures follow from the recorded results, and are fit to print."""

import io
import json
import re
import zlib
from dataclasses import replace
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_pdf import RendererPdf

import pcnum
from pcnum.experiments.catalog import EXPERIMENTS
from pcnum.experiments.experiment import Claim, Results
from pcnum.experiments.sweep import RECORDED, read_table
from pcnum.publishing import gallery
from pcnum.publishing.claims import claims_page

ROOT = Path(__file__).parents[2]


def claims(folder):
    return [claim for experiment in EXPERIMENTS.values() for claim in experiment.claims(Results(folder))]


def test_the_committed_page_is_current_and_short():
    text = claims_page(RECORDED)
    assert (ROOT / "docs" / "claims.md").read_text(encoding="utf-8") == text, "run `make figures`"
    assert len(text.replace("|", " ").split()) < 1000


def test_figures_holds_the_experiments_files_and_no_others():
    files = {file for file in (ROOT / "figures").iterdir() if file.is_file()}
    assert files == set(gallery.files(ROOT / "figures"))


def test_without_results_nothing_is_claimed_or_drawn_but_the_structures(tmp_path):
    assert {(claim.ours, claim.verdict) for claim in claims(tmp_path)} == {("not run", "not run")}
    assert len(claims(tmp_path)) == len(claims(RECORDED))
    drawn = [name for name in EXPERIMENTS if gallery.draw(name, tmp_path)]
    assert drawn == [name for name in EXPERIMENTS if gallery.caption(name, tmp_path)]
    assert drawn == ["figure-1-circuit", "figure-2-trees"]


def assert_fit_to_print(pdf):
    assert re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1] in (b"234", b"486")  # points, of which an inch has 72
    assert b"/Type3" not in pdf
    streams = re.findall(rb"/FlateDecode[^>]*>>\nstream\n(.*?)\nendstream", pdf, re.DOTALL)
    sizes = re.findall(rb"/F\d+ ([\d.]+) Tf", b"".join(map(zlib.decompress, streams)))
    assert min(map(float, sizes)) >= 7


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_figure_is_fit_to_print_and_so_is_its_committed_file(name):
    settings = mpl.rcParams.find_all("^(axes|font|lines|pdf|savefig)")
    figure, pdf, drawn = gallery.draw(name, RECORDED), io.BytesIO(), []
    with pytest.MonkeyPatch.context() as patch:
        draw_text = RendererPdf.draw_text
        patch.setattr(
            RendererPdf,
            "draw_text",
            lambda *arguments, **options: drawn.append(arguments[4]) or draw_text(*arguments, **options),
        )
        figure.savefig(pdf, format="pdf")
    assert not pyplot.get_fignums() and mpl.rcParams.find_all("^(axes|font|lines|pdf|savefig)") == settings
    assert_fit_to_print(pdf.getvalue())
    assert_fit_to_print((ROOT / "figures" / f"{name}.pdf").read_bytes())

    assert figure.get_suptitle() == gallery.caption(name, RECORDED) and figure.get_suptitle() not in drawn
    assert drawn and not re.search("AMD|Intel|NVIDIA|thread", " ".join(drawn))
    assert len(figure.axes) > 1 or not figure.axes[0].get_title(), "a single panel's title is the figure's"
    for panel in figure.axes:
        for line in panel.lines:
            if line.get_transform() is panel.transData:
                for values, limits in zip(line.get_xydata().T, (panel.get_xlim(), panel.get_ylim()), strict=True):
                    assert not ((values < min(limits)) | (values > max(limits))).any(), "points are cut off"

    experiment = EXPERIMENTS[name]
    assert (ROOT / "notebooks" / f"{experiment.notebook}.ipynb").exists()
    if experiment.table:
        latex = gallery.latex(experiment.table(Results(RECORDED)))
        assert (ROOT / "figures" / f"{name}.tex").read_text(encoding="utf-8") == latex, "run `make figures`"


def test_users_text_stays_text_in_latex():
    table = pd.DataFrame({"a_b": [r"[x] \input{y} 5% & $z^2$ <~> #1"], "−": ["*\n\n"]})
    head, row = (line for line in gallery.latex(table).splitlines() if line.endswith(r"\\"))
    assert head == r"a\_b & $-$ \\"
    assert row == (
        r"{[}x] \textbackslash{}input\{y\} 5\% \& \$z\textasciicircum{}2\$ $<$\textasciitilde{}$>$ \#1 & {*}   \\"
    )


def test_a_heading_is_no_wider_than_its_cells_need():
    table = pd.DataFrame({"Accuracy on 5% [held] out": ["0.97"], "The data set": ["Fashion-MNIST"]})
    assert r"{@{}l@{}}Accuracy\\on 5\%\\{[}held]\\out\end{tabular} & The data set \\" in gallery.latex(table)


def test_a_long_label_stands_once_above_its_rows():
    table = pd.DataFrame({"Training": ["their recipe, 20% dropout"] * 3, "Area": ["1", "2", "3"]})
    assert "\\multicolumn{1}{l}{\\itshape their recipe, 20\\% dropout} \\\\\n1 \\\\\n2 \\\\\n" in gallery.latex(table)


def test_users_text_stays_text_on_the_claims_page(monkeypatch, tmp_path):
    odd = Claim("§1", "It is so", "3", "a|b <i>\n*c* [d](e) $f$")
    monkeypatch.setitem(EXPERIMENTS, "wild", replace(EXPERIMENTS["wild"], claims=lambda results: [odd]))
    assert r"| a\|b \<i> \*c\* \[d\](e) \$f\$ |" in claims_page(tmp_path)


def test_a_run_that_names_no_start_is_read_as_uniform(tmp_path):
    recorded = read_table(RECORDED, "density").query("init == 'uniform'").reset_index(drop=True)
    pcnum.write_results(recorded.drop(columns="init"), tmp_path / "density.csv")
    pd.testing.assert_frame_equal(read_table(tmp_path, "density"), recorded)


@pytest.mark.parametrize("file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_committed_notebook_ran_through_without_a_warning(file):
    cells = [cell for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1)), "run `make notebooks`"
    assert not [out for cell in cells for out in cell["outputs"] if out.get("name") == "stderr" or "ename" in out]
    text = json.dumps(
        [output.get("text") or output.get("data", {}).get("text/plain") for c in cells for output in c["outputs"]]
    )
    assert not re.findall(r"\b(?:inf|nan) ?(?:%|\w+/s|times|m?s\b)", text), "a rate or a time is not a number"
