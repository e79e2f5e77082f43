"""Which columns are the variables, and which labels a first table gives them."""

import re
from collections import Counter
from collections.abc import Sequence

from pcnum.io.tables.cells import Cell, Cells, Column, Marks, check_label_count, parse
from pcnum.io.tables.changes import Changes
from pcnum.io.tables.columns import Columns, key, listing

GREY_LEVELS = 256
_WITH_COMMA = re.compile(r"[+-]?[\d.]+(,\d+)+(\.\d+)?")
_FEW_ROWS = 20
_DROP = "leave it out (drop=, or --drop)"


def variable_places(cells: Cells, columns: Columns, variables: int | None, changes: Changes) -> list[int]:
    """The place in the table of each variable. `variables` is a circuit's number of them, or None for a first table.

    Columns are matched by name if both sides have names, and otherwise by position.
    """
    names = cells.names or [str(place) for place in range(len(cells.columns))]
    keys = [key(name, columns.match_case) for name in names]
    dropped = {key(name) for name in columns.dropped}
    kept = [place for place, name in enumerate(names) if key(name) not in dropped]
    unknown = dropped - set(map(key, names))
    if unknown and variables is None:
        raise ValueError(f"it has no column {min(unknown)!r} to drop; it has {quoted(names)}")
    for name, count in Counter(key(name) for name in names if key(name) in dropped).items():
        if count > 1:
            changes.add("left out", name, count * len(cells.rows), f"all {count} columns whose name reads as {name!r}")
    for name, count in Counter(keys[place] for place in kept).items():
        if not name:
            raise ValueError(
                f"column {keys.index(name)}, counting from 0, has values but no name; name it or remove it"
            )
        if count > 1:
            raise ValueError(f"{count} columns are named {names[keys.index(name)]!r}")

    wanted = columns.names
    if not wanted and variables and len(names) == variables and set(names) == set(map(str, range(variables))):
        wanted = tuple(map(str, range(variables)))  # a data frame's own numbers, in any order
    if cells.names and wanted:
        places = {keys[place]: place for place in kept}
        lacking = [name for name in wanted if key(name, columns.match_case) not in places]
        if lacking:
            raise ValueError(f"it lacks the circuit's columns {quoted(lacking)}; it has {quoted(names)}")
        kept = [places.pop(key(name, columns.match_case)) for name in wanted]
        if places:
            raise ValueError(f"the circuit has no column {quoted([names[n] for n in places.values()])}; {_DROP}")
    elif len(names) == variables:
        kept = list(range(len(names)))
    if variables is not None and len(kept) != variables:
        raise ValueError(f"it has {len(kept):,} columns, but the circuit has {variables:,} variables")
    if not kept:
        raise ValueError("it has no columns")
    if not len(cells.rows):
        raise ValueError("it has no rows of data")
    return kept


def learn_labels(
    cells: Cells, columns: Columns, categories: int | None, changes: Changes
) -> tuple[tuple[tuple[str, ...], ...] | None, int]:
    """The labels of a first table, and its number of categories.

    A table needs no labels if it holds only categories' numbers, and has no names or is given `categories`.
    """
    assert cells.names
    marks, limit = Marks(columns), categories or GREY_LEVELS
    parsed = []
    for name, column in zip(cells.names, cells.columns, strict=True):
        check_label_count(name, len(column.values))
        values = map(parse, column.values)
        parsed.append([None if value in marks and not column.declared else value for value in values])
    if (categories or not columns.names) and all(map(_holds_codes, cells.columns, parsed, [limit] * len(parsed))):
        largest = max((int(value) for values in parsed for value in values if value is not None), default=0)
        return None, categories or shared_categories(largest)

    labels = []
    for name, column, found in zip(cells.names, cells.columns, parsed, strict=True):
        if all(value is None for value in found):
            raise ValueError(f"column {name!r} has no values; {_DROP}")
        if column.declared:
            labels.append(_declared_labels(name, column))
        else:
            _check_values(name, cells, column, found, changes)
            labels.append(_sorted_labels(found, columns.match_case, categories))
    return tuple(labels), max(map(len, labels))


def shared_categories(largest: int) -> int:
    """How many categories unnamed columns share. Bright pixels stand for all grey levels."""
    return GREY_LEVELS if largest >= GREY_LEVELS // 2 else max(2, largest + 1)


def is_code(value: Cell, limit: int) -> bool:
    return isinstance(value, int) and 0 <= value < limit


def quoted(texts: Sequence[str]) -> str:
    return listing([repr(text) for text in texts], 8)


def _holds_codes(column: Column, values: list[Cell], limit: int) -> bool:
    """True if the values can be their own categories, with declared ones staying apart and in their order."""
    if not all(value is None or is_code(value, limit) for value in values):
        return False
    codes = [int(value) for value in values if value is not None]
    return not column.declared or codes == sorted(set(codes))


def _declared_labels(name: str, column: Column) -> tuple[str, ...]:
    labels = [value if isinstance(value, str) else str(parse(value)) for value in column.values if str(value).strip()]
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise ValueError(f"column {name!r} declares {count} categories that are written {label!r}; rename them")
    return tuple(labels)


def _sorted_labels(values: list[Cell], match_case: bool, categories: int | None) -> tuple[str, ...]:
    """Numbers and then text, each under its first spelling. Small whole numbers get every number below them too."""
    spellings: dict[str, Cell] = {}
    for value in values:
        if value is not None:
            spellings.setdefault(key(value, match_case), value)
    numbers = sorted(value for value in spellings.values() if isinstance(value, int | float))
    texts = sorted((value for value in spellings.values() if isinstance(value, str)), key=lambda t: (key(t), t))
    if not texts and all(is_code(number, categories or GREY_LEVELS) for number in numbers):
        numbers = list(range(categories or max(2, int(numbers[-1]) + 1)))
    return (*map(str, numbers), *texts)


def _check_values(name: str, cells: Cells, column: Column, values: list[Cell], changes: Changes) -> None:
    """Refuse measurements, and point out a column that may not hold what its author thinks."""

    def where(place: int) -> str:
        return f"{cells.where(column.first_row(place))}, column {name!r}"

    fractions, texts = [], []
    for place, value in enumerate(values):
        if isinstance(value, float) or (isinstance(value, str) and _WITH_COMMA.fullmatch(value)):
            fractions.append(place)
        elif isinstance(value, str):
            texts.append(place)
    if fractions and len(fractions) >= len(texts):
        raise ValueError(
            f"{where(fractions[0])}: {values[fractions[0]]!r} is not plainly a whole number, "
            f"and a circuit's variables are categories. Bin the column, or {_DROP}"
        )
    if texts and any(isinstance(value, int) for value in values):
        count = column.counts()[texts].sum()
        detail = f"{where(texts[0])}: {values[texts[0]]!r} stands among numbers (cells of text: {count:,})"
        changes.add("among numbers", name, count, detail)
    broken = [place for place in texts if "\n" in str(values[place])]
    if broken:
        changes.add("several lines", name, column.counts()[broken].sum(), f"{where(broken[0])}: a label spans lines")
    if len(values) == len(column.places) > _FEW_ROWS:
        changes.add("identifier", name, len(values), f"column {name!r} differs in every row")
