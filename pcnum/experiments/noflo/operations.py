"""The paper's cost model, Equations 17 to 24: the operations in one region, priced in clock cycles by its Table 1."""

import math
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pcnum.arithmetic.schemes import Scheme, check_scheme

CYCLES = {"add": 3, "sub": 3, "mul": 5, "div": 19, "log": 29, "exp": 68, "compare": 2}
# Table 1 lacks these, so each takes the price of its nearest kin there. The paper leaves out memory, and so `move`.
ASSUMED_CYCLES = {
    "exp2": CYCLES["exp"],
    "log2": CYCLES["log"],
    "floor": CYCLES["add"],
    "frexp": CYCLES["add"],
    "convert": CYCLES["add"],
    "select": CYCLES["compare"],
    "nan_to_num": 6 * CYCLES["compare"],  # a comparison and a selection each for NaN, inf and -inf
    "lookup": CYCLES["mul"],  # a load from the first-level cache takes about as long
    "move": 0,
}
POWERS = ["C²", "C", "1"]
_MATRIX = [("mul", "C²", 1), ("add", "C²", 1)]
_NOFLO = [("mul", "C", 1), *_MATRIX, ("compare", "C", 1), ("div", "1", 1), ("mul", "C", 1), ("log", "1", 1)]
_TERMS = {
    "LogSumExp, as printed": [*((name, "C", 1) for name in ("add", "compare", "sub", "exp", "log", "add")), *_MATRIX],
    "NoFlo, as printed": [*_NOFLO, ("add", "C", 2)],
    "NoFlo, corrected": [*_NOFLO, ("add", "1", 2)],  # β is one number, not C
}
_OPERATORS = {  # torch's, by the operation that each does to a value. Any other keeps its own name.
    "add": "sum",
    "sub": "rsub neg abs",
    "mul": "prod",
    "div": "reciprocal",
    "compare": "eq ne lt le gt ge any all amax amin max min argmax argmin maximum minimum clamp_min clamp_max",
    "select": "masked_fill where",
    "convert": "_to_copy",
    "lookup": "gather index index_select take embedding",
    "move": "clone copy cat stack _local_scalar_dense scalar_tensor "
    "fill full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones",
}
_NAMES = {operator: name for name, operators in _OPERATORS.items() for operator in operators.split()}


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
    counts as C operations. The values are ordinary, so a branch for rare ones is not counted. Values that come from
    NumPy or a list are counted as `outside torch`, since what made them cannot be seen.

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
    counts = pd.DataFrame([_count(check_scheme(scheme), size) for size in sizes.tolist()]).fillna(0)
    fitted = np.polyfit(sizes, counts, 2).round().astype(int)
    if not np.array_equal(np.vander(sizes, 3) @ fitted, counts):
        raise ValueError(f"the operations of {scheme.name} are not a quadratic in C: {counts.to_dict('list')}")
    table = pd.DataFrame(fitted.T, counts.columns, POWERS).reset_index(names="operation")
    return table.assign(model=f"{scheme.name}, executed")[["model", "operation", *POWERS]]


def cycles(operations: pd.DataFrame, *, prices: Mapping[str, float] | None = None) -> pd.DataFrame:
    """Price operations in clock cycles by the paper's Table 1, which gives its Equation 24.

    Table 1 is `CYCLES`, and `ASSUMED_CYCLES` has our prices for a few operations that it lacks. An operation that has
    no price raises a ValueError that asks for one.

    Args:
        operations: What `paper_operations` or `executed_operations` returns.
        prices: The cycles for one value, by the operation's name. They add to those prices, or replace them.
    Returns:
        A row for each model, with the coefficients of C², C and 1.
    Example:
        >>> from pcnum.experiments.noflo.operations import cycles, paper_operations
        >>> cycles(paper_operations()).loc["LogSumExp, as printed"].tolist()
        [8, 108, 0]
        >>> cycles(paper_operations(), prices={"exp": 20}).loc["LogSumExp, as printed"].tolist()
        [8, 60, 0]
    """
    priced = operations[POWERS].mul(price_list(operations, prices or {}), axis=0)
    return priced.groupby(operations["model"], sort=False).sum()


def check_prices(prices: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(prices, Mapping):
        raise ValueError(f"prices give the cycles of each operation, such as {{'exp': 20}}, not {prices!r}")
    for name, price in prices.items():
        if not isinstance(price, Real) or not 0 <= price < math.inf:
            raise ValueError(f"the price of {name} must be a number of cycles, 0 or more, not {price!r}")
    return {name: float(price) for name, price in prices.items()}


def price_list(operations: pd.DataFrame, prices: Mapping[str, float]) -> list[float]:
    """The cycles for one value, for each row."""
    usual, needed = CYCLES | ASSUMED_CYCLES, operations["operation"].unique().tolist()
    if unknown := [name for name in check_prices(prices) if name not in usual and name not in needed]:
        raise ValueError(f"prices names {unknown[0]!r}, and the operations are {', '.join(needed)}")
    known = {**usual, **prices}
    if unpriced := [name for name in needed if name not in known]:
        wanted = ", ".join(f"{name!r}: ..." for name in unpriced)
        raise ValueError(f"some operations have no price; give their cycles for one value as prices={{{wanted}}}")
    return [known[name] for name in operations["operation"]]


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), function.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "bmm", "mv", "dot"):
            self.counts.update(dict.fromkeys(("mul", "add"), result.numel() * args[0].shape[-1]))
        elif name == "lift_fresh" and result.ndim:  # without an axis, it is a constant
            self.counts["outside torch"] += result.numel()
        elif _NAMES.get(name) == "lookup":  # only what is fetched counts, however large the table
            self.counts["lookup"] += result.numel()
        elif not (function.is_view or name == "_unsafe_view"):
            # The largest tensor is the result of an operation that broadcasts, and the input of one that reduces.
            size = max(part.numel() for part in tree_leaves((args, result)) if isinstance(part, torch.Tensor))
            self.counts[_NAMES.get(name, name)] += size
            if kwargs.get("alpha", 1) != 1:  # a + alpha * b
                self.counts["mul"] += size
        return result


@torch.inference_mode(False)  # in that mode, torch does not break a matmul down
def _count(scheme: Scheme, components: int) -> Counter[str]:
    child = scheme.store(torch.full((1, 1, components), 0.5, device="cpu"), torch.float32)
    weights = scheme.store(torch.full((1, components, components), 0.5, device="cpu"), torch.float32)
    children = [scheme.leaf(child)] * 2
    with _Tally() as tally:
        scheme.weighted_sum(weights, scheme.product(children))
    return tally.counts
