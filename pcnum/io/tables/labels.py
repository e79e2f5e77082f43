"""What a column's cells mean: the labels that a first table gives them, and their categories' numbers."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from pcnum.circuit.columns import TRUTHS, Columns, listing
from pcnum.circuit.limits import MAX_CATEGORIES

Cell = int | float | str | None
Present = dict[int, int | float | str]  # a column's distinct cells that are not missing, by their places
GAP, UNSEEN = math.inf, -math.inf  # in place of a category; no cell is read as an infinite number
GREY_LEVELS = 256
DROP_ADVICE = "leave it out (drop=, or --drop)"
DECIMAL_ADVICE = "give the decimal mark, '.' or ',' (decimal=, or --decimal)"
THOUSAND = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
COMMA = re.compile(r"[-+−]?\d*,\d+([eE][-+]?\d+)?")
_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?")
_WHOLE = re.compile(r"([+-]?\d{1,30})(\.0*|,00?)?")  # "1,000" may be a thousand
_FEW_ROWS = 20


@dataclass
class Reading:
    """The options for one table, which are those of `read_data`, and the changes that are made to it."""

    columns: Columns
    sizes: np.ndarray | None  # each variable's number of values, which is 0 if it is real; None for a first table
    header: int | None
    separator: str | None
    decimal: str | None
    array: str | None
    categories: int | None
    real: tuple[str, ...]
    new_drops: tuple[str, ...]  # besides those that the circuit remembers
    unseen: str
    marks_given: bool
    case_given: bool
    again: bool  # the table is a `Data`, whose gaps have been reported and whose doubts are settled
    changes: list[tuple[str, str | None, int, str]] = field(default_factory=list)

    @property
    def variables(self) -> int:
        return 0 if self.sizes is None else len(self.sizes)

    def note(self, kind: str, column: str | None, number: int, detail: str) -> None:
        """Record a change to `number` cells of a column, or to whole lines if `column` is None."""
        if number:
            self.changes.append((kind, column, int(number), detail))

    def note_cells(self, kind: str, column: str, number: int, examples: list[str]) -> None:
        self.note(kind, column, number, f"{number:,} in column {column!r} ({listing([*dict.fromkeys(examples)], 3)})")

    def summary(self, kind: str) -> tuple[int, str]:
        """The count of one kind of change, and its ten largest parts in words."""
        found = sorted((change for change in self.changes if change[0] == kind), key=lambda change: -change[2])
        return sum(change[2] for change in found), listing([change[3] for change in found], 10, "; ")


def key(text: object, match_case: bool = False) -> str:
    """What two spellings of one name or label have in common."""
    plain = unicodedata.normalize("NFC", " ".join(str(text).split()))
    return plain if match_case else plain.casefold()


def is_numbering(names: Sequence[str]) -> bool:
    """True for 0, 1, 2 and so on, which is the header that pandas gives a table without one."""
    return all(name == str(place) for place, name in enumerate(names))


def quoted(texts: Sequence[str], most: int = 8) -> str:
    return listing([repr(text) for text in texts], most)


def counted(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number:,} {thing}s"


def parse(value: Any) -> Cell:
    """A whole number, another number, text without the spaces around it, or None for an empty cell."""
    text = str(value).strip()
    digits = text.replace("−", "-")
    if whole := _WHOLE.fullmatch(digits):
        return int(whole[1])
    if _NUMBER.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() else number
    return text or None


def spelling(cell: Cell, match_case: bool = False) -> Cell:
    """What all ways to write one cell have in common."""
    return key(cell, match_case) if isinstance(cell, str) else cell


@lru_cache
def marks(missing: tuple[str, ...], match_case: bool) -> set[Cell]:
    """The spellings of a missing cell. Programs write nan, NaN or NAN, so those count even with `match_case`."""
    forms = [form for mark in missing for form in (mark, mark.lower(), mark.upper(), mark.replace(",", "."))]
    cells = list(map(parse, forms))
    cells += [float(np.float32(cell)) for cell in cells if isinstance(cell, float)]  # as a float32 array holds it
    return {None, *(spelling(cell, match_case) for cell in cells)}


class Column:
    """A column as its distinct `texts`, what they mean (`cells`), their `counts`, and each row's place among them.

    The last text is "", for NaN and None. If the column is `declared`, the others are the categories of a pandas
    Categorical: each is a label, in this order.
    """

    def __init__(self, name: str, series: pd.Series, decimal: str | None) -> None:
        self.name, self.rows = name, series.index
        self.declared = isinstance(series.dtype, pd.CategoricalDtype)
        places, distinct = (series.cat.codes.to_numpy(), series.cat.categories) if self.declared else _distinct(series)
        values = [*distinct.tolist(), ""]
        self.cells = list(map(parse, values))
        # A number has only one spelling, so the float 2.0 is "2".
        self.texts = [text if isinstance(text, str) else str(self.cells[place]) for place, text in enumerate(values)]
        if decimal := decimal or self._decimal_comma():
            for place, value in enumerate(values):
                if isinstance(value, str):
                    self.cells[place] = _parse_with(value.strip(), decimal)
        self.places = places.astype(np.min_scalar_type(len(values)))
        self.places[places < 0] = len(distinct)
        self.counts = np.bincount(self.places, minlength=len(values))

    def _decimal_comma(self) -> str | None:
        """A comma is the decimal mark if no number has a point, and some comma cannot be that of a thousand."""
        commas = [cell for cell in self.cells if isinstance(cell, str) and COMMA.fullmatch(cell)]
        if all(map(THOUSAND.fullmatch, commas)) or any(isinstance(cell, float) for cell in self.cells):
            return None
        return ","

    def present(self, missing: tuple[str, ...], match_case: bool) -> Present:
        gaps = set() if self.declared else marks(missing, match_case)
        cells = enumerate(self.cells)
        return {place: cell for place, cell in cells if cell is not None and spelling(cell, match_case) not in gaps}

    def where(self, place: int) -> str:
        """The first cell that holds `texts[place]`, in words."""
        row = self.rows[int(np.argmax(self.places == place))]
        return f"{self.rows.name or 'row'} {row}, column {self.name!r}: {self.cells[place]!r}"


def _parse_with(text: str, decimal: str) -> Cell:
    """Parse a cell whose decimal mark is known, so that any other mark between threes of digits is for thousands."""
    grouped = _GROUPED.fullmatch(text)
    digits = text.replace(grouped[1], "") if grouped and grouped[1] != decimal else text
    number = parse(digits.replace(decimal, "."))
    return text if isinstance(number, str) else number


def _distinct(series: pd.Series) -> tuple[np.ndarray, Any]:
    if pd.api.types.infer_dtype(series).startswith("mixed"):  # True == 1 in Python, so pandas would merge them
        cells = [str(cell) if pd.api.types.is_bool(cell) else cell for cell in series]
        series = pd.Series(cells, dtype=object, name=series.name)
    try:
        return pd.factorize(series.to_numpy() if series.dtype == object else series)  # which spares making an Index
    except TypeError as error:
        raise ValueError(f"column {series.name!r} holds something that is no label ({error})") from error


def shared_size(largest: int) -> int:
    """How many categories unnamed columns share. Bright pixels stand for all grey levels."""
    return GREY_LEVELS if largest >= GREY_LEVELS // 2 else max(2, largest + 1)


def is_code(value: Cell, limit: int) -> bool:
    return isinstance(value, int) and 0 <= value < limit


def learn_labels(table: list[Column], reading: Reading) -> tuple[tuple[tuple[str, ...], ...] | None, list[int]]:
    """The labels of a first table, and each column's number of categories. A real column has no labels, and the size 0.

    A table needs no labels if it holds only categories' numbers, and has no names or is given `categories`.
    """
    columns, categories = reading.columns, reading.categories
    real, names = set(map(key, reading.real)), [column.name for column in table]
    if unknown := real - set(map(key, names)):
        raise ValueError(f"it has no column {min(unknown)!r} to read as real numbers; it has {quoted(names)}")
    present = {column: column.present(columns.missing, columns.match_case) for column in table}
    for column, cells in present.items():
        if str in map(type, cells.values()) and not reading.marks_given:
            present[column] = column.present(columns.missing, match_case=True)  # among words, Na may be sodium
    only_codes = all(_holds_codes(column, cells, categories or GREY_LEVELS) for column, cells in present.items())
    if only_codes and not real and (categories or not columns.names):
        largest = max((int(cell) for cells in present.values() for cell in cells.values()), default=0)
        return None, [categories or shared_size(largest)] * len(table)
    labels = [() if key(column.name) in real else _labels(column, cells, reading) for column, cells in present.items()]
    return tuple(labels), [max(map(len, labels)) if column else 0 for column in labels]


def _holds_codes(column: Column, cells: Present, limit: int) -> bool:
    """True if the cells can be their own categories, with declared ones staying apart and in their order."""
    codes = list(cells.values())
    return all(is_code(cell, limit) for cell in codes) and (not column.declared or codes == sorted(set(codes)))


def _labels(column: Column, cells: Present, reading: Reading) -> tuple[str, ...]:
    """Numbers and then text, each under its first spelling. Small whole numbers get every number below them too."""
    if not cells:
        raise ValueError(f"column {column.name!r} has no values; {DROP_ADVICE}")
    kinds = Counter(map(type, cells.values()))
    if not column.declared:
        if not kinds[float] and len(column.places) > _FEW_ROWS and column.counts.max() == 1:
            reading.note("identifier", column.name, len(column.places), repr(column.name))
        if kinds[float] >= max(1, kinds[str]) or (len(cells) > MAX_CATEGORIES and kinds[int] > kinds[str]):
            return ()
    if len(cells) > MAX_CATEGORIES:
        raise ValueError(
            f"column {column.name!r} has more than {MAX_CATEGORIES:,} different values, which is the limit; "
            f"bin it, or {DROP_ADVICE}"
        )
    if column.declared:
        labels = tuple(column.texts[place] for place in cells)
        label, count = Counter(labels).most_common(1)[0]
        if count > 1:
            raise ValueError(f"column {column.name!r} declares {count} categories that are written {label!r}")
        return labels

    if kinds[str] and not reading.again:
        _check_texts(column, {place: cell for place, cell in cells.items() if isinstance(cell, str)}, reading)
    spellings: dict[Cell, Cell] = {}
    for cell in cells.values():
        spellings.setdefault(spelling(cell, reading.columns.match_case), cell)
    numbers = sorted(cell for cell in spellings.values() if isinstance(cell, int | float))
    texts = sorted((cell for cell in spellings.values() if isinstance(cell, str)), key=lambda text: (key(text), text))
    if not texts and all(is_code(number, reading.categories or GREY_LEVELS) for number in numbers):
        numbers = list(range(reading.categories or max(2, int(numbers[-1]) + 1)))
    return (*map(str, numbers), *texts)


def _check_texts(column: Column, texts: dict[int, str], reading: Reading) -> None:
    """Refuse text that could be a label or something else, unless an option says which."""
    like_numbers = [place for place, text in texts.items() if _GROUPED.fullmatch(text) or COMMA.fullmatch(text)]
    if 2 * len(like_numbers) >= len(texts) and not reading.decimal:
        raise ValueError(
            f"{column.where(like_numbers[0])} has a mark that may be decimal or for thousands; {DECIMAL_ADVICE}"
        )

    is_symbols = max(map(len, texts.values())) <= 2  # as for elements, genotypes and countries
    if not reading.marks_given:
        doubtful = []
        if sum(isinstance(cell, int | float) for cell in column.cells) >= len(texts):
            doubtful = list(texts)
        elif not is_symbols and not reading.columns.match_case:
            doubtful = [place for place, text in texts.items() if key(text) in marks(reading.columns.missing, False)]
        elif "NA" in column.texts and all(re.fullmatch("[A-Z]{2}", text) for text in texts.values()):
            doubtful = [column.texts.index("NA")]
        if doubtful:
            raise ValueError(
                f"{column.where(doubtful[0])} could be a label, or mark a missing cell; name all the marks, with it "
                "or without it (missing=, or --missing, which may be '')"
            )

    cases: dict[str, Counter[str]] = defaultdict(Counter)
    for place, text in texts.items():
        cases[key(text)][key(text, match_case=True)] += column.counts[place]
    for counts in cases.values():
        if len(counts) == 1 or reading.case_given:
            continue
        (usual, _), (other, count) = counts.most_common(2)
        is_slip = count == 1 and len(cases) > 1
        if not is_slip and (is_symbols or any(re.search("[a-z][A-Z]", text) for text in counts)):
            raise ValueError(
                f"column {column.name!r} holds {usual!r} and {other!r}, which could be one label or two; "
                "say whether letter case counts (match_case=True or False, or --match-case or --no-match-case)"
            )


def look_up(column: Column, labels: Sequence[str], size: int, reading: Reading) -> np.ndarray:
    """Each distinct text's category, or its number if `size` is 0. A label's exact spelling wins over other spellings.

    It wins over a mark too, unless the user has just named that mark.
    """
    missing, match_case = reading.columns.missing, reading.columns.match_case
    present = column.present(missing, match_case=False)
    named_marks = marks(missing if reading.marks_given else (), match_case)
    exact = {label: code for code, label in enumerate(labels)}
    similar: dict[Cell, float] = {}
    for code, label in enumerate(labels):
        common = spelling(parse(label), match_case)
        similar[common] = UNSEEN if common in similar else code  # it could be either of two labels
    for word, number in TRUTHS.items():  # True stands for 1, and 1 for True
        similar.setdefault(number, similar.get(word, similar.get(word.title(), UNSEEN)))

    codes = np.empty(len(column.texts))
    for place, (text, cell) in enumerate(zip(column.texts, column.cells, strict=True)):
        found = exact.get(text, exact.get(text.strip()))
        is_label = found is not None and isinstance(cell, str) and spelling(cell, match_case) not in named_marks
        value = TRUTHS.get(key(cell), cell) if isinstance(cell, str) else cell
        if place not in present and not is_label:
            codes[place] = GAP
        elif found is not None:
            codes[place] = found
        elif labels:
            codes[place] = similar.get(spelling(cell, match_case), similar.get(value, UNSEEN))
        else:
            fits = is_code(value, size) if size else not isinstance(value, str)
            codes[place] = value if fits else UNSEEN
    _note_changes(column, codes, labels, size, reading)
    return codes


def _note_changes(column: Column, codes: np.ndarray, labels: Sequence[str], size: int, reading: Reading) -> None:
    """Count the cells that are missing, are unknown, or share a category with another spelling."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    usual: dict[float, str] = {}  # a text's label, or a number's first spelling
    for place in np.flatnonzero(column.counts * (np.isinf(codes) | (size > 0))).tolist():
        code, cell, text = codes[place], column.cells[place], column.texts[place]
        if code == GAP:
            if cell is not None or not reading.again:
                found["missing"][place] = "empty" if cell is None else repr(cell)
        elif code == UNSEEN:
            found["unseen"][place] = repr(cell)
        else:
            label = labels[int(code)] if labels else str(int(code))
            if usual.setdefault(code, (label if isinstance(cell, str) else text).strip()) != text.strip():
                found["merged"][place] = f"{text!r} is read as {usual[code]!r}"
    for kind, examples in found.items():
        reading.note_cells(kind, column.name, column.counts[list(examples)].sum(), list(examples.values()))
