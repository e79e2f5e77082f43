"""Imports point one way only, and the modules that moved still import by their old paths."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import pcnum
from pcnum.moved import MOVED

PACKAGE = Path(pcnum.__file__).parent
CORE = ["circuit", "arithmetic", "reference", "referee"]
LIBRARY = ["kernels", "io", "datasets", "uncertainty", "training", "api"]
ROOMS = [*CORE, *LIBRARY, "bench", "experiments", "plots", "publishing", "cli"]  # each may import those before it
UPWARDS = {
    ("circuit/circuit.py", "pcnum.api.functions"),  # forward
    ("circuit/circuit.py", "pcnum.arithmetic.schemes"),  # and its annotation
    ("circuit/circuit.py", "pcnum.io.circuits"),  # save and load
    ("referee/narrowest.py", "pcnum.plots.bits"),  # the results' own plots
    ("referee/tracing/report.py", "pcnum.plots.trace"),
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "pcnum":
            yield from (f"pcnum.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield node.module


def room_of(module):
    """`pcnum` itself, and its functions, stand for the room that offers them."""
    name = (module + ".").split(".")[1]
    assert name not in MOVED, f"{module} is an old path"
    return name if name in ROOMS else "api"


def test_every_module_has_a_room_and_every_room_has_tests():
    assert {file.name for file in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "moved.py"}
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(ROOMS)
    assert {file.parent.name for file in Path(__file__).parent.glob("*/test_*.py")} == set(ROOMS)


def test_imports_point_down():
    upwards = set()
    for number, room in enumerate(ROOMS):
        for file in (PACKAGE / room).rglob("*.py"):
            for module in imports(file):
                if module.split(".")[0] == "pcnum" and ROOMS.index(room_of(module)) > number:
                    upwards.add((file.relative_to(PACKAGE).as_posix(), module))
    assert upwards == UPWARDS


def test_the_reference_shares_no_arithmetic_with_the_walk():
    used = {module for file in (PACKAGE / "reference").glob("*.py") for module in imports(file)}
    assert {room_of(module) for module in used if module.startswith("pcnum")} == {"circuit", "reference"}


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_imports_the_new_module(old):
    assert importlib.import_module(f"pcnum.{old}") is importlib.import_module(f"pcnum.{MOVED[old]}")


def test_the_picture_shows_every_room():
    picture = (Path(__file__).parents[1] / "docs" / "rooms.svg").read_text()
    assert sorted(re.findall(r">(\w+)/<", picture)) == sorted(ROOMS)
