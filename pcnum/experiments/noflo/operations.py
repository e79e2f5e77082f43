"""The paper's cost model, Equations 17 to 24: the operations in one region, priced in clock cycles by its Table 1."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pcnum.arithmetic.schemes import Scheme

CYCLES = {"add": 3, "sub": 3, "mul": 5, "div": 19, "log": 29, "exp": 68, "compare": 2}
POWERS = ["C²", "C", "1"]
_MATRIX = [("mul", "C²", 1), ("add", "C²", 1)]
_NOFLO = [("mul", "C", 1), *_MATRIX, ("compare", "C", 1), ("div", "1", 1), ("mul", "C", 1), ("log", "1", 1)]
_TERMS = {
    "LogSumExp, as printed": [*((name, "C", 1) for name in ("add", "compare", "sub", "exp", "log", "add")), *_MATRIX],
    "NoFlo, as printed": [*_NOFLO, ("add", "C", 2)],
    "NoFlo, corrected": [*_NOFLO, ("add", "1", 2)],  # β is one number, not C
}
_NAMES = {"amax": "compare", "eq": "zero guard", "masked_fill": "zero guard"}


def paper_operations() -> pd.DataFrame:
    """List the operations that the paper counts for one region with C components.

    Returns:
        A row for each model and operation, with the coefficients of C², C and 1.
    Example:
        >>> from pcnum.experiments.noflo.operations import paper_operations
        >>> paper_operations()["model"].unique().tolist()
        ['LogSumExp, as printed', 'NoFlo, as printed', 'NoFlo, corrected']
    """
    terms = [(model, *term) for model, terms in _TERMS.items() for term in terms]
    table = pd.DataFrame(terms, columns=["model", "operation", "power", "count"])
    counts = table.pivot_table("count", ["model", "operation"], "power", "sum", fill_value=0, sort=False)
    return counts[POWERS].rename_axis(columns=None).reset_index()


def executed_operations(scheme: Scheme) -> pd.DataFrame:
    """Count the operations that a scheme really executes for one region.

    torch's calls are counted at several C, and a polynomial is fitted. As in the paper, a sum or a maximum of C terms
    counts as C operations. Table 1 has no price for the `zero guard`, which keeps a region of zeros from giving NaN.

    Args:
        scheme: The scheme.
    Returns:
        The same columns as `paper_operations`.
    Example:
        >>> from pcnum.experiments.noflo.operations import executed_operations
        >>> executed_operations(pcnum.LogSumExp()).set_index("operation").loc["exp", "C"].item()
        1
    """
    sizes = np.array([2, 3, 5, 8])
    counts = pd.DataFrame([_count(scheme, size) for size in sizes.tolist()])
    fitted = np.polyfit(sizes, counts, 2).round().astype(int)
    if not np.array_equal(np.vander(sizes, 3) @ fitted, counts):
        raise ValueError(f"the operations of {scheme.name} are not a quadratic in C: {counts.to_dict('list')}")
    table = pd.DataFrame(fitted.T, counts.columns, POWERS).reset_index(names="operation")
    return table.assign(model=f"{scheme.name}, executed")[["model", "operation", *POWERS]]


def cycles(operations: pd.DataFrame) -> pd.DataFrame:
    """Price operations in clock cycles by the paper's Table 1, which gives its Equation 24.

    Args:
        operations: What `paper_operations` or `executed_operations` returns. Operations without a price are left out.
    Returns:
        A row for each model, with the coefficients of C², C and 1.
    Example:
        >>> from pcnum.experiments.noflo.operations import cycles, paper_operations
        >>> cycles(paper_operations()).loc["LogSumExp, as printed"].tolist()
        [8, 108, 0]
    """
    priced = operations[POWERS].mul(operations["operation"].map(CYCLES), axis=0)
    return priced.groupby(operations["model"], sort=False).sum().astype(int)


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm"):
            self.counts.update(dict.fromkeys(("mul", "add"), result.numel() * args[0].shape[-1]))
        elif name == "sum":
            self.counts["add"] += args[0].numel()
        elif name == "amax":
            self.counts[_NAMES[name]] += args[0].numel()
        elif not (function.is_view or name in ("_unsafe_view", "clone")):
            self.counts[_NAMES.get(name, name)] += (result[0] if isinstance(result, tuple) else result).numel()
        return result


def _count(scheme: Scheme, components: int) -> Counter[str]:
    child = scheme.store(torch.full((1, 1, components), 0.5, device="cpu"), torch.float32)
    weights = scheme.store(torch.full((1, components, components), 0.5, device="cpu"), torch.float32)
    children = [scheme.leaf(child)] * 2
    with _Tally() as tally:
        scheme.weighted_sum(weights, scheme.product(children))
    return tally.counts
