"""The edge of the library: here a file, a frame or a named mask becomes the array that the core takes."""

from typing import Any

import pandas as pd

from pcnum.circuit.arrays import TableValues, as_numpy
from pcnum.circuit.circuit import Circuit, check_circuit
from pcnum.circuit.evidence import Evidence
from pcnum.io.tables.columns import Columns, key, listing, warn
from pcnum.io.tables.read import SOURCES, read_data


def as_arrays(circuit: Circuit, x: Any, **masks: Any) -> dict[str, Any]:
    """`x` and the masks, by their names. Arrays and tensors pass as they are, and a table's gaps become its mask."""
    columns, reordered = check_circuit(circuit).columns, False
    arrays = {name: _in_order(mask, circuit) for name, mask in masks.items()}
    if isinstance(x, SOURCES):
        data = read_data(x, circuit)
        reordered = data.reordered and data is not x
        x = TableValues(as_numpy(data.x, "x"), None if data.observed is None else as_numpy(data.observed, "observed"))
    elif columns and columns.has_two_readings and not isinstance(x, TableValues):
        _warn_of_other_reading(Evidence(circuit, x, arrays.get("observed")), columns)
    for name, mask in masks.items():
        if reordered and mask is not None and arrays[name] is mask and _tells_columns_apart(mask, name):
            warn(
                f"the columns of x were put into the circuit's order, and `{name}` has no names, so it is taken to be "
                "in the circuit's order too. To match it by name, give it as a data frame or a Series"
            )
    return {"x": x, **arrays}


def _in_order(mask: Any, circuit: Circuit) -> Any:
    """A data frame or Series that names all the variables, in their order. Any other mask stays as it is."""
    if not isinstance(mask, pd.DataFrame | pd.Series):
        return mask
    columns = circuit.columns or Columns()
    places = {key(name, columns.match_case): place for place, name in enumerate(mask.axes[-1])}
    wanted = [key(name, columns.match_case) for name in columns.names or range(circuit.variables)]
    if not set(wanted) <= set(places) or (not columns.names and len(places) != len(wanted)):
        return mask
    return mask.take([places[name] for name in wanted], axis=mask.ndim - 1)  # type: ignore[arg-type]


def _tells_columns_apart(mask: Any, name: str) -> bool:
    mask = as_numpy(mask, name)
    return mask.ndim > 0 and bool((mask.any(-1) != mask.all(-1)).any())


def _warn_of_other_reading(evidence: Evidence, columns: Columns) -> None:
    shape = len(evidence), evidence.variables
    observed = None if evidence.observed is None else evidence.observed.reshape(shape)
    counts = columns.other_reading(evidence.x.reshape(shape), observed)
    if counts:
        details = listing([f"{count:,} in column {name!r}" for name, count in counts.items()], 10, "; ")
        warn(
            "x is a bare array, so its values are not looked up among the circuit's labels and marks of missing "
            f"cells, as a data frame's are. That gives some of them another meaning: {details}. If they are "
            "labels, pass pcnum.read_data(x, circuit). If they are categories' numbers, as `sample` draws them, "
            "the result is right"
        )
