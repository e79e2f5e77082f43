"""Result tables as CSV files, with a format version."""

import re
from typing import Any

import pandas as pd

from pcnum.files import StrPath, atomic

VERSION = 1
_FORMULA = re.compile(r"\s*[=+\-@']")  # how a cell that a spreadsheet would execute begins, and the mark against it
_NO_TEXT = re.compile(r"\s*([\d.]+(e[+-]?\d+)?|inf(inity)?|true|false)\s*$", re.IGNORECASE)


def write_results(table: pd.DataFrame, path: StrPath) -> None:
    """Write atomically, with every digit and any named index. Text that looks like a formula or a number is marked."""
    table = table.reset_index(drop=not any(table.index.names))
    marked = table.astype(object).map(_mark).rename(columns=_mark).assign(format_version=VERSION)
    with atomic(path) as temporary:
        marked.to_csv(temporary, index=False)


def read_results(path: StrPath) -> pd.DataFrame:
    """Read what `write_results` wrote."""
    try:
        table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise ValueError(f"{path} is not a table of results: {error}") from error
    if "format_version" not in table:
        raise ValueError(
            f"{path} is not a table of results as pcnum writes it: "
            "its first line must name a column format_version, with commas between the names"
        )
    table = table.dropna(how="all").reset_index(drop=True)
    for version in table.pop("format_version").unique():
        if version != VERSION:
            raise ValueError(f"{path} has format version {version}, and this release reads version {VERSION}")
    text = table.select_dtypes(exclude=["number", "bool"])
    return table.assign(**text.map(_unmark)).rename(columns=_unmark)


def _mark(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and (_FORMULA.match(cell) or _NO_TEXT.match(cell)) else cell


def _unmark(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) else cell
