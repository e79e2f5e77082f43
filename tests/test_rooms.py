"""Imports point one way only, and `import pcnum` leaves the heavy libraries for later."""

import ast
import subprocess
import sys
from pathlib import Path

import pcnum

PACKAGE = Path(pcnum.__file__).parent
ROOMS = (  # each may import those before it
    "circuit arithmetic reference referee kernels uncertainty training io datasets api plots bench experiments "
    "publishing cli"
).split()
UPWARDS = {
    ("circuit/circuit.py", "pcnum.api.functions"),  # forward
    ("circuit/circuit.py", "pcnum.arithmetic.schemes"),  # and its annotation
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
    return name if name in ROOMS else "publishing" if name in ("gallery", "notebook") else "api"


def test_every_module_has_a_room_and_every_room_has_tests():
    assert {file.name for file in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "testing.py"}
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


def test_importing_pcnum_loads_no_heavy_library():
    command = [sys.executable, "-c", "import sys, pcnum; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "pcnum.kernels" in loaded
    assert not loaded & {"numba", "triton", "matplotlib", "seaborn", "flint", "pooch", "requests", "nbclient", "typer"}
