"""One audit from each row of the tables that `audit_catalogue.py` prints."""

import re
from pathlib import Path

import pytest
from audit_catalogue import CORRECT, FAULTS, KINDS, MARKS, SETTINGS, audited

RECORD = Path(__file__).with_name("audit_catalogue.md").read_text(encoding="utf-8")
CELLS = [(kind, dtypes) for dtypes in SETTINGS.values() for kind in KINDS]


def recorded(name):
    """The marks in a row of the record, in the order of `CELLS`."""
    row = re.search(rf"^\| {re.escape(name)} \| `(.+)` \| `(.+)` \|$", RECORD, re.MULTILINE)
    return " ".join(row.groups()).split()


@pytest.mark.parametrize(("place", "name"), list(enumerate(CORRECT)))
def test_a_correct_style_never_fails_and_passes_unless_it_is_far_off(place, name):
    cell = place % len(CELLS)
    result = audited(CORRECT[name], *CELLS[cell])
    assert MARKS[result.outcome] == recorded(name)[cell] != "F"
    assert result.error < 0.01 if result.outcome == "passed" else result.error > 1 or "kept in float32" in name


@pytest.mark.parametrize(("place", "name"), list(enumerate(FAULTS)))
def test_a_fault_is_caught_where_the_record_says(place, name):
    marks = recorded(name)
    caught = [cell for cell, mark in enumerate(marks) if mark in "F?"]
    cell = caught[place % len(caught)]
    assert MARKS[audited(FAULTS[name], *CELLS[cell]).outcome] == marks[cell]
