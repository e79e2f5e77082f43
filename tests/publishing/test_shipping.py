"""From a built wheel to the site, outside the checkout."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote

import nbformat
import psutil
import pytest
import torch
from bs4 import BeautifulSoup
from hatchling.builders.wheel import WheelBuilder

import pcnum
from pcnum.experiments import catalog, tdi
from pcnum.experiments.recorded import copy_out
from pcnum.publishing import gallery, site
from pcnum.publishing import reproduce as runner
from pcnum.publishing.claims import claims_page
from pcnum.publishing.reproduce import reproduce

ROOT = Path(__file__).parents[2]


def test_a_wheel_carries_the_notebooks_the_results_and_the_sample(tmp_path):
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"pcnum/py.typed", "pcnum/shipped/docs/site/conf.py"} <= set(wheel.namelist())
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"pcnum"}
    script = (
        "import pcnum; from pcnum.cli import app; assert 'site' in pcnum.__file__.split('/'); "
        "assert len(pcnum.load_dataset('fashion-mnist-sample').test.x) == 1000; "
        "[app(line.split(), standalone_mode=False) for line in ('notebooks out', 'claims --out claims.md')]; "
        "import sys; assert not {'sphinx', 'myst_nb', 'nbclient', 'nbformat', 'lmdb'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "claims.md").read_text(encoding="utf-8") == claims_page(ROOT / "data" / "results")
    assert copy_out(tmp_path / "out") == ([], [])


def test_copying_replaces_nothing(tmp_path):
    first, *others = copy_out(tmp_path)[0]
    first.write_text("mine")
    others[0].unlink()
    assert copy_out(tmp_path) == (others[:1], [first]) and first.read_text() == "mine"


def write_notebook(path, text, *code):
    stale = [nbformat.v4.new_output("stream", text="stale")]
    cells = [nbformat.v4.new_markdown_cell(text), *(nbformat.v4.new_code_cell(line, outputs=stale) for line in code)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def read_page(folder, name="index"):
    return BeautifulSoup((folder / site.SITE / f"{name}.html").read_text(encoding="utf-8"), "html.parser").article


def broken_links(folder):
    """Follow every link from index.html on. What a page loads must be a file too, and so not from a network."""
    parse = cache(lambda file: BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser"))
    names = cache(lambda file: {"", *(tag["id"] for tag in parse(file).select("[id]"))})
    pages, broken = [folder / "index.html"], []
    for file in pages:
        for tag in parse(file).select("[href], [src]"):
            link = tag.get("href", tag.get("src"))
            if link.startswith("data:") or (tag.name == "a" and link.startswith("https://")):
                continue
            path, _, place = link.partition("#")
            target = (file.parent / unquote(path.partition("?")[0])).resolve() if path else file
            if not target.is_file() or (target.suffix == ".html" and unquote(place) not in names(target)):
                broken.append(f"{file.name}: {link}")
            elif target.suffix == ".html" and target not in pages:
                pages.append(target)
    assert set(pages[1:]) == set((folder / site.SITE).glob("**/*.html"))
    return broken


def test_the_whole_site_has_no_warning_no_broken_link_and_every_public_name(tmp_path):
    shutil.copytree(ROOT / "figures", tmp_path / "figures")
    notebooks = {file.stem: nbformat.read(file, 4) for file in ROOT.glob("notebooks/*.ipynb")}
    assert site.build(tmp_path, notebooks) == [] and broken_links(tmp_path) == []
    front, reference = read_page(tmp_path), read_page(tmp_path, "api")
    manual = {f"docs/{file.stem}.html" for file in ROOT.glob("docs/*.md")}
    assert manual <= {link["href"] for link in front.h2.find_all_previous("a", href=True)}
    assert len(front.select("figure:has(img):has(figcaption)")) == len(front.select("h2")) >= 5
    figures = read_page(tmp_path, "figures")
    linked = {Path(link["href"]).name for link in figures.select("a.download")}
    assert linked == {file.name for file in gallery.files("figures")}
    modules = [pcnum, pcnum.plots, pcnum.notebook, pcnum.gallery, pcnum.experiments, tdi, pcnum.bench]
    public = {name for module in modules for name in module.__all__} - {"notebook", "gallery"}
    described = {term["id"].split(".")[-1] for term in reference.select("dt[id]") if term.parent.dd.text.strip()}
    assert public | {"assert_faithful"} <= described


CAPTION = "<b>*mine*</b> costs $1 or $2, [a](b) {eq}`c`"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A folder with no notebooks yet, and a small site: one page of manual, one finding and one figure without rows."""
    shipped, folder = tmp_path / "shipped", tmp_path / "my study"
    shutil.copytree(ROOT / "docs/site", shipped / "docs/site")
    (shipped / "docs/site/api.rst").write_text("API\n===")
    (shipped / "docs/circuits.md").write_text("# Circuits\n## A query")
    (folder / "notebooks").mkdir(parents=True)
    (folder / "data/results").mkdir(parents=True)
    shutil.copy(ROOT / "data/results/wild.csv", folder / "data/results")
    wild = replace(catalog.named("wild"), finding="A topic", caption=lambda results: CAPTION, notebook="01-mine")
    few = {"wild": wild, "fronts": catalog.named("fronts")}
    monkeypatch.setattr(catalog, "EXPERIMENTS", few)
    monkeypatch.setattr(gallery, "EXPERIMENTS", few)
    monkeypatch.setattr(site, "SHIPPED", shipped)
    monkeypatch.setattr(site, "claims_page", lambda results: "# Claims")
    monkeypatch.setattr(runner, "_USE_EVERY_KERNEL", [""])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    return folder


