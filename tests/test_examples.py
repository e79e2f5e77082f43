"""Every public name is documented, and the examples in the docstrings and in the manual run."""

import doctest
import importlib
import inspect
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from graphs import use_peers

import pcnum
from pcnum.cli import app

ROOT, PACKAGE = Path(__file__).parents[1], Path(pcnum.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NUMBER = r"-?(?:inf\b|\d+(?:\.\d+)?)"
MODULES = [
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
    for file in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in file.read_text()
]


def read(file):
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    if name == "pcnum.io.cirkit":
        pytest.importorskip("cirkit")
    if name == "pcnum.io.spflow":
        use_peers(monkeypatch)
    monkeypatch.chdir(tmp_path)
    names = {"pcnum": pcnum, "torch": torch, "np": np, "pd": pd}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(importlib.import_module(name), globs=names, optionflags=flags)
    assert attempted and not failed


@pytest.mark.parametrize("name", [name for name in pcnum.__all__ if callable(getattr(pcnum, name))])
def test_a_public_name_has_its_arguments_its_result_and_an_example(name):
    thing = getattr(pcnum, name)
    text = inspect.getdoc(thing)
    assert ">>> " in text
    if isinstance(thing, type) and issubclass(thing, Exception):
        return
    signature = inspect.signature(thing)
    for parameter in signature.parameters.values():
        is_hidden = parameter.kind == parameter.VAR_KEYWORD and name != "trace"  # which passes them to the user's code
        assert not is_hidden and re.search(rf"\b{parameter.name}\b", text), parameter
    assert isinstance(thing, type) or signature.return_annotation is None or "Returns:" in text


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_and_print_what_it_says(page, tmp_path, monkeypatch, capsys):
    """A comment on a `print` that begins with a number, or a block of text after the code, states its output."""
    monkeypatch.chdir(tmp_path)
    names, printed = {"__name__": __name__}, ""
    for language, block in re.findall(r"```(python|text)\n(.*?)```", read(page), re.DOTALL):
        if language == "text":
            assert " ".join(block.split()) in " ".join(printed.split())
        elif "from cirkit" not in block or find_spec("cirkit"):
            exec(block, names)
            printed = capsys.readouterr().out
            numbers = [float(number) for number in re.findall(NUMBER, printed)]
            for stated in re.findall(rf"^print.*  # ({NUMBER})", block, re.MULTILINE):
                decimals = len(stated.partition(".")[2])
                assert float(stated) in [round(number, decimals) for number in numbers], printed


def test_the_manuals_commands_and_their_options_exist():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for line in re.findall(r"\bpcnum ([a-z][^`#&\n]*)", code_in(page))]
    assert lines
    for name, *words in map(str.split, lines):
        known = {"--help", *(flag for option in commands[name].params for flag in option.opts + option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, (name, words)


def code_in(page):
    """Its shell blocks, and what stands between backticks."""
    text = read(page)
    return "\n".join([*re.findall(r"```sh\n(.*?)```", text, re.DOTALL), *re.findall(r"`pcnum [^`\n]*`", text)])


def test_every_link_in_the_manual_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "data" / "README.md", *ROOT.glob("notebooks/*.ipynb")]:
        for link in re.findall(r"\]\((?!https?:)([\w/-]*[.#][\w./#-]+)\)", read(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_code_names_only_pages_that_exist():
    files = [*PACKAGE.rglob("*.py"), *ROOT.glob("tests/*.py")]
    named = {(file.name, page) for file in files for page in re.findall(r"docs/\w+\.md", read(file))}
    assert named and not [(name, page) for name, page in named if not (ROOT / page).exists()]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
