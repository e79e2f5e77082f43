"""Result tables as CSV files, with a format version."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from pcnum.circuit.files import StrPath, atomic

VERSION = 1
# pandas reads every digit by default since 3.1, which deprecates the option that older versions need for that.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT: dict[str, Any] = {"float_precision": "round_trip"} if _OLD_PANDAS else {}
_FORMULA = re.compile(r"\s*[=+\-@']")  # how a cell that a spreadsheet would execute begins, and the mark against it
_NO_TEXT = re.compile(r"\s*([\d.]+(e[+-]?\d+)?|inf(inity)?|true|false)\s*$", re.IGNORECASE)


def write_results(table: pd.DataFrame, path: StrPath) -> None:
    """Write a table of results as a CSV file, atomically and with every digit.

    Text that looks like a formula or a number gets an apostrophe in front, so that it stays text in a spreadsheet.

    Args:
        table: Any data frame. Its index is written only if it has a name.
        path: The file to write or replace.
    Example:
        >>> pcnum.write_results(pd.DataFrame({"name": ["=1+1"], "error": [0.1 + 0.2]}), "errors.csv")
        >>> pd.read_csv("errors.csv", dtype=str).values.tolist()
        [["'=1+1", '0.30000000000000004', '1']]
    """
    table = table.reset_index(drop=not any(table.index.names))
    marked = table.astype(object).map(_mark).rename(columns=_mark).assign(format_version=VERSION)
    with atomic(path) as temporary:
        marked.to_csv(temporary, index=False)


def read_results(path: StrPath) -> pd.DataFrame:
    """Read a table that `write_results` wrote.

    Args:
        path: The CSV file.
    Returns:
        The table, with the same numbers and text as were written.
    Example:
        >>> pcnum.write_results(pd.DataFrame({"name": ["007"], "error": [0.1 + 0.2]}), "errors.csv")
        >>> pcnum.read_results("errors.csv").values.tolist()
        [['007', 0.30000000000000004]]
    """
    try:
        table = pd.read_csv(path, keep_default_na=False, na_values=[""], **_EXACT)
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


def is_results(path: Path) -> bool:
    """Whether `write_results` wrote the file. One to which a user has added a column at the end is theirs."""
    try:
        first = pd.read_csv(path, nrows=1)
    except Exception:  # it is no table at all, and each kind of archive that pandas opens has its own error
        return False
    return first.columns[-1] == "format_version" and bool((first["format_version"] == VERSION).all())


def _mark(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and (_FORMULA.match(cell) or _NO_TEXT.match(cell)) else cell


def _unmark(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) else cell
