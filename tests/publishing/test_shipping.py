"""From a built wheel to index.html, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from hatchling.builders.wheel import WheelBuilder

from pcnum.publishing import gallery
from pcnum.publishing.claims_page import page
from pcnum.publishing.reproduce import reproduce
from pcnum.publishing.shipping import copy_out

ROOT = Path(__file__).parents[2]


def test_a_wheel_carries_the_notebooks_the_results_and_the_sample(tmp_path):
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"pcnum/py.typed", "pcnum/publishing/index.html.j2"} <= set(wheel.namelist())
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"pcnum"}
    script = (
        "import pcnum; from pcnum.cli import app; assert 'site' in pcnum.__file__.split('/'); "
        "assert len(pcnum.load_dataset('fashion-mnist-sample').test.x) == 1000; "
        "[app(line.split(), standalone_mode=False) for line in ('notebooks out', 'claims --out claims.md')]"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "claims.md").read_text(encoding="utf-8") == page(ROOT / "data" / "results")
    assert copy_out(tmp_path / "out") == ([], [])


def test_copying_replaces_nothing(tmp_path):
    first, *others = copy_out(tmp_path)[0]
    first.write_text("mine")
    others[0].unlink()
    assert copy_out(tmp_path) == (others[:1], [first]) and first.read_text() == "mine"


def test_the_page_shows_what_ran_and_what_did_not(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "STRUCTURES", {})
    monkeypatch.setattr(gallery, "FIGURES", {name: gallery.FIGURES[name] for name in ("gap", "mass")})
    copy_out(tmp_path)
    (tmp_path / "data/results/mass.csv").unlink()
    code = ["import os; print(os.path.basename(os.getcwd()), '<script>')", "1 / 0", "print('unreached')"]
    cells = [nbformat.v4.new_markdown_cell("# Mine\n[a](../docs/api.md#training) [b](05-density-tables.ipynb)")]
    cells += [
        nbformat.v4.new_code_cell(text, outputs=[nbformat.v4.new_output("stream", text="stale")]) for text in code
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "notebooks/99-mine.ipynb")
    with pytest.raises(ValueError, match="99-mine failed"):
        list(reproduce(tmp_path, ["99"]))
    soup = BeautifulSoup((tmp_path / "index.html").read_text(encoding="utf-8"), "html.parser")
    mine = soup.find(id="99-mine").get_text()
    assert "notebooks <script>" in mine and "ZeroDivisionError" in mine and "stale" not in mine and not soup.script
    assert "Not run" in soup.find(id="05-density-tables").get_text() and "not run" in soup.find(id="mass").get_text()
    assert soup.find(id="gap").img["src"].startswith("data:image/png") and soup.find(id="claims").table
    for link in (link["href"] for link in soup.select("a[href]") if link["href"] != "#"):
        assert soup.find(id=link[1:]) if link[0] == "#" else (tmp_path / link.partition("#")[0]).exists(), link


def test_someone_elses_page_is_left_alone(tmp_path):
    copy_out(tmp_path)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(ValueError, match="not pcnum's page"):
        list(reproduce(tmp_path))
    assert (tmp_path / "index.html").read_text() == "mine"
