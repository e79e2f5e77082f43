"""Users' own data: CSV, NPY, NPZ and IDX files, and data frames.

A file becomes an array or a data frame of text (`files`, `text`, `header`). Its columns are matched to a circuit's
variables (`matching`), a first table gives them their labels (`labels`), and the cells become numbers (`codes`).
`encoder` takes a table through those three steps, and `changes` counts what they alter.
"""

from pcnum.io.tables.circuits import circuit_for, set_columns, training_data
from pcnum.io.tables.data import SOURCES, Data
from pcnum.io.tables.inputs import as_arrays
from pcnum.io.tables.read import read_data

__all__ = ["SOURCES", "Data", "as_arrays", "circuit_for", "read_data", "set_columns", "training_data"]
