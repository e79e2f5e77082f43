"""The code of each distinct cell of a column, and a count of the cells that are merged or read as missing."""

import math
from collections.abc import Sequence

import numpy as np

from pcnum.io.tables.cells import Cell, Column, Marks, parse
from pcnum.io.tables.changes import Changes
from pcnum.io.tables.columns import TRUTHS, Columns, key
from pcnum.io.tables.labels import is_code

GAP, UNSEEN = math.inf, -math.inf  # in place of a code; no cell is read as an infinite number


def look_up(column: Column, labels: Sequence[str], size: int, columns: Columns, new_marks: bool) -> np.ndarray:
    """The code of each distinct text. A label's exact spelling wins over other spellings, and over a mark."""
    match_case = columns.match_case
    marks = Marks(columns.missing, match_case=False)
    named_marks = Marks(columns.missing if new_marks else (), match_case)
    exact = {label: code for code, label in enumerate(labels)}
    similar: dict[str, float] = {}
    for code, label in enumerate(labels):
        spelling = key(parse(label), match_case)
        similar[spelling] = UNSEEN if spelling in similar else code  # it could be either of two labels
    codes, cells = np.empty(len(column.texts)), column.cells if size else column.with_decimal_commas()
    for place, (text, cell) in enumerate(zip(column.texts, cells, strict=True)):
        found = exact.get(text, exact.get(text.strip()))
        is_label = found is not None and isinstance(cell, str) and cell not in named_marks
        if cell is None or (cell in marks and not is_label and not column.declared):
            codes[place] = GAP
        elif found is not None:
            codes[place] = found
        elif labels:
            codes[place] = similar.get(key(cell, match_case), _as_truth(cell, similar))
        else:
            number = TRUTHS.get(key(cell), cell)
            fits = is_code(number, size) if size else not isinstance(number, str)
            codes[place] = number if fits else UNSEEN
    return codes


def count_changes(
    column: Column,
    codes: np.ndarray,
    labels: Sequence[str],
    size: int,
    changes: Changes,
    *,
    first_table: bool,
    count_gaps: bool,
) -> None:
    """Count the cells that are missing, are unknown, or share a category with another spelling."""
    spellings = column.texts
    if all(text != text.strip() for text in spellings if text):  # spaces around every cell are the table's layout
        spellings = [text if text in labels else text.strip() for text in spellings]
    # The usual spelling of a code is its label. In a first table that lacks it, it is the first spelling there.
    usual = {float(code): label for code, label in enumerate(labels) if not first_table or label in spellings}
    if not labels:
        usual = {code: text for code, text in zip(codes, spellings, strict=True) if text == f"{code:.0f}"}
    found: dict[str, dict[int, str]] = {"missing": {}, "unseen": {}, "merged": {}}
    for place in np.flatnonzero(column.counts).tolist():
        code, cell = codes[place], column.cells[place]
        if code == GAP:
            if cell is not None or count_gaps:
                found["missing"][place] = "empty" if cell is None else repr(cell)
        elif code == UNSEEN:
            found["unseen"][place] = repr(cell)
        elif size and usual.setdefault(code, spellings[place]) != spellings[place]:
            label = labels[int(code)] if labels else str(int(code))
            found["merged"][place] = f"{column.texts[place]!r} is read as {label!r}"
    for kind, examples in found.items():
        number = column.counts[list(examples)].sum()
        changes.add_cells(kind, column.name, number, len(column.places), list(examples.values()))


def _as_truth(cell: Cell, codes: dict[str, float]) -> float:
    """The category of 1 for True, of True for 1, and likewise for False and 0."""
    for word, number in TRUTHS.items():
        if key(cell) == word:
            return codes.get(str(number), UNSEEN)
        if cell == number:
            return codes.get(word, codes.get(word.title(), UNSEEN))
    return UNSEEN
