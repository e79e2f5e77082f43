"""The notebooks can be changed from one cell, and what is committed of them holds on any machine."""

import ast
import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
pytestmark = pytest.mark.parametrize("file", sorted(FOLDER.glob("*.ipynb")), ids=lambda file: file.stem[:2])


def cells(file, kind):
    return [cell for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == kind]


def test_the_first_cell_holds_the_parameters_and_each_is_used(file):
    first, *others = cells(file, "code")
    assert [cell for cell in (first, *others) if "parameters" in cell["metadata"].get("tags", [])] == [first]
    code = ast.parse("\n".join("".join(cell["source"]) for cell in others))
    used = {node.id for node in ast.walk(code) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assignments = [line for line in ast.parse("".join(first["source"])).body if isinstance(line, ast.Assign)]
    assert assignments and {line.targets[0].id for line in assignments} <= used


def test_no_output_has_a_path_or_an_infinite_rate(file):
    outputs = [output for cell in cells(file, "code") for output in cell["outputs"]]
    texts = ["".join(output.get("text") or output["data"]["text/plain"]) for output in outputs]
    assert texts and not re.findall(r"(?<![\w.])/\w+/\w+|inf G(?:FLOP|B)/s", "\n".join(texts))
