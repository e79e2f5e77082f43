"""The labels that a first table gives its variables."""

from collections import Counter
from collections.abc import Sequence

from pcnum.circuit.limits import MAX_CATEGORIES
from pcnum.io.tables.cells import WITH_COMMA, Cell, Column, Marks
from pcnum.io.tables.changes import DROP_ADVICE, Changes, quoted
from pcnum.io.tables.columns import Columns, key

GREY_LEVELS = 256
_FEW_ROWS = 20
Present = dict[int, int | float | str]  # a column's distinct cells that are not missing, by their places


def learn_labels(
    table: list[Column], columns: Columns, categories: int | None, real: Sequence[str], changes: Changes
) -> tuple[tuple[tuple[str, ...], ...] | None, list[int]]:
    """The labels of a first table, and each column's number of categories. A real column has no labels, and the size 0.

    A table needs no labels if it holds only categories' numbers, and has no names or is given `categories`.
    """
    marks, limit = Marks(columns.missing, columns.match_case), categories or GREY_LEVELS
    asked, names = set(map(key, real)), [column.name for column in table]
    if unknown := asked - set(map(key, names)):
        raise ValueError(f"it has no column {min(unknown)!r} to read as real numbers; it has {quoted(names)}")
    present: list[Present] = []
    for column in table:
        found = enumerate(column.cells)
        present.append({n: cell for n, cell in found if cell is not None and (column.declared or cell not in marks)})
    pairs = list(zip(table, present, strict=True))
    if not real and (categories or not columns.names) and all(_holds_codes(*pair, limit) for pair in pairs):
        largest = max((int(cell) for cells in present for cell in cells.values()), default=0)
        return None, [categories or shared_categories(largest)] * len(table)

    labels: list[tuple[str, ...]] = []
    for column, cells in pairs:
        if not cells:
            raise ValueError(f"column {column.name!r} has no values; {DROP_ADVICE}")
        if key(column.name) in asked or (not column.declared and _holds_measurements(cells)):
            if all(isinstance(cell, int) for cell in cells.values()) and key(column.name) not in asked:
                _check_identifier(column, changes)
            labels.append(())
        elif len(cells) > MAX_CATEGORIES:
            raise ValueError(
                f"column {column.name!r} has more than {MAX_CATEGORIES:,} different values, which is the limit; "
                f"bin it, or {DROP_ADVICE}"
            )
        elif column.declared:
            labels.append(_declared_labels(column))
        else:
            _check_values(column, cells, changes)
            labels.append(_sorted_labels(cells, columns.match_case, categories))
    return tuple(labels), [max(map(len, labels)) if column else 0 for column in labels]


def _holds_measurements(cells: Present) -> bool:
    """True for fractions, or for more numbers than a variable has categories, unless most of the cells are text."""
    fractions = sum(isinstance(cell, float) or bool(WITH_COMMA.fullmatch(str(cell))) for cell in cells.values())
    whole = sum(isinstance(cell, int) for cell in cells.values())
    texts = len(cells) - fractions - whole
    return fractions >= max(1, texts) or (len(cells) > MAX_CATEGORIES and whole > texts)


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
    """Point out a column that may not hold what its author thinks."""
    texts = [place for place, cell in cells.items() if isinstance(cell, str) and not WITH_COMMA.fullmatch(cell)]
    if texts and any(isinstance(cell, int) for cell in cells.values()):
        count = column.counts[texts].sum()
        detail = f"{column.where(texts[0])}: {cells[texts[0]]!r} stands among numbers (cells of text: {count:,})"
        changes.add("among numbers", column.name, count, detail)
    broken = [place for place in texts if "\n" in str(cells[place])]
    if broken:
        detail = f"{column.where(broken[0])}: a label spans lines"
        changes.add("several lines", column.name, column.counts[broken].sum(), detail)
    _check_identifier(column, changes)


def _check_identifier(column: Column, changes: Changes) -> None:
    if len(column.places) > _FEW_ROWS and column.counts.max() == 1:
        changes.add("identifier", column.name, len(column.places), f"column {column.name!r} differs in every row")
