"""Users' own data: CSV, NPY, NPZ and IDX files, and data frames."""

from pcnum.io.tables.inputs import as_arrays
from pcnum.io.tables.read import SOURCES, Data, circuit_for, read_data, set_columns, training_data

__all__ = ["SOURCES", "Data", "as_arrays", "circuit_for", "read_data", "set_columns", "training_data"]
