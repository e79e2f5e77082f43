"""The dispatch mode that meets every operation, and finds the user's line and the module that it comes from."""

import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pcnum.arithmetic import operators
from pcnum.referee.tracing.report import Line, in_library
from pcnum.referee.tracing.shadows import Ledger, is_shared
from pcnum.referee.tracing.step import Place, Step

aten = torch.ops.aten
_NOT_THE_USERS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_FORMULAS = tuple(str(Path(torch.__file__).parent / part) for part in ("distributions", "nn", "optim"))


class Tracer(TorchDispatchMode):
    """It reads the stack up to `top`, the frame that calls the user's function."""

    supports_higher_order_operators = True

    def __init__(self, top: FrameType, ledger: Ledger) -> None:
        super().__init__()
        caller = top.f_back or top  # it stands in where the traced function is torch's own
        self.top, self.caller = top, Line(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
        self.ledger = ledger
        self.names: dict[int, str] = {}
        self.by_node: dict[int, Place] = {}
        self.detached: tuple[torch.Tensor, Line] | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, unseen = kwargs or {}, ""
        self.notice_numpy()
        if isinstance(operator, torch._ops.HigherOrderOperator):
            unseen = f"what {operator.name()} computes"
        elif operators.is_composite(operator):
            with self:
                return operators.take_apart(operator, args, options)
        elif not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            return Step(self.ledger, self._here(), operator, args, options).run()
        elif operator is aten.detach.default and operators.is_plain(args[0]) and not is_shared(args[0]):
            if args[0].numel():  # a lazy module's parameter is empty, and refuses to be looked at
                self.detached = args[0], self._here()[0]
        elif operator is aten.view.dtype and self.ledger.shadow_of(args[0]):
            unseen = "the bits of a number are read as another dtype"
        elif operator in (aten.lift_fresh.default, aten.view.dtype) and is_shared(args[0]):
            if operator is aten.view.dtype or args[0].is_floating_point():
                unseen = "how NumPy or a kernel made some values"
        elif torch.is_grad_enabled():
            self._here()  # which notes the line for the view's backward pass
        if unseen:
            self.ledger.unseen.setdefault(unseen, self._here()[0])
        return operator(*args, **options)

    def notice_numpy(self) -> None:
        """`numpy()` detaches a tensor before it shares it."""
        if self.detached and is_shared(self.detached[0]):
            self.ledger.last_read = [self.detached[0]]
            self.ledger.unseen.setdefault("a tensor goes to NumPy, or to a kernel on arrays", self.detached[1])
        self.detached = None

    def _here(self) -> Place:
        node = torch._C._current_autograd_node()
        forward = self.by_node.get(node._sequence_nr()) if node else None
        line, module, inside = self._from_stack(until="_engine_run_backward" if forward else "")
        if forward:  # only a custom backward has lines of its own
            line, module, inside = (line, module, inside) if line else forward
            return line._replace(backward=True), module, inside
        found = line or self.caller, module, inside
        if torch.is_grad_enabled() or node is None:  # autograd has made this operation's node just now, if it has one
            self.by_node.setdefault(torch.autograd._get_sequence_nr() - 1, found)
        return found

    def _from_stack(self, until: str) -> tuple[Line | None, str, str]:
        frame: FrameType | None = sys._getframe(2)
        line, inside, modules = None, "", []
        while frame is not None and frame is not self.top and (code := frame.f_code).co_name != until:
            if code.co_name in ("__torch_function__", "__torch_dispatch__"):  # a wrapper, which only passes a call on
                line, inside = None, ""
            elif line is None and not code.co_filename.startswith(_NOT_THE_USERS):
                line = Line(code.co_filename, frame.f_lineno, code.co_name)
            elif line is None and not inside and code.co_filename.startswith(_FORMULAS):
                inside = in_library(code.co_filename, frame.f_lineno)
            if code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
                modules.append(owner)
            frame = frame.f_back
        if modules and id(modules[0]) not in self.names:
            self.names[id(modules[0])] = type(modules[0]).__name__
            if hasattr(whole := modules[-1], "_modules"):  # it has none while it is being made
                self.names |= {id(part): name for name, part in whole.named_modules(prefix=type(whole).__name__)}
        return line, self.names[id(modules[0])] if modules else "", inside
