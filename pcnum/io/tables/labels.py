"""The labels that a first table gives its variables."""

import re
from collections import Counter

from pcnum.circuit.limits import MAX_CATEGORIES
from pcnum.io.tables.cells import Cell, Column, Marks
from pcnum.io.tables.changes import DROP_ADVICE, Changes
from pcnum.io.tables.columns import Columns, key

GREY_LEVELS = 256
_WITH_COMMA = re.compile(r"[+-]?[\d.]+(,\d+)+(\.\d+)?")
_FEW_ROWS = 20
Present = dict[int, int | float | str]  # a column's distinct cells that are not missing, by their places


def learn_labels(
    table: list[Column], columns: Columns, categories: int | None, changes: Changes
) -> tuple[tuple[tuple[str, ...], ...] | None, int]:
    """The labels of a first table, and its number of categories.

    A table needs no labels if it holds only categories' numbers, and has no names or is given `categories`.
    """
    marks, limit = Marks(columns.missing, columns.match_case), categories or GREY_LEVELS
    present: list[Present] = []
    for column in table:
        found = enumerate(column.cells)
        present.append({n: cell for n, cell in found if cell is not None and (column.declared or cell not in marks)})
        if len(present[-1]) > MAX_CATEGORIES:
            raise ValueError(
                f"column {column.name!r} has more than {MAX_CATEGORIES:,} different values, which is the limit; "
                f"bin it, or {DROP_ADVICE}"
            )
    pairs = list(zip(table, present, strict=True))
    if (categories or not columns.names) and all(_holds_codes(column, cells, limit) for column, cells in pairs):
        largest = max((int(cell) for cells in present for cell in cells.values()), default=0)
        return None, categories or shared_categories(largest)

    labels = []
    for column, cells in pairs:
        if not cells:
            raise ValueError(f"column {column.name!r} has no values; {DROP_ADVICE}")
        if column.declared:
            labels.append(_declared_labels(column))
        else:
            _check_values(column, cells, changes)
            labels.append(_sorted_labels(cells, columns.match_case, categories))
    return tuple(labels), max(map(len, labels))


def shared_categories(largest: int) -> int:
    """How many categories unnamed columns share. Bright pixels stand for all grey levels."""
    return GREY_LEVELS if largest >= GREY_LEVELS // 2 else max(2, largest + 1)


def is_code(value: Cell, limit: int) -> bool:
    return isinstance(value, int) and 0 <= value < limit


def _holds_codes(column: Column, cells: Present, limit: int) -> bool:
    """True if the cells can be their own categories, with declared ones staying apart and in their order."""
    codes = list(cells.values())
    return all(is_code(cell, limit) for cell in codes) and (not column.declared or codes == sorted(set(codes)))


def _declared_labels(column: Column) -> tuple[str, ...]:
    labels = tuple(text for text in column.texts if text.strip())
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise ValueError(f"column {column.name!r} declares {count} categories that are written {label!r}; rename them")
    return labels


def _sorted_labels(cells: Present, match_case: bool, categories: int | None) -> tuple[str, ...]:
    """Numbers and then text, each under its first spelling. Small whole numbers get every number below them too."""
    spellings: dict[str, Cell] = {}
    for cell in cells.values():
        spellings.setdefault(key(cell, match_case), cell)
    numbers = sorted(cell for cell in spellings.values() if isinstance(cell, int | float))
    texts = sorted((cell for cell in spellings.values() if isinstance(cell, str)), key=lambda text: (key(text), text))
    if not texts and all(is_code(number, categories or GREY_LEVELS) for number in numbers):
        numbers = list(range(categories or max(2, int(numbers[-1]) + 1)))
    return (*map(str, numbers), *texts)


def _check_values(column: Column, cells: Present, changes: Changes) -> None:
    """Refuse measurements, and point out a column that may not hold what its author thinks."""
    fractions, texts = [], []
    for place, cell in cells.items():
        if isinstance(cell, float) or (isinstance(cell, str) and _WITH_COMMA.fullmatch(cell)):
            fractions.append(place)
        elif isinstance(cell, str):
            texts.append(place)
    if fractions and len(fractions) >= len(texts):
        raise ValueError(
            f"{column.where(fractions[0])}: {cells[fractions[0]]!r} is not plainly a whole number, "
            f"and a categorical leaf takes no measurements. Bin the column, or {DROP_ADVICE}"
        )
    if texts and any(isinstance(cell, int) for cell in cells.values()):
        count = column.counts[texts].sum()
        detail = f"{column.where(texts[0])}: {cells[texts[0]]!r} stands among numbers (cells of text: {count:,})"
        changes.add("among numbers", column.name, count, detail)
    broken = [place for place in texts if "\n" in str(cells[place])]
    if broken:
        detail = f"{column.where(broken[0])}: a label spans lines"
        changes.add("several lines", column.name, column.counts[broken].sum(), detail)
    if len(column.places) > _FEW_ROWS and column.counts.max() == 1:
        changes.add("identifier", column.name, len(column.places), f"column {column.name!r} differs in every row")
