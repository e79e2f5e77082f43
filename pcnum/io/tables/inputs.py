"""The edge of the library: here a file, a frame or a named mask becomes the array that the core takes."""

from typing import Any

import numpy as np
import pandas as pd

from pcnum.circuit.arrays import TableValues, as_numpy
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.notices import warn
from pcnum.io.tables.changes import DataWarning, listing
from pcnum.io.tables.columns import Columns, as_number
from pcnum.io.tables.data import SOURCES
from pcnum.io.tables.matching import is_numbering, variable_places
from pcnum.io.tables.read import read_data


def as_arrays(circuit: Circuit, x: Any, **masks: Any) -> dict[str, Any]:
    """`x` and the masks, by their names. Arrays and tensors pass as they are, and a table's gaps become its mask."""
    columns, reordered, values = check_circuit(circuit).columns, False, x
    if isinstance(x, SOURCES):
        data = read_data(x, circuit)
        columns, reordered = data.columns, data.reordered and data is not x
        present = None if data.observed is None else as_numpy(data.observed, "observed")
        values = TableValues(as_numpy(data.x, "x"), present)
    arrays = {"x": values}
    for name, mask in masks.items():
        if isinstance(x, pd.DataFrame) and isinstance(mask, pd.DataFrame) and not x.index.equals(mask.index):
            warn(
                f"x and `{name}` differ in their index. Their rows are paired in order, and not by the index",
                DataWarning,
            )
        if isinstance(mask, pd.DataFrame | pd.Series) and not is_numbering(list(map(str, mask.axes[-1]))):
            mask = _in_order(mask, name, columns or Columns(), circuit.variables)
        elif reordered and mask is not None and _tells_columns_apart(as_numpy(mask, name)):
            warn(
                f"the columns of x were put into the circuit's order, and `{name}` has no names, so it is taken to be "
                "in the circuit's order too. To match it by name, give it as a data frame or a Series",
                DataWarning,
            )
        arrays[name] = mask
    if columns and not isinstance(values, TableValues) and columns.has_two_readings:
        _warn_of_other_reading(Evidence(circuit, x, arrays.get("observed")), columns)
    return arrays


def _in_order(mask: pd.DataFrame | pd.Series, name: str, columns: Columns, variables: int) -> np.ndarray:
    """A mask that has names is matched to the variables as a table is."""
    try:
        places = variable_places(list(map(str, mask.axes[-1])), columns, variables)
    except ValueError as error:
        raise ValueError(f"cannot match `{name}` to the variables: {error}") from error
    return (mask.iloc[:, places] if isinstance(mask, pd.DataFrame) else mask.iloc[places]).to_numpy()


def _tells_columns_apart(mask: np.ndarray) -> bool:
    return mask.ndim > 0 and bool((mask.any(-1) != mask.all(-1)).any())


def _warn_of_other_reading(evidence: Evidence, columns: Columns) -> None:
    """Count the values of a bare array that would mean something else in a table, unless no table could hold it."""
    x = evidence.x.reshape(len(evidence), evidence.variables)
    observed = np.ones(x.shape, bool) if evidence.observed is None else evidence.observed.reshape(x.shape)
    marks = [number for number in map(as_number, columns.missing) if number is not None]
    details = []
    for place in range(evidence.variables):
        values, labels = x[observed[:, place], place], columns.labels_of(place)
        codes = {number: code for code, number in enumerate(map(as_number, labels)) if number is not None}
        if labels and not codes:
            continue  # a column of text
        moved = [number for number, code in codes.items() if number != code]
        if moved and not np.isin(values, [*codes, *marks]).all():
            return
        count = np.isin(values, moved + marks).sum()
        if count:
            details.append(f"{count:,} in column {columns.name(place)!r}")
    if details:
        warn(
            "x is a bare array, so its values are not looked up among the circuit's labels and marks of missing "
            f"cells, as a data frame's are. That gives some of them another meaning: {listing(details, 10, '; ')}. "
            "If they are labels, pass pcnum.read_data(x, circuit). If they are categories' numbers, as `sample` draws "
            "them, the result is right",
            DataWarning,
        )
