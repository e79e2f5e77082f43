"""From a built wheel to index.html, outside the checkout."""

import importlib
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from unittest.mock import Mock

import nbformat
import psutil
import pytest
import torch
from bs4 import BeautifulSoup
from hatchling.builders.wheel import WheelBuilder

from pcnum.experiments.claim import Claim, Report
from pcnum.publishing import gallery
from pcnum.publishing import reproduce as runner
from pcnum.publishing.claims_page import page
from pcnum.publishing.index import Chapter, write_index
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


def write_notebook(path, text, *code):
    stale = [nbformat.v4.new_output("stream", text="stale")]
    cells = [nbformat.v4.new_markdown_cell(text), *(nbformat.v4.new_code_cell(line, outputs=stale) for line in code)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def read_page(folder):
    return BeautifulSoup((folder / "index.html").read_text(encoding="utf-8"), "html.parser")


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A folder with no notebooks yet, two figures of which one has no rows, and one finding."""
    copy_out(tmp_path)
    for file in [*tmp_path.glob("notebooks/*"), tmp_path / "data/results/mass.csv"]:
        file.unlink()
    monkeypatch.setattr(gallery, "STRUCTURES", {})
    monkeypatch.setattr(gallery, "FIGURES", {name: gallery.FIGURES[name] for name in ("gap", "mass")})
    claim = Claim("It <b>is</b> `so`", "3", "01-mine", place="§2", main=True, figure="gap").found("2", "partly")
    paper = Report("The paper", "", [claim, Claim("A lesser one", "4", "01-mine")], [], [])
    monkeypatch.setattr(runner, "reports", lambda results: [paper])
    monkeypatch.setattr(runner, "_USE_EVERY_KERNEL", "")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    return tmp_path


MEET = """
import os, pathlib, time
pathlib.Path("{mine}").touch()
deadline = time.time() + 120
while not pathlib.Path("{other}").exists() and time.time() < deadline:
    time.sleep(0.05)
print(os.path.basename(os.getcwd()), "<script>", "met:", os.path.exists("{other}"), os.environ["OMP_NUM_THREADS"])
"""


def test_a_whole_run_and_then_only_one_notebook(study):
    text = "# Mine\n[a](../docs/api.md#training) [b](02-other.ipynb)"
    write_notebook(study / "notebooks/01-mine.ipynb", text, MEET.format(mine="a", other="b"))
    write_notebook(study / "notebooks/02-other.ipynb", "# Other", MEET.format(mine="b", other="a"), "1 / 0", "0")
    with pytest.raises(ValueError, match=r"^02-other failed"):
        list(reproduce(study))
    soup = read_page(study)
    mine, other = soup.find(id="01-mine"), soup.find(id="02-other").get_text()
    assert "notebooks <script> met: True 1" in mine.get_text() and "met: True 1" in other
    assert "ZeroDivisionError" in other and "stale" not in other and not soup.script
    (finding,) = soup.section.select(".finding")
    assert (finding.h3.get_text(), finding.select_one(".verdict").get_text()) == ("It <b>is</b> so", "partly")
    assert finding.find(id="gap").img["src"].startswith("data:image/png") and len(soup.select("#gap")) == 1
    assert "not run" in soup.find(id="mass").get_text() and soup.find(id="claims").table
    for link in (link["href"] for link in soup.select("a[href]") if link["href"] != "#"):
        assert soup.find(id=link[1:]) if link[0] == "#" else (study / link.partition("#")[0]).exists(), link

    (study / "figures/gap.pdf").unlink()
    (study / "figures/gap.png").write_bytes(b"mine")
    shutil.rmtree(study / "build")
    write_notebook(study / "notebooks/02-other.ipynb", "# Other", "import os; os.environ['OMP_NUM_THREADS'] + ' now'")
    write_notebook(study / "notebooks/03-new.ipynb", "# New", "1 / 0")
    assert [line.split(":")[0] for line in reproduce(study, ["02"])][:-1] == ["02-other.ipynb"]
    assert [(file.name, file.read_bytes()) for file in study.glob("figures/*")] == [("gap.png", b"mine")]
    soup = read_page(study)
    assert soup.find(id="01-mine") == mine and "'2 now'" in soup.find(id="02-other").get_text()
    assert "Not run" in soup.find(id="03-new").get_text() and "not drawn" in soup.find(id="mass").get_text()
    assert [link.get_text() for link in soup.select("#notebooks a")] == ["Mine", "Other", "03-new"]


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
    exec(runner._USE_EVERY_KERNEL, {})
    assert names and {name for name, kernel in watched.items() if kernel.called} == names


def test_equations_become_pictures_and_code_stays_code(tmp_path):
    text = r"""# Mine
Let $a < b$, and `$c$`.

$$\begin{aligned} x &\le \frac{1}{2} \\ y &= 3 \end{aligned}$$ or $\unknown{<script>}$"""
    write_notebook(tmp_path / "mine.ipynb", text, "'$d$'")
    write_index(tmp_path / "index.html", "", {}, [Chapter("mine", nbformat.read(tmp_path / "mine.ipynb", 4), "")])
    chapter = read_page(tmp_path).find(id="mine")
    pictures = [picture["alt"] for picture in chapter.select("img[src^='data:image/svg']")]
    assert len(pictures) == 3 and pictures[0] == "a < b"
    assert [code.get_text() for code in chapter.select("code")] == ["$c$", r"\unknown{<script>}"]
    assert "'$d$'" in chapter.get_text() and not chapter.script


def test_someone_elses_page_is_left_alone(tmp_path):
    copy_out(tmp_path)
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(ValueError, match="not pcnum's page"):
        list(reproduce(tmp_path))
    assert (tmp_path / "index.html").read_text() == "mine"
