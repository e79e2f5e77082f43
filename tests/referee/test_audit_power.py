"""The audit's page: its examples, and one audit from each row of the tables that `audit_catalogue.py` prints."""

import re
from pathlib import Path

import pytest
from audit_catalogue import CORRECT, FAULTS, KINDS, MARKS, SETTINGS, audited

import pcnum

PAGE = (Path(__file__).parents[2] / "docs" / "audit.md").read_text(encoding="utf-8")
CELLS = [(kind, dtypes) for dtypes in SETTINGS.values() for kind in KINDS]


def documented(name):
    """The marks in a row of the manual, in the order of `CELLS`."""
    row = re.search(rf"^\| {re.escape(name)} \| `(.+)` \| `(.+)` \|$", PAGE, re.MULTILINE)
    return " ".join(row.groups()).split()


def test_the_examples_print_what_the_page_says(capsys):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        if "cirkit" not in code and "spflow" not in code:  # tests/io/test_cirkit.py runs those
            exec(code, names)
    printed = capsys.readouterr().out
    assert printed.startswith(re.search(r"```text\n(.*?)Worst input", PAGE, re.DOTALL)[1])
    assert "\npassed\nfailed\n" in printed and names["choice"].scheme is not None
    assert pcnum.audit(lambda x, dtype: names["mine"](x, dtype, guard=0), names["circuit"], names["x"]).passed


@pytest.mark.parametrize(("place", "name"), list(enumerate(CORRECT)))
def test_a_correct_style_never_fails_and_passes_unless_it_is_far_off(place, name):
    cell = place % len(CELLS)
    result = audited(CORRECT[name], *CELLS[cell])
    assert MARKS[result.outcome] == documented(name)[cell] != "F"
    assert result.error < 0.01 if result.outcome == "passed" else result.error > 1 or "kept in float32" in name


@pytest.mark.parametrize(("place", "name"), list(enumerate(FAULTS)))
def test_a_fault_is_caught_where_the_manual_says(place, name):
    marks = documented(name)
    caught = [cell for cell, mark in enumerate(marks) if mark in "F?"]
    cell = caught[place % len(caught)]
    assert MARKS[audited(FAULTS[name], *CELLS[cell]).outcome] == marks[cell]
