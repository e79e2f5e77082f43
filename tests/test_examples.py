"""The example in every docstring runs, and prints what it says."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pcnum

PACKAGE = Path(pcnum.__file__).parent
MODULES = [
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
    for file in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in file.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"pcnum": pcnum, "torch": torch, "np": np, "pd": pd}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, attempted = doctest.testmod(importlib.import_module(name), globs=names, optionflags=flags)
    assert attempted and not failed
