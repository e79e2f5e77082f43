"""The trace: which line of anyone's torch code loses the digits.

`tracer` meets every operation and finds its line. `step` runs it in the float64 worlds that `shadows` keeps, and
measures its `symptoms`. `blame` turns that into effects on the result, `cures` finds the advice, and `report` shows it.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor
from torch._higher_order_ops.cond import CondOp
from torch.utils._pytree import tree_leaves

from pcnum.arithmetic.operators import is_plain
from pcnum.referee.tracing.blame import Blame
from pcnum.referee.tracing.cures import cure
from pcnum.referee.tracing.report import Culprit, Line, Trace, in_library
from pcnum.referee.tracing.shadows import Ledger
from pcnum.referee.tracing.step import BLANK
from pcnum.referee.tracing.tracer import Tracer

_COLUMNS = (
    "file line function backward module operation call dtype values is_log local_error error underflowed overflowed "
    "became_nan cancelled_bits narrowed clamped effect"
).split()


def trace(
    function: Callable[..., Any], /, *arguments: Any, backward: bool = False, every_line: bool = False, **keywords: Any
) -> Trace:
    """Run a function once, with a float64 shadow beside every operation of torch, and blame lines by their effect.

    Its results, its inputs and the random state are as without the trace. A line's effect is the largest change in a
    result if that line alone errs, in nats: the difference for logarithms, signed numbers and tables that sum to 1, and
    otherwise the logarithm of the ratio. For gradients it is relative to the largest entry. If the function raises,
    the values that it last tested are judged. Its error gets the report as a note, and the `Trace` as `trace`.

    Args:
        function: Any torch code, such as a module. It should return the tensors that you care about.
        arguments, keywords: What to call it with.
        backward: Also trace the gradient in all that requires one. The results get fixed random weights, since
            their plain sum may be constant. No `grad` is touched.
        every_line: Find the effect of lines without a symptom even in a large run, which takes longer. A run is large
            once a tensor has over 32,768 values, or 10,000 float64 operations have been spent.
    Returns:
        A `Trace`, whose `culprit` is None if nothing but ordinary rounding happened.
    Example:
        >>> found = pcnum.trace(lambda logs: torch.log(logs.exp().sum() + 1e-10), torch.tensor([-49.0, -60.0]))
        >>> found.culprit.symptom, round(found.culprit.effect)
        ('guard', 26)
    """
    if not callable(function):
        raise ValueError(f"trace takes a function and then its arguments, as in trace(model, x), not {function!r:.80}")
    ledger = Ledger(math.inf if every_line else 10_000)
    # A compiled function that meets a dispatch mode would stay uncompiled for good. Uncompiled, torch.cond is an `if`.
    as_if = patch.object(CondOp, "__call__", lambda _, test, yes, no, operands: (yes if test else no)(*operands))
    # Even autograd.grad fills the `grad` of a tensor that asked to retain it.
    retained = {tensor: tensor.grad for tensor in _floats_in((arguments, keywords)) if backward and tensor.retains_grad}
    try:
        with torch.compiler.set_stance("force_eager"), as_if, Tracer(sys._getframe(), ledger) as tracer:
            result = function(*arguments, **keywords)
            tracer.notice_numpy()
            results = _floats_in(result)
            roots = [tensor for tensor in results if backward and tensor.grad_fn is not None]
            gradients = _gradients(roots) if roots else []
    except Exception as error:
        with suppress(RuntimeError):  # after a device has failed, its own error says more
            found = _judge(ledger, None, _floats_in(ledger.last_read), [])
            vars(error)["trace"] = found
            error.add_note(f"\nThe trace, of the values that were last tested before this error:\n{found}")
        raise
    finally:
        for tensor, gradient in retained.items():
            tensor.grad = gradient
    if backward and not roots:
        raise ValueError("backward=True needs a result that requires a gradient, and the function returned none")
    if not results and result is not None and ledger.unseen:  # it has returned them as numbers or arrays
        results = _floats_in(ledger.last_read[-1:])
    return _judge(ledger, result, results, gradients)


@torch.no_grad()
def _judge(ledger: Ledger, result: Any, results: list[Tensor], gradients: list[Tensor]) -> Trace:
    blame, culprit = Blame(ledger, results, gradients), None
    if found := blame.culprit():
        cause, effect = found
        line, shown = cause.line, blame.shown[cause]
        culprit = Culprit(
            file=line.file,
            line=line.line,
            source=line.source,
            module=shown.row["module"],
            operation=shown.row["operation"],
            symptom=cause.symptom,
            effect=effect,
            backward=line.backward,
            cure=cure(cause, blame),
            inside=shown.inside or in_library(line.file, line.line),
        )
    effects = dict.fromkeys(blame.runs, 0.0 if ledger.follows_all else math.nan)
    symptoms: dict[Line, set[str]] = {line: set() for line in effects}
    for cause in ledger.causes:
        symptoms[cause.line] |= {cause.symptom} - {"rounding"}
        if ledger.follows(cause) or cause in blame.standing:
            effects[cause.line] = max(blame.nats[cause], effects[cause.line])
    blank = dict.fromkeys(_COLUMNS, 0)
    rows = [blank | step.line._asdict() | step.row | {"effect": effects[step.line]} for step in ledger.operations]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table["call"] = table.groupby([*Line._fields, "operation"]).cumcount() + 1
    lines = table.drop_duplicates(list(Line._fields))[[*Line._fields, "module"]].assign(
        source=[line.source for line in effects],
        symptoms=[", ".join(sorted(names)) for names in symptoms.values()],
        effect=list(effects.values()),
    )
    unseen = [f"{reason}, at {line}" for reason, line in ledger.unseen.items()]
    if any((shadow := ledger.shadow_of(tensor)) and shadow.is_blank for tensor in results):
        unseen.append(BLANK)
    if culprit is None and blame.is_far_off:
        unseen.append(f"the cause of an error of {blame.error:.2g} nats, which no single line explains")
    lines = lines.sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    return Trace(result, blame.error if results else math.nan, culprit, lines, table, unseen)


def _floats_in(result: Any) -> list[Tensor]:
    parts = tree_leaves(vars(result) if is_dataclass(result) else result)
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point() and is_plain(part)]


def _gradients(roots: list[Tensor]) -> list[Tensor]:
    nodes: list[Any] = [root.grad_fn for root in roots]
    seen = {None, *nodes}
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent not in seen]
        seen.update(parent for parent, _ in node.next_functions)
    leaves = [node.variable for node in dict.fromkeys(nodes) if hasattr(node, "variable")]
    draws = torch.Generator("cpu").manual_seed(0)
    upstream = [torch.rand(root.shape, generator=draws, dtype=root.dtype, device="cpu").to(root) for root in roots]
    return _floats_in(torch.autograd.grad(roots, leaves, upstream, retain_graph=True, allow_unused=True))
