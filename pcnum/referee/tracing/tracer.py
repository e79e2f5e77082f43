"""The dispatch mode that meets every operation, and finds the user's line and the module that it comes from."""

import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pcnum.arithmetic import operators
from pcnum.arithmetic.operators import is_plain
from pcnum.referee.tracing.report import Line
from pcnum.referee.tracing.shadows import Ledger, is_shared
from pcnum.referee.tracing.step import Step

aten = torch.ops.aten
_NOT_THE_USERS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_FROM_ARRAYS = (aten.lift_fresh.default, aten.view.dtype)


class Sources:
    """Reads the stack, up to the frame that called the user's function."""

    def __init__(self, top: FrameType) -> None:
        self.top = top
        self.names: dict[int, str] = {}
        self.by_node: dict[int, tuple[Line, str]] = {}

    def here(self) -> tuple[Line, str]:
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() in self.by_node:
            line, module = self.by_node[node._sequence_nr()]
            return line._replace(backward=True), module
        found = self._from_stack()
        if torch.is_grad_enabled() or node is None:  # autograd has made this operation's node just now, if it has one
            self.by_node.setdefault(torch.autograd._get_sequence_nr() - 1, found)
        return found

    def _from_stack(self) -> tuple[Line, str]:
        frame: FrameType | None = sys._getframe(2)
        line, modules = None, []
        while frame is not None and frame is not self.top:
            code = frame.f_code
            if code.co_name in ("__torch_function__", "__torch_dispatch__"):  # a wrapper, which only passes a call on
                line = None
            elif line is None and not code.co_filename.startswith(_NOT_THE_USERS):
                line = Line(code.co_filename, frame.f_lineno, code.co_name)
            if code.co_argcount and code.co_varnames[0] == "self":
                owner = frame.f_locals.get("self")
                if isinstance(owner, torch.nn.Module):
                    modules.append(owner)
            frame = frame.f_back
        if line is None:  # the traced function is torch's own
            caller = self.top.f_back or self.top
            line = Line(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
        return line, self._name(modules[0], modules[-1]) if modules else ""

    def _name(self, module: torch.nn.Module, outermost: torch.nn.Module) -> str:
        if id(module) not in self.names:
            if hasattr(outermost, "_modules"):  # it is not, while a module is being made
                named = outermost.named_modules(prefix=type(outermost).__name__)
                self.names |= {id(part): name for name, part in named}
            self.names.setdefault(id(module), type(module).__name__)
        return self.names[id(module)]


class Tracer(TorchDispatchMode):
    def __init__(self, sources: Sources, ledger: Ledger) -> None:
        super().__init__()
        self.sources, self.ledger = sources, ledger
        self.detached: tuple[Tensor, Line] | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        self.notice_numpy()
        if operators.is_composite(operator):
            with self:
                return operators.take_apart(operator, args, options)
        if operator is aten.detach.default and is_plain(args[0]) and not is_shared(args[0]):
            self.detached = args[0], self.sources.here()[0]
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            if operator is aten.view.dtype and self.ledger.shadows.of(args[0]):
                self._unseen("the bits of a number are read as another dtype")
            elif operator in _FROM_ARRAYS and is_shared(args[0]) and (args[1:] or args[0].is_floating_point()):
                self._unseen("how NumPy, or a kernel on arrays, made some values")
            elif torch.is_grad_enabled():
                self.sources.here()  # which notes the line for the view's backward pass
            return operator(*args, **options)
        return Step(self.ledger, *self.sources.here(), operator, args, options).run()

    def _unseen(self, reason: str) -> None:
        self.ledger.unseen.setdefault(reason, self.sources.here()[0])

    def notice_numpy(self) -> None:
        """`numpy()` detaches a tensor before it shares it."""
        if self.detached and is_shared(self.detached[0]):
            self.ledger.last_export = self.detached[0]
            reason = "a tensor goes to NumPy, or to a kernel that works on arrays"
            self.ledger.unseen.setdefault(reason, self.detached[1])
        self.detached = None
