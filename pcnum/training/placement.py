"""Where the logits lie while they are trained: contiguous, and on the device that was asked for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pcnum.circuit.circuit import Circuit


def bytes_to_place(circuit: Circuit, device: torch.device) -> int:
    """The memory that `placed` takes on the device."""
    logits = [table.logits for table in circuit.tables]
    return sum(table.nbytes for table in logits if table.device != device or not table.is_contiguous())


@contextmanager
def placed(circuit: Circuit, device: torch.device) -> Iterator[None]:
    """Hold the circuit on `device` with contiguous logits, and afterwards return their values to where they were."""
    home = circuit.device
    originals = [table.logits.data for table in circuit.tables]
    try:
        circuit.to(device)
        for table in circuit.tables:
            table.logits.data = table.logits.data.contiguous()
        yield
    finally:
        for table, original in zip(circuit.tables, originals, strict=True):
            trained = table.logits.data
            if _overlaps_itself(original):
                if not torch.equal(original, trained.to(home)):
                    continue  # there is no room for the new values, so the table keeps its copy
            elif trained.data_ptr() != original.data_ptr():
                original.copy_(trained)
            table.logits.data = original
        circuit.to(home)


def _overlaps_itself(tensor: Tensor) -> bool:
    """True if two of its values may share their memory, as they do after `expand`."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False