MEET = """
import os, pathlib, time
pathlib.Path("{mine}").touch()
deadline = time.time() + 120
while not pathlib.Path("{other}").exists() and time.time() < deadline:
    time.sleep(0.05)
print(os.path.basename(os.getcwd()), "<script>", "met:", os.path.exists("{other}"), os.environ["OMP_NUM_THREADS"])
"""


def test_a_whole_run_and_then_only_one_notebook(study):
    text = "# Mine\n[a](../docs/circuits.md#a-query) [b](02-other%20[1].ipynb) $a < b$"
    other, timed = "notebooks/02-other [1]", "notebooks/03-cost-model"
    write_notebook(study / "notebooks/01-mine.ipynb", text, MEET.format(mine="a", other="b"))
    write_notebook(study / f"{other}.ipynb", "No title", MEET.format(mine="b", other="a"), f"int({CAPTION!r})", "0")
    write_notebook(study / f"{timed}.ipynb", "# Timed", "import os; os.environ['OMP_NUM_THREADS'] + ' threads'")
    with pytest.raises(ValueError, match=r"^02-other \[1\] failed"):
        list(reproduce(study))
    front, mine, failed = read_page(study), read_page(study, "notebooks/01-mine"), read_page(study, other)
    assert "notebooks <script> met: True 1" in mine.text and "met: True 1" in failed.text and not mine.script
    assert mine.select_one(".math").text == r"\(a < b\)" and "'2 threads'" in read_page(study, timed).text
    assert CAPTION in failed.select_one(".error").text and "Traceback" in failed.text and "stale" not in failed.text
    assert "02-other [1] failed" in front.select_one(".error").text
    assert front.h2.text.startswith("A topic") and front.figure.img and CAPTION in front.figcaption.text
    assert "Not run" in read_page(study, "figures").find(id="fronts").text and broken_links(study) == []

    for file in study.glob("figures/*"):
        file.unlink()
    (study / site.SITE / "mine.txt").write_text("mine")
    write_notebook(study / f"{timed}.ipynb", "# Timed", "'again'.upper()")
    write_notebook(study / "notebooks/04-new.ipynb", "# New", "1 / 0")
    assert [line.split(":")[0] for line in reproduce(study, ["03"]) if ": ran in" in line] == ["03-cost-model.ipynb"]
    assert not list(study.glob("figures/*")) and "not drawn yet" in read_page(study).text
    assert read_page(study, "notebooks/01-mine") == mine and read_page(study, other) == failed
    assert "AGAIN" in read_page(study, timed).text and "Not run" in read_page(study, "notebooks/04-new").text
    assert (study / site.SITE / "mine.txt").read_text() == "mine"


def test_an_abandoned_run_leaves_no_kernel_behind(study):
    (study / "notebooks/01-broken.ipynb").write_text("no notebook")
    sleep = "import os, time; print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(600); open('end', 'w')"
    write_notebook(study / "notebooks/02-slow.ipynb", "# Slow", sleep)
    lines, pid, deadline = reproduce(study, ["01", "02"]), study / "notebooks/pid", time.time() + 120
    assert "it is not a notebook" in next(lines)
    while not (pid.exists() and pid.read_text()) and time.time() < deadline:
        time.sleep(0.05)
    lines.close()
    assert not psutil.pid_exists(int(pid.read_text()))
    assert not any((study / name).exists() for name in ("notebooks/end", "build/notebooks/02-slow.ipynb", "index.html"))


def test_the_kernels_are_all_compiled_before_the_notebooks_start(monkeypatch):
    files, watched = list(ROOT.glob("pcnum/kernels/cpu/[!_]*.py")), {}
    names = {name for file in files for name in re.findall(r"@entry_point\s+def (\w+)", file.read_text())}
    for module in [importlib.import_module(f"pcnum.kernels.cpu.{file.stem}") for file in files]:
        for name in [name for name in names if hasattr(vars(module).get(name), "py_func")]:
            monkeypatch.setattr(module, name, watched.setdefault(name, Mock(wraps=getattr(module, name))))
    for script in runner._USE_EVERY_KERNEL:
        exec(script, {})
    assert names and {name for name, kernel in watched.items() if kernel.called} == names


@pytest.mark.parametrize("name", ["index.html", "build/site/index.html", "build/site/notes.txt"])
def test_someone_elses_page_is_left_alone(study, name):
    write_notebook(study / "notebooks/01-mine.ipynb", "# Mine")
    (study / name).parent.mkdir(parents=True, exist_ok=True)
    (study / name).write_text("mine")
    with pytest.raises(ValueError, match="is not pcnum's"):
        next(reproduce(study))
    assert (study / name).read_text() == "mine"
