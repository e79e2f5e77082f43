"""The references' own reading of `x`, its mask and the structure, so that a fault in the walk's cannot cancel out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pcnum.circuit.arrays import as_numpy, values_and_mask
from pcnum.circuit.circuit import Circuit
from pcnum.circuit.evidence import Evidence
from pcnum.circuit.limits import MEDIUM, block_rows, require_memory


def read_inputs(circuit: Circuit, x: Any, observed: Any) -> np.ndarray:
    """The inputs as float64 [batch, variables], with NaN for each marginalised value."""
    Evidence(circuit, x, observed)  # only to refuse bad input in the same words
    return input_reader(circuit, x, observed)(slice(None))


def input_reader(circuit: Circuit, x: Any, observed: Any) -> Callable[[Any], np.ndarray]:
    """A function that gives some rows of `read_inputs`, and copies no others."""
    values, present = values_and_mask(x, "x")
    masks = [as_numpy(mask, "observed") for mask in (present, observed) if mask is not None]

    def read(rows: Any) -> np.ndarray:
        block = values[rows].reshape(-1, circuit.variables).astype(np.float64)
        for mask in masks:
            own = mask if mask.size == circuit.variables else mask[rows]
            block = np.where(own.reshape(-1, circuit.variables), block, np.nan)
        return block

    return read


def values_per_input(circuit: Circuit) -> int:
    return sum(table.logits[:, 0].numel() for table in circuit.tables)


def input_blocks(circuit: Circuit, x: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """Blocks of inputs whose values, at this precision, fit in some hundred megabytes."""
    size = block_rows(values_per_input(circuit) * max(bits, 256) // 512, room=MEDIUM)
    require_room(circuit, min(size, len(x)), bits)
    return (x[start : start + size] for start in range(0, len(x), size))


def require_room(circuit: Circuit, inputs: int, bits: int) -> None:
    require_memory(inputs * values_per_input(circuit) * (250 + bits // 7), f"the reference for {inputs:,} inputs")


def partitions(children: np.ndarray) -> list[list[int]]:
    """One region's children, without padding, for each of its partitions. Only a mixture has more than one."""
    rows = children.tolist()
    return rows if children.ndim == 2 else [[child for child in rows if child >= 0]]


def factors(vectors: Sequence[Sequence[Any]], kind: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """For each product, the component that it takes from each child. `kind` is empty for an elementwise layer."""
    return itertools.product(*vectors) if kind else zip(*vectors, strict=True)
