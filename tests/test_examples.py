"""Every public name is documented, and the examples in the docstrings and in the manual run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from graphs import use_peers

import pcnum

PACKAGE = Path(pcnum.__file__).parent
MODULES = [
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
    for file in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in file.read_text()
]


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


@pytest.mark.parametrize("page", ["api", "bounds", "contributing", "default", "formats", "graphs", "probe", "schemes"])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert blocks
    exec("\n".join(blocks), {"__name__": __name__})


def test_every_link_in_the_manual_leads_somewhere():
    root, broken = Path(__file__).parents[1], []
    for page in [
        root / "README.md",
        root / "data" / "README.md",
        *root.glob("docs/*.md"),
        *root.glob("notebooks/*.ipynb"),
    ]:
        for link in re.findall(r"\]\((?!https?:)([\w/-]*[.#][\w./#-]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
