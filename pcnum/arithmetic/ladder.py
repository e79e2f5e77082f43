"""The one way in which rows in doubt reach a safer arithmetic. Queries, dropout and training all take it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch


class Rung(NamedTuple):
    """One arithmetic, ready for at most `block` rows at a time.

    `answer` computes the given rows, keeps the results of those that it is sure of, and says which those are.
    """

    block: int
    answer: Callable[[np.ndarray], np.ndarray | bool]


def climb(
    count: int,
    dtype: torch.dtype,
    scaled: Callable[[torch.dtype], Rung | None],
    extended: Callable[[torch.dtype], Rung],
    kernel: Rung | None = None,
) -> None:
    """Answer `count` rows, each in the quickest arithmetic that is sure of it.

    The rungs are a `kernel`, an arithmetic with a shared scale in `dtype`, the same in float64, and one with an
    exponent for each value, which is sure of every row. Making a rung converts all the weights, so it is made only
    once a row needs it. `scaled` gives None for a dtype in which no row could be sure.
    """

    def rungs() -> Iterator[Rung | None]:
        yield kernel
        yield scaled(dtype)
        if dtype == torch.float32:
            yield scaled(torch.float64)
        # In 16 bits the user asks to see the format's rounding, so only underflow is mended.
        yield extended(torch.float64 if dtype == torch.float32 else dtype)

    in_doubt = np.ones(count, bool)
    for rung in rungs():
        if rung is not None:
            for rows in row_blocks(np.flatnonzero(in_doubt), rung.block):
                in_doubt[rows] = np.logical_not(rung.answer(rows))
        if not in_doubt.any():
            return


def row_blocks(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
