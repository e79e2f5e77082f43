"""The trace: which line of anyone's torch code loses the digits.

`tracer` meets every operation and finds its line. `step` runs it in the float64 worlds that `shadows` keeps, and
measures its `symptoms`. `blame` turns that into each line's effect on the result, and `report` shows it.
"""

import linecache
import math
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from pcnum.arithmetic.operators import is_plain
from pcnum.referee.tracing.blame import Blame
from pcnum.referee.tracing.report import Culprit, Line, Trace
from pcnum.referee.tracing.shadows import Ledger
from pcnum.referee.tracing.step import BLANK
from pcnum.referee.tracing.tracer import Sources, Tracer

_MOST_EVALUATIONS = 10_000  # of an operation in a world, before the lines without a symptom are dropped
_COLUMNS = (
    "file line function backward module operation call dtype values is_log local_error error underflowed overflowed "
    "became_nan cancelled_bits narrowed clamped effect"
).split()
_LINE_COLUMNS = "file line function backward module source symptoms effect".split()


def trace(
    function: Callable[..., Any], /, *arguments: Any, backward: bool = False, every_line: bool = False, **keywords: Any
) -> Trace:
    """Run a function once, with a float64 shadow beside every operation of torch, and blame lines by their effect.

    Its results, its inputs and the random state are as without the trace. A line's effect is the largest
    change in a result if that line alone errs. It is in nats: the difference for a result that is a logarithm, is
    signed or has rows that sum to 1, and otherwise the logarithm of the ratio. A gradient's error is taken relative to
    the gradients' largest entry.

    Args:
        function: Any torch code, such as a module. It should return the tensors that you care about.
        arguments, keywords: What to call it with.
        backward: Also trace the gradient of the results' sum in all that requires one. No `grad` is touched.
        every_line: Find the effect of lines without a symptom even in a large run, which takes longer. A run is large
            once a tensor has over 32,768 values, or 10,000 float64 operations have been spent.
    Returns:
        A `Trace`, whose `culprit` is None if nothing but ordinary rounding happened.
    Example:
        >>> def mine(logs):
        ...     shifted = (logs - logs.max()).exp()
        ...     return torch.log(shifted.sum(1) + 1e-10) + logs.max()
        >>> found = pcnum.trace(mine, torch.tensor([[-1.0, -2.0], [-50.0, -60.0]]))
        >>> found.culprit.symptom, round(found.culprit.effect)
        ('guard', 26)
    """
    if not callable(function):
        raise ValueError(f"trace takes a function and then its arguments, as in trace(model, x), not {function!r:.80}")
    ledger, gradients = Ledger(math.inf if every_line else _MOST_EVALUATIONS), []
    with Tracer(Sources(sys._getframe()), ledger) as tracer:
        result = function(*arguments, **keywords)
        tracer.notice_numpy()
        results = _floats_in(result)
        if backward:
            gradients = _gradients(results)
    if not results and ledger.last_export is not None and result is not None:
        results = _floats_in(ledger.last_export)
    with torch.no_grad():
        blame = Blame(ledger, results, gradients)
    lines = pd.DataFrame(
        [
            (*line, summary.module, _source(line), ", ".join(summary.symptoms), blame.effect(line))
            for line, summary in ledger.lines.items()
        ],
        columns=_LINE_COLUMNS,
    )
    table = pd.DataFrame(ledger.rows, columns=_COLUMNS)
    table["effect"] = [blame.effect(Line(*(row[name] for name in Line._fields))) for row in ledger.rows]
    culprit, error = _culprit(blame), blame.error.nats if results else math.nan
    unseen = [f"{reason}, at {line}" for reason, line in ledger.unseen.items()]
    if any((shadow := ledger.shadows.of(tensor)) and shadow.is_blank for tensor in results):
        unseen.append(BLANK)
    if len(table) and (table["dtype"] == "float64").all():
        unseen.append("the rounding of this code, which is all in float64; its guards, underflow and NaNs are seen")
    if culprit is None and blame.is_far_off:
        unseen.append(f"the cause of an error of {error:.2g} nats, which no single line explains")
    lines = lines.sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    return Trace(result, error, culprit, lines, table, unseen)


def _source(line: Line) -> str:
    return linecache.getline(line.file, line.line).strip()


def _culprit(blame: Blame) -> Culprit | None:
    found = blame.culprit()
    if found is None:
        return None
    line, symptom, effect = found
    summary = blame.ledger.lines[line]
    operation, module = summary.symptoms.get(symptom, ("", summary.module))
    if not operation:  # plain rounding: the line's least accurate operation
        own = (row for row in blame.ledger.rows if (row["file"], row["line"]) == line[:2])
        operation = max(own, key=lambda row: row["local_error"])["operation"]
    return Culprit(line.file, line.line, _source(line), module, operation, symptom, effect, line.backward)


def _floats_in(result: Any) -> list[Tensor]:
    parts = tree_leaves(vars(result) if is_dataclass(result) else result)
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point() and is_plain(part)]


def _gradients(results: list[Tensor]) -> list[Tensor]:
    roots = [result for result in results if result.grad_fn is not None]
    if not roots:
        raise ValueError("backward=True needs a result that requires a gradient, and the function returned none")
    seen: set[Any] = set()
    todo: list[Any] = [root.grad_fn for root in roots]
    leaves = []
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            todo += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    upstream = [torch.ones_like(root) for root in roots]
    return _floats_in(torch.autograd.grad(roots, leaves, upstream, retain_graph=True, allow_unused=True))
