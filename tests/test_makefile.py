"""The Makefile's targets, with stand-ins for pip, Python, Jupyter and pcnum that only log their calls."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import requests
from packaging.requirements import Requirement
from requests.adapters import HTTPAdapter, Retry

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

STAND_IN = """#!/bin/sh
call="$(basename "$0") $*"
echo "$call" >> calls
case "$call" in *"${FAILING:-nothing fails}"*) exit 1 ;; esac
"""
ROOT = Path(__file__).parents[1]
INDEX = "file:///wheels/older-cards"


@pytest.fixture
def make(tmp_path):
    """Runs make in an empty project. Returns whether it succeeded, and the calls that it made."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    for name in ("pip", "python", "pcnum", "jupyter"):
        (programs / name).write_text(STAND_IN)
        (programs / name).chmod(0o755)

    def run(*arguments, failing=""):
        (tmp_path / "calls").write_text("")
        environment = {"PATH": os.environ["PATH"], "FAILING": failing}  # and none of a calling make's variables
        command = ["make", f"PYTHON={programs / 'python'}", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=60)
        return result.returncode == 0, (tmp_path / "calls").read_text().splitlines()

    return run


def torch_installs(calls):
    prefix = "pip install --quiet "
    return [call.removeprefix(prefix) for call in calls if call.startswith(prefix) and "torch" in call]


@pytest.mark.parametrize(("failing", "succeeds"), [("", True), ("cirkit", True), ("pytest", False), ("bench", False)])
def test_make_gpu_always_reaches_its_benchmark(make, failing, succeeds):
    succeeded, calls = make("gpu", failing=failing)
    assert succeeded == succeeds
    assert "cirkit" in calls[-3]
    assert calls[-2:] == ["python -m pytest -m cuda", "pcnum bench --device cuda --out build/bench-cuda.csv"]


def test_make_gpu_stops_early_without_a_gpu(make):
    succeeded, calls = make("gpu", failing="cuda.is_available")
    assert not succeeded and "cuda.is_available" in calls[-1]


def test_torch_is_installed_again_when_its_version_or_its_index_changes(make):
    steps = [
        ([], ["torch==2.13.0"]),
        ([], []),
        ([f"TORCH_INDEX={INDEX}"], [f"--force-reinstall --index-url {INDEX} torch==2.13.0"]),
        ([f"TORCH_INDEX={INDEX}"], []),
        ([], []),  # the choice is remembered
        (["TORCH=torch>=2.11,<2.12"], [f"--force-reinstall --index-url {INDEX} torch>=2.11,<2.12"]),
        (["TORCH=torch==2.13.0", "TORCH_INDEX="], ["--force-reinstall torch==2.13.0"]),
        ([], []),
    ]
    for variables, expected in steps:
        succeeded, calls = make("gpu", *variables)
        assert succeeded and torch_installs(calls) == expected


def test_an_install_that_failed_is_tried_again(make):
    make("install")
    assert not make("install", "TORCH=torch==2.11.0", failing="editable")[0]
    succeeded, calls = make("install")
    assert succeeded and torch_installs(calls) == ["torch==2.11.0"] and "editable" in calls[-1]


def test_an_environment_from_an_older_makefile_keeps_its_torch(make, tmp_path):
    (tmp_path / ".venv" / "installed").touch()
    assert make("install") == (True, [])


def test_the_lab_starts_as_root_and_opens_what_the_notebooks_link_to(make, tmp_path):
    _, _, *options = make("lab", "LAB_OPTIONS=--no-browser --ip=127.0.0.1 --port=0")[1][-1].split()
    assert "--allow-root" in options
    texts = [file.read_text(encoding="utf-8") for file in ROOT.glob("notebooks/*.ipynb")]
    links = {link for text in texts for link in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", text)}
    assert any(link.startswith("../docs/") for link in links)
    own = dict.fromkeys(["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"], str(tmp_path))
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | own, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"(http://127.0.0.1:[1-9]\d*)/lab\?token=(\w+)", line) for line in server.stderr)
            address, token = next(filter(None, found)).groups()
            server.stderr.close()  # or a full pipe would block it
            with requests.Session() as browser:
                browser.trust_env, browser.params = False, {"token": token, "content": 0}  # and so through no proxy
                retry = Retry(connect=8, backoff_factor=0.1)  # it prints its address before it listens
                browser.mount("http://", HTTPAdapter(max_retries=retry))
                assert [link for link in links if not browser.get(f"{address}/api/contents/notebooks/{link}").ok] == []
        finally:
            server.kill()


@pytest.mark.parametrize(("python", "installed"), [("3.11", True), ("3.13", True), ("3.14", False)])
def test_cirkit_is_skipped_where_its_scipy_has_no_build(python, installed):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (cirkit,) = map(Requirement, project["optional-dependencies"]["cirkit"])
    assert cirkit.marker.evaluate({"python_version": python}) == installed
