"""From cells to categories: choosing a first table's labels, and reading any table by them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pcnum.model.columns import Columns
from pcnum.tables.cells import Cell, Cells, Column, check_labels, key, missing_keys, parse, warn

GREY_LEVELS = 256
_COMMA = re.compile(r"[+-]?[\d.]+(,\d+)+(\.\d+)?")
_TRUTHS = {"false": 0, "true": 1}
_FEW_ROWS = 20


def choose_columns(cells: Cells, columns: Columns, least: int | None) -> Cells:
    """The variables, in the order of `columns.names` if there are names on both sides. `least` is their number."""
    names = cells.names or [str(place) for place in range(len(cells.columns))]
    keys, dropped = [key(name, columns.match_case) for name in names], {key(name) for name in columns.dropped}
    kept = [place for place, name in enumerate(names) if key(name) not in dropped]
    if least is None and (unknown := dropped - set(map(key, names))):
        raise ValueError(f"it has no column {min(unknown)!r} to drop; it has {_some(names)}")
    for name, count in Counter(keys[place] for place in kept).items():
        if not name:
            raise ValueError(
                f"column {keys.index(name)}, counting from 0, has values but no name; name it or remove it"
            )
        if count > 1:
            raise ValueError(f"{count} columns are named {names[keys.index(name)]!r}")
    if not columns.names and least and set(names) == set(numbers := tuple(map(str, range(least)))):
        columns = replace(columns, names=numbers)  # a data frame's own numbers, in any order
    if cells.names and columns.names:
        places = {keys[place]: place for place in kept}
        if lacking := [name for name in columns.names if key(name, columns.match_case) not in places]:
            raise ValueError(f"it lacks the circuit's columns {_some(lacking)}; it has {_some(names)}")
        kept = [places.pop(key(name, columns.match_case)) for name in columns.names]
        if places:
            extra = _some([names[place] for place in places.values()])
            raise ValueError(f"the circuit has no column {extra}; leave it out (drop=, or --drop)")
    elif len(names) == least:
        kept = list(range(len(names)))
    if least is not None and len(kept) != least:
        raise ValueError(f"it has {len(kept):,} columns, but the circuit has {least:,} variables")
    if not kept or not len(cells.columns[0].places):
        raise ValueError("it has no rows of data" if kept else "it has no columns")
    return replace(cells, names=[names[place] for place in kept], columns=[cells.columns[place] for place in kept])


def learn_labels(cells: Cells, columns: Columns, categories: int | None, numbers: bool) -> Columns:
    """Labels for a first table. With `numbers`, one that holds only categories' numbers needs none."""
    assert cells.names
    for name, column in zip(cells.names, cells.columns, strict=True):
        check_labels(name, len(column.values))
    parsed = [_parse(column, columns) for column in cells.columns]
    limit = categories or GREY_LEVELS
    if numbers and all(_are_codes(values, limit) for values in parsed):
        return columns
    labels = []
    for name, column, values in zip(cells.names, cells.columns, parsed, strict=True):
        spellings: dict[str, Cell] = {}
        for value in (value for value in values if value is not None):
            if str(first := spellings.setdefault(key(value, columns.match_case), value)).split() != str(value).split():
                warn(f"column {name!r}: {value!r} is read as {first!r}; to keep them apart, match the case")
        if not spellings:
            raise ValueError(f"column {name!r} has no values; leave it out (drop=, or --drop)")
        found = list(spellings.values())
        if not column.declared:
            _check_kinds(name, cells, column, values)
            found.sort(key=lambda value: (True, key(value), value) if isinstance(value, str) else (False, value))
            if _are_codes(found, limit):
                found = list(range(categories or max(2, int(found[-1] or 0) + 1)))
        labels.append(tuple(map(str, found)))
    return replace(columns, labels=tuple(labels))


def encode(cells: Cells, columns: Columns, categories: int, unseen_missing: bool) -> tuple[np.ndarray, np.ndarray]:
    """The categories [rows, variables], and where a cell is not missing. With `categories` 0, real numbers."""
    assert cells.names
    shape = len(cells.columns[0].places), len(cells.columns)
    x: np.ndarray = np.zeros(shape, code_type(categories))
    observed = np.ones(shape, bool)
    for variable, (name, column) in enumerate(zip(cells.names, cells.columns, strict=True)):
        labels = columns.labels[variable] if columns.labels else ()
        known = {key(label, columns.match_case): code for code, label in enumerate(labels)}
        codes = np.full(len(column.values) + 1, np.nan)
        for place, value in enumerate(_parse(column, columns)):
            if value is None:
                continue
            number = _TRUTHS.get(key(value), value)
            code = known.get(key(value, columns.match_case)) if labels else number
            if isinstance(code, int | float) and (not categories or _are_codes([code], categories)):
                codes[place] = code
            elif not unseen_missing and (column.places == place).any():
                allowed = f"a whole number from 0 to {categories - 1}" if categories else "a number"
                raise ValueError(
                    f"{cells.where(column.first_row(place))}, column {name!r}: {value!r} is not "
                    f"{'one of its labels, ' + _some(labels) if labels else allowed}. "
                    "To marginalise such cells, give unseen='missing', or --unseen missing"
                )
        x[:, variable], observed[:, variable] = np.nan_to_num(codes)[column.places], (codes == codes)[column.places]
    return x, observed


def code_type(categories: int) -> type:
    return np.float64 if not categories else np.uint8 if categories <= 256 else np.int32


def _parse(column: Column, columns: Columns) -> list[Cell]:
    missing = set() if column.declared else missing_keys(columns)
    return [parse(value, missing) for value in column.values]


def _are_codes(values: Sequence[Cell], limit: int) -> bool:
    return all(value is None or (isinstance(value, int) and 0 <= value < limit) for value in values)


def _check_kinds(name: str, cells: Cells, column: Column, values: list[Cell]) -> None:
    """Refuse measurements, and point out a column that may not hold what its author thinks."""
    odd = [n for n, v in enumerate(values) if isinstance(v, float) or (isinstance(v, str) and _COMMA.fullmatch(v))]
    texts = [n for n, v in enumerate(values) if isinstance(v, str) and not _COMMA.fullmatch(v)]
    if odd and len(odd) >= len(texts):
        raise ValueError(
            f"{cells.where(column.first_row(odd[0]))}, column {name!r}: {values[odd[0]]!r} is not plainly a whole "
            "number, and a circuit's variables are categories. Bin the column, or leave it out (drop=, or --drop)"
        )
    if texts and any(isinstance(value, int) for value in values):
        warn(
            f"{cells.where(column.first_row(texts[0]))}, column {name!r}: {values[texts[0]]!r} stands among numbers, "
            "and is read as a label. If it marks a missing cell, say so (missing=, or --missing)"
        )
    for place in [place for place in texts if "\n" in str(values[place])][:1]:
        warn(f"{cells.where(column.first_row(place))}, column {name!r}: a label spans lines. Is a quote astray?")
    if len(values) == len(column.places) > _FEW_ROWS:
        warn(f"column {name!r} differs in every row. If it is an identifier, leave it out (drop=, or --drop)")


def _some(texts: Sequence[str], most: int = 8) -> str:
    return ", ".join(map(repr, texts[:most])) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
