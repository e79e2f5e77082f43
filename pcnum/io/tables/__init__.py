"""Users' own data: CSV, NPY, NPZ and IDX files, and data frames.

A file becomes an array or a data frame of text (`files`). Its cells get labels and become numbers (`labels`). `read`
takes a table through both steps to a `Data`, and `circuits` brings that together with a circuit.
"""

from pcnum.io.tables.circuits import as_arrays, circuit_for, training_arrays
from pcnum.io.tables.read import SOURCES, Data, read_data

__all__ = ["SOURCES", "Data", "as_arrays", "circuit_for", "read_data", "training_arrays"]
